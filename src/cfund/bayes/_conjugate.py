"""Priors that keep their form after an update.

Each is immutable, and its `update` returns the posterior. The evidence is that of the
observations in the order in which they came, so it is the same however they are batched.
SciPy is imported on first use, since that takes longer than most analyses.
"""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cfund._checks import Array, as_array, integer, listing, real
from cfund._labels import find, position, recode
from cfund._tables import Column
from cfund.bayes import _plots
from cfund.bayes._arguments import as_mapping, in_order, is_default_index, is_keyed
from cfund.bayes._belief import Belief, masses
from cfund.bayes._counting import require_complete, tally
from cfund.bayes._export import columns
from cfund.bayes._logspace import exp

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike

_LARGEST = 1e60  # Squared ratios of such numbers, and their products, still fit a float.


def _scipy() -> Any:
    import scipy.special
    import scipy.stats

    return scipy


@dataclass(frozen=True)
class _Conjugate:
    log_evidence: float = field(default=0.0, init=False, repr=False, compare=False)
    prior: Self | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def evidence(self) -> float:
        """The probability or density of all observations so far."""
        return exp(self.log_evidence)

    def _posterior(self, log_evidence: float, **parameters: Any) -> Self:
        posterior, prior = replace(self, **parameters), copy.copy(self)
        prior._assign(prior=None)  # Or a long run of updates would keep every one.
        posterior._assign(log_evidence=self.log_evidence + float(log_evidence), prior=prior)
        return posterior

    def _assign(self, **values: Any) -> None:
        vars(self).update(values)

    def _require_positive(self, *names: str) -> None:
        self._assign(**{name: _positive(getattr(self, name), name) for name in names})


class _Scalar(_Conjugate, ABC):
    """A belief about one number."""

    @property
    @abstractmethod
    def distribution(self) -> Any:
        """The belief as a frozen `scipy.stats` distribution."""

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the equal-tailed credible interval that holds `level` of the probability."""
        low, high = self.distribution.interval(real(level, "level", 0, 1))
        return float(low), float(high)

    def to_dict(self, level: float = 0.95) -> dict[str, list[Any]]:
        """Return one row, with the columns ``mean``, ``low`` and ``high``, for a frame."""
        low, high = self.interval(level)
        return {"mean": [float(self.distribution.mean())], "low": [low], "high": [high]}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the density with its 95% interval, over the prior's."""
        return _plots.densities(self.distribution, getattr(self.prior, "distribution", None), ax)


@dataclass(frozen=True)
class Beta(_Scalar):
    """A belief about the probability of success. The default is uniform.

    It is immutable: `update` returns a new belief.

    Parameters
    ----------
    alpha, beta : float
        The successes and the failures that the belief is worth. Both are above 0.

    Attributes
    ----------
    log_evidence : float
        The log probability of all observations so far.
    prior : Beta or None
        The belief before the latest `update`.

    Examples
    --------
    >>> rate = Beta(1, 1).update(successes=7, failures=3)
    >>> rate, round(rate.mean, 3)
    (Beta(alpha=8.0, beta=4.0), 0.667)
    """

    alpha: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        self._require_positive("alpha", "beta")

    def update(self, *, successes: float = 0, failures: float = 0) -> Beta:
        """Return the posterior after these numbers of outcomes."""
        alpha = self.alpha + real(successes, "successes", 0)
        beta = self.beta + real(failures, "failures", 0)
        betaln = _scipy().special.betaln
        evidence = betaln(alpha, beta) - betaln(self.alpha, self.beta)
        return self._posterior(evidence, alpha=alpha, beta=beta)

    @property
    def mean(self) -> float:
        """The probability that the next trial succeeds."""
        return self.alpha / (self.alpha + self.beta)

    @property
    def distribution(self) -> Any:
        """The probability of success, as `scipy.stats.beta`."""
        return _scipy().stats.beta(self.alpha, self.beta)

    def predictive(self, trials: int = 1) -> Any:
        """Return the successes in `trials` more trials, as `scipy.stats.betabinom`."""
        return _scipy().stats.betabinom(integer(trials, "trials", 0), self.alpha, self.beta)


@dataclass(frozen=True)
class Gamma(_Scalar):
    """A belief about the rate of Poisson events: `shape` events in an exposure of `rate`.

    Like `Beta`, it is immutable, and has a `log_evidence` and a `prior`.

    Parameters
    ----------
    shape, rate : float
        Both are above 0. The mean is ``shape / rate``.

    Examples
    --------
    >>> Gamma(shape=2, rate=1).update([3, 5, 4])
    Gamma(shape=14.0, rate=4.0)
    """

    shape: float
    rate: float

    def __post_init__(self) -> None:
        self._require_positive("shape", "rate")

    def update(self, counts: ArrayLike, exposure: ArrayLike = 1.0) -> Gamma:
        """Return the posterior after `counts` of events, each over its `exposure`."""
        events, spans = _finite(counts, "counts"), _finite(exposure, "exposure")
        if (wrong := (events < 0) | (events % 1 != 0)).any():
            raise ValueError(f"counts must be whole numbers of at least 0, got {events[wrong][0]}")
        if len(spans) not in (1, len(events)) or (spans <= 0).any():
            raise ValueError(
                f"exposure must be one number above 0, or one for each of the {len(events)} "
                f"counts; got {listing(spans.tolist())}"
            )
        spans = np.broadcast_to(spans, events.shape)
        shape, rate = self.shape + events.sum(), self.rate + spans.sum()
        evidence = (events * np.log(spans) - _scipy().special.gammaln(events + 1)).sum()
        evidence += _log_gamma_integral(shape, rate) - _log_gamma_integral(self.shape, self.rate)
        return self._posterior(evidence, shape=shape, rate=rate)

    @property
    def mean(self) -> float:
        """The expected events in one unit of exposure."""
        return self.shape / self.rate

    @property
    def distribution(self) -> Any:
        """The rate of events, as `scipy.stats.gamma`."""
        return _scipy().stats.gamma(self.shape, scale=1 / self.rate)

    def predictive(self, exposure: float = 1.0) -> Any:
        """Return the events in a further `exposure`, as `scipy.stats.nbinom`."""
        share = self.rate / (self.rate + _positive(exposure, "exposure"))
        return _scipy().stats.nbinom(self.shape, share)


@dataclass(frozen=True)
class Normal(_Scalar):
    """A belief, `mean` ± `std`, about a quantity measured with a known standard deviation `noise`.

    Like `Beta`, it is immutable, and has a `log_evidence` and a `prior`.

    Parameters
    ----------
    mean, std : float
        The best guess of the quantity, and the standard deviation of that guess.
    noise : float
        The standard deviation of one measurement.

    Examples
    --------
    >>> Normal(mean=0, std=1, noise=1).update([1.0, 2.0, 3.0])
    Normal(mean=1.5, std=0.5, noise=1.0)
    """

    mean: float
    std: float
    noise: float = field(kw_only=True)

    def __post_init__(self) -> None:
        self._assign(mean=real(self.mean, "mean", -_LARGEST, _LARGEST))
        self._require_positive("std", "noise")

    def update(self, values: ArrayLike) -> Normal:
        """Return the posterior after one or more measurements."""
        worth = (self.noise / self.std) ** 2  # The prior, counted in measurements.
        n, mean, squares = _pool(self.mean, worth, values)
        evidence = -n * math.log(2 * math.pi * self.noise**2) - math.log1p(n / worth)
        evidence -= squares / self.noise**2
        return self._posterior(evidence / 2, mean=mean, std=self.noise / math.sqrt(worth + n))

    @property
    def distribution(self) -> Any:
        """The quantity, as `scipy.stats.norm`."""
        return _scipy().stats.norm(self.mean, self.std)

    def predictive(self) -> Any:
        """Return the next measurement, as `scipy.stats.norm`."""
        return _scipy().stats.norm(self.mean, math.hypot(self.std, self.noise))


@dataclass(frozen=True)
class NormalGamma(_Scalar):
    """A belief about a quantity measured with unknown noise.

    Like `Beta`, it is immutable, and has a `log_evidence` and a `prior`.

    Parameters
    ----------
    mean, count : float
        The best guess of the quantity, and the number of measurements that the guess is worth.
    shape, rate : float
        Those of the `Gamma` belief about one over the noise's variance.

    Examples
    --------
    >>> NormalGamma(mean=0, count=1, shape=1, rate=1).update([1.0, 2.0, 3.0])
    NormalGamma(mean=1.5, count=4.0, shape=2.5, rate=3.5)
    """

    mean: float
    count: float
    shape: float
    rate: float

    def __post_init__(self) -> None:
        self._assign(mean=real(self.mean, "mean", -_LARGEST, _LARGEST))
        self._require_positive("count", "shape", "rate")

    def update(self, values: ArrayLike) -> NormalGamma:
        """Return the posterior after one or more measurements."""
        n, mean, squares = _pool(self.mean, self.count, values)
        shape, rate = self.shape + n / 2, self.rate + squares / 2
        evidence = _log_gamma_integral(shape, rate) - _log_gamma_integral(self.shape, self.rate)
        evidence -= (n * math.log(2 * math.pi) + math.log1p(n / self.count)) / 2
        return self._posterior(evidence, mean=mean, count=self.count + n, shape=shape, rate=rate)

    @property
    def distribution(self) -> Any:
        """The quantity, as `scipy.stats.t`."""
        return self._student(1 / self.count)

    @property
    def variance(self) -> Any:
        """The variance of the noise, as `scipy.stats.invgamma`."""
        return _scipy().stats.invgamma(self.shape, scale=self.rate)

    def predictive(self) -> Any:
        """Return the next measurement, as `scipy.stats.t`."""
        return self._student(1 + 1 / self.count)

    def _student(self, spread: float) -> Any:
        scale = math.sqrt(spread * self.rate / self.shape)
        return _scipy().stats.t(2 * self.shape, self.mean, scale)


@dataclass(frozen=True)
class Dirichlet(_Conjugate):
    """A belief about the shares of several labels, as a pseudocount for each.

    Like `Beta`, it is immutable, and has a `log_evidence` and a `prior`.

    Parameters
    ----------
    alpha : mapping
        For each of two or more labels, the number of draws that the belief is worth. Each is
        above 0.

    Examples
    --------
    >>> Dirichlet({"a": 1, "b": 1, "c": 1}).update(["a", "a", "b"]).mean
    Belief({'a': 0.5, 'b': 0.333333, 'c': 0.166667})
    """

    alpha: Mapping[Any, float]

    def __post_init__(self) -> None:
        if len(alpha := masses(self.alpha, "alpha")) < 2:
            raise ValueError(f"alpha must have at least two labels, got {self.alpha!r}")
        self._assign(alpha={key: _positive(a, f"alpha[{key!r}]") for key, a in alpha.items()})

    def update(self, observed: Any) -> Dirichlet:
        """Return the posterior after a column of labels, or a mapping from labels to counts."""
        labels, before = list(self.alpha), self._values()
        if is_keyed(observed) and _holds_counts(observed, labels):
            given = in_order(
                as_mapping(observed, "observed", "labels to counts"), labels, "observed", 0
            )
            every = masses(dict(zip(labels, given, strict=True)), "observed")
            counts = _finite(list(every.values()), "observed")
        else:
            column = Column(observed, "observed")
            codes = require_complete(column, recode(column, labels, "the prior"))
            counts = tally([codes], [len(labels)], None, "observed")
        after, gammaln = before + counts, _scipy().special.gammaln
        evidence = (gammaln(after) - gammaln(before)).sum()
        evidence -= gammaln(after.sum()) - gammaln(before.sum())
        return self._posterior(evidence, alpha=dict(zip(labels, after, strict=True)))

    @property
    def mean(self) -> Belief:
        """The probability of each label at the next draw."""
        return Belief.from_weights(self.alpha)

    @property
    def distribution(self) -> Any:
        """The shares, as `scipy.stats.dirichlet`."""
        return _scipy().stats.dirichlet(self._values())

    def marginal(self, label: Any) -> Beta:
        """Return the belief about the share of one label."""
        labels = list(self.alpha)
        label = labels[position(label, labels, "the prior")]
        return Beta(self.alpha[label], math.fsum(a for k, a in self.alpha.items() if k != label))

    def interval(self, level: float = 0.95) -> dict[Any, tuple[float, float]]:
        """Return an equal-tailed credible interval for each label's share."""
        return {label: self.marginal(label).interval(level) for label in self.alpha}

    def predictive(self, trials: int = 1) -> Any:
        """Return the counts in `trials` more draws, as `scipy.stats.dirichlet_multinomial`."""
        return _scipy().stats.dirichlet_multinomial(self._values(), integer(trials, "trials"))

    def to_dict(self, level: float = 0.95) -> dict[str, list[Any]]:
        """Return the columns ``label``, ``mean``, ``low`` and ``high``, for a frame."""
        mean = self.mean
        return columns(
            {"label": label, "mean": mean[label], "low": low, "high": high}
            for label, (low, high) in self.interval(level).items()
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the expected shares with their 95% intervals, beside the prior's."""
        return _plots.bars(self.mean, getattr(self.prior, "mean", None), ax, self.interval())

    def _values(self) -> Array:
        return np.array(list(self.alpha.values()))


def _holds_counts(observed: Any, labels: list[Any]) -> bool:
    """Return whether a mapping or a pandas Series holds counts of `labels`, rather than labels."""
    if isinstance(observed, Mapping):
        return True
    index, name = observed.index, observed.name
    if observed.dtype.kind not in "iuf" or not index.is_unique:
        return False
    if name == "proportion":
        raise ValueError("observed holds shares, not counts; use value_counts(normalize=False)")
    if name == "count":  # From value_counts.
        return True
    if is_default_index(index) or any(find(key, labels) is None for key in index):
        return False
    grouped = name is None and index.name is not None  # From groupby.size; a column has a name.
    if not grouped and all(find(value, labels) is not None for value in observed):
        raise ValueError(
            "observed could be labels or counts of them, since both its index and its values are "
            "labels; pass observed.to_list() for labels, or observed.to_dict() for counts"
        )
    return True


def _positive(value: float, name: str) -> float:
    if (number := real(value, name)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return real(number, name, 1 / _LARGEST, _LARGEST)


def _finite(values: ArrayLike, name: str) -> Array:
    array = np.atleast_1d(as_array(values, name)).astype(np.float64)
    if array.ndim != 1:
        raise ValueError(f"{name} must be a number or a list of them, got shape {array.shape}")
    if count := np.count_nonzero(~np.isfinite(array)):
        raise ValueError(f"{name} must be finite, but {count} of {len(array)} are NaN or infinite")
    if (largest := np.abs(array).max(initial=0)) > _LARGEST:
        raise ValueError(f"{name} must be at most {_LARGEST:g} in size, got {largest:g}")
    return array


def _pool(mean: float, worth: float, values: ArrayLike) -> tuple[int, float, float]:
    """Return the number of `values`, and the mean and squared deviations with the prior pooled."""
    offsets = _finite(values, "values") - mean
    shift = offsets.sum() / (worth + len(offsets))
    return len(offsets), mean + shift, ((offsets - shift) ** 2).sum() + worth * shift**2


def _log_gamma_integral(shape: float, rate: float) -> float:
    """Return log ∫ x^(shape - 1) e^(-rate x) dx."""
    return math.lgamma(shape) - shape * math.log(rate)
