"""Rao's tests of whether regressions lack some terms, which need no fit with those terms."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy import sparse

from cfund._checks import Array
from cfund.causal._models.design import Design, Term, block_gram, inverse_root
from cfund.causal._models.regression import Units, regress, suits_logistic
from cfund.causal._rows import Node

_BATCH_TERMS = 48  # Tested in one pass over the rows.
_NEW = 1e-6  # A term is new if the design leaves more of its sum of squares than this.
_HELD_CELLS = 1 << 19  # A search for cuts keeps this much of the design, over all responses,
_FEWEST_HELD_TERMS = 20  # or this many terms.
_FEWEST_STEP_ROWS = 10  # A step for fewer rows would only fit outliers.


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

    def scores(self, groups: Iterable[list[Term]], robust: bool = False) -> Iterator[Score]:
        """Yield the test of each group of terms. A `robust` one allows for uneven noise."""
        batch: list[list[Term]] = []
        for group in groups:
            batch.append(group)
            if sum(map(len, batch)) >= _BATCH_TERMS:
                yield from self._batch_scores(batch, robust)
                batch = []
        if batch:
            yield from self._batch_scores(batch, robust)

    def rough_products(self, groups: Sequence[list[Term]], anchors: int) -> tuple[Array, Array]:
        """Return a quick χ² for products of groups of terms, and its degrees of freedom.

        Both have the shape (1 + anchors, groups, groups). The first layer is for pairs, and the
        others for one of the first `anchors` groups times two that are not before it. They ignore
        what the design explains of a product, so they are too small, and serve to make a shortlist.
        """
        design = Design((term for group in groups for term in group), self.design.rows)
        starts = np.cumsum([1, *map(len, groups)])
        whiten = _whitening(design, starts)
        layers = starts[anchors]
        sums = np.zeros((2, len(self.fits), layers, len(design), len(design)), np.float32)
        for rows, block in design.blocks():
            x = (whiten @ block).astype(np.float32)
            for kind, each in enumerate((x, x * x)):  # The scores, and then their variances.
                by_row = np.array([fit[kind][rows] for fit in self.fits], np.float32)
                for at in range(layers):
                    weighted = each[at:] * (by_row * each[at])[:, None]
                    sums[kind, :, at, at:, at:] += weighted @ each[at:].T
        is_known = sums[1] > 1e-3
        found = np.array([sums[0] ** 2 / np.where(is_known, sums[1], np.inf), is_known]).sum(1)
        for axis, edges in enumerate([np.r_[0, starts[:anchors]], starts[:-1], starts[:-1]], 1):
            found = np.add.reduceat(found, edges, axis)
        return found[0], found[1]

    def _fit(self, response: Response) -> _Fitted:
        y, used, is_binary = response
        logistic = is_binary and suits_logistic(y, used, len(self.design))
        fit = regress(self.design, y[None], used, logistic=logistic)
        residual = (y - fit.prediction[0]) * used
        if not logistic:
            spread = np.sqrt(residual @ residual / max(used.sum() - len(self.design), 1))
            extent = float(y[used].max()) - float(y[used].min())
            residual /= spread if spread > 1e-9 * extent > 0 else np.inf  # Or it is rounding.
        # A mask is quicker than weights of 0 and 1.
        return _Fitted(residual, fit.slope()[0] * used if logistic else used, fit.inverse_hessian)

    def _batch_scores(self, batch: Sequence[list[Term]], robust: bool) -> Iterator[Score]:
        old, design = len(self.design), self.design.plus(t for group in batch for t in group)
        totals = np.zeros((len(self.fits), len(design) - old))
        grams = np.zeros((len(self.fits), len(design), len(design)))
        for rows, block in design.blocks():
            for total, gram, fit in zip(totals, grams, self.fits, strict=True):
                total += block[old:] @ fit.residual[rows]
                gram += block_gram(block, fit.weights[rows])
        known = grams[:, old:, :old]
        slopes = known @ [fit.inverse_hessian for fit in self.fits]  # Of new terms on old ones.
        scales = np.sqrt(grams.diagonal(0, 1, 2)[:, old:, None]) + 1e-150
        totals = totals[..., None] / scales
        left = (grams[:, old:, old:] - slopes @ known.mT) / scales / scales.mT
        between = left
        if self.units.codes is not None:
            between = self._between_clusters(design, slopes) / scales / scales.mT
        elif robust:
            leave = np.concatenate(
                [-slopes, np.broadcast_to(np.eye(len(design) - old), left.shape)], 2
            )
            spread = design.grams([fit.residual**2 for fit in self.fits])
            between = leave @ spread @ leave.mT / scales / scales.mT
        for part in starmap(slice, pairwise(np.cumsum([0, *map(len, batch)]))):
            sizes, directions = np.linalg.eigh(left[:, part, part])
            new = sizes > _NEW
            statistic = np.sum((directions.mT @ totals[:, part])[new, 0] ** 2 / sizes[new])
            # Rao and Scott's correction: the statistic is too large by the design effect.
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


class CutTests:
    """Quick tests of many steps in `columns`, for a search.

    They allow for what only some of the design explains of a step, the terms in `columns` first.
    So in a large design they are too small, though they still peak at a true step.
    """

    def __init__(self, tests: ScoreTests, columns: Collection[Node]) -> None:
        rows, fits = tests.design.rows, tests.fits
        terms = sorted(
            tests.design.terms[1:], key=lambda t: any(f.column not in columns for f in t)
        )
        design = Design(terms[: max(_HELD_CELLS // (rows * len(fits)), _FEWEST_HELD_TERMS)], rows)
        roots = [inverse_root(gram) for gram in design.grams([fit.weights for fit in fits])]
        # For each row and response: the residual, its square, the weight, and orthonormal terms.
        self._lines = np.zeros((rows, len(fits), 3 + len(design)), np.float32)
        for at, block in design.blocks():
            for lines, fit, root in zip(self._lines[at].swapaxes(0, 1), fits, roots, strict=True):
                lines[:, :3] = np.c_[fit.residual[at], fit.residual[at] ** 2, fit.weights[at]]
                lines[:, 3 : 3 + root.shape[1]] = (block * fit.weights[at]).T @ root

    def scores(self, bins: Array, count: int, inside: Array | None = None) -> Array:
        """Return the χ² of the terms ``bins <= k`` and ``bins > k``, of shape (2, count − 1).

        With a mask `inside`, the terms are 0 on the other rows.
        """
        rows, *shape = self._lines.shape
        values = np.ones(rows, np.float32) if inside is None else inside.astype(np.float32)
        binned = sparse.csc_array((values, bins, np.arange(rows + 1)), (count, rows))
        below = (binned @ self._lines.reshape(rows, -1)).cumsum(0, np.float64).reshape(-1, *shape)
        sides = np.array([below[:-1], below[-1] - below[:-1]])
        total, weight, known = sides[..., 0], sides[..., 2], sides[..., 3:]
        variance = weight - np.vecdot(known, known)
        is_new = variance > 1 + 1e-3 * weight  # Or it is a stray row, or rounding.
        # Where residuals are larger than elsewhere, so are the steps that chance makes.
        rest = below[-1, :, 1:3] - sides[..., 1:3]
        smaller = np.where(rest[..., 1:] < sides[..., 2:3], rest, sides[..., 1:3])
        variance *= np.maximum(smaller[..., 0] / np.maximum(smaller[..., 1], 1), 1)
        scores = (total**2 / np.where(is_new, variance, np.inf)).sum(-1)
        held = np.bincount(bins, inside, count).cumsum()
        sizes = np.array([held[:-1], held[-1] - held[:-1]])
        return np.where(np.minimum(sizes, rows - sizes) >= _FEWEST_STEP_ROWS, scores, 0)


def _whitening(design: Design, starts: Array) -> Array:
    """Return a matrix that centres the terms, and makes those of each group orthonormal."""
    moments = design.grams([np.ones(design.rows, bool)])[0] / design.rows
    covariance = moments - np.outer(moments[0], moments[0])
    whiten = np.eye(len(design))
    for part in starmap(slice, pairwise(starts)):
        sizes, directions = np.linalg.eigh(covariance[part, part])
        sizes[sizes <= _NEW * moments[part, part].trace()] = np.inf
        whiten[part, part] = (directions / np.sqrt(sizes)).T
    whiten[1:, 0] = -whiten[1:, 1:] @ moments[0, 1:]
    return whiten
