"""Paths and separators in a directed acyclic graph."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx

from cfund.causal._rows import Node


@dataclass(frozen=True)
class HiddenCause:
    """The unnamed common cause that a two-headed arrow stands for."""

    ends: frozenset[Node]


def descendants(dag: nx.DiGraph, nodes: Iterable[Node]) -> set[Node]:
    """Return `nodes` and all that they cause."""
    return {node for layer in nx.bfs_layers(dag, list(nodes)) for node in layer}


def ancestors(dag: nx.DiGraph, nodes: Iterable[Node]) -> set[Node]:
    """Return `nodes` and all their causes."""
    return descendants(nx.reverse_view(dag), nodes)


def open_path(
    dag: nx.DiGraph, sources: Sequence[Node], targets: Collection[Node], given: Collection[Node]
) -> list[Node] | None:
    """Return a shortest path from `sources` to `targets` that `given` leaves open."""
    open_colliders = ancestors(dag, given)
    # A state is a node, and whether the path reached it by an arrowhead.
    before: dict[tuple[Node, bool], tuple[Node, bool] | None] = {(s, False): None for s in sources}
    queue = deque(before)
    while queue:
        node, by_head = state = queue.popleft()
        if node in targets:
            states = [state]
            while previous := before[states[-1]]:
                states.append(previous)
            return [node for node, _ in reversed(states)]
        steps = [] if node in given else [(child, True) for child in dag.succ[node]]
        if node in open_colliders if by_head else node not in given:
            steps += [(parent, False) for parent in dag.pred[node]]
        for step in steps:
            if step not in before and step[0] not in sources:
                before[step] = state
                queue.append(step)
    return None


def spell(dag: nx.DiGraph, path: Sequence[Node]) -> str:
    """Return `path` as text, such as ``X <- Z <-> Y``."""
    text = str(path[0])
    for a, b in pairwise(path):
        if not isinstance(b, HiddenCause):
            arrow = "<->" if isinstance(a, HiddenCause) else "->" if dag.has_edge(a, b) else "<-"
            text += f" {arrow} {b}"
    return text


def minimal_separators(
    dag: nx.DiGraph,
    sources: Collection[Node],
    targets: Collection[Node],
    allowed: Collection[Node],
    required: Collection[Node],
) -> Iterator[frozenset[Node]]:
    """Yield each minimal d-separator made of `required` and some of `allowed`.

    These are the minimal vertex separators of the moral graph of the ancestors (van der Zander,
    Liśkiewicz and Textor 2019). Takata's (2010) search lists them with polynomial delay, starting
    with the one nearest to `sources`. Sets of nodes are the bits of integers.
    """
    relevant = ancestors(dag, [*sources, *targets, *required])
    nodes = [node for node in dag if node in relevant and node not in required]
    bit = {node: 1 << index for index, node in enumerate(nodes)}

    def pack(members: Iterable[Node]) -> int:
        return sum(bit.get(node, 0) for node in set(members))

    links = [0] * len(nodes)
    for node in relevant:
        family = pack([node, *dag.pred[node]])
        for index in _indices(family):
            links[index] |= family

    def around(members: int) -> int:
        for index in _indices(members):
            members |= links[index]
        return members

    def spread(start: int, within: int) -> int:
        reached = fresh = start
        while fresh:
            fresh = around(fresh) & within & ~reached
            reached |= fresh
        return reached

    source, target, cuttable = pack(sources), pack(targets), pack(allowed)
    # Each entry: nodes that stay on the sources' side, and nodes that must be in the separator.
    stack = [(source, 0)]
    while stack:
        side, fixed = stack.pop()
        border = around(spread(side, ~cuttable))
        if border & target:
            continue
        separator = around(spread(target, ~border)) & border
        side = spread(source, ~separator)
        if side & fixed:
            continue
        if undecided := separator & ~fixed:
            choice = undecided & -undecided
            stack += [(side | choice, fixed), (side, fixed | choice)]
        else:
            yield frozenset([*required, *(nodes[index] for index in _indices(separator))])


def _indices(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1
