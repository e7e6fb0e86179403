"""Ending an MPI job when one rank fails, since the others would wait for it for ever."""

import sys
import time
from typing import Any

_FLUSH_SECONDS = 0.2  # The launcher drops output that it has not read when the job aborts.


def abort(comm: Any) -> None:
    """End every rank, once what this one has printed is out."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(_FLUSH_SECONDS)
    comm.Abort(1)


def abort_after_uncaught_error() -> None:
    """At exit, end the job if this rank has died outside `fit`, as when its data fails to load.

    It would otherwise wait in MPI_Finalize for ranks that are waiting for it.
    """
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not hasattr(sys, "last_value") or hasattr(sys, "ps1"):
        return
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        abort(mpi.COMM_WORLD)
