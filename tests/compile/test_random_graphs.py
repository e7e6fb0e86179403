"""Models drawn at random, whose views, joins and residuals test layouts, memory and bands."""

import numpy as np
import pytest

import cfund
from cfund import nn
from cfund._compile import bands
from cfund.nn import functional as F
from tests.compile.support import assert_infers_alike, assert_trains_alike, from_plan, kernels
from tests.nn.model_support import normal, randomize


class Drawn(nn.Module):
    """Applies `steps` to a growing list of (N, C, H, W) arrays, and returns some of those."""

    def __init__(self, layers, steps, outputs):
        self.layers, self._steps, self._outputs = layers, steps, outputs

    def forward(self, x):
        values = [x]
        for layer, (function, i, j) in zip(self.layers, self._steps, strict=True):
            values.append(function(layer, values[i], values[j]))
        return tuple(values[i] for i in self._outputs)


def cropped(a, b):
    """Return the corners of two arrays that have one shape."""
    corner = tuple(slice(-min(sizes), None) for sizes in zip(a.shape[1:], b.shape[1:], strict=True))
    return a[(slice(None), *corner)], b[(slice(None), *corner)]


def joined(a, b, axis):
    sizes = [min(pair) for pair in zip(a.shape, b.shape, strict=True)]
    key = tuple(slice(None if i == axis else size) for i, size in enumerate(sizes))
    return np.concatenate([a[key], b[key]], axis)


def written(a):
    a = a.copy()
    a[:, :1] *= 2
    return a


def shuffled(a):
    n, c, h, w = a.shape
    return a.reshape(n, 2, c // 2, h, w).swapaxes(1, 2).reshape(a.shape) if c % 2 == 0 else a


def residual(layer, a, b):
    y = layer(a)
    return y + a if y.shape == a.shape else y


LOCAL = [
    lambda _, a, b: np.add(*cropped(a, b)),
    lambda _, a, b: np.add(*cropped(b, a)),
    lambda _, a, b: np.multiply(*cropped(a, F.sigmoid(b))),
    lambda _, a, b: F.silu(a),
    lambda _, a, b: F.leaky_relu(a),
    lambda _, a, b: np.tanh(a) * 2 - a,
    lambda _, a, b: joined(a, b, 1),
    lambda _, a, b: a[:, a.shape[1] // 2 :],
    lambda _, a, b: a * b[:, :1].mean((2, 3), keepdims=True),
    lambda _, a, b: F.avg_pool2d(a, 2) if min(a.shape[2:]) > 5 else a,
]
OTHERS = [
    lambda _, a, b: joined(a, b, 2),
    lambda _, a, b: joined(a, a, 3),
    lambda _, a, b: a.swapaxes(2, 3),
    lambda _, a, b: a[:, ::-1, ::2],
    lambda _, a, b: np.stack(cropped(a, b), 2).sum(2),
    lambda _, a, b: F.pad(a, (1, 0, 2, 1)),
    lambda _, a, b: F.softmax(a, 1),
    lambda _, a, b: F.layer_norm(a, a.shape[-1:]),
    lambda _, a, b: F.interpolate(a, scale_factor=2) if a.size < 3000 else a,
    lambda _, a, b: F.dropout(a, 0.2, False) + np.sin(a),
    lambda _, a, b: np.where(a > 0.1, a, a.sum(1, keepdims=True) / 8),
    lambda _, a, b: written(a),
    lambda _, a, b: shuffled(a),
]


def layer_for(shape, rng, dtype, is_local):
    channels, width = shape[1], int(rng.choice([1, 3, 8, 16, 24, shape[1], shape[1]]))
    options = {"dtype": dtype, "rng": rng}
    kernel, stride = int(rng.choice([1, 1, 3, 5])), int(rng.choice([1, 1, 1, 2]))
    padding = kernel // 2 if rng.random() < 0.7 or min(shape[2:]) < 9 else 0
    makers = [
        lambda: nn.Conv2d(channels, width, kernel, stride, padding, **options),
        lambda: nn.Conv2d(channels, width, 1, **options),
        lambda: nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels, **options),
        lambda: nn.BatchNorm2d(channels, dtype=dtype),
        lambda: nn.Linear(shape[-1], shape[-1], **options),
        lambda: nn.ConvTranspose2d(channels, width, 2, 1 + (np.prod(shape) < 3000), **options),
    ]
    return makers[rng.integers(4 if is_local else 6)]()


def drawn(seed, dtype, is_local=False, size=14):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 4), rng.integers(1, 9), *rng.integers(6, size, 2)
    values, layers, steps = [rng.standard_normal(shape).astype(dtype)], [], []
    functions = LOCAL if is_local else LOCAL + OTHERS
    for count in range(1, rng.integers(4, 16)):
        i, j = count - min(rng.geometric(0.8), count), count - min(rng.geometric(0.4), count)
        layers.append(
            layer_for(values[i].shape, rng, dtype, is_local) if rng.random() < 0.5 else None
        )
        choices = [lambda f, a, b: f(a), residual] if layers[-1] else functions
        function = choices[rng.integers(len(choices))]
        steps.append((function, int(i), int(j)))
        values.append(function(layers[-1], values[i], values[j]))
    outputs = (-1, *rng.integers(len(values), size=0 if is_local else rng.integers(3)).tolist())
    return randomize(Drawn(layers, tuple(steps), outputs)), values[0]


@pytest.mark.parametrize("seed", range(150))
def test_a_model_gives_its_eager_results(seed):
    model, x = drawn(seed, np.float64)
    assert_infers_alike(model, x)
    assert_trains_alike(model, x, training=seed % 3 > 0)


@pytest.mark.parametrize("seed", range(0, 150, 2))
def test_so_it_does_on_images_that_kernels_cut_into_blocks(seed):
    model, x = drawn(seed, np.float64, size=64)
    assert_infers_alike(model, x)
    # The gradient of a bias before a BatchNorm is 0 but for a rounding at each pixel.
    assert_trains_alike(model, x, training=seed % 3 > 0, roundings=3 * 64 * 64)


@pytest.mark.parametrize("groups", [1, 16])
def test_a_residual_convolution_leaves_its_source_alone(groups):
    layers = [nn.Conv2d(16, 16, 3, padding=1, groups=groups, dtype=np.float64) for _ in range(3)]
    model = Drawn(layers, tuple((residual, i, i) for i in range(3)), (-1,))
    x = np.random.default_rng(0).standard_normal((4, 16, 60, 60))
    assert_infers_alike(model, x)
    assert_trains_alike(model, x)


@pytest.fixture
def threads():
    before = cfund.get_num_threads()
    yield cfund.set_num_threads
    cfund.set_num_threads(before)


@pytest.mark.kernel
@pytest.mark.parametrize("first_seed", range(0, 120, 30))
def test_bands_and_threads_change_no_bits(first_seed, threads, monkeypatch):
    for name, value in {
        "_MEETING": 1e5,
        "_ROOM": 30_000,
        "_FEWEST_PIXELS": 1,
        "_PER_SPILLED_BYTE": 9,
    }.items():
        monkeypatch.setattr(bands, name, value)
    with_bands = 0
    for seed in range(first_seed, first_seed + 30):
        model, x = drawn(seed, np.float32, is_local=True, size=48)
        fast = nn.compile(model)
        (expected,) = from_plan(fast, x)
        for count in (1, 2, 3):
            threads(count)
            for _ in range(2):  # The second call is the first with bands.
                assert from_plan(fast, x)[0].tobytes() == expected.tobytes(), (seed, count)
        with_bands += "bands" in kernels(fast, x)
    assert with_bands > 4


def test_a_norm_before_its_convolution_runs_in_bands(monkeypatch):
    monkeypatch.setattr(bands, "_ROOM", 100_000)
    monkeypatch.setattr(bands, "_PER_SPILLED_BYTE", 9)
    layers = nn.BatchNorm2d(96), nn.ReLU(), nn.Conv2d(96, 128, 1), nn.ReLU(), nn.Conv2d(128, 24, 1)
    model, x = randomize(nn.Sequential(*layers)), np.float32(normal(1, 96, 24, 24))
    fast = nn.compile(model)
    expected = from_plan(fast, x)
    assert kernels(fast, x) == ["bands"]
    np.testing.assert_array_equal(from_plan(fast, x), expected)
    np.testing.assert_allclose(expected, model(x), atol=2e-5 * np.abs(expected).max())
