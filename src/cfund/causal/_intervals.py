"""Intervals for means and rates, and for their differences and ratios."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from cfund.causal._report import Estimate


def critical_value(level: float, dof: float = math.inf) -> float:
    """Return how many standard errors each side of Student's interval spans."""
    return -float(special.stdtrit(dof, (1 - level) / 2))


def symmetric(value: float, variance: float, level: float, dof: float = math.inf) -> Estimate:
    """Return `value` with Student's interval, which at infinite `dof` is the normal one."""
    stderr = math.sqrt(variance)
    half = critical_value(level, dof) * stderr
    return Estimate(value, stderr, (value - half, value + half))


def proportion(
    value: float, variance: float, count: float, level: float, dof: float = math.inf
) -> Estimate:
    """Return `value` with Wilson's interval for `count` trials, which stays within [0, 1]."""
    pull = critical_value(level, dof) ** 2 / count
    centre = (value + pull / 2) / (1 + pull)
    half = math.sqrt(pull * max(value * (1 - value), 0) + pull**2 / 4) / (1 + pull)
    low, high = np.clip([centre - half, centre + half], [0, value], [value, 1])
    return Estimate(value, math.sqrt(variance), (low, high))


def rare_proportion(
    value: float, variance: float, count: float, level: float, dof: float
) -> Estimate:
    """Return a `proportion` whose limits are never inside the exact one-sided ones.

    Wilson's lower limit is too high after a few events (Brown, Cai and DasGupta 2001).
    """
    wilson = proportion(value, variance, count, level, dof)
    low, high = (
        special.betaincinv(share * count, (1 - share) * count + 1, min(1 - level, 0.5))
        if share
        else 0
        for share in (value, 1 - value)
    )
    interval = min(wilson.interval[0], low), max(wilson.interval[1], 1 - high)
    return Estimate(value, wilson.stderr, interval)


class Pair(NamedTuple):
    """Two estimates and their correlation.

    A comparison gets its limits from theirs (Zou and Donner 2008), and so keeps their asymmetry.
    For rates with Wilson's intervals, the difference has Newcombe's.
    """

    first: Estimate
    second: Estimate
    correlation: float

    def difference(self) -> Estimate:
        return self._contrast(np.positive, [1.0, 1.0])

    def risk_ratio(self) -> Estimate:
        return self._ratio(np.log, [self.first, self.second])

    def odds_ratio(self) -> Estimate:
        return self._ratio(special.logit, [p * (1 - p) for p in (self.first, self.second)])

    def _ratio(self, link: np.ufunc, scales: list[float]) -> Estimate:
        log = self._contrast(link, scales)
        with np.errstate(all="ignore"):
            value, low, high = np.exp([log, *log.interval]).tolist()
        return Estimate(value, value * log.stderr, (low, high))

    def _contrast(self, link: np.ufunc, scales: list[float]) -> Estimate:
        """Return link(first) − link(second). The link's slope at each is 1 over its scale."""
        with np.errstate(all="ignore"):
            a, a_low, a_high = link([self.first, *self.first.interval])
            b, b_low, b_high = link([self.second, *self.second.interval])
            errors = np.divide([self.first.stderr, self.second.stderr], scales)
            if np.isfinite(value := a - b):
                low = value - self._combine(a - a_low, b_high - b)
                high = value + self._combine(a_high - a, b - b_low)
            else:  # A rate of 0 or 1 is infinitely far from its limit.
                low, high = a_low - b_high, a_high - b_low
            return Estimate(value, self._combine(*errors), (low, high))

    def _combine(self, a: float, b: float) -> float:
        """Return the spread of a difference whose two parts have the spreads `a` and `b`."""
        if math.isinf(a + b):
            return math.inf
        return float(np.sqrt(np.maximum(a**2 + b**2 - 2 * self.correlation * a * b, 0)))


def correlation(first: float, second: float, covariance: float) -> float:
    """Return the correlation of two estimates with these variances; 0 if either has none."""
    return covariance / math.sqrt(first * second) if first * second > 0 else 0.0
