"""Layers planned for inference, on what is hard for Winograd's inner product.

Only some CPUs take that algorithm. The others must pass all the same.
"""

import numpy as np
import pytest

from cfund import nn
from cfund._native import FORWARD, plan_conv
from tests.convolution import reference
from tests.support import assert_close

pytestmark = pytest.mark.kernel


def linear(x, w, bias=None, threads=0):
    shapes = x.shape, (len(x), len(w))
    options = {"prepacked": True, "inference": True, "threads": threads}
    kernel = plan_conv(FORWARD, x.dtype, *shapes, x.strides, True, **options)
    return kernel(x, w, bias, kernel.packer()(w, bias))


def operands(rows=37, inputs=200, outputs=150):
    rng = np.random.default_rng(inputs)
    return (rng.standard_normal((n, inputs), np.float32) for n in (rows, outputs))


def exact(x, w):
    with np.errstate(all="ignore"):
        return (x[:, None].astype(float) * w).sum(2)


@pytest.mark.parametrize("inputs", [96, 97, 98, 100, 143, 145, 4096])
@pytest.mark.parametrize(("rows", "outputs"), [(16, 128), (21, 200), (163, 113)])
def test_any_sizes(rows, inputs, outputs):
    x, w = operands(rows, inputs, outputs)
    bias = np.arange(outputs, dtype=np.float32)
    assert_close(linear(np.abs(x), w, bias), np.abs(x).astype(float) @ w.T + bias)


def test_each_pixel_and_channel_keeps_its_own_accuracy():
    x, w = operands()
    pixels, inputs, outputs = (np.geomspace(1e-3, 1e3, n, dtype="f") for n in (*x.shape, len(w)))
    x, w = x * pixels[:, None] * inputs, w * outputs[:, None] / inputs
    scales = np.outer(pixels, outputs)
    assert_close(linear(x, w) / scales, exact(x, w) / scales)


@pytest.mark.parametrize("of_x", [1e-30, 1e-17, 1, 1e17, 1e30])
@pytest.mark.parametrize("of_product", [1e-3, 1, 1e6])
def test_any_magnitudes(of_x, of_product):
    x, w = operands()
    x, w = x * of_x, w * (of_product / of_x)
    assert_close(linear(x, w), exact(x, w))


@pytest.mark.parametrize("offset", [1, 10, 30, 100, 1e4])
def test_differences_of_inputs_with_an_offset(offset):
    x, w = operands()
    w = (np.eye(*w.shape) - np.eye(*w.shape, 16)).astype(np.float32)
    assert_close(linear(x + offset, w), exact(x + offset, w))


def test_large_inputs_with_no_weight():
    x, w = operands()
    x[:, [3, 19]], w[:, [3, 19]] = 1e9, 0
    assert_close(linear(x, w), exact(x, w))


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.parametrize(("inputs", "outputs"), [(128, 128), (200, 150), (1000, 113)])
def test_a_pruned_layer_keeps_each_outputs_accuracy(inputs, outputs, threads):
    x, w = operands(163, inputs, outputs)
    x[:, 0] *= 1e6
    w[np.random.default_rng(0).random(w.shape) < 0.5] = 0
    scales = np.abs(expected := exact(x, w)).max(0).astype(np.float32)
    assert_close(linear(x, w, threads=threads) / scales, expected / scales)


@pytest.mark.parametrize(("kernel", "stride"), [(1, 1), (3, 2)])
def test_a_compiled_layer_can_be_pruned_after_it_is_planned(kernel, stride):
    class Block(nn.Module):
        def __init__(self):
            self.first = nn.Conv2d(400, 160, 1, stride, rng=0)
            self.second = nn.Conv2d(400, 160, kernel, stride, kernel // 2, rng=1)

        def forward(self, x):
            return np.tanh(self.first(x) + self.second(x))

    model, rng = Block(), np.random.default_rng(0)
    fast, x = nn.compile(model), rng.standard_normal((2, 400, 11, 12), np.float32)
    for share in (0, 0.5, 0):
        w = rng.standard_normal(model.second.weight.shape) / 100
        model.second.weight = w * (rng.random(w.shape) >= share)
        assert_close(fast(x), model(x))


def test_zeros_give_the_bias():
    x, w = operands()
    x[5], w[7], bias = 0, 0, np.linspace(1, 2, len(w), dtype=np.float32)
    y = linear(x, w, bias)
    np.testing.assert_array_equal(y[5], bias)
    np.testing.assert_allclose(y[:, 7], bias[7], rtol=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e20])
@pytest.mark.parametrize("channel", [0, 16, 32, 199])
def test_wild_values_stay_local(value, channel):
    x, w = operands()
    tame = linear(x, w)
    x[9, channel] = value
    y = linear(x, w)
    np.testing.assert_array_equal(np.delete(y, 9, 0), np.delete(tame, 9, 0))
    np.testing.assert_allclose(y[9], exact(x, w)[9], rtol=1e-4)

    x, w = operands()
    w[70, channel] = value
    y, expected = linear(x, w), exact(x, w)
    np.testing.assert_allclose(y[:, 70], expected[:, 70], rtol=1e-4)
    assert_close(np.delete(y, 70, 1), np.delete(expected, 70, 1))


def test_windows_that_take_the_plain_sum():
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(1, 70, 60), (200, 70, 3)])
    x[0, 5, 31] = 1e25
    options = {"kernel": (3,), "stride": (3,), "dilation": (1,), "pad": (0,), "prepacked": True}
    kernel = plan_conv(
        FORWARD, x.dtype, x.shape, (1, 200, 20), False, True, inference=True, **options
    )
    y, expected = kernel(x, w, None, kernel.packer()(w, None)), reference.conv(x, w, stride=3)
    for step in range(20):
        assert_close(y[..., step], expected[..., step])


def test_a_pixel_has_the_same_bits_in_any_company():
    x, w = operands(300, 200, 500)
    x[::7] += 1e3
    w -= w.mean(1, keepdims=True)
    y = linear(x, w, threads=1)
    np.testing.assert_array_equal(linear(x, w, threads=7), y)
    np.testing.assert_array_equal(linear(x[3:40], w, threads=3), y[3:40])
