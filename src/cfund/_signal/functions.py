"""The public functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from cfund._checks import Array
from cfund._native import shortcut
from cfund._signal.arguments import run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Mode = Literal["full", "same", "valid"]
Method = Literal["auto", "direct", "fft"]
Boundary = Literal["zeros", "reflect", "symmetric", "edge", "wrap"]


def convolve(
    a: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    axes: int | Sequence[int] | None = None,
    boundary: Boundary = "zeros",
    spacing: float | Sequence[float] | None = None,
) -> Array:
    """Convolve two arrays of any rank, as ``scipy.signal.convolve`` does.

    The full result is ``y[i] = Σ_t a[i - t] · kernel[t]``. Whichever method runs, a NaN or an
    infinity reaches only the outputs that it is a term of, integers are exact, and non-negative
    input gives non-negative output.

    Parameters
    ----------
    a, kernel : array_like
        Real, complex, integer or boolean, with the same number of axes unless `axes` is given.
    mode : {"full", "same", "valid"}
        Every overlap; the centre of that, with the shape of `a`; or only complete overlaps.
    method : {"auto", "direct", "fft"}
        ``"auto"`` takes whichever a cost model expects to be quicker.
    axes : int or sequence of int, optional
        The axes of `a` to convolve along; all by default. `kernel` has either just these axes, in
        this order, or all the axes of `a`, and then the others broadcast.
    boundary : {"zeros", "reflect", "symmetric", "edge", "wrap"}
        What lies beyond the ends of `a`, by the names of ``numpy.pad``.
    spacing : float or sequence of float, optional
        The grid's step along each convolved axis. It turns the sum into the integral.

    Returns
    -------
    numpy.ndarray
        int64 for two integer or boolean arrays without `spacing`. Otherwise float32, float64 or
        their complex type, by NumPy's promotion, with integers counted as float64.

    Raises
    ------
    OverflowError
        If an integer result does not fit in int64.

    See Also
    --------
    correlate : The same without mirroring the kernel.

    Examples
    --------
    >>> import cfund
    >>> cfund.convolve([1, 2, 3], [1, 1])
    array([1, 3, 5, 3])
    >>> cfund.convolve([[0, 3, 6], [9, 9, 9]], [1, 1, 1], "same", axes=1, boundary="edge")
    array([[ 3,  9, 15],
           [27, 27, 27]])
    """
    if spacing is None:
        y = shortcut(a, kernel, mode, method, axes, boundary, None, True)
        if y is not None:
            return y
    return run(a, kernel, mode, method, axes, boundary, spacing, None, True)


def correlate(
    a: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    axes: int | Sequence[int] | None = None,
    boundary: Boundary = "zeros",
    spacing: float | Sequence[float] | None = None,
    max_lag: int | Sequence[int] | None = None,
) -> Array:
    """Cross-correlate two arrays of any rank, as ``scipy.signal.correlate`` does.

    The value at a lag is ``Σ_t a[t + lag] · conj(kernel[t])``. Along an axis with ``k`` taps, the
    full result starts at lag ``1 - k``.

    Parameters
    ----------
    a, kernel, mode, method, axes, boundary, spacing
        As in :func:`convolve`.
    max_lag : int or sequence of int, optional
        Compute only the ``2 * max_lag + 1`` lags from ``-max_lag`` to ``max_lag``, along each
        correlated axis. `mode` must be ``"full"``.

    Returns
    -------
    numpy.ndarray
        With the dtype that :func:`convolve` gives.

    Examples
    --------
    >>> import cfund
    >>> cfund.correlate([0, 0, 1, 2, 0], [1, 2, 0, 0, 0], max_lag=3)  # a is 2 samples late
    array([0, 0, 0, 0, 2, 5, 2])
    """
    if spacing is None:
        y = shortcut(a, kernel, mode, method, axes, boundary, max_lag, False)
        if y is not None:
            return y
    return run(a, kernel, mode, method, axes, boundary, spacing, max_lag, False)
