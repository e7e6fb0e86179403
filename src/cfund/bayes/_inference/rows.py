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
from typing import NamedTuple, TypeAlias

import numpy as np

from cfund._checks import Array
from cfund.bayes._counting import cell_indices
from cfund.bayes._inference.elimination import Factors, check_memory, proportions, sum_product
from cfund.bayes._inference.ordering import Order, Scope, choose_order
from cfund.bayes._inference.plan import Plan
from cfund.bayes._model import Model

_Block: TypeAlias = dict[int, Array]  # Each variable's state in some cases.

_BLOCK_BYTES = 1 << 26
_BLOCK_ROWS = (64, 8192)  # Enough for long inner loops, and few enough for the cache.
_STEP_ENTRIES = 1 << 16  # What a step should visit to hide Python's overhead.
_VARIABLE_COST = 12  # Work for each row and variable, in table entries, however small its clique.
_PLANNING_COST = 30_000  # The same, for planning a row on its own.
_MAX_CASES = 1024  # For each row, on average.


class _Source(NamedTuple):
    """A factor with the axes of `scope`, then one that the `observed` variables index together."""

    variable: int | None  # Whose table it is; None for the states that a row allows.
    scope: Scope
    observed: Scope
    padded: bool = False  # It ends with ones, which a missing cell's -1 wraps around to.


class _Group(NamedTuple):
    """Rows that share a plan."""

    rows: Array
    columns: dict[int, Array]
    sources: list[_Source]
    plan: Plan
    enumerated: list[int]
    cases: Array  # How many each row has.


def log_joints(
    model: Model, keep: Scope, columns: dict[int, Array], rows: int, limit: int
) -> Array:
    """Return log P(keep, row), with an axis for the one variable in `keep`, if any, and the rows.

    With a variable to keep, it is up to a finite constant for each row. `columns` holds each
    observed variable's states, with -1 where missing.
    """
    result = np.empty([*(model.sizes[v] for v in keep), rows])
    for group in _groups(model, keep, columns, np.arange(rows)):
        result[..., group.rows] = _log_joints(model, group, limit)
    return result


class Expectation:
    """The expected counts of incomplete rows, planned once for any tables of the same structure."""

    def __init__(self, model: Model, columns: dict[int, Array], weights: Array, limit: int) -> None:
        self._weights, self._limit = weights, limit
        self._groups = []
        for group in _groups(model, (), columns, np.arange(len(weights))):
            both_ways = group.plan.copy()
            both_ways.add_posteriors([i for i, s in enumerate(group.sources) if _is_hidden(s)])
            check_memory(both_ways, 1, limit, retain=True)
            self._groups.append((group, both_ways))

    def __call__(self, model: Model) -> list[Array]:
        """Return the expected count of each cell of each table.

        Cells that are missing along with all their descendants may be left out: their expected
        counts follow the table itself, and so would only slow its change.
        """
        counts = [np.zeros(table.shape) for table in model.tables]
        for group, plan in self._groups:
            self._add(counts, model, group, plan)
        return counts

    def _add(self, counts: list[Array], model: Model, group: _Group, plan: Plan) -> None:
        weights, tables = self._weights[group.rows], [_table(model, s) for s in group.sources]
        sums = [np.zeros(table.shape) for table in tables]
        # A row's cases may fall in several blocks, so their total is needed beforehand.
        logs = _log_joints(model, group, self._limit) if group.enumerated else None
        for owners, block in _blocks(model, group, _block_rows(plan, self._limit, retain=True)):
            factors = _factors(model, group, tables, block, len(owners))
            results, log_scale = proportions(plan, factors, self._limit)
            shares, posteriors = weights[owners], iter(results)
            if logs is not None:
                shares = shares * np.exp(log_scale - logs[owners])
            for source, total in zip(group.sources, sums, strict=True):
                if source.variable is not None:
                    posterior = next(posteriors) if source.scope else np.ones(1)
                    _accumulate(total, posterior, shares, _slices(model, source, block))
        for source, total in zip(group.sources, sums, strict=True):
            if source.variable is not None:
                laid_out = counts[source.variable].transpose(_axes(model, source))
                cells = laid_out.size // math.prod(total.shape[:-1])
                laid_out += total[..., :cells].reshape(laid_out.shape)


def _is_hidden(source: _Source) -> bool:
    return source.variable is not None and bool(source.scope)


def _accumulate(total: Array, posterior: Array, shares: Array, index: Array | None) -> None:
    """Spread each row's share over its slice of `total`, in proportion to its `posterior`."""
    posterior = posterior.reshape(-1, posterior.shape[-1])
    sums = posterior.sum(0)
    scales = shares / np.where(sums > 0, sums, 1)
    flat, slices = total.reshape(len(posterior), -1), total.shape[-1]
    if index is None:
        flat[:, 0] += np.broadcast_to(posterior, (len(flat), len(scales))) @ scales
    else:
        cells = index % slices + np.arange(0, total.size, slices)[:, None]
        flat += np.bincount(cells.ravel(), (posterior * scales).ravel(), total.size).reshape(
            flat.shape
        )


def _groups(model: Model, keep: Scope, columns: dict[int, Array], rows: Array) -> Iterator[_Group]:
    """Yield one plan for all the `rows`, or one for each set that lacks the same cells."""
    columns = {v: codes for v, codes in columns.items() if codes.max() >= 0}
    variables = model.ancestors([*keep, *columns])
    columns |= {v: np.zeros(len(rows), np.int8) for v in model.certain if v not in keep}
    partial = {v for v, codes in columns.items() if codes.min() < 0}
    # A missing leaf needs no axis: its table, summed over its states, is a slice of ones.
    leaves = partial.difference(*[model.parents[v] for v in variables])
    sliced = (columns.keys() - partial) | leaves
    if keep:
        variables = _informative(model, variables, sliced, *keep)
    gaps = {v: columns[v] < 0 for v in variables if v in partial and v not in leaves}
    order, enumerated, cases = _choose_enumerated(model, variables, sliced, keep, gaps, len(rows))
    if gaps and (order.hopeless or order.work * cases.mean() > _PLANNING_COST * len(variables)):
        typical = sliced | {v for v, gap in gaps.items() if not gap[len(rows) // 2]}
        alone = choose_order(_scopes(model, variables, typical), model.sizes, keep).work
        if order.hopeless or order.work * cases.mean() > 2 * alone:
            for members in _by_pattern(columns):
                alike = {v: codes[members] for v, codes in columns.items()}
                yield from _groups(model, keep, alike, rows[members])
            return
    sliced.update(enumerated)
    sources = [_family_source(model, v, sliced, v in leaves) for v in variables]
    sources += [_Source(None, (v,), (v,), True) for v in gaps.keys() - sliced]
    plan = Plan([s.scope for s in sources], model.sizes, order, keep, int(cases.sum()))
    used = {v: columns[v] for source in sources for v in source.observed}
    yield _Group(rows, used, sources, plan, enumerated, cases)


def _by_pattern(columns: dict[int, Array]) -> Iterator[Array]:
    """Yield each set of rows that lack the same cells."""
    groups: dict[bytes, list[int]] = {}
    patterns = np.packbits([codes < 0 for codes in columns.values()], axis=0).T
    for row, pattern in enumerate(patterns):
        groups.setdefault(pattern.tobytes(), []).append(row)
    return map(np.array, groups.values())


def _log_joints(model: Model, group: _Group, limit: int) -> Array:
    plan = group.plan
    kept = [model.sizes[v] for slot in plan.results for v in plan.scopes[slot]]
    result = np.full((*kept, len(group.rows)), -np.inf)
    tables = [_table(model, source) for source in group.sources]
    for owners, block in _blocks(model, group, _block_rows(plan, limit, retain=False)):
        outcome = sum_product(plan, _factors(model, group, tables, block, len(owners)), limit)
        logs = outcome.log_scale + (outcome.logs[plan.results[0]] if kept else 0)
        span = result[..., owners[0] : owners[-1] + 1]
        if group.enumerated:
            starts = np.flatnonzero(np.diff(owners, prepend=-1))
            np.logaddexp(span, np.logaddexp.reduceat(logs, starts, axis=-1), out=span)
        else:
            span[:] = logs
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
    keep: Scope,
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
        order = choose_order(scopes, sizes, keep, cases.sum())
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
    family = model.families[v]
    scope = tuple(u for u in family if u not in sliced)
    observed = tuple(u for u in family if u in sliced)
    # With the variable's own axis outermost, its missing cells index from the end.
    return _Source(v, scope, (v, *observed[:-1]) if padded else observed, padded)


def _axes(model: Model, source: _Source) -> list[int]:
    """Return the axes of a variable's table, in the order that `source` has them."""
    assert source.variable is not None
    return [model.families[source.variable].index(u) for u in source.scope + source.observed]


def _table(model: Model, source: _Source) -> Array:
    if source.variable is None:
        table = np.eye(model.sizes[source.scope[0]])
    else:
        table = model.tables[source.variable].transpose(_axes(model, source))
    if source.padded:
        axis = len(source.scope)
        table = np.concatenate([table, np.ones_like(table.take([0], axis))], axis)
    return np.ascontiguousarray(table.reshape(*table.shape[: len(source.scope)], -1))


def _slices(model: Model, source: _Source, block: _Block) -> Array | None:
    """Return each case's index on the last axis of `source`, if the cases differ in it."""
    return cell_indices(block, model.sizes, source.observed) if source.observed else None


def _factors(model: Model, group: _Group, tables: list[Array], block: _Block, rows: int) -> Factors:
    def load(slot: int) -> Array:
        index = _slices(model, group.sources[slot], block)
        return tables[slot] if index is None else tables[slot].take(index, axis=-1)

    floors = [0.0 if s.variable is None else model.floors[s.variable] for s in group.sources]
    return Factors(load, floors, rows)


def _block_rows(plan: Plan, limit: int, *, retain: bool) -> int:
    fewest, most = _BLOCK_ROWS
    wanted = math.ceil(_STEP_ENTRIES * len(plan.steps) / plan.work) if plan.steps else most
    room = min(limit, _BLOCK_BYTES) // max(plan.peak_bytes(logs=True, retain=retain), 1)
    return max(1, min(max(fewest, wanted), most, room))


def _blocks(model: Model, group: _Group, size: int) -> Iterator[tuple[Array, _Block]]:
    """Yield blocks of `size` cases: the row of each, and its states."""
    ends = group.cases.cumsum()
    for start in range(0, total := int(ends[-1]), size):
        owners = numbers = np.arange(start, min(start + size, total))
        if group.enumerated:
            owners = ends.searchsorted(numbers, side="right")
            block = {v: codes.take(owners) for v, codes in group.columns.items()}
            digits = ends[owners] - 1 - numbers  # A case's number in its row spells its states.
            for v in group.enumerated:
                lacking = np.flatnonzero(block[v] < 0)
                digits[lacking], block[v][lacking] = np.divmod(digits[lacking], model.sizes[v])
        else:
            block = {v: codes[start : start + size] for v, codes in group.columns.items()}
        yield owners, block
