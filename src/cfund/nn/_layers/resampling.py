"""What pooling and upsampling share, and `Upsample`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from cfund._cfund_core import is_channels_last, seal
from cfund._checks import Array, as_array, flag, one_of, per_axis, real
from cfund._layers import Resampling
from cfund.nn._layer import Backward, Grads, Layer, Mode, Time

Axes: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = int | Sequence[int]

LONGEST_AXIS = 2**31 - 1


class Resampler(Layer):
    """A layer whose outputs are each the mean or the maximum of a window of one channel."""

    _rank: ClassVar[int]
    _drops_space: ClassVar[bool] = False  # Whether the output loses its spatial axes, of one cell.

    def _plan(self, shape: Axes) -> Resampling:
        """Describe the windows for an input of this spatial shape."""
        raise NotImplementedError

    def _batch(self, x: Array) -> Array:
        """Return `x` as (N, C, *spatial)."""
        if x.ndim - self._rank not in (1, 2):
            axes = ", ".join(["L"] if self._rank == 1 else "DHW"[-self._rank :])
            raise ValueError(f"x must have shape (N, C, {axes}) or (C, {axes}), got {x.shape}")
        return x if x.ndim == self._rank + 2 else x[None]

    def _plan_for(self, batch: Array) -> Resampling:
        """Return the plan for a batch. Only the last is kept, since sizes may never repeat."""
        shape, plan = self._cache.get("plan", (None, None))
        if shape != batch.shape[2:]:
            shape = batch.shape[2:]
            if not all(0 < size <= LONGEST_AXIS for size in shape):
                raise ValueError(f"x must have spatial sizes from 1 to {LONGEST_AXIS}, got {shape}")
            plan = self._plan(shape)
            self._cache["plan"] = shape, plan
        return plan  # type: ignore[no-any-return]

    def _output(self, y: Array, x: Array) -> Array:
        unbatched = y.ndim > x.ndim
        y = y.reshape(y.shape[:2]) if self._drops_space else y
        return y[0] if unbatched else y

    def _infer(self, x: Array, relu: bool = False) -> Array:
        batch = self._batch(x)
        return self._output(self._plan_for(batch).forward(batch, False, relu)[0], x)

    def _vjp(self, x: Array, mode: Mode, relu: bool = False) -> tuple[Array, Backward]:
        batch = self._batch(x)
        plan, channels_last = self._plan_for(batch), is_channels_last(batch)
        y, winners = plan.forward(batch, True, relu)
        x_shape, y_shape = x.shape, y.shape

        def backward(dy: Array) -> tuple[Array, Grads]:
            return plan.backward(dy.reshape(y_shape), winners, channels_last).reshape(x_shape), {}

        return self._output(seal(y), x), backward


class Upsample(Resampler):
    """Resize (N, C, *spatial), with 1 to 3 spatial axes, by taking the nearest cell.

    Parameters
    ----------
    size : int or sequence of int, optional
        The output's spatial shape.
    scale_factor : float or sequence of float, optional
        In place of `size`: an axis of n cells gives ``floor(n * scale_factor)``.
    mode : {"nearest", "nearest-exact"}
        Output i takes input ``floor(i / scale)``, or ``floor((i + 0.5) / scale)``.
    align_corners : None
        It has no meaning for these modes.
    recompute_scale_factor : bool, optional
        Take the scale to be the ratio of the sizes, rather than `scale_factor`.

    Examples
    --------
    >>> Upsample(scale_factor=2)([[[1.0, 2.0]]])
    array([[[1., 1., 2., 2.]]])
    """

    _time = Time.WINDOWS

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        if (size is None) == (scale_factor is None):
            raise ValueError(f"give one of size and scale_factor, got {size} and {scale_factor}")
        if align_corners is not None:
            raise ValueError(f"align_corners must be None for nearest cells, got {align_corners!r}")
        self.mode = one_of(mode, "mode", ("nearest", "nearest-exact"))
        self.recompute_scale_factor = recompute_scale_factor is not None and flag(
            recompute_scale_factor, "recompute_scale_factor"
        )
        # As plain Python values: an array of floats would count as a parameter.
        self.size: Any = None if size is None else as_array(size, "size", "iu").tolist()
        self.scale_factor: Any = (
            None if scale_factor is None else as_array(scale_factor, "scale_factor").tolist()
        )
        given: Any = self.scale_factor if size is None else self.size
        self._sizes((1,) * np.size(given))

    def _factors(self, rank: int) -> tuple[float, ...]:
        given = self.scale_factor
        factors = given if isinstance(given, (tuple, list)) else (given,) * rank
        if len(factors) != rank or not all(
            real(f, "scale_factor", 0, LONGEST_AXIS) for f in factors
        ):
            raise ValueError(f"scale_factor must be above 0, once or for {rank} axes, got {given}")
        return tuple(factors)

    def _sizes(self, shape: Axes) -> Axes:
        if self.size is not None:
            return per_axis(self.size, "size", len(shape))
        factors = self._factors(len(shape))
        return tuple(math.floor(n * factor) for n, factor in zip(shape, factors, strict=True))

    def _batch(self, x: Array) -> Array:
        if not 3 <= x.ndim <= 5:
            raise ValueError(f"x must be (N, C, *spatial) with 1 to 3 spatial axes, got {x.shape}")
        return x

    def _plan(self, shape: Axes) -> Resampling:
        sizes = self._sizes(shape)
        if not all(0 < size <= LONGEST_AXIS for size in sizes):
            raise ValueError(
                f"{self!r} must give sizes from 1 to {LONGEST_AXIS}, but turns {shape} into {sizes}"
            )
        by_sizes = self.size is not None or self.recompute_scale_factor
        scale = () if by_sizes else tuple(1 / factor for factor in self._factors(len(shape)))
        return Resampling(self.mode, shape, sizes, scale=scale)

    def _output_length(self, length: int) -> int | None:
        if self.size is not None:
            return None
        return self._sizes((length,) * np.size(self.scale_factor))[-1]

    def extra_repr(self) -> str:
        """Return the size or the scale, and the mode."""
        amount = f"scale_factor={self.scale_factor}" if self.size is None else f"size={self.size}"
        return f"{amount}, mode={self.mode!r}"
