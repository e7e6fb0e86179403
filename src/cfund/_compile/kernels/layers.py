"""Pooling, softmax, layer norm, dropout and look-ups, whose kernels take arrays with no gaps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._compile.forms import Form, is_real
from cfund._compile.gradients import Taken, forms_of, gradient_of
from cfund._compile.graph import Node, Var
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import Order, c_order, channels_last
from cfund._compile.primitives import Backward, Drop
from cfund._core.tracer import Tracer, apply
from cfund._native import plan_dropout, plan_layer_norm, plan_look_up, plan_softmax
from cfund._ops.activations import Softmax
from cfund._ops.indexing import Lookup
from cfund._ops.normalization import LayerNorm
from cfund._ops.record_norms import RMSNorm
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import NearestWindows

_RESAMPLINGS = Pool, AdaptivePool, NearestWindows


def layout(lowering: Lowering, x: Var) -> tuple[Order, bool]:
    """Return C's order or channels-last, whichever is more like that of `x`, and if the latter."""
    strides = lowering.place(x).strides
    spatial = [
        abs(stride) for size, stride in zip(x.shape[2:], strides[2:], strict=True) if size > 1
    ]
    is_last = bool(spatial) and x.shape[1] > 1 and abs(strides[1]) <= min(spatial)
    return (channels_last if is_last else c_order)(x.ndim), is_last


# ---- Pooling and upsampling ----


@lowers(*_RESAMPLINGS)
def _resample(lowering: Lowering, node: Node) -> None:
    op, (x,), (y, *winners) = node.op, node.operands, node.outputs
    # A backward pass must know the order of the winners.
    order, is_last = (channels_last(x.ndim), True) if winners else layout(lowering, x)
    kernel = op.plan(x.shape[2:]).plan(
        x.dtype, *x.shape[:2], is_last, op.relu, False, lowering.threads
    )
    source = lowering.dense(x, order)
    marks = lowering.dense_result(winners[0], order) if winners else None
    lowering.emit(kernel, source, marks, lowering.dense_result(y, order))


def _winners(node: Node) -> list[Form]:
    return forms_of(*node.outputs) * node.op.maximum


@gradient_of(*_RESAMPLINGS, saves=_winners)
def _resample_gradient(taken: Taken, dy: Tracer, *_: None) -> Sequence[Any]:
    return apply(Backward(taken.op, forms_of(*taken.operands)), dy, *taken.outputs[1:])  # type: ignore[no-any-return]


@lowers(*[(Backward, kind) for kind in _RESAMPLINGS])
def _resample_backward(lowering: Lowering, node: Node) -> None:
    op, (dy, *winners), (dx,) = node.op.of, node.operands, node.outputs
    order = channels_last(dx.ndim)
    kernel = op.plan(dx.shape[2:]).plan(
        dx.dtype, *dx.shape[:2], True, False, True, lowering.threads
    )
    given = [lowering.dense(x, order) for x in (dy, *winners, None)[:2]]
    lowering.emit(kernel, *given, lowering.dense_result(dx, order))


# ---- Softmax ----


@lowers(Softmax, (Backward, Softmax))
def _softmax(lowering: Lowering, node: Node) -> None:
    op, (y,), backward = getattr(node.op, "of", node.op), node.outputs, type(node.op) is Backward
    order, is_last = layout(lowering, node.operands[0])
    options = op.axis(y.ndim), op.logarithm, backward, lowering.threads
    given = [lowering.dense(x, order) for x in node.operands]
    lowering.emit(
        plan_softmax(y.dtype, y.shape, is_last, *options), *given, lowering.dense_result(y, order)
    )


@gradient_of(Softmax)
def _softmax_gradient(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return apply(Backward(taken.op, forms_of(dy)), *taken.outputs, dy)  # type: ignore[no-any-return]


# ---- Layer norm ----


@lowers(LayerNorm, RMSNorm, (Backward, LayerNorm), (Backward, RMSNorm))
def _layer_norm(lowering: Lowering, node: Node) -> None:
    op, backward = getattr(node.op, "of", node.op), type(node.op) is Backward
    y, *others = node.outputs
    options = math.prod(op.shape), op.eps, backward, type(op) is RMSNorm, lowering.threads
    given = [lowering.dense(x) for x in (*node.operands, None)[:3]]  # An RMSNorm has no bias.
    learns = any(each.uses for each in others)  # Both of the parameters' gradients, or neither.
    results = [lowering.dense_result(each) if learns else None for each in others]
    kernel = plan_layer_norm(y.dtype, y.shape, *options)
    lowering.emit(kernel, *given, lowering.dense_result(y), *results)


@gradient_of(LayerNorm, RMSNorm)
def _layer_norm_gradient(taken: Taken, dy: Tracer) -> Sequence[Any]:
    forms = forms_of(dy) + [(taken.op.shape, dy.dtype)] * 2
    return apply(Backward(taken.op, forms), *taken.operands[:2], dy)  # type: ignore[no-any-return]


# ---- Dropout and look-ups ----


@lowers(Drop)
def _drop(lowering: Lowering, node: Node) -> None:
    (x, key), (y,) = node.operands, node.outputs
    order, is_last = layout(lowering, x)
    kernel = plan_dropout(x.dtype, x.shape, is_last, node.op.p, lowering.threads)
    lowering.emit(
        kernel, lowering.dense(x, order), lowering.place(key), lowering.dense_result(y, order)
    )


@gradient_of(Drop)
def _drop_gradient(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return [apply(taken.op, dy, taken.operands[1])]


@lowers(Lookup)
def _look_up(lowering: Lowering, node: Node) -> Any:
    (tokens, table), (y,) = node.operands, node.outputs
    if tokens.dtype != np.intp or not is_real(table.dtype):
        return NotImplemented
    kernel = plan_look_up(y.dtype, *table.shape, tokens.size, lowering.threads)
    lowering.emit(kernel, lowering.dense(table), lowering.dense(tokens), lowering.dense_result(y))
    return None
