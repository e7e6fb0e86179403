"""Whole models, written as users write them, trained and compared with PyTorch."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest

from cfund import nn
from examples.resnet18 import resnet18
from tests.nn.model_support import (
    assert_gradients,
    assert_matches_torch,
    assert_same,
    normal,
    randomize,
)


def cfund_layers(seed=0):
    """cfund.nn, with float64 and one generator as the defaults."""
    rng, layers = (
        np.random.default_rng(seed),
        SimpleNamespace(**{name: getattr(nn, name) for name in nn.__all__}),
    )
    for name in ("Conv2d", "ConvTranspose2d", "Embedding", "GRU", "Linear"):
        setattr(layers, name, functools.partial(getattr(nn, name), dtype=np.float64, rng=rng))
    layers.BatchNorm2d = functools.partial(nn.BatchNorm2d, dtype=np.float64)
    return layers


def torch_layers():
    torch = pytest.importorskip("torch")
    return SimpleNamespace(**vars(torch.nn), concat=torch.cat)


def unet(lib):
    def block(inputs, outputs):
        conv = lib.Conv2d(inputs, outputs, 3, padding=1)
        return lib.Sequential(conv, lib.BatchNorm2d(outputs), lib.ReLU())

    class UNet(lib.Module):
        def __init__(self):
            super().__init__()
            self.down, self.pool, self.middle = block(1, 4), lib.MaxPool2d(2), block(4, 8)
            self.up, self.merge = lib.ConvTranspose2d(8, 4, 2, 2), block(8, 4)
            self.head = lib.Conv2d(4, 2, 1)

        def forward(self, x):
            skip = self.down(x)
            deep = self.up(self.middle(self.pool(skip)))
            return self.head(self.merge(lib.concat([skip, deep], 1)))

    return UNet()


def backbone_and_head(lib):
    backbone = lib.Sequential(
        *(lib.Conv2d(1, 8, 3), lib.BatchNorm2d(8), lib.ReLU(), lib.Dropout(0.5)),
        *(lib.AdaptiveAvgPool2d(2), lib.Flatten()),
    )
    return lib.Sequential(backbone, lib.Linear(32, 2))


def translator(lib):
    class Translator(lib.Module):
        """Reads tokens[:, 0], and predicts the token after each of tokens[:, 1]."""

        def __init__(self):
            super().__init__()
            self.embed = lib.Embedding(6, 8)
            self.encoder = lib.GRU(8, 32, batch_first=True)
            self.decoder = lib.GRU(8, 32, batch_first=True)
            self.head = lib.Linear(32, 6)

        def forward(self, tokens):
            _, state = self.encoder(self.embed(tokens[:, 0]))
            return self.head(self.decoder(self.embed(tokens[:, 1]), state)[0])

    return Translator()


def train(model, x, y, epochs, lr, axis=1):
    loss = functools.partial(nn.cross_entropy, axis=axis)
    optimizer = nn.Adam(model, lr=lr)
    nn.fit(model, x, y, loss=loss, optimizer=optimizer, epochs=epochs, batch_size=16, rng=0)


def squares(count, seed):
    """Noisy images of a 4×4 square in the upper or lower half, its mask, and which half."""
    rng, masks = np.random.default_rng(seed), np.zeros((count, 12, 12), int)
    halves = rng.integers(0, 2, count)
    for mask, half, column in zip(masks, halves, rng.integers(0, 9, count), strict=True):
        mask[1 + 6 * half : 5 + 6 * half, column : column + 4] = 1
    return rng.normal(masks, 0.5)[:, None], masks, halves


def test_a_unet_has_pytorchs_gradients():
    assert_matches_torch(randomize(unet(cfund_layers())), unet(torch_layers()), normal(3, 1, 8, 6))


def test_a_unet_learns_to_segment():
    model = unet(cfund_layers())
    train(model, *squares(64, 0)[:2], epochs=20, lr=0.02)
    images, masks, _ = squares(32, 1)
    found = model(images).argmax(1)
    assert (found & masks).sum() / (found | masks).sum() > 0.8


def test_a_new_head_on_a_frozen_backbone_has_pytorchs_gradients():
    model, reference = (backbone_and_head(lib) for lib in (cfund_layers(), torch_layers()))
    randomize(model)[0].freeze()
    reference[0].eval().requires_grad_(False)
    assert_matches_torch(model, reference, normal(3, 1, 8, 8))


def test_a_new_head_learns_and_its_frozen_backbone_stays():
    model = backbone_and_head(cfund_layers())
    before = model[0].freeze().state_dict()
    images, _, halves = squares(160, 0)
    train(model, images[:128], halves[:128], epochs=15, lr=0.05)
    assert np.mean(model(images[128:]).argmax(1) == halves[128:]) > 0.9
    assert all(array is before[name] for name, array in model[0].state_dict().items())


def reversals(count, seed):
    source = np.random.default_rng(seed).integers(1, 6, (count, 4))
    target = source[:, ::-1]
    return np.stack([source, np.pad(target[:, :-1], [(0, 0), (1, 0)])], 1), target


def test_an_encoder_decoder_has_pytorchs_gradients():
    assert_matches_torch(translator(cfund_layers()), translator(torch_layers()), reversals(5, 0)[0])


def test_an_encoder_decoder_with_a_shared_embedding_learns_to_reverse():
    model = translator(cfund_layers())
    assert_gradients(model, reversals(3, 0)[0])
    train(model, *reversals(400, 0), epochs=12, lr=0.02, axis=2)
    tokens, target = reversals(100, 1)
    assert np.mean(model(tokens).argmax(2) == target) > 0.95


def test_the_resnet_example_has_the_published_keys_and_folds_exactly():
    model, x = randomize(resnet18()), normal(2, 3, 40, 40)
    state = model.state_dict()
    assert (len(state), sum(a.size for a in model.parameters().values())) == (122, 11_689_512)
    assert state["layer4.0.downsample.1.running_var"].shape == (512,)
    assert_same(model(x), model.vjp(x, training=False)[0], 1e-4)
