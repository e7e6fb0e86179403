"""Inputs that have broken other libraries."""

import multiprocessing
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cfund
from tests.convolution import reference
from tests.convolution.cases import algorithms, operands
from tests.support import assert_close, channels_last, threads

KINDS = [
    ((2, 32, 20, 20), (32, 32, 3, 3), {"padding": 1}),
    ((1, 3, 60, 60), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    ((2, 48, 30, 30), (64, 48, 3, 3), {"padding": 1, "stride": 2}),
    ((2, 48, 20, 20), (64, 48, 4, 4), {"padding": 1, "stride": 2}),
    ((1, 32, 20, 20), (32, 32, 5, 5), {"padding": 2}),
    ((2, 32, 200), (32, 32, 7), {"padding": 3}),
    ((1, 32, 3, 12, 12), (32, 32, 3, 3, 3), {"padding": 1}),
    ((2, 16, 20, 20), (16, 1, 3, 3), {"padding": 1, "groups": 16}),
    ((2, 24, 20, 20), (1, 24, 3, 3), {"padding": 1}),
]


def assert_local(result, expected, limit):
    """Non-finite exactly where expected, and the ordinary values keep their accuracy."""
    np.testing.assert_array_equal(np.isfinite(result), np.isfinite(expected))
    ordinary = np.abs(expected) < limit
    assert_close(result[ordinary], expected[ordinary])


@pytest.mark.kernel
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20, -1e8])
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), KINDS)
def test_one_wild_value_stays_in_its_windows(x_shape, w_shape, options, value):
    x, w, bias = operands(x_shape, w_shape)
    dy = operands(cfund.conv(x, w, **options).shape, w_shape)[0]
    w += np.copysign(0.1, w)  # No weight is small enough to hide the value.
    for cell in (0, 2, 3, 4, 5, -1):
        wild_x, wild_dy = x.copy(), dy.copy()
        for wild in (wild_x, wild_dy):
            wild[(0, 0, *[cell % size for size in wild.shape[2:]])] = value
        with np.errstate(invalid="ignore"):
            y = reference.conv(wild_x, w, bias, **options)
            dx = reference.conv(x, w, dy=wild_dy, **options)[0]
        assert_local(cfund.conv(wild_x, w, bias, **options), y, 1e4)
        assert_local(cfund.conv_backward(wild_dy, x, w, **options)[0], dx, 1e4)


@pytest.mark.kernel
def test_masked_fill_values_do_not_reach_the_weight_gradient():
    x, w, _ = operands((2, 32, 24, 24), (32, 32, 3, 3))
    dy = operands(x.shape, w.shape, seed=1)[0]
    x[0, :, 9:14, 6:17], dy[0, :, 8:15, 5:18] = 1e20, 0
    assert algorithms(x, w, padding=1)[2] == "winograd"
    assert_close(
        cfund.conv_backward(dy, x, w, padding=1)[1], reference.conv(x, w, dy=dy, padding=1)[1]
    )


@pytest.mark.kernel
@pytest.mark.parametrize("batch", [4, 16, 32])
def test_a_causal_row_that_ends_in_nans(batch):
    x, w, bias = operands((batch, 32, 100), (32, 32, 3))
    x[1, :, -4:] = np.nan
    y = cfund.conv(x, w, bias, padding="causal")
    assert_local(y, reference.conv(x, w, bias, padding="causal"), np.inf)


@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("padding", ["causal", [(2, 0)]])
@pytest.mark.parametrize("length", [200, 201, 202, 203])
def test_the_last_sample_leaves_earlier_causal_outputs_their_bits(length, padding, mode):
    x, w, _ = operands((4, 64, length), (64, 64, 3))
    before = cfund.conv(x, w, padding=padding, padding_mode=mode)
    x[..., -1] += 1
    after = cfund.conv(x, w, padding=padding, padding_mode=mode)
    np.testing.assert_array_equal(before[..., :-1], after[..., :-1])


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), KINDS)
def test_an_empty_batch(x_shape, w_shape, options):
    x, w, bias = operands((0, *x_shape[1:]), w_shape)
    y = cfund.conv(x, w, bias, **options)
    dx, dw, dbias = cfund.conv_backward(y, x, w, **options)
    assert (y.shape[:2], dx.shape) == ((0, len(w)), x.shape)
    np.testing.assert_array_equal(dw, np.zeros(w_shape), strict=False)
    np.testing.assert_array_equal(dbias, np.zeros(len(w)))


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@pytest.mark.kernel
@pytest.mark.parametrize(
    "disguise",
    [
        lambda a: a[:1][::-1],
        lambda a: np.flip(a),
        lambda a: np.flip(channels_last(a), -1),
        lambda a: np.broadcast_to(a[:1, :, :1], a.shape),
        lambda a: np.broadcast_to(a[:, :1], a.shape),
        lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
        lambda a: channels_last(np.concatenate([a, a], axis=1))[:, 1 : 1 + a.shape[1]],
        np.asfortranarray,
        lambda a: a.astype(a.dtype.newbyteorder()),
        unaligned,
    ],
)
def test_any_memory_layout_gives_what_a_plain_copy_does(disguise):
    for x_shape, w_shape, options in [*KINDS, ((2, 32, 9, 9), (16, 32, 1, 1), {})]:
        x, w, _ = operands(x_shape, w_shape)
        x, w = disguise(x), np.asfortranarray(w)
        x.flags.writeable = False
        plain_x, plain_w = (np.array(a, np.float32, order="C") for a in (x, w))
        y = cfund.conv(plain_x, plain_w, **options)
        np.testing.assert_array_equal(cfund.conv(x, w, **options), y)
        dy = disguise(y)
        expected = cfund.conv_backward(np.array(dy, np.float32, order="C"), plain_x, w, **options)
        for result, wanted in zip(cfund.conv_backward(dy, x, w, **options), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@pytest.mark.parametrize(("size", "kernel", "stride"), [(224, 7, 2), (15, 7, 2), (10, 4, 1)])
def test_same_padding_puts_the_odd_cell_after(size, kernel, stride):
    x, w, _ = operands((1, 3, size, 9), (64, 3, kernel, 1))
    total = (-(-size // stride) - 1) * stride + kernel - size
    pads = [(total // 2, total - total // 2), (0, 0)]
    y = cfund.conv(x, w, stride=(stride, 1), padding="same")
    assert y.shape[2] == -(-size // stride)
    assert_close(y, reference.conv(x, w, stride=(stride, 1), padding=pads))


def test_offsets_past_two_to_the_31():
    """Untouched pages of zeros cost no memory."""
    try:
        x = np.zeros((1, 2, 2**30 + 2**20), np.float32)
    except MemoryError:
        pytest.skip("no room for 8 GB of address space")
    w, step = operands((1,), (3, 2, 3))[1], 2**26
    x[0, :, ::step] = np.random.default_rng(0).standard_normal(x[0, :, ::step].shape)
    expected = reference.conv(x[..., ::step], w[..., :1])
    assert_close(cfund.conv(x, w, stride=step), expected)


def test_memory_stays_level_over_many_sizes():
    x, w, _ = operands((1, 8, 90, 90), (16, 8, 3, 3))
    sizes = np.random.default_rng(0).integers(20, 90, (2, 1500, 2))
    tracemalloc.start()
    try:
        held = []
        for half in sizes:
            for height, width in half:
                cfund.conv(x[..., :height, :width], w)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 8e6


@pytest.mark.kernel
def test_denormal_weights_leave_the_callers_arithmetic_alone():
    x, w, _ = operands((2, 32, 30, 30), (32, 32, 3, 3))
    tiny = np.float32(1e-42)
    assert np.abs(cfund.conv(x, np.full_like(w, tiny))).max() < 1e-38
    assert tiny * np.float32(2) > tiny > 0


def test_four_python_threads():
    x, w, _ = operands((4, 32, 30, 30), (32, 32, 3, 3))
    expected = [cfund.conv(x * k, w) for k in range(4)]
    with threads(2), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: cfund.conv(x * (k % 4), w), range(80)))
    np.testing.assert_array_equal(results, expected * 20)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_fork():
    x, w, _ = operands((4, 32, 30, 30), (32, 32, 3, 3))
    with threads(2):
        expected = cfund.conv(x, w)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            in_child = pool.apply_async(cfund.conv, (x, w))
            np.testing.assert_array_equal(cfund.conv(x, w), expected)
            np.testing.assert_array_equal(in_child.get(timeout=60), expected)


def test_one_groups_unsafe_tiles_leave_the_next_groups_bits_alone():
    x, w, bias = operands((2, 32, 41, 20), (96, 8, 5, 4), np.float32)
    options = {"padding": 12, "groups": 4}  # Tiles that are mostly padding take the direct sum.
    dy, found = np.cos(cfund.conv(x, w, bias, **options)), []
    for count in (1, 2, 5, 16):
        with threads(count):
            found.append(cfund.conv_backward(dy, x, w, **options)[1])
    assert all(np.array_equal(dw, found[0]) for dw in found)
