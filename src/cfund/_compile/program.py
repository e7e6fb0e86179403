"""Steps that are ready to run: runs of kernels as one call of C each, and Python code between."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._compile import memory
from cfund._compile.graph import Var
from cfund._compile.lowering import Step
from cfund._compile.places import BYTES, Buffer, Place
from cfund._compile.primitives import OPAQUE
from cfund._compile.sources import Source, Weight
from cfund._native import NOWHERE, SCRATCH, Kernel, Runner, Views, empty, plan_sequence


class Program:
    """Runs steps on a table of arrays: those that it is given, its sources', and new ones.

    Nothing in it changes, and each run has its own table, so any number of threads may share it.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        given: Sequence[Buffer],
        outputs: Sequence[Buffer],
        saved: Sequence[Buffer],
        threads: int,
    ) -> None:
        self.scratch, kept = Buffer(), Buffer()
        self.steps = memory.assign(steps, saved, self.scratch, kept)
        kept.array = kept.as_array()
        roots = [memory.root(b)[0] for b in saved]
        roots += [memory.root(p.buffer)[0] for step in self.steps for p in step.places if p]
        known = {*given, *outputs, self.scratch}
        others = [buffer for buffer in dict.fromkeys(roots) if buffer.array and buffer not in known]
        weights = [buffer for buffer in others if type(buffer.source) is Weight]
        derived = [
            buffer for buffer in others if buffer.source and type(buffer.source) is not Weight
        ]
        sourced = weights + derived
        made = [*outputs, *[buffer for buffer in others if not buffer.source]]

        sources: list[Any] = [buffer.source for buffer in sourced]
        self._tables = [weight.arrays for weight in sources[: len(weights)]]
        self._names = [weight.name for weight in sources[: len(weights)]]
        self._derived: list[Source] = sources[len(weights) :]
        self.buffers = [*given, *sourced, *made]
        self.forms: list[Any] = [
            b.array[:2] if b.array and b.array.dtype != OPAQUE[1] else None for b in made
        ]
        self.first_made, self.threads = len(given) + len(sourced), threads
        self.slots = {buffer: slot for slot, buffer in enumerate(self.buffers)}
        stages: list[Any] = []
        for is_python, group in itertools.groupby(self.steps, lambda step: step.is_python):
            run = list(group)
            stages += map(self._function, run) if is_python else [self._sequence(run)]
        self.is_one_kernel = list(map(type, stages)) == [tuple]
        self.runner = Runner(stages, self.forms, self.first_made)

    def bound(self) -> list[Array]:
        """Return the arrays of the sources, as they are now."""
        # As `Weight.get`, but in C.
        arrays: list[Any] = list(map(operator.getitem, self._tables, self._names))
        for source in self._derived:
            arrays.append(source.get())
        return arrays

    def apart(self, table: list[Any]) -> Iterator[Callable[[], object]]:
        """Yield a function for each step, which runs it alone on the arrays of a finished run."""
        arrays = dict(zip(self.buffers, table, strict=True))
        arrays[self.scratch] = empty((self.scratch.nbytes,), BYTES)
        for step in self.steps:
            if not step.is_python:
                kernel, buffers = joined([step], None, self.threads)
                yield functools.partial(kernel.run, *map(arrays.get, buffers))
            else:
                yield functools.partial(self._function(step), table)

    def _sequence(self, steps: list[Step]) -> tuple[Kernel, list[int]]:
        """Return the stage for a run of kernels."""
        kernel, buffers = joined(steps, self.scratch, self.threads)
        return kernel, [self.slots[buffer] for buffer in buffers]

    def _function(self, step: Step) -> Callable[[list[Any]], None]:
        """Return the stage for a step in Python. Its results are copied to their places."""
        _, function, operands, outputs = step.run
        pairs = list(zip([*operands, *outputs], step.places, strict=True))
        readers = [self._reader(x, place) for x, place in pairs[: len(operands)]]
        writers = [self._writer(y, place) for y, place in pairs[len(operands) :]]

        @np.errstate(all="ignore")  # As the kernels do.
        def stage(table: list[Any]) -> None:
            y = function(*[read(table) for read in readers])
            for write, part in zip(writers, y if type(y) is tuple else (y,), strict=True):
                write(table, part)

        return stage

    def _reader(self, x: Any, place: Place | None) -> Callable[[list[Any]], Any]:
        if type(x) is not Var or place is None:
            return lambda table: x
        buffer, offset = memory.root(place.buffer)
        slot, offset = self.slots[buffer], offset + place.offset
        if (offset, (x.shape, x.dtype, place.strides)) == (0, buffer.array):
            return lambda table: table[slot]
        views = Views([(offset, x.shape, x.dtype, place.strides)])
        return lambda table: views(table[slot])[0]

    def _writer(self, y: Var, place: Any) -> Callable[[list[Any], Any], None]:
        if y.dtype == OPAQUE[1]:
            slot = self.slots[place.buffer]
            return lambda table, value: table.__setitem__(slot, value)
        read = self._reader(y, place)
        return lambda table, value: np.copyto(read(table), value, "unsafe")


def joined(
    steps: Sequence[Step], scratch: Buffer | None, threads: int, side_by_side: bool = False
) -> tuple[Kernel, list[Buffer]]:
    """Return the kernel that runs `steps`, and the buffers that are its arrays."""
    slots: dict[Buffer, int] = {scratch: SCRATCH} if scratch else {}
    buffers: list[Buffer] = []
    written: set[Buffer] = set()
    listed = []
    for step in steps:
        places = []
        for place, is_written in zip(step.places, step.run.writes, strict=True):
            if place is None:
                places.append((NOWHERE, 0))
                continue
            buffer, offset = memory.root(place.buffer)
            if buffer not in slots:
                slots[buffer] = len(buffers)
                buffers.append(buffer)
            if is_written:
                written.add(buffer)
            places.append((slots[buffer], offset + place.offset))
        listed.append((step.run, places))
    arrays = [(*buffer.as_array(), buffer in written) for buffer in buffers]
    nbytes = scratch.nbytes if scratch else 0
    return plan_sequence(arrays, listed, nbytes, side_by_side, threads), buffers
