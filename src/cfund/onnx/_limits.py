"""Refusing an array that a few numbers in a file ask for, before it takes all the memory."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cfund._compile.forms import zeros
from cfund._compile.graph import Var
from cfund._compile.recorder import Recorder
from cfund._compile.sources import Sources
from cfund._core.op import Op
from cfund._core.tracer import Tracer, Value
from cfund._core.trees import leaves

_MOST_CELLS = 2**31
_MOST_CONSTANT_CELLS = 2**28  # A plan keeps these, and no large input accounts for them.

_LIMIT = contextvars.ContextVar("limit", default=_MOST_CELLS)


class TooLarge(ValueError):
    """A file asks for an array that is over the limit."""


def check_size(shape: Sequence[int]) -> None:
    """Refuse a shape that is too large for the node at work."""
    if math.prod(sizes := tuple(map(int, shape))) > (limit := _LIMIT.get()):
        raise TooLarge(f"an array of shape {sizes} is over the limit of {limit:,} cells")


class _Rehearsal(Recorder):
    """Checks the shape that each operation would give."""

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        for part in leaves(y := super().apply(op, operands)):
            check_size(part.shape)
        return y


def _rehearse(compute: Callable[[Any], Any], inputs: Sequence[Any]) -> None:
    with _Rehearsal(Sources(), {}) as recorder:

        def stand_in(x: Any) -> Any:
            x = zeros(x.shape, x.dtype) if type(x) is Var else x
            return recorder.tracer(recorder.input(x)) if type(x) is np.ndarray else x

        try:
            compute(list(map(stand_in, inputs)))
        except TooLarge:
            raise
        except Exception:  # The call itself will say what else is wrong.
            return


def _innermost(x: Any) -> Any:
    """Return an array or a `Var`. An interpreter would note that its tracer's size was read."""
    while type(x) is Tracer:
        x = x.value
    return x


def limited(compute: Callable[[Any], list[Value]], inputs: list[Any], is_data: bool) -> list[Value]:
    """Return ``compute(inputs)``, the outputs of a node, unless one would be too large."""
    inner = list(map(_innermost, inputs))
    sizes = [getattr(x, "size", 0) for x in inner]
    token = _LIMIT.set(limit := max([_MOST_CELLS if is_data else _MOST_CONSTANT_CELLS, *sizes]))
    try:
        is_deferred = any(type(x) is Var and not x.is_static for x in inner)
        # Broadcasting, joining and multiplying give no more cells than this product.
        if not is_deferred and math.prod(n + 1 for n in sizes) > limit:
            _rehearse(compute, inner)
        outputs = compute(inputs)
        for y in outputs:  # A view, or a value of a plan, has taken no memory yet.
            check_size(getattr(_innermost(y), "shape", ()))
        return outputs
    finally:
        _LIMIT.reset(token)
