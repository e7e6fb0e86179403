"""What `effect` returns: the estimate, and what a reader needs to judge it."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array
from cfund._plotting import axes, literal
from cfund.causal._effects.overlap import ENOUGH_ROWS, Balance
from cfund.causal._report import (
    MOST_LINES,
    Estimate,
    aligned,
    draw_intervals,
    dropped_note,
    labelled_rows,
    show,
    subject,
)
from cfund.causal._rows import Node

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METHODS = {"aipw": "AIPW", "ipw": "IPW", "regression": "regression"}
_TARGETS = {"ate": "Average effect", "att": "Effect on the treated"}
_IMBALANCE = 0.1  # The customary bound on a standardised difference.
_LOG_RATIO_PER_SD = 0.91  # VanderWeele and Ding (2017), for a continuous outcome.


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Effect:
    """An effect, with its uncertainty and diagnostics.

    Dicts by arm are keyed by the treatment's two values, the control's first.

    Attributes
    ----------
    estimate, stderr : float
        The difference in mean outcome, and its sandwich standard error, which allows for the
        fitting of the models.
    interval : (float, float)
        It covers the effect with probability `level`, if no confounder is missing.
    stderr_known_weights : float
        The standard error were the propensities known, as weighted regression reports it.
    crude : Estimate
        The difference in means with no adjustment.
    means : dict of Estimate
        The target population's mean outcome under each arm.
    positive : object
        The outcome's label that was counted; None if it holds numbers.
    outcome_scale : float or None
        The outcome's standard deviation; None if it is 0 or 1.
    confounders : tuple
        The columns adjusted for; `from_graph` says whether a graph chose them.
    columns, models : dict of str
        How each confounder was treated, and which models were fitted.
    dropped, trimmed : dict
        Rows left out by arm, for a missing cell (under None if it is the treatment) or by `trim`.
    clipped : int
        Rows whose propensity `clip` changed.
    overlap_failures : tuple of str
        What would have been an error without `extrapolate` or `clip`.
    balance : dict
        Each term's standardised difference between the arms, ``.before`` and ``.after`` weighting.
    used : array of bool
        Which of the table's rows were used.
    treated, propensity, weights : array
        For each row that was used.
    """

    estimate: float
    stderr: float
    interval: tuple[float, float]
    stderr_known_weights: float
    level: float
    crude: Estimate
    means: dict[Any, Estimate]
    method: str
    target: str
    treatment: Node
    outcome: Node
    positive: Any
    outcome_scale: float | None
    confounders: tuple[Node, ...]
    from_graph: bool
    columns: dict[Node, str]
    models: dict[str, str]
    dropped: dict[Any, float]
    trimmed: dict[Any, int]
    clipped: int
    overlap_failures: tuple[str, ...]
    balance: dict[str, Balance]
    used: Array
    treated: Array
    propensity: Array
    weights: Array

    @property
    def rows(self) -> dict[Any, int]:
        """The number of rows used, by arm."""
        return {label: len(rows) for label, rows in self._by_arm(self.treated).items()}

    @property
    def overlap(self) -> dict[Any, tuple[float, float]]:
        """The lowest and highest propensity, by arm."""
        arms = self._by_arm(self.propensity)
        return {label: (float(each.min()), float(each.max())) for label, each in arms.items()}

    @property
    def effective_sample_size(self) -> dict[Any, float]:
        """(Σw)² / Σw² by arm: the number of unweighted rows that would be as precise."""
        arms = self._by_arm(self.weights)
        return {label: float(w.sum() ** 2 / (w @ w)) for label, w in arms.items()}

    @property
    def e_value(self) -> float:
        """How strong an unmeasured confounder would have to be to explain the estimate away.

        It is a risk ratio, with both the treatment and the outcome. For an outcome that is not 0
        or 1, it rests on an approximate conversion of the standardised effect.
        """
        return _e_value(self._log_ratio()[0])

    @property
    def e_value_interval(self) -> float:
        """The E-value of the interval's end nearest to no effect; 1 if it includes no effect."""
        log_ratio, half_width = self._log_ratio()
        if self.interval[0] <= 0 <= self.interval[1]:
            return 1.0
        return _e_value(max(abs(log_ratio) - half_width, 0))

    def __repr__(self) -> str:
        control, treated = self.means
        models = "; ".join(f"{role} model {model}" for role, model in self.models.items())
        lines = [
            f"{_TARGETS[self.target]} of {self.treatment} ({treated!r} against {control!r}) on "
            f"the {subject(self.outcome, self.positive)}, by {_METHODS[self.method]}",
            *aligned(
                [
                    ["  estimate", f"{self._estimate!r} ({self.level * 100:g}% interval)"],
                    ["  standard error", f"{self.stderr:.4g} ({self._stderr_kind})"],
                    ["  crude difference", show(self.crude, like=self._estimate)],
                    ["  E-value", f"{self.e_value:.2f} (interval {self.e_value_interval:.2f})"],
                ]
            ),
            "",
            *aligned(self._arm_table()),
            "",
        ]
        source = ", chosen by the graph" * self.from_graph
        if not self.confounders:
            lines.append(f"No adjustment{' is needed, by the graph' * self.from_graph}.")
        else:
            lines.append(f"Confounders{source} ({models})")
            lines += aligned([[f"  {name}", how] for name, how in self.columns.items()])
            before, after = (max(abs(each[i]) for each in self.balance.values()) for i in (0, 1))
            lines.append(f"Largest imbalance: {before:.2f} SD before weighting, {after:.2f} after.")
        if None in self.dropped:
            lines.append(
                f"Also dropped: {dropped_note({None: self.dropped[None]}, self.treatment)}."
            )
        if self.confounders and (fewest := min(self.effective_sample_size.values())) < ENOUGH_ROWS:
            lines.append(f"An arm has {fewest:.0f} effective rows: the interval may be too narrow.")
        if self.clipped:
            lines.append(f"Clipping changed {self.clipped:,} propensities, which biases weights.")
        for cause in self.overlap_failures:
            lines.append(textwrap.fill(f"Overlap fails: {cause}.", 100, subsequent_indent="  "))
        return "\n".join(lines)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the crude difference and the effect, with their intervals."""
        ax = labelled_rows(ax, ["crude", _METHODS[self.method]], 5.5, 0.4)
        ax.axvline(0, color="0.7", linewidth=0.8)
        draw_intervals(ax, [self.crude], [0], color="0.5")
        draw_intervals(ax, [self._estimate], [1])
        ax.set_xlabel(literal(f"Difference in the {subject(self.outcome, self.positive)}"))
        ax.set_title(literal(f"{_TARGETS[self.target]} of {self.treatment}"))
        return ax

    def plot_overlap(self, ax: Axes | None = None) -> Axes:
        """Plot each arm's propensities, the treated upwards and the controls downwards."""
        ax = axes(ax, (6, 3.6))
        edges = np.linspace(0, 1, 41)
        arms = self._by_arm(self.propensity)
        bars = [
            ax.stairs(sign * np.histogram(values, edges)[0] / len(values), edges, fill=True)
            for sign, values in zip((-1, 1), arms.values(), strict=True)
        ]
        ax.yaxis.set_major_formatter(lambda value, _: f"{abs(value):.0%}")
        ax.set(xlim=(0, 1), xlabel="Propensity", ylabel="Share of the arm")
        ax.legend(bars[::-1], [literal(f"{self.treatment}={label!r}") for label in reversed(arms)])
        return ax

    def plot_balance(self, ax: Axes | None = None) -> Axes:
        """Plot the least balanced terms' standardised differences, before and after weighting."""
        terms = sorted(self.balance, key=lambda t: -max(map(abs, self.balance[t])))[:MOST_LINES]
        ax = labelled_rows(ax, terms, 5, 0.25)
        ax.axvspan(-_IMBALANCE, _IMBALANCE, color="0.92")
        ax.axvline(0, color="0.7", linewidth=0.8)
        heights = range(len(terms))
        before, after = ([self.balance[term][i] for term in terms] for i in (0, 1))
        ax.plot(before, heights, "o", color="0.4", markerfacecolor="none", label="before weighting")
        ax.plot(after, heights, "o", label="after")
        ax.set_xlabel("Treated less control, in standard deviations")
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
        return ax

    @property
    def _estimate(self) -> Estimate:
        return Estimate(self.estimate, self.stderr, self.interval)

    @property
    def _stderr_kind(self) -> str:
        if not self.confounders:
            return "Welch"
        if self.method != "ipw":
            return "sandwich"
        return f"sandwich, weights as estimated; {self.stderr_known_weights:.4g} if taken as known"

    def _arm_table(self) -> list[list[str]]:
        figures = {
            "rows": [f"{count:,}" for count in self.rows.values()],
            "dropped as incomplete": [f"{self.dropped[label]:,}" for label in self.means],
            "trimmed": [f"{count:,}" for count in self.trimmed.values()],
            "effective rows": [f"{size:,.0f}" for size in self.effective_sample_size.values()],
            "propensities": [f"{low:.3g} to {high:.3g}" for low, high in self.overlap.values()],
            "adjusted mean": [show(mean, like=self._estimate) for mean in self.means.values()],
        }
        heading = ["", *(f"{self.treatment}={label!r}" for label in self.means)]
        return [heading, *([f"  {name}", *cells] for name, cells in figures.items() if cells)]

    def _by_arm(self, values: Array) -> dict[Any, Array]:
        return dict(zip(self.means, (values[~self.treated], values[self.treated]), strict=True))

    def _log_ratio(self) -> tuple[float, float]:
        """Return the effect as a log risk ratio, and half the width of its interval."""
        half_width = (self.interval[1] - self.interval[0]) / 2
        if self.outcome_scale is not None:
            scale = _LOG_RATIO_PER_SD / self.outcome_scale if self.outcome_scale else 0.0
            return scale * self.estimate, scale * half_width
        control, treated = self.means.values()
        if min(control, treated) <= 0 or not self.stderr:
            return math.nan, math.nan
        covariance = (control.stderr**2 + treated.stderr**2 - self.stderr**2) / 2
        variance = (control.stderr / control) ** 2 + (treated.stderr / treated) ** 2
        variance = max(variance - 2 * covariance / (control * treated), 0)
        return math.log(treated / control), math.sqrt(variance) * half_width / self.stderr


def _e_value(log_ratio: float) -> float:
    with np.errstate(over="ignore"):
        ratio = np.exp(abs(log_ratio))
        return float(ratio + np.sqrt(ratio * (ratio - 1)))
