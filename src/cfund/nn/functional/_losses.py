"""Losses that return their value alone. None broadcasts its target.

`reduction` is ``"mean"``, ``"sum"`` or ``"none"``. Over a padded time axis, the first two leave the
padding out.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._checks import FLOAT64, Array, as_array, compute_dtype, flag, integer, one_of, real
from cfund._core.tracer import Tracer, Value, apply, operand
from cfund._ops.ctc import CTC
from cfund._ops.elementwise import Detach, Require
from cfund._ops.floats import in_dtype
from cfund._ops.indexing import take
from cfund._ops.opaque import Losses
from cfund._time.steps import check_lengths
from cfund.nn import _losses as with_gradients
from cfund.nn.functional._activations import log_softmax


def _pair(input: Any, target: Any) -> tuple[Value, Value]:
    """Return an output and its target as floats of one shape and precision."""
    x, target = operand(input, "input"), operand(target, "target")
    with_gradients.check_same_shape(x, target)
    dtype = compute_dtype(input=x)
    return in_dtype(x, dtype), in_dtype(target, dtype)


def _reduced(losses: Value, reduction: str, weights: Any = None) -> Value:
    """Reduce the loss of each position. A mean divides by the sum of any `weights`."""
    if one_of(reduction, "reduction", ("mean", "sum", "none")) == "none":
        return losses
    if reduction == "mean" and weights is None and losses.size:
        value = losses.mean(dtype=FLOAT64)
    else:
        value = losses.sum(dtype=FLOAT64)
    if reduction == "mean" and weights is not None:
        total = (np.ones_like(losses) * weights).sum(dtype=FLOAT64)
        value = value / np.where(total == 0, 1, total)
    return value.astype(losses.dtype, copy=False) if type(value) is Tracer else float(value)


def _elementwise(
    loss: Callable[..., Any], input: Any, target: Any, reduction: str, **options: Any
) -> Value:
    """Return one of the losses that have a kernel, and that compare element with element."""
    if Tracer not in (type(input), type(target)):
        return loss(input, target, reduction=reduction, **options)[0]
    each = functools.partial(loss, reduction="none", **options)
    is_squared = loss is with_gradients.mse_loss

    def target_gradient(x: Array, target: Array, slopes: Array) -> Any:
        # Cross-entropy is linear in its target.
        return -slopes if is_squared else each(x, np.ones_like(x))[0] - each(x, np.zeros_like(x))[0]

    losses = apply(Losses(each, target_gradient), *_pair(input, target))
    return _reduced(losses, reduction, options["weight"] if is_squared else None)


def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Value:
    """Return the mean of ``(input - target)²``; see `nn.mse_loss`."""
    return _elementwise(with_gradients.mse_loss, input, target, reduction, weight=weight)


def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Value:
    """Return the mean of ``-y log p - (1 - y) log(1 - p)``; see `nn.binary_cross_entropy`."""
    return _elementwise(
        with_gradients.binary_cross_entropy, input, target, reduction, weight=weight
    )


def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Value:
    """Return the binary cross-entropy of ``sigmoid(input)``; see `nn`'s function of this name."""
    loss = with_gradients.binary_cross_entropy_with_logits
    return _elementwise(loss, input, target, reduction, weight=weight, pos_weight=pos_weight)


def _label_weights(labels: Value, weight: Any, ignore_index: int) -> Value:
    counts = labels != ignore_index
    return counts if weight is None else counts * take(weight, np.where(counts, labels, 0))


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    axis: int | None = None,
) -> Value:
    """Return the mean of ``-log softmax(input)[target]``; see `nn.cross_entropy`.

    The classes are on axis 1, as in PyTorch, unless `axis` says otherwise.
    """
    x, target = operand(input, "input"), operand(target, "target")
    axis = with_gradients.class_axis(x, int(x.ndim > 1) if axis is None else axis)
    options: Any = {"axis": axis, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    loss: Any = functools.partial(with_gradients.cross_entropy, weight=weight, **options)
    if Tracer not in (type(x), type(target)):
        return loss(x, target, reduction=reduction)[0]

    def target_gradient(x: Array, target: Array, slopes: Array) -> Any:
        log_p = np.moveaxis(log_softmax(x, axis), axis, -1) * (1 if weight is None else weight)
        return np.moveaxis(log_p * (label_smoothing - 1), -1, axis)

    is_soft = with_gradients.is_distribution(target, x.shape, axis)
    op = Losses(functools.partial(loss, reduction="none"), target_gradient, axis)
    losses = apply(op, x, target)
    return _reduced(
        losses, reduction, None if is_soft else _label_weights(target, weight, ignore_index)
    )


def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    axis: int | None = None,
) -> Value:
    """Return the mean of ``-input[target]``, for log-probabilities; see `cross_entropy`."""
    x, labels = operand(input, "input"), operand(target, "target", "iub")
    x = in_dtype(x, compute_dtype(input=x))
    axis = with_gradients.class_axis(x, int(x.ndim > 1) if axis is None else axis)
    if labels.shape != (positions := x.shape[:axis] + x.shape[axis + 1 :]):
        raise ValueError(f"target must be labels of shape {positions}, got shape {labels.shape}")
    classes = x.shape[axis]
    if weight is not None and (weight := as_array(weight, "weight")).shape != (classes,):
        raise ValueError(f"weight must have shape ({classes},), one a class, got {weight.shape}")
    counts = labels != integer(ignore_index, "ignore_index", -(2**62))
    chosen = np.where(counts, labels, 0).astype(np.intp)
    is_valid = operand((chosen >= 0) & (chosen < classes))
    apply(Require(f"target must hold labels from 0 to {classes - 1}"), is_valid)
    log_p = np.squeeze(np.take_along_axis(x, np.expand_dims(chosen, axis), axis), axis)
    weights = _label_weights(chosen, weight, -1) * counts
    return _reduced(np.where(counts, -log_p, 0) * weights.astype(x.dtype), reduction, weights)


def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Value:
    """Return the mean of ``|input - target|``."""
    x, target = _pair(input, target)
    return _reduced(abs(x - target), reduction)


def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Value:
    """Return the mean of ``d² / 2`` for errors d within `delta`, which goes on in a line beyond."""
    x, target = _pair(input, target)
    if real(delta, "delta", 0) == 0:
        raise ValueError("delta must be above 0, got 0")
    error = x - target
    slope = np.clip(apply(Detach(), error), -delta, delta)
    return _reduced(slope * (error - slope / 2), reduction)


def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Value:
    """Return `huber_loss` with ``delta=beta``, divided by `beta`."""
    if real(beta, "beta", 0) == 0:
        return l1_loss(input, target, reduction=reduction)
    return huber_loss(input, target, reduction, beta) / beta


def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Value:
    """Return the mean of ``(log(var) + (input - target)² / var) / 2``.

    Parameters
    ----------
    input, target : array_like
        The predicted means, and the observations.
    var : array_like or float
        The predicted variances: in the shape of `input`, or shared along its last axis.
    full : bool
        Add the constant ``log(2π) / 2``.
    eps : float
        The least variance. As in PyTorch, a smaller one keeps its gradient.
    reduction : {"mean", "sum", "none"}
    """
    x, target = _pair(input, target)
    var = in_dtype(operand(var, "var"), x.dtype)
    var = var[..., None] if var.ndim and var.shape == x.shape[:-1] else var
    fits = var.ndim == x.ndim and all(n in (1, m) for n, m in zip(var.shape, x.shape, strict=True))
    if var.ndim and not fits:
        raise ValueError(f"var must have the shape of input, {x.shape}, got {var.shape}")
    apply(Require("var must not be negative"), operand(~(var < 0)))
    held = apply(Detach(), var)
    var = np.where(held < real(eps, "eps", 0), eps + (var - held), var)
    constant = math.log(2 * math.pi) * flag(full, "full")
    return _reduced((np.log(var) + np.square(x - target) / var + constant) / 2, reduction)


def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Value:
    """Return the mean of ``target * (log(target) - input)``, for log-probabilities as `input`.

    ``reduction="batchmean"`` divides the sum by the number of records, which is the divergence.
    """
    x, target = _pair(input, target)
    p = np.exp(target) if flag(log_target, "log_target") else target
    log_p = target if log_target else np.log(np.where(p == 0, 1, p))
    losses = p * (np.where(p == 0, 0, log_p) - np.where((p == 0) & np.isinf(x), 0, x))
    if reduction == "batchmean":
        return _reduced(losses, "sum") / max(len(x) if x.ndim else 1, 1)
    return _reduced(losses, reduction)


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Value:
    """Return ``-log p(targets)``, summed over every way to align them with the steps.

    Parameters
    ----------
    log_probs : array_like
        (steps, batch, classes), as from `log_softmax`; or without the batch, for one record.
    targets : array_like of int
        (batch, longest), padded with anything; or the records' labels one after another.
    input_lengths, target_lengths : array_like of int
        The steps and the labels of each record.
    blank : int
        The class that stands for no label.
    reduction : {"mean", "sum", "none"}
        The mean is of each record's loss divided by its number of labels.
    zero_infinity : bool
        Give 0, and not infinity, for a record with too few steps for its labels.

    Examples
    --------
    >>> halves = np.log(np.full((2, 1, 2), 0.5))  # "a" is spelt by a-, -a and aa.
    >>> round(math.exp(-ctc_loss(halves, [[1]], [2], [1])), 6)
    0.75
    """
    x, labels = operand(log_probs, "log_probs"), as_array(targets, "targets")
    labels = as_array(labels, "targets", "iu") if labels.size else labels.astype(np.intp)
    if x.ndim not in (2, 3):
        raise ValueError(f"log_probs must be (steps, batch, classes), got shape {x.shape}")
    is_one = x.ndim == 2
    x = in_dtype(x[:, None] if is_one else x, compute_dtype(log_probs=x))
    size, batch, classes = x.shape
    steps = _counts(input_lengths, "input_lengths", batch, size)
    counts = _counts(
        target_lengths, "target_lengths", batch, labels.shape[-1] if labels.ndim else 0
    )
    is_label = np.arange(counts.max(initial=0)) < counts[:, None]
    if labels.ndim == 2 and len(labels) == batch:
        labels = labels[:, : is_label.shape[1]][is_label]
    elif is_one and labels.ndim == 1:
        labels = labels[: counts[0]]
    elif labels.shape != (counts.sum(),):
        raise ValueError(
            f"targets must be (batch, longest), or {counts.sum()} labels in a row; "
            f"got shape {labels.shape}"
        )
    if integer(blank, "blank", 0) >= classes or np.any(
        (labels < 0) | (labels >= classes) | (labels == blank)
    ):
        raise ValueError(f"blank and the targets must be different classes from 0 to {classes - 1}")
    padded = np.zeros(is_label.shape, np.intp)
    padded[is_label] = labels
    losses = apply(CTC(padded, steps, counts, blank), x)
    if flag(zero_infinity, "zero_infinity"):
        losses = np.where(np.isinf(losses), 0, losses)
    if reduction == "mean":
        losses = losses / np.maximum(counts, 1).astype(x.dtype)
    return _reduced(losses[0] if is_one else losses, reduction)


def _counts(lengths: Any, name: str, batch: int, most: int) -> Array:
    try:
        return check_lengths(np.atleast_1d(lengths), batch, most)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("lengths", name, 1)) from None
