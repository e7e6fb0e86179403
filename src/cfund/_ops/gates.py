"""PReLU, Mish and GLU, each a few passes of the kernels that other layers have."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.axes import MIXED, Axes, Mixed, Shape, keeping
from cfund._core.op import Gradients, Needs, Op, kept
from cfund._native import empty_like, retain, seal
from cfund._ops.activations import RELU, SIGMOID, Activate
from cfund._ops.elementwise import Unary
from cfund._ops.floats import floats
from cfund._ops.record_norms import scaling

_SOFTPLUS, _TANH = Activate(("softplus", 1.0)), Activate(("tanh", 0.0))
_SATURATED = 1000  # Beyond this on either side, Mish's gate is exactly 0 or 1.


def _lower_branch(x: Array, weights: Array) -> _native.BatchNormalization:
    """Set up ``weights * min(x, 0)``, as ``-weights * relu(-x)``."""
    return scaling(scaling(x, np.full_like(weights, -1), None, relu=True).forward(), -weights, None)


class PReLU(Op):
    """``max(x, 0) + weight * min(x, 0)``, with one weight or one for each cell of axis 1."""

    def run(self, x: Array, weight: Array) -> Array:
        if weight.size == 1:
            return _native.activate(x, ("leaky_relu", weight.item()))
        return _native.add(RELU.run(x), _lower_branch(x, weight).forward())

    def record(self, needs: Needs, x: Array, weight: Array) -> tuple[Array, Any]:
        return seal(self.run(x, weight)), (retain(x), kept(weight))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        x, weight = saved
        # One weight is that of a single channel.
        as_channels = (None, None, ...) if x.ndim < 2 else (...,)
        weights = np.resize(weight, x[as_channels].shape[1])
        below = _lower_branch(x[as_channels], weights)
        dx, dweight, _ = below.backward(dy[as_channels], weight.size > 1, True)
        assert dweight is not None
        if dx is None:
            dx = _native.activate_backward(dy, x, ("leaky_relu", weight.item()))
            return dx, -dweight.sum().reshape(weight.shape)
        # So far it is -weight * dy, which gives way to dy where x is positive.
        dx = np.subtract(_native.activate_backward(dx, x, RELU.kernel), dx, out=dx)
        return _native.add(dx, _native.activate_backward(dy, x, RELU.kernel)), -dweight

    def axes(self, shape: Shape, weight: Shape) -> Axes:
        return [keeping(len(shape), {} if weight in ((), (1,)) else {1: MIXED})]


class Mish(Unary):
    """``x * tanh(softplus(x))``."""

    def _times(self, x: Array, gate: Array) -> Array:
        y = np.clip(x, -_SATURATED, np.inf, out=empty_like(x))  # Infinity times 0 would be NaN.
        y *= gate
        return y

    def run(self, x: Array) -> Array:
        x = floats(x)
        return self._times(x, _TANH.run(_SOFTPLUS.run(x)))

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        x = retain(floats(x))
        gate = _TANH.run(_SOFTPLUS.run(x))
        return seal(self._times(x, gate)), (x, gate)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        x, gate = saved
        (slope,) = _TANH.vjp(np.clip(x, -_SATURATED, _SATURATED, out=empty_like(x)), gate, needs)
        (slope,) = _SOFTPLUS.vjp(slope, x, needs)
        slope += gate
        slope *= dy
        return [slope]


class GLU(Op):
    """``a * sigmoid(b)``, for the two halves of an axis."""

    axis: int

    def run(self, x: Array) -> Array:
        values, gates = np.split(x, 2, self.axis)
        y = SIGMOID.run(gates)
        y *= values
        return y

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        values, gates = np.split(x, 2, self.axis)
        gates = SIGMOID.run(gates)
        y = seal(np.multiply(values, gates, out=empty_like(gates)))
        return y, (y, gates, x.shape)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        y, gates, shape = saved
        dx = np.empty_like(y, shape=shape)
        dvalues, dgates = np.split(dx, 2, self.axis)
        np.multiply(dy, gates, out=dvalues)
        np.multiply(dy - dvalues, y, out=dgates)  # dy * a * s * (1 - s)
        return [dx]

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), {self.axis: Mixed("halve")})]
