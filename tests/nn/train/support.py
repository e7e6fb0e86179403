"""Small models and data for the tests of training."""

import contextlib
import signal
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund import nn

F64 = {"dtype": np.float64}
fit = partial(nn.fit, progress=False)


def mlp(*extra, rng=0):
    return nn.Sequential(
        nn.Linear(5, 8, rng=rng, **F64), *extra, nn.Tanh(), nn.Linear(8, 3, rng=rng + 1, **F64)
    )


def noisy_mlp(rng=0):
    """A model with running statistics and random state."""
    return mlp(nn.BatchNorm1d(8, **F64), nn.Dropout(0.3, rng=rng), rng=rng)


def tagger(rng=0, **options):
    """(N, T, 5) to (N, T, 3), or to (N, 3) with output="last"."""
    lstm = nn.LSTM(5, 8, batch_first=True, rng=rng, **F64, **options)
    return nn.Sequential(lstm, nn.Linear(8, 3, rng=rng + 1, **F64))


def module(forward, **parts):
    """A model with this `forward` and these attributes."""
    made = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(made, name, part)
    return made


def two_heads(rng=0):
    """(N, T, 5) to a tuple of (N, T, 3), for each step, and (N, 3), for the whole sequence."""

    def forward(self, x):
        y, h = self.gru(x)
        return self.steps(y), self.whole(h[0])

    heads = {name: nn.Linear(4, 3, rng=rng + i, **F64) for i, name in enumerate(["steps", "whole"])}
    return module(forward, gru=nn.GRU(5, 4, batch_first=True, rng=rng, **F64), **heads)


def both_losses(output, target):
    first, d_first = nn.cross_entropy(output[0], target[0], axis=-1)
    second, d_second = nn.cross_entropy(output[1], target[1])
    return first + second, (d_first, d_second)


def last_step_error(output, target, lengths):
    """A loss that needs the padded output: the squared error at the end of each record."""
    ends = np.arange(len(lengths)), np.maximum(lengths - 1, 0)
    return mean_square(output[ends] - target)


def mean_square(x):
    return sum((x * x).reshape(-1)) * (1 / x.size)


def classes(*shape, rng=0):
    """Inputs with five features on the last axis, and three classes that follow from them."""
    x = np.random.default_rng(rng).normal(size=(*shape, 5))
    return x, x[..., :3].argmax(-1)


def assert_same_state(state, expected, atol=0):
    """Compare two state dicts, or two things that have one; by default, bit for bit."""
    state, expected = (s if isinstance(s, dict) else s.state_dict() for s in (state, expected))
    assert state.keys() == expected.keys()
    compare = partial(assert_allclose, rtol=0, atol=atol) if atol else assert_array_equal
    for key in expected:
        compare(state[key], expected[key], err_msg=key)


@contextlib.contextmanager
def stopped_by_ctrl_c():
    """Expect KeyboardInterrupt, also in a background job, which starts with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            yield
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
