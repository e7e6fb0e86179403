"""Every expression and layer, saved, and run in ONNX Runtime at other sizes."""

import re
import tracemalloc

import numpy as np
import pytest

from cfund import nn
from cfund._core.op import Op
from cfund.nn import functional as F
from cfund.onnx._writing.rules import EXPORTING
from cfund.onnx._writing.table import WRITERS
from tests.nn.layers import test_composed
from tests.nn.model_support import Custom, randomize
from tests.onnx.support import normal
from tests.onnx.writing.saving import File
from tests.ops import test_table

pytestmark = pytest.mark.filterwarnings("ignore:the axis")

REFUSED = re.compile(r"x\[x > 0\]|y: y\.reshape|mse_loss|ctc_loss|cross_entropy")
MORE = test_table.table.rows("""
    x[:, [0, 1], None, [2, 1]]; x[:, 1, [2, 1]]; x[None, :, [[0], [1]], [2, 1]]; x[..., -9::-1]
    x[:, None][:, [0, 0], :, [2, 1]]; written(x, (..., -1), w[:, 0])
    written(x, (..., slice(1, -1)), s); np.isinf(1 / x)
    written(x, at(2, slice(None, None, 2)), 1); written(x, (slice(None), 1, slice(2)), 1)
    (9 * x).astype(int) // 4; (9 * x).astype(int) % -4; (9 * x).astype(np.int32).max(1); (x > 0) * 2
    np.where(x > 0, x < w, x > -w); (x > 0) < (x > w); (x > 0).argmax(1); np.signbit(x)
    np.log1p(x / 1e6) * 1e6; np.expm1(x / 1e6) * 1e6; np.arctan2(x, x[:, ::-1]); F.gelu(x, "tanh")
    np.arange(x.shape[2]) < 9 * x; x[..., : x.shape[2] // 4 * 4]; x * x.size; x.reshape(-1, 2)
    np.pad(x, ends(2, 0, -x.shape[2] % 8)); F.pad(x, (0, x.shape[2] % 2), "replicate")
    x + np.ones(x.shape, "f"); np.pad(x, 1); np.pad(np.pad(x, 1), 2); x[..., (x.shape[2] + 1) // 3]
    F.interpolate(x, 14, mode="nearest-exact"); F.interpolate(x, scale_factor=0.5, mode="linear")
    F.adaptive_avg_pool2d(x[:, None], (3, 4)); F.adaptive_max_pool2d(x[:, None], (2, 1))
    cfund.conv(x, k, padding="same", stride=2, dilation=2); x / (x.size - 1)
""")
ROWS = [text for text, axis, _ in (case.values for case in test_table.CASES) if axis == 2]


def uniform(*shape):
    return np.random.default_rng(shape).uniform(-0.95, 0.95, shape).astype(np.float32)


@pytest.mark.parametrize("text", ROWS + MORE)
def test_an_expression(text, tmp_path):
    model, x = test_table.Expression(text, 2, np.float32), uniform(4, 4, 11)
    if REFUSED.search(text):
        with pytest.raises(NotImplementedError, match="ONNX cannot express"):
            File(tmp_path, model, x)
        return
    file = File(tmp_path, model, x, free_axes={"batch": 0, "time": 2})
    file.assert_agrees(x)
    if text in ("F.avg_pool1d(x, x.shape[2] // 2)", "x[..., -9::-1]"):
        assert file.saved.free == ("batch",)
        return
    assert not file.saved.fixed
    for shape in ((1, 4, 6), (6, 4, 22), (2, 4, 40)):
        file.assert_agrees(uniform(*shape))


@pytest.mark.parametrize("text", ["x[:, v > 0.5]", "x[:, [3, 0, 0]]", "x[..., v > 0.5, :]"])
def test_trying_large_sizes_copies_nothing(text, tmp_path):
    model, x = test_table.Expression(text, 2, np.float32), uniform(4, 4, 11)
    File(tmp_path, model, x)  # The imports are not counted.
    tracemalloc.start()
    file = File(tmp_path, model, x, free_axes={"batch": 0, "time": 2})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not file.saved.fixed
    assert peak < 20 << 20


LINE, IMAGE, VOLUME = (2, 4, 13), (2, 4, 9, 12), (2, 4, 5, 6, 7)
LAYERS = [
    *[(*case, {}) for case in test_composed.LAYERS if len(case[2]) > 2],
    *[(f"{cell}Cell", (4, 3), (2, 4), {}) for cell in ("RNN", "GRU", "LSTM")],
    *[("Conv1d", (4, 6, 4, 2, padding, 1, 2), LINE, {}) for padding in (1, "same", "causal")],
    *[("Conv2d", (4, 2, 3, 1, 2), IMAGE, {"padding_mode": m}) for m in ("reflect", "circular")],
    *[("ConvTranspose1d", (4, 2, k, 3, p), LINE, {}) for k in (2, 5) for p in ("same", "causal")],
    ("ConvTranspose2d", (4, 6, 3, 2, 1, 1, 2), IMAGE, {}),
    ("Conv3d", (4, 2, 2), VOLUME, {"bias": False}),
    *[
        (kind, (k, s, p), IMAGE, {"ceil_mode": True} | options)
        for k, s, p in [(3, 2, 1), (2, 2, 1), (2, 3, 0), (3, 3, 1)]
        for kind, options in [
            ("MaxPool2d", {}),
            ("MaxPool2d", {"dilation": 2}),
            ("AvgPool2d", {}),
            ("AvgPool2d", {"count_include_pad": False}),
            ("AvgPool2d", {"divisor_override": 3}),
        ]
    ],
    *[(f"Adaptive{kind}Pool3d", ((2, None, 3),), VOLUME, {}) for kind in ("Avg", "Max")],
    *[("GlobalAvgPool2d", (), IMAGE, {}), ("LayerNorm", (13,), LINE, {})],
    *[("BatchNorm2d", (4,), IMAGE, {name: False}) for name in ("affine", "track_running_stats")],
]


@pytest.mark.parametrize(("name", "arguments", "shape", "options"), LAYERS, ids=str)
def test_a_layer(name, arguments, shape, options, tmp_path):
    layer = randomize(getattr(nn, name)(*arguments, **options))
    file = File(tmp_path, layer, normal(*shape), free_axes={"batch": 0, "width": -1})
    file.assert_agrees(normal(5, *shape[1:]))
    if "width" in file.saved.fixed:
        assert file.saved.fixed["width"] == "the model runs at no other sizes"
        return
    for more in (2, 6, 14):
        file.assert_agrees(normal(3, *shape[1:-1], shape[-1] + more))


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("LSTM", {}),
        ("LSTM", {"bidirectional": True, "batch_first": True}),
        ("GRU", {"bias": False, "output": "last", "bidirectional": True}),
        ("GRU", {"reset_after": False, "output": "last"}),
        ("RNN", {"nonlinearity": "relu", "bidirectional": True}),
    ],
    ids=str,
)
def test_a_recurrent_layer_is_one_operator(kind, options, layers, tmp_path):
    layer = randomize(getattr(nn, kind)(3, 5, layers, **options))
    file = File(tmp_path, layer, x := normal(1, 1, 3), layer(x)[1], free_axes={"a": 0, "b": 1})
    assert file.operators.count(kind) == layers
    file.assert_agrees(x := normal(4, 6, 3), layer(x)[1])
    File(tmp_path, layer, normal(4, 3)).assert_agrees(normal(7, 3))


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_lengths_are_an_input(kind, tmp_path):
    layer = getattr(nn, kind)(3, 5, 2, batch_first=True, bidirectional=True)
    file = File(tmp_path, layer, x := normal(1, 6, 3), layer(x)[1], np.array([6]))
    file.assert_agrees(x := normal(4, 6, 3), layer(x)[1], np.array([2, 6, 0, 5]))


def test_each_operation_is_written_but_for_a_few():
    def below(kind):
        return [each for child in kind.__subclasses__() for each in (child, *below(child))]

    kinds = {k for k in below(Op) if k.__module__.startswith("cfund._ops") and not below(k)}
    missing = {kind.__name__ for kind in kinds - WRITERS.keys() - EXPORTING.keys()}
    assert missing == {"CTC", "Losses", "Opaque", "ResizeWindows"}


def test_tokens_are_looked_up(tmp_path):
    tokens = np.arange(12, dtype=np.uint8).reshape(3, 4)
    File(tmp_path, nn.Embedding(12, 3), tokens[:1]).assert_agrees(tokens)


def test_noise_is_drawn_at_each_call(tmp_path):
    file = File(tmp_path, Custom(lambda _, x: (F.randn_like(x), F.rand_like(x))), normal(1, 100))
    (noise, shares), (again, _) = file(normal(100, 100)), file(normal(100, 100))
    assert [noise.mean(), noise.std(), shares.mean()] == pytest.approx([0, 1, 0.5], abs=0.05)
    assert not np.array_equal(noise, again)
