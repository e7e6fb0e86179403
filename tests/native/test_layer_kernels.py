"""The copy and the sum under every model, and the guards of the private layer kernels."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from cfund import _native
from cfund._native import copy, is_channels_last
from tests.support import channels_last

pytestmark = pytest.mark.kernel


@given(st.lists(st.sampled_from([0, 1, 2, 5, 17, 70, 300]), max_size=6), st.booleans(), st.data())
def test_copy_from_any_strides(shape, last, data):
    assume(np.prod(shape) < 500_000)
    dtype = data.draw(st.sampled_from(["f4", "f8", ">f4", "i8"]))
    array = np.arange(np.prod(shape), dtype=dtype).reshape(shape)
    array = array.transpose(data.draw(st.permutations(range(len(shape)))))
    array = array[*(slice(None, None, data.draw(st.sampled_from([1, 2, -1]))) for _ in shape), ...]
    if data.draw(st.booleans()):
        array = np.broadcast_to(array[..., None], (*array.shape, 3))
    result = copy(array, last)
    assert np.array_equal(result, array)
    assert (np.moveaxis(result, 1, -1) if last and array.ndim > 1 else result).flags.c_contiguous


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_add_follows_the_first_layout(dtype):
    a, b = np.random.default_rng(0).standard_normal((2, 3, 21, 37, 41), dtype)
    for first in (a, channels_last(a)):
        for second in (b, channels_last(b)):
            assert np.array_equal(_native.add(first, second), a + b)
            total = _native.add(first, second, ("relu", 0.0))
            assert np.array_equal(total, np.maximum(a + b, 0))
            assert is_channels_last(total) == is_channels_last(first)


@pytest.mark.parametrize("size", [1, 10, 48, 5000])
def test_look_up(size):
    rng = np.random.default_rng(0)
    table, tokens = rng.standard_normal((9, size), np.float32), rng.integers(9, size=(20, 50))
    assert np.array_equal(_native.look_up(table, tokens.T), table[tokens.T.ravel()])


X = np.ones((2, 3, 4))
POOL = _native.Resampling("sliding", (4,), (2,), kernel=(2,), stride=(2,), maximum=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda: _native.add(X, X[:1]),
        lambda: _native.add(X, X.astype(np.float32)),
        lambda: _native.activate(X.astype(int), None),
        lambda: _native.activate_backward(X[0], X, ("relu", 0.0)),
        lambda: _native.dropout(X, np.nan, 0),
        lambda: _native.softmax(X, 3, False),
        lambda: POOL.forward(X[..., :3]),
        lambda: POOL.backward(X[..., :2], None, False),
        lambda: POOL.backward(X[..., :2], np.ones(11), False),
        lambda: _native.Resampling("sliding", (4,), (9,), kernel=(2,)).forward(X),
        lambda: _native.Resampling("sliding", (4,), (2,), stride=(0,)).forward(X),
        lambda: _native.BatchNormalization(X, np.ones(2), None, 0).forward(),
        lambda: _native.BatchNormalization(X, None, None, 0, np.ones(3)).forward(),
        lambda: _native.BatchNormalization(X, None, None, 0, lengths=np.array([4, 5])).forward(),
        lambda: _native.look_up(X[0], np.array([3])),
        lambda: _native.look_up(X[0], np.array([-1])),
        lambda: _native.look_up(X, np.array([0])),
        lambda: _native.sum_by_token(X[0], np.array([0, 1]), 2),
        lambda: _native.sum_by_token(X[0], np.array([0, 1, 2]), 2),
        lambda: _native.layer_norm(X, 5, None, None, 0),
        lambda: _native.layer_norm_backward(X, X, 4, np.ones(3), 0, True),
    ],
)
def test_arguments_that_do_not_fit_are_refused(call):
    with pytest.raises((TypeError, ValueError)):
        call()
