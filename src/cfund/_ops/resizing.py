"""Resizing (N, C, *spatial), by the nearest cell or by a line between two."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar

import numpy as np

from cfund._cfund_core import empty, is_channels_last, seal
from cfund._checks import Array, as_array, flag, one_of, per_axis, real
from cfund._core.axes import WINDOWED, Axes, Shape, Sliding, Window, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._layers import Resampling
from cfund._ops.floats import floats
from cfund._ops.resampling import LONGEST_AXIS, Resample

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}


class Resize(Op):
    """Gives each spatial axis a `size`, or scales it by a `factor`: a number, or one an axis."""

    for_sequences: ClassVar[bool] = True
    mode: str
    size: Any
    factor: Any
    align_corners: bool
    by_sizes: bool  # Whether the scale is the ratio of the sizes, rather than the factor.

    def _factors(self, rank: int) -> tuple[float, ...]:
        factors = self.factor if isinstance(self.factor, list) else [self.factor] * rank
        if len(factors) != rank or not all(
            real(f, "scale_factor", 0, LONGEST_AXIS) for f in factors
        ):
            raise ValueError(
                f"scale_factor must be above 0, once or for {rank} axes, got {self.factor}"
            )
        return tuple(factors)

    def sizes(self, shape: Shape) -> Shape:
        """Return the output's spatial shape."""
        if self.size is not None:
            return per_axis(self.size, "size", len(shape))
        pairs = zip(shape, self._factors(len(shape)), strict=True)
        return tuple(math.floor(n * factor) for n, factor in pairs)

    def scales(self, shape: Shape) -> tuple[Shape, tuple[float, ...]]:
        """Return the output's spatial shape, and the input's cells for each of its own."""
        sizes = self.sizes(shape)
        if not all(0 < size <= LONGEST_AXIS for size in (*shape, *sizes)):
            raise ValueError(
                f"resizing takes and gives sizes from 1 to {LONGEST_AXIS}, but would turn the "
                f"spatial shape {shape} into {sizes}"
            )
        return sizes, () if self.by_sizes else tuple(1 / f for f in self._factors(len(shape)))

    def _rank(self, ndim: int) -> int:
        if not 3 <= ndim <= 5 or ndim - 2 != _LINEAR_RANKS.get(self.mode, ndim - 2):
            count = _LINEAR_RANKS.get(self.mode, "1 to 3")
            raise ValueError(
                f"x must be (N, C, *spatial) with {count} spatial axes for mode={self.mode!r}, "
                f"got {ndim} axes in all"
            )
        return ndim - 2

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), dict.fromkeys(range(-self._rank(len(shape)), 0), WINDOWED))]

    def window(self, axis: int, shape: Shape) -> Window:
        if self.size is not None:
            return Window(None)
        factor = self._factors(len(shape) - 2)[axis - 2]
        repeats = factor == int(factor) and (factor == 1 or self.mode not in _LINEAR_RANKS)
        return Window(
            lambda n: np.floor(n * factor).astype(np.intp),
            passes_end=not repeats,
            sliding=Sliding(self, int(factor), int(factor), spreads=True) if repeats else None,
        )


class _NearestWindows(Resample):
    resize: Any = None

    def plan(self, shape: Shape) -> Resampling:
        sizes, scales = self.resize.scales(shape)
        return Resampling(self.resize.mode, shape, sizes, scale=scales)


class Nearest(Resize):
    """Output i takes input ``floor(i / scale)``, or ``floor((i + 0.5) / scale)`` if exact."""

    @functools.cached_property
    def _windows(self) -> dict[int, Resample]:
        return {rank: _NearestWindows(rank, resize=self.replace()) for rank in (1, 2, 3)}

    def run(self, x: Array) -> Array:
        x = floats(x)
        return self._windows[self._rank(x.ndim)].run(x)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        x = floats(x)
        return self._windows[self._rank(x.ndim)].record(needs, x)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        return self._windows[dy.ndim - 2].vjp(dy, saved, needs)


Taps = tuple[Array, Array]  # For each tap and each output: the input's cell, and its weight.


@functools.lru_cache(maxsize=64)
def _linear_taps(n: int, size: int, scale: float, align_corners: bool) -> tuple[Taps, Taps]:
    """Return the taps that resize an axis of `n` cells, and those of the transposed map."""
    if align_corners:
        places = np.arange(size) * ((n - 1) / max(size - 1, 1))
    else:
        places = np.maximum((np.arange(size) + 0.5) * scale - 0.5, 0)
    left = np.minimum(places.astype(np.intp), n - 1)
    share = np.clip(places - left, 0, 1)
    cells, weights = np.stack([left, np.minimum(left + 1, n - 1)]), np.stack([1 - share, share])

    order = np.argsort(cells, axis=None, kind="stable")
    inputs = cells.flat[order]
    turns = np.arange(2 * size) - np.searchsorted(inputs, inputs)  # Among the uses of one input.
    outputs, back = np.zeros((turns.max() + 1, n), np.intp), np.zeros((turns.max() + 1, n))
    outputs[turns, inputs], back[turns, inputs] = order % size, weights.flat[order]
    return (cells, weights), (outputs, back)


def _through(x: Array, taps: list[Taps]) -> Array:
    """Return the weighted sums of cells along each spatial axis, in the layout of `x`."""
    # Picking cells is slowest along the last axis, so that is done where the array is smallest.
    growing = math.prod(cells.shape[1] for cells, _ in taps) > math.prod(x.shape[2:])
    channels_last = is_channels_last(x)
    x = np.moveaxis(x, 1, -1) if channels_last else x
    for axis, (cells, weights) in list(enumerate(taps, 2 - channels_last))[:: -1 if growing else 1]:
        shape = (*x.shape[:axis], cells.shape[1], *x.shape[axis + 1 :])
        total, part = empty(shape, x.dtype), empty(shape, x.dtype)
        weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
        for tap, (cell, weight) in enumerate(zip(cells, weights, strict=True)):
            term = np.take(x, cell, axis, out=part if tap else total, mode="clip")
            term *= weight
            if tap:
                total += term
        x = total
    return np.moveaxis(x, -1, 1) if channels_last else x


class Interpolate(Resize):
    """Each output lies on the line between the two nearest cells, along one axis after another."""

    def _taps(self, shape: Shape) -> list[tuple[Taps, Taps]]:
        self._rank(len(shape))
        sizes, scales = self.scales(shape[2:])
        scales = scales or tuple(n / size for n, size in zip(shape[2:], sizes, strict=True))
        axes = zip(shape[2:], sizes, scales, strict=True)
        empty((*shape[:2], *sizes), np.float32)  # Too large an output fails here, and at once.
        return [_linear_taps(*axis, self.align_corners) for axis in axes]

    def run(self, x: Array) -> Array:
        x = floats(x)
        return _through(x, [forward for forward, _ in self._taps(x.shape)])

    def record(self, needs: Needs, x: Array) -> tuple[Array, Shape]:
        return seal(self.run(x)), np.shape(x)

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        return [_through(dy, [transposed for _, transposed in self._taps(saved)])]


def resize(
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
) -> Resize:
    """Check the options of `Upsample`."""
    if (size is None) == (scale_factor is None):
        raise ValueError(f"give one of size and scale_factor, got {size} and {scale_factor}")
    is_linear = one_of(mode, "mode", ("nearest", "nearest-exact", *_LINEAR_RANKS)) in _LINEAR_RANKS
    if align_corners is not None and not is_linear:
        raise ValueError(f"align_corners must be None for nearest cells, got {align_corners!r}")
    recompute = recompute_scale_factor is not None and flag(
        recompute_scale_factor, "recompute_scale_factor"
    )
    op = (Interpolate if is_linear else Nearest)(
        mode,
        None if size is None else as_array(size, "size", "iu").tolist(),
        None if scale_factor is None else as_array(scale_factor, "scale_factor").tolist(),
        align_corners is not None and flag(align_corners, "align_corners"),
        size is not None or recompute,
    )
    op.sizes((1,) * np.size(op.factor if size is None else op.size))
    return op
