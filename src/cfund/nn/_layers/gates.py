"""Activations that are composed of others."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import any_axis, float_dtype, integer, real
from cfund._ops.floats import float_operand
from cfund.nn import functional
from cfund.nn._layers.base import Shaped
from cfund.nn._module import Module

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class PReLU(Shaped):
    """``x`` above zero, and ``weight * x`` below, where `weight` is learnt.

    Parameters
    ----------
    num_parameters : int
        1, or the number of channels on axis 1.
    init : float
        The first weight.
    dtype : float32 or float64
    """

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, dtype: DTypeLike = np.float32
    ) -> None:
        self.dtype = float_dtype(dtype)
        self.num_parameters = integer(num_parameters, "num_parameters")
        self.weight = np.full(self.num_parameters, real(init, "init", -1e38, 1e38), self.dtype)

    def forward(self, x: Any) -> Any:
        """Return the output."""
        return functional.prelu(float_operand(x, self.dtype, "x"), self.weight)

    def extra_repr(self) -> str:
        """Return the number of weights."""
        return f"num_parameters={self.num_parameters}"


class GLU(Module):
    """``a * sigmoid(b)``, where `a` and `b` are the two halves of the axis `dim`."""

    def __init__(self, dim: int = -1) -> None:
        self.dim = any_axis(dim, "dim")

    def forward(self, x: Any) -> Any:
        """Return the output."""
        return functional.glu(x, self.dim)

    def extra_repr(self) -> str:
        """Return the axis."""
        return f"dim={self.dim}"
