"""Reading and writing elements by their places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import EllipsisType, NoneType
from typing import Any, ClassVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund import _native
from cfund._checks import Array, as_array
from cfund._core.advice import Unsupported
from cfund._core.axes import WINDOWED, Axes, Indexed, Mixed, Shape, Window, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._core.tape import Patch
from cfund._core.tracer import Tracer, Value, apply, implements, operand, raw
from cfund._native import seal
from cfund._ops.elementwise import number_or_array, summed_to
from cfund._ops.shapes import View

Key = tuple[Any, ...]  # An int, a slice or an array of ints for each axis, and None for new ones.

ALL = slice(None)
_NO_PICKS = NoneType, EllipsisType, slice  # The items of an index that choose no cells by number.


def along(axis: int, item: Any) -> Key:
    """Return the index that applies `item` to one axis."""
    return (*[ALL] * axis, item)


def _indexed_ndim(shape: Shape, key: Key) -> int:
    """Return the rank of ``x[key]``, or raise NumPy's error. An empty axis saves all copying."""
    return int(np.empty((*shape, 0), bool)[(*key, ALL)].ndim) - 1


def _spelt_out(x: Value, key: Any) -> tuple[Value, Key]:
    """Spell out the ellipsis and the masks of an index, and copy the arrays in it.

    The result indexes the array that is returned with it, which is `x` or ``x[None]``.
    """
    given = [_as_item(item) for item in (key if isinstance(key, tuple) else (key,))]
    is_mask = [isinstance(item, np.ndarray) and item.dtype == bool for item in given]
    used = sum(
        item.ndim if mask else item is not None and item is not Ellipsis
        for item, mask in zip(given, is_mask, strict=True)
    )
    # NumPy explains an index that does not fit.
    if used > x.ndim or sum(item is Ellipsis for item in given) > 1:
        np.broadcast_to(0, x.shape)[tuple(given)]
    if any(is_mask):
        _indexed_ndim(x.shape, tuple(given))
    rest = [ALL] * (x.ndim - used)
    items: list[Any] = []
    for item, mask in zip(given, is_mask, strict=True):
        if item is Ellipsis:
            items, rest = items + rest, []
        else:
            items += item.nonzero() if mask else [item]
    key = (*items, *rest)
    if not is_basic(key) and _first_pick(given) == 0 < _first_pick(key):
        # An ellipsis of no axes still parts two picks, so their axes go first. A pick in front of
        # all others has the same effect.
        return x[None], (0, *key)
    return x, key


def _as_item(item: Any) -> Any:
    if isinstance(item, _NO_PICKS):
        return item
    if isinstance(item, (int, np.integer)) and not isinstance(item, bool):
        return item
    array = np.array(item)
    if array.dtype == bool and not array.ndim:
        raise Unsupported("inside a model, True and False are no indices; None adds an axis")
    return array if array.size else array.astype(array.dtype if array.dtype == bool else np.intp)


def _first_pick(key: Sequence[Any]) -> int:
    """Return the item at which the arrays' axes go: the first of adjacent picks, and else 0."""
    picks = [i for i, item in enumerate(key) if not isinstance(item, _NO_PICKS)]
    return picks[0] if picks and picks[-1] - picks[0] < len(picks) else 0


def _places(key: Key) -> list[int | None]:
    """Return the output's axis for each axis that `key` indexes, or None if it has no one axis."""
    arrays = [item for item in key if isinstance(item, np.ndarray)]
    width = max((item.ndim for item in arrays), default=0)
    first = _first_pick(key)
    places: list[int | None] = []
    place = array_place = 0
    for i, item in enumerate(key):
        if i == first:
            array_place, place = place, place + width
        if item is None or isinstance(item, slice):
            places += [place] * (item is not None)
            place += 1
        else:
            places.append(array_place if len(arrays) == np.ndim(item) == 1 else None)
    return places


def is_basic(key: Key) -> bool:
    """Tell whether an index has no arrays, and so gives a view."""
    return np.ndarray not in map(type, key)


def _is_all(item: Any) -> bool:
    return isinstance(item, slice) and item == ALL


class Index(View):
    """``x[key]``."""

    key: Key

    def run(self, x: Array) -> Array:
        return x[(*self.key, ...)]  # The ellipsis keeps a single element an array.

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        if all(item is None or _is_all(item) for item in self.key):
            return [dy.reshape(saved)]
        return [Patch(saved, self.key, dy)]

    def shares_memory(self) -> bool:
        return is_basic(self.key)

    def written_back(self, x: Value, y: Value) -> Value:
        return apply(Assign(self.key), x, y)

    def axes(self, shape: Shape) -> Axes:
        spots = [i for i, item in enumerate(self.key) if item is not None]
        return [
            [
                place
                if place is not None and _is_all(self.key[i])
                else Indexed(self.key[i], place, functools.partial(self._with_item, i))
                for i, place in zip(spots, _places(self.key), strict=True)
            ]
        ]

    def _with_item(self, spot: int, item: Any) -> Index:
        return Index((*self.key[:spot], item, *self.key[spot + 1 :]))


class Assign(Op):
    """A copy of `x` after ``x[key] = value``."""

    key: Key

    def run(self, x: Array, value: Any) -> Array:
        y = x.copy(order="K")
        y[self.key] = value
        return y

    def record(self, needs: Needs, x: Array, value: Any) -> tuple[Array, Shape]:
        return seal(self.run(x, value)), np.shape(value)

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        dvalue = None
        if needs[1]:
            dvalue = np.asarray(dy[self.key])
            if any(isinstance(item, np.ndarray) for item in self.key):
                # Of several values for one cell, only the last is written.
                turns = np.arange(dvalue.size).reshape(dvalue.shape)
                dvalue = dvalue * (self.run(np.empty(dy.shape, np.intp), turns)[self.key] == turns)
            dvalue = summed_to(saved, dvalue[(None,) * (len(saved) - dvalue.ndim)])
        return self.run(dy, 0) if needs[0] else None, dvalue

    def axes(self, shape: Shape, value: Shape) -> Axes:
        items = [item for item in self.key if item is not None]
        refused = Mixed("write along")
        whole = {to: axis for axis, to in enumerate(_places(self.key)) if _is_all(items[axis])}
        ndim = _indexed_ndim(shape, self.key)
        return [
            [axis if _is_all(item) else refused for axis, item in enumerate(items)],
            [whole.get(place, refused) for place in range(ndim - len(value), ndim)],
        ]


class Take(Op):
    """``np.take(x, indices, axis)``, for indices that are data."""

    axis: int

    def run(self, x: Array, indices: Array) -> Array:
        return np.asarray(np.take(x, indices, self.axis))

    def record(self, needs: Needs, x: Array, indices: Array) -> tuple[Array, Any]:
        return seal(self.run(x, indices)), (x.shape, along(self.axis, indices.copy()))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        return [Patch(saved[0], saved[1], dy)]

    def axes(self, shape: Shape, indices: Shape) -> Axes:
        end = self.axis + len(indices)
        after = range(end, end + len(shape) - self.axis - 1)
        return [[*range(self.axis), Mixed("take along"), *after], range(self.axis, end)]


class TakeAlong(Op):
    """``np.take_along_axis(x, indices, axis)``."""

    axis: int
    picks_one: bool  # Whether it takes one cell of the axis, by its place from the start.

    def run(self, x: Array, indices: Array) -> Array:
        return np.take_along_axis(x, indices, self.axis)

    def record(self, needs: Needs, x: Array, indices: Array) -> tuple[Array, Any]:
        key: list[Array] = list(np.indices(x.shape, sparse=True))
        key[self.axis] = indices.copy()
        return seal(self.run(x, indices)), (x.shape, tuple(key))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        return [Patch(saved[0], saved[1], dy)]

    def axes(self, shape: Shape, indices: Shape) -> Axes:
        role = WINDOWED if self.picks_one else Mixed("take along")
        return [keeping(len(shape), {self.axis: role}), range(len(indices))]

    def window(self, axis: int, *shapes: Shape) -> Window:
        return Window(None, neutral=0)


class ArgSort(Op):
    """The places that put an axis in order, with equal cells as they were."""

    differentiable: ClassVar[bool] = False
    axis: int

    def run(self, x: Array) -> Array:
        return np.argsort(x, self.axis, kind="stable")

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), {self.axis: Mixed("sort along")})]


class Lookup(Op):
    """The rows of a table for some tokens. The row `padding` gets no gradient."""

    padding: int | None = None

    def run(self, x: Any, table: Array) -> Array:
        tokens = as_array(x, "x", "iu")
        try:
            rows = _native.look_up(table, tokens.astype(np.intp, copy=False))
        except ValueError:
            found = f"{tokens.min()} to {tokens.max()}"
            raise ValueError(
                f"x must hold tokens from 0 to {len(table) - 1}, got {found}"
            ) from None
        return rows.reshape(*tokens.shape, table.shape[1])

    def record(self, needs: Needs, x: Any, table: Array) -> tuple[Array, Any]:
        tokens = np.array(as_array(x, "x", "iu"), order="C")
        return seal(self.run(tokens, table)), (tokens, table.shape)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        tokens, (count, size) = saved
        if not needs[1]:
            return None, None
        dtable = _native.sum_by_token(
            dy.reshape(-1, size), tokens.astype(np.intp, copy=False), count
        )
        if self.padding is not None:
            dtable[self.padding] = 0
        return None, dtable

    def axes(self, shape: Shape, table: Shape) -> Axes:
        return [range(len(shape))]


class Assemble(Op):
    """An array of zeros, with each operand at one of `keys`, which do not overlap."""

    shape: Shape
    keys: Sequence[Key]

    def run(self, *parts: Array) -> Array:
        whole = np.zeros_like(parts[0], shape=self.shape)
        for key, part in zip(self.keys, parts, strict=True):
            whole[key] = part
        return whole

    def record(self, needs: Needs, *parts: Array) -> tuple[Array, None]:
        return seal(self.run(*parts)), None

    def vjp(self, dy: Array, saved: None, needs: Needs) -> Gradients:
        return [dy[key] for key in self.keys]

    def axes(self, *shapes: Shape) -> Axes:
        return [[Mixed("scatter")] * len(shape) for shape in shapes]


@implements(np.ndarray.__getitem__)
def getitem(x: Value, key: Any) -> Value:
    """As ``x[key]``."""
    if type(key) is Tracer and key.dtype.kind in "iu":
        return take(x, key, 0)
    x, key = _spelt_out(x, key)
    y = apply(Index(key), x)
    return y if y.ndim else y.copy()  # One element is a number, and no view.


@implements(np.ndarray.__setitem__)
def assigned(x: Value, key: Any, value: Any) -> Value:
    """Return what `x` would be after ``x[key] = value``."""
    value = number_or_array(value)
    if getattr(key, "dtype", None) == np.bool_ and key.shape == x.shape and not np.ndim(value):
        return np.where(key, value, x).astype(x.dtype, copy=False)
    whole, key = _spelt_out(x, key)
    y = apply(Assign(key), whole, value)
    return y if whole is x else y[0]


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None) -> Value:
    """As `numpy.take`."""
    a = operand(a)
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if type(indices) is Tracer:
        return apply(Take(axis), a, indices)
    if np.ndim(indices):
        return a[along(axis, as_array(indices, "indices", "iu"))]
    return a[along(axis, indices)].copy()


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    """As `numpy.take_along_axis`."""
    x = operand(arr)
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    indices = operand(indices, "indices", "iu")
    is_timed = any(type(each) is Tracer and each.interpreter.follows_time for each in (x, indices))
    picks_one = (
        is_timed and indices.shape[axis : axis + 1] == (1,) and raw(indices).min(initial=0) >= 0
    )
    return apply(TakeAlong(axis, picks_one), x, indices)


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """As `numpy.argsort`. It is always stable."""
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    return apply(ArgSort(axis), a)


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Value:
    """As `numpy.sort`."""
    return take_along_axis(a, argsort(a, axis), axis)


@implements(np.flip)
def flip(m: Value, axis: Any = None) -> Value:
    """As `numpy.flip`."""
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1) if i in axes else ALL for i in range(m.ndim))]


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: Value, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Value:
    """As `numpy.rot90`."""
    for _ in range(k % 4):
        m = np.swapaxes(flip(m, axes[1]), *axes)
    return m


@implements(np.diagonal)
def diagonal(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """As `numpy.diagonal`."""
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))
    return a[(..., *np.eye(a.shape[-2], a.shape[-1], offset, bool).nonzero())]


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    """As `numpy.diag`."""
    if v.ndim != 1:
        return diagonal(v, k)
    size = len(v) + abs(k)
    return apply(Assemble((size, size), [np.eye(size, k=k, dtype=bool).nonzero()]), v)


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    """As `numpy.tril`."""
    return np.where(np.tril(np.ones(m.shape[-2:], bool), k), m, 0)


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    """As `numpy.triu`."""
    return np.where(np.triu(np.ones(m.shape[-2:], bool), k), m, 0)
