"""The public convolution functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from cfund._checks import FLOAT32, FLOAT64, Array, as_array, compute_dtype
from cfund._convolution import Filter, Padding, PerAxis, conv_options
from cfund._core.tracer import Value, apply, operand
from cfund._ops.conv import Conv
from cfund._ops.floats import in_dtype

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

Gradients = tuple[Array, Array, Array]


def conv(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    method: str = "auto",
) -> Array:
    """Apply the convolution of neural networks, in which the kernel is not flipped.

    ``y[n, o, j] = bias[o] + Σ w[o, c, t] · x[n, c, j·stride + t·dilation − padding]``

    Parameters
    ----------
    x : array_like
        Shape ``(N, C, *spatial)`` or ``(C, *spatial)``. Channels-last memory is recognised from
        the strides.
    w : array_like
        Shape ``(out, C // groups, *kernel)``, with one to three kernel axes.
    bias : array_like, optional
        Shape ``(out,)``.
    stride, dilation : int or sequence of int
        The distance between outputs, and between taps.
    padding : int, sequence or {"valid", "same", "causal"}
        An int, one int an axis, or one ``(before, after)`` pair an axis. ``"same"`` gives
        ``ceil(n / stride)`` outputs, and puts the odd cell after. ``"causal"`` pads only before.
    groups : int
        Splits the channels into this many sets that do not mix.
    padding_mode : {"zeros", "reflect", "replicate", "circular"}
        What the padding holds.
    method : {"auto", "direct"}
        ``"direct"`` rules out Winograd's method, which ``"auto"`` takes where it is faster.

    Returns
    -------
    numpy.ndarray
        Shape ``(N, out, *output)``, or without ``N``; channels-last if `x` is. The dtype is
        float32 or float64, by NumPy's promotion, with integers counted as float64.

    See Also
    --------
    cfund.convolve : The convolution of mathematics and signal processing.
    cfund.nn.Conv2d : Keeps its weights packed between calls.

    Examples
    --------
    >>> import cfund
    >>> cfund.conv([[1.0, 2.0, 4.0, 8.0]], [[[-1.0, 1.0]]], padding="causal")
    array([[1., 1., 2., 4.]])
    """
    x, w, bias = _operands(x, w, "bias", bias)
    options = conv_options(
        w.ndim - 2,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        method=method,
    )
    _check_bias(bias, len(w))
    return apply(Conv(options), x, w, bias)  # type: ignore[no-any-return]


def conv_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    method: str = "auto",
) -> Gradients:
    """Compute the gradients of :func:`conv`.

    Parameters
    ----------
    dy : array_like
        The gradient for the output, in the output's shape.
    x, w : array_like
        As given to :func:`conv`.
    stride, padding, dilation, groups, padding_mode, method
        As given to :func:`conv`.

    Returns
    -------
    dx, dw, dbias : numpy.ndarray
        Shaped as `x`, `w` and the bias.

    Examples
    --------
    >>> import cfund
    >>> cfund.conv_backward([[1.0, 1.0]], [[1.0, 2.0, 4.0]], [[[-1.0, 1.0]]])
    (array([[-1.,  0.,  1.]]), array([[[3., 6.]]]), array([2.]))
    """
    return _gradients(
        dy,
        x,
        w,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        padding_mode=padding_mode,
        method=method,
    )


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """Apply the transposed convolution, which spreads each input over a window of outputs.

    ``y[n, o, j·stride + t·dilation − padding] += w[c, o, t] · x[n, c, j]``

    Parameters
    ----------
    x : array_like
        Shape ``(N, C, *spatial)`` or ``(C, *spatial)``.
    w : array_like
        Shape ``(C, out // groups, *kernel)``, with one to three kernel axes.
    bias : array_like, optional
        Shape ``(out,)``.
    stride, dilation, groups
        As in :func:`conv`.
    padding : int, sequence or {"valid", "same", "causal"}
        The cells removed from each end of the output. ``"same"`` and ``"causal"`` leave
        ``n * stride``; ``"causal"`` removes them only from the far end.
    output_padding : int or sequence of int
        The cells added at the far end; less than the stride or the dilation.

    Returns
    -------
    numpy.ndarray
        Shape ``(N, out, *output)``, or without ``N``; dtype and layout as in :func:`conv`.

    Examples
    --------
    >>> import cfund
    >>> cfund.conv_transpose([[1.0, 2.0]], [[[1.0, 10.0]]], stride=2)
    array([[ 1., 10.,  2., 20.]])
    """
    x, w, bias = _operands(x, w, "bias", bias)
    options = conv_options(
        w.ndim - 2,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
        transposed=True,
    )
    _check_bias(bias, w.shape[1] * options.groups)
    return apply(Conv(options), x, w, bias)  # type: ignore[no-any-return]


def conv_transpose_backward(
    dy: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Gradients:
    """Compute the gradients of :func:`conv_transpose`.

    Parameters
    ----------
    dy : array_like
        The gradient for the output, in the output's shape.
    x, w : array_like
        As given to :func:`conv_transpose`.
    stride, padding, output_padding, dilation, groups
        As given to :func:`conv_transpose`.

    Returns
    -------
    dx, dw, dbias : numpy.ndarray
        Shaped as `x`, `w` and the bias.
    """
    return _gradients(
        dy,
        x,
        w,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
        groups=groups,
        transposed=True,
    )


def _gradients(dy: ArrayLike, x: ArrayLike, w: ArrayLike, **options: Any) -> Gradients:
    x, w, dy = _operands(as_array(x, "x"), as_array(w, "w"), "dy", as_array(dy, "dy"))
    weights = Filter(w, None, conv_options(w.ndim - 2, **options))
    return cast(Gradients, weights.backward(dy, x))


def _operands(x: Value, w: Value, name: str, other: Value) -> tuple[Value, Value, Value]:
    """Return `x`, `w` and a third array, or None, in the dtype that they compute in."""
    arrays = {"x": x, "w": w} if other is None else {"x": x, "w": w, name: other}
    dtype = getattr(w, "dtype", None)
    for array in arrays.values():  # Converting takes longer than a small convolution.
        is_ready = type(array) is np.ndarray and array.dtype is dtype and array.flags.aligned
        if not (is_ready and (dtype is FLOAT32 or dtype is FLOAT64)):
            given = {name: operand(array, name) for name, array in arrays.items()}
            common = compute_dtype(**given)
            x, w, other = (*[in_dtype(array, common) for array in given.values()], None)[:3]
            break
    if not 3 <= w.ndim <= 5:
        raise ValueError(
            f"w must have two channel axes and one to three kernel axes, got shape {w.shape}"
        )
    return x, w, other


def _check_bias(bias: Array | None, outputs: int) -> None:
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(
            f"bias must have shape ({outputs},), a value for each output channel; got {bias.shape}"
        )
