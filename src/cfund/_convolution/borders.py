"""Padding that repeats the input's own cells, and its gradient. A convolution pads with zeros."""

import functools
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._convolution.options import Pads, Shape
from cfund._native import Kernel, dense, get_num_threads, is_channels_last, plan_borders


def check(sizes: Shape, pads: Pads, mode: str) -> None:
    """Refuse more padding than the axes have cells for."""
    for size, widths in zip(sizes, pads, strict=True):
        widest = {"reflect": size - 1, "circular": size}.get(mode, size and max(widths))
        if max(widths) > max(widest, 0):
            raise ValueError(
                f"padding_mode={mode!r} can add at most {max(widest, 0)} cells to each end of an "
                f"axis of {size}, got padding {pads}"
            )


def pad(x: Array, pads: Pads, mode: str) -> Array:
    """Return the batch `x` with its spatial axes padded."""
    return _run(x, x.shape, pads, mode, False)


def fold(gradient: Array, sizes: Shape, pads: Pads, mode: str) -> Array:
    """Turn the gradient for a padded batch into that for the batch."""
    return _run(gradient, gradient.shape[:2] + sizes, pads, mode, True)


def _run(source: Array, shape: Shape, pads: Pads, mode: str, backward: bool) -> Array:
    last = is_channels_last(source)
    kernel = _plan(source.dtype, shape, last, pads, mode, backward, get_num_threads())
    result: Array = kernel(dense(source, last))
    return result


@functools.lru_cache(maxsize=256)
def _plan(
    dtype: np.dtype[Any], shape: Shape, last: bool, pads: Pads, mode: str, *others: Any
) -> Kernel:
    check(shape[2:], pads, mode)
    return plan_borders(dtype, shape, last, pads, mode, *others)
