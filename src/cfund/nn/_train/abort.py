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
