"""Rules that take work out of a Python loop over the steps of a sequence."""

from __future__ import annotations

from cfund._compile.expansions import RuleBook
from cfund._compile.recorder import maker, operands_of
from cfund._compile.rewrites import is_bare
from cfund._core.op import Op
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.conv import Linear
from cfund._ops.elementwise import Cast, Elementwise
from cfund._ops.indexing import ALL, Index, is_basic
from cfund._ops.joining import Concatenate

HOISTING = RuleBook()


def _steps_of_loop(x: Value, *others: Tracer) -> int:
    """Return how many steps a sequence has, if `x` is one and `others` could meet each; else 0."""
    node = x.value.node
    if not node or type(node.op) is not Index or not is_basic(node.op.key):
        return 0
    if x.ndim + 1 != node.operands[0].ndim:
        return 0
    whole, cut = node.operands[0], [axis for axis, item in enumerate(node.op.key) if item != ALL]
    if len(cut) != 1 or cut[0] >= x.ndim:
        return 0
    steps, uses = whole.shape[cut[0]], min([whole.uses, *[y.value.uses for y in others]])
    return steps if 1 < steps <= uses else 0


def _shared(steps: int, op: Op, *operands: Value) -> Value:
    """Apply `op` once for all the steps of a loop."""
    memo = operands[0].interpreter.memo
    key = type(op) is Linear or repr(op), *[x if x is None else x.value for x in operands]
    if key not in memo:
        memo[key] = apply(op, *operands)
        memo[key].value.uses = steps
    return memo[key]


@HOISTING.rule(Linear)
def hoist_out_of_loop(op: Linear, x: Tracer, weight: Tracer, *others: Value) -> Value:
    """Give a linear layer that takes each step of a sequence in turn all of them at once."""
    if not is_bare(op) or not (steps := _steps_of_loop(x, weight)):
        return None
    return apply(x.value.node.op, _shared(steps, op, *operands_of(x), weight, *others))


@HOISTING.rule(Cast, Elementwise)
def hoist_mask(op: Op, x: Value, *others: Value) -> Value:
    """Likewise for work on a step of integers or truths, each of which would be a call of NumPy."""
    if others or x.dtype.kind == "f" or not (steps := _steps_of_loop(x)):
        return None
    return apply(x.value.node.op, _shared(steps, op, *operands_of(x)))


@HOISTING.rule(Linear)
def split_for_loop(op: Linear, x: Tracer, weight: Tracer, bias: Value, *others: Value) -> Value:
    """Take a step that is joined to a state in a product of its own, which can then be hoisted."""
    node = maker(x, Concatenate)
    if not (node and is_bare(op) and (node.op.axis, len(node.operands)) == (x.ndim - 1, 2)):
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
