"""What `Linear` and the convolutions share: a weight and a bias, run through a `Filter`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cfund._cfund_core import retain, seal
from cfund._checks import Array, Seed, flag, float_dtype, generator
from cfund._convolution import ConvOptions, Filter
from cfund.nn._layer import Backward, Grads, Layer, Mode

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

ScaleAndShift = tuple[Array, Array]


class FilterLayer(Layer):
    """A layer that can take the BatchNorm and the activation after it into its own pass."""

    _rank: ClassVar[int]  # The number of spatial axes.
    weight: Array
    bias: Array | None

    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        bias: bool,
        options: ConvOptions,
        dtype: DTypeLike,
        rng: Seed,
    ) -> None:
        self.dtype = float_dtype(dtype)
        self._options = options
        self._outputs = outputs
        source = generator(rng)
        bound = 1 / math.sqrt(math.prod(shape[1:]))  # PyTorch's, for transposed layers too.
        self.weight = source.uniform(-bound, bound, shape).astype(self.dtype)
        self.bias = None
        if flag(bias, "bias"):
            self.bias = source.uniform(-bound, bound, outputs).astype(self.dtype)

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        return (self._outputs,) if name == "bias" else super()._shape_of(name)

    def _filter(
        self,
        activation: Layer | None = None,
        norm: Layer | None = None,
        options: ConvOptions | None = None,
    ) -> Filter:
        """Return the filter for ``activation(norm(layer(x)))``, perhaps with other `options`."""
        kernel = None if activation is None else activation._activation()
        fold = None if norm is None else norm._scale_and_shift(self._rank)
        key = (kernel, norm is None, options)
        cache = self._cache
        entry: tuple[Filter, ScaleAndShift | None] | None = cache.get(key)
        if entry is None or entry[1] is not fold:
            weight, bias = self._arrays["weight"], self._arrays.get("bias")
            if fold is not None:
                weight, bias = self._folded(weight, bias, *fold)
            entry = cache[key] = Filter(weight, bias, options or self._options, kernel), fold
        return entry[0]

    def _folded(
        self, weight: Array, bias: Array | None, scale: Array, shift: Array
    ) -> tuple[Array, Array]:
        groups = self._options.groups
        if self._options.transposed:  # (groups, inputs, outputs, taps)
            grouped = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
            scaled = grouped * scale.reshape(groups, 1, -1, 1)
        else:
            scaled = weight.reshape(len(weight), -1) * scale[:, None]
        bias = shift if bias is None else bias * scale + shift
        return scaled.reshape(weight.shape).astype(weight.dtype), bias.astype(weight.dtype)

    def _infer(
        self,
        x: Array,
        activation: Layer | None = None,
        norm: Layer | None = None,
        channels_last: bool | None = None,
        options: ConvOptions | None = None,
    ) -> Array:
        return self._filter(activation, norm, options).forward(x, channels_last)

    def _vjp(
        self,
        x: Array,
        mode: Mode,
        activation: Layer | None = None,
        norm: Layer | None = None,
        channels_last: bool | None = None,
        options: ConvOptions | None = None,
    ) -> tuple[Array, Backward]:
        product = self._filter(activation, norm, options)
        if mode.need_dw:  # Otherwise `backward` reads only its shape and layout.
            x = retain(x)
        y = seal(product.forward(x, channels_last))
        through_activation = None if activation is None else activation._backward_from_output()
        saved = y if through_activation else None

        def backward(dy: Array) -> tuple[Array | None, Grads]:
            if through_activation is not None and saved is not None:
                dy = through_activation(dy, saved)
            dx, dweight, dbias = product.backward(dy, x, mode.need_dx, mode.need_dw)
            grads = {} if dweight is None else {"weight": dweight}
            if dbias is not None and product.bias is not None:
                grads["bias"] = dbias
            return dx, grads

        return y, backward

    def _common_repr(self) -> list[str]:
        return ["bias=False"] * ("bias" not in self._arrays) + (
            [] if self.dtype == np.float32 else [f"dtype={self.dtype}"]
        )
