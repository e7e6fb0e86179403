"""Training and weights beside PyTorch's."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import nn
from tests.nn.train.support import F64, assert_same_state, fit

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def one_torch_thread():
    """On tiny models and a busy machine, OpenMP's waiting makes PyTorch many times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def cnn(nn, **dtype):
    return nn.Sequential(
        nn.Conv2d(2, 6, 3, padding=1, **dtype),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 8, 3, bias=False, **dtype),
        nn.BatchNorm2d(8, **dtype),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(32, 4, **dtype),
    )


def lstm(nn, **dtype):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 7, num_layers=2, batch_first=True, bidirectional=True, **dtype)
            self.head = nn.Linear(14, 4, **dtype)

        def forward(self, x):
            return self.head(self.lstm(x)[0][:, -1])

    return Classifier()


each_model = pytest.mark.parametrize(("make", "shape"), [(cnn, (2, 8, 8)), (lstm, (6, 3))])


def as_arrays(module):
    return {key: tensor.numpy() for key, tensor in module.state_dict().items()}


@each_model
@pytest.mark.parametrize(
    ("name", "options", "clip_norm"),
    [
        ("SGD", {"lr": 0.1}, None),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}, 0.2),
        ("SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}, None),
        ("Adam", {"lr": 0.01}, None),
        ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}, 0.2),
        ("AdamW", {"lr": 0.01}, None),
    ],
)
def test_fifty_steps_follow_the_loss_curve(make, shape, name, options, clip_norm):
    rng = np.random.default_rng(0)
    batches = [(rng.normal(size=(8, *shape)), rng.integers(4, size=8)) for _ in range(5)] * 10
    torch.manual_seed(0)
    theirs, ours = make(torch.nn, dtype=torch.float64), make(nn, **F64)
    ours.load_state_dict(theirs.state_dict())

    optimizer, expected = getattr(torch.optim, name)(theirs.parameters(), **options), []
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50) if clip_norm else None
    for x, y in batches:
        optimizer.zero_grad()
        value = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        value.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), clip_norm)
        optimizer.step()
        if cosine:
            cosine.step()
        expected.append(value.item())

    if cosine:
        options = options | {"lr": nn.CosineSchedule(options["lr"], 50)}
    train = partial(fit, ours, loss=nn.cross_entropy, clip_norm=clip_norm)
    source = iter(batches)
    history = train(lambda: [next(source)], optimizer=getattr(nn, name)(ours, **options), epochs=50)
    assert_allclose(history["loss"], expected, rtol=0, atol=1e-10)
    assert_same_state(ours, as_arrays(theirs), atol=1e-8)


@each_model
def test_weights_go_both_ways_with_no_renaming(make, shape, tmp_path):
    files = pytest.importorskip("safetensors.torch")
    path, x = tmp_path / "m.safetensors", np.random.default_rng(0).random((5, *shape), np.float32)
    theirs, ours = make(torch.nn).eval(), make(nn)
    files.save_file(theirs.state_dict(), path)
    nn.load(ours, path)
    assert_allclose(ours(x), theirs(torch.tensor(x)).detach(), atol=1e-5)

    fit(ours, x, np.arange(5) % 4, loss=nn.cross_entropy, epochs=3)
    nn.save(ours, path)
    theirs.load_state_dict(files.load_file(path))
    assert_allclose(ours(x), theirs(torch.tensor(x)).detach(), atol=1e-5)
