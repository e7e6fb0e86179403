"""Parameters, children, state dicts, freezing and copies."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import F64, Custom, assert_gradients, assert_same, normal


class Tied(nn.Module):
    def __init__(self):
        self.embed = nn.Embedding(5, 3, **F64)
        self.head = nn.Linear(3, 5, **F64)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.embed(tokens))


class Cube(nn.Module):
    """A layer with its own vjp."""

    def __init__(self):
        self.gain = np.array([1.0, 2.0, 3.0])

    def forward(self, x):
        return self.gain * np.power(x, 3)

    def vjp(self, x):
        gain = self.gain
        return self(x), lambda dy: (3 * gain * x**2 * dy, {"gain": (dy * x**3).sum(0)})


def two_layers():
    return nn.Sequential(nn.Linear(3, 4, **F64), nn.Tanh(), nn.Linear(4, 2, **F64))


def test_children_are_found_in_attributes_lists_tuples_and_dicts():
    layers = [nn.Linear(1, 1, bias=False) for _ in range(4)]
    model = Custom(None, a=layers[0], b=[7, (layers[1],)], c={"k": layers[2]}, _d=layers[3])
    model.loop = Custom(None, owner=model)
    assert list(model.state_dict()) == ["a.weight", "b.1.0.weight", "c.k.weight", "_d.weight"]
    assert "(b.1.0): Linear(1, 1, bias=False)" in repr(model)
    model.b.append(nn.Linear(1, 1, bias=False))
    assert "b.2.weight" in model.state_dict()


def test_float_arrays_are_parameters_unless_private_or_buffers():
    model = Custom(None, gain=np.ones(2), _constant=np.ones(2), indices=np.arange(2))
    model.register_buffer("mean", [1.0, 2.0])
    assert list(model.state_dict()) == ["gain", "mean"]
    assert list(model.parameters()) == ["gain"]
    del model.gain
    assert not hasattr(model, "gain")


def test_parameters_are_read_only_copies():
    layer, weight = nn.Linear(2, 1, bias=False), np.ones((1, 2), np.float32)
    layer.weight = weight
    weight[:] = 5
    assert layer([1.0, 1.0]) == 2
    with pytest.raises(ValueError, match="read-only"):
        layer.state_dict()["weight"][0, 0] = 3
    with pytest.raises(ValueError, match="WRITEABLE"):
        layer.weight.flags.writeable = True


def test_assignment_is_checked_and_nothing_goes_stale():
    layer, x = nn.Linear(2, 1, bias=False), np.ones((1, 2), np.float32)
    layer.weight = [[1, 2]]
    y, backward = layer.vjp(x)
    layer.weight, layer.bias = np.array([[10.0, 20.0]]), [1]
    x[:] = 2
    assert layer.weight.dtype == layer.bias.dtype == np.float32
    assert (y, layer(x)) == (3, 61)
    dx, grads = backward(np.ones((1, 1)))
    assert (dx.tolist(), grads["weight"].tolist()) == ([[1, 2]], [[1, 1]])
    with pytest.raises(ValueError, match=r"weight must have shape \(1, 2\), got \(2, 1\)"):
        layer.weight = np.ones((2, 1))
    with pytest.raises(TypeError, match="weight"):
        layer.weight = None


def test_a_failed_load_lists_every_fault_and_changes_nothing():
    model = two_layers()
    before = model.state_dict()
    state = {"0.weight": np.zeros((4, 3)), "0.bias": np.zeros(5), "2.bias": ["a", "b"], "x": 1}
    with pytest.raises(ValueError, match="unchanged") as caught:
        model.load_state_dict(state)
    for part in ("0.bias must have shape (4,), got (5,)", "2.bias", "keys: 2.weight", "keys: x"):
        assert part in str(caught.value)
    assert all(array is before[name] for name, array in model.state_dict().items())


def test_a_lenient_load_reports_what_it_passed_over():
    model = two_layers()
    result = model.load_state_dict({"2.bias": [1, 2], "x": 0}, strict=False)
    assert result == (["0.weight", "0.bias", "2.weight"], ["x"])
    assert model[2].bias.tolist() == [1, 2]
    with pytest.raises(ValueError, match="too large for float32"):
        nn.Linear(1, 1).load_state_dict({"weight": [[1e300]], "bias": [0]})


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_keep_values_ties_and_frozen_layers(clone):
    model, tokens = nn.Sequential(Tied(), nn.Linear(5, 2, **F64).freeze()), np.array([1, 4])
    expected = model(tokens)
    other = clone(model)
    assert other[0].head.weight is other[0].embed.weight
    assert not other[0].head.weight.flags.writeable
    assert list(other.parameters()) == ["0.embed.weight", "0.head.bias"]
    assert_same(other(tokens), expected)
    other[0].head.bias = np.ones(5)
    assert_same(model(tokens), expected)


def test_tied_weights_sum_their_gradients_and_stay_tied():
    model = Tied()
    assert list(model.state_dict()) == ["embed.weight", "head.weight", "head.bias"]
    assert_gradients(model, np.array([[1, 4, 1]]))
    model.load_state_dict({"head.weight": np.ones((5, 3)), "head.bias": np.ones(5)})
    assert model.head.weight is model.embed.weight
    with pytest.raises(ValueError, match="one shared array"):
        model.load_state_dict(model.state_dict() | {"head.weight": np.zeros((5, 3))})


def test_loading_one_layer_into_another_does_not_tie_them():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].load_state_dict(model[1].state_dict())
    assert len(model.parameters()) == 4


def test_a_shared_layer_sums_its_gradients():
    layer = nn.Linear(3, 3, **F64)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    assert list(model.parameters()) == ["0.weight", "0.bias"]
    assert_gradients(model, normal(2, 3))


def test_frozen_layers_pass_gradients_but_get_none():
    model = two_layers()
    model[2].freeze()
    assert list(model.parameters()) == ["0.weight", "0.bias"]
    assert_gradients(model, normal(5, 3))
    assert model[2].vjp(normal(5, 4))[1](normal(5, 2))[1] == {}
    assert len(model.unfreeze().parameters()) == 4


def test_no_gradient_escapes_through_constants_or_attributes():
    def forward(self, x):
        return self.position(np.arange(2)) + x * (1 + self.gain[None]) - self.position.weight[:2]

    model = Custom(forward, position=nn.Embedding(4, 3, **F64), gain=normal(3), unused=normal(2))
    assert_gradients(model, normal(2, 3))


def test_a_layer_that_the_model_does_not_hold_is_refused():
    stray = nn.Linear(3, 3)
    model = Custom(lambda _, x: stray(x))
    with pytest.raises(ValueError, match=r"Linear\(3, 3\) is not held by the model"):
        model.vjp(normal(2, 3))
    stray.freeze()
    assert model.vjp(normal(2, 3))[0].shape == (2, 3)


def test_a_module_with_its_own_vjp_joins_a_model():
    assert_gradients(nn.Sequential(nn.Linear(3, 3, **F64), Cube(), Cube().freeze()), normal(4, 3))
    model, x = nn.Sequential(Cube()), np.ones((1, 3))
    backward = model.vjp(x)[1]
    x[:] = 0
    assert backward(np.ones((1, 3)))[0].tolist() == [[3, 6, 9]]


def test_an_own_vjp_that_leaves_out_a_gradient_is_named():
    class Forgetful(Cube):
        def vjp(self, x):
            return self(x), lambda dy: (dy, {})

    y, backward = nn.Sequential(Forgetful()).vjp(normal(2, 3))
    with pytest.raises(ValueError, match=r"Forgetful\(\) must give grads\['gain'\]"):
        backward(y)


def test_a_subclass_of_a_layer_is_differentiated_as_written():
    class Chomped(nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)[..., :-2]

    layer, x = Chomped(2, 2, 3, padding=2, **F64), normal(2, 2, 6)
    model = nn.Sequential(layer, nn.Tanh())
    assert_same(model(x), np.tanh(2 * nn.Conv1d(2, 2, 3, padding="causal", **F64)(x)))
    assert_gradients(layer, x)
    assert_gradients(model, x)


def test_several_inputs_and_outputs():
    model = Custom(lambda _, a, pair, tokens: (a * pair[0], {"sum": a + pair[1]}))
    a, b, c = (normal(3, seed=seed) for seed in range(3))
    (product, named), backward = model.vjp(a, (b, c), np.arange(3))
    assert not product.flags.writeable
    assert_same(named["sum"], a + c)
    (da, (db, dc), dtokens), _ = backward(np.ones(3), {"sum": np.ones(3)})
    assert_same([da, db, dc], [b + 1, a, np.ones(3)])
    assert dtokens is None
    assert_same(backward(np.ones(3))[0][1][1], np.zeros(3))
    with pytest.raises(ValueError, match=r"dy must have shape \(3,\), got \(1,\)"):
        backward(np.ones(1))


def test_an_output_that_is_the_input_does_not_change_with_it():
    x = np.ones((2, 3))
    y, _ = nn.Flatten().vjp(x)
    x[:] = 0
    assert y.all()
    assert x.flags.writeable


def test_a_finished_pass_frees_its_arrays_without_the_garbage_collector():
    model = two_layers()
    gc.disable()
    try:
        y, backward = model.vjp(normal(2, 3))
        backward(y)
        references = [weakref.ref(y), weakref.ref(model[0].weight)]
        del y, backward, model
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_threads_can_infer_and_differentiate_one_model_at_once():
    model, x = two_layers(), normal(50, 3)
    expected, dx = model(x), model.vjp(x)[1](np.ones((50, 2)))[0]

    def work(index):
        return model(x) if index % 2 else model.vjp(x)[1](np.ones((50, 2)))[0]

    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(work, range(200))):
            assert_same(result, expected if index % 2 else dx)


def test_gradients_share_no_memory():
    model, dy = Custom(lambda self, x: x + self.a + self.b, a=np.ones(2), b=np.ones(2)), np.ones(2)
    grads = model.vjp(np.ones(2))[1](dy)[1]
    grads["a"] *= 0
    assert grads["b"].all()
    assert dy.all()


def test_a_counter_loads_from_whole_floats():
    layer = nn.BatchNorm1d(2)
    layer.load_state_dict({"num_batches_tracked": [3.0]}, strict=False)
    assert layer.num_batches_tracked == 3
    with pytest.raises(ValueError, match="whole numbers"):
        layer.load_state_dict({"num_batches_tracked": 0.5}, strict=False)


def test_forward_may_come_from_a_mixin_but_call_cannot_be_replaced():
    class Doubling:
        def forward(self, x):
            return 2 * super().forward(x)

    class Doubled(Doubling, nn.ReLU):
        pass

    assert nn.Sequential(Doubled()).vjp([1.0])[1]([1.0])[0] == 2
    with pytest.raises(TypeError, match="must define forward"):
        type("Called", (nn.Module,), {"__call__": lambda self, x: x})


def test_a_vjp_does_not_pass_to_another_forward():
    class Shifted(Cube):
        def forward(self, x):
            return super().forward(x) + x

    class Derived(Shifted):
        vjp = nn.Module.vjp

    for model in (Shifted(), nn.Sequential(type("Child", (Shifted,), {})())):
        with pytest.raises(TypeError, match="written for another"):
            model.vjp(normal(2, 3))
    assert_gradients(nn.Sequential(Derived()), normal(2, 3))
