"""Writers of elementwise functions, activations, reductions and products."""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._ops.activations import Activate, Softmax
from cfund._ops.elementwise import Cast, Elementwise, Full
from cfund._ops.gates import PReLU
from cfund._ops.products import Einsum, MatMul
from cfund._ops.reductions import Reduce, RunningSum
from cfund.onnx._writing.builder import INT64, Builder, Named, Unwritable
from cfund.onnx._writing.table import writes
from cfund.onnx._writing.tracing import Draw, Tensor

_INT32 = np.dtype(np.int32)  # What truths become for an operator that takes none.

_OF_NUMBERS = {
    **{name: name.title() for name in ("add", "sign", "sqrt", "reciprocal", "exp", "log", "erf")},
    **{name: name.title() for name in ("floor", "ceil", "equal", "less", "greater", "where")},
    **{name: name.title() for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"arc{name}": f"A{name}" for name in ("sin", "cos", "tan", "sinh", "tanh")},
    **{"subtract": "Sub", "multiply": "Mul", "divide": "Div", "remainder": "Mod", "rint": "Round"},
    **{"power": "Pow", "float_power": "Pow", "negative": "Neg", "absolute": "Abs", "fabs": "Abs"},
    **{"maximum": "Max", "minimum": "Min", "isnan": "IsNaN"},
    **{"less_equal": "LessOrEqual", "greater_equal": "GreaterOrEqual"},
}
_OF_TRUTHS = {
    **dict.fromkeys(["logical_and", "bitwise_and", "multiply", "minimum"], "And"),
    **dict.fromkeys(["logical_or", "bitwise_or", "add", "maximum"], "Or"),
    **dict.fromkeys(["logical_xor", "bitwise_xor"], "Xor"),
    **dict.fromkeys(["logical_not", "invert"], "Not"),
}


@writes(Elementwise)
def _elementwise(g: Builder, op: Elementwise, y: Tensor, *operands: Named) -> str:
    name, dtype = op.function.__name__, operands[-1].dtype
    if dtype.kind == "b" and name in _OF_TRUTHS:
        return g(_OF_TRUTHS[name], *operands)
    if name == "clip":
        x, low, high = operands
        return g("Min", g("Max", x, low), high) if low.ndim or high.ndim else g("Clip", *operands)
    if name == "fmod":
        return g("Mod", *operands, fmod=1)
    if name == "floor_divide":
        return g.floor(*operands)
    if name not in _OF_NUMBERS:
        raise Unwritable(f"np.{name} of {dtype}")
    if dtype.kind != "b":
        return g(_OF_NUMBERS[name], *operands)
    tests = operands[: name == "where"]
    numbers = [g.cast(x, dtype, _INT32) for x in operands[len(tests) :]]
    return g("Cast", g(_OF_NUMBERS[name], *tests, *numbers), to=y.dtype)


@writes(Cast)
def _cast(g: Builder, op: Cast, y: Tensor, x: Named) -> str:
    return g.cast(x, x.dtype, y.dtype)


@writes(Full)
def _full(g: Builder, op: Full, y: Tensor, x: Named) -> str:
    return g("Expand", g.number(op.fill, y.dtype), y.shape)


@writes(Draw)
def _draw(g: Builder, op: Draw, y: Tensor) -> str:
    operator = "RandomUniformLike" if op.kind == "random" else "RandomNormalLike"
    return g(operator, g("Expand", g.number(0, y.dtype), y.shape))


def _gelu(g: Builder, x: Named, is_tanh: float) -> str:
    """Spell it in the order that runtimes recognise, and turn back into one operator."""

    def times(y: str, factor: float) -> str:
        return g("Mul", y, g.number(factor, x.dtype))

    if is_tanh:
        cubic = g("Add", x, times(g("Pow", x, g.number(3, x.dtype)), 0.044715))
        gate = g("Tanh", times(cubic, math.sqrt(2 / math.pi)))
    else:
        gate = g("Erf", g("Div", x, g.number(math.sqrt(2), x.dtype)))
    return times(g("Mul", x, g("Add", gate, g.number(1, x.dtype))), 0.5)


def _softplus(g: Builder, x: Named, beta: float) -> str:
    if beta == 1:
        return g("Softplus", x)
    return g("Div", g("Softplus", g("Mul", x, g.number(beta, x.dtype))), g.number(beta, x.dtype))


_ACTIVATIONS: dict[str, Callable[[Builder, Named, float], str]] = {
    "relu": lambda g, x, _: g("Relu", x),
    "relu6": lambda g, x, _: g("Clip", x, g.number(0, x.dtype), g.number(6, x.dtype)),
    "leaky_relu": lambda g, x, slope: g("LeakyRelu", x, alpha=slope * 1.0),
    "elu": lambda g, x, alpha: g("Elu", x, alpha=alpha * 1.0),
    "sigmoid": lambda g, x, _: g("Sigmoid", x),
    "tanh": lambda g, x, _: g("Tanh", x),
    "silu": lambda g, x, _: g("Mul", x, g("Sigmoid", x)),
    "mish": lambda g, x, _: g("Mul", x, g("Tanh", g("Softplus", x))),
    "gelu": _gelu,
    "hardswish": lambda g, x, _: g("HardSwish", x),
    "hardsigmoid": lambda g, x, _: g("HardSigmoid", x, alpha=1 / 6),
    "softplus": _softplus,
}


@writes(Activate)
def _activate(g: Builder, op: Activate, y: Tensor, x: Named) -> str:
    return _ACTIVATIONS[op.kernel[0]](g, x, op.kernel[1])


@writes(PReLU)
def _prelu(g: Builder, op: PReLU, y: Tensor, x: Named, weight: Named) -> str:
    return g("PRelu", x, g("Reshape", weight, [-1, *[1] * (x.ndim - 2)] if x.ndim else []))


@writes(Softmax)
def _softmax(g: Builder, op: Softmax, y: Tensor, x: Named) -> str:
    return g("LogSoftmax" if op.logarithm else "Softmax", x, axis=op.axis(x.ndim))


_REDUCTIONS = {"mean": "ReduceMean", "prod": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_REDUCTIONS |= {"any": "ReduceMax", "all": "ReduceMin", "argmax": "ArgMax", "argmin": "ArgMin"}


@writes(Reduce)
def _reduce(g: Builder, op: Reduce, y: Tensor, x: Named) -> str:
    name, keep = op.function.__name__, int(op.keepdims)
    if name.startswith("arg"):
        numbers = x if x.dtype.kind != "b" else g.cast(x, x.dtype, _INT32)
        return g.cast(g(_REDUCTIONS[name], numbers, axis=op.over[0], keepdims=keep), INT64, y.dtype)
    dtype = _INT32 if y.dtype.kind == "b" else y.dtype
    z = g.cast(g.cast(x, x.dtype, y.dtype), y.dtype, dtype)
    if op.over and name == "sum":
        z = g("ReduceSum", z, op.over, keepdims=keep)
    elif op.over:
        z = g(_REDUCTIONS[name], z, axes=op.over, keepdims=keep)
    return g.cast(z, dtype, y.dtype)


@writes(RunningSum)
def _running_sum(
    g: Builder, op: RunningSum, y: Tensor, x: Named, lengths: None, start: Named | None
) -> list[str]:
    z = g.cast(x, x.dtype, y.dtype)
    sums = [g("CumSum", z, g.number(op.axis)), g("ReduceSum", z, [op.axis])]
    return sums if start is None else [g("Add", part, start) for part in sums]


def _factors(g: Builder, y: Tensor, operands: tuple[Named, ...]) -> list[Any]:
    if y.dtype.kind == "b":
        raise Unwritable("a product of arrays of truths")
    return [g.cast(x, x.dtype, y.dtype) for x in operands]


@writes(MatMul)
def _matmul(g: Builder, op: MatMul, y: Tensor, *operands: Named) -> str:
    return g("MatMul", *_factors(g, y, operands))


@writes(Einsum)
def _einsum(g: Builder, op: Einsum, y: Tensor, *operands: Named) -> str:
    letters = dict.fromkeys("".join(op.inputs))
    lower = str.maketrans(dict(zip(letters, string.ascii_letters, strict=False)))
    equation = f"{','.join(op.inputs)}->{op.output}".translate(lower)
    return g("Einsum", *_factors(g, y, operands), equation=equation)
