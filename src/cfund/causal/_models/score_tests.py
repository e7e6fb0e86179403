"""Rao's tests of whether regressions lack some terms, which need no fit with those terms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.causal._models.design import Design, Term
from cfund.causal._models.regression import Units, regress, suits_logistic

_BATCH_TERMS = 48  # Tested in one pass over the rows.
_NEW = 1e-6  # A term is new if the design leaves more of its sum of squares than this.
_GRID = 200  # A jump's variance is found at this many thresholds, and interpolated.


class Response(NamedTuple):
    """Something that a model predicts, on the rows that `used` marks."""

    values: Array
    used: Array
    is_binary: bool


class Score(NamedTuple):
    """A χ² summed over the responses, and how many terms are new to the design."""

    statistic: float
    dof: int
    terms: int


class _Fitted(NamedTuple):
    residual: Array  # Scaled to have the variance `weights`.
    weights: Array
    inverse_hessian: Array


class ScoreTests:
    """The regressions of `responses` on `design`."""

    def __init__(self, design: Design, responses: Sequence[Response], units: Units) -> None:
        self.design, self.units = design, units
        self.fits = [self._fit(each) for each in responses]

    def scores(self, groups: Iterable[list[Term]]) -> Iterator[Score]:
        """Yield the test of each group of terms."""
        batch: list[list[Term]] = []
        for group in groups:
            batch.append(group)
            if sum(map(len, batch)) >= _BATCH_TERMS:
                yield from self._batch_scores(batch)
                batch = []
        if batch:
            yield from self._batch_scores(batch)

    def jump_scores(self, values: Array, thresholds: Array) -> Array:
        """Return the χ² of the term ``values <= threshold``, for each of `thresholds`."""
        place, every = np.searchsorted(thresholds, values), np.arange(len(thresholds))
        grid = np.unique(np.linspace(0, every[-1], _GRID).astype(np.intp))

        def below(each: Array) -> Array:
            return np.bincount(place, each, len(every) + 1)[:-1].cumsum()

        scores = np.zeros(len(every))
        for residual, weights, inverse_hessian in self.fits:
            known = np.array([below(x * weights)[grid] for x in self.design.columns()])
            variance = known[0] - (known * (inverse_hessian @ known)).sum(0)
            variance = np.interp(every, grid, variance)
            scores += below(residual) ** 2 / np.where(variance > 1, variance, np.inf)
        return scores

    def _fit(self, response: Response) -> _Fitted:
        y, used, is_binary = response
        logistic = is_binary and suits_logistic(y, used, len(self.design))
        fit = regress(self.design, y[None], used, logistic=logistic)
        residual = (y - fit.prediction[0]) * used
        if not logistic:
            spread = np.sqrt(residual @ residual / max(used.sum() - len(self.design), 1))
            extent = float(y[used].max()) - float(y[used].min())
            residual /= spread if spread > 1e-9 * extent > 0 else np.inf  # Or it is rounding.
        return _Fitted(residual, fit.slope()[0] * used, fit.inverse_hessian)

    def _batch_scores(self, batch: Sequence[list[Term]]) -> Iterator[Score]:
        old, design = len(self.design), self.design.plus(t for group in batch for t in group)
        totals = design.project(np.array([fit.residual for fit in self.fits]))[:, old:]
        grams = design.grams([fit.weights for fit in self.fits])
        known = grams[:, old:, :old]
        slopes = known @ [fit.inverse_hessian for fit in self.fits]  # Of new terms on old ones.
        scales = np.sqrt(grams.diagonal(0, 1, 2)[:, old:, None]) + 1e-150
        totals = totals[..., None] / scales
        left = (grams[:, old:, old:] - slopes @ known.mT) / scales / scales.mT
        between = left
        if self.units.codes is not None:
            between = self._between_clusters(design, slopes) / scales / scales.mT
        for part in starmap(slice, pairwise(np.cumsum([0, *map(len, batch)]))):
            sizes, directions = np.linalg.eigh(left[:, part, part])
            new = sizes > _NEW
            statistic = np.sum((directions.mT @ totals[:, part])[new, 0] ** 2 / sizes[new])
            # Rao and Scott's correction: clusters inflate the statistic by their design effect.
            spreads = (directions * (between[:, part, part] @ directions)).sum(1)
            inflation = max(np.sum(spreads[new] / sizes[new]) / max(new.sum(), 1), 1)
            yield Score(float(statistic / inflation), int(new.sum()), int(new.sum(1).max()))

    def _between_clusters(self, design: Design, slopes: Array) -> Array:
        """Return the covariance of the new terms' scores, from their spread over the clusters."""
        found, old = [], len(self.design)
        for fit, each in zip(self.fits, slopes, strict=True):
            sums = np.array([self.units.total(x * fit.residual) for x in design.columns()])
            sums = sums[:, self.units.total(fit.weights) > 0]
            scores = sums[old:] - each @ sums[:old]
            scores -= scores.mean(1, keepdims=True)
            found.append(scores @ scores.T)
        return np.array(found)
