"""Which columns to adjust for: the caller's choice, checked by a graph, or the graph's own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from cfund._checks import listing
from cfund._tables import Table
from cfund.causal._errors import NoAdjustmentSetError, NotIdentifiableError
from cfund.causal._graphs.backdoor import BackDoor
from cfund.causal._graphs.graph import Graph
from cfund.causal._rows import Node, column_names


class Question:
    """The effect of one column of `table` on another, with a graph of the columns or None."""

    def __init__(
        self, table: Table, treatment: Node, outcome: Node, graph: Any, unmeasured: Any
    ) -> None:
        self.table, self.treatment, self.outcome = table, treatment, outcome
        for argument, name in {"treatment": treatment, "outcome": outcome}.items():
            self.column(name, argument)
        if treatment == outcome:
            raise ValueError(f"treatment and outcome must differ, but both are {outcome!r}")
        if graph is None and unmeasured is not None:
            raise ValueError("unmeasured names nodes of a graph, so it needs graph=")
        self.graph = None if graph is None else Graph(graph)._measured_by(table, unmeasured)

    def column(self, name: Any, argument: str) -> Node:
        """Return `name`, which must be one column's."""
        if not isinstance(name, (str, int, tuple)):
            raise TypeError(f"{argument} must be a column's name, got {type(name).__name__}")
        column_names(self.table, [name], argument)
        return name

    def covariates(self, value: Any, argument: str) -> list[Node]:
        """Return names of columns, other than the treatment and the outcome."""
        names = column_names(self.table, value, argument)
        if self.treatment in names or self.outcome in names:
            raise ValueError(f"{argument} must leave out {self.treatment!r} and {self.outcome!r}")
        return names

    def adjustment(self, confounders: Any, by: Sequence[Node] = ()) -> list[Node]:
        """Return the columns that remove the confounding, with `by` among them."""
        names = self._named(confounders, by)
        if (graph := self.graph) is None:
            return names
        ends = self.treatment, self.outcome
        if confounders is None:
            for chosen in graph.adjustment_sets(*ends, include=names):
                return [node for node in graph.nodes if node in chosen]
            if (without := next(graph.adjustment_sets(*ends), None)) is None:
                self._refuse(graph)
            names += [node for node in graph.nodes if node in without]  # `by` is to blame.
        if verdict := graph.is_adjustment_set(*ends, names):
            return names
        raise ValueError(f"by the graph, adjusting for {names} is not valid: {verdict.reason}")

    def conditions(
        self, instruments: Sequence[Node], confounders: Any, by: Sequence[Node] = ()
    ) -> list[Node]:
        """Return the columns, with `by` among them, that make `instruments` valid."""
        names = self._named(confounders, by)
        if both := [name for name in instruments if name in names]:
            raise ValueError(f"{listing(both)} cannot be both an instrument and adjusted for")
        if (graph := self.graph) is None:
            return names
        ends = self.treatment, self.outcome
        treatments, outcomes, *_ = graph._question(*ends, instrument=instruments, confounders=names)
        measured = graph._measured(None)
        given = BackDoor(graph._dag, treatments, outcomes).instrument_conditions(
            instruments, measured if confounders is None else (), names
        )
        if given is None or not measured.issuperset([*given, *instruments]):
            valid = "; ".join(map(repr, graph.instruments(*ends))) or "none"
            raise ValueError(
                f"by the graph, {listing(instruments)} is no instrument for {self.treatment}"
                f"{f' given {listing(names)}' * bool(names)}; its instruments are: {valid}"
            )
        return [node for node in graph.nodes if node in given]

    def _named(self, confounders: Any, by: Sequence[Node]) -> list[Node]:
        if confounders is None and self.graph is None:
            raise ValueError("pass confounders= or graph=; for an experiment, confounders=[]")
        if self.graph is not None:
            self.graph._nodes(by, "by")
        return list(dict.fromkeys([*self.covariates(confounders, "confounders"), *by]))

    def _refuse(self, graph: Graph) -> NoReturn:
        """Say why no set of columns will do, and what else might."""
        treatment, outcome = self.treatment, self.outcome
        way_on = ""
        if found := graph.instruments(treatment, outcome):
            way_on = (
                f". The graph has an instrument, {found[0]!r}: with more assumptions, "
                f"effect(..., instrument={found[0].node!r}) can use it"
            )
        try:
            estimand = graph.identify(treatment, outcome)
        except NotIdentifiableError as error:
            raise NotIdentifiableError(f"{error}{way_on}") from None
        if estimand.kind == "no effect":
            raise NoAdjustmentSetError(
                f"the graph has no causal path from {treatment} to {outcome}, so by the graph the "
                "effect is 0, and no adjustment set removes their association"
            )
        raise NoAdjustmentSetError(
            f"there is no adjustment set for the effect of {treatment} on {outcome}, yet it is "
            f"identified: {estimand}. On discrete columns, use graph.identify(...).evaluate(table)"
            f"{way_on}"
        )
