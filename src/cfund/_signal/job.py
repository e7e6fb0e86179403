"""One correlation, in the form that both methods take, and the direct method."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._native import empty, get_num_threads

# A thread copies at least this many elements, to outweigh its waits for the GIL.
_LEAST_SHARE = 1 << 18


class Job(NamedTuple):
    """``y[i] = Σ_t x[first + i + t] · kernel[t]``, for each index ``i`` in `shape`.

    The first `batch` axes have no taps: along them the kernel holds one filter for each output.
    """

    x: Array
    kernel: Array
    first: tuple[int, ...]
    shape: tuple[int, ...]
    boundary: str = "zeros"
    batch: int = 0

    @property
    def taps(self) -> int:
        """How many products make one output."""
        return math.prod(self.kernel.shape[self.batch :])

    @property
    def meets_zeros(self) -> bool:
        """Whether some taps fall on zeros beyond the ends of `x`."""
        sides = zip(self.first, self.shape, self.kernel.shape, self.x.shape, strict=True)
        return self.boundary == "zeros" and any(
            first < 0 or first + outputs + taps - 1 > size
            for first, outputs, taps, size in list(sides)[self.batch :]
        )

    def on(self, x: Array, kernel: Array) -> Job:
        """Return the same job for other values."""
        return Job(x, kernel, *self[2:])

    def part(self, box: tuple[slice, ...]) -> Job:
        """Return the job whose result is ``y[box]``."""
        first = tuple(at + side.start for at, side in zip(self.first, box, strict=True))
        shape = tuple(side.stop - side.start for side in box)
        return Job(self.x, self.kernel[box[: self.batch]], first, shape, *self[4:])

    def direct_cycles(self) -> float:
        """Estimate what `direct` would take on one core."""
        job = self._in_reals(self.kernel.real)
        cycles = _native.direct_cycles(*job[:4], self.batch)
        return 2 * cycles + 8 * math.prod(self.shape) if self.kernel.dtype.kind == "c" else cycles

    def direct(self, out: Array | None = None) -> Array:
        """Sum the products in the C core. The arrays must have one precision; `out` is dense."""
        if self.kernel.dtype.kind == "c":
            return combine(
                *(self.on(self.x, part).direct() for part in parts(self.kernel)), out=out
            )
        y = _native.direct(*self._in_reals(self.kernel), None if out is None else as_reals(out))
        return y.view(self.x.dtype)[..., 0] if self.x.dtype.kind == "c" else y

    def _in_reals(self, kernel: Array) -> Job:
        """Under a real kernel, complex numbers are two channels."""
        if self.x.dtype.kind != "c":
            return self.on(self.x, kernel)
        first, shape = (*self.first, 0), (*self.shape, 2)
        return Job(as_reals(self.x), kernel[..., None], first, shape, *self[4:])


def parts(array: Array) -> tuple[Array, Array]:
    """Return the real and the imaginary part."""
    return array.real, array.imag


def as_reals(array: Array) -> Array:
    """View complex numbers as pairs along a new last axis."""
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def combine(p: Array, q: Array, *, out: Array | None = None) -> Array:
    """Return ``p + iq`` without multiplying, which would turn an infinity into NaN."""
    y = empty(p.shape, np.result_type(p.dtype, np.complex64)) if out is None else out
    if p.dtype.kind == "c":
        np.subtract(p.real, q.imag, out=y.real)
        np.add(p.imag, q.real, out=y.imag)
    else:
        y.real, y.imag = p, q
    return y


def converted(array: Array, dtype: np.typing.DTypeLike) -> Array:
    """Return `array` aligned and in `dtype`, keeping Fortran order."""
    if array.dtype == dtype and array.flags.aligned:
        return array
    return dense_copy(array.T, dtype).T if np.isfortran(array) else dense_copy(array, dtype)


def dense_copy(array: Array, dtype: np.typing.DTypeLike) -> Array:
    """Copy `array` to C order and `dtype`, on the pool and to pages that are already mapped."""
    copy = empty(array.shape, dtype)
    if array.size < 1024:
        np.copyto(copy, array, casting="unsafe")
        return copy
    # NumPy's inner loop would run over the few channels of each sample.
    by_channel = array.shape[-1] <= 4 and array.strides[-1] > array.strides[-2]
    workers = max(min(get_num_threads(), array.size // _LEAST_SHARE), 1)
    rows = -(-len(array) // workers)

    def copy_rows(start: int, _: int) -> None:
        for channel in range(array.shape[-1]) if by_channel else [slice(None)]:
            source = array[start : start + rows][..., channel]
            np.copyto(copy[start : start + rows][..., channel], source, casting="unsafe")

    _native.run_tasks(copy_rows, range(0, len(array), rows), workers)
    return copy
