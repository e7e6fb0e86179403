"""A table's rows, grouped by stratum and treatment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array, listing
from cfund.causal._errors import PositivityError
from cfund.causal._rows import (
    Node,
    Rows,
    describe,
    is_binary,
    one_row_each,
    percent,
    strata,
    values_at,
)


@dataclass(frozen=True)
class Cells:
    """The count, mean and sum of squared deviations of an outcome, by (stratum, treatment)."""

    treatment: Node
    levels: tuple[Any, ...]
    keys: dict[Node, Categories]  # The confounders' values in each stratum.
    share: Array  # Of the rows, in each stratum.
    count: Array
    mean: Array
    squares: Array
    binary: bool  # Whether the outcome is 0 or 1.
    whole: bool  # Whether the weights are counts.


class Strata:
    """The rows by stratum and treatment. Every stratum must have every treatment."""

    def __init__(self, rows: Rows, treatment: Node, confounders: list[Node]) -> None:
        arms = rows.levels(treatment)
        self._treatment, self._levels = treatment, arms.labels
        self._weights, self._whole = rows.weights, rows.has_counts
        if len(arms.labels) < 2:
            raise ValueError(f"every row has {treatment}={arms.labels[0]!r}; nothing to compare")
        columns = {name: rows.categories(name) for name in confounders}
        stratum = strata(columns.values(), len(rows))[0]
        _check_positivity(treatment, arms, columns, stratum, self._weights)
        self._cell = stratum * len(arms.labels) + arms.codes
        self._keys = one_row_each(columns, stratum)

    def summarise(self, y: Array) -> Cells:
        """Return the cells of the outcome `y`."""

        def total(values: Array | None) -> Array:
            return np.bincount(self._cell, values).reshape(-1, len(self._levels))

        weights = 1 if self._weights is None else self._weights
        count = total(self._weights)
        mean = total(y * weights) / count
        return Cells(
            treatment=self._treatment,
            levels=self._levels,
            keys=self._keys,
            share=count.sum(1) / count.sum(),
            count=count,
            mean=mean,
            squares=total((y - mean.ravel()[self._cell]) ** 2 * weights),
            binary=is_binary(y),
            whole=self._whole,
        )


def _check_positivity(
    treatment: Node,
    arms: Categories,
    columns: Mapping[Node, Categories],
    stratum: Array,
    weights: Array | None,
) -> None:
    pair, pairs = strata([*columns.values(), arms], len(stratum))
    owner = np.empty(pairs, np.intp)
    owner[pair] = stratum
    lacking = np.bincount(owner) < len(arms.labels)
    if not lacking.any():
        return
    sizes = np.bincount(stratum, weights)
    worst = np.argmax(sizes * lacking)
    inside = stratum == worst
    absent = np.setdiff1d(np.arange(len(arms.labels)), arms.codes[inside])
    others = ""
    if lacking.sum() > 1:
        share = percent(sizes[lacking].sum() / sizes.sum())
        others = f" In all, {lacking.sum():,} strata with {share} of the rows lack a treatment."
    raise PositivityError(
        f"the stratum {describe(values_at(columns, int(inside.argmax())))} ({sizes[worst]:,.10g} "
        f"of {sizes.sum():,.10g} rows, {percent(sizes[worst] / sizes.sum())}) "
        f"has no row with {treatment}={listing(arms.labels[i] for i in absent)}, so its outcome "
        f"under that treatment is unknown.{others} Merge strata, leave those rows out (which "
        "changes the population), or use causal.effect for numeric confounders or target='att'"
    )
