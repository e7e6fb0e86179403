"""The operations that join layers inside a custom forward."""

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import Custom, assert_gradients, assert_same, normal

ROW = normal(4, seed=5)


def in_place(x):
    total = np.zeros(x.shape)
    total += x
    total *= x
    return total


SUPPORTED = {
    "arithmetic": lambda x: (2 - x) * x + 0.5 * -x - ROW + (ROW - x) * np.float64(3),
    "broadcast": lambda x: x[:, :1] * x[:1, :, 1:2] + x[0, 0],
    "in place": in_place,
    "slices": lambda x: x[::-1, None, ..., 1::2],
    "one element": lambda x: x[1, 2, 3] * x[0],
    "repeated indices": lambda x: x[:, [0, 0, 2]],
    "mask": lambda x: x[..., ROW > 0],
    "reshape": lambda x: x.transpose(2, 0, 1).reshape(-1, 2) * x.reshape((12, 2)),
    "transpose": lambda x: np.transpose(x.T.swapaxes(0, -1), (1, -1, 0)).transpose(),
    "concat": lambda x: nn.concat([x, np.ones((2, 3, 1)), x[..., :2] * x[..., 2:]], axis=-1),
    "stack": lambda x: nn.stack([row * row for row in x], axis=-1),
}

UNSUPPORTED = {
    "ufunc": np.tanh,
    "function": np.sum,
    "concatenate": lambda x: np.concatenate([x, x]),
    "asarray": np.asarray,
    "method": lambda x: x.mean(),
    "division": lambda x: x / 2,
    "power": lambda x: x**2,
    "product": lambda x: x @ ROW,
    "reversed product": lambda x: np.ones((2, 3)) @ x,
    "comparison": lambda x: x > 0,
    "equality": lambda x: x == 0,
    "truth": lambda x: x if x[0, 0, 0] else -x,
    "number": lambda x: float(x[0, 0, 0]),
    "assignment": lambda x: np.zeros(x.shape).__setitem__(..., x),
    "into a buffer": lambda x: np.add(x, 1, out=np.zeros(x.shape)),
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_supported_operations_have_numpys_values_and_true_gradients(name):
    model, x = Custom(lambda _, x: SUPPORTED[name](x)), normal(2, 3, 4)
    assert_same(model.vjp(x)[0], SUPPORTED[name](x))
    assert_gradients(model, x)


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_anything_else_raises(name):
    with pytest.raises(TypeError):
        Custom(lambda _, x: UNSUPPORTED[name](x)).vjp(normal(2, 3, 4))


def test_python_numbers_keep_float32():
    y, backward = Custom(lambda _, x: 1 - 2.5 * x).vjp(np.ones(3, np.float32))
    assert y.dtype == backward(np.ones(3))[0].dtype == np.float32


def test_operands_and_indices_may_be_overwritten_before_backward():
    x, factor, rows = np.array([1.0, 2.0]), np.array([3.0, 4.0]), np.array([1, 1])
    backward = Custom(lambda _, x: (x * x * factor)[rows]).vjp(x)[1]
    x[:], factor[:], rows[:] = 0, 0, 0
    assert backward(np.ones(2))[0].tolist() == [0, 32]


def test_a_box_from_an_earlier_call_is_refused():
    kept = []
    model = Custom(lambda _, x: kept.append(x) or x + kept[0])
    model.vjp(np.ones(2))
    with pytest.raises(ValueError, match="another call"):
        model.vjp(np.ones(2))


def test_shape_layers():
    x = normal(2, 3, 4)
    model = nn.Sequential(nn.Transpose(), nn.Flatten(), nn.Identity(), nn.Unflatten(-1, (2, -1)))
    assert_same(model(x), x.transpose(0, 2, 1).reshape(2, 2, 6))
    assert model(x[:0]).shape == (0, 2, 6)
    assert_gradients(model, x)
    with pytest.raises(ValueError, match=r"split into \(2, -1\)"):
        nn.Unflatten(1, (2, -1))(x)
    with pytest.raises(ValueError, match="start_dim"):
        nn.Flatten()(np.ones(3))
