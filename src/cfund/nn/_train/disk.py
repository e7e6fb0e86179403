"""Reading and writing some rows of an array that stays on disk, as those of h5py and Zarr do."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cfund._checks import Array, as_array

# A chunk is decoded whole for one row as for many. So the rows of the next batches are read
# together: this share of the array, or this many bytes if that is less.
_AHEAD_SHARE = 0.1
_AHEAD_BYTES = 256 * 2**20

_IN_MEMORY = ("__array_interface__", "__dlpack__", "iloc")  # NumPy and its like; tensors; pandas.


def is_on_disk(value: Any) -> bool:
    """Tell an array that is read when it is indexed from one that NumPy can take as it is."""
    return (
        not any(hasattr(type(value), name) for name in _IN_MEMORY)
        and all(hasattr(value, name) for name in ("__array__", "__getitem__", "shape"))
        and isinstance(getattr(value, "dtype", None), np.dtype)
    )


def _rows_in_a_chunk(array: Any) -> int:
    chunks = getattr(array, "chunks", None)
    return int(np.max(chunks[0])) if chunks else 1  # Dask lists the size of every chunk.


class DiskArray:
    """Reads rows in any order, from an array that takes them only in increasing order."""

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.shape, self.dtype = source, tuple(source.shape), source.dtype
        self.ndim = len(self.shape)
        self._ahead = as_array(np.empty((0, *self.shape[1:]), self.dtype), name)
        self._chunk = _rows_in_a_chunk(source)
        row_bytes = max(1, math.prod(self.shape[1:]) * self.dtype.itemsize)
        self._capacity = min(int(sum(self.shape[:1]) * _AHEAD_SHARE), _AHEAD_BYTES // row_bytes)
        self._order: Array | None = None
        self._places = np.empty(0, np.intp)  # Where each row comes in `_order`.
        self._start = 0  # The place of the first row of `_ahead`.

    def __getitem__(self, key: Any) -> Array:
        return np.asarray(self.source[key])

    def expect(self, order: Array) -> None:
        """Note the order in which all the rows are about to be read."""
        if self._chunk > 1:
            self._order, self._places = order, np.empty_like(order)
            self._places[order] = np.arange(len(order))
            self._ahead = self._ahead[:0].copy()

    def read(self, rows: Array, window: tuple[slice, ...] = ()) -> Array:
        """Return a new array with `rows`, cut to the `window` of their other axes."""
        if self._order is None or window or not 0 < len(rows) < self._capacity:
            return self._read_now(rows, window)
        places = self._places[rows]
        first, last = int(places.min()), int(places.max())
        if first < self._start or last >= self._start + len(self._ahead):
            self._ahead = self._ahead[:0].copy()  # Frees it before its successor is read.
            stop = max(first + self._capacity, last + 1)
            self._start, self._ahead = first, self._read_now(self._order[first:stop], ())
        ahead: Array = self._ahead[places - self._start]
        return ahead

    def _read_now(self, rows: Array, window: tuple[slice, ...]) -> Array:
        others = window[1:]
        sizes = [
            len(range(*cut.indices(n))) for cut, n in zip(others, self.shape[1:], strict=False)
        ]
        result = np.empty((len(rows), *sizes, *self.shape[1 + len(sizes) :]), self.dtype)
        if not len(rows):
            return result
        places = np.argsort(rows)
        # For h5py, a slice through each chunk is several times faster than a list of rows.
        by_chunk = 1 < self._chunk <= self._capacity
        cuts: Any = np.flatnonzero(np.diff(rows[places] // self._chunk)) + 1 if by_chunk else []
        for group in np.split(places, cuts):
            wanted = rows[group]
            start, stop = int(wanted[0]), int(wanted[-1]) + 1
            if by_chunk or stop - start == len(wanted):
                span = self[(slice(start, stop), *others) if others else slice(start, stop)]
                result[group] = span if len(span) == len(wanted) else span[wanted - start]
            else:
                result[group] = self[(wanted, *others) if others else wanted]
        return result


class RowWriter:
    """Fills an array from its first row on, a chunk or more at a time."""

    def __init__(self, array: Any) -> None:
        self.array, self._chunk = array, _rows_in_a_chunk(array)
        self._waiting: list[Array] = []
        self._written = self._received = 0

    def append(self, rows: Array) -> None:
        """Take the next rows. All are written once the last has come."""
        self._waiting.append(rows)
        self._received += len(rows)
        if self._received - self._written >= self._chunk or self._received == self.array.shape[0]:
            block = np.concatenate(self._waiting) if len(self._waiting) > 1 else rows
            self.array[self._written : self._received] = block
            self._waiting, self._written = [], self._received
