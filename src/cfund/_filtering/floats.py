"""Jobs of real or complex floats.

A transform mixes all the samples of a block, so the FFT method needs help wherever a direct sum
keeps things local: NaN and infinity, huge fill values, and the small values of a positive result.
"""

from __future__ import annotations

import math

import numpy as np

from cfund import _signal
from cfund._checks import FLOAT64, Array
from cfund._filtering import methods, overlap_save
from cfund._filtering.job import Job, as_reals, combine, parts

# Outputs of non-negative float64 input are right to 1 / this of their own size.
_ACCURACY = 1e6
# Products that take as long as Python needs to consider a box, and as an FFT takes for an output.
_BOX_PRODUCTS = 2e6
_FFT_PRODUCTS = 1e3
# By a real's size in bytes: values this many times the others count as fill values.
_FILL_RATIO = {4: 1e5, 8: 1e8}
# Places to sample, as shares of an array; multiples of the golden ratio follow no period.
_PROBES = np.arange(128) * (5**0.5 - 1) / 2 % 1


def correlate(job: Job, method: str) -> Array:
    """Run a job whose arrays have one precision."""
    method = methods.choose(job, method)
    # Direct sums would multiply such a tap by the zeros outside the data.
    if (method == "fft" or job.meets_zeros) and math.isnan(_extremes(job.kernel)[1]):
        return _with_non_finite(job, method)
    return job.direct() if method == "direct" else _by_fft(job)


def _extremes(array: Array) -> tuple[float, float]:
    """Return the least value and the largest magnitude, which is NaN if any value is not finite."""
    low, high = _signal.value_range(as_reals(array))
    return low if array.dtype.kind == "f" else -math.inf, max(high, -low)


def _by_fft(job: Job) -> Array:
    (x_low, x_peak), (kernel_low, kernel_peak) = _extremes(job.x), _extremes(job.kernel)
    if math.isnan(x_peak):
        return _with_non_finite(job, "fft")
    non_negative = min(x_low, kernel_low) >= 0

    if non_negative and job.x.dtype == FLOAT64:
        y = _scaled_fft(job, x_peak, kernel_peak)
        gain = job.kernel.sum(axis=tuple(range(job.batch, y.ndim))).max()
        _recompute_below(job, y, _ACCURACY * methods.FFT_ERROR * 2.0**-52 * x_peak * gain)
        return y

    y = _around_fill_values(job, x_peak, kernel_peak)
    if non_negative and _extremes(y)[0] < 0:
        np.maximum(y, 0, out=y)
    return y


def _around_fill_values(job: Job, x_peak: float, kernel_peak: float) -> Array:
    """Run the FFT method, apart for any fill values, whose share goes only where they reach."""
    x, kernel = job.x, job.kernel
    # A filter has gaps of its own, such as the zeros of a sinc, but not at such a size.
    kernel_is_data = kernel_peak > _FILL_RATIO[kernel.real.itemsize] and job.meets_zeros
    if kernel_is_data and (limit := _fill_limit(kernel, kernel_peak)):
        fills = np.abs(kernel) > limit
        y = _around_fill_values(job.on(x, np.where(fills, 0, kernel)), x_peak, limit)
        huge, terms = job.on(x, np.where(fills, kernel, 0)), (x != 0, fills)
    elif limit := _fill_limit(x, x_peak):
        fills = np.abs(x) > limit
        y = _scaled_fft(job.on(np.where(fills, 0, x), kernel), limit, kernel_peak)
        huge, terms = job.on(np.where(fills, x, 0), kernel), (fills, kernel != 0)
    else:
        return _scaled_fft(job, x_peak, kernel_peak)
    np.add(y, _scaled_fft(huge, x_peak, kernel_peak), out=y, where=methods.counts(job, *terms) > 0)
    return y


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


def _fill_limit(x: Array, peak: float) -> float | None:
    """Return a magnitude between the ordinary values and far larger ones, if there is a gap."""
    sample = np.abs(x.flat[(_PROBES * x.size).astype(np.intp)])
    sample.sort()
    # A few values near zero, such as sin(π), do not make all the others fill values.
    sizes = sample[sample.searchsorted(0, "right") :]
    sizes, ratio = sizes[len(sizes) // 16 :], _FILL_RATIO[sample.itemsize]
    if not len(sizes) or float(sizes[0]) * ratio >= peak:
        return None
    gaps = np.flatnonzero(np.append(sizes[1:], peak) / ratio > sizes)
    return float(sizes[gaps[0]]) * math.sqrt(ratio) if len(gaps) else None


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


def _recompute_below(job: Job, y: Array, threshold: float) -> None:
    """Replace the outputs of non-negative input that are below `threshold` by direct sums."""
    if _extremes(y)[0] >= threshold:
        return
    doubtful = y < threshold
    if np.count_nonzero(doubtful) * job.taps > _FFT_PRODUCTS * y.size + 4 * _BOX_PRODUCTS:
        reached = methods.counts(job, job.x > 0, job.kernel > 0) > 0
        np.copyto(y, 0, where=~reached)
        doubtful &= reached

    boxes = [tuple(slice(0, size) for size in y.shape)]
    while boxes:
        box = boxes.pop()
        if not (count := np.count_nonzero(doubtful[box])):
            continue
        box = _trimmed(box, doubtful[box])
        spare = y[box].size - count
        if spare <= count // 4 or spare * job.taps < _BOX_PRODUCTS:
            y[box] = job.part(box).direct()
            continue
        axis = max(range(y.ndim), key=y[box].shape.__getitem__)
        start, stop = box[axis].start, box[axis].stop
        for half in slice(start, (start + stop) // 2), slice((start + stop) // 2, stop):
            boxes.append((*box[:axis], half, *box[axis + 1 :]))


def _trimmed(box: tuple[slice, ...], inside: Array) -> tuple[slice, ...]:
    """Return the smallest part of `box` that holds all that is true `inside` it."""
    sides = []
    for axis, side in enumerate(box):
        used = np.asarray(inside.any(axis=tuple(i for i in range(inside.ndim) if i != axis)))
        sides.append(slice(side.start + int(used.argmax()), side.stop - int(used[::-1].argmax())))
    return tuple(sides)
