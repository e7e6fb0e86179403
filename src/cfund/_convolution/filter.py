"""Weights bound to options: what the convolution functions and layers both run on."""

import functools
from typing import cast

import numpy as np

from cfund._checks import Array, as_dtype
from cfund._convolution import borders
from cfund._convolution.options import ConvOptions, Pads, Shape, conv_options
from cfund._native import (
    FORWARD,
    TRANSPOSED,
    WEIGHT_GRADIENT,
    Plan,
    Weights,
    get_num_threads,
    is_channels_last,
)

# For so few rows, packing so many weights of a linear layer costs more than multiplying by them.
_FEW_ROWS, _MANY_WEIGHTS = 32, 2**15


@functools.lru_cache(maxsize=1024)
def plan_for(
    which: int,
    itemsize: int,
    x_shape: Shape,
    w_shape: Shape,
    options: ConvOptions,
    source_channels_last: bool,
    target_channels_last: bool,
    prepacked: bool,
    threads: int,
) -> Plan:
    """Check the shapes, and plan one pass. A plan holds the thread count, so that is in the key."""
    shapes = (x_shape, options.output_shape(x_shape, w_shape))
    sizes, kernel = x_shape[2:], w_shape[2:]
    direct = options.method == "direct" or (which == FORWARD and options.is_causal(sizes, kernel))
    if options.transposed:  # It is the input's gradient of a convolution from y to x.
        shapes = (shapes[1], shapes[0])
        which = {FORWARD: TRANSPOSED, TRANSPOSED: FORWARD}.get(which, which)
    return Plan(
        which,
        itemsize == 4,
        *shapes,
        kernel,
        options.stride,
        options.dilation,
        tuple(before for before, _ in options.pads(sizes, kernel)),
        options.groups,
        direct,
        source_channels_last,
        target_channels_last,
        prepacked,
    )


class Filter:
    """Weights that nobody will change, with their packed copies. Threads may share one.

    Arrays given to its methods must be aligned and have the weights' dtype. With no spatial axes
    it is the product of a linear layer.
    """

    __slots__ = ("_is_used", "_last", "_packed", "activation", "bias", "options", "weight")

    def __init__(
        self,
        weight: Array,
        bias: Array | None,
        options: ConvOptions,
        activation: tuple[str, float] | None = None,
    ) -> None:
        self.weight = np.ascontiguousarray(weight)
        self.bias = None if bias is None else np.ascontiguousarray(bias)
        self.options = options
        self.activation = activation
        self._packed: dict[object, Weights] = {}
        self._is_used = False
        self._last: tuple[object, Plan, Weights] | None = None

    def forward(self, x: Array, channels_last: bool | None = None) -> Array:
        """Return the activation of the convolution; by default in the layout of `x`."""
        call = (x.shape, x.strides, channels_last, get_num_threads())
        last = self._last
        if last is not None and last[0] == call:
            return last[1].run(x, last[2])
        if x.ndim != self.weight.ndim:
            return self.forward(self._as_batch(x), channels_last)[0]  # type: ignore[no-any-return]

        source_last = is_channels_last(x)
        target_last = source_last if channels_last is None else channels_last
        options = self.options
        if options.padding_mode != "zeros":
            x, options, _ = self._pad(x, FORWARD)
        # In training, weights serve one call. So a packed copy is kept only from the second on.
        keep, self._is_used = self._is_used, True
        plan = self._plan(FORWARD, x.shape, options, source_last, target_last, keep)
        weights = self._packed.get(plan.packing)
        if weights is None:
            weights = plan.prepare(self.weight, self.bias, self.activation)
        if keep:
            self._packed[plan.packing] = weights
            if options is self.options:
                self._last = (call, plan, weights)
        return plan.run(x, weights)

    def backward(
        self, dy: Array, x: Array, need_dx: bool = True, need_dw: bool = True
    ) -> tuple[Array | None, Array | None, Array | None]:
        """Return dx, dw and dbias, from the gradient before the activation."""
        unbatched = x.ndim != self.weight.ndim
        if unbatched:
            x = self._as_batch(x)
        expected = _output_shape(self.options, x.shape, self.weight.shape)[unbatched:]
        if dy.shape != expected:
            raise ValueError(f"dy must have the output's shape {expected}, got {dy.shape}")
        dy = as_dtype(dy[None] if unbatched else dy, x.dtype)

        padded, options, pads = x, self.options, None
        if options.padding_mode != "zeros":
            padded, options, pads = self._pad(x, TRANSPOSED)
        dx = dw = dbias = None
        x_last, dy_last = is_channels_last(x), is_channels_last(dy)
        if need_dw and options.transposed:
            plan = self._plan(WEIGHT_GRADIENT, x.shape, options, dy_last, x_last)
            dw, dbias = plan.weight_gradient(dy, x, False)[0], _channel_sums(dy)
        elif need_dw:
            plan = self._plan(WEIGHT_GRADIENT, padded.shape, options, x_last, dy_last)
            dw, dbias = plan.weight_gradient(padded, dy, True)
        if (
            need_dx
            and x.ndim == 2
            and 0 < len(x) <= _FEW_ROWS
            and self.weight.size >= _MANY_WEIGHTS
        ):
            dx = self._rows_times_weight(dy)
        elif need_dx:
            plan = self._plan(TRANSPOSED, padded.shape, options, dy_last, x_last)
            dx = plan.run(dy, plan.prepare(self.weight, None, None))
            if pads is not None:
                dx = borders.fold(dx, x.shape[2:], pads, self.options.padding_mode)
            if unbatched:
                dx = dx[0]
        return dx, dw, dbias

    def _rows_times_weight(self, dy: Array) -> Array:
        """Return ``dy @ weight`` as a weight gradient, which reads the weight without packing."""
        w = self.weight
        shape, threads = (len(dy), w.shape[1]), get_num_threads()
        plan = plan_for(
            WEIGHT_GRADIENT, w.itemsize, w.shape, shape, self.options, False, False, False, threads
        )
        return plan.weight_gradient(w, dy.T, False)[0]

    def _as_batch(self, x: Array) -> Array:
        rank = self.weight.ndim - 2
        if x.ndim != rank + 1:
            axes = ", ".join(["C", *(["L"] if rank == 1 else "DHW"[3 - rank :])])
            raise ValueError(
                f"x must have shape (N, {axes}) or ({axes}) for weights of shape "
                f"{self.weight.shape}, got {x.shape}"
            )
        return x[None]

    def _pad(self, x: Array, which: int) -> tuple[Array, ConvOptions, Pads]:
        """Return `x` padded, the options for convolving that, and the padding."""
        options, sizes, kernel = self.options, x.shape[2:], self.weight.shape[2:]
        _output_shape(options, x.shape, self.weight.shape)
        pads = options.pads(sizes, kernel)
        causal = which == FORWARD and options.is_causal(sizes, kernel)
        unpadded = options._replace(
            padding=((0, 0),) * len(sizes),
            padding_mode="zeros",
            method="direct" if causal else options.method,
        )
        return borders.pad(x, pads, options.padding_mode), unpadded, pads

    def _plan(
        self,
        which: int,
        x_shape: Shape,
        options: ConvOptions,
        source_last: bool,
        target_last: bool,
        prepacked: bool = False,
    ) -> Plan:
        w, threads = self.weight, get_num_threads()
        return plan_for(
            which,
            w.itemsize,
            x_shape,
            w.shape,
            options,
            source_last,
            target_last,
            prepacked,
            threads,
        )


_output_shape = functools.lru_cache(maxsize=256)(ConvOptions.output_shape)


def _channel_sums(dy: Array) -> Array:
    """Sum over all axes but 1, as the weight gradient of a pointwise layer whose input is ones."""
    rank = dy.ndim - 2
    ones = np.broadcast_to(dy.dtype.type(1), (len(dy), 1, *dy.shape[2:]))
    pointwise = Filter(np.empty((dy.shape[1], 1, *(1,) * rank), dy.dtype), None, conv_options(rank))
    return cast(Array, pointwise.backward(dy, ones, need_dx=False)[1]).reshape(-1)
