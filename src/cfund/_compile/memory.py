"""Packing buffers into two blocks, by the steps in which they are alive."""

from __future__ import annotations

import bisect
import heapq
from collections.abc import Sequence

from cfund._compile.lowering import Step
from cfund._compile.places import Buffer

_ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    """Round a size up to a whole number of cache lines."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def assign(steps: Sequence[Step], saved: Sequence[Buffer], scratch: Buffer, kept: Buffer) -> list[Step]:
    """Give each buffer that has no owner one of two, and return the steps that are then left.

    `scratch` lasts for one run of kernels. What Python code or a backward pass uses is `kept`.
    """
    buffers, runs = [], [0]  # The number of functions before each step.
    for i, step in enumerate(steps):
        runs.append(runs[-1] + (step.node is not None))
        for place in step.places:
            if place and (buffer := place.buffer).owner is None and buffer.array is None:
                if buffer.first < 0:
                    buffer.first = i
                    buffers.append(buffer)
                buffer.last = i
    for buffer in saved:
        buffer.is_saved, buffer.last = True, len(steps)
    left = [step for i, step in enumerate(steps) if not (_overwrite(step, i) and step.is_copy)]
    free = [buffer for buffer in buffers if buffer.owner is None]
    lasting = {b for b in free if b.is_saved or runs[b.first] != runs[b.last + 1]}
    _pack([buffer for buffer in free if buffer not in lasting], scratch)
    _pack([buffer for buffer in free if buffer in lasting], kept)
    return left


def root(buffer: Buffer) -> tuple[Buffer, int]:
    """Return the outermost buffer that `buffer` lies in, and where."""
    offset = 0
    while buffer.owner is not None:
        buffer, offset = buffer.owner, offset + buffer.offset
    return buffer, offset


def _overwrite(step: Step, now: int) -> bool:
    """Put outputs in the place of inputs that die here, which are in the cache. Tell if any."""
    has_shared = False
    for output, operand in step.may_overwrite:
        new, old = step.places[output], step.places[operand]
        assert new and old
        mine, theirs = new.buffer, root(old.buffer)[0]
        if (
            (mine.first, theirs.last) == (now, now)
            and (mine.owner, mine.array, theirs.array) == (None, None, None)
            and (mine.nbytes, new.offset, new.strides) == (theirs.nbytes, old.offset, old.strides)
            and all(p is None or p == old or root(p.buffer)[0] is not theirs for p in step.places)
        ):
            mine.owner, theirs.last, theirs.is_saved = theirs, mine.last, mine.is_saved
            has_shared = True
    return has_shared


def _pack(buffers: list[Buffer], owner: Buffer) -> None:
    """Put each buffer, in the order of their births, in the lowest gap that holds it."""
    alive: list[tuple[int, int]] = []  # Their starts and ends, in order.
    deaths: list[tuple[int, tuple[int, int]]] = []
    for buffer in buffers:
        while deaths and deaths[0][0] < buffer.first:
            alive.pop(bisect.bisect_left(alive, heapq.heappop(deaths)[1]))
        start, size = 0, aligned(buffer.nbytes)
        for other_start, other_end in alive:
            if other_start - start >= size:
                break
            start = other_end
        bisect.insort(alive, span := (start, start + size))
        heapq.heappush(deaths, (buffer.last, span))
        buffer.owner, buffer.offset = owner, start
        owner.nbytes = max(owner.nbytes, start + size)
