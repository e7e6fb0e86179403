"""Seeded convolutions, and the comparison with the reference."""

import numpy as np

import cfund
from cfund._convolution import conv_options
from cfund._convolution.filter import plan_for
from cfund._native import FORWARD, TRANSPOSED, WEIGHT_GRADIENT
from tests.convolution import reference
from tests.support import assert_close, channels_last, threads


def operands(x_shape, w_shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, dtype) for shape in (x_shape, w_shape, w_shape[:1])]


def algorithms(x, w, **options):
    """What the three passes use, on channels-last arrays."""
    options = conv_options(w.ndim - 2, **options)
    return tuple(
        plan_for(which, x.dtype, x.shape, w.shape, options, True, True, None, False, 1).algorithm
        for which in (FORWARD, TRANSPOSED, WEIGHT_GRADIENT)
    )


def check_all_passes(x, w, bias, method="auto", **options):
    """All results are near the reference, with the same bits in any layout and thread count."""
    y = reference.conv(x, w, bias, **options)
    # A mean keeps the sums from cancelling, which would leave no largest value to compare with.
    dy = np.random.default_rng(1).standard_normal(y.shape, x.dtype) + x.dtype.type(0.3)
    expected = (y, *reference.conv(x, w, dy=dy, **options))

    def results(arrange, count):
        with threads(count):
            return (
                cfund.conv(arrange(x), w, bias, method=method, **options),
                *cfund.conv_backward(arrange(dy), arrange(x), w, method=method, **options),
            )

    first, second = results(np.ascontiguousarray, 1), results(channels_last, 3)
    for one, other, wanted in zip(first, second, expected, strict=True):
        assert one.dtype == x.dtype
        assert_close(one, wanted)
        np.testing.assert_array_equal(one, other)
