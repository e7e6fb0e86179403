"""Sums, extremes and their places."""

from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._core.tracer import Value
from cfund._ops.indexing import along, take_along_axis
from cfund.nn import functional as F
from cfund.onnx._operators.table import Flag, Number, Numbers, operator


def _extreme(function: Callable[..., Value], end: int) -> Callable[..., Value]:
    """Of no cells it is one end of the dtype's range."""

    def reduce(x: Value, axes: Any, keepdims: bool) -> Value:
        if x.size:
            return function(x, axes, keepdims=keepdims)
        ends: Any = {"f": (-np.inf, np.inf), "b": (False, True)}.get(x.dtype.kind)
        ends = ends or (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return function(np.empty(x.shape, x.dtype), axes, keepdims=keepdims, initial=ends[end])

    return reduce


def _log_sum_exp(x: Value, axes: Any, keepdims: bool) -> Value:
    return F.logsumexp(x, axes, keepdims) if x.size else np.log(x.sum(axes, keepdims=keepdims))


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "Sum": np.sum,
    "Mean": np.mean,
    "Prod": np.prod,
    "Max": _extreme(np.max, 0),
    "Min": _extreme(np.min, 1),
    "L1": lambda x, axes, keepdims: abs(x).sum(axes, keepdims=keepdims),
    "L2": lambda x, axes, keepdims: np.sqrt(np.square(x).sum(axes, keepdims=keepdims)),
    "SumSquare": lambda x, axes, keepdims: np.square(x).sum(axes, keepdims=keepdims),
    "LogSum": lambda x, axes, keepdims: np.log(x.sum(axes, keepdims=keepdims)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(function: Callable[..., Value]) -> Callable[..., Value]:
    def entry(
        x: Value, axes: Numbers = None, *, keepdims: Flag = 1, noop_with_empty_axes: Flag = 0
    ) -> Value:
        over = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        return function(x, over, keepdims=bool(keepdims)).astype(x.dtype, copy=False)

    return entry


def _locating(function: Callable[..., Value]) -> Callable[..., Value]:
    def entry(x: Value, *, axis: int = 0, keepdims: Flag = 1, select_last_index: Flag = 0) -> Value:
        places = function(
            np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims)
        )
        places = x.shape[axis] - 1 - places if select_last_index else places
        return places.astype(np.int64, copy=False)

    return entry


for _name, _function in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reduction(_function))
operator("ArgMax")(_locating(np.argmax))
operator("ArgMin")(_locating(np.argmin))


@operator("TopK", outputs=2)
def top(x: Value, k: Number, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> Value:
    """Of equal cells, the earlier comes first."""
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k must be from 0 to {x.shape[axis]}, got {k}")
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    order = x.shape[axis] - 1 - np.flip(order, axis) if largest else order
    places = order[along(axis % x.ndim, slice(k))]
    return take_along_axis(x, places, axis), places.astype(np.int64, copy=False)


@operator("CumSum")
def running_sum(x: Value, axis: Number, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    y = np.cumsum(np.flip(x, axis) if reverse else x, axis).astype(x.dtype, copy=False)
    if exclusive:
        first, rest = (y[along(axis % x.ndim, part)] for part in (slice(1), slice(-1)))
        y = np.concatenate([np.zeros_like(first), rest], axis)
    return np.flip(y, axis) if reverse else y
