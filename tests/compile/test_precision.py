"""``nn.compile(model, precision="bfloat16")``."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cfund.onnx
from cfund import nn
from tests.compile.support import assert_close, from_plan, kernels, programs, vjp_from_plan
from tests.support import as_bfloat16, needs_bfloat16, threads

pytestmark = needs_bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rounds(fast, *args, **kwargs):
    steps = [step for program in programs(fast, *args, **kwargs) for step in program.steps]
    return any("bfloat16" in step.name for step in steps)


def product(a, b):
    return (as_bfloat16(a).astype(np.float64) @ as_bfloat16(b)).astype(np.float32)


def test_a_linear_layer_rounds_the_operands_of_its_three_products():
    model, x, dy = nn.Linear(96, 80), normal(300, 96), normal(300, 80, seed=1)
    fast, weight = nn.compile(model, precision="bfloat16"), model.weight.copy()
    y, backward = vjp_from_plan(fast, x)
    want = product(x, weight.T) + model.bias
    assert_close((y, from_plan(fast, x)), (want, want), 30)
    gradients = {"weight": product(dy.T, x), "bias": dy.sum(0)}
    assert_close(backward(dy), (product(dy, weight), gradients), 30)
    assert_array_equal(model.weight, weight)
    assert [step.kernel for step in fast.profile(x).steps] == ["conv (bfloat16)"]


def test_float64_stays_as_it_is():
    model, x = nn.Linear(96, 80, dtype=np.float64), normal(300, 96).astype(np.float64)
    assert_array_equal(nn.compile(model, "bfloat16")(x), nn.compile(model)(x))


def test_a_compiled_model_keeps_its_own_precision():
    x, exact = normal(64, 96), nn.compile(nn.Linear(96, 80))
    before, fast = exact(x), nn.compile(exact, precision="bfloat16")
    assert rounds(fast, x)
    assert_array_equal(exact(x), before)
    assert_array_equal(nn.compile(fast)(x), before)
    assert nn.compile(fast, precision="bfloat16") is fast
    exact.bias = exact.bias + 1
    assert_close(fast(x), product(x, exact.weight.T) + exact.bias, 30)


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_copies_keep_the_precision(clone):
    fast, x = nn.compile(nn.Linear(96, 80), "bfloat16"), normal(64, 96)
    assert_array_equal(clone(fast)(x), fast(x))


def test_a_loaded_model_and_its_parts(tmp_path):
    x, path = normal(64, 96), tmp_path / "model.onnx"
    cfund.onnx.save(nn.Sequential(nn.Linear(96, 80), nn.Tanh()), path, x)
    loaded = cfund.onnx.load(path)
    fast = nn.compile(loaded, precision="bfloat16")
    assert [rounds(model, x) for model in (fast, fast.cut(), loaded, loaded.cut())] == [1, 1, 0, 0]


def test_fit_keeps_the_precision():
    model, x, y = nn.Linear(96, 80), normal(300, 96), normal(300, 80, seed=1)
    fast, weight = nn.compile(model, "bfloat16"), model.weight.copy()
    dy = 2 * (fast.vjp(x)[0] - y) / y.size
    nn.fit(fast, x, y, loss=nn.mse_loss, optimizer=nn.SGD(fast, lr=9), batch_size=300)
    assert_close(model.weight, weight - 9 * product(dy.T, x), 30)


def test_a_stream_keeps_the_precision():
    fast, x = nn.compile(nn.Conv1d(32, 64, 3, padding="causal"), "bfloat16"), normal(1, 32, 640)
    stream = nn.Stream(fast)
    chunks = [stream(chunk) for chunk in np.split(x, 10, -1)]
    assert_array_equal(chunks[-1], fast(x)[..., -64:])


def test_bands_and_threads_change_no_bits():
    model = nn.Sequential(
        *(nn.Conv2d(16, 96, 1), nn.ReLU6(), nn.Conv2d(96, 96, 3, padding=1, groups=96)),
        *(nn.Conv2d(96, 24, 1), nn.SiLU(), nn.Conv2d(24, 3, 1)),
    )
    x, results = normal(1, 16, 90, 70), []
    for count in (1, 2, 5):
        with threads(count):
            fast = nn.compile(model, "bfloat16")
            results += [fast(x) for _ in range(3)]
            assert "bands" in kernels(fast, x)
    assert 1e-4 < np.abs(results[0] - model(x)).max() / np.abs(results[0]).max() < 1e-2
    for result in results:
        assert_array_equal(result, results[0])
