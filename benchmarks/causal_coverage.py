"""How often cfund.causal's 95% intervals cover a known truth, method by method.

Run it as ``python -m benchmarks.causal_coverage``. It exits with an error unless every interval
covers 93 to 97% of the time and every estimate is unbiased, apart from the rows that show what a
wrong model does to a method that relies on it.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

from cfund import causal

FRONT_DOOR = causal.Graph("x -> m -> y; x <-> y").identify("x", "y")
POPULATION = 4_000_000
MOST_BIAS = 0.1  # In standard deviations of the estimate. The simulation's own error is 0.022.


def population(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """Draw confounders, treatment and outcomes, with both potential means beside them.

    The treatment and both outcomes depend on x², and the effect varies with the confounders.
    """
    x, z, site = rng.uniform(-2, 2, rows), rng.normal(size=rows), rng.integers(3, size=rows)
    curve = x**2 - 4 / 3
    table = {"x": x, "z": z, "site": site}
    table["t"] = rng.random(rows) < expit(0.4 * x + 0.3 * curve - 0.4 * z + 0.4 * (site == 1) - 0.4)
    untreated = x + 0.8 * curve + 0.5 * z + (site == 1)
    treated = untreated + 2 + 0.5 * x + 0.5 * (site == 2)
    rates = expit(0.5 * untreated - 1), expit(0.5 * treated - 1)
    table["amount"] = np.where(table["t"], treated, untreated) + rng.normal(0, 1 + 0.2 * abs(x))
    table["event"] = rng.random(rows) < np.where(table["t"], rates[1], rates[0])
    table["amount effect"], table["event effect"] = treated - untreated, rates[1] - rates[0]
    return table


def one_wrong(rng: np.random.Generator, rows: int, wrong: str) -> dict[str, np.ndarray]:
    """Draw an effect of 2, where only the `wrong` model needs an x² that it is not given."""
    x = rng.uniform(-2, 2, rows)
    curve = x**2 - 4 / 3
    t = rng.random(rows) < expit(0.6 * x + 0.4 * curve * (wrong == "propensity"))
    mean = x + curve * (wrong == "outcome")
    return {"x": x, "t": t, "y": mean + t * (2 + mean) + rng.normal(size=rows)}


def strata(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """Draw three treatments and four equal strata. Under treatment a, the rate is 0.35 + 0.1 a."""
    z = rng.integers(4, size=rows)
    t = rng.binomial(2, 0.25 + z / 6)
    rate = 0.05 + 0.2 * z + 0.1 * t
    return {"z": z, "t": t, "event": rng.random(rows) < rate, "amount": rng.exponential(rate)}


def front_door(rng: np.random.Generator, rows: int) -> dict[str, np.ndarray]:
    """Draw x → m → y with a hidden cause of x and y. The effect is 0.5 × 0.4."""
    hidden = rng.random(rows) < 0.5
    x = rng.random(rows) < 0.25 + 0.5 * hidden
    m = rng.random(rows) < 0.2 + 0.5 * x
    return {"x": x, "m": m, "y": rng.random(rows) < 0.1 + 0.4 * m + 0.4 * hidden}


def errors(
    rng: np.random.Generator, rows: int, truths: dict[tuple[str, str], float]
) -> Iterator[tuple[str, bool, np.ndarray]]:
    """Yield each case's name, whether it should hold, and its estimate and interval less truth."""
    table = population(rng, rows)
    terms = {"confounders": ["x", "z", "site"], "categorical": "site", "squares": "x"}
    terms |= {"terms": "linear"}
    for ((outcome, target), truth), method in product(
        truths.items(), ("regression", "ipw", "aipw")
    ):
        result = causal.effect(table, "t", outcome, **terms, method=method, target=target)
        yield (
            f"{method}, {target}, {outcome}",
            True,
            np.r_[result.estimate, result.interval] - truth,
        )
    learners = {"propensity_model": LogisticRegression(), "outcome_model": LinearRegression()}
    result = causal.effect(table, "t", "amount", **terms, **learners, repeats=1, rng=rng)
    error = np.r_[result.estimate, result.interval] - truths["amount", "ate"]
    yield "aipw, ate, amount, cross-fitted", True, error
    for wrong, relies_on_it in (("propensity", "ipw"), ("outcome", "regression")):
        table = one_wrong(rng, rows, wrong)
        for method in ("aipw", relies_on_it):
            result = causal.effect(table, "t", "y", ["x"], method=method, terms="linear")
            error = np.r_[result.estimate, result.interval] - 2
            yield f"{method}, wrong {wrong} model", method == "aipw", error
    table = strata(rng, rows)
    for outcome in ("amount", "event"):
        adjusted = causal.adjust(table, "t", outcome, ["z"])
        for name, value, truth in (
            ("mean", adjusted.adjusted[2], 0.55),
            ("stratum's mean", adjusted.strata[1][1], 0.35),
            ("difference", adjusted.difference(2, 0), 0.2),
        ):
            yield f"adjust, {name}, {outcome}", True, np.r_[value, value.interval] - truth
    value = FRONT_DOOR.difference(front_door(rng, rows), True, False, resamples=300, rng=rng)
    yield "front door, difference", True, np.r_[value, value.interval] - 0.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=2000)
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)

    everyone = population(rng, POPULATION)
    truths = {
        (outcome, target): everyone[f"{outcome} effect"].mean(where=rows)
        for outcome in ("amount", "event")
        for target, rows in (("ate", True), ("att", everyone["t"]))
    }
    cases = defaultdict(list)
    for _ in range(options.simulations):
        for name, should_hold, error in errors(rng, options.rows, truths):
            cases[name, should_hold].append(error)

    failures = []
    print("| Case | Coverage | Bias, in SDs |\n|---|--:|--:|")
    for (name, should_hold), runs in cases.items():
        error, low, high = np.transpose(runs)
        coverage, bias = np.mean((low <= 0) & (high >= 0)), error.mean() / error.std()
        print(f"| {name} | {coverage:.1%} | {bias:+.2f} |")
        if should_hold and not (0.93 <= coverage <= 0.97 and abs(bias) < MOST_BIAS):
            failures.append(name)
    if failures:
        raise SystemExit(f"out of bounds: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
