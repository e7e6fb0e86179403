"""Layers with few output channels in each group, which some CPUs give two lanes each."""

import numpy as np
import pytest

from cfund import nn
from tests.convolution import reference
from tests.convolution.cases import check_all_passes, operands
from tests.support import assert_close, threads

pytestmark = pytest.mark.kernel

LAYERS = [
    ((2, 8, 700), (8, 8, 7), {"padding": 9, "dilation": 3}),
    ((2, 48, 25, 23), (24, 48, 1, 1), {}),
    ((3, 40, 21, 19), (40, 8, 3, 3), {"padding": 1, "groups": 5}),
    ((3, 24, 41, 39), (24, 8, 3, 3), {"padding": 1, "stride": 2, "groups": 3}),
    ((1, 18, 40, 30), (21, 6, 3, 2), {"groups": 3}),
    ((2, 64, 26, 26), (32, 32, 3, 3), {"padding": 1, "groups": 2}),
]


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), LAYERS)
def test_both_passes_on_any_threads(x_shape, w_shape, options):
    x, w, bias = operands(x_shape, w_shape, np.float32)
    kind = nn.Conv1d if x.ndim == 3 else nn.Conv2d
    layer = nn.compile(kind(x_shape[1], len(w), w_shape[2:], **options))
    layer.load_state_dict({"weight": w, "bias": bias})
    expected = reference.conv(x, w, bias, **options)
    dy, results = np.cos(expected).astype(np.float32), []
    for count in (1, 3):
        with threads(count):
            y, backward = layer.vjp(x)
            results.append((layer(x), y, backward(dy)[0]))
    assert all(map(np.array_equal, *results))
    assert_close(results[0][0], expected)
    assert_close(results[0][1], expected)
    assert_close(results[0][2], reference.conv(x, w, bias, dy, **options)[0])


def test_a_nan_stays_in_its_group():
    x, w, bias = operands((1, 32, 12, 12), (32, 8, 3, 3), np.float32)
    layer = nn.compile(nn.Conv2d(32, 32, 3, groups=4))
    layer.load_state_dict({"weight": w, "bias": bias})
    x[0, 15, 5, 5] = np.nan
    wanted = np.zeros((1, 32, 10, 10), bool)
    wanted[0, 8:16, 3:6, 3:6] = True
    np.testing.assert_array_equal(np.isnan(layer(x)), wanted)


@pytest.mark.parametrize("kernel", [(1, 2), (3, 3), (2, 7)])
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(1, 6, 1), (3, 8, 1), (15, 21, 3), (8, 5, 1)]
)
def test_weight_gradients_whose_rows_go_in_pairs(inputs, outputs, groups, kernel):
    x, w, bias = operands((3, inputs, 19, 23), (outputs, inputs // groups, *kernel), np.float32)
    for options in ({}, {"padding": 1, "stride": 2}, {"dilation": 2}):
        check_all_passes(x, w, bias, method="direct", groups=groups, **options)
