"""Streams that run from plans."""

import copy
import tracemalloc

import numpy as np
import pytest

from cfund import nn
from cfund.nn import _stream
from cfund.nn import functional as F
from tests.compile.support import assert_close
from tests.nn.model_support import F64, Custom, normal


class Gated(nn.Module):
    def __init__(self, padding):
        self.wide = [nn.Conv1d(4, 8, 3, 1, padding, dilation, **F64) for dilation in (1, 2, 8)]
        self.back = [nn.Conv1d(4, 4, 1, **F64) for _ in self.wide]
        self.gain = 1.0

    def forward(self, x):
        skips = 0
        for wide, back in zip(self.wide, self.back, strict=True):
            a, b = np.split(wide(x), 2, 1)
            z = back(np.tanh(a) * F.sigmoid(b))
            x = z + x[:, :, -z.shape[2] :]
            skips = z if np.ndim(skips) == 0 else z + skips[:, :, -z.shape[2] :]
        return x * self.gain, skips


def recurrent():
    layers = nn.Conv1d(4, 6, 4, 2, **F64), nn.Transpose(), nn.LSTM(6, 5, 2, batch_first=True, **F64)
    return nn.Sequential(*layers, nn.Transpose(), nn.ConvTranspose1d(5, 2, 2, 2, **F64))


MODELS = {
    "causal": lambda: nn.compile(Gated("causal")),
    "valid": lambda: nn.compile(Gated(0)),
    "built in": recurrent,
}
X = normal(2, 4, 400)


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.fixture
def followed(monkeypatch):
    """Lists the chunks that no plan has run."""
    chunks, trace = [], _stream.trace
    monkeypatch.setattr(_stream, "trace", lambda *a, **k: chunks.append(a) or trace(*a, **k))
    return chunks


@pytest.mark.parametrize("name", MODELS)
def test_chunks_of_changing_sizes_give_the_whole(name, followed):
    model = MODELS[name]()
    stream, cuts = nn.Stream(model), np.cumsum([40, *[8, 8, 2, 16, 2, 4] * 8])
    for _ in range(2):
        parts = [first(stream(chunk)) for chunk in np.split(X, cuts, 2)]
        assert_close(np.concatenate(parts, 2), first(model(X)))
        stream.reset()
    assert len(followed) <= 4


def test_it_follows_changes_and_copies_go_their_own_way():
    model = Gated("causal")
    stream, eager = nn.Stream(nn.compile(model)), nn.Stream(model)
    for i, chunk in enumerate(np.split(X, 40, 2)):
        if i == 10:
            model.gain = 2.0
        if i == 15:
            model.back[0].weight = model.back[0].weight * 2
        if i == 20:
            fork, their_fork = copy.copy(stream), copy.copy(eager)
        if i == 25:
            with pytest.raises(ValueError, match="batch"):
                stream(chunk[:1])
        assert_close(stream(chunk), eager(chunk))
    assert_close(fork(X), their_fork(X))


def test_side_effects_happen_once_a_chunk():
    def forward(m, x):
        m.calls += 1
        return m.conv(x)

    model = Custom(forward, calls=0, conv=nn.Conv1d(4, 4, 2, padding="causal"))
    stream = nn.Stream(nn.compile(model))
    for chunk in np.split(X, 8, 2):
        stream(chunk)
    assert model.calls == 8


def test_a_chunk_allocates_nothing_but_its_output():
    stream, chunk = nn.Stream(nn.compile(Gated("causal"))), normal(256, 4, 64)
    for _ in range(4):
        stream(chunk)
    tracemalloc.start()
    outputs = stream(chunk)
    with_outputs, peak = tracemalloc.get_traced_memory()
    del outputs
    left = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert max(peak - with_outputs, left) < 20_000  # A tenth of the state: Python's own objects.
