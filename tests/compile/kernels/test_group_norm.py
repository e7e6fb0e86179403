"""Group and instance normalisation as one kernel, against the eager layers' layer norm."""

import numpy as np
import pytest

from cfund import nn
from cfund._core.trees import leaves
from tests.compile.support import assert_infers_alike, assert_trains_alike, from_plan, kernels
from tests.support import channels_last, threads

pytestmark = pytest.mark.kernel


class Residual(nn.Module):
    def __init__(self, norm, activation):
        self.norm, self.activation = norm, activation
        for name, array in norm.parameters().items():
            setattr(norm, name, np.random.default_rng(len(name)).normal(size=array.shape))

    def forward(self, x):
        return self.activation(self.norm(x) + x)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(1, 24, 50, 60), (3, 120, 19, 20), (10, 24, 4, 5)])
@pytest.mark.parametrize("groups", [1, 4, None])
def test_it_takes_an_addend_and_an_activation(groups, shape, last):
    rng, channels = np.random.default_rng(0), shape[1]
    x = (rng.normal(size=shape) + 3 * rng.normal(size=(*shape[:2], 1, 1))).astype(np.float32)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x
    norm = nn.GroupNorm(groups, channels) if groups else nn.InstanceNorm2d(channels)
    model = Residual(norm, nn.SiLU())
    assert_trains_alike(model, x)
    fast = assert_infers_alike(model, x)
    assert [name for name in kernels(fast, x) if name != "copy"] == ["batch norm"]
    results = []
    for count in (1, 2, 3):
        with threads(count):
            results.append(from_plan(fast, x).tobytes())
    assert len(set(results)) == 1


@pytest.mark.parametrize("shape", [(1, 130, 20, 20), (1, 120, 50, 60), (1, 1000, 10, 12)])
@pytest.mark.parametrize("groups", [2, 10])
def test_groups_of_no_whole_vectors_have_the_same_bits_on_any_threads(groups, shape):
    rng = np.random.default_rng(0)
    x, dy = (channels_last(rng.normal(size=shape).astype(np.float32)) for _ in range(2))
    results = set()
    for count in (1, 2, 3, 16):
        with threads(count):
            y, backward = nn.GroupNorm(groups, shape[1]).vjp(x)
            results.add(b"".join(array.tobytes() for array in leaves((y, backward(dy)))))
    assert len(results) == 1
