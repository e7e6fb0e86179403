"""Normalisations that measure each record by itself, so that the batch makes no difference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cfund._checks import flag, integer, real
from cfund._errors import NonFiniteError
from cfund._ops.floats import float_operand
from cfund._ops.normalization import trailing_shape
from cfund.nn import functional
from cfund.nn._layers.normalization import Normalization, Tracking
from cfund.nn.functional._normalization import by_channel

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class GroupNorm(Normalization):
    """Normalise each group of channels of ``(N, C, *spatial)``, then scale and shift.

    Parameters
    ----------
    num_groups, num_channels : int
        The first must divide the second.
    eps : float
        Added to the variance.
    affine, bias : bool
        Whether to learn `weight` and `bias`; and with `affine`, whether to learn `bias`.
    dtype : float32 or float64

    Examples
    --------
    >>> GroupNorm(1, 2, eps=0)([[10.0, 30.0]])
    array([[-1.,  1.]], dtype=float32)
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.num_groups = integer(num_groups, "num_groups")
        self.num_channels = integer(num_channels, "num_channels")
        if self.num_channels % self.num_groups:
            raise ValueError(f"num_groups must divide {num_channels} channels, got {num_groups}")
        self.affine = flag(affine, "affine")
        super().__init__((self.num_channels,), eps, self.affine, bias, dtype)

    def forward(self, x: Any) -> Any:
        """Return the output."""
        x = float_operand(x, self.dtype, "x")
        if x.shape[1:2] != (self.num_channels,):
            raise ValueError(f"x must have shape (N, {self.num_channels}, ...), got {x.shape}")
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        """Return the sizes and the options."""
        affine = "" if self.affine else ", affine=False"
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}{affine}"


class _InstanceNorm(Tracking):
    _rank: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: DTypeLike = np.float32,
    ) -> None:
        momentum = real(momentum, "momentum", 0, 1)
        options: Any = {"bias": bias, "dtype": dtype}
        super().__init__(num_features, eps, momentum, affine, track_running_stats, **options)

    def forward(self, x: Any, training: bool = False) -> Any:
        """Return the output."""
        x, rank = float_operand(x, self.dtype, "x"), self._rank
        if x.ndim - rank not in (1, 2) or x.shape[-rank - 1] != self.num_features:
            raise ValueError(
                f"x must have {self.num_features} channels and then {rank} spatial axes, with or "
                f"without a batch; got shape {x.shape}"
            )
        if x.ndim == rank + 1:
            return self.forward(x[None], training)[0]
        mean, variance = self.running_mean, self.running_var
        if mean is None or variance is None or training:
            y = functional.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)
            if mean is not None and variance is not None:
                self._track(functional.detach(x), mean, variance)
            return y
        scale = 1 / np.sqrt(variance + self.eps)
        return by_channel(by_channel(x, scale, -mean * scale), self.weight, self.bias)

    def _track(self, x: Any, mean: Any, variance: Any) -> None:
        """Move the running statistics towards those of the records that have several values."""
        space = tuple(range(2, x.ndim))
        counts = np.ones_like(x[:, :1]).sum(space)  # This leaves out any padding.
        shares = self.momentum * (counts > 1) / max(int(np.sum(counts > 1)), 1)
        with np.errstate(over="ignore"):
            unbiased = x.var(space) * (counts / np.maximum(counts - 1, 1))
        if np.isinf(unbiased).any():
            raise NonFiniteError(
                f"a channel of an InstanceNorm has too large a variance for {x.dtype}, "
                "perhaps from a value that stands for missing data"
            )
        self.running_mean = mean + (shares * (x.mean(space) - mean)).sum(0)
        self.running_var = variance + (shares * (unbiased - variance)).sum(0)

    def extra_repr(self) -> str:
        """Return the number of channels and the options."""
        options = [f"{o}=True" for o in ("affine", "track_running_stats") if getattr(self, o)]
        return ", ".join([f"{self.num_features}, eps={self.eps}", *options])


class InstanceNorm1d(_InstanceNorm):
    """Normalise each channel of each record of (N, C, L) or (C, L).

    Parameters
    ----------
    num_features, eps, momentum, bias, dtype
        As in `BatchNorm1d`.
    affine : bool
        Whether to learn a scale and a shift for each channel.
    track_running_stats : bool
        Whether inference uses running means of the statistics that training has measured.
    """

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalise each channel of each record of (N, C, H, W); see `InstanceNorm1d`."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalise each channel of each record of (N, C, D, H, W); see `InstanceNorm1d`."""

    _rank = 3


class RMSNorm(Normalization):
    """``x / sqrt(mean(x²) + eps) * weight``, with the mean over the last axes.

    Parameters
    ----------
    normalized_shape : int or sequence of int
        The sizes of the last axes, and the shape of `weight`.
    eps : float, optional
        By default, the machine epsilon of `dtype`.
    elementwise_affine : bool
        Whether to learn `weight`.
    dtype : float32 or float64
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        self.normalized_shape = trailing_shape(normalized_shape)
        self.elementwise_affine = flag(elementwise_affine, "elementwise_affine")
        shape, given = self.normalized_shape, 0 if eps is None else eps
        super().__init__(shape, given, self.elementwise_affine, False, dtype)
        if eps is None:
            self.eps = float(np.finfo(np.dtype(self.dtype)).eps)

    def forward(self, x: Any) -> Any:
        """Return the output."""
        x = float_operand(x, self.dtype, "x")
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        """Return the shape and the options."""
        affine = "" if self.elementwise_affine else ", elementwise_affine=False"
        return f"{self.normalized_shape}, eps={self.eps:.3g}{affine}"
