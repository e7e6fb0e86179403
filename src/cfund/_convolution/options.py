"""A convolution's options, and the shapes that follow from them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from cfund._checks import integer, one_of, per_axis

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
Shape: TypeAlias = tuple[int, ...]
Pads: TypeAlias = tuple[tuple[int, int], ...]


class ConvOptions(NamedTuple):
    """Checked options, with one entry for each spatial axis."""

    stride: Shape
    padding: str | Pads
    dilation: Shape
    groups: int
    padding_mode: str
    method: str
    transposed: bool
    output_padding: Shape

    def spans(self, kernel: Shape) -> Shape:
        """Return the cells from the kernel's first tap to its last."""
        return tuple((k - 1) * d + 1 for k, d in zip(kernel, self.dilation, strict=True))

    def pads(self, sizes: Shape, kernel: Shape) -> Pads:
        """Return the cells added before and after each axis, or removed if transposed."""
        if not isinstance(self.padding, str):
            return self.padding
        pads = []
        for size, span, stride in zip(sizes, self.spans(kernel), self.stride, strict=True):
            if self.transposed:
                total = span - stride
                before = max(total, 0) // 2 if self.padding == "same" else 0
            elif self.padding == "same":
                total = max(span - 1 - (size - 1) % stride, 0)
                before = total // 2
            else:
                total = before = span - 1
            pads.append((before, total - before))
        return tuple(pads)

    def output_size(self, sizes: Shape, kernel: Shape) -> Shape:
        """Return the output's spatial shape; an entry below 1 means that the input is too small."""
        pads = [before + after for before, after in self.pads(sizes, kernel)]
        axes = zip(sizes, pads, self.spans(kernel), self.stride, self.output_padding, strict=True)
        return tuple(
            (size - 1) * stride + span - pad + extra
            if self.transposed
            else (size + pad - span) // stride + 1
            for size, pad, span, stride, extra in axes
        )

    def is_pointwise(self, kernel: Shape) -> bool:
        """Tell whether each output cell follows from the input cell in its own place alone."""
        pads = (*self.pads(kernel, kernel), self.output_padding)
        return {*kernel, *self.stride} <= {1} and not any(map(any, pads))

    def is_causal(self, sizes: Shape, kernel: Shape) -> bool:
        """Tell whether the padding keeps some axis's outputs from seeing later inputs."""
        if self.transposed:
            return self.padding == "causal"
        axes = zip(self.pads(sizes, kernel), self.spans(kernel), strict=True)
        return any(before >= span - 1 > 0 for (before, _), span in axes)

    def unpadded(self, sizes: Shape, kernel: Shape, is_forward: bool) -> tuple[Self, Pads]:
        """Return the options for an input that has been padded, and the padding."""
        is_causal = is_forward and self.is_causal(sizes, kernel)
        options = self._replace(
            padding=((0, 0),) * len(sizes),
            padding_mode="zeros",
            method="direct" if is_causal else self.method,
        )
        return options, self.pads(sizes, kernel)

    def with_padding(self, pads: Pads, sizes: Shape, kernel: Shape) -> Self:
        """Return the options with other padding, which is no reason for another algorithm."""
        is_direct = self.is_direct(sizes, kernel)
        return self._replace(padding=pads, method="direct" if is_direct else "any")

    def is_direct(self, sizes: Shape, kernel: Shape) -> bool:
        """Tell whether the forward pass must keep each output's bits to its own window."""
        return self.method == "direct" or (self.method == "auto" and self.is_causal(sizes, kernel))

    def adjoint(self, sizes: Shape, kernel: Shape) -> Self:
        """Return the options that take the output's gradient to the input's, with these weights."""
        pads = self.pads(sizes, kernel)
        if self.transposed:
            extras = self.output_padding
            pads = tuple((a, b - extra) for (a, b), extra in zip(pads, extras, strict=True))
            return self._replace(padding=pads, transposed=False, output_padding=(0,) * len(sizes))
        axes = zip(sizes, pads, self.spans(kernel), self.stride, strict=True)
        unread = tuple((size + sum(pad) - span) % stride for size, pad, span, stride in axes)
        return self._replace(padding=pads, transposed=True, output_padding=unread)

    def output_shape(self, x_shape: Shape, w_shape: Shape) -> Shape:
        """Return the output's shape for a batch of `x_shape`, or say why there is none."""
        rows, columns, kernel, sizes = w_shape[0], w_shape[1], w_shape[2:], x_shape[2:]
        if 0 in w_shape:
            raise ValueError(f"w must not be empty, got shape {w_shape}")
        if rows % self.groups:
            raise ValueError(f"groups={self.groups} must divide the {rows} channels on w's axis 0")
        inputs, outputs = columns * self.groups, rows
        if self.transposed:
            inputs, outputs = outputs, inputs
        if x_shape[1] != inputs:
            hint = "; channels come before the spatial axes" if x_shape[-1] == inputs else ""
            if x_shape[0] == inputs == 1 and not hint:
                hint = "; if the batch has no axis for its one channel, pass x[:, None]"
            raise ValueError(
                f"x has {x_shape[1]} channels, but weights of shape {w_shape} with "
                f"groups={self.groups} take {inputs}{hint}"
            )
        output = self.output_size(sizes, kernel)
        if any(out < min(size, 1) or out < 0 for out, size in zip(output, sizes, strict=True)):
            raise ValueError(
                f"x's spatial shape {sizes} is too small for a kernel that spans "
                f"{self.spans(kernel)} with padding {self.pads(sizes, kernel)}"
            )
        return (x_shape[0], outputs, *output)


def conv_options(
    rank: int,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    method: str = "auto",
    transposed: bool = False,
    output_padding: PerAxis = 0,
) -> ConvOptions:
    """Check the options of a convolution over `rank` spatial axes."""
    given = (stride, padding, dilation, groups, padding_mode, method, output_padding)
    # Checking takes longer than a small convolution, so plain ints and strings are remembered.
    check = _check_and_remember if _PLAIN_TYPES.issuperset(map(type, given)) else _check
    return check(rank, transposed, given)


def _check(rank: int, transposed: bool, given: tuple[Any, ...]) -> ConvOptions:
    stride, padding, dilation, groups, padding_mode, method, output_padding = given
    modes = ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")
    options = ConvOptions(
        per_axis(stride, "stride", rank),
        _check_padding(padding, rank),
        per_axis(dilation, "dilation", rank),
        integer(groups, "groups"),
        one_of(padding_mode, "padding_mode", modes),
        one_of(method, "method", ("auto", "direct")),
        transposed,
        per_axis(output_padding, "output_padding", rank, minimum=0),
    )
    limits = tuple(map(max, options.stride, options.dilation))
    if any(extra >= limit for extra, limit in zip(options.output_padding, limits, strict=True)):
        raise ValueError(
            f"output_padding must be below the stride or the dilation, {limits}; "
            f"got {output_padding!r}"
        )
    return options


_PLAIN_TYPES = frozenset({int, str})
_check_and_remember = functools.lru_cache(maxsize=256)(_check)


def _check_padding(padding: Any, rank: int) -> str | Pads:
    if isinstance(padding, str):
        name = one_of(str(padding), "padding", ("valid", "same", "causal"))
        return ((0, 0),) * rank if name == "valid" else name
    if isinstance(padding, np.ndarray):
        padding = padding.tolist()
    if not isinstance(padding, (tuple, list)):
        padding = (integer(padding, "padding", minimum=0),) * rank
    if len(padding) != rank:
        raise ValueError(
            f"padding must have one int or one (before, after) pair for each of the {rank} "
            f"spatial axes, such as {[(1, 2)] * rank}; got {padding!r}"
        )
    pairs = (per_axis(axis, "padding", 2, minimum=0) for axis in padding)
    return tuple((before, after) for before, after in pairs)
