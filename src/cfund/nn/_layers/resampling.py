"""Resizing."""

from __future__ import annotations

from collections.abc import Sequence

from cfund._ops.resampling import Sizes
from cfund._ops.resizing import Resize, resize
from cfund.nn._layers.base import Layer


class Upsample(Layer):
    """Resize ``(N, C, *spatial)``, with 1 to 3 spatial axes.

    Parameters
    ----------
    size : int or sequence of int, optional
        The output's spatial shape.
    scale_factor : float or sequence of float, optional
        In place of `size`: an axis of n cells gives ``floor(n * scale_factor)``.
    mode : {"nearest", "nearest-exact", "linear", "bilinear", "trilinear"}
        Output i takes input ``floor(i / scale)``, or ``floor((i + 0.5) / scale)``. The last three,
        for one, two and three spatial axes, draw a line through the cells on either side of
        ``(i + 0.5) / scale - 0.5``.
    align_corners : bool, optional
        For the linear modes: put the first and last outputs on the first and last inputs.
    recompute_scale_factor : bool, optional
        Take the scale to be the ratio of the sizes, rather than `scale_factor`.

    Examples
    --------
    >>> Upsample(scale_factor=2)([[[1.0, 2.0]]])
    array([[[1., 1., 2., 2.]]])
    >>> Upsample(scale_factor=2, mode="linear")([[[1.0, 2.0]]])
    array([[[1.  , 1.25, 1.75, 2.  ]]])
    """

    def __init__(
        self,
        size: Sizes | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        op = resize(size, scale_factor, mode, align_corners, recompute_scale_factor)
        # As plain Python values: an array of floats would count as a parameter.
        self.size, self.scale_factor, self.mode = op.size, op.factor, mode
        self.align_corners, self.recompute_scale_factor = align_corners, recompute_scale_factor

    def _operation(self) -> Resize:
        return resize(
            self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        """Return the size or the scale, and the mode."""
        amount = f"scale_factor={self.scale_factor}" if self.size is None else f"size={self.size}"
        return f"{amount}, mode={self.mode!r}" + ", align_corners=True" * bool(self.align_corners)
