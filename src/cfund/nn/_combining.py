"""Joining the branches of a model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._core.tracer import apply, operand
from cfund._ops import joining
from cfund._ops.activations import Activate
from cfund._ops.elementwise import elementwise
from cfund.nn._layers.base import Layer
from cfund.nn._module import Module


def concat(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays along an existing axis, as `numpy.concatenate` does.

    Parameters
    ----------
    arrays : sequence of arrays
        Their shapes must agree on every other axis.
    axis : int

    Examples
    --------
    >>> from cfund import nn
    >>> nn.concat([np.ones((2, 3)), np.ones((2, 1))], axis=1).shape
    (2, 4)
    """
    return joining.concatenate(arrays, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis, as `numpy.stack` does.

    Parameters
    ----------
    arrays : sequence of arrays
        They must have the same shape.
    axis : int

    Examples
    --------
    >>> from cfund import nn
    >>> nn.stack([np.ones(3), np.zeros(3)], axis=1).shape
    (3, 2)
    """
    return joining.stack(arrays, axis)


def add(a: Any, b: Any, activation: Module | None = None) -> Any:
    """Return ``activation(a + b)``, inside a custom `forward` or outside one.

    Arrays of one shape take one pass on all threads, where ``+`` and then the layer take two, the
    first on one thread. The result is the same.

    Examples
    --------
    >>> from cfund import nn
    >>> add(np.array([1.0, 2.0]), np.array([-3.0, 3.0]), nn.ReLU())
    array([0., 5.])
    """
    if not (activation is None or isinstance(activation, Module)):
        raise TypeError(f"activation must be a layer, such as nn.ReLU(), got {activation!r}")
    a, b = operand(a, "a"), operand(b, "b")
    if a.shape != b.shape:
        pairs = zip(a.shape[::-1], b.shape[::-1], strict=False)
        if not all(1 in sizes or sizes[0] == sizes[1] for sizes in pairs):
            raise ValueError(
                f"a and b must have shapes that broadcast, got {a.shape} and {b.shape}"
            )
    op = (
        activation._bound().op
        if isinstance(activation, Layer) and activation._is_single_op
        else None
    )
    if type(op) is Activate:
        return apply(op.after_sum, a, b)
    total = elementwise(np.add, a, b)
    return total if activation is None else activation(total)
