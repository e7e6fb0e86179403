"""How the gradient of a recurrent state grows or fades with distance."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund import nn


@pytest.mark.parametrize("gain", [0.1, 3.0])
def test_the_flow_of_a_linear_network_is_geometric_past_the_range_of_float32(gain):
    layer = nn.RNN(1, 4, bias=False, bidirectional=True)
    layer.weight_hh_l0 = layer.weight_hh_l0_reverse = gain * np.eye(4)
    flow = nn.gradient_flow(layer, np.zeros((250, 3, 1)), lengths=[250, 0, 7])
    assert_allclose(flow, np.sqrt(8) * gain ** np.arange(250), rtol=1e-4)
    assert flow.rate == pytest.approx(gain)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_flow_is_the_gradient_of_the_state_at_each_step(batch_first):
    layer = nn.LSTM(2, 5, batch_first=batch_first, dtype=np.float64, rng=0)
    x = np.random.default_rng(0).standard_normal((3, 6, 2))
    expected = np.zeros((3, 6))
    for row, back in np.ndindex(3, 6):
        _, state = layer(x[row, : 6 - back])
        (_, (dh, _)), _ = layer.vjp(x[row, 6 - back :], state)[1](None, (np.ones((1, 5)), None))
        expected[row, back] = np.linalg.norm(dh)
    flow = nn.gradient_flow(layer, x if batch_first else x.swapaxes(0, 1))
    assert_allclose(flow.norms, expected.mean(axis=0))
    assert_allclose(nn.gradient_flow(layer, x[0]).norms, expected[0])
    assert "5 steps back" in repr(flow)
    assert_array_equal(flow.plot().lines[0].get_ydata(), flow.norms)
    plt.close("all")


def test_the_flow_needs_a_recurrent_layer_and_a_step():
    with pytest.raises(TypeError, match="RNN, LSTM or GRU"):
        nn.gradient_flow(nn.Linear(2, 2), np.ones((3, 2)))
    with pytest.raises(ValueError, match="at least one step"):
        nn.gradient_flow(nn.GRU(2, 2), np.ones((0, 2)))
