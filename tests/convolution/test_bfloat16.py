"""Convolutions that round their operands, against float64 sums of operands rounded in NumPy."""

import numpy as np
import pytest

from cfund._convolution import conv_options
from cfund._convolution.filter import plan_for
from cfund._native import FORWARD, TRANSPOSED, WEIGHT_GRADIENT
from tests.convolution import reference
from tests.convolution.cases import operands
from tests.support import as_bfloat16, assert_close, channels_last, needs_bfloat16

pytestmark = needs_bfloat16

# The shapes of x and w, and options. Channels are odd, or not whole vectors, on purpose.
LAYERS = [
    ((131, 161), (77, 161), {}),
    ((660, 550), (70, 550), {}),
    ((3, 96, 19, 17), (40, 96, 1, 1), {}),
    ((2, 64, 30, 31), (128, 64, 1, 1), {"stride": 2}),
    ((3, 45, 301), (62, 45, 3), {"dilation": 5, "padding": 5, "method": "direct"}),
    ((2, 47, 27, 26), (62, 47, 3, 3), {"stride": 2, "padding": 1, "method": "direct"}),
    ((2, 64, 21, 23), (96, 32, 3, 2), {"groups": 2, "padding": 1, "method": "direct"}),
    ((2, 32, 8, 11, 12), (48, 32, 2, 3, 3), {"padding": 1, "method": "direct"}),
    ((5, 66, 333), (48, 66, 1), {}),  # With many threads, a slice of dw has two channels.
    ((5, 16, 900), (64, 16, 3), {"dilation": 2, "method": "direct"}),
    ((7, 301, 3, 4), (250, 301, 1, 1), {}),  # These three are taken tap by tap in training.
    ((9, 171, 4, 5), (190, 171, 3, 3), {"padding": 1, "method": "direct"}),
    ((9, 171, 9, 8), (190, 171, 3, 3), {"stride": 2, "padding": 1, "method": "direct"}),
]
WIDE_KERNEL = (2, 5, 61, 59), (64, 5, 7, 7), {"stride": 2, "padding": 3, "method": "direct"}


def plan(which, x, w, options, source, target, threads=1, inference=False, **more):
    options = conv_options(w.ndim - 2, **options)
    given = which, x.dtype, x.shape, w.shape, options, source, target, None, inference, threads
    kernel = plan_for(*given, inference=inference, bfloat16=True, **more)
    assert kernel.algorithm == "bfloat16"
    return kernel


def forward(x, w, bias, options, threads=1, inference=True):
    kernel = plan(FORWARD, x, w, options, x.strides, True, threads, inference)
    return kernel(x, w, bias, kernel.packer()(w, bias) if inference else None)


def expected(x, w, bias, options, dy=None):
    geometry = {name: value for name, value in options.items() if name != "method"}
    return reference.conv(as_bfloat16(x), as_bfloat16(w), bias, dy, **geometry)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), [*LAYERS, WIDE_KERNEL])
def test_forward(x_shape, w_shape, options, inference):
    x, w, bias = operands(x_shape, w_shape)
    y = forward(channels_last(x), w, bias, options, 1, inference)
    assert_close(y, expected(x, w, bias, options))
    for threads in (2, 7):
        np.testing.assert_array_equal(forward(x, w, bias, options, threads, inference), y)


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), LAYERS)
def test_gradients(x_shape, w_shape, options):
    x, w, _ = operands(x_shape, w_shape)
    y_shape = expected(x, w, None, options).shape
    dy = np.random.default_rng(1).standard_normal(y_shape, np.float32)
    results = []
    for threads, layout in ((1, channels_last), (2, channels_last), (16, np.array)):
        x, dy = layout(x), layout(dy)
        dx = plan(TRANSPOSED, x, w, options, dy.strides, True, threads)(dy, w, None, None)
        dw, dbias = plan(WEIGHT_GRADIENT, x, w, options, x.strides, dy.strides, threads)(x, dy)
        results.append((dx, dw))
    want_dx, want_dw, _ = expected(x, w, None, options, as_bfloat16(dy))
    assert_close(dx, want_dx)
    assert_close(dw, want_dw)
    assert_close(dbias, dy.sum((0, *range(2, dy.ndim)), np.float64))  # It is no product.
    for other in results[:-1]:
        np.testing.assert_equal(other, results[-1])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_rows_take_the_smaller_weights(rows):
    x, w, bias = operands((rows, 2301), (70, 2301))
    assert_close(forward(x, w, bias, {}), expected(x, w, bias, {}))


def test_packing_beforehand_changes_no_bits():
    x, w, bias = operands((40, 1101), (70, 1101))
    given = FORWARD, x.dtype, x.shape, w.shape, conv_options(0), True, True, None
    kernel = plan_for(*given, prepacked=True, threads=1, bfloat16=True)
    y = kernel(x, w, bias, kernel.packer()(w, bias))
    np.testing.assert_array_equal(y, forward(x, w, bias, {}, inference=False))


def test_ties_go_to_even():
    x = np.zeros((64, 64), np.float32)
    x[0, :4] = 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1 - 2**-8
    y = forward(x, np.eye(64, dtype=np.float32), None, {})
    assert y[0, :4].tolist() == [1, 1 + 2**-6, 1 + 2**-7, -1]


def test_values_that_are_not_finite_reach_their_own_outputs_alone():
    x, w, bias = operands(*WIDE_KERNEL[:2])
    clean = forward(x, w, bias, WIDE_KERNEL[2])
    x[0, 0, 9, 9], x[1, 2, 30, 31] = np.inf, -np.inf
    x.view(np.uint32)[1, 1, 50, 7] = 0x7F800001  # A NaN, though its upper half is infinity.
    y = forward(x, w, bias, WIDE_KERNEL[2])
    with np.errstate(invalid="ignore"):
        want = reference.conv(x, w, bias, stride=2, padding=3)
    np.testing.assert_array_equal(y, np.where(np.isfinite(want), clean, want))
