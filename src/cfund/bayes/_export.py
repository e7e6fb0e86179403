"""Results as columns."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array


def columns(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """Return rows that have the same keys as a dict of columns."""
    table: dict[str, list[Any]] = {}
    for row in rows:
        for key, value in row.items():
            table.setdefault(key, []).append(value)
    return table


def label_column(labels: list[Any]) -> list[Any]:
    """Return `labels` as any frame can hold them: as text, unless their parts are of one type."""
    joint = all(isinstance(label, tuple) for label in labels)
    parts = [part for label in labels for part in label] if joint else labels
    kinds = set(map(type, parts))
    if len(kinds) == 1 and (not joint or kinds <= {str, int, float, bool}):
        return labels
    if joint:
        return [tuple(map(str, label)) for label in labels]
    return list(map(float if kinds == {int, float} else str, labels))


def label_array(labels: tuple[Any, ...]) -> Array:
    """Return `labels` in NumPy's own type if they share one that keeps their values."""
    if set(map(type, labels)) in ({str}, {int}, {float}, {bool}):
        array = np.array(labels)
        if array.tolist() == list(labels):
            return array
    return np.fromiter(labels, object, len(labels))
