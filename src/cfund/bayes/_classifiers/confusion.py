"""Confusion matrices: how good a test is, and what its result means at a given base rate."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from cfund._checks import Array, listing, one_of, real
from cfund._labels import find, recode
from cfund._tables import Column
from cfund.bayes import _plots
from cfund.bayes._arguments import distinct
from cfund.bayes._classifiers.classes import class_labels, classes_of, positive_index, row_weights
from cfund.bayes._classifiers.metrics import (
    ALIASES,
    LIKELIHOOD_RATIOS,
    METRICS,
    Cells,
    mixed_quantile,
    share_quantile,
)
from cfund.bayes._counting import require_complete, tally
from cfund.bayes._export import columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class ConfusionMatrix:
    """The four outcomes of a yes-or-no test.

    A metric with nothing to divide by is NaN; printing the matrix says why.

    Parameters
    ----------
    tp, fp, fn, tn : float
        The numbers of true positives, false positives, false negatives and true negatives.

    Examples
    --------
    >>> matrix = ConfusionMatrix(tp=90, fp=30, fn=10, tn=870)
    >>> matrix.recall, matrix.precision
    (0.9, 0.75)
    >>> round(matrix.at_prevalence(0.001).precision, 4)
    0.0263
    """

    def __init__(self, *, tp: float, fp: float, fn: float, tn: float) -> None:
        cells = (_cell(tp, "tp"), _cell(fp, "fp"), _cell(fn, "fn"), _cell(tn, "tn"))
        if not any(cells):
            raise ValueError("a confusion matrix needs at least one case, but all four cells are 0")
        self._cells = self._measured = cells  # `at_prevalence` changes only the first.
        self._counted = all(cell.is_integer() for cell in cells)
        self._prevalence: float | None = None  # Set when it is given rather than measured.

    @classmethod
    def from_rates(cls, *, prevalence: float, recall: float, false_alarm: float) -> ConfusionMatrix:
        """Return the shares of the outcomes of a test with known rates. It has no intervals."""
        recall, false_alarm = real(recall, "recall", 0, 1), real(false_alarm, "false_alarm", 0, 1)
        matrix = cls(tp=recall, fp=false_alarm, fn=1 - recall, tn=1 - false_alarm)
        matrix._counted = False
        return matrix.at_prevalence(prevalence)

    @overload
    @staticmethod
    def from_labels(
        true: Any, predicted: Any, *, labels: Sequence[Any] | None = None, weights: Any = None
    ) -> ConfusionMatrix | MulticlassMatrix: ...

    @overload
    @staticmethod
    def from_labels(
        true: Any,
        predicted: Any,
        *,
        positive: Any,
        labels: Sequence[Any] | None = None,
        weights: Any = None,
    ) -> ConfusionMatrix: ...

    @staticmethod
    def from_labels(
        true: Any,
        predicted: Any,
        *,
        positive: Any = None,
        labels: Sequence[Any] | None = None,
        weights: Any = None,
    ) -> ConfusionMatrix | MulticlassMatrix:
        """Count the outcomes in two columns of labels.

        Parameters
        ----------
        true, predicted : array_like
            Matched by position, with no missing cells. Two pandas Series whose indexes hold the
            same labels in different orders are refused.
        positive : label, optional
            The class to detect; all others count as negative. Two classes need it, unless they
            are booleans.
        labels : sequence, optional
            Every class, in order, including any that do not occur.
        weights : array_like, optional
            How many cases each row stands for. Intervals need whole numbers.

        Returns
        -------
        ConfusionMatrix or MulticlassMatrix
            The second, for three or more classes and no `positive`.
        """
        both = Column(true, "true"), Column(predicted, "predicted")
        weights = row_weights(*both, weights)
        if labels is None:
            classes = classes_of(*(class_labels(column, positive).labels for column in both))
        else:
            classes = distinct(labels, "labels")
        codes = [require_complete(column, recode(column, classes, "labels")) for column in both]
        counted = weights is None or bool((np.rint(weights) == weights).all())
        if positive is None and len(classes) > 2:
            counts = tally(codes, [len(classes)] * 2, weights, "the matrix")
            return MulticlassMatrix(classes, counts, counted)
        index = positive_index(positive, classes)
        flags = [(column == index).view(np.int8) for column in codes]
        return from_cells(
            *tally(flags, (2, 2), weights, "the matrix").T.flat[::-1], counted=counted
        )

    def at_prevalence(self, prevalence: float) -> ConfusionMatrix:
        """Return the same test where a share `prevalence` is positive, with cells that sum to 1.

        Its intervals come from the original counts, and take `prevalence` as exact.
        """
        prevalence = real(prevalence, "prevalence", 0, 1)
        for name in ("recall", "specificity"):
            self._require_defined(name)
        matrix = copy.copy(self)
        matrix._cells, matrix._prevalence = self._shares(prevalence), prevalence
        return matrix

    def interval(self, metric: str, level: float = 0.95) -> tuple[float, float]:
        """Return an equal-tailed credible interval for the attribute called `metric`.

        The prior is Jeffreys'. Where a count is 0, the interval is extended to reach the estimate.
        """
        name = ALIASES.get(one_of(metric, "metric", [*METRICS, *ALIASES]), metric)
        tail = (1 - real(level, "level", 0, 1)) / 2
        if not self._counted:
            raise ValueError(
                "an interval needs whole counts of cases, but this matrix came from rates or "
                "fractional weights, which do not say how large the sample was"
            )
        estimate, formula = self._require_defined(name), METRICS[name]
        if name == "prevalence" and self._prevalence is not None:
            return estimate, estimate
        prevalence = None if formula.of_the_test else self._prevalence
        if name in LIKELIHOOD_RATIOS:
            prevalence = 0.5
        low, high = (
            share_quantile(formula, self._measured, p)
            if prevalence is None
            else mixed_quantile(formula, self._measured, prevalence, p)
            for p in (tail, 1 - tail)
        )
        ceiling = math.inf if name in LIKELIHOOD_RATIOS else 1.0
        return min(low, estimate), min(max(high, estimate), ceiling)

    def _shares(self, prevalence: float) -> Cells:
        tp, fp, fn, tn = self._measured
        positive = prevalence / (tp + fn) if tp + fn else math.nan
        negative = (1 - prevalence) / (fp + tn) if fp + tn else math.nan
        return tp * positive, fp * negative, fn * positive, tn * negative

    def _value(self, name: str) -> float:
        metric = METRICS[name]
        if name == "prevalence" and self._prevalence is not None:
            return self._prevalence
        if name in LIKELIHOOD_RATIOS:
            cells = self._shares(0.5)
            return math.nan if math.isnan(sum(cells)) else metric.of(cells)
        return metric.of(self._measured if metric.of_the_test else self._cells)

    def _require_defined(self, name: str) -> float:
        if math.isnan(value := self._value(name)):
            raise ValueError(f"{name} is undefined: there are no {METRICS[name].needs}")
        return value

    @property
    def tp(self) -> float:
        """Positives that the test found."""
        return self._cells[0]

    @property
    def fp(self) -> float:
        """Negatives that it flagged."""
        return self._cells[1]

    @property
    def fn(self) -> float:
        """Positives that it missed."""
        return self._cells[2]

    @property
    def tn(self) -> float:
        """Negatives that it cleared."""
        return self._cells[3]

    @property
    def prevalence(self) -> float:
        """P(positive): the prior."""
        return self._value("prevalence")

    @property
    def recall(self) -> float:
        """P(flagged | positive), also called `sensitivity`."""
        return self._value("recall")

    @property
    def miss_rate(self) -> float:
        """P(cleared | positive), also called `type_ii_error`."""
        return self._value("miss_rate")

    @property
    def specificity(self) -> float:
        """P(cleared | negative)."""
        return self._value("specificity")

    @property
    def false_alarm(self) -> float:
        """P(flagged | negative), also called `type_i_error`."""
        return self._value("false_alarm")

    @property
    def precision(self) -> float:
        """P(positive | flagged): the posterior."""
        return self._value("precision")

    @property
    def negative_predictive_value(self) -> float:
        """P(negative | cleared)."""
        return self._value("negative_predictive_value")

    @property
    def accuracy(self) -> float:
        """P(the test is right)."""
        return self._value("accuracy")

    @property
    def f1(self) -> float:
        """The harmonic mean of precision and recall."""
        return self._value("f1")

    @property
    def positive_likelihood_ratio(self) -> float:
        """What a flag multiplies the odds by: recall / false_alarm."""
        return self._value("positive_likelihood_ratio")

    @property
    def negative_likelihood_ratio(self) -> float:
        """What a clear result multiplies the odds by: miss_rate / specificity."""
        return self._value("negative_likelihood_ratio")

    sensitivity, type_i_error, type_ii_error = recall, false_alarm, miss_rate

    def to_dict(self, level: float = 0.95) -> dict[str, list[Any]]:
        """Return the columns ``metric``, ``value``, ``low`` and ``high``; NaN where undefined."""
        return columns(self._rows(level))

    def _rows(self, level: float) -> Iterator[dict[str, Any]]:
        for name in METRICS:
            bounded = not math.isnan(value := self._value(name)) and self._counted
            low, high = self.interval(name, level) if bounded else (math.nan, math.nan)
            yield {"metric": name, "value": value, "low": low, "high": high}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the four cells."""
        cells = np.array([[self.tp, self.fn], [self.fp, self.tn]])
        return _plots.matrix(cells, ("positive", "negative"), ax)

    def plot_precision(self, ax: Axes | None = None) -> Axes:
        """Draw precision against prevalence, with its 95% band if there are counts."""
        name = "positive_likelihood_ratio"
        ratio = self._require_defined(name)
        band = self.interval(name) if self._counted else None
        return _plots.precision_curve(ratio, band, self.prevalence, ax)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConfusionMatrix) and vars(self) == vars(other)

    def __repr__(self) -> str:
        digits = ".15g" if self._counted and self._prevalence is None else ".6g"
        pairs = zip(("tp", "fp", "fn", "tn"), self._cells, strict=True)
        return f"ConfusionMatrix({', '.join(f'{name}={cell:{digits}}' for name, cell in pairs)})"

    def __str__(self) -> str:
        lines = [repr(self)]
        for name, metric in METRICS.items():
            if math.isnan(value := self._value(name)):
                lines.append(f"{name:26} undefined: no {metric.needs}")
            elif self._counted:
                low, high = self.interval(name)
                lines.append(f"{name:26} {value:<10.4g} 95%: {low:.4g} to {high:.4g}")
            else:
                lines.append(f"{name:26} {value:.4g}")
        return "\n".join(lines)


class MulticlassMatrix(Mapping[Any, ConfusionMatrix]):
    """The outcomes for three or more classes, from `ConfusionMatrix.from_labels`.

    It maps each label to the `ConfusionMatrix` of that class against the rest.

    Attributes
    ----------
    labels : tuple
        The classes.
    counts : ndarray
        A row for each true class, and a column for each predicted one.

    Examples
    --------
    >>> matrix = ConfusionMatrix.from_labels(["a", "b", "c", "c"], ["a", "b", "c", "a"])
    >>> matrix.accuracy, matrix["a"].precision, matrix.recall
    (0.75, 0.5, {'a': 1.0, 'b': 1.0, 'c': 0.5})
    """

    def __init__(self, labels: Sequence[Any], counts: Array, counted: bool) -> None:
        self.labels, self.counts, self._counted = tuple(labels), counts, counted
        counts.flags.writeable = False
        tp = counts.diagonal()
        errors = counts - np.diag(tp)
        fp, fn = errors.sum(0), errors.sum(1)
        tn = np.maximum(counts.sum() - tp - fp - fn, 0)  # Weights may round to just below 0.
        self._classes = {
            label: from_cells(*cells, counted=counted)
            for label, *cells in zip(labels, tp, fp, fn, tn, strict=True)
        }

    @property
    def accuracy(self) -> float:
        """The share of cases that were given their true class."""
        return float(self.counts.trace() / self.counts.sum())

    @property
    def recall(self) -> dict[Any, float]:
        """Each class's recall."""
        return self.per_class("recall")

    @property
    def precision(self) -> dict[Any, float]:
        """Each class's precision."""
        return self.per_class("precision")

    @property
    def specificity(self) -> dict[Any, float]:
        """Each class's specificity."""
        return self.per_class("specificity")

    @property
    def f1(self) -> dict[Any, float]:
        """Each class's F1."""
        return self.per_class("f1")

    def per_class(self, metric: str) -> dict[Any, float]:
        """Return any metric of `ConfusionMatrix` for each class."""
        one_of(metric, "metric", [*METRICS, *ALIASES])
        return {label: getattr(matrix, metric) for label, matrix in self.items()}

    def average(self, metric: str, kind: Literal["macro", "weighted"] = "macro") -> float:
        """Return the mean of a metric over the classes, equally or by their numbers of cases.

        It is NaN if the metric is undefined for a class that counts.
        """
        values = np.array(list(self.per_class(metric).values()))
        if one_of(kind, "kind", ("macro", "weighted")) == "macro":
            return float(values.mean())
        cases = self.counts.sum(1)
        return float(np.average(values[cases > 0], weights=cases[cases > 0]))

    def interval(
        self, metric: str, level: float = 0.95
    ) -> tuple[float, float] | dict[Any, tuple[float, float]]:
        """Return the credible interval of `accuracy`, or each class's for any other metric.

        It is (NaN, NaN) for a class whose metric is undefined.
        """
        values = self.per_class(metric)
        if metric == "accuracy":
            right = self.counts.trace()
            wrong = max(self.counts.sum() - right, 0)
            return from_cells(right, 0, wrong, 0, counted=self._counted).interval("recall", level)
        undefined = (math.nan, math.nan)
        return {
            label: undefined if math.isnan(value) else self[label].interval(metric, level)
            for label, value in values.items()
        }

    def to_dict(self, level: float = 0.95) -> dict[str, list[Any]]:
        """Return each class's `ConfusionMatrix.to_dict`, after a column ``label``."""
        return columns(
            {"label": label, **row} for label, matrix in self.items() for row in matrix._rows(level)
        )

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the counts."""
        return _plots.matrix(self.counts, self.labels, ax)

    def __getitem__(self, label: Any) -> ConfusionMatrix:
        index = None if label in self._classes else find(label, self.labels)
        return self._classes[label if index is None else self.labels[index]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        shown = (
            self.counts.astype(np.int64)
            if self._counted and self.counts.max() < 2**53
            else self.counts
        )
        counts = np.array2string(shown, precision=4, suppress_small=True)
        return f"MulticlassMatrix of {listing(self.labels)}; rows are true classes\n{counts}"


def _cell(value: float, name: str) -> float:
    return real(value, name, 0, 1e300)  # So that sums of cells are finite.


def from_cells(*cells: float, counted: bool) -> ConfusionMatrix:
    """Return the matrix of (tp, fp, fn, tn), which are sums of whole weights if `counted`."""
    matrix = ConfusionMatrix(tp=cells[0], fp=cells[1], fn=cells[2], tn=cells[3])
    matrix._counted &= counted
    return matrix
