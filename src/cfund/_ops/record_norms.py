"""The parts of the normalisations that measure each record by itself."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.axes import MIXED, WINDOWED, Axes, Role, Shape, Window, keeping
from cfund._core.op import Gradients, Needs, Op, kept
from cfund._native import retain, seal

_LARGE_PLANE = 16  # Cells that outweigh the work on their channel.


def has_large_planes(shape: Shape) -> bool:
    """Tell whether a group norm is better taken channel by channel than group by group."""
    return math.prod(shape[2:]) >= _LARGE_PLANE and 0 not in shape


class ByChannel(Op):
    """``x * weight + bias`` along axis 1, where either may be None."""

    def _start(self, x: Array, weight: Any, bias: Any) -> _native.BatchNormalization:
        """Set up a batch norm whose statistics change nothing."""
        mean, variance = np.zeros(x.shape[1]), np.ones(x.shape[1])
        return _native.BatchNormalization(x, weight, bias, 0, mean, variance)

    def run(self, x: Array, weight: Any, bias: Any) -> Array:
        return self._start(x, weight, bias).forward()

    def record(self, needs: Needs, x: Array, weight: Any, bias: Any) -> tuple[Array, Any]:
        call = self._start(retain(x), kept(weight), kept(bias))
        return seal(call.forward()), call

    def vjp(self, dy: Array, saved: _native.BatchNormalization, needs: Needs) -> Gradients:
        return saved.backward(dy, needs[0], needs[1] or needs[2])

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return [keeping(len(shape), {1: MIXED})]


class Standardize(Op):
    """Gives each of the `groups` of channels of each record a mean of 0 and a variance of 1."""

    groups: int
    eps: float

    def _columns(self, x: Array) -> int:
        return max(math.prod(x.shape[1:]) // self.groups, 1)

    def run(self, x: Array) -> Array:
        return _native.layer_norm(x, self._columns(x), None, None, self.eps)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Array]:
        x = retain(x)
        return seal(self.run(x)), x

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return _native.layer_norm_backward(dy, saved, self._columns(dy), None, self.eps, False)[:1]

    def axes(self, shape: Shape) -> Axes:
        roles: dict[int, Role] = dict.fromkeys(range(2, len(shape)), WINDOWED)
        return [keeping(len(shape), roles | {1: MIXED})]

    def window(self, axis: int, shape: Shape) -> Window:
        return Window(lambda size: size)

    def is_singular(self) -> bool:
        return self.eps == 0


class GroupNorm(ByChannel):
    """`Standardize` and then `ByChannel`, in one kernel. In float64 its variance could overflow."""

    of: Standardize

    def _start(self, x: Array, weight: Any, bias: Any) -> _native.BatchNormalization:
        groups = self.of.groups
        return _native.BatchNormalization(x, weight, bias, self.of.eps, sample_groups=groups)

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return self.of.axes(shape)

    def window(self, axis: int, shape: Shape, *others: Shape) -> Window:
        return self.of.window(axis, shape)


class RMSNorm(Op):
    """``x / sqrt(mean(x²) + eps) * weight``, over the last axes, which have `shape`."""

    shape: Shape
    eps: float

    def run(self, x: Array, weight: Array | None) -> Array:
        return _native.layer_norm(x, math.prod(self.shape), weight, None, self.eps, True)

    def record(self, needs: Needs, x: Array, weight: Array | None) -> tuple[Array, Any]:
        x = retain(x)
        return seal(self.run(x, weight)), (x, kept(weight))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        x, weight = saved
        dx, dweight, _ = _native.layer_norm_backward(
            dy, x, math.prod(self.shape), weight, self.eps, needs[1], True
        )
        return dx, None if dweight is None else dweight.reshape(self.shape)

    def axes(self, shape: Shape, weight: Shape) -> Axes:
        return [keeping(len(shape), dict.fromkeys(range(-len(self.shape), 0), MIXED))]

    def is_singular(self) -> bool:
        return self.eps == 0
