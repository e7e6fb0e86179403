"""Every expression, function and layer of the other tables, compiled."""

import re

import numpy as np
import pytest

from cfund import nn
from tests.compile.support import assert_close, assert_infers_alike, assert_trains_alike, kernels
from tests.nn.functional import test_functional
from tests.nn.layers import test_composed
from tests.nn.model_support import Custom, normal
from tests.ops import table, test_table


def function_of(text, scope, arguments):
    """Return a function whose code, unlike that of `eval`, shows what it reads."""
    names = set(re.findall(r"\w+", text))
    return eval(f"lambda {arguments}: {text}", {name: scope[name] for name in names & scope.keys()})


def expression(text, axis, dtype):
    names = sorted(table.NAMES.keys() & set(re.findall(r"\w+", text)))
    code = (
        re.sub(rf"(?<![\w.\"'])({'|'.join(names)})\b(?![\"'=])", r"self.\1", text)
        if names
        else text
    )
    function = function_of(code, test_table.SCOPE | {"a": axis}, "self, x")
    return Custom(function, **{name: table.NAMES[name](dtype) for name in names})


def channels_last(x):
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if x.ndim > 2 else x


# These look at the values of their data, or write through a reshaped array.
EAGER = re.compile(
    r"\[(:, )?[xmv] >|\[np\.(nonzero|where|searchsorted|digitize)|allclose|y: y\.reshape"
)


@pytest.mark.parametrize(("text", "axis", "group"), test_table.CASES)
def test_an_expression(text, axis, group):
    for x in (test_table.X, channels_last(test_table.X.astype(np.float32))):
        model = expression(text, axis, x.dtype)
        if EAGER.search(text):
            assert_close(nn.compile(model)(x), model(x))
            continue
        if not isinstance(model(x), float):
            assert_infers_alike(model, x)
        if "doubler" not in text:
            assert_trains_alike(model, x)


@pytest.mark.parametrize("call", test_functional.CALLS)
def test_a_function(call):
    floats, scope = test_functional.floats_of(call), vars(test_functional.F)
    function = function_of(call, scope | test_functional.CONSTANTS, ", ".join(["self", *floats]))
    assert_trains_alike(Custom(function), *floats.values())


def test_integer_logits_give_a_loss_in_floats():
    model = Custom(lambda _, x, labels: nn.functional.cross_entropy(x, labels, reduction="none"))
    assert_infers_alike(model, np.array([[1, 3], [2, 0]]), np.array([0, 1]))


@pytest.mark.parametrize("padding", [None, 0, -2])
@pytest.mark.parametrize("dtype", [np.intp, np.uint8])
def test_an_embedding_s_gradient_has_a_kernel(padding, dtype):
    def forward(self, tokens):
        return self.table(tokens) * self.table(np.arange(4))

    model = Custom(forward, table=nn.Embedding(5, 19, padding_idx=padding))
    tokens = np.array([[3, 0, 3, 1], [4, 3, 0, 0]], dtype)
    fast = assert_trains_alike(model, tokens)
    assert kernels(fast, tokens, training=True).count("look up backward") == 2


@test_composed.each_layer
def test_a_layer_refuses_what_it_does_eagerly(name, arguments, shape):
    layer, x = test_composed.build(name, arguments), normal(*shape)
    fast = nn.compile(layer)
    for odd in (x.astype(int), x > 0, x[0], x[None], x[..., :1]):
        try:
            expected = layer(odd)
        except (TypeError, ValueError) as error:
            with pytest.raises(type(error), match=re.escape(str(error))):
                fast(odd)
        else:
            assert_close(fast(odd), expected)


@test_composed.each_layer
def test_a_layer(name, arguments, shape):
    layer = test_composed.build(name, arguments)
    for x in (normal(*shape), channels_last(normal(*shape))):
        assert_infers_alike(layer, x)
        # An InstanceNorm checks the statistics that it tracks, so it does that eagerly.
        assert_trains_alike(layer, x, training=arguments != test_composed.TRACKED)
