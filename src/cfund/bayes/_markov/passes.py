"""The forward, backward and best-path passes, on logarithms of shape (states, steps).

Several sequences are laid end to end, and `starts` marks the first step of each. Every step is
shifted so that its largest logarithm is 0, so precision does not fall as a sequence grows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import numpy as np

from cfund._checks import Array
from cfund.bayes._errors import ImpossibleEvidenceError
from cfund.bayes._logspace import log, log_sum, peak
from cfund.bayes._markov.recurrence import unroll

_SMALL = 1e-280  # A sum below this may have lost terms to underflow, and is redone on logarithms.
_FEW_TERMS = 400  # Up to here, one slow call on logarithms beats several fast ones.
_BLOCK_CELLS = 1 << 18


def propagator(transition: Array) -> Callable[[Array], Array]:
    """Return the function log Σ_i exp(logs[i]) transition[i, j], of columns whose largest is 0."""
    moves = log(transition)

    def propagate(logs: Array) -> Array:
        if logs.size * len(logs) <= _FEW_TERMS:
            result: Array = np.logaddexp.reduce(logs[:, None] + moves[..., None])
            return result
        sums = transition.T @ np.exp(logs)
        if sums.min() >= _SMALL:
            return np.asarray(np.log(sums))
        # With no way in from a possible state, a sum is a true zero.
        states, columns = np.nonzero((sums < _SMALL) & (transition.T @ (logs > -np.inf) > 0))
        result = log(sums)
        result[states, columns] = log_sum(logs[:, columns] + moves[:, states], 0)
        return result

    return propagate


class Passes:
    """One chain on given log likelihoods. Each pass is run when it is first needed."""

    def __init__(self, log_initial: Array, transition: Array, logs: Array, starts: Array) -> None:
        self._log_initial, self._transition, self._starts = log_initial, transition, starts
        self._common = peak(logs, 0)  # Or a huge log likelihood would round off the belief.
        self._logs = logs - self._common
        self._ends = np.roll(starts, -1)

    def log_likelihood(self) -> float:
        """Return log P(all the observations)."""
        forward = self._forward
        if (scales := forward.max(0)).min() == -np.inf:
            return -np.inf
        scales[self._ends] = log_sum(forward[:, self._ends], 0)
        return float(scales.sum() + self._common.sum())

    def filtered(self) -> Array:
        """Return P(state | the observations so far)."""
        return _normalised(self._possible(self._forward))

    def smoothed(self) -> Array:
        """Return P(state | all the observations)."""
        return _normalised(self._possible(self._forward) + self._backward)

    def transitions(self) -> Array:
        """Return the expected number of moves from each state to each."""
        before = self._possible(self._forward)[:, ~self._ends]
        after = (self._backward + self._logs)[:, ~self._starts]
        before, after = before - peak(before, 0), after - peak(after, 0)
        left, right = np.exp(before), np.exp(after)
        totals = (left * (self._transition @ right)).sum(0)
        faint = np.flatnonzero(totals < _SMALL)
        totals[faint] = np.inf
        counts: Array = self._transition * ((left / totals) @ right.T)
        size = max(1, _BLOCK_CELLS // counts.size)
        for start in range(0, len(faint), size):
            steps = faint[start : start + size]
            pairs = before[:, None, steps] + log(self._transition)[..., None] + after[:, steps]
            counts += np.exp(pairs - log_sum(pairs, (0, 1))).sum(2)
        return counts

    def best_path(self) -> Array:
        """Return the most probable sequence of states, by Viterbi's method."""
        moves = log(self._transition)

        def best_way_in(logs: Array) -> Array:
            if logs.shape[1] <= (size := max(1, _BLOCK_CELLS // moves.size)):
                return np.asarray((logs[:, None] + moves[..., None]).max(0))
            parts = [logs[:, start : start + size] for start in range(0, logs.shape[1], size)]
            return np.concatenate(list(map(best_way_in, parts)), axis=1)

        def step_back(state: Array, earlier: Array) -> Array:
            return np.asarray((earlier + moves[:, state[0]]).argmax(0, keepdims=True))

        best = self._before(best_way_in, self._logs, self._starts, self._log_initial) + self._logs
        best, ends = self._possible(best)[:, ::-1], self._ends[::-1]
        last = best[:, ends].argmax(0, keepdims=True)
        return unroll(step_back, np.roll(best, -1, 1), ends, last, np.zeros(1, np.intp))[0, ::-1]

    @cached_property
    def _forward(self) -> Array:
        """Return log P(state, the observations so far), less the largest of each step before."""
        advance = propagator(self._transition)
        return np.asarray(
            self._before(advance, self._logs, self._starts, self._log_initial) + self._logs
        )

    @cached_property
    def _backward(self) -> Array:
        """Return log P(the later observations | state), up to a constant for each step."""
        retreat = propagator(self._transition.T)
        certain = np.zeros(len(self._logs))
        return self._before(retreat, self._logs[:, ::-1], self._ends[::-1], certain)[:, ::-1]

    @staticmethod
    def _before(move: Callable[[Array], Array], logs: Array, starts: Array, first: Array) -> Array:
        """Return the log weights just before each step's observation."""

        def step(state: Array, observed: Array) -> Array:
            state = state + observed
            state -= peak(state, 0)
            return move(state)

        firsts = np.broadcast_to(first[:, None], (len(first), int(starts.sum())))
        return unroll(step, logs, starts, firsts, np.zeros(len(first)))

    def _possible(self, logs: Array) -> Array:
        if len(ruled_out := np.flatnonzero(logs.max(0) == -np.inf)):
            begun = np.flatnonzero(self._starts[: ruled_out[0] + 1])
            which = f" of sequence {len(begun) - 1}" if self._starts.sum() > 1 else ""
            raise ImpossibleEvidenceError(
                f"the evidence is impossible: no state that the chain can be in allows step "
                f"{ruled_out[0] - begun[-1]}{which} (from 0)"
            )
        return logs


def _normalised(logs: Array) -> Array:
    weights = np.exp(logs - logs.max(0))
    return np.asarray(weights / weights.sum(0))
