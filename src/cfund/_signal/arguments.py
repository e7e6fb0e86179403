"""From the arguments of `convolve` and `correlate` to a job, and back to their result."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from cfund import _checks, _native
from cfund._checks import Array
from cfund._native import empty
from cfund._signal import floats, methods
from cfund._signal.job import Job, as_reals, converted, dense_copy

MODES = ("full", "same", "valid")
METHODS = ("auto", "direct", "fft")
# From this many elements, an allocation is tried before any work that leads up to it.
_HUGE = 1 << 28


def run(
    a: Any,
    kernel: Any,
    mode: str,
    method: str,
    axes: Any,
    boundary: str,
    spacing: Any,
    max_lag: Any,
    flip: bool,
) -> Array:
    """Convolve (with `flip`) or correlate."""
    _checks.one_of(mode, "mode", MODES)
    _checks.one_of(method, "method", METHODS)
    _checks.one_of(boundary, "boundary", tuple(_native.BOUNDARIES))
    a, kernel = _checks.as_array(a, "a", "biufc"), _checks.as_array(kernel, "kernel", "biufc")
    exact = a.dtype.kind in "biu" and kernel.dtype.kind in "biu" and spacing is None
    if not exact:
        precision = _checks.compute_dtype(a=a.real, kernel=kernel.real)
        a, kernel = _in_precision(a, precision), _in_precision(kernel, precision)
    given = kernel
    kernel, filtered = _with_rank_of(a, kernel, axes)
    cell = None if spacing is None else _cell(spacing, len(filtered))
    y = _native.shortcut(a, given, mode, method, axes, boundary, max_lag, flip)
    if y is not None:
        return _scaled(y, cell)

    starts, shape = _window(a.shape, kernel.shape, filtered, mode, max_lag)
    dtype = np.int64 if exact else np.promote_types(a.dtype, kernel.dtype)
    if 0 in shape:
        return empty(shape, dtype)
    for needed in (shape, a.shape, kernel.shape) if exact else (shape,):
        if math.prod(needed) >= _HUGE:
            empty(needed, np.float32)
    if a.ndim == 0:
        return run(
            a[None], kernel[None], "full", method, None, "zeros", 1 if cell else None, None, flip
        ).reshape(())

    mirror = tuple(slice(None, None, -1 if i in filtered else 1) for i in range(a.ndim))
    if not flip:
        kernel = kernel[mirror].conj()
    in_c_order = a.flags.c_contiguous
    # Convolution commutes, so the smaller array can be the one that slides.
    if mode == "valid" or boundary == "zeros":
        boundary = "zeros"
        if math.prod(kernel.shape[i] for i in filtered) > math.prod(a.shape[i] for i in filtered):
            a, kernel = kernel, a
    job, order = _job(a, kernel[mirror], filtered, starts, shape, boundary)

    with np.errstate(all="ignore"):
        y = methods.exact(job, method) if exact else floats.correlate(job, method)
    y = _scaled(y, cell).transpose(sorted(range(y.ndim), key=order.__getitem__))
    return dense_copy(y, y.dtype) if in_c_order and not y.flags.c_contiguous else y


def _scaled(y: Array, cell: float | None) -> Array:
    """Multiply `y` in place by the volume of a cell, which float32 may be unable to hold."""
    if cell is not None:
        reals = as_reals(y)
        with np.errstate(all="ignore"):
            reals *= cell if 1e-30 < cell < 1e30 else np.float64(cell)
    return y


def _in_precision(array: Array, precision: np.dtype[Any]) -> Array:
    is_complex = array.dtype.kind == "c"
    return converted(array, np.promote_types(precision, np.complex64) if is_complex else precision)


def _listed(value: Any, repeats: int) -> list[Any]:
    """Return the items of a sequence or an array, or else `value` so many times."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, (list, tuple, range)) else [value] * repeats


def _with_rank_of(a: Array, kernel: Array, axes: Any) -> tuple[Array, tuple[int, ...]]:
    """Return the kernel with the rank of `a`, and the axes to filter along."""
    if a.ndim > _native.MAX_RANK:
        raise ValueError(f"a has {a.ndim} axes; at most {_native.MAX_RANK} would fit")
    if axes is None:
        if kernel.ndim != a.ndim:
            raise ValueError(
                f"a has shape {a.shape} and kernel {kernel.shape}, but they need the same number "
                "of axes; to filter along some axes of a, name them in axes="
            )
        return kernel, tuple(range(a.ndim))

    filtered = tuple(_checks.axis_index(axis, "axes", a.ndim) for axis in _listed(axes, 1))
    if not 0 < len(filtered) == len(set(filtered)):
        raise ValueError(f"axes must be different axes of a, which has {a.ndim}; got {axes!r}")
    if kernel.ndim == a.ndim:
        return kernel, filtered
    if kernel.ndim != len(filtered):
        raise ValueError(
            f"kernel must have the {len(filtered)} axes that are filtered or the {a.ndim} of a, "
            f"got shape {kernel.shape}"
        )
    padded = kernel[(..., *(None,) * (a.ndim - kernel.ndim))]
    return np.moveaxis(padded, range(kernel.ndim), filtered), filtered


def _cell(spacing: Any, rank: int) -> float:
    """Return the volume of one cell of the grid."""
    steps = _listed(spacing, max(rank, 1))
    if len(steps) != max(rank, 1):
        raise ValueError(f"spacing must be a number or {rank} of them, got {spacing!r}")
    if min(_checks.real(step, "spacing") for step in steps) <= 0:
        raise ValueError(f"spacing must be positive, got {spacing!r}")
    return math.prod(map(float, steps[:rank]))


def _window(
    sizes: tuple[int, ...],
    taps: tuple[int, ...],
    filtered: tuple[int, ...],
    mode: str,
    max_lag: Any,
) -> tuple[list[int], list[int]]:
    """Return where the result starts in the full convolution, and its shape."""
    starts, shape = [0] * len(sizes), list(sizes)
    for axis, (n, k) in enumerate(zip(sizes, taps, strict=True)):
        if axis not in filtered:
            if n != k and 1 not in (n, k):
                raise ValueError(
                    f"a has shape {sizes} and kernel {taps}: they do not broadcast on axis {axis}"
                )
            shape[axis] = k if n == 1 else n
        elif 0 in (n, k):
            name, got = ("a", sizes) if n == 0 else ("kernel", taps)
            raise ValueError(f"{name} needs at least one value along axis {axis}, got shape {got}")
        elif mode == "full":
            shape[axis] = n + k - 1
        elif mode == "same":
            starts[axis] = (k - 1) // 2
        else:
            starts[axis], shape[axis] = min(n, k) - 1, abs(n - k) + 1

    if mode == "valid":
        excess = [sizes[axis] - taps[axis] for axis in filtered]
        if min(excess, default=0) < 0 < max(excess, default=0):
            raise ValueError(
                'mode="valid" needs one array at least as large as the other along every axis, '
                f"but a has shape {sizes} and kernel {taps}"
            )
    if max_lag is not None:
        if mode != "full":
            raise ValueError(f'max_lag takes a slice of mode="full", got mode={mode!r}')
        lags = _checks.per_axis(max_lag, "max_lag", len(filtered), 0)
        for axis, lag in zip(filtered, lags, strict=True):
            starts[axis], shape[axis] = taps[axis] - 1 - lag, 2 * lag + 1
    return starts, shape


def _job(
    x: Array,
    kernel: Array,
    filtered: tuple[int, ...],
    starts: list[int],
    shape: list[int],
    boundary: str,
) -> tuple[Job, list[int]]:
    """Return the job, and the order in which it has the axes: that of memory, where possible."""
    first = [start - (kernel.shape[i] - 1) * (i in filtered) for i, start in enumerate(starts)]
    sizes = tuple(x.shape[i] if i in filtered else size for i, size in enumerate(shape))
    if sizes != x.shape:
        x = np.broadcast_to(x, sizes)
    batch = [i for i in range(x.ndim) if i not in filtered and kernel.shape[i] > 1]
    rest = [i for i in range(x.ndim) if i not in batch]
    rest.sort(key=lambda i: -abs(x.strides[i]) if x.shape[i] > 1 and x.strides[i] else -math.inf)
    # The last axis takes the vector lanes, unless it is short and has taps too few for them.
    if shape[rest[-1]] < _native.NARROW and 1 < kernel.shape[rest[-1]] < 4 * _native.NARROW:
        rest.sort(key=lambda i: shape[i] >= _native.NARROW)
    order = batch + rest
    job = Job(
        x.transpose(order),
        kernel.transpose(order),
        tuple(first[i] for i in order),
        tuple(shape[i] for i in order),
        boundary,
        len(batch),
    )
    return job, order
