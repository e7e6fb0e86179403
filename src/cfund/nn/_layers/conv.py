"""Convolution layers, plain and transposed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Seed, integer, per_axis
from cfund._convolution import ConvOptions, Padding, PerAxis, conv_options
from cfund.nn._layers.linear import Affine

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _option(name: str) -> Any:
    return property(lambda self: getattr(self._options, name), doc=f"The layer's {name}.")


class Convolution(Affine):
    """What all convolution layers share."""

    # Read-only, since the weight's shape and its packed copies depend on them.
    stride = _option("stride")
    dilation = _option("dilation")
    groups = _option("groups")
    padding_mode = _option("padding_mode")
    output_padding = _option("output_padding")
    method = _option("method")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        bias: bool,
        options: ConvOptions,
        dtype: DTypeLike,
        rng: Seed,
    ) -> None:
        self._inputs = inputs = integer(in_channels, "in_channels")
        outputs = integer(out_channels, "out_channels")
        self._kernel = per_axis(kernel_size, "kernel_size", self._rank)
        if inputs % options.groups or outputs % options.groups:
            raise ValueError(
                f"groups must divide in_channels={inputs} and out_channels={outputs}, "
                f"got {options.groups}"
            )
        rows, columns = (inputs, outputs) if options.transposed else (outputs, inputs)
        shape = (rows, columns // options.groups, *self._kernel)
        super().__init__(shape, outputs, bias, options, dtype, rng)

    @property
    def in_channels(self) -> int:
        """The number of channels of the input."""
        return self._inputs

    @property
    def out_channels(self) -> int:
        """The number of channels of the output."""
        return self._outputs

    @property
    def kernel_size(self) -> tuple[int, ...]:
        """The number of taps on each axis."""
        return self._kernel

    @property
    def padding(self) -> Any:
        """The padding's name, or for each axis one number, or (before, after) if they differ."""
        padding = self._options.padding
        if isinstance(padding, str):
            return padding
        return tuple(before if before == after else (before, after) for before, after in padding)

    def extra_repr(self) -> str:
        """Return the sizes, and the options that are not at their defaults."""
        default = conv_options(self._rank)
        options = [
            f"{name}={getattr(self, name)!r}"
            for name in default._fields
            if name != "transposed" and getattr(self._options, name) != getattr(default, name)
        ]
        sizes = f"{self._inputs}, {self._outputs}, kernel_size={self._kernel}"
        return ", ".join([sizes, *options, *self._common_repr()])


class _Conv(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        method: str = "auto",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        options = conv_options(
            self._rank,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
            method=method,
        )
        super().__init__(in_channels, out_channels, kernel_size, bias, options, dtype, rng)


class Conv1d(_Conv):
    """Convolution over (N, C, L) or (C, L), as `cfund.conv` computes it.

    ``y[n, o, i] = bias[o] + Σ weight[o, c, k] * x[n, c, i * stride + k * dilation - before]``

    Parameters
    ----------
    in_channels, out_channels : int
    kernel_size, stride, dilation : int, or one for each axis
    padding : int, one int or (before, after) pair for each axis, "valid", "same" or "causal"
        "same" gives ``ceil(n / stride)`` outputs. A "causal" layer can run in a `Stream`.
    groups : int
        Splits the channels into this many separate convolutions.
    bias : bool
        Whether to learn a bias.
    padding_mode : {"zeros", "reflect", "replicate", "circular"}
    method : {"auto", "direct"}
        "direct" rules out Winograd's algorithm.
    dtype : float32 or float64
    rng : int or numpy.random.Generator, optional
        The source of the first weights, which are uniform within ``1 / sqrt(fan_in)``.

    Examples
    --------
    >>> Conv1d(2, 8, 3, padding="causal", rng=0)(np.ones((4, 2, 10))).shape
    (4, 8, 10)
    """

    _rank = 1


class Conv2d(_Conv):
    """Convolution over (N, C, H, W) or (C, H, W); see `Conv1d` for the arguments.

    Examples
    --------
    >>> Conv2d(3, 16, 3, stride=2, padding=1, rng=0)(np.ones((4, 3, 32, 32))).shape
    (4, 16, 16, 16)
    """

    _rank = 2


class Conv3d(_Conv):
    """Convolution over (N, C, D, H, W) or (C, D, H, W); see `Conv1d` for the arguments."""

    _rank = 3


class _ConvTranspose(Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: PerAxis = 1,
        padding_mode: str = "zeros",
        *,
        method: str = "auto",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        options = conv_options(
            self._rank,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
            method=method,
            transposed=True,
            output_padding=output_padding,
        )
        super().__init__(in_channels, out_channels, kernel_size, bias, options, dtype, rng)


class ConvTranspose1d(_ConvTranspose):
    """Transposed convolution over (N, C, L) or (C, L), as `cfund.conv_transpose` computes it.

    The weight has shape ``(in_channels, out_channels // groups, *kernel_size)``.

    Parameters
    ----------
    padding : int, one int or (before, after) pair for each axis, "valid", "same" or "causal"
        Cells cut from the output. "same" and "causal" leave ``n * stride``.
    output_padding : int, or one for each axis
        Cells added after the output, fewer than the stride or the dilation.
    in_channels, out_channels, kernel_size, stride, groups, bias, dilation, method, dtype, rng
        As in `Conv1d`.

    Examples
    --------
    >>> ConvTranspose1d(8, 2, 4, stride=2, padding=1, rng=0)(np.ones((4, 8, 10))).shape
    (4, 2, 20)
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution over (N, C, H, W) or (C, H, W); see `ConvTranspose1d`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Transposed convolution over (N, C, D, H, W) or (C, D, H, W); see `ConvTranspose1d`."""

    _rank = 3
