"""Counting the rows that have each combination of labels."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array
from cfund._labels import KEEP_WORDS, own_labels, refuse_gap_words
from cfund._tables import Column

_MAX_CELLS = 1 << 24  # Of one table of counts.
_FEW_CELLS = 16  # Up to here, comparing bytes with each value is faster than np.bincount.
_BLOCK = 1 << 16


def require_complete(column: Column, codes: Array, advice: str = "") -> Array:
    """Return the `codes` of a column that must have no missing cell."""
    if codes.min(initial=0) < 0:
        count = np.count_nonzero(codes < 0)
        if column.has_pandas_gaps and not column.is_numeric:
            advice += f". If None or NA is a label in the file, read it with {KEEP_WORDS}"
        raise ValueError(f"{column.name} is missing in {count} of {len(column)} rows{advice}")
    return codes


def labels_found(column: Column, *, with_gaps: bool) -> Categories:
    """Return a column's own labels. Text such as ``"NA"`` is one, unless gaps are expected."""
    categories = own_labels(column, gap_words=with_gaps)
    if with_gaps:
        refuse_gap_words(column, categories.labels)
    return categories


def cell_indices(
    columns: Mapping[int, Array] | Sequence[Array], sizes: Sequence[int], variables: Sequence[int]
) -> Array:
    """Return each row's index in a flat table over one or more `variables`."""
    index = columns[variables[0]].astype(np.intp)
    for v in variables[1:]:
        index *= sizes[v]
        index += columns[v]
    return index


def count_cells(shape: Sequence[int], name: str) -> int:
    """Return the size of a table of counts, which must not be too large to hold."""
    if (cells := math.prod(shape)) > _MAX_CELLS:
        raise ValueError(f"{name} would have {cells:,} cells; the limit is {_MAX_CELLS:,}")
    return cells


def tally(codes: Sequence[Array], shape: Sequence[int], weights: Array | None, name: str) -> Array:
    """Count the rows with each combination of `codes`, leaving out those with a missing cell."""
    cells = count_cells(shape, name)
    counts = np.zeros(cells + 1)  # The last cell takes the incomplete rows.
    step = max(_BLOCK, cells)
    for start in range(0, len(codes[0]), step):
        rows = slice(start, start + step)
        flat = np.zeros(len(codes[0][rows]), np.min_scalar_type(-cells - 1))
        signs = flat.copy()
        for column, size in zip(codes, shape, strict=True):
            narrow = column[rows].astype(flat.dtype, copy=False)
            flat *= size
            flat += narrow
            signs |= narrow
        if signs.min() < 0:
            flat[signs < 0] = cells
        if weights is None and cells <= _FEW_CELLS:
            counts[:-1] += [np.count_nonzero(flat == cell) for cell in range(cells)]
        else:
            counts += np.bincount(flat, None if weights is None else weights[rows], cells + 1)
    return counts[:-1].reshape(shape)
