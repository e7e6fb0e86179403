"""Thin boxes around the arrays that pass between layers, and the few operations on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund._cfund_core import empty_like, retain, seal
from cfund._checks import Array, as_array, axis_index
from cfund.nn._run import Gradient, Node, Patch, Pullback, Run, add
from cfund.nn._steps import SUMMARY, Shape, Steps, check_causal


class Unsupported(TypeError, AttributeError):
    """An operation that boxes lack. Being an AttributeError too keeps `hasattr` working."""


class Box:
    """An array on its way through a model, with its place on the tape and its time axis."""

    __slots__ = ("is_masked", "node", "owns_value", "run", "steps", "value")

    def __init__(
        self, run: Run, value: Array, node: Node = None, steps: Steps | None = None
    ) -> None:
        self.run = run
        self.value = value
        self.node = node
        self.steps = steps
        self.is_masked = False
        self.owns_value = False  # Nothing else reads its padding, which may be overwritten.

    @property
    def shape(self) -> Shape:
        """The array's shape."""
        return tuple(self.value.shape)

    @property
    def ndim(self) -> int:
        """The array's number of axes."""
        return self.value.ndim

    @property
    def size(self) -> int:
        """The array's number of elements."""
        return self.value.size

    @property
    def dtype(self) -> np.dtype[Any]:
        """The array's dtype."""
        return self.value.dtype

    @property
    def binding(self) -> Steps | None:
        """The steps that operations on this box must respect, if any."""
        return self.steps if self.steps is not None and self.steps.binding else None

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Box]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Box({self.value!r})"

    def derive(
        self, value: Array, pullback: Callable[[Array], Gradient], steps: Steps | None
    ) -> Box:
        """Return a box for `value`, which was computed from this one alone."""
        (node,) = self.run.record((self.node,), lambda dy: (pullback(dy),))
        return Box(self.run, value, node, steps)

    def follow(self, move: Callable[[Steps], Steps | None]) -> Steps | None:
        """Return the steps after `move`; those that are not binding get lost without an error."""
        try:
            return None if self.steps is None else move(self.steps)
        except ValueError:
            if self.binding:
                raise
            return None

    def masked(self, fill: float = 0) -> Box:
        """Return this box with `fill` on its padding, through which no gradient passes."""
        steps = self.binding
        if steps is None or (self.is_masked and not fill) or not steps.is_padded(self.shape):
            return self
        if self.owns_value and not fill:
            steps.filled(self.value, in_place=True)
            self.is_masked = True
            return self
        box = self.derive(finished(self.run, steps.filled(self.value, fill)), steps.filled, steps)
        box.is_masked = not fill
        return box

    # ---- Moving elements ----

    def reshape(self, *shape: Any) -> Box:
        """Return the same elements in another shape, as `numpy.ndarray.reshape` does."""
        old, value = self.shape, self.value.reshape(*shape)
        if not np.may_share_memory(value, self.value):
            value = finished(self.run, value)
        steps = self.follow(lambda steps: steps.reshaped(old, value.shape))
        return self.derive(value, lambda dy: dy.reshape(old), steps)

    def transpose(self, *axes: Any) -> Box:
        """Return the axes in another order, as `numpy.ndarray.transpose` does."""
        value = self.value.transpose(*axes)
        order = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if order is None else normalize_axis_tuple(order, self.ndim)
        places = [order.index(axis) for axis in range(self.ndim)]
        steps = self.follow(lambda steps: steps.moved(places, "move"))
        return self.derive(value, lambda dy: dy.transpose(places), steps)

    def swapaxes(self, first: int, second: int) -> Box:
        """Return the array with two axes exchanged."""
        order = list(range(self.ndim))
        first, second = (normalize_axis_index(axis, self.ndim) for axis in (first, second))
        order[first], order[second] = second, first
        return self.transpose(order)

    @property
    def T(self) -> Box:
        """The array with its axes reversed."""
        return self.transpose()

    def __getitem__(self, key: Any) -> Box:
        key = tuple(map(_index_item, key if isinstance(key, tuple) else (key,)))
        value = np.asarray(self.value[key])
        steps, box = None, self
        if self.steps is not None:
            box, key = self._from_true_ends(_one_item_per_axis(key, self.ndim))
            value = np.asarray(box.value[key])
            steps = box.follow(lambda steps: steps.indexed(key))
        shape = box.shape
        return box.derive(value, lambda dy: Patch(shape, key, dy), steps)

    def _from_true_ends(self, key: tuple[Any, ...]) -> tuple[Box, tuple[Any, ...]]:
        """Make an index such as ``y[:, -1]`` count from the end of each sequence, not the batch."""
        steps = self.binding
        if steps is None or steps.lengths is None or steps.streaming:
            return self, key
        along = [item for item in key if item is not None][steps.axis]
        if isinstance(along, slice):
            return self, key
        if np.all(along >= 0):
            return self.masked(), key
        if np.ndim(along):
            raise steps.refusal("index time by an array with negative entries")
        shifts = self.shape[steps.axis] - steps.lengths

        def rolled(array: Array, sign: int) -> Array:
            result = empty_like(array)
            for row, source, shift in zip(
                steps.leading(result), steps.leading(array), shifts, strict=True
            ):
                row[...] = np.roll(source, sign * shift, axis=0)
            return result

        box = self.masked()
        return box.derive(rolled(box.value, 1), lambda dy: rolled(dy, -1), None), key

    # ---- Arithmetic ----

    def __add__(self, other: Any) -> Box:
        return _arithmetic(np.add, self, other)

    def __sub__(self, other: Any) -> Box:
        return _arithmetic(np.subtract, self, other)

    def __rsub__(self, other: Any) -> Box:
        return _arithmetic(np.subtract, other, self)

    def __mul__(self, other: Any) -> Box:
        return _arithmetic(np.multiply, self, other)

    def __neg__(self) -> Box:
        return self * -1

    __radd__ = __add__
    __rmul__ = __mul__

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Box:
        if "out" in options and options["out"][0] is inputs[0] and ufunc in _ARITHMETIC:
            del options["out"]  # In ``array += box``, the name is bound to what this returns.
        if method == "__call__" and not options:
            if ufunc in _ARITHMETIC:
                return _arithmetic(ufunc, *inputs)
            if ufunc is np.negative:
                return -self
            # With no gradient at stake, any function of single elements respects time.
            needs_gradient = any(isinstance(x, Box) and x.node is not None for x in inputs)
            if not needs_gradient and ufunc.signature is None and ufunc.nout == 1:
                value = np.asarray(ufunc(*map(_operand, inputs)))
                return Box(self.run, value, None, _broadcast_steps(inputs, value.ndim)).masked()
        self._refuse(f"np.{ufunc.__name__}")

    def __truediv__(self, other: Any) -> Box:
        return self.__array_ufunc__(np.divide, "__call__", self, other)

    def __pow__(self, other: Any) -> Box:
        return self.__array_ufunc__(np.power, "__call__", self, other)

    def __rtruediv__(self, other: Any) -> Box:
        return self.__array_ufunc__(np.divide, "__call__", other, self)

    def __matmul__(self, other: Any) -> NoReturn:
        self._refuse("@")

    # ---- Everything else is refused ----

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if self.node is not None or self.binding:
            self._refuse("conversion to a NumPy array")
        return np.array(self.value, dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.reshape and len(args) == 2 and not kwargs:
            return self.reshape(args[1])
        if function in (np.transpose, np.swapaxes):
            return getattr(self, function.__name__)(*args[1:], *kwargs.values())
        if function in (np.shape, np.ndim, np.size):
            return function(self.value, *args[1:], **kwargs)
        self._refuse(f"np.{function.__name__}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        self._refuse(f".{name}")

    def __bool__(self) -> NoReturn:
        self._refuse("a test of truth")

    def __eq__(self, other: object) -> Any:
        return self.__array_ufunc__(np.equal, "__call__", self, other)

    def __ne__(self, other: object) -> Any:
        return self.__array_ufunc__(np.not_equal, "__call__", self, other)

    def _refuse(self, what: str) -> NoReturn:
        in_time = self.node is None and (self.binding or self.steps == SUMMARY)
        lost = "its place in time" if in_time else "its gradient"
        raise Unsupported(
            f"{what} is not supported on an array inside this model, since {lost} would be lost. "
            "Use layers, + - *, slicing, reshape, transpose, nn.concat and nn.stack, "
            "or write the operation as a module with its own vjp"
        )


_ARITHMETIC = (np.add, np.subtract, np.multiply)


def boxed(run: Run, x: Any, name: str = "x") -> Box:
    """Return `x` as a box of `run`; an array is a constant."""
    if not isinstance(x, Box):
        return Box(run, run.constant(as_array(x, name)))
    if x.run is not run:
        raise ValueError(f"{name} was kept from another call of the model, whose tape has ended")
    return x


def finished(run: Run, fresh: Array) -> Array:
    """Seal a new array if layers may keep it for their gradients, which spares them a copy."""
    return seal(fresh) if run.recording else fresh


def _index_item(item: Any) -> Any:
    """Return one item of an index, as a copy if its owner could change it."""
    if item is None or item is Ellipsis or isinstance(item, (slice, int, np.integer)):
        return item
    return np.array(item)


def _one_item_per_axis(key: tuple[Any, ...], ndim: int) -> tuple[Any, ...]:
    """Spell out the ellipsis and the boolean masks of a valid index."""
    items: list[Any] = []
    for item in key:
        is_mask = isinstance(item, np.ndarray) and item.dtype == bool
        items += item.nonzero() if is_mask else [item]
    gap = next((i for i, item in enumerate(items) if item is Ellipsis), len(items))
    given = sum(item is not None and item is not Ellipsis for item in items)
    return (*items[:gap], *[slice(None)] * (ndim - given), *items[gap + 1 :])


def _operand(x: Any) -> Any:
    """Return a box's array. Python's numbers stay as they are, so as not to widen the dtype."""
    return x.value if isinstance(x, Box) else x if type(x) in (int, float) else as_array(x, "x")


def _joined_steps(boxes: Sequence[Box], move: Callable[[Box, Steps], Steps]) -> Steps | None:
    """Return the steps of an array made from `boxes`, whose own must agree after each `move`."""
    moved = [box.follow(lambda steps, box=box: move(box, steps)) for box in boxes if box.steps]  # type: ignore[misc]
    check_causal(moved)
    found = [steps for steps in moved if steps and steps.binding] or list(filter(None, moved))
    if all(found[0].agrees(other) for other in found[1:]):
        return found[0] if found else None
    if found[0].binding:
        raise found[0].refusal("join arrays whose time axes or lengths differ")
    return None


def _check_timeless(parts: Sequence[Any], steps: Steps | None, ndim: int) -> None:
    """Refuse a constant that varies over time in a stream: it would start anew with each chunk."""
    if steps is not None and steps.streaming:
        for part in parts:
            sizes = (1,) * ndim + np.shape(part)
            if not (isinstance(part, Box) and part.steps) and sizes[steps.axis - ndim] > 1:
                raise steps.refusal("use an array that varies over time but is not from the input")


def _broadcast_steps(operands: Sequence[Any], ndim: int) -> Steps | None:
    boxes = [x for x in operands if isinstance(x, Box) and x.steps]
    if not boxes:
        return None
    steps = _joined_steps(boxes, lambda box, s: s.moved(range(ndim - box.ndim, ndim), "move"))
    _check_timeless(operands, steps, ndim)
    return steps


def _masked_alike(run: Run, parts: Sequence[Any]) -> Sequence[Any]:
    """Mask each part that has no steps, but has the batch and time axes of one with lengths."""
    model = next((x for x in parts if isinstance(x, Box) and x.binding), None)
    if model is None or model.steps is None or model.steps.batch is None or model.steps.streaming:
        return parts
    steps, axes = model.steps, (model.steps.batch, model.steps.axis)

    def masked(x: Any) -> Any:
        if np.ndim(x) != model.ndim or (box := boxed(run, x)).binding:
            return x
        if any(box.shape[axis] != model.shape[axis] for axis in axes):
            return x
        return Box(run, box.value, box.node, steps).masked()

    return [masked(x) for x in parts]


def _sum_to(shape: Shape, gradient: Array) -> Array:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return np.asarray(gradient.sum(axes, np.float64), gradient.dtype).reshape(shape)


def _arithmetic(ufunc: np.ufunc, left: Any, right: Any) -> Box:
    run = (left if isinstance(left, Box) else right).run
    left, right = _masked_alike(run, (left, right))
    nodes = [None if type(x) in (int, float) else boxed(run, x).node for x in (left, right)]
    a, b = _operand(left), _operand(right)
    both_arrays = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    value = add(a, b) if ufunc is np.add and both_arrays else np.asarray(ufunc(a, b))
    shapes = np.shape(a), np.shape(b)
    factors: list[Any] = [None, -1 if ufunc is np.subtract else None]
    if ufunc is np.multiply:
        factors = [
            retain(other) if node is not None and isinstance(other, np.ndarray) else other
            for node, other in zip(nodes, (b, a), strict=True)
        ]

    def pullback(dy: Array) -> list[Array | None]:
        return [
            None if node is None else _sum_to(shape, dy if factor is None else dy * factor)
            for node, shape, factor in zip(nodes, shapes, factors, strict=True)
        ]

    steps = _broadcast_steps((left, right), value.ndim)
    return Box(run, finished(run, value), run.record(nodes, pullback)[0], steps)


def _parts(arrays: Any) -> list[Any]:
    """Return the boxes and arrays that are to be joined."""
    if not isinstance(arrays, Iterable) or getattr(arrays, "ndim", 1) == 0:
        raise TypeError(f"arrays must be a list of arrays, got {type(arrays).__name__}")
    parts = [x if isinstance(x, Box) else as_array(x, "arrays") for x in arrays]
    if not parts:
        raise ValueError("arrays must hold at least one array, got none")
    return parts


def concat(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays along an existing axis, inside a module's `forward` or outside it.

    Parameters
    ----------
    arrays : sequence of arrays
        Their shapes must agree on every other axis.
    axis : int
        As in `numpy.concatenate`.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.concat([np.ones((2, 3)), np.ones((2, 1))], axis=1).shape
    (2, 4)
    """
    arrays = _parts(arrays)
    axis = axis_index(axis, "axis", arrays[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        shapes = [x.shape for x in arrays]
        raise ValueError(f"arrays must agree on every axis but {axis}, got shapes {shapes}")
    run = next((x.run for x in arrays if isinstance(x, Box)), None)
    if run is None:
        return np.concatenate(arrays, axis)
    boxes = _masked_alike(run, [boxed(run, x, "arrays") for x in arrays])
    value = np.concatenate([box.value for box in boxes], axis)
    places = [None if i == axis else i for i in range(value.ndim)]
    steps = _joined_steps(boxes, lambda _, steps: steps.moved(places, "join along"))
    _check_timeless(boxes, steps, value.ndim)
    ends = np.cumsum([box.shape[axis] for box in boxes[:-1]], dtype=np.intp)
    pullback: Pullback = lambda dy: np.split(dy, ends, axis)  # noqa: E731
    (node,) = run.record([box.node for box in boxes], pullback)
    return Box(run, finished(run, value), node, steps)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis, inside a module's `forward` or outside it.

    Parameters
    ----------
    arrays : sequence of arrays
        They must have the same shape.
    axis : int
        As in `numpy.stack`.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.stack([np.ones(3), np.zeros(3)], axis=1).shape
    (3, 2)
    """
    arrays = _parts(arrays)
    shapes = {x.shape for x in arrays}
    if len(shapes) != 1:
        raise ValueError(f"arrays must have the same shape, got {sorted(shapes)}")
    axis = axis_index(axis, "axis", arrays[0].ndim + 1)
    return concat([x[(slice(None),) * axis + (None,)] for x in arrays], axis)
