"""Checking columns of true and predicted labels, and finding their classes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from cfund._checks import Array
from cfund._tables import Column, is_missing, listing


def row_weights(true: Column, other: Column, weights: Any) -> Array | None:
    """Check that the columns and `weights` have the same rows, and return the weights."""
    if not len(true):
        raise ValueError("true must have at least one row")
    column = None if weights is None else Column(weights, "weights")
    for given in (other, column):
        if given is not None and len(given) != len(true):
            raise ValueError(f"{given.name} has {len(given)} rows, but true has {len(true)}")
    return None if column is None else column.weights()


def positive_index(positive: Any, classes: Sequence[Any]) -> int:
    """Return the index of the positive class, or -1 if only the negative one occurs."""
    if positive is None:
        if not all(isinstance(label, bool) for label in classes):
            raise ValueError(f"pass positive= to say which of {listing(classes)} is to be detected")
        positive = True
    if not isinstance(positive, Hashable) or is_missing(positive):
        raise TypeError(f"positive must be one label, got {positive!r}")
    if positive in classes:
        return classes.index(positive)
    other_kind = isinstance(positive, str) != isinstance(classes[0], str)
    if len(classes) > 1 or other_kind or _folded(positive) == _folded(classes[0]):
        raise ValueError(f"positive must be one of {listing(classes)}, got {positive!r}")
    return -1


def _folded(label: Any) -> Any:
    return label.strip().casefold() if isinstance(label, str) else label


def require_one_spelling(true: Sequence[Any], predicted: Sequence[Any]) -> None:
    """Refuse "ill" on one side only and "Ill " on the other, which would count as two classes."""
    spellings = {_folded(label): label for label in set(true) - set(predicted)}
    for label in set(predicted) - set(true):
        if twin := spellings.get(_folded(label)):
            raise ValueError(
                f"true has {twin!r} where predicted has {label!r}; spell them alike or, if they "
                "are two classes, list both in labels="
            )


def classes_of(true: tuple[Any, ...], predicted: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the labels of both columns, having checked that they are labels of the same kind."""
    for name, labels in (("true", true), ("predicted", predicted)):
        if scores := [x for x in labels if isinstance(x, float) and not x.is_integer()]:
            raise ValueError(
                f"{name} must hold class labels, got {listing(scores, 3)}; threshold_for_cost and "
                "threshold_for_recall take scores"
            )
    if min(len(true), len(predicted)) > 1 and set(true).isdisjoint(predicted):
        raise ValueError(
            f"true and predicted have no label in common: {listing(true, 5)} and "
            f"{listing(predicted, 5)}"
        )
    if set(predicted) <= set(true):
        return true
    try:
        return tuple(sorted({*true, *predicted}))
    except TypeError:
        raise ValueError(
            f"true and predicted must hold one kind of label, got {listing(true, 5)} and "
            f"{listing(predicted, 5)}"
        ) from None
