"""The two promises about time: padded equals alone, and chunked equals whole."""

import numpy as np

from cfund import nn
from tests.nn.model_support import assert_same, normal


def nan_padded(x, lengths, axis):
    x = x.copy()
    for record, length in zip(np.moveaxis(x, axis, 1), lengths, strict=True):
        record[length:] = np.nan
    return x


def assert_records_match(model, x, lengths, axis, **options):
    """Each record gets the values and gradients that it gets alone, and zeros on its padding."""
    padded = nan_padded(x, lengths, axis)
    y, backward = model.vjp(padded, lengths=lengths, training=False, **options)
    dy = normal(*y.shape, seed=3)
    expected, expected_dx = np.zeros_like(y), np.zeros_like(x)
    expected_grads = dict.fromkeys(model.parameters(), 0)
    for i, length in enumerate(lengths):
        if not length:
            continue
        steps = (slice(i, i + 1), *[slice(None)] * (axis - 1), slice(length))
        alone, its_backward = model.vjp(x[steps], training=False)
        cells = (slice(i, i + 1), *map(slice, alone.shape[1:]))
        expected[cells] = alone
        expected_dx[steps], grads = its_backward(dy[cells])
        expected_grads = {name: total + grads[name] for name, total in expected_grads.items()}
    assert y.shape == model(x).shape
    assert_same(y, expected)
    assert_same(model(padded, lengths=lengths, **options), expected)
    dx, grads = backward(dy)
    assert_same(dx, expected_dx, 1e-9)
    for name, gradient in expected_grads.items():
        assert_same(grads[name], gradient, 1e-9)


def assert_chunks_match(model, x, sizes, axis, **options):
    """The outputs for chunks of these sizes, joined, are those for the whole."""
    stream, whole = nn.Stream(model, **options), model(x)
    parts = [stream(chunk) for chunk in np.split(x, np.cumsum(sizes)[:-1], axis)]
    (out_axis,) = {i for part in parts for i, n in enumerate(part.shape) if n != whole.shape[i]}
    assert_same(np.concatenate(parts, out_axis), whole)
