"""Calling the loss and the metrics, and adding them up over a pass through the data."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.trees import leaves, leaves_like
from cfund.nn._differentiate import differentiate
from cfund.nn._losses import WeightedMean
from cfund.nn._module import Module
from cfund.nn._train.engine import Grads, Seeds, Tagged, Tree
from cfund.nn._train.metrics import Metric, is_built_in, is_mean
from cfund.nn._train.outputs import count_of
from cfund.nn._train.pairs import Pair, join_batches, padded_again, stack_rows, stack_windows


class Scoring:
    """A loss or a metric, and the form in which it takes outputs and targets."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_built_in = is_built_in(function)
        self.takes_padding = _requires_lengths(function)

    def bound(self, pair: Pair) -> tuple[Callable[[Tree, Tree], Any], Tree, Tree]:
        """Return a function of two arguments, and the output and the target to call it with."""
        if not self.takes_padding:
            return self.function, *pair.joined()
        output, target, lengths = pair.padded()
        return functools.partial(self.function, lengths=lengths), output, target

    def weight(self, pair: Pair, score: object) -> float:
        """Return what the `score` of `pair` counts for in a mean over batches."""
        size = len(leaves(pair.output)[0].array) if self.takes_padding else size_of(pair)
        return size * (score.share if isinstance(score, WeightedMean) else 1)


def size_of(pair: Pair) -> int:
    """Return the number of output values that there are to score."""
    if isinstance(pair.output, Tagged):
        return count_of(pair.output)
    return sum([count_of(part) for part in leaves(pair.output) if part.sample_axis == 0])


def _requires_lengths(function: Callable[..., Any]) -> bool:
    try:
        parameter = inspect.signature(function).parameters.get("lengths")
    except (TypeError, ValueError):  # A compiled function may have no signature.
        return False
    return parameter is not None and parameter.default is parameter.empty


class Objective(Scoring):
    """The loss. One that returns a number is differentiated, and any other gives its gradient."""

    def __init__(self, function: Callable[..., Any], model: Module) -> None:
        if not callable(function):
            raise TypeError(f"loss must be a function such as nn.cross_entropy, got {function!r}")
        super().__init__(function)
        self.model = model
        self._returns_number = False  # Learned from its first call, which is on plain arrays.

    def __call__(self, pair: Pair, needs_gradient: bool) -> tuple[Any, Seeds, Grads]:
        """Return the value and, if needed, the gradients of the outputs and of what else it reads.

        The latter are parameters of the model, as in a penalty on its weights.
        """
        if self.is_built_in and not (self.takes_padding or isinstance(pair.target, np.ndarray)):
            raise TypeError(
                "a built-in loss takes one array as y; for several targets, write a "
                "loss(output, target) that adds up their losses"
            )
        function, output, target = self.bound(pair)
        if not (needs_gradient and self._returns_number):
            value = function(output, target)
            self._returns_number = not (isinstance(value, tuple) and len(value) == 2)
            if not self._returns_number:
                value, gradient = value
            if not isinstance(value, float) and as_array(value, "the loss").ndim:
                raise TypeError("loss must return one number, or a pair of it and its gradient")
        if not needs_gradient:
            return value, (), {}
        grads: Grads = {}
        if self._returns_number:
            parameters = self.model.parameters()
            _check_held(self.function, parameters)
            value, gradient, grads = differentiate(function, output, (target,), {}, parameters)
        seeds = _seeds(output, gradient)
        if self.takes_padding:
            return value, seeds, grads
        return value, list(map(padded_again, seeds, leaves(pair.output))), grads


def _check_held(loss: object, parameters: Mapping[str, Array]) -> None:
    """Refuse a loss that is a module, if it has a parameter that is not among the model's."""
    if isinstance(loss, Module):
        held = set(map(id, parameters.values()))
        if lost := [name for name, array in loss.parameters().items() if id(array) not in held]:
            raise ValueError(
                f"the loss has a parameter, {lost[0]}, that would not be trained; keep the loss "
                "in an attribute of the model, or freeze it"
            )


def _seeds(output: Tree, gradient: Tree) -> Seeds:
    """Check the gradient that a loss has given. None may stand for that of some of the outputs."""
    name = "the gradient of the loss"
    if isinstance(output, np.ndarray) or gradient is None:
        return [_checked(gradient, output, name)]
    pairs = zip(leaves_like(output, gradient, name), leaves(output), strict=True)
    return [None if seed is None else _checked(seed, array, name) for seed, array in pairs]


def _checked(gradient: Any, output: Any, name: str) -> Array:
    array = as_array(gradient, name)
    if array.shape != (shape := getattr(output, "shape", ())):
        raise ValueError(f"loss must return a gradient of shape {shape}, got {array.shape}")
    return array


class Tally:
    """The scores of one pass. Means are summed as it goes; other metrics get it whole."""

    def __init__(self, loss: Objective, metrics: Mapping[str, Scoring]) -> None:
        self.loss, self.metrics = loss, metrics
        self._means = {name: m for name, m in metrics.items() if is_mean(m.function)}
        self._sums = dict.fromkeys(["loss", *self._means], 0.0)
        self._weights = self._sums.copy()
        self._windows: list[Pair] = []  # Of the present batch.
        self._batches: list[Pair] = []

    def add(self, pair: Pair, needs_gradient: bool = False) -> tuple[float, Seeds, Grads]:
        """Score one batch or window, and return its loss and the gradients of that."""
        if len(self._means) < len(self.metrics):
            self._windows.append(copy.deepcopy(pair))  # A view would keep a larger array alive.
        value, seeds, grads = self.loss(pair, needs_gradient)
        self._count("loss", float(value), self.loss.weight(pair, value))
        for name, metric in self._means.items():
            part = pair.first() if metric.is_built_in else pair
            function, output, target = metric.bound(part)
            score = _one_number(function(output, target), name)
            if not math.isnan(score):  # It is undefined, as for labels that are all ignored.
                self._count(name, float(score), metric.weight(part, score))
        return float(value), seeds, grads

    def _count(self, name: str, score: float, weight: float) -> None:
        self._sums[name] += score * weight
        self._weights[name] += weight

    def end_batch(self) -> None:
        """Note that the next pair has other records."""
        if self._windows:
            self._batches.append(stack_windows(self._windows))
            self._windows = []

    def result(self, prefix: str = "") -> dict[str, float]:
        """Return each score."""
        return {prefix + name: self._score(name) for name in ("loss", *self.metrics)}

    def _score(self, name: str) -> float:
        if name in self._sums:
            return self._sums[name] / self._weights[name] if self._weights[name] else math.nan
        if not self._batches:
            return math.nan
        metric = self.metrics[name]
        batches = [pair.first() if metric.is_built_in else pair for pair in self._batches]
        function: Metric = metric.function
        if metric.takes_padding:
            function, output, target = metric.bound(stack_rows(batches))
        else:
            output, target = join_batches(batches)
        return float(_one_number(function(output, target), name))


def _one_number(score: Any, name: str) -> Any:
    if as_array(score, f"the metric {name}").ndim:
        raise TypeError(f"the metric {name} must return one number, got {score!r}")
    return score
