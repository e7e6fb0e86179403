"""The layers that are composed of operations, and weight norm."""

import copy
import pickle

import numpy as np
import pytest

from cfund import nn
from cfund._core.trees import leaves
from cfund.nn.utils import remove_weight_norm, weight_norm
from tests.nn.functional.test_functional import assert_same_signature
from tests.nn.model_support import (
    F64,
    Custom,
    assert_gradients,
    assert_matches_torch,
    assert_same,
    normal,
    randomize,
)
from tests.time.checks import assert_chunks_match, assert_records_match, nan_padded

SHAPES = {1: (3, 4, 6), 2: (3, 4, 6, 4), 3: (3, 4, 3, 4, 5)}
TRACKED = (4, 1e-3, 0.3, True, True)
LAYERS = [
    *[("GroupNorm", arguments, SHAPES[2]) for arguments in [(2, 4), (4, 4, 0.1, False)]],
    *[("RMSNorm", arguments, SHAPES[1]) for arguments in [(6,), ((4, 6), 0.1), (6, None, False)]],
    *[("PReLU", arguments, SHAPES[2]) for arguments in [(), (4, -0.5)]],
    *[("GLU", (), SHAPES[1]), ("GLU", (1,), SHAPES[2])],
    *[("PixelShuffle", (2,), SHAPES[2]), ("PixelUnshuffle", (2,), SHAPES[2])],
    *[("InstanceNorm1d", TRACKED, (4, 6)), ("GRUCell", (4, 3), (2, 4)), ("GRUCell", (4, 3), (4,))],
    *[("RNNCell", arguments, (2, 4)) for arguments in [(4, 3), (4, 3, False, "relu")]],
]
for rank, shape in SHAPES.items():
    widths, line = (1, 2, 0, 1, 2, 0)[: 2 * rank], ["linear", "bilinear", "trilinear"][rank - 1]
    LAYERS += [(f"InstanceNorm{rank}d", arguments, shape) for arguments in [(4,), TRACKED]]
    LAYERS += [("Upsample", (None, 2, line), shape), ("Upsample", (7, None, line, True), shape)]
    LAYERS += [(f"ConstantPad{rank}d", (widths, 1.5), shape)]
    for kind in ("Zero", "Reflection", "Replication", "Circular"):
        LAYERS += [(f"{kind}Pad{rank}d", (padding,), shape) for padding in (2, widths)]

each_layer = pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS, ids=str)


def build(name, arguments):
    is_weighted = name.endswith(("Cell", "PReLU")) or "Norm" in name
    return randomize(getattr(nn, name)(*arguments, **{"dtype": np.float64} if is_weighted else {}))


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@each_layer
def test_a_layer_matches_pytorch(name, arguments, shape, torch):
    ours, theirs = getattr(nn, name), getattr(torch.nn, name)
    assert_same_signature(ours, theirs)
    if "Cell" not in name:
        first = theirs(*arguments).state_dict()
        for key, array in ours(*arguments).state_dict().items():
            assert_same(array, first[key].numpy())
    assert_matches_torch(build(name, arguments), theirs(*arguments), normal(*shape))


@each_layer
def test_a_layer_has_the_gradients_of_its_values_and_can_be_copied(name, arguments, shape):
    layer, x = build(name, arguments), normal(*shape)
    assert_gradients(layer, x)
    assert_same(pickle.loads(pickle.dumps(layer))(x), layer(x))
    if shape[0] == 3:
        state, (y, backward) = layer.state_dict(), layer.vjp(x[:0])
        assert y.shape == (0, *layer(x).shape[1:])
        assert not any(gradient.any() for gradient in backward(y)[1].values())
        np.testing.assert_equal(layer.state_dict(), state)


def test_norms_follow_their_equations():
    x = normal(3, 4, 6)
    for layer, groups in [(nn.GroupNorm(2, 4, 0.1), 2), (nn.InstanceNorm1d(4, 0.1), 4)]:
        rows = x.reshape(3, groups, -1)
        expected = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 0.1)
        assert_same(layer(x), expected.reshape(x.shape), 1e-5)
    assert_same(nn.RMSNorm(6, 0.1)(x), x / np.sqrt((x * x).mean(2, keepdims=True) + 0.1), 1e-5)


def test_running_statistics_leave_out_padding_and_empty_records():
    x, lengths, layer = (
        normal(3, 4, 6),
        [4, 0, 6],
        build("InstanceNorm1d", (4, 0.1, 1, False, True)),
    )
    layer.vjp(nan_padded(x, lengths, 2), lengths=lengths, time_axis=2)
    records = x[0, :, :4], x[2]
    assert_same(layer.running_mean, np.mean([record.mean(1) for record in records], 0))
    assert_same(layer.running_var, np.mean([record.var(1, ddof=1) for record in records], 0))
    assert_chunks_match(layer, x, [1, 0, 5], 2, time_axis=2)


def looped(cell):
    def forward(self, x):
        state, outputs = None, []
        for step in range(x.shape[1]):
            state = self.cell(x[:, step], state)
            outputs.append(state[0] if isinstance(state, tuple) else state)
        return np.stack(outputs, 1)

    return Custom(forward, cell=cell)


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_a_loop_over_a_cell_is_the_layer(name):
    model, x = looped(getattr(nn, f"{name}Cell")(4, 3, **F64)), normal(3, 5, 4)
    layer = getattr(nn, name)(4, 3, batch_first=True, **F64)
    layer.load_state_dict({f"{key}_l0": x for key, x in model.cell.state_dict().items()})
    assert_same(model(x), layer(x)[0])
    assert_gradients(model, x)
    assert_records_match(model, x, [2, 5, 0], 1)
    assert model(x[:0]).shape == (0, 5, 3)


def test_the_lstm_cell_matches_pytorch(torch):
    class Twice(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.LSTMCell(4, 3)

        def forward(self, x):
            return sum(self.cell(x, self.cell(x)))

    assert_same_signature(nn.LSTMCell, torch.nn.LSTMCell)
    model = Custom(lambda self, x: Twice.forward(self, x), cell=nn.LSTMCell(4, 3, **F64))
    assert_matches_torch(model, Twice(), normal(2, 4))


# ---- Weight norm ----

NORMED = [
    ("Linear", (6, 2), {}),
    ("Linear", (6, 2), {"dim": None}),
    ("Conv1d", (4, 2, 3), {"dim": 1}),
    ("Conv1d", (4, 2, 3), {"dim": -1}),
    ("ConvTranspose1d", (4, 2, 3, 2), {}),
    ("GRU", (6, 2), {"name": "weight_hh_l0"}),
    ("LSTM", (6, 2, 2), {"name": "weight_ih_l1"}),
]


def first_output(self, x):
    y = self.layer(x)
    return y[0] if isinstance(y, tuple) else y


def normed(name, arguments, options):
    layer = weight_norm(getattr(nn, name)(*arguments, **F64), **options)
    lengths = options.get("name", "weight") + "_g"
    setattr(layer, lengths, np.asarray(getattr(layer, lengths) * 1.5))
    return Custom(first_output, layer=layer)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
@pytest.mark.parametrize("case", NORMED, ids=str)
def test_weight_norm_matches_pytorch(case, torch):
    name, arguments, options = case
    reference = type("Reference", (torch.nn.Module,), {"forward": first_output})()
    layer = getattr(torch.nn, name)(*arguments, dtype=torch.float64)
    reference.layer = torch.nn.utils.weight_norm(layer, **options)
    assert_matches_torch(normed(*case), reference, normal(3, 4, 6))


@pytest.mark.parametrize("case", NORMED, ids=str)
def test_weight_norm_trains_is_stored_and_comes_off(case, tmp_path):
    model, x = normed(*case), normal(3, 4, 6)
    assert_gradients(model, x)
    before, twin = model(x), copy.deepcopy(model)
    nn.SGD(model, lr=0.1).step(model.vjp(x)[1](before)[1])
    y = model(x)
    assert not np.allclose(y, before)
    assert_same(model.vjp(x)[0], y)
    assert_same(twin(x), before)
    assert_same(pickle.loads(pickle.dumps(model))(x), y)
    nn.save(model, tmp_path / "model.safetensors")
    nn.load(twin, tmp_path / "model.safetensors")
    assert_same(twin(x), y)
    assert_same(twin.freeze().vjp(x)[0], y)
    remove_weight_norm(model.layer, case[2].get("name", "weight"))
    assert not any(key.endswith(("_g", "_v")) for key in model.state_dict())
    assert_same(model(x), y)
    assert_gradients(model, x)


def test_weight_norm_in_a_fused_stack_and_in_a_stream():
    conv, x = weight_norm(nn.Conv1d(4, 4, 3, padding="causal", **F64)), normal(3, 4, 12)
    layers = conv, nn.BatchNorm1d(4, dtype=np.float64), nn.ReLU()
    model = randomize(nn.Sequential(*layers))
    stream = nn.Stream(model)
    for _ in range(2):  # The second time, nothing may be left of the first weights.
        y = layers[2](layers[1](conv(x)))
        assert_same(model(x), y)
        for start in range(0, 12, 2):
            last = stream(x[..., start : start + 2])
        assert_same(last, y[..., -2:])
        assert_gradients(model, x, training=False)
        assert_records_match(model, x, [5, 12, 1], 2)
        conv.weight_g = conv.weight_g * 2
    assert_gradients(model, x)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 3, 6])
def test_a_group_norm_in_one_kernel_matches_float64(groups, last):
    x, dy = normal(3, 6, 5, 7) + 2, normal(3, 6, 5, 7, seed=1)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if last else x
    double, single = build("GroupNorm", (groups, 6)), nn.GroupNorm(groups, 6)
    single.load_state_dict(double.state_dict())
    (y, backward), (expected, theirs) = single.vjp(x.astype("f")), double.vjp(x)
    found = y, single(x.astype("f")), *leaves(backward(dy))
    for ours, exact in zip(found, (expected, expected, *leaves(theirs(dy))), strict=True):
        assert_same(ours, exact, 1e-4)


@pytest.mark.parametrize("layer", [("PReLU", (2,)), ("PReLU", ()), ("GLU", (1,))])
def test_gates_take_more_axes_than_their_kernel(layer):
    x = normal(3, 2, 2, 1, 1, 2, 1, 1, 1, 2)
    (y, backward), (flat, theirs) = (build(*layer).vjp(a) for a in (x, x.reshape(3, 2, -1)))
    for ours, exact in zip(leaves((y, backward(y))), leaves((flat, theirs(flat))), strict=True):
        assert_same(ours.reshape(exact.shape), exact, 1e-12)
