"""Computing values again in the backward pass, where that is quicker than saving them.

A saved value is written to memory that no cache holds, and has left the caches again by the time
that it is read. That costs more than a cheap operation on what the backward pass reads anyway.
"""

from __future__ import annotations

from typing import Any

from cfund._compile import maps
from cfund._compile.gradients import Derivative
from cfund._compile.graph import Graph, Node, Var
from cfund._compile.primitives import Renormalize
from cfund._ops.elementwise import Detach
from cfund._ops.indexing import Index
from cfund._ops.joining import Concatenate
from cfund._ops.normalization import BatchNorm
from cfund._ops.shapes import Broadcast, Reshape, Transpose

_SMALLEST_BYTES = 1 << 17  # Of a value that pays for the further work.
_VIEWS = Index, Reshape, Transpose
_SHARE_MEMORY = *_VIEWS, Broadcast, Detach, Concatenate  # Their outputs may be saved all the same.

Recipes = dict[Var, Node]  # For values of the forward pass, a node on its other values.


def recipes_for(forward: Graph, derivative: Derivative) -> Recipes:
    """Choose what to compute again, among the values that `derivative` takes as saved."""
    makers = {y: node for node in forward.nodes for y in node.outputs}
    readers: dict[Any, list[Node]] = {}
    for node in (*forward.nodes, *derivative.graph.nodes):
        for x in node.operands:
            if type(x) is Var:
                readers.setdefault(derivative.saved.get(x, x), []).append(node)
    at_hand, recipes = set(derivative.saved.values()), Recipes()
    wanted = at_hand.difference(forward.outputs)

    for node in forward.nodes:
        op, y = node.op, node.outputs[0]
        if y not in wanted or y.size * y.dtype.itemsize < _SMALLEST_BYTES:
            continue
        if type(op) is BatchNorm and op.measures and not op.adds:
            x, _, weight, bias, *_ = node.operands
            if x in at_hand and not any(type(each.op) in _SHARE_MEMORY for each in readers[y]):
                operands = x, weight, bias, *node.outputs[-2:]
                recipes[y] = Node(Renormalize(op), operands, [], node.label)
        elif all(map(maps.instruction, (node, *readers[y]))):  # It then never leaves a map.
            new = [x for x in node.operands if type(x) is Var and x not in at_hand]
            large = [x for x in new if 2 * x.size > y.size]
            if len(large) <= 1 and all(_is_written_anyway(x, makers) for x in large):
                recipes[y] = node
                at_hand.update(new)
    return recipes


def _is_written_anyway(x: Var, makers: dict[Var, Node]) -> bool:
    """Tell whether a kernel writes `x`, and saving that takes no more room than its share."""
    while (node := makers.get(x)) and type(node.op) in _VIEWS:
        part, x = x, node.operands[0]
        if x.size > part.size * x.uses:
            return False
    return not (node and maps.instruction(node))


def following(recipes: Recipes, derivative: Derivative) -> Derivative:
    """Return a backward pass that computes each value with a recipe just before its first use."""
    if not recipes:
        return derivative
    leaves = {x: leaf for leaf, x in derivative.saved.items()}
    saved, unused = dict(derivative.saved), dict(recipes)
    nodes, pending = list[Node](), derivative.graph.nodes[::-1]

    def leaf_for(x: Any) -> Any:
        if type(x) is Var and x not in leaves:
            leaves[x] = Var(x.shape, x.dtype)
            saved[leaves[x]] = x
        return leaves[x] if type(x) is Var else x

    while pending:
        operands = pending[-1].operands
        leaf = next((x for x in operands if type(x) is Var and saved.get(x) in unused), None)
        if leaf is None:
            nodes.append(pending.pop())
        else:
            recipe = unused.pop(saved.pop(leaf))
            given = list(map(leaf_for, recipe.operands))
            pending.append(Node(recipe.op, given, [leaf], recipe.label))
    graph = Graph(nodes, derivative.graph.outputs).pruned()
    graph.unlink()
    return Derivative(graph, derivative.seeds, saved)
