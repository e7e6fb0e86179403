"""Choosing the order in which to sum out variables, which decides the cost of a query.

The best order is NP-hard to find. Greedy rules are tried from the quickest to the most careful,
for as long as the work that is left to save is worth more than another search.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

Scope: TypeAlias = tuple[int, ...]
Edges: TypeAlias = dict[int, set[int]]

_HOPELESS = 1 << 36  # A search stops at a table with this many entries.
_SEARCH_COST = 6000  # Table entries that take as long as a careful rule spends on one variable.


class Order(NamedTuple):
    """Variables to sum out. It stops short if it is `hopeless`."""

    cliques: dict[int, set[int]]  # Each variable, in turn, with its neighbours at that time.
    entries: list[int]  # The size of each clique's table.

    @property
    def work(self) -> int:
        """The entries of all the cliques."""
        return sum(self.entries)

    @property
    def hopeless(self) -> bool:
        """Whether the search gave up, at a clique far too large to hold."""
        return bool(self.entries) and self.entries[-1] >= _HOPELESS


def choose_order(
    scopes: Iterable[Scope], sizes: Sequence[int], keep: Collection[int], rows: float = 1
) -> Order:
    """Order the variables of `scopes`, other than `keep`, for a sum that runs `rows` times."""
    graph: Edges = {}
    for scope in scopes:
        for v in scope:
            if v in graph:
                graph[v].update(scope)
            else:
                graph[v] = set(scope)
    for v, neighbours in graph.items():
        neighbours.discard(v)
    best = _greedy(_Graph(graph, sizes), keep)
    for attempt, weights in enumerate((dict.fromkeys(graph, 1), {v: sizes[v] for v in graph})):
        if best.work * rows < _SEARCH_COST * len(graph) * 10**attempt:
            break
        if attempt and len(set(weights.values())) == 1:
            break  # Equal weights would repeat the last search.
        best = min(best, _greedy(_FillGraph(graph, sizes, weights), keep), key=lambda o: o.work)
    return best


class _Graph:
    """Joins the variables that share a factor, and favours the smallest result."""

    def __init__(self, edges: Edges, sizes: Sequence[int]) -> None:
        self.edges = {v: neighbours.copy() for v, neighbours in edges.items()}
        self.size = sizes.__getitem__
        self.result = {v: math.prod(map(self.size, edges[v])) for v in edges}  # Of summing v out.

    def score(self, v: int) -> tuple[int, ...]:
        return self.result[v], v

    def eliminate(self, v: int) -> set[int]:
        """Remove `v` and join its neighbours. Return the variables whose score may have changed."""
        neighbours = self.edges.pop(v)
        for u in neighbours:
            own = self.edges[u]
            own.remove(v)
            self.result[u] //= self.size(v)
            if len(added := neighbours - own) > 1:
                added.remove(u)
                self.result[u] *= math.prod(map(self.size, added))
                own |= added
        return neighbours


class _FillGraph(_Graph):
    """Favours the least *fill*: the edges to add, each weighing the product of its two ends.

    The fills are adjusted edge by edge, since recounting them is cubic in a dense graph.
    """

    def __init__(self, edges: Edges, sizes: Sequence[int], weights: dict[int, int]) -> None:
        super().__init__(edges, sizes)
        self.weight = weight = weights.__getitem__
        self.around = {v: sum(map(weight, edges[v])) for v in edges}
        self.fill = {
            v: sum([weight(u) * (self._apart(v, u) - weight(u)) for u in edges[v]]) // 2
            for v in edges
        }

    def score(self, v: int) -> tuple[int, ...]:
        return self.fill[v], self.result[v], v

    def eliminate(self, v: int) -> set[int]:
        edges, weight, neighbours = self.edges, self.weight, self.edges[v]
        changed = neighbours.copy()
        for a in neighbours:
            for b in neighbours - edges[a] - {a}:
                changed |= (common := edges[a] & edges[b])
                closed, shared = weight(a) * weight(b), sum(map(weight, common))
                for c in common:
                    self.fill[c] -= closed
                for u, new in ((a, b), (b, a)):
                    self.fill[u] += weight(new) * (self.around[u] - shared)
                    self.around[u] += weight(new)
                    self.result[u] *= self.size(new)
                    edges[u].add(new)
        for u in neighbours:
            self.fill[u] -= weight(v) * (self._apart(u, v) - weight(v))
            self.around[u] -= weight(v)
        super().eliminate(v)
        return changed

    def _apart(self, v: int, u: int) -> int:
        """Return the weight of the neighbours of `v` that are not neighbours of `u`."""
        return self.around[v] - sum(map(self.weight, self.edges[v] & self.edges[u]))


def _greedy(graph: _Graph, keep: Collection[int]) -> Order:
    """Sum out the variable with the lowest score, until only `keep` is left."""
    scores = {v: graph.score(v) for v in graph.edges if v not in keep}
    heap = sorted(scores.values())
    order = Order({}, [])
    while scores:
        best = heapq.heappop(heap)
        if scores.get(v := best[-1]) is not best:
            continue  # Superseded by a later score.
        del scores[v]
        order.cliques[v] = graph.edges[v]
        order.entries.append(entries := graph.result[v] * graph.size(v))
        if entries >= _HOPELESS:
            break
        for u in graph.eliminate(v):
            if u in scores:
                scores[u] = score = graph.score(u)
                heapq.heappush(heap, score)
    return order
