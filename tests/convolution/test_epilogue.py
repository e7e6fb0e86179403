"""The addend and the activation that follow a convolution's sums."""

import itertools

import numpy as np
import pytest

import cfund
from cfund._native import FORWARD, TRANSPOSED, WEIGHT_GRADIENT, activate, plan_conv
from tests.convolution import reference
from tests.convolution.cases import operands
from tests.support import assert_close, channels_last

pytestmark = pytest.mark.kernel

# The shapes of x and w, the stride, and the forward algorithm on channels-last arrays.
LAYERS = [
    ((2, 24, 19, 7), (72, 24, 1, 1), 1, "direct"),
    ((1, 300, 15, 17), (40, 300, 1, 1), 1, "direct"),
    ((2, 12, 9, 9), (24, 12, 3, 3), 2, "direct"),
    ((1, 300, 5, 7), (40, 300, 1, 1), 1, "tapwise"),
    ((8, 70, 2, 3), (80, 70, 3, 3), 1, "tapwise"),
    ((2, 32, 21, 22), (80, 32, 3, 3), 1, "winograd"),
    ((1, 130, 8, 8), (140, 130, 3, 3), 1, "winograd"),
    ((2, 20, 16, 16), (20, 1, 3, 3), 1, "depthwise"),
    ((2, 64, 16, 16), (1, 64, 3, 3), 1, "shift-add"),
]
ACTIVATIONS = {
    None: lambda y: y,
    ("relu", 0): lambda y: np.maximum(y, 0),
    ("relu6", 0): lambda y: np.clip(y, 0, 6),
    ("leaky_relu", 0.25): lambda y: np.where(y < 0, y / 4, y),
}


def with_gaps(array):
    """The same values, as some channels of a wider channels-last array."""
    return channels_last(np.concatenate([array, array], 1))[:, : array.shape[1]]


def without_last_column(array):
    """The same values, in a channels-last array whose rows do not adjoin."""
    return channels_last(np.concatenate([array, array[..., :1]], -1))[..., :-1]


def planner(which, x, w, y_shape, stride):
    options = {"kernel": w.shape[2:], "stride": (stride,) * 2, "dilation": (1, 1)}
    options |= {"pad": (w.shape[2] // 2,) * 2, "groups": x.shape[1] // w.shape[1]}
    return lambda *layouts, **more: plan_conv(
        which, x.dtype, x.shape, y_shape, *layouts, **options, **more
    )


def check_fused_equals_separate(plan, source, w, bias):
    plain = plan(source.strides, True)(source, w, bias, None)
    values = np.random.default_rng(1).standard_normal(plain.shape, plain.dtype)
    layouts = [channels_last, np.array, with_gaps]
    for n, (target_layout, addend_layout, (activation, function)) in enumerate(
        itertools.product(layouts, [*layouts, None], ACTIVATIONS.items())
    ):
        target = target_layout(values.copy() if addend_layout is None else values * np.nan)
        addend = target if addend_layout is None else addend_layout(values)
        given = channels_last(source) if target_layout is channels_last else source
        options = {"addend": addend.strides, "activation": activation, "threads": 1 + n % 3}
        plan(given.strides, target.strides, **options).run(given, w, bias, None, addend, target)
        np.testing.assert_array_equal(target, function(plain + values))
    return plain


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("x_shape", "w_shape", "stride"), [layer[:3] for layer in LAYERS])
def test_fused_equals_separate(x_shape, w_shape, stride, dtype):
    x, w, bias = operands(x_shape, w_shape, dtype)
    options = {"stride": stride, "padding": w_shape[2] // 2, "groups": x_shape[1] // w_shape[1]}
    y = reference.conv(x, w, bias, **options)
    forward = planner(FORWARD, x, w, y.shape, stride)
    assert_close(check_fused_equals_separate(forward, x, w, bias), y)

    dy, backward = y.astype(dtype), planner(TRANSPOSED, x, w, y.shape, stride)
    dx = check_fused_equals_separate(backward, dy, w, None)
    assert_close(dx, reference.conv(x, w, dy=dy, **options)[0])


@pytest.mark.skipif(cfund.info()["isa"] == "scalar", reason="it has other costs")
@pytest.mark.parametrize(("x_shape", "w_shape", "stride", "algorithm"), LAYERS)
def test_these_layers_cover_the_algorithms(x_shape, w_shape, stride, algorithm):
    x, w, _ = operands(x_shape, w_shape)
    y_shape = (len(x), len(w), *(-(-n // stride) for n in x_shape[2:]))
    assert planner(FORWARD, x, w, y_shape, stride)(True, True).algorithm == algorithm


@pytest.mark.parametrize("kind", ["unsafe", "cancelling", "doubtful"])
def test_tiles_that_leave_the_quick_way_of_winograd(kind):
    x, w, bias = operands((1, 32, 22, 21), (80, 32, 3, 3))
    if kind == "unsafe":
        x[0, 3, 5, 5], x[0, 0, 15, 9] = 1e9, np.nan
    elif kind == "cancelling":
        x += 1e4
        w -= w.mean((2, 3), keepdims=True)
    else:
        w[:16], bias[:16] = 0, 0
    plan = planner(FORWARD, x, w, (1, 80, 22, 21), 1)
    assert plan(True, True).algorithm == "winograd"
    check_fused_equals_separate(plan, x, w, bias)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "stride"),
    [
        *(layer[:3] for layer in LAYERS),
        ((1, 64, 8, 8), (72, 64, 3, 3), 1),
        ((1, 200, 14, 11), (230, 200, 3, 3), 1),  # Its weights are half transformed.
        ((2, 70, 13, 14), (200, 70, 3, 3), 3),  # In triples, on some CPUs.
        ((1, 1100, 1, 1), (10, 1100, 1, 1), 1),
        ((1, 2 * 700, 1, 1), (2 * 150, 700, 1, 1), 1),
    ],
)
def test_plans_for_inference(x_shape, w_shape, stride, dtype):
    x, w, bias = operands(x_shape, w_shape, dtype)
    x[0, 0, 0, 0] = 1e3  # Its Winograd tile takes the direct sum.
    groups = x_shape[1] // w_shape[1]
    y = reference.conv(x, w, bias, stride=stride, padding=w_shape[2] // 2, groups=groups)
    plan = planner(FORWARD, x, w, y.shape, stride)
    addend = np.random.default_rng(1).standard_normal(y.shape, dtype)
    results = []
    for threads, *layouts in [
        (1, channels_last, channels_last, channels_last),
        (2, channels_last, channels_last, without_last_column),
        (3, without_last_column, channels_last, channels_last),
        (7, with_gaps, with_gaps, with_gaps),
        (2, np.array, np.array, np.array),
    ]:
        source, target, term = (
            f(a) for f, a in zip(layouts, (x, addend * np.nan, addend), strict=True)
        )
        options = {"prepacked": True, "inference": True, "activation": ("relu", 0)}
        kernel = plan(
            source.strides, target.strides, addend=term.strides, threads=threads, **options
        )
        kernel.run(source, w, bias, kernel.packer()(w, bias), term, target)
        results.append(target)
        np.testing.assert_array_equal(target, results[0])
    assert_close(results[0], np.maximum(y + addend, 0))


@pytest.mark.parametrize("activation", [None, ("relu", 0), ("hardswish", 0), ("silu", 0)])
@pytest.mark.parametrize(("x_shape", "w_shape", "stride"), [layer[:3] for layer in LAYERS])
def test_what_follows_the_activation(x_shape, w_shape, stride, activation):
    x, w, bias = operands(x_shape, w_shape)
    y_shape = (len(x), len(w), *(-(-n // stride) for n in x_shape[2:]))
    plan, rng = planner(FORWARD, x, w, y_shape, stride), np.random.default_rng(1)
    values, affine = rng.standard_normal(y_shape, x.dtype), rng.standard_normal((2, len(w)), "f")
    layouts = [channels_last, np.array, with_gaps]
    for n, (target_layout, addend_layout, (scales, adds, last)) in enumerate(
        itertools.product(layouts, layouts, [(1, 0, 0), (1, 1, 0), (1, 1, 1), (0, 1, 1)])
    ):
        target, addend = target_layout(values * np.nan), addend_layout(values)
        options = {"addend": addend.strides if adds else None, "scales": scales, "adds_last": last}
        kernel = plan(
            x.strides, target.strides, activation=activation, threads=1 + n % 3, **options
        )
        kernel.run(x, w, bias, None, *affine[: 2 * scales], *[addend][:adds], target)
        y = plan(x.strides, True)(x, w, bias, None) + values * (adds and not last)
        y = activate(y, activation) if activation else y
        y = y * affine[0, :, None, None] + affine[1, :, None, None] if scales else y
        assert_close(target, y + values * last)


@pytest.mark.parametrize("outputs", [1, 7, 8, 12, 16, 18, 24, 35, 40, 52])
@pytest.mark.parametrize(("taps", "stride"), [(1, 1), (2, 2), (3, 3), (3, 1), (5, 2)])
@pytest.mark.parametrize("which", [FORWARD, TRANSPOSED])
def test_few_outputs_in_inference(outputs, taps, stride, which):
    channels = (58, outputs) if which == FORWARD else (outputs, 58)
    x, w, _ = operands((2, channels[0], 15, 21), (channels[1], channels[0], taps, taps))
    options = {"stride": stride, "padding": taps // 2}
    source, y = x, reference.conv(x, w, **options)
    plan, rng = planner(which, x, w, y.shape, stride), np.random.default_rng(1)
    if which == TRANSPOSED:
        source, y = y.astype(x.dtype), reference.conv(x, w, dy=y, **options)[0]
    addend, numbers = channels_last(np.float32(y[::-1])), rng.standard_normal((3, outputs), "f")
    bias, scale, shift = numbers[:, :, None, None]
    options = {"prepacked": True, "inference": True, "activation": ("relu", 0), "scales": True}
    kernel = plan(source.strides, True, addend=addend.strides, **options)
    found = kernel(source, w, numbers[0], kernel.packer()(w, numbers[0]), *numbers[1:], addend)
    assert_close(found, np.maximum(y + bias + addend, 0) * scale + shift)


def test_a_weight_gradient_takes_no_addend():
    x, w, _ = operands((1, 2, 4, 4), (3, 2, 1, 1))
    with pytest.raises(ValueError, match="argument"):
        planner(WEIGHT_GRADIENT, x, w, (1, 3, 4, 4), 1)(True, True, addend=True)
