"""Checks that many tests share."""

import contextlib

import numpy as np
import pytest

import cfund
from cfund._native import FORWARD, plan_conv

TOLERANCE = {np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-12}


def assert_close(result, expected):
    """Within 2e-5 (float32) or 1e-12 (float64) of the largest expected value."""
    assert result.shape == expected.shape
    error, largest = np.abs(result - expected).max(initial=0), np.abs(expected).max(initial=0)
    assert error <= TOLERANCE[result.dtype] * largest, f"off by {error:.3g} in {largest:.3g}"


def channels_last(array):
    """The same values, with axis 1 varying fastest in memory."""
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(array, 1, -1)), -1, 1)


@contextlib.contextmanager
def threads(count):
    before = cfund.get_num_threads()
    cfund.set_num_threads(count)
    try:
        yield
    finally:
        cfund.set_num_threads(before)


def as_bfloat16(array):
    """Finite values, rounded to 8 significant bits with ties to even."""
    fraction, exponent = np.frexp(array)
    return np.ldexp(np.rint(fraction * 256), exponent - 8).astype(array.dtype)


def _wide_algorithm():
    shape = (512, 256)
    return plan_conv(FORWARD, np.float32, shape, shape, True, True, bfloat16=True).algorithm


needs_bfloat16 = pytest.mark.skipif(
    _wide_algorithm() != "bfloat16", reason="this CPU multiplies no faster in bfloat16"
)
