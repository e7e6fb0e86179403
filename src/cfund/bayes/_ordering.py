"""Choosing the order in which to sum out variables, which decides the cost of a query.

The best order is NP-hard to find. Greedy rules are tried from the quickest to the most careful,
for as long as the work that is left to save is worth more than another search.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple, TypeAlias

Scope: TypeAlias = tuple[int, ...]
Graph: TypeAlias = dict[int, set[int]]
Rule: TypeAlias = Callable[[Graph, Sequence[int], int], int]

HOPELESS = 1 << 40  # A search stops at a table with this many entries.
_SEARCH_COST = 6000  # Table entries that take as long as a careful rule spends on one variable.


class Order(NamedTuple):
    """Variables to sum out. It stops short if a clique reaches `HOPELESS`."""

    cliques: dict[int, set[int]]  # Each variable, in turn, with its neighbours at that time.
    entries: list[int]  # The size of each clique's table.


def choose_order(
    scopes: Iterable[Scope], sizes: Sequence[int], keep: Collection[int], rows: float = 1
) -> Order:
    """Order the variables of `scopes`, other than `keep`, for a sum that runs `rows` times."""
    graph: Graph = {}
    for scope in scopes:
        for v in scope:
            if v in graph:
                graph[v].update(scope)
            else:
                graph[v] = set(scope)
    for v, neighbours in graph.items():
        neighbours.discard(v)
    best = _greedy(graph, sizes, keep, None)
    for attempt, rule in enumerate((_fill, _weighted_fill)):
        if sum(best.entries) * rows < _SEARCH_COST * len(graph) * 10**attempt:
            break
        best = min(best, _greedy(graph, sizes, keep, rule), key=lambda order: sum(order.entries))
    return best


def _fill(graph: Graph, sizes: Sequence[int], v: int) -> int:
    """Return twice the number of edges that summing out `v` adds."""
    neighbours = graph[v]
    degree = len(neighbours)
    return degree * (degree - 1) - sum([len(neighbours & graph[u]) for u in neighbours])


def _weighted_fill(graph: Graph, sizes: Sequence[int], v: int) -> int:
    """Like `_fill`, with each edge weighted by the numbers of states at its ends."""
    neighbours, size = graph[v], sizes.__getitem__
    total = sum(map(size, neighbours))
    return sum(
        [size(u) * (total - size(u) - sum(map(size, neighbours & graph[u]))) for u in neighbours]
    )


def _greedy(start: Graph, sizes: Sequence[int], keep: Collection[int], rule: Rule | None) -> Order:
    """Sum out the variable that `rule` scores lowest, or else the one with the smallest result."""
    graph = {v: neighbours.copy() for v, neighbours in start.items()}
    size = sizes.__getitem__
    weight = {v: math.prod(map(size, neighbours)) for v, neighbours in graph.items()}
    score = {
        v: (rule(graph, sizes, v) if rule else 0, weight[v], v) for v in graph if v not in keep
    }
    heap = sorted(score.values())
    order = Order({}, [])
    while score:
        best = heapq.heappop(heap)
        if score.get(v := best[2]) is not best:
            continue  # Superseded by a later score.
        del score[v]
        neighbours = order.cliques[v] = graph.pop(v)
        order.entries.append(weight[v] * sizes[v])
        if order.entries[-1] >= HOPELESS:
            break
        changed = neighbours.copy() if rule else neighbours
        for u in neighbours:
            own = graph[u]
            own.remove(v)
            weight[u] //= sizes[v]
            if len(added := neighbours - own) > 1:
                added.remove(u)
                weight[u] *= math.prod(map(size, added))
                if rule:  # A new edge also lowers the fill of whatever touches both its ends.
                    changed.update(*[own & graph[w] for w in added if w < u])
                own |= added
        for u in changed:
            if u in score:
                score[u] = entry = (rule(graph, sizes, u) if rule else 0, weight[u], u)
                heapq.heappush(heap, entry)
    return order
