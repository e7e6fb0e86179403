"""Regions in which a response steps up or down, as it does where a rule decides.

A rule may cut one column (age over 65), a feature derived from two (a body mass index over 30), or
up to three columns at once (over 65, with diabetes and a high blood pressure).
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array
from cfund.causal._models.design import Factor, Term
from cfund.causal._models.score_tests import CutTests, ScoreTests
from cfund.causal._models.terms import Variables
from cfund.causal._rows import FEW_VALUES, Node

_JUMP_SCORE = 16  # The best of a column's thresholds seldom gets a χ² this far above its mean,
_CHOICE_SCORE = 9  # and each further cut or direction must earn this much more.
_TAIL = 0.02  # A cut nearer to the end of a range would only fit outliers.
_BINS = 64  # A column's thresholds are tried in this many steps, and then within the best two.
_ANGLES = 12  # Directions tried in the plane of two columns,
_HALVINGS = 7  # and how often the step between them is then halved.


@dataclass(frozen=True)
class Feature:
    """A column's numbers or, with a `code`, the indicator of that category."""

    name: Node
    code: int | None = None

    @property
    def columns(self) -> tuple[Node, ...]:
        return (self.name,)

    def values(self, variables: Mapping[Node, Any]) -> Array:
        variable = variables[self.name]
        return np.asarray(variable if self.code is None else 1.0 * (variable.codes == self.code))


@dataclass(frozen=True)
class Combination:
    """A feature from two columns: ``a * b ** factor`` in logs, or else ``a + factor * b``."""

    columns: tuple[Node, Node]
    factor: float
    in_logs: bool

    def values(self, variables: Mapping[Node, Any]) -> Array:
        a, b = (variables[name] for name in self.columns)
        if self.in_logs:  # Rows that the search did not read may hold a 0.
            a, b = (np.log(np.maximum(each, 1e-300)) for each in (a, b))
        return np.asarray(a + self.factor * b)


@dataclass(frozen=True)
class Cut:
    """The rows in which `feature` is above `threshold`, or the others."""

    feature: Feature | Combination
    threshold: float
    is_above: bool
    name: str

    def holds(self, variables: Variables) -> Array:
        return np.asarray((self.feature.values(variables) > self.threshold) == self.is_above)


@dataclass(frozen=True)
class Region:
    """A step in the rows where all of `cuts` hold."""

    cuts: tuple[Cut, ...]

    @property
    def columns(self) -> tuple[Node, ...]:
        return tuple(name for cut in self.cuts for name in cut.feature.columns)

    def terms(self, variables: Mapping[Node, Any]) -> list[Term]:
        inside = _inside(self.cuts, variables).view(np.uint8)
        return [(Factor(self.columns[0], self._rule, inside.__getitem__),)]

    @property
    def _rule(self) -> str:
        return " and ".join(cut.name for cut in self.cuts)

    def __str__(self) -> str:
        if len(self.columns) == 1:
            return f"a jump above {self.cuts[0].threshold:.4g}"
        return f"a jump where {self._rule}"


class _Scored(NamedTuple):
    """A region and its χ², less what the search for it would gain by chance beyond one cut."""

    region: Region
    score: float


_NOTHING = _Scored(Region(()), 0.0)


def find_region(columns: Sequence[Node], variables: Variables, tests: ScoreTests) -> Region | None:
    """Return the step in one column, or the region that two mark out, perhaps with a third."""
    finder = _Finder(variables, CutTests(tests, columns), len(tests.fits) + _JUMP_SCORE)
    best = finder.jump(*columns) if len(columns) == 1 else finder.joint(*columns)
    return best.region if best.score > finder.least_score else None


class _Finder:
    """Finds the regions of `variables` that the regressions in `tests` most lack."""

    def __init__(self, variables: Variables, tests: CutTests, least_score: float) -> None:
        self.variables, self.tests, self.least_score = variables, tests, least_score
        self._bins: dict[Feature, tuple[Array, Array]] = {}

    def jump(self, name: Node) -> _Scored:
        return self._cut(Feature(name), exact=True)

    def joint(self, a: Node, b: Node) -> _Scored:
        return _best([self._corner(a, b), *self._oblique_cuts(a, b)])

    def _penalised(self, found: _Scored) -> _Scored:
        """Take off what each further column gains by chance. A third is the best of many."""
        columns = len(found.region.columns)
        penalty = _CHOICE_SCORE * max(columns - 1, 0)
        if columns == 3:
            penalty += 2 * np.log(len(self.variables) - 2)
        return _Scored(found.region, found.score - penalty)

    def _is_worth_refining(self, found: _Scored) -> bool:
        return found.score + _CHOICE_SCORE > self.least_score

    def _corner(self, a: Node, b: Node) -> _Scored:
        """Start from a few cuts of `a`, add the best of `b` and of a third column, and adjust."""
        starts = (cut for feature in self._features(a) for cut in self._first_cuts(feature))
        two = self._refined(_best(self._best_cut([b], (cut,)) for cut in starts))
        if not two.score:
            return two
        others = [name for name in self.variables if name not in (a, b)]
        three = self._refined(self._best_cut(others, two.region.cuts))
        best = _best(map(self._penalised, (two, three)))
        if not self._is_worth_refining(best):
            return best
        return self._penalised(self._refined(best, exact=True))

    def _oblique_cuts(self, a: Node, b: Node) -> Iterator[_Scored]:
        """Yield the best cut of a weighted sum of two measurements, and of their logarithms."""
        pair = self.variables[a], self.variables[b]
        numbers = [each for each in pair if not isinstance(each, Categories)]
        if len(numbers) < 2 or any(
            len(self._binned_feature(Feature(name))[1]) < FEW_VALUES for name in (a, b)
        ):
            return
        yield self._oblique_cut((a, b), numbers[0].std() / numbers[1].std(), in_logs=False)
        if all(each.min() > 0 for each in numbers):
            yield self._oblique_cut(
                (a, b), np.log(numbers[0]).std() / np.log(numbers[1]).std(), True
            )

    def _oblique_cut(self, columns: tuple[Node, Node], scale: float, in_logs: bool) -> _Scored:
        @cache
        def at(angle: float, exact: bool = False) -> _Scored:
            combination = Combination(columns, float(scale * np.tan(angle)), in_logs)
            return self._penalised(self._cut(combination, exact=exact))

        step = np.pi / _ANGLES
        angle = max(step * (np.arange(_ANGLES) + 0.5), key=lambda each: at(each).score)
        if not self._is_worth_refining(at(angle)):
            return at(angle)
        for _ in range(_HALVINGS):
            step /= 2
            angle = max(angle, angle - step, angle + step, key=lambda each: at(each, True).score)
        return at(angle, True)

    def _refined(self, found: _Scored, exact: bool = False) -> _Scored:
        """Move each cut in turn to where it is best, given the others."""
        for _ in range(len(found.region.cuts) * (1 + exact)):
            first, *rest = found.region.cuts
            assert isinstance(first.feature, Feature)
            moved = self._cut(first.feature, tuple(rest), exact)
            found = moved if moved.score else found
        return found

    def _best_cut(self, names: Iterable[Node], given: tuple[Cut, ...]) -> _Scored:
        return _best(self._cut(each, given) for name in names for each in self._features(name))

    def _cut(
        self, feature: Feature | Combination, given: tuple[Cut, ...] = (), exact: bool = False
    ) -> _Scored:
        """Return the cuts `given` with the best cut of `feature`, among bins or `exact` values."""
        inside = _inside(given, self.variables) if given else None
        bins, edges = (
            self._binned_feature(feature) if isinstance(feature, Feature) else self._binned(feature)
        )
        if not len(edges):
            return _NOTHING
        scores = self.tests.scores(bins, len(edges) + 1, inside)
        if exact:
            values, best = feature.values(self.variables), scores.max(0).argmax()
            low, high = edges[max(best - 1, 0)], edges[min(best + 1, len(edges) - 1)]
            edges = np.unique(values[(values >= low) & (values <= high)])
            scores = self.tests.scores(np.searchsorted(edges, values), len(edges) + 1, inside)
        side, best = np.unravel_index(scores.argmax(), scores.shape)
        cut = self._named(feature, float(edges[best]), is_above=bool(side) or not given)
        return _Scored(Region((*given, cut)), float(scores[side, best]))

    def _binned_feature(self, feature: Feature) -> tuple[Array, Array]:
        if feature not in self._bins:
            self._bins[feature] = self._binned(feature)
        return self._bins[feature]

    def _binned(self, feature: Feature | Combination) -> tuple[Array, Array]:
        """Return each row's bin, and the greatest value in each bin but the last."""
        values = feature.values(self.variables)
        order = np.argsort(values)
        ordered = values[order]
        edges = np.unique(ordered[(np.linspace(_TAIL, 1 - _TAIL, _BINS) * len(values)).astype(int)])
        edges = edges[edges < ordered[-1]]
        bins = np.empty(len(values), np.intp)
        bins[order] = np.searchsorted(edges, ordered)
        return bins, edges

    def _features(self, name: Node) -> list[Feature]:
        variable = self.variables[name]
        if not isinstance(variable, Categories):
            return [Feature(name)]
        commonest = np.argsort(-np.bincount(variable.codes), kind="stable")
        most = 1 if len(variable.labels) == 2 else FEW_VALUES
        return [Feature(name, int(code)) for code in commonest[:most]]

    def _first_cuts(self, feature: Feature) -> Iterator[Cut]:
        edges = self._binned_feature(feature)[1]
        for threshold in np.unique(edges[len(edges) // 6 :: len(edges) // 3 + 1]):
            yield from (self._named(feature, float(threshold), side) for side in (False, True))

    def _named(self, feature: Feature | Combination, threshold: float, is_above: bool) -> Cut:
        sign = ">" if is_above else "<="
        if isinstance(feature, Combination):
            (a, b), factor = feature.columns, feature.factor
            a, b = (f"log({name})" if feature.in_logs else name for name in (a, b))
            name = f"{a} {'-' if factor < 0 else '+'} {abs(factor):.3g} {b} {sign} {threshold:.4g}"
        elif isinstance(variable := self.variables[feature.name], Categories):
            name = (
                f"{feature.name}{'=' if is_above else '!='}{variable.labels[feature.code or 0]!r}"
            )
        else:
            name = f"{feature.name} {sign} {threshold:.4g}"
        return Cut(feature, threshold, is_above, name)


def _inside(cuts: Iterable[Cut], variables: Variables) -> Array:
    return np.asarray(np.logical_and.reduce([cut.holds(variables) for cut in cuts]))


def _best(found: Iterable[_Scored]) -> _Scored:
    return max(found, key=lambda each: each.score, default=_NOTHING)
