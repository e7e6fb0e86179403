"""Rules that put operations in terms of the few that have kernels.

Each is written as a model's own code would be. What no rule takes, and no kernel, runs in NumPy.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cfund._checks import FLOAT64, Array, compute_dtype
from cfund._compile.forms import forms, is_real, zeros
from cfund._compile.primitives import Compare, Drop, Extreme
from cfund._compile.recorder import is_static, operands_of
from cfund._convolution import ConvOptions, borders, conv_options
from cfund._core.op import Memo, Op
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.activations import SIGMOID, Activate, AddActivate, Softmax
from cfund._ops.conv import Conv, Linear, folded
from cfund._ops.elementwise import Cast, Detach, Elementwise, Full, leak
from cfund._ops.gates import GLU, PReLU
from cfund._ops.indexing import ArgSort, Index, Take, TakeAlong, along
from cfund._ops.joining import NUMPY_MODES, Concatenate, Pad, Repeat, Roll
from cfund._ops.normalization import BatchNorm, LayerNorm
from cfund._ops.products import Einsum, MatMul
from cfund._ops.random import Dropout, Noise
from cfund._ops.record_norms import ByChannel, GroupNorm, Standardize, has_large_planes
from cfund._ops.reductions import Reduce
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import Resize, Shuffle

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


class RuleBook(collections.defaultdict[type[Op], list[Callable[..., Any]]]):
    """The rules for each kind of operation, in the order to try them."""

    def __init__(self, *others: RuleBook) -> None:
        super().__init__(list)
        for other in others:
            for kind, rules in other.items():
                self[kind] += rules

    def rule(self, *kinds: type[Op]) -> Callable[[_Rule], _Rule]:
        """Add the decorated function, for these kinds."""

        def register(function: _Rule) -> _Rule:
            for kind in kinds:
                self[kind].append(function)
            return function

        return register


EXPANSIONS = RuleBook()
LEFTOVERS = RuleBook()  # For what a convolution can take on, once it has had its chance.

_VECTOR = 16  # Elements in the widest.
_TANH = Activate(("tanh", 0.0))
_LINEAR = Linear(conv_options(0))
_MIRRORED = {np.greater: np.less, np.greater_equal: np.less_equal}
_COMPARISONS = {np.less, np.less_equal, np.equal, np.not_equal, *_MIRRORED}


def _result_dtype(op: Op, *operands: Value) -> np.dtype[Any]:
    form: Any = forms(op, [x.value if type(x) is Tracer else x for x in operands])
    return (form[0] if type(form) is list else form)[1]  # type: ignore[no-any-return]


def constant(like: Tracer, value: Any, shape: tuple[int, ...], dtype: Any = None) -> Value:
    """Return an array of one number, which takes no memory, in the graph that `like` is in."""
    recorder: Any = like.interpreter
    array = np.broadcast_to(np.array(value).astype(dtype or like.dtype), shape)
    return recorder.tracer(recorder.var(array))


class _Fold(Op):
    """The weight and the bias of a `Conv` that has taken a BatchNorm on."""

    options: ConvOptions
    eps: float

    def run(self, *operands: Any) -> tuple[Array, Array]:
        return folded(self.options, self.eps, *operands)


@EXPANSIONS.rule(Conv, Linear)
def fold_weights(op: Conv, x: Tracer, *weights: Value) -> Value:
    """Folded weights are static, so they are worked out only when the layers' own change."""
    if (eps := op.norm_eps) is None:
        return None
    recorder: Any = x.interpreter
    values: list[Any] = [None if each is None else each.value for each in weights]

    def fold() -> Any:
        return tuple(map(recorder.var, apply(_Fold(op.options, eps), *weights)))

    is_static = all(each is None or each.is_static for each in values)
    both = values[0].recall("fold", (op, values[1:]), fold) if is_static else fold()
    return apply(op.unfolded, x, *map(recorder.tracer, both))


# ---- Dtypes and batches ----


@EXPANSIONS.rule(Conv, Linear, BatchNorm, LayerNorm, Activate, Softmax, Pool, AdaptivePool, Resize)
def convert_input(op: Op, x: Tracer, *others: Value) -> Value:
    """Make the conversion that a kernel's input would get."""
    if x.dtype.kind != "f":
        _result_dtype(op, x, *others)  # It raises if the operation takes floats alone.
    if isinstance(op, Conv):
        wanted = others[0].dtype
    else:
        wanted = getattr(op, "dtype", None) or compute_dtype(x=zeros((), x.dtype))
    return None if x.dtype == wanted else apply(op, x.astype(wanted), *others)


@EXPANSIONS.rule(Conv, Pool, AdaptivePool)
def add_batch(op: Conv | Pool | AdaptivePool, x: Tracer, *others: Value) -> Value:
    """Give a lone sample an axis for the batch."""
    rank = others[0].ndim - 2 if isinstance(op, Conv) else op.rank
    return apply(op, x[None], *others)[0] if x.ndim == rank + 1 else None


@EXPANSIONS.rule(Cast)
def skip_copy(op: Cast, x: Tracer) -> Value:
    """Values never change, so they need no copies."""
    return x if x.dtype == op.dtype else None


@EXPANSIONS.rule(Concatenate)
def join_alike(op: Concatenate, *parts: Tracer) -> Value:
    """Leave out empty parts, and give the rest one dtype."""
    dtype = np.result_type(*{x.dtype for x in parts})
    kept = [x.astype(dtype, copy=False) for x in parts if x.shape[op.axis]] or [parts[0]]
    if len(kept) == 1:
        return kept[0].astype(dtype, copy=False)
    return None if list(map(id, kept)) == list(map(id, parts)) else apply(op, *kept)


# ---- Elementwise ----


def _as_floats(x: Value, dtype: np.dtype[Any], is_condition: bool = False) -> Value:
    """Return an operand in `dtype`. The truths that a comparison gives never leave its kernel."""
    if type(x) is not Tracer or x.dtype == dtype:
        return x
    op = x.value.node and x.value.node.op
    if x.dtype == bool and type(op) is Elementwise:
        inner = operands_of(x)
        kinds = {part.dtype for part in inner if type(part) is Tracer}
        if op.function in _COMPARISONS and kinds == {dtype}:
            order = -1 if op.function in _MIRRORED else 1
            return apply(Compare(_MIRRORED.get(op.function, op.function), dtype), *inner[::order])
        if op.function in _LOGIC and kinds == {np.dtype(bool)}:
            return _LOGIC[op.function](*[_as_floats(part, dtype) for part in inner])
    return (x != 0 if is_condition and x.dtype != bool else x).astype(dtype)


_LOGIC: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys([np.bitwise_and, np.logical_and], np.multiply),
    **dict.fromkeys([np.bitwise_or, np.logical_or], np.maximum),
    **dict.fromkeys([np.invert, np.logical_not], lambda truths: 1 - truths),
}

_POWERS: dict[float, Callable[[Any], Any]] = {
    1: lambda x: x,
    2: np.square,
    3: lambda x: np.square(x) * x,
    4: lambda x: np.square(np.square(x)),
    0.5: np.sqrt,
    -0.5: lambda x: 1 / np.sqrt(x),
    -1: np.reciprocal,
}


@EXPANSIONS.rule(Elementwise)
def in_one_dtype(op: Elementwise, *operands: Value) -> Value:
    """Convert the operands as NumPy would."""
    kinds = {x.dtype for x in operands if type(x) is Tracer}
    dtype = _result_dtype(op, *operands)
    if kinds == {dtype} or not is_real(dtype) or any(kind.kind == "c" for kind in kinds):
        return None
    tests = op.function is np.where
    return apply(op, *[_as_floats(x, dtype, tests and not i) for i, x in enumerate(operands)])


@EXPANSIONS.rule(Cast)
def count_truths(op: Cast, x: Tracer) -> Value:
    """Keep ``(a > b).astype(float)`` in a kernel."""
    inner = x.value.node and x.value.node.op
    compares = x.dtype == bool and type(inner) is Elementwise and inner.function in _COMPARISONS
    is_alike = compares and all(getattr(y, "dtype", op.dtype) == op.dtype for y in operands_of(x))
    return _as_floats(x, op.dtype) if is_alike and is_real(op.dtype) else None


@EXPANSIONS.rule(Elementwise)
def by_other_name(op: Elementwise, x: Value, *others: Value) -> Value:
    """Use the kernels that some of NumPy's and SciPy's functions have under other names."""
    if type(x) is not Tracer or not is_real(x.dtype):
        return None
    name = op.function.__name__
    if name == "power" and type(others[0]) in (int, float) and others[0] in _POWERS:
        return _POWERS[others[0]](x)
    if name in ("tanh", "expit"):
        return apply(_TANH if name == "tanh" else SIGMOID, x)
    return x if name == "positive" else None


@EXPANSIONS.rule(AddActivate)
def add_then_activate(op: AddActivate, a: Tracer, b: Tracer) -> Value:
    """Apart, so that the same rules join them as they would ``activation(a + b)``."""
    return apply(op.activation, a + b)


@EXPANSIONS.rule(Full)
def fill(op: Full, x: Tracer) -> Value:
    """Use a constant, since the operand gives nothing but a shape."""
    return constant(x, op.fill, *forms(op, [x.value]))


@EXPANSIONS.rule(Noise)
def noise(op: Noise, x: Tracer, values: Tracer) -> Value:
    """Use the values that were drawn, likewise."""
    return values


@EXPANSIONS.rule(Dropout)
def drop(op: Dropout, x: Tracer) -> Value:
    """Make the key an input."""
    x = x.astype(_result_dtype(op, x), copy=False)
    if op.key is None:
        return x
    key = x.interpreter.tracer(op.key.var)  # type: ignore[attr-defined]
    if not op.rank:
        return apply(Drop(op.p), x, key)
    return x * apply(Drop(op.p), constant(x, 1, x.shape[: -op.rank] + (1,) * op.rank), key)


def _by_channel(array: Value, ndim: int) -> Value:
    return array.reshape(-1, *[1] * (ndim - 2)) if ndim > 1 else array.reshape(())


@EXPANSIONS.rule(ByChannel)
def scale_channels(op: ByChannel, x: Tracer, weight: Value, bias: Value) -> Value:
    """Multiply and add, unless the norm that gives `x` can."""
    node = x.value.node if type(x) is Tracer else None
    if node and type(node.op) is BatchNorm and node.op.sample_groups:
        source, _, *others = operands_of(x)
        if not (node.op.activation or any(each is not None for each in others)):
            return apply(node.op, source, None, weight, bias, *others[2:])
    y = x if weight is None else x * _by_channel(weight, x.ndim)
    return y if bias is None else y + _by_channel(bias, x.ndim)


@EXPANSIONS.rule(PReLU)
def prelu(op: PReLU, x: Tracer, weight: Tracer) -> Value:
    """Line the slopes up with the channels."""
    return apply(Elementwise(leak), x, _by_channel(weight, x.ndim))


@EXPANSIONS.rule(GLU)
def glu(op: GLU, x: Tracer) -> Value:
    """Spell out the equation."""
    values, gates = np.split(x, 2, op.axis)
    return values * apply(SIGMOID, gates)


# ---- Sums ----


@EXPANSIONS.rule(Reduce)
def sum_in_place(op: Reduce, x: Tracer) -> Value:
    """Make a mean a sum, and let a sum keep its axes."""
    if op.function not in (np.sum, np.mean) or not is_real(x.dtype) or not x.size:
        return None
    if op.function is np.mean:
        return x.sum(op.over, keepdims=op.keepdims) / math.prod(x.shape[i] for i in op.over)
    return None if op.keepdims else np.squeeze(x.sum(op.over, keepdims=True), op.over)


@EXPANSIONS.rule(Reduce)
def greatest_by_pool(op: Reduce, x: Tracer) -> Value:
    """Take a maximum over adjacent axes by pooling."""
    first, last = min(op.over, default=0), max(op.over, default=0)
    is_adjacent = len(op.over) == last + 1 - first
    if not (op.function in (np.max, np.min) and is_adjacent and is_real(x.dtype) and x.size):
        return None
    if x.value.needs:  # A pool's gradient would go to one of several equal cells.
        y = apply(Extreme(op.over), apply(op.replace(keepdims=True), apply(Detach(), x)), x)
        return y if op.keepdims else np.squeeze(y, op.over)
    if op.function is np.min:
        return -apply(op.replace(function=np.max), -x)
    before, after = x.shape[:first], x.shape[last + 1 :]
    lines = x.reshape(math.prod(before), -1, math.prod(after)).mT
    width = math.gcd(lines.shape[2], _VECTOR)
    if not after and len(before) < 2 and width > 1 and lines.shape[2] > _VECTOR**2:
        lines = x.reshape(len(lines), -1, width).max(1)[:, None]  # A vector at a time, first.
    if len(before) > 1 and not after:  # Axis 1 may vary fastest, so it stays apart.
        lines = x.reshape(before[0], math.prod(before[1:]), -1)
    y = apply(AdaptivePool(1, True, sizes=(1,)), lines)
    return y.reshape(*before, *[1] * (len(op.over) * op.keepdims), *after)


@EXPANSIONS.rule(AdaptivePool)
def global_pool(op: AdaptivePool, x: Tracer) -> Value:
    """Take the average of all cells as a mean, which can join what comes before it."""
    if not op.maximum and set(op.sizes) == {1}:
        return x.mean(tuple(range(2, x.ndim)), keepdims=not op.drops_space)
    return apply(op.replace(drops_space=False), x).reshape(x.shape[:2]) if op.drops_space else None


@EXPANSIONS.rule(Resize)
def resize_windows(op: Resize, x: Tracer) -> Value:
    """Windows of one or two cells along each axis."""
    return apply(op.windows[op.checked_rank(x.ndim)], x)


@EXPANSIONS.rule(GroupNorm)
def group_norm(op: GroupNorm, x: Tracer, weight: Value, bias: Value) -> Value:
    """Take its two halves, which have rules of their own."""
    y = apply(op.of, x)
    return y if weight is None and bias is None else apply(ByChannel(), y, weight, bias)


@EXPANSIONS.rule(Standardize)
def standardize(op: Standardize, x: Tracer) -> Value:
    """Take a layer norm of each group; or if the planes are large, a norm in any layout."""
    if has_large_planes(x.shape) and op.eps and is_real(x.dtype):
        norm = BatchNorm(x.shape[1], (x.ndim,), x.dtype, op.eps, None, True, False, Memo())
        return apply(norm.replace(sample_groups=op.groups), x, *[None] * 6)
    rows = x.reshape(len(x) * op.groups, -1)
    return apply(LayerNorm(rows.shape[1:], x.dtype, op.eps), rows, None, None).reshape(x.shape)


# ---- Products ----


@EXPANSIONS.rule(MatMul)
def as_layer(op: MatMul, a: Tracer, b: Tracer) -> Value:
    """Take a product with one matrix as a linear layer, and with many as one in groups."""
    if a.dtype != b.dtype or not (is_real(a.dtype) and a.size and b.size):
        return None
    if b.ndim == 2:
        return apply(_LINEAR, a, b.T, None)
    if a.ndim == 2:
        columns = b.reshape(-1, *b.shape[-2:])
        y = apply(Conv(conv_options(1)), columns, a[:, :, None], None)
        return y.reshape(*b.shape[:-2], *y.shape[1:])
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (np.broadcast_to(x, batch + x.shape[-2:]).mT for x in (a, b))
    (depth, rows), columns, groups = left.shape[-2:], b.shape[-1], math.prod(batch)
    operands = left.reshape(1, groups * depth, rows), right.reshape(groups * columns, depth, 1)
    y = apply(Conv(conv_options(1, groups=groups)), *operands, None)
    return y.reshape(*batch, columns, rows).mT


@EXPANSIONS.rule(Einsum)
def as_product(op: Einsum, a: Tracer, *others: Tracer) -> Value:
    """Take a sum over axes that two operands share as a stack of matrix products."""
    if len(others) != 1 or not (a.dtype == others[0].dtype and is_real(a.dtype)):
        return None
    (left, right), b = op.inputs, others[0]
    sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch, depth = ([c for c in left if c in right and (c in op.output) == kept] for kept in (1, 0))
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]
    is_plain = tuple(map(sizes.get, left)) == a.shape and set(rows + columns) <= set(op.output)
    if not (depth and is_plain and a.size and b.size):
        return None

    def matrices(x: Tracer, letters: str, *groups: list[str]) -> Value:
        order = [letters.index(c) for group in (batch, *groups) for c in group]
        merged = [math.prod(sizes[c] for c in group) for group in groups]
        return x.transpose(order).reshape(*[sizes[c] for c in batch], *merged)

    y, letters = (
        matrices(a, left, rows, depth) @ matrices(b, right, depth, columns),
        batch + rows + columns,
    )
    return y.reshape([sizes[c] for c in letters]).transpose([letters.index(c) for c in op.output])


@EXPANSIONS.rule(Conv)
def pad_first(op: Conv, x: Tracer, weight: Tracer, *others: Value) -> Value:
    """Pad beforehand, since the kernels pad with zeros alone."""
    if op.options.padding_mode == "zeros":
        return None
    options, pads = op.options.unpadded(x.shape[2:], weight.shape[2:], True)
    borders.check(x.shape[2:], pads, op.options.padding_mode)
    padded = np.pad(x, [(0, 0), (0, 0), *pads], NUMPY_MODES[op.options.padding_mode])  # type: ignore[call-overload]
    return apply(op.replace(options=options), padded, weight, *others)


# ---- Moving cells ----


@EXPANSIONS.rule(ArgSort)
def sort_one(op: ArgSort, x: Tracer) -> Value:
    """One cell is in order, as is a batch of one sequence that is sorted by length."""
    return constant(x, 0, x.shape, np.intp) if x.shape[op.axis] == 1 else None


@EXPANSIONS.rule(Index)
def pick_by_slice(op: Index, x: Tracer) -> Value:
    """Take evenly spaced places as a slice, which is a view."""
    spots = [i for i, item in enumerate(op.key) if type(item) is not slice]
    if len(spots) != 1 or np.ndim(places := op.key[axis := spots[0]]) != 1 or not len(places):
        return None
    step = int(places[1]) - int(places[0]) if len(places) > 1 else 1
    if step < 1 or not np.array_equal(
        places, np.arange(x.shape[axis])[places[0] :: step][: len(places)]
    ):
        return None
    return x[(*op.key[:axis], slice(places[0], places[-1] + 1, step), *op.key[axis + 1 :])]


@EXPANSIONS.rule(Take, TakeAlong)
def pick_by_constants(op: Take | TakeAlong, x: Tracer, indices: Tracer) -> Value:
    """Take a list of places that no data or weight decides as an index."""
    if indices.ndim != 1 or (places := indices.value.constant()) is None:
        return None
    return x[along(op.axis, places)]


@EXPANSIONS.rule(Roll)
def roll(op: Roll, x: Tracer) -> Value:
    """Join the end and the start."""
    cut = -op.shift % max(x.shape[op.axis], 1)
    return np.concatenate(np.split(x, [cut], op.axis)[::-1], op.axis)


@EXPANSIONS.rule(Repeat)
def repeat(op: Repeat, x: Tracer) -> Value:
    """Add an axis that repeats, and merge it with the one before."""
    before, size, after = x.shape[: op.axis], x.shape[op.axis], x.shape[op.axis + 1 :]
    spread = np.broadcast_to(x[along(op.axis + 1, None)], (*before, size, op.count, *after))
    return spread.reshape(*before, size * op.count, *after)


@EXPANSIONS.rule(Shuffle)
def shuffle(op: Shuffle, x: Tracer) -> Value:
    """Split, reorder and merge the axes."""
    r, (*batch, channels, height, width) = op.factor, x.shape
    if op.spreads:
        squares = x.reshape(-1, channels // r**2, r, r, height, width).transpose(0, 1, 4, 2, 5, 3)
        return squares.reshape(*batch, -1, height * r, width * r)
    rows, columns = height // r, width // r
    squares = x[..., : rows * r, : columns * r].reshape(-1, channels, rows, r, columns, r)
    return squares.transpose(0, 1, 3, 5, 2, 4).reshape(*batch, channels * r**2, rows, columns)


@LEFTOVERS.rule(Pad)
def pad_by_joining(op: Pad, x: Tracer) -> Value:
    """Join the borders to `x`, whose kernel can then write between them."""
    size = x.shape[op.axis]
    if not size or (op.mode != "constant" and max(op.before, op.after) >= size):
        return None

    def cells(start: int | None, stop: int | None, step: int = 1) -> Value:
        return x[along(op.axis, slice(start, stop, step))]

    ends = {
        "constant": lambda: [constant(x, fill, ()) for fill in op.fills],
        "edge": lambda: [cells(0, 1), cells(-1, None)],
        "wrap": lambda: [cells(size - op.before, None), cells(0, op.after)],
        "reflect": lambda: [cells(op.before, 0, -1), cells(-2, -2 - op.after, -1)],
        "symmetric": lambda: [cells(op.before - 1, None, -1), cells(-1, -1 - op.after, -1)],
    }[op.mode]()
    before, after = (
        [np.broadcast_to(end, (*x.shape[: op.axis], n, *x.shape[op.axis + 1 :]))] if n else []
        for end, n in zip(ends, (op.before, op.after), strict=True)
    )
    return np.concatenate([*before, x, *after], op.axis)


@LEFTOVERS.rule(BatchNorm)
def fixed_norm(op: BatchNorm, x: Tracer, lengths: None, *operands: Value) -> Value:
    """With running statistics it is elementwise. With an activation too, its kernel is faster."""
    if op.measures or (op.activation and not x.value.needs and all(map(is_static, operands))):
        return None
    weight, bias, mean, variance = operands[:4]
    scale = 1 / np.sqrt(variance.astype(FLOAT64) + op.eps)
    if weight is not None:
        scale = scale * weight if is_static(weight) else scale.astype(x.dtype) * weight
    y = apply(ByChannel(), x - _by_channel(mean, x.ndim), scale.astype(x.dtype), bias)
    return apply(op.activation, y) if op.activation else y
