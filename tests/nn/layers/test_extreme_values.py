"""Layers and losses on infinite, huge, tiny and very many values."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import cfund
from cfund import nn
from tests.support import assert_close, channels_last

pytestmark = pytest.mark.kernel
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
layouts = pytest.mark.parametrize("arrange", [np.ascontiguousarray, channels_last])
INF = np.inf


@settings(max_examples=80)
@given(
    kind=st.sampled_from(["layer", "batch", "batch, channels last"]),
    power=st.integers(-28, 33),
    offset=st.sampled_from([0, 10, 1e4]),
    fill=st.booleans(),
    seed=st.integers(0, 99),
)
def test_normalisation_at_any_scale(kind, power, offset, fill, seed):
    rng, eps = np.random.default_rng(seed), 1e-5 if power > 0 else 0
    x = (10.0**power * (offset + rng.standard_normal((6, 5, 70)))).astype(np.float32)
    if fill:
        x[1, 2, 3] = -3e38
    dy = rng.standard_normal(x.shape, np.float32)
    batch_norm = nn.BatchNorm1d(5, eps=eps, track_running_stats=False)
    layer = nn.LayerNorm(70, eps=eps) if kind == "layer" else batch_norm
    y, backward = layer.vjp(channels_last(x) if "last" in kind else x)

    def mean(array):
        return array.mean(2 if kind == "layer" else (0, 2), keepdims=True, dtype=float)

    deviation = np.sqrt(mean((x - mean(x)) ** 2) + eps)
    normal = (x - mean(x)) / deviation
    assert_close(y, normal)
    assert_close(backward(dy)[0], (dy - mean(dy) - normal * mean(dy * normal)) / deviation)


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_layer_norm_at_the_ends_of_float64(scale):
    unit = np.array([-3.0, -1, 1, 3])
    assert_allclose(nn.LayerNorm(4, eps=0, dtype=np.float64)(unit * scale), unit / np.sqrt(5))


@layouts
@pytest.mark.parametrize("shape", [(1, 3, 500, 700), (1, 37, 9000, 2), (1, 2, 2, 90000)])
def test_long_means(shape, arrange):
    x = arrange(np.full(shape, 288.15, np.float32))
    for layer in nn.GlobalAvgPool2d(), nn.AdaptiveAvgPool2d(2), nn.AvgPool2d((shape[2], 2)):
        assert_allclose(layer(x), x.flat[0], rtol=2e-6)
    dbias = cfund.conv_backward(x, x, np.ones((shape[1], shape[1], 1, 1), np.float32))[2]
    assert_allclose(dbias, x[:, 0].sum(dtype=float), rtol=2e-5)


@dtypes
@pytest.mark.parametrize(
    ("layer", "values", "slopes"),
    [
        (nn.GELU(), [0, INF], [0, 1]),
        (nn.GELU("tanh"), [0, INF], [0, 1]),
        (nn.SiLU(), [0, INF], [0, 1]),
        (nn.Hardswish(), [0, INF], [0, 1]),
        (nn.Softplus(), [0, INF], [0, 1]),
        (nn.ReLU(), [0, INF], [0, 1]),
        (nn.LeakyReLU(0.0), [0, INF], [0, 1]),
        (nn.LeakyReLU(0.5), [-INF, INF], [0.5, 1]),
        (nn.ELU(), [-1, INF], [0, 1]),
        (nn.Sigmoid(), [0, 1], [1e-12, 1e-12]),  # What binary cross-entropy divides by.
        (nn.Tanh(), [-1, 1], [0, 0]),
        (nn.Hardsigmoid(), [0, 1], [0, 0]),
        (nn.Mish(), [0, np.inf], [0, 1]),
    ],
    ids=repr,
)
def test_activations_take_their_limits(layer, values, slopes, dtype):
    y, backward = layer.vjp(np.tile(np.array([-INF, INF, np.nan], dtype), (33, 1)))
    assert_allclose(y, [[*values, np.nan]] * 33, atol=1e-29)
    assert_allclose(backward(np.ones_like(y))[0][:, :2], [slopes] * 33, atol=1e-29)


@dtypes
@pytest.mark.parametrize("classes", [3, 100])
def test_an_infinite_logit_takes_all_the_weight(classes, dtype):
    logits, certain = np.zeros((2, classes), dtype), np.eye(classes)[[1, 1]]
    logits[:, :2] = -INF, INF
    assert_array_equal(nn.Softmax(-1)(logits), certain)
    assert_array_equal(nn.LogSoftmax(-1)(logits), np.where(certain, 0, -INF))
    for target in [1, 2], np.eye(classes)[[1, 2]]:
        losses, gradient = nn.cross_entropy(logits, target, reduction="none")
        assert_array_equal(losses, [0, INF])
        assert_array_equal(gradient, certain - np.eye(classes)[[1, 2]])
    assert nn.cross_entropy(logits, [1, 2], np.arange(classes) == 1)[0] == 0


@dtypes
def test_infinite_outputs_in_pairwise_losses(dtype):
    z, y = np.array([-INF, INF, -INF, INF], dtype), [0, 1, 1, 0]
    losses, gradient = nn.binary_cross_entropy_with_logits(z, y, reduction="none")
    assert_array_equal([losses, gradient], [[0, 0, INF, INF], [0, 0, -1, 1]])
    assert nn.binary_cross_entropy_with_logits(z, y, [1, 1, 0, 0])[0] == 0
    value, gradient = nn.mse_loss(np.array([INF, 3], dtype), [0, 1], weight=[0, 1])
    assert (value, *gradient) == (4, 0, 4)


@dtypes
@pytest.mark.parametrize("target", [0, 0.25, 1])
def test_a_sigmoid_passes_on_the_gradient_of_a_confident_mistake(target, dtype):
    z = np.concatenate([np.linspace(-120, 120, 481), [-INF, -800, -708, 800, INF]]).astype(dtype)
    p, backward = nn.Sigmoid().vjp(z)
    gradient = backward(nn.binary_cross_entropy(p, np.full(z.shape, target))[1])[0]
    assert_allclose(gradient * z.size, expit(z.astype(float)) - target, atol=1e-6)


@dtypes
def test_probabilities_of_0_and_1_have_the_gradient_that_pytorch_gives(dtype):
    """Only a sigmoid cancels it, so a larger one would blow up in a softmax or a clip."""
    p, target = np.array([0, 1], dtype), np.array([1, 0], dtype)
    assert_allclose(nn.binary_cross_entropy(p, target, reduction="sum")[1], [-1e12, 1e12], 1e-6)
    p, backward = nn.Softmax(-1).vjp(np.array([[30, 0], [45, 0]], dtype))
    gradient = backward(nn.binary_cross_entropy(p, np.array([[0, 1], [0, 1]], dtype))[1])[0]
    assert np.abs(gradient).max() < 1
