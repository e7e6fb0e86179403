"""Rules that put operations in terms of those that ONNX has, while a model is traced."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._compile import expansions
from cfund._compile.expansions import RuleBook, constant
from cfund._compile.forms import forms as forms_of
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.activations import SIGMOID, Activate, AddActivate, Softmax, Softplus
from cfund._ops.conv import Conv, Linear
from cfund._ops.elementwise import Cast, Detach, Elementwise, Require, leak
from cfund._ops.gates import GLU
from cfund._ops.joining import Repeat
from cfund._ops.normalization import BatchNorm, LayerNorm
from cfund._ops.random import Dropout, Noise
from cfund._ops.record_norms import ByChannel, GroupNorm, RMSNorm
from cfund._ops.recurrent import Recurrent
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import Resize, Shuffle

EXPORTING = RuleBook()

for _rule, *_kinds in (
    (expansions.convert_input, Conv, Linear, BatchNorm, LayerNorm, Activate, Softmax),
    (expansions.convert_input, Pool, AdaptivePool, Resize),
    (expansions.add_batch, Conv, Pool, AdaptivePool),
    (expansions.add_then_activate, AddActivate),
    (expansions.skip_copy, Cast),
    (expansions.drop, Dropout),
    (expansions.noise, Noise),
    (expansions.glu, GLU),
    (expansions.repeat, Repeat),
    (expansions.scale_channels, ByChannel),
    (expansions.group_norm, GroupNorm),
):
    EXPORTING.rule(*_kinds)(_rule)

_SOFTPLUS = Activate(("softplus", 1.0))


def _is_negative(a: Value) -> Value:
    return (a < 0) | (1 / a < 0)  # Also -0.


def _remainder(a: Value, b: Value) -> Value:
    rest = np.fmod(a, b)
    return np.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _hypot(a: Value, b: Value) -> Value:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    return large * np.sqrt(1 + np.square(np.where(large == small, 1, small / large)))


def _arctan2(a: Value, b: Value) -> Value:
    angle = np.arctan(np.where(a == 0, a, a / b))
    return np.where(_is_negative(b), angle + np.copysign(math.pi, a), angle)


# Functions of floats. The forms near zero and infinity keep NumPy's accuracy there.
_OF_FLOATS: dict[str, Callable[..., Value]] = {
    "remainder": _remainder,
    "floor_divide": lambda a, b: np.rint((a - a % b) / b),
    "hypot": _hypot,
    "arctan2": _arctan2,
    "signbit": _is_negative,
    "copysign": lambda a, b: np.where(_is_negative(b), -abs(a), abs(a)),
    "heaviside": lambda a, b: np.where(a == 0, b, (np.sign(a) + 1) / 2),
    "trunc": lambda a: np.where(a < 0, np.ceil(a), np.floor(a)),
    "cbrt": lambda a: np.sign(a) * abs(a) ** (1 / 3),
    "exp2": lambda a: 2**a,
    "expm1": lambda a: np.tanh(a / 2) * (np.exp(a) + 1),
    "log2": lambda a: np.log(a) / math.log(2),
    "log10": lambda a: np.log(a) / math.log(10),
    "log1p": lambda a: np.where(a < 1, 2 * np.arctanh(a / (2 + a)), np.log(1 + a)),
    "logaddexp": lambda a, b: np.maximum(a, b) + apply(_SOFTPLUS, np.where(a == b, 0, -abs(a - b))),
    "logit": lambda a: np.log(a / (1 - a)),
    "expit": lambda a: apply(SIGMOID, a),
    **dict.fromkeys(["deg2rad", "radians"], lambda a: a * (math.pi / 180)),
    **dict.fromkeys(["rad2deg", "degrees"], lambda a: a * (180 / math.pi)),
    "isfinite": lambda a: abs(a) < math.inf,
    "isinf": lambda a: abs(a) == math.inf,
}
_OF_OTHERS: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(["floor", "ceil", "trunc", "rint"], lambda a: a),
    **dict.fromkeys(["isnan", "isinf"], lambda a: a != a),
    "isfinite": lambda a: a == a,
}
_OF_ANY: dict[str, Callable[..., Value]] = {
    **dict.fromkeys(["positive", "conjugate"], lambda a: a),
    "square": lambda a: a * a,
    "leak": leak,
    "not_equal": lambda a, b: ~(a == b),
    "isclose": lambda a, b, rtol, atol: (
        (a == b) | ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b))
    ),
}


def _operand_dtypes(function: Any, operands: tuple[Value, ...]) -> list[Any]:
    """Return the dtype that NumPy would compute with, for each operand."""
    if function.__name__.startswith("logical_"):
        return [np.dtype(bool)] * len(operands)
    if isinstance(function, np.ufunc):
        kinds = [
            getattr(x, "dtype", np.dtype(bool) if type(x) is bool else type(x)) for x in operands
        ]
        return list(function.resolve_dtypes((*kinds, None))[:-1])
    tests = [np.dtype(bool)] * (function is np.where)
    values = [getattr(x, "dtype", x) for x in operands[len(tests) :]]
    return tests + [np.result_type(*values)] * len(values)


@EXPORTING.rule(Elementwise)
def by_other_functions(op: Elementwise, *operands: Value) -> Value:
    """Make each operand an array of the dtype to compute in. Then spell out what ONNX lacks."""
    dtypes, name = _operand_dtypes(op.function, operands), op.function.__name__
    like = next(x for x in operands if type(x) is Tracer)
    alike = [
        x.astype(dtype, copy=False) if type(x) is Tracer else constant(like, x, (), dtype.name)
        for x, dtype in zip(operands, dtypes, strict=True)
    ]
    spelling = _OF_ANY.get(name) or (_OF_FLOATS if dtypes[0].kind == "f" else _OF_OTHERS).get(name)
    if spelling:
        return spelling(*alike)
    return None if list(map(id, alike)) == list(map(id, operands)) else apply(op, *alike)


@EXPORTING.rule(Detach, Require)
def unchanged(op: Detach | Require, x: Tracer) -> Value:
    """Leave out what serves only gradients and error messages."""
    return x


@EXPORTING.rule(Softplus)
def softplus(op: Softplus, x: Tracer) -> Value:
    """Apply the threshold, which ONNX's operator lacks."""
    return np.where(op.beta * x > op.threshold, x, apply(Activate(("softplus", op.beta)), x))


@EXPORTING.rule(RMSNorm)
def rms_norm(op: RMSNorm, x: Tracer, weight: Value) -> Value:
    """Spell out the equation."""
    y = x / np.sqrt(np.mean(x**2, tuple(range(-len(op.shape), 0)), keepdims=True) + op.eps)
    return y if weight is None else y * weight


@EXPORTING.rule(BatchNorm)
def measured_norm(op: BatchNorm, x: Tracer, lengths: Value, *others: Value) -> Value:
    """Spell out a norm that has no running statistics."""
    if not op.measures or lengths is not None:
        return None
    over = 0, *range(2, x.ndim)
    centred = x - x.mean(over, keepdims=True)
    y = centred / np.sqrt(np.square(centred).mean(over, keepdims=True) + op.eps)
    return apply(ByChannel(), y, *others[:2])


@EXPORTING.rule(Shuffle)
def shuffle(op: Shuffle, x: Tracer) -> Value:
    """Spell it out, but where it is DepthToSpace."""
    return None if op.spreads and x.ndim == 4 else expansions.shuffle(op, x)


@EXPORTING.rule(Recurrent)
def no_steps(op: Recurrent, x: Tracer, lengths: Value, *others: Value) -> Value:
    """Pass the state on, where a stream has no steps for the layer yet."""
    if x.size or op.keep_cells:
        return None
    forms = forms_of(op, [getattr(each, "value", None) for each in (x, None, *others)])
    given = None, *others[: op.states]
    y, *last = (
        np.zeros_like(x, dtype, shape=shape) if part is None else part.astype(dtype)
        for part, (shape, dtype) in zip(given, forms, strict=True)
    )
    return op.top_states(last[0]).reshape(y.shape) if op.last_only else y, *last


@EXPORTING.rule(Recurrent)
def one_sequence(op: Recurrent, x: Tracer, lengths: Value, *others: Value) -> Value:
    """Give a lone sequence an axis for the batch."""
    if x.ndim != 2 or op.keep_cells:
        return None
    state = [None if part is None else part[:, None] for part in others[: op.states]]
    y, *last = apply(
        op.replace(batch_first=False), x[:, None], lengths, *state, *others[op.states :]
    )
    return y[..., 0, :], *[part[:, 0] for part in last]
