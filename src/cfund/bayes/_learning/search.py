"""Searching for the acyclic graph with the best score.

Hill climbing adds, removes or turns the one arrow that gains most. It stops at a local optimum,
typically with a few arrows the wrong way round and extra ones to make up for them. Two kinds of
move lead out of it, each followed by another climb:

- Turning a *covered* arrow, whose ends have the same other parents. That leaves the score as it is.
- Turning all the arrows into a variable of a triangle. That is kept if the climb makes up for it.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.bayes._inference.ordering import Scope
from cfund.bayes._learning.scores import Scores

_COVERED_ROUNDS = 4


class Constraints(NamedTuple):
    """What a graph must respect."""

    fixed: Array  # [child, parent]: the arrow must stay as it is at the start, there or not.
    most_parents: int


def climb(scores: Scores, constraints: Constraints, start: Sequence[Scope]) -> list[Scope]:
    """Return each variable's parents at the local optimum that is uphill from `start`."""
    graph = _Graph(scores, constraints, start)
    graph.climb()
    return graph.parents


def explore(
    scores: Scores, constraints: Constraints, start: Sequence[Scope], rng: np.random.Generator
) -> list[Scope]:
    """Return each variable's parents in the best graph that is found from `start`."""
    graph = _Graph(scores, constraints, start)
    graph.climb()
    graph.turn_covered(rng)
    for v in rng.permutation(len(start)).tolist():
        if graph.in_triangle(v) and (turned := graph.turnable_parents(v)):
            trial = graph.copy()
            trial.toggle([pair for u in turned for pair in ((v, u), (u, v))])
            trial.climb(unturned=v)
            trial.climb()
            if trial.score > graph.score - scores.least_gain:
                graph = trial
    graph.turn_covered(rng)
    return graph.parents


class _Graph:
    """An acyclic graph, with what each change to it would gain. Matrices are [child, parent]."""

    def __init__(self, scores: Scores, constraints: Constraints, parents: Sequence[Scope]) -> None:
        self._scores, self._constraints, count = scores, constraints, len(parents)
        self.parents = list(parents)
        self._arrows = np.zeros((count, count), bool)
        self._gains = np.empty((count, count))  # Of adding or removing an arrow; -inf if barred.
        self._family_scores = np.empty(count)
        self._assign(dict(enumerate(parents)))

    @property
    def score(self) -> float:
        return float(self._family_scores.sum())

    def copy(self) -> _Graph:
        graph = copy.copy(self)
        graph.parents, graph._arrows = self.parents[:], self._arrows.copy()
        graph._gains, graph._family_scores = self._gains.copy(), self._family_scores.copy()
        return graph

    def in_triangle(self, v: int) -> bool:
        """Return whether two neighbours of `v` are joined: the mark of a needless arrow."""
        neighbours = np.flatnonzero(self._arrows[v] | self._arrows[:, v])
        return bool(self._arrows[np.ix_(neighbours, neighbours)].any())

    def turnable_parents(self, v: int) -> list[int]:
        """Return the parents whose arrows may all be turned at once, with no cycle."""
        staying = [u for u in self.parents[v] if not self.may_turn(v, u)]
        above = self._ancestors[staying].sum(0)
        return [u for u in self.parents[v] if u not in staying and not above[u]]

    def may_turn(self, v: int, u: int) -> bool:
        """Return whether the constraints allow the arrow from `u` to `v` to be turned."""
        return bool(self._gains[v, u] + self._gains[u, v] > -np.inf)

    def toggle(self, arrows: Sequence[tuple[int, int]]) -> None:
        """Add each (child, parent) that is absent and remove the others, making no cycle."""
        changed: dict[int, Scope] = {}
        for v, u in arrows:
            changed[v] = tuple(sorted({u}.symmetric_difference(changed.get(v, self.parents[v]))))
        self._assign(changed)

    def climb(self, unturned: int | None = None) -> None:
        """Make the best change for as long as one gains, never turning the arrows of `unturned`."""
        count = len(self.parents)
        while True:
            descendants = self._ancestors.T
            gains = np.where(descendants, -np.inf, self._gains)
            v, u = divmod(int(gains.argmax()), count)
            best, move = gains[v, u], [(v, u)]
            children, parents = np.divmod(np.flatnonzero(self._arrows), count)
            turning = self._gains[children, parents] + self._gains[parents, children]
            if unturned is not None:
                turning[(children == unturned) | (parents == unturned)] = -np.inf
            better = np.flatnonzero(turning > best)
            # Turning an arrow makes a cycle if another path runs beside it.
            better = better[~(self._arrows[children[better]] & descendants[parents[better]]).any(1)]
            if len(better):
                at = better[turning[better].argmax()]
                v, u = int(children[at]), int(parents[at])
                best, move = turning[at], [(v, u), (u, v)]
            if not best > self._scores.least_gain:
                return
            self.toggle(move)

    def turn_covered(self, rng: np.random.Generator) -> None:
        """Wander among the graphs that say the same as this one, and climb from each."""
        for _ in range(_COVERED_ROUNDS):
            for v in rng.permutation(len(self.parents)).tolist():
                for u in self.parents[v]:
                    if {u, *self.parents[u]} == set(self.parents[v]) and self.may_turn(v, u):
                        self.toggle([(v, u), (u, v)])
                        self.climb()
                        break

    def _assign(self, changed: Mapping[int, Scope]) -> None:
        for v, parents in changed.items():
            self.parents[v] = parents
            self._arrows[v] = False
            self._arrows[v, parents] = True
            barred = self._constraints.fixed[v]
            if len(parents) >= self._constraints.most_parents:
                barred = barred | ~self._arrows[v]
            self._family_scores[v], gains = self._scores.of(v, parents)
            self._gains[v] = np.where(barred, -np.inf, gains)
        self._ancestors = _ancestors(self.parents)


def _ancestors(parents: Sequence[Scope]) -> Array:
    """Return a mask of [variable, its ancestor], worked out on integers as sets of bits."""
    found: dict[int, int] = {}
    pending = list(range(count := len(parents)))
    while pending:
        bits = 0
        for u in parents[pending[-1]]:
            if u not in found:
                pending.append(u)
                break
            bits |= found[u] | 1 << u
        else:
            found[pending.pop()] = bits
    packed = b"".join([found[v].to_bytes(count // 8 + 1, "little") for v in range(count)])
    rows = np.frombuffer(packed, np.uint8).reshape(count, -1)
    return np.unpackbits(rows, 1, count, "little").view(bool)
