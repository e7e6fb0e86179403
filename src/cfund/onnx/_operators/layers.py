"""Convolutions, matrix products and normalisations."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from cfund._conv_functions import conv, conv_transpose
from cfund._core.op import Memo, kept
from cfund._core.tracer import Value, apply
from cfund._ops.indexing import along
from cfund._ops.normalization import BatchNorm
from cfund.nn import functional as F
from cfund.onnx._limits import check_size
from cfund.onnx._operators.table import (
    Count,
    Counts,
    Flag,
    Numbers,
    Statistic,
    Term,
    Weight,
    Widths,
    operator,
)

AutoPad: TypeAlias = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
Sizes: TypeAlias = Sequence[int]
Precise: TypeAlias = Literal[1, 11]  # ONNX's codes for float32 and float64.


def spans(kernel: Sizes, dilations: Sizes) -> list[int]:
    """Return the cells from each window's first to its last."""
    return [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def _halves(totals: Sizes, auto_pad: str) -> list[tuple[int, int]]:
    is_upper = auto_pad == "SAME_UPPER"
    return [(n // 2, n - n // 2) if is_upper else (n - n // 2, n // 2) for n in totals]


def _pairs(pads: Sizes, auto_pad: str, rank: int) -> list[tuple[int, int]]:
    if auto_pad == "VALID" or not pads:
        return [(0, 0)] * rank
    return list(zip(pads[:rank], pads[rank:], strict=True))


def padding(
    auto_pad: str, pads: Sizes, sizes: Sizes, spans: Sizes, strides: Sizes
) -> list[tuple[int, int]]:
    """Return the cells to add before and after each axis, for windows that slide."""
    if not auto_pad.startswith("SAME"):
        widths = _pairs(pads, auto_pad, len(spans))
        check_size([n + sum(pair) for n, pair in zip(sizes, widths, strict=True)])
        return widths
    axes = zip(sizes, spans, strides or [1] * len(spans), strict=True)
    return _halves([max(span - 1 - (n - 1) % stride, 0) for n, span, stride in axes], auto_pad)


def _kernel(x: Value, weight: Value, kernel_shape: Sizes) -> Sizes:
    if x.ndim != weight.ndim or tuple(kernel_shape) not in ((), weight.shape[2:]):
        raise ValueError(f"weights of shape {weight.shape} do not fit {x.shape}, or kernel_shape")
    return weight.shape[2:]  # type: ignore[no-any-return]


@operator("Conv")
def convolution(
    x: Value,
    weight: Weight,
    bias: Weight = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Counts = (),
    group: Count = 1,
    kernel_shape: Counts = (),
    pads: Widths = (),
    strides: Counts = (),
) -> Value:
    reach = spans(_kernel(x, weight, kernel_shape), dilations)
    widths = padding(auto_pad, pads, x.shape[2:], reach, strides)
    options: Any = {"stride": strides or 1, "dilation": dilations or 1, "groups": group}
    return conv(x, weight, bias, padding=widths, **options)


def _overhang(given: Any) -> Any:
    most = max([1, *given.strides, *given.dilations])
    return max(given.output_padding, default=0) >= most and "output_padding past its strides"


@operator("ConvTranspose", lacks=_overhang)
def transposed_convolution(
    x: Value,
    weight: Weight,
    bias: Weight = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Counts = (),
    group: Count = 1,
    kernel_shape: Counts = (),
    output_padding: Widths = (),
    output_shape: Sizes = (),
    pads: Widths = (),
    strides: Counts = (),
) -> Value:
    reach, sizes = spans(_kernel(x, weight, kernel_shape), dilations), np.array(x.shape[2:])
    check_size(sizes * (strides or 1) + reach)
    check_size(output_shape)
    extra, trims = np.zeros_like(sizes) + (output_padding or 0), _pairs(pads, auto_pad, len(reach))
    if output_shape or auto_pad.startswith("SAME"):
        spare = (sizes - 1) * (strides or 1) + reach + extra
        spare -= output_shape[-len(reach) :] or np.minimum(sizes * (strides or 1), spare)
        trims, extra = (
            _halves(np.maximum(spare, 0).tolist(), auto_pad),
            extra - np.minimum(spare, 0),
        )
    options: Any = {"stride": strides or 1, "dilation": dilations or 1, "groups": group}
    return conv_transpose(x, weight, bias, padding=trims, output_padding=extra.tolist(), **options)


@operator("Col2Im")
def overlapped(
    x: Value,
    image: Numbers,
    block: Numbers,
    *,
    dilations: Counts = (),
    pads: Widths = (),
    strides: Counts = (),
) -> Value:
    """Add up patches, by a transposed convolution that puts each cell of one in its place."""
    check_size((cells := math.prod(block), cells))
    room = np.sum(_pairs(pads, "", len(block)), 1) + image - spans(block, dilations)
    steps, extra = (part.tolist() for part in np.divmod(room, strides or 1))
    patches = x.reshape(-1, cells, *[n + 1 for n in steps])
    weight = np.eye(cells, dtype=x.dtype).reshape(cells, 1, *block)
    options: Any = {"dilations": dilations, "pads": pads, "strides": strides}
    y = transposed_convolution(patches, weight, output_padding=extra, **options)
    return y.reshape(len(x), x.shape[1] // cells, *image)


@operator("MatMul")
def product(a: Term, b: Term) -> Value:
    return a @ b


@operator("Gemm")
def scaled_product(
    a: Term,
    b: Weight,
    c: Weight = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: Flag = 0,
    transB: Flag = 0,
) -> Value:
    a = a.mT if transA and a.ndim > 1 else a
    y = F.linear(a, b) if transB and b.dtype.kind == "f" and b.size else a @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    y = y if c is None or beta == 0 else y + (c if beta == 1 else c * beta)
    return y.astype(a.dtype, copy=False)


@operator("Einsum")
def einsum(*operands: Term, equation: str) -> Value:
    return np.einsum(equation, *operands)


# ---- Normalisations ----


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    weight: Weight,
    bias: Weight,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[1] = 1,
    training_mode: Literal[0] = 0,
) -> Value:
    """The statistics stay as the file has them, in training too, so `momentum` has no use."""
    vectors = [kept(v.astype(x.dtype, copy=False)) for v in (weight, bias, mean, variance)]
    if any(vector.shape != x.shape[1:2] for vector in vectors):
        raise ValueError(f"the weights and statistics must fit the channels of {x.shape}")
    planes = x if x.ndim <= 5 else x.reshape(*x.shape[:2], -1)
    op = BatchNorm(x.shape[1], (planes.ndim,), x.dtype, epsilon, None, False, False, Memo())
    y = apply(op, planes, None, *vectors, None)
    return y if planes is x else y.reshape(x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Value, weight: Weight, bias: Weight, *, epsilon: float = 1e-5) -> Value:
    return F.group_norm(x, x.shape[1], weight, bias, epsilon)


@operator("GroupNormalization")
def group_norm(
    x: Value,
    weight: Weight,
    bias: Weight,
    *,
    epsilon: float = 1e-5,
    num_groups: Count,
    stash_type: Precise = 1,
) -> Value:
    """Before opset 21 there is one weight for each group."""
    if len(weight) != x.shape[1]:
        weight, bias = (np.repeat(v, x.shape[1] // num_groups) for v in (weight, bias))
    return F.group_norm(x, num_groups, weight, bias, epsilon)


@operator("LayerNormalization", outputs=3)
def layer_norm(
    x: Value,
    weight: Weight,
    bias: Weight = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: Precise = 1,
    outputs: int,
) -> Value:
    shape, axes = x.shape[axis:], tuple(range(x.ndim)[axis:])
    if all(v is None or v.shape == shape for v in (weight, bias)):
        y = F.layer_norm(x, shape, weight, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * weight + (0 if bias is None else bias)
    if outputs == 1:
        return y
    statistics = x.mean(axes, keepdims=True), 1 / np.sqrt(x.var(axes, keepdims=True) + epsilon)
    return y, *[part.astype(np.float32 if stash_type == 1 else np.float64) for part in statistics]


@operator("RMSNormalization")
def rms_norm(
    x: Value, weight: Weight, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Precise = 1
) -> Value:
    shape = x.shape[axis:]
    if weight.shape == shape:
        return F.rms_norm(x, shape, weight, epsilon)
    return F.rms_norm(x, shape, eps=epsilon) * weight


@operator("LpNormalization")
def unit_length(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    sums = (abs(x) if p == 1 else np.square(x)).sum(axis, keepdims=True)
    return x / np.where(sums == 0, 1, sums if p == 1 else np.sqrt(sums))


@operator("LRN")
def local_response(
    x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: Count
) -> Value:
    before, after = (min(n, x.shape[1]) for n in ((size - 1) // 2, size // 2))
    widths = [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)]
    squares = np.pad(np.square(x), widths)
    sums = sum(squares[along(1, slice(i, i + x.shape[1]))] for i in range(before + 1 + after))
    return x * np.exp(-beta * np.log(bias + alpha / size * sums))
