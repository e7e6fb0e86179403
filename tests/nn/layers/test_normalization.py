import numpy as np
import pytest

from cfund import nn
from tests.nn.layers.checks import (
    DTYPES,
    check_layer,
    check_same_bits,
    check_slope,
    layouts,
    normal,
)
from tests.support import assert_close

pytestmark = pytest.mark.kernel


def reference(x, dy, axes, weight, bias, statistics=None):
    """Return y, dx and the gradients of `weight` and `bias`, which broadcast against x."""
    x = x.astype(float)
    mean, variance = statistics or (x.mean(axes, keepdims=True), x.var(axes, keepdims=True))
    unit, g = (x - mean) / np.sqrt(variance + 1e-5), dy * weight
    if not statistics:
        g = g - g.mean(axes, keepdims=True) - unit * np.mean(g * unit, axes, keepdims=True)
    shared = tuple(axis for axis in range(x.ndim) if weight.shape[axis] == 1)
    grads = {"weight": np.sum(dy * unit, shared), "bias": dy.sum(shared)}
    return unit * weight + bias, g / np.sqrt(variance + 1e-5), grads


def randomized(layer):
    for seed, (name, array) in enumerate(layer.state_dict().items()):
        if array.ndim:
            setattr(layer, name, normal(array.shape, seed=seed) + 5 * (name == "running_var"))
    return layer


def batch_norm(shape, dtype=np.float64, **options):
    kind = getattr(nn, f"BatchNorm{max(len(shape) - 2, 1)}d")
    return randomized(kind(shape[1], dtype=dtype, **options))


def by_channel(layer, ndim, *names):
    return [getattr(layer, name).astype(float).reshape(1, -1, *[1] * (ndim - 2)) for name in names]


SHAPES = [(9, 5), (700, 33), (3, 19, 45), (1, 3, 20_000), (40, 300, 3, 3), (2, 17, 5, 6, 7)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm(shape, dtype):
    layer, axes = batch_norm(shape, dtype), (0, *range(2, len(shape)))
    x, dy = 2 * normal(shape, dtype) + 1, normal(shape, seed=11)
    affine = by_channel(layer, len(shape), "weight", "bias")
    running = by_channel(layer, len(shape), "running_mean", "running_var")

    y, dx, grads = reference(x, dy, axes, *affine, running)
    check_layer(layer, x, y, dy, dx, grads, training=False)
    check_layer(layer.freeze(), x, y, dy, dx)
    assert_close(layer(x), y)
    assert layer.num_batches_tracked == 0

    layer.unfreeze().vjp(x)
    assert_close(layer.running_mean, 0.9 * running[0].ravel() + 0.1 * x.mean(axes, float))
    assert_close(layer.running_var, 0.9 * running[1].ravel() + 0.1 * x.var(axes, float, ddof=1))
    assert layer.num_batches_tracked == 1
    y, dx, grads = reference(x, dy, axes, *affine)
    check_layer(layer, x, y, dy, dx, grads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(3, 7), (2, 30, 100), (2, 5000), (300, 5, 3, 11)])
def test_layer_norm(shape, dtype):
    rank = 2 if len(shape) == 4 else 1
    layer = randomized(nn.LayerNorm(shape[-rank:], dtype=dtype))
    x, dy = normal(shape, dtype) + 1, normal(shape, seed=11)
    affine = [a[(None,) * (len(shape) - rank)].astype(float) for a in (layer.weight, layer.bias)]
    y, dx, grads = reference(x, dy, tuple(range(-rank, 0)), *affine)
    check_layer(layer, x, y, dy, dx, grads)
    check_layer(layer.freeze(), x, y, dy, dx)


@pytest.mark.parametrize("mean", [3.9, 100, 1e6, 1e20])
def test_a_large_mean_costs_no_accuracy(mean):
    x = (mean + max(1, mean / 1e6) * normal((8, 5, 3000))).astype(np.float32)
    dy, one = normal(x.shape, seed=1), np.ones((1, 1, 1))
    for layer, axes in [
        (nn.BatchNorm1d(5, affine=False), (0, 2)),
        (nn.LayerNorm(3000, 1e-5, False), 2),
    ]:
        y, dx, _ = reference(x, dy, axes, one, 0)
        check_layer(layer, x, y, dy, dx)


def test_a_constant_channel_gives_its_bias():
    layer = batch_norm((7, 3, 50), np.float32)
    y = layer.vjp(np.full((7, 3, 50), 1234.567))[0]
    np.testing.assert_allclose(y, np.broadcast_to(layer.bias[:, None], y.shape), rtol=1e-6)


def test_a_nan_stays_in_its_channel():
    x = normal((4, 20, 9))
    x[1, 3, 2] = np.nan
    for same in layouts(x):
        y = nn.BatchNorm1d(20).vjp(same)[0]
        assert np.isnan(y[:, 3]).all()
        assert np.isnan(y).sum() == 4 * 9


@pytest.mark.parametrize(
    "make",
    [lambda: batch_norm((1, 21, 1, 1)), lambda: randomized(nn.LayerNorm(43, dtype=np.float64))],
)
def test_finite_differences_and_threads(make):
    layer, x, dy = make(), normal((2, 21, 2, 43)), normal((2, 21, 2, 43), seed=1)
    dx, grads = layer.vjp(x)[1](dy)
    check_slope(lambda x: layer.vjp(x)[0], x, dy, dx)

    def with_weight(weight):
        layer.weight = weight
        return layer.vjp(x)[0]

    check_slope(with_weight, layer.weight, dy, grads["weight"])
    check_same_bits(make, normal((7, 21, 41, 43)))


@pytest.mark.parametrize("tracks", [True, False])
def test_statistics_ignore_padding(tracks):
    x, dy, lengths = normal((4, 19, 700)), normal((4, 19, 700), seed=1), [700, 0, 33, 300]
    valid = np.arange(700) < np.c_[lengths]
    rows_layer = batch_norm(x.shape, track_running_stats=tracks)
    rows, backward = rows_layer.vjp(x.transpose(0, 2, 1)[valid])
    drows, grads = backward(dy.transpose(0, 2, 1)[valid])
    y, dx = np.zeros_like(x), np.zeros_like(x)
    y.transpose(0, 2, 1)[valid], dx.transpose(0, 2, 1)[valid] = rows, drows
    x.transpose(0, 2, 1)[~valid] = np.nan

    layer = batch_norm(x.shape, track_running_stats=tracks)
    layer.vjp(x, lengths=lengths)
    if tracks:
        assert_close(layer.running_var, rows_layer.running_var)
    else:
        assert_close(layer(x, lengths=lengths), y)
    check_layer(layer, x, y, dy, dx, grads, lengths=lengths)


@pytest.mark.parametrize("training", [True, False])
def test_a_relu_after_batch_norm(training):
    x, dy = normal((3, 19, 5, 7)), normal((3, 19, 5, 7), seed=1)
    layer = batch_norm(x.shape)
    y, backward = layer.vjp(x, training=training)
    dx, grads = backward(dy * (y > 0))
    grads = {f"0.{name}": grad for name, grad in grads.items()}
    model = nn.Sequential(layer, nn.ReLU())
    check_layer(model, x, np.maximum(y, 0), dy, dx, grads, training=training)


def test_no_momentum_weighs_batches_equally():
    layer, batches = nn.BatchNorm1d(3, momentum=None), normal((4, 10, 3))
    for batch in batches:
        layer.vjp(batch)
    assert_close(layer.running_mean, batches.mean((0, 1)))


def test_an_empty_batch_changes_nothing():
    layer = nn.BatchNorm2d(3)
    y, backward = layer.vjp(np.ones((0, 3, 4, 4)))
    assert not backward(y)[1]["weight"].any()
    assert (layer.running_var == 1).all()
    y, backward = nn.LayerNorm(3).vjp(np.ones((0, 3)))
    assert not backward(y)[1]["bias"].any()


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(6), nn.LayerNorm(6)], ids=repr)
def test_backward_keeps_what_it_used(layer):
    x, dy = normal((5, 6), np.float32), normal((5, 6), seed=1)
    backward = layer.vjp(x)[1]
    dx = backward(dy)[0]
    x[:], layer.weight = 0, np.full(6, 3.0)
    assert np.array_equal(backward(dy)[0], dx)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.BatchNorm2d(3)(np.ones((2, 4, 5, 5))), r"\(N, 3, H, W\)"),
        (lambda: nn.BatchNorm2d(3)(np.ones((2, 3, 5))), r"\(N, 3, H, W\)"),
        (lambda: nn.BatchNorm1d(3).vjp(np.ones((1, 3))), "more than one value"),
        (lambda: nn.BatchNorm1d(3, momentum=2), "momentum"),
        (lambda: nn.LayerNorm(3)(np.ones((3, 2))), "ends in"),
        (lambda: nn.LayerNorm(3, eps=-1), "eps"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
