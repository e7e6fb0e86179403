"""What becomes of the writes that a model's code makes while it is traced."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cfund._compile.recorder import Recorder
from cfund._core.tracer import raw
from cfund._core.trees import leaves
from cfund.nn._compiled.code import ANY_NAME, ITEMS
from cfund.nn._compiled.reads import Reads


def undoer(reads: Reads) -> Callable[[], None]:
    """Return what takes back the code's writes from now on, before it runs once more.

    It leaves alone what the code cannot have written, which another thread may have.
    """
    names, writes_items = reads.assigned - {ITEMS}, ITEMS in reads.assigned

    def entries(table: Mapping[str, Any]) -> dict[str, Any]:
        return {name: table[name] for name in list(table) if name in names or ANY_NAME in names}

    tables = [(x, entries(x)) for x in reads.tables if names]
    weights = [(held, entries(held.arrays)) for held in reads.holdings if names]
    containers = [(x, x.copy()) for x in reads.containers if writes_items]
    arrays = [(x, x.copy()) for x in reads.arrays if writes_items]

    def undo() -> None:
        for array, before in arrays:
            array[...] = before
        for held, before in weights:
            if not _has_items(entries(held.arrays), before):
                held.store(before.items())
                held.forget()
        for table, before in tables:
            for name in entries(table).keys() - before.keys():
                del table[name]
            for name, value in before.items():
                if name not in table or table[name] is not value:
                    table[name] = value
        for container, before in containers:
            if not _has_items(container, before):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(before)

    return undo


def _has_items(container: Any, before: Any) -> bool:
    if isinstance(container, set):
        return container == before  # type: ignore[no-any-return]
    now, then = ([*x, *x.values()] if isinstance(x, dict) else x for x in (container, before))
    return len(now) == len(then) and all(map(operator.is_, now, then))


def store_values(reads: Reads, recorder: Recorder, is_training: bool) -> None:
    """Give the tracers that the code has stored their values, as inference would have."""
    for container in reads.tables + reads.containers:
        if not isinstance(container, set):
            _store_items(container, recorder, is_training)


def _store_items(container: Any, recorder: Recorder, is_training: bool) -> Any:
    """Change lists and dicts in place, since they may have other names."""
    for key in list(container) if isinstance(container, Mapping) else range(len(container)):
        if not any(map(recorder.owns, leaves(x := container[key]))):
            continue
        if isinstance(x, tuple):
            container[key] = getattr(x, "_make", type(x))(_store_items([*x], recorder, is_training))
        elif isinstance(x, (list, dict)):
            _store_items(x, recorder, is_training)
        elif x.value.is_static or not is_training:
            array = np.array(raw(x))
            container[key] = array if array.ndim else array[()]
    return container
