"""Linear maps of vectors, of images and of tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._checks import integer
from cfund._conv_functions import conv, conv_transpose
from cfund._convolution import Padding, PerAxis, conv_options
from cfund._core.tracer import Value, apply, operand
from cfund._ops.conv import Linear
from cfund._ops.elementwise import Require
from cfund._ops.floats import float_operand
from cfund._ops.indexing import Lookup


def _matrix(weight: Any) -> Value:
    matrix = float_operand(weight, name="weight")
    if matrix.ndim != 2 or not matrix.size:
        raise ValueError(f"weight must be a matrix that is not empty, got shape {matrix.shape}")
    return matrix


def linear(input: Any, weight: Any, bias: Any = None) -> Value:
    """Return ``input @ weight.T + bias``, in the precision of `weight`."""
    weight = _matrix(weight)
    if (
        bias is not None
        and (bias := float_operand(bias, weight.dtype, "bias")).shape != weight.shape[:1]
    ):
        raise ValueError(f"bias must have shape {weight.shape[:1]}, got {bias.shape}")
    return apply(Linear(conv_options(0)), operand(input, "input"), weight, bias)


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> Value:
    """Return ``weight[input]``. The row `padding_idx` gets no gradient."""
    weight = _matrix(weight)
    if padding_idx is not None and integer(padding_idx, "padding_idx", -len(weight)) >= len(weight):
        raise ValueError(f"padding_idx must be below {len(weight)}, got {padding_idx}")
    return apply(Lookup(padding_idx), operand(input, "input"), weight)


def one_hot(input: Any, num_classes: int = -1) -> Value:
    """Return integers with a new last axis of `num_classes`, by default as many as occur."""
    labels = operand(input, "input", "iu")
    if type(num_classes) is int and num_classes == -1:
        count = int(labels.max()) + 1 if labels.size else 0
    else:
        count = integer(num_classes, "num_classes")
    is_valid = operand((labels >= 0) & (labels < count))
    apply(Require(f"input must hold labels from 0 to {count - 1}"), is_valid)
    return (labels[..., None] == np.arange(count)).astype(np.int64)


def _conv_weight(weight: Any, rank: int) -> Value:
    weight = operand(weight, "weight")
    if weight.ndim != rank + 2:
        raise ValueError(f"weight must have {rank + 2} axes, got shape {weight.shape}")
    return weight


def _conv(rank: int) -> Callable[..., Value]:
    def function(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
    ) -> Value:
        """Return `cfund.conv` of these arguments, which come in PyTorch's order."""
        options: Any = {"stride": stride, "padding": padding, "dilation": dilation}
        return conv(input, _conv_weight(weight, rank), bias, groups=groups, **options)

    return named(function, f"conv{rank}d")


def _conv_transpose(rank: int) -> Callable[..., Value]:
    def function(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        output_padding: PerAxis = 0,
        groups: int = 1,
        dilation: PerAxis = 1,
    ) -> Value:
        """Return `cfund.conv_transpose` of these arguments, which come in PyTorch's order."""
        options: Any = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
        }
        weight = _conv_weight(weight, rank)
        return conv_transpose(input, weight, bias, output_padding=output_padding, **options)

    return named(function, f"conv_transpose{rank}d")


def named(function: Callable[..., Value], name: str) -> Callable[..., Value]:
    """Give one of a family of functions its public name, by which pickle finds it too."""
    function.__name__ = function.__qualname__ = name
    return function


conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))
