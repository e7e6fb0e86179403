"""Activation functions and softmax, whose kernels are in C."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from cfund import _native
from cfund._checks import Array, any_axis, axis_index, one_of, real
from cfund._core.axes import Axes, Reduced, Shape, broadcasting, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._core.tape import add
from cfund._native import retain, seal
from cfund._ops.elementwise import Unary, summed_to
from cfund._ops.floats import floats

_LARGEST = float(np.finfo(np.float32).max)  # Of a parameter, which must fit either precision.
_SETTLED_BY_OUTPUT = ("relu", "relu6", "leaky_relu", "sigmoid", "tanh")
SOFTPLUS_THRESHOLD = 20.0  # The one that the kernel has.


class Activate(Unary):
    """The function that `kernel` names: a pair of a name in C's table, and a parameter."""

    kernel: tuple[str, float]

    @functools.cached_property
    def settled_by_output(self) -> bool:
        """Whether the output alone gives the slope, so that the input need not be kept."""
        return self.kernel[0] in _SETTLED_BY_OUTPUT and self.kernel[1] >= 0

    @functools.cached_property
    def after_sum(self) -> Op:
        """The operation that adds two arrays first."""
        return AddActivate(self.replace())

    def run(self, x: Array) -> Array:
        return _native.activate(floats(x), self.kernel)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Array]:
        x = floats(x)
        y = seal(_native.activate(x, self.kernel))
        return y, y if self.settled_by_output else retain(x)

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return [_native.activate_backward(dy, saved, self.kernel)]


RELU = Activate(("relu", 0.0))
SIGMOID = Activate(("sigmoid", 0.0))


def with_parameter(kind: str, value: float, name: str) -> Activate:
    """Return the activation `kind`, for the `value` of its option `name`."""
    return Activate((kind, real(value, name, -_LARGEST, _LARGEST)))


def gelu(approximate: str) -> Activate:
    """Return GELU in one of its two forms."""
    return Activate(("gelu", float(one_of(approximate, "approximate", ("none", "tanh")) == "tanh")))


def softplus(beta: float, threshold: float) -> Op:
    """Return softplus, from its kernel if that has the threshold."""
    op = with_parameter("softplus", beta, "beta")
    if beta == 0:
        raise ValueError("beta must not be zero")
    threshold = real(threshold, "threshold", -_LARGEST, _LARGEST)
    return op if threshold == SOFTPLUS_THRESHOLD else Softplus(op.kernel[1], threshold)


class Softplus(Unary):
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x`` is above `threshold`."""

    beta: float
    threshold: float

    def run(self, x: Array) -> Array:
        x = floats(x)
        z = self.beta * x
        with np.errstate(invalid="ignore"):
            return np.where(z > self.threshold, x, np.logaddexp(z, 0) / self.beta)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        z = self.beta * floats(saved[1])
        return [np.asarray(dy * np.where(z > self.threshold, 1, SIGMOID.run(z)))]


class AddActivate(Op):
    """``activation(a + b)``, in one pass where the operands have one shape and dtype."""

    activation: Activate

    def run(self, a: Array, b: Array) -> Array:
        if a.shape == b.shape and a.dtype == b.dtype:
            return _native.add(floats(a), floats(b), self.activation.kernel)
        return self.activation.run(a + b)

    def record(self, needs: Needs, a: Array, b: Array) -> tuple[Array, Any]:
        if self.activation.settled_by_output:
            y = saved = seal(self.run(a, b))
        else:
            y, saved = self.activation.record(needs, seal(add(a, b)))
        return y, (saved, a.shape, b.shape)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        (dsum,) = self.activation.vjp(dy, saved[0], needs)
        return [summed_to(saved[1 + i], dsum) if need else None for i, need in enumerate(needs)]

    def axes(self, *shapes: Shape) -> Axes:
        return broadcasting(*shapes)


class Softmax(Op):
    """``exp(x) / sum(exp(x))`` along an axis, or its logarithm."""

    dim: int | None
    logarithm: bool

    def axis(self, ndim: int) -> int:
        """Return the axis of the classes, in an array of `ndim`."""
        if self.dim is not None and -ndim <= self.dim < ndim:
            return self.dim % ndim
        if self.dim is None and ndim > 2:
            raise ValueError(f"dim must name the axis of the classes, since x has {ndim} axes")
        return axis_index(-1 if self.dim is None else self.dim, "dim", ndim)

    def run(self, x: Array) -> Array:
        x = floats(x)
        return _native.softmax(x, self.axis(x.ndim), self.logarithm)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Array]:
        y = seal(self.run(x))
        return y, y

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return [_native.softmax_backward(dy, saved, self.axis(dy.ndim), self.logarithm)]

    def axes(self, shape: Shape) -> Axes:
        axis = self.axis(len(shape))
        return [keeping(len(shape), {axis: Reduced(-math.inf, to=axis)})]


def softmax(dim: int | None, logarithm: bool) -> Softmax:
    """Return softmax or its logarithm, along the axis `dim`."""
    return Softmax(None if dim is None else any_axis(dim, "dim"), logarithm)
