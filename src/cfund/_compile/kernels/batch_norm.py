"""Batch normalisation with a residual, an activation or a max pool after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cfund._checks import FLOAT64, Array
from cfund._compile.forms import Form
from cfund._compile.gradients import Taken, forms_of, gradient_of
from cfund._compile.graph import Node, Var
from cfund._compile.kernels.layers import layout, pitched
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import Order, channels_last
from cfund._compile.primitives import Backward, PooledNorm, Renormalize
from cfund._core.axes import Shape
from cfund._core.tracer import Tracer, apply
from cfund._native import plan_batch_norm
from cfund._ops.normalization import BatchNorm


def _doubled(array: Array) -> Array:
    return array.astype(FLOAT64, order="C")


def _norm(op: BatchNorm | PooledNorm) -> Any:
    return op.of if type(op) is PooledNorm else op


def _statistics(node: Node) -> list[Form]:
    op = _norm(node.op)
    samples = node.operands[0].shape[0] if op.sample_groups else 1
    return [((samples * op.channels,), FLOAT64)] * 2


def _layout(lowering: Lowering, whole: BatchNorm | PooledNorm, x: Var) -> tuple[Order, bool]:
    return (channels_last(x.ndim), True) if type(whole) is PooledNorm else layout(lowering, x)


def _planned(
    lowering: Lowering, whole: Any, x: Var, is_last: bool, backward: bool, pitches: Shape
) -> Any:
    op, window = _norm(whole), getattr(whole, "window_shape", ())
    activation = op.activation.kernel if op.activation else None
    options = op.eps, op.measures, activation, backward, op.momentum
    rest = pitches, lowering.threads, op.sample_groups, backward and _reads_output(op), window
    return plan_batch_norm(x.dtype, x.shape, is_last, *options, *rest)


def _reads_output(op: BatchNorm) -> bool:
    """Tell whether the gradient reads y, which the next layer's has just read, for the addend."""
    return op.adds and op.activation is not None and op.activation.settled_by_output


@lowers(BatchNorm, PooledNorm)
def _normalize(lowering: Lowering, node: Node) -> None:
    op, (x, _, weight, bias, *rest), (y, *others) = _norm(node.op), node.operands, node.outputs
    running, updated = (rest[:3], others[:3]) if op.updates else ([None] * 3, [])
    if op.measures:
        measured = others[len(updated) :] or [Var(*form) for form in _statistics(node)]
        statistics = list(map(lowering.dense_result, measured))
    else:
        doubled = [lowering.sources.derived("float64", _doubled, each.source) for each in rest[:2]]
        statistics = list(map(lowering.place_of, doubled))
    is_last = _layout(lowering, node.op, x)[1]
    source, x_pitch = pitched(lowering, x, is_last)
    addend, addend_pitch = pitched(lowering, rest[-1], is_last) if op.adds else (None, 0)
    target, y_pitch = pitched(lowering, y, is_last, is_result=True)
    given = [lowering.dense(each) for each in (None, weight, bias)]
    old = list(map(lowering.dense, running))
    lowering.emit(
        _planned(lowering, node.op, x, is_last, False, (x_pitch, y_pitch, addend_pitch)),
        *(source, *given, *statistics, addend),
        *(target, *old),
        *(map(lowering.dense_result, updated) if updated else [None] * 3),
        None,
    )


@lowers(Renormalize)
def _normalize_again(lowering: Lowering, node: Node) -> None:
    op, (x, *vectors), (y,) = node.op.of.replace(measures=False), node.operands, node.outputs
    is_last = layout(lowering, x)[1]
    source, x_pitch = pitched(lowering, x, is_last)
    target, y_pitch = pitched(lowering, y, is_last, is_result=True)
    lowering.emit(
        _planned(lowering, op, x, is_last, False, (x_pitch, y_pitch, 0)),
        *(source, None, *map(lowering.dense, vectors), None, target, *[None] * 7),
    )


@gradient_of(BatchNorm, PooledNorm, saves=_statistics)
def _gradients(taken: Taken, dy: Tracer | None, *_: Any) -> Sequence[Any]:
    if dy is None:  # The running statistics pass none on.
        return []
    op, (x, _, weight, bias, *rest) = _norm(taken.op), taken.operands
    addend = rest[-1] if op.adds and op.activation else None
    addend = taken.outputs[0] if _reads_output(op) else addend
    forms = forms_of(x) + [((op.channels,), x.dtype)] * 2 + forms_of(x)
    given = x, weight, bias, *taken.outputs[-2:], addend, dy
    dx, dweight, dbias, daddend = apply(Backward(taken.op, forms), *given)
    return dx, None, dweight, dbias, None, None, None, dy if addend is None else daddend


@lowers((Backward, BatchNorm), (Backward, PooledNorm))
def _normalize_backward(lowering: Lowering, node: Node) -> None:
    op, (x, *vectors, addend, dy), (dx, dweight, dbias, daddend) = (
        node.op.of,
        node.operands,
        node.outputs,
    )
    order, is_last = _layout(lowering, op, x)
    (source, x_pitch), (slope, y_pitch) = (pitched(lowering, each, is_last) for each in (x, dy))
    added, addend_pitch = (None, 0) if addend is None else pitched(lowering, addend, is_last)
    given = [lowering.dense(each) for each in (None, *vectors)]
    learns = dweight.uses or dbias.uses
    lowering.emit(
        _planned(lowering, op, x, is_last, True, (x_pitch, y_pitch, addend_pitch)),
        *(source, *given, added, slope, lowering.if_used(dx, order)),
        *[lowering.dense_result(each) if learns else None for each in (dweight, dbias)],
        lowering.if_used(daddend, order),
        may_overwrite=[(8, 7)] * bool(dx.uses and not y_pitch and type(op) is BatchNorm),
    )
