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

from cfund import _native
from cfund._checks import Array
from cfund._native import empty, get_num_threads
from cfund._signal import blocks
from cfund._signal.job import Job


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
    zeros = job.boundary == "zeros"
    return blocks.plan(blocks.Problem(tuple(axes), zeros, batch, kernels, x.real.itemsize, reals))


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
    x: Array,
    first: tuple[int, ...],
    shape: tuple[int, ...],
    boundary: str = "zeros",
    scale: float = 1,
    out: Array | None = None,
) -> Array:
    """Copy a box that may reach beyond `x`, as a filter of one tap."""
    return Job(x, np.array(scale, x.real.dtype, ndmin=x.ndim), first, shape, boundary).direct(out)


class _Run:
    """A job whose axis 0 is the whole batch, with one kernel or one for each item."""

    def __init__(self, job: Job, plan: blocks.Plan) -> None:
        self.job, self.lead = job, plan.cuts[0]
        self.y = empty(job.shape, np.result_type(job.x.dtype, job.kernel.dtype))
        self.real = self.y.dtype.kind == "f"
        self.lengths = tuple(cut.length for cut in plan.cuts)
        self.bins = (*self.lengths[:-1], self.lengths[-1] // 2 + 1) if self.real else self.lengths
        self.axes = [axis for axis, length in enumerate(self.lengths, 2) if length > 1]

        sides = (plan.items, plan.rows * self.lead.step, *(cut.step for cut in plan.cuts[1:]))
        slices = (
            [slice(at, min(at + side, size)) for at in range(0, size, side)]
            for size, side in zip(job.shape, sides, strict=True)
        )
        self.boxes = list(itertools.product(*slices))
        self.workers = min(get_num_threads(), len(self.boxes))

        # A block's spectrum takes an odd number of cache lines, which spreads rows over the cache.
        dtype = np.promote_types(self.y.dtype, np.complex64)
        line = 64 // dtype.itemsize
        pitch = (-(-math.prod(self.bins) // line) | 1) * line
        self.kernel_spectra = empty((len(job.kernel), self.lead.partitions, pitch), dtype)
        # Each worker keeps its samples and spectra: writing to memory that another core has just
        # used can cost as much as the transform.
        rows = plan.items * (plan.rows + self.lead.partitions - 1)
        self.scratch = empty((self.workers, 2, rows * pitch), dtype)
        # The ends of the rows are multiplied too, and stale denormals there would be slow.
        self.kernel_spectra[..., math.prod(self.bins) :] = 0
        self.scratch[:, 1].reshape(-1, rows, pitch)[..., math.prod(self.bins) :] = 0

    def result(self) -> Array:
        self._forward(self._kernel_blocks(), self.kernel_spectra, share=True)
        _native.run_tasks(self._fill, self.boxes, self.workers)
        return self.y

    def _kernel_blocks(self) -> Array:
        kernel, lead = self.job.kernel, self.lead
        if lead.partitions > 1 and kernel.shape[1] % lead.step:
            shape = (len(kernel), lead.partitions * lead.step, *kernel.shape[2:])
            kernel = _window(kernel, (0,) * kernel.ndim, shape)
        kernel = kernel.reshape(len(kernel), lead.partitions, -1, *kernel.shape[2:])
        # Three orthonormal transforms divide by one more square root than a convolution needs.
        scale = math.sqrt(math.prod(self.lengths))
        padded = _window(
            kernel, (0,) * kernel.ndim, (*kernel.shape[:2], *self.lengths), scale=scale
        )
        return padded if self.real else padded.conj()  # filter_spectra conjugates

    def _fill(self, box: tuple[slice, ...], worker: int) -> None:
        """Compute ``y[box]``."""
        job, lead, y, kernel = self.job, self.lead, self.y[box], self.kernel_spectra
        samples, memory = self.scratch[worker]
        items, rows = len(y), -(-y.shape[1] // lead.step)
        rows_in, share = rows + lead.partitions - 1, len(self.boxes) == 1

        shape = (items, (rows_in - 1) * lead.step + lead.length, *self.lengths[1:])
        x = np.ndarray(shape, job.x.dtype, samples)
        _window(job.x, job.part(box).first, shape, job.boundary, out=x)
        strides = (x.strides[0], x.strides[1] * lead.step, *x.strides[1:])
        overlapping = np.ndarray((items, rows_in, *self.lengths), x.dtype, samples, 0, strides)
        spectra = np.ndarray((items, rows_in, kernel.shape[2]), memory.dtype, memory)
        self._forward(overlapping, spectra, share)
        _native.filter_spectra(spectra, kernel if len(kernel) == 1 else kernel[box[0]])
        kept = self._inverse(spectra[:, :rows], (lead.step, *y.shape[2:]), samples, share)

        whole, rest = divmod(y.shape[1], lead.step)
        y[:, : whole * lead.step].reshape(items, whole, *kept.shape[2:])[...] = kept[:, :whole]
        if rest:
            y[:, -rest:] = kept[:, whole, :rest]

    def _unfolded(self, rows: Array) -> Array:
        return rows[..., : math.prod(self.bins)].reshape(*rows.shape[:2], *self.bins)

    def _forward(self, samples: Array, rows: Array, share: bool) -> None:
        """Transform each block into the start of a row."""
        spectra, last = self._unfolded(rows), self.axes[-1]
        self._transform(np.fft.rfft if self.real else np.fft.fft, samples, spectra, last, share)
        for axis in self.axes[:-1]:
            self._transform(np.fft.fft, spectra, spectra, axis, share)

    def _inverse(self, rows: Array, keep: tuple[int, ...], memory: Array, share: bool) -> Array:
        """Return the first `keep` samples of each block, which the wrap-around has not touched."""
        spectra, last = self._unfolded(rows), self.axes[-1]
        for axis in self.axes[:-1]:
            self._transform(np.fft.ifft, spectra, spectra, axis, share)
            spectra = spectra[(slice(None),) * axis + (slice(keep[axis - 2]),)]
        samples = np.ndarray((*spectra.shape[:-1], self.lengths[-1]), self.y.dtype, memory)
        self._transform(np.fft.irfft if self.real else np.fft.ifft, spectra, samples, last, share)
        return samples[..., : keep[-1]]

    def _transform(
        self, fft: Callable[..., Array], source: Array, out: Array, axis: int, share: bool
    ) -> None:
        """Apply `fft` along one axis. The default norm would take float32 through float64."""
        length = self.lengths[axis - 2]
        if not share or source.nbytes <= blocks.SHARED_BYTES:
            fft(source, length, axis, "ortho", out)
            return
        across = max((i for i in range(out.ndim) if i != axis), key=out.shape.__getitem__)
        count = blocks.WORKERS * -(-source.nbytes // (blocks.WORKERS * blocks.TASK_BYTES))
        side = -(-out.shape[across] // (4 * count)) * 4  # whole vectors of lines

        def part(start: int, _: int) -> None:
            at = (slice(None),) * across + (slice(start, start + side),)
            fft(source[at], length, axis, "ortho", out[at])

        _native.run_tasks(part, range(0, out.shape[across], side), get_num_threads())
