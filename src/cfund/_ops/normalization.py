"""Batch and layer normalisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cfund import _native
from cfund._checks import FLOAT64, Array, integer
from cfund._core.axes import MEASURED, MIXED, Axes, Role, Shape, keeping
from cfund._core.op import Gradients, Memo, Needs, Op, kept
from cfund._errors import NonFiniteError
from cfund._native import retain, seal
from cfund._ops.activations import Activate
from cfund._ops.floats import floats

_LAYOUTS = {2: "(N, C)", 3: "(N, C, L)", 4: "(N, C, H, W)", 5: "(N, C, D, H, W)"}


def scale_and_shift(
    eps: float, weight: Array | None, bias: Array | None, mean: Array, variance: Array
) -> tuple[Array, Array]:
    """Return (a, b) in float64, such that normalising with these statistics is ``a * x + b``."""
    scale = (1 if weight is None else weight) / np.sqrt(variance.astype(FLOAT64) + eps)
    return scale, (0 if bias is None else bias) - mean * scale


def _in_float64(*arrays: Array) -> list[Array]:
    return [array.astype(FLOAT64) for array in arrays]


class BatchNorm(Op):
    """Normalises each channel of ``x, lengths, weight, bias, mean, variance, batches``.

    The last three are the running statistics, or None. With `updates`, their new values are
    further outputs. `lengths` count cells of axis 2. The arrays after those must be sealed.
    """

    for_sequences: ClassVar[bool] = True
    channels: int
    ranks: tuple[int, ...]  # The numbers of axes that `x` may have.
    dtype: np.dtype[Any]
    eps: float
    momentum: float | None
    measures: bool  # Whether it takes the statistics of `x`, and not the running ones.
    tracks: bool  # Whether training `updates`.
    memo: Memo
    updates: bool = False
    activation: Activate | None = None
    adds: bool = False  # As in `Conv`.
    sample_groups: int = 0  # In a compiled model: each sample measures so many groups of channels.

    def in_training(self, draw_key: Callable[[], int]) -> Op:
        return self._measuring

    @functools.cached_property
    def _measuring(self) -> Op:
        return self.replace(measures=True, updates=self.tracks)

    def _checked(self, x: Array) -> Array:
        x = floats(x, self.dtype)
        if x.ndim not in self.ranks or x.shape[1] != self.channels:
            shapes = " or ".join(map(_LAYOUTS.__getitem__, self.ranks))
            shapes = shapes.replace("C", str(self.channels))
            raise ValueError(f"x must have shape {shapes}, got {x.shape}")
        return x

    def _start(
        self, x: Array, lengths: Array | None, weight: Any, bias: Any, running: tuple[Any, ...]
    ) -> _native.BatchNormalization:
        mean = variance = None
        if self.measures:
            lengths = None if lengths is None else lengths * math.prod(x.shape[3:])
            if (x.size // self.channels if lengths is None else lengths.sum()) == 1:
                raise ValueError(
                    "x must have more than one value in each channel to measure their variance, "
                    f"got shape {x.shape}; use a larger batch, or freeze the layer"
                )
        else:
            mean, variance = self.memo.get(_in_float64, running[:2])
        return _native.BatchNormalization(
            x, weight, bias, self.eps, mean, variance, lengths, self._activation
        )

    @property
    def _activation(self) -> tuple[str, float] | None:
        return self.activation.kernel if self.activation else None

    def too_spread(self, channel: int) -> NonFiniteError:
        """Return the error for a channel whose statistics have overflowed."""
        return NonFiniteError(
            f"channel {channel} of a BatchNorm has too large a variance for {self.dtype}, "
            "perhaps from a value that stands for missing data"
        )

    def _forward(self, call: _native.BatchNormalization, running: tuple[Any, ...]) -> list[Array]:
        """Return y, and then any new running statistics."""
        y, updated, faulty = call.track(running if self.updates else None, self.momentum)
        if faulty is not None:
            raise self.too_spread(faulty)
        return [y, *map(seal, updated)]

    def run(self, x: Array, lengths: Any, weight: Any, bias: Any, *running: Any) -> Any:
        call = self._start(self._checked(x), lengths, weight, bias, running)
        y, *updated = self._forward(call, running)
        return (y, *updated) if updated else y

    def bind(self, lengths: Any, weight: Any, bias: Any, *running: Any) -> Callable[[Array], Any]:
        if self.measures:
            return super().bind(lengths, weight, bias, *running)
        options: Any = weight, bias, self.eps, *_in_float64(*running[:2]), None, self._activation
        return lambda x: _native.BatchNormalization(self._checked(x), *options).forward()

    def record(
        self, needs: Needs, x: Array, lengths: Any, weight: Any, bias: Any, *running: Any
    ) -> tuple[Any, Any]:
        call = self._start(retain(self._checked(x)), lengths, weight, bias, running)
        y, *updated = self._forward(call, running)
        return (seal(y), *updated) if updated else seal(y), call

    def vjp(self, dy: Any, saved: _native.BatchNormalization, needs: Needs) -> Gradients:
        dx, dweight, dbias = saved.backward(
            dy[0] if self.updates else dy, needs[0], needs[2] or needs[3]
        )
        return dx, None, dweight, dbias

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        roles: dict[int, Role] = dict.fromkeys(range(2, len(shape) * self.measures), MEASURED)
        if self.measures and len(shape) == 2:
            roles[0] = MIXED
        return [keeping(len(shape), roles | {1: MIXED})]


class LayerNorm(Op):
    """Normalises ``x, weight, bias`` over its last axes, which have `shape`."""

    shape: Shape
    dtype: np.dtype[Any] | None
    eps: float

    def run(self, x: Array, weight: Array | None, bias: Array | None) -> Array:
        x = floats(x, self.dtype)
        if x.shape[-len(self.shape) :] != self.shape:
            raise ValueError(f"x must have a shape that ends in {self.shape}, got {x.shape}")
        return _native.layer_norm(x, math.prod(self.shape), weight, bias, self.eps)

    def record(self, needs: Needs, x: Array, weight: Any, bias: Any) -> tuple[Array, Any]:
        x = retain(floats(x, self.dtype))
        return seal(self.run(x, weight, bias)), (x, kept(weight))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        x, weight = saved
        dx, *others = _native.layer_norm_backward(
            dy, x, math.prod(self.shape), weight, self.eps, needs[1] or needs[2]
        )
        return dx, *[None if flat is None else flat.reshape(self.shape) for flat in others]

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return [keeping(len(shape), dict.fromkeys(range(-len(self.shape), 0), MIXED))]

    def is_singular(self) -> bool:
        return self.eps == 0


def trailing_shape(sizes: Any) -> Shape:
    """Check a ``normalized_shape``."""
    sizes = sizes if isinstance(sizes, (tuple, list)) and sizes else [sizes]
    return tuple(integer(size, "normalized_shape") for size in sizes)
