"""Chunks of any size give the result of the whole sequence."""

import copy

import numpy as np
import pytest

from cfund import nn
from cfund._time.streaming import Carry
from cfund.nn._trace import trace
from tests.nn.model_support import F64, Custom, assert_same, normal, randomize


def causal(*args, **options):
    return nn.Conv1d(3, 3, *args, padding="causal", **options, **F64)


def gated(self, x):
    y = self.conv(x)
    y = x + self.conv(np.tanh(y[:, :1]) * y / 2)
    return self.lstm(y.transpose(0, 2, 1))[0].transpose(0, 2, 1)


def chomped(self, x):
    return x + np.tanh(self.conv(x))[..., :-4] + self.conv(x)[..., : x.shape[-1]]


def skipping(self, x):
    return x + self.up(self.down(x))[..., : x.shape[-1]]


def cropped(self, x):
    y = self.conv(x)
    return y + x[..., -y.shape[-1] :]


class Clip(nn.Module):
    def forward(self, x):
        return np.clip(x, -1, 1)

    def vjp(self, x):
        return self(x), lambda dy: (dy * (abs(x) < 1), {})


class StepwiseClip(Clip):
    stepwise = True


# Layers from (N, 3, T) to (N, C, T).
MODELS = {
    "dilated": lambda: [causal(3), nn.ReLU(), causal(2, dilation=4), nn.Dropout(), causal(1)],
    "strided": lambda: [causal(3, 2), nn.BatchNorm1d(3, dtype=np.float64), causal(2, 5)],
    "replicate": lambda: [causal(4, padding_mode="replicate"), StepwiseClip()],
    "explicit padding": lambda: [nn.Conv1d(3, 2, 3, padding=[(2, 0)], **F64)],
    "own vjp": lambda: [causal(2), Clip()],
    "differences": lambda: [causal(2), Custom(lambda _, x: np.cumsum(np.diff(x, 2), -1))],
    "pooled": lambda: [
        causal(2),
        nn.MaxPool1d(2),
        causal(3),
        nn.AvgPool1d(3, 2),
        nn.Upsample(None, 3),
    ],
    "transposed": lambda: [causal(4, 2), nn.ConvTranspose1d(3, 3, 5, 2, "causal", **F64)],
    "pad first": lambda: [nn.ConstantPad1d((4, 0), 0.5), nn.Conv1d(3, 3, 3, dilation=2, **F64)],
    "pad, then trim": lambda: [Custom(chomped, conv=nn.Conv1d(3, 3, 3, 1, 4, 2, **F64))],
    "skip around a stride": lambda: [
        Custom(skipping, down=causal(4, 2), up=nn.ConvTranspose1d(3, 3, 4, 2, **F64))
    ],
    "no padding": lambda: [Custom(cropped, conv=nn.Conv1d(3, 3, 3, dilation=2, **F64))],
    "image": lambda: [
        nn.Unflatten(1, (1, 3)),
        nn.Conv2d(1, 2, 3, padding=[(1, 1), (2, 0)], **F64),
        nn.MaxPool2d((2, 1)),
        nn.Flatten(1, 2),
    ],
    "recurrent": lambda: [
        *(causal(3, 2), nn.Transpose(), nn.GRU(3, 4, 2, batch_first=True, **F64)),
        *(nn.Linear(4, 2, **F64), nn.Transpose()),
    ],
    "custom": lambda: [Custom(gated, conv=causal(3), lstm=nn.LSTM(3, 2, batch_first=True, **F64))],
}


def streamed(stream, x, sizes, axis):
    outputs = []
    for chunk in np.split(x, np.cumsum(sizes), axis):
        buffer = chunk.copy()
        outputs.append(stream(buffer))
        buffer[...] = -1
    return np.concatenate(outputs, axis)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("sizes", [[1] * 30, [0, 3, 0, 1, 7, 2, 11], [3] * 10])
def test_chunks_give_the_whole_sequence(name, sizes):
    model, x = randomize(nn.Sequential(*MODELS[name]())), normal(3, 3, 31)
    stream = nn.Stream(model)
    assert_same(streamed(stream, x, sizes, 2), model(x))
    stream.reset()
    assert_same(streamed(stream, x[:1], sizes, 2), model(x[:1]))


def test_every_place_of_the_time_axis():
    rnn, x = nn.LSTM(3, 2, **F64), normal(9, 3, 3)
    words = nn.Sequential(nn.Embedding(9, 3, **F64), nn.RNN(3, 2, batch_first=True, **F64))
    tokens = np.arange(18).reshape(2, 9) % 7
    assert_same(streamed(nn.Stream(rnn), x, [3, 1], 0), rnn(x)[0])
    assert_same(streamed(nn.Stream(rnn), x[:, 0], [3, 1], 0), rnn(x[:, 0])[0])
    assert_same(streamed(nn.Stream(causal(3)), x[:, 0].T, [3, 1], 1), causal(3)(x[:, 0].T))
    assert_same(streamed(nn.Stream(words), tokens, [2, 1], 1), words(tokens))
    assert_same(streamed(nn.Stream(words), tokens[0], [2, 1], 0), words(tokens[0]))


def test_a_failed_chunk_and_a_copy_leave_the_state_as_it_was():
    model, x = nn.Sequential(*MODELS["recurrent"]()), normal(2, 3, 12)
    stream = nn.Stream(model)
    stream(x[..., :4])
    with pytest.raises(ValueError, match="batch and channels of the first"):
        stream(x[:1, :, 4:])
    for each in (copy.deepcopy(stream), stream):
        assert_same(each(x[..., 4:]), model(x)[..., 2:])


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(3, 3, 3, padding="same"),
        causal(3, padding_mode="reflect"),
        nn.ConvTranspose1d(3, 3, 2),
        nn.MaxPool1d(3, 1, 1),
        nn.GroupNorm(1, 3),
        nn.Upsample(None, 2, "linear"),
        nn.GRU(3, 3, bidirectional=True),
    ],
    ids=repr,
)
def test_a_layer_that_cannot_stream_is_named(layer):
    model = Custom(lambda self, x: nn.chain(x, *self.inner), inner=[causal(2), layer])
    with pytest.raises(ValueError, match=rf"'inner\.1', {type(layer).__name__}\("):
        nn.Stream(model)(normal(3, 3, 4))


@pytest.mark.parametrize(
    "layer",
    [
        nn.Flatten(),
        nn.Linear(4, 4),
        Custom(lambda _, x: x - x[..., :1]),
        Custom(lambda _, x: x[..., ::-1]),
        Custom(lambda _, x: x / x.shape[-1]),
        Custom(lambda _, x: x + np.arange(4.0)),
        Custom(lambda _, x: x - x.mean(-1, keepdims=True)),
    ],
)
def test_other_ways_of_mixing_steps_are_refused(layer):
    with pytest.raises((TypeError, ValueError), match=r"time|stream"):
        nn.Stream(nn.Sequential(causal(2), layer))(normal(2, 3, 4))


def test_a_window_gets_the_gradients_of_its_own_steps():
    model, x, carry = nn.Sequential(causal(4, 2), nn.Tanh()), normal(2, 3, 12), Carry(2)
    trace(model, (x[..., :5],), {}, carry=carry)
    window = trace(model, (x[..., 5:],), {"lengths": [7, 2]}, record=True, carry=carry)
    y, backward = model.vjp(x, lengths=[12, 7])
    assert_same(window.output, y[..., 3:])
    assert window.time_axes[0].lengths.tolist() == [3, 1]
    dy = normal(*y.shape) * (np.arange(6) >= 3)
    (dx, grads), (expected_dx, expected) = window.backward(dy[..., 3:]), backward(dy)
    assert_same(dx, expected_dx[..., 5:])
    assert_same(grads["0.weight"], expected["0.weight"])


@pytest.mark.parametrize("sizes", [[1, 1, 3], [3, 1, 1]])
def test_one_step_survives_a_reshape_that_adds_an_axis_of_one(sizes):
    x, rnn = normal(1, 7), nn.GRU(1, 1, batch_first=True, **F64)
    for model in (
        nn.Sequential(nn.Unflatten(1, (-1, 1)), rnn, nn.Flatten()),
        nn.Sequential(nn.Unflatten(1, (-1, 1)), nn.Linear(1, 1, **F64), rnn, nn.Flatten()),
        nn.Sequential(nn.Unflatten(1, (1, -1)), nn.Conv1d(1, 1, 1, **F64), nn.Transpose(), rnn),
    ):
        assert_same(streamed(nn.Stream(model), x, sizes, 1), model(x))


def test_outputs_belong_to_the_caller_and_changes_to_the_model_count():
    model = nn.Sequential(nn.LSTM(3, 2, **F64))
    x, stream = normal(5, 1, 3), nn.Stream(model)
    for step in range(3):
        stream(x[step : step + 1])[...] = np.nan
    model.append(nn.Tanh())
    assert_same(streamed(stream, x[3:], [1], 0), model(x)[3:])


def with_an_encoder(forward):
    model = Custom(forward)
    model.encoder = nn.LSTM(3, 3, batch_first=True, **F64)
    model.last = nn.GRU(3, 3, batch_first=True, output="last", **F64)
    model.decoder = nn.GRU(3, 3, batch_first=True, **F64)
    model.linear = nn.Linear(3, 3, **F64)
    return model


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.decoder(x, m.encoder(x)[1][1])[0],
        lambda m, x: m.last(x, m.linear(m.last(x)[0] * 2).reshape(1, -1, 3))[0],
        lambda m, x: x + m.encoder(x)[1][0][-1][:, None],
        lambda m, x: m.decoder(x * nn.concat([m.last(x)[0]] * 2, 1)[:, None, :3])[0],
    ],
)
def test_a_final_state_that_is_fed_back_into_the_steps_looks_ahead(forward):
    model, x = with_an_encoder(forward), normal(2, 6, 3)
    with pytest.raises(ValueError, match="looks ahead"):
        nn.Stream(model)(x)
    with pytest.raises(ValueError, match="looks ahead"):
        nn.fit(model, x, model(x), loss=nn.mse_loss, optimizer=nn.Adam(model), truncate=2)


def test_a_head_on_the_final_states_streams():
    model = with_an_encoder(lambda m, x: m.linear(m.encoder(x)[1][0][-1] + m.last(x)[0]))
    x, stream = normal(2, 6, 3), nn.Stream(model)
    stream(x[:, :4])
    assert_same(stream(x[:, 4:]), model(x))


class Scaled(nn.Module):
    def forward(self, x):
        return 2 * x[:, None]

    def vjp(self, x):
        return self(x), lambda dy: (2 * dy[:, 0], {})


def test_a_final_state_is_followed_through_a_module_with_its_own_vjp():
    model = with_an_encoder(lambda m, x: x + m.own(m.last(x)[0]))
    model.own = Scaled()
    with pytest.raises(ValueError, match="looks ahead"):
        nn.Stream(model)(normal(2, 6, 3))


def test_a_recurrent_stream_explains_a_change_of_batch():
    custom, x = with_an_encoder(lambda m, x: m.encoder(x)[0]), normal(2, 6, 3)
    for stream in map(nn.Stream, (custom, custom.encoder)):
        stream(x)
        with pytest.raises(ValueError, match=r"batch of the first, \(2,\).*reset the stream"):
            stream(x[:1])


def test_repeated_chunks_between_others_and_new_weights():
    """Chunks that repeat are replayed from a graph, which must hand its state back."""
    model = nn.Sequential(*MODELS["pooled"](), *MODELS["strided"](), *MODELS["transposed"]())
    x, stream = normal(2, 3, 700), nn.Stream(model)
    sizes = [40] * 4 + [3] + [40, 80] * 3 + [7] * 5
    assert_same(streamed(stream, x, sizes, 2), model(x))

    stream, layer = nn.Stream(model := nn.Sequential(causal(3), nn.Tanh())), model[0]
    streamed(stream, x[..., :20], [5] * 3, 2)
    layer.bias = [1, 2, 3]
    for each in (copy.deepcopy(stream), stream):
        assert_same(streamed(each, x[..., 20:40], [5] * 3, 2), model(x)[..., 20:40])


def test_an_axis_in_doubt_is_asked_for():
    model, x = nn.Sequential(nn.Conv2d(1, 1, 2, padding="causal", **F64)), normal(2, 1, 6, 6)
    with pytest.raises(ValueError, match=r"axis 3 or 2 .* time_axis"):
        nn.Stream(model)(x)
    with pytest.raises(ValueError, match="time_axis"):
        model(x, lengths=[6, 4])
    assert_same(streamed(nn.Stream(model, time_axis=2), x, [1, 2], 2), model(x))
    model.time_axis = -1
    assert_same(streamed(nn.Stream(model), x, [1, 2], 3), model(x))
    assert_same(model(x, lengths=[6, 4])[1, ..., :4], model(x[1, ..., :4]))
