"""Writers of the operations that move elements: shapes, indices, joins and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._ops.indexing import ALL, ArgSort, Assemble, Assign, Index, Key, Lookup, Take, TakeAlong
from cfund._ops.joining import Concatenate, Pad, Roll
from cfund._ops.resizing import Shuffle
from cfund._ops.shapes import Broadcast, Reshape, Transpose
from cfund.onnx._writing.builder import INT64, Builder, Named
from cfund.onnx._writing.table import writes
from cfund.onnx._writing.tracing import Tensor
from cfund.onnx._writing.varying import Filled, Varies, Varying, each

_END = np.iinfo(np.int64).max


@writes(Reshape)
def _reshape(g: Builder, op: Reshape, y: Tensor, x: Named) -> str:
    shape: Any = y.shape
    # Runtimes do best with a constant shape: 0 copies a size, and -1 takes what is left.
    sizes: list[Any] = [
        0 if type(n) is Varying and x.shape[i : i + 1] == (n,) else n for i, n in enumerate(shape)
    ]
    if [*map(type, sizes)].count(Varying) == 1:
        sizes = [-1 if type(n) is Varying else n for n in sizes]
    return g("Reshape", x, sizes)


def transposed(g: Builder, x: str, order: Sequence[int]) -> str:
    """Return `x` with its axes in another order."""
    return x if list(order) == sorted(order) else g("Transpose", x, perm=order)


@writes(Transpose)
def _transpose(g: Builder, op: Transpose, y: Tensor, x: Named) -> str:
    return transposed(g, x, op.order)


@writes(Broadcast)
def _broadcast(g: Builder, op: Broadcast, y: Tensor, x: Named) -> str:
    return g("Expand", x, y.shape)


@writes(Concatenate)
def _concatenate(g: Builder, op: Concatenate, y: Tensor, *parts: Named) -> str:
    kept = [x for x in parts if x.shape[op.axis] != 0] or parts
    return g("Concat", *[g.cast(x, x.dtype, y.dtype) for x in kept], axis=op.axis)


@writes(Shuffle)
def _shuffle(g: Builder, op: Shuffle, y: Tensor, x: Named) -> str:
    return g("DepthToSpace", x, blocksize=op.factor, mode="CRD")


# ---- Reading by places ----


def sliced(g: Builder, x: str, slices: dict[int, slice]) -> str:
    """Return `x` with a slice of some axes."""
    steps = [1 if s.step is None else s.step for s in slices.values()]
    starts, stops = [], []
    for s, step in zip(slices.values(), steps, strict=True):
        starts.append((0 if step > 0 else -1) if s.start is None else s.start)
        stops.append((_END if step > 0 else -_END - 1) if s.stop is None else s.stop)
    return g("Slice", x, starts, stops, list(slices), steps) if slices else x


def _indexed(g: Builder, x: str, shape: Sequence[Any], key: Key) -> str:
    """Return ``x[key]``."""
    items = [item for item in key if item is not None]
    slices = {axis: s for axis, s in enumerate(items) if type(s) is slice and s != ALL}
    for axis, s in slices.items():
        if (s.step or 1) < 0 and s.start is not None and s.start + shape[axis] < 0:
            slices[axis] = slice(0)  # ONNX would move such a start to the first cell.
    x = sliced(g, x, slices)
    if new := [axis for axis, item in enumerate(key) if item is None]:
        x = g("Unsqueeze", x, new)
    picks = {axis: i for axis, i in enumerate(key) if i is not None and type(i) is not slice}
    if len(picks) == 1 or Filled not in map(type, key):
        for axis, i in reversed(picks.items()):
            places = g.cast(g.filled(i), i.dtype, INT64) if type(i) is Filled else g.number(i)
            x = g("Gather", x, places, axis=axis)
        return x
    if Varying in map(type, key):
        raise Varies("takes indices that change with the size")
    arrays = np.broadcast_arrays(*[i.array() if type(i) is Filled else i for i in picks.values()])
    x = transposed(g, x, [*picks, *[axis for axis in range(len(key)) if axis not in picks]])
    x = g("GatherND", x, g.constant(np.stack(arrays, -1), INT64))
    # The axes of the arrays stand in their place if these are adjacent, and else first.
    width, rest = arrays[0].ndim, len(key) - len(picks)
    cut = width + (min(picks) if max(picks) - min(picks) < len(picks) else 0)
    return transposed(g, x, [*range(width, cut), *range(width), *range(cut, width + rest)])


@writes(Index)
def _index(g: Builder, op: Index, y: Tensor, x: Named) -> str:
    return _indexed(g, x, x.shape, op.key)


def _places(g: Builder, indices: Named) -> str:
    return indices if indices.dtype == np.int32 else g.cast(indices, indices.dtype, INT64)


@writes(Take)
def _take(g: Builder, op: Take, y: Tensor, x: Named, indices: Named) -> str:
    return g("Gather", x, _places(g, indices), axis=op.axis)


@writes(Lookup)
def _lookup(g: Builder, op: Lookup, y: Tensor, tokens: Named, table: Named) -> str:
    return g("Gather", table, _places(g, tokens))


@writes(TakeAlong)
def _take_along(g: Builder, op: TakeAlong, y: Tensor, x: Named, indices: Named) -> str:
    whole = (*y.shape[: op.axis], x.shape[op.axis], *y.shape[op.axis + 1 :])
    source = x if x.shape == whole else g("Expand", x, whole)
    places = _places(g, indices)
    places = places if indices.shape == y.shape else g("Expand", places, y.shape)
    return g("GatherElements", source, places, axis=op.axis)


@writes(ArgSort)
def _argsort(g: Builder, op: ArgSort, y: Tensor, x: Named) -> str:
    numbers = x if x.dtype.kind == "f" else g.cast(x, x.dtype, INT64)
    _, places = g.several(2, "TopK", numbers, [x.shape[op.axis]], axis=op.axis, largest=0)
    return g.cast(places, INT64, y.dtype)


# ---- Writing by places ----


def _around(item: Any, size: Any) -> tuple[slice, slice] | None:
    """Return the slices before and after the cells that an item picks, if those are in a row."""
    if type(item) is int:
        item = slice(item, item + 1 or None)
    if type(item) is not slice or item.step not in (None, 1):
        return None
    start, stop = 0 if item.start is None else item.start, _END if item.stop is None else item.stop
    fits = each(lambda a, b, n: len(range(n)[:a]) <= len(range(n)[:b]), start, stop, size)
    return (slice(start), slice(stop, None)) if fits is True else None


def _assigned(g: Builder, x: str, y: Tensor, key: Key, value: Any) -> str:
    """Return `x`, which is like `y`, after ``x[key] = value``."""
    is_array = isinstance(value, Named)
    is_flat = not is_array or value.ndim <= [*map(type, key)].count(slice)
    value = g.cast(value, value.dtype, y.dtype) if is_array else g.number(value, y.dtype)
    axis, *others = [axis for axis, item in enumerate(key) if item != ALL] or [0, 0]
    if not others and None not in key and is_flat and (run := _around(key[axis], y.shape[axis])):
        middle = g("Expand", value, g("Shape", _indexed(g, x, y.shape, key)))
        middle = middle if type(key[axis]) is slice else g("Unsqueeze", middle, [axis])
        before, after = (sliced(g, x, {axis: item}) for item in run)
        return g("Concat", before, middle, after, axis=axis)
    numbered = g("Reshape", g.count(0, math.prod(y.shape)), y.shape)
    places = _indexed(g, numbered, y.shape, key)
    cells, values = (
        g("Reshape", x, [-1]),
        g("Reshape", g("Expand", value, g("Shape", places)), [-1]),
    )
    return g("Reshape", g("ScatterND", cells, g("Reshape", places, [-1, 1]), values), y.shape)


@writes(Assign)
def _assign(g: Builder, op: Assign, y: Tensor, x: Named, value: Any) -> str:
    return _assigned(g, x, y, op.key, value)


@writes(Assemble)
def _assemble(g: Builder, op: Assemble, y: Tensor, *parts: Named) -> str:
    whole = g("Expand", g.number(0, y.dtype), y.shape)
    for key, part in zip(op.keys, parts, strict=True):
        whole = _assigned(g, whole, y, (*key, *[ALL] * (len(y.shape) - len(key))), part)
    return whole


# ---- Along one axis ----


def padded(g: Builder, x: Named, widths: dict[int, Any], mode: str, fill: Any = 0) -> str:
    """Return `x` with cells before and after some axes, in one of the modes of `numpy.pad`."""
    widths = {axis: pair for axis, pair in widths.items() if tuple(pair) != (0, 0)}
    if widths and mode in ("constant", "edge", "reflect"):
        pads = [widths.get(axis, (0, 0))[end] for end in (0, 1) for axis in range(x.ndim)]
        return g("Pad", x, pads, g.number(fill, x.dtype) if mode == "constant" else None, mode=mode)
    y: str = x
    for axis, (before, after) in widths.items():
        size = x.shape[axis]
        period = size * (1 if mode == "wrap" else 2)
        places = g("Mod", g.count(0 - before, size + after), g.number(period))
        if mode == "symmetric":
            places = g("Min", places, g("Sub", g.number(period - 1), places))
        y = g("Gather", y, places, axis=axis)
    return y


@writes(Pad)
def _pad(g: Builder, op: Pad, y: Tensor, x: Named) -> str:
    if op.mode != "constant" or op.fills[0] == op.fills[1]:
        # One node pads all axes, so that a runtime can fold it into a convolution.
        how, widths = (op.mode, op.fills[0]), {op.axis: (op.before, op.after)}
        source, earlier = g.notes.get((x, how), (x, {}))
        source, widths = (x, widths) if op.axis in earlier else (source, earlier | widths)
        z = padded(g, source, widths, *how)
        g.notes[z, how] = source, {axis: pair for axis, pair in widths.items() if pair != (0, 0)}
        return z
    led = Named(padded(g, x, {op.axis: (op.before, 0)}, op.mode, op.fills[0]), y.shape, y.dtype)
    return padded(g, led, {op.axis: (0, op.after)}, op.mode, op.fills[1])


@writes(Roll)
def _roll(g: Builder, op: Roll, y: Tensor, x: Named) -> str:
    cut = g("Mod", g.integers([0 - op.shift]), g.integers([x.shape[op.axis]]))
    parts = g("Slice", x, cut, [_END], [op.axis]), g("Slice", x, [0], cut, [op.axis])
    return g("Concat", *parts, axis=op.axis)
