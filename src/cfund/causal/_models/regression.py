"""Models of the treatment and the outcome: unpenalised regressions, or cross-fitted learners."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from cfund._checks import Array
from cfund._optional import require
from cfund.causal._models.design import Design, inverse

_MOST_STEPS = 200
_CONVERGED = 1e-12  # Newton's decrement per row: about the mean square of the logits' last step.
_LARGEST_LOGIT = 300.0  # Beyond this, a probability is 0 or 1 to any precision.


@dataclass
class Fit:
    """A model's prediction for every row."""

    prediction: Array

    def influence(self, sensitivity: Array) -> Array | float:
        """Return how far each row moves an estimate by way of this model's fit.

        `sensitivity` is the estimate's derivative by each prediction. Under AIPW a cross-fitted
        learner has no first-order influence.
        """
        return 0.0


@dataclass
class Regression(Fit):
    """A linear or logistic regression of `y` on the rows that `used` marks."""

    design: Design
    y: Array
    used: Array
    inverse_hessian: Array
    is_logistic: bool

    def influence(self, sensitivity: Array) -> Array:
        """Return residual · x H⁻¹ Xᵀ(slope · sensitivity): this model's part of the sandwich."""
        if self.is_logistic:
            sensitivity = sensitivity * self.prediction * (1 - self.prediction)
        result = self.design.dot(self.inverse_hessian @ self.design.project(sensitivity))
        result *= self.y - self.prediction
        result *= self.used
        return result


def linear(design: Design, y: Array, used: Array, gram: Array) -> Regression:
    """Fit by least squares; `gram` is XᵀX on the rows `used`."""
    inverse_hessian = inverse(gram)
    centre = y.mean(where=used)
    prediction = centre + design.dot(inverse_hessian @ design.project((y - centre) * used))
    return Regression(prediction, design, y, used, inverse_hessian, is_logistic=False)


def logistic(design: Design, y: Array, used: Array, gram: Array) -> Regression:
    """Fit by Newton's method, halving any step that lowers the likelihood.

    Where the classes separate, the coefficients grow without bound but the predictions converge.
    """
    # At a constant rate, the Hessian is a multiple of `gram`, so the first step is nearly free.
    count, ones = gram[0, 0], np.count_nonzero(np.logical_and(y, used))
    rate = (ones + 0.5) / (count + 1)
    best = -ones * np.log(rate) - (count - ones) * np.log1p(-rate)
    coefficients = np.zeros(len(design))
    coefficients[0] = special.logit(rate)
    step = inverse(gram) @ design.project((y - rate) * used) / (rate * (1 - rate))
    for _ in range(_MOST_STEPS):
        loss, gradient, hessian = _derivatives(design, y, used, coefficients + step)
        if loss > best * (1 + 1e-12):
            step /= 2
            continue
        best, coefficients = loss, coefficients + step
        inverse_hessian = inverse(hessian)
        step = inverse_hessian @ gradient
        if step @ gradient < _CONVERGED * count:
            prediction = special.expit(design.dot(coefficients + step))
            return Regression(prediction, design, y, used, inverse_hessian, is_logistic=True)
    raise ValueError(
        f"a logistic model did not converge in {_MOST_STEPS} steps; look for extreme values "
        "among the confounders, or use fewer terms"
    )


def _derivatives(
    design: Design, y: Array, used: Array, coefficients: Array
) -> tuple[float, Array, Array]:
    """Return the log likelihood's negative, its gradient, and its Hessian's negative."""
    loss, gradient, hessian = 0.0, np.zeros(len(design)), np.zeros((len(design), len(design)))
    for rows, block in design.blocks():
        sign = 2.0 * y[rows] - 1
        logits = np.clip(sign * (coefficients @ block), -_LARGEST_LOGIT, _LARGEST_LOGIT)
        root = np.exp(logits / -2) * used[rows]
        odds = root**2  # Against the class that the row has; 0 for a row that is not used.
        right = 1 / (1 + odds)
        loss -= np.log(right).sum()
        gradient += block @ (sign * odds * right)
        scaled = block * (root * right)
        hessian += scaled @ scaled.T
    return loss, gradient, hessian


class CrossFitter:
    """Predicts each row with a scikit-learn estimator that was trained on the other folds."""

    def __init__(self, features: Array, treated: Array, folds: int, rng: np.random.Generator):
        smaller = min(np.count_nonzero(treated), np.count_nonzero(~treated))
        if folds > smaller:
            raise ValueError(f"folds must be at most the smaller arm's {smaller} rows, got {folds}")
        self.features, self.folds, self.rng = features, folds, rng
        self.fold = np.empty(len(treated), np.intp)
        for arm in (treated, ~treated):  # Every fold gets its share of each arm.
            self.fold[arm] = rng.permutation(np.count_nonzero(arm)) % folds

    def fit(self, estimator: Any, y: Array, used: Array) -> Fit:
        """Return predictions of `y`: probabilities of 1, if `estimator` is a classifier."""
        clone = require("sklearn.base", "sklearn").clone
        prediction = np.empty(len(y))
        for fold in range(self.folds):
            model = clone(estimator)
            unseeded = [
                name
                for name, value in model.get_params().items()
                if name.rpartition("__")[2] == "random_state" and value is None
            ]
            model.set_params(**{name: int(self.rng.integers(2**31)) for name in unseeded})
            held_out = self.fold == fold
            training = used & ~held_out
            if hasattr(model, "predict_proba"):
                model.fit(self.features[training], y[training].astype(np.intp))
                prediction[held_out] = model.predict_proba(self.features[held_out]) @ model.classes_
            else:
                model.fit(self.features[training], y[training])
                prediction[held_out] = model.predict(self.features[held_out]).ravel()
        if not np.isfinite(prediction).all():
            raise ValueError(f"{estimator!r} predicted values that are not finite")
        return Fit(prediction)
