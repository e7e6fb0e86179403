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


def assign(
    steps: Sequence[Step], saved: Sequence[Buffer], scratch: Buffer, kept: Buffer
) -> list[Step]:
    """Give each buffer that has no owner one of two, and return the steps that are then left.

    `scratch` lasts for one run of kernels. What Python code or a backward pass uses is `kept`.
    """
    buffers, runs = [], [0]  # The number of functions before each step.
    for i, step in enumerate(steps):
        runs.append(runs[-1] + step.is_python)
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
        if new is None or old is None:
            continue
        mine, theirs = new.buffer, root(old.buffer)[0]
        if (
            (mine.first, theirs.last) == (now, now)
            and (mine.owner, mine.array, theirs.array) == (None, None, None)
            and (mine.nbytes, new.offset, new.strides) == (theirs.nbytes, old.offset, old.strides)
            # In ``x + conv(x)`` the addend is also the source, whose neighbours are read later.
            and all(
                place == old and (output, i) in step.may_overwrite
                for i, place in enumerate(step.places)
                if place and root(place.buffer)[0] is theirs
            )
        ):
            mine.owner, theirs.last, theirs.is_saved = theirs, mine.last, mine.is_saved
            has_shared = True
    return has_shared


def _pack(buffers: list[Buffer], owner: Buffer) -> None:
    """Share slots among buffers, which come in the order of their births.

    Each lies in the middle of its slot. Kernels cut their arrays into a stretch for each thread, so
    the lower half of a slot then stays with the first threads, and the upper with the last. Writing
    to memory that another core has cached can take ten times as long.
    """
    slots: list[list[Buffer]] = []
    free: list[tuple[int, int]] = []  # Each one's size and number, in order.
    taken: list[tuple[int, int, int]] = []  # The same, after its tenant's last step.
    for buffer in buffers:
        while taken and taken[0][0] < buffer.first:
            bisect.insort(free, heapq.heappop(taken)[1:])
        size, number = aligned(buffer.nbytes), len(slots)
        # The smallest that holds it, or else the largest. What is saved would hold on to the waste.
        i = min(bisect.bisect_left(free, (size, 0)), len(free) - 1)
        if free and not (buffer.is_saved and free[i][0] > size):
            room, number = free.pop(i)
            size = max(size, room)
        else:
            slots.append([])
        slots[number].append(buffer)
        heapq.heappush(taken, (buffer.last, size, number))
    for tenants in slots:
        room = aligned(max(buffer.nbytes for buffer in tenants))
        for buffer in tenants:
            margin = (room - buffer.nbytes) // 2
            buffer.owner, buffer.offset = owner, owner.nbytes + margin - margin % _ALIGNMENT
        owner.nbytes += room
