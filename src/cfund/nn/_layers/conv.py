"""Convolution layers, plain and transposed."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfund._cfund_core import empty
from cfund._checks import Array, Seed, integer, per_axis
from cfund._convolution import ConvOptions, Padding, PerAxis, conv_options
from cfund.nn._box import Box, finished
from cfund.nn._filters import FilterLayer
from cfund.nn._layer import Fusion, Time
from cfund.nn._run import Run

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def _option(name: str) -> Any:
    return property(lambda self: getattr(self._options, name), doc=f"The layer's {name}.")


class _Convolution(FilterLayer):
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

    def _output_length(self, length: int) -> int:
        return max(self._options.output_size((length,), self._kernel)[0], 0)

    def _passes_end(self) -> bool:
        options = self._options
        pads_after = options.padding == "same" or options.pads((1,), self._kernel)[0][1] > 0
        wraps = options.padding_mode in ("reflect", "circular")  # Its start may need the end.
        return options.transposed or pads_after or wraps

    def _neutral_padding(self) -> float | None:
        return 0 if self._options.padding_mode == "zeros" else None

    def _length_period(self) -> int:
        options = self._options
        # With a stride, the cells that "same" puts before a sequence depend on its length.
        return options.stride[0] if options.padding == "same" and not options.transposed else 1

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


class _Conv(_Convolution):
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


# What a causal convolution keeps between chunks: the input from the start of its next window on,
# and how many steps are still to come before that window, if the stride outruns the kernel.
_History = tuple[Array, int]


class _Windows(NamedTuple):
    """How a causal convolution reads a chunk that has its history before it."""

    options: ConvOptions
    span: int
    stride: int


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
    _time = Time.WINDOWS

    def _stream_fault(self) -> str | None:
        options, (span,) = self._options, self._options.spans(self._kernel)
        ((before, after),) = options.pads((1,), self._kernel)
        if before < span - 1 or after:
            return 'looks ahead; give it padding="causal"'
        if before and options.padding_mode in ("reflect", "circular"):
            return "looks ahead, to fill its padding"
        return None

    def _windows(self) -> _Windows:
        found: _Windows | None = self._cache.get("windows")
        if found is None:
            # Direct, as is the padded layer, so that no output's bits depend on later steps.
            options = self._options._replace(
                padding=((0, 0),), padding_mode="zeros", method="direct"
            )
            found = _Windows(options, options.spans(self._kernel)[0], options.stride[0])
            self._cache["windows"] = found
        return found

    def _join(
        self, chunk: Array, history: _History | None, windows: _Windows
    ) -> tuple[Array, _History | None]:
        """Return the steps from the next window's start to the chunk's end, and the new history."""
        if history is None:
            if chunk.ndim not in (2, 3) or chunk.shape[-2] != self._inputs:
                raise ValueError(
                    f"x must have shape (N, {self._inputs}, L) for {self!r}, got {chunk.shape}"
                )
            if not chunk.shape[-1]:
                return chunk.copy(), None
            ((before, _),) = self._options.pads((1,), self._kernel)
            edge = chunk[..., :1] if self._options.padding_mode == "replicate" else 0
            history = np.full_like(chunk, edge, shape=(*chunk.shape[:-1], before)), 0
        past, skip = history
        try:
            joined = np.concatenate((past, chunk[..., skip:] if skip else chunk), -1)
        except ValueError:
            raise ValueError(
                f"each chunk must have the batch and channels of the first, {past.shape[:-1]}, but "
                f"{self!r} got shape {chunk.shape}; reset the stream for a new batch"
            ) from None
        _, span, stride = windows
        length = joined.shape[-1]
        start = 0 if length < span else (length - span) // stride * stride + stride
        past = joined[..., start:]
        if start > 8 * span:  # A view would keep the whole of a long chunk.
            past = past.copy(order="K")
        if skip or start > length:
            skip = max(skip - chunk.shape[-1], start - length, 0)
        return joined, (past, skip)

    def _no_steps(self, joined: Array) -> Array:
        return empty((*joined.shape[:-2], self._outputs, 0), joined.dtype)

    def _advance(self, x: Array, state: Any, fusion: Fusion) -> tuple[Array, Any]:
        windows = self._windows()
        joined, state = self._join(self._input(x), state, windows)
        if joined.shape[-1] < windows.span:
            return self._no_steps(joined), state
        return self._infer(joined, options=windows.options, **fusion), state

    def _stream(self, run: Run, x: Box, fusion: Fusion) -> Box:
        windows, steps = self._windows(), x.steps
        assert steps is not None
        key, history = run.recall(self)
        joined, run.states[key] = self._join(self._input(x.value), history, windows)
        shift = joined.shape[-1] - x.shape[-1]  # Steps put before the chunk, or skipped if below 0.
        if steps.lengths is not None:
            counts = (steps.lengths + (shift - windows.span)) // windows.stride + 1
            steps = steps._replace(lengths=np.maximum(counts, 0))
        if joined.shape[-1] < windows.span:
            return Box(run, self._no_steps(joined), None, steps)

        def pullback(dy: Array) -> Array:
            if shift >= 0:
                return dy[..., shift:]
            return np.pad(dy, [(0, 0)] * (dy.ndim - 1) + [(-shift, 0)])

        source = x.derive(finished(run, joined), pullback, None)
        return self._apply(run, source, steps, {**fusion, "options": windows.options})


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


class _ConvTranspose(_Convolution):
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
    _time = Time.WINDOWS


class ConvTranspose2d(_ConvTranspose):
    """Transposed convolution over (N, C, H, W) or (C, H, W); see `ConvTranspose1d`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """Transposed convolution over (N, C, D, H, W) or (C, D, H, W); see `ConvTranspose1d`."""

    _rank = 3
