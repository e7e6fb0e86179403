"""BatchNorm's statistics are never stale, lost or spoilt."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import assert_same, normal, randomize

X = normal(4, 3, 5).astype(np.float32)


def fused():
    return nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU())


@pytest.fixture
def quick_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("quick_switches")
@pytest.mark.parametrize("build", [lambda: nn.BatchNorm1d(3), fused], ids=["alone", "fused"])
def test_the_last_weights_hold_after_loads_while_threads_serve(build):
    model, versions = build(), [build(), randomize(build())]
    outputs, stop = [version(X) for version in versions], threading.Event()

    def serve():
        while not stop.is_set():
            model(X)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for last in [0, 1] * 30:
                model.load_state_dict(versions[1 - last].state_dict())
                model.load_state_dict(versions[last].state_dict())
                assert_same(model(X), outputs[last], 1e-6)
        finally:
            stop.set()
    for server in servers:
        server.result()


def test_weights_load_without_the_count_of_batches():
    model, source = fused(), randomize(fused())
    state = source.state_dict()
    del state["1.num_batches_tracked"]
    assert model.load_state_dict(state) == ([], [])
    assert_same(model(X), source(X))
    del state["1.running_var"]
    with pytest.raises(ValueError, match=r"missing keys: 1\.running_var$"):
        model.load_state_dict(state)


@pytest.mark.parametrize("tracks", [True, False])
def test_a_variance_past_float64_is_refused(tracks):
    layer = nn.BatchNorm1d(3, track_running_stats=tracks, dtype=np.float64)
    x = X.astype(float)
    x[0, 0, 0], x[0, 1, 0] = np.nan, 1e200
    with pytest.raises(nn.NonFiniteError, match=r"channel 1 .* variance for float64"):
        layer.vjp(x) if tracks else layer(x)


def test_instance_norm_keeps_no_infinite_variance():
    layer, x = nn.InstanceNorm1d(3, track_running_stats=True), X.copy()
    x[0, 1, 0] = 1e20
    with pytest.raises(nn.NonFiniteError, match="variance for float32"):
        layer.vjp(x)
    assert_same(layer.running_var, np.ones(3, np.float32))


def test_a_variance_past_float32_is_refused_and_changes_nothing():
    model, x = nn.Sequential(nn.BatchNorm1d(3, affine=False), nn.BatchNorm1d(3)), X.copy()
    before, x[0, 1, 0] = model.state_dict(), 1e30
    with pytest.raises(nn.NonFiniteError, match=r"channel 1 .* variance for float32"):
        model.vjp(x)
    for name, array in model.state_dict().items():
        assert_same(array, before[name])
