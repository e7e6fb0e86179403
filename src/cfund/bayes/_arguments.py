"""Checking arguments that are lists of labels, or are keyed by them."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_pandas_dataframe, is_pandas_series

from cfund._checks import Array, as_array, listing
from cfund._labels import find
from cfund.bayes._errors import DefinitionError


def distinct(items: Iterable[Any], name: str, variable: str = "") -> tuple[Any, ...]:
    """Return `items`, which must have an order and no repeats."""
    if isinstance(items, (str, bytes, set, frozenset)) or not np.iterable(items):
        raise TypeError(f"{name} must be a list, got {items!r}")
    found = tuple(items.tolist() if isinstance(items, np.ndarray) else items)
    try:
        repeats = len(found) - len(set(found))
    except TypeError as error:
        raise TypeError(f"{name} must be a list of single labels: {error}") from None
    if repeats:
        repeated = Counter(found).most_common(1)[0][0]
        raise DefinitionError(f"{name} must differ, but {repeated!r} is repeated", variable)
    return found


def one_or_several(given: Any) -> list[Any]:
    """Return one name, or a collection of them, as a list."""
    return list(given) if np.iterable(given) and not isinstance(given, str) else [given]


def is_keyed(given: Any) -> bool:
    """Return whether `given` is a mapping, or a pandas Series that may stand for one."""
    return isinstance(given, Mapping) or is_pandas_series(given)


def as_mapping(given: Any, name: str, wanted: str) -> Mapping[Any, Any]:
    """Return a mapping, or a pandas Series as one, such as a frame's row or its `value_counts`."""
    if isinstance(given, Mapping):
        return given
    if not is_pandas_series(given):
        raise TypeError(f"{name} must map {wanted}, got {type(given).__name__}")
    if not given.index.is_unique:
        raise ValueError(f"{name} must map {wanted}, but its index has repeats")
    return dict(given.items())


def in_order(
    given: Mapping[Any, Any], labels: Sequence[Any], name: str, default: Any = None
) -> list[Any]:
    """Return the value that `given` has for each of `labels`. Without a `default`, it needs all."""
    known = {label: index for index, label in enumerate(labels)}
    values = {known[key] if key in known else find(key, labels): given[key] for key in given}
    if None in values or len(values) < max(len(given), len(labels) if default is None else 0):
        count = "one value" if default is None else "at most one value"
        raise ValueError(
            f"{name} must have {count} for each of {listing(labels)}; got {listing(given)}"
        )
    return [values.get(index, default) for index in range(len(labels))]


def labelled_array(
    given: Any, rows: Sequence[Any] | None, columns: Sequence[Any], name: str
) -> Array:
    """Return probabilities as an array, having put what is keyed by labels in their order.

    A column that a keyed row lacks is 0. Without `rows` there is one row, and no axis for it.
    """
    if rows is not None and is_pandas_dataframe(given):
        if _is_labelled_by(given.columns, columns):
            by_label = given.index.is_unique and _is_labelled_by(given.index, rows)
            given = given.to_dict("index" if by_label else "records")
    elif is_into_dataframe(given) and _is_labelled_by(
        (frame := nw.from_native(given)).columns, columns
    ):
        given = frame.rows(named=True)
    if rows is None:
        if isinstance(given, Mapping) or (
            is_pandas_series(given) and _is_labelled_by(given.index, columns)
        ):
            given = in_order(as_mapping(given, name, "labels to numbers"), columns, name, 0.0)
        return as_array(given, name)
    if isinstance(given, Mapping):
        given = in_order(given, rows, name)
    if isinstance(given, (list, tuple)) and any(map(is_keyed, given)):
        given = [labelled_array(row, None, columns, f"a row of {name}") for row in given]
    return as_array(given, name)


def is_default_index(index: Any) -> bool:
    """Return whether a pandas index merely counts from 0, and so names no label."""
    return type(index).__name__ == "RangeIndex" and index.start == 0 and index.name is None


def _is_labelled_by(index: Any, labels: Sequence[Any]) -> bool:
    return not is_default_index(index) and any(find(key, labels) is not None for key in index)


def lookalike(name: Any, names: Iterable[str]) -> str | None:
    """Return the one of `names` that `name` seems to be a misspelling of."""
    folded = {known.casefold(): known for known in names}
    close = difflib.get_close_matches(str(name).strip().casefold(), folded, 1, cutoff=0.8)
    return folded[close[0]] if close else None
