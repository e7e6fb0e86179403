"""The convolution and its gradients in plain float64 NumPy, one tap at a time."""

import numpy as np

NUMPY_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _per_axis(value, rank):
    return (value,) * rank if isinstance(value, int) else tuple(value)


def _pads(padding, sizes, spans, strides):
    if padding == "causal":
        return [(span - 1, 0) for span in spans]
    if padding == "same":
        axes = zip(sizes, spans, strides, strict=True)
        totals = [max((-(-n // s) - 1) * s + span - n, 0) for n, span, s in axes]
        return [(total // 2, total - total // 2) for total in totals]
    padding = _per_axis(0 if padding == "valid" else padding, len(sizes))
    return [_per_axis(axis, 2) for axis in padding]


def conv(x, w, bias=None, dy=None, stride=1, padding=0, dilation=1, groups=1, padding_mode="zeros"):
    """Return y or, given dy, (dx, dw, dbias)."""
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    rank, n = w.ndim - 2, len(x)
    strides, dilations = _per_axis(stride, rank), _per_axis(dilation, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], dilations, strict=True)]
    pads = [(0, 0), (0, 0), *_pads(padding, x.shape[2:], spans, strides)]
    padded = np.pad(x, pads, NUMPY_MODES[padding_mode])
    out = [(m - k) // s + 1 for m, k, s in zip(padded.shape[2:], spans, strides, strict=True)]
    pixels, ins, outs = int(np.prod(out)), w.shape[1], len(w) // groups

    y, dpadded, dw = np.zeros((n, groups, outs, pixels)), np.zeros_like(padded), np.zeros_like(w)
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, dilations, strides, out, strict=True)
        window = (..., *(slice(t * d, t * d + (m - 1) * s + 1, s) for t, d, s, m in axes))
        cells = padded[window].reshape(n, groups, ins, pixels)
        matrix = w[..., *tap].reshape(groups, outs, ins)
        if dy is None:
            y += matrix @ cells
        else:
            grouped = np.asarray(dy, np.float64).reshape(y.shape)
            dpadded[window] += (matrix.mT @ grouped).reshape(n, groups * ins, *out)
            dw[..., *tap] = (grouped @ cells.mT).sum(0).reshape(w.shape[:2])
    if dy is None:
        y = y.reshape(n, len(w), *out)
        return y if bias is None else y + np.reshape(bias, (-1, *[1] * rank))

    # Each padded cell sends its gradient to the cell that it copies; zeros send it to slot 0.
    origins = np.pad(np.arange(1, x.size + 1).reshape(x.shape), pads, NUMPY_MODES[padding_mode])
    dx = np.bincount(origins.ravel(), dpadded.ravel(), x.size + 1)[1:].reshape(x.shape)
    return dx, dw, grouped.sum((0, 3)).ravel()


def conv_transpose(x, w, bias=None, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    """Spread every input over its window, and crop."""
    x, w = np.asarray(x, np.float64), np.asarray(w, np.float64)
    rank, n, sizes = w.ndim - 2, len(x), x.shape[2:]
    strides, dilations = _per_axis(stride, rank), _per_axis(dilation, rank)
    axes = zip(sizes, w.shape[2:], strides, dilations, _per_axis(output_padding, rank), strict=True)
    full = [(m - 1) * s + (k - 1) * d + 1 + extra for m, k, s, d, extra in axes]
    y = np.zeros((n, w.shape[1] * groups, *full))
    for tap in np.ndindex(w.shape[2:]):
        axes = zip(tap, dilations, strides, sizes, strict=True)
        window = (..., *(slice(t * d, t * d + (m - 1) * s + 1, s) for t, d, s, m in axes))
        matrix = w[..., *tap].reshape(groups, -1, w.shape[1])
        spread = matrix.mT @ x.reshape(n, groups, matrix.shape[1], int(np.prod(sizes)))
        y[window] += spread.reshape(*y.shape[:2], *sizes)
    pads = _pads(padding, sizes, None, None)
    y = y[..., *(slice(before, m - after) for m, (before, after) in zip(full, pads, strict=True))]
    return y if bias is None else y + np.reshape(bias, (-1, *[1] * rank))
