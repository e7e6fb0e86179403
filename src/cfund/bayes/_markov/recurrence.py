"""Running ``state[t + 1] = step(state[t], input[t])`` without a Python call for each step.

The steps are cut into blocks that run side by side, each from a guess. A chain forgets where it
started, so a block that is run again from the true end of the one before soon rejoins its first
run, and stops there. Blocks are run again until each starts where the last one ended, so nothing
is assumed: a chain that never forgets ends up being run a block at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from cfund._checks import Array

_SHORTEST_BLOCK = 128  # A chain takes about this long to forget.
_CHECK_EVERY = 16  # Steps between looks at whether the runs have met.
_AGREEMENT = 1e-14
_CALL_CELLS = 200  # Numbers that take about as long as the NumPy calls around them.


def unroll(
    step: Callable[[Array, Array], Array], inputs: Array, starts: Array, first: Array, guess: Array
) -> Array:
    """Return the state before each step, as (state's size, steps).

    `inputs` is (input's size, steps), and `step` works on any number of such columns. `starts`
    marks the steps at which a sequence starts; they take the columns of `first` in turn.
    """
    steps = inputs.shape[1]
    length = min(steps, max(_SHORTEST_BLOCK, math.isqrt(steps)))
    count = -(-steps // length)

    def blocks(values: Array) -> Array:  # (length, size, count)
        padded = np.pad(values, [(0, 0), (0, count * length - steps)])
        return np.ascontiguousarray(padded.reshape(-1, count, length).transpose(2, 0, 1))

    inputs, restarts = blocks(inputs), blocks(starts.cumsum()[None] * starts)[:, 0]
    states = np.empty((length + 1, len(guess), count), guess.dtype)
    any_restart = (restarts.max(1) > 0).tolist()

    def run(state: Array, chosen: slice, again: bool) -> None:
        seen, kept = inputs[..., chosen], states[..., chosen]
        for t in range(length):
            if any_restart[t]:
                sequence = restarts[t, chosen]
                state = np.where(sequence, first[:, sequence - 1], state)
            if again and not t % _CHECK_EVERY and _agree(state, kept[t]).all():
                return
            kept[t] = state
            state = step(state, seen[t])
        kept[length] = state

    run(np.repeat(guess[:, None], count, 1), slice(None), again=False)
    # Rounds of all the blocks may cost half as much as taking each in turn, at 4 for each.
    budget = 2 * count
    while len(broken := _broken_joins(states, restarts)):
        low, high = broken[0], broken[-1] + 1
        budget -= 4 + (high - low) * len(guess) // _CALL_CELLS
        high = high if budget > 0 else low + 1
        run(states[length, :, low:high].copy(), slice(low + 1, high + 1), again=True)
    return states[:length].transpose(1, 2, 0).reshape(len(guess), -1)[:, :steps]


def _broken_joins(states: Array, restarts: Array) -> Array:
    """Return the blocks whose end is not where the next one starts."""
    joined = _agree(states[-1, :, :-1], states[0, :, 1:]) | (restarts[0, 1:] > 0)
    return np.flatnonzero(~joined)


def _agree(a: Array, b: Array) -> Array:
    """Return which columns are equal but for rounding."""
    with np.errstate(invalid="ignore"):
        close = np.abs(a - b) <= _AGREEMENT * (1 + np.minimum(np.abs(a), np.abs(b)))
    return np.asarray((close | (a == b)).all(0))
