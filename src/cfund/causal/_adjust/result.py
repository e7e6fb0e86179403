"""What `adjust` returns: crude, per-stratum and adjusted figures with their intervals."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array, listing
from cfund._labels import find, position
from cfund._plotting import literal
from cfund.causal._adjust.strata import Cells
from cfund.causal._intervals import Pair, correlation, proportion, symmetric
from cfund.causal._report import (
    MOST_LINES,
    Estimate,
    aligned,
    draw_intervals,
    dropped_note,
    estimate_columns,
    labelled_rows,
    show,
)
from cfund.causal._rows import describe, key_of, percent, values_at

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIE = 1e-12  # Differences below this share of the means are rounding.


class Adjustment:
    """The crude, per-stratum and adjusted mean outcomes that `adjust` found.

    Each figure is an `Estimate`: a float with ``.stderr`` and ``.interval``.

    Attributes
    ----------
    crude, adjusted : dict
        For each treatment, the mean among those who had it, and had everyone had it.
    confounders : tuple
    dropped : dict
        Rows left out for a missing cell, by treatment.
    level : float
    """

    def __init__(self, cells: Cells, subject: str, dropped: dict[Any, float], level: float) -> None:
        self._cells, self._subject = cells, subject[0].upper() + subject[1:]
        self.confounders, self.dropped, self.level = tuple(cells.keys), dropped, level

        count = cells.count.sum(0)
        crude = (cells.count * cells.mean).sum(0) / count
        squares = (cells.squares + cells.count * (cells.mean - crude) ** 2).sum(0)
        self.crude = dict(zip(cells.levels, map(self._mean, crude, squares, count), strict=True))

        # A cell of one row borrows the variance of its treatment's other cells, or the crude one.
        dof = count - len(cells.share)
        pooled = np.where(dof > 0, _over(cells.squares.sum(0), dof), _over(squares, count - 1))
        spread = np.where(cells.count > 1, _over(cells.squares, cells.count - 1), pooled)
        self._within = cells.share**2 @ (spread / cells.count)
        self.adjusted = {label: self._standardised(i) for i, label in enumerate(cells.levels)}

    @cached_property
    def strata(self) -> dict[Any, dict[Any, Estimate]]:
        """The mean by stratum, then treatment. Several confounders make tuples of values."""
        return {self._key(index): self._stratum(index) for index in range(len(self._cells.share))}

    @cached_property
    def shares(self) -> dict[Any, float]:
        """Each stratum's share of the rows."""
        return {self._key(index): share for index, share in enumerate(self._cells.share.tolist())}

    @cached_property
    def reversed_pairs(self) -> list[tuple[Any, Any]]:
        """Each (a, b) of treatments where a's mean is the higher adjusted, but the lower crude."""
        tie = _TIE * np.abs(self._cells.mean).max()
        return [
            (a, b)
            for b, a in combinations(sorted(self.adjusted, key=self.adjusted.__getitem__), 2)
            if min(self.adjusted[a] - self.adjusted[b], self.crude[b] - self.crude[a]) > tie
        ]

    @property
    def reversal(self) -> bool:
        """Whether adjusting reverses the order of two treatments: Simpson's paradox."""
        return bool(self.reversed_pairs)

    def difference(self, a: Any, b: Any) -> Estimate:
        """Return the adjusted mean under `a` less that under `b`: the effect of `a` against `b`."""
        pair = self._pair(a, b)
        if self._cells.binary:  # Newcombe's interval, which keeps a width at rates of 0 and 1.
            return pair.difference()
        arms = [position(label, self._cells.levels, "treatment") for label in (a, b)]
        variance, dof = pair.difference().stderr ** 2, self._cells.count[:, arms].sum() - 2
        return symmetric(pair.first - pair.second, variance, self.level, dof)

    def risk_ratio(self, a: Any, b: Any) -> Estimate:
        """Return the adjusted rate under `a` over that under `b`, for an outcome of 0 and 1."""
        return self._pair(a, b, of_rates=True).risk_ratio()

    def odds_ratio(self, a: Any, b: Any) -> Estimate:
        """Return the ratio of the odds of those rates."""
        return self._pair(a, b, of_rates=True).odds_ratio()

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the crude, per-stratum and adjusted means as a dict of columns.

        They are ``stratum``, ``treatment``, ``estimate``, ``stderr``, ``low`` and ``high``.
        """
        rows = self._rows(most=len(self._cells.share))
        return {
            "stratum": [label for label, _, means in rows for _ in means],
            "treatment": [level for _, _, means in rows for level in means],
        } | estimate_columns([mean for _, _, means in rows for mean in means.values()])

    def __repr__(self) -> str:
        cells = self._cells
        title = f"{self._subject} by {cells.treatment}"
        rows = [["", "share", *cells.levels]]
        widest = max(self.adjusted.values(), key=lambda each: each.stderr)
        for label, share, means in self._rows():
            rows.append([label, share, *(show(mean, like=widest) for mean in means.values())])
        if (hidden := len(cells.share) - MOST_LINES) > 0:
            rows.insert(-1, [f"({hidden:,} more)", *[""] * (len(cells.levels) + 1)])
        note = f"{self.level * 100:g}% intervals" if cells.whole else "weights are not whole counts"
        lines = [f"{title} ({note})", *aligned(rows)]
        if self.dropped:
            lines.append(f"Dropped as incomplete: {dropped_note(self.dropped, cells.treatment)}.")
        for a, b in islice(self.reversed_pairs, MOST_LINES):
            ahead = cells.mean[:, cells.levels.index(a)] > cells.mean[:, cells.levels.index(b)]
            lines.append(
                f"Simpson's reversal: {a} is below {b} in the crude means, but above it once "
                f"adjusted, and in {ahead.sum()} of {len(ahead)} strata."
            )
        return "\n".join(lines)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the crude means, those of the largest strata and the adjusted ones."""
        rows, levels = self._rows(), self._cells.levels
        labels = [f"{label} ({share})" if share else label for label, share, _ in rows]
        ax = labelled_rows(ax, labels, 6, 0.22 * min(len(levels), 4))
        heights = np.arange(len(rows))
        for index, label in enumerate(levels):
            shift = 0.5 * ((index + 0.5) / len(levels) - 0.5)
            draw_intervals(ax, [means[label] for _, _, means in rows], heights + shift)
        dots = ax.lines[-len(levels) :]
        for height in (0.5, len(rows) - 1.5):
            ax.axhline(height, color="0.8", linewidth=0.8)
        ax.set_xlabel(literal(self._subject))
        ax.set_title("Simpson's reversal" if self.reversal else "")
        names, title = map(literal, levels), literal(self._cells.treatment)
        ax.legend(dots, names, title=title, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _pair(self, a: Any, b: Any, of_rates: bool = False) -> Pair:
        cells = self._cells
        i, j = find(a, cells.levels), find(b, cells.levels)
        if i is None or j is None or i == j:
            raise ValueError(f"a and b must be two of {listing(cells.levels)}; got {a!r} and {b!r}")
        if of_rates and not cells.binary:
            raise ValueError("a ratio needs an outcome of 0 and 1, or a label to count")
        first, second = (self.adjusted[cells.levels[index]] for index in (i, j))
        # The two means are correlated through the strata's shares alone.
        own = self._between(cells.mean[:, i]) + self._between(cells.mean[:, j])
        shared = (own - self._between(cells.mean[:, i] - cells.mean[:, j])) / 2
        return Pair(first, second, correlation(first.stderr**2, second.stderr**2, shared))

    def _rows(self, most: int = MOST_LINES) -> list[tuple[str, str, dict[Any, Estimate]]]:
        """Return the label, share and means of each line that is shown."""
        share = self._cells.share
        shown = np.sort(np.argsort(-share, kind="stable")[: most if self.confounders else 0])
        middle = [
            (describe(values_at(self._cells.keys, i)), percent(share[i]), self._stratum(i))
            for i in shown
        ]
        return [("crude", "", self.crude), *middle, ("adjusted", "", self.adjusted)]

    def _key(self, stratum: int) -> Any:
        return key_of(list(values_at(self._cells.keys, stratum).values()))

    def _stratum(self, index: int) -> dict[Any, Estimate]:
        cells = self._cells
        means = map(self._mean, cells.mean[index], cells.squares[index], cells.count[index])
        return dict(zip(cells.levels, means, strict=True))

    def _mean(self, value: float, squares: float, count: float) -> Estimate:
        variance = squares / (count * (count - 1)) if count > 1 else math.nan
        return self._estimate(value, variance, count)

    def _standardised(self, index: int) -> Estimate:
        cells = self._cells
        value = float(cells.share @ cells.mean[:, index])
        variance = self._within[index] + self._between(cells.mean[:, index])
        count = 1 / (cells.share**2 @ (1 / cells.count[:, index]))  # Kish's effective size.
        if cells.binary and variance > _TIE**2:  # The number of trials that has this variance.
            count = value * (1 - value) / variance + 1
        return self._estimate(value, variance, count)

    def _between(self, means: Array) -> float:
        """Return the variance that a mean over strata gets from their shares being estimates."""
        cells = self._cells
        variance = cells.share @ (means - cells.share @ means) ** 2 / cells.count.sum()
        return float(variance) if cells.whole else math.nan

    def _estimate(self, value: float, variance: float, count: float) -> Estimate:
        if not self._cells.whole:
            return Estimate(value)
        if self._cells.binary:
            return proportion(value, variance, count, self.level)
        return symmetric(value, variance, self.level, count - 1)


class LabelAdjustment:
    """What `adjust` found for an outcome of text: the rate of each of its labels.

    It is an `Adjustment` with a dict by label in place of each figure, so that
    ``adjusted[treatment][label]`` is P(label | do(treatment)).

    Attributes
    ----------
    by_label : dict of Adjustment
        What ``positive=label`` gives.
    crude, adjusted, confounders, dropped, level
    """

    def __init__(self, by_label: dict[str, Adjustment]) -> None:
        self.by_label = by_label
        self._first = first = next(iter(by_label.values()))
        self.confounders, self.dropped, self.level = first.confounders, first.dropped, first.level
        self.crude = _transposed({label: each.crude for label, each in by_label.items()})
        self.adjusted = _transposed({label: each.adjusted for label, each in by_label.items()})

    @cached_property
    def strata(self) -> dict[Any, dict[Any, dict[str, Estimate]]]:
        """The rate by stratum, then treatment, then label."""
        strata = _transposed({label: each.strata for label, each in self.by_label.items()})
        return {key: _transposed(rates) for key, rates in strata.items()}

    @property
    def shares(self) -> dict[Any, float]:
        """Each stratum's share of the rows."""
        return self._first.shares

    @property
    def reversal(self) -> bool:
        """Whether adjusting reverses the order of two treatments, in the rate of any label."""
        return any(each.reversal for each in self.by_label.values())

    def difference(self, a: Any, b: Any) -> dict[str, Estimate]:
        """Return each label's adjusted rate under `a` less that under `b`."""
        return {label: each.difference(a, b) for label, each in self.by_label.items()}

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of `Adjustment.to_dict` for every label, after a column ``label``."""
        tables = [each.to_dict() for each in self.by_label.values()]
        labels = [label for label in self.by_label for _ in tables[0]["estimate"]]
        return {"label": labels} | {n: [x for each in tables for x in each[n]] for n in tables[0]}

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.by_label.values()))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the first label's rates; for another, use ``by_label[label].plot()``."""
        return self._first.plot(ax)


def _transposed(nested: Mapping[Any, Mapping[Any, Any]]) -> dict[Any, dict[Any, Any]]:
    """Return a dict of dicts with its two levels of keys swapped."""
    inner = next(iter(nested.values()))
    return {key: {outer: each[key] for outer, each in nested.items()} for key in inner}


def _over(top: Array, bottom: Array) -> Array:
    """Divide, with NaN where `bottom` is not positive."""
    return top / np.where(bottom > 0, bottom, np.nan)
