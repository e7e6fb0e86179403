"""Operations with chance in them. What was drawn is one of their options."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.op import Gradients, Needs, Op
from cfund._native import empty_like, seal
from cfund._ops.elementwise import Unary
from cfund._ops.floats import floats


class Dropout(Unary):
    """Zeroes the share `p` that `key` picks: elements, or channels of `rank` spatial axes.

    The key stands for the mask, so none is stored. Without a key, the input passes.
    """

    is_view: ClassVar[bool] = True
    is_random: ClassVar[bool] = True
    p: float
    rank: int = 0
    key: int | None = None

    def in_training(self, draw_key: Callable[[], int]) -> Op:
        return Dropout(self.p, self.rank, draw_key()) if self.p else self

    def run(self, x: Array) -> Array:
        x = floats(x)
        if self.rank and x.ndim - self.rank not in (1, 2):
            raise ValueError(
                f"x must be (N, C, *spatial) or (C, *spatial) with {self.rank} spatial axes, "
                f"got shape {x.shape}"
            )
        if self.key is None:
            return x
        if not self.rank:
            return _native.dropout(x, self.p, self.key)
        ones = np.ones(x.shape[: -self.rank] + (1,) * self.rank, x.dtype)
        return np.multiply(x, _native.dropout(ones, self.p, self.key), out=empty_like(x))

    def record(self, needs: Needs, x: Array) -> tuple[Array, None]:
        y = self.run(x)
        return y if y is x else seal(y), None

    def vjp(self, dy: Array, saved: None, needs: Needs) -> Gradients:
        return [self.run(dy)]

    def shares_memory(self) -> bool:
        return self.key is None

    def written_back(self, x: Any, y: Any) -> Any:
        return y


class Noise(Unary):
    """Of ``x, values``, the `values` that were drawn for `x`, and so share its time axis."""

    differentiable: ClassVar[bool] = False

    def run(self, x: Array, values: Array) -> Array:
        return values.copy()
