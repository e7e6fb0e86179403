"""A test of independence given measurements, by whether two residuals move together.

This is the generalised covariance measure (Shah and Peters 2020). Its bias is the product of what
the two regressions miss, and in a large table even a small one rejects a true claim. So the
regressions are flexible, and each residual is then compared only with those of its neighbours.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import combinations

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._graphs.contingency import ChiSquared
from cfund.causal._models.design import Design, aliased, inverse
from cfund.causal._models.regression import regress, suits_logistic
from cfund.causal._models.terms import MOST_TERMS, Curve, Product, plain_terms
from cfund.causal._rows import Node, Variable

_ROWS_PER_TERM = 10
_MOST_FLEXIBLE_TERMS = 150
_MOST_LOGITS = 300  # Coefficients of a logistic model; with more, a linear one is used.
_NEIGHBOURS = 8  # The fewest cases in a neighbourhood.
_FEWEST_DOF = 10
_EXPLAINED = 1e-12  # A residual with less than this share of the sum of squares is rounding.
_BLOCK_ROWS = 4096


class Conditions:
    """The variables that some claims are given, and other variables' residuals on them."""

    def __init__(self, given: Mapping[Node, Variable], counts: Array) -> None:
        self.counts, self.cases = counts, counts.sum()
        self.design = _flexible_design(given, len(counts))
        (self.gram,) = self.design.grams([counts])
        self.cell = _neighbourhoods(given.values(), counts)
        self.sizes = np.bincount(self.cell, counts)
        self._residuals: dict[Node, Array] = {}

    def test(self, pair: Mapping[Node, Variable]) -> ChiSquared:
        """Test that the products of the residuals of the two variables in `pair` have mean 0."""
        if self.cases - len(self.sizes) - len(self.design) < _FEWEST_DOF:
            return ChiSquared(0.0, 0)
        for name in pair.keys() - self._residuals.keys():
            self._residuals[name] = self._residual(pair[name])
        a, b = (self._residuals[name] for name in pair)
        if (size := len(a) * len(b)) > MOST_TERMS:
            raise ValueError("there are too many categories; merge some")
        if not size:
            return ChiSquared(0.0, 0)
        # The products' own spread allows for unequal variances, but is too small if two rare values
        # never meet. That from shuffling among neighbours is the reverse. The larger one counts.
        freedom = np.maximum(self.sizes - 1, 1)
        weights = self.counts * (self.sizes / freedom)[self.cell]
        total, own = np.zeros(size), np.zeros((size, size))
        for start in range(0, len(weights), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            products = (a[:, None, rows] * b[:, rows]).reshape(size, -1)
            total += products @ self.counts[rows]
            own += (products * weights[rows]) @ products.T
        first, second = (np.array([self._sums(line * x) for line in x]) for x in (a, b))
        shuffled = np.einsum("ijc,klc->ikjl", first / freedom, second, optimize=True)
        statistic = min(
            total @ inverse(each.reshape(size, size)) @ total for each in (own, shuffled)
        )
        fitted = (len(self.design) - 1) / self.cases
        return ChiSquared(float(statistic * (1 - fitted)), size - len(aliased(own)))

    def _residual(self, variable: Variable) -> Array:
        """Return residuals of shape (dimensions, rows), less those that the conditions fix."""
        if isinstance(variable, Categories):
            y = variable.codes == np.arange(len(variable.labels))[:, None]
            everyone, terms = self.counts > 0, len(self.design)
            logistic = 1 < len(y) <= _MOST_LOGITS / terms
            logistic = logistic and all(suits_logistic(line, everyone, terms) for line in y)
            return self._unexplained(y[1:], logistic)
        # Independence is the same on any scale, and the test is surest with the lighter tails.
        forms = [self._unexplained(y[None]) for y in (variable, self._normal_scores(variable))]
        return min(forms, key=self._kurtosis)

    def _unexplained(self, y: Array, logistic: bool = False) -> Array:
        fit = regress(self.design, y, self.counts, logistic=logistic, gram=self.gram)
        residual = y - fit.prediction
        residual -= (self._sums(residual) / self.sizes)[:, self.cell]
        left = np.square(residual) @ self.counts
        return np.asarray(residual[(left > _EXPLAINED * self.cases * y.var(1)) & (y.var(1) > 0)])

    def _kurtosis(self, residual: Array) -> float:
        if not len(residual):
            return 0.0
        squares = np.square(residual[0] / np.abs(residual).max())
        return float(squares**2 @ self.counts / (squares @ self.counts) ** 2)

    def _normal_scores(self, values: Array) -> Array:
        index = np.unique(values, return_inverse=True)[1]
        shares = np.bincount(index, self.counts) / self.cases
        return np.asarray(special.ndtri((shares.cumsum() - shares / 2).clip(0, 1 - 1e-16))[index])

    def _sums(self, lines: Array) -> Array:
        sums = [np.bincount(self.cell, line * self.counts) for line in lines]
        return np.reshape(sums, (len(lines), len(self.sizes)))


def _flexible_design(given: Mapping[Node, Variable], rows: int) -> Design:
    """Return the plain terms; and then splines and interactions, as far as the rows support."""
    design = Design(plain_terms(given), rows)
    most = min(rows // _ROWS_PER_TERM, _MOST_FLEXIBLE_TERMS)
    numbers = {name: each for name, each in given.items() if not isinstance(each, Categories)}
    bends = min(round(rows**0.25), (most - len(design)) // max(len(numbers), 1) - 1)
    if bends > 0:
        design = design.plus(t for n, v in numbers.items() for t in Curve(n, v, bends).terms(given))
    for pair in combinations(given, 2):
        if len(design) + len(terms := Product(pair).terms(given)) <= most:
            design = design.plus(terms)
    return design


def _neighbourhoods(given: Iterable[Variable], counts: Array) -> Array:
    """Return each row's group of like rows, found by halving along each variable in turn."""
    columns = [each.codes if isinstance(each, Categories) else each for each in given]
    ranks = [np.unique(each, return_inverse=True)[1] for each in columns]
    cell, count, before = np.zeros(len(counts), np.intp), 1, 0
    while count > before:
        before = count
        for rank in ranks:
            sizes, cases = np.bincount(cell), np.bincount(cell, counts)
            keys = cell * len(counts) + rank
            median = np.sort(keys)[sizes.cumsum() - (sizes + 1) // 2][cell]
            # Rows that tie with the median go to whichever side leaves the halves more even.
            sides = keys >= median, keys > median
            smaller = [cases / 2 - abs(np.bincount(cell, counts * x) - cases / 2) for x in sides]
            upper = np.where((smaller[0] >= smaller[1])[cell], *sides)
            splits = np.maximum(*smaller) >= _NEIGHBOURS
            cell = np.where(upper & splits[cell], (count + splits.cumsum() - 1)[cell], cell)
            count += int(splits.sum())
    return cell
