"""The arms of a sample, the models fitted to them, and the mean outcome under each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._effects.equations import Mean, mean
from cfund.causal._effects.plan import Plan
from cfund.causal._effects.sample import Sample, Terms
from cfund.causal._errors import PositivityError
from cfund.causal._models.design import Design
from cfund.causal._models.learners import CrossFitter
from cfund.causal._models.regression import Fit, regress, suits_logistic
from cfund.causal._models.score_tests import Response
from cfund.causal._models.terms import factors
from cfund.causal._rows import Rows

_SMALLEST_CHANCE = 1e-50  # Keeps the fourth powers of the weights finite.
_SEPARATED = 1e-3  # A logistic fit that is this close on every row has no optimum.


class Study(Sample):
    """A sample whose rows are in arms. Arm 0 is the control, and each has its label in `labels`.

    Attributes
    ----------
    arm : array of int
    treated : int or None
        The treated arm, if there is just one.
    target : array of bool
        The rows that the effect is about.
    compared : list of int
        The arms that must stand for the target. Under "att", the treated are the target itself.
    """

    def __init__(self, rows: Rows, plan: Plan) -> None:
        super().__init__(rows, plan)
        self.labels = labels = plan.arms
        codes, found = rows.categories(plan.treatment)
        self.arm = np.array([labels.index(label) for label in found], np.int8)[codes]
        self.treated = None if plan.treated is None else labels.index(plan.treated)
        self.members = [(self.arm == arm) & self.observed for arm in range(len(labels))]
        for label, members in zip(labels, self.members, strict=True):
            if (count := self.count_units(members)) < 2:
                unit = "row" if plan.cluster is None else "cluster"
                raise ValueError(
                    f"{'only one' if count else 'no'} {unit} has {plan.treatment}={label!r} and an "
                    "outcome; two are needed"
                )
        self.is_censored = not self.observed.all()
        on_treated = plan.target == "att"
        self.target = self.arm == self.treated if on_treated else np.ones(len(self), bool)
        self.compared = [
            arm for arm in range(len(labels)) if not np.array_equal(self.members[arm], self.target)
        ]
        self.outcome_models: dict[str, None] = {}  # The names of those fitted, in order.

    @cached_property
    def model_terms(self) -> Terms:
        """The terms of the regressions, with a Gram matrix for each compared arm."""
        responses = [
            Response(self.arm == arm, (self.arm == arm) | (self.arm == 0), True)
            for arm in range(1, len(self.labels))
        ]
        responses += [Response(self.y, self.members[arm], self.is_binary) for arm in self.compared]
        if self.is_censored:
            responses += [Response(self.observed, self.arm == arm, True) for arm in self.compared]
        groups = [self.members[arm] for arm in self.compared]
        return self.terms(responses, self.arm, [*groups, ~np.any(groups, 0)])

    @cached_property
    def propensity(self) -> Fit:
        """The chance of each arm after the control."""
        arms = self.arm == np.arange(1, len(self.labels))[:, None]
        if not isinstance(model := self.plan.propensity_model, str):
            return self._learner.fit_chances(model, self._features, arms, self.survey)
        design, gram = self.model_terms.design, self.model_terms.grams.sum(0)
        return regress(design, arms, self.survey, logistic=True, units=self.units, gram=gram)

    @cached_property
    def censoring(self) -> Fit:
        """The chance of having an outcome, given the confounders and the row's own arm."""
        observed = self.observed[None]
        if not isinstance(model := self.plan.propensity_model, str):
            features = np.column_stack([self._features, np.eye(len(self.labels))[self.arm]])
            return self._learner.fit_chances(model, features, observed, self.survey)
        design = self.model_terms.design
        arms = factors(self.plan.treatment, Categories(self.arm, self.labels))
        own_slopes = self.plan.flexible and suits_logistic(
            self.observed, np.ones(len(self), bool), len(design) * len(self.labels)
        )
        varying = design.terms if own_slopes else design.terms[:1]
        design = design.plus((arm, *term) for arm, term in product(arms, varying))
        return regress(design, observed, self.survey, logistic=True, units=self.units)

    def chance(self, arm: int) -> Array:
        """Return each row's propensity for `arm`."""
        chances = self.propensity.prediction
        return np.asarray(chances[arm - 1] if arm else np.maximum(1 - chances.sum(0), 0))

    def clipped_chance(self, arm: int) -> Array:
        """Return `chance` within `clip`, which between two arms bounds the treated one's."""
        if self.plan.clip is None:
            return self.chance(arm)
        low, high = self.plan.clip
        is_mirrored = arm == 0 and len(self.labels) == 2
        return self.chance(arm).clip(*((1 - high, 1 - low) if is_mirrored else (low, high)))

    @cached_property
    def weights(self) -> Array:
        """What makes each arm's rows with an outcome resemble the target population."""
        own = np.choose(self.arm, [self.clipped_chance(arm) for arm in range(len(self.labels))])
        if self.is_censored:
            own = np.where(self.observed, own * self.censoring.prediction[0], np.inf)
        if count := np.count_nonzero(own < _SMALLEST_CHANCE):
            raise PositivityError(
                f"the propensity model gives {count:,} rows no chance of the treatment that they "
                "had, so their weights are infinite; use a smoother model, trim= or clip="
            )
        weights: Array = self.survey / own
        if self.plan.target == "att":
            weights *= self.clipped_chance(self.labels.index(self.plan.treated))
        return weights

    def residuals(self) -> Iterator[tuple[Array, Array]]:
        """Yield the weighted residuals of each arm after the control, with the outcome's."""
        design, left = self.model_terms.design, np.zeros(len(self))
        for arm, gram in zip(self.compared, self.model_terms.grams, strict=False):
            if np.ptp(self.y[self.members[arm]]):
                weights = self.survey * self.members[arm]
                (predicted,) = regress(design, self.y[None], weights, gram=gram).prediction
                left += weights * (self.y - predicted)
        for arm in range(1, len(self.labels)):
            yield self.survey * ((self.arm == arm) - self.chance(arm)), left

    def crude_mean(self, arm: int) -> Mean:
        """Return the mean outcome of an arm's own rows."""
        return mean(self.y, self.survey * self.members[arm], self.units)

    def adjusted_mean(self, arm: int) -> Mean:
        """Return μ, the target's mean outcome under `arm`."""
        if not (self.variables and arm in self.compared):
            return self.crude_mean(arm)
        method, members = self.plan.method, self.members[arm]
        # One value must give exactly that value, or rounding could pass for a certain effect.
        if method == "ipw" or not np.ptp(self.y[members]):
            weights = (self.survey if method == "regression" else self.weights) * members
            in_weights = self._weight_slopes(arm) if method == "ipw" else ()
            return mean(self.y, weights, self.units, in_weights=in_weights)
        fit = self._fit_outcome(arm)
        (predicted,), target = fit.prediction, self.survey * self.target
        # The model's errors are the arm's, so its whole influence goes with the arm's residuals.
        slopes = fit.slope() * (target / target.sum())
        if method == "regression":
            residual = mean(0 * predicted, self.survey * members, self.units, [(fit, slopes)])
        else:
            slopes -= fit.slope() * (self.weights * members / (self.weights @ members))
            in_values, in_weights = [(fit, slopes)], self._weight_slopes(arm)
            residual = mean(
                self.y - predicted, self.weights * members, self.units, in_values, in_weights
            )
        del slopes
        return residual.add(mean(predicted, target, self.units))

    def describe_models(self) -> dict[str, str]:
        """Return the name of the model in each role, once the means have been found."""
        models = {"propensity": self._name(self.plan.propensity_model)}
        if self.is_censored:
            models["censoring"] = models["propensity"]
        if self.outcome_models:
            models["outcome"] = " and ".join(self.outcome_models)
        return models

    def _weight_slopes(self, arm: int) -> Iterator[tuple[Fit, Array]]:
        """Yield each model in an arm's weights, with the derivative of their logarithms."""

        def log_chance(arm: int) -> Array:
            slopes = (np.arange(1, len(self.labels)) == arm)[:, None] - self.propensity.prediction
            if self.plan.clip is not None:
                slopes *= self.clipped_chance(arm) == self.chance(arm)
            return np.asarray(slopes)

        on_treated = self.plan.target == "att"
        tilt = log_chance(self.labels.index(self.plan.treated)) if on_treated else 0
        yield self.propensity, tilt - log_chance(arm)
        if self.is_censored:
            yield self.censoring, self.censoring.prediction - 1

    def _fit_outcome(self, arm: int) -> Fit:
        model, members = self.plan.outcome_model, self.members[arm]
        y, weights = self.y[None], self.survey * members
        if not isinstance(model, str):
            self.outcome_models[self._name(model)] = None
            return self._learner.fit(model, self._features, y, weights)
        design, gram = self.model_terms.design, self.model_terms.grams[self.compared.index(arm)]
        if model == "auto":
            # On a few events a logistic model overfits. AIPW can do with a line, by its weights.
            may_be_linear = self.plan.flexible and self.plan.method == "aipw"
            too_few = may_be_linear and not suits_logistic(self.y, members, len(design))
            model = "logistic" if self.is_binary and not too_few else "linear"
        self.outcome_models[model] = None
        fit = regress(design, y, weights, logistic=model == "logistic", units=self.units, gram=gram)
        if (
            fit.is_logistic
            and np.abs(y - fit.prediction).max(where=members, initial=0) < _SEPARATED
        ):
            raise ValueError(
                "in one arm the confounders separate the outcome's 0s from its 1s, so a logistic "
                "model has no standard error; use fewer terms, or outcome_model='linear'"
            )
        return fit

    def _name(self, model: Any) -> str:
        if isinstance(model, str):
            return model
        return f"{type(model).__name__}, cross-fitted {self.plan.repeats} x {self.plan.folds} folds"

    @cached_property
    def _learner(self) -> CrossFitter:
        return CrossFitter(self.arm, self.units, self.plan.folds, self.plan.repeats, self.plan.rng)

    @cached_property
    def _features(self) -> Array:
        return Design(self.given_terms(centred=False, all_labels=True), len(self)).matrix()[1:].T
