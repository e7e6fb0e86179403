"""Learning which arrows a network has, within the caller's constraints and in spite of gaps."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._checks import Array, integer, listing
from cfund.bayes._counting import cell_indices
from cfund.bayes._inference.ordering import Scope
from cfund.bayes._learning.cases import Cases
from cfund.bayes._learning.graphs import parent_lists
from cfund.bayes._learning.scores import Scores
from cfund.bayes._learning.search import Constraints, climb, explore
from cfund.bayes._learning.tables import Counts, observed_counts
from cfund.bayes._model import MAX_PARENTS

_FILL_ROUNDS = 8  # Of climbing on filled rows, and then filling them again.
_FILL_SWEEPS = 3  # Of drawing every missing cell, in each round.
_MOST_COPIES = 200_000  # Of weighted rows with gaps, so that their cases are filled separately.


def learn_families(
    cases: Cases,
    required: Any,
    forbidden: Any,
    max_parents: int | None,
    missing: str,
    rng: np.random.Generator,
) -> list[Scope]:
    """Return each variable's parents and then itself, in the best graph that is found."""
    parents, constraints = _constraints(cases.names, required, forbidden, max_parents)
    if cases.weights is not None:
        cases = cases.where(cases.weights > 0)
    incomplete = cases.incomplete()
    if missing == "drop":
        cases = cases.where(~incomplete)
    if not len(cases.codes[0]):
        advice = ' that are complete; pass missing="em"' if incomplete.any() else ""
        raise ValueError(f"table has no rows to learn from{advice}")
    if missing != "em" or not incomplete.any():
        return _families(explore(Scores(cases), constraints, parents, rng))

    # Stochastic structural EM. The first graph is learned on cells drawn with no graph at all.
    cases = _as_single_cases(cases, incomplete)
    gaps = [np.flatnonzero(codes < 0) for codes in cases.codes]
    filled = cases._replace(codes=[np.maximum(codes, 0) for codes in cases.codes])
    _redraw(filled, gaps, cases, [(v,) for v in range(len(gaps))], rng)
    for done in range(1, _FILL_ROUNDS):
        if done == _FILL_ROUNDS // 2:
            parents = explore(Scores(filled), constraints, parents, rng)
        else:
            parents = climb(Scores(filled), constraints, parents)
        for _ in range(_FILL_SWEEPS):
            _redraw(filled, gaps, filled, _families(parents), rng)
    return _families(explore(Scores(filled), constraints, parents, rng))


def _families(parents: Sequence[Scope]) -> list[Scope]:
    return [(*given, v) for v, given in enumerate(parents)]


def _constraints(
    names: Sequence[str], required: Any, forbidden: Any, max_parents: int | None
) -> tuple[list[Scope], Constraints]:
    """Return the graph of the required arrows, and what a search from it must respect."""
    most = MAX_PARENTS if max_parents is None else integer(max_parents, "max_parents", 0)
    wanted, barred = _arrows(names, required, "required"), _arrows(names, forbidden, "forbidden")
    for v, u in np.argwhere(wanted & barred):
        raise ValueError(f"{names[u]} -> {names[v]} is both required and forbidden")
    parents = [tuple(np.flatnonzero(row).tolist()) for row in wanted]
    for name, given in zip(names, parents, strict=True):
        if len(given) > most:
            raise ValueError(
                f"required gives {name!r} {len(given)} parents, but max_parents is {most}"
            )
    try:
        graphlib.TopologicalSorter(dict(enumerate(parents))).prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(names[v] for v in error.args[1])
        raise ValueError(f"required has a cycle: {cycle}") from None
    return parents, Constraints(wanted | barred, min(most, MAX_PARENTS))


def _arrows(names: Sequence[str], structure: Any, argument: str) -> Array:
    """Return a mask of [child, parent]."""
    index = {name: v for v, name in enumerate(names)}
    parents = parent_lists(() if structure is None else structure, argument)
    if unknown := [name for name in parents if name not in index]:
        raise ValueError(f"{argument} names {listing(unknown)}, but table has {listing(names)}")
    mask = np.zeros((len(names), len(names)), bool)
    for name, given in parents.items():
        mask[index[name], [index[parent] for parent in given]] = True
    return mask


def _as_single_cases(cases: Cases, incomplete: Array) -> Cases:
    """Split heavy rows with gaps, whose cases would otherwise all be filled alike."""
    if cases.weights is None:
        return cases
    each = max(1, cases.weights[incomplete].sum() / _MOST_COPIES)
    copies = np.where(incomplete, np.ceil(cases.weights / each), 1).astype(np.intp)
    split = cases._replace(weights=cases.weights / copies)
    return split.where(np.repeat(np.arange(len(copies)), copies))


def _redraw(
    filled: Cases,
    gaps: Sequence[Array],
    source: Cases,
    families: Sequence[Scope],
    rng: np.random.Generator,
) -> None:
    """Draw each gap given the rest of its row (a Gibbs sweep), with tables counted on `source`."""
    prior = Counts([0.0] * len(families), default_prior=True)
    tables = observed_counts(source, families, prior).tables(source.names)
    sizes = filled.sizes
    for v, rows in enumerate(gaps):
        logs = rng.gumbel(size=(sizes[v], len(rows)))  # The largest is then a draw.
        for family, table in zip(families, tables, strict=True):
            if v in family:
                cells = {u: filled.codes[u][rows] for u in family if u != v}
                by_state = np.log(np.moveaxis(table, family.index(v), 0)).reshape(sizes[v], -1)
                logs += by_state[:, cell_indices(cells, sizes, list(cells)) if cells else [0]]
        filled.codes[v][rows] = logs.argmax(0)
