"""Each rewrite: the kernels that it leaves, and that the results stay."""

import math

import numpy as np
import pytest
from scipy import special

from cfund import nn
from cfund._core.trees import leaves
from cfund.nn import functional as F
from tests.compile.support import assert_infers_alike, assert_trains_alike, kernels, programs
from tests.nn.model_support import F64, Custom, normal, randomize
from tests.support import threads

X = normal(2, 4, 5, 6)
CUT = slice(1), slice(1, 4)


def model_of(function):
    layers = {
        "conv": nn.Conv2d(4, 4, 3, padding=1, **F64),
        "other": nn.Conv2d(4, 4, 1, bias=False, **F64),
        "norm": nn.BatchNorm2d(4, dtype=np.float64),
        "linear": nn.Linear(6, 6, **F64),
        "scale": normal(4, 1, 1),
        "matrix": normal(6, 3),
        "spread": nn.ConvTranspose2d(4, 6, 2, 2, groups=2, **F64),
    }
    return randomize(Custom(function, **layers))


def gelu(y):
    return 0.5 * y * (1 + special.erf(y / math.sqrt(2)))


def gelu_by_tanh(y, cubic=0.044715):
    return y * ((1 + np.tanh(math.sqrt(2 / math.pi) * (y + cubic * y**3))) / 2)


def layer_norm(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rms_norm(x):
    return x * (np.mean(x * x, -1, keepdims=True) + 1e-5) ** -0.5


def softmax(x, axis):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def channels_last(m, x):
    """Two layers as an exporter writes them for TensorFlow."""
    for _ in range(2):
        x = np.pad(x, [(0, 0), (0, 1), (1, 0), (0, 0)]).transpose(0, 3, 1, 2)
        x = F.relu(m.other(x).transpose(0, 2, 3, 1) + m.scale[:, 0, 0])
    return x


def split_and_join(m, x):
    parts = np.split(m.conv(x), 4, 1)
    return F.conv2d(
        np.concatenate([*parts, F.conv2d(parts[3], m.other.weight[:, :1])], 1),
        np.ones((1, 8, 1, 1)),
    )


INFERENCE = {
    "a folded norm": (lambda m, x: m.norm(m.conv(x)), "conv"),
    "an activation": (lambda m, x: F.gelu(m.norm(m.conv(x))), "conv"),
    "a residual": (lambda m, x: F.relu(m.norm(m.conv(x)) + x), "conv"),
    "a residual of two": (lambda m, x: np.tanh(m.conv(x) + m.other(x)), "conv conv"),
    "a residual after an activation": (lambda m, x: F.relu(m.conv(x)) + x, "conv"),
    "no second residual": (lambda m, x: F.relu(m.conv(x) + x) + x, "conv map"),
    "a norm after an activation": (lambda m, x: x + m.norm(F.relu(m.conv(x))), "conv"),
    "scales after an activation": (lambda m, x: (F.silu(m.linear(x)) * 3 - 1) / 2, "conv"),
    "no scale after a last residual": (lambda m, x: (F.relu(m.conv(x)) + x) * 2, "conv map"),
    "a norm of joined channels": (
        lambda m, x: F.relu(
            m.norm(np.concatenate([F.conv2d(x, m.other.weight[s]) for s in CUT], 1))
        ),
        "conv conv",
    ),
    "a norm after a residual": (lambda m, x: m.norm(m.conv(x) + x), "conv"),
    "nothing that is used twice": (lambda m, x: F.relu(y := m.conv(x)) - y, "conv map"),
    "SiLU spelt out": (lambda m, x: (y := m.conv(x)) * F.sigmoid(y), "conv"),
    "Mish spelt out": (lambda m, x: np.tanh(F.softplus(y := m.conv(x))) * y, "conv"),
    "no Mish at a scale": (lambda m, x: (y := m.conv(x)) * np.tanh(F.softplus(y, 2)), "conv map"),
    "Hardswish spelt out": (lambda m, x: F.hardsigmoid(y := m.conv(x)) * y, "conv"),
    "Hardswish by a clip": (lambda m, x: (y := m.conv(x)) * np.clip(y + 3, 0, 6) / 6, "conv"),
    "Hardswish by ReLU6": (lambda m, x: (y := m.conv(x) * 2) / 6 * F.relu6(3 + y), "conv"),
    "no Hardswish at a shift": (lambda m, x: (y := m.conv(x)) * F.relu6(y + 2) / 6, "conv map"),
    "no SiLU at a scale": (lambda m, x: (y := m.conv(x)) * F.sigmoid(1.7 * y), "conv map"),
    "GELU spelt out": (lambda m, x: gelu(m.conv(x)), "conv"),
    "GELU by tanh": (lambda m, x: gelu_by_tanh(m.conv(x)), "conv"),
    "no GELU by other numbers": (lambda m, x: gelu_by_tanh(m.conv(x), 0.0447), "conv map"),
    "a sigmoid spelt out": (lambda m, x: 1 / (1 + np.exp(-m.conv(x))), "conv"),
    "SiLU as a quotient": (lambda m, x: (y := m.conv(x)) / (np.exp(-y) + 1), "conv"),
    "a layer norm": (lambda m, x: layer_norm(x, -1) * m.linear.bias + m.linear.bias, "layer norm"),
    "a norm of channels": (lambda m, x: m.other(layer_norm(m.conv(x), 1)), "conv layer norm conv"),
    "a norm of planes": (lambda m, x: layer_norm(x, (2, 3)) * m.scale, "batch norm map"),
    "an RMS norm": (lambda m, x: m.linear.bias * rms_norm(x), "layer norm"),
    "a softmax": (lambda m, x: softmax(x, 2), "softmax"),
    "channels last": (lambda m, x: channels_last(m, x.transpose(0, 2, 3, 1)), "conv conv"),
    "two pointwise layers": (lambda m, x: F.relu(m.other(m.norm(m.other(x)))), "conv"),
    "two linear layers": (lambda m, x: m.linear(m.linear(x)) @ m.matrix, "conv"),
    "no narrow layer": (lambda m, x: x @ m.matrix[:, :2] @ m.matrix.T[:2], "conv conv"),
    "an einsum": (lambda m, x: np.einsum("ncij,jk->nkci", x, m.matrix), "conv copy"),
    "a stack of einsums": (
        lambda m, x: np.einsum("nci,ncj->nij", x[0], x[1]),
        "copy copy conv copy",
    ),
    "a matrix from the left": (lambda m, x: (m.matrix.T @ x.mT).mT, "conv"),
    "a minimum": (
        lambda m, x: np.broadcast_to(x, (2, *x.shape)).min(),
        "map resample resample map",
    ),
    "a split and its parts": (lambda m, x: split_and_join(m, x), "conv conv conv"),
    "evenly spaced places": (lambda m, x: -x[:, :, [0, 2, 4]], "map"),
    "no other places": (lambda m, x: -x[:, :, [0, 2, -1]], "NumPy: Index map"),
    "a sort of one": (lambda m, x: -x[:1][np.argsort(x[0, 0, 0, :1])], "map"),
    "a squeeze": (lambda m, x: F.relu(m.other(x[..., :1])[..., 0] - m.scale[..., 0]), "conv"),
    "a transposed scale": (lambda m, x: m.spread(x) * m.matrix[:, :1, None] / 3, "conv transposed"),
    "ReLU spelt out": (lambda m, x: np.maximum(0, m.conv(x)), "conv"),
    "ReLU6 spelt out": (lambda m, x: np.clip(m.conv(x), 0, 6), "conv"),
    "a scale and a shift": (lambda m, x: F.relu(m.other(x) * m.scale + 2), "conv"),
    "no scale by position": (lambda m, x: m.other(x) * m.matrix[:, 0], "conv map"),
    "padding": (lambda m, x: m.other(F.pad(x, (1, 2, 0, 3))), "conv"),
    "a product with a bias": (lambda m, x: F.relu(x @ m.matrix + m.matrix[0]), "conv"),
    "no bias from data": (lambda m, x: m.linear(x[0, 0]) + x[1, 1, 1], "conv map"),
    "the steps of a loop": (lambda m, x: sum(m.linear(x[:, t]) * t for t in range(4)), "conv map"),
    "a stack of products": (lambda m, x: (x[0].mT @ x[0]).mT, "copy copy conv"),
    "a softmax in any order": (
        lambda m, x: F.softmax(m.linear(x).swapaxes(1, 2), -1).sum(),
        "conv softmax map",
    ),
    "a chain through a view": (lambda m, x: (np.exp(x).mT * m.matrix[:, :1]).mT + x, "map"),
    "one of two chains through a view": (lambda m, x: np.exp(x).mT + np.tanh(x.mT), "map map map"),
    "one of two through a new axis": (
        lambda m, x: np.exp(x[0])[None] * np.tanh(x[:1]),
        "map map map",
    ),
    "an enlarged output": (
        lambda m, x: F.interpolate(m.conv(x), (20, 40), mode="bilinear"),
        "conv copy resample",
    ),
    "a maximum": (lambda m, x: m.conv(x).max((2, 3)), "conv resample"),
    "a ReLU before a pool": (lambda m, x: F.max_pool2d(F.relu(x), 2), "resample"),
    "a ReLU after a pool": (lambda m, x: F.relu(F.max_pool2d(x, 2)), "resample"),
    "a chain": (lambda m, x: np.where(x > 0, np.exp(-(x**2)), m.norm(x)) / 3, "map"),
    "a chain and its sum": (lambda m, x: (x * m.scale).sum((0, 2)), "map"),
    "a concatenation": (lambda m, x: np.concatenate([m.conv(x), -x], 1), "conv map"),
    "a stack": (lambda m, x: np.stack([m.linear(x), x * x]), "conv map"),
    "views": (lambda m, x: m.linear(x.swapaxes(0, 1)[1:, 0, ::-1][0]), "conv"),
    "constants": (lambda m, x: x * np.exp(m.linear(m.matrix.T)).sum(), "map"),
    "what nothing uses": (lambda m, x: (m.conv(x), -x)[1], "map"),
}


@pytest.mark.parametrize("name", INFERENCE)
def test_inference(name, monkeypatch):
    function, expected = INFERENCE[name]
    monkeypatch.setattr("cfund._compile.bands._MOST_BANDS", 0)
    fast = assert_infers_alike(model_of(function), X)
    assert " ".join(kernels(fast, X)) == expected
    assert_trains_alike(model_of(function), X)
    assert_trains_alike(model_of(function), X, training=False)


def test_a_product_with_one_hot_rows_is_a_look_up():
    def embed(m, tokens):
        return gelu((tokens[..., None] == np.arange(6)).astype(float) @ m.matrix + m.matrix[0])

    tokens = np.array([[0, 5, 2, 6], [-1, 3, 3, 2**31 - 1]], np.int32)
    assert kernels(assert_infers_alike(model_of(embed), tokens), tokens)[1:] == ["look up"]
    assert_trains_alike(model_of(embed), tokens)


def trained(function):
    """Return the kernels of both passes, but for copies and the zeros of unused parameters."""
    fast = assert_trains_alike(model_of(function), X)
    return [name for name in kernels(fast, X, training=True) if name != "copy"]


def test_a_norm_in_training_takes_a_residual_and_any_activation():
    found = trained(lambda m, x: m.other(F.silu(m.norm(m.conv(x)) + x)))
    assert found[:3] == ["conv", "batch norm", "conv"]


def test_a_pool_takes_the_gradient_of_a_relu():
    assert "map" not in trained(lambda m, x: F.max_pool2d(F.relu(m.conv(x)), 2))


def test_gradients_that_meet_are_added_by_a_convolution():
    assert "map" not in trained(lambda m, x: m.conv(x) + m.other(x))


def test_a_norm_that_is_used_twice_counts_both_batches():
    def siamese(m, x):
        a, b = m.norm(m.conv(x)), m.norm(x)
        return F.relu(b + F.relu(a + b))

    assert assert_trains_alike(model_of(siamese), X).norm.num_batches_tracked == 4


def test_a_loop_packs_its_weights_once_and_takes_their_gradient_once():
    def loop(m, x):
        h = x[0, 0]
        for t in range(4):
            h = np.tanh(m.linear(h) + x[1, t])
        return h

    found = trained(loop)
    assert sum("gradient" in name for name in found) == 1
    assert sum("pack" in name for name in found) == 2  # Once for each direction.


@pytest.mark.parametrize("order", [1, -1])
def test_a_step_that_is_joined_to_a_state_is_hoisted(order):
    def hoisted(m, x):
        steps, h = x[1, :, :, :4], x[0, :, 0, :2]
        for t in range(5):
            h = np.tanh(m.linear(np.concatenate([steps[:, t], h][::order], 1)))[:, :2]
        return h

    assert kernels(assert_infers_alike(model_of(hoisted), X), X).count("conv") == 6
    assert sum("gradient" in name for name in trained(hoisted)) == 2


def test_a_loop_converts_its_mask_once():
    def masked(m, x):
        h, steps, mask = x[0, 0], x[1], x[1, :, :, :1] > 0
        for t in range(4):
            h = np.tanh(h @ m.linear.weight + steps[t] @ m.linear.weight) * (~mask[t]).astype(float)
        return h

    found = kernels(assert_infers_alike(model_of(masked), X), X)
    assert sum("NumPy" in name for name in found) == 3
    assert found.count("conv") == 5
    assert_trains_alike(model_of(masked), X)


@pytest.mark.parametrize("extreme", [np.max, np.min])
@pytest.mark.parametrize(("axes", "keepdims"), [(1, True), (-1, False), ((2, 3), False), (None, 0)])
def test_equal_extremes_share_their_gradient_in_kernels(extreme, axes, keepdims):
    def tied(m, x):
        return extreme(np.clip(m.conv(x), -0.2, 0.2), axes, keepdims=keepdims)

    assert not any("NumPy" in name for name in trained(tied))


def test_an_input_that_is_given_by_name_takes_no_gradient():
    model = nn.Sequential(nn.Conv2d(4, 3, 3, **F64), nn.Tanh())
    y, backward = model.vjp(X)
    for each in (model, fast := nn.compile(model)):
        dx, grads = each.vjp(x=X)[1](y)
        assert dx == ()
        np.testing.assert_allclose(grads["0.weight"], backward(y)[1]["0.weight"])
    assert "conv transposed" not in kernels(fast, x=X, training=True)


def test_a_bare_layer_gives_dx_for_an_input_by_name():
    layer = nn.Conv2d(4, 3, 3, **F64)
    y, backward = layer.vjp(x=X)
    np.testing.assert_allclose(nn.compile(layer).vjp(x=X)[1](y)[0], backward(y)[0])


def test_memory_is_used_again():
    def deep(m, x):
        for _ in range(20):
            x = F.softmax(m.conv(x), 1)
        return x

    (program,) = programs(nn.compile(model_of(deep)), X)
    assert program.scratch.nbytes <= 2 * X.nbytes


def test_a_large_product_that_is_packed_at_each_call_trains_alike_on_any_threads():
    layers = nn.Conv1d(128, 160, 1), nn.Tanh(), nn.ConvTranspose1d(160, 130, 1)
    model = Custom(
        lambda m, x: m.last(m.first(x).mT), first=nn.Sequential(*layers), last=nn.Linear(130, 140)
    )
    x, results = normal(2, 128, 520).astype("f"), []
    fast = assert_trains_alike(model, x)
    for count in (1, 3):
        with threads(count):
            y, backward = fast.vjp(x)
            results.append(leaves((y, backward(y))))
    assert all(map(np.array_equal, *results))
