"""Causal diagrams, and the questions that they answer."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeAlias, runtime_checkable

import networkx as nx

from cfund._checks import listing, one_of
from cfund._drawing import draw_dag
from cfund._tables import Table
from cfund.causal._errors import NotIdentifiableError
from cfund.causal._graphs import dagitty
from cfund.causal._graphs.backdoor import BackDoor, Objection
from cfund.causal._graphs.dagitty import Diagram, Edge
from cfund.causal._graphs.estimand import Estimand
from cfund.causal._graphs.formula import Formula, Probability, marginalise, mentioned
from cfund.causal._graphs.identify import identify
from cfund.causal._graphs.independence import Independence, IndependenceTests, run_tests
from cfund.causal._graphs.paths import HiddenCause, minimal_separators, open_path, spell
from cfund.causal._rows import Node, name_list, pair_list

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = {"exposure": "#bfe3b4", "outcome": "#b9d7f2", "adjusted": "#fbe7a8", "latent": "0.85"}


@runtime_checkable
class _Network(Protocol):
    """What a graph needs of a `cfund.bayes.Network`."""

    @property
    def variables(self) -> Iterable[Node]: ...

    @property
    def edges(self) -> Iterable[Edge]: ...


GraphSource: TypeAlias = "str | nx.DiGraph | _Network | Graph"


class Instrument(NamedTuple):
    """A node that is tied to the outcome only through the treatment, given the nodes `given`."""

    node: Node
    given: tuple[Node, ...]

    def __repr__(self) -> str:
        return f"{self.node}" + f" given {', '.join(map(str, self.given))}" * bool(self.given)


class Graph:
    """A causal diagram: an acyclic graph whose arrows run from causes to their effects.

    Wherever a method takes nodes, it takes one name or several. A treatment or outcome that is
    left out is the one marked ``[exposure]`` or ``[outcome]``.

    Parameters
    ----------
    source : str, networkx.DiGraph, cfund.bayes.Network or Graph
        DAGitty text, in which ``A <-> B`` is an unmeasured common cause and ``U [latent]`` an
        unmeasured node. In a DiGraph, the node attributes ``latent=True`` and ``observed="no"``
        mean the same.
    latent : names, optional
        More nodes that are unmeasured.
    bidirected : pairs of names, optional
        More pairs with an unmeasured common cause.

    Examples
    --------
    >>> graph = Graph("Z -> X; Z -> Y; X -> M -> Y")
    >>> list(graph.adjustment_sets("X", "Y"))
    [frozenset({'Z'})]
    >>> graph.is_adjustment_set("X", "Y", ["Z", "M"])
    False: adjusting for M blocks the causal path X -> M -> Y
    >>> graph.identify("X", "Y")
    P(Y | do(X)) = sum_{Z} P(Y | Z, X) P(Z)
    """

    def __init__(
        self,
        source: GraphSource,
        *,
        latent: Any = None,
        bidirected: Iterable[Edge] = (),
    ) -> None:
        diagram = _as_diagram(source)
        if not diagram.marks:
            raise ValueError("the graph has no nodes")
        self._marks = diagram.marks
        for node in self._nodes(latent, "latent"):
            self._marks[node].add("latent")
        self._dag = nx.DiGraph()
        self._dag.add_nodes_from(diagram.marks)
        self._dag.add_edges_from(diagram.edges)
        if not nx.is_directed_acyclic_graph(self._dag):
            cycle = [str(start) for start, _ in nx.find_cycle(self._dag)]
            raise ValueError(
                f"the graph has a cycle: {' -> '.join([*cycle, cycle[0]])}. For feedback, give a "
                "variable one node for each time; for a hidden common cause, write A <-> B"
            )
        for pair in [*diagram.bidirected, *pair_list(bidirected, "bidirected")]:
            ends = self._nodes(pair, "bidirected")
            if len(ends) != 2:
                raise ValueError(f"a two-headed arrow must join two different nodes, got {pair!r}")
            self._dag.add_edges_from((HiddenCause(frozenset(ends)), end) for end in ends)

    @classmethod
    def read(cls, path: str | os.PathLike[str], *, encoding: str = "utf-8") -> Graph:
        """Read a file of DAGitty text."""
        try:
            return cls(Path(path).read_text(encoding=encoding))
        except (UnicodeError, LookupError) as error:
            raise ValueError(f"{path} is not {encoding} ({error}); pass its encoding=") from None
        except TypeError as error:
            raise TypeError(f"path must name a file, and encoding a codec: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    @property
    def nodes(self) -> tuple[Node, ...]:
        """Every named node, in order of appearance."""
        return tuple(self._marks)

    @property
    def edges(self) -> tuple[Edge, ...]:
        """The arrows, as (cause, effect)."""
        return tuple(self._dag.out_edges(self._marks))

    @property
    def bidirected(self) -> tuple[Edge, ...]:
        """The pairs that share an unnamed, unmeasured cause."""
        return tuple(tuple(self._dag[n]) for n in self._dag if isinstance(n, HiddenCause))

    def marked(self, mark: str) -> tuple[Node, ...]:
        """Return the nodes marked exposure, outcome, latent, adjusted or selected."""
        one_of(mark, "mark", dagitty.MARKS)
        return tuple(node for node, marks in self._marks.items() if mark in marks)

    def __str__(self) -> str:
        """Return the graph as DAGitty text."""
        return dagitty.unparse(self._diagram)

    def __repr__(self) -> str:
        return f"Graph({'; '.join(dagitty.statements(self._diagram))!r})"

    def to_networkx(self) -> nx.DiGraph:
        """Return a new DiGraph, with marks as node attributes and ``graph["bidirected"]``."""
        graph = nx.DiGraph(bidirected=list(self.bidirected))
        graph.add_nodes_from((n, dict.fromkeys(marks, True)) for n, marks in self._marks.items())
        graph.add_edges_from(self.edges)
        return graph

    def d_separated(self, a: Any, b: Any, given: Any = ()) -> bool:
        """Return whether the graph makes `a` independent of `b`, given the nodes `given`."""
        return self.open_path(a, b, given) is None

    def open_path(self, a: Any, b: Any, given: Any = ()) -> str | None:
        """Return a shortest path that keeps `a` and `b` dependent given `given`, or None.

        Examples
        --------
        >>> Graph("A -> C <-> B").open_path("A", "B", given="C")
        'A -> C <-> B'
        """
        first, second, fixed = self._disjoint(a=a, b=b, given=given)
        if not (first and second):
            raise ValueError("a and b must each name at least one node")
        path = open_path(self._dag, first, set(second), set(fixed))
        return None if path is None else spell(self._dag, path)

    def is_adjustment_set(
        self, treatment: Any = None, outcome: Any = None, confounders: Any = None
    ) -> Literal[True] | Objection:
        """Return True if adjusting for `confounders` gives the total effect, or else why not.

        An `Objection` is false and equals False; being no bool, it fails ``is False``.
        `confounders` defaults to the nodes marked ``[adjusted]``.
        """
        given = self.marked("adjusted") if confounders is None else confounders
        treatments, outcomes, given = self._question(treatment, outcome, confounders=given)
        for node in given:
            if "latent" in self._marks[node]:
                return Objection(f"{node} is marked latent, so it cannot be adjusted for")
        return BackDoor(self._dag, treatments, outcomes).check(given)

    def adjustment_sets(
        self, treatment: Any = None, outcome: Any = None, *, among: Any = None, include: Any = None
    ) -> Iterator[frozenset[Node]]:
        """Return the minimal adjustment sets, lazily, since there can be exponentially many.

        One empty set means that no adjustment is needed. No set at all means that adjustment
        cannot work, though `identify` may find another way. The first set is the one nearest to
        the outcome, which tends to give the best overlap and the narrowest interval.

        Parameters
        ----------
        treatment, outcome : names
        among : names, optional
            The nodes that were measured; by default, all that are not latent.
        include : names, optional
            Nodes that every set must hold.
        """
        treatments, outcomes, required = self._question(treatment, outcome, include=include)
        if hidden := set(required).intersection(self.marked("latent")):
            raise ValueError(f"include holds {listing(hidden)}, which the graph marks latent")
        paths = BackDoor(self._dag, treatments, outcomes)
        return paths.minimal_sets(self._measured(among), required)

    def identify(
        self, treatment: Any = None, outcome: Any = None, *, among: Any = None
    ) -> Estimand:
        """Return P(outcome | do(treatment)) as a formula in the measured variables.

        It is an adjustment where one is valid, and otherwise comes from the ID algorithm, which
        finds a formula whenever there is one. `among` is as in `adjustment_sets`.

        Raises
        ------
        NotIdentifiableError
            If models that fit the graph and agree on all observations differ on the effect.

        Examples
        --------
        >>> Graph("X -> M -> Y; X <-> Y").identify("X", "Y")
        P(Y | do(X)) = sum_{M} P(M | X) sum_{X'} P(X') P(Y | X', M)
        """
        treatments, outcomes = self._question(treatment, outcome)
        ends = [*treatments, *outcomes]
        if hidden := set(ends).intersection(self.marked("latent")):
            raise NotIdentifiableError(f"the graph marks {listing(hidden)} latent")
        measured = self._measured(among).union(ends)
        paths = BackDoor(self._dag, treatments, outcomes)
        chosen = next(paths.minimal_sets(measured), None) if paths.causal else None
        formula: Formula
        if not paths.causal:
            kind, formula = "no effect", (Probability(frozenset(outcomes)),)
        elif chosen is None:
            kind, formula = "no adjustment set", identify(self._dag, measured, treatments, outcomes)
        else:
            kind = "adjustment" if chosen else "no adjustment needed"
            formula = (Probability(frozenset(outcomes), chosen.union(treatments)),)
            if chosen:
                formula = marginalise((*formula, Probability(chosen)), list(chosen))
        used = mentioned(formula).union(ends)
        variables = tuple(node for node in self._marks if node in used)
        return Estimand(tuple(treatments), tuple(outcomes), kind, chosen, variables, formula)

    def instruments(
        self, treatment: Any = None, outcome: Any = None, *, among: Any = None
    ) -> list[Instrument]:
        """Return the nodes that can be the `instrument` of `effect`, with what to adjust for.

        `among` is as in `adjustment_sets`.

        Examples
        --------
        >>> Graph("Z -> X -> Y; X <-> Y; Z <- W -> Y").instruments("X", "Y")
        [Z given W]
        """
        treatments, outcomes = self._question(treatment, outcome)
        paths, measured = BackDoor(self._dag, treatments, outcomes), self._measured(among)
        return [
            Instrument(node, tuple(each for each in self._marks if each in given))
            for node in self._marks
            if node in measured
            and node not in outcomes
            and (given := paths.instrument_conditions([node], measured)) is not None
        ]

    def independencies(self, *, among: Any = None) -> Iterator[Independence]:
        """Yield one implied independence for each pair of measured nodes that can be separated.

        Each is given a minimal set. `among` is as in `adjustment_sets`.

        Examples
        --------
        >>> list(Graph("A -> B -> C").independencies())
        [A _||_ C | B]
        """
        self._refuse_selection()
        measured = self._measured(among)
        nodes = [node for node in self._marks if node in measured]
        for a, b in combinations(nodes, 2):
            given = next(minimal_separators(self._dag, [b], [a], measured - {a, b}, ()), None)
            if given is not None:
                yield Independence(a, b, tuple(node for node in nodes if node in given))

    def test(
        self,
        table: Any,
        *,
        unmeasured: Any = None,
        categorical: Any = None,
        weights: Any = None,
        missing: str = "raise",
        alpha: float = 0.05,
    ) -> IndependenceTests:
        """Test the implied independencies among the measured nodes, against `table`.

        Parameters
        ----------
        table : frame or dict of columns
        unmeasured : names, optional
            Nodes that have no column, besides those marked latent.
        categorical : names, optional
            Columns whose numbers are codes. Those with at most 10 values need no mention.
        weights : str or array, optional
            A whole count for each row.
        missing : {"raise", "drop"}
            What to do about rows with a missing cell.
        alpha : float
            The chance of rejecting anything, if the graph is right.
        """
        data = Table(table)
        claims = list(self._measured_by(data, unmeasured).independencies())
        return run_tests(claims, data, categorical, weights, missing, alpha)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the graph: exposures green, outcomes blue, adjusted nodes yellow, latent grey."""
        colors = {node: color for mark, color in _COLORS.items() for node in self.marked(mark)}
        notes = {node: f"({mark})" for mark in ("latent", "selected") for node in self.marked(mark)}
        return draw_dag(
            self.nodes, self.edges, bidirected=self.bidirected, colors=colors, notes=notes, ax=ax
        )

    @property
    def _diagram(self) -> Diagram:
        marks = {node: set(marks) for node, marks in self._marks.items()}
        return Diagram(marks, list(self.edges), list(self.bidirected))

    def _measured_by(self, table: Table, unmeasured: Any) -> Graph:
        """Return the graph with `unmeasured` latent. Each other node must be a column of `table`.

        A misspelt node would otherwise pass for an unmeasured one, and break the paths through it.
        """
        graph = Graph(self, latent=self._nodes(unmeasured, "unmeasured"))
        latent = graph.marked("latent")
        if absent := [node for node in self._marks if node not in table and node not in latent]:
            raise ValueError(
                f"table has no column for the graph's {listing(absent)}{_hint(absent, table)}. If "
                "a node was not measured, mark it [latent] in the graph or name it in unmeasured="
            )
        return graph

    def _nodes(self, value: Any, argument: str) -> list[Node]:
        is_node = isinstance(value, tuple) and any(value == node for node in self._marks)
        nodes = [value] if is_node else name_list(value, argument)
        for node in nodes:
            if node not in self._marks:
                raise ValueError(
                    f"{argument} names {node!r}, which is not in the graph; "
                    f"its nodes are {listing(self._marks)}"
                )
        return nodes

    def _disjoint(self, **arguments: Any) -> list[list[Node]]:
        groups = {name: self._nodes(value, name) for name, value in arguments.items()}
        for first, second in combinations(groups, 2):
            if both := [node for node in groups[first] if node in groups[second]]:
                raise ValueError(f"{listing(both)} cannot be in both {first} and {second}")
        return list(groups.values())

    def _question(self, treatment: Any, outcome: Any, **others: Any) -> list[list[Node]]:
        """Return the treatments, the outcomes and any other groups of nodes, all disjoint."""
        self._refuse_selection()
        groups = self._disjoint(
            treatment=self.marked("exposure") if treatment is None else treatment,
            outcome=self.marked("outcome") if outcome is None else outcome,
            **others,
        )
        if not (groups[0] and groups[1]):
            raise ValueError("name a treatment and an outcome, or mark [exposure] and [outcome]")
        return groups

    def _measured(self, among: Any) -> set[Node]:
        nodes: Collection[Node] = self._marks if among is None else self._nodes(among, "among")
        return set(nodes).difference(self.marked("latent"))

    def _refuse_selection(self) -> None:
        if selected := self.marked("selected"):
            raise ValueError(
                f"the graph marks {listing(selected)} as selected, and cfund does not correct for "
                "selection; remove the mark if the rows are a random sample of the population"
            )


def _as_diagram(source: Any) -> Diagram:
    if isinstance(source, str):
        return dagitty.parse(source)
    if isinstance(source, Graph):
        return source._diagram
    if not isinstance(source, nx.DiGraph):
        if isinstance(source, _Network):
            return Diagram({node: set() for node in source.variables}, list(source.edges))
        raise TypeError(
            "source must be DAGitty text, a networkx.DiGraph or a bayes.Network (for a file, use "
            f"Graph.read), got {type(source).__name__}"
        )
    diagram = Diagram({}, list(source.edges()), list(source.graph.get("bidirected", ())))
    for node, attributes in source.nodes(data=True):
        marks = {mark for mark in dagitty.MARKS if attributes.get(mark)}
        if attributes.get("unobserved") or attributes.get("observed") in ("no", False):
            marks.add("latent")
        diagram.marks[node] = marks
    return diagram


def _hint(absent: list[Node], table: Table) -> str:
    """Return which column the first of the `absent` nodes that resembles one may stand for."""
    columns = {str(name).casefold(): name for name in table.names}
    for node in absent:
        for name in table.names:
            if " " in str(name) and str(node) in str(name).split():
                return f'; for the column {name!r}, put the name in double quotes: "{name}"'
        for match in get_close_matches(str(node).casefold(), columns, 1):
            return f"; {node!r} resembles the column {columns[match]!r}"
    return ""
