"""The ID algorithm (Tian and Pearl 2002), which is complete (Shpitser and Pearl 2006).

A district is a set of measured nodes joined by hidden common causes. Q[C] is the distribution of
the nodes C when all others are set by intervention. P(y | do(x)) is a sum of products of Q[D],
over the districts D of the outcomes' ancestors once the treatments are taken out.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import combinations

import networkx as nx

from cfund.causal._errors import NotIdentifiableError
from cfund.causal._graphs.formula import Formula, Probability, conditional, marginalise
from cfund.causal._graphs.paths import ancestors, descendants
from cfund.causal._rows import Node


def identify(
    dag: nx.DiGraph,
    measured: Collection[Node],
    treatments: Sequence[Node],
    outcomes: Sequence[Node],
) -> Formula:
    """Return P(outcomes | do(treatments)) in terms of the `measured` nodes."""
    graph = _Projection(dag, measured, outcomes)
    causes = graph.ancestors([node for node in graph.order if node not in treatments], outcomes)
    formula: Formula = ()
    for part in graph.districts(causes):
        whole = graph.district(graph.order, part[0])
        q: Formula = tuple(graph.observed_factor(node) for node in whole)
        while True:  # Here q is Q[whole], and `whole` shrinks towards `part`.
            kept = graph.ancestors(whole, part)
            q = marginalise(q, [node for node in whole if node not in kept])
            if kept == part:
                break
            if kept == whole:
                raise NotIdentifiableError(
                    f"the effect of {_names(treatments)} on {_names(outcomes)} is not "
                    f"identifiable: unmeasured causes link {_names(whole, ' and ')}, so no "
                    "number of rows can tell the effect from their influence. Measure those "
                    "causes, or a step between treatment and outcome that they do not affect, or "
                    "run an experiment"
                )
            whole = graph.district(kept, part[0])
            q = tuple(
                conditional(marginalise(q, kept[kept.index(node) + 1 :]), node) for node in whole
            )
        formula += q
    return marginalise(formula, [node for node in causes if node not in outcomes])


def _names(nodes: Sequence[Node], separator: str = ", ") -> str:
    return separator.join(map(str, nodes))


class _Projection:
    """The graph on the outcomes' measured ancestors. Lists of nodes are in causal order."""

    def __init__(self, dag: nx.DiGraph, measured: Collection[Node], outcomes: Sequence[Node]):
        rank = {node: index for index, node in enumerate(dag)}
        dag = dag.subgraph(ancestors(dag, outcomes)).copy()
        order = nx.lexicographical_topological_sort(dag, key=rank.__getitem__)
        self.order: list[Node] = [node for node in order if node in measured]
        self.arrows, self.confounded = nx.DiGraph(), nx.Graph()
        self.arrows.add_nodes_from(self.order)
        self.confounded.add_nodes_from(self.order)
        through_hidden = nx.restricted_view(dag, [], list(dag.out_edges(self.order)))
        for node in dag:
            reached = [n for n in descendants(through_hidden, dag[node]) if n in measured]
            if node in measured:
                self.arrows.add_edges_from((node, child) for child in reached)
            else:
                self.confounded.add_edges_from(combinations(reached, 2))

    def ancestors(self, within: Sequence[Node], nodes: Sequence[Node]) -> list[Node]:
        found = ancestors(self.arrows.subgraph(within), nodes)
        return [node for node in within if node in found]

    def district(self, within: Sequence[Node], member: Node) -> list[Node]:
        found = nx.node_connected_component(self.confounded.subgraph(within), member)
        return [node for node in within if node in found]

    def districts(self, within: Sequence[Node]) -> list[list[Node]]:
        districts: list[list[Node]] = []
        for node in within:
            if not any(node in district for district in districts):
                districts.append(self.district(within, node))
        return districts

    def observed_factor(self, node: Node) -> Probability:
        """Return P(node | all before it), given only its district so far and their parents."""
        district = self.district(self.order[: self.order.index(node) + 1], node)
        given = frozenset(district).union(*(self.arrows.pred[member] for member in district))
        return Probability(frozenset([node]), given - {node})
