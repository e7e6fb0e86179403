"""Activation functions. `inplace` has no effect: an input is never changed."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._checks import axis_index, real
from cfund._core.tracer import Value, apply, operand
from cfund._ops import activations, gates
from cfund._ops.activations import Activate
from cfund._ops.elementwise import Detach
from cfund._ops.floats import float_operand


def _activate(kind: str, x: Any) -> Value:
    return apply(Activate((kind, 0.0)), operand(x, "input"))


def relu(input: Any, inplace: bool = False) -> Value:
    """Return ``max(x, 0)``."""
    return apply(activations.RELU, operand(input, "input"))


def relu6(input: Any, inplace: bool = False) -> Value:
    """Return ``min(max(x, 0), 6)``."""
    return _activate("relu6", input)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """Return ``x`` above zero, and ``negative_slope * x`` below."""
    op = activations.with_parameter("leaky_relu", negative_slope, "negative_slope")
    return apply(op, operand(input, "input"))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Value:
    """Return ``x`` above zero, and ``alpha * (exp(x) - 1)`` below."""
    return apply(activations.with_parameter("elu", alpha, "alpha"), operand(input, "input"))


def sigmoid(input: Any) -> Value:
    """Return ``1 / (1 + exp(-x))``."""
    return apply(activations.SIGMOID, operand(input, "input"))


def tanh(input: Any) -> Value:
    """Return the hyperbolic tangent."""
    return _activate("tanh", input)


def silu(input: Any, inplace: bool = False) -> Value:
    """Return ``x * sigmoid(x)``."""
    return _activate("silu", input)


def gelu(input: Any, approximate: str = "none") -> Value:
    """Return ``x * Φ(x)``; see `nn.GELU`."""
    return apply(activations.gelu(approximate), operand(input, "input"))


def hardswish(input: Any, inplace: bool = False) -> Value:
    """Return ``x * hardsigmoid(x)``."""
    return _activate("hardswish", input)


def hardsigmoid(input: Any, inplace: bool = False) -> Value:
    """Return ``x / 6 + 1 / 2``, held between 0 and 1."""
    return _activate("hardsigmoid", input)


def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Value:
    """Return ``x``, held between two bounds."""
    low = real(min_val, "min_val")
    return np.clip(float_operand(input), low, real(max_val, "max_val", low))


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """Return ``log(1 + exp(beta * x)) / beta``, or ``x`` past the `threshold` of ``beta * x``."""
    return apply(activations.softplus(beta, threshold), operand(input, "input"))


def logsigmoid(input: Any) -> Value:
    """Return ``log(sigmoid(x))``, also where the sigmoid would round to 0."""
    return -np.logaddexp(-float_operand(input), 0)


def mish(input: Any, inplace: bool = False) -> Value:
    """Return ``x * tanh(softplus(x))``."""
    return _activate("mish", input)


def prelu(input: Any, weight: Any) -> Value:
    """Return ``x`` above zero, and ``weight * x`` below: one weight, or one for each channel."""
    x, slopes = float_operand(input), operand(weight, "weight")
    channels = x.shape[1] if x.ndim > 1 else 1
    if slopes.ndim > 1 or slopes.size not in (1, channels):
        raise ValueError(
            f"weight must have 1 value, or one for each of {channels} channels; got {slopes.shape}"
        )
    return apply(gates.PReLU(), x, slopes.astype(x.dtype))


def glu(input: Any, dim: int = -1) -> Value:
    """Return ``a * sigmoid(b)``, where `a` and `b` are the two halves of the axis `dim`."""
    x = float_operand(input)
    axis = axis_index(dim, "dim", x.ndim)
    if x.shape[axis] % 2:
        raise ValueError(f"axis {dim} of input must have an even size, got shape {x.shape}")
    return apply(gates.GLU(axis), x)


def softmax(input: Any, dim: int | None = None) -> Value:
    """Return ``exp(x) / sum(exp(x))`` along `dim`, which is required above two axes."""
    return apply(activations.softmax(dim, False), operand(input, "input"))


def log_softmax(input: Any, dim: int | None = None) -> Value:
    """Return ``x - log(sum(exp(x)))`` along `dim`, which is required above two axes."""
    return apply(activations.softmax(dim, True), operand(input, "input"))


def logsumexp(input: Any, dim: int | tuple[int, ...], keepdim: bool = False) -> Value:
    """Return ``log(sum(exp(x)))`` over `dim`, without overflow."""
    x = float_operand(input)
    top = apply(Detach(), x).max(dim, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    with np.errstate(divide="ignore"):
        y = np.log(np.exp(x - top).sum(dim, keepdims=True)) + top
    return y if keepdim else np.squeeze(y, dim)
