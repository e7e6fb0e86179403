"""`effect` against its estimating equations, solved and differentiated numerically."""

import numpy as np
import pytest
from scipy import optimize, special

from cfund import causal

ROWS = 400
RNG = np.random.default_rng(0)
X, FLAG = RNG.normal(size=ROWS), RNG.integers(2, size=ROWS)
DESIGN = np.column_stack([X**0, X, FLAG, X**2, X * FLAG])
TERMS = {"confounders": ["x", "flag"], "squares": "x", "interactions": [("x", "flag")]}
ARMS = np.argmax(np.outer([0, 0.6, -0.3], X) + RNG.gumbel(size=(3, ROWS)), 0)
AMOUNT = ARMS * (1 + X) + X + FLAG + RNG.normal(size=ROWS)
SEEN = RNG.logistic(size=ROWS) < 1.5 + X / 2 - ARMS / 3
SURVEY, SCHOOL = RNG.uniform(1, 4, ROWS), RNG.integers(40, size=ROWS)


def solve(t, y, method, target, survey, seen, school, clip):
    """Return the effect of arm 1 against arm 0, and its sandwich standard error."""
    link = special.expit if set(y) == {0, 1} else lambda eta: eta
    arms, size = np.arange(t.max() + 1)[:, None] == t, DESIGN.shape[1]
    censoring = np.column_stack([DESIGN, *arms[1:]])[:, : 0 if seen.all() else None]
    sizes = np.cumsum([(len(arms) - 1) * size, 2 * size, censoring.shape[1], 4])

    def equations(theta):
        gamma, beta, delta, means, _ = np.split(theta, sizes)
        e = special.softmax(np.vstack([0 * X, gamma.reshape(-1, size) @ DESIGN.T]), 0)
        stays = special.expit(censoring @ delta) if len(delta) else 1
        parts = [*(DESIGN.T * r for r in (arms - e)[1:]), censoring.T * (seen * 1.0 - stays)]
        e = e.clip(clip, 1 - clip)
        for a, m in enumerate(link(beta.reshape(2, -1) @ DESIGN.T)):
            parts.append(DESIGN.T * arms[a] * seen * (y - m))
            g, tilt = (1, 1) if target == "ate" else (arms[1], e[1])
            w = arms[a] * seen * tilt / e[a] / stays
            m, y_or_m = (0 * m if method == "ipw" else m), (m if method == "regression" else y)
            parts += [g * (m - means[2 * a]), w * (y_or_m - m - means[2 * a + 1])]
        return np.vstack(parts) * survey

    def total(theta):
        return equations(theta).sum(1)

    theta = optimize.fsolve(total, np.zeros(sizes[-1]), xtol=1e-11)
    steps = 1e-6 * np.eye(len(theta))
    jacobian = np.array([total(theta + h) - total(theta - h) for h in steps]).T / 2e-6
    contrast = np.r_[np.zeros(len(theta) - 4), -1, -1, 1, 1]
    influence = contrast @ np.linalg.solve(jacobian, equations(theta))
    if school is not None:
        influence = np.bincount(school, influence) * np.sqrt(40 / 39)
    return contrast @ theta, np.linalg.norm(influence)


def check(method, target, binary=False, arms=2, weights=None, seen=None, school=None, clip=None):
    t, y = ARMS % arms, 1.0 * (AMOUNT > 1) if binary else AMOUNT
    seen = np.ones(ROWS, bool) if seen is None else seen
    table = {"x": X, "flag": FLAG, "t": t, "y": np.where(seen, y, np.nan), "school": SCHOOL}
    options = {"method": method, "target": target, "weights": weights, "clip": clip, **TERMS}
    options |= {"cluster": None if school is None else "school", "missing": "weight"}
    result = causal.effect(table, "t", "y", treated=1, terms="linear", **options)
    survey = 1 if weights is None else weights
    expected = solve(t, y, method, target, survey, seen, school, clip or 0)
    assert (result.estimate, result.stderr) == pytest.approx(expected, rel=1e-5)
    assert result.means[1] - result.means[0] == pytest.approx(result.estimate)


targets = pytest.mark.parametrize("target", ["ate", "att"])
methods = pytest.mark.parametrize("method", ["aipw", "ipw", "regression"])


@pytest.mark.parametrize("binary", [False, True])
@targets
@methods
def test_two_arms(method, target, binary):
    check(method, target, binary)


@targets
@methods
def test_three_arms_with_survey_weights_censoring_and_clusters(method, target):
    check(method, target, arms=3, weights=SURVEY, seen=SEEN, school=SCHOOL)


@targets
def test_clipping(target):
    check("ipw", target, clip=0.3)


@pytest.mark.parametrize("cluster", [None, "pair"])
@methods
def test_the_small_sample_error_lies_between_the_sandwich_and_the_jackknife(method, cluster):
    pair = np.arange(80) // 2
    table = {"x": X[:80], "flag": FLAG[:80], "t": ARMS[:80] % 2, "y": AMOUNT[:80], "pair": pair}

    def effect(keep):
        part = {name: column[keep] for name, column in table.items()}
        options = {"method": method, "cluster": cluster, "terms": "linear"}
        return causal.effect(part, "t", "y", ["x", "flag"], **options)

    unit = pair if cluster else np.arange(80)
    left_out = [effect(unit != each).estimate for each in np.unique(unit)]
    jackknife = np.std(left_out) * np.sqrt(len(left_out))
    result = effect(unit >= 0)
    # The sandwich divides residuals by (1 − leverage) to the power 0, and the jackknife to 1.
    expected = result.stderr**0.25 * jackknife**0.75
    assert result._adjusted.stderr(1, 0, kind=0) == pytest.approx(expected, rel=0.05)
    assert np.diff(result.interval) > 2 * 1.96 * expected > 2 * 1.96 * result.stderr
