"""How overlap-save cuts a job into blocks, and the cost model that weighs it against direct sums.

Costs are in cycles, fitted by ``python -m benchmarks signal --rows sweep``. They assume `WORKERS`
threads whatever the real count, so that a result's bits do not depend on it.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from cfund import _cfund_core

WORKERS = 2
CALL_CYCLES = 250_000  # Python's share of a call, and of a task
TASK_CYCLES = 130_000
TASK_BYTES = 1 << 19  # of samples; with their spectra they fill a core's own cache
MOST_PARTITIONS = 128  # They are summed in turn, so rounding errors grow with their number.

_LENGTHS = sorted({factor << shift for factor in (8, 9, 10, 12, 15) for shift in range(48)})
_VECTOR_BYTES = {"avx512": 64, "avx2": 32}.get(_cfund_core.isa(), 16)


class Axis(NamedTuple):
    """One axis of a job."""

    size: int
    taps: int
    outputs: int
    first: int


class Cut(NamedTuple):
    """Blocks of `length` samples, one every `step`, under a kernel cut into `partitions`."""

    length: int
    step: int
    partitions: int = 1


class Plan(NamedTuple):
    """A cut for each axis. A task takes `items` of the batch by `rows` blocks of the first."""

    cycles: float
    cuts: tuple[Cut, ...]
    items: int
    rows: int


def _fast_lengths(least: int, most: int) -> list[int]:
    """List the lengths with small factors from `least` to the first that reaches `most`."""
    start = bisect.bisect_left(_LENGTHS, least)
    return _LENGTHS[start : max(bisect.bisect_left(_LENGTHS, most), start) + 1]


def _whole_kernel_cuts(axis: Axis, zeros: bool, longest: int) -> Iterator[Cut]:
    size, taps, outputs, first = axis
    whole = outputs + taps - 1
    if zeros and first < 0:
        # A single block is circular, so the zeros before the data also serve after it.
        whole = min(whole, max(size - first, whole + first, outputs, taps))
    for length in _fast_lengths(min(taps + taps // 4, whole), min(longest, whole)):
        yield Cut(length, outputs if length >= whole else length - taps + 1)


def _first_axis_cuts(axis: Axis, zeros: bool, alone: bool) -> Iterator[Cut]:
    """Along the first axis the kernel may be partitioned, even into single taps."""
    yield from _whole_kernel_cuts(axis, zeros, max(16 * axis.taps, 2048))
    if not alone:
        yield Cut(1, 1, axis.taps)
    for shift in range(3, (axis.taps - 1).bit_length()):
        yield Cut(2 << shift, 1 << shift, -(-axis.taps >> shift))


def _transform_cycles(length: int, lines: int, itemsize: int) -> float:
    """For one sample. NumPy's FFT is vectorised across lines, and slows as they leave the cache."""
    if length == 1:
        return 0
    lanes = 16 // itemsize
    alone = lines % lanes / lines * (lanes - 1) * 0.55
    spill = max(math.log2(length * 16 / 2**17), 0) * 0.07
    return (1 + (0.35 if itemsize == 4 else 0.55) * math.log2(length)) * (1 + alone + spill)


def _schedule(
    axes: tuple[Axis, ...],
    cuts: tuple[Cut, ...],
    batch: int,
    kernels: int,
    itemsize: int,
    reals: int,
) -> Plan:
    """Group the blocks into tasks, and estimate the time."""
    rows, *others = (-(-axis.outputs // cut.step) for axis, cut in zip(axes, cuts, strict=True))
    columns, partitions = math.prod(others), cuts[0].partitions
    samples = math.prod(cut.length for cut in cuts)
    block = samples * reals
    # Each task transforms partitions - 1 rows that the next one transforms again.
    fit = max(TASK_BYTES // (block * itemsize), 6 * (partitions - 1), 4 if len(cuts) == 1 else 1)
    if batch * columns * rows * block * itemsize > TASK_BYTES // 4 and columns == 1:
        fit = min(fit, max(-(-batch * rows // WORKERS), 2 * (partitions - 1)))
    groups = -(-rows // fit)
    if groups > 1 and batch * columns * groups % WORKERS:
        groups += 1
    task_rows = -(-rows // groups)
    items = min(max(fit // (rows + partitions - 1), 1), batch)
    tasks = -(-batch // items) * -(-rows // task_rows) * columns

    def transforms(count: int) -> float:
        lines = count * samples
        each = sum(_transform_cycles(cut.length, lines // cut.length, itemsize) for cut in cuts)
        return count * block * (each + itemsize / 5)

    def shared(cycles: float) -> float:
        return (
            max(cycles / WORKERS + TASK_CYCLES, min(cycles, 4 * TASK_CYCLES))
            if cycles > 4 * TASK_CYCLES
            else cycles
        )

    products = items * task_rows * block * (partitions * 1.3 + 4) * itemsize / _VECTOR_BYTES
    task = transforms(items * (task_rows + partitions - 1)) + transforms(items * task_rows)
    task += products + TASK_CYCLES
    work = shared(task) if tasks == 1 else task * -(-tasks // WORKERS) + TASK_CYCLES
    return Plan(
        CALL_CYCLES + shared(transforms(kernels * partitions)) + work, cuts, items, task_rows
    )


@functools.lru_cache(maxsize=256)
def plan(
    axes: tuple[Axis, ...], zeros: bool, batch: int, kernels: int, itemsize: int, reals: int
) -> Plan:
    """Find the cheapest cuts, for samples that are so many `reals` of `itemsize` bytes."""

    def best_cut(axis: Axis) -> Cut:
        longest = max(
            6 * axis.taps, int(2 ** (14 / (len(axes) - 1))) // 8 * 8 if len(axes) > 2 else 2048
        )
        return min(
            _whole_kernel_cuts(axis, zeros, longest),
            key=lambda cut: -(-axis.outputs // cut.step) * cut.length * math.log2(64 * cut.length),
        )

    others = tuple(map(best_cut, axes[1:]))
    return min(
        _schedule(axes, (cut, *others), batch, kernels, itemsize, reals)
        for cut in _first_axis_cuts(axes[0], zeros, not others)
        if cut.partitions <= MOST_PARTITIONS
    )
