"""What the tests of the pooling, normalisation and elementwise layers share."""

import numpy as np

from cfund import nn
from cfund._native import is_channels_last
from tests.support import assert_close, channels_last, threads

DTYPES = [np.float32, np.float64]


def normal(shape, dtype=np.float64, seed=0):
    """Values that float32 holds exactly, so that both precisions see the same input."""
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def layouts(array):
    """The same values in C order, channels-last, and with gaps and a reversed axis."""
    spread = np.repeat(array[..., ::-1], 2, axis=-1)[..., ::-2]
    return [array, channels_last(array), spread] if array.ndim > 2 else [array, spread]


def check_layer(layer, x, expected, dy, expected_dx, expected_grads=None, **options):
    """Compare `vjp` with a reference, with x and dy in every pair of layouts."""
    for given in layouts(x):
        y, backward = layer.vjp(given, **options)
        assert y.dtype == x.dtype
        assert_close(y, expected)
        has_layout = y.ndim == x.ndim and min(np.prod(y.shape[2:]), np.prod(x.shape[2:])) > 1
        if has_layout and not isinstance(layer, nn.LayerNorm):
            assert is_channels_last(y) == is_channels_last(given)
        for given_dy in layouts(dy):
            dx, grads = backward(given_dy)
            assert_close(dx, expected_dx)
            assert grads.keys() == (expected_grads or {}).keys()
            for name, grad in grads.items():
                assert_close(grad, expected_grads[name])


def check_slope(function, x, dy, dx):
    """Compare dx with a central difference of `function` along a random direction."""
    direction, step = normal(x.shape, seed=9), 1e-6
    change = function(x + step * direction) - function(x - step * direction)
    np.testing.assert_allclose(np.sum(change * dy) / (2 * step), np.sum(dx * direction), rtol=1e-5)


def check_same_bits(make_layer, x):
    for given in (x, channels_last(x)):
        results = []
        for count in (1, 2, 5):
            with threads(count):
                layer = make_layer()
                y, backward = layer.vjp(given)
                dx, grads = backward(normal(y.shape, y.dtype, 1))
            arrays = [y, dx, *grads.values(), *layer.state_dict().values()]
            results.append([array.tobytes() for array in arrays])
        assert results[0] == results[1] == results[2]
