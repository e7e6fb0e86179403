"""What `effect` returns after adjusting: the estimates, and what a reader needs to judge them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfund._checks import Array, listing
from cfund._labels import position
from cfund.causal._effects.balance import Balance
from cfund.causal._effects.equations import KNOWN_WEIGHTS, ArmMeans
from cfund.causal._effects.overlap import ENOUGH_ROWS
from cfund.causal._effects.plots import draw_balance, draw_overlap
from cfund.causal._effects.result import MEASURES, Figure, Result
from cfund.causal._report import Estimate, aligned, dropped_note, show, subject

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_METHODS = {"aipw": "AIPW", "ipw": "IPW", "regression": "regression"}
_TARGETS = {"ate": "Average effect", "att": "Effect on the treated"}
_LOG_RATIO_PER_SD = 0.91  # VanderWeele and Ding (2017), for a continuous outcome.


class Contrast(NamedTuple):
    """The mean outcome under one arm against another.

    Attributes
    ----------
    difference : Estimate
    risk_ratio, odds_ratio : Estimate or None
        They need an outcome of 0 and 1.
    """

    difference: Estimate
    risk_ratio: Estimate | None = None
    odds_ratio: Estimate | None = None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Effect(Result):
    """An effect, with its uncertainty and diagnostics.

    Dicts by arm are keyed by the treatment's values, the control's first. With more than two,
    `estimate` and the like need ``treated=``; `contrasts` and `compare` do not.

    Attributes
    ----------
    arms : tuple
        The treatment's values.
    level : float
    positive : object
        The outcome's label that was counted; None if it holds numbers.
    outcome_scale : float or None
        The outcome's standard deviation; None if it is 0 or 1.
    confounders : tuple
        The columns adjusted for; `from_graph` says whether a graph chose them.
    columns, models : dict of str
        How each confounder was treated, and which models were fitted.
    subgroups : dict of Effect
        By the values of the columns `by`; tuples of them, if there are several.
    clusters : int or None
    dropped, trimmed, censored : dict
        Rows by arm that were left out for a missing cell (under None if it is the treatment), left
        out by `trim`, or used without an outcome.
    clipped : int
        Rows whose propensity `clip` changed.
    overlap_failures : tuple of str
        What would have been an error without `extrapolate`, `clip` or ``terms="linear"``.
    balance : dict
        The standardised difference between the arms, ``.before`` and ``.after`` weighting, of each
        term and of the least balanced range or value of each numeric column.
    used : array of bool
        Which of the table's rows were used.
    arm, propensity, weights : array
        For each row that was used: its index in `arms`, its chance of treatment (with more than two
        arms, a column for each), and its weight.
    """

    arms: tuple[Any, ...]
    method: str
    target: str
    outcome_scale: float | None
    models: dict[str, str]
    trimmed: dict[Any, int]
    censored: dict[Any, int]
    clipped: int
    overlap_failures: tuple[str, ...]
    balance: dict[str, Balance]
    arm: Array
    propensity: Array
    weights: Array
    _treated: int | None
    _adjusted: ArmMeans
    _crude: ArmMeans

    @cached_property
    def means(self) -> dict[Any, Estimate]:
        """The target population's mean outcome under each arm."""
        return {label: self._adjusted.estimate(arm) for arm, label in enumerate(self.arms)}

    @cached_property
    def contrasts(self) -> dict[Any, Contrast]:
        """Each of the other arms against the control."""
        return {label: self.compare(label, self.arms[0]) for label in self.arms[1:]}

    def compare(self, a: Any, b: Any) -> Contrast:
        """Return the effect of the treatment's value `a` against its value `b`."""
        i, j = (position(label, self.arms, f"the treatment {self.treatment!r}") for label in (a, b))
        if i == j:
            raise ValueError(f"a and b must be different values, but both are {a!r}")
        return Contrast(*self._adjusted.compare(i, j))

    @property
    def difference(self) -> Estimate:
        """The estimate, with its standard error and interval."""
        return self.contrasts[self.arms[self._main_arm]].difference

    @property
    def risk_ratio(self) -> Estimate:
        """The risk under treatment over that under control, for an outcome of 0 and 1."""
        return self._ratio(self.contrasts[self.arms[self._main_arm]].risk_ratio)

    @property
    def odds_ratio(self) -> Estimate:
        """The ratio of the odds of those risks; not a logistic regression's conditional one."""
        return self._ratio(self.contrasts[self.arms[self._main_arm]].odds_ratio)

    @property
    def crude(self) -> Estimate:
        """The difference in means with no adjustment."""
        return self._crude.compare(self._main_arm, 0)[0]

    @property
    def stderr_known_weights(self) -> float:
        """The sandwich standard error were the weights known, as weighted regression reports it."""
        if not self.confounders:
            return self.stderr
        return self._adjusted.stderr(self._main_arm, 0, KNOWN_WEIGHTS)

    @property
    def treated(self) -> Array:
        """Whether each row that was used is in the treated arm."""
        return np.asarray(self.arm == self._main_arm)

    @property
    def rows(self) -> dict[Any, int]:
        """The number of rows used, by arm."""
        return dict(zip(self.arms, np.bincount(self.arm).tolist(), strict=True))

    @property
    def overlap(self) -> dict[Any, tuple[float, float]]:
        """The lowest and highest propensity, by arm. Among several arms, it is the arm's own."""
        found = (self._chance(arm)[self.arm == arm] for arm in range(len(self.arms)))
        ranges = [(float(each.min()), float(each.max())) for each in found]
        return dict(zip(self.arms, ranges, strict=True))

    @property
    def effective_sample_size(self) -> dict[Any, float]:
        """(Σw)² / Σw² by arm: the number of unweighted rows that would be as precise."""
        sizes = np.bincount(self.arm, self.weights) ** 2 / np.bincount(self.arm, self.weights**2)
        return dict(zip(self.arms, sizes.tolist(), strict=True))

    @property
    def e_value(self) -> float:
        """How strong an unmeasured confounder would have to be to explain the estimate away.

        It is a risk ratio, with both the treatment and the outcome. For an outcome that is not 0
        or 1, it rests on an approximate conversion of the standardised effect.
        """
        return _e_value(self._log_ratios()[0])

    @property
    def e_value_interval(self) -> float:
        """The E-value of the interval's end nearest to no effect; 1 if it includes no effect."""
        _, low, high = self._log_ratios()
        return _e_value(np.clip(0, low, high))

    def plot_overlap(self, ax: Axes | None = None, *, arm: Any = None) -> Axes:
        """Plot the propensities on the scale of their log odds, the treated upwards.

        With more than two arms, they are the chances of `arm`: by default the treated, or the last.
        """
        index = self._treated or len(self.arms) - 1
        if arm is not None:
            index = position(arm, self.arms, f"the treatment {self.treatment!r}")
        names = [f"{self.treatment}={label!r}" for label in self.arms]
        label = "Propensity"
        if len(self.arms) == 2:
            index = 1
        else:
            names, label = ["others", names[index]], f"Propensity for {names[index]}"
        return draw_overlap(ax, self._chance(index), self.arm == index, self.weights, names, label)

    def plot_balance(self, ax: Axes | None = None) -> Axes:
        """Plot the least balanced terms' standardised differences, before and after weighting."""
        return draw_balance(ax, self.balance)

    def __repr__(self) -> str:
        versus = f"against {self.arms[0]!r}"
        versus = versus if self._treated is None else f"{self.arms[self._treated]!r} {versus}"
        models = "; ".join(f"{role} model {model}" for role, model in self.models.items())
        lines = [
            f"{self._title()} ({versus}) on the {subject(self.outcome, self.positive)}, by "
            f"{self._method()}",
            *(aligned(self._summary()) if self._treated else []),
            "",
            *aligned(self._arm_table()),
            *self._subgroup_lines(),
            "",
            *self._design_lines(models),
        ]
        if self.balance:
            before, after = (max(abs(each[i]) for each in self.balance.values()) for i in (0, 1))
            lines.append(f"Largest imbalance: {before:.2f} SD before weighting, {after:.2f} after.")
        if None in self.dropped:
            note = dropped_note({None: self.dropped[None]}, self.treatment)
            lines.append(f"Also dropped: {note}.")
        if self.confounders and (fewest := min(self.effective_sample_size.values())) < ENOUGH_ROWS:
            lines.append(
                f"An arm has only {fewest:.0f} effective rows, so much rests on the models."
            )
        if self.clipped:
            lines.append(f"Clipping changed {self.clipped:,} propensities, which biases weights.")
        for name, result in self._analyses():
            where = "" if result is self else f" where {name}"
            for cause in result.overlap_failures:
                text = f"Overlap fails{where}: {cause}."
                lines.append(textwrap.fill(text, 100, subsequent_indent="  "))
        return "\n".join(lines)

    @property
    def _main_arm(self) -> int:
        if self._treated is None:
            raise ValueError(
                f"{self.treatment!r} has {len(self.arms)} values ({listing(self.arms)}), and so "
                "several effects; see contrasts or compare(a, b), or name one with treated="
            )
        return self._treated

    def _ratio(self, ratio: Estimate | None) -> Estimate:
        if ratio is None:
            raise ValueError(f"a ratio needs an outcome of 0 and 1, which {self.outcome!r} is not")
        return ratio

    def _chance(self, arm: int) -> Array:
        return self.propensity if len(self.arms) == 2 else self.propensity[:, arm]

    def _title(self) -> str:
        return f"{_TARGETS[self.target]} of {self.treatment}"

    def _method(self) -> str:
        return _METHODS[self.method]

    def _figures(self) -> Iterator[Figure]:
        rows, control = self.rows, self.arms[0]
        for label, mean in self.means.items():
            yield Figure("mean", label, None, mean, rows[label])
        for arm, label in enumerate(self.arms[1:], 1):
            for prefix, means in (("crude ", self._crude), ("", self._adjusted)):
                for name, value in zip(MEASURES, means.compare(arm, 0), strict=False):
                    yield Figure(prefix + name, label, control, value, rows[label] + rows[control])

    def _summary(self) -> list[list[str]]:
        kind = "sandwich" if self.confounders or self.clusters else "Welch"
        if self.confounders and self.method == "ipw":
            kind += f", weights as estimated; {self.stderr_known_weights:.4g} if taken as known"
        lines = [
            ["  estimate", f"{self.difference!r} ({self.level * 100:g}% interval)"],
            ["  standard error", f"{self.stderr:.4g} ({kind})"],
            ["  crude difference", show(self.crude, like=self.difference)],
        ]
        if self._adjusted.are_rates:
            lines += [
                ["  risk ratio", repr(self.risk_ratio)],
                ["  odds ratio", repr(self.odds_ratio)],
            ]
        return [*lines, ["  E-value", f"{self.e_value:.2f} (interval {self.e_value_interval:.2f})"]]

    def _arm_table(self) -> list[list[str]]:
        like = next(iter(self.contrasts.values())).difference
        figures = {
            "rows": [f"{count:,}" for count in self.rows.values()],
            "dropped as incomplete": [f"{self.dropped.get(label, 0):,}" for label in self.arms],
            "trimmed": [f"{count:,}" for count in self.trimmed.values()],
            "without an outcome": [
                f"{n:,}" for n in self.censored.values() if any(self.censored.values())
            ],
            "effective rows": [f"{size:,.0f}" for size in self.effective_sample_size.values()],
            "propensities": [f"{low:.3g} to {high:.3g}" for low, high in self.overlap.values()],
            "adjusted mean": [show(mean, like=like) for mean in self.means.values()],
        }
        if len(self.arms) > 2:
            for name, values in zip(
                MEASURES, zip(*self.contrasts.values(), strict=True), strict=True
            ):
                if values[0] is not None:
                    figures[name] = ["", *map(repr, values)]
        heading = ["", *(f"{self.treatment}={label!r}" for label in self.arms)]
        return [heading, *([f"  {name}", *cells] for name, cells in figures.items() if cells)]

    def _log_ratios(self) -> Array:
        """Return the effect and its limits as logarithms of risk ratios."""
        if self.outcome_scale is None:
            with np.errstate(divide="ignore"):
                return np.asarray(np.log([self.risk_ratio, *self.risk_ratio.interval]))
        scale = _LOG_RATIO_PER_SD / self.outcome_scale if self.outcome_scale else 0.0
        return np.asarray(scale * np.array([self.estimate, *self.interval]))


def _e_value(log_ratio: float) -> float:
    with np.errstate(over="ignore"):
        ratio = float(np.exp(abs(log_ratio)))
    return ratio + math.sqrt(ratio * (ratio - 1))
