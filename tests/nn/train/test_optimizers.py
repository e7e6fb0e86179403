import copy
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund import _native, nn
from cfund.nn._train.cohorts import Cohort
from tests.nn.train.support import assert_same_state, stopped_by_ctrl_c
from tests.support import threads


class Pair(nn.Module):
    def __init__(self, size=3, dtype=np.float64):
        self.a = np.linspace(-1, 1, size).astype(dtype)
        self.b = np.array(2.0, dtype)


def gradients(model, rng=0):
    rng = np.random.default_rng(rng)
    return {name: rng.normal(size=array.shape) for name, array in model.parameters().items()}


def test_sgd_with_momentum():
    model, grads = Pair(), {"a": [1, 2, 3], "b": 4.0}
    optimizer = nn.SGD(model, lr=0.5, momentum=0.5)
    optimizer.step(grads)
    optimizer.step(grads)
    assert_allclose(model.a, np.array([-1, 0, 1]) - 1.25 * np.array([1, 2, 3]))
    assert model.b == -3
    assert not model.a.flags.writeable


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_adam_follows_its_equations_with_the_same_bits_on_any_threads(dtype):
    states = []
    for count in (1, 3):
        model = Pair(70_001, dtype)
        optimizer, w, m, v = nn.AdamW(model, lr=0.1), model.a.astype(float), 0, 0
        for t in (1, 2, 3):
            with threads(count):
                grads, norm = nn.clip_grad_norm(gradients(model, t), 5.0)
                optimizer.step(grads)
            m, v = 0.9 * m + 0.1 * grads["a"], 0.999 * v + 0.001 * grads["a"] ** 2
            w = w * 0.999 - 0.1 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        assert model.a.dtype == dtype
        assert_allclose(model.a, w, atol=10 * np.finfo(dtype).eps)
        states.append(model.state_dict() | {"norm": norm})
    assert_same_state(*states)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ({"a": np.ones(3)}, "missing keys: b"),
        ({"a": np.ones(3), "b": 1.0, "c": 1.0}, "unknown or frozen keys: c"),
        ({"a": np.ones(1), "b": 1.0}, r"a must have shape \(3,\), got \(1,\)"),
        ({"a": np.ones(3), "b": np.nan}, "gradient of b is not finite"),
        ({"a": [1, np.inf, 1], "b": 1.0}, "gradient of a is not finite"),
        ({"a": np.ones(3), "b": 1e300}, "gradient of b is not finite"),
        ({"a": np.ones(3), "b": None}, r"grads\['b'\]"),
        ((None, {}), "backward returns a pair"),
    ],
)
def test_bad_gradients_change_nothing(grads, message):
    model = Pair(dtype=np.float32)
    optimizer = nn.Adam(model)
    optimizer.step(gradients(model))
    weights, state = model.state_dict(), optimizer.state_dict()
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step(grads)
    assert_same_state(model, weights)
    assert_same_state(optimizer, state)


def test_an_update_that_overflows_is_refused_but_an_infinite_weight_may_stay():
    model = Pair(dtype=np.float32)
    with pytest.raises(nn.NonFiniteError, match="update of b overflows"):
        nn.SGD(model, lr=1e30).step({"a": np.ones(3), "b": 1e30})
    assert_same_state(model, Pair(dtype=np.float32))
    model.a = [0, -np.inf, 0]
    nn.SGD(model, lr=1).step({"a": np.ones(3), "b": 0})
    assert_array_equal(model.a, [-1, -np.inf, -1])


def test_frozen_tied_and_swapped_layers():
    model = nn.Module()
    model.first, model.second, model.third = Pair(), Pair(), Pair().freeze()
    model.second.a = model.first.a
    optimizer = nn.Adam(model, lr=0.5)
    optimizer.step(gradients(model))
    assert model.second.a is model.first.a
    assert_same_state(model.third, Pair())
    model.third.unfreeze()
    model.first = Pair(7)
    optimizer.step(gradients(model))
    for layer in (model.first, model.third):  # Adam's first step moves each weight by lr.
        assert_allclose(np.abs(layer.a - Pair(len(layer.a)).a), 0.5, rtol=1e-5)


def test_each_step_finds_the_model_and_the_options_as_they_are_now():
    model = nn.Module()
    model.parts = {"listed": [Pair(), Pair(dtype=np.float32)]}
    optimizer, listed = nn.SGD(model, lr=1), model.parts["listed"]

    def moves():
        before = model.parameters()
        optimizer.step({name: np.ones_like(array) for name, array in before.items()})
        return [round(float((before[k] - w).max()), 4) for k, w in model.parameters().items()]

    assert moves() == [1] * 4
    dropped, listed[0] = listed[0], Pair()
    assert (moves(), dropped.b, listed[0].b) == ([1] * 4, 1, 1)
    listed[1].b = 10
    assert (moves(), listed[1].b) == ([1] * 4, 9)
    listed.append(Pair())
    listed[2].a = listed[0].a
    assert moves() == [1] * 5
    listed[2].freeze()
    optimizer.set_groups({"*.b": {"lr_scale": 3}})
    assert moves() == [3, 1, 3]
    optimizer.momentum = 0.5
    assert [moves(), moves()] == [[3, 1, 3], [4.5, 1.5, 4.5]]


@pytest.mark.kernel
def test_many_parameters_of_odd_sizes_take_one_step():
    model = nn.Module()
    model.parts = [Pair(size, np.float32) for size in (0, 1, 1023, 17, 9000, 4096, 0, 33, 70_000)]
    before, grads = model.parameters(), gradients(model)
    nn.SGD(model, lr=0.5, momentum=0.9).step(grads)
    for name, weights in model.parameters().items():
        assert_allclose(weights, before[name] - 0.5 * grads[name], atol=1e-6)
    norm = np.linalg.norm(np.concatenate([array.ravel() for array in grads.values()]))
    assert nn.clip_grad_norm(grads, 1)[1] == pytest.approx(norm, rel=1e-12)
    grads["parts.7.a"][32] = np.nan
    with pytest.raises(nn.NonFiniteError, match=r"gradient of parts\.7\.a is not finite"):
        nn.SGD(model, lr=0).step(grads)


@pytest.mark.kernel
def test_weights_too_large_for_the_caches():
    model = Pair(3_200_003)
    before = model.a
    nn.SGD(model, lr=0.25).step({"a": before, "b": 0})
    assert_allclose(model.a, 0.75 * before, rtol=1e-15)


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    model, expected, advance = Pair(), Pair(), Cohort.advance
    nn.Adam(expected).step(gradients(model))
    monkeypatch.setattr(
        Cohort, "advance", lambda *args: signal.raise_signal(signal.SIGINT) or advance(*args)
    )
    optimizer = nn.Adam(model)
    with stopped_by_ctrl_c():
        optimizer.step(gradients(model))
    assert optimizer.steps == 1
    assert_same_state(model, expected)


def test_a_step_in_another_thread():
    optimizer = nn.SGD(Pair(), lr=1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(optimizer.step, {"a": np.zeros(3), "b": 1}).result()
    assert optimizer.model.b == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike_and_apart(clone):
    optimizer = nn.Adam(Pair(), lr=nn.CosineSchedule(0.1, 5), amsgrad=True)
    optimizer.step(gradients(optimizer.model))
    twin = clone(optimizer)
    for each in (optimizer, twin):
        each.step(gradients(each.model, 1))
    assert twin.model is not optimizer.model
    assert_same_state(twin.model, optimizer.model)
    assert_same_state(twin, optimizer)


def test_a_schedule_sets_each_steps_rate():
    optimizer = nn.SGD(Pair(), lr=nn.StepSchedule(1.0, step_size=2, gamma=0.5))
    for _ in range(5):
        optimizer.step({"a": np.zeros(3), "b": 1})
    assert optimizer.model.b == 2 - (1 + 1 + 0.5 + 0.5 + 0.25)
    cosine = nn.CosineSchedule(1.0, steps=6, warmup=2, final=0.2)
    assert [cosine(step) for step in (0, 1, 4, 6, 99)] == pytest.approx([0.5, 1, 0.6, 0.2, 0.2])


@pytest.mark.parametrize("size", [1.0, 1e30, 1e-30])
def test_clipping_at_any_size(size):
    grads = {"a": np.float32([3, 0]) * np.float32(size), "b": np.float32(4 * size)}
    clipped, norm = nn.clip_grad_norm(grads, 2.5)
    assert norm == pytest.approx(5 * size, rel=1e-6, abs=0)
    assert_allclose(clipped["b"], min(2, 4 * size), rtol=1e-6)
    assert grads["b"] == np.float32(4 * size)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(nn.SGD, Pair().parameters()), "pass the model itself"),
        (partial(nn.SGD, Pair(), lr=-1), "lr"),
        (partial(nn.SGD, Pair(), nesterov=True), "nesterov needs momentum"),
        (partial(nn.Adam, Pair(), betas=(0.9, 1)), "betas"),
        (partial(nn.Adam, Pair(), betas=0.9), "betas"),
        (partial(nn.AdamW, Pair(), weight_decay="0.1"), "weight_decay"),
        (partial(nn.SGD(Pair(), lr=lambda step: np.nan).step, gradients(Pair())), "lr"),
        (partial(nn.CosineSchedule, 0.1, 5, warmup=5), "warmup"),
        (partial(nn.clip_grad_norm, {}, 0), "max_norm"),
        (partial(nn.clip_grad_norm, {"a": [np.nan]}, 1), "not finite"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "bad", [None, np.ones(3), np.ones(8)[::2], np.ones(4, "f4"), np.ones(4, ">f8"), np.ones(4, int)]
)
def test_the_extension_refuses_arrays_that_do_not_fit(bad):
    good, labels = np.ones(4), np.zeros(1, np.intp)
    sgd = _native.Stepper(False, [good], [])
    for call in (
        lambda: sgd.step((1, 0, 0, 0, 0), [good], [bad]),
        lambda: sgd.step((1, 0, 0, 0, 0), [bad], [good]),
        lambda: sgd.step((1, 0), [good], [good]),
        lambda: sgd.step((1, 0, 0, 0, 0), [good, good], [good]),
        lambda: sgd.sum_of_squares([bad]),
        lambda: sgd.sum_of_squares([good, good]),
        lambda: _native.Stepper(False, [good], [bad]),
        lambda: _native.Stepper(True, [good], [good, bad]),
        lambda: _native.Stepper(True, [good, good], [good] * 5),
        lambda: _native.pairwise_loss(True, good[:2], bad, None, None, 1, False),
        lambda: _native.cross_entropy(bad, labels, None, 1),
        lambda: _native.cross_entropy(good[None], bad, None, 1),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
