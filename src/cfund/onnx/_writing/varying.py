"""Several traces of a model as one, in which a number that differs has a value for each trace."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Shape


class Varies(Exception):
    """Says what depends on a size in a way that a graph cannot follow."""


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return lambda a, b: each(function, a, b), lambda a, b: each(function, b, a)


class Varying:
    """What is not the same in all traces. Code that needs it to be one number raises `Varies`.

    So a writer may compute with sizes freely: it cannot take a branch that suits only some.
    """

    __slots__ = ("values",)

    def __init__(self, values: Sequence[Any]) -> None:
        self.values = tuple(values)

    def __eq__(self, other: object) -> bool:
        """Tell whether two are equal in every trace."""
        return type(other) is Varying and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)

    def __bool__(self) -> bool:
        return all(self.values) or self.__index__()

    def __index__(self) -> NoReturn:
        raise Varies("needs options that change with the size")

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __lt__, __gt__ = _arithmetic(operator.lt)
    __le__, __ge__ = _arithmetic(operator.le)


def each(function: Callable[..., Any], *arguments: Any) -> Any:
    """Apply a function of numbers in each trace."""
    count = max((len(x.values) for x in arguments if type(x) is Varying), default=1)
    columns = [x.values if type(x) is Varying else [x] * count for x in arguments]
    results = list(map(function, *columns))
    return results[0] if results.count(results[0]) == count else Varying(results)


class Cells:
    """The elements of an array, which compare by their bits."""

    def __init__(self, array: Array) -> None:
        self._key = array.shape, array.dtype, array.tobytes()
        self.array = np.frombuffer(self._key[2], array.dtype).reshape(array.shape)

    def __eq__(self, other: object) -> bool:
        return type(other) is Cells and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def counts(self) -> bool:
        """Tell whether they are 0, 1, 2 and so on."""
        return np.array_equal(self.array.ravel(), np.arange(self.array.size))


class Filled(NamedTuple):
    """A constant: `cells`, repeated along their axes of size 1 to fill `shape`."""

    cells: Any
    shape: Shape

    @classmethod
    def of(cls, array: Array, known: dict[Cells, Cells]) -> Filled:
        """Take an array apart. Equal cells are stored once, in `known`."""
        core = array[(*[slice(None if stride else 1) for stride in array.strides], ...)]
        for axis in range(core.ndim if core.size else 0):
            first, bits = core.take([0], axis), f"u{min(core.itemsize, 8)}"
            core = first if (core.view(bits) == first.view(bits)).all() else core
        cells = Cells(core)
        return cls(known.setdefault(cells, cells), array.shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return each(lambda cells: cells.array.dtype, self.cells)

    def array(self) -> Array:
        """Return the array, which must be the same in all traces."""
        if type(self.cells) is Varying or Varying in map(type, self.shape):
            raise Varies("takes indices that change with the size")
        return np.broadcast_to(self.cells.array, self.shape)


def merged(versions: Sequence[Any]) -> Any:
    """Return what each trace has in one place, as one: nested tuples, with `Varying` numbers."""
    first = versions[0]
    if versions.count(first) == len(versions):
        return first
    if all(isinstance(x, (int, float)) for x in versions):
        return first if all(x != x for x in versions) else Varying(versions)
    if all(type(x) is type(first) for x in versions):
        if type(first) is slice:
            return slice(*merged([(x.start, x.stop, x.step) for x in versions]))
        if type(first) is Cells:
            if all(x.array.size == 1 for x in versions) or all(x.counts() for x in versions):
                return Varying(versions)
            raise Varies("makes an array of constants that change with the size")
        if isinstance(first, tuple) and all(len(x) == len(first) for x in versions):
            return getattr(first, "_make", tuple)(map(merged, zip(*versions, strict=True)))
    raise Varies("takes other steps")
