"""Jobs of real or complex floats.

A transform mixes all the samples of a block, so the FFT method needs help wherever a direct sum
keeps things local: NaN and infinity, huge fill values, and the small values of a positive result.
"""

from __future__ import annotations

import math

import numpy as np

from cfund._checks import FLOAT64, Array
from cfund._signal import magnitudes, methods, tails
from cfund._signal.job import Job, combine, parts
from cfund._signal.magnitudes import extremes


def correlate(job: Job, method: str) -> Array:
    """Run a job whose arrays have one precision."""
    method = methods.choose(job, method)
    # Direct sums would multiply such a tap by the zeros outside the data.
    if (method == "fft" or job.meets_zeros) and math.isnan(extremes(job.kernel)[1]):
        return _with_non_finite(job, method)
    return job.direct() if method == "direct" else _by_fft(job)


def _by_fft(job: Job) -> Array:
    (x_low, x_peak), (kernel_low, kernel_peak) = extremes(job.x), extremes(job.kernel)
    if math.isnan(x_peak):
        return _with_non_finite(job, "fft")
    non_negative = min(x_low, kernel_low) >= 0
    if non_negative and job.x.dtype == FLOAT64:
        return tails.correlate(job, x_peak, kernel_peak)
    y = magnitudes.in_bands(job, x_peak, kernel_peak)
    if non_negative and extremes(y)[0] < 0:
        np.maximum(y, 0, out=y)
    return y


def _with_non_finite(job: Job, method: str) -> Array:
    """Filter the finite values, then count the other terms of each sum to see what it becomes."""
    x, kernel = job.x, job.kernel
    if kernel.dtype.kind == "c":
        return combine(*(correlate(job.on(x, part), method) for part in parts(kernel)))
    if x.dtype.kind == "c":
        return combine(*(correlate(job.on(part, kernel), method) for part in parts(x)))

    def signs(array: Array) -> Array:
        result: Array = (array > 0).view(np.int8) - (array < 0).view(np.int8)
        return result

    x_bad, kernel_bad = ~np.isfinite(x), ~np.isfinite(kernel)
    y = correlate(job.on(np.where(x_bad, 0, x), np.where(kernel_bad, 0, kernel)), method)

    def terms(x_values: Array, kernel_values: Array) -> Array:
        """Sum the products that have a bad factor, once for each such factor."""
        pairs = (x_values * x_bad, kernel_values), (x_values, kernel_values * kernel_bad)
        found = [methods.counts(job, *pair) for pair in pairs if all(map(np.any, pair))]
        return sum(found[1:], found[0]) if found else np.zeros(())

    bad = terms(np.ones(x.shape, bool), np.ones(kernel.shape, bool))
    np.copyto(y, np.nan, where=bad > 0)
    if np.isinf(x).any() or np.isinf(kernel).any():
        # A sum is infinite only if all its bad terms are infinities of one sign.
        signed = terms(signs(x), signs(kernel))
        np.copyto(y, np.copysign(np.inf, signed), where=(bad > 0) & (np.abs(signed) == bad))
    return y
