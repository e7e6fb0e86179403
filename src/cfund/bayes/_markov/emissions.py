"""What a hidden state gives off: a symbol, or a number from a distribution.

Both kinds `read` a column, give its `log_likelihoods` as (states, steps), `draw` observations for
a path, and `refit` to each step's `shares` of the states, with themselves as the prior.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from narwhals.dependencies import is_into_dataframe

from cfund._checks import Array, as_array, listing
from cfund._labels import recode
from cfund._tables import Column, Table
from cfund.bayes._arguments import in_order, is_keyed, labelled_array
from cfund.bayes._belief import SUM_TOLERANCE, Belief, belief_from_weights
from cfund.bayes._export import label_array
from cfund.bayes._logspace import log


class Symbols:
    """A table of P(symbol | state). Observations are held as indices, with -1 where missing."""

    def __init__(self, symbols: Sequence[Any], table: Array) -> None:
        self.symbols, self.table = tuple(symbols), table

    def read(self, column: Column) -> Array:
        return recode(column, self.symbols, "emission")

    def log_likelihoods(self, observed: Array) -> Array:
        return log(np.c_[self.table, np.ones(len(self.table))]).take(observed, axis=1)

    def refit(self, observed: Array, shares: Array, prior_rows: float) -> Symbols:
        cells, size = observed.astype(np.intp) + 1, len(self.symbols) + 1
        counts = np.array([np.bincount(cells, share, size)[1:] for share in shares])
        return Symbols(self.symbols, posterior_rows(counts, self.table, prior_rows))

    def draw(self, path: Array, rng: np.random.Generator) -> Array:
        drawn = np.empty(len(path), np.intp)
        for state, row in enumerate(self.table):
            here = path == state
            drawn[here] = rng.choice(len(row), np.count_nonzero(here), p=row)
        return label_array(self.symbols).take(drawn)

    def each(self) -> list[Belief]:
        return [belief_from_weights(self.symbols, row) for row in self.table]

    def parameters(self) -> Iterator[dict[Any, float]]:
        return map(dict, self.each())


class Distributions:
    """A frozen SciPy distribution for each state. Observations are floats, NaN where missing."""

    def __init__(self, distributions: Sequence[Any]) -> None:
        self.distributions = list(distributions)

    def read(self, column: Column) -> Array:
        if np.isinf(values := column.numbers()).any():
            raise ValueError(f"{column.name} must be finite or missing, but one is infinite")
        return values

    def log_likelihoods(self, observed: Array) -> Array:
        logs = np.array([_log_density(each)(observed) for each in self.distributions])
        logs[:, np.isnan(observed)] = 0
        if not (logs < np.inf).all():
            raise ValueError("emission gives an observation a density that is NaN or infinite")
        return logs

    def refit(self, observed: Array, shares: Array, prior_rows: float) -> Distributions:
        seen = ~np.isnan(observed)
        pairs = zip(self.distributions, shares[:, seen], strict=True)
        return Distributions([_refit(first, observed[seen], w, prior_rows) for first, w in pairs])

    def draw(self, path: Array, rng: np.random.Generator) -> Array:
        drawn = np.empty(len(path))
        for state, distribution in enumerate(self.distributions):
            here = path == state
            drawn[here] = distribution.rvs(np.count_nonzero(here), random_state=rng)
        return drawn

    def each(self) -> list[Any]:
        return self.distributions

    def parameters(self) -> Iterator[dict[Any, float]]:
        return ({"mean": float(d.mean()), "std": float(d.std())} for d in self.distributions)


Emission: TypeAlias = Symbols | Distributions


def read_emission(given: Any, states: Sequence[Any]) -> Emission:
    """Return what an ``emission=`` argument stands for."""
    rows: Any = in_order(given, states, "emission") if isinstance(given, Mapping) else given
    listed = isinstance(rows, (list, tuple)) and len(rows) == len(states)
    if listed and all(hasattr(row, "dist") and hasattr(row, "args") for row in rows):
        if len({hasattr(row.dist, "pmf") for row in rows}) > 1:
            raise ValueError("emission must be all discrete or all continuous distributions")
        return Distributions(rows)
    if listed and all(map(is_keyed, rows)):
        symbols = list(dict.fromkeys(symbol for row in rows for symbol in dict(row)))
        rows = [[dict(row).get(symbol, 0.0) for symbol in symbols] for row in rows]
    elif is_into_dataframe(rows):
        symbols = list(Table(rows, "emission").names)
    else:
        if (rows := as_array(rows, "emission")).ndim != 2:
            raise ValueError(f"emission must have shape (states, symbols), got {rows.shape}")
        symbols = list(range(rows.shape[1]))
    return Symbols(symbols, probability_rows(rows, states, symbols, "emission"))


def probability_rows(given: Any, states: Sequence[Any], columns: Sequence[Any], name: str) -> Array:
    """Return a row of probabilities for each state."""
    table = labelled_array(given, states, columns, name).astype(np.float64)
    if table.shape != (shape := (len(states), len(columns))):
        raise ValueError(f"{name} must have shape {shape}, a row for each state; got {table.shape}")
    for state, row in zip(states, table, strict=True):
        if not (((row >= 0) & (row <= 2)).all() and abs(row.sum() - 1) <= SUM_TOLERANCE):
            raise ValueError(
                f"the row of {name} for {state!r} must be probabilities that sum to 1, got "
                f"{listing(row.tolist())}"
            )
    return np.asarray(table / table.sum(1, keepdims=True))


def posterior_rows(counts: Array, start: Array, prior_rows: float) -> Array:
    """Return rows of `counts` as shares, after adding `prior_rows` spread as in `start`."""
    counts = counts + prior_rows * start
    counts = np.where(counts.any(-1, keepdims=True), counts, start)
    return np.asarray(counts / counts.sum(-1, keepdims=True))


def _log_density(distribution: Any) -> Any:
    return distribution.logpmf if hasattr(distribution.dist, "pmf") else distribution.logpdf


def _refit(start: Any, values: Array, weights: Array, prior_rows: float) -> Any:
    """Return the distribution of weighted `values`, pulled a little towards `start`."""
    family = start.dist
    if family.name not in ("norm", "poisson") or (family.name == "poisson" and start.support()[0]):
        raise ValueError(
            f"fit can estimate scipy.stats.norm and poisson (from 0), not this {family.name}; pass "
            'fixed="emission" to fit the rest'
        )
    if not (steps := weights.sum()):
        return start
    # The guess fades as steps come in: even one step at its distance and width could swamp them.
    worth = prior_rows * prior_rows / (prior_rows + steps)
    total = steps + worth
    mean = float((weights @ values + worth * start.mean()) / total)
    if family.name == "poisson":
        return family(mean)
    squares = weights @ (values - mean) ** 2 + worth * start.var()
    if not squares > 0:
        raise ValueError("a state has narrowed to a single value; pass prior_rows above 0")
    return family(mean, float(np.sqrt(squares / total)))
