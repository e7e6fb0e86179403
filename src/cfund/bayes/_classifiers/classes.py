"""Checking columns of true and predicted labels, and finding their classes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from typing import Any

from cfund._categories import Categories, is_missing
from cfund._checks import Array, listing
from cfund._labels import find, own_labels, refuse_doubtful_negatives
from cfund._tables import Column
from cfund.bayes._counting import require_complete


def row_weights(true: Column, other: Column, weights: Any) -> Array | None:
    """Check that the columns and `weights` have the same rows, and return the weights."""
    if not len(true):
        raise ValueError("true must have at least one row")
    column = None if weights is None else Column(weights, "weights")
    columns = [true, other] if column is None else [true, other, column]
    for first, second in itertools.combinations(columns, 2):
        if len(second) != len(first):
            raise ValueError(f"{second.name} has {len(second)} rows, but true has {len(true)}")
        second.check_order(first.index, first.name)
    return None if column is None else column.weights()


def positive_index(positive: Any, classes: Sequence[Any]) -> int:
    """Return the index of the positive class, or -1 if only the negative one occurs."""
    if positive is None:
        if not all(isinstance(label, bool) for label in classes):
            raise ValueError(f"pass positive= to say which of {listing(classes)} is to be detected")
        positive = True
    if not isinstance(positive, Hashable) or is_missing(positive):
        raise TypeError(f"positive must be one label, got {positive!r}")
    if (index := find(positive, classes)) is not None:
        return index
    if len(classes) > 1 or isinstance(positive, str) != isinstance(classes[0], str):
        raise ValueError(f"positive must be one of {listing(classes)}, got {positive!r}")
    return -1


def class_labels(column: Column, positive: Any) -> Categories:
    """Return the classes in a column, none of whose cells may be a gap that passes for a no."""
    codes, labels = own_labels(column)
    require_complete(column, codes)
    if positive is not None:
        refuse_doubtful_negatives(column, labels, positive)
    return Categories(codes, labels)


def classes_of(true: tuple[Any, ...], predicted: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the labels of both columns, having checked that they are labels of the same kind."""
    for name, labels in (("true", true), ("predicted", predicted)):
        if scores := [x for x in labels if isinstance(x, float) and not x.is_integer()]:
            raise ValueError(
                f"{name} must hold class labels, got {listing(scores, 3)}; threshold_for_cost and "
                "threshold_for_recall take scores"
            )
    # A predicted label is a true one written otherwise, unless both are among the predictions.
    others, known = list(set(true) - set(predicted)), set(true)
    matches = [None if x in known else find(x, others) for x in predicted]
    predicted = tuple(
        x if at is None else others[at] for x, at in zip(predicted, matches, strict=True)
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
