"""Dropout of elements and of whole channels."""

from __future__ import annotations

from typing import ClassVar

from cfund._checks import Seed, flag, generator, real
from cfund._core.op import Op
from cfund._ops import random
from cfund.nn._layers.base import Layer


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
    >>> import numpy as np
    >>> y, backward = Dropout(0.5, rng=0).vjp(np.ones(100))
    >>> np.unique(y)
    array([0., 2.])
    """

    stepwise = True
    _rank: ClassVar[int] = 0  # The spatial axes of a channel that is dropped whole.

    def __init__(self, p: float = 0.5, inplace: bool = False, *, rng: Seed = None) -> None:
        flag(inplace, "inplace")
        self.p = real(p, "p", 0, 1)
        self.rng = generator(rng)

    def _operation(self) -> Op:
        return random.Dropout(real(self.p, "p", 0, 1), self._rank)

    def extra_repr(self) -> str:
        """Return the share."""
        return f"p={self.p}"


class Dropout1d(Dropout):
    """`Dropout` of whole channels of (N, C, L)."""

    _rank = 1


class Dropout2d(Dropout):
    """`Dropout` of whole channels of (N, C, H, W)."""

    _rank = 2


class Dropout3d(Dropout):
    """`Dropout` of whole channels of (N, C, D, H, W)."""

    _rank = 3
