"""cfund's IPW with its interval and diagnostics, beside DoWhy's point estimate.

Each table is timed with the same model as DoWhy's, and with cfund's default settings.

DoWhy holds SciPy back, so install it without its dependencies, as docs/benchmarks.md does. It
gets its quickest path: the model and estimand are made beforehand, and only `estimate_effect` is
timed.
"""

import argparse
import re
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pandas as pd

from benchmarks.harness import Table, check, race
from cfund import causal

# Rows, numeric confounders, and categorical ones of five labels.
WORKLOADS = [(2_000, 10, 0), (200_000, 10, 0), (200_000, 7, 3), (1_000_000, 10, 0)]
UNSEEN = [(500, 3, 1), (30_000, 60, 0), (600_000, 2, 1)]
LARGE_ROWS = 10_000_000


def make_table(rows: int, numeric: int, categorical: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns, risk = {}, np.zeros(rows)
    for index in range(numeric):
        columns[f"x{index}"] = rng.normal(size=rows)
        risk += columns[f"x{index}"] / np.sqrt(numeric)
    for index in range(categorical):
        codes = rng.integers(5, size=rows)
        columns[f"c{index}"] = pd.Categorical.from_codes(codes, list("abcde"))
        risk += 0.1 * (codes - 2)
    treated = rng.logistic(size=rows) < 0.7 * risk
    return pd.DataFrame(columns | {"t": treated, "y": 2 * treated + risk + rng.normal(size=rows)})


def ours(table: pd.DataFrame, method: str = "ipw", terms: str = "linear") -> float:
    return causal.effect(table, "t", "y", table.columns[:-2], method=method, terms=terms).estimate


def dowhy_call(table: pd.DataFrame):
    from dowhy import CausalModel

    model = CausalModel(table.copy(), "t", "y", common_causes=list(table.columns[:-2]))
    estimand = model.identify_effect(proceed_when_unidentifiable=True)
    # The same estimator as cfund's: normalised weights, not clipped.
    options = {"weighting_scheme": "ips_normalized_weight", "min_ps_score": 0, "max_ps_score": 1}

    def call() -> float:
        # DoWhy keeps propensities in the table, and would not fit its model a second time.
        model._data.drop(columns="propensity_score", errors="ignore", inplace=True)
        method = "backdoor.propensity_score_weighting"
        return model.estimate_effect(estimand, method, method_params=options).value

    return call


def report_memory() -> None:
    table = make_table(LARGE_ROWS, 10, 0)
    size = table.memory_usage().sum()
    print(f"\n### {LARGE_ROWS:,} rows, 10 confounders: a table of {size / 1e6:.0f} MB\n")
    print("| Method | Seconds | Peak memory beyond the table |\n|---|--:|--:|")
    for method, terms in (("ipw", "linear"), ("aipw", "auto")):
        tracemalloc.start()
        start = time.perf_counter()
        check(method, ours(table, method, terms), 2.0, 0.01)
        seconds, peak = time.perf_counter() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {method}, {terms} | {seconds:.1f} | {peak / size:.2f}× the table |", flush=True)


def run(options: argparse.Namespace) -> list[Table]:
    warnings.filterwarnings("ignore", module="dowhy")
    measured = {}
    for rows, numeric, categorical in UNSEEN if options.unseen else WORKLOADS:
        name = f"{rows:,} rows, {numeric} numeric" + f", {categorical} categorical" * (
            categorical > 0
        )
        if re.search(options.rows, name):
            table = make_table(rows, numeric, categorical)
            calls = {"cfund": partial(ours, table), "DoWhy": dowhy_call(table)}
            check(name, calls["cfund"](), calls["DoWhy"](), 0.02)  # DoWhy's model is penalised.
            measured[name] = race(calls | {"defaults": partial(ours, table, "aipw", "auto")})
    tables = []
    for title, who in (("IPW with its interval", "cfund"), ("Default settings", "defaults")):
        results = Table(f"{title}, against a point estimate")
        for name, times in measured.items():
            results.add(name, times[who], {"DoWhy": times["DoWhy"]})
        tables.append(results.close())
    if re.search(options.rows, "memory") and not options.unseen:
        report_memory()
    return tables
