"""Argument checks, with errors that name the argument, what it got and what would fit."""

from __future__ import annotations

import contextlib
import math
import numbers
import operator
from collections.abc import Collection, Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Seed: TypeAlias = "int | np.random.Generator | None"

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_Option = TypeVar("_Option")


def listing(items: Iterable[object], limit: int = 12) -> str:
    """Return the first few of `items` for an error message."""
    shown = [repr(item) for item in islice(items, limit + 1)]
    return ", ".join(shown[:limit] + ["..."] * (len(shown) > limit))


def as_array(value: ArrayLike, name: str, kinds: str = "biuf") -> Array:
    """Return `value` as an array whose dtype is of one of NumPy's `kinds`."""
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, np.ndarray) and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled()")
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(
                f"{name} must be a rectangular array, so pad rows of unequal length: {error}"
            ) from None
    if array.dtype.kind not in kinds:
        wanted = "numbers" if "c" in kinds else "real numbers" if "f" in kinds else "integers"
        raise TypeError(f"{name} must hold {wanted}, got dtype {array.dtype}")
    return array


def compute_dtype(**arrays: Array) -> np.dtype[Any]:
    """Return float32 or float64, by NumPy's promotion with integers counted as float64."""
    for name, array in arrays.items():
        if array.itemsize > 8:
            raise TypeError(f"{name} has dtype {array.dtype}; convert it to float32 or float64")
    single = all(array.dtype.kind == "f" and array.itemsize <= 4 for array in arrays.values())
    return FLOAT32 if single else FLOAT64


def as_dtype(array: Array, dtype: np.dtype[Any]) -> Array:
    """Return `array` in `dtype`, aligned and in native byte order, copying only if it must."""
    return array if array.dtype == dtype and array.flags.aligned else array.astype(dtype)


def c_ordered(array: Array) -> Array:
    """Return `array` aligned and in C order, copying only if it must."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def float_dtype(dtype: DTypeLike, name: str = "dtype") -> np.dtype[Any]:
    """Return the dtype that an option names, which must be float32 or float64."""
    with contextlib.suppress(TypeError, ValueError):
        if dtype is not None and np.dtype(dtype) in (FLOAT32, FLOAT64):
            return FLOAT32 if np.dtype(dtype) == FLOAT32 else FLOAT64
    raise TypeError(f"{name} must be float32 or float64, got {dtype!r}")


def integer(value: Any, name: str, minimum: int = 1) -> int:
    """Return `value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    if value >= 2**62:
        raise ValueError(f"{name} must be below 2**62, got {value}")
    return operator.index(value)


def any_axis(value: Any, name: str) -> int:
    """Return an axis of an array that is yet to come. NumPy's have at most 64."""
    return integer(value, name, -64)


def axis_index(value: Any, name: str, ndim: int) -> int:
    """Return the place, from 0, of an axis that may count from the end."""
    if not -ndim <= integer(value, name, -(2**62)) < ndim:
        raise ValueError(f"{name} must name one of the array's {ndim} axes, got {value}")
    return int(value) % ndim


def real(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """Return `value` as a finite float from `low` to `high`, both included."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not (math.isfinite(number) and low <= number <= high):
        raise ValueError(f"{name} must be a finite number in [{low:g}, {high:g}], got {value}")
    return number


def flag(value: Any, name: str) -> bool:
    """Return `value` as a bool; text such as ``"false"`` would otherwise count as true."""
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def per_axis(value: Any, name: str, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """Return one int for each of `rank` axes, from an int or a sequence of them."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (tuple, list)):
        return (integer(value, name, minimum),) * rank
    if len(value) != rank:
        raise ValueError(f"{name} must be an integer or {rank} of them, got {value!r}")
    return tuple(integer(item, name, minimum) for item in value)


def one_of(value: _Option, name: str, options: Collection[_Option]) -> _Option:
    """Return `value`, which must be among `options`: strings, or None."""
    if not (value is None or isinstance(value, str)) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")
    return value


def generator(rng: Seed) -> np.random.Generator:
    """Return the generator that an ``rng=`` argument stands for."""
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"rng must be a non-negative seed or a numpy.random.Generator, got {rng!r}"
        ) from None
