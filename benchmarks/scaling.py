"""How the layers would scale to many cores, modelled on one. It needs Linux and a C compiler.

Each call is planned for so many workers, and runs for real, with `modelled_pool.c` in the pool's
place. That times each task and schedules it as the pool would; the rest of the call counts in full.
Efficiency is the one-thread time over the modelled time of all the workers. It is given for the
plans, and in brackets for the whole eager call. The plans are all the work on arrays, in C or in
NumPy, on any number of threads. Only the Python between them is left out.
The model leaves out what cores share: the last cache, the memory's bandwidth and the power budget.
"""

import argparse
import copy
import ctypes
import itertools
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cfund
from benchmarks import conv_shapes, layers, rnn_shapes
from benchmarks.report import markdown
from cfund import nn

WORKERS = [4, 6, 8, 12, 16, 32, 64]
GOALS = {8: 0.8, 16: 0.6}
SHORTEST_SECONDS = 1e-3
INTERPRETED_SECONDS = 2e-6  # the most that Python takes between two functions, in a warm cache
ONE_SEQUENCE = "Recurrent, one sequence"  # Its steps must run in turn, so no goal applies.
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


def kind_of(layer: nn.Module, x: np.ndarray) -> str:
    """Name the line of the summary that a layer counts in."""
    if isinstance(layer, nn.RNN | nn.LSTM | nn.GRU):
        return ONE_SEQUENCE if x.shape[1] == 1 else "Recurrent"
    return re.sub(r"\dd$", "", type(layer).__name__)


class Call(NamedTuple):
    kind: str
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
            label, kind = name + ", channels last" * last, kind_of(layer, x)
            if re.search(options.rows, f"{label}, inference"):
                yield f"{label}, inference", Call(f"{kind}, inference", partial(layer, x))
            if re.search(options.rows, f"{label}, training"):
                layer = copy.deepcopy(layer)  # The other must keep its packed weights.
                y = layers.first(layer(x))
                run = partial(train, layer, x, normal(y.shape, y.dtype, last))
                yield (
                    f"{label}, training",
                    Call(f"{kind}, training", run, partial(renew_weights, layer)),
                )


def load_model() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("modelled_pool.c"), f"{folder}/pool.so"
        flags = ["-O2", "-shared", "-fPIC", f"-I{cfund.get_include()}"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        model = ctypes.CDLL(library)
    model.modelled_seconds.restype = ctypes.c_double
    return model


def use_model(model: ctypes.CDLL | None) -> None:
    core = next(module for name, module in sys.modules.items() if name.endswith("._cfund_core"))
    hook = ctypes.c_void_p.in_dll(ctypes.CDLL(core.__file__), "cfund_modelled_pool")
    hook.value = model and ctypes.addressof(ctypes.c_char.in_dll(model, "model"))


def whole_seconds(call: Call, model: ctypes.CDLL) -> float:
    call.prepare()
    start = model.modelled_seconds()
    call.run()
    return model.modelled_seconds() - start


def pieces(call: Call, model: ctypes.CDLL) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds from each reading of the clock to the next, and the stretch of each."""
    count = ctypes.c_int.in_dll(model, "reading_count")
    call.prepare()
    count.value = 0
    ctypes.pythonapi.PyEval_SetProfile(model.profiling_hook, None)
    call.run()
    sys.setprofile(None)
    readings = (ctypes.c_double * count.value).in_dll(model, "readings")
    return np.diff(readings), np.array((ctypes.c_int * count.value).in_dll(model, "stretches"))[:-1]


def quickest(runs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return each stretch's seconds, with each piece at its quickest: few runs are undisturbed."""
    usual = statistics.mode(len(seconds) for seconds, _ in runs)  # A garbage collection adds some.
    seconds, stretches = zip(*[run for run in runs if len(run[0]) == usual], strict=True)
    return np.bincount(stretches[0], np.min(seconds, axis=0))


def find_array_work(call: Call, model: ctypes.CDLL) -> np.ndarray:
    """Tell which stretches, from one start or end of a Python function to the next, work on arrays.

    Python is slow once a kernel has emptied the caches. So this skips the pool's jobs, and takes
    the stretches that either had one or are still long.
    """
    is_dry = ctypes.c_int.in_dll(model, "is_dry")
    use_model(model)
    cfund.set_num_threads(max(WORKERS))
    is_dry.value = True
    with np.errstate(all="ignore"):
        seconds = quickest([pieces(call, model) for _ in range(20)])
    is_dry.value = False
    return seconds > INTERPRETED_SECONDS


class Row:
    """The times of one call, by the count of workers. The first count is 1."""

    def __init__(self, label: str, kind: str, is_array_work: np.ndarray) -> None:
        self.label, self.kind, self.is_array_work = label, kind, is_array_work
        self.parts, self.wholes = defaultdict(list), defaultdict(list)

    def measure(self, call: Call, counts: list[int], model: ctypes.CDLL) -> None:
        for _ in range(2):  # Other rows have had the caches since.
            whole_seconds(call, model)
        for n in counts:
            cfund.set_num_threads(n)
            whole_seconds(call, model)
            for _ in range(2):
                self.parts[n].append(pieces(call, model))
                self.wholes[n].append(whole_seconds(call, model))

    def seconds(self, n: int) -> np.ndarray:
        """Return those of the plans, and of the whole call."""
        return np.array([quickest(self.parts[n])[self.is_array_work].sum(), min(self.wholes[n])])

    def efficiency(self, n: int) -> np.ndarray:
        return self.seconds(1) / self.seconds(n) / n

    def slower_counts(self) -> list[int]:
        """Return the counts at which the plans take longer than with fewer workers."""
        times = np.array([self.seconds(n)[0] for n in self.parts])
        return np.compress(times > NOISE * np.minimum.accumulate(times), list(self.parts)).tolist()


def is_long(call: Call, model: ctypes.CDLL) -> bool:
    cfund.set_num_threads(1)
    return all(whole_seconds(call, model) >= SHORTEST_SECONDS for _ in range(8))


def medians(rows: list[Row], counts: list[int]) -> list[str]:
    found = (np.median([row.efficiency(n) for row in rows], axis=0) for n in counts)
    return [f"{plans:.0%} ({whole:.0%})" for plans, whole in found]


def details(rows: list[Row], counts: list[int]) -> str:
    lines = [
        [
            row.label,
            f"{row.seconds(1)[1] * 1e3:.3g}",
            *medians([row], counts),
            " ".join(map(str, row.slower_counts())),
        ]
        for row in rows
    ]
    header = ["Workload", "One thread, ms", *map(str, counts), "More is slower"]
    return markdown(header, "l".ljust(len(header), "r"), lines)


def summary(rows: list[Row], counts: list[int]) -> str:
    """Return a table by kind, and how many rows reach the goals."""
    kinds = {row.kind: [each for each in rows if each.kind == row.kind] for row in rows}
    lines = [[kind, str(len(its)), *medians(its, counts)] for kind, its in sorted(kinds.items())]
    header = ["Workers", "Rows", *map(str, counts)]
    text = markdown(header, "l".ljust(len(header), "r"), lines) + "\n\n"
    rows = [row for row in rows if not row.kind.startswith(ONE_SEQUENCE)]
    for n in sorted(GOALS.keys() & set(counts)):
        plans, whole = sum(row.efficiency(n) >= GOALS[n] for row in rows) + np.zeros(2, int)
        short = [(row.label, row.efficiency(n)[0]) for row in rows]
        misses = "; ".join(f"{label} ({share:.1%})" for label, share in short if share < GOALS[n])
        text += f"- At {n} workers, {plans} of {len(rows)} rows reach {GOALS[n]:.0%}, "
        text += f"and {whole} do as whole calls. Short of it: {misses or 'none'}.\n"
    slower = "; ".join(row.label for row in rows if row.slower_counts())
    return text + f"- Slower by over {NOISE - 1:.0%} with more workers: {slower or 'none'}.\n"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--rows", default="", help="only the rows that match this pattern")
    parser.add_argument("--unseen", action="store_true", help="shapes that nothing was tuned to")
    parser.add_argument("--workers", type=int, nargs="+", default=WORKERS)
    parser.add_argument("--rounds", type=int, default=6, help="of four runs; the quickest counts")
    parser.add_argument("--slowdown", type=float, default=1, help="of each job's last worker")
    parser.add_argument("--real", action="store_true", help="time real threads, with no model")
    parser.add_argument("--summary", type=Path, help="a file for the table by kind, in Markdown")
    options = parser.parse_args()
    model = load_model()
    ctypes.c_double.in_dll(model, "slowdown").value = options.slowdown

    rows = {
        Row(label, call.kind, find_array_work(call, model)): call
        for label, call in calls(options)
        if is_long(call, model)
    }
    use_model(None if options.real else model)
    # Each round visits every row, so that a slow spell of the machine does not fall on a few.
    for _, (row, call) in itertools.product(range(options.rounds), rows.items()):
        row.measure(call, [1, *options.workers], model)
    long = [row for row in rows if row.seconds(1)[1] >= SHORTEST_SECONDS]
    print(details(long, options.workers), text := summary(long, options.workers), sep="\n\n")
    if options.summary:
        options.summary.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
