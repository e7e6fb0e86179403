"""Rules that find a layer which has been written out in smaller operations.

People write layers so in NumPy, and exporters do in ONNX files. A trace applies these rules as
it goes, and the operations that they replace are then left unused.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from cfund._checks import Array
from cfund._compile.expansions import RuleBook
from cfund._compile.forms import is_real
from cfund._compile.graph import Var
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.activations import RELU, SIGMOID, Activate, Softmax
from cfund._ops.conv import Linear
from cfund._ops.elementwise import Cast, Elementwise
from cfund._ops.indexing import ALL, Index, Lookup, along
from cfund._ops.joining import Concatenate
from cfund._ops.normalization import LayerNorm
from cfund._ops.record_norms import RMSNorm, Standardize
from cfund._ops.reductions import Reduce
from cfund._ops.shapes import Transpose

SPELLINGS = RuleBook()

_DEEPEST = 6  # Operations in a polynomial.
_ROUNDINGS = 8  # By which a constant may differ from its exact value.


class _Step(NamedTuple):
    """How a value is computed. An operand is a `Var`, or a float if it is a lone constant."""

    name: str = ""
    operands: tuple[Any, ...] = ()

    @classmethod
    def of(cls, x: Any) -> _Step:
        """Return the elementwise step that gives `x`, or else one with no name."""
        op = type(x) is Var and x.node and x.node.op
        if type(op) is Elementwise:
            return cls(op.function.__name__, tuple(map(_plain, x.node.operands)))
        return cls(op.kernel[0], tuple(x.node.operands)) if type(op) is Activate else cls()

    def with_number(self, name: str) -> tuple[Any, float] | None:
        """Return the array and the number that a sum or a product is of."""
        if self.name == name:
            for x, number in (self.operands, self.operands[::-1]):
                if type(number) is float:
                    return x, number
        return None

    def scaled(self) -> tuple[Any, float] | None:
        """Return the array of which this is a multiple, and the factor."""
        if self.name == "divide" and type(self.operands[1]) is float and self.operands[1]:
            return self.operands[0], 1 / self.operands[1]
        return (self.operands[0], -1.0) if self.name == "negative" else self.with_number("multiply")


def _plain(x: Any) -> Any:
    x = x.value if type(x) is Tracer else x
    if type(x) is not Var:
        return float(x)
    return x if x.shape or (number := x.constant()) is None else float(number)


def _pending(op: Elementwise, operands: tuple[Value, ...], *wanted: np.ufunc) -> tuple[_Step, Any]:
    """Return the step that is about to be taken and its recorder, if it is wanted and on floats."""
    tracers = [x for x in operands if type(x) is Tracer] if op.function in wanted else []
    if not tracers or not all(is_real(x.dtype) for x in tracers):
        return _Step(), None
    return _Step(op.function.__name__, tuple(map(_plain, operands))), tracers[0].interpreter


# ---- Activations ----

_TANH_SLOPE = math.sqrt(2 / math.pi)

# Each is x * (a + b * f(p(x))). By the name of f: (a, b), the polynomial p, and the kernel.
_GATES: dict[str, tuple[tuple[float, ...], tuple[float, ...], tuple[str, float]]] = {
    "sigmoid": ((0, 1), (0, 1), ("silu", 0.0)),
    "ramp": ((0, 1), (1 / 2, 1 / 6), ("hardswish", 0.0)),  # A ramp clips to [0, 1].
    "erf": ((0.5, 0.5), (0, math.sqrt(0.5)), ("gelu", 0.0)),
    "tanh": ((0.5, 0.5), (0, _TANH_SLOPE, 0, _TANH_SLOPE * 0.044715), ("gelu", 1.0)),
}


def _polynomial(y: Any, x: Var, depth: int = _DEEPEST) -> Array | None:
    """Return `y` as a polynomial in `x`, by its coefficients from the constant up."""
    if y is x or type(y) is float:
        return np.array([0.0, 1.0] if y is x else [y])
    step = _Step.of(y) if depth else _Step()
    if scaled := step.scaled():
        step = _Step("multiply", scaled)
    if step.name not in ("add", "subtract", "multiply", "square"):
        return None
    parts = []
    for operand in step.operands:
        if (part := _polynomial(operand, x, depth - 1)) is None:
            return None
        parts.append(part)
    if step.name in ("multiply", "square"):
        return np.convolve(parts[0], parts[-1])
    return np.polyadd(parts[0][::-1], parts[1][::-1] * (1 if step.name == "add" else -1))[::-1]


def _gate(y: Any, x: Var) -> tuple[str, Array, Array] | None:
    """Return `y` as ``a + b * f(p(x))``: the name of f, (a, b) and p."""
    step, outer = _Step.of(y), np.array([0.0, 1.0])
    for _ in range(_DEEPEST):
        if found := step.scaled():
            outer[1] *= found[1]
        elif found := step.with_number("add"):
            outer[0] += outer[1] * found[1]
        else:
            break
        step = _Step.of(found[0])
    ramps: dict[str, Any] = {"relu6": (0.0, 6.0), "hardsigmoid": (-3.0, 3.0)}
    bounds = step.operands[1:] if step.name == "clip" else ramps.get(step.name)
    if not (bounds or step.name in _GATES) or (inner := _polynomial(step.operands[0], x)) is None:
        return None
    if not bounds:
        return step.name, outer, inner
    low, high = bounds
    if type(low) is not float or type(high) is not float or not 0 < high - low < math.inf:
        return None
    if step.name != "hardsigmoid":
        outer = np.array([outer[0] + outer[1] * low, outer[1] * (high - low)])
    return "ramp", outer, np.append(inner[0] - low, inner[1:]) / (high - low)


def _multiples(y: Any, step: _Step) -> Iterator[tuple[Any, _Step, float]]:
    """Yield `y`, and each value of which it is a multiple, with its step and the factor."""
    factor = 1.0
    for _ in range(_DEEPEST):
        yield y, step, factor
        if not (found := step.scaled()):
            return
        y, step, factor = found[0], _Step.of(found[0]), factor * found[1]


def _is_near(found: Array, exact: tuple[float, ...], dtype: np.dtype[Any]) -> bool:
    tolerance = _ROUNDINGS * np.finfo(dtype).eps
    return len(found) == len(exact) and all(abs(found - exact) <= tolerance * np.abs(exact))


@SPELLINGS.rule(Elementwise)
def gate_by_itself(op: Elementwise, *operands: Value) -> Value:
    """SiLU, Hardswish and GELU are ``x * gate(x)``, wherever their constants are put."""
    step, recorder = _pending(op, operands, np.multiply, np.divide)
    if not step.name:
        return None
    *_, (_, product, scale) = _multiples(None, step)
    if product.name != "multiply" or float in map(type, product.operands):
        return None
    for gated, gate in (product.operands, product.operands[::-1]):
        for x, _, factor in _multiples(gated, _Step.of(gated)):
            if type(x) is Var and (found := _gate(gate, x)):
                outer, inner, kernel = _GATES[found[0]]
                if _is_near(found[1] * scale * factor, outer, x.dtype) and _is_near(
                    found[2], inner, x.dtype
                ):
                    return apply(Activate(kernel), recorder.tracer(x))
    return None


@SPELLINGS.rule(Elementwise)
def mish(op: Elementwise, *operands: Value) -> Value:
    """Find ``x * tanh(softplus(x))``."""
    step, recorder = _pending(op, operands, np.multiply)
    for x, gate in itertools.permutations(step.operands, 2):
        (inner,) = outer.operands if (outer := _Step.of(gate)).name == "tanh" else (None,)
        if _Step.of(inner) == ("softplus", (x,)) and inner.node.op.kernel[1] == 1:
            return apply(Activate(("mish", 0.0)), recorder.tracer(x))
    return None


@SPELLINGS.rule(Elementwise)
def logistic(op: Elementwise, *operands: Value) -> Value:
    """Read ``a / (1 + exp(-x))`` as ``a * sigmoid(x)``."""
    step, recorder = _pending(op, operands, np.divide)
    power, one = (step.name and _Step.of(step.operands[1]).with_number("add")) or (None, 0)
    exponential = _Step.of(power)
    x, sign = (exponential.name == "exp" and _Step.of(exponential.operands[0]).scaled()) or (0, 0)
    if (one, sign) != (1, -1):
        return None
    y = apply(SIGMOID, recorder.tracer(x))
    return y if type(step.operands[0]) is float and step.operands[0] == 1 else operands[0] * y


_CLIPS: dict[Any, Activate] = {(0, np.inf): RELU, (0, 6): Activate(("relu6", 0.0))}


@SPELLINGS.rule(Elementwise)
def clip_at_zero(op: Elementwise, x: Value, *bounds: Value) -> Value:
    """``maximum(x, 0)`` is a ReLU and ``clip(x, 0, 6)`` a ReLU6, but for their slopes at ties."""
    if op.function not in (np.maximum, np.clip):
        return None
    x, *limits = (x, *bounds) if type(x) is Tracer else (*bounds, x)
    if Tracer in map(type, limits) or x.value.needs or not is_real(x.dtype):
        return None
    activation = _CLIPS.get((*limits, np.inf)[:2])
    return activation and apply(activation, x)


# ---- Norms and softmax ----


def _summed(y: Any) -> tuple[Var, tuple[int, ...]] | None:
    """Return what `y` is a sum of, and over which axes, if it keeps them."""
    op = type(y) is Var and y.node and y.node.op
    is_sum = type(op) is Reduce and op.function is np.sum and op.keepdims
    return (y.node.operands[0], tuple(sorted(op.over))) if is_sum else None  # type: ignore[union-attr]


def _averaged(y: Any) -> tuple[Var, tuple[int, ...]] | None:
    """Do `_summed` for a mean."""
    total, factor = _Step.of(y).scaled() or (None, 0)
    found = _summed(total)
    return found if found and factor == 1 / math.prod(found[0].shape[i] for i in found[1]) else None


def _uncentred(y: Any, axes: tuple[int, ...]) -> Var | None:
    """Return `x`, if `y` is ``x - x.mean(axes)``."""
    step = _Step.of(y)
    is_centred = step.name == "subtract" and _averaged(step.operands[1]) == (step.operands[0], axes)
    return step.operands[0] if is_centred else None


def _quotients(step: _Step) -> list[tuple[Any, Any]]:
    """Return each way to read a step as a numerator and a denominator."""
    if step.name != "multiply":
        return [step.operands] if step.name == "divide" else []
    found = []
    for x, factor in (step.operands, step.operands[::-1]):
        name, parts = _Step.of(factor)
        if name == "reciprocal" or (name == "divide" and type(parts[0]) is float and parts[0] == 1):
            found.append((x, parts[-1]))
    return found


@SPELLINGS.rule(Elementwise)
def norm(op: Elementwise, *operands: Value) -> Value:
    """``y / sqrt(mean(y²) + eps)`` is an RMS norm, and a layer norm if `y` has been centred."""
    step, recorder = _pending(op, operands, np.multiply, np.divide)
    for y, root in _quotients(step):
        name, inside = _Step.of(root)
        variance, eps = (name == "sqrt" and _Step.of(inside[0]).with_number("add")) or (None, 0)
        if not 0 < eps < math.inf or not (found := _averaged(variance)) or not found[0].size:
            continue
        (name, factors), axes = _Step.of(found[0]), found[1]
        if name not in ("square", "multiply") or factors[0] is not factors[-1]:
            continue
        x = _uncentred(y, axes)
        if factors[0] is y or (x and _uncentred(factors[0], axes) is x):
            return _normalised(recorder.tracer(x or y), axes, eps, bool(x))
    return None


def _normalised(x: Value, axes: tuple[int, ...], eps: float, centres: bool) -> Value:
    """Apply the norm, if the kernels can take it in the layout that `x` is likely to have."""
    if centres and x.ndim > 3 and axes == tuple(range(2, x.ndim)):
        return apply(Standardize(x.shape[1], eps), x)
    if x.ndim > 3 and axes == (1,):
        return np.moveaxis(_normalised(np.moveaxis(x, 1, -1), (x.ndim - 1,), eps, centres), -1, 1)
    if not axes or axes != tuple(range(axes[0], x.ndim)):
        return None
    shape = x.shape[axes[0] :]
    if centres:
        return apply(LayerNorm(shape, x.dtype, eps), x, None, None)
    return apply(RMSNorm(shape, eps), x, None)


@SPELLINGS.rule(Elementwise)
def softmax(op: Elementwise, *operands: Value) -> Value:
    """``exp(x - top) / sum(exp(x - top))``, whatever `top` is along the axis."""
    step, recorder = _pending(op, operands, np.divide)
    for powers, total in _quotients(step):
        (name, exponents), (terms, axes) = _Step.of(powers), _summed(total) or (None, ())
        if name != "exp" or terms is not powers or len(axes) != 1:
            continue
        name, parts = _Step.of(exponents[0])
        if name == "subtract" and tuple(map(np.shape, parts)) == (exponents[0].shape, total.shape):
            return apply(Softmax(axes[0], False), recorder.tracer(parts[0]))
    return None


# ---- Moving cells ----


def _row_of(tokens: Array, count: int) -> Array:
    """Return each token as an index, and `count` for one that is out of range."""
    return np.minimum(tokens.astype(np.intp).view(np.uintp), count).view(np.intp)


@SPELLINGS.rule(Linear)
def one_hot_product(op: Linear, x: Tracer, weight: Tracer, bias: Value, *others: Value) -> Value:
    """Take a product with one-hot rows as a look-up, of the matrix's rows or else of zeros."""
    truths = x.value
    while truths.node and type(truths.node.op) is Cast:
        truths = truths.node.operands[0]
    step, count = _Step.of(truths), x.shape[-1]
    if step.name != "equal" or others or op.activation or op.options.transposed:
        return None
    for tokens, places in (step.operands, step.operands[::-1]):
        if not type(tokens) is type(places) is Var or (numbers := places.constant()) is None:
            continue
        is_range = places.size == count and np.array_equal(numbers.ravel(), range(count))
        if is_range and tokens.shape == (*x.shape[:-1], 1) and tokens.dtype.kind in "iu":
            table = np.pad(weight.T, [(0, 1), (0, 0)])
            rows = apply(Elementwise(_row_of), x.interpreter.tracer(tokens)[..., 0], count)  # type: ignore[attr-defined]
            return apply(Lookup(), rows, table if bias is None else table + bias)
    return None


def _slice_of(x: Tracer, axis: int) -> tuple[Var, range]:
    """Return what `x` is a part of along an axis, and which; or else itself."""
    node = x.value.node
    if node and type(node.op) is Index and {*map(type, key := node.op.key)} == {slice}:
        whole, part = node.operands[0], cast(slice, key[axis])
        if all(item == ALL for i, item in enumerate(key) if i != axis):
            return whole, range(whole.shape[axis])[part]
    return x.value, range(x.shape[axis])


@SPELLINGS.rule(Concatenate)
def rejoin(op: Concatenate, *parts: Tracer) -> Value:
    """Put back together what a split has parted, so that its kernel can write it in its place."""
    slices = [_slice_of(x, op.axis) for x in parts]
    for i, ((whole, first), (other, second)) in enumerate(itertools.pairwise(slices)):
        if whole is other and (first.step, second.step, first.stop) == (1, 1, second.start):
            both = parts[i].interpreter.tracer(whole)  # type: ignore[attr-defined]
            if len(first) + len(second) < whole.shape[op.axis]:
                both = both[along(op.axis, slice(first.start, second.stop))]
            return apply(op, *parts[:i], both, *parts[i + 2 :])
    return None


@SPELLINGS.rule(Transpose)
def transpose_once(op: Transpose, x: Tracer) -> Value:
    """Two transposes are one, or none: as around each layer of a channels-last model."""
    if op.order == tuple(range(x.ndim)):
        return x
    if not (node := x.value.node) or type(node.op) is not Transpose:
        return None
    source = node.operands[0]
    source.uses += x.value.uses > 1  # The first transpose then stays.
    order = tuple(node.op.order[axis] for axis in op.order)
    return apply(Transpose(order), x.interpreter.tracer(source))  # type: ignore[attr-defined]
