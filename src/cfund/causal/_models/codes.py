"""Columns of whole numbers that confound value by value, and so are codes that the terms miss.

A small table cannot give each of many counties a term. What is left shows in the residuals: where
a row is treated more than the model expects, the other rows of its county fare differently too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array
from cfund._tables import Column
from cfund.causal._models.regression import Units
from cfund.causal._models.terms import Variables

_FALSE_ALARMS = 0.001
_LIKELY = 2  # Standard errors that suffice, where the outcome surely follows a column's values.
_GLANCE = 256  # Rows read to see whether a column holds whole numbers.


def missed_codes(
    variables: Variables, units: Units, residuals: Callable[[], Iterable[tuple[Array, Array]]]
) -> str | None:
    """Describe a column whose values leave a bias that is beyond chance and over a standard error.

    `residuals` yields pairs, of what assigns the treatment and of the outcome. It is called only
    if some column could be codes.
    """
    columns = {
        name: Column(values, "").categories()
        for name, values in variables.items()
        if not (isinstance(values, Categories) or np.any(values[:_GLANCE] % 1))
    }
    columns = {name: each for name, each in columns.items() if len(each.labels) > 2}
    if not columns:
        return None
    sure = -special.ndtri(_FALSE_ALARMS / 2 / len(columns))
    for a, b in residuals():
        error = float(np.linalg.norm(units.total(a * b)))
        for name, (codes, labels) in columns.items():
            bias, noise = _shared(a, b, codes, units)
            if abs(bias) <= max(_LIKELY * noise, error):
                continue
            likeness, spread = _shared(b, b, codes, units)  # It counts each pair of rows twice.
            if abs(bias) > sure * noise or likeness > sure * np.sqrt(2) * spread:
                return (
                    f"{name!r} confounds value by value, as codes do, but the rows do not support "
                    f"a term for each of its {len(labels):,} values"
                )
    return None


def _shared(a: Array, b: Array, codes: Array, units: Units) -> tuple[float, float]:
    """Return Σ a b̄ and its standard error; b̄ is the mean in the other units with a row's code."""
    codes, cells = codes.astype(np.intp), units  # A cell's rows share a unit and a code.
    if units.codes is not None:
        cells = Units(np.unique(units.codes * (codes.max() + 1) + codes, return_inverse=True)[1])
    others = np.bincount(codes)[codes] - cells.spread(cells.total(np.ones(len(a))))
    products = [
        own * (np.bincount(codes, other)[codes] - cells.spread(cells.total(other)))
        for own, other in ((a, b), (b, a))
    ]
    parts = [units.total(each * (others > 0) / np.maximum(others, 1)) for each in products]
    # Each spread holds if its own residuals are noise, and a bias needs both to follow the codes.
    return float(parts[0].sum()), float(max(map(np.linalg.norm, parts)))
