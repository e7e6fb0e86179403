"""cfund.convolve beside NumPy, SciPy and OpenCV, in mode "same".

``--rows sweep`` checks ``method="auto"`` against both methods instead, and ``--rows scaling``
checks how time and memory grow with the input.
"""

import argparse
import re
import timeit
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import cv2
import numpy as np
from scipy import fft, ndimage, signal

import cfund
from benchmarks.harness import Table, check, race
from benchmarks.peak import seconds_at_peak

# Name: the shape of the data, the shape of the kernel, and their dtype.
WORKLOADS = {
    "fir_short": ((1_000_000,), (31,), "f4"),
    "fir_double": ((1_000_000,), (127,), "f8"),
    "reverb": ((480_000,), (24_001,), "f4"),
    "tiny": ((256,), (9,), "f8"),
    "image_3": ((1080, 1920), (3, 3), "f4"),
    "image_7": ((1080, 1920), (7, 7), "f4"),
    "psf": ((1024, 1024), (31, 31), "f8"),
    "volume": ((96, 96, 96), (5, 5, 5), "f4"),
}
UNSEEN = {
    "few_samples": ((50,), (4,), "f4"),
    "ecg": ((5_000,), (51,), "f8"),
    "difference": ((3_000_000,), (3,), "f8"),
    "low_pass": ((441_000,), (1_025,), "f4"),
    "matched": ((100_000,), (4_000,), "f8"),
    "equal_lengths": ((65_000,), (65_000,), "f8"),
    "radio": ((300_000,), (64,), "c8"),
    "thumbnail": ((64, 64), (5, 5), "f4"),
    "vga_3": ((480, 640), (3, 3), "f8"),
    "photo_5": ((2001, 3001), (5, 5), "f4"),
    "blur_15": ((720, 1280), (15, 15), "f4"),
    "template": ((600, 800), (64, 64), "f4"),
    "equal_images": ((400, 400), (400, 400), "f8"),
    "stencil": ((40, 200, 200), (3, 3, 3), "f8"),
    "microscope": ((64, 128, 128), (21, 15, 15), "f4"),
}
# The shape of the data, and the sides of square kernels.
SWEEP = {
    (2_000,): (16, 500, 2_000),
    (20_000,): (64, 256, 512, 1_024, 2_048, 4_096, 20_000),
    (200_000,): (64, 128, 256, 512, 1_024, 2_048, 4_096),
    (2_000_000,): (128, 256, 512, 1_024),
    (64, 64): (9, 33, 64),
    (256, 256): (9, 15, 21, 27, 35, 63),
    (1000, 1000): (9, 15, 21, 27, 35),
    (24, 24, 24): (5, 11, 21),
    (80, 80, 80): (5, 7, 9, 11, 15),
}
SCALING = {
    "direct 1-D": ((4_000_000,), (127,), "f4"),
    "FFT 1-D": ((4_000_000,), (24_001,), "f4"),
    "direct 2-D": ((2000, 2000), (7, 7), "f4"),
    "FFT 2-D": ((1000, 1000), (31, 31), "f8"),
    "direct 3-D": ((100, 100, 100), (5, 5, 5), "f4"),
}
# A peer's direct sums are left out above this many products, where they take seconds.
SLOW_PRODUCTS = 5e8


def arrays(shape, taps, dtype):
    rng = np.random.default_rng(0)

    def draw(size):
        real = rng.standard_normal(size)
        return (real + 1j * rng.standard_normal(size) if "c" in dtype else real).astype(dtype)

    return draw(shape), draw(taps)


def peers(x, kernel):
    calls = {
        "SciPy fftconvolve": lambda: signal.fftconvolve(x, kernel, "same"),
        "SciPy oaconvolve": lambda: signal.oaconvolve(x, kernel, "same"),
    }
    if x.size * kernel.size < SLOW_PRODUCTS:
        origin = [size % 2 - 1 for size in kernel.shape]
        calls["SciPy ndimage"] = lambda: ndimage.convolve(x, kernel, mode="constant", origin=origin)
        if x.ndim == 1:
            calls["NumPy"] = lambda: np.convolve(x, kernel, "same")
    if x.ndim <= 2 and x.dtype.kind == "f":
        image, mirrored = np.atleast_2d(x), np.atleast_2d(np.flip(kernel)).copy()
        calls["OpenCV"] = lambda: cv2.filter2D(image, -1, mirrored, borderType=cv2.BORDER_CONSTANT)
    return calls


def compare(workloads, pattern):
    seconds_at_peak(1)
    table = Table("Signals")
    for name, (shape, taps, dtype) in workloads.items():
        if not re.search(pattern, name):
            continue
        x, kernel = arrays(shape, taps, dtype)
        calls = {"cfund": lambda x=x, kernel=kernel: cfund.convolve(x, kernel, "same")}
        calls |= peers(x, kernel)
        expected = signal.fftconvolve(x.astype("c16"), kernel.astype("c16"), "same")
        for who, call in calls.items():
            check(
                f"{name}, {who}", call().reshape(shape), expected, 1e-12 if dtype == "f8" else 2e-5
            )
        times = race(calls, 0.04)
        operations = 2 * x.size * kernel.size * (4 if "c" in dtype else 1)
        table.add(name, times.pop("cfund"), times, seconds_at_peak(operations, x.real.dtype))
    return table.close()


def best_seconds(call):
    first = timeit.timeit(call, number=1)
    return min(timeit.repeat(call, number=1, repeat=min(max(int(0.015 / first), 3), 40)))


def sweep():
    print("\n| Data | Kernel | dtype | direct, ms | fft, ms | auto, ms | auto ÷ best |")
    print("|---|---|---|--:|--:|--:|--:|")
    losses = []
    for shape, sides in SWEEP.items():
        for dtype in "f4", "f8":
            for side in sides:
                call = partial(cfund.convolve, *arrays(shape, (side,) * len(shape), dtype), "same")
                methods = [partial(call, method) for method in ("direct", "fft", "auto")]
                times = np.min([list(map(best_seconds, methods)) for _ in range(4)], axis=0)
                losses.append(times[2] / min(times[:2]))
                cells = " | ".join(f"{time * 1e3:.3g}" for time in times)
                print(f"| {shape} | {side} | {dtype} | {cells} | {losses[-1]:.2f} |", flush=True)
    print(f"\nOver {len(losses)} sizes, auto takes at most {max(losses):.2f}× the better method.")


def cost(shape, taps, dtype):
    """Seconds and peak bytes. Run in a fresh process, where cfund has no spare memory to reuse."""
    call = partial(cfund.convolve, *arrays(shape, taps, dtype), "same")
    cfund.convolve(np.ones(9), np.ones(3), method="fft")  # Imports are no part of the cost.
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return min(best_seconds(call) for _ in range(3)), peak


def scaling():
    print("\n| At ten times the input | Time | Memory |\n|---|--:|--:|")
    for name, (shape, taps, dtype) in SCALING.items():
        costs = []
        for size in shape, (10 * shape[0], *shape[1:]):
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                costs.append(fresh.submit(cost, size, taps, dtype).result())
        time, memory = np.divide(costs[1], costs[0])
        print(f"| {name} | {time:.1f}× | {memory:.1f}× |", flush=True)


def run(options: argparse.Namespace) -> list[Table]:
    if checks := {"sweep": sweep, "scaling": scaling}.get(options.rows):
        checks()
        return []
    cv2.setNumThreads(options.threads)
    with fft.set_workers(options.threads):
        return [compare(UNSEEN if options.unseen else WORKLOADS, options.rows)]
