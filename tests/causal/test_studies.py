"""Ratios, rare events, survey weights, clusters, subgroups, several arms and instruments."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special, stats

from cfund import causal

sm = pytest.importorskip("statsmodels.api")
gmm = pytest.importorskip("statsmodels.sandbox.regression.gmm")

ROWS = 1500
RNG = np.random.default_rng(0)
X, HIDDEN, NOISE, LUCK = RNG.normal(size=(4, ROWS))
SCHOOL, SEX = np.arange(ROWS) % 100, RNG.choice(["f", "m"], ROWS)
T = RNG.random(ROWS) < special.expit(X / 2)
Y = T * (1 + (SEX == "m")) + X + RNG.normal(size=100)[SCHOOL] + NOISE
TABLE = {"x": X, "t": T, "y": Y, "school": SCHOOL, "sex": SEX, "w": RNG.uniform(1, 5, ROWS)}


def effect(table=TABLE, confounders="x", **options):
    return causal.effect(table, "t", "y", confounders, **options)


def trial(events, sizes):
    y = np.concatenate([np.arange(size) < count for count, size in zip(events, sizes, strict=True)])
    return effect({"t": np.repeat([1, 0], sizes), "y": y}, [])


class TestRates:
    def test_a_trial_agrees_with_statsmodels(self):
        result, table = trial([390, 200], [1000, 900]), sm.stats.Table2x2([[390, 610], [200, 700]])
        newcombe = sm.stats.confint_proportions_2indep(390, 1000, 200, 900, method="newcomb")
        assert result.interval == pytest.approx(newcombe, rel=1e-3)
        assert (result.risk_ratio, result.odds_ratio) == pytest.approx(
            (table.riskratio, table.oddsratio)
        )
        assert result.risk_ratio.interval == pytest.approx(table.riskratio_confint(), rel=1e-3)
        assert result.odds_ratio.interval == pytest.approx(table.oddsratio_confint(), rel=1e-3)
        assert result.odds_ratio.stderr == pytest.approx(
            table.oddsratio * table.log_oddsratio_se, 1e-3
        )

    @pytest.mark.parametrize("ratio", ["risk_ratio", "odds_ratio"])
    def test_weighted_and_clustered_ratios_agree_with_statsmodels(self, ratio):
        found = getattr(
            effect(TABLE | {"y": Y > 1}, [], weights="w", cluster="school", terms="linear"), ratio
        )
        family = sm.families.Poisson() if ratio == "risk_ratio" else sm.families.Binomial()
        model = sm.GLM(1.0 * (Y > 1), sm.add_constant(1.0 * T), family, var_weights=TABLE["w"])
        with pytest.warns(Warning, match="not fully supported"):
            fit = model.fit(cov_type="cluster", cov_kwds={"groups": SCHOOL})
        assert (np.log(found), found.stderr / found) == pytest.approx(
            (fit.params[1], fit.bse[1]), 1e-3
        )
        assert found.interval == pytest.approx(np.exp(fit.conf_int()[1]), rel=0.02)

    def test_a_null_trial_of_50_against_500_holds_its_level(self):
        wrong = 0
        for a in range(8):
            for b in range(3, 31, 3):
                low, high = trial([a, b], [50, 500]).interval
                chance = (
                    stats.binom.pmf(a, 50, 0.03)
                    * stats.binom.pmf([b - 1, b, b + 1], 500, 0.03).sum()
                )
                wrong += chance * (not low <= 0 <= high)
        assert 0.01 < wrong < 0.05

    @pytest.mark.parametrize("events", [(0, 15), (0, 0), (50, 0), (1, 500), (50, 500)])
    def test_limits_stay_in_range_and_apart_at_the_edges(self, events):
        result = trial(events, [50, 500])
        assert all(0 <= m.interval[0] <= m <= m.interval[1] <= 1 for m in result.means.values())
        assert -1 <= result.interval[0] < result.interval[1] <= 1
        for ratio in (result.risk_ratio, result.odds_ratio):
            assert 0 <= ratio.interval[0] < ratio.interval[1]
        assert "risk ratio" in repr(result)

    def test_a_few_events_get_an_answer_after_adjustment(self):
        result = effect(TABLE | {"y": X > 2.6})
        assert result.interval[0] < 0 < result.interval[1]
        assert min(mean.interval[0] for mean in result.means.values()) >= 0

    def test_an_amount_has_no_ratio(self):
        with pytest.raises(ValueError, match="outcome of 0 and 1"):
            _ = effect().risk_ratio


class TestSampling:
    @pytest.mark.parametrize("weights", [None, "w"])
    def test_clustered_errors_agree_with_statsmodels(self, weights):
        model = sm.WLS(Y, sm.add_constant(1.0 * T), TABLE.get(weights, 1.0))
        fit = model.fit(cov_type="cluster", cov_kwds={"groups": SCHOOL})
        for terms, tolerance in (("linear", 1e-3), ("auto", 0.01)):
            result = effect(confounders=[], weights=weights, cluster="school", terms=terms)
            assert result.estimate == pytest.approx(fit.params[1])
            assert result.stderr == pytest.approx(fit.bse[1], rel=tolerance)
        assert "100 clusters" in repr(result)

    def test_copies_of_a_row_in_one_cluster_add_nothing(self):
        copies = pd.DataFrame(TABLE).reset_index().loc[np.repeat(np.arange(ROWS), 3)]
        result = effect(copies, cluster="index", terms="linear")
        assert result.interval == pytest.approx(effect(terms="linear").interval, rel=1e-6)

    def test_the_scale_of_survey_weights_does_not_matter(self):
        assert effect(weights=np.full(ROWS, 1e6)).interval == pytest.approx(effect().interval)
        assert effect(weights=TABLE["w"] / 1e9).interval == pytest.approx(
            effect(weights="w").interval
        )

    def test_a_dropped_row_counts_once_whatever_its_weight(self):
        result = effect(TABLE | {"x": np.where(LUCK > 2, np.nan, X)}, weights="w", missing="drop")
        assert result.dropped == pd.Series(T[LUCK > 2]).value_counts().to_dict()

    def test_censoring_weights_undo_what_dropping_does(self):
        table = TABLE | {"y": np.where(LUCK < X, np.nan, T * 2 * X + NOISE)}
        result, dropped = effect(table, missing="weight"), effect(table, missing="drop")
        assert abs(result.estimate) < 3 * result.stderr < -dropped.estimate
        assert result.censored == dropped.dropped
        with pytest.raises(ValueError, match="column 'x' has"):
            effect(table | {"x": table["y"]}, missing="weight")


class TestSubgroups:
    def test_each_is_the_analysis_of_its_own_rows(self):
        result, frame = effect(by="sex"), pd.DataFrame(TABLE)
        assert result.interval == pytest.approx(effect(confounders=["x", "sex"]).interval)
        for sex, own in result.subgroups.items():
            assert own.interval == pytest.approx(effect(frame[frame.sex == sex]).interval)
        gap = result.subgroup_difference("m", "f")
        assert gap == pytest.approx(result.subgroups["m"].estimate - result.subgroups["f"].estimate)
        assert gap.stderr == pytest.approx(np.hypot(*(s.stderr for s in result.subgroups.values())))

    def test_each_counts_only_its_own_dropped_rows(self):
        result = effect(TABLE | {"x": np.where(LUCK > 2, np.nan, X)}, by="sex", missing="drop")
        for sex, each in result.subgroups.items():
            assert each.dropped == pd.Series(T[(LUCK > 2) & (sex == SEX)]).value_counts().to_dict()

    def test_a_graph_must_have_their_column(self):
        with pytest.raises(ValueError, match="by names 'sex', which is not in the graph"):
            effect(confounders=None, graph="x -> t -> y; x -> y", by="sex")

    def test_their_difference_allows_for_shared_clusters(self):
        table = TABLE | {"t": SCHOOL % 2}
        design = np.column_stack([X**0, table["t"], SEX == "m", table["t"] * (SEX == "m")])
        fit = sm.OLS(Y, design).fit(cov_type="cluster", cov_kwds={"groups": SCHOOL})
        gap = effect(table, [], by="sex", cluster="school").subgroup_difference("m", "f")
        assert (gap, gap.stderr) == pytest.approx((fit.params[3], fit.bse[3]), rel=0.02)

    def test_one_with_no_events_counts_the_same_label(self):
        result = effect(TABLE | {"y": np.where((SEX == "m") & (Y > 1), "yes", "no")}, by="sex")
        assert (result.subgroups["f"].estimate, result.subgroups["f"].positive) == (0, "yes")

    def test_a_refusal_names_its_subgroup(self):
        with pytest.raises(causal.PositivityError, match="in the subgroup sex='m', overlap fails"):
            effect(
                TABLE | {"x": np.where((SEX == "m") & T, 0, X)},
                by="sex",
                terms="linear",
                extrapolate=True,
            )

    def test_a_graph_refuses_subgroups_that_the_treatment_causes(self):
        with pytest.raises(ValueError, match="adjusting for sex blocks the causal path"):
            effect(confounders=None, graph="x -> {t -> sex -> y}", by="sex")

    @pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
    def test_the_exported_table(self, frame):
        result = effect(TABLE | {"y": Y > 1}, by="sex")
        table = frame(result.to_dict())
        lines = list(
            zip(
                *(table[name] for name in ("subgroup", "measure", "estimate", "low", "high")),
                strict=True,
            )
        )
        ratio = result.subgroups["f"].risk_ratio
        assert ("sex='f'", "risk ratio", ratio, *ratio.interval) in lines
        assert ("all", "difference", result.estimate, *result.interval) in lines


class TestSeveralArms:
    ARM = np.argmax(np.outer([0, 0.5, 1], X) + RNG.gumbel(size=(3, ROWS)), 0)
    table = TABLE | {"t": np.array(["placebo", "low", "high"])[ARM], "y": ARM + X + NOISE}

    def test_each_is_compared_with_the_control(self):
        result = effect(self.table, terms="linear")
        assert result.arms == ("placebo", "high", "low")
        fit = sm.MNLogit(result.arm, sm.add_constant(X)).fit(disp=False)
        np.testing.assert_allclose(result.propensity, fit.predict(), atol=1e-7)
        for label, truth in (("low", 1), ("high", 2)):
            found = result.contrasts[label].difference
            assert abs(found - truth) < 3 * found.stderr < 0.3
        named = effect(self.table, terms="linear", treated="high", control="low")
        assert named.interval == pytest.approx(result.compare("high", "low").difference.interval)

    def test_no_comparison_is_guessed_to_be_the_main_one(self):
        with pytest.raises(ValueError, match="name one with treated="):
            _ = effect(self.table).estimate
        with pytest.raises(ValueError, match="target='att' needs treated="):
            effect(self.table, target="att")
        with pytest.raises(ValueError, match="control= must say"):
            effect(self.table | {"t": np.array(list("abc"))[self.ARM]}, treated="c")


class TestInstruments:
    Z = LUCK + X / 2 > 0
    DOSE = 2 * Z + X + HIDDEN
    table = TABLE | {"z": Z, "t": DOSE > 1, "y": 2 * (DOSE > 1) + X + HIDDEN + NOISE, "luck": LUCK}

    @pytest.mark.parametrize("instruments", [["z"], ["z", "luck"]])
    @pytest.mark.parametrize("t", [DOSE, DOSE > 1], ids=["dose", "binary"])
    def test_two_stage_least_squares_agrees_with_statsmodels(self, t, instruments):
        table = self.table | {"t": t}
        result = effect(table, instrument=instruments, terms="linear")
        exog, z = (
            np.column_stack([t, X, X**0]),
            np.column_stack([*map(table.get, instruments), X, X**0]),
        )
        fit = gmm.IV2SLS(table["y"], exog, z).fit()
        # Regressed on the first stage's fit, this has the same coefficients and residuals.
        second = sm.OLS(fit.exog_hat @ fit.params + fit.resid, fit.exog_hat)
        assert result.estimate == pytest.approx(fit.params[0])
        assert result.stderr == pytest.approx(second.fit(cov_type="HC0").bse[0])
        clustered = second.fit(cov_type="cluster", cov_kwds={"groups": SCHOOL}).bse[0]
        found = effect(table, instrument=instruments, terms="linear", cluster="school").stderr
        assert found == pytest.approx(clustered, rel=1e-3)

    def test_the_first_stage_and_the_limits(self):
        result, z = (
            effect(self.table, instrument="z", terms="linear"),
            np.column_stack([self.Z, X, X**0]),
        )
        t, y = 1.0 * self.table["t"], self.table["y"]
        assert result.f_statistic == pytest.approx(sm.OLS(t, z).fit(cov_type="HC0").tvalues[0] ** 2)
        # At a limit, the instrument just predicts what the effect leaves of the outcome.
        scores = [sm.OLS(y - end * t, z).fit(cov_type="HC3").tvalues[0] for end in result.interval]
        assert scores == pytest.approx([1.96, -1.96], rel=0.01)
        assert result.interval[0] < 2 < result.interval[1] < result.crude
        assert result.to_dict()["estimate"] == [
            pytest.approx(effect(self.table, []).estimate),
            result.estimate,
        ]

    @pytest.mark.parametrize(
        "z", [NOISE, 2 * X, np.ones(ROWS)], ids=["noise", "confounder", "constant"]
    )
    def test_a_weak_one_is_refused(self, z):
        with pytest.raises(causal.WeakInstrumentError, match="the first stage has F = "):
            effect(self.table | {"z": z}, instrument="z")

    def test_a_graph_points_one_out_and_says_what_it_needs(self):
        options = {"table": self.table, "graph": "x -> {z t y}; z -> t -> y; t <-> y"}
        with pytest.raises(causal.NotIdentifiableError, match="an instrument, z given x"):
            effect(confounders=None, **options)
        assert effect(confounders=None, instrument="z", **options).confounders == ("x",)
        for confounders, instrument in (([], "z"), (None, "x")):
            with pytest.raises(ValueError, match="is no instrument for t"):
                effect(confounders=confounders, instrument=instrument, **options)

    def test_options_of_weighting_are_not_ignored(self):
        with pytest.raises(ValueError, match="takes no target"):
            effect(self.table, instrument="z", target="att")
