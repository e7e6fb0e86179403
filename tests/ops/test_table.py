"""Each row of the table: its values, its gradients, a padded batch, and a stream of chunks."""

import functools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cfund
from cfund import nn
from cfund._core.op import Op
from cfund._core.tape import Tape
from cfund._core.tracer import RULES
from cfund._ops.elementwise import SLOPES, elementwise, leak
from tests.nn.model_support import assert_same, normal
from tests.ops import table
from tests.time.checks import assert_chunks_match, assert_records_match, nan_padded

special = pytest.importorskip("scipy.special")

X = np.random.default_rng(0).uniform(-0.95, 0.95, (4, 4, 11))
LENGTHS = np.array([7, 11, 4, 10])
CHUNKS = [0, 1, 3, 0, 1, 1, 5]
SCOPE = vars(table) | {"cfund": cfund, "F": nn.functional, "special": special}
SCOPE |= {"elementwise": elementwise, "leak": leak}


class Expression(nn.Module):
    """A model whose `forward` is a row, and which holds what that names."""

    def __init__(self, text, axis=None, dtype=np.float64):
        self._code, self._axis = compile(text, text, "eval"), axis
        self._names = sorted(table.NAMES.keys() & set(re.findall(r"\w+", text)))
        for name in self._names:
            setattr(self, name, table.NAMES[name](dtype))

    def forward(self, x):
        held = {name: getattr(self, name) for name in self._names}
        return eval(self._code, SCOPE | held | {"x": x, "a": self._axis})


def cases():
    for group in ("EVERYWHERE", "NOT_IN_CHUNKS", "OVER_ALL_RECORDS", "ONLY_WHOLE"):
        for text in getattr(table, group):
            if "unstack" in text and not hasattr(np, "unstack"):
                continue
            if re.search(r"\ba\b", text):
                yield pytest.param(text, 1, "EVERYWHERE", id=f"{text} along the channels")
            yield pytest.param(text, 2, group, id=text)


CASES = list(cases())


def check_values(model, x):
    expected, (y, backward) = np.asarray(model(x)), model.vjp(x, training=False)
    if isinstance(model(x), float):  # As a loss is.
        expected = expected.astype(x.dtype)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    tolerance = 500 * np.finfo(x.dtype).eps
    assert_allclose(y, expected, tolerance, tolerance, equal_nan=False)
    if y.dtype.kind == "f":
        dx, grads = backward(np.ones_like(y))
        assert {array.dtype for array in (y, dx, *grads.values())} == {x.dtype}


def check_gradients(model):
    """Compare with central differences of plain NumPy, along a random direction of each array."""
    y, backward = model.vjp(X, training=False)
    dy = normal(*y.shape, seed=1)
    (dx, grads), parameters = backward(dy), model.parameters()

    def loss(name, value):
        if name == "x":
            return np.vdot(model(value), dy)
        model.load_state_dict({name: value}, strict=False)
        return loss("x", X)

    for name, gradient in {"x": dx, **grads}.items():
        value = parameters.get(name, X)
        step = 1e-7 * normal(*value.shape, seed=2)
        change = (loss(name, value + step) - loss(name, value - step)) / 2
        loss(name, value)
        assert gradient.shape == value.shape
        assert_allclose(np.vdot(gradient, step), change, 1e-5, 1e-12, err_msg=name)


def check_all_records(model):
    """The padded batch must give what its steps give as one long record."""
    is_step = np.arange(X.shape[2]) < LENGTHS[:, None]
    y, backward = model.vjp(nan_padded(X, LENGTHS, 2), lengths=LENGTHS, time_axis=2)
    expected, their_backward = model.vjp(X.mT[is_step].T[None])
    assert_same(y, expected)
    (dx, grads), (their_dx, their_grads) = backward(np.cos(y)), their_backward(np.cos(y))
    assert_same(dx.mT[is_step].T[None], their_dx)
    assert not dx.mT[~is_step].any()
    for name, gradient in their_grads.items():
        assert_same(grads[name], gradient)


@pytest.mark.parametrize(("text", "axis", "group"), CASES)
def test_row(text, axis, group):
    model = Expression(text, axis)
    check_values(Expression(text, axis, np.float32), X.astype(np.float32))
    check_values(model, X)
    if np.asarray(model(X)).dtype.kind == "f":
        check_gradients(model)

    if group == "ONLY_WHOLE":
        with pytest.raises((TypeError, ValueError), match=r"time|padding|batch"):
            model(X, lengths=LENGTHS, time_axis=2)
    elif group == "OVER_ALL_RECORDS":
        check_all_records(model)
    else:
        assert_records_match(model, X, LENGTHS, 2, time_axis=2)

    if group == "EVERYWHERE":
        assert_chunks_match(model, X, CHUNKS, 2, time_axis=2)
    else:
        with pytest.raises((TypeError, ValueError), match=r"time|chunks"):
            list(map(nn.Stream(model, time_axis=2), np.split(X, [5], 2)))


@pytest.mark.parametrize(("text", "advice"), table.UNSUPPORTED.items())
def test_what_is_unsupported_names_what_works(text, advice):
    with pytest.raises((TypeError, AttributeError), match=re.escape(advice)):
        Expression(text).vjp(X)


def check_group_norm_kernel():
    """Only float32 with many steps runs as one kernel, so no row reaches it."""
    text, x = "F.group_norm(x, 2, v, v)", normal(4, 4, 40)
    options = {"lengths": [17, 40, 3, 40], "time_axis": 2}
    y, backward = Expression(text, 2, np.float32).vjp(x.astype(np.float32), **options)
    expected, their_backward = Expression(text, 2).vjp(x, **options)
    assert_same(y, expected, 1e-4)
    (dx, grads), (their_dx, their_grads) = backward(np.cos(x)), their_backward(np.cos(x))
    assert_same(dx, their_dx, 1e-4)
    assert_same(grads["v"], their_grads["v"], 1e-4)


def descendants(kind):
    return {kind}.union(*map(descendants, kind.__subclasses__()))


def test_the_table_reaches_every_operation_slope_and_rule(monkeypatch):
    reached = set()

    def noting(function, keys):
        @functools.wraps(function)
        def noted(*args, **kwargs):
            reached.update(keys(*args))
            return function(*args, **kwargs)

        return noted

    def applied(tape, op, operands):
        return [*type(op).mro(), getattr(getattr(op, "function", None), "__name__", None)]

    monkeypatch.setattr(Tape, "apply", noting(Tape.apply, applied))
    monkeypatch.setattr(Op, "__init__", noting(Op.__init__, lambda op, *_: type(op).mro()))
    for key, rule in RULES.items():
        monkeypatch.setitem(RULES, key, noting(rule, lambda *_, key=key: [key]))
    for text, axis, group in (case.values for case in CASES):
        options = {} if group == "ONLY_WHOLE" else {"lengths": LENGTHS, "time_axis": 2}
        Expression(text, axis).vjp(X, training=False, **options)
    nn.Stream(nn.Conv1d(4, 1, 2))(X)
    check_group_norm_kernel()

    homes = "cfund._ops", "cfund._time"
    operations = {kind for kind in descendants(Op) if kind.__module__.startswith(homes)}
    missed = {*operations, *SLOPES, *RULES} - reached
    assert not missed, f"add rows for {missed}"
