from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax

from cfund import nn

RNG = np.random.default_rng(0)
LOGITS = RNG.normal(size=(4, 5, 3))
LABELS = RNG.integers(3, size=(4, 5))
UNIT = RNG.uniform(size=LOGITS.shape)
WEIGHT = np.array([0.5, 2.0, 1.0])
REDUCTIONS = ["mean", "sum", "none"]

CASES = {
    "labels": (partial(nn.cross_entropy, axis=-1), LOGITS, LABELS),
    "weighted": (partial(nn.cross_entropy, axis=2, weight=WEIGHT), LOGITS, LABELS),
    "smoothed": (partial(nn.cross_entropy, axis=2, label_smoothing=0.2), LOGITS, LABELS),
    "soft": (partial(nn.cross_entropy, axis=2), LOGITS, UNIT / UNIT.sum(2, keepdims=True)),
    "mse": (nn.mse_loss, LOGITS, UNIT),
    "weighted mse": (partial(nn.mse_loss, weight=WEIGHT), LOGITS, UNIT),
    "bce": (nn.binary_cross_entropy, expit(LOGITS), UNIT),
    "logits": (partial(nn.binary_cross_entropy_with_logits, pos_weight=WEIGHT), LOGITS, UNIT),
}
each_case = pytest.mark.parametrize(("loss", "output", "target"), CASES.values(), ids=CASES)


def test_values_follow_the_definitions():
    picked = np.take_along_axis(log_softmax(LOGITS, axis=2), LABELS[..., None], 2)[..., 0]
    assert nn.cross_entropy(LOGITS, LABELS, axis=2)[0] == pytest.approx(-picked.mean())
    weighted = np.average(-picked, weights=WEIGHT[LABELS])
    assert nn.cross_entropy(LOGITS, LABELS, WEIGHT, axis=2)[0] == pytest.approx(weighted)
    assert nn.mse_loss(LOGITS, UNIT)[0] == pytest.approx(np.mean((LOGITS - UNIT) ** 2))
    p = expit(LOGITS)
    binary = -np.mean(UNIT * np.log(p) + (1 - UNIT) * np.log(1 - p))
    assert nn.binary_cross_entropy(p, UNIT)[0] == pytest.approx(binary)
    assert nn.binary_cross_entropy_with_logits(LOGITS, UNIT)[0] == pytest.approx(binary)


@each_case
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradients_match_finite_differences(loss, output, target, reduction):
    loss = partial(loss, target=target, reduction=reduction)
    step = 1e-6 * np.random.default_rng(1).normal(size=output.shape)
    change = np.sum(loss(output + step)[0] - loss(output - step)[0]) / 2
    assert np.sum(loss(output)[1] * step) == pytest.approx(change, rel=1e-6)


@each_case
def test_padding_counts_for_nothing(loss, output, target):
    lengths = np.array([5, 0, 2, 3])
    valid = np.arange(5) < lengths[:, None]
    expected, slopes = loss(output[valid][None], target[valid][None])
    output, target = output.copy(), target.copy()
    output[~valid], target[~valid] = np.nan, 99
    value, gradient = loss(output, target, lengths=lengths)
    assert value == pytest.approx(expected)
    assert_allclose(gradient[valid], slopes[0])
    assert not gradient[~valid].any()
    value, gradient = loss(output, target, lengths=[0] * 4)
    assert value == 0
    assert not gradient.any()


def test_lengths_on_channels_first_arrays():
    lengths, flipped = [5, 1, 2, 3], LOGITS.swapaxes(1, 2)
    for first, last in [
        (
            nn.mse_loss(flipped, UNIT.swapaxes(1, 2), lengths=lengths, time_axis=2),
            nn.mse_loss(LOGITS, UNIT, lengths=lengths),
        ),
        (
            nn.cross_entropy(flipped, LABELS, axis=1, lengths=lengths),
            nn.cross_entropy(LOGITS, LABELS, axis=2, lengths=lengths),
        ),
    ]:
        assert first[0] == pytest.approx(last[0])
        assert_allclose(first[1].swapaxes(1, 2), last[1])


@each_case
def test_any_memory_layout_and_the_outputs_dtype(loss, output, target):
    value, gradient = loss(output, target)
    odd = np.asfortranarray(output.astype(">f4"))
    odd.flags.writeable = False
    single = loss(odd, target.astype(target.dtype.newbyteorder()))
    assert single[1].dtype == np.float32
    assert single[0] == pytest.approx(value, rel=1e-5)
    assert_allclose(single[1], gradient, rtol=1e-3, atol=1e-7)
    assert loss(output[:0], target[:0])[0] == 0


@each_case
def test_nan_is_never_hidden(loss, output, target):
    output = output.copy()
    output[1, 1, 1] = np.nan
    assert np.isnan(loss(output, target)[0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_extreme_logits(dtype):
    logits = np.array([[1e4, -1e4, -np.inf]], dtype)
    for target in ([1], [[0.0, 1.0, 0.0]]):
        value, gradient = nn.cross_entropy(logits, target)
        assert value == 2e4
        assert_array_equal(gradient, [[1, -1, 0]])
    value, gradient = nn.binary_cross_entropy_with_logits(logits[0, :2], [0, 0])
    assert value == 5e3
    assert_array_equal(gradient, [0.5, 0])
    assert nn.binary_cross_entropy(np.array([0, 1], dtype), [1, 1])[0] == 50


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    ("name", "output", "target", "options"),
    [
        ("cross_entropy", LOGITS[0, 0], LABELS[0, 0], {}),
        ("cross_entropy", LOGITS[0], LABELS[0], {"weight": WEIGHT, "ignore_index": 1}),
        ("cross_entropy", LOGITS[0], LABELS[0], {"weight": WEIGHT, "label_smoothing": 0.1}),
        ("cross_entropy", LOGITS[0], CASES["soft"][2][0], {"weight": WEIGHT}),
        ("cross_entropy", LOGITS.swapaxes(1, 2), LABELS, {"axis": 1}),
        ("mse_loss", LOGITS, UNIT, {"weight": UNIT}),
        ("binary_cross_entropy", expit(LOGITS), UNIT, {"weight": WEIGHT}),
        ("binary_cross_entropy_with_logits", LOGITS, UNIT, {"weight": UNIT, "pos_weight": WEIGHT}),
    ],
)
def test_same_as_pytorch(name, output, target, options, reduction):
    torch = pytest.importorskip("torch")
    theirs = {k: torch.tensor(v) if np.ndim(v) else v for k, v in options.items() if k != "axis"}
    leaf = torch.tensor(output, requires_grad=True)
    function = getattr(torch.nn.functional, name)
    expected = function(leaf, torch.tensor(target), reduction=reduction, **theirs)
    expected.sum().backward()
    value, gradient = getattr(nn, name)(output, target, reduction=reduction, **options)
    assert_allclose(value, expected.detach(), rtol=1e-12)
    assert_allclose(gradient, leaf.grad, rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.cross_entropy(LOGITS, LABELS), "axis is needed"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, axis=3), "axis must be below 3"),
        (lambda: nn.cross_entropy(LOGITS, LABELS, axis=1), r"labels of shape \(4, 3\)"),
        (lambda: nn.cross_entropy(LOGITS[0], LABELS[0, :, None]), r"got shape \(5, 1\)"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [2]), "from 0 to 1, got 2"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [-1]), "from 0 to 1, got -1"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [1.0]), "integer labels"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], ["cat"]), "target must hold"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [[1, 1]]), "sum to 1"),
        (lambda: nn.cross_entropy([[0.0]], [0]), "at least 2 classes"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [0], [1.0]), r"weight must have shape \(2,\)"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [0], [1, -1]), "not negative"),
        (lambda: nn.cross_entropy([[0.0, 0.0]], [0], lengths=[1]), "time on axis 1"),
        (lambda: nn.mse_loss(np.zeros((3, 1)), np.zeros(3)), "never broadcasts"),
        (lambda: nn.mse_loss(LOGITS, UNIT, lengths=[6, 1, 1, 1]), "lengths"),
        (lambda: nn.mse_loss(LOGITS, UNIT, weight=[1, 1]), "trailing axes"),
        (lambda: nn.mse_loss(LOGITS, UNIT, reduction="avg"), "reduction"),
        (lambda: nn.mse_loss(np.ma.zeros(3), np.zeros(3)), "masked"),
        (lambda: nn.binary_cross_entropy(LOGITS, UNIT), "with_logits"),
        (lambda: nn.binary_cross_entropy_with_logits([0.0], [-1]), "target must lie from 0 to 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.kernel
def test_a_mean_of_finite_squares_is_finite_though_their_sum_is_not():
    errors = np.full(5000, 1e19, np.float32)
    assert nn.mse_loss(errors, np.zeros_like(errors))[0] == pytest.approx(1e38, rel=1e-6)


@pytest.mark.parametrize("options", [{}, {"weight": np.arange(5.0)}, {"reduction": "none"}])
def test_the_layouts_of_the_output_and_the_target_may_differ(options):
    output, target = np.random.default_rng(0).random((2, 2, 3, 4, 5))
    channels_last = np.moveaxis(np.moveaxis(output, 1, -1).copy(), -1, 1)
    for loss in (nn.mse_loss, nn.binary_cross_entropy_with_logits):
        found, expected = loss(channels_last, target, **options), loss(output, target, **options)
        np.testing.assert_allclose(found[0], expected[0])
        np.testing.assert_array_equal(found[1], expected[1])
