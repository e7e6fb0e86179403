"""Deciding which axes of the inputs may have any size.

An axis is free if the model takes the same steps at every size that is tried, and if each number
that differs between those traces follows from the sizes by a simple formula. Tracing computes
nothing, so large sizes cost no more than small ones. For the sizes that are not tried, no decision
of the model's own code may depend on the axis, unless it only checks it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from cfund._compile.graph import NotCompiled
from cfund._core.advice import Unsupported
from cfund._core.axes import Shape
from cfund._ops.recurrent import Recurrent
from cfund.onnx._decisions import Decision, Watch
from cfund.onnx._writing.tracing import Trace, Tracing
from cfund.onnx._writing.varying import Varies, merged

Places: TypeAlias = dict[int, int]  # For each input that has an axis, where.
Traces: TypeAlias = tuple[Trace, ...]

_FEWEST_SIZES = 5  # That the model must run at, besides the example's.
_LARGEST_SIZE = 2**24 + 1
_MOST_ROOM = 2**26
_MOST_GUESSES = 200


def _sizes_to_try(size: int) -> list[int]:
    """Return small sizes, each remainder of 8, multiples and primes."""
    near = [size + step for step in (-3, -2, -1, 1, 2, 3, 4, 8, 16, 32, 63, 64, 128, 256, 1024)]
    multiples = [size * factor for factor in (2, 3, 5, 16, 128, 1024)]
    sizes = {1, 2, 3, 4, 5, 7, 8, 16, 97, 1021, 65537, _LARGEST_SIZE, *near, *multiples}
    return sorted(n for n in sizes if 0 < n <= max(_LARGEST_SIZE, 3 * size) and n != size)


class Axes:
    """The axes that have been found free, and the traces that show it."""

    def __init__(self, tracing: Tracing, write: Callable[[Traces], Any]) -> None:
        self._tracing, self._write = tracing, write
        self._traces = [tracing.example()]
        self._checks: set[int] = set()  # The places of the decisions that only raise an error.
        self._largest = 1, 0  # The cells of the largest inputs so far, and the room they added.
        self._sizes: dict[str, list[int]] = {}  # For each free axis, those that the model runs at.
        self._taken: set[tuple[int, int]] = set()
        self.free: dict[str, Places] = {}
        self.fixed: dict[str, str] = {}  # With the reason.
        self.written = write(self._traces[0])  # The graph in which the free axes are so.

    def _shapes(self, axes: Mapping[str, Places], sizes: Mapping[str, int]) -> list[Shape]:
        shapes = [list(x.shape) for x in self._tracing.examples]
        for name, size in sizes.items():
            for i, axis in axes[name].items():
                shapes[i][axis] = size
        return list(map(tuple, shapes))

    def _size(self, places: Places) -> int:
        i, axis = next(iter(places.items()))
        return int(self._tracing.examples[i].shape[axis])

    def _is_too_large(self, cells: int) -> bool:
        """Tell whether the arrays that the code makes might fill the memory, as a square can."""
        before, room = self._largest
        is_near = cells <= 8 * sum(x.size for x in self._tracing.examples)
        return not is_near and cells > before and room * (cells / before) ** 2 > _MOST_ROOM

    def _trace(self, axes: Mapping[str, Places], sizes: Mapping[str, int]) -> Traces | None:
        """Return the traces at some sizes, or None if the model has no answer there."""
        shapes = self._shapes(axes, sizes)
        cells = sum(map(math.prod, shapes))
        if self._is_too_large(cells):
            return None
        where = "at " + " and ".join(f"{name}={size}" for name, size in sizes.items())
        try:
            traces = self._tracing.at(shapes)
        except (NotCompiled, Unsupported, MemoryError) as error:
            raise Varies(f"{where}, the model cannot be traced: {error}") from None
        except Exception:
            return None
        try:
            merged([self._traces[0], traces])
        except Varies as error:
            raise Varies(f"{where}, the model {error}") from None
        self._largest = max(self._largest, (cells, traces[-1].room - self._traces[0][-1].room))
        return traces

    def _tripled(self, places: Places) -> Traces | None:
        try:
            return self._trace({"": places}, {"": 3 * self._size(places)})
        except Varies:
            return None

    def is_taken(self, i: int, axis: int) -> bool:
        """Tell whether an axis of the input `i` has been tried already."""
        return (i, axis) in self._taken

    def _guesses(self, first: int, axis: int) -> Iterator[Places]:
        """Yield each way for later inputs to share an axis of one, the likeliest first."""
        size, others = self._size({first: axis}), self._tracing.examples[first + 1 :]
        if size > 1:  # At size 1, the model might also run with the others broadcast.
            yield {first: axis}
        choices = [
            [a for a, n in enumerate(x.shape) if n == size and not self.is_taken(i, a)]
            for i, x in enumerate(others, first + 1)
        ]
        # Inputs of one rank, such as the parts of a state, tend to go together.
        groups = [(x.ndim, *own) for x, own in zip(others, choices, strict=True)]
        kinds = list(dict.fromkeys(groups))
        alike = itertools.product(*[[*kind[1:], None] for kind in kinds])
        together = ([chosen[kinds.index(group)] for group in groups] for chosen in alike)
        apart = itertools.product(*[[*own, None] for own in choices])
        for guess in itertools.islice(itertools.chain(together, apart), _MOST_GUESSES):
            yield {first: axis} | {i: a for i, a in enumerate(guess, first + 1) if a is not None}

    def shared(self, i: int, axis: int) -> Places:
        """Return an axis of the input `i`, with those of later ones that must grow with it."""
        guesses = self._guesses(i, axis) if self._tracing.examples[i + 1 :] else ()
        return next(filter(self._tripled, guesses), {i: axis})

    def is_time_first(self) -> bool:
        """Tell whether axis 0 of the first input is what a recurrent layer steps along."""
        steps = self._traces[0][0].steps
        layers = [i for i, step in enumerate(steps) if step.kind is Recurrent]
        if not (layers and (longer := self._tripled(self.shared(0, 0)))):
            return False
        x, other = (each[layers[0]].operands[0] for each in (steps, longer[0].steps))
        time = int(Recurrent(*steps[layers[0]].options).batch_first)
        return bool(x.shape[time] != other.shape[time])

    def _decisions(self, shapes: Sequence[Shape]) -> list[Decision]:
        try:
            self._tracing.at(shapes, watch := Watch())
        except Exception as error:
            raise Varies(f"the model's use of its sizes cannot be followed: {error}") from None
        return watch.decisions

    def _is_check(self, place: int) -> bool:
        """Tell whether one of the example's decisions raises an error if it goes the other way."""
        try:
            self._tracing.at(self._shapes({}, {}), watch := Watch(reversed=place))
        except Exception as error:
            return watch.was_check(error)
        return False

    def _check_decisions(self, axes: Mapping[str, Places], tried: list[dict[str, int]]) -> None:
        """Raise `Varies` if the model could take another way at a size that was not tried."""
        usual = self._decisions(self._shapes({}, {}))
        for sizes in tried if usual else ():
            pairs = zip(usual, self._decisions(self._shapes(axes, sizes)), strict=False)
            for place, (decision, other) in enumerate(pairs):
                if decision != other and place not in self._checks:
                    if not self._is_check(place):
                        raise Varies(f"the model may branch on the size{decision.where}")
                    self._checks.add(place)

    def release(self, name: str, places: Places) -> None:
        """Make an axis free if the graph can be right at other sizes, or else note why not."""
        axes = self.free | {name: places}
        self._taken |= places.items()
        self._largest = 1, 0
        try:
            tried = _sizes_to_try(self._size(places))
            found = {n: one for n in tried if (one := self._trace(axes, {name: n}))}
            if len(found) < _FEWEST_SIZES:
                raise Varies(f"the model runs at {'too few' if found else 'no'} other sizes")
            sizes = self._sizes | {name: list(found)}
            together = list(_combinations(sizes)) if self.free else []
            mixed = [(each, one) for each in together if (one := self._trace(axes, each))]
            traces = [*self._traces, *found.values(), *[one for _, one in mixed]]
            try:
                whole = merged(traces)
            except Varies as error:
                raise Varies(f"the model {error}") from None
            written = self._write(whole)
            self._check_decisions(axes, [*[{name: n} for n in found], *[at for at, _ in mixed]])
        except (Varies, NotImplementedError) as error:
            self.fixed[name] = str(error)
        else:
            self.free, self._sizes, self._traces, self.written = axes, sizes, traces, written


def _combinations(sizes: Mapping[str, Sequence[int]]) -> Iterator[dict[str, int]]:
    """Yield sizes for several axes at once: the least, equal ones, and a spread of the others."""
    yield {name: own[0] for name, own in sizes.items()}
    for a, b in itertools.combinations(sizes, 2):
        for n in sorted(set(sizes[a]) & set(sizes[b]))[2:3]:
            yield {a: n, b: n}
    for turn in range(1, 7):
        yield {
            name: own[(turn * (3 + 4 * i) + i) % (len(own) * 5 // 6)]
            for i, (name, own) in enumerate(sizes.items())
        }
