"""The value of a formula on a discrete table, at every combination of its free variables."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array, listing
from cfund._labels import find
from cfund.causal._graphs.formula import Factor, Formula, Probability, Ratio, Sum
from cfund.causal._rows import Node, describe

MOST_CELLS = 20_000_000
MOST_VARIABLES = 63  # One NumPy axis for each.


class Cells(NamedTuple):
    """A function of some variables. Each variable has an axis, of length 1 if it is not one."""

    value: Array  # 0 where undefined.
    gap: Array  # -1 where defined; elsewhere, the number of an empty cell that is to blame.


class Grid:
    """Evaluates formulas on a table. Zero times an undefined probability is zero."""

    def __init__(self, columns: Mapping[Node, Categories], weights: Array | None) -> None:
        if len(columns) > MOST_VARIABLES:
            raise ValueError(
                f"the formula has {len(columns)} variables, and at most {MOST_VARIABLES} can be "
                "tabulated; for an adjustment, use causal.effect"
            )
        self.columns, self.weights = columns, weights
        self.axis = {node: axis for axis, node in enumerate(columns)}
        self.conditions: list[list[Node]] = []  # Gap g is cell g % MOST_CELLS of one of these.
        self.known: dict[Factor, Cells] = {}

    def product(self, formula: Formula) -> Cells:
        return reduce(self._multiply, map(self._factor, formula))

    def average(self, cells: Cells, nodes: Sequence[Node], outcomes: Sequence[Node]) -> Cells:
        """Return the mean over the values of `nodes` that define every outcome's probability."""
        if not nodes:
            return cells
        axes = self._axes(nodes)
        gap = cells.gap.max(self._axes(outcomes), keepdims=True)
        weights = self._counts(nodes) * (gap < 0)
        total = weights.sum(axes, keepdims=True)
        value = (weights * cells.value).sum(axes, keepdims=True) / np.where(total > 0, total, 1)
        return Cells(value, np.where(total > 0, -1, gap.max(axes, keepdims=True)))

    def select(self, cells: Cells, setting: Mapping[Node, Any], rest: Sequence[Node]) -> Cells:
        """Return the cells at `setting`, with an axis for each of `rest` in that order."""
        index: list[Any] = [slice(None)] * len(self.axis)
        for node, level in setting.items():
            labels = self.columns[node].labels
            if (place := find(level, labels)) is None:
                raise ValueError(f"no row has {node}={level!r}; its values are {listing(labels)}")
            if cells.value.shape[self.axis[node]] > 1:
                index[self.axis[node]] = slice(place, place + 1)
        axes = self._axes(rest)
        return Cells(*(np.moveaxis(a[tuple(index)], axes, range(len(axes))) for a in cells))

    def name(self, gap: int) -> str:
        """Return the combination of values that the number of a gap stands for."""
        nodes = self.conditions[gap // MOST_CELLS]
        labels = [self.columns[node].labels for node in nodes]
        cell = np.unravel_index(gap % MOST_CELLS, [len(each) for each in labels])
        return describe({n: each[i] for n, each, i in zip(nodes, labels, cell, strict=True)})

    def _factor(self, factor: Factor) -> Cells:
        if factor not in self.known:
            match factor:
                case Probability(heads, given):
                    cells = self._normalise(self._counts(factor.free), self._axes(heads), given)
                case Sum(over, body):
                    cells = self._sum([self._factor(each) for each in body], self._axes(over))
                case Ratio(head, body):
                    cells = self._ratio(self.product(body), head, factor.free - {head})
            self.known[factor] = cells
        return self.known[factor]

    def _ratio(self, body: Cells, head: Node, given: frozenset[Node]) -> Cells:
        value, gap = self._normalise(body.value, self._axes([head]), given)
        inherited = body.gap.max(self.axis[head], keepdims=True)
        gap = np.where(inherited >= 0, inherited, gap)
        return Cells(np.where(gap < 0, value, 0), gap)

    def _normalise(self, value: Array, axes: tuple[int, ...], given: frozenset[Node]) -> Cells:
        total = value.sum(axes, keepdims=True)
        numbers = len(self.conditions) * MOST_CELLS + np.arange(total.size).reshape(total.shape)
        self.conditions.append([node for node in self.axis if node in given])
        gap = np.broadcast_to(np.where(total > 0, -1, numbers), value.shape)
        return Cells(value / np.where(total > 0, total, 1), gap)

    def _sum(self, terms: list[Cells], axes: Iterable[int]) -> Cells:
        """Sum a product one variable at a time, the cheapest first."""

        def cost(axis: int) -> int:
            shapes = [term.value.shape for term in terms if term.value.shape[axis] > 1]
            return math.prod(map(max, zip(*shapes, strict=True)))

        left = sorted(axes)
        while left:
            left.remove(axis := min(left, key=cost))
            if users := [term for term in terms if term.value.shape[axis] > 1]:
                value, gap = reduce(self._multiply, users)
                gap = gap.max(axis, keepdims=True)
                terms = [term for term in terms if term.value.shape[axis] == 1]
                terms.append(Cells(np.where(gap < 0, value.sum(axis, keepdims=True), 0), gap))
        return reduce(self._multiply, terms)

    def _multiply(self, a: Cells, b: Cells) -> Cells:
        self._check_size(list(map(max, a.value.shape, b.value.shape)))
        zero = ((a.value == 0) & (a.gap < 0)) | ((b.value == 0) & (b.gap < 0))
        return Cells(a.value * b.value, np.where(zero, -1, np.maximum(a.gap, b.gap)))

    def _counts(self, nodes: Collection[Node]) -> Array:
        shape = [len(column.labels) if n in nodes else 1 for n, column in self.columns.items()]
        self._check_size(shape)
        used = [column for node, column in self.columns.items() if node in nodes]
        cells = np.ravel_multi_index([c.codes for c in used], [len(c.labels) for c in used])
        return np.bincount(cells, self.weights, math.prod(shape)).reshape(shape)

    def _axes(self, nodes: Iterable[Node]) -> tuple[int, ...]:
        return tuple(self.axis[node] for node in nodes)

    def _check_size(self, shape: Sequence[int]) -> None:
        if math.prod(shape) > MOST_CELLS:
            sizes = [f"{n} has {size:,}" for n, size in zip(self.axis, shape, strict=True)]
            raise ValueError(
                f"the formula needs a table of more than {MOST_CELLS:,} cells, from the number of "
                f"distinct values ({', '.join(sizes)}); group the values, or use causal.effect"
            )
