"""The terms that columns give a model: as they are, or in shapes that bend."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, product
from math import prod
from typing import Any, Protocol, TypeAlias

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array, listing
from cfund.causal._models.design import Factor, Term
from cfund.causal._rows import Node, Variable, as_typed

Variables: TypeAlias = Mapping[Node, Variable]

MOST_TERMS = 2000
_RANKS = special.ndtr(np.linspace(-4, 4, 1024))  # Where a column is cut into bins of like rank.
_MOST_SPIKES = 3
_SPIKE_SHARE = 0.02  # A spike holds at least this share of the rows,
_SPIKE_HEIGHT = 5  # and this many times the rows of a typical value.
_NEARLY_NORMAL = 0.97  # A column this correlated with its normal scores can stand in for them.


def equals(column: Node, values: Array, value: Any, label: Any) -> Factor:
    """Return the indicator of `value`, which prints as `label`."""
    # Bytes convert to floats faster than booleans do.
    return Factor(
        column, f"{column}={label!r}", lambda rows: (values[rows] == value).view(np.uint8)
    )


def within(column: Node, values: Array, low: float, high: float) -> Factor:
    """Return the indicator of the values above `low` and up to `high`."""
    name = f"{column} <= {high:.4g}"
    if low > -np.inf:
        name = f"{column} > {low:.4g}" if high == np.inf else f"{low:.4g} < {name}"
    return Factor(
        column, name, lambda rows: ((values[rows] > low) & (values[rows] <= high)).view(np.uint8)
    )


def factors(
    column: Node, variable: Variable, *, centred: bool = True, all_labels: bool = False
) -> list[Factor]:
    """Return a column's numbers, or the indicators of its categories but for the first.

    Centring keeps the normal equations well conditioned, and changes no fitted value.
    """
    if isinstance(variable, Categories):
        found = [equals(column, variable.codes, *each) for each in enumerate(variable.labels)]
        return found if all_labels else found[1:]
    centre = float(variable.mean()) if centred else 0.0
    return [Factor(column, str(column), lambda rows: variable[rows] - centre)]


def plain_terms(
    variables: Variables, products: Iterable[Sequence[Node]] = (), **options: bool
) -> list[Term]:
    """Return the `factors` of each variable, and then `products` of them."""
    parts = {name: factors(name, variable, **options) for name, variable in variables.items()}
    groups = [*zip(variables), *products]
    sizes = [prod(len(parts[name]) for name in group) for group in groups]
    if sum(sizes) > MOST_TERMS:
        largest = " * ".join(map(repr, groups[np.argmax(sizes)]))
        raise ValueError(
            f"the model would have {sum(sizes):,} terms, and at most {MOST_TERMS:,} fit; "
            f"{largest} gives {max(sizes):,}. Merge categories, or convert text to numbers"
        )
    return [term for group in groups for term in product(*(parts[name] for name in group))]


def bins_of(values: Array, edges: Array) -> Array:
    """Return ``searchsorted(edges, values)``, by halving all rows at once, with no branches."""
    step = 1 << len(edges).bit_length()
    padded = np.r_[-np.inf, edges, np.full(step - len(edges), np.inf)]
    bins = np.zeros(len(values), np.intp)
    while step := step // 2:
        bins += step * (padded[step:].take(bins) < values)
    return bins


class Shape(Protocol):
    """Terms beyond the plain ones. One that was found on some rows applies to any others."""

    @property
    def columns(self) -> tuple[Node, ...]: ...

    def terms(self, variables: Mapping[Node, Any]) -> list[Term]: ...

    def __str__(self) -> str: ...


@dataclass(frozen=True)
class Levels:
    """A numeric column as the categories `values`. Any other value goes with the nearest."""

    column: Node
    values: tuple[float, ...]

    @property
    def columns(self) -> tuple[Node, ...]:
        return (self.column,)

    def terms(self, variables: Mapping[Node, Any]) -> list[Term]:
        midpoints = np.convolve(self.values, [0.5, 0.5], "valid")
        codes = np.searchsorted(midpoints, variables[self.column]).astype(np.int16)
        return list(zip(factors(self.column, Categories(codes, self.values))))

    def __str__(self) -> str:
        return f"categorical ({listing(self.values, 6)})"


@dataclass(frozen=True)
class Product:
    """The interaction of two or three columns. One that is among `shapes` enters in that shape."""

    columns: tuple[Node, ...]
    shapes: tuple[Shape, ...] = ()

    def terms(self, variables: Mapping[Node, Any]) -> list[Term]:
        sides = [own_terms(name, variables, self.shapes) for name in self.columns]
        if len(sides) > 2:  # Centred, it can do without the products of its pairs.
            sides = [[(_centred(factor),) for (factor,) in side] for side in sides]
        return [tuple(chain(*parts)) for parts in product(*sides)]

    def __str__(self) -> str:
        first, *others = self.columns
        if others == [first]:
            return "squared"
        return " ".join(f"times {n!r}" for n in others) + " by level or curve" * bool(self.shapes)


def _centred(factor: Factor) -> Factor:
    centre = factor.at(slice(None)).mean()
    return factor._replace(at=lambda rows: factor.at(rows) - centre)


def own_terms(name: Node, variables: Variables, shapes: Iterable[Shape]) -> list[Term]:
    """Return the terms of a column's shapes among `shapes`; if it has none, its plain ones."""
    shaped = [term for s in shapes if s.columns == (name,) for term in s.terms(variables)]
    return shaped or list(zip(factors(name, variables[name])))


class Curve:
    """A natural cubic spline of a column's normal scores, and a term for each spike in it.

    Scores depend on ranks alone, so skew and outliers do not matter. The spline has `bends` terms
    beside the straight one, and is tabulated by rank, so that a row costs one look-up.
    """

    def __init__(self, column: Node, values: Array, bends: int) -> None:
        self.column, self.columns = column, (column,)
        distinct, counts = np.unique(values, return_counts=True)
        tallest = np.argsort(-counts, kind="stable")[:_MOST_SPIKES]
        least = max(_SPIKE_SHARE * len(values), _SPIKE_HEIGHT * np.median(counts))
        spikes = np.sort(tallest[counts[tallest] >= least])
        self.spikes = tuple(map(as_typed, distinct[spikes]))
        distinct, counts = np.delete(distinct, spikes), np.delete(counts, spikes)

        below = counts.cumsum() / counts.sum()
        ends = np.union1d(np.searchsorted(below, _RANKS), len(below) - 1)
        self._edges = distinct[ends[:-1]]
        shares = np.diff(below[ends], prepend=0)
        scores = special.ndtri(below[ends] - shares / 2)
        reach = -special.ndtri(0.5 / (bends + 2) ** 2)  # More knots reach further into the tails.
        knots = np.linspace(max(scores[0], -reach), min(scores[-1], reach), bends + 2)
        cubes = np.maximum(scores - knots[:, None], 0) ** 3
        slopes = (cubes[:-1] - cubes[-1]) / np.arange(bends + 1, 0, -1)[:, None]
        basis = [scores**0, scores, *(slopes[:-1] - slopes[-1])]
        centred = distinct[ends] - shares @ distinct[ends]
        if shares @ (centred * scores) > _NEARLY_NORMAL * np.sqrt(
            (shares @ centred**2) * (shares @ scores**2)
        ):
            del basis[1]  # Beside the column itself, they would only fit the noise in its ranks.
        root = np.sqrt(shares)
        self._table = np.linalg.qr((basis * root).T)[0].T[1:] / root  # Orthonormal.

    def terms(self, variables: Mapping[Node, Any]) -> list[Term]:
        values = variables[self.column]
        bins = bins_of(values, self._edges).astype(np.int16)

        def term(number: int, line: Array) -> Term:
            name = f"spline {number} of {self.column}"
            return (Factor(self.column, name, lambda rows: line.take(bins[rows])),)

        spikes: list[Term] = [(equals(self.column, values, each, each),) for each in self.spikes]
        return spikes + [term(*each) for each in enumerate(self._table, 1)]

    def __str__(self) -> str:
        return "a spline" + f", a spike at {listing(self.spikes)}" * bool(self.spikes)
