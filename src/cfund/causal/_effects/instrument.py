"""An effect by an instrument: two-stage least squares, as the ratio of two weighted means.

With h the part of the treatment that the instruments predict beyond the confounders, and ỹ and t̃
the outcome and the treatment less their regressions on the confounders, the effect is Σhỹ / Σht̃.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cfund._checks import Array, listing
from cfund.causal._effects.equations import SMALL_SAMPLE, covariances, mean
from cfund.causal._effects.plan import Plan
from cfund.causal._effects.result import Figure, Result
from cfund.causal._effects.sample import Sample
from cfund.causal._errors import WeakInstrumentError
from cfund.causal._intervals import critical_value
from cfund.causal._models.codes import missed_codes
from cfund.causal._models.design import Design, aliased
from cfund.causal._models.regression import regress
from cfund.causal._models.score_tests import Response
from cfund.causal._models.terms import plain_terms
from cfund.causal._report import Estimate, aligned, show, subject
from cfund.causal._rows import Node, Rows

_WEAK = 10  # Staiger and Stock's (1997) bound on the first stage's F.


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class InstrumentEffect(Result):
    """The effect of a treatment among those whose treatment an instrument changes.

    It has the attributes of an `Effect` that need no weighting: `estimate`, `stderr`, `interval`,
    `crude`, `confounders`, `columns`, `dropped`, `used` and `subgroups`. For a dose, the effect is
    that of one unit more. The interval is Anderson and Rubin's, and is not symmetric.

    Attributes
    ----------
    instruments : tuple
    arms : tuple
        The control's value and the treated one's; empty for a dose.
    f_statistic : float
        The instruments' strength in the first stage, robust to unequal variances and clusters.
    """

    instruments: tuple[Node, ...]
    arms: tuple[object, ...]
    f_statistic: float
    crude: Estimate
    _estimate: Estimate

    @property
    def difference(self) -> Estimate:
        """The estimate, with its standard error and interval."""
        return self._estimate

    def _title(self) -> str:
        return f"Effect of {self.treatment}"

    def _method(self) -> str:
        return "instrument"

    def _figures(self) -> Iterator[Figure]:
        control, treated = self.arms or (None, None)
        rows = int(np.count_nonzero(self.used))
        yield Figure("crude difference", treated, control, self.crude, rows)
        yield Figure("difference", treated, control, self._estimate, rows)

    def __repr__(self) -> str:
        change = "{1!r} against {0!r}".format(*self.arms) if self.arms else "one unit more"
        figures = [
            ["  estimate", f"{self._estimate!r} ({self.level * 100:g}% interval)"],
            ["  standard error", f"{self.stderr:.4g}"],
            ["  crude difference", show(self.crude, like=self._estimate)],
            ["  first-stage F", f"{self.f_statistic:,.1f}"],
            [
                "  rows",
                f"{self.used.sum():,} ({sum(self.dropped.values()):,} dropped as incomplete)",
            ],
        ]
        return "\n".join(
            [
                f"{self._title()} ({change}) on the {subject(self.outcome, self.positive)}, by the "
                f"instrument {', '.join(map(str, self.instruments))}",
                *aligned(figures),
                *self._subgroup_lines(),
                "",
                *self._design_lines("two-stage least squares"),
                "The effect is that among the rows whose treatment the instrument changes.",
            ]
        )


def instrumented_effect(rows: Rows, plan: Plan) -> tuple[InstrumentEffect, Array]:
    """Return the effect on `rows`, and each cluster's influence on its estimate."""
    sample = Sample(rows, plan)
    _check(sample)
    t = _treatment(rows, plan)
    instruments = plain_terms({n: rows.variable(n, plan.categorical) for n in plan.instruments})
    everyone = np.ones(len(sample), bool)
    index = regress(Design(instruments, len(sample)), t[None], everyone).prediction[0]
    responses = [Response(values, everyone, False) for values in (index, sample.y)]
    terms = sample.terms(responses, np.zeros(len(sample), np.intp), [everyone, ~everyone])
    first_stage = terms.design.plus(instruments)
    if len(first_stage) >= len(sample):
        raise ValueError(f"{len(sample)} rows are too few for a model of {len(first_stage)} terms")

    estimate, f_statistic, influence = _two_stages(sample, t, terms.design, first_stage)
    if not f_statistic >= _WEAK or math.isinf(estimate.interval[1]):
        raise WeakInstrumentError(
            f"{listing(plan.instruments)} moves {plan.treatment} too little to tell its effect: "
            f"the first stage has F = {f_statistic:.1f}, and needs at least {_WEAK}, or more where "
            "clusters are few. The estimate would lean towards the confounded one"
        )
    if plan.flexible:
        _check_codes(sample, terms.design, index, sample.y - estimate * t)
    intercept = Design([], len(sample))
    crude = _two_stages(sample, t, intercept, intercept.plus(plain_terms({plan.treatment: t})))[0]
    return InstrumentEffect(
        **sample.description(),
        columns=terms.columns,
        instruments=tuple(plan.instruments),
        arms=plan.arms,
        f_statistic=f_statistic,
        crude=crude,
        _estimate=estimate,
    ), np.zeros(0) if plan.cluster is None else influence


def _check(sample: Sample) -> None:
    plan = sample.plan
    unsuited = {
        "method": plan.method != "aipw",
        "target": plan.target != "ate",
        "propensity_model": not isinstance(plan.propensity_model, str),
        "outcome_model": plan.outcome_model not in ("auto", "linear"),
        "trim": plan.trim is not None,
        "clip": plan.clip is not None,
        "missing='weight'": not sample.observed.all(),
    }
    if given := [name for name, is_given in unsuited.items() if is_given]:
        raise ValueError(f"an instrument uses two-stage least squares, which takes no {given[0]}")
    if len(plan.arms) > 2:
        raise ValueError(
            f"with an instrument, {plan.treatment!r} must have two values or be a number, "
            f"but has {listing(plan.arms)}"
        )
    if sample.count_units(sample.observed) < 2:
        raise ValueError("the rows must come from at least two clusters, or be at least two")


def _check_codes(sample: Sample, design: Design, index: Array, untreated: Array) -> None:
    """Refuse codes that tie the instruments' `index` to the outcome without treatment."""

    def residuals() -> Iterator[tuple[Array, Array]]:
        both = np.array([index, untreated])
        a, b = (both - regress(design, both, sample.survey).prediction) * sample.survey
        yield a, b

    if cause := missed_codes(sample.variables, sample.units, residuals):
        raise ValueError(f"{cause}. Name it in categorical= to give it those terms all the same")


def _treatment(rows: Rows, plan: Plan) -> Array:
    if not plan.arms:
        return rows.numbers(plan.treatment)
    codes, labels = rows.categories(plan.treatment)
    return np.array([label == plan.treated for label in labels], np.float64)[codes]


def _two_stages(
    sample: Sample, t: Array, design: Design, first_stage: Design
) -> tuple[Estimate, float, Array]:
    """Return the effect, the first stage's F, and each unit's influence on the effect."""
    units, survey = sample.units, sample.survey
    (gram,) = first_stage.grams([survey])
    added = len(first_stage) - len(design) - sum(index >= len(design) for index in aliased(gram))
    full = regress(first_stage, t[None], survey, units=units, gram=gram)
    inner = gram[: len(design), : len(design)]
    fits = [regress(design, v[None], survey, units=units, gram=inner) for v in (sample.y, t)]
    h = full.prediction[0] - fits[1].prediction[0]
    if not added or h.std() <= 1e-9 * t.std() or not np.ptp(t):
        return Estimate(math.nan, math.nan, (-math.inf, math.inf)), 0.0, np.zeros(0)
    h /= h.std()
    slopes = h[None] * survey / survey.sum()
    means = [mean(h * (f.y - f.prediction)[0], survey, units, [(f, -slopes)]) for f in fits]
    means.append(mean(0 * h, survey, units, [(full, slopes)]))  # The first stage's error alone.
    top, bottom, _ = (each.value for each in means)
    value, covariance = top / bottom, covariances(means, units)
    reported, small = covariance[sample.reported], covariance[SMALL_SAMPLE, :2, :2]
    gradient = np.array([1, -value]) / bottom
    stderr = math.sqrt(max(gradient @ reported[:2, :2] @ gradient, 0))
    f_statistic = float(bottom**2 / reported[2, 2] / added) if reported[2, 2] else math.inf

    # The effects θ at which top − θ bottom is not significant: a quadratic in θ − value.
    bound = critical_value(sample.plan.level, units.dof(survey * np.abs(h))) ** 2 * small
    a = 1 - bound[1, 1] / bottom**2
    b, c = gradient @ bound[1] / bottom, max(gradient @ bound @ gradient, 0)
    interval = -math.inf, math.inf
    if a > 0:
        centre, half = value - b / a, math.sqrt(b**2 + a * c) / a
        interval = centre - half, centre + half
    influence = gradient @ [each.influence[SMALL_SAMPLE] for each in means[:2]]
    return Estimate(value, stderr, interval), f_statistic, influence
