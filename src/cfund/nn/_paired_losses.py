"""The losses of `nn.functional` that have no kernel, each returning its value and its gradient."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._checks import Array, as_array, compute_dtype
from cfund.nn import functional
from cfund.nn._differentiate import value_and_grad


def _paired(loss: Callable[..., Any]) -> Callable[..., tuple[Any, Array]]:
    def function(input: Any, *args: Any, **options: Any) -> tuple[Any, Array]:
        x = as_array(input, "input")
        x = x.astype(compute_dtype(input=x), copy=False)
        values = []

        def total(x: Any) -> Any:
            values.append(loss(x, *args, **options))
            return np.sum(values[0])

        value, gradient = value_and_grad(total)(x)
        return np.array(values[0]) if values[0].ndim else value, gradient

    function.__name__ = function.__qualname__ = loss.__name__
    function.__doc__ = f"Return `nn.functional.{loss.__name__}`, and its gradient by `input`."
    first, *others = inspect.signature(loss).parameters.values()
    shown = inspect.Signature([first.replace(name="input"), *others])
    function.__signature__ = shown  # type: ignore[attr-defined]  # For help and the reference.
    return function


l1_loss = _paired(functional.l1_loss)
huber_loss = _paired(functional.huber_loss)
nll_loss = _paired(functional.nll_loss)
gaussian_nll_loss = _paired(functional.gaussian_nll_loss)
ctc_loss = _paired(functional.ctc_loss)
