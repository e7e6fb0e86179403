"""Finding a label among a variable's states, and counting the rows that have each."""

from __future__ import annotations

import difflib
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from narwhals.dependencies import is_pandas_series

from cfund._checks import Array
from cfund._tables import MISSING, Categories, Column, listing

MAX_CELLS = 1 << 24  # Of one table of counts.
_FEW_CELLS = 16  # Up to here, comparing bytes with each value is faster than np.bincount.
_BLOCK = 1 << 16


def position(label: Any, labels: Sequence[Any], name: str) -> int:
    """Return the index of `label`, which is never itself taken for an index.

    Network files hold only text, so a number or a boolean also finds the one label that spells it.
    """
    if isinstance(label, Hashable) or getattr(label, "ndim", None) == 0:
        try:
            return labels.index(label)
        except (ValueError, TypeError):  # pandas' NA refuses to be compared.
            pass
    if isinstance(label, (int, float, np.number, np.bool_)):
        spellings = {str(label).lower(), str(label).lower().removesuffix(".0")}
        found = [i for i, s in enumerate(labels) if isinstance(s, str) and s.lower() in spellings]
        if len(found) == 1:
            return found[0]
    raise ValueError(f"{name} has no label {label!r}; its labels are {listing(labels, 30)}")


def lookalike(name: Any, names: Iterable[str]) -> str | None:
    """Return the one of `names` that `name` seems to be a misspelling of."""
    folded = {known.casefold(): known for known in names}
    close = difflib.get_close_matches(str(name).strip().casefold(), folded, 1, cutoff=0.8)
    return folded[close[0]] if close else None


def as_mapping(given: Any, name: str, wanted: str) -> Mapping[Any, Any]:
    """Return a mapping, or a pandas Series as one, such as a frame's row or its `value_counts`."""
    if isinstance(given, Mapping):
        return given
    if not is_pandas_series(given):
        raise TypeError(f"{name} must map {wanted}, got {type(given).__name__}")
    if not given.index.is_unique:
        raise ValueError(f"{name} must map {wanted}, but its index has repeats")
    return dict(given.items())


def recode(categories: Categories, labels: Sequence[Any], name: str) -> Array:
    """Return a column's cells as indices into `labels`, with -1 where missing."""
    known = {label: index for index, label in enumerate(labels)}
    indices = [known[x] if x in known else position(x, labels, name) for x in categories.labels]
    return np.array([*indices, MISSING], np.min_scalar_type(-len(labels))).take(categories.codes)


def complete(column: Column, advice: str = "") -> Categories:
    """Return the categories of a column that must have no missing cell."""
    categories = column.categories()
    if len(column) and categories.codes.min() < 0:
        count = np.count_nonzero(categories.codes < 0)
        raise ValueError(f"{column.name} is missing in {count} of {len(column)} rows{advice}")
    return categories


def table_column(column: Column, missing: str) -> Categories:
    """Return the categories of a column, as a ``missing=`` option asks."""
    if missing == "drop":
        return column.categories()
    return complete(column, '; pass missing="drop" to leave those rows out')


def tally(codes: Sequence[Array], shape: Sequence[int], weights: Array | None, name: str) -> Array:
    """Count the rows with each combination of `codes`, leaving out those with a missing cell."""
    if (cells := math.prod(shape)) > MAX_CELLS:
        raise ValueError(f"{name} would have {cells:,} cells; the limit is {MAX_CELLS:,}")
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
