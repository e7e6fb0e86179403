"""Code that draws, writes or looks at its data has the effects that it has eagerly."""

import collections
import functools
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from cfund.nn import functional as F
from tests.compile.support import assert_close, assert_trains_alike, from_plan
from tests.nn.model_support import F64, Custom, normal

X = normal(3, 4)
OWN = np.random.default_rng(0)
TURNS = collections.deque([1, 2, 3])


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.rand(),  # noqa: NPY002
        lambda: np.random.default_rng().random(),
        lambda: OWN.random(),
        OWN.random,
        random.random,
        lambda: random.random(),
        lambda: time.perf_counter_ns() % 1009,
        lambda: TURNS.rotate() or TURNS[0],
        functools.partial(next, iter(range(99))),
    ],
)
def test_numbers_from_elsewhere_are_not_frozen(draw):
    fast = nn.compile(Custom(lambda _, x: x + draw()))
    assert len({fast(X)[0, 0] for _ in range(3)}) == 3
    assert len({fast.vjp(X)[0][0, 0] for _ in range(3)}) == 3
    assert "runs eagerly" in str(fast.profile(X))


def doubled_if_it_can(_, x):
    y = 1 * x
    try:
        y.reshape(-1)[0] *= 2
    except TypeError:
        return x
    return y


@pytest.mark.parametrize(
    "function",
    [
        doubled_if_it_can,
        lambda _, x: x if x.sum() > 0 else -2 * x,
        lambda _, x: x[x > 0],
        lambda _, x: x * int(x.argmax()),
        lambda _, x: x + isinstance(x, np.ndarray),
        lambda _, x: x + F.randn_like(x, rng=1),
    ],
)
def test_what_no_plan_can_stand_for_runs_eagerly(function):
    model = Custom(function)
    fast = nn.compile(model)
    for x in (X, -X, X, -X):
        assert_array_equal(fast(x), model(x))
        (y, backward), (expected, theirs) = fast.vjp(x), model.vjp(x)
        assert_close((y, backward(y)), (expected, theirs(y)))
    assert fast.profile(X).obstacle


@pytest.mark.parametrize("fails", [False, True])
def test_side_effects_happen_once_a_call_and_keep_arrays(fails):
    def forward(m, x):
        m.calls += 1
        m._total += 1
        m._seen.append(y := np.tanh(x))
        if fails:  # Only in a trace.
            m.scale = 2 * m.scale
            (1 * x).reshape(-1)[0] = 0
        return y * m.calls

    fast = nn.compile(Custom(forward, calls=0, _seen=(seen := []), _total=0 * X, scale=X))
    for i in range(1, 7):
        assert_close(fast(X * i), np.tanh(X * i) * i)
    assert_close((fast._total, fast.scale), (0 * X + 6, X * (64 if fails else 1)))
    assert {type(y) for y in seen} == {np.ndarray}
    assert_close(seen, [np.tanh(X * i) for i in range(1, 7)])


def test_a_write_into_an_argument_reaches_the_caller():
    def forward(_, x, total, seen):
        total += x
        seen.append(x)
        return 2 * total

    fast, total, seen = nn.compile(Custom(forward)), np.zeros_like(X), []
    for i in (1, 2, 3):
        assert_close((fast(X, total, seen), total, len(seen)), (2 * i * X, i * X, i))
    state = {"h": X}
    fast = nn.compile(Custom(lambda _, x, state: state.update(h=state["h"] + x) or x))
    for i in (2, 3, 4):
        fast(X, state)
        assert_close(state["h"], i * X)


def test_a_cache_that_fills_once_does_not_stop_it():
    def forward(m, x):
        if m._ramp is None:
            m._ramp = np.arange(4.0)
        return x + m._ramp

    fast = nn.compile(Custom(forward, _ramp=None))
    assert_close([from_plan(fast, X) for _ in range(3)], [X + np.arange(4)] * 3)
    assert not fast.profile(X).obstacle


def test_it_is_compiled_again_once_it_stops_changing_itself():
    def forward(m, x):
        if len(x) not in m._ramps:
            m._ramps[len(x)] = np.arange(len(x))[:, None]
        return x + m._ramps[len(x)]

    fast = nn.compile(Custom(forward, _ramps={}))
    for rows in [1, 2, 4, 5, *[3] * 20]:
        fast(normal(rows, 4))
    assert_close(from_plan(fast, X), X + np.arange(3)[:, None])


def test_a_buffer_that_forward_assigns_is_an_output_of_training():
    def forward(m, x):
        m.mean = 0.9 * m.mean + 0.1 * (y := m.linear(x)).mean(0)
        m.steps = m.steps + 1
        m.last = y
        y += 1
        return (y - m.mean) * m.steps * m.last

    model = Custom(forward, linear=nn.Linear(4, 4, **F64))
    for name, first in {"mean": np.zeros(4), "steps": np.array(0), "last": X}.items():
        model.register_buffer(name, first)
    assert_trains_alike(model, X)
    model._function = lambda m, x: forward(m, x) * int(m.steps)
    assert nn.compile(model).profile(X, training=True).obstacle


def test_a_write_into_a_buffer_is_refused_and_not_lost():
    model = Custom(lambda m, x: m.queue.fill(1) or x)
    model.register_buffer("queue", np.zeros(3))
    for call in (nn.compile(model), nn.compile(model).vjp):
        with pytest.raises(ValueError, match="read-only"):
            call(X)


def through_aliases(m):
    seen, names, total, more = m._seen, m._names, m._total, m._more
    seen.append(0)
    names.add(len(names))
    total += 1
    np.add(more, 1, out=more)


def by_name(m):
    setattr(m, "calls", m.calls + 1)  # noqa: B010
    del m._seen[0]


def into_slots(m):
    m._tally.calls += 1
    Tally.total += 1


class Tally:
    __slots__ = ("calls", "last")
    total = 0


@pytest.mark.parametrize("write", [through_aliases, by_name, into_slots])
def test_a_failed_trace_leaves_no_write(write):
    def forward(m, x):
        write(m)
        (1 * x).reshape(-1)[0] = 0  # It fails in a trace alone.
        return x

    def after_two_calls(prepared):
        tally, Tally.total = Tally(), 0
        tally.calls, parts = 0, {"_total": np.zeros(1), "_more": np.zeros(1), "_names": set()}
        m = prepared(Custom(forward, calls=0, _seen=[1, 2, 3, 4], _tally=tally, **parts))
        m(X), m(X)
        return m.calls, m._seen, m._names, *m._total, *m._more, tally.calls, Tally.total

    assert after_two_calls(nn.compile) == after_two_calls(lambda model: model)


def test_a_result_that_is_stored_in_a_slot_is_an_array():
    def forward(_, x):
        tally.last = 2 * x
        return x

    tally = Tally()
    nn.compile(Custom(forward))(X)
    assert type(tally.last) is np.ndarray
    assert_array_equal(tally.last, 2 * X)
