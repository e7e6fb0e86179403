"""Views, concatenations and assignments, which need at most a copy."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._compile.forms import is_real, zeros
from cfund._compile.graph import Node, Var
from cfund._compile.homes import parts_of
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import (
    broadcast_strides,
    indexed,
    order_for_reshape,
    order_of,
    reshaped_strides,
)
from cfund._compile.primitives import Extreme
from cfund._compile.sources import Constant
from cfund._ops.elementwise import Detach
from cfund._ops.indexing import Assign, Index, is_basic
from cfund._ops.joining import Concatenate
from cfund._ops.shapes import Broadcast, Reshape, Transpose


@lowers(Detach, Extreme, Transpose, Broadcast)
def _view(lowering: Lowering, node: Node) -> None:
    x, (y,) = node.operands[0], node.outputs
    place = lowering.place(x)
    own = (
        broadcast_strides(x.shape, place.strides, y.ndim)
        if type(node.op) is Broadcast
        else place.strides
    )
    order = getattr(node.op, "order", range(y.ndim))
    lowering.places[y] = place._replace(strides=tuple(own[axis] for axis in order))


@lowers(Index)
def _index(lowering: Lowering, node: Node) -> Any:
    if not is_basic(node.op.key):
        return NotImplemented
    (x,), (y,) = node.operands, node.outputs
    lowering.places[y] = indexed(lowering.place(x), x.shape, node.op.key)
    return None


@lowers(Reshape)
def _reshape(lowering: Lowering, node: Node) -> None:
    (x,), (y,) = node.operands, node.outputs
    place = lowering.place(x)
    if (strides := reshaped_strides(x.shape, place.strides, y.shape)) is not None:
        lowering.places[y] = place._replace(strides=strides)
        return

    def in_old_shape(strides: Any) -> Any:
        return reshaped_strides(y.shape, strides, x.shape)

    whole = lowering.result(y, order_for_reshape(x.shape, place.strides, y.shape), in_old_shape)
    lowering.copy(x, place, whole._replace(strides=in_old_shape(whole.strides)))


@lowers(Concatenate)
def _concatenate(lowering: Lowering, node: Node) -> None:
    y, parts = node.outputs[0], [(x, lowering.place(x), key) for x, key in parts_of(node)]
    largest, its, _ = max(parts, key=lambda part: (not part[0].source, part[0].size))
    whole = lowering.result(y, order_of(largest.shape, its.strides))
    for x, place, key in parts:
        lowering.copy(x, place, indexed(whole, y.shape, key))


@lowers(Assign)
def _assign(lowering: Lowering, node: Node) -> Any:
    (x, value), (y,), key = node.operands, node.outputs, node.op.key
    if not (is_basic(key) and is_real(y.dtype)):
        return NotImplemented
    part = Var(zeros(y.shape, y.dtype)[(*key, ...)].shape, y.dtype)
    value = value if type(value) is Var else Var.of(Constant(np.array(value, y.dtype)))
    if (np.broadcast_shapes(value.shape, part.shape), value.dtype) != (part.shape, y.dtype):
        return NotImplemented
    source, place = lowering.place(value), lowering.place(x)
    whole = lowering.result(y, order_of(x.shape, place.strides))
    lowering.copy(x, place, whole)  # It is left out if this is the last use of x.
    spread = source._replace(strides=broadcast_strides(value.shape, source.strides, part.ndim))
    lowering.copy(part, spread, indexed(whole, y.shape, key))
    return None
