"""Learning rates and weight decay by group of parameters."""

from functools import partial

import numpy as np
import pytest

from cfund import nn
from tests.nn.train.support import F64, assert_same_state, classes, fit, mlp

X, Y = classes(40)
OPTIMIZERS = [partial(nn.SGD, momentum=0.9), nn.Adam, nn.AdamW]


def normed():
    return mlp(nn.LayerNorm(8, **F64))


@pytest.mark.parametrize("make", OPTIMIZERS)
def test_each_group_moves_as_under_an_optimizer_of_its_own(make):
    model, expected = normed(), normed()
    schedule, other = nn.StepSchedule(0.1, 1, 0.5), nn.LinearSchedule(0.3, 5)
    groups = {"0": {"lr_scale": 0.1}, nn.LayerNorm: {"weight_decay": 0}, model[3]: {"lr": other}}
    optimizer = make(model, schedule, weight_decay=0.2, groups=groups)
    separate = {
        "0": make(expected[0], lambda step: schedule(step) * 0.1, weight_decay=0.2),
        "1": make(expected[1], schedule, weight_decay=0),
        "3": make(expected[3], other, weight_decay=0.2),
    }
    rng = np.random.default_rng(0)
    for _ in range(3):
        grads = {name: rng.normal(size=w.shape) for name, w in model.parameters().items()}
        optimizer.step(grads)
        for layer, own in separate.items():
            own.step({name: grads[f"{layer}.{name}"] for name in ("weight", "bias")})
    assert_same_state(model, expected)


@pytest.mark.parametrize(
    ("groups", "still"),
    [
        ({"*.bias": {"lr": 0}}, ["bias", "net.0.bias", "net.1.bias", "net.3.bias"]),
        ({("net.0.weight", "net.3.w*"): {"lr": 0}}, ["net.0.weight", "net.3.weight"]),
        ({"*": {"lr": 0}, "net": {"lr": 1}}, ["bias"]),
        ({"bias": {"lr_scale": 0}, "*": {"lr": 1}}, ["bias"]),
    ],
)
def test_which_parameters_a_key_chooses(groups, still):
    model = nn.Module()
    model.bias, model.net = np.zeros(2), normed()
    before = model.parameters()
    nn.SGD(model, groups=groups).step({name: np.ones_like(w) for name, w in before.items()})
    assert [name for name, w in model.parameters().items() if (w == before[name]).all()] == still


def test_groups_are_saved_and_a_schedule_must_be_given_again(tmp_path):
    def run(model, groups, epochs, **options):
        optimizer = nn.AdamW(model, groups=groups)
        fit(model, X, Y, loss=nn.cross_entropy, optimizer=optimizer, epochs=epochs, **options)

    scheduled = {"3": {"lr": nn.CosineSchedule(0.1, 4)}}
    groups = scheduled | {"0": {"lr": 0.05, "weight_decay": 0.5}, "1": {"lr_scale": 3}}
    saved = {"checkpoint": tmp_path / "run.npz", "resume": True, "rng": 0}
    unbroken, resumed = normed(), normed()
    run(unbroken, groups, 4, rng=0)
    run(normed(), groups, 2, **saved)
    with pytest.raises(ValueError, match=r"3\.weight was saved with a schedule"):
        run(resumed, None, 4, **saved)
    run(resumed, scheduled, 4, **saved)
    assert_same_state(resumed, unbroken)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"encoder": {"lr": 1}}, "matches no parameter; the model has 0.weight"),
        ({nn.Linear(1, 1): {"lr": 1}}, "matches no parameter"),
        ({"0": {"momentum": 1}}, "lr_scale"),
        ({"0": {"lr": -1}}, "lr"),
        ({0: {"lr": 1}}, "name pattern"),
        ([{"params": "0", "lr": 1}], "must be a dict such as"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.Adam(normed(), groups=groups)
