"""The adjustment criterion of Shpitser, VanderWeele and Robins (2010), which is complete.

A set is valid when it holds no node on a causal path from treatment to outcome, nor a descendant
of one, and blocks every other path between them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import networkx as nx

from cfund.causal._graphs.paths import ancestors, descendants, minimal_separators, open_path, spell
from cfund.causal._rows import Node


@dataclass(frozen=True, eq=False)
class Objection:
    """Why a set may not be adjusted for. It is false, and equals False.

    Attributes
    ----------
    reason : str
    path : str or None
        The offending path, such as ``"X -> C <- Y"``.
    """

    reason: str
    path: str | None = None

    def __bool__(self) -> Literal[False]:
        return False

    def __eq__(self, other: object) -> bool:
        return other == bool(self)

    def __hash__(self) -> int:
        return hash(False)

    def __repr__(self) -> str:
        return f"False: {self.reason}"


class BackDoor:
    """The paths between treatments and outcomes, split into the causal ones and the rest."""

    def __init__(self, dag: nx.DiGraph, treatments: Sequence[Node], outcomes: Sequence[Node]):
        self.dag, self.treatments, self.outcomes = dag, treatments, outcomes
        self.downstream = nx.restricted_view(dag, treatments, [])
        children = {child for x in treatments for child in dag[x]}.difference(treatments)
        self.causal = descendants(self.downstream, children) & ancestors(self.downstream, outcomes)
        self.forbidden = descendants(self.downstream, self.causal)
        self.noncausal = dag.copy()
        self.noncausal.remove_edges_from((x, y) for x in treatments for y in self.causal)

    def check(self, given: Sequence[Node]) -> Literal[True] | Objection:
        """Return True if `given` is valid, and otherwise the offending path."""
        for node in given:
            if node in self.causal:
                path = spell(self.dag, self._causal_path(node))
                return Objection(f"adjusting for {node} blocks the causal path {path}", path)
        if trail := open_path(self.noncausal, self.treatments, self.outcomes, set(given)):
            path = spell(self.dag, trail)
            colliders = [
                node
                for before, node, after in zip(trail, trail[1:], trail[2:], strict=False)
                if self.dag.has_edge(before, node) and self.dag.has_edge(after, node)
            ]
            below = descendants(self.noncausal, colliders)
            if openers := ", ".join(str(node) for node in given if node in below):
                return Objection(f"adjusting for {openers} opens the path {path}", path)
            return Objection(f"the back-door path {path} stays open", path)
        for node in given:
            if node in self.forbidden:
                onward = nx.multi_source_dijkstra(self.downstream, self.causal, node)[1]
                path = spell(self.dag, self._from_treatment(onward[0]) + onward[1:])
                role = "the outcome" if onward[0] in self.outcomes else "a mediator"
                return Objection(f"{node} is caused by {role}, along {path}", path)
        return True

    def minimal_sets(
        self, among: Collection[Node], required: Collection[Node] = ()
    ) -> Iterator[frozenset[Node]]:
        """Yield the minimal valid sets, starting with the one nearest to the outcomes."""
        if self.forbidden.isdisjoint(required):
            allowed = set(among).difference(self.forbidden, self.treatments, self.outcomes)
            yield from minimal_separators(
                self.noncausal, self.outcomes, self.treatments, allowed, required
            )

    def instrument_conditions(
        self, instruments: Sequence[Node], among: Collection[Node], required: Collection[Node] = ()
    ) -> frozenset[Node] | None:
        """Return a set, from `among` and with `required`, that makes `instruments` valid; or None.

        If any minimal set does, the one nearest to the outcomes does (van der Zander, Textor and
        Liśkiewicz 2015).
        """
        affected = descendants(self.dag, self.treatments)
        if not affected.isdisjoint([*instruments, *required]):
            return None
        allowed = set(among).difference(affected, instruments, self.outcomes)
        separators = minimal_separators(
            self.noncausal, self.outcomes, instruments, allowed, required
        )
        given = next(separators, None)
        relevant = given is not None and open_path(self.dag, instruments, self.treatments, given)
        return given if relevant else None

    def _from_treatment(self, node: Node) -> list[Node]:
        return list(nx.multi_source_dijkstra(self.dag, self.treatments, node)[1])

    def _causal_path(self, node: Node) -> list[Node]:
        back = nx.multi_source_dijkstra(nx.reverse_view(self.downstream), self.outcomes, node)[1]
        return self._from_treatment(node) + list(reversed(back[:-1]))
