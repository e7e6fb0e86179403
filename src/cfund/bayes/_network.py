"""The public face of a discrete Bayesian network."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from cfund._checks import Array, Seed, generator, integer, listing, one_of, real
from cfund._tables import Table
from cfund.bayes._arguments import distinct
from cfund.bayes._belief import Belief, Marginals, belief_from_logs
from cfund.bayes._errors import ImpossibleEvidenceError
from cfund.bayes._export import columns, label_array
from cfund.bayes._files import formats
from cfund.bayes._inference.plan import too_large
from cfund.bayes._inference.queries import Situation
from cfund.bayes._inference.rows import log_joints
from cfund.bayes._learning.cases import Cases, read_cases
from cfund.bayes._learning.graphs import parent_lists
from cfund.bayes._learning.tables import Counts, estimate, expected_counts, observed_counts
from cfund.bayes._logspace import exp
from cfund.bayes._model import Model, Variable, check_parents
from cfund.bayes._observations import observed_columns

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

States = Mapping[str, Any]
Missing = Literal["raise", "drop", "em"]

_BELIEF_ENTRY_BYTES = 200  # A tuple, a float and their place in a dict.


class Network:
    """A discrete Bayesian network, with exact inference.

    Wherever they appear, `evidence` maps variables to the states that were observed, and `do` to
    the states that an intervention sets. The evidence is observed after the intervention. In
    place of a state, it may give a set of possible states, or a dict of each state's likelihood.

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
    _counts: Counts | None = None  # What each table was estimated from, if it was.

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
        """Write BIF or XMLBIF, by the endings that `read` takes; or fail and leave `path` alone.

        BIF has no way to write a label such as ``<5`` for other programs. They get a stand-in, with
        a warning, while `read` restores the label. XMLBIF carries such labels as they are.
        """
        formats.write(self._model, path)

    @classmethod
    def fit(
        cls,
        table: Any,
        parents: Any,
        *,
        states: Mapping[str, Sequence[Any]] | None = None,
        pseudocount: float | None = None,
        weights: Any = None,
        missing: Missing = "raise",
        rng: Seed = 0,
    ) -> Network:
        """Estimate the tables of a given structure from rows.

        Parameters
        ----------
        table : frame or dict of columns
            A column for each variable. Measurements must be cut into bins first.
        parents : mapping, iterable of (parent, child), causal.Graph, Network or networkx.DiGraph
            The structure. A Network also gives its states.
        states : mapping, optional
            The states of some variables, in order. The others take the categories of their
            column's type, or else the labels in it.
        pseudocount : float, optional
            Added to every count; 0 gives the maximum likelihood. By default, each table has a
            prior worth four rows in all, which leans to the variable's overall frequencies.
        weights : name or array, optional
            How much each row counts.
        missing : {"raise", "drop", "em"}
            With "drop", each table is counted on the rows that have its variable and parents. With
            "em", expectation-maximisation uses every cell, and allows gaps to depend on the rest.
        rng : seed or numpy.random.Generator
            Where EM starts for a table that no row has all the cells of.
        """
        structure = parent_lists(parents, "parents")
        known = [(v, parents.states(v)) for v in structure] if isinstance(parents, Network) else []
        cases = read_cases(Table(table), structure, states, weights, missing, known)
        index = {name: v for v, name in enumerate(structure)}
        families = [
            tuple(index[member] for member in (*check_parents(given, name), name))
            for name, given in structure.items()
        ]
        prior = _prior(pseudocount, len(families))
        return cls._estimated(cases, families, prior, missing, generator(rng), cls.max_memory)

    @classmethod
    def learn(
        cls,
        table: Any,
        states: Mapping[str, Sequence[Any]] | None = None,
        required: Any = (),
        forbidden: Any = (),
        max_parents: int | None = None,
        rng: Seed = 0,
        *,
        pseudocount: float | None = None,
        weights: Any = None,
        missing: Missing = "raise",
    ) -> Network:
        """Search for a structure that explains the rows, and `fit` its tables.

        A learned arrow is not a cause. The rows may fit as well with it turned round, or it may
        stand for a common cause that has no column. So ``do=`` on the result is no causal effect.

        Parameters
        ----------
        table : frame or dict of columns
            Every column is a variable, except one that `weights` names.
        states, pseudocount : optional
            As in `fit`.
        required, forbidden : iterable of (parent, child), or any structure that `fit` takes
            Arrows that the network must have, and must not. Each is one direction only.
        max_parents : int, optional
            The most parents for any one variable.
        rng : seed or numpy.random.Generator
            Orders the search. Another seed may find another network that fits about as well.
        weights : name or array, optional
            How many cases each row stands for. Their total decides how many arrows are supported.
        missing : {"raise", "drop", "em"}
            With "drop", the search uses the complete rows. With "em", it uses all of them.
        """
        from cfund.bayes._learning.structure import learn_families  # SciPy is slow to import.

        rows, random = Table(table), generator(rng)
        names = [
            name for name in rows.names if not (isinstance(weights, (str, int)) and name == weights)
        ]
        cases, prior = (
            read_cases(rows, names, states, weights, missing),
            _prior(pseudocount, len(names)),
        )
        families = learn_families(cases, required, forbidden, max_parents, missing, random)
        return cls._estimated(cases, families, prior, missing, random, cls.max_memory)

    def update(
        self,
        table: Any,
        *,
        prior_rows: float | None = None,
        weights: Any = None,
        missing: Missing = "raise",
    ) -> Network:
        """Return the network after learning from more rows, with the options of `fit`.

        A fitted network remembers its counts. One that was built or read has none, and needs
        `prior_rows`: the number of cases that each row of each of its tables is worth.
        """
        model, prior = self._model, self._counts
        if prior_rows is not None:
            if not (worth := real(prior_rows, "prior_rows", 0)):
                raise ValueError("prior_rows must be above 0; Network.fit starts afresh")
            prior = Counts([worth * table for table in model.tables], default_prior=False)
        if prior is None:
            raise ValueError(
                "this network was not fitted, so it has no counts to add to; pass prior_rows=, "
                "the number of cases that each row of its tables is worth"
            )
        states = dict(zip(model.names, model.states, strict=True))
        cases = read_cases(Table(table), model.names, states, weights, missing)
        network = self._estimated(cases, model.families, prior, missing, generator(0), self._limit)
        network.max_memory = self.max_memory
        return network

    @classmethod
    def _estimated(
        cls,
        cases: Cases,
        families: Sequence[tuple[int, ...]],
        prior: Counts,
        missing: Missing,
        rng: np.random.Generator,
        limit: int,
    ) -> Network:
        network = cls.__new__(cls)
        if missing == "em":
            network._counts = expected_counts(cases, families, prior, rng, limit)
        else:
            network._counts = observed_counts(cases, families, prior)
        network._model = estimate(cases, families, network._counts)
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

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the tables as columns: ``variable``, ``given``, ``state`` and ``probability``."""
        model = self._model
        return columns(
            {
                "variable": model.names[v],
                "given": ", ".join(map("{}={}".format, self.parents(model.names[v]), given)),
                "state": str(state),
                "probability": probability,
            }
            for v, family in enumerate(model.families)
            for (*given, state), probability in zip(
                product(*(model.states[u] for u in family)),
                model.tables[v].ravel().tolist(),
                strict=True,
            )
        )

    def to_networkx(self) -> nx.DiGraph:
        """Return the structure as a new DiGraph."""
        import networkx as nx

        graph = nx.DiGraph()
        graph.add_nodes_from(self.variables)
        graph.add_edges_from(self.edges)
        return graph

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

    def marginals(self, evidence: States | None = None, do: States | None = None) -> Marginals:
        """Return the posterior of every variable, for much less work than a query for each."""
        model = self._model
        logs = self._situation(evidence, do).log_marginals()
        return Marginals({model.names[v]: belief_from_logs(model.states[v], logs[v]) for v in logs})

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
        labels = [label_array(states) for states in self._model.states]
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
        if not len(rows):
            return np.empty((0, model.sizes[v]))
        observed = observed_columns(model, rows, target, ignore)
        logs = log_joints(model, (v,), observed, len(rows), self._limit)
        peak = logs.max(0)
        if len(ruled_out := np.flatnonzero(peak == -np.inf)) and impossible == "raise":
            raise ImpossibleEvidenceError(
                f"the evidence is impossible in {len(ruled_out)} of {len(rows)} rows: "
                f'{listing(ruled_out.tolist())} (from 0). Pass impossible="nan" to score the rest'
            )
        peak[ruled_out] = np.nan
        weights = np.exp(logs - peak)
        return np.ascontiguousarray((weights / weights.sum(0)).T)

    def log_likelihood(self, table: Any, *, ignore: Collection[Any] = ()) -> Array:
        """Return log P(row) for each row, which is -inf only if the row is impossible.

        A missing cell is summed out, as is a variable with no column. `predict_proba` describes
        `table` and `ignore`.
        """
        if not len(rows := Table(table)):
            return np.empty(0)
        observed = observed_columns(self._model, rows, None, ignore)
        return log_joints(self._model, (), observed, len(rows), self._limit)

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
        colors = {
            names[v]: "lightblue" for v in (*situation.observed, *situation.likelihoods)
        } | forced
        edges = [edge for edge in self.edges if edge[1] not in forced]
        return draw_dag(self.variables, edges, colors=colors, notes=notes, ax=ax)

    @property
    def _limit(self) -> int:
        return integer(self.max_memory, "max_memory")

    def _situation(self, evidence: States | None, do: States | None) -> Situation:
        return Situation(self._model, evidence, do, self._limit)

    def __repr__(self) -> str:
        names = self.variables
        return (
            f"<Network of {len(names)} variables and {len(self.edges)} edges: {listing(names, 8)}>"
        )


def _prior(pseudocount: float | None, tables: int) -> Counts:
    each = 0.0 if pseudocount is None else real(pseudocount, "pseudocount", 0)
    return Counts([each] * tables, default_prior=pseudocount is None)
