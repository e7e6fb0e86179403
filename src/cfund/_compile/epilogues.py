"""What a convolution can still do after its activation, where no gradient will pass.

That is not free, as a fold into weights is, so these rules come after all others.
"""

from __future__ import annotations

import numpy as np

from cfund._compile.expansions import RuleBook
from cfund._compile.graph import Graph, Var
from cfund._compile.recorder import is_static, maker, operands_of
from cfund._compile.rewrites import either_way, per_channel, scales_and_shifts
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.conv import Conv
from cfund._ops.elementwise import Elementwise

EPILOGUES = RuleBook()


def has_epilogues(graph: Graph) -> bool:
    """Tell whether the rules might find something, which is quicker than to try them."""
    operands = (x for node in graph.nodes if type(node.op) in EPILOGUES for x in node.operands)
    made = (x.node for x in operands if type(x) is Var and not x.needs)
    return any(node and isinstance(node.op, Conv) for node in made)


@EPILOGUES.rule(Elementwise)
def scale_after_activation(op: Elementwise, *operands: Value) -> Value:
    """Gather static scales and shifts by channel into one of each."""
    for y, other, is_scale in scales_and_shifts(op, operands):
        node = maker(y, Conv)
        if not node or y.value.needs or node.op.adds_last or not is_static(other):
            continue
        if (numbers := per_channel(node.op, y, other)) is None:
            continue
        x, weight, bias, *rest = operands_of(y)
        neutral = np.ones(numbers.shape, y.dtype), np.zeros(numbers.shape, y.dtype)
        scale, shift, *addend = rest if node.op.scales else (*neutral, *rest)
        affine = (scale * numbers, shift * numbers) if is_scale else (scale, shift + numbers)
        return apply(node.op.replace(scales=True), x, weight, bias, *affine, *addend)
    return None


@EPILOGUES.rule(Elementwise)
def add_after_activation(op: Elementwise, *operands: Value) -> Value:
    """Add a residual last of all."""
    for y, addend in either_way(*operands) if op.function is np.add else ():
        node = maker(y, Conv)
        is_alike = node and type(addend) is Tracer and addend.shape == y.shape
        if is_alike and not (node.op.adds or y.value.needs or addend.value.needs):
            return apply(node.op.replace(adds=True, adds_last=True), *operands_of(y), addend)
    return None
