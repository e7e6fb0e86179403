"""The metrics of a 2×2 matrix, and their credible intervals.

Each metric is a ratio of two weighted sums of the cells (tp, fp, fn, tn). The cells' shares have
Jeffreys' prior, Dirichlet(½, ½, ½, ½), under which recall and the false-alarm rate have
independent Beta posteriors.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np

Cells: TypeAlias = tuple[float, float, float, float]

_PRIOR = 0.5
_LOG_RANGE = 200.0  # Quantiles are sought between e to the minus and plus this.
_NODES = np.linspace(-7, 7, 1025)  # Normal scores, which reach far into both tails.


class Metric(NamedTuple):
    """The weights of the cells above and below the line."""

    above: Cells
    below: Cells
    needs: str  # What is lacking when it is undefined.
    of_the_test: bool = False  # It depends on the two error rates alone, not on the prevalence.

    def of(self, cells: Cells) -> float:
        """Return the ratio, which is NaN for 0 / 0."""
        above, below = float(np.dot(self.above, cells)), float(np.dot(self.below, cells))
        return above / below if below else math.inf if above else math.nan


_POSITIVES, _NEGATIVES, _EVERYONE = (1, 0, 1, 0), (0, 1, 0, 1), (1, 1, 1, 1)
METRICS = {
    "prevalence": Metric(_POSITIVES, _EVERYONE, "cases"),
    "recall": Metric((1, 0, 0, 0), _POSITIVES, "actual positives", True),
    "miss_rate": Metric((0, 0, 1, 0), _POSITIVES, "actual positives", True),
    "specificity": Metric((0, 0, 0, 1), _NEGATIVES, "actual negatives", True),
    "false_alarm": Metric((0, 1, 0, 0), _NEGATIVES, "actual negatives", True),
    "precision": Metric((1, 0, 0, 0), (1, 1, 0, 0), "predicted positives"),
    "negative_predictive_value": Metric((0, 0, 0, 1), (0, 0, 1, 1), "predicted negatives"),
    "accuracy": Metric((1, 0, 0, 1), _EVERYONE, "cases"),
    "f1": Metric((2, 0, 0, 0), (2, 1, 1, 0), "actual or predicted positives"),
}
# These two hold for cells with as many actual positives as negatives.
LIKELIHOOD_RATIOS = {
    "positive_likelihood_ratio": Metric(
        (1, 0, 0, 0), (0, 1, 0, 0), "predicted positives, or only one class", True
    ),
    "negative_likelihood_ratio": Metric(
        (0, 0, 1, 0), (0, 0, 0, 1), "predicted negatives, or only one class", True
    ),
}
METRICS |= LIKELIHOOD_RATIOS
ALIASES = {"sensitivity": "recall", "type_i_error": "false_alarm", "type_ii_error": "miss_rate"}


def share_quantile(metric: Metric, counts: Cells, probability: float) -> float:
    """Return a posterior quantile of a metric that is one group of cells' share of a larger."""
    from scipy.special import betaincinv

    alpha, above = np.add(counts, _PRIOR), np.greater(metric.above, 0)
    rest = np.greater(metric.below, 0) & ~above
    share = float(betaincinv(alpha[above].sum(), alpha[rest].sum(), probability))
    weight = max(metric.above)  # F1 counts the share twice, above and below.
    return weight * share / (1 + (weight - 1) * share)


def mixed_quantile(metric: Metric, counts: Cells, prevalence: float, probability: float) -> float:
    """Return a posterior quantile of a metric at a known prevalence, by quadrature.

    The cells are linear in recall and the false-alarm rate, so "the metric is at most t" is a
    half-plane in those two. One is integrated exactly, and the narrower at fixed quantiles.
    """
    from scipy.optimize import brentq
    from scipy.special import betainc, betaincinv, ndtr

    alpha = np.add(counts, _PRIOR).reshape(2, 2)  # A column for each actual class.
    # The rarer outcome of each class is the variable, since floats are finer near 0 than near 1.
    rare, classes = alpha.argmin(0), np.arange(2)
    a, b = alpha[rare, classes], alpha[1 - rare, classes]
    spread = np.sqrt(a * b / (a + b + 1)) / (a + b)
    nodes = betaincinv(a[:, None], b[:, None], ndtr(_NODES))
    weights = np.exp(-(_NODES**2) / 2)

    def excess(log_t: float) -> float:
        terms = np.subtract(metric.above, np.multiply(math.exp(log_t), metric.below))
        terms = terms.reshape(2, 2) * [prevalence, 1 - prevalence]
        slopes = terms[rare, classes] - terms[1 - rare, classes]
        wide = int(np.argmax(np.abs(slopes) * spread))
        room = -terms[1 - rare, classes].sum() - slopes[1 - wide] * nodes[1 - wide]
        if not slopes[wide]:
            return float(room[0] >= 0) - probability
        with np.errstate(over="ignore"):
            below = betainc(a[wide], b[wide], np.clip(room / slopes[wide], 0, 1))
        inside = below if slopes[wide] > 0 else 1 - below
        return float(np.average(inside, weights=weights)) - probability

    if excess(-_LOG_RANGE) >= 0:
        return 0.0
    if excess(_LOG_RANGE) <= 0:
        return math.inf
    return math.exp(brentq(excess, -_LOG_RANGE, _LOG_RANGE, xtol=1e-13, maxiter=200))
