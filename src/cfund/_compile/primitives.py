"""Operations that only a compiled graph holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from cfund._checks import Array
from cfund._compile.forms import Form, form_of, forms
from cfund._compile.graph import Var
from cfund._core.axes import Shape
from cfund._core.op import Needs, Op
from cfund._core.tape import Patch
from cfund._native import dropout

OPAQUE: Form = (), np.dtype(object)  # Of what only the operation that saved it can read.


class Key(int):
    """The key of a random mask, and the input that takes its place in later calls."""

    var: Var


class Drop(Op):
    """Dropout of ``x, key``."""

    p: float

    def run(self, x: Array, key: Array) -> Array:
        return dropout(x, self.p, int(key[0]))


class Compare(Op):
    """One of NumPy's comparisons, as 0 or 1 in `dtype`."""

    differentiable: ClassVar[bool] = False
    function: Callable[..., Any]
    dtype: np.dtype[Any]

    def run(self, a: Any, b: Any) -> Array:
        return np.asarray(self.function(a, b), self.dtype)


class Extreme(Op):
    """Passes `top` on, of ``top, x``. The cells of `x` that equal it share its gradient."""

    over: tuple[int, ...]

    def run(self, top: Array, x: Array) -> Array:
        return top


class Backward(Op):
    """The kernel for the gradient `of` an operation. It gives a tuple, of these `forms`."""

    of: Op
    forms: list[Form]


class PooledNorm(Op):
    """A BatchNorm `of` the same operands, and then the maximum of each whole window."""

    of: Op
    window_shape: Shape


class Renormalize(Op):
    """The output `of` a BatchNorm once more, from ``x, weight, bias`` and what it measured."""

    of: Op


class Recorded(Op):
    """An operation with no kernel for its gradient. What it saves is one more output."""

    op: Op
    needs: Needs

    def run(self, *operands: Any) -> tuple[Any, ...]:
        y, saved = self.op.record(self.needs, *operands)
        return (*y, saved) if type(y) is tuple else (y, saved)


class Pullback(Op):
    """The wanted gradients of a `Recorded` operation, from ``saved, *dy``."""

    of: Recorded
    forms: list[Form]

    def run(self, saved: Any, *dy: Any) -> tuple[Any, ...]:
        op, needs = self.of.op, self.of.needs
        with np.errstate(all="ignore"):  # An optimizer refuses a gradient that is not finite.
            parts = [
                *op.vjp(list(dy) if len(dy) > 1 else dy[0], saved, needs),
                *[None] * len(needs),
            ]
            return tuple(_dense(part) for part, need in zip(parts, needs, strict=False) if need)


def _dense(part: Any) -> Any:
    return part.added_to(None, True) if type(part) is Patch else 0 if part is None else part


@form_of(PooledNorm)
def _pooled_norm(op: PooledNorm, x: Var, *others: Any) -> Form | list[Form]:
    sizes = [size // cells for size, cells in zip(x.shape[2:], op.window_shape, strict=True)]
    y, found = ((*x.shape[:2], *sizes), x.dtype), forms(op.of, [x, *others])
    return [y, *found[1:]] if type(found) is list else y


form_of(Drop, Extreme)(lambda op, x, other: (x.shape, x.dtype))
form_of(Backward, Pullback)(lambda op, *operands: op.forms)
form_of(Compare)(
    lambda op, *pair: (np.broadcast_shapes(*[x.shape for x in pair if type(x) is Var]), op.dtype)
)
