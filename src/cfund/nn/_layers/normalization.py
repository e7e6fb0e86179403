"""Batch and layer normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cfund._checks import Array, flag, float_dtype, integer, real
from cfund._core.op import Memo, Op
from cfund._ops import normalization
from cfund.nn._layers.base import Layer, Shaped

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Normalization(Shaped):
    """What normalisations share: `eps`, and a scale and a shift to learn."""

    weight: Array | None
    bias: Array | None

    def __init__(
        self, shape: tuple[int, ...], eps: float, affine: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        self.dtype = float_dtype(dtype)
        self.eps = real(eps, "eps", 0)
        self.weight = np.ones(shape, self.dtype) if affine else None
        self.bias = np.zeros(shape, self.dtype) if flag(bias, "bias") and affine else None


class Tracking(Normalization):
    """A normalisation by channel, which may keep running statistics."""

    running_mean: Array | None
    running_var: Array | None
    num_batches_tracked: Array | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_features = count = integer(num_features, "num_features")
        self.momentum = None if momentum is None else real(momentum, "momentum", 0, 1)
        self.affine = flag(affine, "affine")
        self.track_running_stats = flag(track_running_stats, "track_running_stats")
        super().__init__((count,), eps, self.affine, bias, dtype)
        if self.track_running_stats:
            self.register_buffer("running_mean", np.zeros(count, self.dtype))
            self.register_buffer("running_var", np.ones(count, self.dtype))
            self.register_buffer("num_batches_tracked", np.zeros((), np.int64))
        else:
            self.running_mean = self.running_var = self.num_batches_tracked = None

    def extra_repr(self) -> str:
        """Return the number of channels and the options."""
        options = [f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"]
        options += [f"{o}=False" for o in ("affine", "track_running_stats") if not getattr(self, o)]
        return ", ".join(options)


class BatchNorm(Tracking, Layer):
    """What the three batch normalisations share."""

    _ranks: ClassVar[tuple[int, ...]]  # The numbers of axes that an input may have.
    # The first operand is a place for lengths.
    _operand_names = ("", "weight", "bias", "running_mean", "running_var", "num_batches_tracked")

    def _operation(self) -> Op:
        has_statistics = "running_mean" in self._cfund.arrays
        return normalization.BatchNorm(
            self.num_features,
            self._ranks,
            np.dtype(self.dtype),
            self.eps,
            self.momentum,
            measures=not has_statistics,
            tracks=has_statistics and self.track_running_stats,
            memo=Memo(),
        )


class BatchNorm1d(BatchNorm):
    """Normalise each channel of (N, C) or (N, C, L), then scale and shift it.

    ``y = (x - mean) / sqrt(var + eps) * weight + bias``. `vjp` measures the mean and variance on
    the batch, without any padding, and updates the running ones. Calling the layer uses the running
    ones, as do ``vjp(x, training=False)`` and a frozen layer.

    Parameters
    ----------
    num_features : int
        The number of channels.
    eps : float
        Added to the variance.
    momentum : float or None
        The weight of each new batch in the running statistics. None weighs all batches equally.
    affine, bias : bool
        Whether to learn `weight` and `bias`; and with `affine`, whether to learn `bias`.
    track_running_stats : bool
        If False, inference too measures the batch.
    dtype : float32 or float64

    Examples
    --------
    >>> layer = BatchNorm1d(1, eps=0)
    >>> y, backward = layer.vjp([[10.0], [30.0]])
    >>> y.ravel(), layer.running_mean
    (array([-1.,  1.], dtype=float32), array([2.], dtype=float32))
    """

    _ranks = (2, 3)


class BatchNorm2d(BatchNorm):
    """Normalise each channel of (N, C, H, W); see `BatchNorm1d`."""

    _ranks = (4,)


class BatchNorm3d(BatchNorm):
    """Normalise each channel of (N, C, D, H, W); see `BatchNorm1d`."""

    _ranks = (5,)


class LayerNorm(Normalization, Layer):
    """Normalise over the last axes, for each index of the others, then scale and shift.

    The output is in C order, whatever the input's layout.

    Parameters
    ----------
    normalized_shape : int or sequence of int
        The sizes of the last axes, and the shape of `weight` and `bias`.
    eps : float
        Added to the variance.
    elementwise_affine, bias : bool
        Whether to learn `weight` and `bias`; and with that, whether to learn `bias`.
    dtype : float32 or float64

    Examples
    --------
    >>> LayerNorm(2, eps=0)([[10.0, 30.0]])
    array([[-1.,  1.]], dtype=float32)
    """

    _operand_names = ("weight", "bias")

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.normalized_shape = normalization.trailing_shape(normalized_shape)
        self.elementwise_affine = flag(elementwise_affine, "elementwise_affine")
        super().__init__(self.normalized_shape, eps, self.elementwise_affine, bias, dtype)

    def _operation(self) -> Op:
        return normalization.LayerNorm(self.normalized_shape, self.dtype, self.eps)

    def extra_repr(self) -> str:
        """Return the shape and the options."""
        affine = "" if self.elementwise_affine else ", elementwise_affine=False"
        return f"{self.normalized_shape}, eps={self.eps}{affine}"
