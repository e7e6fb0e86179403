"""Ways in which a model could train wrongly with no error: each is right, or clearly refused."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cfund import nn
from cfund.nn import functional as F
from tests.nn.model_support import F64, Custom, assert_gradients, assert_same, normal

X, SEQUENCES = normal(5, 3), normal(2, 4, 3)


def linear(seed=0):
    return nn.Linear(3, 3, dtype=np.float64, rng=seed)


def gradients(model, x=X):
    y, backward = model.vjp(x)
    return backward(np.ones_like(y))[1]


# ---- Writing in place ----


def through_an_alias(self, x):
    h = same = self.layer(x)
    h *= np.tanh(h)
    return h - 2 * same


def through_a_view(self, x):
    h = self.layer(x)
    first = h[:, :1]
    first += h[:, 2:] ** 2
    h[0] = 0
    return h * first


def into_fresh_zeros(self, x):
    total = np.zeros(x.shape)
    for _ in range(2):
        total += (x := self.layer(x))
    return total


def into_out(self, x):
    h = self.layer(x)
    np.multiply(h, x, out=h)
    return h


@pytest.mark.parametrize("forward", [through_an_alias, through_a_view, into_fresh_zeros, into_out])
def test_writing_in_place_means_what_it_does_in_numpy(forward):
    model = Custom(forward, layer=linear())
    assert_same(model.vjp(X)[0], model(X))
    assert_gradients(model, X)


def test_a_result_is_not_lost_in_a_plain_array():
    def forward(self, x):
        result = np.empty(x.shape)
        np.exp(self.layer(x), out=result)
        return result

    with pytest.raises(TypeError, match="written into a plain NumPy array"):
        Custom(forward, layer=linear()).vjp(X)


# ---- Reaching a parameter by another way ----


def test_layers_called_from_other_threads_get_their_gradients():
    def forward(self, x):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda branch: np.tanh(branch(x)), self.branches))

    assert_gradients(Custom(forward, branches=[linear(0), linear(1), linear(2)]), X)


@pytest.mark.parametrize(
    "use", [lambda w: w, lambda w: w[None], lambda w: w.T], ids=["itself", "view", "transposed"]
)
def test_a_parameter_in_a_closure_is_refused(use):
    model = Custom(lambda self, x: x + use(shift), shift=np.ones(3))
    shift = model.shift
    with pytest.raises(TypeError, match="shift was reached through a closure"):
        model.vjp(X)


class LearnedState(nn.Module):
    def __init__(self, spread, batch):
        self.lstm, self.spread = nn.LSTM(3, 2, batch_first=True, **F64), spread
        self.start = normal(1, batch, 2), normal(1, batch, 2, seed=1)

    def forward(self, x):
        return self.lstm(x, tuple(self.spread(part, len(x)) for part in self.start))[0]


SPREADS = {
    "as it is": (lambda part, _: part, 2),
    "repeated": (lambda part, count: part.repeat(count, axis=1), 1),
    "tiled": (lambda part, count: np.tile(part, (1, count, 1)), 1),
    "broadcast": (lambda part, count: np.broadcast_to(part, (1, count, 2)), 1),
}


@pytest.mark.parametrize("spread", SPREADS)
def test_a_learned_state_in_a_tuple_is_refused(spread):
    with pytest.raises(TypeError, match=r"start.0 is an array in a tuple"):
        LearnedState(*SPREADS[spread]).vjp(SEQUENCES)


@pytest.mark.parametrize("spread", SPREADS)
def test_a_learned_state_in_attributes_is_trained(spread):
    function, batch = SPREADS[spread]
    model = Custom(
        lambda self, x: self.lstm(x, (function(self.h, len(x)), function(self.c, len(x))))[0],
        lstm=nn.LSTM(3, 2, batch_first=True, **F64),
        h=normal(1, batch, 2),
        c=normal(1, batch, 2, seed=1),
    )
    assert gradients(model, SEQUENCES)["c"].all()
    assert_gradients(model, SEQUENCES)


# ---- A layer's output, kept on the module ----


class Positions(nn.Module):
    def __init__(self):
        self.layer, self.places = linear(), nn.Embedding(5, 3, **F64)
        self._table, self._tables, self.tables = None, {}, {}

    def table(self):
        return self.places(np.arange(5))


class KeptByInit(Positions):
    def __init__(self):
        super().__init__()
        self._table = self.table()

    def forward(self, x):
        return self.layer(x) + self._table


class ScaledByInit(KeptByInit):
    def __init__(self):
        super().__init__()
        self._table = 2 * self._table


class PublicByInit(Positions):
    def __init__(self):
        super().__init__()
        self.kept = self.table()

    def forward(self, x):
        return self.layer(x) + self.kept


class KeptByForward(Positions):
    def forward(self, x):
        if self._table is None:
            self._table = self.table()
        return self.layer(x) + self._table


class ScaledByForward(KeptByForward):
    def table(self):
        return 2 * super().table()


class KeptInADict(Positions):
    def forward(self, x):
        if len(x) not in self._tables:
            self._tables[len(x)] = self.table()
        return self.layer(x) + self._tables[len(x)]


class ScaledInADict(KeptInADict, ScaledByForward):
    pass


class ReadByForward(KeptByForward):
    def table(self):
        return np.tanh(self.places.weight)


LAZY = [KeptByForward, ScaledByForward, ReadByForward, KeptInADict, ScaledInADict]


@pytest.mark.parametrize("kind", [KeptByInit, ScaledByInit, PublicByInit])
def test_an_output_kept_by_init_is_refused(kind):
    with pytest.raises(TypeError, match=r"places\.weight gets no gradient"):
        kind().vjp(X)


@pytest.mark.parametrize("kind", LAZY)
def test_an_output_kept_by_inference_is_refused(kind):
    model = kind()
    model(X)
    with pytest.raises(TypeError, match=r"places\.weight gets no gradient"):
        model.vjp(X)


@pytest.mark.parametrize("kind", LAZY)
def test_an_output_kept_by_training_is_right_once_and_then_refused(kind):
    model = kind()
    assert gradients(model)["places.weight"].all()
    with pytest.raises(ValueError, match="kept from another call"):
        model.vjp(X)


@pytest.mark.parametrize("kind", [KeptByInit, *LAZY])
def test_the_output_of_a_frozen_layer_may_be_kept(kind):
    model = kind()
    model.places.freeze()
    model(X)
    assert_gradients(model, X)


# ---- Copies and subclasses ----


def test_a_frozen_copy_that_takes_a_weight_does_not_hold_it_back():
    online = linear()
    target = copy.deepcopy(online).freeze()
    model = Custom(lambda self, x: self.online(x) - self.target(x), online=online, target=target)
    optimizer = nn.SGD(model, lr=0.1)
    for _ in range(2):
        target.weight = before = online.weight
        optimizer.step(gradients(model))
        assert_same(online.weight, before - 0.1 * X.sum(axis=0))
        assert_same(target.weight, before)


def test_copies_of_a_dropout_layer_draw_masks_of_their_own():
    layer = nn.Dropout(0.5, rng=0)
    model = Custom(lambda self, x: (self.a(x), self.b(x)), a=layer, b=copy.deepcopy(layer))
    (a, b), _ = model.vjp(np.ones(10_000))
    assert np.mean(a == b) == pytest.approx(0.5, abs=0.03)


class Cube(nn.Module):
    def forward(self, x):
        return x**3

    def vjp(self, x):
        return x**3, lambda dy: (3 * x**2 * dy, {})


def test_a_subclass_does_not_inherit_the_gradient_of_another_forward():
    class Halved(Cube):
        def forward(self, x):
            return super().forward(x) / 2

    with pytest.raises(TypeError, match="inherits a vjp"):
        nn.Sequential(Halved()).vjp(X)

    class Derived(Halved):
        vjp = nn.Module.vjp

    assert_gradients(nn.Sequential(Derived()), X)


# ---- Ordinary code, which must not be refused ----


class Ordinary(nn.Module):
    """Each subclass leaves a layer unused, which makes a kept array look suspect."""

    def __init__(self):
        self.layer, self.unused = linear(), linear(1)
        self._last, self._log, self.log, self._cache = None, [], [], {}
        self._scale, self._bounds = np.array([1.0, 2, 3]), (np.full(3, -1.0), np.full(3, 1.0))


class LogsTheLast(Ordinary):
    def forward(self, x):
        self._last = self.layer(x)
        return np.tanh(self._last)


class LogsTheLastDetached(Ordinary):
    def forward(self, x):
        h = self.layer(x)
        self._last = F.detach(h)
        return np.tanh(h)


class LogsAll(Ordinary):
    def forward(self, x):
        self._log.append(h := self.layer(x))
        return np.tanh(h)


class LogsAllDetached(Ordinary):
    def forward(self, x):
        self._log.append(F.detach(h := self.layer(x)))
        return np.tanh(h)


class LogsInPublic(Ordinary):
    def forward(self, x):
        self.log.append(F.detach(h := self.layer(x)))
        return np.tanh(h)


class LogsPlainArrays(Ordinary):
    def forward(self, x):
        self._log.append(np.array(F.detach(h := self.layer(x))))
        return np.tanh(h)


class HasConstants(Ordinary):
    def forward(self, x):
        return np.clip(self.layer(x) * self._scale, *self._bounds)


class CachesAConstant(Ordinary):
    def forward(self, x):
        if self._last is None:
            self._last = np.sin(np.arange(3.0))
        return self.layer(x) + self._last + self._cache.setdefault(len(x), np.ones(x.shape))


@pytest.mark.parametrize("kind", Ordinary.__subclasses__())
def test_logs_and_constants_are_not_refused(kind):
    model = kind()
    model(X)
    assert not gradients(model)["unused.weight"].any()
    assert_gradients(model, X)
    assert type(model(X)) is np.ndarray


@pytest.mark.parametrize("kind", [k for k in Ordinary.__subclasses__() if k is not CachesAConstant])
def test_a_head_for_another_task_may_sit_out_a_call(kind):
    model = kind()
    model.unused(model(X))
    assert_gradients(model, X)


class Stateful(nn.Module):
    def __init__(self):
        self.gru, self.unused, self._state = nn.GRU(3, 2, batch_first=True, **F64), linear(), None

    def forward(self, x):
        y, state = self.gru(x, self._state)
        self._state = F.detach(state)
        return y


def test_a_detached_state_is_carried_from_call_to_call():
    model, state = Stateful(), None
    for x in normal(3, 2, 4, 3):
        (y, state), backward = model.gru.vjp(x, state)
        expected = backward(np.ones_like(y))[1]["weight_hh_l0"]
        assert_same(gradients(model, x)["gru.weight_hh_l0"], expected)


def test_attributes_keep_what_was_assigned():
    cache, names = [], {"a": 1}
    model = Custom(lambda self, x: self.layer(x), layer=linear(), _cache=cache, names=names)
    model.vjp(X)
    assert model._cache is cache
    assert model.names is names


def test_a_nested_forward_is_told_whether_it_is_training():
    class Flag(nn.Module):
        def forward(self, x, training=False):
            return x * 0 + training

    model = nn.Sequential(linear(), nn.Sequential(Flag()))
    assert model.vjp(X)[0].all()
    assert not model(X).any()
    assert not model.vjp(X, training=False)[0].any()
    model[1].freeze()
    assert not model.vjp(X)[0].any()


class Weighing(nn.Module):
    def __init__(self):
        self.log_var = np.array(0.5)

    def forward(self, output, target):
        return np.mean((output - target) ** 2) * np.exp(-self.log_var) + self.log_var


def test_fit_trains_the_parameters_that_the_loss_reads():
    class Model(nn.Module):
        def __init__(self):
            self.body, self.head = (nn.Linear(3, 3, dtype=np.float64) for _ in range(2))
            self.criterion = Weighing()

        def forward(self, x):
            return self.body(x)

    def loss(output, target):
        return model.criterion(model.head(output), target) + np.sum(model.body.weight**2)

    model, x = Model(), np.random.default_rng(0).standard_normal((8, 3))
    before = model.state_dict()
    _, grads = nn.value_and_grad(lambda model: loss(model(x), x))(model)
    nn.fit(model, x, x, loss=loss, optimizer=nn.SGD(model, lr=1), progress=False)
    for name, array in model.state_dict().items():
        assert grads[name].all()
        np.testing.assert_allclose(before[name] - array, grads[name])


def test_a_loss_with_parameters_of_its_own_must_be_held_or_frozen():
    model, x = nn.Linear(3, 3), np.ones((4, 3))
    with pytest.raises(ValueError, match="log_var, that would not be trained"):
        nn.fit(model, x, x, loss=Weighing(), progress=False)
    nn.fit(model, x, x, loss=Weighing().freeze(), progress=False)


def test_numbers_and_taken_slices_share_nothing_with_their_source():
    def forward(self, x):
        h = self.layer(x)
        first, row = h[0, 0], h.take(1, 0)
        total = part = np.mean(h**2)
        total += first
        h *= 2
        row += part
        return h * first + row * total

    model = Custom(forward, layer=linear())
    np.testing.assert_allclose(model.vjp(X)[0], model(X))
    assert nn.gradcheck(model, X)


def test_a_parameter_cannot_be_replaced_once_forward_has_read_it():
    def forward(self, x):
        self.gain = np.clip(F.detach(self.gain), 0, 1)
        return x * self.gain

    with pytest.raises(TypeError, match="gain is a parameter, and replacing it"):
        gradients(Custom(forward, gain=np.full(3, 2.0)))


def test_a_default_in_the_class_cannot_hide_a_parameter():
    class Shift(nn.Module):
        bias = None

    with pytest.raises(TypeError, match="attribute bias, which would hide"):
        Shift().bias = np.zeros(3)


def test_a_penalty_on_a_gradient_is_refused():
    def penalised(critic):
        _, slope = nn.value_and_grad(lambda x: critic(x).sum())(np.ones(3))
        return critic(np.ones(3)).sum() + np.sum(slope**2)

    with pytest.raises(TypeError, match="no second derivatives"):
        nn.value_and_grad(penalised)(nn.Linear(3, 1))


@pytest.mark.parametrize("reads", ["the layer", "its weight"])
@pytest.mark.parametrize("kind", [nn.Linear, nn.RNNCell, nn.LSTM])
def test_vjp_keeps_the_weights_that_another_thread_replaces(kind, reads):
    def replace(layer):
        layer.load_state_dict({name: 2 * w for name, w in layer.parameters().items()})

    def forward(self, x):
        if self.meddles:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(replace, self.layer).result()
        if reads == "its weight":
            return x @ getattr(self.layer, name).T
        return self.layer(x)[0]

    model, x = Custom(forward, layer=kind(4, 4), meddles=False), np.ones((3, 4), np.float32)
    name, old = next(iter(model.layer.parameters().items()))
    expected, backward = model.vjp(x)
    model.meddles = True
    y, other = model.vjp(x)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_equal(other(y), backward(y))
    np.testing.assert_array_equal(getattr(model.layer, name), 2 * old)
