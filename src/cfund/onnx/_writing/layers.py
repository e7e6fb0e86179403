"""Writers of convolutions, norms, pools, resizing and recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._checks import FLOAT32
from cfund._ops.conv import Conv, Linear
from cfund._ops.joining import NUMPY_MODES
from cfund._ops.normalization import BatchNorm, LayerNorm
from cfund._ops.record_norms import Standardize
from cfund._ops.recurrent import Recurrent
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import Resize
from cfund.onnx._operators.recurrent import GATE_PLACES
from cfund.onnx._operators.resizing import Resized
from cfund.onnx._writing.builder import INT64, Builder, Named, Unwritable
from cfund.onnx._writing.moves import padded, sliced, transposed
from cfund.onnx._writing.table import writes
from cfund.onnx._writing.tracing import Tensor
from cfund.onnx._writing.varying import Varies, Varying, each

_EXACT_FACTORS = range(1, 41)  # In float32, 41 times its reciprocal is below 1.


def _befores_then_afters(pads: Sequence[Sequence[Any]]) -> list[Any]:
    return [pair[end] for end in (0, 1) for pair in pads]


@writes(Conv)
def _conv(g: Builder, op: Conv, y: Tensor, x: Named, weight: Named, bias: Named | None) -> str:
    options, sizes, kernel = op.options, x.shape[2:], weight.shape[2:]
    attributes = {"kernel_shape": kernel, "strides": options.stride, "group": options.groups}
    attributes["dilations"] = options.dilation
    pads = [
        [each(lambda *at, i=i, end=end: options.pads(at, kernel)[i][end], *sizes) for end in (0, 1)]
        for i in range(len(kernel))
    ]
    if options.transposed:  # Its padding may be negative here, but not in ONNX.
        cuts = [after - more for (_, after), more in zip(pads, options.output_padding, strict=True)]
        attributes["pads"] = [before for before, _ in pads] + [max(cut, 0) for cut in cuts]
        attributes["output_padding"] = [max(-cut, 0) for cut in cuts]
        return g("ConvTranspose", x, weight, bias, **attributes)
    flat, mode = _befores_then_afters(pads), NUMPY_MODES[options.padding_mode]
    if mode == "constant" and Varying not in map(type, flat):
        return g("Conv", x, weight, bias, pads=flat, **attributes)
    if mode == "constant" and options.padding == "same" and set(options.dilation) == {1}:
        return g("Conv", x, weight, bias, auto_pad="SAME_UPPER", **attributes)
    return g("Conv", padded(g, x, dict(enumerate(pads, 2)), mode), weight, bias, **attributes)


@writes(Linear)
def _linear(g: Builder, op: Linear, y: Tensor, x: Named, weight: Named, bias: Named | None) -> str:
    if x.ndim == 2:
        return g("Gemm", x, weight, bias, transB=1)
    product = g("MatMul", x, transposed(g, weight, [1, 0]))
    return product if bias is None else g("Add", product, bias)


# ---- Norms ----


def _or_full(g: Builder, x: Named | None, fill: int, shape: Any, like: Named) -> str:
    return x or g.constant(np.full([int(n) for n in shape], fill), like.dtype)


@writes(BatchNorm)
def _batch_norm(g: Builder, op: BatchNorm, y: Tensor, x: Named, lengths: Any, *others: Any) -> str:
    if lengths is not None:
        raise Unwritable("lengths=")
    weight, bias = (_or_full(g, others[i], 1 - i, [op.channels], x) for i in (0, 1))
    return g("BatchNormalization", x, weight, bias, *others[2:4], epsilon=float(op.eps))


@writes(LayerNorm)
def _layer_norm(g: Builder, op: LayerNorm, y: Tensor, x: Named, weight: Any, bias: Any) -> str:
    scale = _or_full(g, weight, 1, op.shape, x)
    return g("LayerNormalization", x, scale, bias, axis=-len(op.shape), epsilon=float(op.eps))


@writes(Standardize)
def _standardize(g: Builder, op: Standardize, y: Tensor, x: Named) -> str:
    by_channel = x.ndim > 2 and op.groups == x.shape[1]
    groups = x if by_channel else g("Reshape", x, [0, op.groups, -1])
    affine = [_or_full(g, None, fill, [op.groups], x) for fill in (1, 0)]
    z = g("InstanceNormalization", groups, *affine, epsilon=float(op.eps))
    return z if by_channel else g("Reshape", z, [0, *x.shape[1:]])


# ---- Pools and resizing ----


def _whole(op: Pool | AdaptivePool) -> str:
    return "GlobalMaxPool" if op.maximum else "GlobalAveragePool"


@writes(Pool)
def _pool(g: Builder, op: Pool, y: Tensor, x: Named) -> str:
    if op.kernel == x.shape[2:] and set(op.padding) == {0} and not op.divisor:
        return g(_whole(op), x)
    options: dict[str, Any] = {"kernel_shape": op.kernel, "strides": op.stride}
    axes = list(zip(op.padding, op.stride, op.spans(), strict=True))
    # Runtimes differ on whether ceil_mode starts a window in the padding. More padding says which.
    pads = [(p, min(p + s - 1, span - 1) if op.ceil_mode else p) for p, s, span in axes]
    flat = _befores_then_afters(pads)
    if op.maximum:
        options["dilations"] = op.dilation
        if any(max(pair) >= k for pair, k in zip(pads, op.kernel, strict=True)):
            return g(
                "MaxPool", padded(g, x, dict(enumerate(pads, 2)), "constant", -np.inf), **options
            )
        if op.ceil_mode and all(p + s <= span for p, s, span in axes):
            return g("MaxPool", x, pads=op.padding * 2, ceil_mode=1, **options)
        return g("MaxPool", x, pads=flat, **options)
    if op.divisor:
        mean = g("AveragePool", x, pads=flat, count_include_pad=1, **options)
        return g("Mul", mean, g.number(math.prod(op.kernel) / op.divisor, x.dtype))
    if op.ceil_mode and op.count_padding:  # What the last window adds does not count.
        z = padded(g, x, {axis: (p, p) for axis, p in enumerate(op.padding, 2)}, "constant")
        return g("AveragePool", z, pads=[0] * op.rank + [b - a for a, b in pads], **options)
    return g("AveragePool", x, pads=flat, count_include_pad=int(op.count_padding), **options)


def _uneven_windows(g: Builder, op: AdaptivePool, x: Named, z: str, axis: int, count: Any) -> str:
    """Pool one axis of `z`, gathering as many cells for each window as the widest can have."""
    size, windows = g.number(x.shape[axis]), g("Unsqueeze", g.count(0, count), [1])
    starts = g("Div", g("Mul", windows, size), g.number(count))
    lasts = g(
        "Div", g("Add", g("Mul", windows, size), g.number(x.shape[axis] - 1)), g.number(count)
    )
    widest = g("Add", g("Div", size, g.number(count)), g.number(2))
    places = g("Add", starts, g("Range", g.number(0), widest, g.number(1)))
    cells = g("Gather", z, g("Min", places, lasts), axis=axis)
    if op.maximum:
        return g("ReduceMax", cells, axes=[axis + 1], keepdims=0)
    counts = g("Cast", g("LessOrEqual", places, lasts), to=x.dtype)
    shares = g("Div", counts, g("ReduceSum", counts, [1]))
    if later := list(range(2, x.ndim - axis + 1)):
        shares = g("Unsqueeze", shares, later)
    return g("ReduceSum", g("Mul", cells, shares), [axis + 1], keepdims=0)


@writes(AdaptivePool)
def _adaptive_pool(g: Builder, op: AdaptivePool, y: Tensor, x: Named) -> str:
    if set(op.sizes) == {1}:
        return g("Flatten", g(_whole(op), x)) if op.drops_space else g(_whole(op), x)
    z: str = x
    kernel = [1] * op.rank
    for axis, (size, count) in enumerate(zip(x.shape[2:], y.shape[2:], strict=True)):
        if size % count == 0 and type(size // count) is int:
            kernel[axis] = size // count
        elif count == 1:
            z = g("ReduceMax" if op.maximum else "ReduceMean", z, axes=[axis + 2])
        else:
            z = _uneven_windows(g, op, x, z, axis + 2, count)
    operator = "MaxPool" if op.maximum else "AveragePool"
    return g(operator, z, kernel_shape=kernel, strides=kernel) if max(kernel) > 1 else z


def _nearest_cells(g: Builder, op: Resize, y: Tensor, x: Named, factors: Any) -> str:
    """Gather the cells that the kernel takes. At a tie, Resize may round to their neighbours."""
    z: str = x
    for axis in range(2, x.ndim):
        size, count = x.shape[axis], y.shape[axis]
        if op.by_sizes:
            scale = g("Div", g.number(size, FLOAT32), g.number(count, FLOAT32))
        else:
            scale = g.number(1 / factors[axis - 2], FLOAT32)
        places = g.cast(g.count(0, count), INT64, FLOAT32)
        if op.mode == "nearest-exact":
            places = g("Add", places, g.number(0.5, FLOAT32))
        places = g("Min", g.cast(g("Mul", places, scale), FLOAT32, INT64), g.number(size - 1))
        z = g("Gather", z, places, axis=axis)
    return z


@writes(Resize)
def _resize(g: Builder, op: Resize, y: Tensor, x: Named) -> str:
    pairs = list(zip(x.shape[2:], y.shape[2:], strict=True))
    factors = op.factor if type(op.factor) is tuple else [op.factor] * len(pairs)
    factors = [new / old for old, new in pairs] if op.by_sizes else factors
    is_whole = all(factor in _EXACT_FACTORS for factor in factors)
    if op.mode.startswith("nearest"):
        if not is_whole:
            return _nearest_cells(g, op, y, x, factors)
        options = {"mode": "nearest", "nearest_mode": "floor"}
        options["coordinate_transformation_mode"] = "asymmetric"
    else:
        corners = "align_corners" if op.align_corners else "half_pixel"
        options = {"mode": "linear", "coordinate_transformation_mode": corners}
    if not is_whole and (op.by_sizes or op.align_corners):
        return g("Resize", x, None, None, y.shape, **options)
    scales = [np.float32(1)] * 2
    for (old, new), factor in zip(pairs, factors, strict=True):
        scale = np.float32(float(factor))
        if float(scale) != factor:  # Rounded, it might give another size, so this one is fixed.
            scale = np.nextafter(scale, np.inf if float(scale) * int(old) < new + 0.5 else 0)
        scales.append(scale)
    return g("Resize", x, None, g.constant(scales, FLOAT32), **options)


@writes(Resized)
def _resized(g: Builder, op: Resized, y: Tensor, x: Named) -> str:
    if Varying in map(type, op.scales):
        raise Varies("resizes by scales that change with the size")
    if not op.scales:
        return g("Resize", x, None, None, y.shape, **dict(op.attributes))
    return g("Resize", x, None, g.constant(op.scales, FLOAT32), **dict(op.attributes))


# ---- Recurrent layers ----

# ONNX's operator for each cell that is no RNN, with its attributes.
_CELLS: dict[str, tuple[str, dict[str, Any]]] = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {"linear_before_reset": 1}),
    "gru_reset_before": ("GRU", {}),
}


def _stacked(g: Builder, op: Recurrent, hidden: int, weights: Sequence[Named]) -> list[str]:
    """Return W, R and any B of one layer. A runtime works them out once, as it loads the file."""
    rows = (np.argsort(GATE_PLACES[op.cell])[:, None] * hidden + np.arange(hidden)).ravel()
    count = len(weights) // op.directions
    parts = []
    for i in range(count):
        both = g("Concat", *[g("Unsqueeze", w, [0]) for w in weights[i::count]], axis=0)
        parts.append(g("Gather", both, rows.tolist(), axis=1) if len(rows) > hidden else both)
    return [*parts[:2], g("Concat", *parts[2:], axis=1) if op.bias else ""]


def _side_by_side(g: Builder, op: Recurrent, x: str, axis: int, hidden: int) -> str:
    """Turn (..., directions, batch, hidden), with directions on `axis`, into (..., batch, all)."""
    if op.directions == 1:
        return g("Squeeze", x, [axis])
    x = transposed(g, x, [*range(axis), axis + 1, axis, axis + 2])
    return g("Reshape", x, [*[0] * (axis + 1), 2 * hidden])


@writes(Recurrent)
def _recurrent(
    g: Builder, op: Recurrent, y: Tensor, x: Named, lengths: Any, *others: Any
) -> list[str]:
    if op.keep_cells:
        raise Unwritable("return_cells=True")
    counts = lengths and g.cast(lengths, lengths.dtype, np.int32)
    first = [part and g.cast(part, part.dtype, y.dtype) for part in others[: op.states]]
    weights = others[op.states :]
    hidden, count = weights[1].shape[1], len(weights) // op.layers
    rnn = "RNN", {"activations": [op.cell.title()] * op.directions}
    operator, options = _CELLS.get(op.cell, rnn)
    options = options | {"direction": "forward" if op.directions == 1 else "bidirectional"}
    order = [1, 0, 2] if op.batch_first else [0, 1, 2]
    z, lasts = transposed(g, g.cast(x, x.dtype, y.dtype), order), []
    for i in range(op.layers):
        own = {0: slice(i * op.directions, (i + 1) * op.directions)} if op.layers > 1 else {}
        stacked = _stacked(g, op, hidden, weights[i * count : (i + 1) * count])
        start = [part and sliced(g, part, own) for part in first]
        z, *last = g.several(
            1 + op.states, operator, z, *stacked, counts, *start, hidden_size=hidden, **options
        )
        if counts:  # A sequence of no steps keeps its state, where ONNX Runtime gives zeros.
            is_empty = g("Unsqueeze", g("Equal", counts, g.constant(0, np.int32)), [1])
            last = [
                g("Where", is_empty, a, b) if a else b for a, b in zip(start, last, strict=True)
            ]
        z = _side_by_side(g, op, z, 1, hidden)
        lasts.append(last)
    z = _side_by_side(g, op, lasts[-1][0], 0, hidden) if op.last_only else transposed(g, z, order)
    states = zip(*lasts, strict=True)
    return [z, *[g("Concat", *parts, axis=0) if op.layers > 1 else parts[0] for parts in states]]
