"""Activations and softmax."""

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from cfund._core.tracer import Value
from cfund._ops.elementwise import elementwise, leak
from cfund.nn import functional as F
from cfund.onnx._operators.table import Weight, operator

operator("Relu")(lambda x: F.relu(x) if x.dtype.kind == "f" else np.maximum(x, 0))
operator("Sigmoid")(lambda x: F.sigmoid(x))
operator("Tanh")(lambda x: F.tanh(x))
operator("HardSwish")(lambda x: F.hardswish(x))
operator("Softplus")(lambda x: F.softplus(x))
operator("Mish")(lambda x: F.mish(x))
operator("Softsign")(lambda x: x / (1 + abs(x)))
operator("LeakyRelu")(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha))
operator("Elu")(lambda x, *, alpha=1.0: F.elu(x, alpha))
operator("Swish")(lambda x, *, alpha=1.0: x * F.sigmoid(x * alpha))
operator("ThresholdedRelu")(lambda x, *, alpha=1.0: np.where(x > alpha, x, 0))


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    if alpha > 0:
        return F.elu(x / alpha) * alpha
    return np.where(x > 0, x, np.expm1(x / alpha) * alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return F.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return F.gelu(x, approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    """The layer before can take on the scale and shift that lead to PyTorch's form."""
    x = x if np.float32(alpha) == np.float32(1 / 6) else x * (6 * alpha)
    return F.hardsigmoid(x if beta == 0.5 else x + (6 * beta - 3))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    return np.where(x < -lambd, x + bias, np.where(x > lambd, x - bias, 0)).astype(x.dtype)


@operator("PRelu")
def prelu(x: Value, slope: Weight) -> Value:
    return elementwise(leak, x, slope)


def _hardmax(x: Value, axis: int) -> Value:
    places = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return (np.argmax(x, axis, keepdims=True) == places).astype(x.dtype)


def _over_the_rest(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    """Before opset 13, all the axes from `axis` on count as one."""

    def entry(x: Value, *, axis: int = 1) -> Value:
        if math.prod(x.shape[axis:]) == x.shape[axis]:
            return function(x, axis)
        return function(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)

    return entry


def _over_one_axis(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    return lambda x, *, axis=-1: function(x, axis)


_CHOICES: dict[str, Callable[[Value, int], Value]] = {
    "Softmax": F.softmax,
    "LogSoftmax": F.log_softmax,
    "Hardmax": _hardmax,
}
for _name, _function in _CHOICES.items():
    operator(_name)(_over_the_rest(_function))
    operator(_name, since=13)(_over_one_axis(_function))
