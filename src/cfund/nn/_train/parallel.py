"""Data-parallel training: what `fit` asks of its ranks, for one process and over MPI.

Each rank runs the model on its share of every batch. The outputs are then gathered, so that each
rank takes the loss of the whole batch: that is exact for any loss, whereas averaging the ranks'
own losses is wrong as soon as a loss has class weights or is no plain mean.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar

import numpy as np

from cfund._checks import Array
from cfund._core.trees import leaves
from cfund._optional import require
from cfund._runtime import THREADS_AT_IMPORT, get_num_threads, set_num_threads
from cfund.nn._module import Module
from cfund.nn._train.abort import abort
from cfund.nn._train.batches import Batch
from cfund.nn._train.disk import DiskArray
from cfund.nn._train.engine import Grads, Seeds, buffers
from cfund.nn._train.pairs import Pair, stack_rows

_Value = TypeVar("_Value")
_Error = TypeVar("_Error", bound=Exception)

_THREAD_VARIABLES = ("CFUND_NUM_THREADS", "OMP_NUM_THREADS")
_VALUES_COMPARED = 512  # of each array, to see that the ranks hold the same data
_ROWS_COMPARED = 4


class Ranks:
    """The processes that train together. In this base class there is only one."""

    rank = 0
    size = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass

    def rows_of(self, batch: Batch) -> Batch:
        """Return the part of a batch that this rank runs the model on."""
        return batch

    def gather(self, mine: Pair | None) -> Pair:
        """Return the outputs and the targets of all ranks."""
        assert mine is not None
        return mine

    def own_rows(self, seeds: Seeds, mine: Pair) -> Seeds:
        """Return this rank's part of the gradients of what `gather` has last returned."""
        return seeds

    def total(self, value: float, grads: Grads | None) -> tuple[float, Grads]:
        """Return the loss (NaN if any rank's is not finite) and the sum of the ranks' gradients."""
        return value, grads or {}

    def check_options(self, **options: object) -> None:
        """Check that every rank has the same `options`, and trains the same parameters."""

    def start_pass(self, first: Batch | None) -> None:
        """Check that every rank has the same first batch."""

    def end_pass(self) -> None:
        """Check that every rank has run out of batches, and take rank 0's running statistics."""

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        """Return what `make` gives on rank 0, which alone calls it."""
        return make()

    def any(self, condition: bool) -> bool:
        """Tell whether `condition` holds on any rank."""
        return condition

    def take_first_state(self, buffers_only: bool = False) -> None:
        """Give every rank the parameters and buffers of rank 0."""

    def together(self, error: _Error) -> _Error:
        """Mark an error as one that every rank is raising, so that none is left waiting."""
        return error


class MpiRanks(Ranks):
    """The ranks of an MPI communicator. All methods but two, for rows, are collective."""

    def __init__(self, comm: Any, model: Module) -> None:
        self.mpi = require("mpi4py.MPI", "mpi")
        self.comm, self.model = comm, model
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._common_error: Exception | None = None
        self._first_row = 0  # Of this rank, among those that were last gathered.
        self._message = np.empty(0)
        self._parts: dict[str, Array] = {}
        self._layout: list[Any] = []
        self._threads = get_num_threads()

    def __enter__(self) -> Self:
        set_num_threads(min(self._threads, self._fair_threads()))
        return self

    def _fair_threads(self) -> int:
        """Divide the cores among the ranks on this host that may run on the same ones."""
        has_affinity = hasattr(os, "sched_getaffinity")
        cores = os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        sharers = sum(not cores.isdisjoint(other) for other in host.allgather(cores))
        host.Free()
        # The default thread count also knows the container's quota, which the ranks share too.
        is_default = not any(map(os.environ.get, _THREAD_VARIABLES))
        return max(1, (THREADS_AT_IMPORT if is_default else len(cores)) // sharers)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        set_num_threads(self._threads)
        if error is not None and error is not self._common_error:
            print(f"Rank {self.rank} has failed in fit, which ends the job:", file=sys.stderr)
            sys.excepthook(type(error), error, error.__traceback__)
            abort(self.comm)

    def together(self, error: _Error) -> _Error:
        self._common_error = error
        return error

    def rows_of(self, batch: Batch) -> Batch:
        rows = batch.rows
        busy = min(self.size, len(rows))
        if len(rows) < 2 * self.size and buffers(self.model):
            busy = max(1, len(rows) // 2)  # Batch statistics need two rows on each busy rank.
        start, stop = (math.ceil(len(rows) * rank / busy) for rank in (self.rank, self.rank + 1))
        return batch._replace(rows=rows[start:stop])

    def _exchange(self, stage: str, value: _Value) -> list[_Value]:
        """Return the `value` of every rank, all of which must have come to the same `stage`."""
        stages, values = zip(*self.comm.allgather((stage, value)), strict=True)
        if len(set(stages)) > 1:
            where = ", ".join(f"rank {rank} is at {name}" for rank, name in enumerate(stages))
            raise self.together(ValueError(f"every rank must have the same batches, but {where}"))
        return list(values)

    def gather(self, mine: Pair | None) -> Pair:
        pairs = [pair for pair in self._exchange("an update", mine) if pair is not None]
        for part in leaves(pairs[0].output):
            if part.sample_axis != 0 and part.array is not None:
                raise self.together(
                    ValueError(
                        "with comm, every output that the loss gets must have the samples on axis "
                        f"0, got shape {np.shape(part.array)}; take means and sums in the loss"
                    )
                )
        before = pairs[: self.rank]  # Ranks with no rows come last.
        self._first_row = sum(len(leaves(pair.target)[0]) for pair in before)
        return stack_rows(pairs)

    def own_rows(self, seeds: Seeds, mine: Pair) -> Seeds:
        return [
            None if seed is None else seed[self._first_row :][tuple(map(slice, part.array.shape))]
            for seed, part in zip(seeds, leaves(mine.output), strict=True)
        ]

    def total(self, value: float, grads: Grads | None) -> tuple[float, Grads]:
        # One message: every gradient, and then a cell that is NaN if a loss was not finite.
        for name, part in self._parts_like(grads or self.model.parameters()).items():
            part[...] = grads[name] if grads else 0
        self._message[-1] = 0 if math.isfinite(value) else math.nan
        self.comm.Allreduce(self.mpi.IN_PLACE, self._message)
        return value + float(self._message[-1]), self._parts

    def _parts_like(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Return a part of the message for each array. It is laid out again only after a change."""
        layout = [(name, array.shape, array.dtype) for name, array in arrays.items()]
        if layout != self._layout:
            ends = np.cumsum([array.size for array in arrays.values()])
            self._message = np.empty(ends[-1] + 1, np.result_type(*arrays.values()))
            pairs = zip(layout, np.split(self._message, ends), strict=False)
            self._parts = {name: part.reshape(shape) for (name, shape, _), part in pairs}
            self._layout = layout
        return self._parts

    def check_options(self, **options: object) -> None:
        views = self._exchange("the start", options | {"parameters": list(self.model.parameters())})
        for rank, view in enumerate(views):
            if name := next((name for name in view if view[name] != views[0][name]), None):
                raise self.together(
                    ValueError(
                        f"every rank must pass the same options, but for {name} rank {rank} has "
                        f"{view[name]} and rank 0 has {views[0][name]}"
                    )
                )

    def start_pass(self, first: Batch | None) -> None:
        arrays = [a for a in leaves(tuple(first)) if a is not None] if first else []
        samples = list(map(_some_values, arrays))
        views = self._exchange("the start of an epoch", ([a.shape for a in arrays], samples))
        for rank, (shapes, samples) in enumerate(views):
            if shapes != views[0][0] or not all(map(_are_close, samples, views[0][1])):
                raise self.together(
                    ValueError(
                        "every rank must pass the whole of the same data, in the same batches, "
                        f"which fit divides; but the first batch on rank {rank} is not rank 0's"
                    )
                )

    def end_pass(self) -> None:
        self._exchange("the end of an epoch", None)
        self.take_first_state(buffers_only=True)

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        value: _Value = self.comm.bcast(make() if self.rank == 0 else None)
        return value

    def any(self, condition: bool) -> bool:
        return any(self._exchange("a choice after an epoch", condition))

    def take_first_state(self, buffers_only: bool = False) -> None:
        state = buffers if buffers_only else Module.state_dict
        self.model.load_state_dict(self.from_first(lambda: state(self.model)), strict=False)


def _some_values(array: Array | DiskArray) -> Array:
    """Return values from all over an array, or from a few rows of one on disk."""
    if isinstance(array, DiskArray):
        array = array[:: array.shape[0] // _ROWS_COMPARED + 1]
    return array.flat[:: array.size // _VALUES_COMPARED + 1]


def ranks_of(comm: Any, model: Module) -> Ranks:
    """Return the ranks that a ``comm=`` argument stands for."""
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}")
    return Ranks() if comm is None or comm.Get_size() == 1 else MpiRanks(comm, model)


def _are_close(a: Array, b: Array) -> bool:
    """Compare to within the rounding by which two machines may prepare the same data."""
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True))
