"""What an operation does to each axis of its operands. Padding and streaming follow from this.

The plainest role is an int: the axis is kept, each of its cells apart, as that axis of the output.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Along(enum.Enum):
    """Ways of working along an axis, which stays in its place."""

    WINDOWED = enum.auto()  # Outputs come from neighbouring cells: see `Window`.
    JOINED = enum.auto()  # The operands follow each other along it.
    MEASURED = enum.auto()  # Cells are treated apart, but for statistics. Operand 1 takes lengths.
    STEPWISE = enum.auto()  # A user's code, which treats steps apart. The output shows the rest.
    UNKNOWN = enum.auto()  # A user's code, which treats records apart.


WINDOWED, JOINED, MEASURED, STEPWISE, UNKNOWN = Along


class Mixed(NamedTuple):
    """The result depends on the axis's very size, as through a weight for each cell."""

    action: str = ""  # What an error calls it, if not the name of the layer.
    # The output's axis and its size, if this one is just merged with later axes, or split.
    regrouped: tuple[int, int] | None = None


MIXED = Mixed()


class Reduced(NamedTuple):
    """All cells of the axis are combined, and any that holds `neutral` adds nothing."""

    neutral: float
    to: int | None = None  # The output's axis, if each cell still has an output, as in softmax.
    average: bool = False  # Whether it divides by the number of cells.
    label: str = ""  # Tells apart the axes that one product sums over.


class Scanned(NamedTuple):
    """A state passes along the axis.

    The operands are ``x, lengths, *state, ...``, and the outputs ``y, *state, *more sequences``.
    """

    states: int
    keeps_steps: bool = True  # Whether `y` has this axis.
    causal: bool = True


class Indexed(NamedTuple):
    """Some cells of the axis are picked."""

    item: Any  # An int, a slice or an array.
    to: int | None  # The output's axis, if they lie along one.
    with_item: Callable[[Any], Any]  # Returns the operation with another item for this axis.


Role: TypeAlias = int | Along | Mixed | Reduced | Scanned | Indexed
Axes: TypeAlias = Sequence[Sequence[Role]]


class Sliding(NamedTuple):
    """Output i reads `span` cells from ``i * stride - before``; or input i `spreads` to those."""

    op: Any  # The operation without `before`.
    span: int
    stride: int = 1
    before: int = 0
    fill: float | None = 0  # Of the cells before the start. None repeats the first.
    spreads: bool = False


class Window(NamedTuple):
    """How an operation moves along a `WINDOWED` axis."""

    size: Callable[[Any], Any] | None  # The output's, for an array of sizes. None if it is fixed.
    passes_end: bool = True  # Whether an output can depend on what follows the last cell.
    neutral: float | None = None  # A value that can follow it and leave the outputs as they were,
    period: int = 1  # in any multiple of this many cells.
    sliding: Sliding | None = None  # None if it needs the whole axis at once.


def keeping(ndim: int, roles: dict[int, Role] | None = None) -> list[Role]:
    """Return the roles of axes that stay in their places, but for those with other `roles`."""
    kept: list[Role] = list(range(ndim))
    for axis, role in (roles or {}).items():
        if -ndim <= axis < ndim:  # Or else running the operation will explain.
            kept[axis] = role
    return kept


def dropping(ndim: int, axes: Collection[int], role: Role) -> list[Role]:
    """Return the roles where the output lacks `axes`, which have `role`."""
    places = iter(range(ndim))
    return [role if axis in axes else next(places) for axis in range(ndim)]


def broadcasting(*shapes: Shape) -> Axes:
    """Return the roles of operands that are matched from their last axes, cell by cell."""
    ndim = max(map(len, shapes))
    return [range(ndim - len(shape), ndim) for shape in shapes]
