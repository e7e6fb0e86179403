"""The shapes and dtypes of an operation's outputs, found without computing them.

A rule only has to notice operands that do not fit: the eager call that follows explains.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cfund._checks import FLOAT32, FLOAT64
from cfund._compile.graph import NotCompiled, Var
from cfund._convolution import ConvOptions
from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._ops.activations import Activate, AddActivate, Softmax
from cfund._ops.conv import Conv, Linear
from cfund._ops.elementwise import Cast, Detach, Elementwise, Full, Require
from cfund._ops.gates import PReLU
from cfund._ops.indexing import ArgSort, Assign, Index, Lookup, Take, TakeAlong, is_basic
from cfund._ops.joining import Concatenate, Pad, Roll
from cfund._ops.normalization import BatchNorm, LayerNorm
from cfund._ops.opaque import Losses, Opaque
from cfund._ops.products import Einsum, MatMul
from cfund._ops.random import Dropout, Noise
from cfund._ops.record_norms import ByChannel, RMSNorm, Standardize
from cfund._ops.recurrent import Recurrent
from cfund._ops.reductions import Reduce, RunningSum
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import Resize, ResizeWindows, Shuffle

Form: TypeAlias = tuple[Shape, np.dtype[Any]]

# Each gives the form of the output, a list for several, or None to leave it to `_by_running`.
RULES: dict[type[Op], Callable[..., Any]] = {}


def form_of(*kinds: type[Op]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make the decorated function the rule for these kinds of operation."""

    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def forms(op: Op, operands: Sequence[Any]) -> Any:
    """Return the form of the output of `op`, or a list if it gives a tuple."""
    rule = RULES.get(type(op))
    return (rule and rule(op, *operands)) or _by_running(op, operands)


def is_real(dtype: np.dtype[Any]) -> bool:
    """Tell whether kernels compute in `dtype`."""
    return dtype in (FLOAT32, FLOAT64)


@functools.lru_cache(maxsize=256)
def zeros(shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Return zeros that take no memory."""
    return np.broadcast_to(np.zeros((), dtype), shape)


def _by_running(op: Op, operands: Sequence[Any]) -> Form | list[Form]:
    """Run `op` on zeros, which costs nothing if it gives a view."""
    values = [
        x if type(x) is not Var else x.source.get() if x.source else zeros(x.shape, x.dtype)
        for x in operands
    ]
    with np.errstate(all="ignore"):
        y = op.run(*values)
    return [(part.shape, part.dtype) for part in y] if type(y) is tuple else (y.shape, y.dtype)


def _check(fits: bool) -> None:
    if not fits:
        raise ValueError("the operands do not fit the operation")


_conv_shape = functools.lru_cache(maxsize=1024)(ConvOptions.output_shape)


@form_of(Conv)
def _conv(op: Conv, x: Var, weight: Var, *others: Any) -> Form:
    unbatched = len(weight.shape) - len(x.shape)
    _check(x.dtype.kind == "f" and unbatched in (0, 1))
    shape = _conv_shape(op.options, (1,) * unbatched + x.shape, weight.shape)
    return shape[unbatched:], weight.dtype


@form_of(Linear)
def _linear(op: Linear, x: Var, weight: Var, *others: Any) -> Form:
    outputs, inputs = weight.shape[:: -1 if op.options.transposed else 1]
    _check(x.dtype.kind == "f" and x.shape[-1:] == (inputs,))
    return (*x.shape[:-1], outputs), weight.dtype


@form_of(Activate, Softmax, RMSNorm, Standardize, ByChannel, PReLU)
def _like_floats(op: Op, x: Var, *others: Any) -> Form | None:
    return (x.shape, x.dtype) if is_real(x.dtype) else None


@form_of(Dropout)
def _dropout(op: Dropout, x: Var) -> Form | None:
    return _like_floats(op, x) if not op.rank or x.ndim - op.rank in (1, 2) else None


@form_of(Detach, Noise, Require, Assign, Roll)
def _like(op: Op, x: Var, *others: Any) -> Form:
    return x.shape, x.dtype


@form_of(Cast)
def _cast(op: Cast, x: Var) -> Form:
    return x.shape, op.dtype


@form_of(AddActivate)
def _sum(op: AddActivate, a: Var, b: Var) -> Form | None:
    return _like_floats(op, a) if (a.shape, a.dtype) == (b.shape, b.dtype) else None


@form_of(Elementwise)
def _elementwise(op: Elementwise, *operands: Any) -> Form:
    shapes = {x.shape for x in operands if type(x) is Var}
    kinds: list[Any] = [x.dtype if type(x) is Var else type(x) for x in operands]
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    return shape, _result_dtype(op.function, *kinds)


@functools.lru_cache(maxsize=1024, typed=True)
def _result_dtype(function: Callable[..., Any], *kinds: Any) -> np.dtype[Any]:
    ones = [np.ones(1, kind) if isinstance(kind, np.dtype) else kind(1) for kind in kinds]
    with np.errstate(all="ignore"):
        return function(*ones).dtype  # type: ignore[no-any-return]


@form_of(Concatenate)
def _concatenation(op: Concatenate, *parts: Var) -> Form:
    (before, after), *others = {(x.shape[: op.axis], x.shape[op.axis + 1 :]) for x in parts}
    _check(not others)
    size = sum(x.shape[op.axis] for x in parts)
    return (*before, size, *after), np.result_type(*{x.dtype for x in parts})


def _resized(x: Var, axis: int, *sizes: int) -> Shape:
    """Return the shape of `x` with `sizes` in place of an axis."""
    return (*x.shape[:axis], *sizes, *x.shape[axis + 1 :])


def _dtype_after(op: Op, *operands: Any) -> Any:
    """Return the dtype that `op` gives on one cell of each operand."""
    y = op.run(*[np.ones((1,) * x.ndim, x.dtype) if type(x) is Var else x for x in operands])
    return (y[0] if type(y) is tuple else y).dtype


@form_of(Full)
def _full(op: Full, x: Var) -> Form:
    shape = x.shape if op.shape is None else np.broadcast_to(0, op.shape).shape
    return shape, np.dtype(x.dtype if op.dtype is None else op.dtype)


@form_of(Pad)
def _padded(op: Pad, x: Var) -> Form | None:
    size = op.before + x.shape[op.axis] + op.after
    return (_resized(x, op.axis, size), x.dtype) if x.size else None


@form_of(Index)
def _picked(op: Index, x: Var) -> Form | None:
    # With one more axis, which is empty, NumPy has no cells to copy.
    return None if is_basic(op.key) else (np.empty((*x.shape, 0))[op.key].shape[:-1], x.dtype)


@form_of(Take)
def _taken(op: Take, x: Var, indices: Var) -> Form | None:
    is_usual = x.size and indices.dtype.kind == "i"
    return (_resized(x, op.axis, *indices.shape), x.dtype) if is_usual else None


@form_of(TakeAlong)
def _taken_along(op: TakeAlong, x: Var, indices: Var) -> Form:
    _check(x.ndim == indices.ndim)
    return np.broadcast_shapes(_resized(x, op.axis, 1), indices.shape), x.dtype


@form_of(ArgSort)
def _order(op: ArgSort, x: Var) -> Form:
    return x.shape, np.dtype(np.intp)


@form_of(Reduce)
def _reduction(op: Reduce, x: Var) -> Form | None:
    is_sum = op.function in (np.sum, np.mean) and is_real(x.dtype)
    if not (is_sum or x.size):
        return None
    sizes = [(1,) * op.keepdims if axis in op.over else (n,) for axis, n in enumerate(x.shape)]
    return sum(sizes, ()), x.dtype if is_sum else _dtype_after(op, x)


@form_of(RunningSum)
def _running_sum(op: RunningSum, x: Var, lengths: Any, start: Var | None) -> list[Form]:
    dtype = _dtype_after(op, x, None, start)
    return [(x.shape, dtype), (_resized(x, op.axis, 1), dtype)]


@form_of(Einsum)
def _contraction(op: Einsum, *operands: Var) -> Form:
    sizes: dict[str, Shape] = {}
    for letters, x in zip(op.inputs, operands, strict=True):
        for letter, size in zip(letters, x.shape, strict=True):
            sizes[letter] = np.broadcast_shapes(sizes.get(letter, ()), size)
    return tuple(sizes[letter][0] for letter in op.output), _dtype_after(op, *operands)


@form_of(MatMul)
def _product(op: MatMul, a: Var, b: Var) -> Form:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return (*batch, a.shape[-2], b.shape[-1]), np.result_type(a.dtype, b.dtype)


@form_of(Lookup)
def _rows(op: Lookup, tokens: Var, table: Var) -> Form:
    _check(tokens.dtype.kind in "iu")
    return (*tokens.shape, table.shape[1]), table.dtype


@form_of(BatchNorm)
def _batch_norm(op: BatchNorm, x: Var, *others: Any) -> Form | list[Form]:
    _check(x.dtype.kind == "f" and len(x.shape) in op.ranks and x.shape[1] == op.channels)
    _check(not op.measures or x.size > op.channels)
    y = x.shape, op.dtype
    return [y, *[(state.shape, state.dtype) for state in others[3:6]]] if op.updates else y


@form_of(LayerNorm)
def _layer_norm(op: LayerNorm, x: Var, *others: Any) -> Form | None:
    _check(x.shape[-len(op.shape) :] == op.shape)
    return _like_floats(op, x) if op.dtype is None or op.dtype == x.dtype else None


@form_of(Pool, AdaptivePool, ResizeWindows)
def _pooled(op: Pool | AdaptivePool | ResizeWindows, x: Var) -> Form | None:
    if len(x.shape) != op.rank + 2 or not is_real(x.dtype) or not x.size:
        return None
    drops_space = isinstance(op, AdaptivePool) and op.drops_space
    return (*x.shape[:2], *(() if drops_space else op.output_size(x.shape[2:]))), x.dtype


@form_of(Resize)
def _resizing(op: Resize, x: Var) -> Form | None:
    return _pooled(op.windows[op.checked_rank(x.ndim)], x)  # type: ignore[no-any-return]


@form_of(Shuffle)
def _shuffled(op: Shuffle, x: Var) -> Form | None:
    r, (*batch, channels, height, width) = op.factor, x.shape
    return ((*batch, channels // r**2, height * r, width * r), x.dtype) if op.spreads else None


@form_of(Recurrent)
def _recurrent(op: Recurrent, x: Var, lengths: Any, *rest: Any) -> list[Form]:
    first, (weight, recurrent, *_) = rest[: op.states], rest[op.states :]
    _check(x.dtype.kind == "f" and len(x.shape) in (2, 3) and x.shape[-1] == weight.shape[1])
    state = op.state_shape(x.shape, recurrent.shape[1])
    _check(all(part is None or (part.shape, part.dtype.kind) == (state, "f") for part in first))
    steps = (*x.shape[:-1], op.directions * state[-1])
    y = (*state[1:-1], steps[-1]) if op.last_only else steps
    return [(shape, weight.dtype) for shape in (y, *[state] * op.states, *[steps] * op.keep_cells)]


@form_of(Losses)
def _losses(op: Losses, x: Var, target: Var) -> Form | None:
    # Only probabilities must not be zeros.
    if op.class_axis is None or x.dtype != target.dtype or not is_real(x.dtype):
        return None
    return (*x.shape[: op.class_axis], *x.shape[op.class_axis + 1 :]), x.dtype


@form_of(Opaque)
def _unknown(op: Opaque, *operands: Any) -> Form:
    raise NotCompiled("a module has its own vjp")
