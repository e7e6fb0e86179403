"""Scores for `fit` to report: functions of (output, target) that return one number."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cfund._checks import Array, as_array, integer, real
from cfund.nn import _losses, _paired_losses, functional
from cfund.nn._losses import (
    binary_cross_entropy,
    check_same_shape,
    class_axis,
    is_distribution,
    mean_over,
    mse_loss,
)
from cfund.nn._train.history import VALIDATION

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Metric: TypeAlias = Callable[..., float]
Metrics: TypeAlias = Mapping[str, Metric] | Iterable[Metric] | None


def accuracy(
    input: ArrayLike, target: ArrayLike, *, axis: int | None = None, ignore_index: int = -100
) -> float:
    """Return the share of positions where the largest logit is the target's.

    The arguments are those of `cross_entropy`. A position with a NaN logit counts as wrong.

    Examples
    --------
    >>> accuracy([[2.0, 1.0], [0.0, 3.0]], [0, 0])
    0.5
    """
    logits, labels = as_array(input, "input"), as_array(target, "target")
    axis = class_axis(logits, axis)
    if is_distribution(labels, logits.shape, axis):
        labels = labels.argmax(axis)
    counts = labels != integer(ignore_index, "ignore_index", -(2**63))
    right = counts & (logits.argmax(axis) == labels) & ~np.isnan(logits).any(axis)
    total = int(np.count_nonzero(counts))
    return (
        mean_over(int(np.count_nonzero(right)) / total, total, labels.size) if total else math.nan
    )


def binary_accuracy(input: ArrayLike, target: ArrayLike, *, threshold: float = 0.0) -> float:
    """Return the share of elements where ``input > threshold`` agrees with a target of 0 or 1.

    The default threshold is for logits; use 0.5 for probabilities. `fit` and `evaluate` do so by
    themselves if the loss is `binary_cross_entropy` or `mse_loss`.

    Examples
    --------
    >>> binary_accuracy([-1.0, 2.0, 3.0, 4.0], [0, 1, 1, 0])
    0.75
    """
    scores, target = as_array(input, "input"), as_array(target, "target")
    check_same_shape(scores, target)
    right = (scores > real(threshold, "threshold")) == (target > 0.5)
    return _mean(right & ~np.isnan(scores))


def mean_absolute_error(input: ArrayLike, target: ArrayLike) -> float:
    """Return the mean of ``|input - target|``, for arrays of one shape.

    Examples
    --------
    >>> mean_absolute_error([1.0, 2.0], [1.0, 5.0])
    1.5
    """
    output, target = as_array(input, "input"), as_array(target, "target")
    check_same_shape(output, target)
    with np.errstate(invalid="ignore"):
        return _mean(np.abs(np.subtract(output, target, dtype=float)))


def _mean(values: Array) -> float:
    return float(values.mean()) if values.size else math.nan


def averaged(metric: Metric) -> Metric:
    """Mark a metric of your own as a mean, which `fit` and `evaluate` may take batch by batch.

    Any other is called once on all the outputs of an epoch, which must fit in memory.

    Examples
    --------
    >>> from cfund import nn
    >>> bias = nn.averaged(lambda output, target: np.mean(output - target))
    >>> nn.evaluate(nn.ReLU(), [[3.0]], [[1.0]], loss=nn.mse_loss, metrics={"bias": bias})
    {'loss': 4.0, 'bias': 2.0}
    """
    if not callable(metric):
        raise TypeError(f"metric must be a function of (output, target), got {metric!r}")
    return _Averaged(metric)


class _Averaged(functools.partial[float]):
    """A metric that is declared to be a mean."""


def is_built_in(function: object) -> bool:
    """Tell cfund's own losses and metrics, each of which takes one array as the output."""
    function = _function_of(function)
    name = getattr(function, "__name__", "")
    homes = vars(_losses), vars(_paired_losses), vars(functional), globals()
    return any(home.get(name) is function for home in homes)


def is_mean(metric: Metric) -> bool:
    """Tell whether the score of all the data is a weighted mean of those of its batches."""
    reduction = getattr(metric, "keywords", {}).get("reduction", "mean")
    return isinstance(metric, _Averaged) or (is_built_in(metric) and reduction == "mean")


def _function_of(value: Any) -> Any:
    return _function_of(value.func) if isinstance(value, functools.partial) else value


def by_name(metrics: Metrics, loss: object) -> dict[str, Metric]:
    """Return the metrics of a ``metrics=`` argument, each under the name that reports it."""
    if isinstance(metrics, (str, np.ndarray)) or not isinstance(metrics, Iterable | None):
        raise TypeError(f"metrics must be a list or dict such as [nn.accuracy], got {metrics!r}")
    if isinstance(metrics, Mapping):
        pairs = list(metrics.items())
    else:
        given = () if metrics is None else metrics
        pairs = [(getattr(_function_of(m), "__name__", "metric"), m) for m in given]
    named: dict[str, Metric] = {}
    for name, metric in pairs:
        if not callable(metric):
            raise TypeError(f"metrics must hold functions such as nn.accuracy, got {metric!r}")
        if not isinstance(name, str) or name in (*named, "loss") or name.startswith(VALIDATION):
            raise ValueError(f"metrics cannot use the name {name!r}; pass a dict with other names")
        if metric is binary_accuracy and _function_of(loss) in (binary_cross_entropy, mse_loss):
            metric = functools.partial(binary_accuracy, threshold=0.5)  # Outputs are no logits.
        named[name] = metric
    return named
