"""Batch and layer normalisation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cfund import _layers
from cfund._cfund_core import retain, seal
from cfund._checks import FLOAT64, Array, flag, float_dtype, integer, real
from cfund.nn._layer import Backward, Grads, Layer, Mode, Time
from cfund.nn._steps import Steps, TimeAxisError

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class _Normalization(Layer):
    weight: Array | None
    bias: Array | None

    def __init__(
        self, shape: tuple[int, ...], eps: float, affine: bool, bias: bool, dtype: DTypeLike
    ) -> None:
        self.dtype = float_dtype(dtype)
        self.eps = real(eps, "eps", 0)
        self.weight = np.ones(shape, self.dtype) if affine else None
        self.bias = np.zeros(shape, self.dtype) if flag(bias, "bias") and affine else None

    def _grads(self, dweight: Array | None, dbias: Array | None) -> Grads:
        return {
            name: grad.reshape(self._arrays[name].shape)
            for name, grad in (("weight", dweight), ("bias", dbias))
            if grad is not None and name in self._arrays
        }


class _BatchNorm(_Normalization):
    _takes_relu = True
    _shapes: ClassVar[dict[int, str]]  # Of the input, by its number of axes.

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

    def _running(self) -> tuple[Array, Array] | None:
        """Return the running mean and variance in float64, if there are any."""
        found: tuple[Array, Array] | None = self._cache.get("running")
        if found is None and "running_mean" in self._arrays:
            mean, variance = self._arrays["running_mean"], self._arrays["running_var"]
            self._cache["running"] = found = mean.astype(FLOAT64), variance.astype(FLOAT64)
        return found

    def _scale_and_shift(self, rank: int) -> tuple[Array, Array] | None:
        running = self._running()
        if running is None or rank + 2 not in self._shapes:
            return None
        found: tuple[Array, Array] | None = self._cache.get("scale and shift")
        if found is None:
            mean, variance = running
            scale = self._arrays.get("weight", 1) / np.sqrt(variance + self.eps)
            found = scale, self._arrays.get("bias", 0) - mean * scale
            self._cache["scale and shift"] = found
        return found

    def _normalization(
        self, x: Array, training: bool, lengths: Array | None, relu: bool
    ) -> tuple[_layers.BatchNormalization, int]:
        """Set up one call, and count the values of a channel if it measures them."""
        if x.ndim not in self._shapes or x.shape[1] != self.num_features:
            shapes = " or ".join(self._shapes.values()).replace("C", str(self.num_features))
            raise ValueError(f"x must have shape {shapes}, got {x.shape}")
        running, count = None if training else self._running(), 0
        if running is None:
            count = x.size // self.num_features if lengths is None else int(lengths.sum())
            if count == 1:
                raise ValueError(
                    f"x must have more than one value in each channel for {self!r} to measure "
                    f"their variance, got shape {x.shape}; use a larger batch, or freeze the layer"
                )
        mean, variance = running or (None, None)
        weight, bias = self._arrays.get("weight"), self._arrays.get("bias")
        call = _layers.BatchNormalization(x, weight, bias, self.eps, mean, variance, lengths, relu)
        return call, count

    def _infer(self, x: Array, relu: bool = False) -> Array:
        return self._normalization(x, False, None, relu)[0].forward()

    def _vjp(self, x: Array, mode: Mode, relu: bool = False) -> tuple[Array, Backward]:
        call, count = self._normalization(retain(x), mode.training, mode.lengths, relu)
        y = seal(call.forward())
        if mode.training and count and self.track_running_stats and "running_mean" in self._arrays:
            self._track(call.mean, call.variance * (count / (count - 1)))

        def backward(dy: Array) -> tuple[Array | None, Grads]:
            dx, dweight, dbias = call.backward(dy, mode.need_dx, mode.need_dw and self.affine)
            return dx, self._grads(dweight, dbias)

        return y, backward

    def _track(self, mean: Array, variance: Array) -> None:
        batches = self._arrays["num_batches_tracked"].item() + 1
        share = 1 / batches if self.momentum is None else self.momentum
        for name, new in (("running_mean", mean), ("running_var", variance)):
            updated = np.multiply(self._arrays[name], 1 - share, dtype=FLOAT64) + share * new
            self._store(name, updated.astype(self.dtype))
        self._store("num_batches_tracked", np.array(batches, np.int64))

    def _stream_fault(self) -> str | None:
        fault = super()._stream_fault()
        return fault or (None if self._running() else "measures its statistics on all steps")

    def extra_repr(self) -> str:
        """Return the number of channels and the options."""
        options = [f"{self.num_features}, eps={self.eps}, momentum={self.momentum}"]
        options += [f"{o}=False" for o in ("affine", "track_running_stats") if not getattr(self, o)]
        return ", ".join(options)


class BatchNorm1d(_BatchNorm):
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

    _shapes: ClassVar = {2: "(N, C)", 3: "(N, C, L)"}
    _time = Time.STATISTICS


class BatchNorm2d(_BatchNorm):
    """Normalise each channel of (N, C, H, W); see `BatchNorm1d`."""

    _shapes: ClassVar = {4: "(N, C, H, W)"}


class BatchNorm3d(_BatchNorm):
    """Normalise each channel of (N, C, D, H, W); see `BatchNorm1d`."""

    _shapes: ClassVar = {5: "(N, C, D, H, W)"}


class LayerNorm(_Normalization):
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

    _time = Time.FEATURES

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
    ) -> None:
        sizes: Any = normalized_shape
        sizes = sizes if isinstance(sizes, (tuple, list)) and sizes else [sizes]
        self.normalized_shape = tuple(integer(size, "normalized_shape") for size in sizes)
        self.elementwise_affine = flag(elementwise_affine, "elementwise_affine")
        super().__init__(self.normalized_shape, eps, self.elementwise_affine, bias, dtype)

    def _check_time(self, steps: Steps, ndim: int) -> Steps:
        if max(steps.axis, steps.batch or 0) >= ndim - len(self.normalized_shape):
            raise TimeAxisError(f"{self!r} mixes an axis that holds time or the batch")
        return steps

    def _infer(self, x: Array) -> Array:
        shape = self.normalized_shape
        if x.shape[-len(shape) :] != shape:
            raise ValueError(f"x must have a shape that ends in {shape}, got {x.shape}")
        weight, bias = self._arrays.get("weight"), self._arrays.get("bias")
        return _layers.layer_norm(x, math.prod(shape), weight, bias, self.eps)

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        x, weight = retain(x), self._arrays.get("weight")
        columns, eps = math.prod(self.normalized_shape), self.eps

        def backward(dy: Array) -> tuple[Array, Grads]:
            learns = mode.need_dw and weight is not None
            dx, dweight, dbias = _layers.layer_norm_backward(dy, x, columns, weight, eps, learns)
            return dx, self._grads(dweight, dbias)

        return seal(self._infer(x)), backward

    def extra_repr(self) -> str:
        """Return the shape and the options."""
        affine = "" if self.elementwise_affine else ", elementwise_affine=False"
        return f"{self.normalized_shape}, eps={self.eps}{affine}"
