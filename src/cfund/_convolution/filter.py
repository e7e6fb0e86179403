"""Weights bound to options: what the convolution functions and layers both run on."""

import functools
from typing import Any

import numpy as np

from cfund._checks import Array, as_dtype
from cfund._convolution import borders
from cfund._convolution.options import ConvOptions, Pads, Shape
from cfund._native import (
    FORWARD,
    TRANSPOSED,
    WEIGHT_GRADIENT,
    Kernel,
    empty,
    get_num_threads,
    is_channels_last,
    plan_conv,
    plan_map,
)

Layout = Shape | bool  # Strides in bytes; or no gaps, and whether channels are last.


@functools.lru_cache(maxsize=1024)
def plan_for(
    which: int,
    dtype: np.dtype[Any],
    x_shape: Shape,
    w_shape: Shape,
    options: ConvOptions,
    source: Layout,
    target: Layout,
    activation: tuple[str, float] | None,
    prepacked: bool,
    threads: int,
    addend: Shape | None = None,
    inference: bool = False,
    scales: bool = False,
    adds_last: bool = False,
    bfloat16: bool = False,
) -> Kernel:
    """Check the shapes, and plan one pass of a layer that pads with zeros."""
    shapes = (x_shape, options.output_shape(x_shape, w_shape))
    sizes, kernel = x_shape[2:], w_shape[2:]
    direct = options.is_direct(sizes, kernel) if which == FORWARD else options.method == "direct"
    if options.transposed:  # It is the input's gradient of a convolution from y to x.
        shapes = (shapes[1], shapes[0])
        which = {FORWARD: TRANSPOSED, TRANSPOSED: FORWARD}.get(which, which)
    return plan_conv(
        which,
        dtype,
        *shapes,
        source,
        target,
        kernel=kernel,
        stride=options.stride,
        dilation=options.dilation,
        pad=tuple(before for before, _ in options.pads(sizes, kernel)),
        groups=options.groups,
        activation=activation,
        direct=direct,
        prepacked=prepacked,
        inference=inference,
        addend=addend,
        scales=scales,
        adds_last=adds_last,
        bfloat16=bfloat16,
        threads=threads,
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
        self._packed: dict[int, Array] = {}
        self._is_used = False
        self._last: tuple[object, Kernel, Array] | None = None

    def padded(self, x: Array) -> Array | None:
        """Return a copy of `x` with its borders, for both passes to share; None for zeros."""
        options = self.options
        if options.padding_mode == "zeros":
            return None
        if x.ndim != self.weight.ndim:
            x = self._as_batch(x)
        pads = _unpadded(options, x.shape, self.weight.shape, FORWARD)[1]
        return borders.pad(x, pads, options.padding_mode)

    def forward(
        self, x: Array, channels_last: bool | None = None, padded: Array | None = None
    ) -> Array:
        """Return the activation of the convolution; by default in the layout of `x`."""
        call = (x.shape, x.strides, channels_last, get_num_threads())
        last = self._last
        if last is not None and last[0] == call:
            return last[1](x, self.weight, self.bias, last[2])  # type: ignore[no-any-return]
        if x.ndim != self.weight.ndim:
            return self.forward(self._as_batch(x), channels_last, padded)[0]  # type: ignore[no-any-return]

        target_last = is_channels_last(x) if channels_last is None else channels_last
        x, options, _ = self._pad(x, FORWARD, padded)
        # In training, weights serve one call. So a packed copy is kept only from the second on.
        keep, self._is_used = self._is_used, True
        kernel = self._plan(FORWARD, x.shape, options, x.strides, target_last, keep)
        packed = None
        if keep:
            packed = self._packed.get(kernel.packing)
            if packed is None:
                packed = self._packed[kernel.packing] = kernel.packer()(self.weight, self.bias)
            if options is self.options:
                self._last = (call, kernel, packed)
        y: Array = kernel(x, self.weight, self.bias, packed)
        return y

    def backward(
        self,
        dy: Array,
        x: Array,
        need_dx: bool = True,
        need_dw: bool = True,
        padded: Array | None = None,
    ) -> tuple[Array | None, Array | None, Array | None]:
        """Return dx, dw and dbias, from the gradient before the activation."""
        unbatched = x.ndim != self.weight.ndim
        if unbatched:
            x = self._as_batch(x)
        expected = _output_shape(self.options, x.shape, self.weight.shape)[unbatched:]
        if dy.shape != expected:
            raise ValueError(f"dy must have the output's shape {expected}, got {dy.shape}")
        dy = as_dtype(dy[None] if unbatched else dy, x.dtype)

        padded, options, pads = self._pad(x, TRANSPOSED, padded)
        dx = dw = dbias = None
        if need_dw and options.transposed:
            kernel = self._plan(WEIGHT_GRADIENT, x.shape, options, dy.strides, x.strides)
            dw, dbias = _without_bias(kernel, dy, x), _channel_sums(dy)
        elif need_dw:
            kernel = self._plan(WEIGHT_GRADIENT, padded.shape, options, padded.strides, dy.strides)
            dw, dbias = kernel(padded, dy)
        if need_dx:
            kernel = self._plan(TRANSPOSED, padded.shape, options, dy.strides, is_channels_last(x))
            dx = kernel(dy, self.weight, None, None)
            if pads is not None:
                dx = borders.fold(dx, x.shape[2:], pads, self.options.padding_mode)
            if unbatched:
                dx = dx[0]
        return dx, dw, dbias

    def _as_batch(self, x: Array) -> Array:
        rank = self.weight.ndim - 2
        if x.ndim != rank + 1:
            axes = ", ".join(["C", *(["L"] if rank == 1 else "DHW"[3 - rank :])])
            raise ValueError(
                f"x must have shape (N, {axes}) or ({axes}) for weights of shape "
                f"{self.weight.shape}, got {x.shape}"
            )
        return x[None]

    def _pad(
        self, x: Array, which: int, padded: Array | None
    ) -> tuple[Array, ConvOptions, Pads | None]:
        """Return what the kernels read, their options, and any padding that is already in it."""
        padded = self.padded(x) if padded is None else padded
        if padded is None:
            return x, self.options, None
        return padded, *_unpadded(self.options, x.shape, self.weight.shape, which)

    def _plan(
        self,
        which: int,
        x_shape: Shape,
        options: ConvOptions,
        source: Layout,
        target: Layout,
        prepacked: bool = False,
    ) -> Kernel:
        w, threads = self.weight, get_num_threads()
        activation = self.activation if which == FORWARD else None
        return plan_for(
            which,
            w.dtype,
            x_shape,
            w.shape,
            options,
            source,
            target,
            activation,
            prepacked,
            threads,
        )


def _without_bias(weight_gradient: Kernel, x: Array, dy: Array) -> Array:
    dw = empty(*weight_gradient.outputs[0])
    weight_gradient.run(x, dy, dw, None)
    return dw


_output_shape = functools.lru_cache(maxsize=256)(ConvOptions.output_shape)


@functools.lru_cache(maxsize=256)
def _unpadded(
    options: ConvOptions, x_shape: Shape, w_shape: Shape, which: int
) -> tuple[ConvOptions, Pads]:
    options.output_shape(x_shape, w_shape)  # It checks the shapes.
    return options.unpadded(x_shape[2:], w_shape[2:], which == FORWARD)


def _channel_sums(dy: Array) -> Array:
    """Sum over all axes but 1."""
    if not dy.size:
        return np.zeros(dy.shape[1], dy.dtype)
    sums = empty(dy.shape[1:2], dy.dtype)
    _plan_channel_sums(dy.dtype, dy.shape, dy.strides, get_num_threads()).run(dy, sums)
    return sums


@functools.lru_cache(maxsize=256)
def _plan_channel_sums(dtype: np.dtype[Any], shape: Shape, strides: Shape, threads: int) -> Kernel:
    source = [stride // dtype.itemsize for stride in strides]
    target = [int(axis == 1) for axis in range(len(shape))]
    return plan_map(dtype, shape, [source], [], [(0, target)], threads)
