"""A compiled model is never stale or frozen: it does what the model would do now."""

import argparse
import dataclasses
import enum
import functools
import pathlib
import random
import types

import numpy as np
import pytest

from cfund import nn
from cfund.nn import functional as F
from tests.compile.support import assert_close, from_plan, vjp_from_plan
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
