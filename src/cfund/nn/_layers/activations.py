"""Activation functions, as layers. They compute in the precision of their input."""

from __future__ import annotations

from typing import ClassVar

from cfund._checks import flag
from cfund._core.op import Op
from cfund._ops import activations
from cfund.nn._layers.base import Layer


class Activation(Layer):
    """A function of each element, with its kernel in C."""

    stepwise = True
    _kernel: ClassVar[str]

    def __init__(self, inplace: bool = False) -> None:
        flag(inplace, "inplace")  # Taken for PyTorch's sake: an input is never changed.
        self._bound()

    def _operation(self) -> Op:
        return activations.Activate((self._kernel, 0.0))


class ReLU(Activation):
    """``max(x, 0)``. `inplace` has no effect, here or in any other layer.

    Examples
    --------
    >>> ReLU()([-1.0, 2.0])
    array([0., 2.])
    """

    _kernel = "relu"


class ReLU6(Activation):
    """``min(max(x, 0), 6)``."""

    _kernel = "relu6"


class LeakyReLU(Activation):
    """``x`` above zero, and ``negative_slope * x`` below."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = negative_slope
        super().__init__(inplace)

    def _operation(self) -> Op:
        return activations.with_parameter("leaky_relu", self.negative_slope, "negative_slope")

    def extra_repr(self) -> str:
        """Return the slope."""
        return f"negative_slope={self.negative_slope}"


class ELU(Activation):
    """``x`` above zero, and ``alpha * (exp(x) - 1)`` below."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        self.alpha = alpha
        super().__init__(inplace)

    def _operation(self) -> Op:
        return activations.with_parameter("elu", self.alpha, "alpha")

    def extra_repr(self) -> str:
        """Return alpha."""
        return f"alpha={self.alpha}"


class Sigmoid(Activation):
    """``1 / (1 + exp(-x))``."""

    _kernel = "sigmoid"


class Tanh(Activation):
    """The hyperbolic tangent."""

    _kernel = "tanh"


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

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate
        super().__init__()

    def _operation(self) -> Op:
        return activations.gelu(self.approximate)

    def extra_repr(self) -> str:
        """Return the form."""
        return f"approximate={self.approximate!r}"


class Mish(Activation):
    """``x * tanh(softplus(x))``."""

    _kernel = "mish"


class Hardswish(Activation):
    """``x * hardsigmoid(x)``."""

    _kernel = "hardswish"


class Hardsigmoid(Activation):
    """``x / 6 + 1 / 2``, held between 0 and 1."""

    _kernel = "hardsigmoid"


class Softplus(Activation):
    """``log(1 + exp(beta * x)) / beta``, or ``x`` where ``beta * x`` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        self.beta, self.threshold = beta, threshold
        super().__init__()

    def _operation(self) -> Op:
        return activations.softplus(self.beta, self.threshold)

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
    >>> import numpy as np
    >>> Softmax(dim=-1)(np.log([[1.0, 3.0]]))
    array([[0.25, 0.75]])
    """

    _logarithm: ClassVar[bool] = False

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim
        self._bound()

    def _operation(self) -> Op:
        return activations.softmax(self.dim, self._logarithm)

    def extra_repr(self) -> str:
        """Return the axis."""
        return f"dim={self.dim}"


class LogSoftmax(Softmax):
    """``x - log(sum(exp(x)))`` along the axis `dim`: the logarithm of `Softmax`."""

    _logarithm = True
