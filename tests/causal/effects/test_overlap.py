import numpy as np
import pytest
from scipy import special
from sklearn.dummy import DummyClassifier

from cfund import causal
from cfund.causal import PositivityError

ROWS = 4000
X, OTHER, NOISE = np.random.default_rng(0).normal(size=(3, ROWS))
DRAW = np.random.default_rng(1).random(ROWS)


def effect(propensity, columns=None, **options):
    """The effect is 2 on every row."""
    columns = columns or {"x": X}
    t = propensity > DRAW
    return causal.effect(columns | {"t": t, "y": 2 * t + X + NOISE}, "t", "y", columns, **options)


def assert_right(result):
    assert abs(result.estimate - 2) < 3 * result.stderr
    assert result.overlap_failures == ()


@pytest.mark.parametrize("method", ["aipw", "ipw", "regression"])
@pytest.mark.parametrize("target", ["ate", "att"])
@pytest.mark.parametrize("propensity", [X > 0, special.expit(6 * X)], ids=["split", "steep"])
def test_separated_arms_are_refused(propensity, target, method):
    with pytest.raises(PositivityError, match=r"propensity above 0.99.*most in x.*trim=") as caught:
        effect(propensity, method=method, target=target)
    assert "att" not in str(caught.value)


@pytest.mark.parametrize("propensity", [special.expit(1.5 * X), special.expit(X / 2 - 4.7)])
def test_strong_confounding_or_a_rare_treatment_is_no_failure(propensity):
    assert_right(effect(propensity))


def test_propensities_near_zero_hurt_only_the_average_effect():
    x = np.where(OTHER > 0, X, X - 12)
    with pytest.raises(PositivityError, match=r"propensity below 0.01.*target='att'"):
        effect(special.expit(x), {"x": x})
    assert_right(effect(special.expit(x), {"x": x}, target="att"))


@pytest.mark.parametrize("site", [np.where(X > 1, "north", "south"), 1 * (X > 1)])
def test_a_stratum_with_one_arm(site):
    columns = {"x": X, "site": site}
    stratum = rf"stratum site=('north'|1), which is {np.sum(X > 1)} of the 4,000 rows \(15.\d%\)"
    with pytest.raises(PositivityError, match=stratum + ", has no control rows"):
        effect(np.where(X > 1, 1, 0.5), columns, extrapolate=True)
    with pytest.raises(PositivityError, match="has no control rows"):
        effect(np.where(X > 1, 1, 0.5), columns, target="att")
    with pytest.raises(PositivityError, match=stratum + ", has no treated rows"):
        effect(np.where(X > 1, 0, 0.5), columns)
    assert_right(effect(np.where(X > 1, 0, 0.5), columns, target="att"))
    trimmed = effect(np.where(X > 1, 1, 0.5), columns, trim=0.01)
    assert_right(trimmed)
    assert trimmed.trimmed == {False: 0, True: np.sum(X > 1)}
    assert np.array_equal(trimmed.used, X <= 1)


@pytest.mark.parametrize(
    ("always_treated", "columns", "message"),
    [
        ((X > 0) & (OTHER > 0), {"a": X > 0, "b": OTHER > 0}, "stratum a=True, b=True"),
        (np.round(X) == 0, {"grade": np.round(X)}, "stratum grade=0,"),
        (X > 1, {"x": X}, r"have x outside \[.*range of the control rows"),
    ],
)
def test_gaps_that_the_propensity_model_smooths_over(always_treated, columns, message):
    with pytest.raises(PositivityError, match=message):
        effect(np.where(always_treated, 1, 0.4), columns, terms="linear")
    with pytest.raises(PositivityError):
        effect(np.where(always_treated, 1, 0.4), columns)


def test_a_term_that_one_arm_cannot_estimate():
    with pytest.raises(PositivityError, match="among the control rows, dose is constant"):
        effect(0.5, {"x": X, "dose": np.where(DRAW < 0.02, OTHER, 0)})


def test_one_row_with_most_of_the_weight():
    x = X.copy()
    x[DRAW.argmin()] = -11
    with pytest.raises(PositivityError, match=r"one treated row.*carries \d+% of"):
        effect(special.expit(X), {"x": x}, method="ipw", terms="linear")


def test_too_few_rows_for_the_terms():
    wide = dict(enumerate(np.random.default_rng(2).normal(size=(30, ROWS))))
    with pytest.raises(PositivityError, match="treated rows are too few for a model of 31 terms"):
        effect(0.004, wide)


def test_the_ways_on():
    steep = special.expit(6 * X)
    assert_right(effect(steep, trim=0.05))
    result = effect(steep, method="regression", extrapolate=True)
    assert abs(result.estimate - 2) < 3 * result.stderr
    assert "Overlap fails" in repr(result)


def test_weights_that_leave_the_arms_far_apart():
    propensity, blind = np.where(abs(X) > 0.7, 0.8, 0.2), DummyClassifier()
    with pytest.raises(PositivityError, match=r"leave the arms 1.\d+ SD apart in -0.6\d+ < x <="):
        effect(propensity, propensity_model=blind, repeats=1, rng=0)
    plain = effect(propensity, terms="linear")
    assert abs(plain.balance["x"].after) < 0.01
    assert "terms='auto' may mend that" in " ".join(repr(plain).split())
    assert max(abs(each.after) for each in effect(propensity).balance.values()) < 0.1


def test_rows_that_never_have_an_outcome():
    table = {"x": X, "t": DRAW < 0.5, "y": np.where(X > 1, np.nan, NOISE)}
    with pytest.raises(PositivityError, match="no chance of having an outcome"):
        causal.effect(table, "t", "y", "x", missing="weight")


def test_collapsed_weights_are_no_excuse_for_a_gap():
    # One row carries much of its arm, which makes the weighted means too noisy to prove anything.
    x = X.copy()
    x[DRAW.argmin()] = -5.2
    result = effect(special.expit(1.5 * X), {"x": x}, terms="linear")
    assert result.effective_sample_size[True] < 10
    assert "SD apart in x" in result.overlap_failures[0]
