"""Layers that add cells to the spatial axes, or trade channels for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from cfund._checks import integer, per_axis, real
from cfund.nn import functional
from cfund.nn._module import Module


class _Padding(Module):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value: float | None = None

    def __init__(self, padding: int | Sequence[int]) -> None:
        self.padding = per_axis(padding, "padding", 2 * self._rank, minimum=-(2**31))

    def forward(self, x: Any) -> Any:
        """Return the padded array."""
        return functional.pad(x, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        """Return the padding."""
        return f"{self.padding}" + ("" if self.value is None else f", value={self.value}")


class _ConstantPadding(_Padding):
    def __init__(self, padding: int | Sequence[int], value: float) -> None:
        super().__init__(padding)
        self.value = value if isinstance(value, float) else real(value, "value")


class ZeroPad1d(_Padding):
    """Pad the last axis with zeros.

    Parameters
    ----------
    padding : int or sequence of int
        The cells at every end; or before and after each axis, from the last axis backwards. Every
        padding layer takes it so, and a negative number trims.

    Examples
    --------
    >>> ZeroPad1d((2, 0))([[1.0, 2.0]])
    array([[0., 0., 1., 2.]])
    """

    _rank = 1


class ZeroPad2d(_Padding):
    """Pad the last two axes with zeros."""

    _rank = 2


class ZeroPad3d(_Padding):
    """Pad the last three axes with zeros."""

    _rank = 3


class ConstantPad1d(_ConstantPadding):
    """Pad the last axis with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPadding):
    """Pad the last two axes with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPadding):
    """Pad the last three axes with `value`."""

    _rank = 3


class ReflectionPad1d(_Padding):
    """Pad the last axis with the mirror image of the cells inside."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_Padding):
    """Pad the last two axes with the mirror image of the cells inside."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_Padding):
    """Pad the last three axes with the mirror image of the cells inside."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_Padding):
    """Pad the last axis with copies of the cell at the edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_Padding):
    """Pad the last two axes with copies of the cell at the edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_Padding):
    """Pad the last three axes with copies of the cell at the edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_Padding):
    """Pad the last axis with the cells from the other end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_Padding):
    """Pad the last two axes with the cells from the other end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_Padding):
    """Pad the last three axes with the cells from the other end."""

    _rank, _mode = 3, "circular"


class PixelShuffle(Module):
    """Turn (..., C * r * r, H, W) into (..., C, H * r, W * r), where r is `upscale_factor`."""

    def __init__(self, upscale_factor: int) -> None:
        self.upscale_factor = integer(upscale_factor, "upscale_factor")

    def forward(self, x: Any) -> Any:
        """Return the output."""
        return functional.pixel_shuffle(x, self.upscale_factor)

    def extra_repr(self) -> str:
        """Return the factor."""
        return str(self.upscale_factor)


class PixelUnshuffle(Module):
    """Turn (..., C, H * r, W * r) into (..., C * r * r, H, W), where r is `downscale_factor`."""

    def __init__(self, downscale_factor: int) -> None:
        self.downscale_factor = integer(downscale_factor, "downscale_factor")

    def forward(self, x: Any) -> Any:
        """Return the output."""
        return functional.pixel_unshuffle(x, self.downscale_factor)

    def extra_repr(self) -> str:
        """Return the factor."""
        return str(self.downscale_factor)
