"""A compiled model is never stale or frozen: it does what the model would do now."""

import argparse
import collections
import copy
import dataclasses
import enum
import functools
import gc
import pathlib
import pickle
import random
import time
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from cfund.nn import functional as F
from tests.compile.support import assert_close, assert_trains_alike, from_plan, vjp_from_plan
from tests.nn.model_support import F64, Custom, normal, randomize

X = normal(3, 4)
GAIN = 2.0


@dataclasses.dataclass(slots=True)
class Settings:
    gain: float = 1.0


def gained(x):
    return x * GAIN


class Knobs(nn.Module):
    """Reads a value in each way that Python has."""

    offset = 1.0

    def __init__(self):
        self.linear, self.more = nn.Linear(4, 4, **F64), [nn.Tanh()]
        self.norm, self.drop = nn.BatchNorm1d(4, dtype=np.float64), nn.Dropout(0.5, rng=0)
        self.weight, self.power, self.settings = normal(4), 1, Settings()
        self._mask, self._table, self._modes = np.ones(4), {"shift": 0.0}, {"plain"}
        self.register_buffer("order", np.arange(4))
        self._space, self._hidden = types.SimpleNamespace(scale=1.0), 1.0

        def closed(x):
            return x * factor

        def set_factor(value):
            nonlocal factor
            factor = value

        factor, self._closed, self.set_factor = 1.0, functools.partial(closed), set_factor

    @property
    def hidden(self):
        return self._hidden

    def forward(self, x):
        x = self.drop(self.norm(self.linear(x))) + self.linear(np.ones(4))
        for layer in self.more:
            x = layer(x)
        x = (gained(x) * self.weight + self.offset + self._table["shift"]) * self._mask
        x = self._closed(x[:, self.order]) ** self.power * self.settings.gain * self._space.scale
        return -x * self.hidden if "flip" in self._modes else x * self.hidden


CHANGES = [
    "model.weight = model.weight * 2",
    "fast.linear.weight = normal(4, 4, seed=3)",
    "model.linear.bias = None",
    "fast.load_state_dict({'norm.running_mean': np.ones(4)}, strict=False)",
    "nn.SGD(fast, lr=0.5).step(model.vjp(X)[1](X)[1])",
    "model.vjp(3 * X)",
    "model.order = [3, 1, 0, 2]",
    "model.norm.eps = 0.5",
    "model.linear = nn.Linear(4, 4, dtype=float, rng=5)",
    "nn.utils.weight_norm(model.linear).weight_g = np.ones((4, 1))",
    "model.more.append(nn.Sigmoid())",
    "model.more[0] = nn.ReLU()",
    "fast.power = 2",
    "model.settings.gain = 3",
    "model._space.scale = 3",
    "model._hidden = 3",
    "model._mask[1] = 0",
    "model._table['shift'] = 1",
    "model._modes.add('flip')",
    "model.set_factor(3)",
    "model.offset = 5",
    "patch(Knobs, 'offset', 5)",
    "patch(Knobs, 'forward', lambda self, x: self.linear(x))",
    "patch_global('GAIN', 3)",
]


@pytest.mark.parametrize("change", CHANGES)
def test_it_follows_a_change(change, monkeypatch):
    model = randomize(Knobs())
    fast = nn.compile(model)

    def results(infer, vjp):
        y, backward = vjp(X)
        return infer(X), y, backward(X)

    def compiled():
        return results(
            functools.partial(from_plan, fast), lambda x: vjp_from_plan(fast, x, training=False)
        )

    before = [compiled(), fast(X), fast(X)][-1]
    patches = {
        "patch": monkeypatch.setattr,
        "patch_global": functools.partial(monkeypatch.setitem, globals()),
    }
    exec(change, globals() | {"model": model, "fast": fast} | patches)
    assert not np.allclose(model(X), before)
    assert_close(fast(X), model(X))
    assert_close(compiled(), results(model, lambda x: model.vjp(x, training=False)))


DEFINITIONS = """
class Base(nn.Module):
    def shifted(self, x):
        return x + 1

class Model(Base):
    def forward(self, x):
        return factor * self.shifted(scaled(x)) * scaled.gain * getattr(package, NAME) * wrapped(x)

class Factor:
    value = 2

    def __mul__(self, x):
        return x * self.value

def scaled(x, k=2):
    return k * x

@functools.wraps(F.relu)
def wrapped(x):
    return F.relu(x) + SHIFT

scaled.gain, package, factor, NAME, SHIFT = 2, types.ModuleType("settings"), Factor(), "gain", 1
package.gain = 2
"""


@pytest.mark.parametrize(
    "change",
    [
        "Model.shifted = lambda self, x: x",
        "scaled.__code__ = (lambda x, k: x + k).__code__",
        "scaled.__defaults__ = (3,)",
        "scaled.gain = 3",
        "package.gain = 3",
        "Factor.value = 3",
        "SHIFT = 2",
    ],
)
def test_it_follows_redefinitions(change):
    scope = {"nn": nn, "F": F, "functools": functools, "types": types}
    exec(DEFINITIONS, scope)
    fast = nn.compile(model := scope["Model"]())
    before = [from_plan(fast, X) for _ in range(3)][-1]
    exec(change, scope)
    assert not np.allclose(model(X), before)
    assert_close((fast(X), from_plan(fast, X)), (model(X), model(X)))


class Mode(enum.Enum):
    DOUBLE = 2


class Entries(dict):
    __getattr__ = dict.__getitem__


class FromFile:
    def __init__(self, path=None):
        self.gain = float(pathlib.Path(path).read_text()) if path else 2


@pytest.mark.parametrize(
    "settings",
    [argparse.Namespace(gain=2, output=pathlib.Path("runs")), Entries(gain=2), FromFile()],
    ids=type,
)
def test_common_kinds_of_settings_are_watched(settings):
    def forward(_, x):
        import math

        return x * settings.gain * Mode(2).value * math.floor(Mode.DOUBLE.value)

    fast = nn.compile(Custom(forward))
    assert_close(from_plan(fast, X), 8 * X)
    (settings if isinstance(settings, dict) else vars(settings))["gain"] = 3
    assert_close(from_plan(fast, X), 12 * X)


def test_a_patched_layer_is_not_taken_for_a_built_in_one():
    model = nn.Sequential(nn.Softmax(1), nn.Flatten())
    model[1].forward = lambda x: x + random.random()
    assert len({nn.predict(model, X)[0, 0] for _ in range(3)}) == 3


def test_it_follows_freezing_dropping_and_ties():
    model = nn.Sequential(*[nn.Linear(4, 4, dtype=float, rng=i) for i in range(2)], nn.Dropout())
    fast = nn.compile(model)
    for change in (
        lambda: None,
        lambda: setattr(model[1], "weight", model[0].weight),
        lambda: setattr(model[2], "p", 0.1),
        lambda: setattr(model[0], "weight", normal(4, 4)),
        model[0].freeze,
        fast.unfreeze,
    ):
        change()
        (y, backward), (expected, theirs) = vjp_from_plan(fast, X), model.vjp(X, rng=0)
        assert_close((y, backward(X), fast(X)), (expected, theirs(X), model(X)))


def test_it_follows_shapes_layouts_dtypes_and_other_arguments():
    model = Custom(
        lambda m, x, y=1.0, k=None: {"sum": m.linear(x) * y, "k": k}, linear=nn.Linear(4, 2)
    )
    fast, wide = nn.compile(model), normal(3, 8)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), float, offset=1).reshape(X.shape)
    firsts = [X, X[:1], X[0], X[:0], wide[:, ::2], X[::-1], X.astype("f"), X.astype(">f8")]
    firsts += [X.astype("e"), unaligned, X.tolist(), np.broadcast_to(X[0], (2, 5, 4))]
    for args in [(x,) for x in firsts] + [(X, 2), (X, 3.0), (X, X[:, :2]), (X, 1, "text")]:
        for _ in range(3):
            result, expected = fast(*args), model(*args)
            assert result["k"] == expected["k"]
            assert_close(result["sum"], expected["sum"])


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


def test_a_long_loop_over_weights_alone_follows_them():
    def forward(m, x):
        h = m.start
        for _ in range(600):
            h = 0.5 * (h + h)
        return x * h * int(h[0])

    fast = nn.compile(Custom(forward, start=np.ones(4)))
    for value in (2, 3):
        fast.start = np.full(4, value)
        assert_close(from_plan(fast, X), X * value**2)


def test_a_write_into_a_buffer_is_refused_and_not_lost():
    model = Custom(lambda m, x: m.queue.fill(1) or x)
    model.register_buffer("queue", np.zeros(3))
    for call in (nn.compile(model), nn.compile(model).vjp):
        with pytest.raises(ValueError, match="read-only"):
            call(X)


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
    for length in range(10, 3010):
        fast(np.ones((1, 1, length), "f"))
        sizes += [tracemalloc.get_traced_memory()[0]] * (length % 1000 == 0)
    tracemalloc.stop()
    assert sizes[-1] < sizes[1] + 200_000


def test_a_profile_lists_each_step_and_changes_nothing():
    model = nn.Sequential(first=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), drop=nn.Dropout(rng=0))
    fast, state = nn.compile(model), model.drop.rng.bit_generator.state
    profile = fast.profile(X.astype("f"), training=True)
    assert {"first", "norm", "drop"} <= {step.layer for step in profile.steps}
    assert all(step.seconds > 0 for step in profile.steps)
    assert len(str(profile).splitlines()) == len(profile.steps) + 2
    assert (model.norm.num_batches_tracked, model.drop.rng.bit_generator.state) == (0, state)
