"""Reading and writing cells by their places."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from cfund._checks import Array
from cfund._core.tracer import Tracer, Value
from cfund._ops.indexing import along, assigned, take, take_along_axis
from cfund.nn import functional as F
from cfund.onnx._limits import check_size
from cfund.onnx._operators.table import Flag, Number, Seen, Term, operator

_Reduction = Literal["none", "add", "mul", "max", "min"]
# Each with its reduction, and the float that changes nothing.
_COMBINATIONS: dict[str, tuple[np.ufunc, Any, float]] = {
    "add": (np.add, np.sum, 0),
    "mul": (np.multiply, np.prod, 1),
    "max": (np.maximum, np.max, -np.inf),
    "min": (np.minimum, np.min, np.inf),
}


def _from_start(indices: Value, size: Any) -> Value:
    indices = indices.astype(np.intp, copy=False)
    return indices + (indices < 0) * size


@operator("Gather")
def gather(x: Term, indices: Value, *, axis: int = 0) -> Value:
    axis = normalize_axis_index(axis, x.ndim)
    if type(indices) is not Tracer:
        return x[along(axis, indices if indices.ndim else indices.item())]
    if (axis, x.ndim, x.dtype.kind) == (0, 2, "f") and x.size:
        return F.embedding(_from_start(indices, len(x)), x)
    return take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    key = [slice(None if i == axis % x.ndim else n) for i, n in enumerate(indices.shape)]
    return take_along_axis(x[tuple(key)], indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch, end = x.shape[:batch_dims], batch_dims + indices.shape[-1]
    sizes = np.array(x.shape[batch_dims:end], np.intp)
    if np.any((indices < -sizes) | (indices >= sizes)):
        raise ValueError(f"indices must lie within axes of {x.shape[batch_dims:end]}")
    rows = np.arange(math.prod(batch)).reshape(batch + (1,) * (indices.ndim - 1 - batch_dims))
    for i, size in enumerate(sizes):
        rows = rows * size + _from_start(indices[..., i], size)
    return take(x.reshape(math.prod(x.shape[:end]), *x.shape[end:]), rows, 0)


def _scattered(x: Value, key: tuple[Array, ...], updates: Value, reduction: str) -> Value:
    if reduction == "none":
        return assigned(x, key, updates)
    combine, reduce, neutral = _COMBINATIONS[reduction]
    if x.dtype.kind != "f" or Tracer not in (type(x), type(updates)):
        combine.at(y := np.array(x), key, np.asarray(updates))
        return y
    # For a gradient, gather each cell's updates in a row. A place of -1 is the neutral float.
    targets = np.arange(x.size).reshape(x.shape)[key].ravel()
    order, counts = np.argsort(targets, stable=True), np.bincount(targets, minlength=x.size)
    check_size(shape := (x.size, counts.max(initial=1)))
    places = np.full(shape, -1)
    places[np.arange(shape[1]) < counts[:, None]] = order
    rows = np.pad(updates.reshape(-1), (0, 1), constant_values=neutral)[places]
    return combine(x, reduce(rows, 1).reshape(x.shape))


@operator("ScatterND")
def scatter_nd(x: Value, indices: Seen, updates: Value, *, reduction: _Reduction = "none") -> Value:
    return _scattered(x, tuple(np.moveaxis(indices, -1, 0)), updates, reduction)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Value, indices: Seen, updates: Value, *, axis: int = 0, reduction: _Reduction = "none"
) -> Value:
    key = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return _scattered(x, tuple(key), updates, reduction)


@operator("OneHot")
def one_hot(indices: Value, depth: Number, values: Seen, *, axis: int = -1) -> Value:
    check_size((*indices.shape, depth))
    is_hot = _from_start(indices, int(depth))[..., None] == np.arange(int(depth))
    is_plain = values.tolist() == [0, 1]
    y = is_hot.astype(values.dtype) if is_plain else np.where(is_hot, values[1], values[0])
    return np.moveaxis(y, -1, axis)


@operator("Trilu")
def triangle(x: Value, k: Number = None, *, upper: Flag = 1) -> Value:
    return (np.triu if upper else np.tril)(x, k or 0).astype(x.dtype, copy=False)


@operator("ReverseSequence")
def reversed_sequences(
    x: Value, lengths: Value, *, batch_axis: Flag = 1, time_axis: Flag = 0
) -> Value:
    steps, lengths = np.arange(x.shape[time_axis]), lengths[:, None]
    places = np.where(steps < lengths, lengths - 1 - steps, steps)
    places = places.T if batch_axis else places
    return take_along_axis(x, places.reshape(*places.shape, *[1] * (x.ndim - 2)), time_axis)


@operator("NonZero")
def nonzero(x: Seen) -> Value:
    return np.argwhere(x).T.astype(np.int64)


@operator("Unique", outputs=4)
def unique(x: Value, *, axis: int | None = None, sorted: Flag = 1) -> Value:
    """Return the values, the first place of each, each cell's value, and the counts."""
    _, first, inverse, counts = np.unique(np.asarray(F.detach(x)), True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return take(x, places[0], axis), *[part.astype(np.int64) for part in places]


@operator("Compress")
def compress(x: Value, condition: Seen, *, axis: int | None = None) -> Value:
    return take(x, np.flatnonzero(condition), axis)


@operator("NonMaxSuppression")
def best_boxes(
    boxes: Seen,
    scores: Seen,
    most: Number = None,
    most_overlap: Number = None,
    least_score: Number = None,
    *,
    center_point_box: Flag = 0,
) -> Value:
    """Return (sample, class, box) for each box that no better one of its class overlaps."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas, kept = (high - low).prod(-1), []
    for sample, kind in np.ndindex(scores.shape[:2]):
        left = np.argsort(-scores[sample, kind], stable=True)
        left = left if least_score is None else left[scores[sample, kind, left] > least_score]
        for _ in range(min(most or 0, len(left))):
            if not len(left):
                break
            kept.append((sample, kind, left[0]))
            best, rest = (sample, left[0]), (sample, left[1:])
            sides = np.minimum(high[best], high[rest]) - np.maximum(low[best], low[rest])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[1:][~(shared / (areas[best] + areas[rest] - shared) > (most_overlap or 0))]
    return np.array(kept, np.int64).reshape(-1, 3)
