"""Normalisations that measure each record by itself."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._checks import axis_index, integer, real
from cfund._core.axes import Shape
from cfund._core.tracer import Value, apply
from cfund._ops.elementwise import Detach
from cfund._ops.floats import float_operand
from cfund._ops.normalization import LayerNorm, trailing_shape
from cfund._ops.record_norms import ByChannel, GroupNorm, RMSNorm, Standardize, has_large_planes


def _factor(array: Any, name: str, shape: Shape, dtype: np.dtype[Any]) -> Value:
    """Return None, or an array of `shape` in `dtype`."""
    if array is None:
        return None
    array = float_operand(array, dtype, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return np.ascontiguousarray(array) if type(array) is np.ndarray else array.copy()


def by_channel(x: Value, weight: Any, bias: Any) -> Value:
    """Return ``x * weight + bias`` along axis 1, where either may be None."""
    if weight is None and bias is None:
        return x
    form = x.shape[1:2], x.dtype
    return apply(ByChannel(), x, _factor(weight, "weight", *form), _factor(bias, "bias", *form))


def layer_norm(
    input: Any,
    normalized_shape: int | Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Value:
    """Normalise over the last axes, then scale and shift; see `nn.LayerNorm`."""
    x, shape = float_operand(input), trailing_shape(normalized_shape)
    weight, bias = _factor(weight, "weight", shape, x.dtype), _factor(bias, "bias", shape, x.dtype)
    return apply(LayerNorm(shape, x.dtype, real(eps, "eps", 0)), x, weight, bias)


def group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    """Normalise each group of channels of each record, then scale and shift each channel."""
    x, groups = float_operand(input), integer(num_groups, "num_groups")
    if x.ndim < 2 or x.shape[1] % groups or not x.shape[1]:
        raise ValueError(
            f"input must be (N, C, *spatial), with a multiple of {groups} channels; got {x.shape}"
        )
    op, form = Standardize(groups, real(eps, "eps", 0)), (x.shape[1:2], x.dtype)
    if op.eps and x.dtype == np.float32 and has_large_planes(tuple(map(int, x.shape))):
        factors = _factor(weight, "weight", *form), _factor(bias, "bias", *form)
        return apply(GroupNorm(op), x, *factors)
    return by_channel(apply(op, x), weight, bias)


def instance_norm(input: Any, *, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    """Normalise each channel of each record over its spatial axes, then scale and shift it."""
    x = float_operand(input)
    if x.ndim < 3 or math.prod(x.shape[2:]) < 2:
        raise ValueError(
            f"input must be (N, C, *spatial), with several values in each channel; got {x.shape}"
        )
    return group_norm(x, max(x.shape[1], 1), weight, bias, eps)


def rms_norm(
    input: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None
) -> Value:
    """Return ``x / sqrt(mean(x²) + eps) * weight``, with the mean over the last axes."""
    x, shape = float_operand(input), trailing_shape(normalized_shape)
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"input must have a shape that ends in {shape}, got {x.shape}")
    eps = float(np.finfo(x.dtype).eps) if eps is None else real(eps, "eps", 0)
    return apply(RMSNorm(shape, eps), x, _factor(weight, "weight", shape, x.dtype))


def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    """Return ``x / max(norm(x), eps)``, with the `p`-norm along the axis `dim`."""
    x = float_operand(input)
    axis = axis_index(dim, "dim", x.ndim)
    # Divided by this constant, its powers do not overflow.
    scale = abs(apply(Detach(), x)).max(axis, keepdims=True, initial=1)
    x = x / scale
    norms = np.linalg.vector_norm(
        x, axis=axis, keepdims=True, ord=p if p == math.inf else real(p, "p")
    )
    return x / np.maximum(norms, real(eps, "eps", 0) / scale)


def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Value:
    """Return the cosine of the angle between vectors along the axis `dim`."""
    x1, x2 = np.broadcast_arrays(float_operand(x1, name="x1"), float_operand(x2, name="x2"))
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)
