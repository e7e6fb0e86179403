"""What fit and evaluate report, and when they stop."""

import tracemalloc
from functools import partial

import numpy as np
import pandas as pd
import pytest

from cfund import nn
from tests.nn.train.support import assert_same_state, classes, fit, mlp, noisy_mlp, tagger

X, Y = classes(200)


@pytest.mark.parametrize(
    ("labels", "loss"),
    [
        (np.where(np.arange(200) < 150, -100, Y), nn.cross_entropy),
        (np.sort(Y), partial(nn.cross_entropy, weight=[1, 1, 20])),
    ],
)
def test_scores_do_not_depend_on_the_batch_size(labels, loss):
    model = mlp()
    scores = nn.evaluate(model, X, labels, loss=loss, metrics=[nn.accuracy], batch_size=16)
    whole = {"loss": loss(model(X), labels)[0], "accuracy": nn.accuracy(model(X), labels)}
    assert scores == pytest.approx(whole, rel=1e-12)


def test_binary_accuracy_of_probabilities_splits_at_a_half():
    model, target = nn.Sequential(mlp(), nn.Sigmoid()), X[:, :3] > 0
    scores = nn.evaluate(
        model, X, target, loss=nn.binary_cross_entropy, metrics=[nn.binary_accuracy]
    )
    assert scores["binary_accuracy"] == pytest.approx(np.mean((model(X) > 0.5) == target))


def test_nan_logits_are_never_right():
    assert nn.accuracy(np.full((4, 3), np.nan), [0] * 4) == 0


def test_only_true_from_a_callback_stops_training():
    history = fit(mlp(), X, Y, loss=nn.cross_entropy, epochs=3, callback=lambda h: h["loss"])
    assert pd.DataFrame(history)["loss"].tolist() == history["loss"]
    assert history.epochs == 3


def test_patience_on_nan_validation_data_raises():
    with pytest.raises(nn.NonFiniteError, match="val_loss has been nan"):
        fit(mlp(), X, Y, loss=nn.cross_entropy, epochs=3, validation=(X * np.nan, Y), patience=1)


def test_a_last_single_row_does_not_stop_batch_norm():
    model = noisy_mlp()
    optimizer = nn.Adam(model)
    fit(model, X[:129], Y[:129], loss=nn.cross_entropy, optimizer=optimizer)
    assert optimizer.steps == 2


def test_predict_takes_batches_with_targets():
    model = mlp()
    batches = [(X[:50], Y[:50]), (X[50:], Y[50:])]
    np.testing.assert_allclose(nn.predict(model, batches), model(X), atol=1e-12)


def test_a_step_that_overflows_leaves_the_optimizer_as_it_was():
    model = nn.Linear(2, 2, rng=0)
    optimizer = nn.SGD(model, lr=1e3, momentum=0.9)
    optimizer.step(model.parameters())
    before = optimizer.state_dict()
    with pytest.raises(nn.NonFiniteError, match="overflows"):
        optimizer.step({key: np.full_like(w, 1e37) for key, w in model.parameters().items()})
    assert_same_state(optimizer, before)


def test_a_parameter_named_like_an_argument_of_savez(tmp_path):
    model, other = nn.Module(), nn.Module()
    model.file, other.file = np.ones(2), np.zeros(2)
    nn.save(model, tmp_path / "model.npz")
    nn.load(other, tmp_path / "model.npz")
    assert_same_state(other, model)


def rank_correlation(output, target):
    """A score that no mean over batches gives."""
    ranks = output[..., 0].ravel().argsort().argsort()
    return np.corrcoef(ranks, target.ravel())[0, 1]


def test_a_metric_of_your_own_scores_the_whole_data():
    model, labels = mlp(), np.sort(Y)
    options = {"loss": nn.cross_entropy, "metrics": [rank_correlation], "batch_size": 16}
    history = fit(model, X, labels, optimizer=nn.SGD(model, 0), validation=(X, labels), **options)
    expected = pytest.approx([rank_correlation(model(X), labels)])
    assert history["rank_correlation"] == expected
    assert history["val_rank_correlation"] == expected


@pytest.mark.parametrize("truncate", [None, 3])
def test_a_metric_gets_sequences_of_any_lengths_end_to_end(truncate):
    model, (x, y), lengths = tagger(), classes(5, 8), np.array([8, 3, 1, 8, 5])
    records = [(x[i : i + 1, :n], y[i : i + 1, :n]) for i, n in enumerate(lengths)]
    seen = []

    def metric(output, target):
        seen.append((output, target))
        return 0

    options = {"loss": partial(nn.cross_entropy, axis=-1), "truncate": truncate}
    nn.evaluate(model, x, y, lengths=lengths, batch_size=2, metrics=[metric], **options)
    nn.evaluate(model, records, metrics=[metric], **options)
    assert len(seen) == 2
    for output, target in seen:
        np.testing.assert_allclose(output, np.hstack([model(x) for x, _ in records]), atol=1e-13)
        np.testing.assert_array_equal(target, np.hstack([y for _, y in records]))


def test_means_keep_no_outputs():
    model, x, y = nn.Linear(1, 500, rng=0), np.ones((4000, 1)), np.zeros(4000, int)
    metrics = {"accuracy": nn.accuracy, "own": nn.averaged(lambda output, target: output.mean())}
    nn.evaluate(model, x[:1], y[:1], loss=nn.cross_entropy)  # Imports what it needs.
    tracemalloc.start()
    scores = nn.evaluate(model, x, y, loss=nn.cross_entropy, metrics=metrics, batch_size=60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model(x).nbytes / 4
    assert scores["own"] == pytest.approx(model(x).mean(), abs=1e-6)
