"""Stacks of recurrent layers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._compile.expansions import EXPANSIONS
from cfund._compile.forms import Form
from cfund._compile.gradients import Taken, forms_of, gradient_of
from cfund._compile.graph import Node, NotCompiled, Var
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import BYTES, Place, c_order
from cfund._compile.primitives import Backward
from cfund._core.tracer import Value, apply
from cfund._native import get_num_threads
from cfund._ops.random import Dropout
from cfund._ops.recurrent import Layers, Recurrent, matrices


@EXPANSIONS.rule(Recurrent)
def convert_inputs(op: Recurrent, x: Value, lengths: Value, *rest: Value) -> Value:
    """Give the input and the state the weights' dtype."""
    given, weights = [x, *rest[: op.states]], rest[op.states :]
    if all(part is None or part.dtype == weights[0].dtype for part in given):
        return None
    if any(part is not None and part.dtype.kind != "f" for part in given):
        raise NotCompiled("a recurrent layer is given no floats")
    x, *state = [part if part is None else part.astype(weights[0].dtype) for part in given]
    return apply(op, x, lengths, *state, *weights)


@EXPANSIONS.rule(Recurrent)
def last_from_state(op: Recurrent, *operands: Value) -> Value:
    """Take the final h of each direction from the state."""
    if not op.last_only:
        return None
    _, h, *others = apply(op.replace(last_only=False), *operands)
    return op.top_states(h).reshape(*h.shape[1:-1], -1), h, *others


@EXPANSIONS.rule(Recurrent)
def layer_by_layer(op: Recurrent, x: Value, lengths: Value, *rest: Value) -> Value:
    """Dropout comes between the layers."""
    if not op.keys:
        return None
    first, weights, lasts = rest[: op.states], rest[op.states :], []
    count, size = len(weights) // op.layers, op.directions
    for i in range(op.layers):
        x = apply(Dropout(op.dropout, 0, op.keys[i - 1]), x) if i else x
        layer = op.replace(layers=1, keys=(), keep_cells=op.keep_cells and i == op.layers - 1)
        state = [part if part is None else part[i * size : (i + 1) * size] for part in first]
        x, *others = apply(layer, x, lengths, *state, *weights[i * count : (i + 1) * count])
        lasts.append(others[: op.states])
    return x, *map(np.concatenate, zip(*lasts, strict=True)), *others[op.states :]


def _in_pairs(state: Sequence[Any]) -> tuple[Any, ...]:
    return (*state, None)[:2]


def _layers(op: Recurrent, weights: Sequence[Var], bfloat16: bool = False) -> Layers:
    return op.stacked(weights[0].dtype, weights[1].shape[1])._replace(bfloat16=bfloat16)


def _adjacent(x: Var) -> Any:
    """Return the test of strides for a sequence, whose features must lie next to each other."""
    return lambda strides: x.shape[-1] == 1 or strides[-1] == x.dtype.itemsize


def _sequence(lowering: Lowering, x: Var | None) -> Place | None:
    return None if x is None else lowering.laid_out(x, c_order(x.ndim), _adjacent(x))


def _new_sequence(lowering: Lowering, y: Var | None) -> Place | None:
    if y is None or not (y.uses or y in lowering.saved):
        return None
    return lowering.result(y, c_order(y.ndim), _adjacent(y))


def _strides(dtype: np.dtype[Any], **places: Place | None) -> dict[str, Any]:
    """Return those of the sequences that are there. A lone feature may have had any stride."""
    return {
        name: place.strides if name == "x" else (*place.strides[:-1], dtype.itemsize)
        for name, place in places.items()
        if place
    }


@lowers(Recurrent)
def _recur(lowering: Lowering, node: Node) -> None:
    op, (x, lengths, *rest), (y, *others) = node.op, node.operands, node.outputs
    weights, tape = rest[op.states :], others[op.states + op.keep_cells :]
    layers, threads = _layers(op, weights, lowering.bfloat16), lowering.threads
    packer = functools.partial(layers.packer, x.shape[-1], threads)
    source = lowering.place(x)
    given = [lowering.dense(part) for part in (lengths, *_in_pairs(rest[: op.states]))]
    packed = lowering.packed(layers, packer, op.in_fours(weights))
    steps = _new_sequence(lowering, y)
    cells = _new_sequence(lowering, others[op.states] if op.keep_cells else None)
    last = [part and lowering.if_used(part) for part in _in_pairs(others[: op.states])]
    strides = _strides(x.dtype, x=source, y=steps, cells=cells)
    kernel = layers.kernel("record" if tape else "infer", x.shape, threads, **strides)
    lowering.emit(
        kernel, source, *given, packed, steps, *last, cells, *map(lowering.dense_result, tape)
    )


def _tape(node: Node) -> list[Form]:
    layers = _layers(node.op, node.operands[2 + node.op.states :])
    *_, (_, nbytes, _, _) = layers.kernel(
        "record", node.operands[0].shape, get_num_threads()
    ).arrays
    return [((nbytes,), BYTES)]


@gradient_of(Recurrent, saves=_tape)
def _gradients(taken: Taken, dy: Value, *others: Value) -> Sequence[Any]:
    op, (x, lengths, *rest), (y, *last, tape) = taken.op, taken.operands, taken.outputs
    weights = rest[op.states :]
    seeds = dy, *_in_pairs(others[: op.states]), others[op.states] if op.keep_cells else None
    forms = forms_of(x, *last[: op.states], *weights)
    given = x, lengths, rest[0], y, tape, *seeds, *matrices(op.in_fours(weights))
    dx, *parts = apply(Backward(op, forms), *given)
    return dx, None, *parts


@lowers((Backward, Recurrent))
def _recur_backward(lowering: Lowering, node: Node) -> None:
    op, (dx, *results) = node.op.of, node.outputs
    x, lengths, h, y, tape, dy, dh, dc, dcells, *weights = node.operands
    sequences: dict[str, Place | None] = {"x": lowering.place(x)}
    sequences |= {
        k: _sequence(lowering, v) for k, v in {"y": y, "dy": dy, "dcells": dcells}.items()
    }
    first, later = ([lowering.dense(part) for part in each] for each in ((lengths, h), (dh, dc)))
    given = sequences["x"], *first, sequences["y"], lowering.place(tape), sequences["dy"], *later
    given += (sequences["dcells"], *map(lowering.dense, weights))
    target = _new_sequence(lowering, dx)
    dfirst = [part and lowering.if_used(part) for part in _in_pairs(results[: op.states])]
    dweights = op.in_fours(results[op.states :])
    learns = any(dw.uses for dw in results[op.states :])
    made = [lowering.dense_result(dw) if learns and dw is not None else None for dw in dweights]
    strides = _strides(x.dtype, dx=target, **sequences)
    kernel = _layers(op, weights, lowering.bfloat16).kernel(
        "backward", x.shape, lowering.threads, op.truncate, **strides
    )
    lowering.emit(kernel, *given, target, *dfirst, None, *made)
