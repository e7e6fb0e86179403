"""Where an array holds time, and where each sequence on that axis ends."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.axes import Axes, Shape
from cfund._core.op import Gradients, Needs, Op
from cfund._native import copy, is_channels_last, seal
from cfund._ops.floats import suits_kernels

_LARGE_RECORD = 512  # From this many elements, a loop over records beats a boolean index.

WHOLE = math.inf  # As `Steps.latest`: the value depends on every time step.


class TimeAxisError(ValueError):
    """An operation mixes the axis that holds time, or the one that holds the batch."""


class TimeAxis(NamedTuple):
    """The time axis of an output, and with `lengths=`, its batch axis and each record's steps."""

    axis: int
    batch: int | None
    lengths: Array | None


class Steps:
    """What is known of a tracer's place in time.

    Attributes
    ----------
    axis, batch
        The axes of time and of the records. Only `lengths` need a batch axis. A value that has no
        time axis, but has a `latest`, keeps its tracer.
    lengths
        Each record's steps, counted in a stream from its very start.
    start, tail, cause
        In a stream: the steps that earlier chunks gave; how many at the end of this one hold only
        if the sequence ends here; and the layer that added those.
    latest
        The last step that went into the value by a route that the time axis does not show, as
        ``x[:, t]`` does; or -1.
    is_zero_padded, is_private
        Whether the padding holds zeros; and whether no other value reads it.
    is_ambiguous
        Whether a reshape has left open which of several axes of size 1 holds a single step.
    """

    __slots__ = (
        *("axis", "batch", "cause", "is_ambiguous", "is_private", "is_zero_padded", "latest"),
        *("lengths", "start", "tail"),
    )

    def __init__(
        self,
        axis: int | None,
        batch: int | None = None,
        lengths: Array | None = None,
        start: int = 0,
        latest: float = -1,
    ) -> None:
        self.axis, self.batch, self.lengths = axis, batch, lengths
        self.start, self.tail, self.latest = start, 0, latest
        self.cause: object = None
        self.is_zero_padded = self.is_private = self.is_ambiguous = False

    def at(self, axis: int | None, batch: int | None) -> Steps:
        """Return the steps of a new array, which has them on these axes."""
        moved = Steps(axis, batch, self.lengths, self.start, self.latest)
        moved.tail, moved.cause, moved.is_ambiguous = self.tail, self.cause, self.is_ambiguous
        return moved

    def lengths_in(self, shape: Shape) -> Array | None:
        """Return each record's steps in this very array."""
        if self.lengths is None or self.axis is None:
            return None
        counts: Array = np.minimum(np.maximum(self.lengths - self.start, 0), shape[self.axis])
        return counts

    def is_padded(self, shape: Shape) -> bool:
        """Tell whether some record ends before the array does."""
        if self.lengths is None or self.axis is None:
            return False
        end = self.start + shape[self.axis]
        return bool(self.lengths.min(initial=end) < end)

    def extents(self, shape: Shape) -> Array:
        """Return the size that the time axis has so far: for the array, then for each record."""
        assert self.axis is not None
        size = [self.start + shape[self.axis]]
        return np.array(size) if self.lengths is None else np.concatenate([size, self.lengths])


class Mask(Op):
    """A copy with `fill` after each record's end, where no gradient passes."""

    axis: int
    batch: int
    lengths: Array
    fill: float = 0

    def write(self, array: Array, fill: float) -> Array:
        """Put `fill` into the padding of `array` itself."""
        if array.dtype == bool:
            fill = fill > 0
        elif math.isinf(fill) and array.dtype.kind != "f":
            fill = np.iinfo(array.dtype).max if fill > 0 else np.iinfo(array.dtype).min
        others = [axis for axis in range(array.ndim) if axis not in (self.batch, self.axis)]
        records = array.transpose(self.batch, self.axis, *others)
        if array.size < _LARGE_RECORD * len(records):
            records[np.arange(records.shape[1]) >= self.lengths[:, None]] = fill
        else:
            for record, length in zip(records, self.lengths.tolist(), strict=True):
                record[length:] = fill
        return array

    def run(self, x: Array) -> Array:
        return self.write(_copied(x), self.fill)

    def record(self, needs: Needs, x: Array) -> tuple[Array, None]:
        return seal(self.run(x)), None

    def vjp(self, dy: Array, saved: None, needs: Needs) -> Gradients:
        return [self.write(_copied(dy), 0)]

    def axes(self, shape: Shape) -> Axes:
        return [range(len(shape))]


def _copied(x: Array) -> Array:
    return copy(x, is_channels_last(x)) if suits_kernels(x) else x.copy()


def check_lengths(lengths: Any, batch: int | None = None, steps: int | None = None) -> Array:
    """Return `lengths` as a new array, with one count from 0 to `steps` for each of `batch`."""
    array = as_array(lengths, "lengths", "iuf")
    if array.size and array.dtype.kind == "f":
        raise TypeError(f"lengths must hold integers, got dtype {array.dtype}")
    if array.ndim != 1 or batch not in (None, len(array)):
        count = "" if batch is None else f" ({batch})"
        raise ValueError(
            f"lengths must have one entry for each sequence{count}, got shape {array.shape}"
        )
    if array.size and (array.min() < 0 or (steps is not None and array.max() > steps)):
        limit = "" if steps is None else f" ({steps})"
        raise ValueError(
            f"lengths must be from 0 to the number of steps{limit}, "
            f"got {array.min()} to {array.max()}"
        )
    return array.astype(np.intp)
