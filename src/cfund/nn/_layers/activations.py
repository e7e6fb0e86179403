"""Activation functions, as layers. They compute in the precision of their input."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from cfund import _layers
from cfund._cfund_core import retain, seal
from cfund._checks import Array, axis_index, flag, integer, one_of, real
from cfund.nn._layer import Backward, Layer, Mode, Time
from cfund.nn._steps import Steps, TimeAxisError

_KERNEL_THRESHOLD = 20.0  # Of Softplus.
_LARGEST = float(np.finfo(np.float32).max)  # Of an option, which must fit either precision.


class Activation(Layer):
    """A function of each element, with its kernel in C."""

    stepwise = True
    _time = Time.ELEMENTS
    _kernel: ClassVar[str]
    _keeps_output: ClassVar[bool] = False  # Whether the output settles the slope.

    def __init__(self, inplace: bool = False) -> None:
        flag(inplace, "inplace")  # Taken for PyTorch's sake: an input is never changed.

    def _activation(self) -> tuple[str, float] | None:
        return self._kernel, 0.0

    def _backward_from_output(self) -> Callable[[Array, Array], Array] | None:
        if not self._keeps_output:
            return None
        activation = self._activation()
        return lambda dy, y: _layers.activate_backward(dy, y, activation)

    def _infer(self, x: Array) -> Array:
        return _layers.activate(x, self._activation())

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        activation = self._activation()
        y = seal(_layers.activate(x, activation))
        saved = y if self._backward_from_output() else retain(x)
        return y, lambda dy: (_layers.activate_backward(dy, saved, activation), {})


class ReLU(Activation):
    """``max(x, 0)``. `inplace` has no effect, here or in any other layer.

    Examples
    --------
    >>> ReLU()([-1.0, 2.0])
    array([0., 2.])
    """

    _kernel = "relu"
    _keeps_output = True


class ReLU6(Activation):
    """``min(max(x, 0), 6)``."""

    _kernel = "relu6"
    _keeps_output = True


class LeakyReLU(Activation):
    """``x`` above zero, and ``negative_slope * x`` below."""

    _kernel = "leaky_relu"
    _keeps_output = True

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.negative_slope = real(negative_slope, "negative_slope", -_LARGEST, _LARGEST)

    def _activation(self) -> tuple[str, float]:
        return self._kernel, self.negative_slope

    def _backward_from_output(self) -> Callable[[Array, Array], Array] | None:
        return super()._backward_from_output() if self.negative_slope >= 0 else None

    def extra_repr(self) -> str:
        """Return the slope."""
        return f"negative_slope={self.negative_slope}"


class ELU(Activation):
    """``x`` above zero, and ``alpha * (exp(x) - 1)`` below."""

    _kernel = "elu"

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace)
        self.alpha = real(alpha, "alpha", -_LARGEST, _LARGEST)

    def _activation(self) -> tuple[str, float]:
        return self._kernel, self.alpha

    def extra_repr(self) -> str:
        """Return alpha."""
        return f"alpha={self.alpha}"


class Sigmoid(Activation):
    """``1 / (1 + exp(-x))``."""

    _kernel = "sigmoid"
    _keeps_output = True


class Tanh(Activation):
    """The hyperbolic tangent."""

    _kernel = "tanh"
    _keeps_output = True


class SiLU(Activation):
    """``x * sigmoid(x)``, also called swish."""

    _kernel = "silu"


class GELU(Activation):
    """``x * Φ(x)``, where Φ is the normal distribution function.

    Parameters
    ----------
    approximate : {"none", "tanh"}
        ``"tanh"`` takes Φ to be ``(1 + tanh(sqrt(2 / π) * (x + 0.044715 * x**3))) / 2``.
    """

    _kernel = "gelu"

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = one_of(approximate, "approximate", ("none", "tanh"))

    def _activation(self) -> tuple[str, float]:
        return self._kernel, float(self.approximate == "tanh")

    def extra_repr(self) -> str:
        """Return the form."""
        return f"approximate={self.approximate!r}"


class Hardswish(Activation):
    """``x * hardsigmoid(x)``."""

    _kernel = "hardswish"


class Hardsigmoid(Activation):
    """``x / 6 + 1 / 2``, held between 0 and 1."""

    _kernel = "hardsigmoid"


class Softplus(Activation):
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x`` is above `threshold`."""

    _kernel = "softplus"

    def __init__(self, beta: float = 1.0, threshold: float = _KERNEL_THRESHOLD) -> None:
        self.beta = real(beta, "beta", -_LARGEST, _LARGEST)
        self.threshold = real(threshold, "threshold", -_LARGEST, _LARGEST)
        if self.beta == 0:
            raise ValueError("beta must not be zero")

    def _activation(self) -> tuple[str, float] | None:
        return (self._kernel, self.beta) if self.threshold == _KERNEL_THRESHOLD else None

    def _infer(self, x: Array) -> Array:
        if self._activation():
            return super()._infer(x)
        z = self.beta * x
        with np.errstate(invalid="ignore"):
            return np.where(z > self.threshold, x, np.logaddexp(z, 0) / self.beta)

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        if self._activation():
            return super()._vjp(x, mode)
        z = np.asarray(self.beta * x)
        slope = np.where(z > self.threshold, 1, _layers.activate(z, ("sigmoid", 0.0)))
        return seal(self._infer(x)), lambda dy: (np.asarray(dy * slope), {})

    def extra_repr(self) -> str:
        """Return beta and the threshold."""
        return f"beta={self.beta}, threshold={self.threshold}"


class Softmax(Layer):
    """``exp(x) / sum(exp(x))`` along an axis.

    Parameters
    ----------
    dim : int, optional
        The axis of the classes. It must be given for an input with more than two axes.

    Examples
    --------
    >>> Softmax(dim=-1)(np.log([[1.0, 3.0]]))
    array([[0.25, 0.75]])
    """

    _time = Time.ELEMENTS
    _logarithm: ClassVar[bool] = False

    def __init__(self, dim: int | None = None) -> None:
        self.dim = None if dim is None else integer(dim, "dim", -64)

    def _axis(self, ndim: int) -> int:
        if self.dim is None and ndim > 2:
            raise ValueError(f"dim must name the axis of the classes, since x has {ndim} axes")
        return axis_index(-1 if self.dim is None else self.dim, "dim", ndim)

    def _check_time(self, steps: Steps, ndim: int) -> Steps:
        if self._axis(ndim) in (steps.axis, steps.batch):
            raise TimeAxisError(f"{self!r} mixes an axis that holds time or the batch")
        return steps

    def _infer(self, x: Array) -> Array:
        return _layers.softmax(x, self._axis(x.ndim), self._logarithm)

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        y, axis = seal(self._infer(x)), self._axis(x.ndim)
        return y, lambda dy: (_layers.softmax_backward(dy, y, axis, self._logarithm), {})

    def extra_repr(self) -> str:
        """Return the axis."""
        return f"dim={self.dim}"


class LogSoftmax(Softmax):
    """``x - log(sum(exp(x)))`` along the axis `dim`: the logarithm of `Softmax`."""

    _logarithm = True
