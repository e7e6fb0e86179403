"""Every algorithm against the float64 reference."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import cfund
from cfund._convolution import Filter, conv_options
from tests.convolution import reference
from tests.convolution.cases import algorithms, check_all_passes, operands
from tests.support import assert_close, channels_last, threads

pytestmark = pytest.mark.kernel
dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@st.composite
def layers(draw):
    rank = draw(st.integers(1, 3))

    def each_axis(*values):
        return tuple(draw(st.sampled_from(values)) for _ in range(rank))

    groups = draw(st.sampled_from([1, 1, 1, 2, 3, 17, 48]))
    widths = st.sampled_from([1, 2, 3, 7, 16, 17, 40, 65] if groups < 4 else [1, 1, 1, 2, 4])
    inputs, outputs = draw(widths), draw(widths)
    kernel = each_axis(1, 2, 3, 3, 4, *([5, 7, 16][: 3 * (3 - rank) - 1] if rank < 3 else []))
    dilation = each_axis(1, 1, 1, 2, 3, 9 if rank < 3 else 1)
    pads = tuple(zip(each_axis(0, 1, 2, 5), each_axis(0, 1, 3), strict=True))
    sizes = [
        max((k - 1) * d + 1 - sum(pad), 1) + draw(st.integers(0, [150, 24, 7][rank - 1]))
        for k, d, pad in zip(kernel, dilation, pads, strict=True)
    ]
    options = {
        "stride": each_axis(1, 1, 1, 2, 3, 9),
        "padding": draw(st.sampled_from([pads, pads, "same", "causal"])),
        "dilation": dilation,
        "groups": groups,
    }
    x_shape = (draw(st.integers(1, 3)), inputs * groups, *sizes)
    assume(np.prod(x_shape) * np.prod(kernel) * (outputs + 8) < 3e7)
    return x_shape, (outputs * groups, inputs, *kernel), options


@settings(max_examples=250)
@given(layers(), st.sampled_from([np.float32, np.float64]), st.sampled_from(["auto", "direct"]))
def test_random_layers(layer, dtype, method):
    x_shape, w_shape, options = layer
    check_all_passes(*operands(x_shape, w_shape, dtype), method=method, **options)


WINOGRAD = [
    ((2, 32, 21, 22), (48, 32, 3, 3), {"padding": 1}),
    ((2, 32, 19, 16), (32, 32, 3, 3), {}),
    ((2, 32, 30, 27), (32, 32, 3, 3), {"padding": 2, "dilation": 2}),
    ((2, 64, 14, 15), (32, 32, 3, 3), {"padding": 1, "groups": 2}),
    ((2, 32, 15, 16), (40, 32, 5, 5), {"padding": 2}),
    ((2, 32, 19, 20), (32, 32, 7, 7), {"padding": 3}),
    ((2, 48, 40, 9), (48, 48, 7, 1), {"padding": (3, 0)}),
    ((3, 40, 301), (48, 40, 16), {"padding": 8}),
    ((3, 64, 301), (64, 64, 3), {"padding": 8, "dilation": 8}),
    ((1, 24, 5, 14, 16), (32, 24, 3, 3, 3), {"padding": 1}),
]


@dtypes
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), WINOGRAD)
def test_winograd(x_shape, w_shape, options, dtype):
    x, w, bias = operands(x_shape, w_shape, dtype)
    assert algorithms(x, w, **options) == ("winograd",) * 3
    assert "winograd" not in algorithms(x, w, method="direct", **options)
    check_all_passes(x, w, bias, **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 3, 96, 90), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((2, 48, 40, 39), (64, 48, 3, 3), {"stride": 2, "padding": 1}),
        ((2, 48, 40, 40), (64, 48, 4, 4), {"stride": 2, "padding": 1}),
        ((1, 20, 150, 130), (1, 20, 3, 3), {"padding": 1}),
        ((3, 1, 70, 150), (20, 1, 3, 3), {}),
        ((2, 304, 45, 37), (304, 1, 5, 5), {"padding": 2, "groups": 304}),
        ((1, 4, 30000), (5, 4, 2), {"dilation": 9000}),
        ((1, 260, 8, 7), (400, 260, 3, 3), {"padding": 1}),
        ((1, 130, 2, 7, 9), (250, 130, 3, 3, 3), {"padding": 1}),
        ((3, 1100, 2), (1030, 1100, 1), {}),
    ],
)
def test_layers_of_many_blocks_and_slices(x_shape, w_shape, options):
    check_all_passes(*operands(x_shape, w_shape), **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((1, 128, 28, 28), (128, 128, 3, 3), {"padding": 1}),
        ((16, 32, 14, 14), (72, 32, 3, 3), {"padding": 1}),
        ((4, 40, 31, 31), (72, 40, 3, 3), {"stride": 2}),
        ((128, 784, 1), (250, 784, 1), {}),
        ((4, 96, 24, 24), (96, 24, 3, 3), {"groups": 4}),
    ],
)
def test_the_same_bits_at_any_thread_count(x_shape, w_shape, options):
    x, w, bias = operands(x_shape, w_shape)
    x[0, 0].flat[0] = 1e6  # Its Winograd tile takes the direct sum.

    def results(count):
        with threads(count):
            y = cfund.conv(channels_last(x), w, bias, **options)
            return y, *cfund.conv_backward(y, channels_last(x), w, **options)

    expected = results(1)
    for count in (2, 6, 16, 64):
        for result, wanted in zip(results(count), expected, strict=True):
            np.testing.assert_array_equal(result, wanted)


@dtypes
def test_every_remainder_of_the_register_tile(dtype):
    for width in range(1, 67):
        check_all_passes(*operands((1, 2, width % 19 + 2), (width, 2, 2), dtype))
        check_all_passes(*operands((1, 3, width), (width % 11 + 1, 3, 1), dtype))
        check_all_passes(
            *operands((1, width, width % 35 + 1), (width, 1, 3), dtype), padding=1, groups=width
        )


@pytest.mark.parametrize("kernel", [3, 5, 7])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (2, 1), (1, 3)])
def test_depthwise_borders_and_clamps(kernel, stride, dilation):
    for size, channels in [(1, 35), (2, 16), (3, 21), (6, 40), (7, 32), (5, 150), (37, 17)]:
        x, w, bias = operands((2, channels, size, size + 1), (channels, 1, kernel, kernel))
        reach = kernel // 2 * dilation
        padding = ((reach, reach + size % 3), (reach + 1 - size % 2, reach))
        options = {"stride": stride, "dilation": dilation, "padding": padding, "groups": channels}
        assert algorithms(x, w, **options) == ("depthwise",) * 3
        check_all_passes(x, w, bias, **options)
        x[0, 0, 0, 0] = np.nan
        plain = cfund.conv(x, w, bias, **options)
        for name, ceiling in (("relu", np.inf), ("relu6", 6)):
            clamped = Filter(w, bias, conv_options(2, **options), (name, 0.0))
            for _ in range(2):  # The second call has packed weights.
                y = clamped.forward(channels_last(x))
                np.testing.assert_array_equal(y, plain.clip(0, ceiling))


@dtypes
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((8, 130, 3, 3), (150, 130, 3, 3), {"padding": 1}),
        ((5, 70, 4, 3), (83, 70, 3, 3), {"padding": 1, "stride": 2}),
        ((3, 50, 5, 4), (40, 50, 3, 3), {"padding": 4, "dilation": 4}),
        ((2, 72, 33, 29), (64, 72, 3, 3), {"padding": 18, "dilation": 18}),
        ((17, 90, 3, 2), (63, 90, 4, 3), {"padding": (3, 1), "stride": (3, 1)}),
        ((150, 64, 3), (96, 64, 5), {"padding": 2}),
        ((2, 48, 2, 2, 3), (64, 48, 3, 3, 3), {"padding": 1}),
    ],
)
def test_taps_that_see_mostly_padding(x_shape, w_shape, options, dtype):
    x, w, bias = operands(x_shape, w_shape, dtype)
    assert algorithms(x, w, method="direct", **options) == ("tapwise",) * 3
    check_all_passes(x, w, bias, method="direct", **options)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((5, 700, 1), (100, 700, 1), {}),
        ((3, 40, 5, 5), (70, 40, 1, 1), {"stride": 2, "padding": 1}),
        ((8, 130, 3, 3), (150, 130, 3, 3), {"padding": 1}),
    ],
)
def test_weights_packed_on_the_way_give_the_same_bits(x_shape, w_shape, options):
    x, w, bias = operands(x_shape, w_shape)
    assert algorithms(x, w, **options)[:2] == ("tapwise",) * 2
    check_all_passes(x, w, bias, **options)
    weights = Filter(w, bias, conv_options(w.ndim - 2, **options), ("relu", 0.0))
    first, second = (weights.forward(channels_last(x)) for _ in range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(first, cfund.conv(x, w, bias, **options).clip(0))


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 16, 4096), (37, 70, 16_411)])
def test_a_deep_transposed_product_is_summed_in_parts(rows, inputs, outputs):
    x, w, bias = operands((rows, inputs, 1), (outputs, inputs, 1))
    check_all_passes(x, w, bias)
    dy, _, bias = operands((rows, outputs, 1), (inputs, 1, 1))
    weights = Filter(w, bias, conv_options(1)._replace(transposed=True), ("relu", 0.0))
    unpacked, packed = (weights.forward(dy) for _ in range(2))
    np.testing.assert_array_equal(unpacked, packed)
    assert_close(packed[..., 0], (dy[..., 0].astype(float) @ w[..., 0] + bias).clip(0))


@pytest.mark.parametrize("padding", [0, 1, ((1, 8), (0, 9))])
@pytest.mark.parametrize(("stride", "dilation"), [(1, 1), (1, 2), (2, 2)])
def test_winograd_reads_any_channels_last_view_in_place(padding, stride, dilation):
    x, w, bias = operands((2, 64, 45, 60), (32, 32, 3, 3))
    options = {"padding": padding, "stride": stride, "dilation": dilation}
    view = channels_last(x)[::-1, 16:48, ::-1, 1::2]
    assert algorithms(view, w, **options)[0] == "winograd"
    y = cfund.conv(view, w, bias, **options)
    assert_close(y, reference.conv(view, w, bias, **options))
    np.testing.assert_array_equal(y, cfund.conv(np.ascontiguousarray(view), w, bias, **options))


def test_every_remainder_of_a_winograd_tile():
    for size in range(12, 18):
        check_all_passes(*operands((1, 31, size, size + 1), (33, 31, 3, 3)), padding=1)


@pytest.mark.parametrize("x", ["offset", "rectified", "sparse"])
def test_inputs_that_are_not_noise(x):
    noise, w, bias = operands((2, 32, 24, 24), (32, 32, 3, 3))
    spots = np.random.default_rng(2).random((2, 1, 24, 24)) < 0.05
    x = {"offset": noise + 10, "rectified": np.maximum(noise, 0), "sparse": noise * spots}[x]
    check_all_passes(x, w, bias, padding=1)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("padding", [1, ((4, 0), (2, 5)), "same", "causal"])
def test_padding_modes(mode, padding):
    check_all_passes(*operands((2, 3, 5, 6), (4, 3, 3, 4)), padding=padding, padding_mode=mode)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("shape", [(1, 3, 30_001), (2, 19, 45, 51), (2, 5, 19, 21, 23)])
def test_borders_in_many_tasks(mode, shape):
    x, w, bias = operands(shape, (2, shape[1], *[2] * len(shape[2:])))
    check_all_passes(x, w, bias, padding=((3, 2),) * len(shape[2:]), padding_mode=mode)


@settings(max_examples=60)
@given(layers(), st.data())
def test_transposed(layer, data):
    x_shape, w_shape, options = layer
    limits = map(max, options["stride"], options["dilation"])
    extra = tuple(data.draw(st.integers(0, limit - 1)) for limit in limits)
    options |= {"output_padding": extra, "padding": data.draw(st.integers(0, 2))}
    x_shape = (x_shape[0], w_shape[0], *(min(n, 12 - 2 * len(extra)) + 4 for n in x_shape[2:]))
    assume(np.prod(x_shape) * np.prod(options["stride"]) * w_shape[1] < 1e7)
    x, w, _ = operands(x_shape, w_shape, np.float64)
    bias = np.arange(w_shape[1] * options["groups"], dtype=float)

    y = cfund.conv_transpose(x, w, bias, **options)
    assert_close(y, reference.conv_transpose(x, w, bias, **options))
    assert_close(cfund.conv_transpose(channels_last(x), w, bias, **options), y)

    # y is linear in each operand, so a gradient's product with a direction is exact.
    rng = np.random.default_rng(3)
    dy, along_x, along_w = (rng.standard_normal(array.shape) for array in (y, x, w))
    dx, dw, dbias = cfund.conv_transpose_backward(dy, x, w, **options)
    for gradient, direction, moved in ((dx, along_x, (along_x, w)), (dw, along_w, (x, along_w))):
        change = dy * reference.conv_transpose(*moved, **options)
        assert abs(np.vdot(gradient, direction) - change.sum()) <= 1e-12 * np.abs(change).sum()
    assert_close(dbias, dy.swapaxes(0, 1).reshape(len(bias), -1).sum(1))


@pytest.mark.parametrize(("kernel", "stride"), [(4, 2), (3, 2), (2, 3), (5, 1)])
def test_transposed_same_and_causal(kernel, stride):
    x, w, _ = operands((2, 3, 9), (3, 4, kernel), np.float64)
    full = np.pad(reference.conv_transpose(x, w, stride=stride), [(0, 0), (0, 0), (0, stride)])
    for padding, start in (("same", max(kernel - stride, 0) // 2), ("causal", 0)):
        y = cfund.conv_transpose(x, w, stride=stride, padding=padding)
        assert_close(y, full[..., start : start + 9 * stride])


def test_gradients_match_finite_differences():
    options = {"stride": (2, 1), "padding": 2, "dilation": (1, 2), "padding_mode": "reflect"}
    arrays = operands((2, 2, 5, 4), (3, 2, 3, 2), np.float64)
    dy = np.cos(cfund.conv(*arrays, **options))
    for array, gradient in zip(
        arrays, cfund.conv_backward(dy, *arrays[:2], **options), strict=True
    ):
        for index in np.ndindex(array.shape):
            before = cfund.conv(*arrays, **options)
            array[index] += 1e-6
            slope = np.vdot(dy, cfund.conv(*arrays, **options) - before) / 1e-6
            array[index] -= 1e-6
            assert slope == pytest.approx(gradient[index], abs=1e-6)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups"),
    [
        ((2, 32, 16, 16), (40, 32, 3, 3), 1),
        ((2, 3, 16, 16), (20, 3, 3, 3), 1),
        ((2, 24, 16, 16), (2, 24, 3, 3), 1),
        ((2, 20, 16, 16), (20, 1, 3, 3), 20),
    ],
)
def test_a_filter_fuses_its_activation_and_keeps_its_packing(x_shape, w_shape, groups):
    x, w, bias = operands(x_shape, w_shape)
    weights = Filter(w, bias, conv_options(2, padding=1, groups=groups), ("leaky_relu", 0.25))
    for source in (x, x, x, channels_last(x), x[:1, :, :3], x):
        plain = cfund.conv(source, w, bias, padding=1, groups=groups)
        for last in (None, True, False):
            y = weights.forward(source, last)
            np.testing.assert_array_equal(y, np.where(plain < 0, plain / 4, plain))
