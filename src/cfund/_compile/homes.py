"""Where a value is wanted in the end: in an array that the caller gets, or in a concatenation.

A kernel that writes straight to that *home* spares a copy. A home is chosen when it is first asked
for, so that it can take the order that the kernel likes best.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from cfund._compile.graph import Node, Var
from cfund._compile.places import (
    Order,
    Place,
    dense_strides,
    fresh,
    indexed,
    order_for_reshape,
    reshaped_strides,
)
from cfund._ops.elementwise import Detach
from cfund._ops.indexing import ALL, Index, Key, along, is_basic
from cfund._ops.joining import Concatenate
from cfund._ops.shapes import Reshape, Transpose

Home: TypeAlias = Callable[[Order], Place | None]


def spread_back(homes: dict[Var, Home], nodes: Sequence[Node]) -> None:
    """Add the homes of the values that lie within others, to those of a graph's outputs."""
    for node in reversed(nodes):
        op, x, y = node.op, node.operands[0], node.outputs[0]
        if type(op) is Concatenate:
            whole = homes[y] = _settled(y, homes.get(y))
            for part, key in parts_of(node):
                homes.setdefault(part, functools.partial(_within, whole, y, key))
        elif y in homes and _keeps_all_cells(op, x, y):
            homes.setdefault(x, functools.partial(_behind_view, homes[y], op, x, y))


def parts_of(node: Node) -> list[tuple[Var, Key]]:
    """Return each operand of a concatenation, with its index in the output."""
    axis, rest = node.op.axis, [ALL] * (node.outputs[0].ndim - node.op.axis - 1)
    ends = itertools.accumulate([x.shape[axis] for x in node.operands], initial=0)
    keys = [(*along(axis, slice(*pair)), *rest) for pair in itertools.pairwise(ends)]
    return list(zip(node.operands, keys, strict=True))


def _settled(y: Var, home: Home | None) -> Callable[[Order], Place]:
    """Return a home that always gives a place, and always the same."""
    found: list[Place] = []

    def place(order: Order) -> Place:
        if not found:
            found.append((home and home(order)) or fresh(y.shape, y.dtype, order))
        return found[0]

    return place


def _within(whole: Callable[[Order], Place], y: Var, key: Key, order: Order) -> Place:
    return indexed(whole(order), y.shape, key)


def _keeps_all_cells(op: Any, x: Var, y: Var) -> bool:
    if type(op) is not Index:
        return type(op) in (Reshape, Transpose, Detach)
    return x.size == y.size and is_basic(op.key) and not any(getattr(i, "step", 0) for i in op.key)


def _behind_view(home: Home, op: Any, x: Var, y: Var, order: Order) -> Place | None:
    """Return the home of `x` from that of `y`, which is all its cells in another arrangement."""
    if type(op) is Transpose:
        whole = home(tuple(map(op.order.index, order)))
        return whole and whole._replace(strides=tuple(whole.strides[i] for i in op.places()))
    own = dense_strides(x.shape, order, 1)
    whole = home(order_for_reshape(x.shape, own, y.shape)) if x.size else None
    strides = reshaped_strides(y.shape, whole.strides, x.shape) if whole else None
    return whole._replace(strides=strides) if whole and strides is not None else None
