"""Convolution layers, Linear and Embedding."""

import numpy as np
import pytest

import cfund
from cfund import nn
from tests.nn.model_support import F64, assert_gradients, assert_matches_torch, assert_same, normal
from tests.support import assert_close

# A class's name, PyTorch's positional arguments, and the shape of an input.
CASES = [
    ("Conv1d", (4, 6, 3, 2, 2, 2, 2), (2, 4, 11)),
    ("Conv1d", (3, 2, 5, 1, "same", 1, 1, False, "reflect"), (3, 9)),
    ("Conv2d", (3, 5, (3, 2), (1, 2), (1, 0)), (2, 3, 7, 6)),
    ("Conv2d", (4, 4, 3, 1, 1, 1, 4, True, "circular"), (2, 4, 5, 6)),
    ("Conv3d", (2, 3, 2, 1, "valid"), (1, 2, 4, 3, 5)),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2, True, 2), (2, 4, 5)),
    ("ConvTranspose2d", (3, 2, 2, 2), (3, 4, 5)),
    ("ConvTranspose3d", (2, 3, 3, (1, 2, 1), 1, 0, 1, False), (2, 2, 3, 3, 4)),
    ("Linear", (5, 3), (5,)),
    ("Linear", (5, 3, False), (4, 5)),
    ("Linear", (5, 3), (2, 3, 4, 5)),
]


@pytest.mark.parametrize(("name", "args", "shape"), CASES)
def test_gradients(name, args, shape):
    assert_gradients(getattr(nn, name)(*args, **F64), normal(*shape))


@pytest.mark.parametrize(("name", "args", "shape"), CASES)
def test_layers_match_pytorch(name, args, shape):
    reference = getattr(pytest.importorskip("torch").nn, name)(*args)
    assert_matches_torch(getattr(nn, name)(*args, **F64), reference, normal(*shape))


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [
        (nn.Conv2d(8, 600, 3, groups=2, rng=0), 36),
        (nn.ConvTranspose1d(8, 600, 3, groups=2, rng=0), 900),
        (nn.Linear(25, 600, rng=0), 25),
    ],
)
def test_first_weights_are_uniform_within_pytorchs_bound(layer, fan_in):
    for array in layer.state_dict().values():
        assert array.dtype == np.float32
        assert np.abs(array).max() == pytest.approx(fan_in**-0.5, rel=0.01)
        assert array.std() == pytest.approx((3 * fan_in) ** -0.5, rel=0.06)


def test_input_of_any_float_dtype_and_layout_is_converted():
    layer, x = nn.Conv1d(2, 3, 3, padding="causal", rng=0), normal(2, 2, 7).astype(np.float32)
    expected = cfund.conv(x, layer.weight, layer.bias, padding="causal")
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for variant in (x.tolist(), x.astype(">f4"), np.asfortranarray(x, np.float64), unaligned):
        assert layer(variant).dtype == layer.vjp(variant)[0].dtype == np.float32
        assert_same(layer(variant), expected, 1e-6)


@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_bad_input_is_refused(wrap):
    model = wrap(nn.Conv2d(3, 4, 3))
    for call in (model, model.vjp):
        with pytest.raises(TypeError, match="must hold floats, got dtype uint8"):
            call(np.ones((1, 3, 5, 5), np.uint8))
        with pytest.raises(TypeError, match="masked"):
            call(np.ma.ones((1, 3, 5, 5)))
        with pytest.raises(ValueError, match="5 channels"):
            call(np.ones((1, 5, 5, 3)))
    with pytest.raises(ValueError, match=r"dy must have shape \(1, 4, 3, 3\)"):
        model.vjp(np.ones((1, 3, 5, 5)))[1](np.ones((4, 3, 3)))
    with pytest.raises(ValueError, match=r"\(\.\.\., 3\)"):
        wrap(nn.Linear(3, 2))(np.ones((3, 2)))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="groups must divide"):
        nn.Conv1d(3, 4, 1, groups=2)
    with pytest.raises(ValueError, match="kernel_size"):
        nn.Conv2d(3, 4, (3, 3, 3))
    with pytest.raises(TypeError, match="dtype"):
        nn.Linear(3, 4, dtype=np.float16)
    with pytest.raises(AttributeError):
        nn.Conv1d(3, 4, 1).stride = 2


def test_an_empty_batch_has_zero_gradients():
    model = nn.Sequential(nn.Conv1d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(9, 2))
    y, backward = model.vjp(np.ones((0, 2, 5)))
    dx, grads = backward(y)
    assert (y.shape, dx.shape) == ((0, 2), (0, 2, 5))
    assert not any(gradient.any() for gradient in grads.values())


def test_embedding_looks_up_rows_and_sums_repeated_tokens():
    layer, tokens = nn.Embedding(4, 2, padding_idx=-1, **F64), np.array([[0, 3], [0, 2]], np.uint8)
    y, backward = layer.vjp(tokens)
    assert_same(y, layer.weight[tokens])
    assert not layer.weight[3].any()
    tokens[:] = 1
    dx, grads = backward(np.arange(8).reshape(2, 2, 2))
    assert dx is None
    assert grads["weight"].tolist() == [[4, 6], [0, 0], [6, 7], [0, 0]]


@pytest.mark.parametrize("tokens", [[4], [-1], np.array([2**63], np.uint64), [1.0], [True]])
def test_embedding_refuses_what_is_no_token(tokens):
    with pytest.raises((TypeError, ValueError), match="x must hold"):
        nn.Embedding(4, 2)(tokens)


@pytest.mark.parametrize("rows", [0, 1, 5, 32, 33])
@pytest.mark.parametrize(("inputs", "outputs"), [(301, 123), (3, 20_000), (40_000, 1)])
def test_a_large_linear_layer_on_few_rows(rows, inputs, outputs):
    layer, rng = nn.Linear(inputs, outputs, rng=0), np.random.default_rng(1)
    x, dy = (rng.standard_normal((rows, size), np.float32) for size in (inputs, outputs))
    dx, _ = layer.vjp(x)[1](dy)
    assert_close(dx, dy.astype(float) @ layer.weight)
