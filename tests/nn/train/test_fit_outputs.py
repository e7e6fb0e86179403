"""`fit`, `evaluate` and `predict` with several inputs, outputs and targets, and a user's loss."""

import copy
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import nn
from tests.nn.train.support import (
    F64,
    assert_same_state,
    both_losses,
    classes,
    fit,
    last_step_error,
    mean_square,
    mlp,
    module,
    tagger,
    two_heads,
)

X, Y = classes(6, 7)
ROWS, VALUES = X[:, 0], X[:, 1, :3]
LENGTHS = np.array([7, 2, 1, 5, 3, 4])
PER_STEP = partial(nn.cross_entropy, axis=-1)


def descended(model, x, y, loss, **options):
    fit(model, x, y, loss=loss, optimizer=nn.SGD(model, lr=1), **options)
    return model


def by_hand(model, x, gradient_of, **options):
    output, backward = model.vjp(x, **options)
    nn.SGD(model, lr=1).step(backward(gradient_of(output))[1])
    return model


def forked(pack):
    return module(lambda self, x: pack(self.a(x), self.b(x)), a=mlp(), b=mlp(rng=3))


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_each_target_follows_the_output_at_its_place(lengths):
    def gradient(output):
        steps = PER_STEP(output[0], Y, lengths=lengths)[1]
        return steps, nn.cross_entropy(output[1], Y[:, 0])[1]

    model = descended(two_heads(), X, (Y, Y[:, 0]), both_losses, lengths=lengths)
    assert_same_state(model, by_hand(two_heads(), X, gradient, lengths=lengths), 1e-13)
    outputs = nn.predict(model, X, lengths=lengths, batch_size=4)
    for output, expected in zip(outputs, model(X, lengths=lengths), strict=True):
        assert_allclose(output, expected, atol=1e-13)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
def test_a_loss_that_returns_a_number_is_differentiated(lengths):
    def loss(output, target):
        return mean_square(output[0] - target) + 3 * mean_square(output[1])

    def gradient(output):
        return nn.mse_loss(output[0], X[..., :3], lengths=lengths)[1], output[1] / 3

    model = descended(two_heads(), X, X[..., :3], loss, lengths=lengths)
    assert_same_state(model, by_hand(two_heads(), X, gradient, lengths=lengths), 1e-13)
    steps, whole = model(X, lengths=lengths)
    value = nn.mse_loss(steps, X[..., :3], lengths=lengths)[0] + 3 * np.mean(whole**2)
    scores = nn.evaluate(model, X, X[..., :3], loss=loss, lengths=lengths)
    assert scores["loss"] == pytest.approx(value)


def test_dicts_go_in_and_come_out():
    def forward(self, x):
        return {"tags": self.tagger(x["signal"]), "kind": self.mlp(x["site"])}

    def loss(output, target):
        value, (tags, kind) = both_losses(*((d["tags"], d["kind"]) for d in (output, target)))
        return value, {"kind": kind, "tags": tags}

    model = module(forward, tagger=tagger(), mlp=mlp())
    x, y = {"signal": X, "site": ROWS}, {"kind": Y[:, 0], "tags": Y}
    options = {"lengths": LENGTHS, "metrics": [partial(nn.accuracy, axis=-1)]}
    expected = nn.evaluate(tagger(), X, Y, loss=PER_STEP, **options)["accuracy"]
    assert nn.evaluate(model, x, y, loss=loss, **options)["accuracy"] == pytest.approx(expected)
    descended(model, x, y, loss, validation=(x, y, LENGTHS), **options)
    assert_same_state(model.tagger, descended(tagger(), X, Y, PER_STEP, lengths=LENGTHS), 1e-13)
    assert_same_state(model.mlp, descended(mlp(), ROWS, Y[:, 0], PER_STEP), 1e-13)
    out = {"kind": np.empty((6, 3)), "tags": np.empty((6, 7, 3))}
    assert nn.predict(model, x, out=out, batch_size=4) is out
    assert_allclose(out["kind"], model.mlp(ROWS))
    assert_allclose(nn.predict(model, iter([x, x]))["tags"][6:], model.tagger(X))
    with pytest.raises(ValueError, match="out must be a dict"):
        nn.predict(model, x, out=out["kind"])


def test_validation_tells_several_targets_from_two_batches():
    def loss(output, target):
        return mean_square(output - target[0] * target[1])

    model = module(lambda self, a, b: self.net(a - b), net=mlp())
    x, y = (ROWS, X[:, 2]), (VALUES, X[:, 3, :3])
    for validation in [(x, y), [(x, y)], ((x, y), (x, y)), [[list(x), list(y)]]]:
        history = fit(model, x, y, loss=loss, validation=validation)
        assert history["val_loss"][0] == pytest.approx(loss(model(*x), y))


@pytest.mark.parametrize("rows", [1, 2, 6])  # The state is (2, rows, 3).
def test_a_recurrent_state_is_no_output(rows):
    def loss(output, target):
        return PER_STEP(output, target)

    lstm = nn.LSTM(5, 3, num_layers=2, batch_first=True, rng=0, **F64)
    x, y = X[:rows], Y[:rows]
    expected = by_hand(copy.deepcopy(lstm), x, lambda output: PER_STEP(output[0], y)[1])
    for scored_by in (loss, PER_STEP):
        model = module(lambda self, x: self.lstm(x), lstm=copy.deepcopy(lstm))
        assert_same_state(descended(model, x, y, scored_by).lstm, expected, 1e-13)
    assert_allclose(nn.predict(lstm, x), lstm(x)[0])


def test_an_output_shaped_like_a_state_by_chance_is_kept():
    model = module(lambda self, x: (self.a(x), self.b(x)), a=tagger(), b=tagger(3))
    assert_allclose(nn.predict(model, X[:, :6])[1], model.b(X[:, :6]))


def test_a_penalty_reaches_the_loss_and_not_the_predictions():
    model = module(lambda self, x: (self.net(x), mean_square(self.w)), net=mlp(), w=np.ones(4))
    descended(model, ROWS, VALUES, lambda output, y: mean_square(output[0] - y) + output[1])
    assert_allclose(model.w, 0.5)
    assert_allclose(nn.predict(model, ROWS), model.net(ROWS))


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"a": a, "b": b}])
def test_a_built_in_loss_leaves_no_parameter_untrained(pack):
    model = forked(pack)
    with pytest.raises(ValueError, match=r"b\.0\.weight, .* would never be trained"):
        fit(model, ROWS, VALUES, loss=nn.mse_loss)
    assert_same_state(model, forked(pack))
    model.b.freeze()
    descended(model, ROWS, VALUES, nn.mse_loss)
    assert_same_state(model.a, descended(mlp(), ROWS, VALUES, nn.mse_loss), 1e-13)


def test_a_head_of_zeros_does_not_make_the_layers_below_look_untrained():
    def forward(self, x):
        features = self.body(x)
        return self.head(features), features

    model = module(forward, body=mlp(), head=nn.Linear(3, 3, **F64))
    model.head.weight = np.zeros((3, 3))
    fit(model, ROWS, VALUES, loss=nn.mse_loss, epochs=2)
    assert (model.body[0].weight != mlp()[0].weight).all()


def test_a_loss_that_requires_lengths_gets_the_padded_output():
    def make():
        return nn.Sequential(
            nn.Transpose(1, 2),
            nn.Conv1d(5, 3, 3, stride=2, padding="causal", rng=0, **F64),
            nn.Transpose(1, 2),
        )

    def loss(output, target, lengths):
        return last_step_error(output, target[0] * target[1][:, None], lengths)

    def gradient(output):
        dy, ends = np.zeros_like(output), (np.arange(6), (LENGTHS + 1) // 2 - 1)
        dy[ends] = nn.mse_loss(output[ends], VALUES * LENGTHS[:, None])[1]
        return dy

    model = descended(make(), X, (VALUES, LENGTHS), loss, lengths=LENGTHS)
    assert_same_state(model, by_hand(make(), X, gradient, lengths=LENGTHS), 1e-13)

    batches = [
        (X[rows, : LENGTHS[rows].max()], (VALUES[rows], LENGTHS[rows]), LENGTHS[rows])
        for rows in (slice(1), slice(1, 3), slice(3, 6))
    ]
    scores = nn.evaluate(model, batches, loss=loss, metrics={"whole": loss})
    assert scores["loss"] == pytest.approx(scores["whole"])
    with pytest.raises(ValueError, match="needs padded data"):
        fit(model, X, (VALUES, LENGTHS), loss=loss)
    with pytest.raises(ValueError, match="required argument `lengths`"):
        fit(model, X, (VALUES, LENGTHS), loss=lambda output, y: 0.0, lengths=LENGTHS)


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("output", ["sequence", "last"])
def test_windows_take_several_outputs_and_targets(output, lengths):
    def loss(output, target):
        return mean_square(output[0] - target[0]) + mean_square(output[1] - target[1])

    options = {"output": output} if output == "last" else {}
    towers = {"a": tagger(0, **options), "b": tagger(3, **options)}
    model = module(lambda self, x: (self.a(x), self.b(x)), **towers)
    y = X[:, 0] if output == "last" else X
    data = {"x": X, "y": (y[..., :3], y[..., 2:]), "loss": loss, "lengths": lengths}
    history = fit(model, **data, optimizer=nn.SGD(model, lr=0), truncate=3)
    assert history["loss"][0] == pytest.approx(nn.evaluate(model, **data)["loss"])


def test_what_cannot_be_scored_is_refused():
    with pytest.raises(ValueError, match="all have a time axis"):
        fit(two_heads(), X, (Y, Y[:, 0]), loss=both_losses, truncate=3)
    with pytest.raises(TypeError, match="several targets"):
        fit(tagger(), X, (Y, Y[:, 0]), loss=PER_STEP)
    with pytest.raises(ValueError, match=r"y\[1\] has shape \(5,\)"):
        fit(two_heads(), X, (Y, Y[1:, 0]), loss=both_losses)
    with pytest.raises(ValueError, match="tuple of 2 gradients"):
        fit(two_heads(), X, Y, loss=lambda output, target: PER_STEP(output[0], target))


@pytest.mark.parametrize("shuffle", [True, False])
def test_rng_seeds_the_draws_of_a_model_that_holds_no_generator(shuffle):
    def run(rng, p=0.5):
        seen = []

        def loss(output, target):
            seen.append((output == 0, target[:, 0]))
            return nn.mse_loss(output, target)

        model = module(lambda self, x: nn.Dropout(p)(self.net(x)), net=mlp())
        fit(model, ROWS, VALUES, loss=loss, epochs=3, rng=rng, shuffle=shuffle)
        return map(np.array, zip(*seen, strict=True))

    (masks, order), (again, _), (other, _) = run(0), run(0), run(1)
    assert (masks == again).all()
    assert (masks != other).any()
    assert (masks[0] != masks[1]).any()
    rng = np.random.default_rng(0)
    assert (order == [VALUES[rng.permutation(6) if shuffle else ..., 0] for _ in range(3)]).all()
    used = np.random.default_rng(0)
    run(used, p=0)
    assert used.random() == rng.random()
