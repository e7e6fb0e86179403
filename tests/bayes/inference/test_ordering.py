from itertools import combinations

import numpy as np

from cfund.bayes._inference.ordering import _FillGraph


def test_adjusted_fills_equal_recounted_ones():
    """A wrong fill would still give right answers, only slowly, so no other test would see it."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 6, 30).tolist()
    edges = {v: set() for v in range(30)}
    for a, b in combinations(range(30), 2):
        if rng.random() < 0.15:
            edges[a].add(b)
            edges[b].add(a)
    graph = _FillGraph(edges, sizes, dict(enumerate(sizes)))
    for removed in range(30):
        graph.eliminate(removed)
        for v, neighbours in graph.edges.items():
            lacking = [(a, b) for a, b in combinations(neighbours, 2) if b not in graph.edges[a]]
            assert graph.fill[v] == sum(sizes[a] * sizes[b] for a, b in lacking)
            assert graph.result[v] == np.prod([sizes[u] for u in neighbours])
