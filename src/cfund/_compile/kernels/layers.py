"""Pooling, softmax, layer norm, dropout and look-ups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._compile.forms import Form, is_real
from cfund._compile.gradients import Taken, forms_of, gradient_of
from cfund._compile.graph import Node, Var
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import (
    Order,
    Place,
    c_order,
    channels_last,
    dense_strides,
    is_dense,
    order_of,
)
from cfund._compile.primitives import Backward, Drop
from cfund._core.axes import Shape
from cfund._core.tracer import Tracer, apply
from cfund._native import plan_dropout, plan_layer_norm, plan_look_up, plan_softmax
from cfund._ops.activations import Softmax
from cfund._ops.indexing import ALL, Assign, Lookup
from cfund._ops.normalization import LayerNorm
from cfund._ops.record_norms import RMSNorm
from cfund._ops.resampling import AdaptivePool, Pool
from cfund._ops.resizing import ResizeWindows

_RESAMPLINGS = Pool, AdaptivePool, ResizeWindows


def layout(lowering: Lowering, x: Var) -> tuple[Order, bool]:
    """Return C's order or channels-last, whichever is more like that of `x`, and if the latter."""
    strides = lowering.place(x).strides
    spatial = [
        abs(stride) for size, stride in zip(x.shape[2:], strides[2:], strict=True) if size > 1
    ]
    is_last = bool(spatial) and x.shape[1] > 1 and abs(strides[1]) <= min(spatial)
    return (channels_last if is_last else c_order)(x.ndim), is_last


def pitch_of(x: Var, strides: Shape, is_last: bool) -> int | None:
    """Return the elements from one position to the next, 0 if there are no gaps, or None.

    Only channels-last memory may have gaps: those that other channels of a concatenation fill.
    """
    order, item = (channels_last if is_last else c_order)(x.ndim), x.dtype.itemsize
    if is_dense(x.shape, strides, order, item):
        return 0
    steps = [step for i, step in enumerate(strides) if i != 1 and x.shape[i] > 1]
    pitch = min(steps, default=0) // item
    whole = dense_strides((x.shape[0], pitch, *x.shape[2:]), order, item)
    fits = all(n == 1 or a == b for n, a, b in zip(x.shape, strides, whole, strict=True))
    return pitch if is_last and fits and pitch > x.shape[1] > 1 else None


def pitched(
    lowering: Lowering, x: Var, is_last: bool, is_result: bool = False
) -> tuple[Place, int]:
    """Return a place for an operand or a result that may have gaps, and its pitch."""
    order = (channels_last if is_last else c_order)(x.ndim)
    find = lowering.result if is_result else lowering.laid_out
    place = find(x, order, lambda strides: pitch_of(x, strides, is_last) is not None)
    return place, pitch_of(x, place.strides, is_last) or 0


# ---- Pooling and upsampling ----


def _resamples_channels_last(lowering: Lowering, x: Var, y: Var) -> bool:
    """Choose the layout of `x`, unless that is the smaller array and `y` is wanted in C order."""
    is_last = layout(lowering, x)[1] or (x.shape[1] > 1 and math.prod(x.shape[2:]) == 1)
    home = is_last and y.size > x.size and lowering.homes.get(y)
    place = home and home(channels_last(y.ndim))
    return is_last and not (place and pitch_of(y, place.strides, False) == 0)


@lowers(*_RESAMPLINGS)
def _resample(lowering: Lowering, node: Node) -> None:
    op, (x,), (y, *winners) = node.op, node.operands, node.outputs
    # A backward pass must know the order of the winners.
    is_last = bool(winners) or _resamples_channels_last(lowering, x, y)
    source, x_pitch = pitched(lowering, x, is_last)
    marks = lowering.dense_result(winners[0], channels_last(x.ndim)) if winners else None
    target, y_pitch = pitched(lowering, y, is_last, is_result=True)
    options = is_last, op.relu, False, lowering.threads, x_pitch, y_pitch
    lowering.emit(op.plan(x.shape[2:]).plan(x.dtype, *x.shape[:2], *options), source, marks, target)


def _winners(node: Node) -> list[Form]:
    return forms_of(*node.outputs) if node.op.maximum else []


@gradient_of(*_RESAMPLINGS, saves=_winners)
def _resample_gradient(taken: Taken, dy: Tracer, *_: None) -> Sequence[Any]:
    return apply(Backward(taken.op, forms_of(*taken.operands)), dy, *taken.outputs[1:])  # type: ignore[no-any-return]


@lowers(*[(Backward, kind) for kind in _RESAMPLINGS])
def _resample_backward(lowering: Lowering, node: Node) -> None:
    op, (dy, *winners), (dx,) = node.op.of, node.operands, node.outputs
    source, y_pitch = pitched(lowering, dy, True)
    marks = lowering.dense(winners[0], channels_last(dx.ndim)) if winners else None
    target, x_pitch = pitched(lowering, dx, True, is_result=True)
    options = True, False, True, lowering.threads, x_pitch, y_pitch
    kernel = op.plan(dx.shape[2:]).plan(dx.dtype, *dx.shape[:2], *options)
    lowering.emit(kernel, source, marks, target)


# ---- Softmax ----


@lowers(Softmax, (Backward, Softmax))
def _softmax(lowering: Lowering, node: Node) -> None:
    op, (y,), backward = getattr(node.op, "of", node.op), node.outputs, type(node.op) is Backward
    # The kernel sees the axes in the order that they have in memory.
    order = order_of(y.shape, lowering.place(node.operands[0]).strides)
    options = order.index(op.axis(y.ndim)), op.logarithm, backward, lowering.threads
    given = [lowering.dense(x, order) for x in node.operands]
    kernel = plan_softmax(y.dtype, tuple(y.shape[axis] for axis in order), False, *options)
    lowering.emit(kernel, *given, lowering.dense_result(y, order))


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


@lowers(Lookup, (Backward, Lookup))
def _look_up(lowering: Lowering, node: Node) -> Any:
    (tokens, source), (y,), backward = node.operands, node.outputs, type(node.op) is Backward
    if tokens.dtype != np.intp or not is_real(source.dtype):
        return NotImplemented
    rows, columns = (y if backward else source).shape
    kernel = plan_look_up(y.dtype, rows, columns, tokens.size, lowering.threads, backward)
    lowering.emit(kernel, lowering.dense(source), lowering.dense(tokens), lowering.dense_result(y))
    return None


@gradient_of(Lookup)
def _look_up_gradient(taken: Taken, dy: Tracer) -> Sequence[Any]:
    (tokens, table), padding = taken.operands, taken.op.padding
    (dtable,) = apply(Backward(taken.op, forms_of(table)), tokens.astype(np.intp, copy=False), dy)
    return None, dtable if padding is None else apply(Assign((padding, ALL)), dtable, 0)
