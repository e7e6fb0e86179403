"""Rules that make one operation of several. None knows more than the operations that it joins."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from cfund._compile import fusion
from cfund._compile.expansions import RuleBook, fold_weights
from cfund._compile.graph import Node, Var
from cfund._compile.primitives import PooledNorm
from cfund._compile.recorder import is_static, maker, operands_of
from cfund._compile.spellings import transpose_once
from cfund._core.op import Memo, Op
from cfund._core.tracer import Tracer, Value, apply
from cfund._native import NORM_MAX_WINDOW
from cfund._ops.activations import Activate
from cfund._ops.conv import Conv, Linear, scaled_weight
from cfund._ops.elementwise import Elementwise
from cfund._ops.indexing import ALL, Index, Lookup
from cfund._ops.joining import Concatenate, Pad
from cfund._ops.normalization import BatchNorm, LayerNorm
from cfund._ops.record_norms import RMSNorm
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.shapes import Reshape, Transpose

FUSIONS = RuleBook()


def either_way(a: Value, b: Value) -> list[tuple[Value, Value]]:
    """Return both orders, first with the operand that Python computes later."""
    return [(b, a), (a, b)]


def scales_and_shifts(op: Elementwise, operands: Any) -> list[tuple[Value, Value, bool]]:
    """Return each way to read a step as an array, a second operand, and whether that scales it."""
    if op.function in (np.add, np.multiply):
        return [(y, other, op.function is np.multiply) for y, other in either_way(*operands)]
    if op.function is np.subtract and maker(operands[0], Conv) and is_static(operands[1]):
        return [(operands[0], -operands[1], False)]
    if op.function is np.divide and type(operands[1]) in (int, float) and abs(operands[1]) > 1e-30:
        return [(operands[0], 1 / operands[1], True)]
    return []


def _instead_of(x: Tracer, op: Op, *operands: Value) -> Value:
    """Apply `op`, which also does the work of the node of `x`, and gives its other outputs."""
    y = apply(op, *operands)
    if type(y) is not tuple:
        return y
    others = zip(x.value.node.outputs[1:], [part.value for part in y[1:]], strict=True)
    x.interpreter.replaced.update(others)  # type: ignore[attr-defined]
    return y[0]


def is_bare(op: Any) -> bool:
    """Tell whether nothing follows the sums of a convolution or a BatchNorm."""
    return op.activation is None and not op.adds


@FUSIONS.rule(Activate, BatchNorm, Pool, AdaptivePool)
def as_in_sequential(op: Op, x: Tracer, *others: Value) -> Value:
    """Join an operation to the one before it, by the rules for chains of layers."""
    if (node := maker(x, Op)) is None:
        return None
    source, *operands = operands_of(x)
    first, second = (
        fusion.Link(each, tuple(given), not any(getattr(y, "tag", None) for y in given))
        for each, given in ((node.op, operands), (op, others))
    )
    joined = fusion.join(first, second, None, x.tag is not None or not second.is_fixed)
    if joined is None or joined.op is None or joined.ndim not in (None, x.ndim):
        return None
    if joined.ndim and not all(map(is_static, joined.operands)):  # Folded anew at each call.
        return None
    return _instead_of(x, joined.op, source, *joined.operands)


FUSIONS.rule(Conv, Linear)(fold_weights)


@FUSIONS.rule(Activate, BatchNorm)
def before_joining(op: Activate | BatchNorm, x: Tracer, *others: Value) -> Value:
    """Hand what follows a concatenation of convolutions' channels to each of them."""
    node = maker(x, Concatenate)
    if not node or node.op.axis != 1 or x.value.needs or not all(map(is_static, others)):
        return None
    parts = operands_of(x)
    if not all((made := maker(part, Conv)) and is_bare(made.op) for part in parts):
        return None
    if isinstance(op, Activate):
        return np.concatenate([apply(op, part) for part in parts], 1)
    ends = itertools.accumulate(part.shape[1] for part in parts)

    def normalized(part: Tracer, end: int) -> Value:
        own = [y[end - part.shape[1] : end] if np.ndim(y) else y for y in others]
        return apply(op.replace(channels=part.shape[1], memo=Memo()), part, *own)

    return None if op.measures else np.concatenate(list(map(normalized, parts, ends)), 1)


@FUSIONS.rule(Pool, AdaptivePool)
def leave_relu_to_pool(op: Pool | AdaptivePool, x: Tracer) -> Value:
    """In a max pool, the gradient of a ReLU takes no pass of its own."""
    node = op.maximum and x.value.needs and maker(x, Conv)
    if not node or not fusion.is_relu(node.op.activation):
        return None
    return apply(op.replace(relu=True), apply(node.op.replace(activation=None), *operands_of(x)))


@FUSIONS.rule(Pool)
def pool_in_norm(op: Pool, x: Tracer) -> Value:
    """Let a BatchNorm in training take the maximum of windows that lie side by side."""
    node = op.maximum and x.value.needs and maker(x, BatchNorm)
    if not node or not node.op.measures or node.op.adds or node.op.sample_groups or op.relu:
        return None
    name, slope = node.op.activation.kernel if node.op.activation else ("relu", 0)
    are_tiles = op.kernel == op.stride == op.spans() and not (any(op.padding) or op.ceil_mode)
    fits = op.rank == x.ndim - 2 <= 2 and math.prod(op.kernel) <= NORM_MAX_WINDOW
    if are_tiles and fits and name in ("relu", "relu6", "leaky_relu") and slope >= 0:
        return _instead_of(x, PooledNorm(node.op, op.kernel), *operands_of(x))
    return None


@FUSIONS.rule(Elementwise)
def add_while_storing(op: Elementwise, *operands: Value) -> Value:
    """Let a convolution, or a BatchNorm in training, add a residual as it stores its values."""
    for x, addend in either_way(*operands) if op.function is np.add else ():
        node = maker(x, Conv, BatchNorm)
        is_alike = node and type(addend) is Tracer and addend.shape == x.shape
        if is_alike and is_bare(node.op) and getattr(node.op, "measures", True):
            return _instead_of(x, node.op.replace(adds=True), *operands_of(x), addend)
    return None


def per_channel(op: Conv, y: Tracer, other: Value) -> Value:
    """Return an operand as one number for each channel of `y`, if that is all that it is."""
    axis = y.ndim - 1 if type(op) is Linear else 1
    shape = (1,) * (y.ndim - np.ndim(other)) + np.shape(other)
    fits = len(shape) == y.ndim and all(n == 1 for i, n in enumerate(shape) if i != axis)
    if not fits or shape[axis] not in (1, y.shape[axis]):
        return None
    numbers = other.reshape(-1) if type(other) is Tracer else np.full(1, other, y.dtype)
    return np.broadcast_to(numbers, y.shape[axis : axis + 1])


@FUSIONS.rule(Elementwise)
def fold_into_weights(op: Elementwise, *operands: Value) -> Value:
    """Put a shift by channel into a convolution's bias, and a static scale into its weights."""
    for y, other, is_scale in scales_and_shifts(op, operands):
        node = maker(y, Conv)
        if not (node and is_bare(node.op)) or (numbers := per_channel(node.op, y, other)) is None:
            continue
        x, weight, bias = operands_of(y)
        if not is_scale:
            if (is_static(other) and is_static(bias)) or (bias is None and other.value.source):
                return apply(node.op, x, weight, numbers if bias is None else bias + numbers)
        elif all(map(is_static, (weight, bias, other))):
            scaled = scaled_weight(node.op.options, weight, numbers)
            return apply(node.op, x, scaled, None if bias is None else bias * numbers)
    return None


FUSIONS[Elementwise].reverse()  # A bias leaves the addend free, so it goes first.


@FUSIONS.rule(Elementwise)
def fold_into_norm(op: Elementwise, *operands: Value) -> Value:
    """Give a norm that has none the weights, and then the bias, that follow it."""
    for y, other, is_scale in scales_and_shifts(op, operands):
        if not (node := maker(y, LayerNorm, RMSNorm)) or type(other) is not Tracer:
            continue
        given, shape, place = operands_of(y), node.op.shape, 1 if is_scale else 2
        fits = other.ndim <= y.ndim and (other.shape[-len(shape) :], other.size) == (
            shape,
            math.prod(shape),
        )
        if fits and place < len(given) and all(x is None for x in given[place:]):
            given[place] = other.reshape(shape)
            return apply(node.op, *given)
    return None


@FUSIONS.rule(Elementwise, Activate)
def fold_into_table(op: Op, *operands: Value) -> Value:
    """Work on the table, once, in place of each row that is looked up."""
    for i, y in enumerate(operands):
        if node := maker(y, Lookup):
            tokens, table = operands_of(y)
            others = [x for x in operands if x is not y]
            is_by_column = all(np.size(x) in (1, *np.shape(x)[-1:]) for x in others)
            fits = np.broadcast_shapes(*map(np.shape, operands)) == y.shape
            if (
                fits
                and is_by_column
                and len(table) <= tokens.size
                and all(map(is_static, [table, *others]))
            ):
                given = [x.reshape(-1) if type(x) is Tracer else x for x in operands]
                given[i] = table
                return apply(node.op, tokens, apply(op, *given))
    return None


# ---- Views between a layer and what it could take on ----

_VIEWS = Transpose, Index, Reshape

FUSIONS.rule(Transpose)(transpose_once)


def _places(view: Node) -> list[int | None] | None:
    """Return each axis's place in a view that only reorders axes, or adds or drops some of 1."""
    old, new = view.operands[0].shape, view.outputs[0].shape
    if type(view.op) is Transpose:
        return list(view.op.places())
    if type(view.op) is Index and not all(
        x is None or type(x) is int or (type(x) is slice and x == ALL) for x in view.op.key
    ):
        return None
    long = [i for i, size in enumerate(new) if size != 1]
    if [new[i] for i in long] != [size for size in old if size != 1]:
        return None
    return [long.pop(0) if size != 1 else None for size in old]


@FUSIONS.rule(Elementwise, Activate)
def pass_view(op: Op, *operands: Value) -> Value:
    """Work on an output before it is transposed or squeezed, if its kernel could do that work."""
    for i, y in enumerate(operands):
        if not (view := maker(y, *_VIEWS)):
            continue
        (source,), places = operands_of(y), _places(view)
        if not (places and maker(source, Conv, LayerNorm, Elementwise, Activate)):
            continue
        if np.broadcast_shapes(*map(np.shape, operands)) == y.shape:
            given = [
                source if j == i else _unviewed(x, y.ndim, places) for j, x in enumerate(operands)
            ]
            return apply(view.op, apply(op, *given))
    return None


def _unviewed(x: Value, ndim: int, places: list[int | None]) -> Value:
    """Return an operand that lines up with a view, lined up with what that is a view of."""
    if not np.ndim(x):
        return x
    x = x[(None,) * (ndim - x.ndim)] if x.ndim < ndim else x
    if len(places) == ndim and None not in places:
        x = x.transpose(places)
    else:
        x = x.reshape([1 if place is None else x.shape[place] for place in places])
    if maker(x, *_VIEWS):
        x.value.uses += 1  # Passing this view too would bring the first one back, without end.
    return x


@FUSIONS.rule(Transpose)
def pad_after_transpose(op: Transpose, x: Tracer) -> Value:
    """Bring padding next to the convolution that can take it on."""
    if not (node := maker(x, Pad)):
        return None
    return apply(node.op.replace(axis=op.order.index(node.op.axis)), apply(op, *operands_of(x)))


def _is_pointwise(op: Conv, weight: Value) -> bool:
    """Tell whether a convolution is one matrix for each cell."""
    options = op.options
    return options.groups == 1 and not options.transposed and options.is_pointwise(weight.shape[2:])


@FUSIONS.rule(Conv, Linear)
def multiply_weights(op: Conv, y: Tracer, weight: Tracer, bias: Value, *others: Value) -> Value:
    """Make one of two pointwise layers with nothing between them, unless that is more work."""
    node = maker(y, Conv)
    if not node or type(node.op) is not type(op) or not is_bare(node.op) or op.norm_eps is not None:
        return None
    x, first, shift = operands_of(y)
    (outputs, middle), inputs = weight.shape[:2], first.shape[1]
    is_fixed = all(map(is_static, (weight, bias, first, shift)))
    if not (is_fixed and _is_pointwise(op, weight) and _is_pointwise(node.op, first)):
        return None
    if inputs * outputs > middle * (inputs + outputs):
        return None
    second = weight.reshape(outputs, middle).astype(np.float64)
    both = (second @ first.reshape(middle, inputs)).reshape(outputs, *first.shape[1:])
    if shift is not None:
        bias = (second @ shift + (0 if bias is None else bias)).astype(y.dtype)
    return apply(op, x, both.astype(y.dtype), bias, *others)


@FUSIONS.rule(Conv)
def pad_in_conv(op: Conv, x: Tracer, weight: Tracer, *others: Value) -> Value:
    """Zeros around the input are the convolution's own padding."""
    node = maker(x, Pad)
    pad: Pad = node and node.op
    if not pad or op.options.transposed or (pad.mode, *pad.fills) != ("constant", 0, 0):
        return None
    inner: Var = node.operands[0]
    if pad.axis < 2 or not inner.size:
        return None
    pads = list(op.options.pads(x.shape[2:], weight.shape[2:]))
    pads[pad.axis - 2] = pads[pad.axis - 2][0] + pad.before, pads[pad.axis - 2][1] + pad.after
    options = op.options.with_padding(tuple(pads), x.shape[2:], weight.shape[2:])
    return apply(op.replace(options=options), *operands_of(x), weight, *others)
