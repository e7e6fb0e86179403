"""Every function of `nn.functional`, beside PyTorch's and by itself."""

import functools
import inspect
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import nn
from cfund.nn import functional as F
from tests.nn.model_support import Custom, assert_gradients, assert_same, normal
from tests.ops.table import ACTIVATIONS, rows
from tests.support import channels_last

# The floats that a call may name. Each gets a gradient.
FLOATS = {
    "x": normal(3, 4, 6) * 3,
    "y": normal(3, 4, 6, seed=1),
    "p": np.random.default_rng(0).uniform(0.05, 0.95, (3, 4, 6)),
    "q": np.random.default_rng(1).uniform(0.05, 0.95, (3, 4, 6)),
    "image": normal(3, 4, 6, 8),
    "wide": normal(3, 2, 37),
    "volume": normal(3, 4, 3, 4, 5),
    "flat": normal(3, 4),
    "one": np.array([0.3]),
    "v": normal(4),
    "b": normal(4, seed=1),
    "last": normal(6),
    "m": normal(4, 6),
    **{f"k{rank}": normal(4, 2, *[2] * rank) for rank in (1, 2, 3)},
}
CONSTANTS = {
    "labels": np.random.default_rng(0).integers(4, size=(3, 6)),
    "label": np.array([3, 0, 1]),
    "by_class": np.array([0.5, 2, 0, 1]),
    "by_cell": np.random.default_rng(2).uniform(0.5, 2, (3, 4, 6)),
    "texts": np.array([[1, 1, 2], [3, 2, 3], [2, 1, 1]]),
    "joined": np.array([1, 1, 2, 3, 2, 2]),
}
INPUTS = {1: "x", 2: "image", 3: "volume"}
BY_RANK = rows("""
    conv{r}d({x}, k{r}, v, 2, 1, 1, 2)
    conv{r}d({x}, k{r}, None, padding="same", dilation=2, groups=2)
    conv_transpose{r}d({x}, k{r}); conv_transpose{r}d({x}, k{r}, v, 2, 1, 1, 2, 3)
    max_pool{r}d({x}, 2); max_pool{r}d({x}, 2, 2, 1, 1, True); avg_pool{r}d({x}, 2)
    avg_pool{r}d({x}, 3, 2, 1); avg_pool{r}d({x}, 3, 2, 1, True, False)
    dropout{r}d({x}, 0.5, False)
    adaptive_avg_pool{r}d({x}, 2); adaptive_max_pool{r}d({x}, 2); group_norm({x}, 2, v, b)
    instance_norm({x}); instance_norm({x}, weight=v, bias=b, eps=0.1); prelu({x}, v)
    interpolate({x}, scale_factor=2); interpolate({x}, 7, None, "nearest-exact")
    interpolate({x}, 7, mode="{line}"); interpolate({x}, None, 2, "{line}", True)
    interpolate({x}, scale_factor=1.7, mode="{line}"); interpolate({x}, 1, None, "{line}", True)
    interpolate({x}, None, 0.7, "{line}", False, True); pad({x}, (1, 2) * {r}, "reflect")
    pad({x}, (3, 2) * {r}, "replicate"); pad({x}, (2, 1) * {r}, "circular"); pad({x}, (1, -1) * {r})
""")
LOSSES = rows("""
    mse_loss(x, y{}); l1_loss(x, y{}); huber_loss(x, y{}); huber_loss(x, y, delta=2.5{})
    smooth_l1_loss(x, y{}); smooth_l1_loss(x, y, beta=0.3{}); smooth_l1_loss(x, y, beta=0.0{})
    binary_cross_entropy(p, q{}); binary_cross_entropy(p, q, by_cell{}); kl_div(x, p{})
    binary_cross_entropy_with_logits(x, q, by_cell, pos_weight=by_cell[0, 0]{})
    kl_div(x, y, log_target=True{}); cross_entropy(x, labels{}); cross_entropy(flat, label{})
    cross_entropy(x, labels, by_class, ignore_index=1, label_smoothing=0.1{})
    cross_entropy(x, softmax(y, 1), by_class, label_smoothing=0.2{})
    cross_entropy(v, label[0]{}); nll_loss(v, label[0]{})
    nll_loss(x, labels{}); nll_loss(flat, label, by_class, ignore_index=0{})
    gaussian_nll_loss(x, y, p{}); gaussian_nll_loss(x, y, p[..., 0], True{})
    gaussian_nll_loss(x, y, p[..., :1]{}); gaussian_nll_loss(x, y, 0.5{})
    ctc_loss(log_softmax(image[0].swapaxes(0, 2)[:, :3], 2), texts, (8, 5, 6), (3, 3, 0){})
    ctc_loss(log_softmax(image[0].swapaxes(0, 2)[:, :3], 2), joined, (4, 8, 7), (3, 2, 1){})
    ctc_loss(log_softmax(x.swapaxes(0, 1), 2), texts, (3, 4, 4), (3, 3, 2), 5, zero_infinity=True{})
""")
CALLS = [
    *(f"{name}(x)" for name in ACTIVATIONS),
    *(
        call.format(r=rank, x=x, line=["linear", "bilinear", "trilinear"][rank - 1])
        for call in BY_RANK
        for rank, x in INPUTS.items()
    ),
    *(
        loss.format(end)
        for loss in LOSSES
        for end in ("", ", reduction='sum'", ", reduction='none'")
    ),
    *rows("""
    leaky_relu(x, 0.2); elu(x, 0.5); gelu(x, approximate="tanh"); hardtanh(x, -2, 0.5); glu(x)
    glu(x, 1); softplus(x, 2, 3); prelu(x, one); prelu(flat, v); prelu(v, one); softmax(x, 1)
    softmax(flat, -1); log_softmax(x, dim=-1); logsumexp(x, (0, 2)); logsumexp(x, 1, True)
    linear(x, m); linear(last, m, v); embedding(labels, m); one_hot(labels); one_hot(labels, 7)
    layer_norm(x, (6,), last, last); layer_norm(x, (4, 6), m, None, 0.1); rms_norm(x, (6,))
    rms_norm(x, (4, 6), m, 0.1); group_norm(x, 4); group_norm(flat, 2, v)
    group_norm(x, 1, v, b, 0.1)
    normalize(x); normalize(x, 1, -1); normalize(x, 3.0, 0, 5.0); normalize(x, float("inf"))
    cosine_similarity(x, y); cosine_similarity(x, m, -1); pixel_shuffle(image, 2); dropout(x, 0.0)
    pixel_unshuffle(image, 2); pixel_shuffle(volume[:, None, :, 0], 2)
    pad(x, (0, 1, 2, 0), value=3)
    pad(x, (2, -1), "reflect"); pad(x, (-1, 2), "replicate"); kl_div(x, p, reduction="batchmean")
    interpolate(wide, 100, mode="linear"); interpolate(wide, 2, mode="linear")
    interpolate(image, (35, 3), mode="bilinear"); mse_loss(x, y, weight=by_cell)
    """),
]


def evaluate(call, library, arrays):
    return eval(call, library | arrays)


def floats_of(call):
    return {name: FLOATS[name] for name in FLOATS if re.search(rf"\b{name}\b", call)}


def model_of(call):
    return Custom(lambda _, floats: evaluate(call, vars(F), CONSTANTS | floats))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("call", CALLS)
def test_values_and_gradients_match_pytorch(call, torch):
    floats, model = floats_of(call), model_of(call)
    tensors = {name: torch.tensor(x, requires_grad=True) for name, x in floats.items()}
    constants = {name: torch.tensor(x) for name, x in CONSTANTS.items()}
    library = vars(torch.nn.functional) | {"logsumexp": torch.logsumexp}
    expected = evaluate(call, library, constants | tensors)
    assert_same(model(floats), expected.detach().numpy())
    tolerance = 1e-7 if "hardsigmoid" in call else 1e-10  # PyTorch's 1 / 6 is a float32.
    if floats:
        dy = normal(*expected.shape, seed=2)
        expected.backward(torch.tensor(dy))
        others = {k: channels_last(x) if x.ndim > 2 else x for k, x in floats.items()}
        for given in (floats, others):
            y, backward = model.vjp(given)
            assert_same(y, expected.detach().numpy())
            for name, gradient in backward(dy)[0].items():
                assert_same(gradient, tensors[name].grad.numpy(), tolerance)


@pytest.mark.parametrize("call", [call for call in CALLS if floats_of(call)])
def test_gradients_match_differences_and_float32_stays(call):
    floats, model = floats_of(call), model_of(call)
    held = Custom(lambda self, _: model({name: getattr(self, name) for name in floats}), **floats)
    assert_gradients(held, np.zeros(1, int))
    y, backward = model.vjp({name: x.astype(np.float32) for name, x in floats.items()})
    assert {x.dtype.name for x in (y, *backward(y)[0].values())} == {"float32"}
    assert_allclose(y, model(floats), 1e-4, 1e-5)


@pytest.mark.parametrize("call", [c for c in CALLS if not re.search(r"ctc|\[0|x, \(0|, 0, 5", c)])
def test_an_empty_batch(call):
    def emptied(arrays):
        return {name: x[:0] if len(x) == 3 else x for name, x in arrays.items()}

    model = Custom(lambda _, floats: evaluate(call, vars(F), emptied(CONSTANTS) | floats))
    y, backward = model.vjp(floats := emptied(floats_of(call)))
    assert_same(model(floats), y)
    if floats and any(x.size == 0 for x in floats.values()):
        assert not np.any(y)
        for name, gradient in backward(np.ones_like(y))[0].items():
            assert_same(gradient, np.zeros_like(floats[name]))


def test_each_function_has_a_call():
    called = set(re.findall(r"(\w+)\(", " ".join(CALLS)))
    assert set(F.__all__) - called == {"detach", "rand_like", "randn_like"}


def test_arguments_have_pytorchs_order_and_defaults(torch):
    for name in F.__all__:
        theirs = getattr(torch.nn.functional, name, None)
        if inspect.isfunction(theirs) and "args" not in inspect.signature(theirs).parameters:
            assert_same_signature(getattr(F, name), theirs)


def assert_same_signature(ours, theirs):
    ours, theirs = (inspect.signature(f).parameters for f in (ours, theirs))
    by_position = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert by_position == list(theirs)[: len(by_position)]
    for name in ours.keys() & theirs.keys() - {"dtype"}:
        assert ours[name].default == theirs[name].default, name


EDGES = np.array([-np.inf, -1e30, -200, -1, 0, 1, 200, 1e30, np.inf])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("function", "limits", "slopes"),
    [
        (F.mish, [0, np.inf], [0, 0.6, 1]),
        (F.logsigmoid, [-np.inf, 0], [1, 0.5, 0]),
        (F.hardtanh, [-1, 1], [0, 1, 0]),
        (lambda x: F.prelu(x, [0.25]), [-np.inf, np.inf], [0.25, 0.25, 1]),
        (lambda x: F.prelu(x[None], [0.25] * 9)[0], [-np.inf, np.inf], [0.25, 0.25, 1]),
        (lambda x: F.glu(np.append(np.ones_like(x), x)), [0, 1], [0, 0.25, 0]),
        (lambda x: F.huber_loss(x, np.zeros(9), "none"), [np.inf, np.inf], [-1, 0, 1]),
        (lambda x: F.l1_loss(x, np.zeros(9), reduction="none"), [np.inf, np.inf], [-1, 0, 1]),
    ],
)
def test_limits_at_infinity_and_the_slope_at_zero(function, limits, slopes, dtype):
    y, backward = Custom(lambda _, x: function(x)).vjp(EDGES.astype(dtype))
    dx = backward(np.ones_like(y))[0]
    assert_allclose(y[[0, -1]], limits, atol=1e-30)
    assert_allclose(dx[[0, 4, -1]], slopes, 1e-6, 1e-30)
    assert np.isfinite(dx).all()


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_value_that_is_not_finite_reaches_only_its_neighbours(value):
    x = np.zeros((1, 1, 20))
    x[..., 5] = value
    expected = np.zeros((1, 1, 40))
    expected[..., 9:13] = value
    np.testing.assert_array_equal(F.interpolate(x, scale_factor=2, mode="linear"), expected)


@pytest.mark.parametrize(("dtype", "scale"), [(np.float32, 1e30), (np.float64, 1e300)])
def test_norms_take_values_whose_squares_overflow(dtype, scale):
    x = FLOATS["flat"].astype(dtype)
    for function in (functools.partial(F.rms_norm, normalized_shape=4, eps=0), F.normalize):
        assert_allclose(function(x * dtype(scale)), function(x), 1e-5)


def test_losses_pass_over_impossible_classes():
    log_p = np.array([[0, -np.inf], [-np.inf, 0]])
    for loss, *targets in [
        (F.nll_loss, [0, 1]),
        (F.kl_div, np.eye(2)),
        (F.ctc_loss, [1], 2, 1),
        (lambda x: F.logsumexp(x, 1).sum(),),
    ]:
        value, gradient = nn.value_and_grad(loss)(log_p, *targets)
        assert value == 0
        assert np.isfinite(gradient).all()


def test_ctc_sums_over_every_alignment():
    log_p = F.log_softmax(normal(5, 3), 1)
    chances = {}
    for path in np.ndindex(*[3] * 5):
        text = tuple(c for c, before in zip(path, (0, *path), strict=False) if c not in (0, before))
        chances[text] = chances.get(text, 0) + np.exp(log_p[range(5), path].sum())
    for text, chance in chances.items():
        assert_same(F.ctc_loss(log_p, text, 5, len(text), reduction="sum"), -np.log(chance))
    assert nn.ctc_loss(log_p, [1] * 4, 5, 4)[0] == np.inf
    assert nn.ctc_loss(np.zeros((5, 0, 3)), [], [], [])[0] == 0


@pytest.mark.parametrize("sharpness", [1, 500])
def test_ctc_of_long_texts(sharpness):
    torch = pytest.importorskip("torch")
    logits, labels = (
        sharpness * normal(60, 6, 5),
        np.random.default_rng(0).integers(4, size=(6, 25)),
    )
    steps, counts = [60, 59, 41, 60, 1, 30], [25, 16, 15, 0, 1, 8]

    def total(x):
        return F.ctc_loss(F.log_softmax(x, 2), labels, steps, counts, blank=4, reduction="sum")

    x = torch.tensor(logits, requires_grad=True)
    arguments = x.log_softmax(2), torch.tensor(labels), steps, counts
    expected = torch.nn.functional.ctc_loss(*arguments, blank=4, reduction="sum")
    expected.backward()
    value, gradient = nn.value_and_grad(total)(logits)
    assert_allclose(value, expected.item(), 1e-12)
    assert_allclose(gradient, x.grad, atol=1e-9)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("l1_loss", [FLOATS["y"]]),
        ("huber_loss", [FLOATS["y"]]),
        ("nll_loss", [CONSTANTS["labels"]]),
        ("gaussian_nll_loss", [FLOATS["y"], FLOATS["p"]]),
        ("ctc_loss", [[[1, 2]] * 4, [3, 2, 3, 1], [2, 1, 0, 1]]),
    ],
)
def test_the_forms_that_return_a_gradient(name, targets, reduction):
    def loss(x):
        return getattr(F, name)(x, *targets, reduction=reduction)

    x, step = FLOATS["x"], 1e-6 * FLOATS["q"]
    value, gradient = getattr(nn, name)(x, *targets, reduction=reduction)
    assert_same(value, loss(x))
    assert isinstance(value, np.ndarray if reduction == "none" else float)
    assert_allclose(np.vdot(gradient, step), np.sum(loss(x + step) - loss(x - step)) / 2, 1e-6)


def test_value_and_grad_of_nested_arrays_and_of_a_model():
    tree = {"a": np.array([1.0, 2.0]), "b": (3.0, np.ones(2, np.float32))}
    value, gradient = nn.value_and_grad(lambda t, n: t["a"].sum() * t["b"][0] ** n)(tree, n=2)
    assert (value, *gradient["a"], gradient["b"][0], *gradient["b"][1]) == (27, 9, 9, 18, 0, 0)

    layer, x = nn.Linear(4, 2, dtype=np.float64), FLOATS["flat"]
    value, grads = nn.value_and_grad(lambda model: model(x).sum())(layer)
    assert_same(value, layer(x).sum())
    assert_same(grads["weight"], [x.sum(0)] * 2)
    assert_same(grads["bias"], [3, 3])
