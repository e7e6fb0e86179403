"""An identified effect: its formula, and that formula's value on a table."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, overload

import numpy as np

from cfund._checks import Array, Seed, generator, integer, listing
from cfund._tables import Table
from cfund.causal._errors import PositivityError
from cfund.causal._graphs.formula import Formula, free, spell
from cfund.causal._graphs.grid import Grid
from cfund.causal._report import Estimate, fraction
from cfund.causal._rows import Node, Rows, describe, key_of, one_row_each, strata


@dataclass(frozen=True, repr=False)
class Estimand:
    """P(outcomes | do(treatments)) as a formula in the observed probabilities.

    `Graph.identify` makes one. It prints as its formula.

    Attributes
    ----------
    treatments, outcomes : tuple
    kind : str
        ``"no effect"``, ``"no adjustment needed"``, ``"adjustment"``, or ``"no adjustment set"``
        when only a formula such as the front door's identifies the effect.
    adjustment_set : frozenset or None
        What the formula adjusts for, if it is an adjustment.
    variables : tuple
        The columns that `evaluate` reads.
    """

    treatments: tuple[Node, ...]
    outcomes: tuple[Node, ...]
    kind: str
    adjustment_set: frozenset[Node] | None
    variables: tuple[Node, ...]
    _formula: Formula

    @property
    def _arbitrary(self) -> list[Node]:
        """Variables that the formula mentions, though its value does not depend on them."""
        extra = free(self._formula).difference(self.treatments, self.outcomes)
        return [node for node in self.variables if node in extra]

    def __repr__(self) -> str:
        outcomes, treatments, arbitrary = (
            ", ".join(map(str, nodes))
            for nodes in (self.outcomes, self.treatments, self._arbitrary)
        )
        text = spell(self._formula, self.variables, free(self._formula).union(self.treatments))
        suffix = f", at any {arbitrary}" if arbitrary else ""
        return f"P({outcomes} | do({treatments})) = {text}{suffix}"

    @overload
    def evaluate(
        self, table: Any, *, do: None = None, weights: Any = None, missing: str = "raise"
    ) -> dict[Any, dict[Any, float]]: ...

    @overload
    def evaluate(
        self, table: Any, *, do: Mapping[Any, Any], weights: Any = None, missing: str = "raise"
    ) -> dict[Any, float]: ...

    def evaluate(
        self,
        table: Any,
        *,
        do: Mapping[Any, Any] | None = None,
        weights: Any = None,
        missing: str = "raise",
    ) -> dict[Any, Any]:
        """Put a discrete table's frequencies into the formula.

        Where the formula holds "at any" value of a variable, the result is its average over the
        values at which the table defines it, weighted by their frequencies.

        Parameters
        ----------
        table : frame or dict of columns
            A column for each of `variables`. Each distinct value is a category.
        do : mapping, optional
            A value for each treatment.
        weights : str or array, optional
            A count or probability for each row.
        missing : {"raise", "drop"}
            What to do about rows with a missing cell.

        Returns
        -------
        dict
            Each outcome's probability under `do`; without `do`, such a dict for each treatment.
            Several treatments, or several outcomes, make tuples of values.

        Raises
        ------
        PositivityError
            If the answer rests on a combination of values that no row has.
        """
        rows = Rows(Table(table), self.variables, weights=weights, missing=missing)
        columns = {node: rows.categories(node) for node in self.variables}
        states = list(map(key_of, product(*(columns[node].labels for node in self.outcomes))))
        if do is None:
            settings = list(product(*(columns[node].labels for node in self.treatments)))
        elif isinstance(do, Mapping) and set(do) == set(self.treatments):
            settings = [tuple(do[node] for node in self.treatments)]
        else:
            raise ValueError(f"do must map {listing(self.treatments)} to a value each, got {do!r}")
        found = self._distributions(Grid(columns, rows.weights), settings)
        results = [dict(zip(states, each.tolist(), strict=True)) for each in found]
        return dict(zip(map(key_of, settings), results, strict=True)) if do is None else results[0]

    def difference(
        self,
        table: Any,
        a: Any,
        b: Any,
        *,
        positive: Any = None,
        weights: Any = None,
        missing: str = "raise",
        level: float = 0.95,
        resamples: int = 2000,
        rng: Seed = None,
    ) -> Estimate:
        """Return the mean outcome under treatment `a` less that under `b`, with an interval.

        The interval is the Bayesian bootstrap's, which never empties a cell that the table fills.

        Parameters
        ----------
        table, weights, missing
            As in `evaluate`, but weights must be whole counts.
        a, b
            Values of the treatment; tuples, if there are several treatments.
        positive : optional
            The label to count, where the outcome holds labels other than no and yes.
        level : float
            The interval's coverage.
        resamples : int
        rng : int or numpy.random.Generator, optional
        """
        level, resamples = fraction(level, "level"), integer(resamples, "resamples", 100)
        if len(self.outcomes) > 1:
            raise ValueError(f"a difference needs one outcome, not {listing(self.outcomes)}")
        settings = [(a,), (b,)] if len(self.treatments) == 1 else [a, b]
        if any(not isinstance(s, tuple) or len(s) != len(self.treatments) for s in settings):
            raise ValueError(f"a and b must be tuples of values for {listing(self.treatments)}")
        rows = Rows(Table(table), self.variables, weights=weights, missing=missing)
        columns = {node: rows.categories(node) for node in self.variables}
        codes, labels = columns[self.outcomes[0]]
        worth = np.empty(len(labels))
        worth[codes] = rows.outcome(self.outcomes[0], positive)
        cell = strata(columns.values(), len(rows))[0]
        distinct, counts = one_row_each(columns, cell), np.bincount(cell, rows.counts())

        def estimate(weights: Array) -> float:
            first, second = self._distributions(Grid(distinct, weights), settings)
            return float((first - second) @ worth)

        random = generator(rng)
        draws = np.array([estimate(random.gamma(counts)) for _ in range(resamples)])
        low, high = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2])
        return Estimate(estimate(counts), draws.std(ddof=1), (low, high))

    def _distributions(self, grid: Grid, settings: Iterable[Sequence[Any]]) -> Iterator[Array]:
        """Yield the outcomes' probabilities, flattened, at each setting of the treatments."""
        values = grid.average(grid.product(self._formula), self._arbitrary, self.outcomes)
        for levels in settings:
            setting = dict(zip(self.treatments, levels, strict=True))
            cells = grid.select(values, setting, self.outcomes)
            if (gap := cells.gap.max()) >= 0:
                raise PositivityError(
                    f"the formula for do({describe(setting)}) needs rows with {grid.name(gap)}, "
                    "and the table has none; merge rare values, or ask about another level"
                )
            yield cells.value.ravel()
