"""Options that ONNX's own tests leave out, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import cfund.onnx
from tests.compile.support import assert_trains_alike, kernels
from tests.onnx.support import assert_agree, model_of, node, normal, reference

IMAGE = normal(2, 3, 7, 10)


def check(kind, x, constants=(), outputs=("y",), opset=19, **attributes):
    """Compare a node's values, and its compiled gradients with the eager ones."""
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    given = {name: value for name, value in zip(names, constants, strict=True) if name}
    nodes = [node(kind, ["x", *names], outputs, **attributes)]
    proto = model_of(nodes, {"x": x}, given, outputs, opset)
    model, expected = cfund.onnx.load(proto), reference(proto, {"x": x})
    assert_agree(model(x), expected)
    assert_agree(model.forward(x), expected)
    assert_trains_alike(model._cfund_compiled[1], x)
    return model


PADDINGS = [
    {"auto_pad": "SAME_UPPER"},
    {"auto_pad": "SAME_LOWER"},
    {"auto_pad": "VALID"},
    {"pads": [0, 1, 1, 0]},
    {"pads": [1, 1, 1, 1]},
    {"pads": [1, 0, 1, 2]},
]


@pytest.mark.parametrize("padding", PADDINGS, ids=str)
@pytest.mark.parametrize("strides", [[1, 1], [2, 3]], ids=str)
def test_windows(padding, strides):
    check("Conv", IMAGE, [normal(6, 1, 2, 3), normal(6)], group=3, strides=strides, **padding)
    check("ConvTranspose", IMAGE, [normal(3, 2, 2, 4), normal(2)], strides=strides, **padding)
    for ceil_mode in range(1 + ("pads" in padding)):
        options = {"kernel_shape": [2, 3], "strides": strides, "ceil_mode": ceil_mode, **padding}
        check("MaxPool", IMAGE, **options)
        check("AveragePool", IMAGE, **options)
        check("AveragePool", IMAGE, count_include_pad=1, **options)


@pytest.mark.parametrize("alpha", [2.0, -2.0])
def test_celu(alpha):
    check("Celu", IMAGE, alpha=alpha)


def test_tensorflows_padding_needs_no_copy():
    model = check("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER")
    assert "resample" in kernels(model, IMAGE)


COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "mode", ["floor", "round_prefer_floor", "round_prefer_ceil", "linear", "cubic"]
)
def test_resize(coordinates, mode):
    options = {"mode": mode} if mode in ("linear", "cubic") else {"nearest_mode": mode}
    options["coordinate_transformation_mode"] = coordinates
    for scales in ([2, 2], [3, 1], [0.5, 1.5]):
        check("Resize", IMAGE, [None, np.float32([1, 1, *scales])], **options)
    for sizes in ([14, 40], [4, 13], [1, 10]):
        check("Resize", IMAGE, [None, None, np.array([2, 3, *sizes])], **options)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("kind", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_older_resizing(kind, opset, mode):
    for scales in ([2, 2], [1.5, 1]) + ([0.5, 0.75],) * (kind == "Resize"):
        check(kind, IMAGE, [np.float32([1, 1, *scales])], opset=opset, mode=mode)


def test_usual_resizing_has_a_kernel():
    for mode in ("nearest", "linear"):
        model = check("Resize", IMAGE, [None, np.float32([1, 1, 2, 2])], mode=mode)
        assert kernels(model, IMAGE) == ["resample"]


CELLS = [
    ("RNN", 1, {}),
    ("RNN", 1, {"activations": ["Relu"]}),
    ("RNN", 1, {"activations": ["LeakyRelu"], "activation_alpha": [0.3]}),
    ("GRU", 3, {}),
    ("GRU", 3, {"linear_before_reset": 1}),
    ("GRU", 3, {"activations": ["HardSigmoid", "Softsign"]}),
    ("GRU", 3, {"activations": ["Sigmoid", "Relu"], "linear_before_reset": 1}),
    ("LSTM", 4, {}),
    ("LSTM", 4, {"input_forget": 1}),
    ("LSTM", 4, {"clip": 0.4}),
    ("GRU", 3, {"clip": 0.4}),
    ("RNN", 1, {"clip": 0.4}),
    ("LSTM", 4, {"activations": ["HardSigmoid", "Tanh", "Tanh"]}),
]


@pytest.mark.parametrize(("kind", "gates", "options"), CELLS, ids=str)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_recurrent_layers(kind, gates, options, direction):
    count, states = 1 + (direction == "bidirectional"), 1 + (kind == "LSTM")
    options = {key: x * count if isinstance(x, list) else x for key, x in options.items()}
    weights = [normal(count, 4 * gates, 3) / 2, normal(count, 4 * gates, 4) / 2]
    first = [normal(count, 2, 4, seed=i) for i in range(states)]
    for bias, lengths in itertools.product(
        [None, normal(count, 8 * gates)], [None, np.int32([5, 2])]
    ):
        given = [*weights, bias, lengths, *(first if bias is not None else [])]
        outputs = ["y", "h", "c"][: 1 + states]
        check(kind, normal(5, 2, 3), given, outputs, hidden_size=4, direction=direction, **options)


@pytest.mark.parametrize(
    ("kind", "opset", "constants", "attributes"),
    [
        ("Softmax", 9, [], {}),
        ("LogSoftmax", 11, [], {"axis": -2}),
        ("Clip", 9, [], {"min": -0.5, "max": 0.25}),
        ("Clip", 11, [None, np.float32(0.5)], {}),
        ("Pad", 9, [], {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "value": 2.0}),
        ("Pad", 13, [np.array([0, 0, -1, 2, 0, 0, 2, -3])], {"mode": "reflect"}),
        ("Slice", 9, [], {"starts": [1, -4], "ends": [99, -1], "axes": [1, 3]}),
        ("Slice", 13, [np.array([k]) for k in (-99, -(2**63) + 1, 3, -2)], {}),
        ("Slice", 13, [np.array([k]) for k in (5, 2**63 - 1, 3, -1)], {}),
        ("LRN", 9, [], {"size": 10_001, "alpha": 100.0}),
        ("ReduceMean", 9, [], {"axes": [-1, 1], "keepdims": 0}),
        ("Unsqueeze", 9, [], {"axes": [4, 0]}),
        ("Dropout", 9, [], {"ratio": 0.5}),
        ("PRelu", 9, [normal(3, 1, 1)], {}),
        ("HardSigmoid", 9, [], {"alpha": 0.3, "beta": 0.1}),
        ("InstanceNormalization", 9, [normal(3), normal(3, seed=1)], {}),
        ("Gather", 9, [np.array([[-1, 0]])], {"axis": 2}),
    ],
)
def test_older_opsets(kind, opset, constants, attributes):
    check(kind, IMAGE, constants, opset=opset, **attributes)


@pytest.mark.parametrize(
    "options",
    [{}, {"pads": [1, 0, 1, 2], "strides": [2, 3]}, {"dilations": [2, 2], "pads": [1, 1, 1, 1]}],
    ids=str,
)
@pytest.mark.parametrize("order", [0, 1])
def test_the_places_of_maxima(options, order):
    options = {"kernel_shape": [2, 3], "storage_order": order, "ceil_mode": order, **options}
    check("MaxPool", np.rint(IMAGE), outputs=["y", "places"], **options)


@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.parametrize("ratio", [0, 2])
def test_regions(opset, ratio):
    boxes = np.float32([[1, 2, 17, 9], [-9, -5, 30, 6], [3, 3, 3.5, 3], [40, 40, 50, 50]])
    options = {"output_height": 2, "output_width": 3, "sampling_ratio": ratio, "spatial_scale": 0.5}
    check("RoiAlign", IMAGE, [boxes, np.array([1, 0, 0, 1])], opset=opset, **options)


@pytest.mark.parametrize("length", [7, 10, 131, 600, 2**15])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_fourier_transforms_are_numpys(name, length):
    x = normal(2, 200, 1 if name == "rfft" else 2)
    options = {"inverse": int("i" in name), "onesided": int("r" in name)}
    nodes = [node("DFT", ["x", "length"], ["y"], **options)]
    model = cfund.onnx.load(model_of(nodes, {"x": x}, {"length": np.array(length)}))
    y = getattr(np.fft, name)(x[..., 0] if name == "rfft" else x @ [1, 1j], length)
    parts = [y] if name == "irfft" else [y.real, y.imag]
    assert_agree(model(x), [np.stack(parts, -1).astype(np.float32)])
