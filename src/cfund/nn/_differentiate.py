"""The gradient of a function that returns one number."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cfund.nn._box import Box
from cfund.nn._module import Module
from cfund.nn._trace import trace


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[float, Any]]:
    """Return a function that gives the value of `function`, and its gradient by argument one."""

    def evaluate(x: Any, *others: Any) -> tuple[float, Any]:
        def forward(x: Any) -> Box:
            value = function(x, *others)
            if not isinstance(value, Box) or value.shape:
                raise TypeError("the function must compute one number from its first argument")
            return value

        module = Module()
        module.forward = forward
        traced = trace(module, (x,), {}, record=True)
        return float(traced.output), traced.backward(np.ones(()))[0]

    return evaluate
