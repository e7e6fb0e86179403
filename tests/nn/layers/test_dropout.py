import copy

import numpy as np
import pytest

from cfund import nn
from tests.nn.layers.checks import DTYPES, check_layer, check_same_bits, layouts, normal

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout2d])
def test_one_mask_in_every_layout_and_both_directions(kind, dtype):
    x, dy = normal((5, 19, 13, 11), dtype), normal((5, 19, 13, 11), seed=1)
    layer = kind(0.3)
    gains = layer.vjp(np.ones(x.shape), rng=4)[0]
    assert np.unique(gains).tolist() == [0, 1 / 0.7]
    assert (gains == gains[:, :, :1, :1]).all() == (kind is nn.Dropout2d)
    check_layer(layer, x, x * gains, dy, dy * gains, rng=4)


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_elements_are_dropped_independently(p):
    layer, count = nn.Dropout(p, rng=0), 2**18
    first, second = (((layer.vjp(np.ones(count))[0] == 0) - p) / np.sqrt(p - p * p) for _ in "ab")
    assert abs(first.mean()) * np.sqrt(count) < 4
    for other in (first, second):
        at_each_lag = np.fft.irfft(np.fft.rfft(first) * np.fft.rfft(other).conj())
        assert np.abs(at_each_lag[other is first :]).max() / np.sqrt(count) < 6.5


def test_only_training_drops():
    layer, x = nn.Dropout(rng=0), normal((4, 9))
    assert np.array_equal(layer(x), x)
    check_layer(layer, x, x, x, x, training=False)
    check_layer(layer.freeze(), x, x, x, x)


def test_the_extreme_rates():
    for x in layouts(normal((2, 3, 40))):
        assert np.array_equal(nn.Dropout(0).vjp(x)[0], x)
        assert not nn.Dropout(1).vjp(x)[0].any()


def test_the_generator_holds_all_the_state():
    layer, x = nn.Dropout(rng=0), np.ones(200)
    first = layer.vjp(x)[0]
    twin = copy.deepcopy(layer)
    second = layer.vjp(x)[0]
    assert not np.array_equal(first, second)
    assert np.array_equal(twin.vjp(x)[0], second)
    check_same_bits(lambda: nn.Dropout(rng=1), normal((5, 21, 31, 33), np.float32))


def test_bad_input():
    with pytest.raises(ValueError, match="p must be"):
        nn.Dropout(1.5)
    with pytest.raises(ValueError, match="2 spatial axes"):
        nn.Dropout2d()(np.ones((3, 4)))
