"""Pooling in 1-D to 3-D, on (N, C, *spatial) or (C, *spatial), in the precision of the input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from cfund._checks import flag
from cfund._ops.resampling import AdaptivePool, Pool, Sizes, adaptive_pool, pool
from cfund.nn._layers.base import Layer


def _refuse_indices(return_indices: bool) -> None:
    if flag(return_indices, "return_indices"):
        raise ValueError("return_indices must be False: a layer returns one array")


class _SlidingPool(Layer):
    _rank: ClassVar[int]
    count_include_pad: bool | None = None  # A maximum has neither of these.
    divisor_override: int | None = None

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Sizes,
        dilation: Sizes,
        ceil_mode: bool,
    ) -> None:
        averages = self.count_include_pad, self.divisor_override
        op = pool(self._rank, kernel_size, stride, padding, dilation, ceil_mode, *averages)
        self.kernel_size, self.stride, self.ceil_mode = op.kernel, op.stride, op.ceil_mode
        self.padding, self.dilation = op.padding, op.dilation

    def _operation(self) -> Pool:
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return pool(self._rank, *window, self.count_include_pad, self.divisor_override)

    def extra_repr(self) -> str:
        """Return the window, and the options that are not at their defaults."""
        op = self._operation()
        options = [f"kernel_size={op.kernel}", f"stride={op.stride}"]
        options += [f"padding={op.padding}"] * any(op.padding)
        options += [f"dilation={op.dilation}"] * (max(op.dilation) > 1)
        options += ["ceil_mode=True"] * op.ceil_mode
        options += ["count_include_pad=False"] * (self.count_include_pad is False)
        return ", ".join(options + [f"divisor_override={op.divisor}"] * bool(op.divisor))


class _MaxPool(_SlidingPool):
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
        self.divisor_override = divisor_override
        super().__init__(kernel_size, stride, padding, 1, ceil_mode)


class _AdaptivePool(Layer):
    _rank: ClassVar[int]
    _maximum: ClassVar[bool] = False

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size: Any = adaptive_pool(self._rank, output_size, self._maximum).sizes

    def _operation(self) -> AdaptivePool:
        return adaptive_pool(self._rank, self.output_size, self._maximum)

    def extra_repr(self) -> str:
        """Return the output's size."""
        return f"output_size={self.output_size}"


class _AdaptiveMaxPool(_AdaptivePool):
    _maximum = True

    def __init__(
        self, output_size: int | Sequence[int | None], return_indices: bool = False
    ) -> None:
        _refuse_indices(return_indices)
        super().__init__(output_size)


class _GlobalAvgPool(Layer):
    _rank: ClassVar[int]

    def __init__(self) -> None:
        pass

    def _operation(self) -> AdaptivePool:
        return AdaptivePool(self._rank, sizes=(1,) * self._rank, drops_space=True)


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


class AdaptiveAvgPool2d(_AdaptivePool):
    """Means over (N, C, H, W), to a given `output_size`; see `AdaptiveAvgPool1d`."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptivePool):
    """Means over (N, C, D, H, W), to a given `output_size`; see `AdaptiveAvgPool1d`."""

    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Maxima over (N, C, L), in the windows of `AdaptiveAvgPool1d`."""

    _rank = 1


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


class GlobalAvgPool2d(_GlobalAvgPool):
    """The mean of each channel: (N, C, H, W) gives (N, C)."""

    _rank = 2


class GlobalAvgPool3d(_GlobalAvgPool):
    """The mean of each channel: (N, C, D, H, W) gives (N, C)."""

    _rank = 3
