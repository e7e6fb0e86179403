"""Shapes as numbers, and the same cells in another arrangement.

A shape is a plain array even while the model is traced, so arithmetic on it is done at once.
"""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund._core.tracer import Value, concrete
from cfund._ops.indexing import along
from cfund._ops.joining import needs_pad
from cfund.nn._run import current_run
from cfund.onnx._limits import check_size
from cfund.onnx._operators.table import (
    ANY_NUMBER,
    Count,
    DType,
    Flag,
    Form,
    Number,
    Numbers,
    Seen,
    is_exported,
    operator,
)

_TO_THE_END = 2**31 - 1, 2**63 - 1  # In either direction, as ONNX Runtime reads them.

operator("Identity")(lambda x: x)
operator("Concat")(lambda *parts, axis: np.concatenate(parts, axis))
operator("Transpose")(lambda x, *, perm=None: np.transpose(x, perm))


@operator("Shape")
def shape_of(x: Form, *, start: int = 0, end: int | None = None) -> Value:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Form) -> Value:
    return np.int64(x.size)


def _followed(x: Any) -> Value:
    """Return an array made from a shape, as a tracer if `save` must write what is done to it."""
    recorder: Any = getattr(current_run(), "recorder", None)
    return recorder.tracer(recorder.var(x)) if recorder and recorder.is_exporting else x


@operator("ConstantOfShape")
def filled(shape: Numbers, *, value: Any = None) -> Value:
    check_size(shape)
    fill = np.float32(0) if value is None else value.reshape(())
    return _followed(np.broadcast_to(fill, shape))


@operator("Range")
def steps(start: Seen, limit: Number, delta: Number, *, stash_type: Literal[1] = 1) -> Value:
    count = max(-int((start.item() - limit) // delta), 0)
    check_size([count])
    return (start.item() + _followed(np.arange(count)) * delta).astype(start.dtype)


@operator("EyeLike")
def eye_like(x: Form, *, dtype: DType = None, k: int = 0) -> Value:
    rows, columns = x.shape
    return np.eye(rows, columns, k, dtype or x.dtype)


@operator("Reshape")
def reshape(x: Value, shape: Numbers, *, allowzero: Flag = 0) -> Value:
    """A size of 0 stands for the input's."""
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape)])


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(x: Value, axes: Numbers = None) -> Value:
    return np.squeeze(x, tuple(axes) if axes else None)


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Numbers) -> Value:
    return np.expand_dims(x, tuple(axes))


@operator("Expand")
def expand(x: Value, shape: Numbers) -> Value:
    return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile")
def tile(x: Value, repeats: Numbers) -> Value:
    axes = list(zip(x.shape, repeats, strict=True))
    check_size(shape := [n * times for n, times in axes])
    return np.broadcast_to(x, shape) if all(1 in axis for axis in axes) else np.tile(x, repeats)


@operator("Split", outputs=ANY_NUMBER)
def split(
    x: Value, split: Numbers = None, *, axis: int = 0, num_outputs: int = 0, outputs: int
) -> tuple[Value, ...]:
    """Without sizes, the parts are equal but for a shorter last one."""
    size, count = x.shape[axis], num_outputs or outputs
    if count > max(size, outputs):
        raise ValueError(f"an axis of {size} does not have {count} parts")
    if split and sum(split) != size:
        raise ValueError(f"parts of {split} do not make an axis of {size}")
    cuts = np.cumsum(split or [-(-size // count)] * count)[:-1]
    return tuple(np.split(x, cuts.tolist(), axis))


@operator("Pad")
def pad(
    x: Value,
    pads: Numbers,
    value: Any = None,
    axes: Numbers = None,
    *,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:
    """A negative width trims."""
    axes = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    widths = [(0, 0)] * x.ndim
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if min(before, after) < 0:
            size = x.shape[axis]
            if size + before + after < 0:
                raise ValueError(f"pads of {before} and {after} leave less than nothing of {size}")
            x = x[along(axis, slice(max(-before, 0), max(size + min(after, 0), 0)))]
            before, after = before + min(size + after, 0), after + min(size + before, 0)
        widths[axis] = max(before, 0), max(after, 0)
    check_size([n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)])
    if not any(needs_pad(x, *pair) for pair in widths):
        return x
    if mode != "constant" or value is None or not np.size(value):
        return np.pad(x, widths, mode)
    return np.pad(x, widths, constant_values=np.asarray(concrete(value, "Pad's value")).item())


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: Count, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, _, height, width), r = x.shape, blocksize
    if mode == "CRD":
        squares = x.reshape(batch, -1, r, r, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        squares = x.reshape(batch, r, r, -1, height, width).transpose(0, 3, 4, 1, 5, 2)
    return squares.reshape(batch, -1, height * r, width * r)


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: Count, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    (batch, channels, height, width), r = x.shape, blocksize
    squares = x.reshape(batch, channels, height // r, r, width // r, r)
    order = (0, 1, 3, 5, 2, 4) if mode == "CRD" else (0, 3, 5, 1, 2, 4)
    return squares.transpose(order).reshape(batch, -1, height // r, width // r)


@operator("Slice")
def cut(
    x: Value, starts: Numbers, ends: Numbers, axes: Numbers = None, steps: Numbers = None
) -> Value:
    key = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = int(x.shape[axis := normalize_axis_index(axis, x.ndim)])
        end = None if end in _TO_THE_END else end
        if is_exported(x) or range(size)[start:end:step] != range(size):
            key[axis] = slice(start if step > 0 else max(start, -size), end, step)
    return x if key == [slice(None)] * x.ndim else x[tuple(key)]
