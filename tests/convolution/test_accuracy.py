"""The accuracy of `auto` on data with offsets, gaps, fill values and extreme scales."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfund
from tests.convolution import reference
from tests.convolution.cases import algorithms
from tests.support import TOLERANCE, channels_last, threads

pytestmark = pytest.mark.kernel

LAYERS = [
    ((2, 32, 21, 22), (40, 32, 3, 3), {}),
    ((1, 32, 20, 20), (32, 32, 3, 3), {"padding": 2, "dilation": 2}),
    ((2, 64, 14, 15), (32, 32, 3, 3), {"groups": 2}),
    ((1, 32, 17, 16), (32, 32, 5, 5), {}),
    ((2, 48, 20, 20), (64, 48, 4, 4), {"padding": 1, "stride": 2}),
    ((4, 64, 150), (64, 64, 3), {}),
    ((2, 32, 200), (32, 32, 7), {"padding": 3}),
]


def all_passes(x, w, dy, **options):
    return cfund.conv(x, w, **options), *cfund.conv_backward(dy, x, w, **options)[:2]


def check(x, w, dy, options):
    """Each pass is within the bound or 3 times the direct sum's error, whatever the threads."""
    with np.errstate(all="ignore"):
        expected = reference.conv(x, w, **options), *reference.conv(x, w, dy=dy, **options)[:2]
    with threads(1):
        results = all_passes(x, w, dy, **options)
    with threads(5):
        others = all_passes(channels_last(x), w, channels_last(dy), **options)
    direct = all_passes(x, w, dy, method="direct", **options)
    for result, other, plain, wanted in zip(results, others, direct, expected, strict=True):
        np.testing.assert_array_equal(result, other)
        finite = np.isfinite(plain)
        np.testing.assert_array_equal(np.isfinite(result), finite)
        error, plain_error, size = (
            np.abs(a[finite] - b).max(initial=0)
            for a, b in [(result, wanted[finite]), (plain, wanted[finite]), (wanted, 0)]
        )
        assert error <= max(TOLERANCE[x.dtype] * size, 3 * plain_error)


def test_these_layers_use_winograd():
    for x_shape, w_shape, options in LAYERS:
        assert "winograd" in algorithms(np.empty(x_shape, "f"), np.empty(w_shape, "f"), **options)


@settings(max_examples=60)
@given(
    layer=st.sampled_from(LAYERS),
    offset=st.sampled_from([0, 3, 30, 1e3, 1e5]),
    cancels=st.sampled_from(["nothing", "taps", "channels", "one channel"]),
    share=st.sampled_from([1, 1, 0.5, 0.02]),
    gap=st.sampled_from([0, 0, np.nan, 1e20]),
    scales=st.sampled_from([(1, 1), (1, 1), (1e-30, 3e37), (1e15, 1e-36), (1e-22, 1), (1, 1e-12)]),
    dtype=st.sampled_from([np.float32, np.float32, np.float64]),
    seed=st.integers(0, 99),
)
def test_offsets_gaps_and_scales(layer, offset, cancels, share, gap, scales, dtype, seed):
    (x_shape, w_shape, options), rng = layer, np.random.default_rng(seed)
    x, w = offset + rng.standard_normal(x_shape), rng.uniform(-1, 1, w_shape)
    spatial = tuple(range(2, w.ndim))
    if cancels != "nothing":
        w -= w.mean((0, 1)[seed % 2] if cancels == "channels" else spatial, keepdims=True)
    if cancels == "one channel":
        w *= np.expand_dims(np.eye(*w_shape[:2]), spatial)
    x = np.where(rng.random(x[:, :1].shape) < share, x, gap)
    x, w = (x * scales[0]).astype(dtype), (w * scales[1]).astype(dtype)
    dy = rng.standard_normal(cfund.conv(x, w, **options).shape)
    dy += offset if seed % 3 == 0 else -dy.mean((0, *spatial), keepdims=True)
    check(x, w, (dy * min(1, 1e30 / scales[1] / (1 + offset))).astype(dtype), options)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_derivative_of_pressures(rank):
    cells = np.indices((400,) if rank == 1 else (40, 40)).sum(0)
    x = 101_325 + 100 * np.sin(cells / 9 + np.arange(4 * 32).reshape(4, 32, *[1] * rank))
    taps = [1, 0, -1] if rank == 1 else np.outer([1, 2, 1], [1, 0, -1])
    x, w = x.astype("f"), np.multiply.outer(np.eye(32), taps).astype("f")
    assert algorithms(x, w)[0] == "winograd"
    check(x, w, cfund.conv(x, w), {})
