"""Calls with huge sizes, in a process that the system ends if they take much CPU time."""

import contextlib
import itertools
import resource
from pathlib import Path

import numpy as np
import pytest

import cfund
from cfund import nn
from tests.nn.odd_calls import (
    FUNCTIONS,
    LANGUAGE_MODEL,
    LAYERS,
    RECURRENT,
    SEQUENCE_FUNCTIONS,
    arguments_of,
    ones,
    use,
    use_recurrent,
)

HUGE = [2**31 - 1, 2**32, 2**40, 2**52, 2**62 - 1]
SPARE_BYTES = 200 << 20
CPU_SECONDS = 8


def attempt(function, **arguments):
    print(function, {k: v for k, v in arguments.items() if isinstance(v, int)}, flush=True)
    with contextlib.suppress(MemoryError, ValueError, TypeError):
        function(**arguments)


def huge_options(function):
    """Yield each option alone, and those that can cancel out in pairs."""
    names = arguments_of(function)
    spacings = [name for name in names if name in ("stride", "padding", "dilation")]
    for chosen in [*itertools.combinations(names, 1), *itertools.combinations(spacings, 2)]:
        for size in HUGE:
            yield dict.fromkeys(chosen, size)


def huge_views(array, axes):
    """Yield broadcast arrays, which are huge and take no memory."""
    for axis, size in itertools.product(axes, (2**30, 2**40)):
        shape = list(array.shape)
        shape[axis] = size
        yield np.broadcast_to(array.flat[0], shape)


def attempt_layer(run, kind, good, given, axes):
    for options in huge_options(kind):
        attempt(lambda kind, **o: run(kind(**o), given), kind=kind, **good | options)
    for view in huge_views(given, axes):
        attempt(run, layer=kind(**good), x=view)


def main():
    x, w = ones(2, 2, 4, 4), ones(2, 2, 2, 2)
    cfund.conv(ones(8, 32, 30, 30), ones(32, 32, 3, 3))  # The threads get their stacks.
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)

    for function, good in FUNCTIONS + SEQUENCE_FUNCTIONS:
        for options in huge_options(function):
            attempt(function, **good | options)
    for kind, good, given in LAYERS:
        attempt_layer(use, kind, good, given, (0, -1))
    for kind, good, given in RECURRENT:
        attempt_layer(use_recurrent, kind, good, given, (0, 1))
        for view in huge_views(given, (0, 1)):
            attempt(kind(**good), x=view)
    for function, good in SEQUENCE_FUNCTIONS:
        name = arguments_of(function)[1]
        for view in huge_views(good[name], (0, 1)):
            attempt(function, **good | {name: view})

    for call in (
        lambda: cfund.conv(x, w, padding=10_000),
        lambda: cfund.conv_transpose(x, w, stride=10_000),
        lambda: nn.Upsample(scale_factor=10_000)(x),
        lambda: nn.Linear(10**5, 10**5),
        lambda: nn.LSTM(1, 1, num_layers=2**31),
        lambda: nn.generate(LANGUAGE_MODEL, [0], 2**40),
    ):
        with pytest.raises(MemoryError):
            call()
    assert nn.generate(LANGUAGE_MODEL, np.ones((0, 1), int), 2**40).size == 0
    assert (cfund.conv(x, w) == 8).all()
    assert (cfund.conv(x, w, stride=2**40) == 8).all()


if __name__ == "__main__":
    main()
