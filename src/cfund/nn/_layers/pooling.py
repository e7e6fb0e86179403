"""Pooling in 1-D to 3-D, on (N, C, *spatial) or (C, *spatial), in the precision of the input."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from cfund._checks import Array, flag, integer, per_axis
from cfund._layers import Resampling
from cfund.nn._box import Box, finished
from cfund.nn._layer import Time
from cfund.nn._layers.resampling import LONGEST_AXIS, Axes, Resampler, Sizes

_PER_AXIS = ("kernel_size", "stride", "padding", "dilation")


def _refuse_indices(return_indices: bool) -> None:
    if flag(return_indices, "return_indices"):
        raise ValueError("return_indices must be False: a layer returns one array")


class _SlidingPool(Resampler):
    kernel_size: Axes
    stride: Axes
    padding: Axes
    dilation: Axes

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        stride = kernel_size if stride is None else stride
        for name, value in zip(_PER_AXIS, (kernel_size, stride, padding, dilation), strict=True):
            setattr(self, name, value)
        self.ceil_mode = flag(ceil_mode, "ceil_mode")
        extents = self._extents()
        if max(*extents, *self.stride, *self.dilation) > LONGEST_AXIS:
            raise ValueError(f"windows and strides must be at most {LONGEST_AXIS}, got {self!r}")
        if any(2 * pad > extent for pad, extent in zip(self.padding, extents, strict=True)):
            raise ValueError(f"padding must be at most half of the window {extents}, got {padding}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PER_AXIS:
            value = per_axis(value, name, self._rank, minimum=int(name != "padding"))
        super().__setattr__(name, value)

    def _extents(self) -> Axes:
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel_size, self.dilation, strict=True))

    def _sizes(self, shape: Axes) -> Axes:
        sizes = []
        for n, extent, stride, pad in zip(
            shape, self._extents(), self.stride, self.padding, strict=True
        ):
            last = (n + 2 * pad - extent + (stride - 1) * self.ceil_mode) // stride
            sizes.append(max(min(last, (n + pad - 1) // stride) + 1, 0))  # None starts in padding.
        return tuple(sizes)

    def _windows(
        self, shape: Axes, maximum: bool = False, count_padding: bool = False, divisor: int = 0
    ) -> Resampling:
        sizes = self._sizes(shape)
        if 0 in sizes:
            raise ValueError(f"x has spatial shape {shape}, which is too small for {self!r}")
        return Resampling(
            "sliding",
            shape,
            sizes,
            kernel=self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            maximum=maximum,
            count_padding=count_padding,
            divisor=divisor,
        )

    def _output_length(self, length: int) -> int:
        return self._sizes((length,))[0]

    def _passes_end(self) -> bool:
        return self.ceil_mode or any(self.padding)

    def extra_repr(self) -> str:
        """Return the window, and the options that are not at their defaults."""
        options = [f"kernel_size={self.kernel_size}", f"stride={self.stride}"]
        options += [f"padding={self.padding}"] * any(self.padding)
        options += [f"dilation={self.dilation}"] * (max(self.dilation) > 1)
        return ", ".join(options + ["ceil_mode=True"] * self.ceil_mode)


class _MaxPool(_SlidingPool):
    _takes_relu = _commutes_with_relu = True

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        _refuse_indices(return_indices)
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode)

    def _plan(self, shape: Axes) -> Resampling:
        return self._windows(shape, maximum=True)

    def _neutral_padding(self) -> float:
        return -math.inf


class _AvgPool(_SlidingPool):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.count_include_pad = flag(count_include_pad, "count_include_pad")
        self.divisor_override = (
            None if divisor_override is None else integer(divisor_override, "divisor_override")
        )
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)

    def _plan(self, shape: Axes) -> Resampling:
        divisor = self.divisor_override or 0
        return self._windows(shape, count_padding=self.count_include_pad, divisor=divisor)

    def _neutral_padding(self) -> float | None:
        return 0 if self.count_include_pad and not self.ceil_mode else None

    def extra_repr(self) -> str:
        """Return the window, and the options that are not at their defaults."""
        options = [super().extra_repr()] + ["count_include_pad=False"] * (
            not self.count_include_pad
        )
        options += [f"divisor_override={self.divisor_override}"] * bool(self.divisor_override)
        return ", ".join(options)


class _AdaptivePool(Resampler):
    _maximum: ClassVar[bool] = False

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        free = []  # The axes that keep their size.
        if isinstance(output_size, (tuple, list)):
            free = [axis for axis, size in enumerate(output_size) if size is None]
            output_size = [1 if size is None else size for size in output_size]
        sizes = per_axis(output_size, "output_size", self._rank)
        if max(sizes) > LONGEST_AXIS:
            raise ValueError(f"output_size must be at most {LONGEST_AXIS}, got {sizes}")
        self.output_size = tuple(None if axis in free else n for axis, n in enumerate(sizes))

    def _plan(self, shape: Axes) -> Resampling:
        sizes = tuple(size or n for size, n in zip(self.output_size, shape, strict=True))
        return Resampling("adaptive", shape, sizes, maximum=self._maximum)

    def _output_length(self, length: int) -> int | None:
        return None if self.output_size[0] else length

    def _neutral_padding(self) -> float | None:
        if self.output_size != (1,):
            return None
        return -math.inf if self._maximum else 0

    def _without_padding(self, y: Box, lengths: Array, total: int) -> Box:
        counts = lengths.reshape(-1, *[1] * (y.ndim - 1))
        gain = 1 if self._maximum else (total / np.maximum(counts, 1)).astype(y.dtype)

        def corrected(array: Array) -> Array:
            return np.where(counts > 0, array * gain, 0)

        return y.derive(finished(y.run, corrected(y.value)), corrected, None)

    def extra_repr(self) -> str:
        """Return the output's size."""
        return "" if self._drops_space else f"output_size={self.output_size}"


class _AdaptiveMaxPool(_AdaptivePool):
    _maximum = _takes_relu = _commutes_with_relu = True

    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        _refuse_indices(return_indices)
        super().__init__(output_size)


class _GlobalAvgPool(_AdaptivePool):
    _drops_space = True

    def __init__(self) -> None:
        super().__init__(1)


class MaxPool1d(_MaxPool):
    """The maximum of each window of (N, C, L).

    The first of equal cells gets the gradient, and a NaN beats any number.

    Parameters
    ----------
    kernel_size, stride, padding, dilation : int or sequence of int
        The stride is the kernel's size by default. Padding is at most half a window.
    return_indices : False
        The places of the maxima are not available.
    ceil_mode : bool
        Keep a last window that runs past the end.

    Examples
    --------
    >>> MaxPool1d(2)([[[1.0, 3.0, 2.0, 0.0]]])
    array([[[3., 2.]]])
    """

    _rank = 1
    _time = Time.WINDOWS


class MaxPool2d(_MaxPool):
    """The maximum of each window of (N, C, H, W); see `MaxPool1d`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """The maximum of each window of (N, C, D, H, W); see `MaxPool1d`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of (N, C, L).

    Parameters
    ----------
    kernel_size, stride, padding : int or sequence of int
        The stride is the kernel's size by default. Padding is at most half a window.
    ceil_mode : bool
        Keep a last window that runs past the end.
    count_include_pad : bool
        Count the padding as zeros, rather than leave it out.
    divisor_override : int, optional
        Divide each sum by this, rather than by its number of cells.

    Examples
    --------
    >>> AvgPool1d(2)([[[1.0, 3.0, 2.0, 0.0]]])
    array([[[2., 1.]]])
    """

    _rank = 1
    _time = Time.WINDOWS


class AvgPool2d(_AvgPool):
    """The mean of each window of (N, C, H, W); see `AvgPool1d`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of (N, C, D, H, W); see `AvgPool1d`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptivePool):
    """Means over (N, C, L), in as many windows as `output_size` says.

    Window i of m runs from ``floor(i * L / m)`` up to ``ceil((i + 1) * L / m)``.

    Parameters
    ----------
    output_size : int or sequence of int or None
        None leaves an axis as it is.
    """

    _rank = 1
    _time = Time.WINDOWS


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means over (N, C, H, W), to a given `output_size`; see `AdaptiveAvgPool1d`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptivePool):
    """Means over (N, C, D, H, W), to a given `output_size`; see `AdaptiveAvgPool1d`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima over (N, C, L), in the windows of `AdaptiveAvgPool1d`."""

    _rank = 1
    _time = Time.WINDOWS


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Maxima over (N, C, H, W), to a given `output_size`; see `AdaptiveMaxPool1d`."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Maxima over (N, C, D, H, W), to a given `output_size`; see `AdaptiveMaxPool1d`."""

    _rank = 3


class GlobalAvgPool1d(_GlobalAvgPool):
    """The mean of each channel: (N, C, L) gives (N, C).

    Examples
    --------
    >>> GlobalAvgPool1d()([[[1.0, 3.0], [2.0, 0.0]]])
    array([[2., 1.]])
    """

    _rank = 1
    _time = Time.WINDOWS


class GlobalAvgPool2d(_GlobalAvgPool):
    """The mean of each channel: (N, C, H, W) gives (N, C)."""

    _rank = 2


class GlobalAvgPool3d(_GlobalAvgPool):
    """The mean of each channel: (N, C, D, H, W) gives (N, C)."""

    _rank = 3
