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


def stacked(x, t, y, method, target, clip=(0, 1)):
    """Solve the estimating equations with a root finder; differentiate them numerically."""
    link = special.expit if set(y) == {0, 1} else lambda eta: eta

    def equations(theta):
        gamma, *betas = theta[:-4].reshape(3, -1)
        e = special.expit(x @ gamma)
        parts = [x.T * (t - e)]
        e = e.clip(*clip)
        for a, beta in enumerate(betas):
            m = link(x @ beta)
            parts.append(x.T * (t == a) * (y - m))
            w = (t == a) * (1 if target == "ate" else e) / (e if a else 1 - e)
            g = np.ones(len(t)) if target == "ate" else t
            m, y_or_m = (0 * m if method == "ipw" else m), (m if method == "regression" else y)
            parts += [g * (m - theta[-4 + 2 * a]), w * (y_or_m - m - theta[-3 + 2 * a])]
        return np.vstack(parts)

    def total(theta):
        return equations(theta).sum(1)

    theta = optimize.fsolve(total, np.zeros(3 * x.shape[1] + 4), xtol=1e-12)
    steps = 1e-6 * np.eye(len(theta))
    jacobian = np.array([total(theta + h) - total(theta - h) for h in steps]).T / 2e-6
    contrast = np.r_[np.zeros(len(theta) - 4), -1, -1, 1, 1]
    return contrast @ theta, np.linalg.norm(contrast @ np.linalg.solve(jacobian, equations(theta)))


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("target", ["ate", "att"])
@pytest.mark.parametrize("method", METHODS)
def test_estimates_and_errors_solve_the_stacked_equations(method, target, binary):
    x, t, y = TABLE["x"], TABLE["t"], 1.0 * (TABLE["y"] > 1) if binary else TABLE["y"]
    b, c = TABLE["site"] == "b", TABLE["site"] == "c"
    design = np.column_stack([x**0, x, b, c, x**2, x * b, x * c])
    options = {"squares": ["x"], "interactions": [("x", "site")]}
    result = effect(TABLE | {"y": y}, method=method, target=target, **options)
    estimate, stderr = stacked(design, t, y, method, target)
    assert (result.estimate, result.stderr) == pytest.approx((estimate, stderr), rel=1e-5)
    assert result.interval == pytest.approx(stats.norm.interval(0.95, estimate, stderr), rel=1e-5)
    assert result.means[1] - result.means[0] == pytest.approx(result.estimate)


@pytest.mark.parametrize("target", ["ate", "att"])
def test_clipping_is_reported_and_in_the_sandwich(target):
    result = effect(confounders="x", method="ipw", target=target, clip=0.3)
    design = np.vander(TABLE["x"], 2)
    expected = stacked(design, TABLE["t"], TABLE["y"], "ipw", target, (0.3, 0.7))
    assert (result.estimate, result.stderr) == pytest.approx(expected, rel=1e-5)
    assert f"Clipping changed {np.sum(abs(result.propensity - 0.5) > 0.2)} " in repr(result)
    assert effect().clipped == 0


def test_aipw_survives_either_wrong_model():
    rng = np.random.default_rng(1)
    x = rng.uniform(-2, 2, 40_000)
    curved, straight = x**2 - 4 / 3 + x, x
    for logit, mean, wrong in ((0.6 * curved, straight, None), (straight, curved, "regression")):
        t = rng.random(len(x)) < special.expit(logit)
        table = {"x": x, "t": t, "y": t * (2 + mean) + 2 * mean + rng.normal(size=len(x))}
        result, naive = effect(table, "x"), effect(table, "x", method=wrong or "ipw")
        assert abs(result.estimate - 2) < 3 * result.stderr
        assert abs(naive.estimate - 2) > 5 * naive.stderr


def test_diagnostics():
    result = effect(method="ipw")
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
    assert list(result.balance) == ["x", "site='a'", "site='b'", "site='c'"]
    assert result.columns == {"x": "numeric", "site": "categorical ('a', 'b', 'c')"}
    ratio = np.exp(0.91 * result.estimate / TABLE["y"].std(ddof=1))
    assert result.e_value == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)))
    assert 1 < result.e_value_interval < result.e_value
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_e_value_of_a_risk_ratio():
    table = {"t": np.repeat([1, 0], 1000), "y": np.repeat([1, 0, 1, 0], [390, 610, 100, 900])}
    result = effect(table, [])
    low = stats.contingency.relative_risk(390, 1000, 100, 1000).confidence_interval().low
    assert result.e_value == pytest.approx(3.9 + np.sqrt(3.9 * 2.9))
    assert result.e_value_interval == pytest.approx(low + np.sqrt(low * (low - 1)), rel=1e-3)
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


def test_codes_are_numbers_until_declared():
    coded = TABLE | {"site": np.unique(TABLE["site"], return_inverse=True)[1]}
    assert effect(coded).columns["site"] == "numeric"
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
@pytest.mark.parametrize("value", [1.0, 0.1])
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
        result = effect(table, "x", outcome_model=DecisionTreeRegressor(max_depth=3), rng=0)
        assert abs(result.estimate - 2) < 3 * result.stderr < effect(table, "x").estimate - 2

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
        ({"trim": 0.5}, ValueError, "leaves 0 treated rows"),
        ({"outcome_model": "logistic"}, ValueError, "outcome of 0 and 1"),
        ({"outcome_model": DummyClassifier()}, ValueError, "outcome of 0 and 1"),
        ({"outcome_model": DummyRegressor(), "method": "ipw"}, ValueError, "needs method='aipw'"),
        ({"outcome_model": DummyRegressor(), "folds": 500}, ValueError, "folds must be at most"),
        ({"outcome_model": DummyRegressor}, TypeError, "an instance"),
        ({"propensity_model": LinearSVC()}, TypeError, "predict_proba"),
        ({"table": TABLE | {"t": TABLE["site"]}}, ValueError, "must have two values, but has 3"),
        ({"table": TABLE | {"t": np.arange(600) == 0}}, ValueError, "only one row"),
        ({"table": TABLE | {"x": np.full(600, np.inf)}}, ValueError, "'x' must be finite"),
        ({"table": TABLE | {"y": TABLE["x"] > 0}}, ValueError, "separate the outcome"),
        ({"table": np.zeros((5, 4))}, TypeError, "table must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        effect(**options)


def test_memory_does_not_grow_with_the_terms():
    rows = 100_000
    table = study(rows) | {"site": np.arange(rows) % 60}
    tracemalloc.start()
    effect(table, categorical="site")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 8 * rows
