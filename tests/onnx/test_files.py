"""What `load` refuses, and external data."""

import contextlib
import itertools

import numpy as np
import pytest

import cfund.onnx
from tests.onnx.support import assert_agree, graph_of, info, model_of, node, normal, onnx, reference
from tests.onnx.test_load import X, classifier


def test_one_error_lists_all_that_is_not_supported():
    inner = graph_of([node("Det", ["x"], ["z"])], (), ["z"])
    nodes = [
        node("DeformConv", ["x", "x", "x"], ["a"]),
        node("DeformConv", ["a", "x", "x"], ["b"]),
        node("Relu", ["b"], ["c"], steepness=2.0),
        node("Pad", ["c", "half"], ["d"], mode="mirror"),
        node("Cast", ["d"], ["e"], to=onnx.TensorProto.STRING),
        node("Neg", ["e"], ["f", "places"]),
        node("LSTM", ["f", "x", "x"], ["g"], activations=["Sigmoid", "Tanh", "Affine"]),
        node("FusedConv", ["g"], ["h"], domain="com.microsoft"),
        node("Concat", ["h"], ["i"]),
        node("If", ["i"], ["y"], then_branch=inner, else_branch=inner),
    ]
    proto = model_of(nodes, {"x": X}, {"half": np.float16([1])})
    with pytest.raises(NotImplementedError) as caught:
        cfund.onnx.load(proto)
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "the operator DeformConv in opset 18 (2 times)",
        "Relu with the attribute steepness",
        "Pad with mode='mirror'",
        "Cast with the dtype string",
        "Neg with 2 outputs",
        "LSTM with activations='Affine'",
        "the operator com.microsoft.FusedConv",
        "Concat with these arguments (missing a required argument: 'axis')",
        "the operator Det in opset 18 (2 times)",
        "the dtype float16",
    ]


@pytest.mark.parametrize(
    ("kind", "inputs", "attributes", "fault"),
    [
        ("Conv", ["x"], {"kernel_shape": [1] * 4}, r"kernel_shape=\[1, 1, 1, 1\]"),
        ("Conv", ["x"], {"pads": [-1, 0, 0, 0]}, "pads="),
        ("Conv", ["x"], {"group": 0}, "group=0"),
        ("MaxPool", [], {"kernel_shape": [2, 2], "strides": [0, 1]}, "strides="),
        ("ConvTranspose", ["x"], {"output_padding": [1, 1]}, "output_padding"),
        (
            "AveragePool",
            [],
            dict.fromkeys(["kernel_shape", "dilations", "strides"], (2, 2))
            | {"ceil_mode": 1, "count_include_pad": 1},
            "dilations, ceil_mode",
        ),
        ("Dropout", ["", "yes"], {}, "training_mode"),
        ("RandomNormalLike", [], {"dtype": onnx.TensorProto.INT64}, "the dtype int64"),
        ("GRU", ["x", "x"], {"activations": ["Relu"]}, "fewer than 2"),
    ],
)
def test_a_setting_that_no_input_could_suit_is_refused_at_load(kind, inputs, attributes, fault):
    nodes = [node(kind, ["x", *inputs], ["y"], **attributes)]
    proto = model_of(nodes, {"x": X}, {"yes": True}, opset=19)
    with pytest.raises(NotImplementedError, match=f"{kind} with {fault}"):
        cfund.onnx.load(proto)


def test_what_the_outputs_do_not_need_may_be_anything():
    proto = model_of([node("Relu", ["x"], ["a"]), node("Det", ["a"], ["y"])], {"x": X})
    assert_agree(cfund.onnx.load(proto, outputs="a")(X), [np.maximum(X, 0)])


@pytest.mark.parametrize("opset", [6, 99])
def test_an_operator_of_an_unknown_age_is_refused(opset):
    with pytest.raises(NotImplementedError, match=f"Add in opset {opset}"):
        cfund.onnx.load(model_of([node("Add", ["x", "x"], ["y"])], {"x": X}, opset=opset))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["nothing"], ["y"])], "'nothing', which nothing defines"),
        ([node("Relu", ["x"], ["y"]), node("Neg", ["x"], ["y"])], "defined twice"),
        ([node("Relu", ["y"], ["a"]), node("Neg", ["a"], ["y"])], "computed from itself"),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused(nodes, message):
    with pytest.raises(ValueError, match=message):
        cfund.onnx.load(model_of(nodes, {"x": X}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "no ONNX model"),
        (b"<!DOCTYPE html><html>Sign in", "no ONNX"),
        (b"PK\x03\x04" + bytes(50), "no ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (classifier().SerializeToString()[:300], "cut short"),
    ],
    ids=["empty", "a web page", "a zip file", "a pointer", "cut short"],
)
def test_a_file_of_another_kind_is_refused_by_name(tmp_path, data, message):
    (path := tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ValueError, match=f"cannot load .*model.onnx: .*{message}"):
        cfund.onnx.load(path)


def test_paths_that_hold_no_model(tmp_path):
    with pytest.raises(FileNotFoundError):
        cfund.onnx.load(tmp_path / "missing.onnx")
    with pytest.raises(ValueError, match="no regular file"):
        cfund.onnx.load(tmp_path)
    with pytest.raises(TypeError, match="a path, bytes or a ModelProto"):
        cfund.onnx.load(3)
    with (path := tmp_path / "large.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="limit of 2 GB"):
        cfund.onnx.load(path)


@pytest.mark.parametrize("dims", [[2**40, 2**40], [5, 2, 3, 3], [-4, 2, 3, 3]])
def test_a_tensor_must_hold_what_it_claims(dims):
    proto = classifier()
    proto.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match=r"claim|'conv\.weight' cannot be read"):
        cfund.onnx.load(proto)


def test_damage_gives_a_clear_error_or_a_model():
    data, rng = np.frombuffer(classifier().SerializeToString(), np.uint8), np.random.default_rng(0)
    refused = 0
    for _ in range(1000):
        damaged = data.copy()
        damaged[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            model = cfund.onnx.load(damaged.tobytes())
        except (ValueError, NotImplementedError):
            refused += 1
        else:
            with contextlib.suppress(ValueError, TypeError):
                model(X)
    assert 300 < refused < 1000


def with_functions(depth, calls):
    """Return a model whose every function calls the one before it."""
    proto = model_of([node(f"f{depth}", ["x"], ["y"], domain="own")], {"x": X})
    proto.opset_import.append(onnx.helper.make_opsetid("own", 1))
    for i in range(depth + 1):
        names = ["a", *[f"t{k}" for k in range(calls if i else 1)]]
        kind = {"op_type": f"f{i - 1}", "domain": "own"} if i else {"op_type": "Sin"}
        nodes = [node(inputs=[a], outputs=[b], **kind) for a, b in itertools.pairwise(names)]
        proto.functions.append(
            onnx.helper.make_function("own", f"f{i}", ["a"], names[-1:], nodes, proto.opset_import)
        )
    return proto


def test_functions_are_spelt_out_within_a_limit():
    assert_agree(
        cfund.onnx.load(with_functions(2, 2))(X), reference(with_functions(2, 2), {"x": X})
    )
    with pytest.raises(ValueError, match="over 1,000,000 nodes"):
        cfund.onnx.load(with_functions(40, 2))
    with pytest.raises(ValueError, match="over 100 deep"):
        cfund.onnx.load(with_functions(1200, 1))


HUGE = {"sizes": np.full(4, 400), "pads": np.full(8, 200), "many": np.array(2**33), "one": 1}
BODY = graph_of([node("Neg", ["z"], ["next"])], map(info, ["i", "on", "z"]), ["on", "next"])


@pytest.mark.parametrize(
    "claim",
    [
        node("ConstantOfShape", ["sizes"], ["y"]),
        node("Expand", ["one", "sizes"], ["y"]),
        node("Tile", ["x", "sizes"], ["y"]),
        node("Pad", ["x", "pads"], ["y"]),
        node("Resize", ["x", "", "", "sizes"], ["y"]),
        node("Conv", ["x", "x"], ["y"], pads=[10**5] * 4),
        node("ConvTranspose", ["x", "x"], ["y"], strides=[10**5] * 2),
        node("Range", ["one", "many", "one"], ["y"]),
        node("Loop", ["many", "", "x"], ["y"], body=BODY),
    ],
    ids=lambda claim: claim.op_type,
)
def test_a_few_numbers_cannot_claim_all_the_memory(claim):
    with pytest.raises(ValueError, match=r"over the limit of .* cells|over 100,000 steps"):
        cfund.onnx.load(model_of([claim], {"x": X}, HUGE))(X)


@pytest.mark.parametrize("origin", ["constant", "weight", "input"])
@pytest.mark.parametrize(
    "claim",
    [
        node("Add", ["column", "row"], ["y"]),
        node("Pow", ["column", "row"], ["y"]),
        node("MatMul", ["column", "row"], ["y"]),
        node("Einsum", ["column", "row"], ["y"], equation="ij,kl->il"),
        node("Gather", ["row", "places"], ["y"]),
        node("Concat", ["column"] * 25_000, ["y"], axis=1),
    ],
    ids=lambda claim: claim.op_type,
)
def test_small_arrays_cannot_combine_to_fill_the_memory(claim, origin):
    n = 100_000
    small = {"column": np.full((n, 1), 2, np.float32), "row": np.full((1, n), 2, np.float32)}
    feed = small if origin == "input" else {"x": X}
    constants = {"places": np.zeros(n, np.int64)} | ({} if origin == "input" else small)
    proto = model_of([claim], feed, constants)
    for tensor in proto.graph.initializer if origin == "weight" else ():
        tensor.metadata_props.add(key="cfund.kind", value="PARAMETER")
    with pytest.raises(ValueError, match="over the limit"):
        cfund.onnx.load(proto)(feed)


@pytest.mark.parametrize(
    "claim",
    [
        node("ConstantOfShape", ["sizes"], ["large"]),
        node("Tile", ["square", "sizes"], ["large"]),
        node("Range", ["one", "many", "one"], ["large"]),
    ],
    ids=lambda claim: claim.op_type,
)
def test_constants_have_a_lower_limit(claim):
    constants = {"sizes": [20_000] * 2, "square": normal(2, 2), "one": 1, "many": 2**30}
    with pytest.raises(ValueError, match="over the limit of 268,435,456 cells"):
        cfund.onnx.load(model_of([claim, node("Neg", ["large"], ["y"])], {"x": X}, constants))(X)


# ---- External data ----


def saved_apart(folder, **entries):
    """Save the classifier with its weights in another file, and change what it says of that."""
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(classifier(), path, save_as_external_data=True, location="data", size_threshold=0)
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = str(entries.get(entry.key, entry.value))
    path.write_bytes(proto.SerializeToString())
    return path


def test_external_data_is_found_beside_the_model(tmp_path, monkeypatch):
    path, expected = saved_apart(tmp_path / "model"), reference(classifier(), {"x": X})
    monkeypatch.chdir(tmp_path)
    assert_agree(cfund.onnx.load("model/model.onnx")(X), expected)
    with pytest.raises(ValueError, match="load the model by its path"):
        cfund.onnx.load(path.read_bytes())
    (path.parent / "data").unlink()
    with pytest.raises(ValueError, match="should be in 'data', beside the model"):
        cfund.onnx.load(path)


def test_a_cache_may_link_both_files_to_one_folder(tmp_path):
    path = saved_apart(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "snapshot" / name).symlink_to(path.parent / name)
    assert np.array_equal(
        cfund.onnx.load(tmp_path / "snapshot/model.onnx")(X), cfund.onnx.load(path)(X)
    )


@pytest.mark.parametrize("location", ["../other", "{}/other", "link", "inner/../../other"])
def test_external_data_outside_the_folder_is_not_read(tmp_path, location):
    normal(1000).tofile(tmp_path / "other")
    path = saved_apart(tmp_path / "model", location=location.format(tmp_path))
    (path.parent / "link").symlink_to(tmp_path / "other")
    with pytest.raises(ValueError, match="outside the model's folder"):
        cfund.onnx.load(path)


@pytest.mark.parametrize(
    "entry",
    [{"location": "x" * 5000}, {"offset": 10**6}, {"offset": -8}, {"length": 4}, {"offset": "x"}],
)
def test_external_data_must_be_all_there(tmp_path, entry):
    with pytest.raises(ValueError, match=r"'conv\.weight' cannot be read"):
        cfund.onnx.load(saved_apart(tmp_path / "model", **entry))
