"""Whatever it is given, a training function gives a result or raises cfund's own error."""

import gc
import sys
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfund import nn
from tests.nn.odd_calls import arguments_of
from tests.nn.test_properties import DTYPES, ODD_ARRAYS
from tests.nn.train.support import classes, fit, mlp, tagger
from tests.odd_inputs import answers_or_explains

X, Y = classes(4)
LOGITS, PAIRS = {"input": X[:, :3], "target": Y}, {"input": X**2 / 9, "target": X > 0}
DATA = {"x": X, "y": Y, "loss": nn.cross_entropy}
WATCHED = {"validation": (X, Y), "patience": 1, "progress": False}
SCORES = {
    nn.cross_entropy: LOGITS,
    nn.accuracy: LOGITS,
    nn.mse_loss: PAIRS,
    nn.binary_cross_entropy: PAIRS,
    nn.binary_cross_entropy_with_logits: PAIRS,
    nn.binary_accuracy: PAIRS,
    nn.mean_absolute_error: PAIRS,
}
CALLS = SCORES | {
    nn.fit: DATA | WATCHED,
    nn.evaluate: DATA,
    nn.predict: {"x": X},
    nn.save: {"path": "model.npz"},
    nn.load: {"path": "saved.npz"},
    nn.summary: {},
    nn.gradcheck: {"module": nn.Tanh(), "inputs": X[:1, :2], "raise_exception": False},
    nn.clip_grad_norm: {"grads": {"weight": X}, "max_norm": 1},
    nn.SGD: {},
    nn.Adam: {},
    nn.AdamW: {},
    nn.StepSchedule: {"lr": 1, "step_size": 2},
    nn.LinearSchedule: {"lr": 1, "steps": 2},
    nn.CosineSchedule: {"lr": 1, "steps": 2},
}
# What a function does with the arguments that it is called with is its own affair.
ODD = [value for value in ODD_ARRAYS if not callable(value)]


def with_a_new_model(function, **arguments):
    if "model" in arguments_of(function):
        arguments = {"model": mlp()} | arguments
    result = function(**arguments)
    if isinstance(result, nn.Optimizer):
        result.step(result.model.parameters())
    return result(3) if callable(result) else result


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_each_odd_value_in_each_argument(function, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nn.save(mlp(), "saved.npz")
    good, call = CALLS[function], partial(with_a_new_model, function)
    call(**good)
    for argument in arguments_of(function):
        like = good.get(argument)
        retyped = [np.ones(like.shape, dtype) for dtype in DTYPES if isinstance(like, np.ndarray)]
        for value in ODD + retyped:
            answers_or_explains(call, **good | {argument: value})


def test_each_odd_value_given_to_an_optimizer_or_as_a_batch():
    model = mlp()
    optimizer, grads = nn.Adam(model), model.parameters()
    optimizer.step(grads)
    state = optimizer.state_dict()
    calls = [
        lambda value: optimizer.step(value),
        lambda value: optimizer.step(grads | {"0.bias": value}),
        lambda value: optimizer.load_state_dict(value),
        *(
            lambda value, key=key: nn.Adam(model).load_state_dict(state | {key: value})
            for key in list(state)[:9]
        ),
        lambda value: nn.Adam(model, lambda step: value).step(grads),
        lambda value: fit(mlp(), [value], loss=nn.cross_entropy),
        lambda value: fit(mlp(), X, Y, loss=lambda output, target: value),
        lambda value: fit(mlp(), **DATA, metrics=[lambda output, target: value]),
        lambda value: nn.predict(mlp(), iter([value])),
        lambda value: nn.summary(mlp(), value),
    ]
    for call in calls:
        for value in ODD:
            answers_or_explains(call, value=value)


@settings(max_examples=300)
@given(st.data())
def test_small_odd_shapes_and_options_together(data):
    function = data.draw(st.sampled_from(list(SCORES)))
    shape = data.draw(st.lists(st.integers(0, 3), max_size=4))
    shapes = st.sampled_from([shape, shape[:-1], shape[1:], shape[-1:], shape[:1] + shape[2:]])
    arrays = st.builds(np.ones, shapes, st.sampled_from(["?", "u1", "i8", "f2", "f4", ">f8"]))
    choices = {
        **dict.fromkeys(("weight", "pos_weight"), arrays),
        **dict.fromkeys(("axis", "time_axis", "ignore_index"), st.integers(-3, 3)),
        "lengths": st.lists(st.integers(0, 3), max_size=3),
        "reduction": st.sampled_from(["sum", "none"]),
        "label_smoothing": st.just(0.1),
    }
    known = {name: choices[name] for name in arguments_of(function) if name in choices}
    options = data.draw(st.fixed_dictionaries({"target": arrays}, optional=known))
    answers_or_explains(function, input=np.ones(shape), **options)


def small_cnn():
    layers = nn.Conv1d(6, 4, 2, rng=0), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2)
    return nn.Sequential(*layers, nn.Dropout(), nn.Flatten(), nn.Linear(8, 3, rng=1))


@pytest.mark.parametrize("make", [small_cnn, partial(tagger, output="last")], ids=["cnn", "lstm"])
def test_training_leaks_nothing(make):
    model, (x, y), steps = make(), classes(200, 6), 100
    train = partial(fit, model, x, y[:, 0], loss=nn.cross_entropy, batch_size=200 // steps)
    optimizer, sizes = nn.Adam(model), []
    tracemalloc.start()
    try:
        for _ in range(4):
            train(optimizer=optimizer)
            gc.collect()
            sizes.append((tracemalloc.get_traced_memory()[0], sys.getallocatedblocks()))
    finally:
        tracemalloc.stop()
    more_bytes, more_blocks = np.subtract(sizes[-1], sizes[-2])
    assert more_bytes < 64 * steps
    assert more_blocks < steps
