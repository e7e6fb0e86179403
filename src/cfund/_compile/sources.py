"""Arrays that a plan needs but its caller does not pass: weights, and what follows from them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import is_not
from typing import Any, cast

from cfund._checks import Array


class Source:
    """Gives an array that nobody changes. When its value is another, so is the array."""

    __slots__ = ("__weakref__",)

    def get(self) -> Any:
        """Return the array as it is now."""
        raise NotImplementedError

    def inputs(self) -> Sequence[Source]:
        """Return the sources that it is made of."""
        return ()

    def is_due(self) -> bool:
        """Tell whether `get` would have to look at its inputs."""
        return False

    def weights(self) -> list[Weight]:
        """Return the weights that it follows."""
        pending, found = [self], {self}
        while pending:
            new = set(pending.pop().inputs()) - found
            pending += new
            found |= new
        return [source for source in found if isinstance(source, Weight)]


class Constant(Source):
    """An array that the traced code has supplied."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def get(self) -> Array:
        return self.array


class Weight(Source):
    """A parameter or a buffer, by its place among the sealed `arrays` of a module."""

    __slots__ = ("arrays", "name")

    def __init__(self, arrays: Mapping[str, Array], name: str) -> None:
        self.arrays, self.name = arrays, name

    def get(self) -> Array:
        return self.arrays[self.name]


class Derived(Source):
    """``make(*operands)``, worked out again only when a source among the operands has changed."""

    __slots__ = ("_last", "_make", "_operands", "_period")

    def __init__(
        self, make: Callable[..., Any], operands: Sequence[Any], period: list[object]
    ) -> None:
        self._make, self._operands, self._period = make, operands, period
        self._last: tuple[object, list[Any], Any] = None, [], None  # When, from what, and what.

    def get(self) -> Any:
        if self._last[0] is not self._period[0]:
            # With no recursion, since a loop over weights alone makes a long chain.
            pending: list[tuple[Source, bool]] = [(self, False)]
            while pending:
                source, has_inputs = pending.pop()
                if not has_inputs and source.is_due():
                    pending += [(source, True), *[(x, False) for x in source.inputs()]]
                elif has_inputs and type(source) is Derived:
                    source._renew()
        return self._last[2]

    def _renew(self) -> None:
        (now,), (then, old, result) = self._period, self._last
        values = [x.get() if isinstance(x, Source) else x for x in self._operands]
        if then is None or any(map(is_not, values, old)):
            result = self._make(*values)
        self._last = now, values, result

    def inputs(self) -> Sequence[Source]:
        return [x for x in self._operands if isinstance(x, Source)]

    def is_due(self) -> bool:
        return self._last[0] is not self._period[0]


class Part(Source):
    """One of the arrays of a source that gives a tuple. Those of one place are equal."""

    __slots__ = ("_place",)

    def __init__(self, whole: Source, index: int) -> None:
        self._place = whole, index

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return type(other) is Part and other._place == self._place

    def get(self) -> Any:
        return self._place[0].get()[self._place[1]]

    def inputs(self) -> Sequence[Source]:
        return self._place[:1]

    def is_due(self) -> bool:
        return self._place[0].is_due()


class Sources:
    """Those of one model. Its plans share each, so packed weights serve every shape."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._period = [object()]  # Stands for a time in which no weight changes.

    def expire(self) -> None:
        """Note that weights may have changed."""
        self._period[0] = object()

    def weight(self, arrays: Mapping[str, Array], name: str) -> Weight:
        """Return the source of ``arrays[name]``."""
        found: Any = self._alive.get(key := (id(arrays), name))
        return cast(Weight, found or self._alive.setdefault(key, Weight(arrays, name)))

    def derived(self, what: Any, make: Callable[..., Any], *operands: Any) -> Derived:
        """Return the source of ``make(*operands)``. Equal `what` stands for the same function."""
        key = what, operands, *map(type, operands)  # 1 and 1.0 are equal, but promote otherwise.
        try:
            found = self._alive.get(key)
        except TypeError:  # An option has no hash.
            return Derived(make, operands, self._period)
        return cast(
            Derived, found or self._alive.setdefault(key, Derived(make, operands, self._period))
        )
