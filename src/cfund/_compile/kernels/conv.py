"""Convolutions and linear layers. An input's gradient is one more of these, transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._compile.gradients import Pooled, Taken, gradient_of, through
from cfund._compile.graph import Node, Var
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import Place, c_order, channels_last, reshaped_strides
from cfund._compile.primitives import Backward
from cfund._convolution.filter import plan_for
from cfund._convolution.options import ConvOptions
from cfund._core.axes import Shape
from cfund._core.tracer import Tracer, Value, apply
from cfund._native import FORWARD, WEIGHT_GRADIENT, Kernel
from cfund._ops.conv import Conv, Linear

_MANY_ROWS, _MANY_CHANNELS = 1024, 128  # Of a product that outweighs the packing of its weights.


def _shape(op: Conv, x: Var) -> Shape:
    """Return the shape that the kernel sees. A linear layer's leading axes are its rows."""
    return (x.size // x.shape[-1], x.shape[-1]) if type(op) is Linear else x.shape


def _as_seen(lowering: Lowering, op: Conv, x: Var) -> Place:
    """Return the place of `x` in that shape."""
    if type(op) is not Linear or x.ndim == 2:
        return lowering.place(x)
    rows = _shape(op, x)
    place = lowering.laid_out(x, c_order(x.ndim), lambda its: reshaped_strides(x.shape, its, rows))
    return place._replace(strides=reshaped_strides(x.shape, place.strides, rows) or ())


def _is_wide_product(options: ConvOptions, weight: Var) -> bool:
    """Tell whether a layer is a plain matrix product, of many channels."""
    is_wide = min(weight.shape[:2]) >= _MANY_CHANNELS
    return is_wide and options.groups == 1 and options.is_pointwise(weight.shape[2:])


def _swapped(lowering: Lowering, weight: Var) -> Var:
    """Return the weights with their first two axes exchanged."""
    place, swapped = (
        lowering.place(weight),
        Var(weight.shape[1::-1] + weight.shape[2:], weight.dtype),
    )
    lowering.places[swapped] = place._replace(strides=place.strides[1::-1] + place.strides[2:])
    return swapped


@lowers(Conv, Linear)
def _convolve(lowering: Lowering, node: Node) -> None:
    op, (x, weight, bias, *rest), (y,) = node.op, node.operands, node.outputs
    source, affine = _as_seen(lowering, op, x), list(map(lowering.dense, rest[: 2 * op.scales]))
    addends = [_as_seen(lowering, op, each) for each in rest[len(affine) :]]
    if type(op) is Linear:
        matrix = _shape(op, y)
        lowering.result(y, c_order(y.ndim), lambda its: reshaped_strides(y.shape, its, matrix))
    else:
        lowering.result(y, channels_last(y.ndim))
    target = _as_seen(lowering, op, y)
    is_static = weight.is_static and (bias is None or bias.is_static)
    prepacked, options = is_static or weight.uses > 1, op.options

    def planned(options: ConvOptions, shape: Shape, prepacked: bool, inference: bool) -> Kernel:
        return plan_for(
            *(FORWARD, y.dtype, _shape(op, x), shape, options),
            *(source.strides, target.strides, op.activation and op.activation.kernel),
            *(prepacked, lowering.threads, addends[0].strides if addends else None, inference),
            *(op.scales, op.adds_last),
            bfloat16=lowering.bfloat16,
        )

    kernel = planned(options, weight.shape, prepacked, is_static)
    rows = y.size // max(y.shape[-1 if type(op) is Linear else 1], 1)
    if not (is_static or lowering.bfloat16) and rows >= _MANY_ROWS:
        # Two algorithms of inference then repay packing at each call. Triples go forward only.
        is_wide = _is_wide_product(options, weight)
        swaps = is_wide and options.transposed
        tried = options._replace(transposed=False) if swaps else options
        shape = weight.shape[1::-1] + weight.shape[2:] if swaps else weight.shape
        quicker = planned(tried, shape, True, True)
        if quicker.algorithm == ("triples" if is_wide else "narrow"):
            weight = _swapped(lowering, weight) if swaps else weight
            kernel, options, prepacked = quicker, tried, True
    weights = lowering.dense(weight), lowering.dense(bias)
    what = kernel.packing, options
    packed = lowering.packed(what, kernel.packer, (weight, bias)) if prepacked else None
    places = source, *weights, packed, *affine, *addends, target
    in_place = [(len(places) - 1, len(places) - 2)] * (op.adds and not op.adds_last)
    lowering.emit(kernel, *places, may_overwrite=in_place)


@gradient_of(Conv, Linear)
def _gradients(taken: Taken, dy: Tracer) -> Sequence[Any]:
    op, (x, weight, *_), (need_dx, need_dw, need_dbias, *_) = taken.op, taken.operands, taken.needs
    dy = through(op.activation, dy, taken.outputs[0])
    dx = dw = dbias = None
    if type(op) is Linear and weight.value.uses > 1:
        use = op, x, dy
        dw, dbias = Pooled(_all_rows, use, 0), Pooled(_all_rows, use, 1)
    elif need_dw or need_dbias:
        dw, dbias = _weight_gradients(op, x, dy, weight.shape)
    if need_dx:
        sizes = x.shape[2:] if type(op) is Conv else ()
        dx = apply(type(op)(op.options.adjoint(sizes, weight.shape[2:])), dy, weight, None)
    return dx, dw, dbias, dy


def _weight_gradients(op: Conv, x: Value, dy: Value, shape: Shape) -> Sequence[Any]:
    dw, dbias = apply(Backward(op, [(shape, x.dtype), (shape[:1], x.dtype)]), x, dy)
    return dw, dy.sum((0, *range(2, dy.ndim))) if op.options.transposed else dbias


def _all_rows(uses: list[tuple[Linear, Tracer, Tracer]]) -> Sequence[Any]:
    """Return the gradients of a linear layer that a loop has used, by one product."""
    ops, *sides = zip(*uses, strict=True)
    x, dy = (np.concatenate([part.reshape(-1, part.shape[-1]) for part in side]) for side in sides)
    return _weight_gradients(ops[0], x, dy, (dy.shape[1], x.shape[1]))


@lowers((Backward, Conv), (Backward, Linear))
def _weight_gradient(lowering: Lowering, node: Node) -> None:
    op, (x, dy), (dw, dbias) = node.op.of, node.operands, node.outputs
    source, target = (
        _as_seen(lowering, op, each) for each in ((dy, x) if op.options.transposed else (x, dy))
    )
    kernel = plan_for(
        *(WEIGHT_GRADIENT, x.dtype, _shape(op, x), dw.shape, op.options),
        *(source.strides, target.strides, None, False, lowering.threads),
        bfloat16=lowering.bfloat16,
    )
    lowering.emit(kernel, source, target, lowering.dense_result(dw), lowering.if_used(dbias))
