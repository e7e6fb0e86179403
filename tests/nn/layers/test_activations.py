import math

import numpy as np
import pytest

from cfund import nn
from tests.nn.layers.checks import DTYPES, check_layer, check_same_bits, check_slope, normal
from tests.support import assert_close

pytestmark = pytest.mark.kernel


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def gelu(x):
    return x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def gelu_tanh(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


FUNCTIONS = {
    nn.ReLU(): lambda x: np.maximum(x, 0),
    nn.ReLU6(): lambda x: np.clip(x, 0, 6),
    nn.LeakyReLU(): lambda x: np.where(x > 0, x, 0.01 * x),
    nn.LeakyReLU(-0.5): lambda x: np.where(x > 0, x, -0.5 * x),
    nn.ELU(1.5): lambda x: np.where(x > 0, x, 1.5 * np.expm1(np.minimum(x, 0))),
    nn.Sigmoid(): sigmoid,
    nn.Tanh(): np.tanh,
    nn.SiLU(): lambda x: x * sigmoid(x),
    nn.Mish(): lambda x: x * np.tanh(np.logaddexp(x, 0)),
    nn.GELU(): gelu,
    nn.GELU("tanh"): gelu_tanh,
    nn.Hardswish(): lambda x: x * np.clip(x + 3, 0, 6) / 6,
    nn.Hardsigmoid(): lambda x: np.clip(x + 3, 0, 6) / 6,
    nn.Softplus(): lambda x: np.where(x > 20, x, np.logaddexp(x, 0)),
    nn.Softplus(3): lambda x: np.where(3 * x > 20, x, np.logaddexp(3 * x, 0) / 3),
    nn.Softplus(2, 1): lambda x: np.where(2 * x > 1, x, np.logaddexp(2 * x, 0) / 2),
}
each_activation = pytest.mark.parametrize("layer", FUNCTIONS, ids=repr)


@each_activation
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients(layer, dtype):
    x, dy = 4 * normal((3, 5, 7, 43)), normal((3, 5, 7, 43), seed=1)
    dx = layer.vjp(x)[1](dy)[0]
    check_slope(FUNCTIONS[layer], x, dy, dx)
    check_layer(layer, x.astype(dtype), FUNCTIONS[layer](x), dy, dx)
    for count in range(1, 20):
        assert np.array_equal(layer(x.ravel()[:count]), layer(x).ravel()[:count])


@each_activation
@pytest.mark.parametrize("dtype", DTYPES)
def test_extreme_inputs(layer, dtype):
    x = np.array([-1e4, -100, -30, 1e-20, 30, 100, 1e4], dtype)
    y, backward = layer.vjp(x)
    np.testing.assert_allclose(y, FUNCTIONS[layer](x.astype(float)), rtol=1e-5, atol=1e-30)
    assert np.isfinite(backward(np.ones(7))[0]).all()
    assert np.isnan(layer(np.array([1, np.nan, -1], dtype))).tolist() == [False, True, False]


@each_activation
def test_empty_and_single_values(layer):
    for x in (np.ones((0, 3)), np.array(0.25)):
        y, backward = layer.vjp(x)
        assert y.shape == backward(x)[0].shape == x.shape


@each_activation
def test_the_input_may_be_overwritten_before_backward(layer):
    x = normal(50)
    backward = layer.vjp(x)[1]
    expected = backward(np.ones(50))[0]
    x[:] = -7
    assert np.array_equal(backward(np.ones(50))[0], expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 10), (3, 37, 4, 50), (2, 3, 3000), (2, 50000), (4, 1, 2)])
def test_softmax(shape, dtype):
    x, dy = 3 * normal(shape, dtype) + dtype(1000), normal(shape, seed=1)
    for axis in range(-1, len(shape) - 1):
        log = x.astype(float) - x.max(axis, keepdims=True)
        log -= np.log(np.exp(log).sum(axis, keepdims=True))
        p = np.exp(log)
        check_layer(nn.Softmax(axis), x, p, dy, p * (dy - np.sum(dy * p, axis, keepdims=True)))
        check_layer(nn.LogSoftmax(axis), x, log, dy, dy - p * dy.sum(axis, keepdims=True))


def test_softmax_of_infinities_and_nan():
    x = np.array([[0, -np.inf, 0], [np.nan, 1, 2], [-np.inf] * 3, [np.inf, 0, 0]])
    expected = np.array([[0.5, 0, 0.5], *[[np.nan] * 3] * 2, [1, 0, 0]])
    np.testing.assert_allclose(nn.Softmax(1)(x), expected)
    np.testing.assert_allclose(np.exp(nn.LogSoftmax(0)(x.T.copy())), expected.T)
    assert nn.Softmax(1)(np.ones((0, 3))).shape == (0, 3)
    assert nn.Softmax(1)(np.ones((3, 0))).shape == (3, 0)


def test_softmax_with_lengths_leaves_the_padding_out():
    x = normal((2, 4, 6))
    y = nn.Softmax(1)(x, lengths=[6, 3])
    assert_close(y[1, :, :3], nn.Softmax(0)(x[1, :, :3]))
    over_time = nn.Sequential(nn.MaxPool1d(2), nn.Softmax(2))
    assert_close(over_time(x, lengths=[6, 4])[1:, :, :2], over_time(x[1:, :, :4]))


@pytest.mark.parametrize("activation", [None, nn.SiLU(), nn.Softplus(2, 1), nn.Softmax(1)])
def test_add_is_a_sum_and_then_the_activation(activation):
    class Residual(nn.Module):
        def __init__(self):
            self.inner, self.outer = nn.Tanh(), activation

        def forward(self, x):
            return nn.add(x, self.inner(x), self.outer)

    x, dy, outer = normal((2, 5, 40)), normal((2, 5, 40), seed=1), activation or nn.Identity()
    assert np.array_equal(Residual()(x), outer(x + nn.Tanh()(x)))
    assert np.array_equal(nn.add(x, x[0], activation), outer(x + x[0]))
    check_slope(Residual(), x, dy, Residual().vjp(x)[1](dy)[0])


@pytest.mark.parametrize("make", [nn.GELU, lambda: nn.Softmax(1), lambda: nn.LogSoftmax(-1)])
def test_same_bits_at_any_thread_count(make):
    check_same_bits(make, normal((5, 21, 31, 33), np.float32))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.ReLU()([1, 2]), TypeError, "must hold floats"),
        (lambda: nn.add([1.0], [2.0], "relu"), TypeError, "must be a layer"),
        (lambda: nn.GELU("fast"), ValueError, "approximate"),
        (lambda: nn.LeakyReLU(np.nan), ValueError, "negative_slope"),
        (lambda: nn.Softplus(0), ValueError, "beta"),
        (lambda: nn.Softmax()(np.ones((2, 3, 4))), ValueError, "dim"),
        (lambda: nn.Softmax(2)(np.ones((2, 3))), ValueError, "dim"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
