"""Files that release 0.1.0 wrote still open, and mean what they meant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import bayes, causal, nn
from tests.first_release.write import FOLDER, X, Y, model, network, tied, train

with np.load(FOLDER / "outputs.npz") as stored:
    OUTPUTS = dict(stored)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_weights(kind, suffix):
    net = model(1)
    nn.load(net, FOLDER / f"{kind}{suffix}")
    assert_allclose(net(X), OUTPUTS["saved"], atol=1e-6)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_training_goes_on_from_a_checkpoint(suffix):
    net, rng = model(1), np.random.default_rng(1)
    optimizer = nn.Adam(net, 0.05)
    nn.load(net, FOLDER / f"checkpoint{suffix}", optimizer=optimizer, rng=rng)
    train(net, optimizer, rng)
    assert_allclose(net(X), OUTPUTS["trained_on"], atol=1e-5)


def test_a_tied_weight_that_was_stored_twice():
    pair = tied(1)
    nn.load(pair, FOLDER / "tied.safetensors")
    assert_allclose(pair(Y), OUTPUTS["tied"], atol=1e-6)
    assert pair[1].weight is pair[0].weight


def test_a_network():
    read, expected = bayes.Network.read(FOLDER / "network.bif"), network()
    assert read.edges == expected.edges
    for name in expected.variables:
        assert repr(read.states(name)) == repr(expected.states(name))  # True is not 1.
        assert_allclose(read.table(name), expected.table(name), rtol=1e-15)


def test_a_graph():
    graph = causal.Graph.read(FOLDER / "graph.dagitty")
    assert set(graph.edges) == {("U", "X"), ("Z", "X"), ("X", "blood pressure")}
    assert [set(pair) for pair in graph.bidirected] == [{"blood pressure", "a\\b"}]
    assert "U [latent]" in str(graph)
    assert graph.is_adjustment_set()  # By the marks alone.
