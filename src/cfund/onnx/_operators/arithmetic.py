"""Functions of single elements, and conversions."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from cfund._core.tracer import Value
from cfund.nn import functional as F
from cfund.onnx._decisions import note_node
from cfund.onnx._operators.table import DType, Flag, Form, Numbers, Term, operator

_UNARY = """Abs absolute, Neg negative, Sign sign, Sqrt sqrt, Reciprocal reciprocal, Exp exp,
    Expm1 expm1, Log log, Log1p log1p, Ceil ceil, Floor floor, Round rint, Sin sin, Cos cos,
    Tan tan, Asin arcsin, Acos arccos, Atan arctan, Sinh sinh, Cosh cosh, Asinh arcsinh,
    Acosh arccosh, Atanh arctanh, IsNaN isnan, Not logical_not, BitwiseNot invert"""
_BINARY = """Sub subtract, And logical_and, Or logical_or, Xor logical_xor, Equal equal, Less less,
    LessOrEqual less_equal, Greater greater, GreaterOrEqual greater_equal, BitwiseAnd bitwise_and,
    BitwiseOr bitwise_or, BitwiseXor bitwise_xor"""


def as_number(x: Value, beside: Value) -> Value:
    """Return a lone constant as a Python number, which the compiler's rules can read."""
    is_lone = type(x) is np.ndarray and x.size == 1 and x.ndim <= np.ndim(beside)
    return x.item() if is_lone and type(beside) is not float and beside.dtype.kind == "f" else x


def _of_two(function: Callable[..., Value], a: Value, b: Value) -> Value:
    note_node(function, a, b)
    b = as_number(b, a) if a.dtype == b.dtype else b
    return function(a if type(b) is float or a.dtype != b.dtype else as_number(a, b), b)


def _unary(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x: function(x)


def _binary(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, b: _of_two(function, a, b)


for _names, _entry in ((_UNARY, _unary), (_BINARY, _binary)):
    for _name, _ufunc in map(str.split, _names.split(",")):
        operator(_name)(_entry(getattr(np, _ufunc)))


@operator("Add", "Sum")
def add(*terms: Term) -> Value:
    return functools.reduce(_binary(np.add), terms)


@operator("Mul")
def multiply(a: Term, b: Term) -> Value:
    return _of_two(np.multiply, a, b)


operator("Max")(lambda *parts: functools.reduce(_binary(np.maximum), parts))
operator("Min")(lambda *parts: functools.reduce(_binary(np.minimum), parts))
operator("Mean")(lambda *parts: add(*parts) / len(parts))


@operator("Div")
def divide(a: Value, b: Value) -> Value:
    """Integers round towards zero."""
    return _of_two(np.divide, a, b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


@operator("Mod")
def modulo(a: Value, b: Value, *, fmod: Flag = 0) -> Value:
    return _of_two(np.fmod if fmod else np.remainder, a, b)


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    return np.power(x, as_number(exponent, x)).astype(x.dtype, copy=False)


@operator("BitShift")
def shift(x: Value, count: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return (np.left_shift if direction == "LEFT" else np.right_shift)(x, count)


@operator("Erf")
def erf(x: Value) -> Value:
    from scipy import special

    return special.erf(x).astype(x.dtype, copy=False)


@operator("IsInf")
def is_infinite(x: Value, *, detect_negative: Flag = 1, detect_positive: Flag = 1) -> Value:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    return np.where(condition, a, b)


@operator("Clip")
def clip(x: Value, min: Any = None, max: Any = None) -> Value:
    """Exporters write ReLU6 so, and its slope at the bounds is 0."""
    low, high = as_number(min, x), as_number(max, x)
    if type(low) is type(high) is float and (low, high) == (0, 6):
        return F.relu6(x)
    return x if low is None and high is None else np.clip(x, low, high)


@operator("Cast")
def cast(x: Value, *, to: DType, saturate: Flag = 1, round_mode: str = "up") -> Value:
    """The last two are for floats of 8 bits alone."""
    if to.kind == "b":
        note_node(np.not_equal, x, 0)
    return x.astype(to, copy=False)


@operator("CastLike")
def cast_like(x: Value, like: Form, *, saturate: Flag = 1, round_mode: str = "up") -> Value:
    return x.astype(like.dtype, copy=False)


def _whole_draws(given: Any) -> Any:
    return given.dtype is not None and given.dtype.kind != "f" and f"the dtype {given.dtype}"


@operator("RandomNormalLike", lacks=_whole_draws)
def normal_like(like: Value, *, dtype: DType = None, mean: float = 0, scale: float = 1) -> Value:
    return F.randn_like(like.astype(dtype or like.dtype, copy=False)) * scale + mean


@operator("RandomUniformLike", lacks=_whole_draws)
def uniform_like(like: Value, *, dtype: DType = None, high: float = 1, low: float = 0) -> Value:
    return F.rand_like(like.astype(dtype or like.dtype, copy=False)) * (high - low) + low


def _dropping(given: Any) -> Any:
    return any(given.training_mode or ()) and given.ratio != [0] and "training_mode"


@operator("Dropout", outputs=2, lacks=_dropping)
def dropout(
    x: Value, ratio: Numbers = None, training_mode: Numbers = (), *, seed: int = 0
) -> Value:
    """A file describes inference, in which nothing is dropped."""
    return x, np.broadcast_to(True, x.shape)
