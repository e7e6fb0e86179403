"""scikit-learn estimators in place of the regressions, cross-fitted several times over."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._optional import require
from cfund.causal._models.regression import Fit, Units


class CrossFitter:
    """Predicts each row with estimators that never saw it or its cluster.

    The rows are split `repeats` times, and a row's prediction is the mean over the splits, so
    that the answer depends little on the seed.
    """

    def __init__(
        self, arm: Array, units: Units, folds: int, repeats: int, rng: np.random.Generator
    ) -> None:
        # A cluster counts under the rarest arm in it, so that every fold gets some of each arm.
        rarity = np.argsort(np.argsort(np.bincount(arm)))[arm]
        unit = np.arange(len(arm)) if units.codes is None else units.codes
        kind = np.full(unit.max() + 1, len(arm))
        np.minimum.at(kind, unit, rarity)
        if folds > (fewest := min(len(np.unique(unit[arm == a])) for a in range(arm.max() + 1))):
            noun = "rows" if units.codes is None else "clusters"
            raise ValueError(
                f"folds must be at most the smallest arm's {fewest} {noun}, got {folds}"
            )
        self.folds, self.rng = folds, rng
        self.splits = [
            (np.argsort(np.lexsort((rng.random(len(kind)), kind))) % folds)[unit]
            for _ in range(repeats)
        ]

    def fit(self, estimator: Any, features: Array, y: Array, weights: Array) -> Fit:
        """Return predictions of `y`, of shape (responses, rows); chances, from a classifier."""
        prediction = np.zeros(y.shape)
        for split in self.splits:
            for fold in range(self.folds):
                held_out = split == fold
                training = (weights > 0) & ~held_out
                # A mask gives every row one weight, and not every estimator takes weights.
                options = {} if weights.dtype == bool else {"sample_weight": weights[training]}
                model = self._fresh(estimator, options)
                if hasattr(model, "predict_proba"):
                    classes = np.arange(1, len(y) + 1)
                    model.fit(features[training], classes @ y[:, training].astype(int), **options)
                    chances = model.predict_proba(features[held_out])
                    prediction[:, held_out] += (classes[:, None] == model.classes_) @ chances.T
                else:
                    model.fit(features[training], y[0, training], **options)
                    prediction[0, held_out] += model.predict(features[held_out]).ravel()
        if not np.isfinite(prediction).all():
            raise ValueError(f"{estimator!r} predicted values that are not finite")
        return Fit(prediction / len(self.splits))

    def fit_chances(self, estimator: Any, features: Array, y: Array, weights: Array) -> Fit:
        """Return chances to weight by: those of `fit`, calibrated to how often each class occurs.

        Boosted trees and the like are too sure of themselves, and would give a few rows all the
        weight.
        """
        chances = self.fit(estimator, features, y, weights).prediction
        classes = zip([-chances.sum(0), *chances], np.vstack([~y.any(0), y]), strict=True)
        calibrated = np.array([_calibrated(score, seen, weights) for score, seen in classes])
        return Fit(calibrated[1:] / calibrated.sum(0))

    def _fresh(self, estimator: Any, options: dict[str, Array]) -> Any:
        """Return an unfitted, seeded copy of `estimator`, whose `fit` must take `options`."""
        model = require("sklearn.base", "sklearn").clone(estimator)
        for option in options:
            if not require("sklearn.utils.validation", "sklearn").has_fit_parameter(model, option):
                raise TypeError(f"weights= needs an estimator that takes {option}, not {model!r}")
        unseeded = [
            name
            for name, value in model.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        ]
        return model.set_params(**{name: int(self.rng.integers(2**31)) for name in unseeded})


def _calibrated(scores: Array, seen: Array, weights: Array) -> Array:
    """Return the rising function of `scores` that is nearest to `seen`.

    One more row at each end, of the unlikely kind, keeps it from reaching 0 or 1.
    """
    fit = require("sklearn.isotonic", "sklearn").isotonic_regression
    index = np.unique(scores, return_inverse=True)[1]
    totals = np.bincount(index, weights)
    rates = np.bincount(index, weights * seen) / totals
    return np.asarray(fit(np.r_[1, rates, 0], sample_weight=np.r_[1, totals, 1])[1:-1][index])
