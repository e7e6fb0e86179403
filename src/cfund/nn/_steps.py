"""Where an array holds time, and how that follows from one array to the next."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._cfund_core import copy, is_channels_last
from cfund._checks import FLOAT32, FLOAT64, Array, as_array

Shape = tuple[int, ...]

_LARGE_RECORD = 512  # From this many elements, a loop over records beats a boolean index.


class TimeAxisError(ValueError):
    """A layer has found time on another axis than the one that it works along."""


class Steps(NamedTuple):
    """The time axis of an array, and where each sequence on it ends.

    Methods that move it raise ValueError where the result would depend on the padding, or on how
    a stream was cut into chunks.
    """

    axis: int
    batch: int | None = None  # The axis that `lengths` runs along; None without them.
    lengths: Array | None = None
    streaming: bool = False
    # Steps that are not binding change no result. They only tell `fit` where the output is padded,
    # for a module that hands `lengths` to its layers by itself.
    binding: bool = True
    alike: tuple[int, ...] = ()  # Where a reshape may have put a single step, other than `axis`.

    def is_padded(self, shape: Shape) -> bool:
        """Tell whether some sequence ends before the array does."""
        size = shape[self.axis]
        return self.lengths is not None and bool(self.lengths.min(initial=size) < size)

    def leading(self, array: Array) -> Array:
        """Return a view of `array` as (batch, time, ...)."""
        assert self.batch is not None
        others = [axis for axis in range(array.ndim) if axis not in (self.batch, self.axis)]
        return array.transpose(self.batch, self.axis, *others)

    def filled(self, array: Array, fill: float = 0, in_place: bool = False) -> Array:
        """Return `array`, by default as a copy, with `fill` in place of what its padding holds."""
        assert self.lengths is not None
        if in_place:
            result = array
        elif array.dtype in (FLOAT32, FLOAT64) and array.flags.aligned:
            result = copy(array, is_channels_last(array))
        else:
            result = array.copy()
        records = self.leading(result)
        if result.size < _LARGE_RECORD * len(records):
            records[np.arange(records.shape[1]) >= self.lengths[:, None]] = fill
        else:
            for record, length in zip(records, self.lengths.tolist(), strict=True):
                record[length:] = fill
        return result

    def require(self, layer: object, axis: int, batch: int) -> Steps:
        """Return the steps, which must have time and the batch where `layer` takes them."""
        if axis not in (self.axis, *self.alike) or self.batch not in (None, batch):
            raise TimeAxisError(
                f"{layer!r} takes time on axis {axis}, but its input has time on axis {self.axis}; "
                "nn.Transpose swaps two axes"
            )
        return self._replace(axis=axis, alike=()) if self.alike else self

    def refusal(self, action: str) -> ValueError:
        """Return the error for an operation that cannot respect these steps."""
        if self.streaming:
            return ValueError(f"cannot {action} in a stream: the result would depend on the chunks")
        return ValueError(f"cannot {action} with lengths=: the result would depend on the padding")

    def moved(self, places: Sequence[int | None], action: str) -> Steps:
        """Return the steps once each axis has gone to its place, which is None if it is lost."""
        axis = places[self.axis]
        batch = None if self.batch is None else places[self.batch]
        if axis is None or (batch is None) != (self.batch is None):
            raise self.refusal(f"{action} the {'time' if axis is None else 'batch'} axis")
        alike = tuple(place for i in self.alike if (place := places[i]) is not None)
        return self._replace(axis=axis, batch=batch, alike=alike)

    def reshaped(self, old: Shape, new: Shape) -> Steps:
        """Follow a reshape, which must leave time and the batch as axes of their own."""
        # An axis survives if it keeps its size and the sizes on each side of it.
        outline = [(math.prod(new[:i]), n, math.prod(new[i + 1 :])) for i, n in enumerate(new)]
        places: list[int | None] = []
        for i, size in enumerate(old):
            mark = (math.prod(old[:i]), size, math.prod(old[i + 1 :]))
            fits = [j for j, other in enumerate(outline) if other == mark and j not in places]
            # Axes of size 1 look alike: the last one stays last, and others keep their order.
            places.append(None if not fits else fits[-1] if 0 < i == len(old) - 1 else fits[0])
        steps = self.moved(places, "reshape")
        twins = [j for j, mark in enumerate(outline) if mark == outline[steps.axis]]
        return steps._replace(alike=tuple(j for j in twins if j not in places))

    def indexed(self, key: tuple[Any, ...]) -> Steps | None:
        """Follow an index with one item for each axis (and None for new ones)."""
        items = [item for item in key if item is not None]
        along = items[self.axis]
        if not isinstance(along, slice) and not self.streaming:
            return None  # One step of each sequence has no time.
        picks = [item for item in items if not isinstance(item, slice)]
        if len(picks) > 1 and any(np.ndim(pick) for pick in picks):
            raise self.refusal("index by several arrays")
        places: list[int | None] = []
        place = 0
        for item in key:
            width = 1 if item is None or isinstance(item, slice) else np.ndim(item)
            if item is not None:
                places.append(place if width == 1 else None)
            place += width
        steps = self.moved(places, "index")
        if self.batch is not None and self.lengths is not None:
            steps = steps._replace(lengths=self.lengths[items[self.batch]])
        if isinstance(along, slice) and along == slice(None):
            return steps
        if self.streaming or steps.lengths is None:
            raise self.refusal("slice the time axis")
        if (along.start or 0) < 0 or (along.step or 1) < 0:
            raise self.refusal("slice time from its end")
        lengths = [len(range(*along.indices(length))) for length in steps.lengths.tolist()]
        return steps._replace(lengths=np.array(lengths, np.intp))

    def agrees(self, other: Steps) -> bool:
        """Tell whether two arrays have the same sequences on the same axes."""
        if (self.axis, self.batch) != (other.axis, other.batch):
            return False
        if self.lengths is None or other.lengths is None:
            return self.lengths is other.lengths
        return np.array_equal(self.lengths, other.lengths)


class Summary(Steps):
    """Marks what follows from a final state in a stream, and so depends on chunks yet to come.

    It has no time axis, and passes through every operation. It must not meet the steps again.
    """

    __slots__ = ()

    def _unchanged(self, *_: Any, **__: Any) -> Steps:
        return self

    require = moved = reshaped = indexed = _unchanged


SUMMARY = Summary(-1, binding=False)


def check_causal(inputs: Sequence[Steps | None]) -> None:
    """Refuse an operation whose `inputs` hold both the steps of a stream and a final state."""
    if SUMMARY in inputs and any(steps and steps.streaming for steps in inputs):
        raise ValueError(
            "this model cannot take a sequence in chunks: it looks ahead, since it feeds the final "
            'state (or output="last") of a recurrent layer into the steps of the same sequence'
        )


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
