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
