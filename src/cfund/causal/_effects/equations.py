"""Standardisation, IPW and AIPW, as one formula with its influence on each row.

The mean outcome of the target population under one arm is

    μ = Σ g m / Σ g  +  Σ w (y − m) / Σ w

where g marks the target's rows, m is the arm's outcome model and w its weights. IPW has no m,
and standardisation no w. The squares of the rows' influences sum to the sandwich variance of the
stacked estimating equations of μ and of both models.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.causal._errors import PositivityError
from cfund.causal._models.regression import Fit

_SMALLEST_CHANCE = 1e-100  # Keeps the squares of the weights finite.


class Weighting(NamedTuple):
    """Each row's weight, and its derivative by the row's propensity."""

    weights: Array
    slopes: Array


class Mean(NamedTuple):
    """An estimate of μ, with each row's influence: in all, and were the weights known."""

    value: float
    influence: Array
    influence_at_known_weights: Array


def weigh(
    propensity: Array, treated: Array, target: str, clip: tuple[float, float] | None
) -> Weighting:
    """Return the weights that make each arm resemble the target population."""
    bounded = propensity if clip is None else propensity.clip(*clip)
    own = np.where(treated, bounded, 1 - bounded)
    if count := np.count_nonzero(own < _SMALLEST_CHANCE):
        raise PositivityError(
            f"the propensity model gives {count:,} rows no chance of the treatment that they had, "
            "so their weights are infinite; use a smoother model, trim= or clip="
        )
    weights = 1 / own
    slopes = weights**2
    if target == "ate":
        slopes *= 1 - 2 * treated.view(np.int8)
    else:
        weights = np.where(treated, 1, weights * bounded)
        slopes *= ~treated
    if clip is not None:
        slopes *= bounded == propensity
    return Weighting(weights, slopes)


def arm_mean(
    y: Array,
    arm: Array,
    target: Array,
    outcome: Fit | None,
    propensity: Fit,
    weighting: Weighting | None,
) -> Mean:
    """Return μ for the arm whose rows `arm` marks."""
    value, influence = 0.0, np.zeros(len(y))
    first = y[arm.argmax()]
    if not np.any((y != first) & arm):  # Exactly, or rounding could pass for a certain effect.
        return Mean(float(first), influence, influence)
    through_weights: Array | float = 0.0
    if outcome is not None:
        sensitivity = target / np.count_nonzero(target)
        value = float(sensitivity @ outcome.prediction)
        influence += sensitivity * (outcome.prediction - value)
    if weighting is not None:
        share = weighting.weights * arm
        total = share.sum()
        share /= total
        residual = y - (0 if outcome is None else outcome.prediction)
        correction = float(share @ residual)
        value += correction
        residual -= correction
        influence += share * residual
        residual *= weighting.slopes * arm / total
        through_weights = propensity.influence(residual)
    if outcome is not None:
        influence += outcome.influence(sensitivity if weighting is None else sensitivity - share)
    return Mean(value, influence + through_weights, influence)
