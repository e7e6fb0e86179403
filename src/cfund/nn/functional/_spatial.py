"""Padding, pooling and resizing of (N, C, *spatial)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cfund._checks import flag, integer, one_of, real
from cfund._core.tracer import Tracer, Value, apply, operand
from cfund._ops.indexing import along
from cfund._ops.joining import NUMPY_MODES, Pad, needs_pad, pad_in_turn
from cfund._ops.resampling import Pool, Sizes, adaptive_pool, pool
from cfund._ops.resizing import Shuffle, resize
from cfund._time.following import is_streamed
from cfund._time.sizes import Size, check_fixed, is_same
from cfund.nn.functional._linear import named

_MODES = "constant", "reflect", "replicate", "circular"


def _is_chunked(x: Value, axis: int) -> bool:
    """Tell whether an axis holds a part of a stream, whose size therefore says nothing."""
    return isinstance(x.shape[axis], Size) and is_streamed(x)


def pad(
    input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Value:
    """Add cells to the ends of the last axes, or take some off.

    Parameters
    ----------
    input : array_like
    pad : sequence of int
        The cells before and after the last axis, then the one before it, and so on. A negative
        number trims.
    mode : {"constant", "reflect", "replicate", "circular"}
    value : float, optional
        What constant padding holds, if not zeros.

    Examples
    --------
    >>> pad([[1.0, 2.0, 3.0]], (2, -1), "reflect")
    array([[3., 2., 1., 2.]])
    """
    x, steps, key = operand(input, "input"), [], {}
    numpy_mode = NUMPY_MODES.get(one_of(mode, "mode", _MODES), mode)
    if not isinstance(pad, (tuple, list)) or len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad must have two numbers for each of up to {x.ndim} axes, got {pad!r}")
    if value and mode != "constant":
        raise ValueError(f"value is for constant padding, but mode is {mode!r}")
    fill = 0 if value is None else value if isinstance(value, float) else real(value, "value")
    for axis, *pair in zip(range(x.ndim)[::-1], pad[::2], pad[1::2], strict=False):
        before, after = (integer(width, "pad", -(2**31)) for width in pair)
        size = int(x.shape[axis])
        widest = {"reflect": size - 1, "circular": size, "replicate": size and 2**62}.get(
            mode, 2**62
        )
        fits = max(before, after) <= max(widest, 0) and size + before + after >= 0
        if not (fits or _is_chunked(x, axis)):
            raise ValueError(f"{mode} padding of {tuple(pair)} does not fit an axis of {size}")
        if needs_pad(x, before, after):
            steps.append(Pad(axis, max(before, 0), max(after, 0), numpy_mode, (fill, fill)))
        if before < 0 or after < 0:
            key[axis] = slice(max(-before, 0), after if after < 0 else None)
    y = pad_in_turn(x, steps) if steps or not key else x
    for axis, cells in key.items():
        y = y[along(axis, cells)]
    return y


def interpolate(
    input: Any,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Value:
    """Resize ``(N, C, *spatial)``; `nn.Upsample` describes the arguments."""
    check_fixed(size, scale_factor)
    op = resize(size, scale_factor, mode, align_corners, recompute_scale_factor)
    return apply(op, operand(input, "input"))


def pixel_shuffle(input: Any, upscale_factor: int) -> Value:
    """Turn (..., C * r * r, H, W) into (..., C, H * r, W * r)."""
    x, r = operand(input, "input"), integer(upscale_factor, "upscale_factor")
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ValueError(f"input must have shape (..., C * {r * r}, H, W), got {x.shape}")
    return apply(Shuffle(r, True), x)


def pixel_unshuffle(input: Any, downscale_factor: int) -> Value:
    """Turn (..., C, H * r, W * r) into (..., C * r * r, H, W)."""
    x, r = operand(input, "input"), integer(downscale_factor, "downscale_factor")
    if x.ndim < 3 or any(x.shape[i] % r and not _is_chunked(x, i) for i in (-2, -1)):
        raise ValueError(f"input must have shape (..., C, H * {r}, W * {r}), got {x.shape}")
    return apply(Shuffle(r, False), x)


def _pooled(op: Pool, input: Any, kernel_size: Sizes, *options: Any) -> Value:
    """Apply a pooling. A window of ``x.shape[-1]`` steps stands for the whole of each record."""
    x = operand(input, "input")
    if type(x) is Tracer and x.ndim > op.rank:
        kernel = kernel_size if isinstance(kernel_size, (tuple, list)) else [kernel_size] * op.rank
        is_plain = op.spans() == op.kernel and not (any(op.padding) or op.divisor)
        is_of_time = any(isinstance(size, Size) for size in kernel)
        if is_plain and is_of_time and all(map(is_same, kernel, x.shape[-op.rank :])):
            return apply(adaptive_pool(op.rank, 1, op.maximum), x)
        check_fixed(kernel_size, *options)
    return apply(op, x)


def _max_pool(rank: int) -> Callable[..., Value]:
    def function(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
    ) -> Value:
        """Return the maximum of each window; `nn.MaxPool1d` describes the arguments."""
        op = pool(rank, kernel_size, stride, padding, dilation, ceil_mode)
        return _pooled(op, input, kernel_size, stride, padding, dilation)

    return named(function, f"max_pool{rank}d")


def _avg_pool(rank: int) -> Callable[..., Value]:
    def function(
        input: Any,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Value:
        """Return the mean of each window; `nn.AvgPool1d` describes the arguments."""
        counts = flag(count_include_pad, "count_include_pad")
        op = pool(rank, kernel_size, stride, padding, 1, ceil_mode, counts, divisor_override)
        return _pooled(op, input, kernel_size, stride, padding, divisor_override)

    return named(function, f"avg_pool{rank}d")


def _adaptive_pool(rank: int, kind: str) -> Callable[..., Value]:
    def function(input: Any, output_size: int | Sequence[int | None]) -> Value:
        """Pool each axis to a given size, in the windows of `nn.AdaptiveAvgPool1d`."""
        check_fixed(output_size)
        return apply(adaptive_pool(rank, output_size, kind == "max"), operand(input, "input"))

    return named(function, f"adaptive_{kind}_pool{rank}d")


_RANKS = (1, 2, 3)
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, _RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, _RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = (
    _adaptive_pool(rank, "avg") for rank in _RANKS
)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = (
    _adaptive_pool(rank, "max") for rank in _RANKS
)
