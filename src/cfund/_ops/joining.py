"""Joining, splitting, padding, repeating and rolling along an axis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund._checks import Array, axis_index, integer
from cfund._convolution import borders
from cfund._convolution.options import Pads
from cfund._core.advice import Unsupported
from cfund._core.axes import JOINED, WINDOWED, Axes, Shape, Sliding, Window, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._core.tracer import Tracer, Value, apply, implements, operand
from cfund._native import copy_into, empty, is_channels_last, seal
from cfund._ops.elementwise import number_or_array
from cfund._ops.floats import suits_kernels
from cfund._ops.indexing import ALL, along

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
# What `numpy.pad` calls each `padding_mode` of a convolution.
NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_KERNEL_MODES = {theirs: ours for ours, theirs in NUMPY_MODES.items()}


class Concatenate(Op):
    """The operands, one after another along an axis."""

    axis: int

    def run(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def record(self, needs: Needs, *parts: Array) -> tuple[Array, Any]:
        return seal(self.run(*parts)), [part.shape[self.axis] for part in parts]

    def vjp(self, dy: Array, saved: list[int], needs: Needs) -> Gradients:
        bounds = itertools.pairwise(itertools.accumulate(saved, initial=0))
        return [dy[along(self.axis, slice(*pair))] for pair in bounds]

    def axes(self, *shapes: Shape) -> Axes:
        return [keeping(len(shapes[0]), {self.axis: JOINED})] * len(shapes)


class AlongAxis(Op):
    """A linear operation that moves cells along one axis."""

    axis: int

    def record(self, needs: Needs, x: Array) -> tuple[Array, int]:
        return seal(self.run(x)), x.shape[self.axis]

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), {self.axis: WINDOWED})]


class Pad(AlongAxis):
    """Cells before and after the axis, filled as `numpy.pad` does in one of `_PAD_MODES`."""

    before: int
    after: int
    mode: Any = "constant"
    fills: tuple[float, float] = (0, 0)

    def _borders(self, size: int) -> list[tuple[slice, Any]]:
        """Return each border's cells, and the fill or the cells of the input that it holds."""
        ends = slice(self.before), slice(self.before + size, None)
        if self.mode == "constant":
            return list(zip(ends, self.fills, strict=True))
        if not size:
            raise ValueError("an empty axis has no cells to pad it with; use constant padding")
        sources = np.pad(np.arange(size), (self.before, self.after), self.mode)
        return [(border, sources[border]) for border in ends]

    def run(self, x: Array) -> Array:
        return _padded(x, [self])

    def vjp(self, dy: Array, saved: int, needs: Needs) -> Gradients:
        dx = dy[along(self.axis, slice(self.before, self.before + saved))]
        if self.mode != "constant" and (pads := _for_kernel(dx, [self])):
            return [borders.fold(dy, dx.shape[2:], pads, _KERNEL_MODES[self.mode])]
        if self.mode != "constant":
            dx = dx.copy(order="K")
            for border, source in self._borders(saved):
                # A cell at a time, since sources may repeat, and `np.add.at` is far slower.
                for place, cell in enumerate(source.tolist(), border.start or 0):
                    dx[along(self.axis, cell)] += dy[along(self.axis, place)]
        return [dx]

    def window(self, axis: int, shape: Shape) -> Window:
        is_constant = self.mode == "constant"
        looks_ahead = self.mode not in ("constant", "edge")
        fill = self.fills[0] if is_constant else None
        return Window(
            lambda size: size + self.before + self.after,
            passes_end=looks_ahead or self.after > 0,
            neutral=self.fills[1] if is_constant else None,
            sliding=None
            if looks_ahead
            else Sliding(self.replace(before=0), 1, 1, self.before, fill),
        )


def _for_kernel(x: Array, steps: Sequence[Pad]) -> Pads | None:
    """Return the widths for each spatial axis, if `borders` can take these steps."""
    if steps[0].mode not in _KERNEL_MODES or not (3 <= x.ndim <= 5 and x.size and suits_kernels(x)):
        return None
    pads = [(0, 0)] * x.ndim
    for step in steps:
        if step.axis < 2 or max(step.before, step.after) >= x.shape[step.axis]:
            return None
        if any(step.fills):
            return None
        pads[step.axis] = step.before, step.after
    return tuple(pads[2:])


def _padded(x: Array, steps: Sequence[Pad]) -> Array:
    """Take steps of one mode, each on another axis, with one copy of `x`."""
    if pads := _for_kernel(x, steps):
        return borders.pad(x, pads, _KERNEL_MODES[steps[0].mode])
    shape, key = list(x.shape), [ALL] * x.ndim
    for step in steps:
        shape[step.axis] += step.before + step.after
        key[step.axis] = slice(step.before, step.before + x.shape[step.axis])
    y = empty(shape, x.dtype, is_channels_last(x)) if suits_kernels(x) else np.empty(shape, x.dtype)
    copy_into(y[tuple(key)], x)
    for step in steps:
        inner, key[step.axis] = y[tuple(key)], ALL
        for border, source in step._borders(x.shape[step.axis]):
            cells = source if step.mode == "constant" else inner[along(step.axis, source)]
            y[tuple(key)][along(step.axis, border)] = cells
    return y


def pad_in_turn(x: Value, steps: Sequence[Pad]) -> Value:
    """Apply steps of one mode, each on another axis. The result is a new array."""
    if type(x) is np.ndarray and steps:
        return _padded(x, steps)
    return functools.reduce(lambda y, step: apply(step, y), steps, x) if steps else x.copy()


class Repeat(AlongAxis):
    """Each cell of the axis, `count` times in a row."""

    count: int

    def run(self, x: Array) -> Array:
        return np.repeat(x, self.count, self.axis)

    def vjp(self, dy: Array, saved: int, needs: Needs) -> Gradients:
        shape = (*dy.shape[: self.axis], saved, self.count, *dy.shape[self.axis + 1 :])
        return [dy.reshape(shape).sum(self.axis + 1)]

    def window(self, axis: int, shape: Shape) -> Window:
        sliding = Sliding(self, self.count, self.count, spreads=True)
        return Window(lambda size: size * self.count, passes_end=False, sliding=sliding)


class Roll(AlongAxis):
    """The cells moved along the axis, with those that leave one end coming in at the other."""

    shift: int

    def run(self, x: Array) -> Array:
        return np.roll(x, self.shift, self.axis)

    def vjp(self, dy: Array, saved: int, needs: Needs) -> Gradients:
        return [np.roll(dy, -self.shift, self.axis)]

    def window(self, axis: int, shape: Shape) -> Window:
        return Window(lambda size: size)


def _parts(arrays: Any) -> list[Value]:
    if not isinstance(arrays, Iterable) or getattr(arrays, "ndim", 1) == 0:
        raise TypeError(f"arrays must be a list of arrays, got {type(arrays).__name__}")
    parts = [operand(x, "arrays") for x in arrays]
    if not parts:
        raise ValueError("arrays must hold at least one array, got none")
    return parts


@implements(np.concatenate)
def concatenate(arrays: Any, axis: int | None = 0, *, dtype: Any = None) -> Value:
    """As `numpy.concatenate`."""
    parts = [x if dtype is None else x.astype(dtype) for x in _parts(arrays)]
    if axis is None:
        parts, axis = [x.reshape(-1) for x in parts], 0
    axis = axis_index(axis, "axis", parts[0].ndim)
    if len({x.ndim for x in parts}) > 1:
        raise _mismatch(parts, axis)
    try:
        return apply(Concatenate(axis), *parts)
    except ValueError:
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in parts}) > 1:
            raise _mismatch(parts, axis) from None
        raise


def _mismatch(parts: list[Value], axis: int) -> ValueError:
    shapes = [x.shape for x in parts]
    return ValueError(f"arrays must agree on every axis but {axis}, got shapes {shapes}")


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None) -> Value:
    """As `numpy.stack`."""
    parts = _parts(arrays)
    if len(shapes := {x.shape for x in parts}) > 1:
        raise ValueError(f"arrays must have the same shape, got {sorted(shapes)}")
    axis = axis_index(axis, "axis", parts[0].ndim + 1)
    return concatenate([x[along(axis, None)] for x in parts], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Any) -> Value:
    """As `numpy.hstack`."""
    parts = [np.atleast_1d(x) for x in _parts(tup)]
    return concatenate(parts, int(parts[0].ndim > 1))


@implements(np.vstack)
def vstack(tup: Any) -> Value:
    """As `numpy.vstack`."""
    return concatenate([np.atleast_2d(x) for x in _parts(tup)])


@implements(np.dstack)
def dstack(tup: Any) -> Value:
    """As `numpy.dstack`."""
    return concatenate([x if x.ndim > 2 else np.atleast_2d(x)[..., None] for x in _parts(tup)], 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Value:
    """As `numpy.column_stack`."""
    return concatenate([x if x.ndim > 1 else np.atleast_2d(x).T for x in _parts(tup)], 1)


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Value:
    """As `numpy.append`."""
    return concatenate([arr, values], axis)


@implements(np.array_split)
def array_split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """As `numpy.array_split`."""
    axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
    if not np.iterable(cuts):
        count = integer(cuts, "indices_or_sections")
        each, extra = ary.shape[axis] // count, ary.shape[axis] % count
        # The first `extra` parts have one cell more: (i + extra - |i - extra|) / 2 is their least.
        cuts = [i * each + (i + extra - abs(i - extra)) // 2 for i in range(1, count)]
    return [ary[along(axis, slice(*pair))] for pair in itertools.pairwise([None, *cuts, None])]


@implements(np.split)
def split(ary: Value, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    """As `numpy.split`."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.iterable(indices_or_sections) and ary.shape[axis] % len(parts):
        raise ValueError(f"an axis of {ary.shape[axis]} does not split into {len(parts)} equally")
    return parts


implements(np.hsplit)(lambda ary, cuts: split(ary, cuts, int(ary.ndim > 1)))
implements(np.vsplit)(lambda ary, cuts: split(ary, cuts, 0))
if hasattr(np, "unstack"):  # NumPy 2.1 and later.
    implements(np.unstack)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


def needs_pad(x: Value, before: int, after: int) -> bool:
    """Tell whether to apply a `Pad`. Widths that are 0 now may not be so at another size."""
    return before > 0 or after > 0 or (type(x) is Tracer and x.interpreter.is_exporting)


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Value:
    """As `numpy.pad`."""
    if mode not in _PAD_MODES:
        raise Unsupported(
            f"np.pad with mode={mode!r} is not supported on an array inside this model. "
            f"Use one of {', '.join(map(repr, _PAD_MODES))}"
        )
    widths = np.broadcast_to(pad_width, (array.ndim, 2)).tolist()
    fills = np.broadcast_to(constant_values, (array.ndim, 2)).tolist()
    steps = []
    for axis, (pair, fill) in enumerate(zip(widths, fills, strict=True)):
        before, after = (integer(width, "pad_width", 0) for width in pair)
        if needs_pad(array, before, after):
            steps.append(Pad(axis, before, after, mode, tuple(fill)))
    return pad_in_turn(array, steps)


@implements(np.repeat)
def repeat(a: Value, repeats: Any, axis: int | None = None) -> Value:
    """As `numpy.repeat`."""
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if np.ndim(repeats) or repeats < 1:
        return a[along(axis, np.repeat(np.arange(a.shape[axis]), repeats))]
    return apply(Repeat(axis, int(repeats)), a)


@implements(np.tile)
def tile(A: Value, reps: Any) -> Value:
    """As `numpy.tile`."""
    counts = tuple(reps) if np.iterable(reps) else (reps,)
    y = A[(None,) * (len(counts) - A.ndim)].copy()
    for axis, count in enumerate(counts, y.ndim - len(counts)):
        if integer(count, "reps", 0) != 1:
            y = concatenate([y] * count, axis) if count else y[along(axis, slice(0))]
    return y


@implements(np.roll)
def roll(a: Value, shift: Any, axis: Any = None) -> Value:
    """As `numpy.roll`."""
    if axis is None:
        return roll(a.reshape(-1), shift, 0).reshape(a.shape)
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    shifts = shift if np.iterable(shift) else [shift]
    for each, by in np.broadcast(axes, list(map(number_or_array, shifts))):
        a = apply(Roll(int(each), int(by)), a)
    return a
