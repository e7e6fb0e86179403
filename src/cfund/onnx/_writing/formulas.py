"""Finding how a number follows from the sizes of arrays, given its values in many traces.

A formula has at most four small constants, which a few traces settle. The rest must confirm it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from cfund.onnx._writing.varying import Varies, Varying

# A number, a size, or an ONNX operator with its operands. Div rounds down, as // does.
Formula: TypeAlias = Any

_LARGEST_DIVISOR = 4096
_LARGEST = 2**50  # Of a number, such that its product with a divisor fits 64 bits.
_SIZES_TO_COMBINE = 8  # The first ones.


def _terms(sizes: Sequence[Varying]) -> Iterator[tuple[Formula, Varying]]:
    """Yield each size, and then what pairs and triples of them give, with their values."""
    yield from zip(sizes, sizes, strict=True)
    few = sizes[:_SIZES_TO_COMBINE]
    for a, b in itertools.combinations_with_replacement(few, 2):
        yield from [(("Mul", a, b), a * b), (("Sub", a, b), a - b), (("Add", a, b), a + b)]
    for a, b, c in itertools.combinations(few, 3):
        yield ("Mul", ("Mul", a, b), c), a * b * c


def _line(a: int, term: Formula, b: int) -> Formula:
    scaled = term if a == 1 else ("Mul", term, a)
    return ("Add", scaled, b) if b else scaled


def _linear(y: Any, term: Formula, x: Any) -> Formula:
    """Try ``a * x + b``."""
    a = int(y[x.argmax()] - y[x.argmin()]) // int(np.ptp(x))
    return None if np.ptp(y - a * x) else _line(a, term, int(y[0] - a * x[0]))


def _quotient(y: Any, term: Formula, x: Any) -> Formula:
    """Try ``(a * x + b) // c * k``, where the values must leave only one choice of `b`."""
    k = math.gcd(*y.tolist())
    y, c = y // k, np.arange(2, _LARGEST_DIVISOR + 1)[:, None]
    a = np.rint(c * ((y[x.argmax()] - y[x.argmin()]) / np.ptp(x))).astype(np.int64)
    least = c * y - a * x  # In each trace, b lies from this to c - 1 more.
    b = least.max(1, keepdims=True)
    # A model that runs only at multiples of c leaves no remainder to be wrong about.
    divides = (np.ptp(least, axis=1, keepdims=True) == 0) & (x % c == 0).all(1, keepdims=True)
    fits = (b == least.min(1, keepdims=True) + c - 1) | divides
    for i in np.flatnonzero(fits & ((abs(a) == 1) | (c <= 16)))[:1]:
        return _line(k, ("Div", _line(a[i].item(), term, b[i].item()), c[i].item()), 0)
    return None


def _remainder(y: Any, term: Formula, x: Any) -> Formula:
    """Try ``(±x + b) % m + k``, of which the values must show both ends."""
    k, m = int(y.min()), int(np.ptp(y)) + 1
    for a in (1, -1):
        b = int(y[0] - k - a * x[0]) % m
        if np.array_equal((a * x + b) % m + k, y) and np.ptp(x) > 2 * m:
            return _line(1, ("Mod", _line(a, term, b), m), k)
    return None


def whole_number(number: Varying, sizes: Sequence[Varying], limit: float = _LARGEST) -> Formula:
    """Return the simplest formula for an integer, in the first of `sizes` that will do.

    Values from `limit` up may have been rounded, and do not count.
    """
    if number in sizes:
        return number
    is_exact = np.array([abs(value) < limit for value in number.values])

    def exact(x: Varying) -> Any:
        return np.array(x.values, np.float64)[is_exact].clip(-_LARGEST, _LARGEST).astype(np.int64)

    y, terms = exact(number), [(term, exact(x)) for term, x in _terms(sizes) if type(x) is Varying]
    for kind, (term, x) in itertools.product((_linear, _quotient, _remainder), terms):
        if len(set(y)) > 1 and np.ptp(x) and (formula := kind(y, term, x)) is not None:
            return formula
    raise Varies("uses a number that follows from the size by no simple formula")


def real_number(number: Varying, sizes: Sequence[Varying], eps: float) -> tuple[Formula, Any, Any]:
    """Return an integer's formula, a power of it and a factor that give `number`, within `eps`."""
    y = np.array(number.values, np.float64)
    for (term, x), power in itertools.product(_terms(sizes), (1, -1, 0.5, -0.5)):
        if type(x) is Varying and min(x.values) > 0:
            factors = y / np.array(x.values, np.float64) ** power
            if np.allclose(factors, factors[0], rtol=4 * eps, atol=0):
                return term, power, factors[0]
    if np.isfinite(y).all() and np.array_equal(y, np.rint(y)):
        return whole_number(number, sizes, min(1 / eps, _LARGEST)), 1, 1
    raise Varies("uses a number that follows from the size by no simple formula")
