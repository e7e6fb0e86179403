"""Rules that make one operation of several. None knows more than the operations that it joins."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._compile import fusion
from cfund._compile.expansions import RuleBook, fold_weights
from cfund._compile.forms import is_real
from cfund._compile.graph import Var
from cfund._compile.recorder import is_static, maker, operands_of
from cfund._core.op import Op
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.activations import RELU, Activate
from cfund._ops.conv import Conv, Linear
from cfund._ops.elementwise import Elementwise
from cfund._ops.indexing import ALL, Index, is_basic
from cfund._ops.joining import Concatenate, Pad
from cfund._ops.normalization import BatchNorm
from cfund._ops.resampling import AdaptivePool, Pool

SPELLINGS = RuleBook()  # They find layers that have been written out in smaller operations.
FUSIONS = RuleBook()

_GATED = {"sigmoid": Activate(("silu", 0.0)), "hardsigmoid": Activate(("hardswish", 0.0))}
_CLIPS: dict[Any, Activate] = {(0, np.inf): RELU, (0, 6): Activate(("relu6", 0.0))}


def _either_way(a: Value, b: Value) -> list[tuple[Value, Value]]:
    """Return both orders, first with the operand that Python computes later."""
    return [(b, a), (a, b)]


def _instead_of(x: Tracer, op: Op, *operands: Value) -> Value:
    """Apply `op`, which also does the work of the node of `x`, and gives its other outputs."""
    y = apply(op, *operands)
    if type(y) is not tuple:
        return y
    others = zip(x.value.node.outputs[1:], [part.value for part in y[1:]], strict=True)
    x.interpreter.replaced.update(others)  # type: ignore[attr-defined]
    return y[0]


def _is_bare(op: Any) -> bool:
    """Tell whether nothing follows the sums of a convolution or a BatchNorm."""
    return op.activation is None and not op.adds


@SPELLINGS.rule(Elementwise)
def gate_by_itself(op: Elementwise, *operands: Value) -> Value:
    """``x * sigmoid(x)`` is SiLU, and ``x * hardsigmoid(x)`` is Hardswish."""
    for gate, x in _either_way(*operands) if op.function is np.multiply else ():
        node = maker(gate, Activate)
        if node and node.op.kernel[0] in _GATED and node.operands[0] is getattr(x, "value", None):
            return apply(_GATED[node.op.kernel[0]], x)
    return None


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


@FUSIONS.rule(Pool, AdaptivePool)
def leave_relu_to_pool(op: Pool | AdaptivePool, x: Tracer) -> Value:
    """In a max pool, the gradient of a ReLU takes no pass of its own."""
    node = op.maximum and x.value.needs and maker(x, Conv)
    if not node or not fusion.is_relu(node.op.activation):
        return None
    return apply(op.replace(relu=True), apply(node.op.replace(activation=None), *operands_of(x)))


@FUSIONS.rule(Elementwise)
def add_while_storing(op: Elementwise, *operands: Value) -> Value:
    """Let a convolution, or a BatchNorm in training, add a residual as it stores its values."""
    for x, addend in _either_way(*operands) if op.function is np.add else ():
        node = maker(x, Conv, BatchNorm)
        is_alike = node and type(addend) is Tracer and addend.shape == x.shape
        if is_alike and _is_bare(node.op) and getattr(node.op, "measures", True):
            return _instead_of(x, node.op.replace(adds=True), *operands_of(x), addend)
    return None


def _per_channel(op: Conv, y: Tracer, other: Value) -> Value:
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
    for y, other in _either_way(*operands) if op.function in (np.add, np.multiply) else ():
        node = maker(y, Conv)
        if not (node and _is_bare(node.op)) or (numbers := _per_channel(node.op, y, other)) is None:
            continue
        x, weight, bias = operands_of(y)
        if op.function is np.add:
            if (is_static(other) and is_static(bias)) or (bias is None and other.value.source):
                return apply(node.op, x, weight, numbers if bias is None else bias + numbers)
        elif all(map(is_static, (weight, bias, other))) and not node.op.options.transposed:
            scaled = weight * numbers.reshape(-1, *[1] * (weight.ndim - 1))
            return apply(node.op, x, scaled, None if bias is None else bias * numbers)
    return None


FUSIONS[Elementwise].reverse()  # A bias leaves the addend free, so it goes first.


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


def _steps_of_loop(x: Value, weight: Tracer) -> int:
    """Return how many steps a sequence has, if `x` is one and `weight` could take each; else 0."""
    node = maker(x, Index)
    if not node or not is_basic(node.op.key) or x.ndim + 1 != node.operands[0].ndim:
        return 0
    whole, cut = node.operands[0], [axis for axis, item in enumerate(node.op.key) if item != ALL]
    is_step = len(cut) == 1 and cut[0] < x.ndim
    steps = whole.shape[cut[0]] if is_step else 0
    return steps if 1 < steps <= min(whole.uses, weight.value.uses) else 0


def _shared(steps: int, op: Op, *operands: Value) -> Value:
    """Apply `op` once for all the steps of a loop."""
    memo = operands[0].interpreter.memo
    key = repr(getattr(op, "key", None)), *[x if x is None else x.value for x in operands]
    if key not in memo:
        memo[key] = apply(op, *operands)
        memo[key].value.uses = steps
    return memo[key]


@FUSIONS.rule(Linear)
def hoist_out_of_loop(op: Linear, x: Tracer, weight: Tracer, *others: Value) -> Value:
    """Give a linear layer that takes each step of a sequence in turn all of them at once."""
    if not _is_bare(op) or not (steps := _steps_of_loop(x, weight)):
        return None
    return apply(x.value.node.op, _shared(steps, op, *operands_of(x), weight, *others))


@FUSIONS.rule(Linear)
def split_for_loop(op: Linear, x: Tracer, weight: Tracer, bias: Value, *others: Value) -> Value:
    """Take a step that is joined to a state in a product of its own, which can then be hoisted."""
    node = maker(x, Concatenate)
    if not (node and _is_bare(op) and (node.op.axis, len(node.operands)) == (x.ndim - 1, 2)):
        return None
    parts, cut = operands_of(x), node.operands[0].shape[-1]
    counts = [_steps_of_loop(part, weight) for part in parts]
    if op.options.transposed or not any(counts):
        return None
    keys = (ALL, slice(cut)), (ALL, slice(cut, None))
    sides = [
        (part, _shared(max(counts), Index(key), weight))
        for part, key in zip(parts, keys, strict=True)
    ]
    step, state = sides if counts[0] else sides[::-1]
    return apply(op.replace(adds=True), *state, None, apply(op, *step, bias))
