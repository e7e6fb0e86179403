"""A saved stream, fed chunk by chunk from a state of zeros, gives what the stream does."""

import numpy as np
import pytest

import cfund.onnx
from cfund import nn
from tests.nn.architectures import in_cfund
from tests.nn.model_support import Custom, randomize
from tests.onnx.support import normal
from tests.onnx.writing.saving import File, assert_close


def then_gru(first):
    gru = nn.GRU(3, 4, 2, batch_first=True)
    return Custom(lambda m, x: m.gru(m.first(x).mT)[0], first=first, gru=gru)


def from_learned_state(m, x):
    return m.gru(x.mT, np.broadcast_to(m.start, (1, len(x), 4)))[0]


def skipping(m, x):
    y = m.conv(x)
    return y + x[..., -y.shape[2] :]


# Each has the size of a chunk, and whether its first chunks need steps of their own.
MODELS = {
    "no state": (lambda: nn.Conv1d(3, 2, 1), 2, False),
    "causal": (lambda: then_gru(nn.Conv1d(3, 3, 3, padding="causal", dilation=2)), 1, False),
    "TCN": (lambda: in_cfund.TCN(3, 6, 3), 4, False),
    "sizes": (lambda: Custom(lambda _, x: x.reshape(len(x), 1, 3, x.shape[2])), 3, False),
    "running sum": (lambda: Custom(lambda _, x: np.cumsum(x, 2)), 3, False),
    "down and up": (
        lambda: nn.Sequential(
            nn.Conv1d(3, 4, 4, 2, "causal"), nn.Tanh(), nn.ConvTranspose1d(4, 1, 4, 2, "causal")
        ),
        4,
        None,
    ),
    "no padding": (lambda: then_gru(nn.Conv1d(3, 3, 4, dilation=2)), 2, True),
    "skip": (lambda: Custom(skipping, conv=nn.Conv1d(3, 3, 4)), 2, True),
    "edge": (lambda: nn.Conv1d(3, 2, 3, padding="causal", padding_mode="replicate"), 3, True),
    "learned state": (
        lambda: Custom(from_learned_state, gru=nn.GRU(3, 4, batch_first=True), start=normal(4)),
        3,
        True,
    ),
}


def assert_streams_alike(run, saved, stream, chunks, batch):
    shapes = [[batch if n == "batch" else n for n in shape] for shape in saved.inputs.values()]
    state = [np.zeros(s, np.int64 if len(s) == 1 else np.float32) for s in shapes[1:]]
    stream.reset()
    for chunk in chunks:
        y, *state = run(chunk, *state)
        assert_close(y, stream(chunk))


@pytest.mark.parametrize("name", MODELS)
def test_chunks_give_the_outputs_of_the_stream(name, tmp_path):
    build, size, has_start = MODELS[name]
    stream = nn.Stream(randomize(build()), time_axis=2)
    file = File(tmp_path, stream, normal(1, 3, size))
    assert has_start in (None, "If" in file.operators)
    assert file.saved.free == ("batch",)
    assert list(file.saved.outputs)[1:] == [f"next_{x}" for x in list(file.saved.inputs)[1:]]
    chunks, loaded = normal(8, 2, 3, size), cfund.onnx.load(file.path)
    assert_streams_alike(file, file.saved, stream, chunks, 2)
    if len(file.saved.outputs) > 1:
        assert_streams_alike(loaded, file.saved, stream, chunks, 2)


@pytest.mark.parametrize("name", ["causal", "TCN", "sizes", "learned state"])
def test_chunks_may_have_any_size_where_time_is_free(name, tmp_path):
    stream = nn.Stream(randomize(MODELS[name][0]()), time_axis=2)
    file = File(tmp_path, stream, normal(1, 3, 4), free_axes={"time": 2})
    assert_streams_alike(file, file.saved, stream, [normal(1, 3, n) for n in (1, 9, 2, 30)], 1)


def test_a_stream_in_use_is_left_alone(tmp_path):
    stream, chunks = nn.Stream(nn.LSTM(3, 2)), normal(3, 4, 1, 3)
    outputs = [stream(chunks[0])]
    file = File(tmp_path, stream, chunks[0])
    outputs += [stream(chunk) for chunk in chunks[1:]]
    assert_close(np.concatenate(outputs), stream.model(np.concatenate(chunks))[0])
    assert_streams_alike(file, file.saved, stream, normal(3, 4, 5, 3), 5)


def test_chunks_must_be_a_multiple_of_the_stride(tmp_path):
    with pytest.raises(NotImplementedError, match="multiple of any stride"):
        File(tmp_path, nn.Stream(nn.Conv1d(1, 1, 2, 2)), normal(1, 1, 3))
