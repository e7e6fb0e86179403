"""Layers that only rearrange an array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from cfund._checks import any_axis, axis_index, integer
from cfund._core.tracer import operand
from cfund.nn._module import Module, provided


class Identity(Module):
    """Return the input as it is: a stand-in for a layer that has been taken out."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @provided
    def forward(self, x: Any) -> Any:
        """Return `x`."""
        return operand(x)


class Flatten(Module):
    """Merge a run of axes into one, in C order.

    Parameters
    ----------
    start_dim, end_dim : int
        The first and last axis to merge. By default all but the batch.

    Examples
    --------
    >>> import numpy as np
    >>> Flatten()(np.ones((2, 3, 4))).shape
    (2, 12)
    """

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim = any_axis(start_dim, "start_dim")
        self.end_dim = any_axis(end_dim, "end_dim")

    @provided
    def forward(self, x: Any) -> Any:
        """Return `x` with the axes merged."""
        x = operand(x)
        start = axis_index(self.start_dim, "start_dim", x.ndim)
        end = axis_index(self.end_dim, "end_dim", x.ndim) + 1
        if start >= end:
            raise ValueError(f"start_dim must not come after end_dim, got {self!r} for {x.shape}")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:])

    def extra_repr(self) -> str:
        """Return the axes."""
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    """Split one axis into several.

    Parameters
    ----------
    dim : int
        The axis to split.
    unflattened_size : sequence of int
        The sizes of the new axes. One may be -1.

    Examples
    --------
    >>> import numpy as np
    >>> Unflatten(1, (3, -1))(np.ones((2, 12))).shape
    (2, 3, 4)
    """

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        self.dim = any_axis(dim, "dim")
        if not isinstance(unflattened_size, (tuple, list)):
            raise TypeError(f"unflattened_size must be a tuple of sizes, got {unflattened_size!r}")
        sizes = tuple(integer(size, "unflattened_size", -1) for size in unflattened_size)
        if not sizes or 0 in sizes or sizes.count(-1) > 1:
            raise ValueError(f"unflattened_size must be positive but for one -1, got {sizes}")
        self.unflattened_size = sizes

    @provided
    def forward(self, x: Any) -> Any:
        """Return `x` with the axis split."""
        x = operand(x)
        axis = axis_index(self.dim, "dim", x.ndim)
        rest = x.shape[axis] // abs(math.prod(self.unflattened_size))
        sizes = [rest if size == -1 else size for size in self.unflattened_size]
        if math.prod(sizes) != x.shape[axis]:
            raise ValueError(
                f"axis {self.dim} of x must split into {self.unflattened_size}, got shape {x.shape}"
            )
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def extra_repr(self) -> str:
        """Return the axis and the sizes."""
        return f"{self.dim}, {self.unflattened_size}"


class Transpose(Module):
    """Swap two axes, without a copy.

    Parameters
    ----------
    dim0, dim1 : int
        By default the last two, which turns the (N, C, T) of `Conv1d` into the (N, T, C) of a
        recurrent layer, and back.

    Examples
    --------
    >>> import numpy as np
    >>> Transpose(1, 2)(np.ones((2, 3, 4))).shape
    (2, 4, 3)
    """

    def __init__(self, dim0: int = -2, dim1: int = -1) -> None:
        self.dim0 = any_axis(dim0, "dim0")
        self.dim1 = any_axis(dim1, "dim1")

    @provided
    def forward(self, x: Any) -> Any:
        """Return a view of `x` with the axes swapped."""
        x = operand(x)
        try:
            return x.swapaxes(self.dim0, self.dim1)
        except (IndexError, OverflowError):
            raise ValueError(f"x must have both axes of {self!r}, got shape {x.shape}") from None

    def extra_repr(self) -> str:
        """Return the axes."""
        return f"{self.dim0}, {self.dim1}"
