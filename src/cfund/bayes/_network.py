"""The public face of a discrete Bayesian network."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cfund._checks import Array, Seed, generator, integer, one_of, real
from cfund._tables import Table, listing
from cfund.bayes._belief import Belief, belief_from_logs
from cfund.bayes._counting import as_mapping
from cfund.bayes._errors import ImpossibleEvidenceError
from cfund.bayes._files import formats
from cfund.bayes._inference.plan import too_large
from cfund.bayes._inference.queries import Situation
from cfund.bayes._inference.rows import log_posteriors
from cfund.bayes._learning import tables
from cfund.bayes._logspace import exp
from cfund.bayes._model import Model, Variable, distinct
from cfund.bayes._observations import observed_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

States = Mapping[str, Any]

_BELIEF_ENTRY_BYTES = 200  # A tuple, a float and their place in a dict.


class Network:
    """A discrete Bayesian network, with exact inference.

    Wherever they appear, `evidence` maps variables to the states that were observed, and `do` to
    the states that an intervention sets. The evidence is observed after the intervention.

    Parameters
    ----------
    variables : iterable of Variable
        In any order.

    Attributes
    ----------
    max_memory : int
        The bytes that a query may use, 2 GiB unless you assign to it. A query that needs more
        raises `QueryTooLargeError` before it starts.

    Examples
    --------
    >>> net = Network([
    ...     Variable("rain", ["yes", "no"], [0.2, 0.8]),
    ...     Variable("grass", ["wet", "dry"], [[0.9, 0.1], [0.1, 0.9]], parents=["rain"]),
    ... ])
    >>> net.query("rain", evidence={"grass": "wet"})
    Belief({'yes': 0.692308, 'no': 0.307692})
    >>> net.query("rain", do={"grass": "wet"})
    Belief({'yes': 0.2, 'no': 0.8})
    """

    max_memory = 2 << 30
    _counts: list[Array] | None = None  # What each table was estimated from, if it was.

    def __init__(self, variables: Iterable[Variable]) -> None:
        variables = list(distinct(variables, "variables"))
        if not variables or not all(isinstance(variable, Variable) for variable in variables):
            raise TypeError(
                f"variables must be one or more Variable, got [{listing(variables, 3)}]"
            )
        self._model = Model(variables)

    @classmethod
    def read(
        cls, path: str | os.PathLike[str], *, encoding: str | None = None, max_bytes: int = 32 << 20
    ) -> Network:
        """Read a BIF or XMLBIF 0.3 file.

        Parameters
        ----------
        path : path
            It ends in ``.bif``, ``.xml``, ``.xmlbif`` or ``.bifxml``, and then perhaps ``.gz``.
        encoding : str, optional
            By default UTF-8, or what an XML file declares.
        max_bytes : int
            The largest file to accept, once unzipped. Its tables may hold half as many numbers.
        """
        network = cls.__new__(cls)
        network._model = formats.read(path, encoding, integer(max_bytes, "max_bytes"))
        return network

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a ``.bif`` or ``.bif.gz`` file that reads back the same, or leave `path` alone."""
        formats.write(self._model, path)

    @classmethod
    def fit(
        cls,
        table: Any,
        parents: Mapping[str, Sequence[str]] | Iterable[tuple[str, str]],
        *,
        states: Mapping[str, Sequence[Any]] | None = None,
        pseudocount: float = 1.0,
        weights: Any = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> Network:
        """Estimate the tables of a given structure from rows.

        Parameters
        ----------
        table : frame or dict of columns
            A column for each variable.
        parents : mapping, iterable of (parent, child), or networkx.DiGraph
            The structure.
        states : mapping, optional
            The states of some variables, in order. The others take the categories of their
            column's type, or else the labels in it.
        pseudocount : float
            Added to every count, so that what was not seen stays possible. 0 gives the maximum
            likelihood.
        weights : name or array, optional
            How much each row counts.
        missing : {"raise", "drop"}
            With "drop", each table is counted on the rows that have its variable and parents.
        """
        pseudocount = real(pseudocount, "pseudocount", 0)
        structure = tables.parent_lists(parents)
        states = {} if states is None else as_mapping(states, "states", "variables to lists")
        if unknown := [name for name in states if name not in structure]:
            raise ValueError(f"states names {listing(unknown)}, which parents does not")
        counted = tables.count_families(table, structure, states, weights, missing)
        return cls._from_counts(counted, [pseudocount] * len(counted))

    def update(
        self,
        table: Any,
        *,
        prior_rows: float | None = None,
        weights: Any = None,
        missing: Literal["raise", "drop"] = "raise",
    ) -> Network:
        """Return the network after learning from more rows, with the options of `fit`.

        A fitted network remembers its counts. One that was built or read has none, and needs
        `prior_rows`: the number of cases that each row of each of its tables is worth.
        """
        priors = self._counts
        if prior_rows is not None:
            if not (worth := real(prior_rows, "prior_rows", 0)):
                raise ValueError("prior_rows must be above 0; Network.fit starts afresh")
            priors = [worth * probabilities for probabilities in self._model.tables]
        if priors is None:
            raise ValueError(
                "this network was not fitted, so it has no counts to add to; pass prior_rows=, "
                "the number of cases that each row of its tables is worth"
            )
        parents = {name: self.parents(name) for name in self.variables}
        states = {name: self.states(name) for name in self.variables}
        counted = tables.count_families(table, parents, states, weights, missing)
        network = self._from_counts(counted, priors)
        network.max_memory = self.max_memory
        return network

    @classmethod
    def _from_counts(cls, counted: list[Variable], priors: Sequence[Array | float]) -> Network:
        counts = [variable.table + prior for variable, prior in zip(counted, priors, strict=True)]
        network = cls(map(tables.posterior_mean, counted, counts))
        network._counts = counts
        return network

    @property
    def variables(self) -> tuple[str, ...]:
        """The names, in the order in which they were defined."""
        return self._model.names

    @property
    def edges(self) -> list[tuple[str, str]]:
        """Every (parent, child)."""
        return [(parent, name) for name in self.variables for parent in self.parents(name)]

    def states(self, variable: str) -> tuple[Any, ...]:
        """Return the labels of `variable`, in the order in which they were defined."""
        return self._model.states[self._model.find(variable)]

    def parents(self, variable: str) -> tuple[str, ...]:
        """Return the parents of `variable`, in the order of its table's axes."""
        return tuple(self.variables[v] for v in self._model.parents[self._model.find(variable)])

    def table(self, variable: str) -> Array:
        """Return a copy of P(variable | parents): an axis for each parent, then its own."""
        return self._model.tables[self._model.find(variable)].copy()

    def query(
        self, target: str | Sequence[str], evidence: States | None = None, do: States | None = None
    ) -> Belief:
        """Return the posterior of one variable, or the joint posterior of a list of them.

        Returns
        -------
        Belief
            Keyed by state, or by tuples of states. Its `evidence` is that of `evidence`.

        Raises
        ------
        ImpossibleEvidenceError
            If the evidence has probability 0, whether or not it bears on `target`.
        """
        model, situation = self._model, self._situation(evidence, do)
        names = (target,) if isinstance(target, str) else distinct(target, "target")
        if not names:
            raise ValueError("target must name at least one variable")
        targets = tuple(map(model.find, names))
        entries = math.prod([model.sizes[v] for v in targets])
        if (needed := entries * (_BELIEF_ENTRY_BYTES + 8 * len(targets))) > situation.limit:
            raise too_large(needed, situation.limit)
        logs = situation.log_joint(targets)
        situation.require_possible(logs)
        states = [model.states[v] for v in targets]
        keys = states[0] if isinstance(target, str) else product(*states)
        return belief_from_logs(keys, logs.ravel())

    def marginals(
        self, evidence: States | None = None, do: States | None = None
    ) -> dict[str, Belief]:
        """Return the posterior of every variable, for much less work than a query for each."""
        model = self._model
        logs = self._situation(evidence, do).log_marginals()
        return {model.names[v]: belief_from_logs(model.states[v], logs[v]) for v in logs}

    def log_probability(self, evidence: States, do: States | None = None) -> float:
        """Return log P(evidence), which is -inf only if the evidence is impossible."""
        return float(self._situation(evidence, do).log_joint(()))

    def probability(self, evidence: States, do: States | None = None) -> float:
        """Return P(evidence). For many observations, use `log_probability`."""
        return exp(self.log_probability(evidence, do))

    def most_probable(
        self, evidence: States | None = None, do: States | None = None
    ) -> dict[str, Any]:
        """Return the most probable joint state of the variables that are not observed or set."""
        model, situation = self._model, self._situation(evidence, do)
        best = situation.most_probable()
        free = sorted(best.keys() - situation.observed - situation.forced.keys())
        return {model.names[v]: model.states[v][best[v]] for v in free}

    def sample(
        self, n: int, evidence: States | None = None, do: States | None = None, *, rng: Seed = None
    ) -> dict[str, Array]:
        """Return `n` exact, independent draws from the posterior, as a dict of columns."""
        n, situation = integer(n, "n", 0), self._situation(evidence, do)
        labels = [_array(states) for states in self._model.states]
        workspace = 24 * max(self._model.sizes)  # Three floats for each state of one variable.
        if (needed := n * (workspace + sum(x.itemsize + 1 for x in labels))) > situation.limit:
            raise too_large(needed, situation.limit, "Draw fewer rows at a time")
        drawn = situation.sample(n, generator(rng))
        return {name: labels[v].take(drawn[v]) for v, name in enumerate(self.variables)}

    def predict_proba(
        self,
        table: Any,
        target: str,
        *,
        ignore: Collection[Any] = (),
        impossible: Literal["raise", "nan"] = "raise",
    ) -> Array:
        """Return the posterior of `target` for each row of observations.

        Parameters
        ----------
        table : frame or dict of columns
            A column for each observed variable. A missing cell is summed out. The target's own
            column is not read.
        target : str
            The variable to predict.
        ignore : collection of names
            Columns to leave out. Those that are not variables are left out anyway, unless their
            name or their labels suggest a variable that has no column, which raises.
        impossible : {"raise", "nan"}
            What to do with a row that has probability 0.

        Returns
        -------
        ndarray
            (rows, states), with the states in the order of ``states(target)``.
        """
        one_of(impossible, "impossible", ("raise", "nan"))
        model, rows = self._model, Table(table)
        v = model.find(target)
        ignored = list(ignore) if np.iterable(ignore) and not isinstance(ignore, str) else [ignore]
        if not len(rows):
            return np.empty((0, model.sizes[v]))
        columns = observed_columns(model, rows, target, set(distinct(ignored, "ignore")))
        logs = log_posteriors(model, v, columns, len(rows), integer(self.max_memory, "max_memory"))
        peak = logs.max(0)
        if len(ruled_out := np.flatnonzero(peak == -np.inf)) and impossible == "raise":
            raise ImpossibleEvidenceError(
                f"the evidence is impossible in {len(ruled_out)} of {len(rows)} rows: "
                f'{listing(ruled_out.tolist())} (from 0). Pass impossible="nan" to score the rest'
            )
        peak[ruled_out] = np.nan
        weights = np.exp(logs - peak)
        return np.ascontiguousarray((weights / weights.sum(0)).T)

    def plot(
        self, ax: Axes | None = None, *, evidence: States | None = None, do: States | None = None
    ) -> Axes:
        """Draw the graph. Given `evidence` or `do`, even empty, show each variable's posterior."""
        from cfund._drawing import draw_dag

        notes = {}
        if evidence is not None or do is not None:
            for name, belief in self.marginals(evidence, do).items():
                notes[name] = "\n".join(f"{state}: {p:.3g}" for state, p in belief.items() if p)
        situation, names = self._situation(evidence, do), self.variables
        forced = {names[v]: "moccasin" for v in situation.forced}
        colors = {names[v]: "lightblue" for v in situation.observed} | forced
        edges = [edge for edge in self.edges if edge[1] not in forced]
        return draw_dag(self.variables, edges, colors=colors, notes=notes, ax=ax)

    def _situation(self, evidence: States | None, do: States | None) -> Situation:
        return Situation(self._model, evidence, do, integer(self.max_memory, "max_memory"))

    def __repr__(self) -> str:
        names = self.variables
        return (
            f"<Network of {len(names)} variables and {len(self.edges)} edges: {listing(names, 8)}>"
        )


def _array(labels: tuple[Any, ...]) -> Array:
    """Return `labels` in NumPy's own type if they share one that keeps their values."""
    if set(map(type, labels)) in ({str}, {int}, {float}, {bool}):
        array = np.array(labels)
        if array.tolist() == list(labels):
            return array
    return np.fromiter(labels, object, len(labels))
