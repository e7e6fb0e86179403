"""A BatchNorm in training takes on the max pool after it."""

import numpy as np
import pytest

from cfund import _native, nn
from cfund._core.trees import leaves
from tests.compile.support import assert_trains_alike, kernels
from tests.nn.model_support import normal, randomize
from tests.support import threads

pytestmark = pytest.mark.kernel

# With margins, narrow and partly filled vectors, and enough cells for several parts and groups.
CASES = [
    ((3, 5, 7, 9), (2, 2)),
    ((2, 1, 6, 4), (3, 1)),
    ((4, 40, 23), (4,)),
    ((2, 100, 5, 5), (5, 2)),
    ((5, 24, 33, 47), (2, 3)),
]


def chain(channels, window, activation, dtype):
    rank = len(window)
    norm = randomize(getattr(nn, f"BatchNorm{rank}d")(channels, dtype=dtype))
    norm.weight = normal(channels, seed=2) * 4 * (np.arange(channels) != 3)
    return nn.Sequential(norm, activation, getattr(nn, f"MaxPool{rank}d")(window))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("activation", [nn.Identity(), nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.1)])
def test_it_is_one_kernel_each_way_and_trains_alike(activation, dtype):
    for shape, window in CASES:
        x = normal(*shape).round(1).astype(dtype)  # So there are ties.
        fast = assert_trains_alike(chain(shape[1], window, activation, dtype), x)
        found = [name for name in kernels(fast, x, training=True) if name != "copy"]
        assert found == ["batch norm", "batch norm backward"]
    results = []
    for count in (1, 3):
        with threads(count):
            y, backward = fast.vjp(x)
            results.append(leaves((y, backward(y))))
    assert all(map(np.array_equal, *results))


@pytest.mark.parametrize(
    "last",
    [
        [nn.SiLU(), nn.MaxPool2d(2)],
        [nn.LeakyReLU(-0.5), nn.MaxPool2d(2)],
        [nn.MaxPool2d(3, 2)],
        [nn.MaxPool2d(2, ceil_mode=True)],
        [nn.MaxPool2d(2, padding=1)],
        [nn.MaxPool2d(2, dilation=2)],
        [nn.MaxPool2d(9)],
        [nn.AvgPool2d(2)],
    ],
)
def test_other_pools_stay_apart(last):
    x = normal(2, 3, 9, 11).astype("f")
    fast = assert_trains_alike(nn.Sequential(nn.BatchNorm2d(3), *last), x)
    assert "resample" in kernels(fast, x, training=True)


@pytest.mark.parametrize("window", [(2, 0), (-1, 2), (5, 1), (4, 20)])
def test_the_kernel_refuses_a_window_that_does_not_fit(window):
    with pytest.raises(ValueError, match="argument"):
        _native.plan_batch_norm("f", (2, 3, 4, 20), True, 0.1, True, window=window)
