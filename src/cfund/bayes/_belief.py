"""Bayes' rule over a finite set of hypotheses."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from cfund._checks import Array, listing, real
from cfund._labels import find
from cfund.bayes import _plots
from cfund.bayes._arguments import as_mapping, in_order
from cfund.bayes._errors import ImpossibleEvidenceError
from cfund.bayes._export import columns, label_column
from cfund.bayes._logspace import exp, log

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Likelihood: TypeAlias = Mapping[Any, float] | Callable[[Any], float]

SUM_TOLERANCE = 1.001e-3  # Three thirds typed as 0.333 pass.
_SHOWN = 12


class Belief(Mapping[Any, float]):
    """An immutable mapping from hypotheses to their probabilities.

    Updates work on logarithms, so a hypothesis whose probability is too small for a float can
    still recover.

    Parameters
    ----------
    probabilities : mapping
        They must sum to 1, within 0.001. See `from_weights` for other scales.

    Examples
    --------
    >>> belief = Belief({"ill": 0.1, "well": 0.9}).update({"ill": 0.99, "well": 0.01})
    >>> belief
    Belief({'ill': 0.916667, 'well': 0.0833333})
    >>> round(belief.evidence, 3)
    0.108
    """

    __slots__ = ("_log_evidence", "_log_likelihood", "_logs", "_prior", "_probabilities")

    def __init__(self, probabilities: Mapping[Any, float]) -> None:
        given = masses(probabilities, "probabilities")
        if abs((total := sum(given.values())) - 1) > SUM_TOLERANCE:
            raise ValueError(
                f"probabilities must sum to 1, got {total:.6g}; Belief.from_weights rescales them"
            )
        values = _array(given) / total
        self._set(given, values, log(values), 0.0)

    def _set(self, keys: Iterable[Any], values: Array, logs: Array, log_evidence: float) -> Belief:
        self._probabilities: dict[Any, float] = dict(zip(keys, values.tolist(), strict=True))
        self._logs, self._log_evidence = logs, log_evidence
        self._prior: tuple[Array, float] | None = None
        self._log_likelihood: Array | None = None
        return self

    @classmethod
    def from_weights(cls, weights: Mapping[Any, float]) -> Belief:
        """Return the belief that is proportional to `weights`, such as counts or odds."""
        given = masses(weights, "weights")
        return belief_from_weights(given, _array(given))

    @classmethod
    def uniform(cls, hypotheses: Iterable[Hashable]) -> Belief:
        """Return the belief that all `hypotheses` are equally likely."""
        try:
            keys = hypotheses.tolist() if isinstance(hypotheses, np.ndarray) else hypotheses
            weights = dict.fromkeys(keys, 1.0)
        except TypeError as error:
            raise TypeError(f"hypotheses must be a list of labels: {error}") from None
        return cls.from_weights(weights)

    def update(
        self, likelihood: Likelihood | None = None, *, log_likelihood: Likelihood | None = None
    ) -> Belief:
        """Return the posterior after one observation.

        Parameters
        ----------
        likelihood, log_likelihood : mapping or callable
            One of them: the probability or density of the observation under each hypothesis.

        Raises
        ------
        ImpossibleEvidenceError
            If no hypothesis that is still possible allows the observation.
        """
        if likelihood is not None and log_likelihood is None:
            logs = log(_array(masses(self._for_each(likelihood, "likelihood"), "likelihood")))
        elif log_likelihood is not None and likelihood is None:
            given = self._for_each(log_likelihood, "log_likelihood").items()
            logs = np.array([_log_value(value, key) for key, value in given])
        else:
            raise TypeError("update takes either likelihood or log_likelihood")
        # Taking out the common part first keeps a huge log likelihood from rounding off the prior.
        possible = np.where(self._logs > -np.inf, logs, -np.inf)
        if (common := float(possible.max())) == -np.inf:
            raise ImpossibleEvidenceError(
                "the evidence is impossible: it has likelihood 0 under every hypothesis whose "
                "probability is above 0"
            )
        joint = self._logs + (possible - common)
        posterior = belief_from_logs(self, joint, self._log_evidence + common)
        posterior._prior, posterior._log_likelihood = (self._logs, self._log_evidence), logs
        return posterior

    def _for_each(self, given: Likelihood, name: str) -> dict[Any, float]:
        if callable(given):
            return {key: given(key) for key in self}
        given = as_mapping(given, name, "hypotheses to numbers, or be a function")
        return dict(zip(self, in_order(given, list(self), name), strict=True))

    @property
    def log_evidence(self) -> float:
        """The log probability of all observations so far."""
        return self._log_evidence

    @property
    def evidence(self) -> float:
        """The probability of all observations so far. After many, read `log_evidence`."""
        return exp(self._log_evidence)

    @property
    def prior(self) -> Belief | None:
        """The belief before the latest `update`, if there was one."""
        return None if self._prior is None else belief_from_logs(self, *self._prior)

    @property
    def likelihood(self) -> dict[Any, float] | None:
        """The likelihood of the latest `update`, if there was one."""
        logs = self._log_likelihood
        return None if logs is None else dict(zip(self, map(exp, logs), strict=True))

    @property
    def log_probabilities(self) -> dict[Any, float]:
        """The logarithm of each probability, finite even where the probability rounds to 0."""
        return dict(zip(self, self._logs.tolist(), strict=True))

    @property
    def mode(self) -> Any:
        """The most probable hypothesis; the first, in a tie."""
        return next(islice(self, int(self._logs.argmax()), None))

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns ``hypothesis`` and ``probability``, for a frame."""
        return {"hypothesis": label_column(list(self)), "probability": list(self.values())}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the probabilities as bars, beside the prior's."""
        return _plots.bars(self, self.prior, ax)

    def __getitem__(self, hypothesis: Any) -> float:
        if hypothesis in self._probabilities:
            return self._probabilities[hypothesis]
        if (index := find(hypothesis, keys := list(self))) is None:
            raise KeyError(f"{hypothesis!r} is not one of {listing(self)}")
        return self._probabilities[keys[index]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._probabilities)

    def __len__(self) -> int:
        return len(self._probabilities)

    def __repr__(self) -> str:
        items = [f"{key!r}: {value:.6g}" for key, value in islice(self.items(), _SHOWN)]
        return f"Belief({{{', '.join(items + ['...'] * (len(self) > _SHOWN))}}})"


class Marginals(dict[str, Belief]):
    """A dict of each variable's `Belief`, from `Network.marginals`."""

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns ``variable``, ``state`` (as text) and ``probability``, for a frame."""
        return columns(
            {"variable": name, "state": str(state), "probability": probability}
            for name, belief in self.items()
            for state, probability in belief.items()
        )


def belief_from_logs(keys: Iterable[Any], logs: Array, log_scale: float = 0.0) -> Belief:
    """Return the posterior, given that log P(key, evidence) is `logs` + `log_scale`."""
    peak = float(logs.max())
    logs = logs - peak
    weights = np.exp(logs)
    log_total = math.log(total := weights.sum())
    log_evidence = log_scale + peak + log_total
    return Belief.__new__(Belief)._set(keys, weights / total, logs - log_total, log_evidence)


def belief_from_weights(keys: Iterable[Any], weights: Array, log_evidence: float = 0.0) -> Belief:
    """Return the belief proportional to `weights`, in which a count of 3 in 4 is exactly 0.75."""
    with np.errstate(over="ignore"):
        total = weights.sum()
    if not 0 < total < np.inf:
        raise ValueError(f"weights must have a finite sum above 0, got {total}")
    logs = log(weights) - math.log(total)
    return Belief.__new__(Belief)._set(keys, weights / total, logs, log_evidence)


def masses(mapping: Mapping[Any, float], name: str) -> dict[Any, float]:
    """Return `mapping`, whose values must be finite numbers of at least 0."""
    if not (mapping := as_mapping(mapping, name, "labels to numbers")):
        raise ValueError(f"{name} must have at least one entry")
    return {key: _mass(value, f"{name}[{key!r}]") for key, value in mapping.items()}


def _array(mapping: dict[Any, float]) -> Array:
    return np.fromiter(mapping.values(), np.float64, len(mapping))


def _mass(value: float, name: str) -> float:
    # A likelihood is often a test, such as ``lambda sides: sides >= roll``.
    return float(value) if isinstance(value, (bool, np.bool_)) else real(value, name, 0)


def _log_value(value: float, key: Any) -> float:
    if isinstance(value, numbers.Real) and value == -math.inf:
        return -math.inf
    return real(value, f"log_likelihood[{key!r}]")
