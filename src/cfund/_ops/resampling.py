"""Pooling and resizing of (N, C, *spatial), in the precision of the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from cfund._checks import Array, flag, integer, per_axis
from cfund._core.axes import (
    WINDOWED,
    Axes,
    Reduced,
    Role,
    Shape,
    Sliding,
    Window,
    dropping,
    keeping,
)
from cfund._core.op import Gradients, Needs, Op
from cfund._native import Resampling, is_channels_last, seal
from cfund._ops.floats import floats

Sizes: TypeAlias = int | Sequence[int]

LONGEST_AXIS = 2**31 - 1


class Resample(Op):
    """An operation whose outputs are each the mean or the maximum of a window of one channel."""

    for_sequences: ClassVar[bool] = True
    rank: int
    maximum: bool = False
    relu: bool = False  # A maximum can take on a ReLU, from before it or after it.

    def plan(self, shape: Shape) -> Resampling:
        """Describe the windows for an input of this spatial shape."""
        raise NotImplementedError

    def _start(self, x: Array) -> tuple[Array, Resampling]:
        """Return `x` as a batch, and its plan. Only the last is kept: sizes may never repeat."""
        if x.ndim != self.rank + 2:
            if x.ndim != self.rank + 1:
                axes = ", ".join(["L"] if self.rank == 1 else "DHW"[-self.rank :])
                raise ValueError(f"x must have shape (N, C, {axes}) or (C, {axes}), got {x.shape}")
            x = x[None]
        shape, plan = self.__dict__.get("last", (None, None))
        if shape != x.shape[2:]:
            shape = x.shape[2:]
            if not all(0 < size <= LONGEST_AXIS for size in shape):
                raise ValueError(f"x must have spatial sizes from 1 to {LONGEST_AXIS}, got {shape}")
            plan = self.plan(shape)
            self.__dict__["last"] = shape, plan
        return x, plan

    def _output(self, y: Array, x: Array) -> Array:
        return y[0] if y.ndim > x.ndim else y

    def run(self, x: Array) -> Array:
        x = floats(x)
        batch, plan = self._start(x)
        return self._output(plan.forward(batch, False, self.relu)[0], x)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        x = floats(x)
        batch, plan = self._start(x)
        y, winners = plan.forward(batch, True, self.relu)
        return self._output(seal(y), x), (plan, winners, is_channels_last(batch), x.shape, y.shape)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        plan, winners, channels_last, x_shape, y_shape = saved
        return [plan.backward(dy.reshape(y_shape), winners, channels_last).reshape(x_shape)]


class Pool(Resample):
    """Windows that slide, as in PyTorch's pooling layers."""

    kernel: Shape = ()
    stride: Shape = ()
    padding: Shape = ()
    dilation: Shape = ()
    ceil_mode: bool = False
    count_padding: bool = False
    divisor: int = 0

    def spans(self) -> Shape:
        """Return the cells from each window's first to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def _size(self, axis: int, n: Any) -> Any:
        stride, pad = self.stride[axis], self.padding[axis]
        last = (n + 2 * pad - self.spans()[axis] + (stride - 1) * self.ceil_mode) // stride
        return np.minimum(last, (n + pad - 1) // stride) + 1  # No window starts in the padding.

    def output_size(self, shape: Shape) -> Shape:
        """Return the output's spatial shape."""
        sizes = tuple(int(self._size(axis, n)) for axis, n in enumerate(shape))
        if min(sizes) < 1:
            raise ValueError(
                f"x has spatial shape {shape}, which is too small for windows of {self.spans()}"
            )
        return sizes

    def plan(self, shape: Shape) -> Resampling:
        return Resampling(
            "sliding",
            shape,
            self.output_size(shape),
            kernel=self.kernel,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            maximum=self.maximum,
            count_padding=self.count_padding,
            divisor=self.divisor,
        )

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), dict.fromkeys(range(-self.rank, 0), WINDOWED))]

    def window(self, axis: int, shape: Shape) -> Window:
        axis -= len(shape)
        passes_end = self.ceil_mode or self.padding[axis] > 0
        counts_zeros = self.count_padding and not self.ceil_mode
        return Window(
            lambda n: self._size(axis, n),
            passes_end,
            neutral=-math.inf if self.maximum else 0 if counts_zeros else None,
            sliding=None if passes_end else Sliding(self, self.spans()[axis], self.stride[axis]),
        )


def pool(
    rank: int,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    count_include_pad: bool | None = None,
    divisor_override: int | None = None,
) -> Pool:
    """Check the options of a pooling: an average if it has `count_include_pad`, else a maximum."""
    op = Pool(
        rank,
        maximum=count_include_pad is None,
        kernel=per_axis(kernel_size, "kernel_size", rank),
        stride=per_axis(kernel_size if stride is None else stride, "stride", rank),
        padding=per_axis(padding, "padding", rank, minimum=0),
        dilation=per_axis(dilation, "dilation", rank),
        ceil_mode=flag(ceil_mode, "ceil_mode"),
        count_padding=bool(count_include_pad),
        divisor=0 if divisor_override is None else integer(divisor_override, "divisor_override"),
    )
    spans = op.spans()
    if max(*spans, *op.stride, *op.dilation) > LONGEST_AXIS:
        raise ValueError(
            f"windows and strides must be at most {LONGEST_AXIS}, got {spans} and {op.stride}"
        )
    if any(2 * pad > span for pad, span in zip(op.padding, spans, strict=True)):
        raise ValueError(f"padding must be at most half of the window {spans}, got {padding}")
    return op


class AdaptivePool(Resample):
    """As many windows on each axis as `sizes` says; None leaves an axis as it is."""

    sizes: tuple[int | None, ...] = ()
    drops_space: bool = False  # Whether the output loses its spatial axes, which have one cell.

    def output_size(self, shape: Shape) -> Shape:
        """Return the output's spatial shape."""
        return tuple(size or n for size, n in zip(self.sizes, shape, strict=True))

    def plan(self, shape: Shape) -> Resampling:
        return Resampling("adaptive", shape, self.output_size(shape), maximum=self.maximum)

    def _output(self, y: Array, x: Array) -> Array:
        pooled = y.reshape(y.shape[:2]) if self.drops_space else y
        return pooled[0] if y.ndim > x.ndim else pooled

    def axes(self, shape: Shape) -> Axes:
        whole = Reduced(-math.inf) if self.maximum else Reduced(0, average=True)
        if self.drops_space:
            return [dropping(len(shape), range(len(shape) - self.rank, len(shape)), whole)]
        roles: dict[int, Role] = {
            axis: whole if size == 1 else WINDOWED
            for axis, size in enumerate(self.sizes, -self.rank)
        }
        return [keeping(len(shape), roles)]

    def window(self, axis: int, shape: Shape) -> Window:
        if self.sizes[axis - len(shape)]:
            return Window(None)
        return Window(lambda n: n, passes_end=False, sliding=Sliding(self, 1))


def adaptive_pool(rank: int, output_size: Any, maximum: bool) -> AdaptivePool:
    """Check the size of an adaptive pooling."""
    free = []  # The axes that keep their size.
    if isinstance(output_size, (tuple, list)):
        free = [axis for axis, size in enumerate(output_size) if size is None]
        output_size = [1 if size is None else size for size in output_size]
    sizes = per_axis(output_size, "output_size", rank)
    if max(sizes) > LONGEST_AXIS:
        raise ValueError(f"output_size must be at most {LONGEST_AXIS}, got {sizes}")
    return AdaptivePool(
        rank, maximum, sizes=tuple(None if axis in free else n for axis, n in enumerate(sizes))
    )
