import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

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


def sliding_windows(n, kernel, stride, pad, dilation, ceil_mode, count_padding):
    """The cells and the divisor of each window of an axis."""
    steps = (n + 2 * pad - dilation * (kernel - 1) - 1) / stride
    count = (math.ceil if ceil_mode else math.floor)(steps) + 1
    windows = []
    for start in range(-pad, min(count * stride - pad, n), stride):
        padded = [i for i in range(start, start + kernel * dilation, dilation) if i < n + pad]
        cells = [i for i in padded if 0 <= i < n]
        windows.append((cells, len(padded if count_padding else cells)))
    return windows


def adaptive_windows(n, m):
    cells = [list(range(i * n // m, -(-(i + 1) * n // m))) for i in range(m)]
    return [(window, len(window)) for window in cells]


def check_windows(layer, x, windows, maximum=False):
    """Compare a layer with a loop over its windows, which are given for each axis."""
    planes = x.reshape(-1, math.prod(x.shape[2:])).astype(float)
    shape = (*x.shape[:2], *map(len, windows))
    dy = normal((len(planes), math.prod(shape[2:])), seed=1)
    y, dx, rows = np.empty_like(dy), np.zeros_like(planes), np.arange(len(planes))
    for i, box in enumerate(itertools.product(*windows)):
        cells = np.ravel_multi_index(np.ix_(*[cells for cells, _ in box]), x.shape[2:]).ravel()
        if maximum:
            best = cells[planes[:, cells].argmax(axis=1)]
            y[:, i] = planes[rows, best]
            dx[rows, best] += dy[:, i]
        else:
            divisor = math.prod(count for _, count in box)
            y[:, i] = planes[:, cells].sum(axis=1) / divisor
            dx[:, cells] += dy[:, i, None] / divisor
    check_layer(layer, x, y.reshape(shape), dy.reshape(shape), dx.reshape(x.shape))
    for same in layouts(x):
        assert_close(layer(same), y.reshape(shape))


@st.composite
def inputs(draw):
    """Small batches of quarters, so that many windows hold a tie."""
    rank = draw(st.integers(1, 3))
    spatial = draw(st.tuples(*[st.integers(1, (40, 12, 6)[rank - 1])] * rank))
    shape = (draw(st.integers(1, 3)), draw(st.sampled_from([1, 3, 16, 21, 35, 119])), *spatial)
    return np.round(4 * normal(shape, draw(st.sampled_from(DTYPES)))) / 4 + 1


@settings(max_examples=150)
@given(inputs(), st.booleans(), st.booleans(), st.booleans(), st.data())
def test_sliding_windows(x, maximum, ceil_mode, count_padding, data):
    axes = []
    for _ in x.shape[2:]:
        kernel, stride = data.draw(st.integers(1, 4)), data.draw(st.integers(1, 4))
        pad = data.draw(st.integers(0, kernel // 2))
        axes.append((kernel, stride, pad, data.draw(st.integers(1, 3 if maximum else 1))))
    windows = [
        sliding_windows(n, *axis, ceil_mode, count_padding)
        for n, axis in zip(x.shape[2:], axes, strict=True)
    ]
    assume(all(axis and all(cells for cells, _ in axis) for axis in windows))
    kernel, stride, pad, dilation = zip(*axes, strict=True)
    if maximum:
        layer = getattr(nn, f"MaxPool{len(axes)}d")(kernel, stride, pad, dilation, False, ceil_mode)
    else:
        layer = getattr(nn, f"AvgPool{len(axes)}d")(kernel, stride, pad, ceil_mode, count_padding)
    check_windows(layer, x, windows, maximum)


@settings(max_examples=90)
@given(inputs(), st.sampled_from(["AdaptiveAvgPool", "AdaptiveMaxPool", "Upsample"]), st.data())
def test_resizing(x, kind, data):
    sizes = data.draw(st.tuples(*[st.integers(1, 7)] * (x.ndim - 2)))
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if kind == "Upsample":
        windows = [[([i * n // m], 1) for i in range(m)] for n, m in pairs]
        check_windows(nn.Upsample(sizes), x, windows)
    else:
        windows = [adaptive_windows(n, m) for n, m in pairs]
        check_windows(getattr(nn, f"{kind}{len(sizes)}d")(sizes), x, windows, "Max" in kind)


@pytest.mark.parametrize("spatial", [(1500,), (61, 30), (17, 9, 11)])
@pytest.mark.parametrize(("kernel", "stride", "dilation"), [(3, 2, 1), (3, 1, 3), (2, 5, 1)])
def test_images_of_several_bands(spatial, kernel, stride, dilation):
    x, rank = normal((1, 37, *spatial), np.float32), len(spatial)
    windows = [sliding_windows(n, kernel, stride, 1, dilation, False, True) for n in spatial]
    check_windows(getattr(nn, f"MaxPool{rank}d")(kernel, stride, 1, dilation), x, windows, True)
    if dilation == 1:
        check_windows(getattr(nn, f"AvgPool{rank}d")(kernel, stride, 1), x, windows)


@settings(max_examples=60)
@given(st.sampled_from([(), (3,), (3, 4)]), st.sampled_from(DTYPES), st.data())
def test_long_rows_of_few_channels(outer, dtype, data):
    maximum, ceil_mode, count_padding = (data.draw(st.booleans()) for _ in range(3))
    kernel, stride = data.draw(st.integers(1, 7)), data.draw(st.integers(1, 5))
    row = (kernel, stride, data.draw(st.integers(0, kernel // 2)), 1 + maximum * (kernel % 3))
    axes = [(2, 2, 1, 1)] * len(outer) + [row]
    spatial = (*outer, 36 * stride + data.draw(st.integers(15, 50)))
    x = np.round(4 * normal((1, data.draw(st.integers(1, 3)), *spatial), dtype)) / 4 + 1
    windows = [
        sliding_windows(n, *axis, ceil_mode, count_padding)
        for n, axis in zip(spatial, axes, strict=True)
    ]
    *options, dilation = zip(*axes, strict=True)
    if maximum:
        layer = getattr(nn, f"MaxPool{len(axes)}d")(*options, dilation, ceil_mode=ceil_mode)
    else:
        layer = getattr(nn, f"AvgPool{len(axes)}d")(*options, ceil_mode, count_padding)
    check_windows(layer, x, windows, maximum)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_one_series_of_several_bands(stride):
    x = normal((1, 1, 8300), np.float32)
    windows = [sliding_windows(8300, 4, stride, 1, 1, False, True)]
    check_windows(nn.MaxPool1d(4, stride, 1), x, windows, True)


def test_one_series_treats_special_values_as_a_batch_does():
    x = np.random.default_rng(0).choice([np.nan, -np.inf, -np.inf, -1, 0, 2], (20, 1, 200))
    for layer in (nn.MaxPool1d(3, 2, 1), nn.Sequential(nn.MaxPool1d(3, 2, 1), nn.ReLU())):
        (y, backward), (one, backward_one) = layer.vjp(x), layer.vjp(x[:1])
        dy = normal(y.shape)
        np.testing.assert_array_equal(one, y[:1])
        np.testing.assert_array_equal(backward_one(dy[:1])[0], backward(dy)[0][:1])


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("factors", [(1, 1), (2, 2), (2, 4), (4, 3)])
def test_upsampling_few_channels(mode, factors):
    x = normal((1, 3, 3, 37), np.float32)
    windows = [[([i // k], 1) for i in range(n * k)] for n, k in zip((3, 37), factors, strict=True)]
    check_windows(nn.Upsample(scale_factor=factors, mode=mode), x, windows)


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "size"),
    [((2, 3, 9, 40), (11, 301)), ((1, 21, 5, 50), (90, 37)), ((1, 1, 1, 1), (3, 40))],
)
def test_bilinear_planes_have_the_bits_of_other_layouts(shape, size, dtype, corners):
    x = normal(shape, dtype)
    layer, expected = nn.Upsample(size, mode="bilinear", align_corners=corners), x.astype(float)
    for axis, (n, m) in enumerate(zip(shape[2:], size, strict=True), 2):
        places = np.linspace(0, n - 1, m) if corners else (np.arange(m) + 0.5) * n / m - 0.5
        expected = np.apply_along_axis(partial(np.interp, places, range(n)), axis, expected)
    assert_close(layer(x), expected)
    x[..., 0, -1] = np.inf
    for same in layouts(x):
        np.testing.assert_array_equal(layer(same), layer(x))


@pytest.mark.parametrize("maximum", [False, True])
@pytest.mark.parametrize("outer", [(1, 2), (3, 20)])
def test_a_series_that_is_shaped_as_a_column(outer, maximum):
    layer = (nn.MaxPool2d if maximum else nn.AvgPool2d)((3, 1), (2, 1), (1, 0))
    windows = [sliding_windows(150, 3, 2, 1, 1, False, True), [([0], 1)]]
    check_windows(layer, normal((*outer, 150, 1), np.float32), windows, maximum)


@pytest.mark.parametrize("shape", [(2, 3, 300_000), (3, 70, 7, 7), (1, 2, 30, 40, 50)])
def test_global_mean(shape):
    x, axes = normal(shape, np.float32) + 100, tuple(range(2, len(shape)))
    layer, dy = getattr(nn, f"GlobalAvgPool{len(axes)}d")(), normal(shape[:2])
    dx = np.broadcast_to(np.expand_dims(dy, axes) / x[0, 0].size, shape)
    check_layer(layer, x, x.mean(axes, float), dy, dx)


@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(3, 2, 1, True, False, 5), nn.Upsample(scale_factor=2.5)],
    ids=repr,
)
def test_finite_differences_and_threads(layer):
    x = normal((2, 5, 9, 8))
    y, backward = layer.vjp(x)
    dy = normal(y.shape, seed=1)
    check_slope(layer, x, dy, backward(dy)[0])
    check_same_bits(lambda: layer, normal((3, 21, 41, 43), np.float32))


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool1d(7, 2, 3),
        nn.AvgPool1d(25, 1, 12, count_include_pad=False),
        nn.AdaptiveAvgPool1d(4001),
        nn.Upsample(scale_factor=1.7, mode="linear"),
    ],
    ids=repr,
)
def test_threads_share_the_tables_of_a_long_axis(layer):
    check_same_bits(lambda: layer, normal((1, 18, 9001), np.float32))


def test_nan_wins_and_stays_in_its_window():
    x = np.array([[[np.nan, 5, np.nan, 1, 3, 3, -np.inf, -np.inf, -np.inf]] * 2])
    for same in layouts(x):
        y, backward = nn.MaxPool1d(3).vjp(same)
        np.testing.assert_array_equal(y[0, 0], [np.nan, 3, -np.inf])
        np.testing.assert_array_equal(nn.MaxPool1d(3)(same), y)
        dx = backward(np.array([[[1, np.inf, 3]] * 2]))[0]
        assert dx[0, 0].tolist() == [0, 0, 1, 0, np.inf, 0, 3, 0, 0]


def test_a_dilated_window_that_misses_every_cell():
    y, backward = nn.MaxPool1d(2, 1, 1, 3).vjp(np.ones((1, 1, 2)))
    assert y.tolist() == [[[-np.inf]]]
    assert not backward(np.ones((1, 1, 1)))[0].any()


@pytest.mark.parametrize("order", [1, -1])
def test_a_relu_beside_a_maximum(order):
    layers = [nn.ReLU(), nn.MaxPool2d(3, 2, 1)][::order]
    x, dy = np.round(normal((2, 19, 9, 9))) - 1, normal((2, 19, 5, 5))
    middle, first = layers[0].vjp(x)
    y, second = layers[1].vjp(middle)
    check_layer(nn.Sequential(*layers), x, y, dy, first(second(dy)[0])[0])
    assert np.array_equal(nn.Sequential(*layers)(x), y)


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.GlobalAvgPool2d()], ids=repr)
def test_one_sample_and_none(layer):
    x = normal((1, 3, 4, 6))
    y, backward = layer.vjp(x[0])
    assert np.array_equal(y, layer(x)[0])
    assert np.array_equal(backward(y)[0], layer.vjp(x)[1](y[None])[0][0])
    y, backward = layer.vjp(x[:0])
    assert backward(y)[0].shape == (0, 3, 4, 6)


@pytest.mark.parametrize("layer", [nn.AdaptiveMaxPool1d(1), nn.GlobalAvgPool1d()], ids=repr)
def test_an_empty_record_pools_to_zero(layer):
    y, backward = layer.vjp(np.full((2, 3, 5), -2, np.float32), lengths=[0, 4])
    dx = backward(np.ones_like(y))[0]
    assert y.dtype == dx.dtype == np.float32
    assert_close(y.reshape(2, 3), np.array([[0.0] * 3, [-2.0] * 3]))
    assert_close(dx.sum(axis=2), np.array([[0.0] * 3, [1.0] * 3]))


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool1d(2),
        nn.MaxPool1d(3, 2, 1, ceil_mode=True),
        nn.AvgPool1d(3, 2, 1),
        nn.AvgPool1d(3, 2, 1, count_include_pad=False),
        nn.AvgPool1d(2, ceil_mode=True),
        nn.AdaptiveMaxPool1d(2),
        nn.AdaptiveMaxPool1d(1),
        nn.AdaptiveAvgPool1d(1),
        nn.GlobalAvgPool1d(),
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.7),
    ],
    ids=repr,
)
def test_a_padded_record_gives_what_it_gives_alone(layer):
    x, lengths = normal((3, 4, 11)) - 3, [11, 4, 7]
    for record, length in zip(x, lengths, strict=True):
        record[:, length:] = np.nan
    y, backward = layer.vjp(x, lengths=lengths)
    dx = backward(np.ones(y.shape))[0]
    for i, length in enumerate(lengths):
        alone, alone_backward = layer.vjp(x[i : i + 1, :, :length])
        assert_close(y[i, ..., : alone.shape[-1]], alone[0])
        assert_close(dx[i, :, :length], alone_backward(np.ones(alone.shape))[0][0])
        assert not dx[i, :, length:].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MaxPool2d(0), "kernel_size"),
        (lambda: nn.MaxPool2d((2, 2, 2)), "kernel_size"),
        (lambda: nn.MaxPool1d(2**40), "at most"),
        (lambda: nn.AvgPool1d(2, padding=2), "padding"),
        (lambda: nn.MaxPool1d(2, return_indices=True), "return_indices"),
        (lambda: nn.MaxPool2d(3)(np.ones((1, 1, 2, 9))), "too small"),
        (lambda: nn.MaxPool2d(2)(np.ones((4, 4))), r"\(N, C, H, W\)"),
        (lambda: nn.AdaptiveAvgPool1d(1)(np.ones((1, 1, 0))), "spatial sizes"),
        (lambda: nn.MaxPool1d(2**24 + 1).vjp(np.zeros((1, 2**24 + 1), "f4")), "windows of up to"),
        (lambda: nn.Upsample(), "one of size and scale_factor"),
        (lambda: nn.Upsample(scale_factor=-2), "scale_factor"),
        (lambda: nn.Upsample(scale_factor=2, mode="bicubic"), "mode"),
        (lambda: nn.Upsample(scale_factor=0.1)(np.ones((1, 1, 3))), "sizes from 1"),
        (lambda: nn.Upsample((2, 2))(np.ones((1, 1, 3))), "size"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
