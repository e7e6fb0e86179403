"""The FFT method on non-negative float64 values, with every output right to its own size.

Outputs that are too small beside the transform's error are *doubtful*, and are computed again in
the cheapest of three ways: an axis at a time, by a tilted transform, or by direct sums.
"""

from __future__ import annotations

import functools
from typing import TypeAlias

import numpy as np

from cfund._checks import Array
from cfund._signal import methods, overlap_save
from cfund._signal.job import Job
from cfund._signal.magnitudes import extremes, in_bands

Box: TypeAlias = tuple[slice, ...]

# An output above this share of max(x) · Σ kernel is right to 10⁻⁶ of its size.
_TRUSTED = 1e6 * methods.FFT_ERROR * 2.0**-52
# Products that take as long as Python needs to consider a box, and as an FFT takes for a value.
_BOX_PRODUCTS = 2e6
_FFT_PRODUCTS = 1e3
# The logarithm of a share so small that leaving out such terms adds nothing to the error.
_NEGLIGIBLE = -50.0
_UNDERFLOW = -746.0  # The exponential of less than this rounds to zero.


def correlate(job: Job, x_peak: float, kernel_peak: float) -> Array:
    """Run a job of finite values."""
    y = in_bands(job, x_peak, kernel_peak)
    threshold = _TRUSTED * x_peak * job.kernel.sum(axis=tuple(range(job.batch, y.ndim))).max()
    if extremes(y)[0] >= threshold:
        return y
    doubtful = y < threshold
    products = np.count_nonzero(doubtful) * job.taps
    if products > y.size * sum(job.kernel.shape) and (factors := _factors(job)):
        return _axis_by_axis(job, factors)
    if products > _FFT_PRODUCTS * y.size + 4 * _BOX_PRODUCTS:
        reached = methods.counts(job, job.x > 0, job.kernel > 0) > 0
        np.copyto(y, 0, where=~reached)
        doubtful &= reached
    _settle(job, y, doubtful)
    return y


def _factors(job: Job) -> list[Array] | None:
    """Return a line along each axis, if the kernel is their product as a Gaussian or a box is."""
    kernel = job.kernel
    if job.batch:
        return None
    peak = np.unravel_index(kernel.argmax(), kernel.shape)
    through_peak = tuple(slice(at, at + 1) for at in peak)
    lines = [kernel[_replaced(through_peak, axis, slice(None))] for axis in range(kernel.ndim)]
    factors = [lines[0], *(line / kernel[peak] for line in lines[1:])]
    error = np.abs(functools.reduce(np.multiply, factors) - kernel)
    return factors if (error <= 1e-9 * kernel + 1e-320).all() else None


def _axis_by_axis(job: Job, factors: list[Array]) -> Array:
    y = job.x
    for axis, factor in enumerate(factors):
        first = tuple(job.first[i] * (i == axis) for i in range(y.ndim))
        shape = (*job.shape[: axis + 1], *y.shape[axis + 1 :])
        y = Job(y, factor, first, shape, job.boundary).direct()
    return y


def _settle(job: Job, y: Array, doubtful: Array) -> None:
    """Replace the doubtful outputs, box by box."""
    tilts = _Tilts(job)
    boxes = [tuple(slice(0, size) for size in y.shape)]
    while boxes:
        box = boxes.pop()
        if not (count := int(np.count_nonzero(doubtful[box]))):
            continue
        box = _trimmed(box, doubtful[box])
        if tilts.would_pay(count):
            tilts.settle(box, y, doubtful)
            boxes.append(box)
            continue
        spare = y[box].size - count
        if spare <= count // 4 or spare * job.taps < _BOX_PRODUCTS:
            y[box] = job.part(box).direct()
            continue
        axis = max(range(y.ndim), key=y[box].shape.__getitem__)
        start, stop = box[axis].start, box[axis].stop
        for half in slice(start, (start + stop) // 2), slice((start + stop) // 2, stop):
            boxes.append(_replaced(box, axis, half))


class _Tilts:
    """Transforms of tilted arrays, for as long as they settle outputs faster than direct sums.

    Multiplying x[j] by exp(θ·j) and kernel[t] by exp(-θ·t) multiplies y[i] by exp(θ·(first + i)).
    If -θ is the slope of log y at some output, the outputs around that one become the largest, so
    a transform gets them right. That takes a log y without dips, as most distributions have.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.cost = 4 * _BOX_PRODUCTS + _FFT_PRODUCTS * (job.x.size + job.kernel.size)
        # The products that tilting may still lose, beside direct sums.
        self.credit = 0 if job.batch or job.boundary != "zeros" else 4 * self.cost

    @functools.cached_property
    def logarithms(self) -> tuple[Array, Array]:
        return np.log(self.job.x), np.log(self.job.kernel)

    @functools.cached_property
    def magnified(self) -> Job:
        """The job with values so large that few outputs underflow, and none overflows."""
        return self.job.on(*(np.ldexp(a, 490 - np.frexp(a.max())[1]) for a in self.job[:2]))

    def would_pay(self, outputs: int) -> bool:
        return self.credit > 0 and outputs * self.job.taps > 4 * self.cost

    def settle(self, box: Box, y: Array, doubtful: Array) -> None:
        """Settle the outputs around the middle one of the doubtful ones in `box`."""
        self.credit -= self.cost
        places = np.flatnonzero(doubtful[box])
        place = np.unravel_index(places[len(places) // 2], y[box].shape)
        slopes = self._slopes([side.start + int(at) for side, at in zip(box, place, strict=True)])
        if not np.isfinite(slopes).all():
            return
        x, x_box, x_top = _tilted(self.logarithms[0], -slopes)
        kernel, kernel_box, kernel_top = _tilted(self.logarithms[1], slopes)

        # y = exp(scale) times the tilted result, which is at most Σ kernel.
        scale = _plane(y.shape, slopes) + (slopes @ self.job.first + x_top + kernel_top)
        vanishing = doubtful & (scale < _UNDERFLOW - np.log(kernel.sum()))
        self._accept(y, doubtful, vanishing, 0)

        # Only where the two parts overlap can an output be large.
        sides = zip(x_box, kernel_box, self.job.first, y.shape, strict=True)
        reach = tuple(
            slice(max(a.start - b.stop + 1 - first, 0), min(a.stop - b.start - first, size))
            for a, b, first, size in sides
        )
        if any(side.start >= side.stop for side in reach):
            return
        part = self.job.part(reach)
        shifts = zip(part.first, x_box, kernel_box, strict=True)
        first = tuple(at - a.start + b.start for at, a, b in shifts)
        tilted = Job(x, kernel, first, part.shape)
        by_fft = methods.choose(tilted, "auto") == "fft"
        values = overlap_save.correlate(tilted) if by_fft else tilted.direct()

        settled = doubtful[reach] & (values > _TRUSTED * kernel.sum())
        values = np.exp(np.log(values[settled]) + scale[reach][settled])
        self._accept(y[reach], doubtful[reach], settled, values)

    def _accept(self, y: Array, doubtful: Array, where: Array, values: Array | float) -> None:
        y[where], doubtful[where] = values, False
        self.credit += int(np.count_nonzero(where)) * self.job.taps

    def _slopes(self, output: list[int]) -> Array:
        """Return the slope of log y along each axis, from direct sums."""
        sides = zip(output, self.job.shape, strict=True)
        box = tuple(slice(max(at - 1, 0), min(max(at + 1, 2), size)) for at, size in sides)
        logs = np.log(self.magnified.part(box).direct())
        return np.array([np.diff(logs, axis=i).sum() * 2 / logs.size for i in range(logs.ndim)])


def _tilted(logarithms: Array, slopes: Array) -> tuple[Array, Box, float]:
    """Return the part of exp(logarithms + slopes · index - top) that matters, its box, and top."""
    logs = logarithms + _plane(logarithms.shape, slopes)
    top = float(logs.max())
    box = _trimmed(tuple(slice(0, size) for size in logs.shape), logs > top + _NEGLIGIBLE)
    return np.exp(logs[box] - top), box, top


def _plane(shape: tuple[int, ...], slopes: Array) -> Array:
    """Return slopes · index for each index of `shape`."""
    ramps = map(np.multiply, slopes, np.indices(shape, sparse=True))
    plane: Array = functools.reduce(np.add, ramps)
    return plane


def _replaced(box: Box, axis: int, side: slice) -> Box:
    return (*box[:axis], side, *box[axis + 1 :])


def _trimmed(box: Box, inside: Array) -> Box:
    """Return the smallest part of `box` that holds all that is true `inside` it."""
    sides = []
    for axis, side in enumerate(box):
        used = np.asarray(inside.any(axis=tuple(i for i in range(inside.ndim) if i != axis)))
        sides.append(slice(side.start + int(used.argmax()), side.stop - int(used[::-1].argmax())))
    return tuple(sides)
