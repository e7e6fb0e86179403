"""How often `Graph.test` rejects true graphs, and how often it finds an arrow that one lacks.

Run it as ``python -m benchmarks.causal_graph_tests``, with one BLAS thread. Any BIF files that are
named after it are sampled too. It exits with an error if a true graph is rejected too often.
"""

import argparse
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
from scipy import stats
from scipy.special import expit

from cfund import bayes, causal

ONE_CAUSE, THREE_CAUSES = causal.Graph("z -> {a b}"), causal.Graph("{u -> v -> z} -> {a b}")


def normal(rng, rows, leak):
    z, first, second = rng.normal(size=(3, rows))
    return ONE_CAUSE, {"z": z, "a": z + first, "b": z + second + leak * first}


def skewed(rng, rows, leak):
    graph, table = normal(rng, rows, leak)
    return graph, {name: np.exp(values) for name, values in table.items()}


def logistic(rng, rows, leak, offset=0):
    z = rng.normal(size=rows)
    a = rng.random(rows) < expit(2 * z + offset)
    return ONE_CAUSE, {"z": z, "a": a, "b": rng.random(rows) < expit(2 * z + offset + 5 * leak * a)}


def three_causes(rng, rows, leak, shape):
    u, v, z = rng.normal(size=(3, rows)).cumsum(0) / np.sqrt([[1], [2], [3]])
    first, second = rng.normal(size=(2, rows))
    a, b = (shape(u + v - z + u * z / 2 + noise) for noise in (first, second + leak * first))
    return THREE_CAUSES, {"u": u, "v": np.exp(v), "z": z, "a": a, "b": b}


def sparse(rng, rows, leak):
    """Twelve rare findings, which share a cause of ten values."""
    z = rng.integers(10, size=rows)
    table = {f"x{i}": rng.random(rows) < 0.002 * (1 + z) for i in range(12)}
    table["x1"] |= table["x0"] & (rng.random(rows) < 2 * leak)
    return causal.Graph(f"z -> {{{' '.join(table)}}}"), table | {"z": z}


def sampled(rng, rows, leak, network):
    graph = nx.DiGraph(network.edges)
    if leak:
        graph.remove_edge(*network.edges[rng.integers(len(network.edges))])
    return causal.Graph(graph), network.sample(rows, rng=rng)


CASES = [
    ("Normal", normal, 2000),
    ("Skewed", skewed, 2000),
    ("Skewed", skewed, 20_000),
    ("Logistic", logistic, 2000),
    ("Logistic", logistic, 20_000),
    ("Logistic, 2% events", partial(logistic, offset=-5.5), 2000),
    ("Three causes, skewed", partial(three_causes, shape=np.exp), 10_000),
    ("Three causes, binary", partial(three_causes, shape=lambda x: x > 0), 10_000),
    ("Twelve rare findings", sparse, 2000),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", type=Path)
    parser.add_argument("--simulations", type=int, default=400)
    options = parser.parse_args()
    cases = [(*case, options.simulations) for case in CASES]
    for path in options.networks:  # Each has hundreds of claims.
        draw = partial(sampled, network=bayes.Network.read(path))
        cases.append((path.name.partition(".")[0], draw, 2000, options.simulations // 4))
    rng, failures = np.random.default_rng(0), []
    print("| Data | Rows | True graph rejected | Missing arrow found |\n|---|--:|--:|--:|")
    for name, draw, rows, runs in cases:
        level, power = (
            np.mean([bool(graph.test(table).rejected) for graph, table in draws])
            for draws in (
                (draw(rng, rows, 0.0) for _ in range(runs)),
                (draw(rng, rows, 0.1) for _ in range(runs // 2)),
            )
        )
        print(f"| {name} | {rows:,} | {level:.1%} | {power:.0%} |", flush=True)
        if level * runs > stats.binom.ppf(0.995, runs, 0.05):
            failures.append(name)
    if failures:
        raise SystemExit(f"rejected too often: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
