"""A test of independence between categories, within strata, that holds where counts are small.

Pearson's χ² is far too often large in a sparse table. Given its margins, though, any table splits
into 2×2 tables that are each hypergeometric (Lancaster 1949). Each of those gets the mean of z²
over the part of the normal curve that its count stands for. With large counts, that is the usual
χ². With any counts its mean is exactly 1, and its tail is no heavier than that of χ².
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._rows import strata

MOST_CELLS = 20_000_000
_LARGE_VARIANCE = 16  # A count that varies more than this is as good as normal.
_WINDOW = np.arange(-32, 33)  # Around a smaller count's mean: at least 8 standard deviations.
_BLOCK = 4096
_SPARE_DOF = 2


class ChiSquared(NamedTuple):
    """A statistic that is χ² under the claim, and the largest that it could have been."""

    statistic: float
    dof: float
    largest: float = np.inf


def contingency_test(
    a: Categories, b: Categories, given: Sequence[Categories], counts: Array
) -> ChiSquared:
    """Test that `a` and `b` are independent in each stratum of `given`."""
    stratum, count = strata(given, len(counts))
    shape = count, len(a.labels), len(b.labels)
    if np.prod(shape, dtype=float) > MOST_CELLS:
        raise ValueError("there are too many categories; merge some")
    # With the common labels first, each rare one is compared with a large pool.
    i, j = (np.argsort(np.argsort(-np.bincount(x.codes, counts)))[x.codes] for x in (a, b))
    cells = np.ravel_multi_index((stratum, i, j), shape)
    table = np.bincount(cells, counts, np.prod(shape)).reshape(shape)
    # Each cell, against the cells before it in its row, in its column and in both.
    rows, columns = table.cumsum(2), table.cumsum(1)
    parts = np.array([table, rows, columns, rows.cumsum(1)])[..., 1:, 1:].reshape(4, -1)
    _, row, column, total = parts
    parts = parts[:, (np.minimum(row, column) > 0) & (np.maximum(row, column) < total)]
    blocks = [
        _scores(*parts[:, start : start + _BLOCK]) for start in range(0, parts.shape[1], _BLOCK)
    ]
    score, variance, largest = np.sum(blocks, 0) if blocks else (0, 0, 0)
    # A score that varies less than χ² counts for less than one degree of freedom.
    dof = min(variance + _SPARE_DOF, parts.shape[1])
    shift = dof - parts.shape[1]
    return ChiSquared(max(float(score + shift), 0), float(dof), float(largest + shift))


def _scores(cell: Array, row: Array, column: Array, total: Array) -> tuple[float, float, float]:
    """Return the sums of 2×2 tables' scores, of their shares of χ²'s spread and of their maxima."""
    expected = row * column / total
    observed = np.array([cell, row - cell, column - cell, total - row - column + cell])
    fitted = observed + np.outer([1, -1, -1, 1], expected - cell)
    score = 2 * special.kl_div(observed, fitted).sum(0)
    share, largest = np.ones(len(cell)), np.full(len(cell), np.inf)

    small = expected * (total - row) * (total - column) < _LARGE_VARIANCE * total * (total - 1)
    cell, row, column, total, expected = (
        x[small, None] for x in (cell, row, column, total, expected)
    )
    values = np.round(expected) + _WINDOW
    corners = np.array([values, row - values, column - values, total - row - column + values])
    chances = special.softmax(-special.gammaln(np.maximum(corners + 1, 0)).sum(0), axis=1)
    every = _mean_squares(chances)
    place = (values == cell) & (chances > 0)
    score[small] = np.where(place.any(1), (every * place).sum(1), score[small])
    share[small] = np.sqrt((chances * (every - 1) ** 2).sum(1) / 2)
    largest[small] = np.maximum(every.max(1), score[small])
    return score.sum(), share.sum(), largest.sum()


def _mean_squares(chances: Array) -> Array:
    """Return E[z²] on the slices of the normal curve that have the areas `chances`, by row."""
    below = np.pad(chances.cumsum(1), ((0, 0), (1, 0)))
    above = np.pad(chances[:, ::-1].cumsum(1)[:, ::-1], ((0, 0), (0, 1)))
    z = special.ndtri(np.minimum(below, above).clip(1e-310, 0.5)) * np.sign(above - below)
    moments = -np.diff(z * np.exp(z**2 / -2)) / np.sqrt(2 * np.pi)
    return np.asarray(1 + moments / np.where(chances > 1e-290, chances, np.inf))
