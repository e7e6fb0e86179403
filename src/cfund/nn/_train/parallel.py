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
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np

from cfund._checks import Array
from cfund._optional import require
from cfund._runtime import THREADS_AT_IMPORT, get_num_threads, set_num_threads
from cfund.nn._layer import Grads
from cfund.nn._module import Module
from cfund.nn._train.abort import abort
from cfund.nn._train.batches import Batch

if TYPE_CHECKING:
    from cfund.nn._train.passes import Scored

_Value = TypeVar("_Value")
_Error = TypeVar("_Error", bound=Exception)

_THREAD_VARIABLES = ("CFUND_NUM_THREADS", "OMP_NUM_THREADS")
_VALUES_COMPARED = 512  # of each array, to see that the ranks hold the same data


class Alone:
    """One process, which has nobody to agree with."""

    rank = 0
    size = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        pass

    def share_of(self, rows: Array) -> Array:
        """Return the rows of a batch that this rank runs the model on."""
        return rows

    def join(self, mine: Scored | None) -> tuple[Array, Array, tuple[slice, ...]]:
        """Return the output and the target of all ranks, and the index of this rank's output."""
        assert mine is not None
        return mine.output, mine.target, ()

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

    def take_first_state(self, statistics_only: bool = False) -> None:
        """Give every rank the parameters and buffers of rank 0."""

    def together(self, error: _Error) -> _Error:
        """Mark an error as one that every rank is raising, so that none is left waiting."""
        return error


class Ranks(Alone):
    """The ranks of an MPI communicator. Every method is collective, but for `share_of`."""

    def __init__(self, comm: Any, model: Module) -> None:
        self.mpi = require("mpi4py.MPI", "mpi")
        self.comm, self.model = comm, model
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._common_error: Exception | None = None
        self._buffer = np.empty(0)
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

    def share_of(self, rows: Array) -> Array:
        busy = min(self.size, len(rows))
        if len(rows) < 2 * self.size and _statistics(self.model):
            busy = max(1, len(rows) // 2)  # Batch statistics need two rows on each busy rank.
        start, stop = (math.ceil(len(rows) * rank / busy) for rank in (self.rank, self.rank + 1))
        return rows[start:stop]

    def _gather(self, stage: str, value: _Value) -> list[_Value]:
        """Return the `value` of every rank, all of which must have come to the same `stage`."""
        stages, values = zip(*self.comm.allgather((stage, value)), strict=True)
        if len(set(stages)) > 1:
            where = ", ".join(f"rank {rank} is at {name}" for rank, name in enumerate(stages))
            raise self.together(ValueError(f"every rank must have the same batches, but {where}"))
        return list(values)

    def join(self, mine: Scored | None) -> tuple[Array, Array, tuple[slice, ...]]:
        parts = [part for part in self._gather("a step", mine) if part is not None]
        axis, target_axis = parts[0].axes
        sizes = [part.output.shape[axis] for part in parts]  # Ranks with no rows come last.
        own = slice(sum(sizes[: self.rank]), sum(sizes[: self.rank + 1]))
        return (
            np.concatenate([part.output for part in parts], axis),
            np.concatenate([part.target for part in parts], target_axis),
            (*[slice(None)] * axis, own),
        )

    def total(self, value: float, grads: Grads | None) -> tuple[float, Grads]:
        # One message: every gradient, and then a cell that is NaN if a loss was not finite.
        for name, part in self._parts_like(grads or self.model.parameters()).items():
            part[...] = grads[name] if grads else 0
        self._buffer[-1] = 0 if math.isfinite(value) else math.nan
        self.comm.Allreduce(self.mpi.IN_PLACE, self._buffer)
        return value + float(self._buffer[-1]), self._parts

    def _parts_like(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Return a part of the message for each array. It is laid out again only after a change."""
        layout = [(name, array.shape, array.dtype) for name, array in arrays.items()]
        if layout != self._layout:
            ends = np.cumsum([array.size for array in arrays.values()])
            self._buffer = np.empty(ends[-1] + 1, np.result_type(*arrays.values()))
            pairs = zip(layout, np.split(self._buffer, ends), strict=False)
            self._parts = {name: part.reshape(shape) for (name, shape, _), part in pairs}
            self._layout = layout
        return self._parts

    def check_options(self, **options: object) -> None:
        views = self._gather("the start", options | {"parameters": list(self.model.parameters())})
        for rank, view in enumerate(views):
            if name := next((name for name in view if view[name] != views[0][name]), None):
                raise self.together(
                    ValueError(
                        f"every rank must pass the same options, but for {name} rank {rank} has "
                        f"{view[name]} and rank 0 has {views[0][name]}"
                    )
                )

    def start_pass(self, first: Batch | None) -> None:
        arrays = [a for a in (*first.inputs, *first[1:]) if a is not None] if first else []
        samples = [a.flat[:: a.size // _VALUES_COMPARED + 1] for a in arrays]
        views = self._gather("the start of an epoch", ([a.shape for a in arrays], samples))
        for rank, (shapes, samples) in enumerate(views):
            if shapes != views[0][0] or not all(map(_alike, samples, views[0][1])):
                raise self.together(
                    ValueError(
                        "every rank must pass the whole of the same data, in the same batches, "
                        f"which fit divides; but the first batch on rank {rank} is not rank 0's"
                    )
                )

    def end_pass(self) -> None:
        self._gather("the end of an epoch", None)
        self.take_first_state(statistics_only=True)

    def from_first(self, make: Callable[[], _Value]) -> _Value:
        value: _Value = self.comm.bcast(make() if self.rank == 0 else None)
        return value

    def any(self, condition: bool) -> bool:
        return any(self._gather("the choice whether to stop", condition))

    def take_first_state(self, statistics_only: bool = False) -> None:
        state = _statistics if statistics_only else Module.state_dict
        self.model.load_state_dict(self.from_first(lambda: state(self.model)), strict=False)


def _statistics(model: Module) -> dict[str, Array]:
    """Return the buffers of `model`, under their keys in its state dict."""
    return {
        f"{prefix}.{name}" if prefix else name: module._arrays[name]
        for prefix, module in model.named_modules().items()
        for name in module._buffers
    }


def ranks_of(comm: Any, model: Module) -> Alone:
    """Return the ranks that a ``comm=`` argument stands for."""
    if comm is not None and not hasattr(comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}")
    return Alone() if comm is None or comm.Get_size() == 1 else Ranks(comm, model)


def _alike(a: Array, b: Array) -> bool:
    """Compare to within the rounding by which two machines may prepare the same data."""
    return bool(np.allclose(a, b, rtol=1e-4, atol=1e-6, equal_nan=True))
