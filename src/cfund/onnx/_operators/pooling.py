"""The maximum or the mean of each window."""

import contextlib
import functools
import math
from typing import Literal

import numpy as np

from cfund._conv_functions import conv
from cfund._core.tracer import Value, apply
from cfund._ops.resampling import adaptive_pool, pool
from cfund.onnx._operators.layers import AutoPad, Sizes, padding, spans
from cfund.onnx._operators.table import Flag, operator

operator("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True))
operator("GlobalMaxPool")(lambda x: apply(adaptive_pool(x.ndim - 2, 1, True), x))


def _pooled(
    x: Value,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    auto_pad: str,
    pads: Sizes,
    ceil_mode: int,
    counts_padding: bool | None,
) -> Value:
    """Return the maxima if `counts_padding` is None, and else the means."""
    rank, reach = len(kernel), spans(kernel, dilations)
    if x.ndim != rank + 2:
        raise ValueError(f"windows of {kernel} do not fit an input of shape {x.shape}")
    strides = strides or [1] * rank
    widths = padding(auto_pad, pads, x.shape[2:], reach, strides)
    with_padding = functools.partial(pool, rank, kernel, strides, dilation=dilations or 1)
    counts = []
    for n, span, stride, (before, after) in zip(x.shape[2:], reach, strides, widths, strict=True):
        last = (n + before + after - span + (stride - 1) * ceil_mode) // stride
        counts.append(last + 1 - (ceil_mode and last * stride >= n + before))

    if min(counts) < 1:
        raise ValueError(f"an input of shape {x.shape} is too small for windows of {reach}")

    # The kernel pads both ends alike. Rounding up can stand for more padding at the end.
    befores, afters = (list(side) for side in zip(*widths, strict=True))
    is_narrow = all(2 * max(pair) <= span for pair, span in zip(widths, reach, strict=True))
    is_dense_mean = reach == list(kernel) and (befores == afters or not counts_padding)
    if is_narrow and (counts_padding is None or is_dense_mean):
        for rounds_up in (False, True):
            op = with_padding(
                padding=befores, ceil_mode=rounds_up, count_include_pad=counts_padding
            )
            with contextlib.suppress(ValueError):  # With less padding, no window may fit.
                if list(op.output_size(x.shape[2:])) == counts:
                    return apply(op, x)

    axes = zip(x.shape[2:], counts, strides, reach, befores, strict=True)
    ends = [max((count - 1) * step + span - before - n, 0) for n, count, step, span, before in axes]
    whole = [(0, 0), (0, 0), *zip(befores, ends, strict=True)]
    if counts_padding is None:
        padded = np.pad(x, whole, constant_values=-np.inf)
        return apply(with_padding(padding=0, ceil_mode=False), padded)

    if counts_padding and reach != list(kernel) and np.greater(ends, afters).any():
        raise NotImplementedError(
            "ONNX and ONNX Runtime differ on a mean with dilations, ceil_mode and count_include_pad"
        )

    def sums(y: Value) -> Value:
        ones = np.ones((y.shape[1], 1, *kernel), y.dtype)
        return conv(y, ones, stride=strides, dilation=dilations or 1, groups=len(ones))

    counted = np.pad(np.ones((1, 1, *x.shape[2:]), x.dtype), whole)
    if counts_padding:  # But not what rounding up adds.
        padded_sizes = np.sum(widths, 1) + x.shape[2:]
        counted[0, 0][tuple(map(slice, padded_sizes))] = 1
    return sums(np.pad(x, whole)) / sums(counted)


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Sizes = (),
    kernel_shape: Sizes,
    pads: Sizes = (),
    storage_order: Flag = 0,
    strides: Sizes = (),
) -> Value:
    """`storage_order` is for the second output, which is not supported."""
    floats = x if x.dtype.kind == "f" else x.astype(np.float32)  # Its integers have 8 bits.
    y = _pooled(floats, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, None)
    return y.astype(x.dtype, copy=False)


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Sizes = (),
    kernel_shape: Sizes,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    counts_padding = bool(count_include_pad)
    return _pooled(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, counts_padding)


@operator("LpPool")
def norm_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = (),
    kernel_shape: Sizes,
    p: int = 2,
    pads: Sizes = (),
    strides: Sizes = (),
    ceil_mode: Literal[0] = 0,
) -> Value:
    means = _pooled(abs(x) ** p, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, True)
    return (means * math.prod(kernel_shape)) ** (1 / p)
