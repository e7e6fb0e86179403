"""A loaded model as a module: calls, weights, cuts, and data that steers the graph."""

import copy
import pickle

import numpy as np
import pytest

import cfund.onnx
from cfund import nn
from tests.compile.support import kernels
from tests.onnx.support import assert_agree, graph_of, model_of, node, normal, onnx, reference
from tests.support import as_bfloat16, needs_bfloat16

X = normal(3, 2, 6, 6)
WEIGHTS = {
    "conv.weight": normal(4, 2, 3, 3),
    "scale": normal(4),
    "shift": normal(4, seed=1),
    "mean": normal(4, seed=2),
    "variance": 1 + normal(4) ** 2,
    "head/kernel:0": normal(4, 5),
    "head/bias:0": normal(5),
}
CONSTANTS = {"three": np.float32(3), "six": np.float32([6]), "zero": np.float32(0)}
NODES = [
    node("Conv", ["x", "conv.weight"], ["sums"], pads=[1, 1, 1, 1]),
    node("BatchNormalization", ["sums", "scale", "shift", "mean", "variance"], ["normed"]),
    node("Add", ["normed", "three"], ["shifted"]),
    node("Clip", ["shifted", "zero", "top"], ["ramp"]),
    node("Constant", [], ["top"], value_float=6.0),  # Out of order, as some exporters leave it.
    node("Mul", ["normed", "ramp"], ["gated"]),
    node("Div", ["gated", "six"], ["active"]),
    node("GlobalAveragePool", ["active"], ["pooled"]),
    node("Flatten", ["pooled"], ["features"]),
    node("MatMul", ["features", "head/kernel:0"], ["product"]),
    node("Add", ["product", "head/bias:0"], ["y"]),
]


def classifier(outputs=("y",)):
    return model_of(NODES, {"x": X}, WEIGHTS | CONSTANTS, outputs, free=(0, 2, 3))


@pytest.fixture
def model():
    return cfund.onnx.load(classifier())


def test_a_path_bytes_and_a_message_give_one_model(tmp_path):
    onnx.save(classifier(), path := tmp_path / "módel.onnx")
    for source in (path, str(path), path.read_bytes(), classifier()):
        assert_agree(cfund.onnx.load(source)(X), reference(path, {"x": X}))


def test_it_runs_from_a_plan_at_any_free_size(model):
    for x in (X, normal(1, 2, 9, 4)):
        assert_agree(model(x), reference(classifier(), {"x": x}))
        assert_agree(model.forward(x), reference(classifier(), {"x": x}))
    assert kernels(model, X) == ["conv", "map", "map", "conv"]
    assert model.profile(X).steps[0].layer == "active"


def test_it_describes_itself():
    onnx.helper.set_model_props(proto := classifier(), {"classes": "a b c d e"})
    model = cfund.onnx.load(proto)
    assert repr(model) == "Model(x: float32 (x0, 2, x2, x3) -> y)"
    assert model.metadata == {"classes": "a b c d e"}
    assert model.tensor_names[:2] == ("sums", "normed")
    summary = nn.summary(model, X)
    assert summary.rows[0] == ("sums", "Conv", (3, 4, 6, 6), 72)
    assert (len(summary.rows), summary.parameters) == (10, 72 + 8 + 25)
    assert nn.summary(model).parameters == summary.parameters


def test_inputs_come_in_order_by_name_or_together():
    feed = {"input.1": normal(2, 3), "lengths": normal(2, 3, seed=1)}
    a, b = feed.values()
    nodes = [node("Sub", list(feed), ["y"]), node("Identity", ["lengths"], ["same"])]
    model = cfund.onnx.load(model_of(nodes, feed, outputs=["y", "same"]))
    for y, same in (model(a, b), model(feed), model((a, b)), model(a.tolist(), b.astype(float))):
        assert_agree([y, same], [a - b, b])
        assert not np.shares_memory(same, b)
    for y, _ in (model(a, lengths=b), model.vjp(a, lengths=b)[0], model.cut()(a, lengths=b)):
        assert_agree(y, [a - b])
    for args in ((), (a,), (a, b, a)):
        with pytest.raises(TypeError, match=r"takes the inputs \['input.1', 'lengths'\]"):
            model(*args)


def test_an_input_must_fit_the_file(model):
    assert_agree(model(x=X.astype(float)), [model(X)])
    for x in (X[0], X[:, :1]):
        with pytest.raises(ValueError, match=r"takes x: float32 \(x0, 2, x2, x3\), but got shape"):
            model(x)
    tokens = np.arange(20, dtype=np.int32)
    negated = cfund.onnx.load(model_of([node("Neg", ["x"], ["y"])], {"x": tokens}))
    assert_agree(negated(tokens.astype(np.int64)), [-tokens])
    for x in (tokens + 0.5, tokens + np.int64(2**40)):
        with pytest.raises(TypeError, match="cannot hold"):
            negated(x)


def test_an_error_names_its_node():
    model = cfund.onnx.load(
        model_of([node("Gather", ["t", "x"], ["y"])], {"x": np.array([1])}, {"t": X})
    )
    with pytest.raises(ValueError, match="the Gather that makes 'y'"):
        model(np.array([7]))


def test_weights_train_and_the_numbers_of_a_formula_do_not(model):
    assert list(model.state_dict()) == list(WEIGHTS)
    assert model.state_dict().keys() - model.parameters().keys() == {"mean", "variance"}
    labels = np.array([0, 3, 1])
    history = nn.fit(
        model, X, labels, loss=nn.cross_entropy, optimizer=nn.Adam(model, 0.1), epochs=40
    )
    assert model(X).argmax(1).tolist() == labels.tolist(), history
    assert np.array_equal(model.state_dict()["mean"], WEIGHTS["mean"])
    trained = model_of(NODES, {"x": X}, model.state_dict() | CONSTANTS)
    assert_agree(model(X), reference(trained, {"x": X}))


@pytest.mark.parametrize(
    ("name", "value", "operator", "trains"),
    [
        ("bias", normal(6), "Add", True),
        ("block_0.w_0", np.float32([0.7]), "Mul", True),
        ("2.reconstruction.gain", np.float32([0.7]), "Mul", True),
        ("head.log_std", normal(6), "Add", True),
        ("norm.running_var", normal(6), "Mul", False),
        ("helper.constant.5", np.float32([0.7]), "Mul", False),
        ("epsilon", np.float32(1e-5), "Add", False),
        ("slope", np.float32([0.2]), "PRelu", True),
        ("mask", np.float32([0, 0, 0, 0, 0, -np.inf]), "Add", False),
        ("deviation", normal(6), "Div", False),
        ("resize.scales", np.float32([1, 1, 2, 2]), "Resize", False),
    ],
)
def test_what_counts_as_a_weight(name, value, operator, trains):
    inputs = ["x", *[""] * (operator == "Resize"), name]
    model = cfund.onnx.load(model_of([node(operator, inputs, ["y"])], {"x": X}, {name: value}))
    assert list(model.parameters()) == [name] * trains
    y, backward = model.vjp(X)
    assert list(backward(np.ones_like(y))[1]) == [name] * trains


def test_a_weight_may_lie_in_a_constant_node_behind_a_reshape():
    nodes = [
        node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(normal(2))),
        node("Constant", [], ["shape"], value_ints=[2, 1, 1]),
        node("Reshape", ["w", "shape"], ["by_channel"]),
        node("Mul", ["x", "by_channel"], ["y"]),
    ]
    y, backward = cfund.onnx.load(model_of(nodes, {"x": X})).vjp(X)
    assert_agree(backward(np.ones_like(y))[1]["w"], [X.sum((0, 2, 3))])


def test_freezing_by_name(model):
    assert list(model.freeze("conv.*", "s*").parameters()) == ["head/kernel:0", "head/bias:0"]
    y, backward = model.vjp(X)
    assert list(backward(y)[1]) == ["head/kernel:0", "head/bias:0"]
    assert nn.summary(model, X)[1:3] == (72 + 8 + 25, 25)
    assert not model.freeze().parameters()
    assert list(model.unfreeze("scale").parameters()) == ["scale"]
    assert len(model.unfreeze().parameters()) == 5
    with pytest.raises(ValueError, match=r"no parameter matches 'conv.weigth'.*'conv.weight'"):
        model.freeze("conv.weigth")


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_weights_go_through_files(model, tmp_path, suffix):
    other = cfund.onnx.load(classifier())
    model.load_state_dict({name: 2 * x for name, x in model.state_dict().items()})
    nn.save(model, path := tmp_path / f"weights.{suffix}")
    assert not np.allclose(other(X), model(X))
    nn.load(other, path)
    assert np.array_equal(other(X), model(X))


def test_copies_are_models_of_their_own(model):
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(other(X), model(X))
        other.load_state_dict({"scale": np.zeros(4)}, strict=False)
        assert not np.allclose(other(X), model(X))


def test_a_cut_takes_a_new_head(model):
    body, rest = model.cut("features"), model.cut(inputs="features")
    assert_agree(body(X), reference(classifier(["features"]), {"x": X}))
    assert_agree(rest(body(X)), [model(X)])
    assert_agree(cfund.onnx.load(classifier(), outputs="features")(X), [body(X)])
    assert list(rest.parameters()) == ["head/kernel:0", "head/bias:0"]

    before, tuned = model(X), nn.Sequential(body, nn.Linear(4, 2, rng=0))
    nn.fit(tuned, X, [0, 1, 0], loss=nn.cross_entropy, optimizer=nn.Adam(tuned, 0.1), epochs=30)
    assert tuned(X).argmax(1).tolist() == [0, 1, 0]
    assert not np.array_equal(body.state_dict()["conv.weight"], WEIGHTS["conv.weight"])
    assert np.array_equal(model(X), before)
    with pytest.raises(ValueError, match=r"no tensor 'feature'; the nearest are \['features'"):
        model.cut("feature")


def test_each_value_of_a_scalar_gets_the_plan_of_its_branch():
    def branch(operator, weight):  # Both use the same names.
        return graph_of([node(operator, ["x", "w"], ["z"])], (), ["z"], {"w": weight})

    branches = {"then_branch": branch("Add", normal(6)), "else_branch": branch("Mul", X[0])}
    nodes = [
        node("Equal", ["rate", "usual"], ["is_usual"]),
        node("If", ["is_usual"], ["y"], **branches),
    ]
    proto = model_of(nodes, {"x": X, "rate": np.array(16000)}, {"usual": np.array(16000)})
    model = cfund.onnx.load(proto)
    for rate in map(np.array, [16000] * 10 + [8000] * 10 + [16000, 8000]):
        assert_agree(model(X, rate), reference(proto, {"x": X, "rate": rate}))
    assert kernels(model, X, rate) == ["map"]
    y, backward = model.vjp(X, rate)
    assert sorted(map(np.count_nonzero, backward(y)[1].values())) == [0, X[0].size]


def test_a_size_that_data_decides_gets_a_plan():
    nodes = [
        node("ArgMax", ["x"], ["places"], axis=3),
        node("ReduceMin", ["places"], ["first"], keepdims=0),
        node("Add", ["first", "one"], ["end"]),
        node("Slice", ["x", "one", "end", "last"], ["part"]),
        node("Tanh", ["part"], ["y"]),
    ]
    proto = model_of(nodes, {"x": X}, {"one": np.array([1]), "last": np.array([3])}, ["y", "x"])
    model = cfund.onnx.load(proto)
    for peak in (2, 4, 2, 0):
        x = X + 20 * (np.arange(6) == peak).astype(np.float32)
        assert_agree(model(x), reference(proto, {"x": x}))
    assert kernels(model._cfund.plan["float32"][1], X, np.array([4])) == ["map"]


def test_what_data_does_not_steer_is_still_compiled():
    nodes = [
        *NODES,
        node("Greater", ["y", "zero"], ["is_found"]),
        node("NonZero", ["is_found"], ["places"]),
        node("Transpose", ["places"], ["rows"]),
        node("GatherND", ["y", "rows"], ["found"]),
    ]
    proto = model_of(nodes, {"x": X}, WEIGHTS | CONSTANTS, ["found", "features"])
    model = cfund.onnx.load(proto)
    for x in (X, 5 - X, X[:1]):
        assert_agree(model(x), reference(proto, {"x": x}))
    assert kernels(model._cfund.plan["float32"][0], X)[0] == "conv"
    model.load_state_dict({"head/bias:0": np.full(5, -1e3)}, strict=False)
    assert model(X)[0].shape == (0,)


@needs_bfloat16
@pytest.mark.parametrize("is_steered", [False, True])
def test_its_cuts_and_stages_keep_its_precision(is_steered):
    x, w = normal(64, 128), normal(128, 128, seed=1)
    nodes = [node("MatMul", ["x", "w"], ["y"]), node("NonZero", ["y"], ["places"])]
    nodes.append(node("Transpose", ["places"], ["rows"]))
    nodes.append(node("GatherND", ["y", "rows"], ["found"]))
    model = cfund.onnx.load(model_of(nodes, {"x": x}, {"w": w}, ["found" if is_steered else "y"]))
    quick = nn.compile(model, "bfloat16")
    for each in (quick, quick.cut(), copy.deepcopy(quick)):
        assert_agree(each(x).ravel(), [(as_bfloat16(x) @ as_bfloat16(w)).astype(x.dtype).ravel()])
        assert_agree(model(x).ravel(), [(x @ w).ravel()])


@pytest.mark.parametrize("kind", ["Expand", "Tile"])
def test_a_learnt_first_state_leaves_the_batch_free_when_saved(kind, tmp_path):
    nodes = [
        node("Shape", ["x"], ["batch"], end=1),
        node("Concat", ["batch", "ones"], ["counts"], axis=0),
        node(kind, ["first", "counts"], ["state"]),
        node("Concat", ["state", "x"], ["y"], axis=1),
    ]
    proto = model_of(nodes, {"x": X}, {"first": X[:1], "ones": np.ones(3, np.int64)})
    cfund.onnx.save(cfund.onnx.load(proto), path := tmp_path / "out.onnx", X)
    assert_agree(reference(path, {"x": X[:2]}), reference(proto, {"x": X[:2]}))
