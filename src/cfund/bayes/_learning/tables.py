"""Estimating a network's tables from rows, with a Dirichlet prior on each row of each table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array, one_of
from cfund._tables import Table
from cfund.bayes._counting import recode, table_column, tally
from cfund.bayes._model import Variable, check_parents, check_states


def parent_lists(structure: Any) -> dict[str, tuple[str, ...]]:
    """Return every variable's parents, from such a mapping, (parent, child) pairs or a DiGraph."""
    structure = getattr(structure, "pred", structure)
    if not isinstance(structure, Mapping):
        if isinstance(structure, str) or not np.iterable(structure):
            raise TypeError(f"parents must be a mapping or a list of edges, got {structure!r}")
        edges, structure = structure, {}
        for edge in edges:
            if (
                not isinstance(edge, (tuple, list))
                or [isinstance(n, str) for n in edge] != [True] * 2
            ):
                raise TypeError(f"parents must hold (parent, child) pairs of names, got {edge!r}")
            structure.setdefault(edge[0], [])
            structure.setdefault(edge[1], []).append(edge[0])
    parents = {name: check_parents(given, name) for name, given in structure.items()}
    roots = {root: () for given in parents.values() for root in given if root not in parents}
    return roots | parents


def count_families(
    table: Any,
    parents: Mapping[str, Sequence[str]],
    states: Mapping[str, Sequence[Any]],
    weights: Any,
    missing: str,
) -> list[Variable]:
    """Return variables whose tables hold counts. Those not in `states` take the labels found."""
    one_of(missing, "missing", ("raise", "drop"))
    rows = Table(table)
    row_weights = rows.weights(weights)
    labels: dict[str, tuple[Any, ...]] = {}
    codes: dict[str, Array] = {}
    for name in parents:
        categories = table_column(rows[name], missing)
        labels[name] = check_states(
            states.get(name, rows[name].declared or categories.labels), name
        )
        codes[name] = recode(categories, labels[name], f"variable {name!r}")
    counted = []
    for name, given in parents.items():
        family = [*given, name]
        shape = [len(labels[member]) for member in family]
        counts = tally([codes[m] for m in family], shape, row_weights, f"the table of {name!r}")
        counted.append(Variable(name, labels[name], counts, given))
    return counted


def posterior_mean(counted: Variable, counts: Array) -> Variable:
    """Return the variable with the table that `counts`, the prior's included, estimate."""
    totals = counts.sum(-1, keepdims=True)
    if not totals.all():
        raise ValueError(
            f"{(totals == 0).sum()} of the {totals.size} rows of the table of {counted.name!r} "
            "have no data, so they cannot be estimated; pass a pseudocount above 0"
        )
    return Variable(counted.name, counted.states, counts / totals, counted.parents)
