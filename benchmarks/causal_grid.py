"""Coverage, refusals and widths of `causal.effect` with default settings, on awkward data.

Run it as ``python -m benchmarks.causal_grid``, with one BLAS thread. It exits with an error unless
every scenario's 95% intervals cover at least 93% of the time and, where the models are plain lines,
are seldom refused and at most 15% wider than the textbook's: plain terms, ± 1.96 sandwich errors.
"""

import argparse
import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from scipy.special import expit, ndtr

from cfund import causal

LEAST_COVERAGE = 0.93
MOST_WIDTH = 1.15
MOST_REFUSED = 0.005
BATCH, MOST_RUNS = 400, 4000
ROLES = ("t", "y", "truth", "w", "school", "z")  # Every other column is a confounder.


@dataclass
class Scenario:
    """`draw(rng, rows)` gives a table. Its column "truth", or else 0, is each row's effect."""

    name: str
    draw: Callable[[np.random.Generator, int], dict[str, np.ndarray]]
    rows: tuple[int, ...]
    options: dict = field(default_factory=dict)
    is_linear: bool = False


def table(rng, columns, logit, mean, effect=0.0, binary=False):
    """Add a treatment and an outcome. If `binary`, `mean` and `effect` are log odds."""
    t = rng.logistic(size=len(logit)) < logit
    if binary:
        y, effect = (
            rng.logistic(size=len(t)) < mean + effect * t,
            expit(mean + effect) - expit(mean),
        )
    else:
        y = mean + effect * t + rng.normal(size=len(t))
    return columns | {"t": t, "y": y, "truth": effect + 0 * mean}


def linear(rng, rows, columns=5, strength=0.7, treated=0.0, risk=None, effect=1.0):
    x = rng.normal(size=(columns, rows))
    score = x.sum(0) / np.sqrt(columns)
    named = {f"x{i}": each for i, each in enumerate(x)}
    if risk is not None:
        return table(rng, named, strength * score + treated, 0.7 * score + risk, effect / 2, True)
    return table(rng, named, strength * score + treated, score, effect * (1 + x[0] / 2))


def mixed(rng, rows):
    x = {"age": rng.normal(size=rows), "sex": rng.integers(2, size=rows)}
    x |= {"grade": rng.integers(5, size=rows), "children": rng.poisson(1.2, rows)}
    x |= {"income": rng.lognormal(0, 0.6, rows)}
    score = (x["age"] + x["sex"] + x["grade"] / 2 + x["children"] / 2 + x["income"] - 3.3) / 1.6
    return table(rng, x, 0.7 * score, score, 1.0)


def trial(rng, rows, risk):
    return {"t": np.arange(rows) < rows // 11, "y": rng.random(rows) < risk}


def coded(rng, rows, values=4, binary=False):
    region = rng.integers(1, values + 1, rows)
    high = np.isin(region % 4, [2, 3])
    return table(rng, {"region": region}, 2.2 * high - 1.1, 3 * high - 2, binary=binary)


def curved(rng, rows, size=1.0, others=0, binary=False, treated=0.0):
    z, *rest = rng.normal(size=(1 + others, rows))
    columns = {"age": 50 + 12 * z} | {f"x{i}": each for i, each in enumerate(rest)}
    logit = size * (np.minimum(z**2, 4) / 2 - 0.5) - 0.5 + treated + 0.2 * sum(rest)
    return table(rng, columns, logit, size * (z**2 - 1) + 0.3 * sum(rest), binary=binary)


def skewed(rng, rows, spread=1.0, zeros=0.0):
    z, none = rng.normal(size=rows), rng.random(rows) < zeros
    score = np.where(none, 1.0, z)
    return table(rng, {"income": np.exp(10 + spread * z) * ~none}, 0.7 * score, score)


def threshold(rng, rows):
    age = rng.uniform(40, 90, rows)
    return table(rng, {"age": age}, 1.5 * (age >= 65) - 0.7, 2 * (age >= 65) + age / 20)


def interacting(rng, rows):
    a, b, c = rng.normal(size=(3, rows))
    return table(rng, {"a": a, "b": b, "c": c}, 0.5 * (a * b).clip(-3, 3) + c / 2, a * b + c)


def three_way(rng, rows):
    a, b, c, d = rng.normal(size=(4, rows))
    columns = {"a": a, "b": b, "c": c, "d": d}
    return table(rng, columns, 0.5 * (a * b * c).clip(-3, 3) + d / 2, a * b * c + d)


def body_mass(rng, rows):
    """Obesity confounds, but the table has only height and weight."""
    age, height = rng.uniform(30, 80, rows), rng.normal(170, 9, rows)
    index = rng.lognormal(np.log(27), 0.17, rows)
    columns = {"age": age, "height": height, "weight": index * (height / 100) ** 2}
    return table(rng, columns, 1.5 * (index >= 30) + age / 50 - 1.6, 2 * (index >= 30) + age / 20)


def guideline(rng, rows):
    """Those who meet three conditions are treated more often, and fare worse."""
    age, pressure = rng.uniform(40, 90, rows), rng.normal(135, 18, rows)
    columns = {"age": age, "pressure": pressure, "diabetes": rng.random(rows) < 0.5}
    meets = (age >= 60) & (pressure >= 130) & columns["diabetes"]
    return table(rng, columns, 1.8 * meets - 0.6, 2 * meets + age / 20 + pressure / 40)


def clustered(rng, rows, schools, whole=True, uneven=False, binary=False):
    """Schools share part of the outcome, and of the effect. If `whole`, schools are treated."""
    sizes = rng.lognormal(0, 0.8 * uneven, schools)
    school = rng.choice(schools, rows, p=sizes / sizes.sum())
    (wealth, shared, gain), x = rng.normal(size=(3, schools)), rng.normal(size=rows)
    t = rng.logistic(size=rows) < x / 2 + wealth[school] / 2
    if whole:
        t = (rng.logistic(size=schools) < wealth / 2)[school]
    mean = x / 2 + (wealth / 2 + shared / 2)[school] + t * gain[school] * 0.3 * (not binary)
    y = rng.logistic(size=rows) < mean - 1 if binary else mean + rng.normal(size=rows)
    return {"x": x, "wealth": wealth[school], "school": school, "t": t, "y": y}


def surveyed(rng, rows):
    """Those who gain most are sampled four times as often, and weigh a quarter as much."""
    gains, x = rng.random(rows) < 0.8, rng.normal(size=rows)
    drawn = table(rng, {"x": x}, 0.7 * x, x, 2.0 * gains - 1)
    return drawn | {"w": np.where(gains, 1, 4) * rng.lognormal(0, 0.4, rows), "truth": 0 * x}


def censored(rng, rows):
    drawn = linear(rng, rows, columns=3)
    lost = rng.logistic(size=rows) < drawn["x0"] * (2 * drawn["t"] - 1) * 0.7 - 1.2
    return drawn | {"y": np.where(lost, np.nan, drawn["y"])}


def three_arms(rng, rows):
    z = rng.normal(size=rows)
    t = np.argmax(np.array([0 * z, z / 2, np.abs(z) - 1]) + rng.gumbel(size=(3, rows)), 0)
    return {"x": z, "t": t, "y": z + z**2 + (t == 1) + rng.normal(size=rows)}


def instrumented(rng, rows):
    x, hidden = rng.normal(size=(2, rows))
    z = rng.random(rows) < ndtr(x**2 / 2 - 0.5)
    t = z + x / 2 + hidden > 0.5
    return {"x": x, "z": z, "t": t, "y": x**2 + hidden + rng.normal(size=rows)}


SCHOOLS = {"cluster": "school"}
SCENARIOS = [
    Scenario("Linear, 5 confounders", linear, (200, 1000, 5000), is_linear=True),
    Scenario("Linear, mixed columns", mixed, (300, 2000), is_linear=True),
    Scenario("Logistic, 5 confounders", partial(linear, risk=-1), (300, 2000), is_linear=True),
    Scenario("Linear, 2 confounders", partial(linear, columns=2), (50,)),
    Scenario("Strong confounding", partial(linear, strength=1.5), (300, 2000)),
    Scenario("10% treated, 20 confounders", partial(linear, columns=20, treated=-2.4), (1000,)),
    Scenario("3% treated", partial(linear, treated=-3.7), (1000, 5000)),
    Scenario("Trial of 50 against 500, 3% risk", partial(trial, risk=0.03), (550,)),
    Scenario("Trial of 50 against 500, 0.5% risk", partial(trial, risk=0.005), (550,)),
    Scenario("2% risk", partial(linear, risk=-4.3), (500, 5000)),
    Scenario("3% risk, 10% treated", partial(linear, risk=-3.7, treated=-2.4), (1000,)),
    Scenario("Region coded 1 to 4", coded, (100, 4000)),
    Scenario("Region coded 1 to 20", partial(coded, values=20), (400, 4000)),
    Scenario("Coded region, binary outcome", partial(coded, binary=True), (1000,)),
    Scenario("U-shaped age", curved, (100, 500, 20_000)),
    Scenario("Faintly U-shaped age", partial(curved, size=0.25), (200, 1000)),
    Scenario("U-shaped age among 10", partial(curved, others=9), (1000,)),
    Scenario("U-shaped age, binary outcome", partial(curved, binary=True), (1000,)),
    Scenario("U-shaped age, 7% treated", partial(curved, treated=-2.3), (1000,)),
    Scenario("Skewed income", skewed, (200, 4000)),
    Scenario("Very skewed income", partial(skewed, spread=2), (1000,)),
    Scenario("Income, 30% of it zero", partial(skewed, zeros=0.3), (300, 4000)),
    Scenario("A jump at age 65", threshold, (500, 4000)),
    Scenario("Interacting confounders", interacting, (300, 4000)),
    Scenario("A product of three confounders", three_way, (500, 2000)),
    Scenario("Obesity, from height and weight", body_mass, (500, 2000)),
    Scenario("A guideline with three conditions", guideline, (500, 2000)),
    Scenario("16 schools, treated whole", partial(clustered, schools=16), (480,), SCHOOLS),
    Scenario(
        "60 uneven schools, treated whole",
        partial(clustered, schools=60, uneven=True),
        (1200,),
        SCHOOLS,
    ),
    Scenario(
        "40 schools, binary outcome", partial(clustered, schools=40, binary=True), (1200,), SCHOOLS
    ),
    Scenario(
        "15 schools, pupils treated", partial(clustered, schools=15, whole=False), (900,), SCHOOLS
    ),
    Scenario("Survey weights", surveyed, (300, 2000), {"weights": "w"}),
    Scenario("25% of outcomes missing", censored, (300, 2000), {"missing": "weight"}),
    Scenario("Three arms", three_arms, (300, 2000), {"treated": 2}),
    Scenario("An instrument", instrumented, (500, 4000), {"instrument": "z"}),
    Scenario("On the treated, U-shaped age", curved, (1000,), {"target": "att"}),
]


def simulate(scenario, rows, seed):
    """Return the runs, coverage and share refused; and the textbook's coverage and width.

    Batches are run until the coverage is two of its standard errors from the bound.
    """
    rng = np.random.default_rng([seed, rows, zlib.crc32(scenario.name.encode())])
    truth = np.mean(scenario.draw(rng, 1_000_000).get("truth", 0))
    ours, textbook = np.full((2, MOST_RUNS, 2), np.nan)

    def coverage(intervals):
        low, high = intervals[~np.isnan(intervals[:, 0])].T
        return np.mean((low <= truth) & (truth <= high))

    for run in range(MOST_RUNS):
        drawn = scenario.draw(rng, rows)
        confounders = [name for name in drawn if name not in ROLES]
        effect = partial(causal.effect, drawn, "t", "y", confounders, **scenario.options)
        with contextlib.suppress(ValueError):
            ours[run] = effect().interval
        if run < BATCH:  # It is only for comparison.
            with contextlib.suppress(ValueError):
                plain = effect(terms="linear")
                textbook[run] = plain.estimate + 1.96 * plain.stderr * np.array([-1, 1])
        if (runs := run + 1) % BATCH == 0:
            error = np.sqrt(LEAST_COVERAGE * (1 - LEAST_COVERAGE) / runs)
            if abs(coverage(ours) - LEAST_COVERAGE) > 2 * error:
                break
    both = ~np.isnan(ours + textbook)[:, 0]
    width = np.median(np.diff(ours[both])) / np.median(np.diff(textbook[both]))
    return runs, coverage(ours), np.isnan(ours[:runs, 0]).mean(), coverage(textbook), width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the scenarios' names")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    failures = []
    print("| Scenario | Rows | Runs | Coverage | Refused | Textbook's coverage | Relative width |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for scenario in SCENARIOS:
        for rows in scenario.rows if re.search(options.only, scenario.name) else ():
            runs, covered, refused, plain, width = simulate(scenario, rows, options.seed)
            figures = (
                f"{rows:,} | {runs:,} | {covered:.1%} | {refused:.1%} | {plain:.0%} | {width:.2f}"
            )
            print(f"| {scenario.name} | {figures} |", flush=True)
            is_costly = scenario.is_linear and (width > MOST_WIDTH or refused > MOST_REFUSED)
            if is_costly or not covered >= LEAST_COVERAGE:
                failures.append(f"{scenario.name}, {rows} rows")
    if failures:
        raise SystemExit(f"out of bounds: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
