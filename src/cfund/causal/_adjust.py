"""The back-door formula on discrete confounders, with no model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations, islice
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array
from cfund._plotting import axes, literal
from cfund._tables import Categories, Table, listing
from cfund.causal._dagitty import Node
from cfund.causal._errors import PositivityError
from cfund.causal._graph import Graph, choose_confounders
from cfund.causal._report import (
    MOST_LINES,
    Estimate,
    aligned,
    draw_intervals,
    dropped_note,
    fraction,
    proportion,
    show,
    symmetric,
)
from cfund.causal._rows import Rows, describe, is_binary, key_of, one_row_each, strata, values_at

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIE = 1e-12  # Differences below this share of the means are rounding.


def adjust(
    table: Any,
    treatment: Node,
    outcome: Node,
    confounders: Any = None,
    *,
    graph: Graph | str | None = None,
    weights: Any = None,
    positive: Any = None,
    missing: str = "raise",
    level: float = 0.95,
) -> Adjustment:
    """Return the mean outcome under each treatment: Σz E(outcome | treatment, z) P(z).

    Parameters
    ----------
    table : table
    treatment, outcome : str
        Column names. The treatment may have any number of levels.
    confounders : names, optional
        Columns whose combinations of values are the strata.
    graph : Graph or str, optional
        Chooses the confounders or, if they are given, checks them.
    weights : str or array, optional
        How many cases each row stands for. Fractions give the same means, but no intervals.
    positive : optional
        The label to count, where the outcome holds labels.
    missing : {"raise", "drop"}
        What to do about rows with a missing cell.
    level : float
        The intervals' coverage.

    Raises
    ------
    PositivityError
        If a stratum lacks one of the treatments.

    Examples
    --------
    >>> stones = {
    ...     "surgery": ["open"] * 4 + ["keyhole"] * 4,
    ...     "size": ["small", "small", "large", "large"] * 2,
    ...     "cured": [1, 0] * 4,
    ...     "count": [81, 6, 192, 71, 234, 36, 55, 25],
    ... }
    >>> result = adjust(stones, "surgery", "cured", ["size"], weights="count")
    >>> result.crude["open"], result.adjusted["open"], result.reversal
    (0.7800 [0.7337, 0.8202], 0.8325 [0.7905, 0.8676], True)
    """
    level = fraction(level, "level")
    data = Table(table)
    names = choose_confounders(data, treatment, outcome, confounders, graph)
    rows = Rows(data, [treatment, outcome, *names], weights=weights, missing=missing)
    cells = _Cells(rows, treatment, names, rows.outcome(outcome, positive))
    subject = outcome if positive is None else describe({outcome: positive})
    return Adjustment(cells, treatment, subject, rows.dropped(treatment), level)


class _Cells:
    """The count, mean and sum of squared deviations of the outcome, by (stratum, treatment)."""

    def __init__(self, rows: Rows, treatment: Node, confounders: list[Node], y: Array) -> None:
        arms, weights = rows.categories(treatment), rows.weights
        columns = {name: rows.categories(name) for name in confounders}
        self.levels, self.confounders = arms.labels, tuple(columns)
        if len(self.levels) < 2:
            raise ValueError(f"every row has {treatment}={self.levels[0]!r}; nothing to compare")
        stratum, size = strata(columns.values(), len(y))
        _check_positivity(treatment, arms, columns, stratum, weights)
        cell = stratum * len(self.levels) + arms.codes

        def total(values: Array) -> Array:
            return np.bincount(cell, values if weights is None else values * weights)

        count = np.bincount(cell, weights)
        mean = total(y) / count
        self.squares: Array = total((y - mean[cell]) ** 2).reshape(size, -1)
        self.count: Array = count.reshape(size, -1)
        self.mean: Array = mean.reshape(size, -1)
        self.share: Array = self.count.sum(1) / count.sum()
        self.binary = is_binary(y)
        self.whole = rows.has_counts
        self.keys = one_row_each(columns, stratum)


def _check_positivity(
    treatment: Node,
    arms: Categories,
    columns: Mapping[Node, Categories],
    stratum: Array,
    weights: Array | None,
) -> None:
    pair, pairs = strata([*columns.values(), arms], len(stratum))
    owner = np.empty(pairs, np.intp)
    owner[pair] = stratum
    lacking = np.bincount(owner) < len(arms.labels)
    if not lacking.any():
        return
    sizes = np.bincount(stratum, weights)
    worst = np.argmax(sizes * lacking)
    inside = stratum == worst
    absent = np.setdiff1d(np.arange(len(arms.labels)), arms.codes[inside])
    others = ""
    if lacking.sum() > 1:
        share = sizes[lacking].sum() / sizes.sum()
        others = f" In all, {lacking.sum():,} strata with {share:.1%} of the rows lack a treatment."
    raise PositivityError(
        f"the stratum {describe(values_at(columns, int(inside.argmax())))} "
        f"({sizes[worst]:,.10g} of {sizes.sum():,.10g} rows, {sizes[worst] / sizes.sum():.1%}) "
        f"has no row with {treatment}={listing(arms.labels[i] for i in absent)}, so its outcome "
        f"under that treatment is unknown.{others} Merge strata, leave those rows out (which "
        "changes the population), or use causal.effect for numeric confounders or target='att'"
    )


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

    def __init__(
        self, cells: _Cells, treatment: Node, outcome: Node, dropped: dict[Any, float], level: float
    ) -> None:
        self._cells, self._treatment, self._outcome = cells, treatment, outcome
        self.confounders, self.dropped, self.level = cells.confounders, dropped, level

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
        levels = self._cells.levels
        if a == b or a not in levels or b not in levels:
            raise ValueError(f"a and b must be two of {listing(levels)}; got {a!r} and {b!r}")
        i, j = levels.index(a), levels.index(b)
        gaps = self._cells.mean[:, i] - self._cells.mean[:, j]
        variance = self._within[i] + self._within[j] + self._between(gaps)
        if self._cells.binary:  # Newcombe's interval, which keeps a width at rates of 0 and 1.
            first, second = self.adjusted[a], self.adjusted[b]
            apart = first.stderr**2 + second.stderr**2
            scale = math.sqrt(variance / apart) if apart else 1.0
            down = math.hypot(first - first.interval[0], second.interval[1] - second) * scale
            up = math.hypot(first.interval[1] - first, second - second.interval[0]) * scale
            value = first - second
            return Estimate(value, math.sqrt(variance), (value - down, value + up))
        dof = self._cells.count[:, [i, j]].sum() - 2
        return symmetric(self.adjusted[a] - self.adjusted[b], variance, self.level, dof)

    def __repr__(self) -> str:
        cells = self._cells
        title = f"Mean of {self._outcome} by {self._treatment}"
        rows = [["", "share", *cells.levels]]
        widest = max(self.adjusted.values(), key=lambda each: each.stderr)
        for label, share, means in self._rows():
            rows.append([label, share, *(show(mean, like=widest) for mean in means.values())])
        if (hidden := len(cells.share) - MOST_LINES) > 0:
            rows.insert(-1, [f"({hidden:,} more)", *[""] * (len(cells.levels) + 1)])
        note = f"{self.level * 100:g}% intervals" if cells.whole else "weights are not whole counts"
        lines = [f"{title} ({note})", *aligned(rows)]
        if self.dropped:
            lines.append(f"Dropped as incomplete: {dropped_note(self.dropped, self._treatment)}.")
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
        ax = axes(ax, (7, 1.4 + 0.22 * len(rows) * min(len(levels), 4)))
        heights = np.arange(len(rows))
        for index, label in enumerate(levels):
            shift = 0.5 * ((index + 0.5) / len(levels) - 0.5)
            draw_intervals(ax, [means[label] for _, _, means in rows], heights + shift)
        dots = ax.lines[-len(levels) :]
        for height in (0.5, len(rows) - 1.5):
            ax.axhline(height, color="0.8", linewidth=0.8)
        labels = [literal(f"{label} ({share})" if share else label) for label, share, _ in rows]
        ax.set_yticks(heights, labels)
        ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=literal(f"Mean of {self._outcome}"))
        ax.set_title("Simpson's reversal" if self.reversal else "")
        names, title = map(literal, levels), literal(self._treatment)
        ax.legend(dots, names, title=title, loc="upper left", bbox_to_anchor=(1, 1))
        return ax

    def _rows(self) -> list[tuple[str, str, dict[Any, Estimate]]]:
        """Return the label, share and means of each line that is shown."""
        share = self._cells.share
        shown = np.sort(np.argsort(-share, kind="stable")[: MOST_LINES if self.confounders else 0])
        middle = [
            (describe(values_at(self._cells.keys, i)), f"{share[i]:.1%}", self._stratum(i))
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


def _over(top: Array, bottom: Array) -> Array:
    """Divide, with NaN where `bottom` is not positive."""
    return top / np.where(bottom > 0, bottom, np.nan)
