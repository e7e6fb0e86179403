"""The module that `nn.compile` returns: its outputs, errors, threads, memory and profile."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from cfund.nn import functional as F
from cfund.nn._compiled import compiler
from tests.compile.support import assert_close, assert_trains_alike, from_plan, vjp_from_plan
from tests.nn.model_support import F64, Custom, normal, randomize

X = normal(3, 4)


def test_outputs_own_their_memory_and_backward_outlives_changes():
    model = nn.Sequential(nn.Linear(4, 4, **F64), nn.Tanh(), nn.Linear(4, 4, **F64))
    fast, x = nn.compile(model), X.copy()
    outputs = [fast(x * i) for i in range(4)]
    (y, backward), expected = vjp_from_plan(fast, x), model.vjp(x)[1](X)
    assert_close(outputs, [model(x * i) for i in range(4)])
    x[...] = 0
    for _ in range(2):
        nn.SGD(fast, lr=1).step(fast.vjp(x)[1](X)[1])
        assert_close(backward(X), expected)
    assert not y.flags.writeable


def test_an_unused_output_gives_no_gradient():
    fast = nn.compile(Custom(lambda _, x: (2 * x, np.log(0 * x))))
    assert_array_equal(vjp_from_plan(fast, X)[1](X)[0], 2 * X)


def test_its_own_draws_are_fresh_and_follow_the_seed():
    model = Custom(lambda m, x: m.drop(x) + F.randn_like(x) + F.dropout(x), drop=nn.Dropout())
    fast = assert_trains_alike(model, X)
    assert not np.allclose(from_plan(fast, X), from_plan(fast, X))
    assert not np.allclose(fast.vjp(X)[0], fast.vjp(X)[0])


def test_errors_are_the_eager_ones_and_lose_nothing():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Flatten(), nn.BatchNorm1d(4))
    fast, tokens = nn.compile(model), np.array([[1], [2]])
    for _ in range(3):
        fast(tokens), fast.vjp(tokens)
    before = fast.state_dict()
    for call in (fast, fast.vjp):
        with pytest.raises(ValueError, match="tokens from 0 to 4"):
            call(tokens + 3)
        with pytest.raises(ValueError, match=r"must have shape \(N, 4\)"):
            call(np.ones((2, 2), int))
    model[0].weight = before["0.weight"] * 1e25
    with pytest.raises(nn.NonFiniteError, match="too large a variance"):
        fast.vjp(tokens)
    assert fast[2].running_var is before["2.running_var"]
    with pytest.raises(ValueError, match="precision"):
        nn.compile(model, "half")


def test_lost_gradients_are_refused_as_they_are_eagerly():
    stray = nn.Linear(4, 4)
    with pytest.raises(ValueError, match="is not held by the model"):
        nn.compile(Custom(lambda _, x: stray(x))).vjp(X)
    with pytest.raises(TypeError, match="its gradient would be lost"):
        nn.compile(Custom(lambda _, x: np.asarray(x))).vjp(X)


def test_threads_share_it_while_its_weights_change():
    model = nn.Sequential(nn.Linear(4, 4, bias=False, **F64), nn.ReLU())
    fast, weight = nn.compile(model), model[0].weight

    def work(i):
        if i % 10 == 0:
            model[0].weight = weight * (1 + i % 20 // 10)
        x = normal(1 + i % 40, 4, seed=i)
        y, expected = (fast(x) if i % 2 else fast.vjp(x)[0]), np.maximum(x @ weight.T, 0)
        return np.allclose(y, expected) or np.allclose(y, 2 * expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(400)))
    assert_close(fast(X), model(X))


def test_it_is_the_model_to_everything_else(tmp_path):
    model = randomize(nn.Sequential(nn.Linear(4, 4, **F64), nn.BatchNorm1d(4, dtype=float)))
    fast = nn.compile(model)
    assert isinstance(fast, nn.Sequential)
    assert (repr(fast), nn.compile(fast)) == (repr(model), fast)
    assert_close(type(fast)(nn.Tanh())(X), np.tanh(X))
    assert list(fast.state_dict()) == list(model.state_dict())
    optimizer = nn.Adam(model)
    nn.fit(fast, X, X, loss=nn.mse_loss, optimizer=optimizer, progress=False)
    nn.save(fast, tmp_path / "run.npz", optimizer=optimizer)
    copy.copy(fast).note = 1
    assert not hasattr(model, "note")
    outer = nn.Sequential(fast, nn.Tanh())
    assert_close(nn.compile(outer)(X), np.tanh(model(X)))
    assert_trains_alike(outer, X)
    for twin in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast)):
        assert_close(from_plan(twin, X), model(X))
        twin[0].bias = np.zeros(4)
        assert model[0].bias.all()


def test_a_model_goes_when_its_last_name_does():
    gc.disable()
    try:
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        nn.predict(model, X), nn.compile(model)(X), nn.compile(model).vjp(X)
        gone = [weakref.ref(x) for x in (model, model[0], model[0].weight)]
        del model
        assert [reference() for reference in gone] == [None] * 3
    finally:
        gc.enable()


def test_memory_stays_level_over_many_shapes():
    fast, sizes = nn.compile(nn.Sequential(nn.Conv1d(1, 4, 3), nn.Softmax(1))), []
    tracemalloc.start()
    for length in range(3000, 9, -1):  # Falling, so that the workspace need not grow.
        fast._cfund_compiled[0].allowance.refill()
        fast(np.ones((1, 1, length), "f"))
        sizes += [tracemalloc.get_traced_memory()[0]] * (length % 1000 == 10)
    tracemalloc.stop()
    assert sizes[-1] < sizes[-2] + 200_000


def test_a_profile_lists_each_step_and_changes_nothing():
    model = nn.Sequential(first=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout(rng=0))
    fast, state = nn.compile(model), model.drop.rng.bit_generator.state
    profile = fast.profile(X.astype("f"), training=True)
    assert {"first", "norm", "drop"} <= {step.layer for step in profile.steps}
    assert all(step.seconds > 0 for step in profile.steps)
    assert len(str(profile).splitlines()) == len(profile.steps) + 2
    assert (model.norm.num_batches_tracked, model.drop.rng.bit_generator.state) == (0, state)


@pytest.mark.parametrize("what", ["shape", "number", "attribute"])
@pytest.mark.parametrize("training", [False, True])
def test_calls_that_keep_changing_are_seldom_traced(what, training, monkeypatch):
    traces, traced_run = [], compiler.TracedRun
    monkeypatch.setattr(compiler, "TracedRun", lambda *args: traces.append(0) or traced_run(*args))
    fast = nn.compile(Custom(lambda m, x, k: x * k * m.gain, gain=1))

    def call(i):
        x, k = np.ones(1 + i % 50 if what == "shape" else 1), i if what == "number" else 1
        if what == "attribute" and fast.gain != i:
            fast.gain = i
        assert_array_equal(fast.vjp(x, k)[0] if training else fast(x, k), x * k * fast.gain)
        return x, k

    for i in range(600):
        call(i)
    assert len(traces) < 80
    last = [call(i) for _ in range(300)][-1]
    (vjp_from_plan if training else from_plan)(fast, *last)


@pytest.mark.parametrize("power", [0.5, -0.5, -1, 0.25, 1, 2])
def test_a_power_has_the_eager_gradient_at_zero(power):
    model, x = Custom(lambda _, x: x**power), np.array([0.0, 4.0])
    with np.errstate(all="ignore"):
        assert_close(vjp_from_plan(nn.compile(model), x)[1](x + 1), model.vjp(x)[1](x + 1))
