"""The operations that join layers inside a custom forward."""

from types import SimpleNamespace

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import F64, Custom, assert_gradients, assert_same, normal

ROW = normal(4, seed=5)


def in_place(x):
    total = np.zeros(x.shape)
    total += x
    total *= x
    return total


def into_a_buffer(x):
    total = np.zeros(x.shape)
    np.add(total, x, out=total)
    return 2 * total


def into_an_alias(x):
    total = alias = np.zeros(x.shape)
    total += x
    return total + alias


def through_views(x):
    h = 2 * x
    alias, first, turned = h, h[0], h.T
    first *= x[1]
    h[:, 1] += x[:, 2]
    h[h > 1] = 0.5
    out = np.zeros_like(x, shape=(2, *x.shape))
    out[1], out[0, ..., :2] = alias, turned.T[..., 2:]
    return out + first


SUPPORTED = {
    "through views": through_views,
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
    "asarray": np.asarray,
    "function": lambda x: np.percentile(x, 30),
    "method": lambda x: x.tolist(),
    "ufunc": np.spacing,
    "reduction of a ufunc": np.add.reduce,
    "transform": np.fft.rfft,
    "complex": lambda x: x * 1j,
    "number": lambda x: float(x[0, 0, 0]),
    "assignment": lambda x: np.zeros(x.shape).__setitem__(..., x),
    "into a buffer that is then read": into_a_buffer,
    "into an array with two names": into_an_alias,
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


def test_a_loop_over_steps_shares_one_gradient_and_leaves_dy_alone():
    model = Custom(lambda _, x: nn.stack([x[:, t] * x[:, t - 1] for t in range(4)], 1) + x)
    assert_gradients(model, normal(2, 4, 3))
    dy = np.ones(3)
    dx, _ = Custom(lambda _, x: x[0] + x[[1, 1, 2]] + x).vjp(np.zeros(3))[1](dy)
    assert (dx.tolist(), dy.tolist()) == ([4, 3, 2], [1, 1, 1])


@pytest.mark.parametrize("source", ["parameters", "state_dict"])
def test_parameters_keep_their_gradients_however_they_are_read(source):
    model = Custom(lambda self, x: x * getattr(self, source)()["gain"][::-1], gain=ROW)
    assert_gradients(model, normal(3, 4))


@pytest.mark.parametrize(
    "use", [lambda x, w: x * w, lambda x, w: x + w[None], lambda x, w: nn.concat([x, w])]
)
def test_arrays_in_a_list_are_not_left_untrained_silently(use):
    with pytest.raises(TypeError, match=r"Custom\.gains\.0 .* neither trained nor saved"):
        Custom(lambda self, x: use(x, self.gains[0]), gains=[normal(4)]).vjp(ROW)
    assert_gradients(Custom(lambda self, x: use(x, self._gains[0]), _gains=[normal(4)]), ROW)


def test_a_custom_module_that_the_model_does_not_hold_is_refused():
    stray = Custom(lambda self, x: x * self.gain, gain=ROW)
    model = Custom(lambda _, x: stray(x))
    with pytest.raises(ValueError, match="gradients would be lost"):
        model.vjp(ROW)
    stray.freeze()
    assert_gradients(model, ROW)


def test_an_output_that_could_hide_boxes_is_refused():
    with pytest.raises(TypeError, match="got SimpleNamespace"):
        Custom(lambda _, x: SimpleNamespace(y=x)).vjp(ROW)


def test_a_custom_module_takes_what_numpy_takes():
    double = Custom(lambda _, x: x + x)
    assert double([1.0, 2.0]).tolist() == double.vjp([1.0, 2.0])[0].tolist() == [2, 4]
    with pytest.raises(TypeError, match="masked"):
        double(np.ma.ones(2))
    join, parts = Custom(lambda _, x: nn.concat(x)), [np.ones(1), np.ones(2)]
    dx, _ = join.vjp(parts)[1](join(parts) * [1, 2, 3])
    assert [part.tolist() for part in dx] == [[1], [2, 3]]


def test_a_subclass_of_a_layer_may_add_parameters():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * self.gain

    class Primed(nn.GRU):
        def forward(self, x):
            return super().forward(x, self.start * np.ones((1, len(x), 1)))[0]

    scaled, primed = Scaled(4, 4, **F64), Primed(4, 4, batch_first=True, **F64)
    scaled.gain, primed.start = ROW, normal(1, 1, 4)
    assert_gradients(nn.Sequential(scaled, primed), normal(2, 3, 4))


def test_a_buffer_made_from_a_parameter_is_a_constant():
    model = Custom(lambda self, x: x * (self.gain - self.anchor), gain=ROW)
    model.register_buffer("anchor", model.gain)
    assert_same(model.vjp(ROW)[1](np.ones(4))[1]["gain"], ROW)
