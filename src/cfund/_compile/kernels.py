"""The kernels of layers: how each is planned for the places of its arrays, and its gradient."""

from __future__ import annotations

from typing import Any

from cfund._compile.graph import Node, Var
from cfund._compile.lowering import Lowering, lowers
from cfund._compile.places import Place, c_order, channels_last, reshaped_strides
from cfund._compile.primitives import Backward
from cfund._compile.program import BYTES
from cfund._convolution.filter import plan_for
from cfund._core.axes import Shape
from cfund._native import FORWARD, WEIGHT_GRADIENT, Kernel
from cfund._ops.conv import Conv, Linear

_GRADIENTS: dict[type, Any] = {}


@lowers(Backward)
def _backward(lowering: Lowering, node: Node) -> Any:
    return _GRADIENTS[type(node.op.of)](lowering, node)


def lowers_gradient(*kinds):
    def register(function):
        _GRADIENTS.update(dict.fromkeys(kinds, function))
        return function

    return register


def _shape(op: Conv, x: Var) -> Shape:
    """Return the shape that the kernel sees. A linear layer's leading axes are its rows."""
    return (x.size // x.shape[-1], x.shape[-1]) if type(op) is Linear else x.shape


def _read(lowering: Lowering, op: Conv, x: Var) -> Place:
    place = lowering.place(x)
    if type(op) is Linear and x.ndim != 2:
        if not reshaped_strides(x.shape, place.strides, _shape(op, x)):
            place = lowering.dense(x)
        return place._replace(strides=reshaped_strides(x.shape, place.strides, _shape(op, x)))
    return place


def _packed(lowering: Lowering, kernel: Kernel, op: Conv, weight: Var, bias: Var | None) -> Place:
    """Return the packed weights: kept from call to call if they are static, else made once in each."""
    what = "packed", kernel.packing, op.options
    if weight.source and weight.is_static and (bias is None or bias.is_static):
        sources = [x and x.source and lowering.contiguous(x.source) for x in (weight, bias)]
        return lowering.place_of(lowering.sources.derived(what, _Packer(kernel), *sources))
    if (key := (what, weight, bias)) not in lowering.shared:
        packer = kernel.packer()
        lowering.shared[key] = place = lowering.fresh(packer.outputs[0][0], BYTES, (0,))
        lowering.emit(packer, lowering.dense(weight), lowering.dense(bias), place)
    return lowering.shared[key]


class _Packer:
    def __init__(self, kernel):
        self.kernel = kernel

    def __call__(self, *weights):
        return self.kernel.packer()(*weights)


@lowers(Conv, Linear)
def _convolve(lowering: Lowering, node: Node) -> None:
    op, (x, weight, bias, *rest), (y,) = node.op, node.operands, node.outputs
    source, addends = _read(lowering, op, x), [_read(lowering, op, addend) for addend in rest]
    weights = lowering.dense(weight), lowering.dense(bias)
    if type(op) is Linear:
        lowering.result(y, c_order(y.ndim), lambda its: reshaped_strides(y.shape, its, _shape(op, y)))
    else:
        lowering.result(y, channels_last(y.ndim))
    target = _read(lowering, op, y)
    is_static = weight.is_static and (bias is None or bias.is_static)
    prepacked = is_static or weight.uses > 1
    kernel = plan_for(
        FORWARD,
        y.dtype,
        _shape(op, x),
        weight.shape,
        op.options,
        source.strides,
        target.strides,
        op.activation and op.activation.kernel,
        prepacked,
        lowering.threads,
        addend=addends[0].strides if addends else None,
        inference=is_static,
    )
    packed = _packed(lowering, kernel, op, weight, bias) if prepacked else None
    lowering.emit(kernel, source, *weights, packed, *addends, target, may_overwrite=[(5, 4)] * op.adds)


@lowers_gradient(Conv, Linear)
def _weight_gradient(lowering: Lowering, node: Node) -> None:
    op, (x, dy), (dw, dbias) = node.op.of, node.operands, node.outputs
    places = [_read(lowering, op, each) for each in (x, dy)][:: -1 if op.options.transposed else 1]
    kernel = plan_for(
        WEIGHT_GRADIENT,
        x.dtype,
        _shape(op, x),
        dw.shape,
        op.options,
        places[0].strides,
        places[1].strides,
        None,
        False,
        lowering.threads,
    )
    results = [lowering.dense_result(y, c_order(y.ndim)) if y is dw or y.uses else None for y in (dw, dbias)]
    lowering.emit(kernel, *places, *results)
