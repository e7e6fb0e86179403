"""`nn.summary` and `nn.gradcheck`."""

import numpy as np
import pytest

from cfund import nn
from tests.nn.train.support import assert_same_state

X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)


class Cube(nn.Module):
    """``scale * weight * x³``, whose backward pass can be spoiled."""

    def __init__(self, scale=1.0, spoil=lambda dx, dw: (dx, dw)):
        self.weight = np.float32([1, 2, 3])
        self.scale, self.spoil = scale, spoil

    def forward(self, x):
        return self.scale * self.weight * x**3

    def vjp(self, x):
        weight = self.weight

        def backward(dy):
            dy = dy * self.scale
            dx, dw = self.spoil(3 * weight * x**2 * dy, (x**3 * dy).sum(0))
            return dx, {"weight": dw}

        return Cube.forward(self, x), backward


def test_summary_counts_a_shared_layer_once_and_lists_unused_ones():
    class Model(nn.Module):
        def __init__(self):
            self.spare = nn.Linear(2, 2).freeze()
            self.body = nn.Sequential(Cube(), nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU())
            self.gru = nn.GRU(1, 2, batch_first=True)

        def forward(self, x):
            return self.gru(self.body[1](self.body(x))[..., None])

    report = nn.summary(Model(), X)
    assert report.rows == [
        ("body.0", "Cube", (4, 3), 3),
        ("body.1", "Linear", (4, 3), 12),
        ("body.2", "BatchNorm1d", (4, 3), 6),
        ("body.3", "ReLU", (4, 3), 0),
        ("body.1", "Linear", (4, 3), 0),
        ("gru", "GRU", (4, 3, 2), 30),
        ("spare", "Linear", None, 6),
    ]
    assert "57 parameters, 51 trainable" in str(report)
    assert nn.summary(Model())[1:] == report[1:]
    with pytest.raises(TypeError, match=r"np.zeros\(\(4, 3\)\)"):
        nn.summary(Model(), (4, 3))


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_gradcheck_tells_right_from_wrong_at_any_scale(scale):
    assert nn.gradcheck(Cube(scale), X)
    wrong_weight = Cube(scale, lambda dx, dw: (dx, dw * [1, 1.01, 1]))
    with pytest.raises(AssertionError, match=r"gradcheck:\n  weight\[1\]: backward gives") as error:
        nn.gradcheck(wrong_weight, X)
    assert "x[" not in str(error.value)
    assert not nn.gradcheck(Cube(scale, lambda dx, dw: (dx * np.nan, dw)), X, raise_exception=False)


def test_gradcheck_finds_one_wrong_element_among_many():
    def spoil(dx, dw):
        dx[123, 1] += 10
        return dx, dw

    with pytest.raises(AssertionError, match="x, in a random direction"):
        nn.gradcheck(Cube(spoil=spoil), np.ones((500, 3)), samples=2)


def test_gradcheck_compares_vjp_with_forward():
    class Drifted(Cube):
        def forward(self, x):
            return super().forward(x) + 1

    with pytest.raises(AssertionError, match="vjp and forward give different outputs"):
        nn.gradcheck(Drifted(), X)


def test_gradcheck_on_models_with_state_and_randomness():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), Cube())
    before = model.state_dict()
    assert nn.gradcheck(model, X)
    assert_same_state(model, before)
    state = (np.ones((1, 4, 2)), np.ones((1, 4, 2)))
    lstm = nn.LSTM(1, 2, batch_first=True)
    assert nn.gradcheck(lstm, (X[..., None], state), lengths=[3, 1, 2, 0], samples=5)
    assert nn.gradcheck(nn.Embedding(5, 2), [[1, 4, 1]])
