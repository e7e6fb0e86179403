"""An effect by adjustment: trim, check the overlap, and solve for each arm's mean."""

from __future__ import annotations

import numpy as np

from cfund._checks import Array
from cfund.causal._effects.adjusted_result import Effect
from cfund.causal._effects.equations import SMALL_SAMPLE, ArmMeans, Mean
from cfund.causal._effects.overlap import Positivity
from cfund.causal._effects.plan import Plan
from cfund.causal._effects.study import Study
from cfund.causal._errors import PositivityError
from cfund.causal._rows import Rows


def adjusted_effect(rows: Rows, plan: Plan) -> tuple[Effect, Array]:
    """Return the effect on `rows`, and each cluster's influence on its estimate."""
    study, trimmed = Study(rows, plan), {}
    if plan.trim is not None:
        keep = _within(study, plan.trim)
        trimmed = dict(zip(plan.arms, _by_arm(study, ~keep), strict=True))
        study = Study(rows.subset(keep), plan)
    checks = Positivity(study)
    balance = checks.check()
    arms = range(len(plan.arms))
    crude = _joint(study, [study.crude_mean(arm) for arm in arms], SMALL_SAMPLE)
    means = [study.adjusted_mean(arm) for arm in arms]
    influence = np.zeros(0)
    if plan.cluster is not None and study.treated is not None:
        influence = (means[study.treated].influence - means[0].influence)[SMALL_SAMPLE]
    chances = np.array([study.chance(arm) for arm in arms[len(arms) == 2 :]]).T
    clipped = 0
    if plan.clip is not None:
        changed = [study.clipped_chance(arm) != study.chance(arm) for arm in arms]
        clipped = int(np.any(changed, 0).sum())
    columns = study.model_terms.columns if plan.fits_a_regression else study.describe([], [])
    return Effect(
        **study.description(),
        _adjusted=_joint(study, means, study.reported),
        _crude=crude,
        _treated=study.treated,
        arms=plan.arms,
        method=plan.method,
        target=plan.target,
        outcome_scale=None if study.is_binary else float(study.y.std(ddof=1, where=study.observed)),
        columns=columns,
        models=study.describe_models(),
        trimmed=trimmed,
        censored=dict(zip(plan.arms, _by_arm(study, ~study.observed), strict=True)),
        clipped=clipped,
        overlap_failures=tuple(checks.waived),
        balance=balance,
        arm=study.arm,
        propensity=chances[:, 0] if len(arms) == 2 else chances,
        weights=study.weights,
    ), influence


def _joint(study: Study, means: list[Mean], reported: int) -> ArmMeans:
    return ArmMeans(
        means,
        study.units,
        most_dof=study.units.dof(study.survey),
        are_rates=study.is_binary,
        reported=reported,
        level=study.plan.level,
    )


def _by_arm(study: Study, rows: Array) -> list[int]:
    return list(np.bincount(study.arm[rows], minlength=len(study.labels)).tolist())


def _within(study: Study, trim: float) -> Array:
    """Return the rows whose chance of each arm that must stand for them is at least `trim`."""
    needed = [arm for arm in study.compared if study.plan.target == "ate" or arm != study.treated]
    keep: Array = np.min([study.chance(arm) for arm in needed], 0) >= trim
    if min(counts := _by_arm(study, keep)) < 2:
        label = study.labels[np.argmin(counts)]
        raise PositivityError(
            f"trim={trim} leaves {min(counts)} rows with {study.plan.treatment}={label!r}"
        )
    return keep
