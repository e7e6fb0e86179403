"""Scores for `fit` to report: functions of (output, target) that return a mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from cfund._checks import Array, as_array, real
from cfund.nn._history import VALIDATION
from cfund.nn._losses import check_same_shape, class_axis, is_distribution

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Metric: TypeAlias = Callable[[Array, Array], float]
Metrics: TypeAlias = Mapping[str, Metric] | Iterable[Metric] | None


def accuracy(
    input: ArrayLike, target: ArrayLike, *, axis: int | None = None, ignore_index: int = -100
) -> float:
    """Return the share of positions where the largest logit is the target's.

    The arguments are those of `cross_entropy`.

    Examples
    --------
    >>> accuracy([[2.0, 1.0], [0.0, 3.0]], [0, 0])
    0.5
    """
    logits, labels = as_array(input, "input"), as_array(target, "target")
    axis = class_axis(logits, axis)
    if is_distribution(labels, logits.shape, axis):
        labels = labels.argmax(axis)
    counted = np.count_nonzero(labels != ignore_index)
    return float(np.count_nonzero(logits.argmax(axis) == labels) / counted) if counted else math.nan


def binary_accuracy(input: ArrayLike, target: ArrayLike, *, threshold: float = 0.0) -> float:
    """Return the share of elements where ``input > threshold`` agrees with a target of 0 or 1.

    The default threshold is for logits; use 0.5 for probabilities.

    Examples
    --------
    >>> binary_accuracy([-1.0, 2.0, 3.0, 4.0], [0, 1, 1, 0])
    0.75
    """
    scores, target = as_array(input, "input"), as_array(target, "target")
    check_same_shape(scores, target)
    return float(np.mean((scores > real(threshold, "threshold")) == (target > 0.5)))


def mean_absolute_error(input: ArrayLike, target: ArrayLike) -> float:
    """Return the mean of ``|input - target|``, for arrays of one shape.

    Examples
    --------
    >>> mean_absolute_error([1.0, 2.0], [1.0, 5.0])
    1.5
    """
    output, target = as_array(input, "input"), as_array(target, "target")
    check_same_shape(output, target)
    return float(np.abs(np.subtract(output, target, dtype=float)).mean())


def by_name(metrics: Metrics) -> dict[str, Metric]:
    """Return the metrics of a ``metrics=`` argument, each under the name that reports it."""
    if isinstance(metrics, str) or not isinstance(metrics, Iterable | None):
        raise TypeError(f"metrics must be a list or dict such as [nn.accuracy], got {metrics!r}")
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:  # A functools.partial keeps its function in `func`.
        pairs = [(getattr(getattr(m, "func", m), "__name__", "metric"), m) for m in metrics or ()]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric):
            raise TypeError(f"metrics must hold functions such as nn.accuracy, got {metric!r}")
        if not isinstance(name, str) or name in (*named, "loss") or name.startswith(VALIDATION):
            raise ValueError(f"metrics cannot use the name {name!r}; pass a dict with other names")
        named[name] = metric
    return named
