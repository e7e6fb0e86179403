"""Unpenalised linear and logistic regressions, and each row's influence on what is built on them.

Responses, predictions and derivatives have shape (responses, rows). A logistic model of several
classes has a response for each but the first.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from cfund._checks import Array
from cfund.causal._models.design import Design, inverse

MOST_LEVERAGE = 0.9  # Beyond this, dividing by 1 − leverage would only magnify noise.
_EXACTLY_FITTED = 1 - 1e-6  # A row with more leverage has a term of its own, and no residual.
# The power of 1 − leverage that residuals are divided by. In small arms, ½ (HC2) covers less than
# it says, and 1 (the jackknife) is wider than it need be.
_SHRINKAGE = 0.75
_EVENTS_PER_TERM = 5
_MOST_STEPS = 200
_CONVERGED = 1e-12  # Newton's decrement per row: about the mean square of the logits' last step.
_LARGEST_LOGIT = 300.0  # Beyond this, a probability is 0 or 1 to any precision.


@dataclass(frozen=True)
class Units:
    """What was sampled independently: rows, or the clusters that `codes` numbers."""

    codes: Array | None = None

    def total(self, values: Array) -> Array:
        """Return the sum of the rows' values in each unit."""
        return values if self.codes is None else np.bincount(self.codes, values)

    def spread(self, values: Array) -> Array:
        """Return the value of each row's unit."""
        return values if self.codes is None else values[self.codes]

    def dof(self, weights: Array) -> float:
        """Return Satterthwaite's degrees of freedom for the variance of a weighted mean."""
        squares = np.square(self.total(weights) / weights.max(), dtype=np.float64)
        effective = squares.sum() ** 2 / (squares @ squares)
        return float(max(effective * (1 - 1 / np.count_nonzero(squares)), 1))


ROWS = Units()


@dataclass
class Fit:
    """A model's prediction for every row."""

    prediction: Array

    def slope(self) -> Array:
        """Return a prediction's derivative by its linear predictor."""
        return np.ones((1, 1))

    def add_influence(self, slopes: Array, limit: Array, corrected: Array | None = None) -> None:
        """Add how far each row moves an estimate by way of this model's fit.

        `slopes` is the estimate's derivative by each linear predictor. `limit` gets the influence
        in large samples, and `corrected` one that allows for the leverage of the row's unit.
        Under AIPW a cross-fitted learner has no first-order influence.
        """


@dataclass
class Regression(Fit):
    """A regression of `y` on `design`, with a weight for each row."""

    design: Design
    y: Array
    weights: Array
    inverse_hessian: Array
    is_logistic: bool
    units: Units

    def slope(self) -> Array:
        return self.prediction * (1 - self.prediction) if self.is_logistic else super().slope()

    def add_influence(self, slopes: Array, limit: Array, corrected: Array | None = None) -> None:
        direction = self._solve(self.design.project(slopes))
        for rows, block in self.design.blocks():
            reach = direction @ block  # x H⁻¹ Xᵀs
            limit[..., rows] += _inner(reach, self._residual(rows))
            if corrected is None:
                continue
            if self.units.codes is None:
                pull, own = self._unshrunk(rows)
            else:
                pull, own = (each[:, rows] for each in self._clusters_unshrunk)
            corrected[rows] += _inner(reach, pull) - _inner(slopes[:, rows], own)

    def _residual(self, rows: slice = slice(None)) -> Array:
        return np.asarray((self.y[:, rows] - self.prediction[:, rows]) * self.weights[rows])

    def _solve(self, scores: Array) -> Array:
        """Return H⁻¹ times scores of shape (responses, terms, ...)."""
        flat = scores.reshape(len(self.inverse_hessian), -1)
        return np.asarray(self.inverse_hessian @ flat).reshape(scores.shape)

    def _unshrunk(self, rows: slice) -> tuple[Array, Array]:
        """Return the residuals at their true size, and how far that moves a unit's own predictors.

        A fit shrinks a residual by a power of 1 − h. A cluster's leverage h is taken along H⁻¹
        times its score, which is exact for a row with one response.
        """
        units, pull = self.units, self._residual(rows)
        weights, prediction = self.weights[rows], self.prediction[:, rows]
        pull += 1e-100 * weights  # A residual of exactly 0 would hide its row's leverage.
        own = self._move(pull, rows)
        curvature = _inner(own, own * prediction if self.is_logistic else own)
        if self.is_logistic:
            curvature -= _inner(own, prediction) ** 2
        leverage = units.total(curvature * weights) / (units.total(_inner(own, pull)) + 1e-300)
        leverage = units.spread(leverage)
        if (exact := leverage > _EXACTLY_FITTED).any():  # Such a row borrows the others' spread.
            pull[:, exact], leverage[exact] = self._spread * weights[exact], 0
        leverage = leverage.clip(1e-9, MOST_LEVERAGE)
        kept = (1 - leverage) ** _SHRINKAGE
        pull /= kept
        return pull, self._move(pull, rows) * ((1 - kept) / leverage)

    @cached_property
    def _clusters_unshrunk(self) -> tuple[Array, Array]:
        """`_unshrunk` on all the rows at once, since a cluster may span blocks."""
        return self._unshrunk(slice(None))

    @cached_property
    def _spread(self) -> Array:
        squares = np.square(self._residual()).sum(1, keepdims=True)
        return np.asarray(np.sqrt(squares / np.square(self.weights).sum()))

    @cached_property
    def _forms(self) -> Array:
        """Each row's x H⁻¹ xᵀ, of shape (responses, responses, rows)."""
        design, count = self.design, len(self.y)
        blocks = self.inverse_hessian.reshape(count, len(design), count, -1).swapaxes(1, 2)
        forms = np.empty((count, count, design.rows))
        for rows, block in design.blocks():
            forms[..., rows] = np.einsum("abjn,jn->abn", blocks @ block, block)
        return forms

    def _move(self, residual: Array, rows: slice) -> Array:
        """Return x H⁻¹ (the score of the row's unit), from the residuals of `rows`."""
        design, units = self.design, self.units
        if units.codes is None:
            return np.asarray(np.einsum("abn,bn->an", self._forms[..., rows], residual))
        scores = [[units.total(x * line) for x in design.columns()] for line in residual]
        steps = self._solve(np.array(scores)).swapaxes(0, 1)
        pairs = zip(design.columns(), steps, strict=True)
        return np.asarray(sum(x * step[:, units.codes] for x, step in pairs))


def suits_logistic(y: Array, used: Array, terms: int) -> bool:
    """Return whether the rows `used` have enough 0s and 1s for a logistic model not to overfit."""
    ones = np.count_nonzero(np.logical_and(y, used))
    return bool(min(ones, np.count_nonzero(used) - ones) >= _EVENTS_PER_TERM * terms)


def regress(
    design: Design,
    y: Array,
    weights: Array,
    *,
    logistic: bool = False,
    units: Units = ROWS,
    gram: Array | None = None,
) -> Regression:
    """Fit by least squares or maximum likelihood. `gram` is Xᵀ diag(weights) X, if it is known."""
    gram = design.grams([weights])[0] if gram is None else gram
    prediction, inverse_hessian = (_newton if logistic else _least_squares)(
        design, y, weights, gram
    )
    return Regression(prediction, design, y, weights, inverse_hessian, logistic, units)


def _inner(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("kn,kn->n", a, b))


def _least_squares(design: Design, y: Array, weights: Array, gram: Array) -> tuple[Array, Array]:
    inverse_hessian = inverse(gram)
    centre = (y * weights).sum(1, keepdims=True) / gram[0, 0]
    coefficients = design.project((y - centre) * weights) @ inverse_hessian
    return centre + design.dot(coefficients), inverse_hessian


def _newton(design: Design, y: Array, weights: Array, gram: Array) -> tuple[Array, Array]:
    """Fit by Newton's method, halving any step that lowers the likelihood.

    Where the classes separate, the coefficients grow without bound but the predictions converge.
    """
    # At constant rates, the Hessian is a multiple of `gram`, so the first step is nearly free.
    count, ones = weights.sum(), (y * weights).sum(1)
    counts = np.r_[count - ones.sum(), ones]
    rates = (counts + 0.5) / (count + len(counts) / 2)
    best = -counts @ np.log(rates)
    coefficients = np.zeros((len(y), len(design)))
    coefficients[:, 0] = np.log(rates[1:] / rates[0])
    gradient = design.project((y - rates[1:, None]) * weights)
    step = (np.diag(1 / rates[1:]) + 1 / rates[0]) @ gradient @ inverse(gram)
    for _ in range(_MOST_STEPS):
        loss, gradient, hessian = _derivatives(design, y, weights, coefficients + step)
        if loss > best + _CONVERGED * count:
            step /= 2
            continue
        best, coefficients = loss, coefficients + step
        inverse_hessian = inverse(hessian)
        step = (inverse_hessian @ gradient.ravel()).reshape(step.shape)
        if np.vdot(step, gradient) < _CONVERGED * count:
            return _softmax(design.dot(coefficients + step))[0], inverse_hessian
    raise ValueError(
        f"a logistic model did not converge in {_MOST_STEPS} steps; look for extreme values "
        "among the confounders, or use fewer terms"
    )


def _softmax(logits: Array) -> tuple[Array, Array]:
    """Return the chances of the classes after the first, and −log of the first one's."""
    top = np.maximum(logits.max(0), 0)
    odds = np.exp(np.maximum(logits - top, -_LARGEST_LOGIT))
    total = sum(odds, start=np.exp(np.maximum(-top, -_LARGEST_LOGIT)))
    odds /= total
    return odds, top + np.log(total)


def _derivatives(
    design: Design, y: Array, weights: Array, coefficients: Array
) -> tuple[float, Array, Array]:
    """Return the log likelihood's negative, its gradient, and its Hessian's negative."""
    loss, gradient = 0.0, np.zeros_like(coefficients)
    hessian = np.zeros(coefficients.shape * 2)
    for rows, block in design.blocks():
        logits, weight = coefficients @ block, weights[rows].astype(np.float64)
        chances, log_total = _softmax(logits)
        seen, expected = y[:, rows] * weight, chances * weight
        # Row by row: where classes separate, two sums of huge logits would cancel to rounding.
        loss += weight @ (log_total - (y[:, rows] * logits).sum(0))
        gradient += (seen - expected) @ block.T
        for a, root in enumerate(np.sqrt(expected * (1 - chances))):
            scaled = block * root
            hessian[a, :, a] += scaled @ scaled.T
        for a, b in combinations(range(len(y)), 2):
            scaled = block * np.sqrt(expected[a] * chances[b])
            hessian[[a, b], :, [b, a]] -= scaled @ scaled.T
    return loss, gradient, hessian.reshape(gradient.size, -1)
