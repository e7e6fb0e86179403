"""`fit` with `lengths` and `truncate`."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import nn
from tests.nn.train.support import F64, assert_same_state, classes, fit, tagger

X, Y = classes(4, 11)
LENGTHS = np.array([7, 11, 0, 3])
PER_STEP = partial(nn.cross_entropy, axis=-1)


def padded(array, lengths, filler):
    array = array.copy()
    array[np.arange(array.shape[1]) >= lengths[:, None]] = filler
    return array


def convolutions(padding="causal"):
    """(N, 5, T) to (N, 3, ceil(T / 2))."""
    return nn.Sequential(
        nn.Conv1d(5, 6, 3, stride=2, padding=padding, rng=0, **F64),
        nn.Tanh(),
        nn.Conv1d(6, 3, 2, padding=padding, rng=1, **F64),
    )


def one_step_from_single_records(model, records, loss):
    """Descend the mean loss over all steps, with each record run alone and unpadded."""
    total, grads = 0, dict.fromkeys(model.parameters(), 0)
    for x, y in records:
        output, backward = model.vjp(x[None])
        for name, gradient in backward(loss(output, y[None], reduction="sum")[1])[1].items():
            grads[name] += gradient
        total += y.size
    nn.SGD(model, lr=1 / total).step(grads)
    return model


def one_step(model, x, y, loss, **options):
    fit(model, x, y, loss=lambda a, b: loss(a, b), optimizer=nn.SGD(model, lr=1), **options)
    return model


def test_padding_reaches_neither_the_loss_nor_the_metrics():
    records = [(x[:n], y[:n]) for x, y, n in zip(X, Y, LENGTHS, strict=True) if n]
    x, y = padded(X, LENGTHS, np.nan), padded(Y, LENGTHS, 99)
    model = one_step(tagger(), x, y, PER_STEP, lengths=LENGTHS)
    assert_same_state(model, one_step_from_single_records(tagger(), records, PER_STEP), 1e-13)

    right = np.concatenate([model(x[None])[0].argmax(1) == y for x, y in records])
    options = {"loss": PER_STEP, "metrics": [partial(nn.accuracy, axis=-1)]}
    for truncate in (None, 4):
        scores = nn.evaluate(model, [(x, y, LENGTHS)], truncate=truncate, **options)
        assert scores["accuracy"] == pytest.approx(right.mean())
    assert_allclose(nn.predict(model, x, lengths=LENGTHS, batch_size=3), model(x, lengths=LENGTHS))


@pytest.mark.parametrize("labels", [True, False])
def test_lengths_follow_strides_on_channels_first_arrays(labels):
    x, y = padded(X, LENGTHS, np.nan).swapaxes(1, 2), Y[:, :6]
    loss = partial(nn.cross_entropy, axis=1) if labels else nn.mse_loss
    y = y if labels else X[:, :6, :3].swapaxes(1, 2)
    records = [(x[i, :, :n], y[i, ..., : (n + 1) // 2]) for i, n in enumerate(LENGTHS) if n]
    model = one_step(convolutions(), x, y, loss, lengths=LENGTHS)
    assert_same_state(model, one_step_from_single_records(convolutions(), records, loss), 1e-13)


def test_lengths_with_one_target_a_sequence():
    lengths, make = np.array([7, 11, 1, 3]), partial(tagger, output="last")
    records = [(x[:n], y) for x, y, n in zip(X, Y[:, 0], lengths, strict=True)]
    x = padded(X, lengths, np.nan)
    model = one_step(make(), x, Y[:, 0], nn.cross_entropy, lengths=lengths)
    expected = one_step_from_single_records(make(), records, nn.cross_entropy)
    assert_same_state(model, expected, 1e-13)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_truncate_carries_the_state_and_starts_each_batch_afresh(lengths):
    expected, model = (nn.LSTM(5, 3, batch_first=True, rng=0, **F64) for _ in range(2))
    optimizer = nn.Adam(expected, lr=0.1)
    for rows in (slice(0, 2), slice(2, 4)):
        state, ends = None, np.full(2, 11) if lengths is None else lengths[rows]
        for start in range(0, ends.max(), 4):
            x, y = X[rows, start : start + 4], Y[rows, start : start + 4]
            within = np.clip(ends - start, 0, x.shape[1])
            (output, state), backward = expected.vjp(x, state, within)
            optimizer.step(backward(PER_STEP(output, y, lengths=within)[1])[1])
    options = {"batch_size": 2, "shuffle": False, "lengths": lengths, "truncate": 4}
    fit(model, X, Y, loss=PER_STEP, optimizer=nn.Adam(model, lr=0.1), **options)
    assert_same_state(model, expected, 1e-12)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("truncate", [1, 3, 50])
def test_windows_see_the_outputs_of_the_whole_sequence(truncate, lengths):
    for model, x, y, loss in [
        (tagger(), X, Y, PER_STEP),
        (tagger(output="last"), X, Y[:, 0], nn.cross_entropy),
        (convolutions(), X.swapaxes(1, 2), Y[:, :6], partial(nn.cross_entropy, axis=1)),
    ]:
        options = {"loss": loss, "lengths": lengths}
        history = fit(model, x, y, optimizer=nn.SGD(model, lr=0), truncate=truncate, **options)
        assert history["loss"][0] == pytest.approx(nn.evaluate(model, x, y, **options)["loss"])


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_a_window_that_holds_the_whole_sequence_has_its_gradient(mode, lengths):
    def make():  # The second layer's padding repeats a step that the first one's weights gave.
        second = nn.Conv1d(6, 3, 4, padding="causal", padding_mode=mode, rng=1, **F64)
        return nn.Sequential(nn.Conv1d(5, 6, 2, padding="causal", rng=0, **F64), second)

    data = X.swapaxes(1, 2), Y, partial(nn.cross_entropy, axis=1)
    expected = one_step(make(), *data, lengths=lengths)
    assert_same_state(one_step(make(), *data, lengths=lengths, truncate=11), expected, 1e-13)


def test_memory_does_not_grow_with_the_sequence():
    peaks = []
    for steps in (400, 400, 8000):
        model, (x, y) = tagger(), classes(4, steps)
        tracemalloc.start()
        fit(model, x, y, loss=PER_STEP, truncate=100)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + x.nbytes / 10


def test_a_model_that_looks_ahead_is_refused():
    both_ways = nn.Sequential(nn.GRU(5, 3, batch_first=True, bidirectional=True))
    with pytest.raises(ValueError, match="GRU"):
        fit(both_ways, X, Y, loss=PER_STEP, truncate=4)
    with pytest.raises(ValueError, match="Conv1d"):
        fit(convolutions("same"), X.swapaxes(1, 2), Y[:, :6], loss=PER_STEP, truncate=4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (Y[:, :9], {"lengths": LENGTHS}, "11 steps"),
        (Y[:, :9], {"truncate": 4}, "y has 9 steps"),
        (np.tile(Y, 2), {"truncate": 4}, "y has 22 steps"),
        (Y[:, 0], {"truncate": 4}, 'output="last"'),
        (Y, {"lengths": LENGTHS[:3]}, "one entry for each sequence"),
        (Y, {"lengths": LENGTHS + 1}, "lengths"),
        (Y, {"lengths": LENGTHS + 1, "truncate": 4}, "lengths"),
    ],
)
def test_targets_and_lengths_that_do_not_fit_change_nothing(y, options, message):
    model = tagger()
    with pytest.raises(ValueError, match=message):
        fit(model, X, y, loss=PER_STEP, **options)
    assert_same_state(model, tagger())


def test_validation_must_say_whether_it_is_padded():
    with pytest.raises(ValueError, match=r"validation=\(x, y, lengths\)"):
        fit(tagger(), X, Y, loss=PER_STEP, lengths=LENGTHS, validation=(X, Y))
    fit(tagger(), X, Y, loss=PER_STEP, lengths=LENGTHS, validation=(X, Y, None))
