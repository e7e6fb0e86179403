"""Whether the rows in each arm can stand for the whole target population.

The average effect needs every arm everywhere. The effect on the treated needs only controls, and
only where there are treated rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._effects.balance import Balance, balance
from cfund.causal._effects.equations import mean
from cfund.causal._effects.study import Study
from cfund.causal._errors import PositivityError
from cfund.causal._models.codes import missed_codes
from cfund.causal._models.design import Design, Term, aliased, term_name
from cfund.causal._rows import Node, as_discrete, describe, percent, strata, values_at

EXTREME = 0.01  # A chance of being in an arm is extreme below this,
EXTREME_OF_SHARE = 0.05  # and below this part of the arm's share, since an arm may just be rare.
ENOUGH_ROWS = 30  # This many rows of an arm can stand for even an extreme region.
MOST_UNCOVERED = 0.05  # Of the target population.
MOST_WEIGHT = 0.5  # Of an arm, on one row with an extreme chance.
NO_ACCIDENT = 10  # Finding no row of an arm where the model expects this many is not chance.
FAR_APART = 0.25  # Standard deviations between the weighted arms,
BEYOND_CHANCE = 4  # which must also be this many standard errors.
# An arm's weights have collapsed if they leave it fewer effective rows than this, or fewer than
# both `ENOUGH_ROWS` and one in this many of its own.
COLLAPSED = 10
_LEAVE_OUT = "narrow the population, by leaving those rows out"


class Positivity:
    """The checks of one study. Each raises `PositivityError`, or passes.

    With `extrapolate` or `clip`, a failure that the models can cover is only added to `waived`.
    """

    def __init__(self, study: Study) -> None:
        self.study, plan = study, study.plan
        self.lenient = plan.extrapolate or (plan.clip is not None and plan.method != "regression")
        self.waived: list[str] = []
        self.size = np.count_nonzero(study.target)
        self.whom = "rows" if plan.target == "ate" else "treated rows"
        self.discrete = {
            name: column
            for name, variable in study.variables.items()
            if (column := as_discrete(variable)) is not None
        }

    def check(self) -> dict[str, Balance]:
        """Run the checks, the cheapest first, and return the balance that the weights give."""
        study = self.study
        self._check_categories()
        if study.plan.fits_a_regression:
            self._check_terms()
        self._check_propensity()
        self._check_gaps()
        if study.is_censored:
            self._check_censoring()
        found = balance(study, study.weights)
        if study.plan.method != "regression":
            self._check_weights()
            self._check_balance(found)
        if study.plan.flexible and study.plan.fits_a_regression:
            self._check_codes()
        return {term_name(term): each for term, each in found.items()}

    def _check_categories(self) -> None:
        """Refuse a category, or a value of a two-valued column, that an arm lacks."""
        for name, column in self.discrete.items():
            if len(column.labels) == 2 or isinstance(self.study.variables[name], Categories):
                self._check_strata({name: column}, unless_by_chance=False)

    def _check_terms(self) -> None:
        """Refuse a model whose terms an arm cannot tell apart, although the whole table can."""
        study, design = self.study, self.study.model_terms.design
        for arm, gram in zip(study.compared, study.model_terms.grams, strict=False):
            if (count := np.count_nonzero(study.members[arm])) <= len(design):
                raise PositivityError(
                    f"{count} {self._rows(arm)} are too few for a model of {len(design)} terms; "
                    "use fewer confounders, squares or interactions, or merge categories"
                )
            if terms := aliased(gram):
                self._fail(
                    f"among the {self._rows(arm)}, {term_name(design.terms[terms[0]])} is constant "
                    "or fixed by the other confounders, so they cannot stand for rows where it is "
                    "not",
                    arm,
                )

    def _check_propensity(self) -> None:
        """Refuse if too much of the target has next to no chance of being in an arm."""
        study = self.study
        uncovered = {arm: self._uncovered(study.chance(arm), arm) for arm in study.compared}
        if sum(uncovered.values()) > MOST_UNCOVERED * self.size:
            causes = [
                f"{self._part(count)} have {self._extreme(arm)}, and next to no {self._rows(arm)} "
                "like them"
                for arm, count in uncovered.items()
                if count
            ]
            terms = balance(study, study.survey)
            worst = sorted(terms, key=lambda term: -abs(terms[term].before))[:3]
            causes.append(f"the arms differ most in {', '.join(map(term_name, worst))}")
            treated_are_covered = uncovered[0] <= MOST_UNCOVERED * np.count_nonzero(study.arm)
            arm = max(uncovered, key=uncovered.__getitem__) if treated_are_covered else 0
            self._fail("; ".join(causes), arm, can_extrapolate=True)

    def _check_gaps(self) -> None:
        """Refuse a stratum, or the end of a range, that an arm lacks and the model smooths over."""
        study = self.study
        for name, column in self.discrete.items():
            if len(column.labels) > 2 and not isinstance(study.variables[name], Categories):
                self._check_strata({name: column}, unless_by_chance=True)
        if len(self.discrete) > 1:
            self._check_strata(self.discrete, unless_by_chance=True)
        for arm in study.compared:
            members, chance = np.flatnonzero(study.members[arm]), self._expected(arm)
            for name, values in study.variables.items():
                if isinstance(values, Categories):
                    continue
                own = values.take(members)
                low, high = own.min(), own.max()
                beyond = ((values < low) | (values > high)) & study.target
                count = int(np.count_nonzero(beyond))
                if count > MOST_UNCOVERED * self.size and chance[beyond].sum() >= NO_ACCIDENT:
                    self._fail(
                        f"{self._part(count)} have {name} outside [{low:.6g}, {high:.6g}], the "
                        f"range of the {self._rows(arm)}",
                        arm,
                        can_extrapolate=True,
                    )

    def _check_censoring(self) -> None:
        """Refuse if too much of the target has next to no chance of having an outcome."""
        count = self._uncovered(self.study.censoring.prediction[0], None)
        if count > MOST_UNCOVERED * self.size:
            cause = f"{self._part(count)} have next to no chance of having an outcome"
            self._refuse(cause, [_LEAVE_OUT], can_extrapolate=True)  # Trimming would keep them.

    def _check_weights(self) -> None:
        """Refuse if an arm's weighted mean rests on one row that should not be in that arm."""
        study = self.study
        for arm in study.compared:
            own = study.weights * study.members[arm]
            row = own.argmax()
            share = own[row] / own.sum()
            if share > MOST_WEIGHT and study.chance(arm)[row] < self._floor(arm):
                self._fail(
                    f"one {self._rows(arm, 'row')}, with {self._extreme(arm)}, carries {share:.0%} "
                    "of its arm's weight",
                    arm,
                    can_extrapolate=True,
                )

    def _check_balance(self, terms: Mapping[Term, Balance]) -> None:
        """Refuse weights that leave the arms further apart than chance would."""
        study = self.study
        gaps = {term: abs(each.after) for term, each in terms.items()}
        far = [t for t, gap in gaps.items() if gap > FAR_APART and self._is_beyond_chance(t)]
        if not far:
            return
        worst = max(far, key=gaps.__getitem__)
        cause = f"the weights leave the arms {gaps[worst]:.2f} SD apart in {term_name(worst)}"
        if study.plan.flexible:
            self._fail(cause, 0, can_extrapolate=True)
        else:  # The caller chose the model.
            self.waived.append(f"{cause}; terms='auto' may mend that")

    def _check_codes(self) -> None:
        """Refuse a column of codes whose confounding the terms leave in."""
        study = self.study
        if cause := missed_codes(study.variables, study.units, study.residuals):
            ways = ["merge its values into broader groups", "keep the values that have many rows"]
            self._refuse(cause, ways, can_extrapolate=True)

    def _is_beyond_chance(self, term: Term) -> bool:
        """Return whether some arm's weighted mean of `term` is surely not the control's."""
        study = self.study
        values = Design([term], len(study)).matrix()[1]
        means = [mean(values, study.weights * members, study.units) for members in study.members]
        for each, members in zip(means, study.members, strict=True):
            even = mean(values, study.survey * members, study.units)
            # Collapsed weights are no excuse, or the worse they were, the more they could hide.
            if each.rows < np.clip(even.rows / COLLAPSED, COLLAPSED, ENOUGH_ROWS):
                each.noise, each.rows = even.noise, even.rows
        # An arm that happens to lack a rare value has no spread of its own to show for it.
        control, *others = (
            (each.value, max(each.noise, values.var() / each.rows)) for each in means
        )
        return any(
            (value - control[0]) ** 2 > BEYOND_CHANCE**2 * (variance + control[1])
            for value, variance in others
        )

    def _check_strata(self, columns: Mapping[Node, Categories], unless_by_chance: bool) -> None:
        """Refuse a stratum of the target that an arm lacks."""
        study = self.study
        stratum, count = strata(columns.values(), len(study))
        sizes = np.bincount(stratum[study.target], minlength=count)
        for arm in study.compared:
            lacking = (np.bincount(stratum[study.members[arm]], minlength=count) == 0) & (sizes > 0)
            if unless_by_chance and lacking.any():
                lacking &= np.bincount(stratum, self._expected(arm)) >= NO_ACCIDENT
            if lacking.any():
                worst = np.argmax(sizes * lacking)
                values: dict[Node, Any] = values_at(columns, int(np.argmax(stratum == worst)))
                more = f" ({lacking.sum():,} strata have none)" * bool(lacking.sum() > 1)
                self._fail(
                    f"the stratum {describe(values)}, which is {self._part(sizes[worst])}, has no "
                    f"{self._rows(arm)}{more}",
                    arm,
                    can_extrapolate=unless_by_chance,
                )

    def _expected(self, arm: int) -> Array:
        """Return about how many independent rows of `arm`, with an outcome, each row should give.

        Where whole clusters are treated, a cluster is one chance and not many.
        """
        study = self.study
        chance = study.chance(arm)
        if study.is_censored:
            chance = chance * study.censoring.prediction[0]
        if study.units.codes is not None:
            units = sum(study.count_units(members) for members in study.members)
            if units == study.count_units(study.observed):
                chance = chance * units / len(study)
        return chance

    def _floor(self, arm: int | None) -> float:
        rows = self.study.observed if arm is None else self.study.arm == arm
        return min(EXTREME, EXTREME_OF_SHARE * float(rows.mean()))

    def _uncovered(self, chance: Array, arm: int | None) -> int:
        """Count the extreme rows, from the most extreme until enough of `arm` are expected."""
        extreme = np.sort(chance[(chance < self._floor(arm)) & self.study.target])
        return int(np.searchsorted(extreme.cumsum(), ENOUGH_ROWS))

    def _rows(self, arm: int, noun: str = "rows") -> str:
        study = self.study
        name = f"{study.plan.treatment}={study.labels[arm]!r}"
        name = ("control", "treated")[arm] if len(study.labels) == 2 else name
        return f"{name} {noun}" + " with an outcome" * study.is_censored

    def _extreme(self, arm: int) -> str:
        floor, labels = self._floor(arm), self.study.labels
        if len(labels) > 2:
            return f"a propensity for {labels[arm]!r} below {floor:.2g}"
        return f"a propensity below {floor:.2g}" if arm else f"a propensity above {1 - floor:.6g}"

    def _part(self, count: int) -> str:
        return f"{count:,} of the {self.size:,} {self.whom} ({percent(count / self.size)})"

    def _fail(self, cause: str, arm: int, can_extrapolate: bool = False) -> None:
        """Refuse because `arm` lacks some rows, with the ways on that suit the plan."""
        plan = self.study.plan
        ways = []
        if arm and plan.target == "ate":
            ways.append("ask for the effect on the treated, with target='att'")
        ways.append(_LEAVE_OUT + " or with trim=0.05" * (plan.trim is None))
        self._refuse(cause, ways, can_extrapolate)

    def _refuse(self, cause: str, ways: list[str], can_extrapolate: bool) -> None:
        if can_extrapolate and self.lenient:
            self.waived.append(cause)
            return
        if can_extrapolate:
            ways.append("trust the models where there are no data, with extrapolate=True")
        else:
            ways.append("merge categories, convert text or dates to numbers or drop terms")
        raise PositivityError(f"overlap fails: {cause}. You can {'; or '.join(ways)}")
