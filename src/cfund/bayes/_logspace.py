"""Arithmetic on log probabilities, where zero is -inf and is no cause for a warning."""

import numpy as np

from cfund._checks import Array

_LOWEST = float(np.finfo(np.float64).min)


def log(values: Array) -> Array:
    """Return the logarithms of probabilities."""
    with np.errstate(divide="ignore"):
        logs: Array = np.log(values)
    return logs


def exp(value: float) -> float:
    """Return e to the `value`, which is 0 or inf beyond the range of a float."""
    with np.errstate(over="ignore", under="ignore"):
        return float(np.exp(value))


def peak(logs: Array, axis: int | tuple[int, ...]) -> Array:
    """Return the maxima, with `axis` kept. They are finite, so subtracting them gives no NaN."""
    largest: Array = logs.max(axis, keepdims=True, initial=_LOWEST)
    return largest


def log_sum(logs: Array, axis: int | tuple[int, ...]) -> Array:
    """Return log Σ exp, as SciPy's `logsumexp` does with ten times the overhead on short axes."""
    terms = logs - (largest := peak(logs, axis))
    total: Array = log(np.exp(terms, out=terms).sum(axis, keepdims=True)) + largest
    return total.squeeze(axis)
