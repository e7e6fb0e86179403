"""Models of sequences of tokens as probability distributions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import FLOAT64, Array, Seed, as_array, generator, integer, real
from cfund._plotting import axes
from cfund._time.steps import check_lengths
from cfund.nn._layers.activations import Softmax
from cfund.nn._layers.sequential import Sequential
from cfund.nn._module import Module
from cfund.nn._stream import Stream
from cfund.nn._train.engine import check_model, check_time_first_layers

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

# The tokens that are scored at a time, which bounds the memory that their logits take.
_TOKENS_A_CHUNK = 8192


@dataclass(frozen=True, eq=False)
class SequenceLogProb:
    """The result of `sequence_log_prob`, in nats. For one sequence, `float` gives its total.

    Attributes
    ----------
    per_step : array
        ``log p(x[t + 1] | x[: t + 1])`` along the last axis, and 0 in the padding.
    count : int
        The number of tokens that were predicted.
    """

    per_step: Array
    count: int

    @property
    def total(self) -> Any:
        """The log-probability of each sequence given its first token: the sum of `per_step`."""
        return self.per_step.sum(axis=-1)

    @property
    def perplexity(self) -> float:
        """The number of equally likely tokens that would be as hard to predict."""
        with np.errstate(all="ignore"):
            return float(np.exp(-self.per_step.sum() / self.count))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the log-probability of each token, with a line for each sequence."""
        ax = axes(ax)
        ax.plot(np.arange(1, self.per_step.shape[-1] + 1), self.per_step.T, drawstyle="steps-mid")
        ax.set(xlabel="Position of the token", ylabel="Log-probability given those before")
        return ax

    def __float__(self) -> float:
        if self.per_step.ndim > 1:
            raise TypeError("a batch has one total for each sequence: use .total")
        return float(self.total)

    def __repr__(self) -> str:
        total = np.array2string(np.asarray(self.total), precision=4, threshold=8)
        return (
            f"SequenceLogProb(total={total}, over {self.count} tokens; "
            f"perplexity={self.perplexity:.4g})"
        )


def _check_tokens(tokens: ArrayLike, name: str) -> Array:
    array = as_array(tokens, name)
    if array.size:  # An empty list counts as floats.
        as_array(array, name, "iu")
    if array.ndim not in (1, 2) or array.shape[-1] == 0:
        raise ValueError(
            f"{name} must have shape (steps,) or (batch, steps) with at least one step, "
            f"got {array.shape}"
        )
    return array.astype(np.intp)


def _token_stream(model: Module) -> Stream:
    check_model(model)
    check_time_first_layers(model, (np.zeros((1, 2), np.intp),), None)
    last = model
    while type(last) is Sequential and len(last):
        last = last[-1]
    if type(last) is Softmax:
        raise ValueError("model must give logits, not probabilities; leave out its last Softmax")
    return Stream(model)


def _logits(stream: Stream, tokens: Array) -> Array:
    output = stream(tokens)
    logits = as_array(output[0] if isinstance(output, tuple) else output, "the model's output")
    if logits.shape[:-1] != tokens.shape:
        raise ValueError(
            f"the model must turn tokens of shape {tokens.shape} into logits of shape "
            f"({len(tokens)}, {tokens.shape[1]}, vocabulary), got {logits.shape}"
        )
    return logits.astype(FLOAT64)


def sequence_log_prob(
    model: Module, tokens: ArrayLike, lengths: ArrayLike | None = None
) -> SequenceLogProb:
    """Score sequences by the chain rule: ``log p(x) = sum of log p(x[t + 1] | x[: t + 1])``.

    The first token is given, not scored; begin with a start token to score them all.

    Parameters
    ----------
    model : Module
        Turns tokens of (batch, steps) into logits of (batch, steps, vocabulary) for the next
        token. It must be able to `Stream`, since a model that looks ahead defines no distribution.
    tokens : array of int
        (steps,) or (batch, steps).
    lengths : array of int, optional
        The number of tokens in each sequence of a padded batch.

    Examples
    --------
    >>> from cfund import nn
    >>> coin = nn.Embedding(2, 2)
    >>> coin.weight = np.log([[0.9, 0.1], [0.5, 0.5]])  # Row i: what follows token i.
    >>> np.exp(sequence_log_prob(coin, [0, 0, 1, 0]).per_step).round(3)
    array([0.9, 0.1, 0.5])
    """
    stream, given = _token_stream(model), _check_tokens(tokens, "tokens")
    batch = np.atleast_2d(given)
    size, steps = batch.shape
    counted = np.ones(batch.shape, bool)
    if lengths is not None:
        counted = np.arange(steps) < check_lengths(lengths, size, steps)[:, None]
        batch = np.where(counted, batch, 0)
    per_step = np.zeros((size, steps - 1))
    chunk = max(_TOKENS_A_CHUNK // max(size, 1), 1)
    # The first token goes alone: a model that waits for later ones has no logits for it.
    starts = [0, *range(1, steps - 1, chunk)] if size and steps > 1 else []
    for part in map(slice, starts, [*starts[1:], steps - 1]):
        logits, targets = _logits(stream, batch[:, part]), batch[:, 1:][:, part]
        if targets.min() < 0 or targets.max() >= logits.shape[-1]:
            raise ValueError(
                f"tokens must be from 0 to {logits.shape[-1] - 1}, "
                f"got {targets.min()} to {targets.max()}"
            )
        logits -= logits.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
        per_step[:, part] = chosen - np.log(np.exp(logits).sum(axis=-1))
    per_step[~counted[:, 1:]] = 0
    return SequenceLogProb(per_step if given.ndim == 2 else per_step[0], int(counted[:, 1:].sum()))


def generate(
    model: Module, prefix: ArrayLike, steps: int, temperature: float = 1.0, *, rng: Seed = None
) -> Array:
    """Sample the tokens that follow `prefix`, each from ``softmax(logits / temperature)``.

    Parameters
    ----------
    model : Module
        As for `sequence_log_prob`. Its state is carried along, so each token costs one step.
    prefix : array of int
        (steps,) or (batch, steps), with at least one step.
    steps : int
        The number of tokens to add.
    temperature : float
        Below 1 favours likely tokens, and 0 always takes the likeliest.
    rng : int or numpy.random.Generator, optional

    Returns
    -------
    array of int
        The new tokens alone: (steps,) or (batch, steps).

    Examples
    --------
    >>> from cfund import nn
    >>> cycle = nn.Embedding(3, 3)
    >>> cycle.weight = np.roll(np.eye(3), 1, axis=1)
    >>> generate(cycle, [0], 5, temperature=0)
    array([1, 2, 0, 1, 2])
    """
    stream, given = _token_stream(model), _check_tokens(prefix, "prefix")
    temperature, source = real(temperature, "temperature", 0), generator(rng)
    latest = np.atleast_2d(given)
    tokens = np.empty((len(latest), integer(steps, "steps", 0)), np.intp)
    for step in range(tokens.shape[1] if len(tokens) else 0):
        logits = _logits(stream, latest)[:, -1]
        if not np.isfinite(logits.max(axis=-1)).all():
            raise ValueError(f"the model's logits for new token {step} are not finite")
        if temperature:  # With Gumbel noise added, the largest is a draw from the softmax.
            noise = min(temperature, 1) * source.gumbel(size=logits.shape)
            logits = logits / max(temperature, 1) + noise  # Neither term can overflow.
        latest = tokens[:, step : step + 1] = logits.argmax(axis=-1, keepdims=True)
    return tokens if given.ndim == 2 else tokens[0]
