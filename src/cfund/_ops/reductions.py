"""Sums, means, extremes and norms over axes, and running sums along one."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from cfund._checks import Array
from cfund._core.advice import Unsupported
from cfund._core.axes import Axes, Reduced, Scanned, Shape, dropping, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._core.tracer import Value, apply, implements, operand
from cfund._native import seal
from cfund._ops.indexing import along

# What padding must hold to be left out.
_NEUTRAL: dict[Callable[..., Any], float] = {
    **dict.fromkeys([np.sum, np.mean, np.any], 0),
    **dict.fromkeys([np.prod, np.all], 1),
    **dict.fromkeys([np.max, np.argmax], -math.inf),
    **dict.fromkeys([np.min, np.argmin], math.inf),
}


class Reduce(Op):
    """One of the functions in `_NEUTRAL`, over some axes."""

    function: Callable[..., Any]
    over: tuple[int, ...]
    keepdims: bool

    def run(self, x: Array) -> Array:
        axis = self.over[0] if len(self.over) == 1 else self.over
        return np.asarray(self.function(x, axis, keepdims=self.keepdims))

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        if self.function in (np.max, np.min, np.prod):
            return super().record(needs, x)
        return seal(self.run(x)), x.shape

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        def spread(array: Array) -> Array:
            return array if self.keepdims else np.expand_dims(array, self.over)

        if self.function in (np.sum, np.mean):
            count = math.prod(saved[axis] for axis in self.over) if self.function is np.mean else 1
            return [np.broadcast_to(spread(dy) / count, saved)]
        y, x = saved
        if self.function is np.prod:  # Each cell's slope is the product of the others.
            is_zero = x == 0
            nonzero = np.where(is_zero, 1, x)
            others = nonzero.prod(self.over, keepdims=True) / nonzero
            return [spread(dy) * others * (is_zero.sum(self.over, keepdims=True) == is_zero)]
        wins = (x == spread(y)) | np.isnan(x)  # Equal extremes share the gradient.
        return [wins * (spread(dy) / wins.sum(self.over, dy.dtype, keepdims=True))]

    def axes(self, shape: Shape) -> Axes:
        role = Reduced(_NEUTRAL[self.function], average=self.function is np.mean)
        if self.keepdims:
            return [keeping(len(shape), dict.fromkeys(self.over, role))]
        return [dropping(len(shape), self.over, role)]


class RunningSum(Op):
    """The sums up to each cell of an axis, from a total so far; and the total after the last."""

    axis: int

    def run(self, x: Array, lengths: object, start: Array | None) -> tuple[Array, Array]:
        y, total = np.cumsum(x, self.axis), x.sum(self.axis, keepdims=True)
        return (y, total) if start is None else (y + start, total + start)

    def record(self, needs: Needs, *operands: Any) -> tuple[Any, Any]:
        return tuple(map(seal, self.run(*operands))), None

    def vjp(self, dy: Any, saved: Any, needs: Needs) -> Gradients:
        return [np.flip(np.cumsum(np.flip(dy[0], self.axis), self.axis), self.axis)]

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        return [keeping(len(shape), {self.axis: Scanned(states=1)})]


def _reduce(function: Callable[..., Any], a: Any, axis: Any, keepdims: bool) -> Value:
    a = operand(a)
    over = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    return apply(Reduce(function, over, bool(keepdims)), a)


def _in_dtype(a: Value, dtype: Any) -> Value:
    return a if dtype is None else a.astype(dtype, copy=False)


def _only(where: Any, a: Value, function: Callable[..., Any]) -> Value:
    """Return `a` with what `function` passes over in each cell outside `where`."""
    if where is True:
        return a
    neutral = _NEUTRAL[function]
    if math.isinf(neutral) and a.dtype.kind != "f":
        neutral = np.iinfo(a.dtype).max if neutral > 0 else np.iinfo(a.dtype).min
    return np.where(where, a, a.dtype.type(neutral))


def _accumulating(function: Callable[..., Any], combine: np.ufunc) -> Callable[..., Value]:
    def rule(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Value:
        y = _reduce(function, _only(where, _in_dtype(operand(a), dtype), function), axis, keepdims)
        return y if initial is None else combine(y, y.dtype.type(initial))

    return rule


def _selecting(function: Callable[..., Any], combine: np.ufunc) -> Callable[..., Value]:
    accumulate = _accumulating(function, combine)

    def rule(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Value:
        return accumulate(a, axis, keepdims=keepdims, initial=initial, where=where)

    return rule


def _locating(function: Callable[..., Any]) -> Callable[..., Value]:
    def rule(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
        if axis is not None:
            return _reduce(function, a, axis, keepdims)
        found = _reduce(function, a.reshape(-1), 0, False)
        return found.reshape([1] * a.ndim) if keepdims else found

    return rule


implements(np.sum)(_accumulating(np.sum, np.add))
implements(np.prod)(_accumulating(np.prod, np.multiply))
implements(np.max, np.amax)(_selecting(np.max, np.maximum))
implements(np.min, np.amin)(_selecting(np.min, np.minimum))
implements(np.any)(_selecting(np.any, np.logical_or))
implements(np.all)(_selecting(np.all, np.logical_and))
implements(np.argmax)(_locating(np.argmax))
implements(np.argmin)(_locating(np.argmin))


@implements(np.mean)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Value:
    """As `numpy.mean`."""
    a = _in_dtype(operand(a), dtype)
    if where is True:
        return _reduce(np.mean, a, axis, keepdims)
    options: Any = {"keepdims": keepdims, "where": where}
    return np.sum(a, axis, **options) / np.sum(np.ones_like(a), axis, **options)


@implements(np.nansum)
def nansum(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.nansum`."""
    return a.sum(axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@implements(np.nanmean)
def nanmean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.nanmean`."""
    return mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.count_nonzero`."""
    return (a != 0).sum(axis, keepdims=keepdims)


@implements(np.median)
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.median`."""
    over = tuple(range(a.ndim)) if axis is None else normalize_axis_tuple(axis, a.ndim)
    a = np.moveaxis(a, over, range(-len(over), 0))
    count = math.prod(map(int, a.shape[a.ndim - len(over) :]))
    ordered = np.sort(a.reshape(*a.shape[: a.ndim - len(over)], count))
    y = ordered[..., (count - 1) // 2 : count // 2 + 1].mean(-1)
    y = np.where(np.isnan(ordered[..., -1]), np.nan, y)  # Sorting puts any NaN last.
    return np.expand_dims(y, over) if keepdims else y


def _variance(root: bool) -> Callable[..., Value]:
    def rule(
        a: Value,
        axis: Any = None,
        dtype: Any = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        correction: float = 0,
    ) -> Value:
        a, ddof = _in_dtype(a, dtype), ddof or correction
        squares = np.square(a - a.mean(axis, keepdims=True))
        if ddof:
            count = np.ones_like(squares).sum(axis, keepdims=keepdims)  # Without any padding.
            # A record that is all padding gets 0, as its mean does.
            divisor = np.where(count == 0, 1, np.maximum(count - ddof, 0))
            y = squares.sum(axis, keepdims=keepdims) / divisor
        else:
            y = squares.mean(axis, keepdims=keepdims)
        return np.sqrt(y) if root else y

    return rule


implements(np.var)(_variance(root=False))
implements(np.std)(_variance(root=True))


@implements(np.ptp)
def ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.ptp`."""
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Value:
    """As `numpy.average`."""
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    a, weights = operand(a), operand(weights, "weights")
    if weights.ndim == 1 < a.ndim:
        weights = weights[(slice(None), *[None] * (a.ndim - 1 - axis % a.ndim))]
    weights = weights * np.ones_like(a)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Value:
    """As `numpy.linalg.vector_norm`."""
    if ord == 2:
        return np.sqrt(np.square(x).sum(axis, keepdims=keepdims))
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    if ord == 0:
        return (x != 0).astype(x.dtype).sum(axis, keepdims=keepdims)
    total = (abs(x) ** ord).sum(axis, keepdims=keepdims)
    return np.where(total == 0, 0, np.where(total == 0, 1, total) ** (1 / ord))


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    """As `numpy.linalg.norm`, for vectors and for Frobenius's norm."""
    if ord in (None, "fro"):
        return vector_norm(x, axis=axis, keepdims=keepdims)
    if (x.ndim if axis is None else np.size(axis)) != 1:
        raise Unsupported(
            f"the matrix norm of ord={ord!r} is not supported on an array inside this model. "
            "Use ord='fro', np.linalg.vector_norm, or np.abs with np.sum and np.max"
        )
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements(np.cumsum)
def cumsum(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    """As `numpy.cumsum`."""
    a, axis = (a.reshape(-1), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    return apply(RunningSum(axis), _in_dtype(a, dtype), None, None)[0]


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    """As `numpy.diff`."""
    a = operand(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n < 0:
        raise ValueError(f"n must be at least 0, got {n}")
    if n and (prepend is not None or append is not None):
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        parts = [operand(part) for part in (prepend, a, append) if part is not None]
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        a = a[along(axis, slice(1, None))] - a[along(axis, slice(-1))]
    return a
