"""The size of a set of gradients: clipping it, and refusing one that is not finite."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from cfund import _native
from cfund._checks import (
    FLOAT32,
    FLOAT64,
    Array,
    as_array,
    as_dtype,
    c_ordered,
    compute_dtype,
    real,
)
from cfund._errors import NonFiniteError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_SMALLEST_EXACT_SUM = 1e-24  # Below it, float32 squares that underflowed might have mattered.


def clip_grad_norm(
    grads: Mapping[str, ArrayLike], max_norm: float
) -> tuple[dict[str, Array], float]:
    """Scale gradients down together, so that their Euclidean norm is at most `max_norm`.

    As in PyTorch, the factor is ``min(1, max_norm / (norm + 1e-6))``. With ``math.inf`` it only
    measures.

    Returns
    -------
    grads : dict
        The clipped gradients.
    norm : float
        Their norm before clipping.

    Raises
    ------
    NonFiniteError
        If a gradient holds NaN or an infinity.

    Examples
    --------
    >>> grads, norm = clip_grad_norm({"weight": [3.0], "bias": [4.0]}, 1.0)
    >>> norm, grads["bias"].round(3)
    (5.0, array([0.8]))
    """
    is_unlimited = isinstance(max_norm, float) and max_norm == math.inf
    limit = max_norm if is_unlimited else positive(max_norm, "max_norm")
    arrays = as_gradients(grads)
    norm = finite_norm(arrays)
    factor = limit / (norm + 1e-6)
    return {name: a * factor for name, a in arrays.items()} if factor < 1 else arrays, norm


def positive(value: float, name: str) -> float:
    """Return `value` as a finite float above zero."""
    if real(value, name) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return float(value)


def as_gradients(grads: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Return gradients as arrays that the kernels can read."""
    if not isinstance(grads, Mapping):
        raise TypeError(
            f"grads must map names to arrays, got {type(grads).__name__}; "
            "backward returns a pair, dx and grads"
        )
    arrays = {}
    for name, array in grads.items():
        if type(array) is not np.ndarray or not (array.dtype is FLOAT32 or array.dtype is FLOAT64):
            array = as_array(array, f"grads[{name!r}]")
            array = as_dtype(array, compute_dtype(grads=array))
        arrays[name] = c_ordered(array)
    return arrays


def finite_norm(grads: Mapping[str, Array]) -> float:
    """Return the norm of `grads`, or raise NonFiniteError, naming those that are not finite."""
    total = _native.sum_of_squares(grads.values())
    if _SMALLEST_EXACT_SUM < total < math.inf:
        return math.sqrt(total)
    # The squares of finite numbers may overflow or underflow too, so scale them first.
    peaks = {name: float(np.abs(array).max(initial=0)) for name, array in grads.items()}
    if faulty := [str(name) for name, peak in peaks.items() if not math.isfinite(peak)]:
        raise NonFiniteError(f"the gradient of {', '.join(faulty)} is not finite")
    peak = max(peaks.values(), default=0.0)
    scaled = (np.asarray(np.divide(array, peak or 1, dtype=float)) for array in grads.values())
    return peak * math.sqrt(sum(_native.sum_of_squares([array]) for array in scaled))
