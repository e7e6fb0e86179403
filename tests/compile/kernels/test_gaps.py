"""Kernels that read and write their share of a concatenation where it lies."""

import numpy as np
import pytest

from cfund import nn
from tests.compile.support import assert_infers_alike, assert_trains_alike, kernels

pytestmark = pytest.mark.kernel


class Skips(nn.Module):
    """The first part goes both into the concatenation, and down and up again."""

    def __init__(self, width, pool, mode):
        self.first, self.norm = nn.Conv2d(2, width, 1, rng=0), nn.BatchNorm2d(width)
        self.pool, self.up = pool, nn.Upsample(scale_factor=2, mode=mode)
        self.last = nn.Conv2d(2 * width, 2, 1, rng=1)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.last(nn.concat([x, self.up(self.pool(x))], 1))


@pytest.mark.parametrize("width", [1, 20, 80])
@pytest.mark.parametrize(
    ("pool", "mode"), [(nn.MaxPool2d(3, 2, 1), "bilinear"), (nn.AvgPool2d(2), "nearest")]
)
def test_a_skip_connection_takes_no_copy(width, pool, mode):
    model = Skips(width, pool, mode)
    x = np.random.default_rng(0).standard_normal((2, 6, 70, 2), np.float32).transpose(0, 3, 1, 2)
    assert_trains_alike(model, x)
    steps = kernels(assert_infers_alike(model, x), x)
    assert width == 1 or steps[:3] == ["conv", "resample", "resample"]
    assert width == 1 or "copy" not in steps[:4]


@pytest.mark.parametrize("is_first", [False, True])
def test_a_frozen_norm_and_its_activation_read_a_slice(is_first):
    norm = nn.BatchNorm1d(20)
    norm.running_mean, norm.running_var = np.random.default_rng(0).uniform(1, 2, (2, 20))
    layers = [norm.freeze(), nn.SiLU(), nn.Conv1d(20, 20, 3, rng=0)]
    model = nn.Sequential(*layers if is_first else [nn.Tanh(), *layers])
    x = np.random.default_rng(1).standard_normal((2, 9, 30), np.float32)[..., :20].mT
    assert_trains_alike(model, x)
    assert "batch norm" in kernels(assert_infers_alike(model, x), x)
