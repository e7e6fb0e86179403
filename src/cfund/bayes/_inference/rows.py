"""One query for many rows of observations: planned once, and run on blocks of rows.

A variable that every row observes picks a slice of each table that it is in, and so leaves the
graph. One with missing cells stays, with a factor that marks the states each row allows. If that
makes the graph too dense, a few such variables are *enumerated* instead: a row that lacks one
becomes a case for each of its states, and the cases are added up. If even that costs more than
planning each row, the rows are grouped by the cells that they lack.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.bayes._inference.elimination import Factors, sum_product
from cfund.bayes._inference.ordering import Order, Scope, choose_order
from cfund.bayes._inference.plan import Plan
from cfund.bayes._model import Model

_BLOCK_BYTES = 1 << 26
_BLOCK_ROWS = (64, 8192)  # Enough for long inner loops, and few enough for the cache.
_STEP_ENTRIES = 1 << 16  # What a step should visit to hide Python's overhead.
_VARIABLE_COST = 12  # Work for each row and variable, in table entries, however small its clique.
_PLANNING_COST = 30_000  # The same, for planning a row on its own.
_MAX_CASES = 1024  # For each row, on average.


class _Source(NamedTuple):
    """A table with the axes of `scope`, then one that `observed` index together."""

    table: Array
    scope: Scope
    observed: Scope
    floor: float


def log_posteriors(
    model: Model, target: int, columns: dict[int, Array], rows: int, limit: int
) -> Array:
    """Return log P(target, row) as (states, rows), up to a finite constant for each row.

    `columns` holds each observed variable's states, with -1 where missing.
    """
    columns = {v: codes for v, codes in columns.items() if codes.max() >= 0}
    variables = model.ancestors([target, *columns])
    columns |= {v: np.zeros(rows, np.int8) for v in model.certain if v != target}
    partial = {v for v, codes in columns.items() if codes.min() < 0}
    # A missing leaf needs no axis: its table, summed over its states, is a slice of ones.
    leaves = partial.difference(*[model.parents[v] for v in variables])
    sliced = (columns.keys() - partial) | leaves
    variables = _informative(model, variables, sliced, target)
    gaps = {v: columns[v] < 0 for v in variables if v in partial and v not in leaves}
    order, enumerated, cases = _choose_enumerated(model, variables, sliced, target, gaps, rows)
    if gaps and (order.hopeless or order.work * cases.mean() > _PLANNING_COST * len(variables)):
        typical = sliced | {v for v, gap in gaps.items() if not gap[rows // 2]}
        alone = choose_order(_scopes(model, variables, typical), model.sizes, (target,)).work
        if order.hopeless or order.work * cases.mean() > 2 * alone:
            return _by_pattern(model, target, columns, limit)
    sliced.update(enumerated)

    sources = [_family_source(model, v, sliced, v in leaves) for v in variables]
    for v in gaps.keys() - sliced:
        size = model.sizes[v]
        sources.append(_Source(np.c_[np.eye(size), np.ones(size)], (v,), (v,), 0.0))
    plan = Plan([s.scope for s in sources], model.sizes, order, (target,), int(cases.sum()))
    used = {v: columns[v] for source in sources for v in source.observed}

    result = np.full((model.sizes[target], rows), -np.inf)
    for owners, block in _blocks(model, used, enumerated, cases, _block_rows(plan, limit)):
        outcome = sum_product(plan, _factors(model, sources, block, len(owners)), limit)
        logs = outcome.logs[plan.results[0]] + outcome.log_scale
        span = result[:, owners[0] : owners[-1] + 1]
        if enumerated:
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            np.logaddexp(span, np.logaddexp.reduceat(logs, starts, axis=1), out=span)
        else:
            span[:] = logs
    return result


def _by_pattern(model: Model, target: int, columns: dict[int, Array], limit: int) -> Array:
    """Return `log_posteriors`, with a plan for each set of rows that lack the same cells."""
    groups: dict[bytes, list[int]] = {}
    patterns = np.packbits([codes < 0 for codes in columns.values()], axis=0).T
    for row, pattern in enumerate(patterns):
        groups.setdefault(pattern.tobytes(), []).append(row)
    result = np.empty((model.sizes[target], len(patterns)))
    for rows in map(np.array, groups.values()):
        group = {v: codes[rows] for v, codes in columns.items()}
        result[:, rows] = log_posteriors(model, target, group, len(rows), limit)
    return result


def _scopes(model: Model, variables: list[int], sliced: Collection[int]) -> list[Scope]:
    return [tuple([u for u in model.families[v] if u not in sliced]) for v in variables]


def _informative(model: Model, variables: list[int], sliced: set[int], target: int) -> list[int]:
    """Return the variables whose tables bear on the target, or could make a row impossible."""
    scopes = dict(zip(variables, _scopes(model, variables, sliced), strict=True))
    tables_of: dict[int, list[int]] = {}
    for v, scope in scopes.items():
        for u in scope:
            tables_of.setdefault(u, []).append(v)
    pending = [v for v in variables if v == target or not model.tables[v].all()]
    found = set(pending)
    while pending:
        for u in scopes[pending.pop()]:
            joined = [v for v in tables_of.pop(u, ()) if v not in found]
            found.update(joined)
            pending += joined
    return sorted(found)


def _choose_enumerated(
    model: Model,
    variables: list[int],
    sliced: set[int],
    target: int,
    gaps: dict[int, Array],
    rows: int,
) -> tuple[Order, list[int], Array]:
    """Return an order, the variables to enumerate, and each row's number of cases.

    Enumerating a variable shrinks the cliques that hold it, and adds cases to the rows that lack
    it. The best trade is taken for as long as it lowers the total work.
    """
    sizes = model.sizes
    growth = {v: 1 + (sizes[v] - 1) * np.count_nonzero(gap) / rows for v, gap in gaps.items()}
    enumerated: list[int] = []
    cases = np.ones(rows, np.int64)
    while True:
        scopes = _scopes(model, variables, sliced.union(enumerated))
        order = choose_order(scopes, sizes, (target,), cases.sum())
        cliques = [(v, *others) for v, others in order.cliques.items()]
        entries, before = list(order.entries), len(enumerated)
        while growth and not order.hopeless:
            work = sum(entries) + _VARIABLE_COST * len(variables)
            holding: Counter[int] = Counter()
            for clique, size in zip(cliques, entries, strict=True):
                for v in clique:
                    holding[v] += size
            left = {v: 1 - holding[v] * (1 - 1 / sizes[v]) / work for v in growth}
            best = min(growth, key=lambda v: growth[v] * left[v])
            grown = np.where(gaps[best], cases * sizes[best], cases)
            if grown.mean() * left[best] > 0.98 * cases.mean() or grown.mean() > _MAX_CASES:
                break
            del growth[best]
            enumerated.append(best)
            cases = grown
            entries = [
                n // sizes[best] if best in c else n for c, n in zip(cliques, entries, strict=True)
            ]
        if len(enumerated) == before:
            return order, enumerated, cases


def _family_source(model: Model, v: int, sliced: set[int], padded: bool) -> _Source:
    table, family = model.tables[v], model.families[v]
    scope = tuple(u for u in family if u not in sliced)
    observed = tuple(u for u in family if u in sliced)
    if padded:
        # With the variable's own axis outermost, a missing cell's -1 wraps around to the ones.
        table = np.concatenate([table, np.ones((*table.shape[:-1], 1))], axis=-1)
        observed = (v, *observed[:-1])
    table = table.transpose([family.index(u) for u in scope + observed])
    table = np.ascontiguousarray(table.reshape(*table.shape[: len(scope)], -1))
    return _Source(table, scope, observed, model.floors[v])


def _factors(model: Model, sources: list[_Source], block: dict[int, Array], rows: int) -> Factors:
    def load(slot: int) -> Array:
        table, _, observed, _ = sources[slot]
        if not observed:
            return table
        index = block[observed[0]].astype(np.intp)
        for v in observed[1:]:
            index *= model.sizes[v]
            index += block[v]
        return table.take(index, axis=-1)

    return Factors(load, [source.floor for source in sources], rows)


def _block_rows(plan: Plan, limit: int) -> int:
    fewest, most = _BLOCK_ROWS
    wanted = max(fewest, min(most, math.ceil(_STEP_ENTRIES * len(plan.steps) / plan.work)))
    return max(1, min(wanted, min(limit, _BLOCK_BYTES) // plan.peak_bytes(logs=True, retain=False)))


def _blocks(
    model: Model, columns: dict[int, Array], enumerated: list[int], cases: Array, size: int
) -> Iterator[tuple[Array, dict[int, Array]]]:
    """Yield blocks of `size` cases: the row of each, and its states."""
    ends = cases.cumsum()
    for start in range(0, total := int(ends[-1]), size):
        owners = numbers = np.arange(start, min(start + size, total))
        if not enumerated:
            yield owners, {v: codes[start : start + size] for v, codes in columns.items()}
            continue
        owners = ends.searchsorted(numbers, side="right")
        block = {v: codes.take(owners) for v, codes in columns.items()}
        digits = ends[owners] - 1 - numbers  # A case's number in its row spells the missing states.
        for v in enumerated:
            lacking = np.flatnonzero(block[v] < 0)
            digits[lacking], block[v][lacking] = np.divmod(digits[lacking], model.sizes[v])
        yield owners, block
