"""PReLU and GLU, from the kernels that other layers have."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.axes import MIXED, Axes, Mixed, Shape, keeping
from cfund._core.op import Gradients, Needs, Op, kept
from cfund._native import empty_like, retain, seal
from cfund._ops.floats import floats
from cfund._ops.indexing import along
from cfund._ops.mapping import Equations

_PRELU = Equations("x w", "y", "y = leak x w")
_PRELU_GRADIENTS = Equations(
    *("x w dy", "dx dw", "o = 0", "up = less o x", "low = multiply dy w", "dx = where up dy low"),
    *("below = where up o x", "dw = multiply below dy"),
)
_GLU = Equations("a b", "y", "gate = sigmoid b", "y = multiply a gate")
_GLU_GRADIENTS = Equations(
    *("a b dy", "da db", "gate = sigmoid b", "da = multiply dy gate", "y = multiply a gate"),
    # Not by sigmoid_backward, whose slope has a floor that a huge `a` would magnify.
    *("closed = subtract dy da", "db = multiply closed y"),
)


def _along_channels(weight: Array, x: Array) -> Array:
    return weight.reshape([weight.size if axis == 1 else 1 for axis in range(x.ndim)])


class PReLU(Op):
    """``max(x, 0) + weight * min(x, 0)``, with one weight or one for each cell of axis 1."""

    def run(self, x: Array, weight: Array) -> Array:
        if weight.size == 1:
            return _native.activate(x, ("leaky_relu", weight.item()))
        y = empty_like(x)
        _PRELU.run((x, _along_channels(weight, x)), (y,))
        return y

    def record(self, needs: Needs, x: Array, weight: Array) -> tuple[Array, Any]:
        return seal(self.run(x, weight)), (retain(x), kept(weight))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        x, weight = saved
        dx, dweight = empty_like(x), np.empty(weight.shape, weight.dtype)
        given = x, _along_channels(weight, x), dy
        _PRELU_GRADIENTS.run(given, (dx, _along_channels(dweight, x)))
        return dx, dweight

    def axes(self, shape: Shape, weight: Shape) -> Axes:
        return [keeping(len(shape), {} if weight in ((), (1,)) else {1: MIXED})]


class GLU(Op):
    """``a * sigmoid(b)``, for the two halves of an axis."""

    axis: int

    def run(self, x: Array) -> Array:
        halves = self._halves(floats(x))
        _GLU.run(halves, (y := empty_like(halves[0]),))
        return y

    def _halves(self, x: Array) -> tuple[Array, Array]:
        half = x.shape[self.axis] // 2
        return x[along(self.axis, slice(half))], x[along(self.axis, slice(half, None))]

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        x = retain(floats(x))
        return seal(self.run(x)), x

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        _GLU_GRADIENTS.run((*self._halves(saved), dy), self._halves(dx := empty_like(saved)))
        return [dx]

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), {self.axis: Mixed("halve")})]
