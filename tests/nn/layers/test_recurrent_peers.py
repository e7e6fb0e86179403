"""The same weights give the same results in PyTorch and ONNX Runtime."""

import numpy as np
import pytest

from cfund import nn
from tests.support import assert_close


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("lengths", [None, [3, 9, 1, 6]])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"batch_first": True}),
        ("RNN", {"nonlinearity": "relu", "num_layers": 2, "bidirectional": True}),
        ("LSTM", {"bias": False}),
        ("LSTM", {"num_layers": 3, "bidirectional": True, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_pytorch(kind, options, lengths, dtype):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(5, 21, dtype=torch.float64, **options)
    ours = getattr(nn, kind)(5, 21, dtype=dtype, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})

    def random(*shape):
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)

    def plain(tensors):
        arrays = tuple(tensor.detach().numpy() for tensor in tensors)
        return arrays if kind == "LSTM" else arrays[0]

    x = random(4, 9, 5) if theirs.batch_first else random(9, 4, 5)
    shape = (theirs.num_layers * (1 + theirs.bidirectional), 4, 21)
    first, dlast = ([random(*shape) for _ in range(1 + (kind == "LSTM"))] for _ in range(2))
    packing = torch.nn.utils.rnn
    packed = packing.pack_padded_sequence(x, lengths or [9] * 4, theirs.batch_first, False)
    y, last = theirs(packed, tuple(first) if kind == "LSTM" else first[0])
    y = packing.pad_packed_sequence(y, theirs.batch_first)[0]
    last, dy = last if kind == "LSTM" else [last], random(*y.shape)
    torch.autograd.backward([y, *last], [dy, *dlast])

    (our_y, our_last), backward = ours.vjp(x.detach().numpy(), plain(first), lengths)
    (dx, dfirst), grads = backward(dy.detach().numpy(), plain(dlast))
    assert_close(our_y, y.detach().numpy())
    assert_close(np.array(our_last), np.array(plain(last)))
    assert_close(dx, x.grad.numpy())
    assert_close(np.array(dfirst), np.array(plain(part.grad for part in first)))
    for name, parameter in theirs.named_parameters():
        assert_close(grads[name], parameter.grad.numpy())


def test_onnx_resets_before_the_product_by_default():
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    layer, helper = nn.GRU(4, 6, reset_after=False, rng=0), onnx.helper
    x = np.random.default_rng(0).standard_normal((8, 3, 4), np.float32)
    w, r, *biases = (
        array.reshape(3, 6, -1)[[1, 0, 2]].reshape(1, *array.shape)
        for array in layer.state_dict().values()
    )
    feed = {"x": x, "w": w, "r": r, "b": np.hstack(biases)}
    *inputs, y = (helper.make_tensor_value_info(name, 1, None) for name in [*feed, "y"])
    graph = helper.make_graph([helper.make_node("GRU", feed, "y", hidden_size=6)], "g", inputs, [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
    expected = runtime.InferenceSession(model.SerializeToString()).run(None, feed)[0][:, 0]
    assert_close(layer(x)[0], expected)
    assert np.abs(nn.GRU(4, 6, rng=0)(x)[0] - expected).max() > 0.05
