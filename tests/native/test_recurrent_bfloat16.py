"""Recurrent layers whose products round their operands."""

import numpy as np
import pytest

from cfund import nn
from cfund._core.trees import leaves
from tests.native import recurrent_reference as reference
from tests.support import as_bfloat16, assert_close, needs_bfloat16, threads

pytestmark = needs_bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def product(a, b):
    return as_bfloat16(a).astype(np.float64) @ as_bfloat16(b)


class Outputs(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, *state):
        return self.layer(x, *state)[0]


@pytest.mark.parametrize("batch", [1, 7])
def test_each_step_rounds_a_copy_of_the_state(batch):
    layer, x = reference.make("gru", 45, 50), normal(20, batch, 45)
    y = nn.compile(layer, "bfloat16")(x)[0]
    h = np.concatenate([np.zeros_like(y[:1]), y[:-1]])
    xr, xz, xn = np.split(product(x, layer.weight_ih_l0.T) + layer.bias_ih_l0, 3, -1)
    hr, hz, hn = np.split(product(h, layer.weight_hh_l0.T) + layer.bias_hh_l0, 3, -1)
    r, z = reference.sigmoid(xr + hr), reference.sigmoid(xz + hz)
    assert_close(y, (1 - z) * np.tanh(xn + r * hn) + z * h)


def test_the_gradients_of_one_step():
    layer, x, h = reference.make("relu", 45, 50), normal(1, 37, 45), normal(1, 37, 50, seed=1)
    y, backward = nn.compile(Outputs(layer), "bfloat16").vjp(x, h)
    (dx, dh), gradients = backward(dy := normal(*y.shape, seed=2))
    (d,) = dy * (y > 0)
    assert_close(dx[0], product(d, layer.weight_ih_l0))
    assert_close(dh[0], product(d, layer.weight_hh_l0))
    assert_close(gradients["layer.weight_ih_l0"], product(d.T, x[0]))
    assert_close(gradients["layer.weight_hh_l0"], product(d.T, h[0]))


@pytest.mark.parametrize(("inputs", "hidden", "batch"), [(5, 34, 9), (71, 150, 1), (40, 208, 5)])
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru", "gru_reset_before"])
def test_stacks_are_near_the_exact_result_at_any_thread_count(cell, inputs, hidden, batch):
    layer = reference.make(cell, inputs, hidden, 2, bidirectional=batch == 9)
    x, results = normal(23, batch, inputs), []
    state = np.zeros((4 if batch == 9 else 2, batch, hidden))
    (want, *_), theirs = reference.unroll(cell, layer.state_dict(), x, state, state, [23] * batch)
    dy = normal(*want.shape, seed=1)
    for count in (1, 2, 8):
        with threads(count):
            fast = nn.compile(Outputs(layer), "bfloat16")
            y, backward = fast.vjp(x)
            results.append(leaves((fast(x), y, backward(dy))))
        np.testing.assert_equal(results[-1], results[0])
    dx, _, _, gradients = theirs(dy, state, state, 0 * dy)
    for got, exact in zip(results[0], (want, want, dx, *gradients.values()), strict=True):
        assert 1e-5 < np.abs(got - exact).max() / np.abs(exact).max() < 2e-2
