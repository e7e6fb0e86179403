"""Threads, the instruction set in use, and where the C library is."""

import os
import sys
from typing import TypedDict

from cfund import _native
from cfund._checks import integer
from cfund._version import __version__

THREADS_AT_IMPORT = _native.get_num_threads()


class Info(TypedDict):
    """What :func:`info` reports."""

    version: str
    isa: str
    threads: int
    bfloat16: bool


def info() -> Info:
    """Report the version, the vector instruction set and the thread count.

    The environment variables ``CFUND_ISA`` and ``CFUND_NUM_THREADS``, read at import, override
    what is detected.

    Returns
    -------
    dict
        ``"version"``; ``"isa"``, one of ``"avx512"``, ``"avx2"``, ``"neon"`` and ``"scalar"``;
        ``"threads"``; and ``"bfloat16"``, whether `nn.compile` can use that precision here.
    """
    return {
        "version": __version__,
        "isa": _native.isa(),
        "threads": get_num_threads(),
        "bfloat16": _native.has_bfloat16(),
    }


def get_num_threads() -> int:
    """Return the most threads that one call may use.

    Returns
    -------
    int
        By default the least of the CPU affinity, the cgroup quota and ``OMP_NUM_THREADS``.
    """
    return _native.get_num_threads()


def set_num_threads(n: int) -> None:
    """Set the most threads that one call may use. Results have the same bits at any count.

    Parameters
    ----------
    n : int
        From 1 to 256. No more threads run than the process had CPUs when it imported cfund.
    """
    if integer(n, "n") > _native.MAX_THREADS:
        raise ValueError(f"n must be at most {_native.MAX_THREADS}, got {n}")
    _native.set_num_threads(n)


def get_include() -> str:
    """Return the folder that holds ``cfund.h`` and the sources of the C library.

    Returns
    -------
    str
        The folder to give a C compiler with ``-I``.
    """
    package = os.path.dirname(os.path.abspath(__file__))
    installed = os.path.join(package, "include")
    in_checkout = os.path.join(os.path.dirname(os.path.dirname(package)), "include")
    return installed if os.path.isdir(installed) else in_checkout


def _register_with_threadpoolctl() -> None:
    """Let ``threadpoolctl.threadpool_limits`` reach the pool."""
    import threadpoolctl

    class Controller(threadpoolctl.LibController):  # type: ignore[misc]
        user_api = internal_api = "cfund"
        filename_prefixes = ("_cfund_core",)
        get_num_threads = staticmethod(get_num_threads)

        def set_num_threads(self, num_threads: int) -> None:
            set_num_threads(min(num_threads, _native.MAX_THREADS))

        def get_version(self) -> str:
            return __version__

    threadpoolctl.register(Controller)


if hasattr(sys.modules.get("threadpoolctl"), "register"):
    _register_with_threadpoolctl()
