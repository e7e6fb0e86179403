"""Bayes' rule for a hidden state that changes from step to step."""

from __future__ import annotations

import bisect
import copy
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from narwhals.dependencies import is_into_dataframe

from cfund._checks import Array, Seed, as_array, generator, integer, listing, one_of, real
from cfund._tables import Column, Table
from cfund.bayes import _plots
from cfund.bayes._arguments import in_order, is_keyed, one_or_several
from cfund.bayes._belief import Belief, belief_from_logs, belief_from_weights
from cfund.bayes._export import columns, label_array
from cfund.bayes._logspace import log
from cfund.bayes._markov.emissions import (
    Emission,
    posterior_rows,
    probability_rows,
    read_emission,
)
from cfund.bayes._markov.passes import Passes, propagator

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PARTS = ("initial", "transition", "emission")
_ROWS = (list, tuple, np.ndarray)
_TOLERANCE = 1e-8  # A fit ends when the log likelihood moves less than this for each step.
_MOST_ITERATIONS = 1000


class HiddenMarkov:
    """A state that moves at random and is seen only through noisy observations. It is immutable.

    The methods that read a sequence take one of three things. `observations` is a column, in which
    a missing cell is a step with nothing seen. `likelihood` is P(observation | state), from any
    model, of shape (steps, states) or as a column for each state. `log_likelihood` is its log.

    Parameters
    ----------
    initial : Belief or mapping
        The state at the first step, before its observation. Its keys are the states, in order.
    transition : array_like or mapping
        P(next state | state): a row for each state, or ``{state: {next state: probability}}``.
    emission : array_like or mapping, optional
        P(observation | state): ``{state: {symbol: probability}}``, a row for each state over the
        symbols 0, 1, ..., or ``{state: frozen scipy.stats distribution}``.

    Examples
    --------
    >>> chain = HiddenMarkov(
    ...     {"rain": 0.5, "dry": 0.5},
    ...     [[0.7, 0.3], [0.3, 0.7]],
    ...     {"rain": {"umbrella": 0.9, "none": 0.1}, "dry": {"umbrella": 0.2, "none": 0.8}},
    ... )
    >>> chain.filter(["umbrella", "umbrella"])[:, 0].round(3)
    array([0.818, 0.883])
    >>> chain.most_probable(["umbrella", None, "none", "none"]).tolist()
    ['rain', 'rain', 'dry', 'dry']
    """

    def __init__(self, initial: Any, transition: Any, emission: Any = None) -> None:
        if not is_keyed(initial):
            given = as_array(initial, "initial")
            if given.ndim != 1:
                raise TypeError(f"initial must map states to probabilities, got {initial!r}")
            initial = dict(enumerate(given.tolist()))
        self._initial = initial if isinstance(initial, Belief) else Belief(initial)
        self._states = tuple(self._initial)
        self._transition = probability_rows(transition, self._states, self._states, "transition")
        self._emission = None if emission is None else read_emission(emission, self._states)

    @property
    def states(self) -> tuple[Any, ...]:
        """The hidden states, in the order of every result's columns."""
        return self._states

    @property
    def initial(self) -> Belief:
        """The state at the first step, before its observation."""
        return self._initial

    @property
    def transition(self) -> Array:
        """A copy of P(next state | state), with a row for each state."""
        return self._transition.copy()

    @property
    def emission(self) -> dict[Any, Any] | None:
        """Each state's `Belief` over the symbols, or its SciPy distribution."""
        if self._emission is None:
            return None
        return dict(zip(self._states, self._emission.each(), strict=True))

    def filter(
        self, observations: Any = None, *, likelihood: Any = None, log_likelihood: Any = None
    ) -> Array:
        """Return P(state | the observations up to that step), of shape (steps, states)."""
        passes = self._passes(self._logs(observations, likelihood, log_likelihood))
        return np.ascontiguousarray(passes.filtered().T)

    def smooth(
        self, observations: Any = None, *, likelihood: Any = None, log_likelihood: Any = None
    ) -> Array:
        """Return P(state | all the observations), of shape (steps, states)."""
        passes = self._passes(self._logs(observations, likelihood, log_likelihood))
        return np.ascontiguousarray(passes.smoothed().T)

    def most_probable(
        self, observations: Any = None, *, likelihood: Any = None, log_likelihood: Any = None
    ) -> Array:
        """Return the most probable whole path, as each step's state; one of them, in a tie."""
        passes = self._passes(self._logs(observations, likelihood, log_likelihood))
        return label_array(self._states).take(passes.best_path())

    def log_likelihood(
        self, observations: Any = None, *, likelihood: Any = None, log_likelihood: Any = None
    ) -> float:
        """Return log P(the whole sequence), which is -inf only if it is impossible."""
        return self._passes(self._logs(observations, likelihood, log_likelihood)).log_likelihood()

    def step(
        self,
        belief: Belief | None,
        observation: Any = None,
        *,
        likelihood: Any = None,
        log_likelihood: Any = None,
    ) -> Belief:
        """Return the belief one step after `belief`, given that step's observation, if any.

        This is `filter`, a step at a time. Pass None as `belief` for the first step. The result's
        `log_evidence` is the log likelihood of the sequence so far. `likelihood` and
        `log_likelihood` are a number for each state, in order or as in `Belief.update`.
        """
        if belief is None:  # Whatever evidence led to `initial` is no part of this sequence.
            prior = belief_from_logs(self._states, self._log_weights(self._initial))
        else:
            prior = self.predict(belief)
        if likelihood is None and log_likelihood is None:
            if observation is None:
                return prior
            logs = self._logs([observation], None, None)[:, 0].tolist()
            log_likelihood = dict(zip(self._states, logs, strict=True))
        elif observation is not None:
            raise TypeError("pass one of observation, likelihood and log_likelihood")
        elif isinstance(likelihood, _ROWS) or isinstance(log_likelihood, _ROWS):
            name, row = _the_one(likelihood=likelihood, log_likelihood=log_likelihood)
            logs = self._given_logs([row], name)[:, 0].tolist()
            likelihood, log_likelihood = None, dict(zip(self._states, logs, strict=True))
        return prior.update(likelihood, log_likelihood=log_likelihood)

    def predict(self, belief: Belief, steps: int = 1) -> Belief:
        """Return the belief `steps` steps after `belief`, with nothing more observed."""
        if not isinstance(belief, Belief):
            raise TypeError(f"belief must be a Belief about the states, got {belief!r}")
        logs = self._log_weights(belief)[:, None]
        # A power of the matrix is taken by squaring, with its rows kept summing to 1.
        moves, left = self._transition, integer(steps, "steps", 0)
        while left:
            if left & 1:
                logs = propagator(moves)(logs - (top := logs.max())) + top
            if left := left >> 1:
                moves = moves @ moves
                moves /= moves.sum(1, keepdims=True)
        return belief_from_logs(self._states, logs[:, 0], belief.log_evidence)

    def fit(
        self,
        sequences: Any = None,
        *,
        likelihood: Any = None,
        log_likelihood: Any = None,
        fixed: str | Collection[str] = (),
        prior_rows: float = 1.0,
        iterations: int | None = None,
    ) -> HiddenMarkov:
        """Return the chain that expectation-maximisation (Baum-Welch) reaches from this one.

        It finds a local optimum, so start from a sensible guess. A probability of 0 stays 0.

        Parameters
        ----------
        sequences : column, or list of columns
            One sequence of observations, or several of any lengths.
        likelihood, log_likelihood : array_like, or list of them
            In place of `sequences`, to fit only `initial` and `transition`.
        fixed : names
            Any of "initial", "transition" and "emission", to keep as they are.
        prior_rows : float
            The number of steps that each row of this chain is worth, so that what was not seen
            stays possible. 0 gives the maximum likelihood.
        iterations : int, optional
            Run exactly this many, rather than until the log likelihood settles.
        """
        kept = {one_of(part, "fixed", _PARTS) for part in one_or_several(fixed)}
        prior_rows = real(prior_rows, "prior_rows", 0, 1e100)
        most = _MOST_ITERATIONS if iterations is None else integer(iterations, "iterations", 0)
        name, given = _the_one(
            sequences=sequences, likelihood=likelihood, log_likelihood=log_likelihood
        )
        if name == "sequences":
            emission = self._needed_emission()
            parts = [emission.read(_sequence(part, name)) for part in _split(given, 1)]
            observed = np.concatenate(parts)
            logs = emission.log_likelihoods(observed)
            if (
                "emission" not in kept
                and len(logs) > 1
                and len({str(p) for p in emission.parameters()}) == 1
            ):
                raise ValueError(
                    "every state has the same emission, so fit cannot tell them apart; start from "
                    "a guess in which they differ"
                )
        else:
            kept.add("emission")
            parts = [self._given_logs(part, name).T for part in _split(given, 2)]
            logs = np.concatenate(parts).T
        starts = np.concatenate([np.arange(len(part)) == 0 for part in parts])
        if len(parts) > 1 and starts.all() and "transition" not in kept:
            raise ValueError(
                f"each of the {len(parts):,} sequences has one step, so they show no transition; "
                'pass one sequence as a flat list, or fixed="transition"'
            )

        chain, previous = copy.copy(self), -np.inf
        for _ in range(most):
            passes = chain._passes(logs, starts)
            shares, score = passes.smoothed(), passes.log_likelihood()
            if iterations is None and abs(score - previous) <= _TOLERANCE * len(starts):
                return chain
            previous = score
            if "initial" not in kept:
                start = np.array(list(self._initial.values()))
                first = posterior_rows(shares[:, starts].sum(1), start, prior_rows)
                chain._initial = belief_from_weights(self._states, first)
            if "transition" not in kept:
                chain._transition = posterior_rows(
                    passes.transitions(), self._transition, prior_rows
                )
            if "emission" not in kept:
                chain._emission = emission.refit(observed, shares, prior_rows)
                logs = chain._emission.log_likelihoods(observed)
        if iterations is None:
            warnings.warn(
                f"the fit was still moving after {most} iterations; fit the result to go on",
                stacklevel=2,
            )
        return chain

    def sample(self, steps: int, *, rng: Seed = None) -> dict[str, Array]:
        """Return one run, as the column ``state`` and, with an emission, ``observation``."""
        random = generator(rng)
        points = random.random(integer(steps, "steps", 0)).tolist()
        edges = np.vstack([self._transition, list(self._initial.values())]).cumsum(1)
        rows, state = (edges / edges[:, -1:]).tolist(), -1
        path = np.array([state := bisect.bisect(rows[state], point) for point in points], np.intp)
        drawn = {"state": label_array(self._states).take(path)}
        if self._emission is not None:
            drawn["observation"] = self._emission.draw(path, random)
        return drawn

    def to_dict(self) -> dict[str, list[Any]]:
        """Return every parameter: the columns ``part``, ``state``, ``outcome`` and ``value``."""
        parts: dict[str, Any] = {
            "initial": [{"": p} for p in self._initial.values()],
            "transition": [
                dict(zip(self._states, row, strict=True)) for row in self._transition.tolist()
            ],
        }
        if self._emission is not None:
            parts["emission"] = self._emission.parameters()
        return columns(
            {"part": part, "state": state, "outcome": str(outcome), "value": value}
            for part, rows in parts.items()
            for state, row in zip(self._states, rows, strict=True)
            for outcome, value in row.items()
        )

    def plot(
        self,
        observations: Any = None,
        ax: Axes | None = None,
        *,
        likelihood: Any = None,
        log_likelihood: Any = None,
    ) -> Axes:
        """Draw each state's smoothed probability through time, under the most probable path."""
        passes = self._passes(self._logs(observations, likelihood, log_likelihood))
        return _plots.states_through_time(passes.smoothed(), passes.best_path(), self._states, ax)

    def _passes(self, logs: Array, starts: Array | None = None) -> Passes:
        starts = np.arange(logs.shape[1]) == 0 if starts is None else starts
        return Passes(self._log_weights(self._initial), self._transition, logs, starts)

    def _log_weights(self, belief: Belief) -> Array:
        return np.array(in_order(belief.log_probabilities, self._states, "belief"))

    def _needed_emission(self) -> Emission:
        if self._emission is None:
            raise ValueError("this chain has no emission, so pass likelihood= for the observations")
        return self._emission

    def _logs(self, observations: Any, likelihood: Any, log_likelihood: Any) -> Array:
        """Return log P(observation | state), of shape (states, steps)."""
        name, given = _the_one(
            observations=observations, likelihood=likelihood, log_likelihood=log_likelihood
        )
        if name != "observations":
            return self._given_logs(given, name)
        emission = self._needed_emission()
        return emission.log_likelihoods(emission.read(_sequence(given, name)))

    def _given_logs(self, given: Any, name: str) -> Array:
        if isinstance(given, Mapping) or is_into_dataframe(given):
            table = Table(given, name)
            by_name = {key: table[key].numbers() for key in table.names}
            given = np.transpose(in_order(by_name, self._states, name))
        values = as_array(given, name)
        if values.shape[1:] != (len(self._states),) or not len(values):
            raise ValueError(
                f"{name} must have shape (steps, {len(self._states)}), with a step or more and a "
                f"column for each of {listing(self._states)}; got {values.shape}"
            )
        values = values.T.astype(np.float64, order="C")
        lowest = 0 if name == "likelihood" else -np.inf
        if not (valid := (values >= lowest) & (values < np.inf)).all():
            step = int(valid.all(0).argmin())
            raise ValueError(
                f"{name} must be at least {lowest} and below inf, got "
                f"{listing(values[:, step].tolist())} at step {step}"
            )
        return log(values) if name == "likelihood" else values

    def __repr__(self) -> str:
        return f"<HiddenMarkov of {len(self._states)} states: {listing(self._states, 8)}>"


def _the_one(**arguments: Any) -> tuple[str, Any]:
    if len(given := [item for item in arguments.items() if item[1] is not None]) != 1:
        raise TypeError(f"pass one of {', '.join(arguments)}")
    return given[0]


def _sequence(values: Any, name: str) -> Column:
    if isinstance(values, np.ndarray) and values.shape[1:] == (1,):
        values = values[:, 0]
    if not len(column := Column(list(values) if isinstance(values, str) else values, name)):
        raise ValueError(f"{name} must have at least one step")
    return column


def _split(given: Any, axes: int) -> Sequence[Any]:
    """Return a list of sequences that have `axes` axes, from such a list or from one of them."""
    if isinstance(given, np.ndarray):
        return (
            list(given)
            if given.ndim > axes and given.shape[axes:] != (1,) and len(given)
            else [given]
        )
    if not isinstance(given, (list, tuple)) or not given:
        return [given]
    inner = given[0]
    if axes == 2 and isinstance(inner, (list, tuple, np.ndarray)) and np.iterable(inner):
        inner = next(iter(inner), None)
    return given if np.iterable(inner) and not isinstance(inner, str) else [given]
