"""Matching a table's columns to a network's variables, so that no evidence is lost unnoticed."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from cfund._checks import Array
from cfund._tables import Column, Table, listing
from cfund.bayes._counting import lookalike, position, recode
from cfund.bayes._model import Model

_MISSING_TO_PANDAS = frozenset(["None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan"])


def observed_columns(
    model: Model, rows: Table, target: str, ignored: Collection[Any]
) -> dict[int, Array]:
    """Return the states of each variable that has a column, with -1 where missing."""
    names = [name for name in rows.names if name != target and name not in ignored]
    strays = [name for name in names if name not in model.index]
    if strays and not any(name in model.index for name in rows.names):
        raise ValueError(
            f"no column of table is a variable: it has {listing(strays)}, and the network has "
            f"{listing(model.names)}"
        )
    absent = {n: model.states[v] for n, v in model.index.items() if n != target and n not in rows}
    for name in strays if absent else ():
        if meant := lookalike(name, absent) or _holds_states(rows[name], absent):
            raise ValueError(
                f"column {name!r} is not a variable, but could be meant for {meant!r}, which has "
                "no column; rename it, or list it in ignore="
            )
    columns = {}
    for name in names:
        if (v := model.index.get(name)) is not None:
            columns[v] = _codes(rows[name], name, model.states[v])
    return columns


def _holds_states(column: Column, variables: dict[str, tuple[Any, ...]]) -> str | None:
    """Return a variable among whose states are all the column's labels."""
    try:
        labels = column.categories().labels
    except TypeError:  # Lists, say.
        return None
    for name, states in variables.items():
        if 0 < len(labels) <= len(states):
            try:
                for label in labels:
                    position(label, states, name)
            except ValueError:
                continue
            return name
    return None


def _codes(column: Column, name: str, states: Sequence[Any]) -> Array:
    categories = column.categories()
    lost = _MISSING_TO_PANDAS.intersection(states).difference(categories.labels, column.declared)
    if lost and column.is_pandas and categories.codes.min() < 0:
        warnings.warn(
            f"{column.name} has missing cells and never the state {min(lost)!r}, which pandas "
            'reads as missing. If the file has it, read with keep_default_na=False, na_values=[""]',
            stacklevel=4,
        )
    return recode(categories, states, f"variable {name!r}")
