"""``terms="auto"``: the shapes that the columns need, as far as the rows support.

A shape is added, to every model, if score tests find it in the treatment and the outcome taken
together. The bias from leaving one out is the product of its parts in the two, so a shape too weak
to be found biases by far less than a standard error (Belloni, Chernozhukov and Hansen 2014).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._models.design import Design
from cfund.causal._models.regions import Region, find_region
from cfund.causal._models.regression import Units
from cfund.causal._models.score_tests import Response, ScoreTests
from cfund.causal._models.terms import (
    MOST_TERMS,
    Curve,
    Levels,
    Product,
    Shape,
    Variables,
    own_terms,
    plain_terms,
)
from cfund.causal._rows import FEW_VALUES, Node, Variable, as_typed

_ROWS_PER_TERM = 4  # Of the smallest arm. No shape is added beyond this,
_AMPLE_ROWS_PER_TERM = 10  # and up to this, few-valued columns are categories without a test.
_MOST_CODES = 100  # A column with no more values than this may be codes,
_MOST_ROUGH_CODES = 500  # or than this, once it is found to jump.
_MOST_BENDS = 12
_SHORTLIST = 6  # A round tests this many doubtful products in full,
_SHORTLIST_TERMS = 24  # or stops once they have this many terms.
_MOST_PRODUCT_TERMS = 500  # Those that clearly matter are tested up to this many.
_MOST_TRIPLED_TERMS = 32  # With more, a product of three must hold a column that interacts.
_MOST_PAIRS_CUT = 12  # Regions are sought in this many of the clearest interactions.
_MOST_ROUNDS = 16
_FALSE_ALARMS = 0.1  # The chance that one kind of shape is found in straight, additive data.
_SMALL_STUDY = 600  # In so few rows, a step that biases much may not show as a curve.
_ENOUGH_ROWS = 10_000  # Of an arm, for the search; and 50 √n, which keeps the bias in proportion.
# The sample's seed. Were it one that a table was simulated with, a column would pick the rows.
_SEED = 0x9B1C_47E3_5D08_A26F


def choose_shapes(
    variables: Variables,
    products: Sequence[Product],
    responses: Sequence[Response],
    arm: Array,
    units: Units,
) -> list[Shape]:
    """Return what `responses` need beside the plain terms and `products`.

    `arm` numbers each row's arm. The smallest arm, or response, limits the number of terms.
    """
    # The search is greedy, so the order in which the caller named the columns would matter.
    variables = {name: variables[name] for name in sorted(variables, key=str)}
    sizes = np.bincount(arm)
    fewest = min(sizes.min(), *(np.count_nonzero(each.used) for each in responses))
    clusters = min(np.count_nonzero(units.total(arm == each)) for each in range(len(sizes)))
    if sizes.max() > (enough := max(_ENOUGH_ROWS, 50 * np.sqrt(len(arm)))):
        rows = np.flatnonzero(np.random.default_rng(_SEED).random(len(arm)) < (enough / sizes)[arm])
        variables = {
            name: each._replace(codes=each.codes[rows])
            if isinstance(each, Categories)
            else each[rows]
            for name, each in variables.items()
        }
        responses = [Response(y[rows], used[rows], kind) for y, used, kind in responses]
        units = units if units.codes is None else Units(units.codes[rows])
    return _Search(variables, products, responses, units, int(fewest), int(clusters)).run()


class _Found(NamedTuple):
    shape: Shape
    terms: int
    z: float  # The score, as a normal deviate.


class _Search:
    """Adds shapes in rounds: first each column's own, and then what those leave over."""

    def __init__(
        self,
        variables: Variables,
        products: Sequence[Product],
        responses: Sequence[Response],
        units: Units,
        fewest_rows: int,
        fewest_clusters: int,
    ) -> None:
        self.variables, self.responses, self.units = variables, responses, units
        self.fewest_rows, self.fewest_clusters = fewest_rows, fewest_clusters
        self.numbers = numbers = {
            n: v for n, v in variables.items() if not isinstance(v, Categories)
        }
        self.distinct = {name: np.unique(values) for name, values in self.numbers.items()}
        self.cluster_level = {name for name, v in variables.items() if _is_cluster_level(v, units)}
        self.given = {frozenset(each.columns) for each in products}
        self.plain = Design(plain_terms(variables), len(responses[0].used))
        self.plain = self.plain.plus(t for each in products for t in each.terms(variables))
        self.curve = cache(lambda name, bends: Curve(name, numbers[name], bends))
        self.chosen: dict[Shape, int] = {}  # Each shape, and how many terms it adds.
        self.bent: set[Node] = set()  # The columns that have a curve, or are likeliest to.
        self.suspects: list[tuple[Node, ...]] = []  # This round's likeliest products of those.
        self.smooth: set[frozenset[Node]] = set()  # Pairs in which no region was found.

    def run(self) -> list[Shape]:
        for shape in sorted(self.levels(FEW_VALUES), key=lambda each: len(each.values)):
            if len(shape.values) - 2 <= self.room([shape.column], _AMPLE_ROWS_PER_TERM):
                self.chosen[shape] = len(shape.values) - 2
        for _ in range(_MOST_ROUNDS):
            if not any(self.room([name]) > 0 for name in self.variables):
                break
            terms = (term for shape in self.chosen for term in shape.terms(self.variables))
            tests = ScoreTests(self.plain.plus(terms), self.responses, self.units)
            self.suspects.clear()
            if not (
                self.add(self.own_shapes(tests))
                or self.add(self.needed(list(self.levels(_MOST_CODES, _MOST_ROUGH_CODES)), tests))
                or self.add_joint_shapes(tests)
            ):
                break
        # A term for each value leaves nothing for a curve or a jump to do.
        coded = {(name,) for name in self.columns_with(Levels)}
        return [s for s in self.chosen if isinstance(s, Levels) or s.columns not in coded]

    def own_shapes(self, tests: ScoreTests) -> list[_Found]:
        """Return the needed curves and few levels, and note which columns may hold a step."""
        shapes: list[Shape] = [*self.levels(FEW_VALUES), *self.curves()]
        tested = self.tested(shapes, tests)
        self.bent = self.columns_with(Curve)
        if self.plain.rows <= _SMALL_STUDY:
            curves = [each for each in _by_falling_z(tested) if isinstance(each.shape, Curve)]
            self.bent.update(each.shape.columns[0] for each in curves[:1])
        return _significant(tested, len(shapes))

    def add_joint_shapes(self, tests: ScoreTests) -> bool:
        """Add the clearest kind of product or region; return whether any fit.

        Each kind can mimic the others, at the cost of many terms.
        """
        pairs, triples = self.products(tests), self.products(tests, (Levels,), of_three=True)
        if _highest_z(pairs) >= _highest_z(triples) and self.add(pairs):
            return True
        kinds = [self.products(tests, (Curve, Levels)), triples, self.regions(tests), pairs]
        return any(  # What is far less clear may be an echo, and waits for the next round.
            self.add([each for each in found if each.z >= _highest_z(found) / 2])
            for found in sorted(kinds, key=_highest_z, reverse=True)
        )

    def room(self, columns: Sequence[Node], rows_per_term: int = _ROWS_PER_TERM) -> int:
        """Return how many more terms in `columns` the rows support, and the clusters too."""
        room = min(self.fewest_rows // rows_per_term, MOST_TERMS)
        room -= len(self.plain) + sum(self.chosen.values())
        if not self.cluster_level.issuperset(columns):
            return room
        taken = sum(self.cluster_level.issuperset(f.column for f in t) for t in self.plain.terms)
        taken += sum(n for s, n in self.chosen.items() if self.cluster_level.issuperset(s.columns))
        return min(room, self.fewest_clusters // rows_per_term - taken)

    def needed(self, shapes: Sequence[Shape], tests: ScoreTests) -> list[_Found]:
        """Return the significant ones of `shapes`."""
        return _significant(self.tested(shapes, tests), len(shapes))

    def tested(
        self, shapes: Sequence[Shape], tests: ScoreTests, robust: bool = False
    ) -> list[_Found]:
        """Return the scores of those of `shapes` that would add anything."""
        scores = tests.scores((shape.terms(self.variables) for shape in shapes), robust)
        return [
            _Found(shape, each.terms, float(_z_score(each.statistic, each.dof)))
            for shape, each in zip(shapes, scores, strict=True)
            if each.dof
        ]

    def add(self, found: Sequence[_Found]) -> bool:
        """Add shapes while there is room, the clearest first; return whether any fit."""
        before = len(self.chosen)
        for shape, terms, _ in _by_falling_z(found):
            if terms <= self.room(shape.columns):
                self.chosen[shape] = terms
        return len(self.chosen) > before

    def columns_with(self, *kinds: type) -> set[Node]:
        """Return the columns that have a shape of their own, of one of these kinds."""
        return {s.columns[0] for s in self.chosen if isinstance(s, kinds) and len(s.columns) == 1}

    def levels(self, most: int, most_if_rough: int = 0) -> Iterator[Levels]:
        supported = max(FEW_VALUES, self.plain.rows // _AMPLE_ROWS_PER_TERM)
        for name, values in self.distinct.items():
            limit = max(most, most_if_rough) if name in self.columns_with(Region) else most
            if 2 < len(values) <= min(limit, supported) and name not in self.columns_with(Levels):
                for each in self.responses:  # A value that an arm lacks cannot be a category.
                    values = np.intersect1d(values, self.numbers[name][each.used])
                if len(values) > 2:
                    yield Levels(name, tuple(map(as_typed, values)))

    def curves(self) -> Iterator[Curve]:
        done = self.columns_with(Curve, Levels)
        for name in self.numbers:
            if len(self.distinct[name]) > FEW_VALUES and name not in done:
                rows = self.fewest_clusters if name in self.cluster_level else self.fewest_rows
                bends = min(max(round(rows**0.25) - 1, 2), _MOST_BENDS, self.room([name]) - 2)
                yield self.curve(name, max(bends, 1))

    def regions(self, tests: ScoreTests) -> list[_Found]:
        """Return the jumps in bent columns, and the clearest regions in columns that interact."""
        # The search ignores clusters, so it cannot judge a column of theirs.
        free = {n: v for n, v in self.variables.items() if n not in self.cluster_level}
        bent = self.bent - self.columns_with(Levels)
        found = [find_region([name], free, tests) for name in free if name in bent]
        products = [*(s.columns for s in self.chosen if isinstance(s, Product)), *self.suspects]
        pairs = {frozenset(pair): pair for each in products for pair in combinations(each, 2)}
        for key, pair in list(pairs.items())[:_MOST_PAIRS_CUT]:
            if len(key) == 2 and key not in self.smooth and key <= free.keys():
                found.append(find_region(pair, free, tests))
                if found[-1] is None:
                    self.smooth.add(key)
        clearest: list[_Found] = []
        taken: set[Node] = set()  # One step shows in each of its columns, and in each pair.
        for each in _by_falling_z(self.needed(list(filter(None, found)), tests)):
            if taken.isdisjoint(each.shape.columns):
                taken.update(each.shape.columns)
                clearest.append(each)
        return clearest

    def products(
        self, tests: ScoreTests, kinds: tuple[type, ...] = (), of_three: bool = False
    ) -> list[_Found]:
        """Return the needed products of two columns, or three, each in its shape among `kinds`."""
        # Levels come last, since they replace a curve.
        own = {s.columns[0]: s for kind in kinds for s in self.chosen if isinstance(s, kind)}
        if kinds and not (own or of_three):
            return []
        terms = {name: own_terms(name, self.variables, own.values()) for name in self.variables}
        names, anchors = [name for name in terms if terms[name]], 0
        if of_three:
            names, anchors = self.tripled({name: len(terms[name]) for name in names})
        if len(names) < 2 or (of_three and not anchors):
            return []
        scores, dofs = tests.rough_products([terms[name] for name in names], anchors)
        layer, b, c = np.ix_(*map(np.arange, scores.shape))
        wanted = (layer == 0) & (b < c)
        if of_three:  # A measurement may come twice, which bends its part in a pair.
            twice = np.array([len(self.distinct.get(name, ())) > FEW_VALUES for name in names])
            twice &= [name not in own for name in names]
            a = layer - 1
            wanted = (a >= 0) & (a < c) & (a < b + twice[b]) & (b < c + twice[b])
        places = np.argwhere(wanted := wanted & (dofs > 0))
        z = _z_score(scores[wanted], dofs[wanted])
        order, critical = np.argsort(-z), _critical_z(len(places))
        places[:, 0] -= 1  # The first layer is that of the pairs.
        places = places[:, 1 - of_three :]
        is_bent = np.array([name in self.bent for name in names])[places[order]].any(1)
        self.suspects += [tuple(names[at] for at in places[i]) for i in order[is_bent][:1]]
        shortlist: list[Shape] = []
        budget = _MOST_PRODUCT_TERMS
        for index in order:
            taken = _MOST_PRODUCT_TERMS - budget
            if z[index] < critical and (len(shortlist) >= _SHORTLIST or taken >= _SHORTLIST_TERMS):
                break
            columns = tuple(names[at] for at in places[index])
            shape = Product(columns, tuple(own[name] for name in columns if name in own))
            size = prod(len(terms[name]) for name in columns)
            # These shapes have few rows at their ends, and would cost a small study dearly.
            is_costly = of_three or any(isinstance(each, Curve) for each in shape.shapes)
            room = self.room(columns, _AMPLE_ROWS_PER_TERM if is_costly else _ROWS_PER_TERM)
            is_new = of_three or (shape.shapes if kinds else frozenset(columns) not in self.given)
            if is_new and shape not in self.chosen and size <= min(room, budget):
                shortlist.append(shape)
                budget -= size
        # Unless it is a plain pair, a product rests on a few rows, whose noise could pass for it.
        return _significant(self.tested(shortlist, tests, robust=bool(kinds)), len(places))

    def tripled(self, sizes: dict[Node, int]) -> tuple[list[Node], int]:
        """Return the columns for products of three, and how many of the first may begin one."""
        names = [name for name in sizes if sizes[name] < FEW_VALUES]
        if sum(map(sizes.__getitem__, names)) <= _MOST_TRIPLED_TERMS:
            return names, len(names)
        interacting = (n for s in self.chosen if isinstance(s, Product) for n in s.columns)
        first = [name for name in dict.fromkeys(interacting) if name in names]
        # The work is the terms that begin a product, times the square of all the terms.
        work = np.cumsum([sizes[name] for name in first]) * sum(sizes[n] for n in names) ** 2
        return list(dict.fromkeys(first + names)), int(np.sum(work <= 4 * _MOST_TRIPLED_TERMS**3))


def _by_falling_z(found: Sequence[_Found]) -> list[_Found]:
    return sorted(found, key=lambda each: -each.z)


def _highest_z(found: Sequence[_Found]) -> float:
    return max((each.z for each in found), default=0)


def _critical_z(among: int) -> float:
    """Return the z-score that the best `among` some needless shapes seldom passes (Bonferroni)."""
    return -float(special.ndtri(_FALSE_ALARMS / max(among, 1)))


def _significant(found: Sequence[_Found], among: int) -> list[_Found]:
    return [each for each in found if each.z > _critical_z(among)]


def _z_score(statistic: Array | float, dof: Array | float) -> Array:
    """Return the normal deviate of a χ² (its signed root), which unlike p never underflows."""
    ratio = np.maximum(statistic / dof, 1e-9)
    root = np.sign(ratio - 1) * np.sqrt(np.abs(dof * (ratio - 1 - np.log(ratio))))
    return np.asarray(root + np.sqrt(2 / (9 * dof)))


def _is_cluster_level(variable: Variable, units: Units) -> bool:
    """Return whether there are clusters, and a column has one value in each."""
    if units.codes is None:
        return False
    values = variable.codes if isinstance(variable, Categories) else variable
    example = np.empty(units.codes.max() + 1, values.dtype)
    example[units.codes] = values
    return bool(np.array_equal(example[units.codes], values))
