"""The gradient of a function that returns one number."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.tracer import Tracer
from cfund.nn._module import Module
from cfund.nn._trace import trace


class _Function(Module):
    def __init__(self, function: Callable[..., Any], model: Module | None) -> None:
        self._function, self.model = function, model

    def forward(self, *x: Any, args: Any, kwargs: Any) -> Any:
        value = self._function(*x or [self.model], *args, **kwargs)
        if isinstance(value, (tuple, list, dict)) or value is None or np.size(value) != 1:
            got = f"shape {value.shape}" if hasattr(value, "shape") else type(value).__name__
            raise TypeError(f"the function must return one number, got {got}")
        if type(value) in (int, float):  # As where a loss has nothing to count.
            return np.asarray(float(value))
        if type(value) is not Tracer or not value.interpreter.would_lose(value, True):
            raise TypeError(
                "the function's result has no gradient: it must be computed from the floats of its "
                "first argument, and not from comparisons or an argmax alone"
            )
        return value


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[float, Any]]:
    """Return a function that gives the value of `function` and its gradient.

    Parameters
    ----------
    function : callable
        Computes one number with NumPy, `nn.functional` and modules.

    Returns
    -------
    callable
        It takes the arguments of `function`, and returns a float and the gradient with respect to
        the first of them. That may be an array, or tuples and dicts of arrays, and the gradient is
        nested likewise. For a module, which then runs as in training, the gradient is a dict as
        optimizers take it.

    Examples
    --------
    >>> value_and_grad(lambda x, power: np.sum(x**power))(np.array([1.0, 2.0]), 3)
    (9.0, array([ 3., 12.]))
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    def evaluate(x: Any, /, *args: Any, **kwargs: Any) -> tuple[float, Any]:
        if not isinstance(x, Module):
            return differentiate(function, x, args, kwargs, {})[:2]
        whole, options = _Function(function, x), {"args": args, "kwargs": kwargs}
        value, backward, _ = trace(whole, (), options, record=True, training=True, borrowed={})
        _, grads = backward(np.ones_like(value))
        return float(value.item()), {k.removeprefix("model."): g for k, g in grads.items()}

    return evaluate


def differentiate(
    function: Callable[..., Any], x: Any, args: Any, kwargs: Any, parameters: Mapping[str, Array]
) -> tuple[float, Any, dict[str, Array]]:
    """Return ``function(x, *args, **kwargs)``, `dx`, and the gradients of `parameters` it uses."""
    whole, options = _Function(function, None), {"args": args, "kwargs": kwargs}
    value, backward, _ = trace(whole, (_as_floats(x),), options, record=True, borrowed=parameters)
    return float(value.item()), *backward(np.ones_like(value))


def _as_floats(x: Any) -> Any:
    """Return Python's floats as arrays, and a list of arrays as several of them."""
    if isinstance(x, dict):
        return {key: _as_floats(item) for key, item in x.items()}
    if isinstance(x, tuple) or (isinstance(x, list) and any(hasattr(a, "shape") for a in x)):
        return getattr(x, "_make", tuple)(map(_as_floats, x))
    return np.asarray(x) if isinstance(x, (float, np.floating)) else x
