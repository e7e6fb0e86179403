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

from cfund import _native

WORKERS = 2
DIRECT_EFFICIENCY = 0.86  # The C core counts instructions, but not the waits between them.
VOLUME_SLOWDOWN = 1.3  # Blocks of three axes or more have short lines, which NumPy walks slowly.
CALL_CYCLES = 280_000  # Python's share of a call
TASK_CYCLES = 250_000  # and of a task, with its waits for the GIL
TASK_BYTES = 1 << 21  # of samples; smaller blocks gain less from the cache than those waits cost
SHARED_BYTES = 1 << 19  # Fewer samples than this stay on one thread.
OVERLAPS = 8  # A task is at least this many times as long as what it shares with the next.
MOST_PARTITIONS = 128  # They are summed in turn, so rounding errors grow with their number.

_LENGTHS = sorted({factor << shift for factor in (8, 9, 10, 12, 15) for shift in range(48)})
_VECTOR_BYTES = {"avx512": 64, "avx2": 32}.get(_native.isa(), 16)


class Axis(NamedTuple):
    """One axis of a job."""

    size: int
    taps: int
    outputs: int
    first: int


class Problem(NamedTuple):
    """All that a plan depends on."""

    axes: tuple[Axis, ...]
    zeros: bool  # whether they lie beyond the data
    batch: int
    kernels: int  # one, or one for each item of the batch
    itemsize: int  # of a real
    reals: int  # in a sample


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


def _transform_cycles(length: int, itemsize: int) -> float:
    """For one sample of one line among many. Copying outweighs the logarithm in short lines."""
    return (length > 1) * (4 + 0.5 * max(math.log2(length) - 9, 0)) * (1 if itemsize == 4 else 1.5)


def _other_axis_cut(axis: Axis, zeros: bool, longest: int) -> Cut:
    def cycles(cut: Cut) -> float:
        return -(-axis.outputs // cut.step) * cut.length * (4 + _transform_cycles(cut.length, 4))

    return min(_whole_kernel_cuts(axis, zeros, max(6 * axis.taps, longest)), key=cycles)


def _blocks_cycles(problem: Problem, cuts: tuple[Cut, ...], count: int) -> float:
    """For copying `count` blocks and transforming them one way."""
    samples, each = count * math.prod(cut.length for cut in cuts), problem.itemsize / 5
    lanes = 16 // problem.itemsize
    for cut in cuts:
        # NumPy's FFT is vectorised across lines; those left over go one by one.
        lines = samples // cut.length
        slowdown = 1 + 0.55 * (lanes - 1) * (lines % lanes) / lines
        each += _transform_cycles(cut.length, problem.itemsize) * slowdown
        # Each call makes its twiddle factors anew, and for long lines on fresh pages.
        each += (30 if cut.length > 2**14 else 8) / lines
    return samples * problem.reals * each * (VOLUME_SLOWDOWN if len(cuts) > 2 else 1)


def _schedule(problem: Problem, cuts: tuple[Cut, ...]) -> Plan:
    """Group the blocks into tasks, and estimate the time."""
    counts = [-(-axis.outputs // cut.step) for axis, cut in zip(problem.axes, cuts, strict=True)]
    rows, columns, overlap = counts[0], math.prod(counts[1:]), cuts[0].partitions - 1
    block_bytes = math.prod(cut.length for cut in cuts) * problem.reals * problem.itemsize

    # A task transforms `overlap` rows that the next one transforms again.
    fit = max(TASK_BYTES // block_bytes, OVERLAPS * overlap, 4 if len(cuts) == 1 else 1)
    items = min(max(fit // (rows + overlap), 1), problem.batch)
    if problem.batch * rows * block_bytes > SHARED_BYTES:
        parts = -(-problem.batch // (items * WORKERS)) * WORKERS
        items = -(-problem.batch // parts)
    groups, others = -(-rows // fit), -(-problem.batch // items) * columns
    if groups * others % WORKERS and rows * block_bytes > SHARED_BYTES:
        groups += 1
    task_rows = -(-rows // groups)
    tasks = others * -(-rows // task_rows)

    def shared(cycles: float, count: int) -> float:
        return cycles * 0.7 if count * block_bytes > SHARED_BYTES else cycles

    forward, inverse = items * (task_rows + overlap), items * task_rows
    task = _blocks_cycles(problem, cuts, forward) + _blocks_cycles(problem, cuts, inverse)
    task += inverse * block_bytes / _VECTOR_BYTES * (1.2 * overlap + 6)
    work = shared(task, inverse) if tasks == 1 else (task + TASK_CYCLES) * -(-tasks // WORKERS)
    kernel_blocks = problem.kernels * cuts[0].partitions
    kernel = shared(_blocks_cycles(problem, cuts, kernel_blocks), kernel_blocks)
    checks = problem.batch * math.prod(axis.size for axis in problem.axes) * problem.itemsize / 16
    return Plan(CALL_CYCLES + checks + kernel + work, cuts, items, task_rows)


@functools.lru_cache(maxsize=256)
def plan(problem: Problem) -> Plan:
    """Find the cheapest cuts."""
    first, *rest = problem.axes
    longest = 2048 if len(rest) == 1 else int(2 ** (14 / max(len(rest), 1)))
    others = [_other_axis_cut(axis, problem.zeros, longest) for axis in rest]
    return min(
        _schedule(problem, (cut, *others))
        for cut in _first_axis_cuts(first, problem.zeros, not rest)
        if cut.partitions <= MOST_PARTITIONS
    )
