"""Dropout of elements and of whole channels."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from cfund import _layers
from cfund._cfund_core import empty_like, retain, seal
from cfund._checks import Array, Seed, flag, generator, real
from cfund.nn._layer import Backward, Layer, Mode, Time


class Dropout(Layer):
    """In training, zero each element with probability `p` and scale the rest by ``1 / (1 - p)``.

    Calling the layer returns its input, as do ``vjp(x, training=False)`` and a frozen layer.

    Parameters
    ----------
    p : float
        The share to drop.
    inplace : bool
        It has no effect: an input is never changed.
    rng : int or numpy.random.Generator, optional
        The source of the masks, unless `vjp` or `fit` is given one. A mask does not depend on the
        input's layout, its precision or the number of threads.

    Examples
    --------
    >>> y, backward = Dropout(0.5, rng=0).vjp(np.ones(100))
    >>> np.unique(y)
    array([0., 2.])
    """

    stepwise = True
    _time = Time.ELEMENTS

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rng: Seed = None) -> None:
        flag(inplace, "inplace")
        self.p = real(p, "p", 0, 1)
        self.rng = generator(rng)

    def _mask(self, x: Array, key: int) -> Callable[[Array], Array]:
        """Return the function that applies a mask. The key stands for it, so none is stored."""
        rate = real(self.p, "p", 0, 1)
        return lambda values: _layers.dropout(values, rate, key)

    def _infer(self, x: Array) -> Array:
        return x

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        if not mode.training or self.p == 0:
            return retain(self._infer(x)), lambda dy: (dy, {})
        key = (mode.rng or self.rng).integers(2**64, dtype=np.uint64)
        mask = self._mask(self._infer(x), int(key))
        return seal(mask(x)), lambda dy: (mask(dy), {})

    def extra_repr(self) -> str:
        """Return the share."""
        return f"p={self.p}"


class _ChannelDropout(Dropout):
    _rank: ClassVar[int]

    def _infer(self, x: Array) -> Array:
        if x.ndim - self._rank not in (1, 2):
            raise ValueError(
                f"x must be (N, C, *spatial) or (C, *spatial) with {self._rank} spatial axes, "
                f"got shape {x.shape}"
            )
        return x

    def _mask(self, x: Array, key: int) -> Callable[[Array], Array]:
        ones = np.ones(x.shape[: -self._rank] + (1,) * self._rank, x.dtype)
        gains = _layers.dropout(ones, self.p, key)
        return lambda values: np.multiply(values, gains, out=empty_like(values))


class Dropout1d(_ChannelDropout):
    """`Dropout` of whole channels of (N, C, L)."""

    _rank = 1


class Dropout2d(_ChannelDropout):
    """`Dropout` of whole channels of (N, C, H, W)."""

    _rank = 2


class Dropout3d(_ChannelDropout):
    """`Dropout` of whole channels of (N, C, D, H, W)."""

    _rank = 3
