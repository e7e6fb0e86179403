"""A record gives the same result alone as padded in a batch, whatever the padding holds."""

import copy

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import F64, Custom, assert_gradients, assert_same, normal, randomize

LENGTHS = [9, 14, 6, 9, 11]


def conv(*args, **options):
    return nn.Conv1d(3, 3, *args, **options, **F64)


def gru(**options):
    return nn.GRU(3, 3, batch_first=True, **options, **F64)


class Reverse(nn.Module):
    """Mixes steps, behind its own vjp."""

    def forward(self, x):
        return np.flip(x, -1)

    def vjp(self, x):
        return self(x), lambda dy: (self(dy), {})


def by_source(self, x):
    y = self.b(self.a(x).reshape(3 * len(x), 1, -1))
    return y.reshape(len(x), 6, -1)


def gated(self, x):
    y = self.a(x)
    both = nn.concat([y[:, [2, 0]] * x[:, :2], 1 + y[:, 2:]], axis=1)
    return self.b(nn.stack([both, x], 0).transpose(1, 2, 3, 0)[..., 1:, 0].reshape(len(x), 3, -1))


# Layers on (N, 3, T) that end with time on the last axis, or with none.
MODELS = {
    "strided": lambda: [conv(3, 2, 1), nn.Tanh(), conv(2, 2), nn.Sigmoid(), conv(3, padding=1)],
    "same": lambda: [conv(4, 3, "same"), conv(2, 1, "same")],
    "reflect": lambda: [conv(3, 1, 2, padding_mode="reflect"), conv(3, padding="causal")],
    "causal modes": lambda: [
        conv(3, 1, "causal", padding_mode=m) for m in ("circular", "replicate")
    ],
    "max, then mixed": lambda: [
        *(nn.MaxPool1d(3, 2, 1), nn.Transpose(), nn.Linear(3, 2, **F64), nn.Transpose())
    ],
    "circular": lambda: [nn.Sigmoid(), conv(3, 2, 1, padding_mode="circular")],
    "transposed": lambda: [nn.Sigmoid(), nn.ConvTranspose1d(3, 2, 4, 2, 1, **F64)],
    "max": lambda: [conv(1), nn.MaxPool1d(3, 2, 1, ceil_mode=True), nn.ReLU()],
    "average": lambda: [nn.AvgPool1d(3, 2, 1, count_include_pad=False), nn.Upsample(None, 2)],
    "global": lambda: [conv(3), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(3, 2, **F64)],
    "frozen norm": lambda: [conv(3), nn.BatchNorm1d(3, dtype=np.float64).freeze(), conv(3, 1, 1)],
    "custom": lambda: [Custom(gated, a=conv(3, padding=1), b=conv(3, 2, 1))],
    "last step": lambda: [conv(3, 2), Custom(lambda _, x: x[..., -1] + x[:, :, 0])],
    "reversed": lambda: [conv(3), Custom(lambda _, x: x[..., ::-1]), conv(3, padding=1)],
    "twice": lambda: [conv(3), Custom(lambda _, x: nn.concat([x, x * x], 2)), conv(2)],
    "from the size": lambda: [conv(2), Custom(lambda _, x: x[..., x.shape[-1] - 1])],
    "image": lambda: [
        *(nn.Unflatten(1, (1, 3)), nn.Conv2d(1, 2, 3, 2, 1, **F64), nn.Flatten(1, 2))
    ],
    "sources in the batch": lambda: [
        Custom(by_source, a=conv(3), b=nn.Conv1d(1, 2, 3, 1, 1, **F64))
    ],
    "own vjp": lambda: [conv(3), Reverse(), conv(3, padding=1)],
    "bidirectional": lambda: [
        *(conv(3, 2, 1), nn.ReLU(), nn.MaxPool1d(2), nn.Transpose()),
        *(gru(bidirectional=True), nn.Linear(6, 2, **F64), nn.Transpose()),
    ],
    "final state": lambda: [nn.Transpose(), gru(bidirectional=True, output="last")],
    "time first": lambda: [nn.Transpose(0, 2), nn.Transpose(), nn.LSTM(3, 2, output="last", **F64)],
}


def padded(lengths, steps=15, fill=np.nan):
    x = normal(len(lengths), 3, steps)
    for record, length in zip(x, lengths, strict=True):
        record[:, length:] = fill
    return x


@pytest.mark.parametrize("name", MODELS)
def test_one_record_alone_and_padded_in_a_batch(name):
    model, x = randomize(nn.Sequential(*MODELS[name]())), padded(LENGTHS)
    y, backward = model.vjp(x, lengths=LENGTHS)
    assert_same(model(x, lengths=LENGTHS), y)
    dy = normal(*y.shape)
    dx, grads = backward(dy)
    totals = dict.fromkeys(grads, 0)
    for i, length in enumerate(LENGTHS):
        alone, backward = model.vjp(x[i : i + 1, :, :length])
        end = alone.shape[-1]
        dx_alone, grads_alone = backward(dy[i : i + 1, ..., :end])
        assert_same(y[i, ..., :end], alone[0])
        assert_same(dx[i, :, :length], dx_alone[0])
        assert not y[i, ..., end:].any()
        assert not dx[i, :, length:].any()
        totals = {key: total + grads_alone[key] for key, total in totals.items()}
    for key, total in totals.items():
        assert_same(grads[key], total)


@pytest.mark.parametrize("lengths", [[3, 1, 2], [2, 2, 2], [3, 3, 3]])
def test_time_is_found_when_every_axis_has_one_size(lengths):
    x = normal(3, 3, 3)
    first = nn.Sequential(nn.Sigmoid(), conv(3, padding=1))
    turned = nn.Sequential(nn.Transpose(), first, nn.Transpose())
    time_major = nn.Sequential(nn.Linear(3, 3, **F64), nn.GRU(3, 3, bidirectional=True, **F64))
    for i, n in enumerate(lengths):
        assert_same(first(x, lengths=lengths)[i, :, :n], first(x[i, :, :n]))
        assert_same(turned(x, lengths=lengths)[i, :n], turned(x[i, :n]))
        assert_same(time_major(x, lengths=lengths)[:n, i], time_major(x[:n, i]))


@pytest.mark.parametrize("layer", [conv(3), conv(3, padding_mode="replicate"), nn.MaxPool1d(3)])
@pytest.mark.parametrize("lengths", [[0, 2, 7], [0, 1, 2]])
def test_records_too_short_for_the_kernel_have_no_output(layer, lengths):
    y, backward = layer.vjp(padded(lengths, 7), lengths=lengths)
    dx, _ = backward(np.ones(y.shape))
    assert not y[:2].any()
    assert not dx[:2].any()
    assert y[2].any() == dx[2].any() == (lengths[2] == 7)


def test_statistics_ignore_the_padding():
    model = nn.Sequential(conv(3), nn.BatchNorm1d(3, momentum=1, dtype=np.float64), nn.ReLU())
    other = copy.deepcopy(model)
    x = padded(LENGTHS)
    y = model.vjp(x, lengths=LENGTHS)[0]
    steps = nn.concat([model[0](x[i, :, :n]) for i, n in enumerate(LENGTHS)], axis=1)
    assert_same(model[1].running_mean, steps.mean(1))
    assert_same(model[1].running_var, steps.var(1, ddof=1))
    assert_same(other.vjp(padded(LENGTHS, fill=1e9), lengths=LENGTHS)[0], y)
    assert_gradients(model, padded(LENGTHS, fill=0), lengths=LENGTHS)


def test_a_wrong_guess_of_the_time_axis_leaves_no_statistics():
    first = nn.BatchNorm1d(3, dtype=np.float64)
    model = Custom(lambda self, x: self.b(x + self.a(np.eye(3))), a=first, b=conv(1))
    model.vjp(normal(2, 3, 3), lengths=[1, 2])
    assert first.num_batches_tracked == 1


def test_a_second_input_that_joins_the_first_is_padded_alike():
    def forward(self, x, gate):
        return self.b(nn.concat([self.a(x) * gate, gate], axis=1)[:, 2:5])

    model, results = Custom(forward, a=conv(1), b=conv(1)), []
    for fill in (0, np.nan):
        y, backward = model.vjp(*[padded(LENGTHS, fill=fill)] * 2, lengths=LENGTHS)
        dx, grads = backward(y)
        results.append([y, *dx, *grads.values()])
    for pair in zip(*results, strict=True):
        assert_same(*pair)


def test_padding_may_hold_invalid_tokens():
    model = nn.Sequential(nn.Embedding(5, 3, **F64), gru(output="last"))
    assert_same(model([[1, 2, -1], [4, 99, 99]], lengths=[2, 1])[:1], model([[1, 2]]))


def test_a_forward_that_takes_lengths_is_in_charge_of_them():
    class Reader(nn.Module):
        def __init__(self):
            self.gru = gru()

        def forward(self, x, lengths=None):
            y, _ = self.gru(x.transpose(0, 2, 1), lengths=lengths)
            return y[np.arange(len(y)), np.asarray(lengths) - 1]

    reader, x = Reader(), padded(LENGTHS, fill=0)
    expected = reader.gru(x.transpose(0, 2, 1), lengths=LENGTHS)[1][0]
    assert_same(reader(x, lengths=LENGTHS), expected)
    assert_gradients(reader, x, lengths=LENGTHS)
    model = nn.Sequential(conv(2, 2), reader)
    assert_same(model(x, lengths=LENGTHS)[:1], reader(model[0](x[:1, :, :9]), lengths=[4]))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([conv(1), nn.Flatten()], "reshape the time axis"),
        ([conv(1), Custom(lambda _, x: x.sum(-1) / x.shape[-1])], "size of the time axis"),
        ([conv(1), Custom(lambda _, x: x[..., 10])], "past the end of a record"),
        ([conv(1), Custom(lambda _, x: x - x.mean(0))], "holds the batch"),
        ([conv(1), Custom(lambda _, x: x[..., :5] + x[..., 10:])], "lengths differ"),
        ([conv(1), nn.Linear(15, 2)], r"Linear\(15, 2\) mixes the last axis"),
        ([conv(1), nn.GRU(15, 2, batch_first=True)], "nn.Transpose"),
    ],
)
def test_what_would_depend_on_the_padding_is_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        nn.Sequential(*layers)(padded(LENGTHS), lengths=LENGTHS)


@pytest.mark.parametrize("lengths", [[1, 2], [1, 2, 16], [1, 2, -1], [1.0, 2, 3], [[1, 2, 3]], 3])
def test_bad_lengths_are_refused(lengths):
    with pytest.raises((TypeError, ValueError), match="lengths must"):
        nn.Sequential(conv(1))(normal(3, 3, 15), lengths=lengths)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.Dropout1d()])
def test_a_stepwise_layer_alone_does_not_guess_between_time_and_channels(layer):
    with pytest.raises(ValueError, match="cannot tell whether time"):
        layer(np.ones((2, 8, 5)), lengths=[5, 3])
    assert layer(np.ones((2, 1, 5)), lengths=[5, 3])[1].tolist() == [[1, 1, 1, 0, 0]]


@pytest.mark.parametrize(
    "stretch",
    [
        lambda code, steps: np.repeat(code[:, None], steps, 1),
        lambda code, steps: np.stack([code * t for t in range(steps)], 1),
        lambda code, steps: np.zeros((len(code), steps, 3)) + code[:, None],
    ],
)
def test_a_sequence_made_from_the_padded_size_is_refused_until_it_is_given_time(stretch):
    def autoencoder(self, x):
        _, steps, _ = x.shape
        inputs = stretch(self.encode(x)[0], steps)
        return self.decode(inputs + np.zeros_like(x[..., :1]) if self.is_timed else inputs)[0]

    model = Custom(autoencoder, encode=gru(output="last"), decode=gru(), is_timed=False)
    x = padded(LENGTHS).swapaxes(1, 2)
    for call in (model, model.vjp):
        with pytest.raises(ValueError, match="spans the padded size"):
            call(x, lengths=LENGTHS)
    model.is_timed = True
    y = model(x, lengths=LENGTHS)
    assert_same(y[:1, :9], model(x[:1, :9]))
    assert not y[0, 9:].any()


@pytest.mark.parametrize("function", [np.add, np.multiply, np.maximum])
def test_the_padded_size_cannot_enter_a_plain_array(function):
    model = Custom(lambda _, x: x * function(np.ones(1), x.shape[1]))
    with pytest.raises((TypeError, ValueError), match="size of the time axis"):
        model(np.ones((2, 4, 1)), lengths=[4, 2], time_axis=1)
