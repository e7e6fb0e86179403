"""Choosing between the methods, and exact results from either for integers."""

from __future__ import annotations

import numpy as np

from cfund._checks import FLOAT32, FLOAT64, Array
from cfund._signal import blocks, overlap_save
from cfund._signal.job import Job, converted

# An output of the FFT method is off by at most this many times eps · max|x| · Σ|kernel|.
# Constant input under the most partitions comes closest, at about a quarter of it.
FFT_ERROR = 64


def choose(job: Job, method: str) -> str:
    """Return ``"direct"`` or ``"fft"`` for a job of floats."""
    if job.taps == 1:
        return "direct"
    if method != "auto":
        return method
    direct = job.direct_cycles() / (blocks.WORKERS * blocks.DIRECT_EFFICIENCY)
    quick = direct < blocks.CALL_CYCLES  # too quick to be worth planning
    return "direct" if quick or direct < overlap_save.plan(job).cycles else "fft"


def exact(job: Job, method: str) -> Array:
    """Run a job of integers or booleans, giving int64."""
    try:
        return converted(_whole_numbers(job, method), np.int64)
    except OverflowError:
        raise OverflowError(
            "the result does not fit in int64; convert a to float64 for an approximate one"
        ) from None


def counts(job: Job, x: Array, kernel: Array) -> Array:
    """Run `job` exactly on arrays of -1, 0 and 1, by the quicker method."""
    return _whole_numbers(job.on(x, kernel), "auto")


def _peak(array: Array) -> int:
    return max(int(array.max()), -int(array.min()) if array.dtype.kind == "i" else 0)


def _whole_numbers(job: Job, method: str) -> Array:
    """Return the exact result, in whichever dtype it was computed."""
    x, kernel = job.x, job.kernel
    x_peak, kernel_peak = _peak(x), _peak(kernel)
    bound = x_peak * kernel_peak * job.taps  # on every partial sum
    for dtype in (FLOAT32, FLOAT64):
        whole = 2 / float(np.finfo(dtype).eps)  # Integers up to this are exact.
        if bound > whole:
            continue
        floats = job.on(converted(x, dtype), converted(kernel, dtype))
        if choose(floats, method) == "direct":
            return floats.direct()
        if bound * FFT_ERROR * 4 < whole:
            y = overlap_save.correlate(floats)
            return np.rint(y, out=y)

    # Too large for floats: take the high and the low bits of the larger array in turn.
    shift = max(x_peak, kernel_peak).bit_length() // 2
    larger = x if x_peak >= kernel_peak else kernel
    high, low = (
        _whole_numbers(job.on(half, kernel) if x_peak >= kernel_peak else job.on(x, half), method)
        for half in (larger >> shift, larger & ((1 << shift) - 1))
    )
    high, low = (
        half if half.dtype == object else converted(half, np.int64) for half in (high, low)
    )
    if bound >= 2**63:  # Python's integers tell whether the result itself fits.
        high, low = high.astype(object), low.astype(object)
    result: Array = (high << shift) + low
    return result
