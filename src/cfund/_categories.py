"""Turning a column into integer codes and their labels, by the quickest way for its type."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

from cfund._checks import Array

MISSING = -1
_TEXT_TYPES = (nw.String, nw.Categorical, nw.Enum)
_DENSE_RANGE = 1 << 16  # Integers that span less than this are coded by look-up, without a sort.
_FEW = 8  # Up to this many labels, comparing the column with each beats a search or a look-up.
_SAMPLE = 512  # Cells read to guess the labels of a long column.


class Categories(NamedTuple):
    """A column as indices into its labels."""

    codes: Array  # Signed integers of any width, so widen them before arithmetic; -1 is missing.
    labels: tuple[Any, ...]  # Those that occur, as Python values, sorted or in a declared order.


def is_missing(cell: Any) -> bool:
    """Return whether one cell is None, NaN, NaT or pandas' NA."""
    # NaN and NaT differ from themselves; comparing NA gives no truth value.
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def code_dtype(labels: int) -> np.dtype[Any]:
    """Return the narrowest type that holds the codes of so many labels, and `MISSING`."""
    return np.min_scalar_type(-max(labels, 1))


def _in_order(codes: Array, found: Sequence[Any], declared: Sequence[Any] = ()) -> Categories:
    """Renumber `codes`, which index `found`, so that the labels are in order and none is null."""
    found = [x.item() if isinstance(x, (np.number, np.bool_, np.str_)) else x for x in found]
    order = [index for index, label in enumerate(found) if not is_missing(label)]
    rank = {label: index for index, label in enumerate(declared)}
    with contextlib.suppress(TypeError):  # Labels of mixed types stay in order of appearance.
        order = sorted(order, key=lambda index: rank[found[index]] if rank else found[index])
    renumber = np.full(len(found) + 1, MISSING, code_dtype(len(order)))
    renumber[order] = np.arange(len(order))
    return Categories(renumber.take(codes), tuple(found[index] for index in order))


def code_series(series: nw.Series[Any], declared: Sequence[Any]) -> Categories:
    """Code text, categories and nullable columns with their own library's hash table."""
    if series.implementation.is_pandas_like():
        codes, uniques = series.to_native().factorize()
        return _in_order(codes, uniques.tolist(), declared)
    if series.implementation.is_pyarrow() and series.dtype == nw.Categorical:
        native = series.to_native()
        series = nw.from_native(native.cast(native.type.value_type), series_only=True)
    if series.null_count() == len(series):
        return Categories(np.full(len(series), MISSING, np.int8), ())
    if (
        series.implementation.is_polars()
        and series.dtype in _TEXT_TYPES
        and not series.null_count()
    ):
        found = series.gather_every(len(series) // _SAMPLE + 1).unique().to_list()
        if (few := _code_few(series, found)) is not None:
            return _in_order(few, found, declared)
    found = series.unique().drop_nulls().to_list()
    coded = series.replace_strict(found, list(range(len(found))), return_dtype=nw.Int32)
    return _in_order(coded.fill_null(MISSING).to_numpy(), found, declared)


def code_objects(cells: Sequence[Any]) -> Categories:
    """Code a list of Python values, which must be hashable."""
    if type(cells[0]) is int:
        with contextlib.suppress(TypeError, ValueError):  # Unless all are integers from 0 to 255.
            return code_integers(np.frombuffer(bytearray(cells), np.uint8))
    index: defaultdict[Any, int] = defaultdict(count().__next__)
    try:  # Python fills bytes much faster than NumPy fills an array.
        codes = np.frombuffer(bytearray(map(index.__getitem__, cells)), np.uint8)
    except ValueError:  # More than 256 labels.
        codes = np.fromiter(map(index.__getitem__, cells), np.intp, len(cells))
    return _in_order(codes, list(index))


def code_integers(values: Array) -> Categories:
    """Code integers or booleans, with no sort if their range is small."""
    low, high = values.min(), values.max()
    span = int(high) - int(low)
    if span >= _DENSE_RANGE:
        return code_sortable(values)
    # The subtraction may wrap in the narrow type; the differences fit it, and so are exact.
    offsets = np.subtract(values, low, dtype=code_dtype(span + 1), casting="unsafe")
    present = np.zeros(span + 1, bool)
    present[[0, span]] = True
    present[offsets[:: len(offsets) // _SAMPLE + 1]] = True
    codes = offsets if present.all() else _code_few(offsets, np.flatnonzero(present).tolist())
    if codes is None:
        present[offsets] = True
        codes = (present.cumsum() - 1).astype(offsets.dtype).take(offsets)
    kind = bool if values.dtype == bool else int
    labels = tuple(kind(int(low) + offset) for offset in np.flatnonzero(present).tolist())
    return Categories(codes, labels)


def _code_few(values: Array | nw.Series[Any], labels: list[Any]) -> Array | None:
    """Return each cell's index among `labels`, unless they are many or some cell is not one."""
    if len(labels) > _FEW:
        return None
    codes, matched = np.zeros(len(values), np.int8), 0
    for code, label in enumerate(labels):
        equal = np.asarray(values == label)
        matched += int(np.count_nonzero(equal))
        codes += equal.view(np.int8) * code
    return codes if matched == len(values) else None


def code_sortable(values: Array) -> Categories:
    """Search for each cell among a sample's labels, and sort only the cells that it lacks."""
    labels = np.unique(values[:: len(values) // _SAMPLE + 1])
    if values.dtype.kind in "fiu" and (few := _code_few(values, list(labels))) is not None:
        return Categories(few, tuple(labels.tolist()))
    codes = np.searchsorted(labels[:-1], values)
    unseen = labels[codes] != values
    if unseen.any():
        if values.dtype.kind in "fmM":
            codes[missing := np.isnan(values)] = MISSING
            unseen &= ~missing
        others, inverse = np.unique(values[unseen], return_inverse=True)
        codes[unseen] = len(labels) + inverse
        labels = np.concatenate([labels, others])
    return _in_order(codes, list(labels) if values.dtype.kind in "mM" else labels.tolist())
