"""Indices that do not fit, in a model that is followed for its gradient."""

import numpy as np
import pytest

from tests.nn.model_support import Custom

X = np.ones((2, 3, 4), np.float32)
MASK = np.ones(5, bool)


@pytest.mark.parametrize(
    "key", [MASK, (0, MASK), (..., MASK), np.ones((2, 4), bool), (0, 0, 0, 0), (MASK[:2], 0, 0, 0)]
)
def test_a_bad_index_gets_numpys_error(key):
    with pytest.raises(IndexError) as expected:
        X[key]
    with pytest.raises(IndexError) as found:
        Custom(lambda self, x: x[key]).vjp(X)
    assert str(found.value).startswith(str(expected.value))
