"""A network's variables: as users define them, and checked and numbered for inference."""

from __future__ import annotations

import copy
import graphlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from cfund._categories import is_missing
from cfund._checks import Array, as_array, listing
from cfund._labels import position
from cfund.bayes._arguments import as_mapping, distinct, labelled_array, lookalike
from cfund.bayes._belief import SUM_TOLERANCE
from cfund.bayes._errors import DefinitionError

MAX_PARENTS = 32
_ROUNDING = 1e-14  # Rows this close to 1 keep their bits, so that files read back the same.


@dataclass(frozen=True, eq=False)
class Variable:
    """One node of a `Network`, with P(variable | parents).

    Parameters
    ----------
    name : str
        What queries call it.
    states : sequence
        Distinct labels, such as text, integers or booleans.
    table : array_like or mapping
        An axis for each parent, in the order of `parents`, and a last axis for `states`. Or a
        mapping from the parents' states (a tuple, if there are several) to a row. A row may map
        states to probabilities. Each row must sum to 1, within 0.001.
    parents : sequence of str
        The variables that it depends on.
    """

    name: str
    states: Sequence[Any]
    table: Any
    parents: Sequence[str] = ()


class Model:
    """Checked variables. Each is known by its index into these lists."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.names = distinct([variable.name for variable in variables], "the variables' names")
        for name in self.names:
            if not isinstance(name, str):
                raise TypeError(f"a variable's name must be text, got {name!r}")
        self.index = {name: index for index, name in enumerate(self.names)}
        self.states = [check_states(v.states, v.name) for v in variables]
        self.sizes = [len(states) for states in self.states]
        self.parents = [self._parents(variable) for variable in variables]
        self.order = self._parents_first()
        self.families = [(*parents, v) for v, parents in enumerate(self.parents)]
        self.tables = [self._table(v, variable.table) for v, variable in enumerate(variables)]
        self.floors = [log_floor(table) for table in self.tables]
        # A variable with one state is as good as observed, and then needs no axis.
        self.certain = {v: 0 for v, size in enumerate(self.sizes) if size == 1}

    def with_tables(self, tables: Sequence[Array]) -> Model:
        """Return the same variables with other tables, which are not checked."""
        model = copy.copy(self)
        model.tables, model.floors = list(tables), [log_floor(table) for table in tables]
        return model

    def find(self, name: Any) -> int:
        """Return the index of the variable called `name`."""
        if not isinstance(name, str) or name not in self.index:
            meant = lookalike(name, self.names)
            hint = f"did you mean {meant!r}?" if meant else f"it has {listing(self.names)}"
            raise ValueError(f"the network has no variable {name!r}; {hint}")
        return self.index[name]

    def assignment(self, labels: Mapping[str, Any] | None, name: str) -> dict[int, int]:
        """Return {variable: state} as indices, from names and labels."""
        if labels is None:
            return {}
        return {
            (v := self.find(key)): position(label, self.states[v], f"variable {key!r}")
            for key, label in as_mapping(labels, name, "variables to states").items()
        }

    def ancestors(self, variables: Iterable[int], cut: Collection[int] = ()) -> list[int]:
        """Return `variables` and their ancestors, without going through or including `cut`."""
        found = set(variables).difference(cut)
        pending = list(found)
        while pending:
            for parent in self.parents[pending.pop()]:
                if parent not in found and parent not in cut:
                    found.add(parent)
                    pending.append(parent)
        return sorted(found)

    def _parents(self, variable: Variable) -> tuple[int, ...]:
        names = check_parents(variable.parents, variable.name)
        if unknown := [name for name in names if name not in self.index]:
            message = f"{variable.name!r} has the parent {unknown[0]!r}, which is not a variable"
            raise DefinitionError(message, variable.name)
        return tuple(self.index[name] for name in names)

    def _parents_first(self) -> list[int]:
        try:
            return list(graphlib.TopologicalSorter(dict(enumerate(self.parents))).static_order())
        except graphlib.CycleError as error:
            cycle = [self.names[v] for v in error.args[1]]
            raise DefinitionError(f"there is a cycle: {' -> '.join(cycle)}", cycle[0]) from None

    def _table(self, v: int, given: Any) -> Array:
        name, shape = self.names[v], tuple(self.sizes[u] for u in self.families[v])
        table = self._in_order(v, given).astype(np.float64, order="C")
        if table.shape != shape:
            axes = listing(self.names[u] for u in self.families[v])
            message = f"the table of {name!r} must have shape {shape} for {axes}, got {table.shape}"
            raise DefinitionError(message, name)
        rows = table.reshape(-1, shape[-1])
        if not (table.min() >= 0 and table.max() <= 1 + SUM_TOLERANCE):
            wrong = np.sum(~((rows >= 0) & (rows <= 1 + SUM_TOLERANCE)), axis=1) > 0
            raise self._row_error(v, rows, wrong, "must hold probabilities from 0 to 1")
        totals = rows.sum(1)
        if (worst := (errors := np.abs(totals - 1)).max()) > SUM_TOLERANCE:
            raise self._row_error(v, rows, errors > SUM_TOLERANCE, "must sum to 1")
        if worst > _ROUNDING:
            rows /= np.where(errors > _ROUNDING, totals, 1)[:, None]
        table.flags.writeable = False
        return table

    def _in_order(self, v: int, given: Any) -> Array:
        """Return a table as an array, from one whose rows or columns may be keyed by states."""
        name = f"the table of {self.names[v]!r}"
        if isinstance(given, np.ndarray):
            return as_array(given, name)
        axes = [self.states[u] for u in self.parents[v]]
        if not axes:
            given = given.get((), given) if isinstance(given, dict) else given
            return labelled_array(given, None, self.states[v], name)
        keys = axes[0] if len(axes) == 1 else list(product(*axes))
        table = labelled_array(given, keys, self.states[v], name)
        keyed = not isinstance(given, (list, tuple)) and table.shape[:-1] == (len(keys),)
        return table.reshape(*map(len, axes), -1) if keyed else table

    def _row_error(self, v: int, rows: Array, wrong: Array, rule: str) -> DefinitionError:
        row = int(wrong.argmax())
        where = np.unravel_index(row, [self.sizes[u] for u in self.parents[v]])
        pairs = zip(self.parents[v], where, strict=True)
        given = ", ".join(f"{self.names[u]}={self.states[u][state]}" for u, state in pairs)
        got = listing(rows[row].tolist()) if rows[row].any() else "a row that is all zero"
        message = f"P({self.names[v]}{' | ' * bool(given)}{given}) {rule}, got {got}"
        return DefinitionError(message, self.names[v], row)


def check_states(states: Iterable[Any], variable: str) -> tuple[Any, ...]:
    """Return the states of `variable`."""
    found = distinct(states, f"the states of {variable!r}", variable)
    if not found or any(map(is_missing, found)):
        message = f"{variable!r} needs one or more states, none of them None or NaN; got {found}"
        raise DefinitionError(message, variable)
    return found


def check_parents(parents: Iterable[str], variable: str) -> tuple[str, ...]:
    """Return the names of the parents of `variable`."""
    found = distinct(parents, f"the parents of {variable!r}", variable)
    if len(found) > MAX_PARENTS:
        message = f"{variable!r} has {len(found)} parents; the limit is {MAX_PARENTS}"
        raise DefinitionError(message, variable)
    return found


def log_floor(values: Array) -> float:
    """Return the logarithm of the smallest value above zero."""
    return math.log(values.min() or values.min(where=values > 0, initial=1.0))
