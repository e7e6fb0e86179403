"""The FFT method on values of very different sizes.

A transform's error follows the largest value in its block. Values that dwarf the others, such as
fill values, are therefore filtered apart, and their share goes only to the outputs that they reach.
"""

from __future__ import annotations

import math

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._signal import methods, overlap_save
from cfund._signal.job import Job, as_reals, converted

# By a real's size in bytes: a value is *small* if the largest is over this many times as large.
_SPAN = {4: 2.0**12, 8: 2.0**20}
# Values up to this many times the small ones are their *neighbours*.
_NEAR = 16


def extremes(array: Array) -> tuple[float, float]:
    """Return the least value and the largest magnitude, which is NaN if any value is not finite."""
    low, high = _native.value_range(as_reals(array))
    return low if array.dtype.kind == "f" else -math.inf, max(high, -low)


def in_bands(job: Job, x_peak: float, kernel_peak: float) -> Array:
    """Run the FFT method on finite values, once for each band of magnitudes in either array."""
    # A filter has small values of its own, such as its tails, but no huge ones.
    is_data = kernel_peak > _SPAN[job.kernel.real.itemsize]
    limit = _band_limit(job.kernel, kernel_peak) if is_data else None
    if limit is None:
        return _in_bands_of_x(job, x_peak, kernel_peak)
    if limit == math.inf:
        return _in_double(job, x_peak, kernel_peak)
    small, large = _split(job.kernel, limit)
    y = in_bands(job.on(job.x, small), x_peak, extremes(small)[1])
    share = _in_bands_of_x(job.on(job.x, large), x_peak, kernel_peak)
    np.add(y, share, out=y, where=methods.counts(job, job.x != 0, large != 0) > 0)
    return y


def _in_bands_of_x(job: Job, x_peak: float, kernel_peak: float) -> Array:
    limit = _band_limit(job.x, x_peak)
    if limit is None:
        return _scaled_fft(job, x_peak, kernel_peak)
    if limit == math.inf:
        return _in_double(job, x_peak, kernel_peak)
    small, large = _split(job.x, limit)
    reached = methods.counts(job, large != 0, job.kernel != 0) > 0
    if reached.all():
        return _scaled_fft(job, x_peak, kernel_peak)
    y = _in_bands_of_x(job.on(small, job.kernel), extremes(small)[1], kernel_peak)
    np.add(y, _scaled_fft(job.on(large, job.kernel), x_peak, kernel_peak), out=y, where=reached)
    return y


def _band_limit(array: Array, peak: float) -> float | None:
    """Return where the top band ends: None if it is the only one, or inf to go to float64."""
    reals = as_reals(array)
    limit = peak / _SPAN[reals.itemsize]
    least = float(np.finfo(reals.dtype).smallest_subnormal)
    limits = least, max(limit, least), _NEAR * limit, _NEAR**2 * limit
    zeros, small, near, far = _native.census(reals, limits)
    neighbours = near - small
    # A fill value such as -999 dwarfs the data by less than the span, but stands well clear of it.
    if reals.itemsize == 4 and neighbours > 0 and near - zeros > _NEAR * (far - near):
        return math.inf
    # Beside a huge value, zeros are ordinary values that its error would swamp.
    is_huge = limit > 1
    small -= 0 if is_huge else zeros
    # Data that merely crosses zero has 15 neighbours for each small value.
    if small == 0 or small < neighbours / 4:
        return None
    if neighbours == 0:
        return limit
    if reals.itemsize == 4:
        return math.inf
    return limit if is_huge else None


def _split(array: Array, limit: float) -> tuple[Array, Array]:
    """Return the values below `limit` and the others, each with zeros in place of the rest."""
    is_small = np.abs(array) < limit
    return np.where(is_small, array, 0), np.where(is_small, 0, array)


def _in_double(job: Job, x_peak: float, kernel_peak: float) -> Array:
    x, kernel = (converted(a, np.promote_types(a.dtype, float)) for a in (job.x, job.kernel))
    y = in_bands(job.on(x, kernel), x_peak, kernel_peak)
    return converted(y, np.result_type(job.x, job.kernel))


def _scaled_fft(job: Job, x_peak: float, kernel_peak: float) -> Array:
    """Run the FFT method, on values scaled by powers of two if its sums could leave the range."""
    x_power, kernel_power = math.frexp(x_peak)[1], math.frexp(kernel_peak)[1]
    if max(abs(x_power), abs(kernel_power)) < np.finfo(job.x.dtype).maxexp // 4:
        return overlap_save.correlate(job)

    def scaled(array: Array, power: int) -> Array:
        result = np.empty_like(array)
        np.ldexp(as_reals(array), power, out=as_reals(result))
        return result

    y = overlap_save.correlate(job.on(scaled(job.x, -x_power), scaled(job.kernel, -kernel_power)))
    return scaled(y, x_power + kernel_power)
