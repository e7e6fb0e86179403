"""Matching a table's columns to a network's variables, so that no evidence is lost unnoticed."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from cfund._checks import Array, listing
from cfund._labels import find, is_gap, recode
from cfund._tables import Column, Table
from cfund.bayes._arguments import distinct, lookalike, one_or_several
from cfund.bayes._model import Model


def observed_columns(
    model: Model, rows: Table, target: str | None, ignore: Collection[Any]
) -> dict[int, Array]:
    """Return the states of each variable that has a column, with -1 where missing."""
    ignored = set(distinct(one_or_several(ignore), "ignore"))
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
            columns[v] = recode(rows[name], model.states[v], f"variable {name!r}")
    return columns


def _holds_states(column: Column, variables: dict[str, tuple[Any, ...]]) -> str | None:
    """Return a variable among whose states are all the column's labels."""
    try:
        labels = [label for label in column.categories().labels if not is_gap(label)]
    except TypeError:  # Lists, say.
        return None
    for name, states in variables.items():
        if 0 < len(labels) <= len(states) and all(find(x, states) is not None for x in labels):
            return name
    return None
