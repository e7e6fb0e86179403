"""Functions of single elements: arithmetic, NumPy's ufuncs, choices and conversions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cfund._checks import FLOAT64, Array
from cfund._core.advice import Unsupported
from cfund._core.axes import Axes, Shape, broadcasting
from cfund._core.op import Gradients, Needs, Op, kept
from cfund._core.tape import add
from cfund._core.tracer import Tracer, Value, apply, concrete, implements, operand
from cfund._native import seal

_LN2, _LN10 = math.log(2), math.log(10)


def _share_of_maximum(a: Any, b: Any) -> Any:
    """Return 1 where `a` is the larger, and a half where they tie."""
    return (a > b) + np.float32(0.5) * (a == b)


def _share_of_sum(a: Any, y: Any) -> Any:
    """Return ``exp(a) / exp(y)``, for a term `a` of a sum `y`, also where `a` is infinite."""
    return np.where(np.isinf(a), a > 0, np.exp(a - y))


def leak(x: Any, slope: Any) -> Any:
    """Return PReLU of operands that broadcast. A map has this as one instruction."""
    return np.where(x > 0, x, x * slope)


# For each function, the gradient of each operand. A rule names what it reads, among the operands
# a, b and c and the output y, and only that is kept for it. None stands for a slope of zero.
SLOPES: dict[str, list[Callable[..., Any] | None]] = {
    "add": [lambda dy: dy, lambda dy: dy],
    "subtract": [lambda dy: dy, lambda dy: -dy],
    "multiply": [lambda dy, b: dy * b, lambda dy, a: dy * a],
    "divide": [lambda dy, b: dy / b, lambda dy, y, b: -dy * y / b],
    "remainder": [lambda dy: dy, lambda dy, a, b: -dy * (a // b)],
    "fmod": [lambda dy: dy, lambda dy, a, b: -dy * np.trunc(a / b)],
    "power": [
        # A root has no slope at 0, as for sqrt.
        lambda dy, a, b: dy * np.where((b == 0) | (a == 0) & (abs(b) < 1), 0, b * a ** (b - 1)),
        lambda dy, y, a: dy * np.where(a == 0, 0, y * np.log(a)),
    ],
    "positive": [lambda dy: dy],
    "negative": [lambda dy: -dy],
    "absolute": [lambda dy, a: dy * np.sign(a)],
    "square": [lambda dy, a: 2 * dy * a],
    # At 0, as for abs. An infinite slope would turn the gradient of every norm of zeros into NaN.
    "sqrt": [lambda dy, y: np.where(y == 0, 0, dy / (2 * y))],
    "cbrt": [lambda dy, y: dy / (3 * y * y)],
    "reciprocal": [lambda dy, y: -dy * y * y],
    "hypot": [
        lambda dy, y, a: np.where(y == 0, 0, dy * a / y),
        lambda dy, y, b: np.where(y == 0, 0, dy * b / y),
    ],
    "exp": [lambda dy, y: dy * y],
    "exp2": [lambda dy, y: dy * y * _LN2],
    "expm1": [lambda dy, a: dy * np.exp(a)],
    "log": [lambda dy, a: dy / a],
    "log2": [lambda dy, a: dy / (a * _LN2)],
    "log10": [lambda dy, a: dy / (a * _LN10)],
    "log1p": [lambda dy, a: dy / (1 + a)],
    "logaddexp": [
        lambda dy, y, a: dy * _share_of_sum(a, y),
        lambda dy, y, b: dy * _share_of_sum(b, y),
    ],
    "sin": [lambda dy, a: dy * np.cos(a)],
    "cos": [lambda dy, a: -dy * np.sin(a)],
    "tan": [lambda dy, y: dy * (1 + y * y)],
    "arcsin": [lambda dy, a: dy / np.sqrt(1 - a * a)],
    "arccos": [lambda dy, a: -dy / np.sqrt(1 - a * a)],
    "arctan": [lambda dy, a: dy / (1 + a * a)],
    "arctan2": [
        lambda dy, a, b: np.where((a == 0) & (b == 0), 0, dy * b / (a * a + b * b)),
        lambda dy, a, b: np.where((a == 0) & (b == 0), 0, -dy * a / (a * a + b * b)),
    ],
    "sinh": [lambda dy, a: dy * np.cosh(a)],
    "cosh": [lambda dy, a: dy * np.sinh(a)],
    "tanh": [lambda dy, y: dy * (1 - y * y)],
    "arcsinh": [lambda dy, a: dy / np.hypot(a, 1)],
    "arctanh": [lambda dy, a: dy / (1 - a * a)],
    "deg2rad": [lambda dy: dy * (math.pi / 180)],
    "rad2deg": [lambda dy: dy * (180 / math.pi)],
    "maximum": [
        lambda dy, a, b: dy * _share_of_maximum(a, b),
        lambda dy, a, b: dy * _share_of_maximum(b, a),
    ],
    "minimum": [
        lambda dy, a, b: dy * _share_of_maximum(b, a),
        lambda dy, a, b: dy * _share_of_maximum(a, b),
    ],
    "clip": [
        lambda dy, y, a: dy * (y == a),
        lambda dy, y, a, c: dy * ((y > a) & (y != c)),
        lambda dy, y, a, c: dy * ((y != a) & (y == c)),
    ],
    "where": [None, lambda dy, a: np.where(a, dy, 0), lambda dy, a: np.where(a, 0, dy)],
    "leak": [lambda dy, a, b: np.where(a > 0, dy, dy * b), lambda dy, a: dy * np.minimum(a, 0)],
    "copysign": [lambda dy, y, a: dy * np.sign(a) * np.sign(y), None],
    **{name: [None, None] for name in ("floor_divide", "heaviside")},
    **{name: [None] for name in ("sign", "floor", "ceil", "rint", "trunc")},
    # From scipy.special.
    "expit": [lambda dy, y: dy * y * (1 - y)],
    "logit": [lambda dy, a: dy / (a * (1 - a))],
    "erf": [lambda dy, a: dy * np.exp(-a * a) * (2 / math.sqrt(math.pi))],
}
_SYNONYMS = {"fabs": "absolute", "float_power": "power", "radians": "deg2rad", "degrees": "rad2deg"}
_SYNONYMS |= {"conjugate": "positive"}
SLOPES |= {name: SLOPES[other] for name, other in _SYNONYMS.items()}

# These give finite values and slopes for any finite operands.
_BOUNDED = {"add", "subtract", "multiply", "positive", "negative", "absolute", "square", "sin"}
_BOUNDED |= {"cos", "tanh", "maximum", "minimum", "clip", "where", "leak"}


@functools.cache
def wanted_slopes(
    name: str, needs: tuple[bool, ...]
) -> tuple[list[tuple[int, Any, list[int]]], set[int]]:
    """Return each wanted slope's operand, rule and places in (y, a, b, c); and all places."""
    rules = []
    for i, slope in enumerate(SLOPES[name]):
        if slope and needs[i]:
            readings = slope.__code__.co_varnames[1 : slope.__code__.co_argcount]
            rules.append((i, slope, list(map("yabc".index, readings))))
    return rules, {place for _, _, places in rules for place in places}


def summed_to(shape: Shape, gradient: Array) -> Array:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return np.asarray(gradient.sum(axes, FLOAT64), gradient.dtype).reshape(shape)


class Elementwise(Op):
    """One of NumPy's functions that broadcast their operands."""

    function: Callable[..., Any]

    def run(self, *operands: Any) -> Array:
        if self.function is np.add and type(operands[0]) is type(operands[1]) is np.ndarray:
            return add(*operands)
        return np.asarray(self.function(*operands))

    def record(self, needs: Needs, *operands: Any) -> tuple[Array, Any]:
        y, name = self.run(*operands), self.function.__name__
        if y.dtype.kind in "biu":
            return y, None
        if name not in SLOPES or y.dtype.kind != "f":
            what = name if y.dtype.kind == "f" else f"{name} with a {y.dtype} result"
            raise Unsupported(
                f"{what} is not supported on an array inside this model, since its gradient would "
                "be lost. Write it with np.where and arithmetic, or as a module with its own vjp"
            )
        rules, read = wanted_slopes(name, tuple(needs))
        values = (y := seal(y), *operands)
        forms = [(operands[i].shape, operands[i].dtype) for i, _, _ in rules]
        return y, (rules, {place: kept(values[place]) for place in read}, forms)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        rules, values, forms = saved
        gradients: list[Array | None] = [None] * len(needs)
        for (i, slope, places), (shape, dtype) in zip(rules, forms, strict=True):
            gradients[i] = summed_to(shape, np.asarray(slope(dy, *map(values.get, places)), dtype))
        return gradients

    def axes(self, *shapes: Shape) -> Axes:
        return broadcasting(*shapes)

    def is_singular(self) -> bool:
        return self.function.__name__ not in _BOUNDED


class Unary(Op):
    """An operation that treats each element of its first operand apart."""

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return [range(len(shape))]


class Cast(Unary):
    """A copy in `dtype`."""

    dtype: np.dtype[Any]

    def run(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        if self.dtype.kind not in "biuf":
            raise Unsupported(f"conversion to {self.dtype} would lose a gradient; use floats")
        return seal(self.run(x)), x.dtype

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        return [dy.astype(saved, copy=False)]


class Detach(Unary):
    """A copy, through which no gradient passes."""

    differentiable: ClassVar[bool] = False

    def run(self, x: Array) -> Array:
        return x.copy(order="K")


class Full(Unary):
    """An array of one number, in the operand's shape unless it has one of its own."""

    differentiable: ClassVar[bool] = False
    fill: Any
    dtype: Any
    shape: Any

    def run(self, x: Array) -> Array:
        return np.full_like(x, self.fill, self.dtype, shape=self.shape)


class Require(Unary):
    """Raises `message` unless its operand is true at every step. Padding does not count."""

    differentiable: ClassVar[bool] = False
    is_check: ClassVar[bool] = True
    message: str

    def run(self, is_valid: Array) -> Array:
        if not is_valid.all():
            raise ValueError(self.message)
        return is_valid

    def is_singular(self) -> bool:
        return True  # So padding is made true.


def number_or_array(x: Any) -> Value:
    """Return an operand. Python's numbers stay as they are, so as not to widen the dtype."""
    if isinstance(x, (int, float)) and not isinstance(x, np.generic):
        if type(x) not in (bool, int, float):
            float(x)  # The size of a time axis refuses this.
        return x
    return operand(x, kinds="biufc")


@implements(np.ufunc)
def elementwise(function: Callable[..., Any], *operands: Any) -> Value:
    """Apply a function that broadcasts."""
    if getattr(function, "signature", None):
        return function(*[concrete(x, f"np.{function.__name__}") for x in operands])
    return apply(Elementwise(function), *map(number_or_array, operands))


@implements(np.where)
def where(condition: Any, *choices: Any) -> Value:
    """As `numpy.where`."""
    return elementwise(np.where, condition, *choices) if choices else np.nonzero(condition)


@implements(np.clip)
def clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Value:
    """As `numpy.clip`."""
    low = next(bound for bound in (a_min, min, -math.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, math.inf) if bound is not None)
    if operand(a).dtype.kind != "f":  # An infinite bound would turn integers into floats.
        a = a if np.all(low == -math.inf) else np.maximum(a, low)
        return a if np.all(high == math.inf) else np.minimum(a, high)
    return elementwise(np.clip, a, low, high)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Value:
    """As `numpy.select`."""
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = where(condition, choice, default)
    return default


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Value:
    """As `numpy.isclose`."""
    close = elementwise(np.isclose, a, b, rtol, atol)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@implements(np.arccosh)
def arccosh(x: Value) -> Value:
    """As `numpy.arccosh`, through functions whose domain has the 0.5 that padding is given."""
    return 2 * np.arcsinh(np.sqrt((x - 1) / 2))


@implements(np.logaddexp2)
def logaddexp2(a: Any, b: Any) -> Value:
    """As `numpy.logaddexp2`."""
    return np.logaddexp(number_or_array(a) * _LN2, number_or_array(b) * _LN2) / _LN2


@implements(np.sinc)
def sinc(x: Value) -> Value:
    """As `numpy.sinc`."""
    angle = math.pi * np.where(x == 0, 1, x)
    return np.where(x == 0, 1, np.sin(angle) / angle)


@implements(np.fmax)
def fmax(a: Any, b: Any) -> Value:
    """As `numpy.fmax`."""
    return np.where(np.isnan(a), b, np.where(np.isnan(b), a, np.maximum(a, b)))


@implements(np.fmin)
def fmin(a: Any, b: Any) -> Value:
    """As `numpy.fmin`."""
    return -fmax(-a, -b)


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Value:
    """As `numpy.round`."""
    return np.rint(a * 10.0**decimals) / 10.0**decimals


@implements(np.nan_to_num)
def nan_to_num(x: Value, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    """As `numpy.nan_to_num`."""
    largest = np.finfo(x.dtype).max
    x = np.where(x == np.inf, largest if posinf is None else posinf, x)
    x = np.where(x == -np.inf, -largest if neginf is None else neginf, x)
    return np.where(np.isnan(x), nan, x)


@implements(np.astype, np.ndarray.astype)
def astype(
    x: Value, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
) -> Value:
    """As `numpy.ndarray.astype`."""
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError(f"cannot cast {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}")
    return apply(Cast(np.dtype(dtype)), x) if copy or x.dtype != dtype else x


@implements(np.copy)
def copy(a: Value, order: str = "K") -> Value:
    """As `numpy.copy`."""
    return apply(Cast(a.dtype), a)


implements(np.ndarray.conj)(np.conjugate)


@implements(np.real, np.ndarray.real)
def real(val: Value) -> Value:
    """As `numpy.real`."""
    return val


@implements(np.full_like)
def full_like(a: Value, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    """As `numpy.full_like`."""
    while shape is not None and type(a) is Tracer and a.interpreter.follows_time:
        a = a.interpreter.inner(a)  # In another shape, it has no share in the time axis.
    if type(fill_value) in (bool, int, float):
        return apply(Full(fill_value, dtype, shape), a)
    filled = full_like(a, 0, dtype, shape=shape)
    return (filled + fill_value).astype(filled.dtype)


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    """As `numpy.zeros_like`."""
    return full_like(a, 0, dtype, shape=shape)


@implements(np.ones_like)
def ones_like(a: Value, dtype: Any = None, *, shape: Any = None) -> Value:
    """As `numpy.ones_like`."""
    return full_like(a, 1, dtype, shape=shape)


def _without_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def rule(*args: Any, **kwargs: Any) -> Any:
        use = f"np.{function.__name__}"
        return function(*[concrete(x, use, needs_gradient=False) for x in args], **kwargs)

    return rule


# Their results are integers or truths.
for _function in (np.nonzero, np.searchsorted, np.digitize, np.allclose, np.array_equal):
    implements(_function)(_without_gradient(_function))
