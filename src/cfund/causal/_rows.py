"""The rows and columns of a table that an analysis uses."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any, TypeAlias

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array, listing, one_of
from cfund._labels import (
    indicator,
    own_labels,
    refuse_gap_words,
    refuse_measurements,
    refuse_synonyms,
    the_yes,
)
from cfund._tables import Column, Table

Node: TypeAlias = Hashable  # A column's name, and a graph's node.
Variable: TypeAlias = Array | Categories

FEW_VALUES = 10
_SAMPLE = 256
_LARGEST = 1e50  # Between this and its inverse, fourth powers neither overflow nor vanish.


def name_list(value: Any, argument: str) -> list[Any]:
    """Return one name, several or None as a list without repeats, in a reproducible order."""
    if value is None:
        return []
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    try:
        names = list(dict.fromkeys(value))
    except TypeError:
        raise TypeError(f"{argument} must be a name or a list of names, got {value!r}") from None
    return sorted(names, key=str) if isinstance(value, (set, frozenset)) else names


def pair_list(value: Any, argument: str) -> list[tuple[Any, Any]]:
    """Return pairs of names, or None, as a list."""
    problem = f"{argument} must be pairs of names, such as [('age', 'sex')]; got "
    try:
        pairs = [] if value is None else list(value)
    except TypeError:
        raise TypeError(f"{problem}{value!r}") from None
    for pair in pairs:
        is_pair = isinstance(pair, (tuple, list, set, frozenset)) and len(pair) == 2
        if not is_pair or not all(isinstance(name, Hashable) for name in pair):
            raise TypeError(f"{problem}{pair!r}")
    return [(first, second) for first, second in pairs]


def column_names(table: Table, value: Any, argument: str) -> list[Any]:
    """Return `name_list`, each of which must be a column of `table`."""
    names = name_list(value, argument)
    if unknown := [name for name in names if name not in table]:
        raise ValueError(
            f"{argument} names {listing(unknown)}, but table has no such column; "
            f"it has {listing(table.names)}"
        )
    return names


def describe(values: Mapping[Any, Any]) -> str:
    """Return a combination of values as text, such as ``sex='f', smoker=1``."""
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def percent(share: float) -> str:
    """Return a share as a percentage that is never rounded to nothing."""
    return f"{share:.1%}" if share >= 0.0005 else "<0.1%"


def as_typed(number: float) -> float:
    """Return a number as an int if it is one, so that it prints as it was typed."""
    return int(number) if float(number).is_integer() else float(number)


def key_of(values: Sequence[Any]) -> Any:
    """Return a combination of values as a key of a result: the one value, or a tuple."""
    return values[0] if len(values) == 1 else tuple(values)


class Rows:
    """Columns of `table` at the rows that have a weight above 0 and no missing cell.

    Attributes
    ----------
    kept : array of bool
        The rows in use.
    incomplete : array of bool
        The rows left out for a missing cell, which only ``missing="drop"`` allows.
    """

    def __init__(
        self,
        table: Table,
        names: Sequence[Node],
        *,
        weights: Any = None,
        missing: str = "raise",
        advice: str = "",  # Ends the error for a missing cell.
    ) -> None:
        one_of(missing, "missing", ("raise", "drop"))
        self.table = table
        self.all_weights = table.weights(weights)
        if self.all_weights is not None and (most := self.all_weights.max(initial=0)) > _LARGEST:
            raise ValueError(f"weights must be at most {_LARGEST:g}, got {most:g}")
        counted = np.ones(len(table), bool) if self.all_weights is None else self.all_weights > 0
        self._coded: dict[Node, Categories] = {}
        self.kept = np.ones(len(table), bool)
        self.incomplete = np.zeros(len(table), bool)
        gaps = []
        for name in names:
            if count := int(np.count_nonzero(absent := ~self.present(name) & counted)):
                gaps.append(f"column {name!r} has {count} missing value{'s' * (count > 1)}")
                self.incomplete |= absent
        if gaps and missing == "raise":
            raise ValueError(
                f"{'; '.join(gaps)}, in {len(table)} rows. Fill them in, or pass missing='drop' to "
                f"use the complete rows alone, which may not stand for the others{advice}"
            )
        self.kept = counted & ~self.incomplete
        if not len(self):
            raise ValueError(f"table has no rows to use{': ' * bool(gaps)}{'; '.join(gaps)}")

    def __len__(self) -> int:
        return int(np.count_nonzero(self.kept))

    @property
    def weights(self) -> Array | None:
        return None if self.all_weights is None else self._select(self.all_weights)

    @property
    def has_counts(self) -> bool:
        """Whether the weights are whole, and so can be numbers of cases."""
        return (weights := self.weights) is None or bool(np.all(weights == np.round(weights)))

    def counts(self) -> Array:
        """Return how many cases each row stands for."""
        if not self.has_counts:
            raise ValueError("weights must be whole counts, since this needs the number of cases")
        return np.ones(len(self)) if (weights := self.weights) is None else weights

    def subset(self, keep: Array) -> Rows:
        """Return those of the rows in use that `keep` marks."""
        rows = copy(self)
        rows.kept = self.kept.copy()
        rows.kept[self.kept] = keep
        return rows

    def where(self, values: Mapping[Node, Any]) -> Rows:
        """Return the rows, in use or incomplete, that have these `values`."""
        rows = copy(self)
        for name, value in values.items():
            codes, labels = self._all_categories(name)
            inside = codes == labels.index(value)
            rows.kept, rows.incomplete = rows.kept & inside, rows.incomplete & inside
        return rows

    def present(self, name: Node) -> Array:
        """Return which of the rows in use have a value in a column, which may be any."""
        column = self.table[name]
        if not (column.is_numeric or name in self._coded):
            self._coded[name] = own_labels(column, can_list=False)
        absent = self._coded[name].codes < 0 if name in self._coded else column.missing()
        return self._select(~absent)

    def numbers(self, name: Node) -> Array:
        """Return a column as finite float64."""
        values = self._select(self.table[name].numbers())
        if abs(worst := max(values.min(), values.max(), key=abs)) > _LARGEST:
            raise ValueError(
                f"column {name!r} must be finite, within +/-{_LARGEST:g}; got {worst:g}"
            )
        if 0 < abs(worst) < 1 / _LARGEST:
            raise ValueError(f"column {name!r} reaches only {worst:g}; give it in smaller units")
        return values

    def categories(self, name: Node) -> Categories:
        """Return a column as codes, with the labels that occur in the rows in use."""
        codes, labels = self._all_categories(name)
        if self.kept.all():
            return Categories(codes, labels)
        codes, present = _renumber(codes[self.kept], len(labels))
        return Categories(codes, tuple(labels[index] for index in present))

    def codes(self, name: Node) -> Array:
        """Return a column as codes that mean the same in every subset of the table's rows."""
        return self._select(self._all_categories(name).codes).astype(np.intp)

    def levels(self, name: Node) -> Categories:
        """Return the `categories` of a treatment, where no gap or slip may pass for a label."""
        found = self.categories(name)
        refuse_gap_words(self.table[name], found.labels)
        refuse_synonyms(self.table[name], found.labels)
        return found

    def variable(self, name: Node, categorical: Sequence[Node]) -> Variable:
        """Return a column as numbers, unless its type or `categorical` makes it categories."""
        coded = name in categorical or name in self._coded
        return self.categories(name) if coded else self.numbers(name)

    def refuse_measurements(self, names: Iterable[Node]) -> None:
        """Refuse dates, and numbers stored as text, which would be a category for each value."""
        for name in names:
            if name in self._coded:
                labels = self.categories(name).labels
                refuse_measurements(self.table[name], labels, "convert it to numbers")

    @contextmanager
    def blaming_measurements(self, names: Iterable[Node]) -> Iterator[None]:
        """If the block fails, name first any such column: it is the likely cause."""
        try:
            yield
        except ValueError:
            try:
                self.refuse_measurements(names)
            except ValueError as cause:
                raise cause from None
            raise

    def text_labels(self, name: Node) -> tuple[str, ...]:
        """Return the labels of a column of text, and none for any other column."""
        labels = self.levels(name).labels if name in self._coded else ()
        return labels if all(isinstance(label, str) for label in labels) else ()

    def counted_label(self, name: Node, positive: Any) -> Any:
        """Return the label of an outcome to count: `positive`, or the yes of yes and no."""
        return the_yes(self.text_labels(name)) if positive is None else positive

    def outcome(self, name: Node, positive: Any) -> Array:
        """Return an outcome as numbers, or as 1 at its `counted_label` and 0 elsewhere."""
        if (positive := self.counted_label(name, positive)) is not None:
            return self._select(indicator(self.table[name], positive))
        try:
            return self.numbers(name)
        except TypeError:
            raise TypeError(
                f"the outcome {name!r} holds labels ({listing(self.categories(name).labels, 6)}); "
                "convert it to numbers, or name the label to count with positive="
            ) from None

    def dropped(self, by: Node, cases: Array | None = None) -> dict[Any, float]:
        """Count the incomplete rows, or their `cases`, by a column's value; None if it has none."""
        if not self.incomplete.any():
            return {}
        codes, labels = self._all_categories(by)
        weights = None if cases is None else cases[self.incomplete]
        counts = np.bincount(codes[self.incomplete].astype(np.intp) + 1, weights, len(labels) + 1)
        unknown, *known = counts.tolist()
        return dict(zip(labels, known, strict=True)) | ({None: unknown} if unknown else {})

    def _all_categories(self, name: Node) -> Categories:
        return self._coded.get(name) or self.table[name].categories()

    def _select(self, values: Array) -> Array:
        return values if self.kept.all() else values[self.kept]


def is_binary(values: Array) -> bool:
    """Return whether every value is 0 or 1."""
    return bool(np.all((values == 0) | (values == 1)))


def as_discrete(variable: Variable) -> Categories | None:
    """Return categories as they are and numbers with few distinct values as categories."""
    if isinstance(variable, Categories):
        return variable
    if len(np.unique(variable[:: len(variable) // _SAMPLE + 1])) > FEW_VALUES:
        return None
    codes, labels = Column(variable, "").categories()
    if len(labels) > FEW_VALUES:
        return None
    return Categories(codes, tuple(map(as_typed, labels)))


def strata(columns: Iterable[Categories], rows: int) -> tuple[Array, int]:
    """Return a number for each row's combination of values, and how many combinations occur."""
    index, count = np.zeros(rows, np.intp), 1
    for codes, labels in columns:
        if count * len(labels) > rows:
            index, present = _renumber(index, count)
            count = len(present)
        index = index.astype(np.intp, copy=False) * len(labels) + codes
        count *= len(labels)
    index, present = _renumber(index, count)
    return index.astype(np.intp, copy=False), len(present)


def one_row_each(columns: Mapping[Node, Categories], stratum: Array) -> dict[Node, Categories]:
    """Return `columns` with one row for each of their `strata`, in order."""
    example = np.empty(stratum.max() + 1, np.intp)
    example[stratum] = np.arange(len(stratum))
    return {name: Categories(codes[example], labels) for name, (codes, labels) in columns.items()}


def values_at(columns: Mapping[Node, Categories], row: int) -> dict[Node, Any]:
    """Return the labels in one row."""
    return {name: labels[codes[row]] for name, (codes, labels) in columns.items()}


def _renumber(codes: Array, count: int) -> tuple[Array, Array]:
    """Return `codes`, all below `count`, as indices into those that occur; and those."""
    if count > 8 * len(codes):
        present, codes = np.unique(codes, return_inverse=True)
        return codes, present
    occurs = np.bincount(codes, minlength=count) > 0
    return (occurs.cumsum() - 1).astype(codes.dtype)[codes], np.flatnonzero(occurs)
