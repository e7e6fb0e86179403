import pickle
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import optimize, special, stats
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

from cfund import causal

METHODS = ["aipw", "ipw", "regression"]


def study(rows=600, seed=0):
    """The average effect is 2."""
    rng = np.random.default_rng(seed)
    x, site = rng.normal(size=rows), rng.integers(3, size=rows)
    t = rng.random(rows) < special.expit(0.8 * x + 0.5 * (site == 1) - 0.4)
    y = t * (2 + x) + x + (site == 1) + rng.normal(size=rows)
    return {"x": x, "site": np.array(["a", "b", "c"])[site], "t": t.astype(int), "y": y}


TABLE = study()


def effect(table=TABLE, confounders=("x", "site"), **options):
    return causal.effect(table, "t", "y", confounders, **options)


def test_clipping_is_reported():
    result = effect(confounders="x", method="ipw", clip=0.3)
    assert f"Clipping changed {np.sum(abs(result.propensity - 0.5) > 0.2)} " in repr(result)
    assert effect().clipped == 0


def test_aipw_survives_either_wrong_model():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, 40_000)
    curved, straight = x**2 - 4 / 3 + x, x
    for logit, mean, wrong in ((0.6 * curved, straight, "ipw"), (straight, curved, "regression")):
        t = rng.random(len(x)) < special.expit(logit)
        table = {"x": x, "t": t, "y": t * (2 + mean) + 2 * mean + rng.normal(size=len(x))}
        result, naive = (effect(table, "x", terms="linear", method=m) for m in ("aipw", wrong))
        assert abs(result.estimate - 2) < 3 * result.stderr
        assert abs(naive.estimate - 2) > 5 * naive.stderr


def test_diagnostics():
    result = effect(method="ipw", terms="linear")
    t, x, w = TABLE["t"] == 1, TABLE["x"], result.weights
    features = pd.get_dummies(pd.DataFrame(TABLE)[["x", "site"]], drop_first=True)
    fitted = LogisticRegression(C=np.inf, tol=1e-10).fit(features, t).predict_proba(features)[:, 1]
    np.testing.assert_allclose(result.propensity, fitted, atol=1e-6)
    assert result.overlap[1] == pytest.approx((fitted[t].min(), fitted[t].max()), abs=1e-6)
    assert result.rows == {0: (~t).sum(), 1: t.sum()}
    assert result.effective_sample_size[1] == pytest.approx(w[t].sum() ** 2 / (w[t] ** 2).sum())
    spread = np.sqrt((x[t].var() + x[~t].var()) / 2)
    gaps = [np.average(x[t], weights=v[t]) - np.average(x[~t], weights=v[~t]) for v in (w**0, w)]
    assert result.balance["x"] == pytest.approx(np.divide(gaps, spread))
    assert list(result.balance)[:-1] == ["x", "site='a'", "site='b'", "site='c'"]
    assert result.columns == {"x": "numeric", "site": "categorical ('a', 'b', 'c')"}
    ratio = np.exp(0.91 * result.estimate / TABLE["y"].std(ddof=1))
    assert result.e_value == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))
    assert 1 < result.e_value_interval < result.e_value
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_e_value_of_a_risk_ratio():
    table = {"t": np.repeat([1, 0], 1000), "y": np.repeat([1, 0, 1, 0], [390, 610, 100, 900])}
    result = effect(table, [])
    # Wilson's limits for each risk, at Welch's degrees of freedom, combined as Zou and Donner do.
    dof = stats.ttest_ind(*table["y"].reshape(2, -1), equal_var=False).df
    critical = stats.t.ppf(0.975, dof)

    def limits(risk):
        """Return the risks p at which (p − risk)² = critical² p (1 − p) / trials."""
        variance = risk * (1 - risk) / 999
        trials = (1000 * risk * (1 - risk) + 10) / (1000 * variance + 10 / 1000)
        pull = critical**2 / trials
        return np.sort(np.roots([1 + pull, -2 * risk - pull, risk**2]))

    low = 3.9 / np.exp(np.hypot(np.log(0.39 / limits(0.39)[0]), np.log(limits(0.1)[1] / 0.1)))
    assert result.risk_ratio.interval[0] == pytest.approx(low, rel=1e-9)

    def explains(ratio):
        """Return the strength at which a confounder's greatest bias, e² / (2e − 1), is `ratio`."""
        return optimize.brentq(lambda e: e**2 / (2 * e - 1) - ratio, 1, 100)

    assert result.e_value == pytest.approx(explains(3.9), rel=1e-9)
    assert result.e_value_interval == pytest.approx(explains(low), rel=1e-9)
    assert effect(table, [], treated=0).e_value == pytest.approx(result.e_value)


def test_an_experiment_gets_welchs_interval():
    welch = stats.ttest_ind(*(TABLE["y"][TABLE["t"] == a] for a in (1, 0)), equal_var=False)
    assert effect(confounders=[]).interval == pytest.approx(tuple(welch.confidence_interval()))


@pytest.mark.parametrize(
    "convert",
    [
        pd.DataFrame,
        pl.DataFrame,
        pa.table,
        lambda table: {name: column.tolist() for name, column in table.items()},
        lambda table: pd.DataFrame(table).convert_dtypes().astype({"site": "category"})[::-1],
        lambda table: pl.DataFrame(table).cast({"site": pl.Categorical}),
    ],
)
def test_every_kind_of_table_gives_the_same_result(convert):
    assert repr(effect(convert(TABLE))) == repr(effect())


def test_with_linear_terms_codes_are_numbers_until_declared():
    coded = TABLE | {"site": np.unique(TABLE["site"], return_inverse=True)[1]}
    assert effect(coded, terms="linear").columns["site"] == "numeric"
    assert effect(coded, categorical="site").estimate == pytest.approx(effect().estimate)
    assert effect(TABLE | {"site": TABLE["site"] == "b"}).columns["site"].startswith("categorical")


def test_units_and_redundant_columns_change_nothing():
    extra = {"x": 1e9 + 1e3 * TABLE["x"], "twin": 1e-9 * TABLE["x"], "one": np.full(600, 0.1)}
    table = TABLE | extra | {"y": TABLE["y"] + 1e8}
    result, plain = effect(table, ["x", "site", "twin", "one"], squares="x"), effect(squares="x")
    assert (result.estimate, result.stderr) == pytest.approx((plain.estimate, plain.stderr))
    assert result.columns["twin"] == "numeric, twin is redundant and left out"


def test_terms_from_an_iterator_survive_the_refit_after_trimming():
    result = effect(interactions=iter([("x", "site")]), trim=0.1)
    assert result.columns["x"] == "numeric, times 'site'"


def test_labelled_arms():
    table = TABLE | {"t": np.where(TABLE["t"], "drug", "surgery")}
    assert effect(table, treated="drug").estimate == pytest.approx(effect().estimate)
    assert effect(table, treated="surgery").estimate == pytest.approx(-effect().estimate)
    with pytest.raises(ValueError, match=r"treated= must say.*'drug' or 'surgery'"):
        effect(table)


@pytest.mark.parametrize(
    ("control", "treated"), [("No", "Yes"), ("0", "1"), ("placebo", "drug"), ("Control", "B")]
)
def test_arms_whose_labels_say_which_is_treated(control, treated):
    result = effect(TABLE | {"t": np.where(TABLE["t"], treated, control)})
    assert (result.estimate, list(result.means)) == (effect().estimate, [control, treated])


def test_a_text_outcome_is_reported_with_the_label_counted():
    high = TABLE["y"] > 1
    expected = effect(TABLE | {"y": high}).estimate
    result = effect(TABLE | {"y": np.where(high, "yes", "no")})
    assert result.estimate == expected
    assert "on the rate of y='yes'" in repr(result)
    table = TABLE | {"y": np.where(high, "high", "low")}
    assert effect(table, positive="high").estimate == expected
    with pytest.raises(TypeError, match=r"'high', 'low'.*positive="):
        effect(table)


@pytest.mark.parametrize("method", METHODS)
def test_an_event_in_every_row_is_no_effect_but_no_certainty(method):
    result = effect(TABLE | {"y": np.ones(600)}, method=method)
    assert result.interval[0] < result.estimate == result.crude == 0 < result.interval[1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [2.0, 0.1])
def test_rounding_is_no_effect_on_a_constant_outcome(method, value):
    result = effect(TABLE | {"y": np.full(600, value)}, method=method)
    assert (result.estimate, result.interval, result.crude) == (0, (0, 0), 0)


def test_a_confounder_whose_square_vanishes_is_not_taken_for_a_constant():
    with pytest.raises(ValueError, match="'x' reaches only"):
        effect(TABLE | {"x": TABLE["x"] * 1e-200})


def test_codes_are_never_ignored_or_averaged():
    with pytest.raises(ValueError, match="categorical names 'site', which confounders lacks"):
        effect(confounders=["x"], categorical=["site"])
    table = TABLE | {"y": np.digitize(TABLE["y"], [0, 2])}
    with pytest.raises(ValueError, match="the codes in 'y' have no mean"):
        effect(table, categorical="y")
    expected = effect(TABLE | {"y": table["y"] == 2}).estimate
    assert effect(table, categorical="y", positive=2).estimate == expected


def test_a_name_with_spaces_must_be_quoted_in_the_graph():
    table = TABLE | {"heart rate": TABLE["site"]}
    text = "x -> t -> y; x -> {0}; {0} -> y"
    assert effect(table, None, graph=text.format('"heart rate"')).confounders == ("heart rate",)
    with pytest.raises(ValueError, match='double quotes: "heart rate"'):
        effect(table, None, graph=text.format("heart rate"))


def test_a_graph_with_the_arrow_reversed_says_so():
    with pytest.raises(causal.NoAdjustmentSetError, match="no causal path from t to y"):
        effect(confounders=None, graph="y -> t")


def test_missing_cells_are_dropped_only_on_request():
    frame = pd.DataFrame(TABLE).astype({"t": float})
    frame.loc[:9, "y"], frame.loc[10, "t"], frame.loc[11, "site"] = np.nan, np.nan, None
    with pytest.raises(ValueError, match="column 'y' has 10 missing values"):
        effect(frame)
    result = effect(frame, missing="drop")
    treated = np.delete(TABLE["t"][:12], 10).sum()
    assert result.dropped == {0: 11 - treated, 1: treated, None: 1}
    assert result.estimate == pytest.approx(effect(frame.dropna()).estimate)
    assert result.used.tolist() == [False] * 12 + [True] * 588


def test_a_graph_chooses_among_the_columns_or_checks_the_choice():
    table = TABLE | {"m": TABLE["y"] + TABLE["t"]}
    graph = causal.Graph(
        "site -> {t y}; t <- x -> unrecorded -> y; t -> m -> y", latent="unrecorded"
    )
    result = effect(table, None, graph=graph)
    assert result.confounders == ("site", "x")
    assert result.estimate == pytest.approx(effect().estimate)
    assert "chosen by the graph" in repr(result)
    with pytest.raises(ValueError, match="blocks the causal path t -> m -> y"):
        effect(table, ["x", "site", "m"], graph=graph)
    with pytest.raises(ValueError, match="t <- site -> y stays open"):
        effect(table, ["x"], graph=graph)
    assert "No adjustment is needed" in repr(effect(table, None, graph="x -> t -> y"))
    with pytest.raises(causal.NoAdjustmentSetError, match="yet it is identified"):
        effect(table, None, graph="u -> {t y}; t -> m -> y", unmeasured="u")
    with pytest.raises(causal.NotIdentifiableError, match="has an instrument, x"):
        effect(table, None, graph="X -> {t -> y}; x -> t; X [latent]")


class TestLearners:
    def test_they_find_what_a_line_misses(self):
        rng = np.random.default_rng(0)
        x = rng.uniform(-2, 2, 4000)
        t = rng.random(4000) < np.where(abs(x) > 1, 0.75, 0.25)
        table = {"x": x, "t": t, "y": 2 * t + 3 * (abs(x) > 1) + rng.normal(size=4000)}
        tree, line = DecisionTreeRegressor(max_depth=3), effect(table, "x", terms="linear")
        result = effect(table, "x", terms="linear", outcome_model=tree, rng=0)
        assert abs(result.estimate - 2) < 3 * result.stderr < line.estimate - 2

    def test_no_row_predicts_itself(self):
        # One neighbour would leave no residual in sample, and so a far smaller error.
        noise = TABLE | {"y": np.random.default_rng(0).normal(size=600)}
        result = effect(noise, outcome_model=KNeighborsRegressor(1), rng=0)
        assert result.stderr > effect(noise).stderr

    def test_linear_ones_agree_with_the_defaults(self):
        models = {"propensity_model": LogisticRegression(), "outcome_model": LinearRegression()}
        for target in ("ate", "att"):
            result, plain = effect(target=target, rng=0, **models), effect(target=target)
            assert result.estimate == pytest.approx(plain.estimate, abs=0.3 * plain.stderr)
            assert result.stderr == pytest.approx(plain.stderr, rel=0.1)
        assert not hasattr(models["outcome_model"], "coef_")
        table = TABLE | {"y": TABLE["y"] > 1}
        result = effect(table, outcome_model=LogisticRegression(), rng=0)
        assert result.estimate == pytest.approx(effect(table).estimate, abs=0.02)

    def test_repeats_steady_the_answer(self):
        def spread(repeats):
            options = {"outcome_model": ExtraTreeRegressor(), "folds": 2, "repeats": repeats}
            return np.std([effect(terms="linear", rng=s, **options).estimate for s in range(10)])

        assert spread(9) < 0.6 * spread(1)

    def test_an_overconfident_classifier_is_recalibrated(self):
        class Sure(LogisticRegression):
            def predict_proba(self, x):
                return special.softmax(6 * np.log(super().predict_proba(x)), axis=1)

        result, plain = effect(propensity_model=Sure(), rng=0), effect()
        assert result.effective_sample_size == pytest.approx(plain.effective_sample_size, rel=0.1)

    def test_a_cluster_is_held_out_whole(self):
        # With its twin among the training rows, one neighbour would leave no residual.
        twins = {name: np.tile(column, 2) for name, column in TABLE.items()}
        options = {"outcome_model": KNeighborsRegressor(1), "terms": "linear", "rng": 0}
        result = effect(twins | {"id": np.tile(np.arange(600), 2)}, cluster="id", **options)
        assert result.stderr == pytest.approx(effect(**options).stderr, rel=0.1)

    def test_they_take_several_arms_survey_weights_and_censoring(self):
        rng = np.random.default_rng(0)
        t, y = (
            TABLE["t"] * rng.integers(1, 3, 600),
            np.where(rng.random(600) < 0.2, np.nan, TABLE["y"]),
        )
        options = {"weights": rng.uniform(1, 3, 600), "missing": "weight", "treated": 2}
        models = {"propensity_model": LogisticRegression(), "outcome_model": LinearRegression()}
        table = TABLE | {"t": t, "y": y}
        result, plain = (
            effect(table, rng=0, repeats=1, **models, **options),
            effect(table, **options),
        )
        assert result.estimate == pytest.approx(plain.estimate, abs=0.5 * plain.stderr)
        with pytest.raises(TypeError, match="takes sample_weight"):
            effect(table, outcome_model=KNeighborsRegressor(), **options)

    def test_rng_seeds_the_folds_and_the_estimator(self):
        runs = [effect(outcome_model=ExtraTreeRegressor(), rng=seed).estimate for seed in (0, 0, 1)]
        assert runs[0] == runs[1] != runs[2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"method": "AIPW"}, ValueError, "method must be one of"),
        ({"target": "atc"}, ValueError, "target must be one of"),
        ({"missing": "fill"}, ValueError, "missing must be one of"),
        ({"categorical": ["sight"]}, ValueError, "categorical names 'sight'"),
        ({"squares": ["site"]}, ValueError, "has no square"),
        ({"squares": ["y"]}, ValueError, "must name confounders"),
        ({"interactions": ("x", "site")}, TypeError, "pairs of names"),
        ({"clip": (0.9, 0.1)}, ValueError, "clip must be"),
        ({"trim": 0.5}, ValueError, "leaves 0 rows with t=0"),
        ({"outcome_model": "logistic"}, ValueError, "outcome of 0 and 1"),
        ({"outcome_model": DummyClassifier()}, ValueError, "outcome of 0 and 1"),
        ({"outcome_model": DummyRegressor(), "method": "ipw"}, ValueError, "needs method='aipw'"),
        ({"outcome_model": DummyRegressor(), "folds": 500}, ValueError, "folds must be at most"),
        ({"outcome_model": DummyRegressor}, TypeError, "an instance"),
        ({"propensity_model": LinearSVC()}, TypeError, "predict_proba"),
        ({"table": TABLE | {"t": TABLE["y"]}}, ValueError, "from 2 to 10 values, but has 600"),
        ({"terms": "spline"}, ValueError, "terms must be one of"),
        ({"repeats": 0}, ValueError, "repeats"),
        ({"unmeasured": "u"}, ValueError, "needs graph="),
        ({"treated": 1, "control": 1}, ValueError, "control= must say"),
        ({"by": "x"}, ValueError, "600 subgroups"),
        ({"by": "y"}, ValueError, "by must leave out"),
        ({"cluster": "t"}, ValueError, "only one cluster has t=0"),
        ({"weights": -np.ones(600)}, ValueError, "at least 0"),
        ({"table": TABLE | {"t": np.arange(600) == 0}}, ValueError, "only one row"),
        ({"table": TABLE | {"x": np.full(600, np.inf)}}, ValueError, "'x' must be finite"),
        ({"table": TABLE | {"y": TABLE["x"] > 0}}, ValueError, "separate the outcome"),
        ({"table": np.zeros((5, 4))}, TypeError, "table must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        effect(**options)


@pytest.mark.parametrize("terms", ["auto", "linear"])
def test_memory_does_not_grow_with_the_terms(terms):
    rows = 100_000
    table = study(rows) | {"site": np.arange(rows) % 60}
    tracemalloc.start()
    effect(table, categorical="site", terms=terms)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * rows
