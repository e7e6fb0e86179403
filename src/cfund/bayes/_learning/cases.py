"""The rows to learn from, as each variable's states and each cell's index among them."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, listing, one_of
from cfund._labels import declared_labels, recode, refuse_measurements
from cfund._tables import Column, Table
from cfund.bayes._arguments import as_mapping
from cfund.bayes._counting import labels_found, require_complete, tally
from cfund.bayes._model import check_states

# More distinct numbers than the second are measurements; more than the first, if few repeat.
_MOST_WHOLE, _MOST_FRACTIONAL = (12, 32), (5, 12)
_FOR_GAPS = '; pass missing="em" to use those rows too, or missing="drop" to leave them out'
_FOR_MEASUREMENTS = "cut it into a few bins, as pandas.qcut does, or list its states in states="


class Cases(NamedTuple):
    """Columns of a table. A variable is known by its index into these lists."""

    names: Sequence[str]
    states: Sequence[tuple[Any, ...]]
    codes: Sequence[Array]  # -1 where missing.
    weights: Array | None

    @property
    def sizes(self) -> list[int]:
        """Each variable's number of states."""
        return [len(states) for states in self.states]

    def incomplete(self) -> Array:
        """Return a mask of the rows that have a missing cell."""
        mask = np.zeros(len(self.codes[0]), bool)
        for codes in self.codes:
            mask |= codes < 0
        return mask

    def where(self, rows: Array) -> Cases:
        """Return the `rows` that a mask or indices pick."""
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(codes=[codes[rows] for codes in self.codes], weights=weights)

    def distinct(self) -> tuple[list[Array], Array]:
        """Return the columns with each different row once, and each such row's total weight."""
        keys, span = np.zeros(len(self.codes[0]), np.int64), 1
        for codes, size in zip(self.codes, self.sizes, strict=True):
            if span * (size + 1) >= 1 << 62:
                keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
            keys *= size + 1
            keys += codes
            span *= size + 1
        inverse = np.unique(keys, return_inverse=True)[1]
        weights = np.bincount(inverse, self.weights).astype(np.float64)
        examples = np.empty(len(weights), np.intp)
        examples[inverse] = np.arange(len(inverse))
        return [codes.take(examples) for codes in self.codes], weights

    def tally(self, family: Sequence[int]) -> Array:
        """Count the rows that are complete for `family`, with an axis for each member."""
        codes, shape = [self.codes[v] for v in family], [len(self.states[v]) for v in family]
        return tally(codes, shape, self.weights, f"the table of {self.names[family[-1]]!r}")


def read_cases(
    rows: Table,
    names: Iterable[str],
    states: Any,
    weights: Any,
    missing: str,
    known: Iterable[tuple[str, Any]] = (),
) -> Cases:
    """Return the columns `names`, with states from `states`, `known`, their type or cells."""
    one_of(missing, "missing", ("raise", "drop", "em"))
    names = list(names)
    given = dict(known)
    if states is not None:
        given.update(as_mapping(states, "states", "variables to lists"))
    if not names:
        raise ValueError("a network needs at least one variable")
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"states names {listing(unknown)}, but the variables are {listing(names)}")
    every_states, every_codes = [], []
    for name in names:
        column = rows[name]
        if name in given or column.declared:
            labels = check_states(given[name] if name in given else declared_labels(column), name)
            codes = recode(column, labels, f"variable {name!r}")
        else:
            codes, labels = labels_found(column, with_gaps=missing != "raise")
            _require_states(column, codes, labels)
        if missing == "raise":
            require_complete(column, codes, _FOR_GAPS)
        every_states.append(labels)
        every_codes.append(codes)
    return Cases(names, every_states, every_codes, rows.weights(weights))


def _require_states(column: Column, codes: Array, labels: Sequence[Any]) -> None:
    """Refuse a column whose labels are too many to be states: measurements, or identifiers."""
    if not labels:
        raise ValueError(f"{column.name} holds no label; list its states in states=")
    if len(labels) <= _MOST_FRACTIONAL[0]:
        return
    few_repeat = 2 * len(labels) > np.count_nonzero(codes >= 0)
    if column.is_numeric:
        whole = all(isinstance(x, numbers.Integral) or x % 1 == 0 for x in labels)
        if len(labels) > (_MOST_WHOLE if whole else _MOST_FRACTIONAL)[not few_repeat]:
            raise ValueError(
                f"{column.name} looks like measurements, with {len(labels):,} different numbers "
                f"({listing(labels, 3)}), each of which would be a state; {_FOR_MEASUREMENTS}"
            )
    refuse_measurements(column, labels, _FOR_MEASUREMENTS, _MOST_WHOLE[not few_repeat])
    if few_repeat and len(labels) > _MOST_WHOLE[1]:
        raise ValueError(
            f"{column.name} looks like identifiers, with {len(labels):,} different labels in "
            f"{len(codes):,} rows; leave it out, or list its states in states="
        )
