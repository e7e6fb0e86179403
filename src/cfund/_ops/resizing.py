"""Resizing (N, C, *spatial), by the nearest cell, by a line between two, or from channels."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar

import numpy as np

from cfund._checks import Array, as_array, flag, one_of, per_axis, real
from cfund._core.axes import MIXED, WINDOWED, Axes, Shape, Sliding, Window, keeping
from cfund._core.op import Gradients, Needs, Op
from cfund._native import Resampling, seal
from cfund._ops.floats import floats
from cfund._ops.resampling import LONGEST_AXIS, Resample

_LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}


class Resize(Op):
    """Gives each spatial axis a `size`, or scales it by a `factor`: a number, or one an axis.

    Output i takes input ``floor(i / scale)``, or ``floor((i + 0.5) / scale)`` if exact; or it lies
    on the line between the two nearest cells.
    """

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

    def checked_rank(self, ndim: int) -> int:
        """Return the number of spatial axes of an input, which the mode must allow."""
        if not 3 <= ndim <= 5 or ndim - 2 != _LINEAR_RANKS.get(self.mode, ndim - 2):
            count = _LINEAR_RANKS.get(self.mode, "1 to 3")
            raise ValueError(
                f"x must be (N, C, *spatial) with {count} spatial axes for mode={self.mode!r}, "
                f"got {ndim} axes in all"
            )
        return ndim - 2

    def axes(self, shape: Shape) -> Axes:
        return [
            keeping(len(shape), dict.fromkeys(range(-self.checked_rank(len(shape)), 0), WINDOWED))
        ]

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

    @functools.cached_property
    def windows(self) -> dict[int, Resample]:
        """The operation that does this, for each number of spatial axes."""
        return {rank: ResizeWindows(rank, resize=self.replace()) for rank in (1, 2, 3)}

    def run(self, x: Array) -> Array:
        x = floats(x)
        return self.windows[self.checked_rank(x.ndim)].run(x)

    def record(self, needs: Needs, x: Array) -> tuple[Array, Any]:
        x = floats(x)
        return self.windows[self.checked_rank(x.ndim)].record(needs, x)

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        return self.windows[dy.ndim - 2].vjp(dy, saved, needs)


class ResizeWindows(Resample):
    """`Resize` for a batch with `rank` spatial axes."""

    resize: Any = None

    def output_size(self, shape: Shape) -> Shape:
        """Return the output's spatial shape."""
        return self.resize.scales(shape)[0]  # type: ignore[no-any-return]

    def plan(self, shape: Shape) -> Resampling:
        sizes, scales = self.resize.scales(shape)
        linear = "linear-corners" if self.resize.align_corners else "linear"
        windows = linear if self.resize.mode in _LINEAR_RANKS else self.resize.mode
        return Resampling(windows, shape, sizes, scale=scales)


class Shuffle(Op):
    """Turns each ``factor²`` channels into a square of cells if it `spreads`, and else back."""

    factor: int
    spreads: bool

    def run(self, x: Array) -> Array:
        r, (*batch, channels, height, width) = self.factor, x.shape
        if self.spreads:
            y = np.empty_like(x, shape=(*batch, channels // r**2, height * r, width * r))
        else:
            y = np.empty_like(x, shape=(*batch, channels * r**2, height // r, width // r))
        stacked, spread = (x, y) if self.spreads else (y, x)
        rows, columns = stacked.shape[-2] * r, stacked.shape[-1] * r
        # One copy of six axes would move only `r` cells at a time.
        for place in range(r * r if y.size else 0):
            planes = stacked[..., place :: r * r, :, :]
            cells = spread[..., place // r : rows : r, place % r : columns : r]
            np.copyto(*(cells, planes) if self.spreads else (planes, cells))
        return y

    def record(self, needs: Needs, x: Array) -> tuple[Array, Shape]:
        return seal(self.run(x)), x.shape

    def vjp(self, dy: Array, saved: Shape, needs: Needs) -> Gradients:
        dx = Shuffle(self.factor, not self.spreads).run(dy)
        unused = [(0, size - used) for size, used in zip(saved, dx.shape, strict=True)]
        return [dx if dx.shape == saved else np.pad(dx, unused)]  # A chunk may end within a square.

    def axes(self, shape: Shape) -> Axes:
        return [keeping(len(shape), {-3: MIXED, -2: WINDOWED, -1: WINDOWED})]

    def window(self, axis: int, shape: Shape) -> Window:
        r, sliding = self.factor, Sliding(self, self.factor, self.factor, spreads=self.spreads)
        return Window(lambda n: n * r if self.spreads else n // r, False, sliding=sliding)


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
    op = Resize(
        mode,
        None if size is None else as_array(size, "size", "iu").tolist(),
        None if scale_factor is None else as_array(scale_factor, "scale_factor").tolist(),
        align_corners is not None and flag(align_corners, "align_corners"),
        size is not None or recompute,
    )
    op.sizes((1,) * np.size(op.factor if size is None else op.size))
    return op
