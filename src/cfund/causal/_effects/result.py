"""What every result of `effect` has: the estimate, its subgroups, a table and a plot."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cfund._checks import Array, one_of
from cfund._labels import position
from cfund._plotting import literal
from cfund.causal._intervals import Pair, correlation
from cfund.causal._report import (
    Estimate,
    aligned,
    draw_intervals,
    estimate_columns,
    labelled_rows,
    show,
    subject,
)
from cfund.causal._rows import Node, describe

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MEASURES = ("difference", "risk ratio", "odds ratio")


class Figure(NamedTuple):
    """One line of a result's table: a measure of one arm, or of one arm against another."""

    measure: str
    treatment: Any
    versus: Any
    value: Estimate
    rows: int


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(ABC):
    """The attributes that `Effect` and `InstrumentEffect` share. `Effect` describes them."""

    level: float
    treatment: Node
    outcome: Node
    positive: Any
    confounders: tuple[Node, ...]
    from_graph: bool
    columns: dict[Node, str]
    dropped: dict[Any, float]
    used: Array
    clusters: int | None
    has_survey_weights: bool
    by: tuple[Node, ...] = ()
    subgroups: dict[Any, Self] = field(default_factory=dict)
    _subgroup_covariance: Array = field(default_factory=lambda: np.zeros((0, 0)))

    @property
    @abstractmethod
    def difference(self) -> Estimate:
        """The estimate, with its standard error and interval."""

    @abstractmethod
    def _figures(self) -> Iterator[Figure]: ...

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _method(self) -> str: ...

    @property
    def estimate(self) -> float:
        """The difference that the treatment makes to the mean outcome."""
        return float(self.difference)

    @property
    def stderr(self) -> float:
        """The estimate's standard error, which allows for the fitting of the models."""
        return self.difference.stderr

    @property
    def interval(self) -> tuple[float, float]:
        """Limits that hold the effect with probability `level`, if the assumptions hold."""
        return self.difference.interval

    def subgroup_difference(self, a: Any, b: Any) -> Estimate:
        """Return the effect in subgroup `a` less that in `b`, which tests whether they differ."""
        if not self.subgroups:
            raise ValueError("there are no subgroups; pass by= to effect")
        keys, results = list(self.subgroups), list(self.subgroups.values())
        i, j = (position(key, keys, "subgroups") for key in (a, b))
        if i == j:
            raise ValueError(f"a and b must be different subgroups, but both are {a!r}")
        covariance = self._subgroup_covariance
        shared = correlation(covariance[i, i], covariance[j, j], covariance[i, j])
        return Pair(results[i].difference, results[j].difference, shared).difference()

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the estimates as a dict of columns, which pandas, Polars and PyArrow all take.

        The columns are ``subgroup`` (with `by`), ``measure``, ``treatment``, ``versus``, ``rows``,
        ``estimate``, ``stderr``, ``low`` and ``high``.
        """
        lines = [(name, each) for name, result in self._analyses() for each in result._figures()]
        table: dict[str, list[Any]] = {"subgroup": [name for name, _ in lines]} if self.by else {}
        for column in ("measure", "treatment", "versus", "rows"):
            table[column] = [getattr(each, column) for _, each in lines]
        return table | estimate_columns([each.value for _, each in lines])

    def plot(self, ax: Axes | None = None, *, measure: str = "difference") -> Axes:
        """Plot the effect and that in each subgroup, with their intervals.

        `measure` may also be ``"risk ratio"`` or ``"odds ratio"``, for an outcome of 0 and 1.
        """
        own = list(self._figures())
        one_of(measure, "measure", [m for m in MEASURES if any(m == each.measure for each in own)])
        is_one = sum(each.measure == measure for each in own) == 1
        analyses = [("crude", f"crude {measure}", self), (self._method(), measure, self)]
        analyses += [(name, measure, result) for name, result in self._analyses()[1:]]
        lines = [
            (name if is_one else f"{name}: {each.treatment!r} against {each.versus!r}", each)
            for name, wanted, result in analyses
            for each in result._figures()
            if each.measure == wanted
        ]
        ax = labelled_rows(ax, [name for name, _ in lines], 6.5, 0.35)
        values = [each.value for _, each in lines]
        crude = sum(each.measure != measure for _, each in lines)
        draw_intervals(ax, values[:crude], range(crude), color="0.5")
        draw_intervals(ax, values[crude:], range(crude, len(lines)))
        ax.axvline(measure != "difference", color="0.7", linewidth=0.8, zorder=0)
        figures = ax.secondary_yaxis("right")
        figures.set_ticks(range(len(lines)), [show(v, like=values[crude]) for v in values])
        figures.tick_params(length=0)
        name = f"Difference in the {subject(self.outcome, self.positive)}"
        if measure != "difference":
            name = f"{measure.capitalize()} for {self.outcome}"
            name += f"={self.positive!r}" * (self.positive is not None)
            _ratio_axis(ax)
        ax.set_xlabel(literal(f"{name} ({self.level * 100:g}% interval)"))
        ax.set_title(literal(self._title()))
        return ax

    def _analyses(self) -> list[tuple[str, Self]]:
        """Return this result and each subgroup's, with their names."""
        found: list[tuple[str, Self]] = [("all", self)]
        for key, result in self.subgroups.items():
            values = key if len(self.by) > 1 else [key]
            found.append((describe(dict(zip(self.by, values, strict=True))), result))
        return found

    def _subgroup_lines(self) -> list[str]:
        rows = [
            [f"  {name}", f"{each.rows:,} rows", _arms(each), repr(each.value)]
            for name, result in self._analyses()[1:]
            for each in result._figures()
            if each.measure == "difference"
        ]
        return ["", "Subgroups", *aligned(rows)] if rows else []

    def _design_lines(self, models: str) -> list[str]:
        """Return what was adjusted for, and how the rows were sampled."""
        lines = [f"No adjustment{' is needed, by the graph' * self.from_graph}."]
        if self.confounders:
            lines = [f"Confounders{', chosen by the graph' * self.from_graph} ({models})"]
            lines += aligned([[f"  {name}", how] for name, how in self.columns.items()])
        if self.has_survey_weights:
            lines.append("The rows have survey weights.")
        if self.clusters is not None:
            lines.append(f"The intervals allow for {self.clusters:,} clusters.")
        return lines


def _arms(figure: Figure) -> str:
    return "" if figure.versus is None else f"{figure.treatment!r} against {figure.versus!r}"


def _ratio_axis(ax: Axes) -> None:
    """Make the horizontal axis logarithmic, with plain numbers at its ticks."""
    ax.set_xscale("log")
    low, high = ax.get_xlim()
    steps = [1] if high > 300 * low else [1, 2, 5] if high > 8 * low else [1, 1.5, 2, 3, 5, 7]
    ticks = np.outer(10.0 ** np.arange(-9, 10), steps).ravel()
    if high < 2.5 * low:
        ticks = np.arange(0.4, 2.55, 0.2 if high > 1.8 * low else 0.1)
    ticks = ticks[(ticks >= low) & (ticks <= high)]
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.minorticks_off()
