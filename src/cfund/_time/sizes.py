"""The size of a time axis, as a model's own code reads it from ``x.shape``.

To that code it is the array's size. But each record has its own, and a stream's grows. So the
number carries those along through arithmetic, and an index such as ``T - 1`` is right for each.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cfund._checks import Array

_FAR = 2**40  # The last 0 steps start past any end, and not at index -0.


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: _OfTime, *others: Any) -> Any:
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        numbers = (*others, self) if reflected else (self, *others)
        followers = {f for number in numbers for f in getattr(number, "extents", ())}
        with np.errstate(all="ignore"):
            extents = {f: function(*[extents_of(n, f) for n in numbers]) for f in followers}
        return sized(function(*map(_unmarked, numbers)), extents)

    return method


def _negative(size: Any) -> Any:
    return np.where(size == 0, _FAR, -size) if isinstance(size, np.ndarray) else -size


class _OfTime:
    extents: dict[Any, Array]  # For each interpreter that sees time here, as in `Steps.extents`.

    __add__, __radd__ = _method(operator.add), _method(operator.add, True)
    __sub__, __rsub__ = _method(operator.sub), _method(operator.sub, True)
    __mul__, __rmul__ = _method(operator.mul), _method(operator.mul, True)
    __mod__, __rmod__ = _method(operator.mod), _method(operator.mod, True)
    __floordiv__, __rfloordiv__ = _method(operator.floordiv), _method(operator.floordiv, True)
    __truediv__, __rtruediv__ = _method(operator.truediv), _method(operator.truediv, True)
    __pow__ = _method(lambda a, b: np.float_power(a, b) if np.ndim(a) and np.any(b < 0) else a**b)
    __neg__, __abs__ = _method(_negative), _method(abs)

    def __float__(self) -> float:
        """Refuse to enter a result, which would then depend on the padding or on the chunks."""
        for follower in self.extents:
            follower.rule_out(
                "compute with the size of the time axis",
                "; np.mean leaves padding out, and int(size) is the size of the array itself",
            )
        return float(_unmarked(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "dd->?" not in ufunc.types:  # A comparison is harmless.
            for number in inputs:
                if isinstance(number, _OfTime):
                    float(number)
        return getattr(ufunc, method)(*map(_unmarked, inputs), **options)

    def __reduce__(self) -> Any:
        number = _unmarked(self)
        return type(number), (number,)


class Size(_OfTime, int):
    """The size of a time axis, or a whole number that follows from it."""


class Ratio(_OfTime, float):
    """Any other number that follows from the size of a time axis."""


def _unmarked(number: Any) -> Any:
    if isinstance(number, Ratio):
        return float.__float__(number)
    return int.__int__(number) if isinstance(number, Size) else number


class WatchedShape(tuple[int, ...]):
    """A shape that tells the followers of time when its `Size` is taken out of it."""

    __slots__ = ()

    def __getitem__(self, key: Any) -> Any:
        taken = super().__getitem__(key)
        for size in taken if isinstance(key, slice) else [taken]:
            for follower in getattr(size, "extents", ()):
                follower.sizes_read.add(int(size))
        return taken

    def __iter__(self) -> Iterator[int]:
        yield from self[:]


def sized(number: float, extents: dict[Any, Array]) -> Any:
    """Return `number`, marked with the `extents` that it stands for."""
    marked = Size(number) if isinstance(number, int) else Ratio(number)
    marked.extents = extents
    return marked


def extents_of(number: Any, follower: object) -> Any:
    """Return what `number` stands for in the eyes of `follower`: an array, or the number itself."""
    return getattr(number, "extents", {}).get(follower, _unmarked(number))


def is_same(a: Any, b: Any) -> bool:
    """Tell whether two whole numbers are equal for each record, and not only for the array."""
    followers = {f for number in (a, b) for f in getattr(number, "extents", ())}
    return a == b and all(np.all(extents_of(a, f) == extents_of(b, f)) for f in followers)


def check_fixed(*options: Any) -> None:
    """Refuse options, or sequences of them, that follow from the size of a time axis."""
    for option in options:
        if isinstance(option, (tuple, list)):
            check_fixed(*option)
        elif isinstance(option, _OfTime):
            float(option)


def selected(item: slice, extents: Array, follower: object) -> list[range]:
    """Return the steps that a slice of time takes, from each of `extents`."""
    columns = [
        np.broadcast_to(extents_of(bound, follower), len(extents)).tolist()
        for bound in (item.start, item.stop, item.step)
    ]
    rows = zip(extents.tolist(), *columns, strict=True)
    return [range(*slice(*bounds).indices(size)) for size, *bounds in rows]
