"""Sequential: its children, and that fusing changes no result."""

import copy

import numpy as np
import pytest

from cfund import nn
from cfund._convolution import Filter
from cfund.nn._trace import trace
from tests.nn.model_support import F64, Custom, assert_same, normal, randomize

ACTIVATIONS = [nn.ReLU(), nn.LeakyReLU(-0.3), nn.Sigmoid(), nn.GELU(), nn.SiLU(), nn.Identity()]


def norm(rank, channels):
    return getattr(nn, f"BatchNorm{rank}d")(channels, dtype=np.float64)


def stack(activation):
    return nn.Sequential(
        *(nn.Conv2d(3, 6, 3, padding=1, **F64), activation, nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(6, 4, 2, 2, groups=2, **F64), norm(2, 4), activation),
        nn.Sequential(nn.Conv2d(4, 5, 3, bias=False, **F64), norm(2, 5)),
        *(nn.MaxPool2d(2), activation, nn.Conv2d(5, 2, 1, **F64), activation, nn.Flatten()),
        *(nn.Linear(8, 3, **F64), norm(1, 3), activation),
    )


def one_by_one(self, x):
    for layer in self.layers:
        x = layer(x)
    return x


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("frozen", [0, 6, 99])
@pytest.mark.parametrize("training", [True, False])
def test_fused_layers_give_what_separate_ones_do(activation, frozen, training):
    model, x = randomize(stack(copy.copy(activation))), normal(4, 3, 6, 6)
    model[:frozen].freeze()
    layers = copy.deepcopy(list(model))
    separate = Custom(one_by_one, layers=[*layers[:6], *layers[6], *layers[7:]])
    (y, backward), (expected, reference) = (m.vjp(x, training=training) for m in (model, separate))
    (dx, grads), (expected_dx, expected_grads) = backward(y + 1), reference(y + 1)
    assert_same(y, expected)
    assert_same(dx, expected_dx)
    for pair in zip(grads.values(), expected_grads.values(), strict=True):
        assert_same(*pair)
    assert_same(model(x), separate(x))


def test_folded_weights_follow_every_change():
    conv, batch_norm, activation = nn.Conv1d(2, 3, 3, **F64), norm(1, 3), nn.LeakyReLU()
    model, x = nn.Sequential(conv, batch_norm, activation), normal(4, 2, 7)
    changes = [
        lambda: model.vjp(x),
        lambda: setattr(batch_norm, "weight", [1, 2, 3]),
        lambda: setattr(batch_norm, "eps", 1.0),
        lambda: setattr(conv, "bias", [3, 2, -1]),
        lambda: setattr(activation, "negative_slope", 0.5),
        lambda: randomize(model),
        lambda: nn.SGD(model, lr=1).step(model.parameters()),
    ]
    for change in changes:
        model(x)
        change()
        assert_same(model(x), activation(batch_norm(conv(x))))


def test_batch_norm_is_not_folded_onto_another_axis():
    linear, batch_norm, x = nn.Linear(2, 3, **F64), randomize(norm(1, 3)), normal(4, 3, 2)
    assert_same(nn.Sequential(linear, batch_norm)(x), batch_norm(linear(x)))


def test_images_stay_channels_last_between_layers():
    seen = []
    spy = Custom(lambda _, x: seen.append(x.strides[1]) or x)
    nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), spy)(np.ones((1, 3, 6, 6)))
    assert seen == [4]


def test_no_gradient_is_computed_below_the_first_trained_layer(monkeypatch):
    asked, backward = [], Filter.backward
    monkeypatch.setattr(Filter, "backward", lambda *a: asked.append(a[3:5]) or backward(*a))
    model = nn.Sequential(*[nn.Linear(2, 2) for _ in range(4)])
    model[0].freeze()
    model[2].freeze()
    result = trace(model, (np.ones((1, 2)),), {}, record=True, training=True, need_dx=False)
    assert result.backward(result.output)[0] is None
    assert asked == [(True, True), (True, False), (False, True)]


def test_children_by_name_position_and_slice():
    first, second, third = nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)
    model = nn.Sequential({"in": first, "act": second}).append(third)
    assert list(model) == [model["in"], model.act, model[-1]] == [first, second, third]
    assert list(model[1:].state_dict()) == ["2.weight", "2.bias"]
    model[-1] = nn.Linear(3, 5)
    model.act = nn.Sigmoid()
    assert len(model) == 3
    assert_same(model([1.0, 2.0]), model[2](model[1](first([1.0, 2.0]))), 1e-6)
    with pytest.raises(TypeError, match="instance of nn"):
        nn.Sequential(nn.ReLU)
    with pytest.raises(ValueError, match="'forward'"):
        nn.Sequential(forward=first)


def test_editing_a_model_as_in_pytorch():
    model = nn.Sequential(nn.Tanh(), nn.Conv1d(1, 1, 1), nn.BatchNorm1d(1), nn.MaxPool1d(2))[1:]
    x = np.arange(8.0).reshape(2, 1, 4)
    model.append(nn.Flatten())(x)
    model[0].weight, model[0].bias, model[2].stride = [[[2]]], None, 1
    model[1].track_running_stats = False
    assert list(model.vjp(x)[1](np.ones((2, 3)))[1]) == ["1.weight", "2.weight", "2.bias"]
    assert model[1].running_mean == 0
    del model[1]
    assert model(x).tolist() == [[2, 4, 6], [10, 12, 14]]
    with pytest.raises(AttributeError, match=r"model\.vjp\(x\) trains"):
        model.eval()


def test_an_error_names_the_layer():
    with pytest.raises(ValueError, match=r"The layer is Conv1d\(5, 2"):
        nn.Sequential(nn.Conv1d(1, 4, 1), nn.Conv1d(5, 2, 1))(np.ones((1, 1, 3)))
