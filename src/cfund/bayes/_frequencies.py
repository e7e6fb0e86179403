"""Joint, marginal and conditional probabilities, counted from the rows of a table."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import product
from typing import Any, Literal

import numpy as np

from cfund._categories import Categories
from cfund._checks import one_of
from cfund._labels import position
from cfund._tables import Column, Table
from cfund.bayes._arguments import as_mapping, distinct
from cfund.bayes._belief import Belief, belief_from_weights
from cfund.bayes._counting import labels_found, require_complete, tally
from cfund.bayes._errors import ImpossibleEvidenceError


def conditional(
    table: Any,
    column: Hashable | Sequence[Hashable],
    given: Mapping[Any, Any] | None = None,
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
) -> Belief:
    """Return the share of each label of `column`, among the rows that match `given`.

    Parameters
    ----------
    table : frame or dict of columns
        The rows.
    column : name, or list of names
        With a list, the belief's keys are tuples of labels.
    given : mapping, optional
        A label for each column to condition on.
    weights : name or array, optional
        How much each row counts.
    missing : {"raise", "drop"}
        What to do with rows in which one of these columns is missing.

    Returns
    -------
    Belief
        Its `evidence` is the share of the rows that match `given`.

    Examples
    --------
    >>> rows = {"test": ["+", "+", "+", "-"], "state": ["ill", "ill", "well", "well"]}
    >>> conditional(rows, "state", given={"test": "+"})
    Belief({'ill': 0.666667, 'well': 0.333333})
    """
    one_of(missing, "missing", ("raise", "drop"))
    given = {} if given is None else as_mapping(given, "given", "columns to labels")
    rows = Table(table)
    names = column if isinstance(column, (list, tuple)) else [column]
    if not names:
        raise ValueError("column must name at least one column")
    codes, labels = zip(*(_categories(rows[name], missing) for name in names), strict=True)
    matches, incomplete = np.ones(len(rows), np.int8), np.zeros(len(rows), bool)
    for name, label in given.items():
        condition = _categories(rows[name], missing)
        matches &= condition.codes == position(label, condition.labels, rows[name].name)
        incomplete |= condition.codes < 0
    matches[incomplete] = -1

    shape = [2, *map(len, labels)]
    if 0 in shape:
        raise ValueError("table has no complete rows")
    counts = tally([matches, *codes], shape, rows.weights(weights), f"the table of {column!r}")
    if not (total := counts.sum()):
        raise ValueError("table has no complete rows of weight above 0")
    if not (matching := counts[1].sum()):
        raise ImpossibleEvidenceError(f"no row has {dict(given)}, so it cannot be conditioned on")
    keys = product(*labels) if names is column else labels[0]
    return belief_from_weights(keys, counts[1].ravel(), math.log(matching / total))


def marginal(
    table: Any,
    column: Hashable,
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
) -> Belief:
    """Return the share of each label of `column`. The options are those of `conditional`."""
    return conditional(table, column, weights=weights, missing=missing)


def joint(
    table: Any,
    columns: Sequence[Hashable],
    *,
    weights: Any = None,
    missing: Literal["raise", "drop"] = "raise",
) -> Belief:
    """Return the share of each tuple of labels. The options are those of `conditional`."""
    return conditional(table, distinct(columns, "columns"), weights=weights, missing=missing)


def _categories(column: Column, missing: str) -> Categories:
    categories = labels_found(column, with_gaps=missing == "drop")
    if missing == "raise":
        require_complete(column, categories.codes, '; pass missing="drop" to leave those rows out')
    return categories
