"""The FFT method: partitioned overlap-save on NumPy's transforms, a task for each group of blocks.

Along the first axis, a kernel cut into partitions becomes a short filter over successive blocks'
spectra, which the C core applies. That keeps the transforms of a long kernel short, and lets an
image with a small kernel be transformed along its rows alone.

Blocks are held as (items of the batch, blocks along the first axis, *lengths).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from cfund import _signal
from cfund._cfund_core import empty
from cfund._checks import Array
from cfund._filtering import blocks
from cfund._filtering.job import Job

_SHARED_SAMPLES = 1 << 16  # A lone task shares out its transforms in parts of about this size.


def _sort_axes(job: Job) -> tuple[list[int], list[int]]:
    """Return the axes that only repeat the work, and those to transform."""
    repeating = [
        i
        for i, size in enumerate(job.x.shape)
        if i < job.batch or (job.kernel.shape[i], job.first[i], job.shape[i]) == (1, 0, size)
    ]
    return repeating, [i for i in range(job.x.ndim) if i not in repeating]


def plan(job: Job) -> blocks.Plan:
    """Plan a job that has more than one tap."""
    repeating, filtered = _sort_axes(job)
    x, kernel = job.x, job.kernel
    axes = [blocks.Axis(x.shape[i], kernel.shape[i], job.shape[i], job.first[i]) for i in filtered]
    batch = math.prod(job.shape[i] for i in repeating)
    reals = 2 if "c" in (x.dtype.kind, kernel.dtype.kind) else 1
    kernels = batch if job.batch else 1
    return blocks.plan(tuple(axes), job.boundary == "zeros", batch, kernels, x.real.itemsize, reals)


def correlate(job: Job) -> Array:
    """Run a job of finite values. Every output has an error in proportion to its block's norm."""
    repeating, filtered = _sort_axes(job)
    order = repeating + filtered
    batch_shape = [job.shape[i] for i in repeating]

    def flattened(array: Array, whole_batch: bool) -> Array:
        array = array.transpose(order)
        rest = array.shape[len(repeating) :]
        if whole_batch and list(array.shape[: len(repeating)]) != batch_shape:
            array = np.broadcast_to(array, (*batch_shape, *rest))
        return array.reshape(-1, *rest)

    x, kernel = flattened(job.x, True), flattened(job.kernel, job.batch > 0)
    first, shape = (
        (0, *(job.first[i] for i in filtered)),
        (len(x), *(job.shape[i] for i in filtered)),
    )
    y = _Run(Job(x, kernel, first, shape, job.boundary), plan(job)).result()
    return y.reshape(*batch_shape, *shape[1:]).transpose(
        sorted(range(len(order)), key=order.__getitem__)
    )


def _window(
    x: Array, first: tuple[int, ...], shape: tuple[int, ...], boundary: str, scale: float = 1
) -> Array:
    """Copy a box that may reach beyond `x`, as a filter of one tap."""
    tap = np.array(scale, x.real.dtype, ndmin=x.ndim)
    return Job(x, tap, first, shape, boundary).direct()


class _Run:
    """A job whose axis 0 is the whole batch, with one kernel or one for each item."""

    def __init__(self, job: Job, plan: blocks.Plan) -> None:
        self.job, self.plan = job, plan
        dtype = np.result_type(job.x.dtype, job.kernel.dtype)
        self.y = empty(job.shape, dtype)
        self.real = dtype.kind == "f"
        self.lengths = tuple(cut.length for cut in plan.cuts)
        self.bins = (*self.lengths[:-1], self.lengths[-1] // 2 + 1) if self.real else self.lengths
        self.axes = [axis for axis, length in enumerate(self.lengths, 2) if length > 1]
        self.alone = True
        self.kernel_spectra = self._spectra(self._kernel_blocks())

    def result(self) -> Array:
        lead, *others = self.plan.cuts
        sides = (self.plan.items, self.plan.rows * lead.step, *(cut.step for cut in others))
        boxes = list(
            itertools.product(
                *(
                    [slice(at, min(at + side, size)) for at in range(0, size, side)]
                    for size, side in zip(self.job.shape, sides, strict=True)
                )
            )
        )
        self.alone = len(boxes) == 1
        _signal.run_tasks(self._fill, boxes, self.plan.cycles)
        return self.y

    def _kernel_blocks(self) -> Array:
        kernel, lead = self.job.kernel, self.plan.cuts[0]
        if lead.partitions > 1:
            shape = (len(kernel), lead.partitions * lead.step, *kernel.shape[2:])
            kernel = _window(kernel, (0,) * kernel.ndim, shape, "zeros")
        kernel = kernel.reshape(len(kernel), lead.partitions, -1, *kernel.shape[2:])
        shape = (*kernel.shape[:2], *self.lengths)
        # Three orthonormal transforms divide by one more square root than a convolution needs.
        scale = math.sqrt(math.prod(self.lengths))
        padded = _window(kernel, (0,) * kernel.ndim, shape, "zeros", scale)
        return padded if self.real else padded.conj()  # filter_spectra conjugates

    def _fill(self, box: tuple[slice, ...]) -> None:
        """Compute ``y[box]``."""
        job, lead, y = self.job, self.plan.cuts[0], self.y[box]
        items, rows = len(y), -(-y.shape[1] // lead.step)
        rows_in = rows + lead.partitions - 1
        shape = (items, (rows_in - 1) * lead.step + lead.length, *self.lengths[1:])
        x = _window(job.x, job.part(box).first, shape, job.boundary)
        strides = (x.strides[0], x.strides[1] * lead.step, *x.strides[1:])
        spectra = self._spectra(np.ndarray((items, rows_in, *self.lengths), x.dtype, x, 0, strides))
        del x  # Its memory, still in the cache, serves the inverse transform.

        kernel = self.kernel_spectra
        _signal.filter_spectra(spectra, kernel if len(kernel) == 1 else kernel[box[0]])
        kept = self._inverse(self._unfolded(spectra[:, :rows]), (lead.step, *y.shape[2:]))
        whole, rest = divmod(y.shape[1], lead.step)
        y[:, : whole * lead.step].reshape(items, whole, *kept.shape[2:])[...] = kept[:, :whole]
        if rest:
            y[:, -rest:] = kept[:, whole, :rest]

    def _spectra(self, samples: Array) -> Array:
        """Transform blocks, each into a row of an odd number of cache lines."""
        dtype, bins = np.result_type(self.y.dtype, np.complex64), math.prod(self.bins)
        line = 64 // dtype.itemsize
        rows = empty((*samples.shape[:2], (-(-bins // line) | 1) * line), dtype)
        rows[..., bins:] = 0
        spectra = self._unfolded(rows)
        self._transform(np.fft.rfft if self.real else np.fft.fft, samples, spectra, self.axes[-1])
        for axis in self.axes[:-1]:
            self._transform(np.fft.fft, spectra, spectra, axis)
        return rows

    def _unfolded(self, rows: Array) -> Array:
        return rows[..., : math.prod(self.bins)].reshape(*rows.shape[:2], *self.bins)

    def _inverse(self, spectra: Array, keep: tuple[int, ...]) -> Array:
        """Return the first `keep` samples of each block, which the wrap-around has not touched."""
        for axis in self.axes[:-1]:
            self._transform(np.fft.ifft, spectra, spectra, axis)
            spectra = spectra[(slice(None),) * axis + (slice(keep[axis - 2]),)]
        samples = empty((*spectra.shape[:-1], self.lengths[-1]), self.y.dtype)
        self._transform(np.fft.irfft if self.real else np.fft.ifft, spectra, samples, self.axes[-1])
        return samples[..., : keep[-1]]

    def _transform(self, fft: Callable[..., Array], source: Array, out: Array, axis: int) -> None:
        """Apply `fft` along one axis. Any other norm takes NumPy through float64."""
        length = self.lengths[axis - 2]
        if not self.alone or source.size < _SHARED_SAMPLES:
            fft(source, length, axis, "ortho", out)
            return
        across = max((i for i in range(out.ndim) if i != axis), key=out.shape.__getitem__)
        count = 2 * -(-source.size // (4 * _SHARED_SAMPLES))
        side = -(-out.shape[across] // (4 * count)) * 4  # whole vectors of lines

        def part(start: int) -> None:
            at = (slice(None),) * across + (slice(start, start + side),)
            fft(source[at], length, axis, "ortho", out[at])

        _signal.run_tasks(part, range(0, out.shape[across], side), source.size)
