"""Where the time of a compiled call goes."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._compile.graph import NotCompiled
from cfund._compile.program import Program
from cfund._convolution import Filter, conv_options
from cfund._native import get_num_threads
from cfund.nn._compiled import calls
from cfund.nn._compiled.compiler import Compiler
from cfund.nn._slots import walk

_SECONDS, _FEWEST_ROUNDS = 0.2, 5


class Timed(NamedTuple):
    """One step of a plan."""

    layer: str  # The name of the module that it came from, or of the last of several.
    kernel: str
    seconds: float
    flops: float  # By the plain formula, so Winograd's method can pass the peak.


@dataclass(frozen=True, repr=False)
class Profile:
    """The steps of a plan, with their times.

    Attributes
    ----------
    steps : list of (layer, kernel, seconds, flops)
        Each is the median of runs of the whole plan, and includes a microsecond or less of Python.
    peak : float
        The operations a second of a matrix product that stays in the cache, on all threads.
    obstacle : str
        Why the call runs eagerly, or an empty string if it is compiled.
    """

    steps: list[Timed]
    peak: float
    obstacle: str = ""

    def __repr__(self) -> str:
        if self.obstacle:
            return f"This call runs eagerly, since {self.obstacle}."
        sums = sum(step.seconds for step in self.steps), sum(step.flops for step in self.steps)
        total = Timed("total", "", *sums)
        rows = [("layer", "kernel", "µs", "of time", "of peak")]
        for layer, kernel, seconds, flops in (*self.steps, total):
            shares = seconds / (total.seconds or 1), flops / (seconds or 1) / self.peak
            rows.append(
                (layer, kernel, f"{seconds * 1e6:.1f}", f"{shares[0]:.1%}", f"{shares[1]:.0%}")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(
                f"{cell:{side}{n}}" for cell, side, n in zip(row, "<<>>>", widths, strict=True)
            )
            for row in rows
        )


def profile(
    compiler: Compiler, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool
) -> Profile:
    """Time the plan of a call."""
    try:
        parts = list(_parts(compiler, model, args, kwargs, training))
    except NotCompiled as obstacle:
        if not training:
            model(*args, **kwargs)  # If the arguments are at fault, this says how.
        return Profile([], _peak(get_num_threads()), str(obstacle))
    names = {module._cfund: name or type(module).__name__ for name, module in walk(model)[::-1]}
    described, functions = [], []
    for prefix, program, table in parts:
        for step, function in zip(program.steps, program.apart(table), strict=True):
            kernel = prefix + step.name
            layer = step.label if type(step.label) is str else names.get(step.label, "")
            described.append((layer, kernel, getattr(step.run, "flops", 0)))
            functions.append(function)
    times = zip(described, _times(functions), strict=True)
    steps = [Timed(layer, kernel, seconds, flops) for (layer, kernel, flops), seconds in times]
    return Profile(steps, _peak(get_num_threads()))


def _parts(
    compiler: Compiler, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], training: bool
) -> Iterator[tuple[str, Program, list[Any]]]:
    """Yield each program of a call with a table that it has run on."""
    arrays: list[Array] = []
    key = "profile", calls.signature((args, kwargs), arrays), training, get_num_threads()
    options = training, np.random.default_rng(0), None
    made: Any
    for _ in range(2):  # The first trace may be good for one call alone.
        compiler.allowance.refill()
        if training:
            made = calls.training(compiler, model, key, args, kwargs, arrays, options, True)
        else:
            made = calls.inference(compiler, model, key, args, kwargs, arrays)
    if isinstance(plan := made.plan, str):
        raise NotCompiled(plan)
    if not made.is_kept:
        raise NotCompiled("its code changes its own attributes, or other objects")
    if not training:
        plan.passes.refine()
    forward = plan.passes.forward
    table = forward.run(*arrays, *plan.interface.drawn(made, *options))
    yield "", forward.program, table
    if training:
        seeds = [np.ones_like(y) for y in forward.made(table)[: forward.own]]
        backward, table = plan.passes.backward(table, seeds)
        yield "backward: ", backward.program, table


def _times(functions: list[Callable[[], object]], seconds: float = _SECONDS) -> list[float]:
    """Return the median time of each function, when all are called in turn."""
    rounds: list[list[float]] = []
    clock, end = time.perf_counter, time.perf_counter() + seconds
    while len(rounds) < _FEWEST_ROUNDS or (clock() < end and len(rounds) < 1000):
        rounds.append(marks := [clock()])
        for function in functions:
            function()
            marks.append(clock())
    return [statistics.median(row[i + 1] - row[i] for row in rounds) for i in range(len(functions))]


@functools.cache
def _peak(threads: int) -> float:
    x, weight = np.ones((384 * threads, 256), np.float32), np.ones((256, 256), np.float32)
    product = Filter(weight, None, conv_options(0))
    (seconds,) = _times([lambda: product.forward(x)], _SECONDS / 10)
    return 2 * len(x) * weight.size / seconds
