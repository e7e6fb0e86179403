"""The machine's FMA peak, measured in this run."""

import ctypes
import functools
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import cfund


@functools.cache
def _float32_peak() -> float:
    """Operations a second, on cfund's instruction set and number of threads."""
    info = cfund.info()
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/fma_peak.so"
        source = Path(__file__).with_name("fma_peak.c")
        defines = ["-DCFUND_BITS=32", f'-DVECTORS="cfund/simd/{info["isa"]}.h"']
        flags = ["-O3", "-shared", "-fPIC", f"-I{cfund.get_include()}", *defines]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        run_chains = ctypes.CDLL(library).run_chains
    run_chains.restype = ctypes.c_double

    def one_core(_: int) -> float:
        return run_chains(ctypes.c_long(5_000_000), ctypes.byref(ctypes.c_float(1)))

    rates = []
    with ThreadPoolExecutor(info["threads"]) as pool:
        for _ in range(8):
            start = time.perf_counter()
            operations = sum(pool.map(one_core, range(info["threads"])))
            rates.append(operations / (time.perf_counter() - start))
    print(f"\n{info}: float32 FMA peak {max(rates) / 1e9:.0f} GFLOP/s")
    return max(rates)


def seconds_at_peak(operations: float, dtype: np.typing.DTypeLike = np.float32) -> float:
    """The time that so many floating-point operations would take at the peak."""
    return operations * np.dtype(dtype).itemsize / 4 / _float32_peak()
