import signal
import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund import nn
from tests.nn.train.support import (
    F64,
    assert_same_state,
    classes,
    fit,
    mlp,
    noisy_mlp,
    stopped_by_ctrl_c,
    tagger,
)

X, Y = classes(50)
BATCHES = [(X[i : i + 16], Y[i : i + 16]) for i in range(0, 50, 16)]


def by_hand(model, batches, clip_norm=None):
    optimizer, values = nn.Adam(model), []
    for x, y in batches:
        output, backward = model.vjp(x)
        value, dy = nn.cross_entropy(output, y)
        grads = backward(dy)[1]
        optimizer.step(nn.clip_grad_norm(grads, clip_norm)[0] if clip_norm else grads)
        values.append(value)
    return model, values


@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_fit_is_the_plain_loop(clip_norm):
    expected, values = by_hand(noisy_mlp(), BATCHES * 2, clip_norm)
    model = noisy_mlp()
    options = {"epochs": 2, "batch_size": 16, "shuffle": False, "clip_norm": clip_norm}
    history = fit(model, X, Y, loss=nn.cross_entropy, **options)
    assert_same_state(model, expected)
    means = np.average(np.reshape(values, (2, 4)), axis=1, weights=[16, 16, 16, 2])
    assert_allclose(history["loss"], means)


def test_fit_learns_and_reports():
    model, (x, y) = mlp(), classes(300, rng=1)
    history = fit(
        model,
        x,
        y,
        loss=nn.cross_entropy,
        optimizer=nn.AdamW(model, lr=0.05),
        epochs=25,
        rng=0,
        validation=(X, Y),
        metrics=[nn.accuracy],
    )
    assert list(history) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert history["val_accuracy"][-1] == np.mean(model(X).argmax(1) == Y) > 0.9
    assert history["val_loss"][-1] == pytest.approx(nn.cross_entropy(model(X), Y)[0])
    lines = repr(history).splitlines()
    assert lines[0].split() == ["epoch", *history]
    assert [line.split()[0] for line in lines[10:13]] == ["10", "...", "16"]
    curves = history.plot(metric="accuracy").lines
    assert [list(c.get_ydata()) for c in curves] == [history["accuracy"], history["val_accuracy"]]


def test_each_epoch_sees_every_sample_once_in_a_new_order():
    seen = []

    def loss(output, target):
        seen.extend(target[:, 0])
        return nn.mse_loss(output, target)

    targets = np.repeat(np.arange(50.0)[:, None], 3, 1)
    fit(mlp(), X, targets, loss=loss, epochs=2, batch_size=16, rng=0)
    assert sorted(seen[:50]) == sorted(seen[50:]) == list(range(50))
    assert seen[:50] != seen[50:]
    fit(mlp(), X, targets, loss=loss, batch_size=16, drop_last=True)
    assert len(seen) == 100 + 48


def test_rng_settles_the_order_and_the_dropout():
    models = [mlp(nn.Dropout(0.5)) for _ in range(3)]
    for model, seed in zip(models, (0, np.random.default_rng(0), 1), strict=True):
        fit(model, X, Y, loss=nn.cross_entropy, batch_size=8, rng=seed)
    assert_same_state(models[0], models[1])
    assert not np.array_equal(models[0](X), models[2](X))


@pytest.mark.parametrize("source", [BATCHES, tuple(BATCHES), lambda: iter(BATCHES)])
def test_batches_from_an_iterable(source):
    model = mlp()
    history = fit(model, source, loss=nn.cross_entropy, epochs=2, validation=BATCHES[:2])
    assert_same_state(model, by_hand(mlp(), BATCHES * 2)[0])
    assert history["val_loss"][1] == pytest.approx(nn.cross_entropy(model(X[:32]), Y[:32])[0])


def test_lists_tables_and_odd_memory():
    pandas, expected = pytest.importorskip("pandas"), by_hand(mlp(), [(X, Y)])[0]
    for x, y in [
        (X.tolist(), Y.tolist()),
        (pandas.DataFrame(X, index=np.arange(50)[::-1]), pandas.Series(Y)),
        (np.asfortranarray(X.astype(">f8")), Y.astype(">u2")),
    ]:
        model = mlp()
        fit(model, x, y, loss=nn.cross_entropy, shuffle=False, validation=(x, y))
        assert_same_state(model, expected, atol=1e-14)


def test_a_memmap_is_not_loaded(tmp_path):
    x = np.memmap(tmp_path / "x", np.float64, "w+", shape=(4000, 1000))
    model = nn.Linear(1000, 2, rng=0)
    tracemalloc.start()
    fit(model, x, np.zeros(4000, int), loss=nn.cross_entropy, validation=(x, np.zeros(4000, int)))
    nn.predict(model, x, batch_size=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 8


def test_several_inputs():
    class Difference(nn.Module):
        def __init__(self):
            self.inner = mlp()

        def forward(self, a, b):
            return self.inner(a - b)

    model = Difference()
    fit(model, (2 * X, X), Y, loss=nn.cross_entropy, batch_size=16, shuffle=False)
    assert_same_state(model.inner, by_hand(mlp(), BATCHES)[0])
    assert_allclose(nn.predict(model, (2 * X, X)), model.inner(X))


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
@pytest.mark.parametrize(("epochs", "run"), [(9, 6), (5, 5)])
def test_early_stopping_restores_the_best_weights(mode, sign, epochs, run):
    model, states = noisy_mlp(), []
    scores = [np.nan, 3, 4, 1, 1, 2, 0]
    history = fit(
        model,
        X,
        Y,
        loss=nn.cross_entropy,
        epochs=epochs,
        validation=(X, Y),
        metrics={"score": lambda *_: sign * scores[len(states)]},
        callback=lambda _: states.append(model.state_dict()),
        patience=2,
        monitor="val_score",
        mode=mode,
    )
    assert (history.epochs, history.best_epoch) == (run, 3)
    assert_same_state(model, states[3])


def test_a_callback_can_stop_training():
    history = fit(mlp(), X, Y, loss=nn.cross_entropy, epochs=9, callback=lambda h: h.epochs == 2)
    assert history.epochs == 2


def failing_at(step, failure):
    calls = iter(range(1, 99))

    def loss(output, target):
        value, gradient = nn.cross_entropy(output, target)
        return failure(value, gradient) if next(calls) == step else (value, gradient)

    return loss


@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize(
    ("failure", "cause"),
    [(lambda v, g: (np.inf, g), "the loss is inf"), (lambda v, g: (v, g * np.nan), "0.weight")],
)
def test_a_non_finite_step_is_named_and_leaves_no_trace(failure, cause, clip_norm):
    model = noisy_mlp()
    optimizer = nn.Adam(model)
    with pytest.raises(nn.NonFiniteError, match=rf"step 6 \(epoch 2, batch 2\).*{cause}"):
        fit(
            model,
            BATCHES,
            loss=failing_at(6, failure),
            optimizer=optimizer,
            epochs=3,
            clip_norm=clip_norm,
        )
    assert optimizer.steps == 5
    assert_same_state(model, by_hand(noisy_mlp(), (BATCHES * 2)[:5], clip_norm)[0])


def test_nan_in_the_data_stays_out_of_the_running_statistics():
    model = noisy_mlp()
    with pytest.raises(nn.NonFiniteError, match="step 2 "):
        fit(model, [BATCHES[0], (X * np.nan, Y)], loss=nn.cross_entropy)
    assert_same_state(model, by_hand(noisy_mlp(), BATCHES[:1])[0])


def test_ctrl_c_leaves_the_model_as_the_last_whole_step_did():
    model = noisy_mlp()
    with stopped_by_ctrl_c():
        fit(model, BATCHES, loss=failing_at(3, lambda *_: signal.raise_signal(signal.SIGINT)))
    assert_same_state(model, by_hand(noisy_mlp(), BATCHES[:2])[0])

    class Interrupted(nn.Adam):
        def step(self, grads):
            signal.raise_signal(signal.SIGINT)
            super().step(grads)

    model = noisy_mlp()
    with stopped_by_ctrl_c():
        fit(model, BATCHES, loss=nn.cross_entropy, optimizer=Interrupted(model))
    assert_same_state(model, by_hand(noisy_mlp(), BATCHES[:1])[0])


def test_progress_bars(capsys):
    nn.fit(mlp(), X, Y, loss=nn.cross_entropy, epochs=2, batch_size=10)
    last = capsys.readouterr().err.split("\r")[-1]
    assert all(part in last for part in ("epoch 2/2", "10/10", "loss="))
    nn.predict(mlp(), X, batch_size=20, progress=True)
    assert "3/3" in capsys.readouterr().err
    fit(mlp(), X, Y, loss=nn.cross_entropy)
    assert capsys.readouterr() == ("", "")


def test_predict_and_evaluate(tmp_path):
    model = noisy_mlp()
    expected = model(X)
    assert_allclose(nn.predict(model, X, batch_size=7), expected)
    assert_allclose(nn.predict(model, (x for x, _ in BATCHES)), expected)
    assert nn.predict(model, X[:0]).shape == (0, 3)
    out = np.memmap(tmp_path / "y", np.float64, "w+", shape=(50, 3))
    assert nn.predict(model, X, batch_size=7, out=out) is out
    assert_allclose(out, expected)
    with pytest.raises(ValueError, match=r"out must be an array of shape \(50, 3\)"):
        nn.predict(model, X, out=out[1:])
    scores = nn.evaluate(model, X, Y, loss=nn.cross_entropy, metrics=[nn.accuracy], batch_size=7)
    assert scores == pytest.approx(
        {"loss": nn.cross_entropy(expected, Y)[0], "accuracy": np.mean(expected.argmax(1) == Y)}
    )


def test_metrics():
    assert nn.accuracy([[[1, 0], [0, 1], [1, 0]]], [[0, 0, -100]], axis=2) == 0.5
    assert nn.accuracy([[1, 0], [0, 1]], [[0.9, 0.1], [0.2, 0.8]]) == 1
    assert nn.binary_accuracy([0.2, 0.7], [False, True], threshold=0.5) == 1
    assert nn.mean_absolute_error(np.uint8([1]), np.uint8([3])) == 2
    for metric in (nn.accuracy, nn.binary_accuracy, nn.mean_absolute_error):
        with pytest.raises(ValueError, match="target must"):
            metric(np.zeros((3, 2)), np.zeros((3, 1)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y[:-1]}, r"y has shape \(49,\)"),
        ({"y": None}, "needs targets"),
        ({"x": X[:0], "y": Y[:0]}, "0 samples"),
        ({"x": np.ma.array(X)}, "masked"),
        ({"x": X.astype(int)}, "must hold floats"),
        ({"x": iter(BATCHES), "y": None, "epochs": 2}, "use up"),
        ({"x": [], "y": None}, "no batch"),
        ({"x": [X], "y": None}, r"tuple \(x, y\)"),
        ({"x": 3, "y": None}, "iterable of batches"),
        ({"epochs": 0}, "epochs"),
        ({"batch_size": 2.5}, "batch_size"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"truncate": 0}, "truncate"),
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": lambda output, y: output}, "loss must return one number"),
        ({"loss": partial(nn.cross_entropy, reduction="none")}, "one number"),
        ({"loss": lambda output, y: (0.0, y)}, "gradient of shape"),
        ({"optimizer": nn.Adam}, "optimizer must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"metrics": ["accuracy"]}, "metrics must hold functions"),
        ({"metrics": {"loss": nn.accuracy}}, "cannot use the name"),
        ({"validation": 0.2}, "validation must be"),
        ({"validation": (X, Y[1:])}, "same samples"),
        ({"patience": 2}, "needs validation data"),
        ({"patience": 2, "monitor": "acc"}, "monitor must be one of"),
        ({"patience": 2, "monitor": "own", "metrics": {"own": nn.accuracy}}, "mode must be"),
        ({"resume": True}, "needs a checkpoint"),
        ({"checkpoint": "run.pt"}, ".npz or .safetensors"),
        ({"checkpoint": "no/such/folder/run.npz"}, "folder"),
        ({"comm": "world"}, "mpi4py"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=message):
        fit(model, **{"x": X, "y": Y, "loss": nn.cross_entropy} | options)
    assert_same_state(model, mlp())


def test_models_that_cannot_be_fitted():
    train = partial(fit, x=X, y=Y, loss=nn.cross_entropy)
    with pytest.raises(ValueError, match="another model"):
        train(mlp(), optimizer=nn.Adam(mlp()))
    with pytest.raises(ValueError, match="frozen"):
        train(mlp().freeze())
    with pytest.raises(ValueError, match="keep the samples on axis 0"):
        train(nn.Sequential(mlp(), nn.Transpose(0, 1)))


def test_a_model_may_transpose_for_a_layer_that_takes_time_first():
    swap, x = nn.Transpose(0, 1), X.reshape(10, 5, 5)
    time_first = nn.Sequential(swap, nn.GRU(5, 5, rng=0), swap)
    batch_first = nn.GRU(5, 5, batch_first=True, rng=0)
    losses = [fit(m, x, x, loss=nn.mse_loss, rng=0)["loss"] for m in (time_first, batch_first)]
    np.testing.assert_allclose(*losses, rtol=1e-6)


@pytest.mark.parametrize("call", [partial(fit, y=Y, loss=nn.cross_entropy), nn.predict])
def test_samples_are_never_taken_for_time_or_channels(call):
    with pytest.raises(ValueError, match="batch_first=True"):
        call(nn.Sequential(nn.GRU(5, 3)), X[:, None])
    with pytest.raises(ValueError, match="one sample"):
        call(tagger(), X)
    with pytest.raises(ValueError, match="one sample"):
        call(nn.Conv1d(50, 50, 3, **F64), X)
    with pytest.raises(ValueError, match="one more axis"):
        call(nn.Conv1d(1, 3, 3, **F64), X)


def test_inputs_are_never_changed():
    x, y = X.copy(), Y.copy()
    fit(noisy_mlp(), x, y, loss=nn.cross_entropy, rng=0)
    assert x.flags.writeable
    assert_array_equal(x, X)
    assert_array_equal(y, Y)
