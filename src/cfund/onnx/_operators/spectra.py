"""Fourier transforms, as products with waves. A last axis of two holds a complex number."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from cfund._checks import Array
from cfund._conv_functions import conv
from cfund._core.tracer import Value
from cfund.onnx._limits import check_size
from cfund.onnx._operators.table import Flag, Number, Seen, operator

_LONGEST_PRODUCT = 128  # A longer transform is made of shorter ones.


def _waves(bins: int, steps: int, period: int) -> Array:
    check_size((bins, steps, 4))
    return np.exp(-2j * np.pi * (np.outer(range(bins), range(steps)) % period) / period)


def _as_matrices(factors: Array, dtype: np.dtype[np.floating]) -> Array:
    """Return for each complex factor the 2 x 2 matrix that multiplies a pair from the right."""
    products = np.stack([factors, 1j * factors], -1)
    return np.stack([products.real, products.imag], -1).astype(dtype)


@operator("STFT")
def short_time_fourier(
    x: Value, step: Number, window: Seen = None, length: Number = None, *, onesided: Flag = 1
) -> Value:
    length = length or len(window)
    bins = length // 2 + 1 if onesided else length
    waves = _waves(bins, length, length) * (1 if window is None else window)
    x = x if x.ndim == 3 else x[..., None]
    weight = _as_matrices(waves, x.dtype).transpose(0, 3, 2, 1)[:, :, : x.shape[-1]]
    y = conv(x.mT, weight.reshape(2 * bins, -1, length), stride=step).mT
    return y.reshape(*y.shape[:2], bins, 2)


def _transformed(x: Value) -> Value:
    """Transform (..., n, 2). With n = rows * columns, go down the columns and then along rows."""
    *batch, n, _ = x.shape
    columns = max(k for k in range(1, math.isqrt(n) + 1) if n % k == 0)
    if n <= _LONGEST_PRODUCT or columns == 1:
        matrix = _as_matrices(_waves(n, n, n), x.dtype).swapaxes(1, 2).reshape(2 * n, 2 * n)
        return (x.reshape(*batch, 2 * n) @ matrix).reshape(x.shape)
    y = _transformed(x.reshape(*batch, n // columns, columns, 2).swapaxes(-3, -2))
    turns = _as_matrices(_waves(columns, n // columns, n), x.dtype)
    y = y[..., :1] * turns[..., 0, :] + y[..., 1:] * turns[..., 1, :]
    return _transformed(y.swapaxes(-3, -2)).swapaxes(-3, -2).reshape(x.shape)


@operator("DFT", since=20)
def fourier(
    x: Value, length: Number = None, axis: Number = None, *, inverse: Flag = 0, onesided: Flag = 0
) -> Value:
    """With `inverse`, it is the input that is one-sided, and the output is real."""
    axis = normalize_axis_index(-2 if axis is None else axis, x.ndim)
    x, is_half = np.moveaxis(x, axis, -2), inverse and onesided
    n = length or (2 * (x.shape[-2] - 1) if is_half else x.shape[-2])
    check_size((*x.shape[:-2], n, 2))
    x = x[..., : n // 2 + 1 if is_half else n, :]
    x = np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, n - x.shape[-2]), (0, 2 - x.shape[-1])])
    if inverse:  # Swapping the two parts turns the waves the other way.
        copies = np.where(2 * np.arange(n) % n, 2, 1)[:, None] if is_half else np.ones(1)
        y = _transformed(x[..., ::-1] * (copies / n).astype(x.dtype))[..., ::-1]
        y = y[..., :1] if is_half else y
    else:
        y = _transformed(x)[..., : n // 2 + 1 if onesided else n, :]
    return np.moveaxis(y, -2, axis)


@operator("DFT", passes_on=fourier)
def older_fourier(x: Value, length: Number = None, *, axis: int = 1, **options: Flag) -> Value:
    return fourier(x, length, axis, **options)
