"""Where to cut a score, so that the cases at or above the cut are flagged."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, real
from cfund._tables import Column
from cfund.bayes._classifiers.classes import class_labels, positive_index, row_weights
from cfund.bayes._classifiers.confusion import ConfusionMatrix, from_cells

_ROUNDING = 1e-12  # Sums of weights that differ by less than this share count as equal.


@dataclass(frozen=True)
class Threshold:
    """A cut for a score.

    Attributes
    ----------
    value : float
        Flag a case when ``score >= value``. It is infinite when flagging nothing is best.
    matrix : ConfusionMatrix
        The outcomes on the rows that chose the cut. New rows will tend to do a little worse.
    cost : float or None
        The expected cost for each case, if costs were given.
    """

    value: float
    matrix: ConfusionMatrix
    cost: float | None = None

    def to_dict(self) -> dict[str, list[Any]]:
        """Return one row, with the cut, its cost, the four cells and the main metrics."""
        names = ("tp", "fp", "fn", "tn", "recall", "specificity", "precision")
        outcomes = {name: [getattr(self.matrix, name)] for name in names}
        return {"value": [self.value], "cost": [self.cost], **outcomes}


class _Cuts(NamedTuple):
    """Every distinct cut from the highest, with the weight of each class that it flags."""

    values: Array
    tp: Array
    fp: Array
    counted: bool

    def matrix(self, cut: int) -> ConfusionMatrix:
        tp, fp = self.tp[cut], self.fp[cut]
        return from_cells(tp, fp, self.tp[-1] - tp, self.fp[-1] - fp, counted=self.counted)


def threshold_for_cost(
    true: Any,
    scores: Any,
    *,
    miss: float,
    false_alarm: float,
    positive: Any = None,
    prevalence: float | None = None,
    weights: Any = None,
) -> Threshold:
    """Return the cut with the least expected cost; the highest such cut, in a tie.

    Parameters
    ----------
    true, scores : array_like
        Each case's label, and a score that is higher for positives.
    miss, false_alarm : float
        The cost of one false negative, and of one false positive.
    positive, weights : optional
        As in `ConfusionMatrix.from_labels`.
    prevalence : float, optional
        The share of positives where the cut will be used, if not that of these rows.

    Examples
    --------
    >>> true, scores = [False, True, False, True], [0.1, 0.3, 0.6, 0.9]
    >>> threshold_for_cost(true, scores, miss=5, false_alarm=1)
    Threshold(value=0.3, matrix=ConfusionMatrix(tp=2, fp=1, fn=0, tn=1), cost=0.25)
    """
    miss, false_alarm = real(miss, "miss", 0), real(false_alarm, "false_alarm", 0)
    cuts = _cuts(true, scores, positive, weights)
    positives, negatives = cuts.tp[-1], cuts.fp[-1]
    if not negatives:
        raise ValueError("true has no negative case, so false alarms cannot be weighed")
    share = positives / (positives + negatives)
    if prevalence is not None:
        share = real(prevalence, "prevalence", 0, 1)
    costs = miss * share * (positives - cuts.tp) / positives
    costs += false_alarm * (1 - share) * cuts.fp / negatives
    best = int(np.argmax(costs <= costs.min() * (1 + _ROUNDING)))
    matrix = cuts.matrix(best) if prevalence is None else cuts.matrix(best).at_prevalence(share)
    return Threshold(float(cuts.values[best]), matrix, float(costs[best]))


def threshold_for_recall(
    true: Any, scores: Any, recall: float, *, positive: Any = None, weights: Any = None
) -> Threshold:
    """Return the highest cut that reaches `recall`. See `threshold_for_cost` for the rest."""
    recall = real(recall, "recall", 0, 1)
    cuts = _cuts(true, scores, positive, weights)
    best = int(np.argmax(cuts.tp >= recall * cuts.tp[-1] * (1 - _ROUNDING)))
    return Threshold(float(cuts.values[best]), cuts.matrix(best))


def _cuts(true: Any, scores: Any, positive: Any, weights: Any) -> _Cuts:
    labels, column = Column(true, "true"), Column(scores, "scores")
    weights = row_weights(labels, column, weights)
    values = column.numbers()
    if count := np.count_nonzero(~np.isfinite(values)):
        raise ValueError(f"scores must be finite, but {count} are missing or infinite")
    codes, classes = class_labels(labels, positive)
    order = np.argsort(values)[::-1]
    values, is_positive = values[order], codes[order] == positive_index(positive, classes)
    mass = np.ones(len(values)) if weights is None else weights[order]
    last = np.append(values[1:] != values[:-1], True)  # Equal scores are flagged together.
    tp, fp = (np.append(0, (mass * flags).cumsum()[last]) for flags in (is_positive, ~is_positive))
    if not tp[-1]:
        raise ValueError("true has no positive case, so no threshold can be chosen")
    return _Cuts(np.append(np.inf, values[last]), tp, fp, bool((np.rint(mass) == mass).all()))
