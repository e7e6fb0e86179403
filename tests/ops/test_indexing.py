"""Indices in a model that is followed for its gradient, against NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from tests.nn.model_support import Custom

X = np.ones((2, 3, 4), np.float32)
MASK = np.ones(5, bool)
BAD = [MASK, (0, MASK), (..., MASK), np.ones((2, 4), bool), (0, 0, 0, 0), (MASK[:2], 0, 0, 0)]
ITEMS = [slice(None), slice(None, None, -1), None, ..., 1, [1, 0], np.array([True, True])]


def read(x, key):
    return x[key]


def write(x, key):
    y = x.copy()
    part = y[key]
    y[key] = part * np.arange(2.0, part.size + 2).reshape(part.shape)
    return y


@pytest.mark.parametrize("forward", [read, write])
def test_every_short_index_means_what_it_does_in_numpy(forward):
    x = np.arange(1.0, 9).reshape(2, 2, 2)
    for key in itertools.product(ITEMS, repeat=4):
        model = Custom(lambda self, x, key=key: forward(x, key))
        try:
            expected = model(x)
        except IndexError:
            with pytest.raises(IndexError):
                model.vjp(x)
            continue
        y, backward = model.vjp(x)
        assert_array_equal(y, expected, str(key), strict=True)
        # The model is linear, so its gradient can be read from its answers to unit inputs.
        slopes = [(model(unit) * y).sum() for unit in np.eye(8).reshape(8, *x.shape)]
        assert_array_equal(backward(y)[0].ravel(), slopes, str(key))
        if any(item is ... for item in key):
            assert_array_equal(nn.compile(model)(x), expected, str(key), strict=True)


def test_a_truth_value_is_refused():
    with pytest.raises(TypeError, match="None adds an axis"):
        Custom(lambda self, x: x[True]).vjp(X)


@pytest.mark.parametrize("key", [*BAD, (..., ...)])
def test_a_bad_index_gets_numpys_error(key):
    with pytest.raises(IndexError) as expected:
        X[key]
    with pytest.raises(IndexError) as found:
        Custom(lambda self, x: x[key]).vjp(X)
    assert str(found.value).startswith(str(expected.value))
