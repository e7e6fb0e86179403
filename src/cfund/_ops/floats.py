"""The input of a kernel: aligned floats of the precision that it computes in."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._checks import FLOAT32, FLOAT64, Array, as_array, as_dtype, compute_dtype
from cfund._core.tracer import Tracer


def floats(x: Any, wanted: np.dtype[Any] | None = None, name: str = "x") -> Array:
    """Return `x` in the `wanted` dtype, or in its own precision. Integers are refused."""
    array = x if type(x) is np.ndarray else as_array(x, name)
    dtype = array.dtype
    if wanted is None and (dtype is FLOAT32 or dtype is FLOAT64):
        wanted = dtype
    if dtype is wanted and array.flags.aligned:
        return array
    if dtype.kind != "f":
        raise TypeError(
            f"{name} must hold floats, got dtype {dtype}; scale it and convert it, "
            f"as in {name}.astype(np.float32) / 255"
        )
    return as_dtype(array, compute_dtype(x=array) if wanted is None else wanted)


def suits_kernels(x: Array) -> bool:
    """Tell whether a kernel can read `x` as it is."""
    return x.dtype in (FLOAT32, FLOAT64) and x.flags.aligned


def in_dtype(x: Any, dtype: np.dtype[Any]) -> Any:
    """Return an array or a tracer in `dtype`, and aligned."""
    return as_dtype(x, dtype) if type(x) is np.ndarray else x.astype(dtype, copy=False)


def float_operand(x: Any, dtype: np.dtype[Any] | None = None, name: str = "input") -> Any:
    """Do `floats` for an array or a tracer."""
    if type(x) is not Tracer:
        return floats(x, dtype, name)
    return in_dtype(x, floats(np.empty(0, x.dtype), dtype, name).dtype)
