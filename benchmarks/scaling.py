"""How the layers would scale to many cores, modelled on one. It needs Linux and a C compiler.

Each call is planned for so many workers, and runs for real, with `modelled_pool.c` in the pool's
place. That times each task and schedules it as the pool would; the rest of the call counts in full.
Efficiency is the one-thread time over the modelled time of all the workers.
The model leaves out what cores share: the last cache, the memory's bandwidth and the power budget.
"""

import argparse
import ctypes
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cfund
from benchmarks import conv_shapes, layers, rnn_shapes
from cfund import nn

WORKERS = [4, 6, 8, 12, 16, 32, 64]
GOALS = {8: 0.8, 16: 0.6}
SHORTEST_SECONDS = 1e-3
NOISE = 1.1  # More workers count as slower if they take this much longer than fewer.

# A label, a layer, its input, and whether that is channels-last.
Case = tuple[str, nn.Module, np.ndarray, bool]


def normal(shape: tuple[int, ...], dtype: object, last: bool) -> np.ndarray:
    """Return an array as a layer inside a model would get it: read-only, so it needs no copy."""
    values = np.random.default_rng(0).standard_normal(shape, dtype)
    return nn.LeakyReLU(1).vjp(layers.laid_out(values, last))[0]


def conv_cases(unseen: bool) -> Iterator[Case]:
    shapes = conv_shapes.UNSEEN if unseen else conv_shapes.TUNED
    for (name, shape), last in itertools.product(shapes.items(), [False, True]):
        kind = getattr(nn, f"Conv{len(shape.w) - 2}d")
        layer = kind(shape.x[1], shape.w[0], shape.w[2:], dtype=shape.dtype, **shape.options)
        yield name, layer, normal(shape.x, shape.dtype, last), last


def rnn_cases(unseen: bool) -> Iterator[Case]:
    for name, work in (rnn_shapes.unseen_workloads() if unseen else rnn_shapes.WORKLOADS).items():
        options = {"bidirectional": work.bidirectional, "dtype": work.dtype}
        layer = getattr(nn, work.cell)(work.inputs, work.hidden, work.layers, **options)
        yield name, layer, normal((work.steps, work.batch, work.inputs), work.dtype, False), False


def layer_cases(unseen: bool) -> Iterator[Case]:
    for label, (name, arguments, shape, dtype, last) in layers.rows(unseen).items():
        x = normal(shape, dtype, last)
        if name == "Embedding":
            x = np.random.default_rng(0).integers(arguments[0], size=shape)
        layer = layers.build(nn, name, arguments, dtype)
        yield label.removesuffix(", channels last"), layer, x, last


SUITES = {"conv": conv_cases, "rnn": rnn_cases, "layers": layer_cases}


class Call(NamedTuple):
    run: Callable[[], object]
    prepare: Callable[[], object] = lambda: None  # It comes before each run, and is not timed.


def train(layer: nn.Module, x: np.ndarray, dy: np.ndarray) -> None:
    layer.vjp(x)[1](dy)


def renew_weights(layer: nn.Module) -> None:
    """Give the layer new arrays, as an optimizer's step does, so that it must pack them anew."""
    for module in layer.named_modules().values():
        for name in module.state_dict():
            if name.startswith("weight"):
                setattr(module, name, getattr(module, name)[:])


def calls(options: argparse.Namespace) -> Iterator[tuple[str, Call]]:
    for suite in options.suites or SUITES:
        for name, layer, x, last in SUITES[suite](options.unseen):
            label = name + ", channels last" * last
            if re.search(options.rows, f"{label}, inference"):
                yield f"{label}, inference", Call(partial(layer, x))
            if re.search(options.rows, f"{label}, training"):
                y = layers.first(layer(x))
                run = partial(train, layer, x, normal(y.shape, y.dtype, last))
                yield f"{label}, training", Call(run, partial(renew_weights, layer))


def load_model() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("modelled_pool.c"), f"{folder}/pool.so"
        flags = ["-O2", "-shared", "-fPIC", f"-I{cfund.get_include()}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        model = ctypes.CDLL(library)
    model.modelled_seconds.restype = ctypes.c_double
    return model


def replace_pool(model: ctypes.CDLL) -> None:
    core = next(module for name, module in sys.modules.items() if name.endswith("._cfund_core"))
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(core.__file__), "cfund_modelled_pool")
    hook.value = ctypes.addressof(ctypes.c_char.in_dll(model, "model"))


def least_time(call: Call, threads: int, clock: Callable[[], float], runs: int) -> float:
    cfund.set_num_threads(threads)
    call.run()
    times = []
    for _ in range(runs):
        call.prepare()
        start = clock()
        call.run()
        times.append(clock() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rows", default="", help="only the rows that match this pattern")
    parser.add_argument("--unseen", action="store_true", help="shapes that nothing was tuned to")
    parser.add_argument("--workers", type=int, nargs="+", default=WORKERS)
    parser.add_argument("--runs", type=int, default=20, help="of each call; the quickest counts")
    parser.add_argument("--slowdown", type=float, default=1, help="of each job's last worker")
    parser.add_argument("--real", action="store_true", help="time real threads, with no model")
    options = parser.parse_args()
    model = load_model()
    ctypes.c_double.in_dll(model, "slowdown").value = options.slowdown
    if not options.real:
        replace_pool(model)

    print("| Workload | One thread, ms |", *(f"{n} |" for n in options.workers), "More is slower |")
    print("|---|--:|" + "--:|" * len(options.workers) + "---|")
    rows = []
    for label, call in calls(options):
        timed = partial(least_time, call, clock=model.modelled_seconds)
        if timed(1, runs=2) < SHORTEST_SECONDS:
            continue
        # Two rounds, so that a disturbance does not fall on one count alone.
        counts = [1, *options.workers]
        rounds = [[timed(n, runs=max(options.runs // 2, 1)) for n in counts] for _ in range(2)]
        times = np.min(rounds, axis=0)
        rows.append({n: times[0] / (n * t) for n, t in zip(counts, times, strict=True)})
        slower = np.compress(times > NOISE * np.minimum.accumulate(times), counts)
        cells = (f"{rows[-1][n]:.0%} |" for n in options.workers)
        print(f"| {label} | {times[0] * 1e3:.3g} |", *cells, *slower, "|", flush=True)
    if rows:
        medians = (f"{statistics.median(row[n] for row in rows):.0%} |" for n in options.workers)
        print("| Median | |", *medians, "|\n")
    for n, goal in GOALS.items():
        if n in options.workers:
            print(f"{sum(row[n] >= goal for row in rows)} of {len(rows)} reach {goal:.0%} at {n}.")


if __name__ == "__main__":
    main()
