"""Losses. Each returns its value and its gradient with respect to the model's output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund import _native
from cfund._checks import Array, as_array, c_ordered, compute_dtype, integer, one_of, real
from cfund._core.tracer import Tracer
from cfund._native import SATURATED_SLOPE
from cfund._time.steps import check_lengths

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


_REDUCTIONS = ("mean", "sum", "none")
# Options that are left as these very objects need no checks, which outlast a small batch's loss.
_MEAN, _NO_LABEL, _NO_SMOOTHING = "mean", -100, 0.0
_LOG_FLOOR = -100.0  # PyTorch's floor under log p, which keeps a certain mistake finite.
_SUM_TOLERANCE = 1e-2  # Wide enough for probabilities that were stored in half precision.


class WeightedMean(float):
    """A mean whose divisor is not the number of positions. Averages over batches need it."""

    share: float  # The divisor over the number of positions.


def mean_over(value: float, total: float, positions: int) -> float:
    """Return `value`, a mean that has divided by `total`, marked if that is not `positions`."""
    if total == positions:
        return value
    mean = WeightedMean(value)
    mean.share = total / positions
    return mean


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    axis: int | None = None,
    lengths: ArrayLike | None = None,
    ignore_index: int = _NO_LABEL,
    reduction: str = _MEAN,
    label_smoothing: float = _NO_SMOOTHING,
) -> tuple[Any, Array]:
    """Return the mean of ``-log softmax(input)[target]``, and its gradient.

    Parameters
    ----------
    input : array_like
        Logits: ``(classes,)``, ``(N, classes)``, or any shape with `axis`.
    target : array_like
        Integer labels, shaped as `input` without its class axis; or class probabilities,
        shaped as `input`.
    weight : array_like, optional
        A weight for each class. With labels, the mean divides by the sum of their weights.
    axis : int, optional
        The class axis. It is required above two dimensions: 1 after a convolution, -1 after a
        recurrent layer.
    lengths : array_like of int, optional
        The true length of each sequence, for labels shaped ``(N, T, ...)``. Later steps count
        for nothing, whatever they hold.
    ignore_index : int
        A label that counts for nothing.
    reduction : {"mean", "sum", "none"}
        With ``"none"`` the value is an array, and the gradient is that of its sum.
    label_smoothing : float
        The share of each target that is spread evenly over the classes.

    Returns
    -------
    value : float
        Zero if nothing counts.
    gradient : ndarray
        Shaped as `input`.

    Examples
    --------
    >>> value, gradient = cross_entropy([[0.0, 0.0]], [1])
    >>> round(value, 4), gradient
    (0.6931, array([[ 0.5, -0.5]]))
    """
    is_default = weight is None and lengths is None and axis is None and reduction is _MEAN
    is_default &= ignore_index is _NO_LABEL and label_smoothing is _NO_SMOOTHING
    if is_default and (quick := _native.mean_cross_entropy(input, target)):
        return quick
    logits, target = _as_output(input), as_array(target, "target")
    axis = class_axis(logits, axis)
    one_of(reduction, "reduction", _REDUCTIONS)
    smoothing = real(label_smoothing, "label_smoothing", 0, 1)
    integer(ignore_index, "ignore_index", -(2**63))
    soft = is_distribution(target, logits.shape, axis)

    # From here on there is one row of logits for each position that counts.
    moved = logits if axis == logits.ndim - 1 else np.moveaxis(logits, axis, -1)
    positions, classes = moved.shape[:-1], moved.shape[-1]
    rows = moved.reshape(-1, classes)
    target = np.moveaxis(target, axis, -1).reshape(rows.shape) if soft else target.reshape(-1)
    counted = None if lengths is None else _within(lengths, positions, 1).reshape(-1)
    if not soft and (ignored := target == ignore_index).any():
        counted = ~ignored if counted is None else counted & ~ignored
    if counted is not None:
        rows, target = rows[counted], target[counted]

    weights = None if weight is None else _class_weights(weight, classes, rows.dtype)
    target = _as_distribution(target, rows.dtype) if soft else _as_labels(target, classes)
    total = len(rows) if soft or weights is None else float(weights[target].sum(dtype=float))
    scale = 1 / total if reduction == "mean" and total else 1.0
    if soft or smoothing:
        losses, gradient = _against_distributions(rows, target, weights, smoothing, scale)
    else:
        rows, target = c_ordered(rows), c_ordered(target)
        losses, gradient = _native.cross_entropy(rows, target, weights, scale)

    gradient = _scatter(gradient, counted).reshape(moved.shape)
    if moved is not logits:
        gradient = np.moveaxis(gradient, -1, axis)
    if reduction == "none":
        return _scatter(losses, counted).reshape(positions), gradient
    value = float(losses.sum(dtype=float)) * scale
    if reduction == "mean":
        value = mean_over(value, total, logits.size // classes)
    return value, gradient


@np.errstate(all="ignore")
def _against_distributions(
    rows: Array, target: Array, weights: Array | None, smoothing: float, scale: float
) -> tuple[Array, Array]:
    """Return ``-Σ q log p`` for each row, and `scale` times ``p Σq - q``; q is weighted."""
    classes = rows.shape[1]
    if target.ndim == 1:
        target = (target[:, None] == np.arange(classes)).astype(rows.dtype)
    q = target * (1 - smoothing) + smoothing / classes
    if weights is not None:
        q *= weights
    log_p = rows - rows.max(axis=1, keepdims=True)
    log_p[rows == np.inf] = 0  # An infinite logit takes all the weight.
    log_p -= np.log(np.exp(log_p).sum(axis=1, keepdims=True))
    losses = -(q * log_p).sum(axis=1, where=q != 0)  # 0 log 0 is 0, for classes masked by -inf.
    return losses, (np.exp(log_p) * q.sum(axis=1, keepdims=True) - q) * scale


def mse_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_axis: int = 1,
    reduction: str = _MEAN,
) -> tuple[Any, Array]:
    """Return the mean of ``(input - target)²``, and its gradient.

    Parameters
    ----------
    input, target : array_like
        Of one shape: a loss never broadcasts them.
    weight : array_like, optional
        A weight for each element, or for the trailing axes. The mean divides by their sum.
    lengths : array_like of int, optional
        The true length of each sequence. Later steps count for nothing, whatever they hold.
    time_axis : int
        The axis that `lengths` measures: 1 for ``(N, T, C)``, 2 for ``(N, C, T)``.
    reduction : {"mean", "sum", "none"}
        With ``"none"`` the value is an array, and the gradient is that of its sum.

    Returns
    -------
    value : float
    gradient : ndarray

    Examples
    --------
    >>> mse_loss([1.0, 2.0], [1.0, 4.0])
    (2.0, array([ 0., -2.]))
    """
    is_default = weight is None and lengths is None and reduction is _MEAN
    if is_default and (quick := _native.mean_squared_error(input, target)):
        return quick
    terms = _Terms(input, target, lengths, time_axis, reduction)
    weights = terms.weights(weight, "weight")
    if weights is not None:
        terms.total = float(weights.sum(dtype=float))
    return terms.by_kernel(False, weights, None)


@np.errstate(all="ignore")
def binary_cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    time_axis: int = 1,
    reduction: str = "mean",
) -> tuple[Any, Array]:
    """Return the mean of ``-y log p - (1 - y) log(1 - p)`` for probabilities, and its gradient.

    Each logarithm stops at -100. After a sigmoid, the logit's gradient is ``p - y`` even where p
    has rounded to 0 or 1.

    Parameters
    ----------
    input, target : array_like
        Probabilities p and targets y, both from 0 to 1 and of one shape.
    weight : array_like, optional
        A factor for each element, or for the trailing axes.
    lengths, time_axis, reduction
        As in `mse_loss`.

    Returns
    -------
    value : float
    gradient : ndarray

    Examples
    --------
    >>> value, gradient = binary_cross_entropy([0.5], [1])
    >>> round(value, 4), gradient
    (0.6931, array([-2.]))
    """
    terms = _Terms(input, target, lengths, time_axis, reduction)
    p, y = terms.output, terms.target
    _check_unit_range(p, "input", "; for logits, use binary_cross_entropy_with_logits")
    _check_unit_range(y, "target")
    losses = (y - 1) * np.maximum(np.log1p(-p), _LOG_FLOOR) - y * np.maximum(np.log(p), _LOG_FLOOR)
    # The divisor is the very slope that a sigmoid's backward pass multiplies by.
    spread, limits = p * (1 - p), np.finfo(p.dtype)
    slopes = (p - y) / np.where(spread < limits.tiny, SATURATED_SLOPE, spread)
    if (weights := terms.weights(weight, "weight")) is not None:
        losses, slopes = losses * weights, slopes * weights
    value = losses if reduction == "none" else float(losses.sum(dtype=float))
    return terms.result(value, np.clip(slopes * terms.scale, limits.min, limits.max))


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    pos_weight: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    time_axis: int = 1,
    reduction: str = "mean",
) -> tuple[Any, Array]:
    """Return the binary cross-entropy of ``sigmoid(input)``, and its gradient.

    Parameters
    ----------
    input, target : array_like
        Logits, and targets from 0 to 1, of one shape.
    weight : array_like, optional
        A factor for each element, or for the trailing axes.
    pos_weight : array_like, optional
        A factor for the positive class: a number, or one for each label on the last axis.
    lengths, time_axis, reduction
        As in `mse_loss`.

    Returns
    -------
    value : float
    gradient : ndarray

    Examples
    --------
    >>> value, gradient = binary_cross_entropy_with_logits([0.0], [1])
    >>> round(value, 4), gradient
    (0.6931, array([-0.5]))
    """
    terms = _Terms(input, target, lengths, time_axis, reduction)
    _check_unit_range(terms.target, "target")
    weights, boosts = terms.weights(weight, "weight"), terms.weights(pos_weight, "pos_weight")
    return terms.by_kernel(True, weights, boosts)


class _Terms:
    """The elements that count in a loss which compares output and target one by one."""

    def __init__(
        self,
        input: ArrayLike,
        target: ArrayLike,
        lengths: ArrayLike | None,
        time_axis: int,
        reduction: str,
    ) -> None:
        output, target = _as_output(input), as_array(target, "target")
        check_same_shape(output, target)
        self.shape, self.dtype = output.shape, output.dtype
        self.reduction = one_of(reduction, "reduction", _REDUCTIONS)
        self.counted = None if lengths is None else _within(lengths, self.shape, time_axis)
        self.output, self.target = self._select(output), self._select(target)
        self.total: float = self.output.size  # What a mean divides by.

    def _select(self, array: Array) -> Array:
        chosen = np.atleast_1d(array) if self.counted is None else array[self.counted]
        return chosen.astype(self.dtype, copy=not chosen.flags.aligned)

    def weights(self, value: ArrayLike | None, name: str) -> Array | None:
        """Return a weight for each element that counts."""
        if value is None:
            return None
        array = _as_weights(value, name)
        try:
            return self._select(np.broadcast_to(array, self.shape))
        except ValueError:
            raise ValueError(
                f"{name} must fit the trailing axes of input, {self.shape}, got {array.shape}"
            ) from None

    @property
    def scale(self) -> float:
        """What multiplies the sum of the losses."""
        return 1 / self.total if self.reduction == "mean" and self.total else 1.0

    def by_kernel(
        self, logistic: bool, weights: Array | None, positive_weights: Array | None
    ) -> tuple[Any, Array]:
        """Return the squared or the logistic loss, and its gradient."""
        arrays = self.output, self.target, weights, positive_weights
        value, gradient = _native.pairwise_loss(
            logistic, *arrays, self.scale, self.reduction == "none"
        )
        return self.result(value, gradient)

    def result(self, value: float | Array, gradient: Array) -> tuple[Any, Array]:
        """Return the loss, from the sum or each of its terms, and the gradient in full shape."""
        gradient = _scatter(gradient, self.counted).reshape(self.shape)
        if not isinstance(value, float):
            return _scatter(value, self.counted).reshape(self.shape), gradient
        if self.reduction == "mean":
            value = mean_over(value * self.scale, self.total, gradient.size)
        return value, gradient


def check_same_shape(output: Array, target: Array) -> None:
    """Refuse shapes such as (N, 1) and (N,), which NumPy would broadcast to (N, N)."""
    if target.shape != output.shape:
        raise ValueError(
            f"target must have the shape of input, {output.shape}, got {target.shape}; "
            "a loss never broadcasts, so reshape one of them"
        )


def class_axis(logits: Array, axis: int | None) -> int:
    """Return the class axis of `logits`, counted from the front."""
    if logits.ndim == 0:
        raise ValueError("input must have a class axis, got a single number")
    if axis is None and logits.ndim > 2:
        raise ValueError(
            f"axis is needed for input of shape {logits.shape}: axis=1 for (N, classes, ...), "
            "axis=-1 for (N, T, classes). In fit, pass functools.partial(function, axis=...)"
        )
    axis = -1 if axis is None else integer(axis, "axis", -logits.ndim)
    if axis >= logits.ndim:
        raise ValueError(f"axis must be below {logits.ndim} for shape {logits.shape}, got {axis}")
    if logits.shape[axis] < 2:
        raise ValueError(
            f"input must have at least 2 classes on axis {axis}, got shape {logits.shape}; "
            "one logit calls for binary_cross_entropy_with_logits or binary_accuracy"
        )
    return axis % logits.ndim


def is_distribution(target: Array, shape: tuple[int, ...], axis: int) -> bool:
    """Tell class probabilities from labels by their shape, and refuse what is neither."""
    positions = shape[:axis] + shape[axis + 1 :]
    if target.shape not in (shape, positions):
        raise ValueError(
            f"target must be labels of shape {positions} or probabilities of shape {shape}, "
            f"got shape {target.shape}"
        )
    return target.ndim == len(shape)


def _as_output(input: ArrayLike) -> Array:
    if type(input) is Tracer:
        raise TypeError(
            "this loss returns its value and its gradient, for plain arrays; inside a function "
            "that is being differentiated, use the one in nn.functional"
        )
    array = as_array(input, "input")
    return array.astype(compute_dtype(input=array), copy=False)


def _as_labels(target: Array, classes: int) -> Array:
    if target.dtype.kind == "f" and target.size:
        raise TypeError(f"target must hold integer labels, got {target.dtype}; use .astype(int)")
    labels = target.astype(np.intp, copy=False)
    if labels.size and (outside := labels.view(np.uintp) >= classes).any():
        raise ValueError(
            f"target must hold labels from 0 to {classes - 1}, got {target[outside][0]}"
        )
    return labels


def _as_distribution(target: Array, dtype: np.dtype[Any]) -> Array:
    _check_unit_range(target, "target")
    sums = target.sum(axis=1, dtype=float)
    if (wrong := np.abs(sums - 1) > _SUM_TOLERANCE).any():
        raise ValueError(
            "target has the shape of input, so it must hold probabilities that sum to 1, got a "
            f"sum of {sums[wrong][0]:g}; for several labels use binary_cross_entropy_with_logits"
        )
    return target.astype(dtype, copy=False)


def _as_weights(value: ArrayLike, name: str) -> Array:
    array = as_array(value, name)
    if (wrong := ~(np.isfinite(array) & (array >= 0))).any():
        raise ValueError(f"{name} must be finite and not negative, got {array[wrong][0]}")
    return array


def _class_weights(weight: ArrayLike, classes: int, dtype: np.dtype[Any]) -> Array:
    array = _as_weights(weight, "weight")
    if array.shape != (classes,):
        raise ValueError(f"weight must have shape ({classes},), one a class, got {array.shape}")
    return array.astype(dtype)


def _check_unit_range(array: Array, name: str, advice: str = "") -> None:
    """Refuse values outside [0, 1]. NaN passes, to come out as a NaN loss."""
    low, high = array.min(initial=0), array.max(initial=0)
    if low < 0 or high > 1:
        raise ValueError(f"{name} must lie from 0 to 1, got {low if low < 0 else high}{advice}")


def _within(lengths: ArrayLike, shape: tuple[int, ...], time_axis: int) -> Array:
    """Return a mask of `shape` that is true before the end of each sequence."""
    axis = integer(time_axis, "time_axis", -len(shape))
    axis += len(shape) * (axis < 0)
    if not 0 < axis < len(shape):
        raise ValueError(
            f"lengths needs samples on axis 0 and time on axis {time_axis}, got shape {shape}"
        )
    mask = np.arange(shape[axis]) < check_lengths(lengths, shape[0], shape[axis])[:, None]
    others = [other for other in range(1, len(shape)) if other != axis]
    return np.broadcast_to(np.expand_dims(mask, others), shape)


def _scatter(values: Array, counted: Array | None) -> Array:
    """Put `values` back at the positions that count, with zeros at the others."""
    if counted is None:
        return values
    full = np.zeros(counted.shape + values.shape[1:], values.dtype)
    full[counted] = values
    return full
