"""How alike the arms are, before and after weighting, in more ways than the models were given."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._effects.study import Study
from cfund.causal._models.design import Design, Term
from cfund.causal._models.regions import Region
from cfund.causal._models.terms import Product, equals, within
from cfund.causal._rows import Node, as_discrete

_SAMPLE = 10_000  # Rows read to find a column's quantiles.


class Balance(NamedTuple):
    """Treated less control mean, in pooled standard deviations, before and after weighting.

    Among several arms, it is that of the arm which is furthest from the control.
    """

    before: float
    after: float


def balance(study: Study, weights: Array) -> dict[Term, Balance]:
    """Return the balance of each term, and of the least balanced part of each numeric column."""
    terms = study.given_terms(all_labels=True)
    if study.plan.fits_a_regression:
        for each in study.model_terms.shapes:
            is_pair = isinstance(each, Product) and len(each.columns) == 2 and not each.shapes
            if is_pair or isinstance(each, Region):
                terms += each.terms(study.variables)
    parts = [
        _parts(name, values)
        for name, values in study.variables.items()
        if not isinstance(values, Categories)
    ]
    design = Design([*terms, *(term for each in parts for term in each)], len(study))
    found = dict(zip(design.terms[1:], _differences(design, study, weights), strict=True))
    terms += [max(each, key=lambda term: abs(found[term].after)) for each in parts if each]
    return {term: found[term] for term in terms}


def _parts(name: Node, values: Array) -> list[Term]:
    """Return the indicators of a column's few values, or of its tails, lower half and middle."""
    if (discrete := as_discrete(values)) is not None:
        labels = discrete.labels if len(discrete.labels) > 2 else ()
        return [(equals(name, values, label, label),) for label in labels]
    sample = values[:: len(values) // _SAMPLE + 1]
    cuts = np.quantile(sample, [0.1, 0.25, 0.5, 0.75, 0.9], method="lower")
    ranges = (-np.inf, cuts[0]), (-np.inf, cuts[2]), (cuts[1], cuts[3]), (cuts[4], np.inf)
    return [(within(name, values, low, high),) for low, high in ranges]


def _differences(design: Design, study: Study, weights: Array) -> list[Balance]:
    arms = np.arange(len(study.labels))[:, None]
    sums = np.zeros((3, len(arms), len(design)))  # Plain, weighted and of squares.
    for rows, block in design.blocks():
        masks = study.arm[rows] == arms
        factors = np.array([masks * study.survey[rows], masks * weights[rows]])
        sums[:2] += (factors.reshape(2 * len(arms), -1) @ block.T).reshape(2, len(arms), -1)
        sums[2] += factors[0] @ np.square(block).T
    mean, weighted, square = sums[..., 1:] / sums[..., :1]
    spread = np.sqrt(np.maximum(square - mean**2, 0).mean(0))
    spread[spread <= 1e-7 * np.abs(mean).max(0)] = np.inf  # A constant, but for rounding.
    gaps = np.array([each[1:] - each[0] for each in (mean, weighted)]) / spread
    furthest = np.take_along_axis(gaps, np.abs(gaps).argmax(1, keepdims=True), 1)[:, 0]
    return [Balance(*pair) for pair in furthest.T.tolist()]
