"""Whatever it is given, a convolution or a layer gives a result or raises cfund's own error."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfund import nn
from tests import odd_inputs
from tests.nn.odd_calls import FUNCTIONS, LAYERS, arguments_of, ones, use
from tests.odd_inputs import answers_or_explains

SHAPES = [(), (0,), (4,), (2, 4), (0, 2, 4), (2, 0, 4), (2, 2, 0), (1, 1, 1), (2, 2, 0, 4)]
SHAPES += [(2,) * ndim for ndim in range(3, 8)]
DTYPES = ["?", "u1", "i8", "f2", ">f4", "f8", "g", "c8", "U1", "O", "M8[D]"]
ODD_VALUES = [
    *odd_inputs.ODD_VALUES,
    *(3, -3, 9, 10**400, 1e30, "same", "causal", "reflect", "circular", "f2", np.float64),
    *((1, 2), (0, 3), (None, 2), [(1, 2)], [(3, 0), (0, 3)], (1, 1, 1, 1), [[1.0], [1.0, 2.0]]),
]
ODD_ARRAYS = [*ODD_VALUES, *(ones(*shape) for shape in SHAPES), np.ma.ones((2, 2, 4))]

each_layer = pytest.mark.parametrize(
    ("kind", "good", "x"), LAYERS, ids=[kind.__name__ for kind, _, _ in LAYERS]
)


@pytest.mark.parametrize(("function", "good"), FUNCTIONS, ids=[f.__name__ for f, _ in FUNCTIONS])
def test_each_odd_value_in_each_argument_of_a_function(function, good):
    for argument in arguments_of(function):
        retyped = [np.ones(np.shape(good.get(argument)), dtype) for dtype in DTYPES]
        for value in ODD_ARRAYS + retyped:
            answers_or_explains(function, **good | {argument: value})


@each_layer
def test_each_odd_value_in_each_option_of_a_layer(kind, good, x):
    for argument in arguments_of(kind):
        for value in ODD_VALUES:
            answers_or_explains(lambda **o: use(kind(**o), x), **good | {argument: value})


@each_layer
def test_each_odd_array_given_to_a_layer(kind, good, x):
    layer = kind(**good)
    backward = layer.vjp(x)[1]
    for value in ODD_ARRAYS + [x.astype(int).astype(dtype) for dtype in DTYPES]:
        answers_or_explains(use, layer=layer, x=value)
        answers_or_explains(use, layer=layer, x=x, lengths=value)
        answers_or_explains(backward, dy=value)
        answers_or_explains(lambda x: nn.Stream(layer)(x), x=value)


def test_each_odd_value_given_to_a_model():
    model, x = nn.Sequential(nn.Conv1d(2, 2, 2, padding="causal"), nn.Dropout()), ones(2, 2, 4)
    calls = [
        *(nn.Sequential, nn.Stream, model.load_state_dict, nn.Stream(model)),
        lambda value: nn.Sequential().append(value),
        lambda value: nn.chain(x, value),
        lambda value: nn.Module().register_buffer("b", value),
        lambda value: nn.Module().register_buffer(value, x),
        lambda value: model.load_state_dict({"0.bias": value}, strict=False),
        lambda value: model.load_state_dict({}, strict=value),
        lambda value: setattr(nn.Linear(2, 2), "bias", value),
        *(
            lambda value, option=option: model.vjp(x, **{option: value})[0]
            for option in ("training", "rng", "truncate")
        ),
    ]
    for call in calls:
        for value in ODD_ARRAYS:
            answers_or_explains(lambda value, call=call: call(value), value=value)


@settings(max_examples=300)
@given(st.data())
def test_small_odd_options_and_shapes_together(data):
    kind, good, x = data.draw(st.sampled_from([c for c in LAYERS if "kernel_size" in c[1]]))
    choices = dict.fromkeys(("kernel_size", "stride", "dilation"), st.integers(1, 6)) | {
        "padding": st.sampled_from([0, 1, 2, 7, "same", "causal"]),
        "padding_mode": st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
        "output_padding": st.integers(0, 2),
        "ceil_mode": st.booleans(),
    }
    known = {name: choices[name] for name in arguments_of(kind) if name in choices}
    options = data.draw(st.fixed_dictionaries({}, optional=known))
    batch, *sizes = data.draw(st.tuples(*[st.integers(0, 5)] * (x.ndim - 1)))
    lengths = st.lists(st.integers(0, sizes[0]), min_size=batch, max_size=batch)
    padded = {"lengths": data.draw(st.none() | lengths)} if x.ndim == 3 else {}
    x = ones(batch, 2, *sizes)
    answers_or_explains(lambda **o: use(kind(**o), x, **padded), **good | options)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")
def test_huge_sizes_raise_at_once_under_a_memory_cap():
    command = [sys.executable, "-m", "tests.nn.huge_sizes"]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout[-200:]
