"""``terms="auto"``: the shapes that the columns need, as far as the rows support.

A shape is added, to every model, if score tests find it in the treatment and the outcome taken
together. The bias from leaving one out is the product of its parts in the two, so a shape too weak
to be found biases by far less than a standard error (Belloni, Chernozhukov and Hansen 2014).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations

import numpy as np
from scipy import special

from cfund._checks import Array
from cfund._tables import Categories
from cfund.causal._models.design import Design
from cfund.causal._models.regression import Units
from cfund.causal._models.score_tests import Response, ScoreTests
from cfund.causal._models.terms import (
    MOST_TERMS,
    Curve,
    Jump,
    Levels,
    Product,
    Shape,
    Variables,
    own_terms,
    plain_terms,
    whole,
)
from cfund.causal._rows import FEW_VALUES, Node, Variable

_ROWS_PER_TERM = 4  # Of the smallest arm. No shape is added beyond this,
_AMPLE_ROWS_PER_TERM = 10  # and up to this, few-valued columns are categories without a test.
_MOST_CODES = 100  # A column with no more values than this may be codes,
_MOST_ROUGH_CODES = 500  # or than this, once it is found to jump.
_MOST_BENDS = 12
_MOST_PRODUCT_TERMS = 2000  # Tested in one round. The pairs with the most terms are left out.
_MOST_ROUNDS = 12
_FALSE_ALARMS = 0.1  # The chance that a search of straight, additive data finds a shape.
_JUMP_SCORE = 16  # The best of a column's thresholds seldom gets a χ² this far above its mean.
_TAIL = 0.02  # A jump nearer to the end of a range would only fit outliers.
_ENOUGH_ROWS = 10_000  # Of an arm, for the search; and 50 √n, which keeps the bias in proportion.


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
    sizes = np.bincount(arm)
    fewest = min(sizes.min(), *(np.count_nonzero(each.used) for each in responses))
    clusters = min(np.count_nonzero(units.total(arm == each)) for each in range(len(sizes)))
    if sizes.max() > (enough := max(_ENOUGH_ROWS, 50 * np.sqrt(len(arm)))):
        rows = np.flatnonzero(np.random.default_rng(0).random(len(arm)) < (enough / sizes)[arm])
        variables = {
            name: each._replace(codes=each.codes[rows])
            if isinstance(each, Categories)
            else each[rows]
            for name, each in variables.items()
        }
        responses = [Response(y[rows], used[rows], kind) for y, used, kind in responses]
        units = units if units.codes is None else Units(units.codes[rows])
    return _Search(variables, products, responses, units, int(fewest), int(clusters)).run()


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
        self.of_clusters = {name for name, v in variables.items() if _is_of_clusters(v, units)}
        self.given = {frozenset((each.column, each.other)) for each in products}
        self.plain = Design(plain_terms(variables), len(responses[0].used))
        self.plain = self.plain.plus(t for each in products for t in each.terms(variables))
        self.curve = cache(lambda name, bends: Curve(name, numbers[name], bends))
        self.chosen: dict[Shape, int] = {}  # Each shape, and how many terms it adds.

    def run(self) -> list[Shape]:
        for shape in sorted(self.levels(FEW_VALUES), key=lambda each: len(each.values)):
            if len(shape.values) - 2 <= self.room([shape.column], _AMPLE_ROWS_PER_TERM):
                self.chosen[shape] = len(shape.values) - 2
        for _ in range(_MOST_ROUNDS):
            if not any(self.room([name]) > 0 for name in self.variables):
                break
            terms = (term for shape in self.chosen for term in shape.terms(self.variables))
            tests = ScoreTests(self.plain.plus(terms), self.responses, self.units)
            if not (
                self.add_needed([*self.levels(FEW_VALUES), *self.curves()], tests)
                or self.add_needed(list(self.levels(_MOST_CODES, _MOST_ROUGH_CODES)), tests)
                or self.add_needed(self.products(shaped=False), tests)
                or self.add_needed(self.products(shaped=True), tests)
                or self.add_needed(list(self.jumps(tests)), tests)
            ):
                break
        # A term for each value leaves nothing for a curve or a jump to do.
        coded = self.columns_with(Levels)
        return [s for s in self.chosen if isinstance(s, (Levels, Product)) or s.column not in coded]

    def room(self, columns: Sequence[Node], rows_per_term: int = _ROWS_PER_TERM) -> int:
        """Return how many more terms in `columns` the rows support, and the clusters too."""
        room = min(self.fewest_rows // rows_per_term, MOST_TERMS)
        room -= len(self.plain) + sum(self.chosen.values())
        if not self.of_clusters.issuperset(columns):
            return room
        taken = sum(self.of_clusters.issuperset(f.column for f in t) for t in self.plain.terms)
        taken += sum(n for s, n in self.chosen.items() if self.of_clusters.issuperset(_columns(s)))
        return min(room, self.fewest_clusters // rows_per_term - taken)

    def add_needed(self, shapes: Sequence[Shape], tests: ScoreTests) -> bool:
        """Add the significant ones among `shapes`, the clearest first; return whether any fit."""
        scores = tests.scores(shape.terms(self.variables) for shape in shapes)
        found = [
            (each.statistic / each.dof, shape, each.terms)
            for shape, each in zip(shapes, scores, strict=True)
            if each.dof and special.chdtrc(each.dof, each.statistic) < _FALSE_ALARMS / len(shapes)
        ]
        before = len(self.chosen)
        for _, shape, size in sorted(found, key=lambda each: -each[0]):
            if size <= self.room(_columns(shape)):
                self.chosen[shape] = size
        return len(self.chosen) > before

    def columns_with(self, *kinds: type) -> set[Node]:
        return {shape.column for shape in self.chosen if isinstance(shape, kinds)}

    def levels(self, most: int, most_if_rough: int = 0) -> Iterator[Levels]:
        supported = max(FEW_VALUES, self.plain.rows // _AMPLE_ROWS_PER_TERM)
        for name, values in self.distinct.items():
            limit = max(most, most_if_rough) if name in self.columns_with(Jump) else most
            if 2 < len(values) <= min(limit, supported) and name not in self.columns_with(Levels):
                for each in self.responses:  # A value that an arm lacks cannot be a category.
                    values = np.intersect1d(values, self.numbers[name][each.used])
                if len(values) > 2:
                    yield Levels(name, tuple(map(whole, values)))

    def curves(self) -> Iterator[Curve]:
        done = self.columns_with(Curve, Levels)
        for name in self.numbers:
            if len(self.distinct[name]) > FEW_VALUES and name not in done:
                rows = self.fewest_clusters if name in self.of_clusters else self.fewest_rows
                bends = min(max(round(rows**0.25) - 1, 2), _MOST_BENDS, self.room([name]) - 2)
                yield self.curve(name, max(bends, 1))

    def jumps(self, tests: ScoreTests) -> Iterator[Jump]:
        # These scores ignore clusters, so they cannot judge a column of theirs.
        curved = self.columns_with(Curve) - self.columns_with(Levels) - self.of_clusters
        for name in filter(curved.__contains__, self.numbers):
            low, high = np.quantile(self.numbers[name], [_TAIL, 1 - _TAIL])
            thresholds = np.unique(self.distinct[name].clip(low, high))
            scores = tests.jump_scores(self.numbers[name], thresholds)
            if scores.max() > len(self.responses) + _JUMP_SCORE:
                yield Jump(name, float(thresholds[scores.argmax()]))

    def products(self, shaped: bool) -> list[Product]:
        """Return the interactions of plain columns, or of those that have levels or a curve."""
        own: dict[Node, Shape] = {}
        if shaped:  # Levels come last, since they replace a curve.
            own = {s.column: s for k in (Curve, Levels) for s in self.chosen if isinstance(s, k)}
        size = {name: len(own_terms(name, self.variables, own.values())) for name in self.variables}
        found = {}
        for a, b in combinations(size, 2):
            shape = Product(a, b, tuple(own[name] for name in (a, b) if name in own))
            is_new = shape.shapes if shaped else frozenset((a, b)) not in self.given
            # A curve for each group has few rows at its ends, and would cost a small study dearly.
            is_curved = any(isinstance(each, Curve) for each in shape.shapes)
            room = self.room([a, b], _AMPLE_ROWS_PER_TERM if is_curved else _ROWS_PER_TERM)
            if is_new and shape not in self.chosen and 0 < size[a] * size[b] <= room:
                found[shape] = size[a] * size[b]
        # Pairs of one size are kept or left together, so the columns' order does not matter.
        sizes, counts = np.unique(list(found.values()), return_counts=True)
        most = sizes[np.cumsum(sizes * counts) <= _MOST_PRODUCT_TERMS].max(initial=0)
        return [shape for shape, terms in found.items() if terms <= most]


def _columns(shape: Shape) -> list[Node]:
    return [shape.column, shape.other] if isinstance(shape, Product) else [shape.column]


def _is_of_clusters(variable: Variable, units: Units) -> bool:
    """Return whether there are clusters, and a column has one value in each."""
    if units.codes is None:
        return False
    values = variable.codes if isinstance(variable, Categories) else variable
    example = np.empty(units.codes.max() + 1, values.dtype)
    example[units.codes] = values
    return bool(np.array_equal(example[units.codes], values))
