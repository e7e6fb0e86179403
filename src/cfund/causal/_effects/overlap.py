"""Whether the rows in each arm can stand for the whole target population.

The average effect needs both arms everywhere. The effect on the treated needs only controls, and
only where there are treated rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._tables import Categories
from cfund.causal._errors import PositivityError
from cfund.causal._models.design import Design, aliased
from cfund.causal._rows import Node, Variable, as_discrete, describe, percent, strata, values_at

EXTREME = 0.01  # A chance of being in an arm is extreme below this,
EXTREME_OF_SHARE = 0.05  # and below this part of the arm's share, since an arm may just be rare.
ENOUGH_ROWS = 30  # This many rows of an arm can stand for even an extreme region.
MOST_UNCOVERED = 0.05  # Of the target population.
MOST_WEIGHT = 0.5  # Of an arm, on one row with an extreme chance.
NO_ACCIDENT = 10  # Finding no row of an arm where the model expects this many is not chance.


class Balance(NamedTuple):
    """Treated less control mean, in pooled standard deviations, before and after weighting."""

    before: float
    after: float


def balance(design: Design, treated: Array, weights: Array) -> dict[str, Balance]:
    """Return the balance of each term of `design`."""
    sums = np.zeros((3, len(design), 2))  # Plain, of squares and weighted; by term and arm.
    for rows, block in design.blocks():
        arms = np.array([~treated[rows], treated[rows]], np.float64)
        sums += [block @ arms.T, block**2 @ arms.T, block @ (arms * weights[rows]).T]
    mean, square, weighted = sums[:, 1:] / sums[:, :1]
    spread = np.sqrt(np.maximum(square - mean**2, 0).mean(1))
    spread[spread <= 1e-7 * np.abs(mean).max(1)] = np.inf  # A constant, but for rounding.
    before, after = ((np.diff(each)[:, 0] / spread).tolist() for each in (mean, weighted))
    return {
        design.name(i + 1): Balance(*pair) for i, pair in enumerate(zip(before, after, strict=True))
    }


class _Arm(NamedTuple):
    name: str
    rows: Array
    is_treated: bool

    def chance(self, propensity: Array) -> Array:
        return propensity if self.is_treated else 1 - propensity

    @property
    def floor(self) -> float:
        return min(EXTREME, EXTREME_OF_SHARE * float(self.rows.mean()))


class Positivity:
    """The checks for one treatment and target. Each raises `PositivityError`, or passes.

    If `lenient`, a failure that the models can extrapolate over is only added to `waived`.
    """

    def __init__(
        self,
        variables: Mapping[Node, Variable],
        treated: Array,
        target: str,
        lenient: bool,
        trimmed: bool,
    ) -> None:
        self.or_trim = "" if trimmed else " or with trim=0.05"
        self.variables, self.treated, self.lenient = variables, treated, lenient
        self.waived: list[str] = []
        self.arms = [_Arm("control", ~treated, False)]
        if target == "ate":
            self.arms.append(_Arm("treated", treated, True))
        self.target = np.ones_like(treated) if target == "ate" else treated
        self.size = np.count_nonzero(self.target)
        self.whom = "rows" if target == "ate" else "treated rows"
        self.discrete = {
            name: column
            for name, variable in variables.items()
            if (column := as_discrete(variable)) is not None
        }

    def check_categories(self) -> None:
        """Refuse a category, or a value of a two-valued column, that an arm lacks."""
        for name, column in self.discrete.items():
            if len(column.labels) == 2 or isinstance(self.variables[name], Categories):
                self._check_strata({name: column}, None)

    def check_terms(self, design: Design, grams: Array) -> None:
        """Refuse a model whose terms an arm cannot tell apart, although the whole table can."""
        for arm in self.arms:
            if (count := np.count_nonzero(arm.rows)) <= len(design):
                raise PositivityError(
                    f"{count} {arm.name} rows are too few for a model of {len(design)} terms; "
                    "use fewer confounders, squares or interactions, or merge categories"
                )
            if terms := aliased(grams[int(arm.is_treated)]):
                self._fail(
                    f"among the {arm.name} rows, {design.name(terms[0])} is constant or fixed by "
                    "the other confounders, so they cannot stand for rows where it is not",
                    arm,
                )

    def check_propensity(self, propensity: Array, design: Design) -> None:
        """Refuse if too much of the target has next to no chance of being in an arm."""
        uncovered = [self._uncovered(arm, propensity) for arm in self.arms]
        if sum(uncovered) > MOST_UNCOVERED * self.size:
            found = [(arm, count) for arm, count in zip(self.arms, uncovered, strict=True) if count]
            causes = [
                f"{self._part(count)} have a propensity "
                + (f"below {arm.floor:.2g}" if arm.is_treated else f"above {1 - arm.floor:.6g}")
                + f", and next to no {arm.name} rows like them"
                for arm, count in found
            ]
            terms = balance(design, self.treated, np.ones(len(propensity)))
            worst = sorted(terms, key=lambda term: -abs(terms[term].before))[:3]
            causes.append(f"the arms differ most in {', '.join(worst)}")
            treated_are_covered = uncovered[0] <= MOST_UNCOVERED * np.count_nonzero(self.treated)
            arm = self.arms[-1 if treated_are_covered else 0]
            self._fail("; ".join(causes), arm, can_extrapolate=True)

    def check_gaps(self, propensity: Array) -> None:
        """Refuse a stratum, or the end of a range, that an arm lacks and the model smooths over."""
        for name, column in self.discrete.items():
            if len(column.labels) > 2 and not isinstance(self.variables[name], Categories):
                self._check_strata({name: column}, propensity)
        if len(self.discrete) > 1:
            self._check_strata(self.discrete, propensity)
        for arm in self.arms:
            members, chance = np.flatnonzero(arm.rows), arm.chance(propensity)
            for name, values in self.variables.items():
                if isinstance(values, Categories):
                    continue
                own = values.take(members)
                low, high = own.min(), own.max()
                beyond = ((values < low) | (values > high)) & self.target
                count = int(np.count_nonzero(beyond))
                if count > MOST_UNCOVERED * self.size and chance[beyond].sum() >= NO_ACCIDENT:
                    self._fail(
                        f"{self._part(count)} have {name} outside [{low:.6g}, {high:.6g}], the "
                        f"range of the {arm.name} rows",
                        arm,
                        can_extrapolate=True,
                    )

    def check_weights(self, propensity: Array, weights: Array) -> None:
        """Refuse if an arm's weighted mean rests on one row that should not be in that arm."""
        for arm in self.arms:
            own = weights * arm.rows
            row = own.argmax()
            share = own[row] / own.sum()
            if share > MOST_WEIGHT and arm.chance(propensity[row]) < arm.floor:
                self._fail(
                    f"one {arm.name} row, with a propensity of {propensity[row]:.6g}, carries "
                    f"{share:.0%} of its arm's weight",
                    arm,
                    can_extrapolate=True,
                )

    def _uncovered(self, arm: _Arm, propensity: Array) -> int:
        """Count the extreme rows, from the most extreme until enough of `arm` are expected."""
        chance = arm.chance(propensity)
        extreme = np.sort(chance[(chance < arm.floor) & self.target])
        return int(np.searchsorted(extreme.cumsum(), ENOUGH_ROWS))

    def _check_strata(self, columns: Mapping[Node, Categories], propensity: Array | None) -> None:
        """Refuse a stratum that an arm lacks; given `propensity`, only if that is no accident."""
        stratum, count = strata(columns.values(), len(self.treated))
        by_arm = np.bincount(2 * stratum + self.treated, minlength=2 * count).reshape(-1, 2).T
        sizes = by_arm.sum(0) if len(self.arms) == 2 else by_arm[1]
        for arm in self.arms:
            lacking = (by_arm[int(arm.is_treated)] == 0) & (sizes > 0)
            if propensity is not None and lacking.any():
                lacking &= np.bincount(stratum, arm.chance(propensity)) >= NO_ACCIDENT
            if lacking.any():
                worst = np.argmax(sizes * lacking)
                values: dict[Node, Any] = values_at(columns, int(np.argmax(stratum == worst)))
                more = f" ({lacking.sum():,} strata have none)" * bool(lacking.sum() > 1)
                self._fail(
                    f"the stratum {describe(values)}, which is {self._part(sizes[worst])}, has no "
                    f"{arm.name} rows{more}",
                    arm,
                    can_extrapolate=propensity is not None,
                )

    def _part(self, count: int) -> str:
        return f"{count:,} of the {self.size:,} {self.whom} ({percent(count / self.size)})"

    def _fail(self, cause: str, arm: _Arm, can_extrapolate: bool = False) -> None:
        if can_extrapolate and self.lenient:
            self.waived.append(cause)
            return
        ways = ["ask for the effect on the treated, with target='att'"] * arm.is_treated
        ways.append(f"narrow the population, by leaving those rows out{self.or_trim}")
        if can_extrapolate:
            ways.append("trust the models where there are no data, with extrapolate=True")
        else:
            ways.append("merge categories, convert text or dates to numbers or drop terms")
        raise PositivityError(f"overlap fails: {cause}. You can {'; or '.join(ways)}")
