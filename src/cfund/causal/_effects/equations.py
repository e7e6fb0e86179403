"""The estimating equations. Every estimate is a sum or a ratio of weighted means.

The mean outcome of the target population under one arm is

    μ = Σ g m / Σ g  +  Σ w (y − m) / Σ w

where g weighs the target's rows, m is the arm's outcome model and w the arm's weights, which allow
for the survey, the treatment and censoring. IPW has no m, and standardisation no w. An instrument's
estimate is the ratio of two means. Stacked on the equations of the models that they use, these give
each row or cluster an influence, and the sums of products of influences are the covariances.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cfund._checks import Array
from cfund.causal._intervals import Pair, correlation, rare_proportion, symmetric
from cfund.causal._models.regression import MOST_LEVERAGE, Fit, Units
from cfund.causal._report import Estimate

# The three kinds of influence: corrected for leverage, which holds in small samples; its limit in
# large ones; and that limit were the weights known.
SMALL_SAMPLE, SANDWICH, KNOWN_WEIGHTS = range(3)
_PRIOR_EVENTS = 10  # With fewer events, a rate's precision is judged more by its weights.


@dataclass
class Mean:
    """An estimate, with each unit's influence on it, of shape (kinds, units).

    `noise` is the part of its variance that has only `dof` degrees of freedom, and `rows` is the
    number of unweighted rows that would be as precise.
    """

    value: float
    influence: Array
    noise: float
    dof: float
    rows: float

    def add(self, other: Mean) -> Mean:
        """Add a mean over the whole target, whose variance is well known."""
        self.value += other.value
        self.influence += other.influence
        return self


def mean(
    values: Array,
    weights: Array,
    units: Units,
    in_values: Sequence[tuple[Fit, Array]] = (),
    in_weights: Iterable[tuple[Fit, Array]] = (),
) -> Mean:
    """Return the weighted mean of `values`.

    Each fit comes with a derivative by its linear predictors: the estimate's, for `in_values`, and
    that of the weights' logarithms, for `in_weights`, whose arrays are overwritten.
    """
    share = weights / weights.sum()
    dof, rows = units.dof(share), 1 / float(share @ share)
    start = values[share.argmax()]  # Equal values then give exactly theirs, with no influence.
    influence = np.empty((3, len(share)))
    deviation = np.subtract(values, start, out=influence[KNOWN_WEIGHTS])
    del values, weights  # They may be the caller's temporaries, and this is the peak of memory.
    value = float(share @ deviation)
    deviation -= value
    deviation *= share
    influence[:KNOWN_WEIGHTS] = deviation
    for fit, slopes in in_weights:  # These come first, since the others change `deviation`.
        slopes *= deviation
        if in_values:  # Overfitting shrinks the residuals once, and the outcome's model mends that.
            fit.add_influence(slopes, influence[:KNOWN_WEIGHTS])
        else:
            fit.add_influence(slopes, influence[SANDWICH], influence[SMALL_SAMPLE])
    for fit, slopes in in_values:
        fit.add_influence(slopes, influence[SANDWICH:], influence[SMALL_SAMPLE])
    if units.codes is not None:
        influence = np.array([units.total(each) for each in influence])
    # The mean has a leverage too. For equal weights, this is the familiar n / (n − 1).
    influence[SMALL_SAMPLE] /= np.sqrt(1 - np.minimum(units.total(share), MOST_LEVERAGE))
    noise = float(influence[SMALL_SAMPLE] @ influence[SMALL_SAMPLE])
    return Mean(float(start + value), influence, noise, dof, rows)


def covariances(means: Sequence[Mean], units: Units) -> Array:
    """Return each kind of covariance, of shape (kinds, means, means)."""
    found = np.array([[np.vecdot(a.influence, b.influence) for a in means] for b in means]).T
    if units.codes is not None:  # As other software does for clusters.
        clusters = np.count_nonzero(np.bincount(units.codes))
        found[SANDWICH:] *= clusters / (clusters - 1)
    return found


class ArmMeans:
    """The arms' means, with what their intervals and comparisons need.

    Intervals always use the small-sample covariance, and standard errors the kind `reported`.
    """

    def __init__(
        self,
        means: Sequence[Mean],
        units: Units,
        *,
        most_dof: float,
        are_rates: bool,
        reported: int,
        level: float,
    ) -> None:
        self.values, self._noise, self._dof, self._rows = np.array(
            [(each.value, each.noise, each.dof, each.rows) for each in means]
        ).T
        if are_rates:  # AIPW can overshoot a rate that is next to 0 or 1.
            self.values = self.values.clip(0, 1)
        self._covariances, self._most_dof = covariances(means, units), most_dof
        self.are_rates, self._reported, self._level = are_rates, reported, level

    def estimate(self, arm: int) -> Estimate:
        """Return one arm's mean."""
        variance = self._covariances[SMALL_SAMPLE, arm, arm]
        found = self._interval(arm, self._satterthwaite([arm], variance))
        stderr = math.sqrt(self._covariances[self._reported, arm, arm])
        return Estimate(found, stderr, found.interval)

    def stderr(self, a: int, b: int, kind: int) -> float:
        """Return one kind of standard error of the difference between two arms."""
        covariance = self._covariances[kind]
        return math.sqrt(max(covariance[a, a] + covariance[b, b] - 2 * covariance[a, b], 0))

    def compare(self, a: int, b: int) -> list[Estimate]:
        """Return the difference of `a` from `b` and, for rates, the risk ratio and odds ratio."""
        dof = self._satterthwaite([a, b], self.stderr(a, b, SMALL_SAMPLE) ** 2)
        ends = [self._interval(arm, dof) for arm in (a, b)]

        def figures(kind: int) -> list[Estimate]:
            (first, both), (_, second) = self._covariances[kind][np.ix_([a, b], [a, b])]
            pair = Pair(
                Estimate(ends[0], math.sqrt(first), ends[0].interval),
                Estimate(ends[1], math.sqrt(second), ends[1].interval),
                correlation(first, second, both),
            )
            ratios = [pair.risk_ratio(), pair.odds_ratio()] if self.are_rates else []
            return [pair.difference(), *ratios]

        pairs = zip(figures(SMALL_SAMPLE), figures(self._reported), strict=True)
        return [Estimate(each, reported.stderr, each.interval) for each, reported in pairs]

    def _satterthwaite(self, arms: list[int], variance: float) -> float:
        """Return the degrees of freedom of a `variance` that holds the noise of `arms`."""
        noise = self._noise[arms]
        if not noise.any():
            return self._most_dof
        shares = noise / max(variance, noise.sum())
        return float(1 / max(shares**2 @ (1 / self._dof[arms]), 1 / self._most_dof))

    def _interval(self, arm: int, dof: float) -> Estimate:
        value, variance = self.values[arm], self._covariances[SMALL_SAMPLE, arm, arm]
        if not self.are_rates:
            return symmetric(value, variance, self._level, dof)
        # The number of trials that would give this variance (Korn and Graubard 1998). A few events
        # say little about it, so it leans towards the number that the weights imply.
        rows = self._rows[arm]
        trials = (rows * value * (1 - value) + _PRIOR_EVENTS) / (
            rows * variance + _PRIOR_EVENTS / rows
        )
        return rare_proportion(value, variance, trials, self._level, dof)
