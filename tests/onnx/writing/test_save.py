"""Saving whole models: their names, their free axes, what is refused, and loading them back."""

import math
import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import cfund.onnx
from benchmarks import networks
from benchmarks.networks.library import of_cfund
from cfund import nn
from cfund.nn import functional as F
from cfund.onnx._writing import protos
from tests.nn.architectures.test_architectures import CASES
from tests.nn.model_support import Custom, randomize
from tests.onnx.support import model_of, node, normal, onnx, published, reference
from tests.onnx.writing.saving import File, assert_close

NETWORKS = ["ResNet-20", "ShuffleNetV2", "U-Net", "Text reader", "WaveNet", "Speaker embedder"]


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_runs_at_another_batch_size_and_loads_back(name, tmp_path):
    build, _, small = (networks.TUNED | networks.UNSEEN)[name]
    model, x = build(of_cfund()), normal(2, *small[1:])
    file = File(tmp_path, nn.compile(model), normal(1, *small[1:]))
    assert file.saved.free == ("batch",)
    assert_close(file(x), expected := model(x))
    loaded = cfund.onnx.load(file.path)
    assert_close(loaded(x), expected)
    assert loaded.parameters().keys() == model.parameters().keys()


@pytest.mark.parametrize("name", ["U-Net", "CRNN", "TCN", "Conv-TasNet", "attention"])
def test_an_architecture_runs_at_another_length(name, tmp_path):
    model, x = randomize(CASES[name].build()), CASES[name].x.astype(np.float32)
    time = 1 if "attention" in name else -1
    file = File(tmp_path, model, x, free_axes={"batch": 0, "time": time})
    for length in (30, 37, 50):
        file.assert_agrees(x[:3].take(np.arange(length), time, mode="wrap"))


def test_a_mask_follows_the_lengths(tmp_path):
    case, axes = CASES["masked attention"], {"batch": 0, "time": 1}
    file = File(tmp_path, case.build(), normal(4, 7, 3), case.lengths, free_axes=axes)
    file.assert_agrees(normal(2, 12, 3), np.array([12, 3]))


def test_a_loaded_copy_trains_alike_and_saves_with_its_names_and_axes(tmp_path):
    layers = nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.ReLU(), nn.Conv1d(3, 2, 1)
    model = Custom(lambda m, x: m.lstm(m.body(x).mT)[0], body=nn.Sequential(*layers))
    model.lstm = nn.LSTM(2, 3, batch_first=True, bidirectional=True)
    names = {"input_names": ["audio"], "output_names": "scores"}
    first = File(tmp_path, randomize(model), normal(1, 2, 9), free_axes={"n": 0, "t": 2}, **names)
    onnx.helper.set_model_props(first.proto, {"alphabet": "abc"})
    loaded, x = cfund.onnx.load(first.proto), normal(3, 2, 14)
    (y, backward), (_, expected) = loaded.vjp(x), model.vjp(x, training=False)
    grads = backward(y)[1]
    assert_close({name: grads[name] for name in model.parameters()}, expected(y)[1])
    again = File(tmp_path, loaded, x)
    assert again.saved == first.saved
    assert again.proto.metadata_props == first.proto.metadata_props
    assert first.saved.inputs == {"audio": ("n", 2, "t")}
    assert first.saved.outputs == {"scores": ("n", None, 6)}
    again.assert_agrees(normal(2, 2, 30))


def test_the_example_fine_tunes_a_published_model(tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    path = published("rapidocr_onnxruntime", "models/ch_ppocr_mobile_v2.0_cls_infer.onnx")
    options = ["--epochs", "3", "--output", str(tmp_path / "digits.onnx")]
    monkeypatch.setattr("sys.argv", ["onnx_fine_tune.py", str(path), *options])
    found = runpy.run_path(Path(__file__).parents[3] / "examples" / "onnx_fine_tune.py")
    assert found["fine_tuned"] > max(found["head_alone"] + 0.05, 0.95)
    assert found["exported"] == pytest.approx(found["fine_tuned"], abs=0.003)


# ---- Names ----


class Nested(nn.Module):
    def __init__(self):
        self.output = np.ones(2, np.float32)

    def forward(self, pair, table, scale):
        total = pair[0] + pair[1] * table["gain"] * scale
        return {"sum": total, "parts": (total, pair[0], self.output), "none": None}


def test_names_follow_the_arguments_and_the_keys(tmp_path):
    def arguments(n):
        return (normal(n, 2), normal(n, 1)), {"gain": normal(2)}, 3

    file = File(tmp_path, Nested(), *arguments(2))
    assert file.saved.inputs == {"pair_0": ("batch", 2), "pair_1": ("batch", 1), "gain": (2,)}
    assert list(file.saved.outputs) == ["sum", "parts_0", "parts_1", "parts_2"]
    file.assert_agrees(*arguments(5))


def test_a_recurrent_state_shares_the_batch(tmp_path):
    state = normal(1, 1, 4), normal(1, 1, 4)
    saved = File(tmp_path, nn.LSTM(3, 4), normal(1, 1, 3), state).saved
    assert str(saved).splitlines() == [
        "input  x: (time, batch, 3)",
        "input  state_0: (1, batch, 4)",
        "input  state_1: (1, batch, 4)",
        "output output_0: (time, batch, 4)",
        "output output_1_0: (1, batch, 4)",
        "output output_1_1: (1, batch, 4)",
    ]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"input_names": ["a", "b"]}, "must hold 1 names"),
        ({"input_names": ["weight"]}, "must differ"),
        ({"output_names": ["x"]}, "must differ"),
        ({"free_axes": [0]}, "must map names"),
        ({"free_axes": {"n": 2}}, "free_axes"),
        ({"free_axes": {"n": {"y": 0}}}, "among"),
        ({"free_axes": {"n": 0, "m": -2}}, "another name"),
    ],
    ids=str,
)
def test_bad_options_are_refused(options, error, tmp_path):
    with pytest.raises((TypeError, ValueError), match=error):
        cfund.onnx.save(nn.Linear(2, 2), tmp_path / "a.onnx", normal(1, 2), **options)
    assert not list(tmp_path.iterdir())


# ---- Free axes ----

A, B = 17, 23


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m, x: x if len(x) > 1 else -x, "at n=1, the model takes other steps"),
        (lambda m, x: -x if len(x) == A * B else x, r"may branch on the size \(test_save.py, line"),
        (lambda m, x: -x if x[1:].size == A * B else x, "may branch"),
        (lambda m, x: -x if np.shape(x) == (A * B, 3) else x, "may branch"),
        (lambda m, x: -x if len(x) in {A * B} else x, "may branch"),
        (lambda m, x: -x if A * B < len(x) < A * B + 9 and len(x) % 2 else x, "may branch"),
        (lambda m, x: x if len(x) % (A * B) else -x, "may branch"),
        (lambda m, x: -x if math.ceil(x.shape[0] / A) == B else x, "may branch"),
        (lambda m, x: -x if int(x.shape[0]) == A * B else x, "may branch"),
        (lambda m, x: -x if np.int64(A * B) == len(x) else x, "may branch"),
        (lambda m, x: -x if math.sqrt(len(x)) == A else x, "may branch"),
        (lambda m, x: -x if np.sqrt(len(x)) == A else x, "may branch"),
        (lambda m, x: x.reshape(A, B, 3) if len(x) == A * B else x, "may branch"),
        (lambda m, x: -x if len(x) > 1024 * 1024 * 5 else x, "other steps"),
        (lambda m, x: -x if x.size > 1e5 else x, "other steps"),
        (lambda m, x: x * (2 if len(x) % 25 == 0 else 3), "may branch"),
        (lambda m, x: x / min(len(x), 500), "no simple formula"),
        (lambda m, x: x * float(np.log(len(x))), "no simple formula"),
        (lambda m, x: x.squeeze(), "at n=1"),
        (lambda m, x: sum(x), "other steps"),
        (lambda m, x: x + np.sin(np.arange(len(x), dtype="f"))[:, None], "constants"),
        (lambda m, x: x.reshape(3, 4), "runs at no other sizes"),
    ],
)
def test_an_axis_is_fixed_where_a_graph_would_be_wrong(function, reason, tmp_path):
    with pytest.warns(UserWarning, match=reason):
        file = File(tmp_path, Custom(function), normal(4, 3), free_axes={"n": 0})
    assert file.saved.inputs == {"input_0": (4, 3)}
    assert re.search(reason, file.saved.fixed["n"])
    file.assert_agrees(normal(4, 3))
    with pytest.raises(Exception, match="INVALID_ARGUMENT"):
        file(normal(5, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: x + m.places[: x.shape[1]],
        lambda m, x: x @ np.ones((x.shape[1], x.shape[1]), x.dtype),
        lambda m, x: x[:, : x.shape[1] // 160 * 160].reshape(len(x), x.shape[1] // 160, 160),
        lambda m, x: np.concatenate([np.broadcast_to(m.places[:1], (len(x), 1)), x], 1),
        lambda m, x: x.reshape(len(x) * x.shape[1], 1).reshape(x.shape[::-1]) / x.size,
    ],
)
def test_numbers_follow_the_sizes(function, tmp_path):
    model = Custom(function, places=normal(1000))
    file = File(tmp_path, model, normal(2, 320), free_axes={"batch": 0, "time": 1})
    for shape in ((1, 161), (6, 479), (3, 480), (11, 999)):
        file.assert_agrees(normal(*shape))


class Checking(nn.Module):
    def forward(self, x):
        n, t = x.shape
        if not x.size:
            return x
        assert t % 2 == 0
        if not 4 <= t <= A * B:
            raise ValueError(f"{t} steps are too few or too many")
        y = x[:, : t // 2] / t**0.5 * (np.arange(t // 2) < x[:, :1])
        return y if len(y) == max(1, n) and y.shape[1] * 2 == t else -y


def test_checks_and_comparisons_that_always_agree_leave_an_axis_free(tmp_path):
    file = File(tmp_path, Checking(), normal(2, 12), free_axes={"n": 0, "t": 1})
    file.assert_agrees(normal(5, 302))
    assert type(len) is type(abs)


def test_a_loaded_branch_on_a_computed_size_fixes_the_axis(tmp_path):
    nodes = [
        node("Shape", ["x"], ["n"], end=1),
        node("Mul", ["a", "b"], ["special"]),
        node("Equal", ["n", "special"], ["is_special"]),
        node("Where", ["is_special", "zero", "x"], ["y"]),
    ]
    source = model_of(nodes, {"x": (x := normal(2, 3))}, {"a": A, "b": B, "zero": x[0] * 0})
    assert "may branch" in File(tmp_path, cfund.onnx.load(source), x).saved.fixed["x0"]


def test_a_loaded_grid_follows_the_size(tmp_path):
    nodes = [
        node("Shape", ["x"], ["shape"], start=1),
        node("Squeeze", ["shape"], ["width"]),
        node("Range", ["zero", "width", "one"], ["places"]),
        node("Cast", ["places"], ["floats"], to=onnx.TensorProto.FLOAT),
        node("Sqrt", ["floats"], ["grid"]),
        node("Add", ["x", "grid"], ["y"]),
    ]
    source = model_of(nodes, {"x": (x := normal(1, 6))}, {"zero": 0, "one": 1}, free=(1,))
    file = File(tmp_path, cfund.onnx.load(source), x)
    assert_close(file(x := normal(1, 13)), reference(source, {"x": x}))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("target", [["scales"], ["", "sizes"]], ids=["scales", "sizes"])
def test_a_loaded_resize_and_slice_keep_their_free_axes(mode, target, tmp_path):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Mul", ["shape", "factors"], ["sizes"]),
        node("Slice", ["x", "one", "start", "last", "step"], ["flipped"]),
        node("MaxPool", ["flipped"], ["half"], kernel_shape=[1, 1], strides=[2, 2]),
        node("Resize", ["half", "", *target], ["y"], mode=mode),
    ]
    constants = {"scales": np.float32([1, 1, 1.5, 2]), "factors": [1, 1, 2, 1]}
    constants |= {"one": [-1], "start": [-(2**62)], "last": [3], "step": [-1]}
    source = model_of(nodes, {"x": (x := normal(1, 2, 6, 8))}, constants, free=(0, 2, 3))
    file = File(tmp_path, cfund.onnx.load(source), x)
    assert_close(file(x := normal(3, 2, 13, 5)), reference(source, {"x": x}))


def test_two_axes_are_not_both_free_if_the_model_compares_them(tmp_path):
    model = Custom(lambda _, x: x.T if x.shape[0] == x.shape[1] else x)
    with pytest.warns(UserWarning, match="other steps"):
        assert len(File(tmp_path, model, normal(4, 6), free_axes={"a": 0, "b": 1}).saved.free) < 2


# ---- What is refused ----


def test_an_integer_that_the_model_branches_on_is_pinned(tmp_path):
    model = Custom(lambda _, x, rate: x[:, ::2] if rate == 16000 else x)
    file = File(tmp_path, model, normal(1, 4), np.array(16000))
    assert file.saved.pinned == {"input_1": 16000}
    file.assert_agrees(normal(3, 4), np.array(16000))
    with pytest.raises(Exception, match="input_1 must be 16000"):
        file(normal(3, 4), np.array(8000))


def test_one_error_lists_all_that_onnx_lacks_and_the_old_file_stays(tmp_path):
    model = nn.Sequential(
        gate=Custom(lambda _, x: x if x.sum() > 0 else -x),
        step=Custom(lambda _, x: np.nextafter(x, 1)),
        bits=Custom(lambda _, x: x.astype(int) & 1),
        loss=Custom(lambda _, x: F.mse_loss(x * 1.0, x * 2.0)),
    )
    (path := tmp_path / "model.onnx").write_bytes(b"old")
    with pytest.raises(NotImplementedError) as caught:
        cfund.onnx.save(model, path, normal(2, 3))
    line = model.gate._function.__code__.co_firstlineno
    assert str(caught.value).splitlines()[1:] == [
        f"  the layer 'gate' needs the values of its data (test_save.py, line {line})",
        "  the layer 'step' uses np.nextafter of float32",
        "  the layer 'bits' uses np.bitwise_and of int64",
        "  the layer 'loss' uses a loss",
    ]
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


class Remembering(nn.Module):
    def __init__(self, uses_it):
        self._last, self.uses_it = 0, uses_it

    def forward(self, x):
        self._last = x + self._last * 0.5 if self.uses_it else x
        return self._last


def test_a_model_is_left_as_it_was_and_a_hidden_state_is_refused(tmp_path):
    File(tmp_path, model := Remembering(False), normal(2, 3))
    assert model._last == 0
    for model in (Remembering(True), Custom(lambda _, x: x + np.random.default_rng().random(3))):
        with pytest.raises(NotImplementedError, match="two calls differ"):
            File(tmp_path, model, normal(2, 3))


def test_an_example_that_does_not_fit_gets_the_models_own_error(tmp_path):
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 8\)"):
        File(tmp_path, nn.Linear(8, 8), normal(1, 7))


def test_a_layer_that_the_model_does_not_hold_is_written_as_constants(tmp_path):
    layer = nn.Linear(3, 2)
    File(tmp_path, Custom(lambda _, x: layer(x)), normal(1, 3)).assert_agrees(normal(4, 3))


def test_weights_past_the_limit_of_a_file_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(protos, "_MOST_BYTES", 100)
    with pytest.raises(ValueError, match="at most 2 GiB"):
        File(tmp_path, nn.Linear(8, 8), normal(1, 8))


def test_a_model_in_float64_stays_so(tmp_path):
    file = File(tmp_path, nn.Linear(3, 2, dtype=np.float64), np.ones((1, 3)))
    assert {tensor.data_type for tensor in file.proto.graph.initializer} == {
        onnx.TensorProto.DOUBLE
    }
    file.assert_agrees(np.ones((4, 3)))


def test_a_transposed_input_of_another_dtype_opens_in_onnx_runtime(tmp_path):
    model = Custom(lambda m, x: m.linear(x.transpose(1, 0, 2)), linear=nn.Linear(4, 2))
    File(tmp_path, model, x := normal(2, 3, 4).astype(float)).assert_agrees(x)


def test_wider_integers_than_a_file_takes_are_compiled_saved_and_checked(tmp_path):
    narrow = np.array([[1, 2, 3]], np.int32)
    File(tmp_path, Custom(lambda _, x: x.astype("f") * 2), narrow)
    model, wide = cfund.onnx.load(tmp_path / "model.onnx"), narrow.astype(np.int64)
    assert not model.profile(wide).obstacle
    File(tmp_path, model, wide).assert_agrees(wide)
    with pytest.raises(TypeError, match="cannot hold"):
        model(wide << 40)
