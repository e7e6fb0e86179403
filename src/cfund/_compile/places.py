"""Where values lie in memory. A view is another place in the same buffer, and costs nothing."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cfund._compile.sources import Source
from cfund._core.axes import Shape

Order: TypeAlias = tuple[int, ...]  # The axes, from the one that varies slowest.

BYTES = np.dtype(np.uint8)


class Buffer:
    """Memory that holds a value, or several side by side."""

    __slots__ = ("array", "first", "is_saved", "last", "nbytes", "offset", "owner", "source")

    def __init__(self, nbytes: int = 0, array: ArrayForm | None = None) -> None:
        self.nbytes = nbytes
        self.array = array  # If it is a whole array that a run is given, or makes.
        self.source: Source | None = None  # Of such an array.
        self.owner: Buffer | None = None  # Otherwise, the buffer that it lies in,
        self.offset = 0  # and where.
        self.first = self.last = -1  # The steps that use it.
        self.is_saved = False  # Whether a backward pass does too.

    def as_array(self) -> ArrayForm:
        """Return its form as a whole array, which is of bytes if it has no other."""
        return self.array or ArrayForm((self.nbytes,), BYTES, (1,))


class ArrayForm(NamedTuple):
    """All of an array but its data."""

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape


class Place(NamedTuple):
    """The start of a value in a buffer, and its strides. Both count bytes."""

    buffer: Buffer
    offset: int
    strides: Shape


def c_order(ndim: int) -> Order:
    """Return the order in which the last axis varies fastest."""
    return tuple(range(ndim))


def channels_last(ndim: int) -> Order:
    """Return the order in which axis 1 does."""
    return (0, *range(2, ndim), 1) if ndim > 2 else c_order(ndim)


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, order: Order, itemsize: int) -> Shape:
    """Return the strides that leave no gaps."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis], itemsize = itemsize, itemsize * max(shape[axis], 1)
    return tuple(strides)


def fresh(shape: Shape, dtype: np.dtype[Any], order: Order) -> Place:
    """Return the place of a new buffer, with no gaps."""
    strides = dense_strides(shape, order, dtype.itemsize)
    return Place(Buffer(math.prod(shape) * dtype.itemsize), 0, strides)


def is_dense(shape: Shape, strides: Shape, order: Order, itemsize: int) -> bool:
    """Tell whether `strides` are those of `order`, on the axes where that matters."""
    wanted = dense_strides(shape, order, itemsize)
    return strides == wanted or all(
        n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def order_of(shape: Shape, strides: Shape) -> Order:
    """Return the order of an array. An axis that shows none goes just before the next that does."""
    ranks, rank = [], 0
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        rank = -abs(stride) if size > 1 and stride else rank
        ranks.append(rank)
    return tuple(sorted(range(len(shape)), key=lambda axis: ranks[-1 - axis]))


def broadcast_strides(shape: Shape, strides: Shape, ndim: int) -> Shape:
    """Return the strides of an operand that meets arrays of `ndim` axes."""
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return (0,) * (ndim - len(shape)) + tuple(own)


def matching_axes(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """Yield the shortest runs of axes that hold the same cells, before and after a reshape."""
    i = j = 0
    while i < len(old) or j < len(new):
        p, q = min(i + 1, len(old)), min(j + 1, len(new))
        if old[i:p] == (1,) != new[j:q]:
            q = j
        elif new[j:q] == (1,) != old[i:p]:
            p = i
        while (before := math.prod(old[i:p])) != (after := math.prod(new[j:q])):
            p, q = p + (before < after), q + (before > after)
        yield range(i, p), range(j, q)
        i, j = p, q


@functools.lru_cache(maxsize=1024)
def reshaped_strides(old: Shape, strides: Shape, new: Shape) -> Shape | None:
    """Return the strides of a reshaped array, or None if that takes a copy."""
    result = [0] * len(new)
    for olds, news in matching_axes(old, new) if 0 not in old else ():
        axes = [axis for axis in olds if old[axis] > 1]
        if any(strides[a] != strides[b] * old[b] for a, b in itertools.pairwise(axes)):
            return None
        stride = strides[axes[-1]] if axes else strides[olds[0]] if olds else 0
        for axis in reversed(news):
            result[axis], stride = stride, stride * new[axis]
    return tuple(result)


def order_for_reshape(old: Shape, strides: Shape, new: Shape) -> Order:
    """Return an order of `new` that a copy can be made in, as like that of `strides` as can be."""

    def finest(runs: tuple[range, range]) -> float:
        steps = [abs(strides[axis]) for axis in runs[0] if old[axis] > 1 and strides[axis]]
        return min(steps, default=math.inf)

    runs = sorted(matching_axes(old, new), key=finest, reverse=True)
    return tuple(axis for _, news in runs for axis in news)


def indexed(place: Place, shape: Shape, key: Sequence[Any]) -> Place:
    """Return the place of ``x[key]``, where `key` has an item for each axis, and no array."""
    offset, strides, axes = place.offset, [], zip(shape, place.strides, strict=True)
    for item in key:
        if item is None:
            strides.append(0)
            continue
        size, stride = next(axes)
        cells = range(size)[item]
        if type(cells) is range:
            offset += cells.start * stride if cells else 0
            strides.append(cells.step * stride)
        else:
            offset += cells * stride
    return Place(place.buffer, offset, tuple(strides))
