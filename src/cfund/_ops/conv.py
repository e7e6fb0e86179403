"""Convolution, its transpose and the linear layer: a weight and a bias, run through a `Filter`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cfund._checks import Array
from cfund._convolution import ConvOptions, Filter
from cfund._core.axes import MIXED, WINDOWED, Axes, Role, Shape, Sliding, Window, keeping
from cfund._core.op import Gradients, Memo, Needs, Op, kept
from cfund._native import retain, seal
from cfund._ops.activations import Activate
from cfund._ops.floats import floats
from cfund._ops.normalization import scale_and_shift


class Conv(Op):
    """``activation(norm(conv(x, weight, bias)))``, in the weight's dtype.

    With `norm_eps`, the operands of a `BatchNorm` follow the bias. It is folded into the weights,
    so that then only `x` has a gradient.

    Only a compiled graph has the rest. With `scales`, the next operands are a scale and a shift by
    channel, for the activation's output. With `adds`, the last operand is added before the
    activation; or with `adds_last` too, after everything.
    """

    for_sequences: ClassVar[bool] = True
    options: ConvOptions
    memo: Memo | None = None  # For packed weights, if these will always be sealed.
    activation: Activate | None = None
    norm_eps: float | None = None
    adds: bool = False
    adds_last: bool = False
    scales: bool = False
    channels_last: bool | None = None  # The output's layout. None follows the input.

    def replace(self, **changes: Any) -> Any:
        return super().replace(memo=self.memo and Memo(), **changes)

    @functools.cached_property
    def unfolded(self) -> Conv:
        """The same operation, for weights that have been folded already."""
        return self.replace(norm_eps=None)  # type: ignore[no-any-return]

    def _make_filter(self, weight: Array, bias: Array | None, *norm: Any) -> Filter:
        if self.norm_eps is not None:
            weight, bias = folded(self.options, self.norm_eps, weight, bias, *norm)
        return Filter(weight, bias, self.options, getattr(self.activation, "kernel", None))

    def _filter(self, weights: tuple[Any, ...]) -> Filter:
        if self.memo is None:
            return self._make_filter(*weights)
        return self.memo.get(self._make_filter, weights)

    def run(self, x: Array, *weights: Any) -> Array:
        return self._filter(weights).forward(floats(x, weights[0].dtype), self.channels_last)

    def bind(self, *weights: Any) -> Callable[[Array], Array]:
        forward, dtype, layout = self._filter(weights).forward, weights[0].dtype, self.channels_last
        return lambda x: forward(floats(x, dtype), layout)

    def record(self, needs: Needs, x: Array, *weights: Any) -> tuple[Array, Any]:
        product = self._filter(tuple(map(kept, weights)) if self.memo is None else weights)
        x = floats(x, weights[0].dtype)
        padded = product.padded(x)
        if padded is None and (needs[1] or needs[2]):  # Otherwise only its shape and layout count.
            x = retain(x)
        y = seal(product.forward(x, self.channels_last, padded))
        return y, (product, x, padded, y if self.activation else None)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        product, x, padded, y = saved
        if self.activation:
            (dy,) = self.activation.vjp(dy, y, needs)
        gradients: Gradients = product.backward(dy, x, needs[0], needs[1] or needs[2], padded)
        return gradients

    def axes(self, shape: Shape, weight: Shape, *others: Shape) -> Axes:
        return _axes(self.options, len(shape), weight[2:])

    def window(self, axis: int, shape: Shape, weight: Shape, *others: Shape) -> Window:
        return self._window(axis - len(shape), weight[2:])

    @functools.cached_property
    def _window(self) -> Callable[[int, Shape], Window]:
        return functools.cache(functools.partial(_window, self.replace()))


def scaled_weight(options: ConvOptions, weight: Any, scale: Any) -> Any:
    """Return the weight that makes each output channel `scale` times as large."""
    if not options.transposed:
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1))
    groups = options.groups  # The axes become (groups, inputs, outputs, taps).
    grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    return (grouped * scale.reshape(groups, 1, -1, 1)).reshape(weight.shape)


def folded(
    options: ConvOptions, eps: float, weight: Array, bias: Array | None, *norm: Any
) -> tuple[Array, Array]:
    """Return a weight and a bias that also do the work of a BatchNorm with these operands."""
    scale, shift = scale_and_shift(eps, *norm[1:5])
    bias = shift if bias is None else bias * scale + shift
    return scaled_weight(options, weight, scale).astype(weight.dtype), bias.astype(weight.dtype)


@functools.lru_cache(maxsize=256)
def _axes(options: ConvOptions, ndim: int, kernel: Shape) -> Axes:
    windowed = () if options.is_pointwise(kernel) else range(-len(kernel), 0)
    roles: dict[int, Role] = dict.fromkeys(windowed, WINDOWED)
    return [keeping(ndim, roles | {-1 - len(kernel): MIXED})]


def _window(op: Conv, axis: int, kernel: Shape) -> Window:
    """Describe a spatial `axis`, which counts from the end."""
    options = op.options
    span, stride, mode = options.spans(kernel)[axis], options.stride[axis], options.padding_mode
    pads = list(options.pads(kernel, kernel))
    before, after = pads[axis]
    # With a stride, the cells that "same" puts before a sequence depend on its length.
    varies = options.padding == "same" and not options.transposed and max(options.stride) > 1
    wraps = mode in ("reflect", "circular") and before + after > 0  # Its start may need the end.

    def size(n: Any) -> Any:
        if options.transposed:
            return (n - 1) * stride + span - before - after + options.output_padding[axis]
        return -(-n // stride) if varies else (n + before + after - span) // stride + 1

    # Direct, as is the padded layer, so that no output's bits depend on later steps.
    pads[axis] = 0, after
    rest = op.replace(options=options._replace(padding=tuple(pads), method="direct"))
    sliding = Sliding(
        rest, span, stride, before, 0 if mode == "zeros" else None, options.transposed
    )
    return Window(
        size,
        passes_end=options.transposed or varies or wraps or after > 0,
        neutral=0 if mode == "zeros" else None,
        period=stride if varies else 1,
        sliding=None if varies or wraps else sliding,
    )


class Linear(Conv):
    """``x @ weight.T + bias`` over the last axis: a convolution with no spatial axes."""

    for_sequences: ClassVar[bool] = False

    def run(self, x: Array, *weights: Any) -> Array:
        return self.bind(*weights)(x)

    def bind(self, *weights: Any) -> Callable[[Array], Array]:
        forward, dtype = self._filter(weights).forward, weights[0].dtype
        outputs, inputs = weights[0].shape

        def run(x: Array) -> Array:
            x = floats(x, dtype)
            if x.ndim == 2 and x.shape[1] == inputs:
                return forward(x)
            return forward(_rows(x, inputs)).reshape(*x.shape[:-1], outputs)

        return run

    def record(self, needs: Needs, x: Array, *weights: Any) -> tuple[Array, Any]:
        outputs, inputs = weights[0].shape
        if type(x) is np.ndarray and x.ndim == 2 and x.shape[1] == inputs:
            return Conv.record(self, needs, x, *weights)
        x = floats(x, weights[0].dtype)
        rows = _rows(x, inputs)
        rows = rows if np.may_share_memory(rows, x) else seal(rows)
        y, saved = Conv.record(self, needs, rows, *weights)
        return y.reshape(*x.shape[:-1], outputs), saved

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        if dy.ndim == 2:
            return Conv.vjp(self, dy, saved, needs)
        dx, *others = Conv.vjp(self, dy.reshape(-1, dy.shape[-1]), saved, needs)
        return None if dx is None else dx.reshape(*dy.shape[:-1], dx.shape[1]), *others

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return [keeping(len(shape), {-1: MIXED})]


def _rows(x: Array, inputs: int) -> Array:
    if x.ndim == 0 or x.shape[-1] != inputs:
        raise ValueError(f"x must have shape (..., {inputs}), got {x.shape}")
    return x if x.ndim == 2 else x.reshape(-1, inputs)
