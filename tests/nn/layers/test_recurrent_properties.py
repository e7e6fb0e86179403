"""Whatever it is given, each recurrent name gives a result or raises cfund's own error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfund import nn
from tests.nn.odd_calls import RECURRENT, SEQUENCE_FUNCTIONS, arguments_of, ones, use_recurrent
from tests.nn.test_properties import DTYPES, ODD_ARRAYS, ODD_VALUES
from tests.odd_inputs import answers_or_explains

each_kind = pytest.mark.parametrize(("kind", "good", "x"), RECURRENT, ids=["RNN", "LSTM", "GRU"])


def spoiled(*arrays):
    """Odd values, and `arrays` in every dtype and with extreme contents, alone and in pairs."""
    values = [*ODD_ARRAYS, *(a.astype(int).astype(dtype) for a in arrays for dtype in DTYPES)]
    values += [np.full_like(a, fill, "f") for a in arrays for fill in (np.nan, np.inf, 1e38)]
    return values + [(value, value) for value in values]


@each_kind
def test_each_odd_value_in_each_option(kind, good, x):
    for argument in arguments_of(kind):
        for value in ODD_VALUES:
            answers_or_explains(lambda **o: use_recurrent(kind(**o), x), **good | {argument: value})


@each_kind
@pytest.mark.parametrize("output", ["sequence", "last"])
def test_each_odd_value_in_each_argument_of_each_pass(kind, good, x, output):
    layer = kind(**good, output=output)
    options = {"return_cells": kind is nn.LSTM}
    (y, *_), backward = layer.vjp(x, **options)
    for value in spoiled(x, y, ones(2, 2, 3)):
        for argument in ("x", "state", "lengths", "return_cells", "truncate", "training", "rng"):
            answers_or_explains(layer, **{"x": x, argument: value})
            answers_or_explains(lambda **o: layer.vjp(**o)[0], **{"x": x, argument: value})
        for argument in ("dy", "dstate", "dcells"):
            answers_or_explains(backward, **{argument: value})
        answers_or_explains(nn.Stream(layer), chunk=value)


@pytest.mark.parametrize(
    ("function", "good"), SEQUENCE_FUNCTIONS, ids=[f.__name__ for f, _ in SEQUENCE_FUNCTIONS]
)
def test_each_odd_value_in_each_argument_of_a_function(function, good):
    arrays = [value for value in good.values() if isinstance(value, np.ndarray)]
    models = [nn.Sequential(), nn.ReLU(), nn.Flatten(), nn.GRU(1, 1, batch_first=True)]
    for argument in arguments_of(function):
        for value in spoiled(*arrays) + models:
            answers_or_explains(function, **good | {argument: value})


@settings(max_examples=200)
@given(st.data())
def test_small_odd_options_and_shapes_together(data):
    kind, good, _ = data.draw(st.sampled_from(RECURRENT))
    choices = dict.fromkeys(("bias", "batch_first", "bidirectional"), st.booleans()) | {
        "hidden_size": st.integers(1, 2),
        "dropout": st.sampled_from([0, 0.5, 1]),
        "output": st.sampled_from(["sequence", "last"]),
        "dtype": st.sampled_from(["f", "d"]),
    }
    layer = kind(**good | data.draw(st.fixed_dictionaries({}, optional=choices)))
    x = ones(*data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=2)), 4)
    lengths = data.draw(st.none() | st.lists(st.integers(0, 3), max_size=3))
    answers_or_explains(use_recurrent, layer=layer, x=x, lengths=lengths)
    answers_or_explains(nn.gradient_flow, layer=layer, x=x, lengths=lengths)
    answers_or_explains(nn.Sequential(layer, nn.Tanh()), x=x, lengths=lengths)
