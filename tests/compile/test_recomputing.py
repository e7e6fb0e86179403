"""The backward pass computes cheap values again, and so the forward pass saves less."""

import numpy as np
import pytest

from cfund import nn
from cfund._compile import recomputing
from tests.compile.support import assert_close, assert_trains_alike, programs, vjp_from_plan
from tests.nn.model_support import Custom, normal, randomize

X = normal(4, 6, 50).astype("f")


def conv(inputs=6, outputs=6):
    return nn.Conv1d(inputs, outputs, 3, padding=1)


def squared_deviation(m, x):
    y = m.conv(x)
    return ((y - y.mean(2, keepdims=True)) ** 2 * y).sum(2)


MODELS = {
    "batch norm": lambda: nn.Sequential(conv(), nn.BatchNorm1d(6), nn.SiLU(), conv()),
    "group norm": lambda: nn.Sequential(conv(), nn.GroupNorm(2, 6), nn.ReLU(), conv()),
    "gate": lambda: nn.Sequential(conv(6, 12), nn.GLU(1), conv()),
    "deviation": lambda: Custom(squared_deviation, conv=conv()),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_saves_less_and_gives_the_same_gradients(name, monkeypatch):
    def saved_bytes():
        fast = assert_trains_alike(randomize(MODELS[name]()), X)
        forms = programs(fast, X, training=True)[0].forms
        return sum(np.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in forms)

    fewer = saved_bytes()
    monkeypatch.setattr(recomputing, "_SMALLEST_BYTES", np.inf)
    assert fewer <= saved_bytes() - X.nbytes * 0.9


def test_any_of_the_outputs_can_have_the_gradient():
    def forward(m, x):
        y = m.norm(m.first(x))
        return m.left(y), np.tanh(m.right(y)) * x

    model = Custom(forward, first=conv(), norm=nn.BatchNorm1d(6), left=conv(), right=conv())
    backward, theirs = vjp_from_plan(nn.compile(model), X)[1], model.vjp(X)[1]
    for dy in ((X, None), (None, X), (X, X)):
        assert_close(backward(dy), theirs(dy))
