"""The maximum or the mean of each window."""

import contextlib
import functools
import math
from typing import Any, Literal

import numpy as np

from cfund._checks import Array
from cfund._conv_functions import conv
from cfund._core.tracer import Value, apply
from cfund._ops.indexing import assigned, take
from cfund._ops.resampling import adaptive_pool, pool
from cfund.onnx._limits import check_size
from cfund.onnx._operators.layers import AutoPad, Sizes, padding, spans
from cfund.onnx._operators.table import Count, Counts, Flag, Numbers, Seen, Widths, operator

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

    def sums(y: Value) -> Value:
        ones = np.ones((y.shape[1], 1, *kernel), y.dtype)
        return conv(y, ones, stride=strides, dilation=dilations or 1, groups=len(ones))

    counted = np.pad(np.ones((1, 1, *x.shape[2:]), x.dtype), whole)
    if counts_padding:  # But not what rounding up adds.
        padded_sizes = np.sum(widths, 1) + x.shape[2:]
        counted[0, 0][tuple(map(slice, padded_sizes))] = 1
    return sums(np.pad(x, whole)) / sums(counted)


def _places_of_maxima(x: Value, windows: list[Array], order: Literal["C", "F"]) -> Value:
    """Return places in all of `x`. `windows` has each axis's cells, as (windows, kernel)."""
    sizes, rank = x.shape[2:], len(windows)
    spread = [
        np.expand_dims(cells, [k for k in range(2 * rank) if k % rank != i])
        for i, cells in enumerate(windows)
    ]
    cells = np.ravel_multi_index(spread, sizes)
    cells = cells.reshape(math.prod(cells.shape[:rank]), -1)
    best = np.argmax(x.reshape(*x.shape[:2], math.prod(sizes))[:, :, cells], -1)
    numbers = np.arange(math.prod(sizes)).reshape(sizes, order=order).ravel()[cells]
    places = take(numbers, best + np.arange(len(cells)) * cells.shape[1])
    planes = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], 1) * math.prod(sizes)
    return (places + planes).astype(np.int64).reshape(*x.shape[:2], *map(len, windows))


@operator("MaxPool", outputs=2)
def max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    dilations: Counts = (),
    kernel_shape: Counts,
    pads: Widths = (),
    storage_order: Flag = 0,
    strides: Counts = (),
    outputs: int,
) -> Value:
    floats = x if x.dtype.kind == "f" else x.astype(np.float32)  # Its integers have 8 bits.
    y = _pooled(floats, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, None)
    if outputs == 1:
        return y.astype(x.dtype, copy=False)
    ones, windows = [1] * len(kernel_shape), []
    widths = padding(auto_pad, pads, x.shape[2:], spans(kernel_shape, dilations), strides)
    for i, (before, _) in enumerate(widths):
        starts = np.arange(y.shape[2 + i])[:, None] * (strides or ones)[i] - before
        gap, last = (dilations or ones)[i], x.shape[2 + i] - 1
        cells = starts + np.arange(kernel_shape[i]) * gap
        # In the place of padding, a window has its nearest cell again.
        windows.append(cells.clip(starts % gap, last - (last - starts) % gap))
    return y.astype(x.dtype, copy=False), _places_of_maxima(
        x, windows, "F" if storage_order else "C"
    )


@operator("MaxUnpool")
def unpool(
    x: Value,
    places: Seen,
    output_shape: Numbers = None,
    *,
    kernel_shape: Counts,
    pads: Widths = (),
    strides: Counts = (),
) -> Value:
    trims = np.sum(padding("", pads, x.shape[2:], kernel_shape, ()), 1)
    sizes = np.subtract(x.shape[2:], 1) * (strides or 1) + kernel_shape - trims
    check_size(shape := [*x.shape[:2], *sizes.tolist()])
    if output_shape not in (None, shape):
        raise NotImplementedError("ONNX and ONNX Runtime differ on unpooling to another shape")
    return assigned(np.zeros(math.prod(shape), x.dtype), places, x).reshape(shape)


def _disputed_mean(given: Any) -> Any:
    """ONNX and ONNX Runtime differ on what a last window that juts out is divided by."""
    juts_out = given.ceil_mode and max(given.strides, default=1) > 1
    is_disputed = juts_out and given.count_include_pad and max(given.dilations, default=1) > 1
    return is_disputed and "dilations, ceil_mode and count_include_pad"


@operator("AveragePool", lacks=_disputed_mean)
def average_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: Flag = 0,
    count_include_pad: Flag = 0,
    dilations: Counts = (),
    kernel_shape: Counts,
    pads: Widths = (),
    strides: Counts = (),
) -> Value:
    counts_padding = bool(count_include_pad)
    return _pooled(x, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, counts_padding)


@operator("LpPool")
def norm_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Counts = (),
    kernel_shape: Counts,
    p: Count = 2,
    pads: Widths = (),
    strides: Counts = (),
    ceil_mode: Literal[0] = 0,
) -> Value:
    means = _pooled(abs(x) ** p, kernel_shape, strides, dilations, auto_pad, pads, ceil_mode, True)
    return (means * math.prod(kernel_shape)) ** (1 / p)
