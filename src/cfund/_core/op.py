"""What an operation is: its options, its arithmetic, its gradient and the role of each axis."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from operator import is_not
from typing import Any, ClassVar, Self, TypeAlias, TypeVar, dataclass_transform

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Axes, Window
from cfund._native import retain, seal

Needs: TypeAlias = Sequence[bool]  # For each operand, whether its gradient is wanted.
Gradients: TypeAlias = Sequence[Any]  # One for each leading operand; None stands for zeros.

_Made = TypeVar("_Made")


@dataclass_transform(frozen_default=True, eq_default=False)
class Op:
    """An operation, with its options as annotated fields. Arrays come as operands, to `run`.

    It is built as a frozen dataclass is; real ones would double the time of an import.
    """

    fields: ClassVar[tuple[str, ...]] = ()
    differentiable: ClassVar[bool] = True  # If not, the output is a constant.
    is_view: ClassVar[bool] = False  # Whether the output may share the first operand's memory.
    is_check: ClassVar[bool] = False  # Whether it must run even if nothing uses its output.
    is_random: ClassVar[bool] = False  # Whether it may differ from call to call by itself.
    for_sequences: ClassVar[bool] = False  # Whether an axis that it slides along must be time.
    may_blur_axes: ClassVar[bool] = False  # Whether `axes` is a guess among those of size 1.

    def __init_subclass__(cls) -> None:
        own = inspect.get_annotations(cls)
        cls.fields += tuple(name for name, kind in own.items() if "ClassVar" not in str(kind))

    def __init__(self, *values: Any, **named: Any) -> None:
        self.__dict__.update(zip(self.fields, values), **named)  # noqa: B905

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def replace(self, **changes: Any) -> Self:
        """Return this operation with other options."""
        return type(self)(**{name: getattr(self, name) for name in self.fields} | changes)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.fields)
        return f"{type(self).__name__}({options})"

    # ---- What every operation defines ----

    def run(self, *operands: Any, **_: Any) -> Any:
        """Return the output, or a tuple of them. Operands have any strides, and stay unchanged."""
        raise NotImplementedError

    def record(self, needs: Needs, *operands: Any, **_: Any) -> tuple[Any, Any]:
        """Return the sealed output, and what `vjp` needs: by default, the output and the operands.

        An operand may be overwritten before `vjp` runs, so one that is kept goes through `retain`.
        """
        y = seal(self.run(*operands))
        return y, (y, *map(kept, operands))

    def vjp(self, dy: Any, saved: Any, needs: Needs) -> Gradients:
        """Return the operands' gradients. It may run more than once, and leaves `dy` unchanged.

        `dy` has the output's shape and dtype. Several outputs give a list, with None for zeros.
        """
        raise NotImplementedError

    def axes(self, *shapes: Any, **_: Any) -> Axes:
        """Return the role of each axis of each leading operand. Other operands have no time."""
        raise NotImplementedError

    # ---- What some do ----

    def window(self, axis: int, *shapes: Any, **_: Any) -> Window:
        """Describe an axis whose role is `WINDOWED`."""
        raise NotImplementedError

    def bind(self, *constants: Any, **_: Any) -> Callable[[Array], Any]:
        """Return `run` as a function of its first operand, with what the others allow done now."""
        return (lambda x: self.run(x, *constants)) if constants else self.run

    def shares_memory(self) -> bool | None:
        """Tell whether the output of a view does share it. None says that the layout decides."""
        return True

    def written_back(self, x: Any, y: Any) -> Any:
        """Return `x` as it is once its view, the output, has been overwritten with `y`."""
        raise ValueError("assignment destination is read-only")

    def in_training(self, draw_key: Callable[[], int]) -> Op:
        """Return the operation that takes this one's place in training."""
        return self

    def is_singular(self) -> bool:
        """Tell whether it can turn finite padding into NaN or infinity."""
        return False


def kept(operand: Any) -> Any:
    """Return an operand in a form that nobody can change."""
    return retain(operand) if isinstance(operand, np.ndarray) else operand


class Memo:
    """Holds what was last made of some sealed arrays, such as packed weights.

    It compares the arrays themselves at each use, so it cannot go stale, in any thread.
    """

    __slots__ = ("_entry",)

    def __init__(self) -> None:
        self._entry: tuple[tuple[Array | None, ...], Any] | None = None

    def get(self, make: Callable[..., _Made], arrays: tuple[Array | None, ...]) -> _Made:
        """Return ``make(*arrays)``."""
        entry = self._entry
        if entry is None or (arrays is not entry[0] and any(map(is_not, arrays, entry[0]))):
            entry = self._entry = arrays, make(*arrays)
        return entry[1]
