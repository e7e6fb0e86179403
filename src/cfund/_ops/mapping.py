"""Several elementwise steps in one pass over memory: a *map*, which public/map.h describes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Shape
from cfund._native import MAP_MAX_RANK, Kernel, get_num_threads, plan_map


@functools.lru_cache(maxsize=256)
def planned(
    dtype: np.dtype[Any],
    shape: Shape,
    inputs: tuple[Shape, ...],
    program: tuple[Any, ...],
    results: tuple[int, ...],
    outputs: tuple[Shape, ...],
    threads: int,
) -> Kernel:
    """Plan a map, from strides in bytes. The steps of a loop share one."""
    ins, outs = (
        [[stride // dtype.itemsize for stride in strides] for strides in each]
        for each in (inputs, outputs)
    )
    return plan_map(dtype, shape, ins, program, list(zip(results, outs, strict=True)), threads)


class Equations:
    """Steps that are each written as ``"name = operation operand..."``, on named arrays."""

    def __init__(self, inputs: str, outputs: str, *steps: str) -> None:
        names, program = inputs.split(), []
        for name, _, operation, *operands in map(str.split, steps):
            is_number = operation[0].isdigit()
            step = operation, tuple(map(names.index, operands)), 0.0
            program.append(("constant", (), float(operation)) if is_number else step)
            names.append(name)
        self._program = tuple(program), tuple(map(names.index, outputs.split()))

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Fill `outputs`. All arrays have the first one's axes, or 1 for any of those.

        An input repeats along such an axis, and an output sums along it.
        """
        x, count = inputs[0], len(inputs)
        if not x.size:
            for y in outputs:
                y.fill(0)
            return
        arrays = [a if a.flags.aligned else a.copy() for a in inputs] + [*outputs]
        if x.ndim > MAP_MAX_RANK:
            self._run_by_rows(arrays[:count], outputs)
            return
        shape = x.shape
        strides = tuple([a.strides if a.shape == shape else _repeating(a) for a in arrays])
        given = strides[:count], *self._program, strides[count:]
        planned(x.dtype, shape, *given, get_num_threads()).run(*arrays)

    def _run_by_rows(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Do `run` for too many axes, one cell of the first at a time."""
        rows = [np.empty((len(inputs[0]), *y.shape[1:]), y.dtype) for y in outputs]
        for i in range(len(inputs[0])):
            self.run([x[i % len(x)] for x in inputs], [y[i] for y in rows])
        for y, found in zip(outputs, rows, strict=True):
            y[...] = found if len(y) == len(found) else found.sum(0)


def _repeating(array: Array) -> Shape:
    return tuple(
        [0 if n == 1 else step for n, step in zip(array.shape, array.strides, strict=True)]
    )
