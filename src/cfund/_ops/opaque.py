"""Operations whose arithmetic and gradient are somebody else's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Along, Axes, Mixed, Shape, dropping
from cfund._core.op import Gradients, Needs, Op
from cfund._native import seal


class Opaque(Op):
    """A user's function of arrays, with its hand-written gradient. It gives a tuple."""

    infer: Callable[..., tuple[Any, ...]]
    differentiate: Callable[..., tuple[tuple[Any, ...], Callable[..., Gradients]]] | None
    role: Along
    inputs: int  # The operands after so many are parameters.

    def run(self, *operands: Any) -> tuple[Any, ...]:
        if self.differentiate is None:
            return self.infer(*operands)
        return self.differentiate(*operands)[0]  # Training may differ from inference.

    def record(self, needs: Needs, *operands: Any) -> tuple[Any, Any]:
        assert self.differentiate is not None
        return self.differentiate(*operands)

    def vjp(self, dy: Any, saved: Any, needs: Needs) -> Gradients:
        return saved(dy, needs)  # type: ignore[no-any-return]

    def axes(self, *shapes: Shape) -> Axes:
        return [[self.role] * len(shape) for shape in shapes[: self.inputs]]


class Losses(Op):
    """The loss at each position of ``input, target``, from a function that gives both gradients.

    With a `class_axis`, that of `input` is summed over.
    """

    with_gradient: Callable[[Array, Array], tuple[Array, Array]]  # With respect to the input.
    target_gradient: Callable[[Array, Array, Array], Array]  # From input, target and the above.
    class_axis: int | None = None

    def run(self, x: Array, target: Array) -> Array:
        return np.asarray(self.with_gradient(x, target)[0])

    def record(self, needs: Needs, x: Array, target: Array) -> tuple[Array, Any]:
        losses, slopes = self.with_gradient(x, target)
        other = self.target_gradient(x, target, slopes) if needs[1] else None
        return seal(np.asarray(losses)), (slopes, other)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        dy = dy if self.class_axis is None else np.expand_dims(dy, self.class_axis)
        return [None if slopes is None else np.asarray(dy * slopes) for slopes in saved]

    def axes(self, shape: Shape, target: Shape) -> Axes:
        roles = dropping(len(shape), [self.class_axis], Mixed("take a loss over"))  # type: ignore[list-item]
        return [roles, roles if len(target) == len(shape) else range(len(target))]

    def is_singular(self) -> bool:
        return self.class_axis is None
