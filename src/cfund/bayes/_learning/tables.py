"""Estimating a network's tables: by counting, or by expectation-maximisation where cells lack."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.bayes._inference.ordering import Scope
from cfund.bayes._inference.rows import Expectation
from cfund.bayes._learning.cases import Cases
from cfund.bayes._model import Model, Variable

PRIOR_ROWS = 4.0  # What the default prior is worth, for a whole table.
_TOLERANCE = 1e-8  # EM ends when a step gains less log likelihood than this for each row.
_MOST_ITERATIONS = 1000


class Counts(NamedTuple):
    """All that a network's tables are estimated from."""

    cells: Sequence[Array | float]  # For each table: the rows so far, and any prior that was given.
    default_prior: bool

    def plus(self, more: Sequence[Array]) -> Counts:
        """Return the counts after more rows."""
        return self._replace(cells=[a + b for a, b in zip(self.cells, more, strict=True)])

    def tables(self, names: Sequence[str]) -> list[Array]:
        """Return each table's posterior mean."""
        tables = []
        for name, cells in zip(names, self.cells, strict=True):
            counts = (
                with_default_prior(np.asarray(cells)) if self.default_prior else np.asarray(cells)
            )
            if not (totals := counts.sum(-1, keepdims=True)).all():
                raise ValueError(
                    f"{(totals == 0).sum()} of the {totals.size} rows of the table of {name!r} "
                    "have no data, so they cannot be estimated; pass a pseudocount above 0"
                )
            tables.append(counts / totals)
        return tables


def with_default_prior(counts: Array) -> Array:
    """Add `PRIOR_ROWS`, split evenly over the parents' states and as the variable is over its own.

    So a rare state stays rare, even under parents' states that no row has.
    """
    rows = counts.reshape(-1, counts.shape[-1])
    overall = rows.sum(0) + 1 / rows.shape[1]
    smoothed: Array = counts + PRIOR_ROWS / len(rows) * overall / overall.sum()
    return smoothed


def estimate(cases: Cases, families: Sequence[Scope], counts: Counts) -> Model:
    """Return the network whose tables `counts` estimate. A family is parents, then their child."""
    names = cases.names
    return Model(
        [
            Variable(names[v], cases.states[v], table, [names[u] for u in families[v][:-1]])
            for v, table in enumerate(counts.tables(names))
        ]
    )


def observed_counts(cases: Cases, families: Sequence[Scope], prior: Counts) -> Counts:
    """Return `prior` plus the rows that are complete for each table."""
    return prior.plus([cases.tally(family) for family in families])


def expected_counts(
    cases: Cases, families: Sequence[Scope], prior: Counts, rng: np.random.Generator, limit: int
) -> Counts:
    """Return `prior` plus all the rows, each spread over the states that its gaps could have."""
    incomplete = cases.incomplete()
    settled = observed_counts(cases.where(~incomplete), families, prior)
    if cases.weights is not None:
        incomplete &= cases.weights > 0
    if not incomplete.any():
        return settled
    model = _first_guess(cases, families, prior, rng)
    columns, weights = cases.where(incomplete).distinct()
    expect = Expectation(model, dict(enumerate(columns)), weights, limit)
    for _ in range(_MOST_ITERATIONS):
        counts = settled.plus(expect(model))
        tables = counts.tables(cases.names)
        if sum(map(_movement, counts.cells, model.tables, tables)) <= _TOLERANCE * weights.sum():
            return counts
        model = model.with_tables(tables)
    warnings.warn(
        f"EM was still moving after {_MOST_ITERATIONS} iterations, so the rows say little about "
        "some of the tables",
        stacklevel=4,
    )
    return counts


def _movement(counts: Array | float, before: Array, after: Array) -> float:
    """Return about what a change to a table adds to the log likelihood of its `counts`."""
    return float(
        2 * (np.sum(counts, -1) * np.square(np.sqrt(after) - np.sqrt(before)).sum(-1)).sum()
    )


def _first_guess(
    cases: Cases, families: Sequence[Scope], prior: Counts, rng: np.random.Generator
) -> Model:
    """Return tables from the complete cells; at random where a family has none, to break ties."""
    guesses = []
    for family, known in zip(families, prior.cells, strict=True):
        counts = cases.tally(family)
        if not counts.any():
            counts = rng.gamma(4, size=counts.shape) * with_default_prior(cases.tally(family[-1:]))
            counts /= counts.sum(-1, keepdims=True)
            guesses.append(counts * PRIOR_ROWS + known * bool(np.ndim(known)))
        else:
            guesses.append(with_default_prior(counts + known))
    return estimate(cases, families, Counts(guesses, default_prior=False))
