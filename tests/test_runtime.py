"""Threads, instruction sets and the memory of results."""

import os
import subprocess
import sys

import numpy as np
import pytest

import cfund
from cfund import _native as core


def python(code, **variables):
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("CFUND_", "OMP_"))}
    return subprocess.run(
        [sys.executable, "-c", code], env=plain | variables, capture_output=True, text=True
    )


def test_info():
    assert cfund.info() == {
        "version": cfund.__version__,
        "isa": os.environ.get("CFUND_ISA", core.supported_isas()[0]),
        "threads": cfund.get_num_threads(),
        "bfloat16": core.has_bfloat16(),
    }


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"OMP_NUM_THREADS": "1,4"}, 1),
        ({"OMP_NUM_THREADS": "1", "CFUND_NUM_THREADS": "5"}, 5),
    ],
)
def test_the_environment_sets_the_threads(variables, expected):
    result = python("import cfund; print(cfund.get_num_threads())", **variables)
    assert int(result.stdout) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no CPU affinity")
def test_threads_follow_the_affinity():
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert int(python(f"{pin}; import cfund; print(cfund.get_num_threads())").stdout) == 1


@pytest.mark.parametrize("variable", ["CFUND_ISA", "CFUND_NUM_THREADS"])
def test_a_bad_variable_is_named(variable):
    assert f"ValueError: {variable}" in python("import cfund", **{variable: "sse"}).stderr


@pytest.mark.parametrize("n", [0, 257, 1.5, "2", None])
def test_bad_thread_counts(n):
    with pytest.raises((ValueError, TypeError), match="n must be"):
        cfund.set_num_threads(n)


def test_threadpoolctl_limits_the_pool():
    result = python(
        "import threadpoolctl, cfund\n"
        "with threadpoolctl.threadpool_limits(1): print(cfund.get_num_threads())\n"
        "print(cfund.get_num_threads())",
        CFUND_NUM_THREADS="3",
    )
    assert result.stdout.split() == ["1", "3"]


def test_memory_is_reused_only_after_its_last_view_is_gone():
    array = core.empty((300, 300), np.float32)
    address, view = array.ctypes.data, array[1:]
    del array
    assert address % 64 == 0
    assert core.empty((300, 300), np.float32).ctypes.data != address
    del view
    assert core.empty((300, 300), np.float32).ctypes.data == address


def test_a_retained_array_cannot_change():
    original = np.arange(6.0).reshape(2, 3)
    kept = core.retain(original)
    original[:] = 0
    assert kept.sum() == 15
    assert np.shares_memory(core.retain(kept[1:]), kept)
    with pytest.raises(ValueError, match="WRITEABLE"):
        kept.flags.writeable = True
