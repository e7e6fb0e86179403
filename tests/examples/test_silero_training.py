"""The example's voice detector, written for inference alone, trains as it stands."""

import numpy as np
import pytest

from cfund import nn
from tests.nn.model_support import assert_same, normal, widened

pytest.importorskip("safetensors")
from examples.silero import BINS, CHUNK, CONTEXT, Silero

IS_LOUD = np.array([1.0, 1, 0, 0, 1, 0, 1, 1])


def windows(quiet):
    return normal(len(IS_LOUD), CONTEXT + CHUNK) * np.where(IS_LOUD, 1, quiet)[:, None]


def in_torch(weights, x):
    import torch
    from torch.nn import functional as F

    def conv(name, x, **options):
        return F.conv1d(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"), **options)

    x = conv("stft_conv", F.pad(x[:, None], (0, CONTEXT), "reflect"), stride=128)
    # In silence, the slope of PyTorch's norm is 0, as ours is. That of its sqrt gives NaN.
    x = torch.stack(x.split(BINS, dim=1)).norm(dim=0)
    for i, stride in enumerate([1, 2, 2, 1], 1):
        x = conv(f"conv{i}", x, stride=stride, padding=1).relu()
    own = {key.removeprefix("lstm."): value for key, value in weights.items() if "lstm" in key}
    h, _ = torch.func.functional_call(torch.nn.LSTM(128, 128).double(), own, x[..., 0])
    return conv("final_conv", h[..., None].relu()).sigmoid().ravel()


@pytest.mark.parametrize("quiet", [0.01, 0], ids=["hiss", "digital silence"])
def test_gradients_are_pytorchs(quiet):
    torch = pytest.importorskip("torch")
    model, x = widened(Silero()), windows(quiet)
    (chances, _), backward = model.vjp(x)
    loss, dy = nn.binary_cross_entropy(chances, IS_LOUD)
    dx, grads = backward(dy)

    weights = {k: torch.tensor(v, requires_grad=True) for k, v in model.state_dict().items()}
    tensor = torch.tensor(x, requires_grad=True)
    expected = torch.nn.functional.binary_cross_entropy(
        in_torch(weights, tensor), torch.tensor(IS_LOUD)
    )
    expected.backward()
    assert_same(loss, expected.item())
    assert_same(dx, tensor.grad.numpy(), 1e-13)
    assert list(grads) == list(weights)
    for name, weight in weights.items():
        assert grads[name].any()
        assert_same(grads[name], weight.grad.numpy(), 1e-13)


def test_it_learns_to_tell_sound_from_silence_with_its_state_carried():
    model, x, state = Silero(), windows(0).astype(np.float32), None
    optimizer = nn.Adam(model, lr=2e-3)
    for _ in range(30):
        (chances, state), backward = model.vjp(x, state)
        _, dy = nn.binary_cross_entropy(chances, IS_LOUD)
        optimizer.step(backward(dy)[1])
    assert ((model(x, state)[0] > 0.5) == IS_LOUD).all()
