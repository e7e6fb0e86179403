"""Random stacks of layers that work along time, over padded batches and in chunks."""

import re

import numpy as np
import pytest

from cfund import nn
from cfund.nn import functional as F
from tests.nn.model_support import Custom, assert_same, normal, randomize
from tests.time.checks import assert_chunks_match, assert_records_match, nan_padded

CHANNELS, BINS, STEPS = 2, 3, 41
SEEDS = 60


class Stacker:
    """Draws layers for (N, C, T), or for (N, C, H, W) with time on `axis`."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.rank, self.axis = [(1, 2), (1, 2), (2, 2), (2, 3)][seed % 4]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def per_axis(self, time, other):
        return tuple(time if axis == self.axis else other for axis in range(2, 2 + self.rank))

    def layer(self, name, *args, **options):
        return getattr(nn, f"{name}{self.rank}d")(*args, **options)

    def conv(self, kernel, stride=1, padding=0, name="Conv", **options):
        if not isinstance(padding, str):
            padding = self.per_axis(padding, 1)
        sizes = self.per_axis(kernel, 3), self.per_axis(stride, 1), padding
        options |= {"groups": self.pick(1, 1, 2), "dtype": np.float64, "rng": self.rng}
        return self.layer(name, CHANNELS, CHANNELS, *sizes, **options)

    def pad(self, before, after, mode="constant"):
        widths = sum(self.per_axis((before, after), (0, 0))[::-1], ())
        kinds = {"constant": "Zero", "replicate": "Replication", "reflect": "Reflection"}
        return self.layer(f"{kinds.get(mode, 'Circular')}Pad", widths)

    def trim(self, count):
        return Custom(lambda _, x: x[(*[slice(None)] * self.axis, slice(-count or None))])

    def level(self):
        """A causal layer that keeps the number of steps."""
        kernel, dilation = self.pick(1, 2, 3), self.pick(1, 2, 3)
        reach, options = (kernel - 1) * dilation, {"dilation": self.per_axis(dilation, 1)}
        mode = self.pick("constant", "replicate")
        return self.pick(
            lambda: self.conv(kernel, 1, (reach, 0), **options),
            lambda: self.conv(kernel, 1, (reach, 0), padding_mode="replicate", **options),
            lambda: nn.Sequential(self.conv(kernel, 1, reach, **options), self.trim(reach)),
            lambda: nn.Sequential(self.pad(reach, 0, mode), self.conv(kernel, **options)),
            lambda: nn.Sequential(
                self.conv(kernel, name="ConvTranspose", **options), self.trim(reach)
            ),
            lambda: nn.Sequential(self.layer("BatchNorm", CHANNELS, dtype=np.float64), nn.ELU()),
            lambda: nn.PReLU(CHANNELS, dtype=np.float64),
            lambda: skip(self.level(), self.pick(np.add, np.multiply)),
            lambda: Custom(lambda _, x: np.tanh(np.cumsum(x, self.axis))),
        )()

    def up(self, stride):
        extra = self.pick(0, 1, stride)
        return self.pick(
            lambda: nn.Upsample(scale_factor=self.per_axis(stride, 1)),
            lambda: nn.Sequential(
                self.conv(stride + extra, stride, name="ConvTranspose"), self.trim(extra)
            ),
        )()

    def causal(self):
        kernel, stride = self.pick(1, 2, 3), self.pick(1, 2, 3)
        window = self.per_axis(kernel, 1), self.per_axis(stride, 1)
        return self.pick(
            self.level,
            self.level,
            lambda: self.up(stride),
            lambda: self.conv(kernel, stride, (self.pick(0, kernel - 1, kernel + 1), 0)),
            lambda: self.layer(self.pick("MaxPool", "AvgPool"), *window),
            lambda: skip(
                nn.Sequential(self.conv(2, 2, (1, 0)), self.level(), self.up(2)), self.add_trimmed
            ),
        )()

    def add_trimmed(self, x, y):
        return x + y[(*[slice(None)] * self.axis, slice(x.shape[self.axis]))]

    def looking_ahead(self):
        kernel, stride = self.pick(2, 3, 4), self.pick(1, 2, 3)
        window = self.per_axis(kernel, 1), self.per_axis(stride, 1)
        mode = self.pick("zeros", "reflect", "replicate", "circular")
        pooling = {
            "padding": self.per_axis(self.pick(0, 1), 0),
            "ceil_mode": self.pick(True, False),
        }
        extra = {"output_padding": self.per_axis(self.pick(0, stride - 1), 0)}
        linear = {"mode": ["linear", "bilinear"][self.rank - 1], "align_corners": stride == 2}
        return self.pick(
            lambda: self.conv(kernel, stride, self.pick(1, (0, 2), "same"), padding_mode=mode),
            lambda: self.conv(kernel, stride, self.pick(0, 1), "ConvTranspose", **extra),
            lambda: self.layer("MaxPool", *window, **pooling),
            lambda: self.layer("AvgPool", *window, **pooling, count_include_pad=mode == "zeros"),
            lambda: nn.Upsample(scale_factor=self.per_axis(self.pick(1.5, 2), 1), **linear),
            lambda: self.pad(1, 2, mode.replace("zeros", "constant")),
            lambda: skip(self.conv(3, 1, 1), np.add),
            lambda: nn.GroupNorm(self.pick(1, 2), CHANNELS, dtype=np.float64),
            lambda: Custom(lambda _, x: x * F.sigmoid(x.mean(self.axis, keepdims=True))),
        )()

    def stack(self, *kinds):
        layers = [self.pick(*kinds)() for _ in range(self.pick(1, 2, 3))]
        # The convolution shows which axis holds the channels.
        return randomize(nn.Sequential(self.conv(2, 1, (1, 0)), *layers))

    def input(self):
        return normal(4, CHANNELS, *self.per_axis(STEPS, BINS))

    def chunks(self):
        """Sizes of all kinds, and then one that repeats, which a stream may replay."""
        cuts, size = np.sort(self.rng.integers(STEPS - 25, size=4)), self.pick(2, 3, 6)
        return [*np.diff(cuts, prepend=0, append=STEPS - 25), *[size] * (24 // size), 0, 1]

    def lengths(self):
        return self.rng.permutation([STEPS, 0, *self.rng.integers(28, STEPS, 2)])


def skip(inner, join):
    return Custom(lambda self, x: join(x, self.inner(x)), inner=inner)


def time_axis(stacker):
    return {"time_axis": stacker.axis} if stacker.rank == 2 else {}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_causal_stack_streams(seed):
    stacker = Stacker(seed)
    model, x, axis = stacker.stack(stacker.causal), stacker.input(), stacker.axis
    assert_chunks_match(model, x, stacker.chunks(), axis, **time_axis(stacker))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_stack_takes_a_padded_batch(seed):
    stacker = Stacker(seed)
    model, x = stacker.stack(stacker.causal, stacker.looking_ahead), stacker.input()
    assert_records_match(model, x, stacker.lengths(), stacker.axis, **time_axis(stacker))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_any_stack_streams_rightly_or_is_refused(seed):
    stacker = Stacker(seed)
    model, x = stacker.stack(stacker.causal, stacker.looking_ahead), stacker.input()
    refusal = "cannot take a sequence in chunks|in a stream"
    try:
        assert_chunks_match(model, x, stacker.chunks(), stacker.axis, **time_axis(stacker))
    except ValueError as error:
        if not re.search(refusal, str(error)):
            raise


@pytest.mark.parametrize("seed", range(SEEDS))
def test_fit_in_windows_sees_the_loss_of_each_whole_record(seed):
    stacker = Stacker(seed)
    model, x, axis = stacker.stack(stacker.causal), stacker.input(), stacker.axis
    if stacker.rank == 2:
        model.time_axis = axis
    for layer in model.named_modules().values():
        if "BatchNorm" in type(layer).__name__:
            layer.freeze()
    lengths, y = stacker.lengths(), normal(*model(x).shape, seed=5)
    errors = []
    for i in np.flatnonzero(lengths):
        alone = model(x[i : i + 1].take(range(lengths[i]), axis))
        errors += [*(alone - y[i : i + 1].take(range(alone.shape[axis]), axis)).flat]
    options = {"loss": nn.mse_loss, "optimizer": nn.SGD(model, lr=0), "progress": False}
    options |= {"lengths": lengths, "truncate": stacker.pick(1, 4, 7, 50)}
    history = nn.fit(model, nan_padded(x, lengths, axis), y, epochs=1, **options)
    assert_same(history["loss"][0], np.mean(np.square(errors)))


def test_a_stream_does_not_take_the_only_causal_axis_of_an_image_for_time():
    stream = nn.Stream(nn.Conv2d(1, 1, 3, padding=(0, 1)))
    with pytest.raises(ValueError, match="time_axis="):
        stream(np.ones((1, 1, 8, 4)))
