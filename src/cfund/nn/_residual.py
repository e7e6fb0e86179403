"""The sum that closes a residual connection."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund import _layers
from cfund._checks import FLOAT32, FLOAT64, as_array
from cfund.nn._box import Box
from cfund.nn._layers.activations import Activation
from cfund.nn._module import Module
from cfund.nn._run import current_run


def add(a: Any, b: Any, activation: Module | None = None) -> Any:
    """Return ``activation(a + b)``, inside a custom `forward` or outside one.

    At inference, arrays of one shape take one pass on all threads, where ``+`` and then the layer
    take two, the first on one thread. The result is the same.

    Examples
    --------
    >>> from cfund import nn
    >>> add(np.array([1.0, 2.0]), np.array([-3.0, 3.0]), nn.ReLU())
    array([0., 5.])
    """
    if not (activation is None or isinstance(activation, Module)):
        raise TypeError(f"activation must be a layer, such as nn.ReLU(), got {activation!r}")
    a = a if isinstance(a, Box) else as_array(a, "a")
    b = b if isinstance(b, Box) else as_array(b, "b")
    if current_run() is None and _fit_the_kernel(a, b):
        if isinstance(activation, Activation) and activation._plain and activation._activation():
            return _layers.add(a, b, activation._activation())
        total = _layers.add(a, b)
    elif all(
        1 in sizes or sizes[0] == sizes[1]
        for sizes in zip(a.shape[::-1], b.shape[::-1], strict=False)
    ):
        total = a + b
    else:
        raise ValueError(f"a and b must have shapes that broadcast, got {a.shape} and {b.shape}")
    return total if activation is None else activation(total)


def _fit_the_kernel(a: Any, b: Any) -> bool:
    return (
        type(a) is type(b) is np.ndarray
        and (a.shape, a.dtype) == (b.shape, b.dtype)
        and a.dtype in (FLOAT32, FLOAT64)
        and a.flags.aligned
        and b.flags.aligned
    )
