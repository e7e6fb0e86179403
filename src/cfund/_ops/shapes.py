"""The same elements in another arrangement."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund._checks import Array
from cfund._core.advice import Unsupported
from cfund._core.axes import Axes, Mixed, Role, Shape, broadcasting
from cfund._core.op import Gradients, Needs, Op
from cfund._core.tracer import Tracer, Value, apply, implements
from cfund._native import seal
from cfund._ops.elementwise import summed_to


class View(Op):
    """An operation that may share its operand's memory, and whose gradient needs only its shape."""

    is_view: ClassVar[bool] = True

    def record(self, needs: Needs, x: Array) -> tuple[Array, Shape]:
        y = self.run(x)
        return y if np.may_share_memory(x, y) or not y.size else seal(y), x.shape


class Reshape(View):
    """The elements in C order, in another shape."""

    may_blur_axes: ClassVar[bool] = True
    shape: Shape

    def run(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        return [dy.reshape(saved)]

    def shares_memory(self) -> None:
        return None

    def written_back(self, x: Value, y: Value) -> Value:
        return y.reshape(x.shape)

    def axes(self, old: Shape) -> Axes:
        # An axis survives if it keeps its size, and the number of cells on each side of it.
        def outline(shape: Shape) -> list[Shape]:
            return [
                (math.prod(shape[:i]), n, math.prod(shape[i + 1 :])) for i, n in enumerate(shape)
            ]

        new = outline(np.broadcast_to(0, old).reshape(self.shape).shape)
        roles: list[Role] = []
        for i, mark in enumerate(outline(old)):
            fits = [j for j, other in enumerate(new) if other == mark]
            fits = [j for j in fits if j not in roles] or fits
            # Axes of size 1 look the same: the last one stays last, and others keep their order.
            if fits:
                roles.append(fits[-(0 < i == len(old) - 1)])
            else:
                starts = [(j, n) for j, (before, n, _) in enumerate(new) if before == mark[0]]
                roles.append(Mixed("reshape", starts[0] if starts else None))
        return [roles]


class Transpose(View):
    """The axes in another order."""

    order: tuple[int, ...]

    def run(self, x: Array) -> Array:
        return x.transpose(self.order)

    def places(self) -> list[int]:
        """Return where each axis of the operand goes."""
        return [self.order.index(axis) for axis in range(len(self.order))]

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        return [dy.transpose(self.places())]

    def written_back(self, x: Value, y: Value) -> Value:
        return y.transpose(self.places())

    def axes(self, shape: Shape) -> Axes:
        return [self.places()]


class Broadcast(View):
    """The elements, repeated along new axes and those of size 1."""

    shape: Shape

    def run(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        return [summed_to(saved, dy)]

    def axes(self, shape: Shape) -> Axes:
        return broadcasting(shape, self.shape)[:1]


def _as_tuple(sizes: Any) -> tuple[Any, ...]:
    return tuple(sizes) if np.iterable(sizes) else (sizes,)


@implements(np.reshape)
def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    """As `numpy.reshape`."""
    if order != "C":
        raise Unsupported("inside a model, arrays are reshaped in C order; transpose them first")
    return apply(Reshape(_as_tuple(shape)), a)


@implements(np.ndarray.reshape)
def reshape_method(a: Value, *shape: Any, order: str = "C") -> Value:
    """As `numpy.ndarray.reshape`."""
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    """As `numpy.ravel`."""
    return reshape(a, -1, order)


@implements(np.ndarray.flatten)
def flatten(a: Value, order: str = "C") -> Value:
    """As `numpy.ndarray.flatten`."""
    return ravel(a, order).copy()


@implements(np.transpose, np.ndarray.T)
def transpose(a: Value, axes: Any = None) -> Value:
    """As `numpy.transpose`."""
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise ValueError(f"axes must name each of the array's {a.ndim} axes, got {axes}")
    return apply(Transpose(tuple(order)), a)


@implements(np.ndarray.transpose)
def transpose_method(a: Value, *axes: Any) -> Value:
    """As `numpy.ndarray.transpose`."""
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    """As `numpy.swapaxes`."""
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return apply(Transpose(tuple(order)), a)


@implements(np.matrix_transpose, np.ndarray.mT)
def matrix_transpose(x: Value) -> Value:
    """As `numpy.matrix_transpose`."""
    return swapaxes(x, -1, -2)


@implements(np.moveaxis)
def moveaxis(a: Value, source: Any, destination: Any) -> Value:
    """As `numpy.moveaxis`."""
    numbered = np.empty(range(a.ndim))  # Each axis has its number for a size.
    return transpose(a, np.moveaxis(numbered, source, destination).shape)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    """As `numpy.expand_dims`."""
    ndim = a.ndim + len(_as_tuple(axis))
    new = normalize_axis_tuple(axis, ndim)
    return a[tuple(None if i in new else slice(None) for i in range(ndim))]


@implements(np.squeeze)
def squeeze(a: Value, axis: Any = None) -> Value:
    """As `numpy.squeeze`."""
    ones = [i for i, size in enumerate(a.shape) if size == 1]
    gone = ones if axis is None else normalize_axis_tuple(axis, a.ndim)
    if not set(gone) <= set(ones):
        raise ValueError(f"axis must have size 1 to be squeezed out, got {axis} of {a.shape}")
    return a[tuple(0 if i in gone else slice(None) for i in range(a.ndim))]


@implements(np.atleast_1d)
def atleast_1d(a: Value) -> Value:
    """As `numpy.atleast_1d`, for one array."""
    return a if a.ndim else a[None]


@implements(np.atleast_2d)
def atleast_2d(a: Value) -> Value:
    """As `numpy.atleast_2d`, for one array."""
    return a if a.ndim > 1 else a[(None,) * (2 - a.ndim)]


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    """As `numpy.broadcast_to`."""
    return apply(Broadcast(_as_tuple(shape)), array)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    """As `numpy.broadcast_arrays`."""
    if len({np.shape(x) for x in args}) == 1:
        return args
    # Made of all of them, this has the time axis of any, which a shape would not pass on.
    everywhere = functools.reduce(np.logical_and, [np.ones_like(x, bool) for x in args])
    return tuple(np.where(everywhere, x, x) for x in args)


def _dtype_of(x: Any) -> Any:
    return x.dtype if type(x) is Tracer else x


implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else a.shape[axis])
implements(np.result_type)(lambda *types: np.result_type(*map(_dtype_of, types)))
implements(np.iscomplexobj)(lambda x: False)
implements(np.ndarray.itemsize)(lambda a: a.dtype.itemsize)
