"""Batch normalisation with an activation, an addend and gaps, against its equations in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cfund import _native

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.kernel

# Tasks that take whole channels, a part of the rows, or a part of both.
SHAPES = [(3, 5, 7), (8, 200, 9), (5, 24, 700), (2, 300, 280), (3, 7, 301)]
EPS = 1e-3


def placed(values, dtype, last, gap=0):
    """Return a copy of `values`; channels-last, with `gap` unused channels after each position."""
    samples, channels, positions = values.shape
    array = _native.empty((samples, channels + gap * last, positions), dtype, last)[:, :channels]
    array[...] = values
    return array


def both_passes(values, weight, bias, name, dtype, layout, lengths, threads):
    """Return y, dx, dweight, dbias, daddend and the new running statistics."""
    shape, channels, gaps = (
        values[0].shape,
        len(weight),
        (1, 16, 3) if layout == "gaps" else (0, 0, 0),
    )
    last = layout != "first"
    x, dy, addend = [
        a if a is None else placed(a, dtype, last, g) for a, g in zip(values, gaps, strict=True)
    ]
    pitches = tuple((channels + gap) * last for gap in gaps)
    forward, backward = [
        _native.plan_batch_norm(
            dtype, shape, last, EPS, True, (name, 0), back, 0.25, pitches, threads
        )
        for back in (False, True)
    ]
    inputs = x, lengths, weight, bias, np.empty(channels), np.empty(channels), addend
    y, dx = placed(dy, dtype, last, gaps[1]), placed(dy, dtype, last)
    running, fault = (np.ones(channels, dtype), np.ones(channels, dtype), np.array(4)), np.array(9)
    updated = [np.empty_like(old) for old in running]
    forward.run(*inputs, y, *running, *updated, fault)
    assert (fault, updated[2]) == (0, 5)
    gradients = dx, weight.copy(), bias.copy(), None if addend is None else placed(dy, dtype, last)
    backward.run(*inputs, dy, *gradients)
    return [array for array in (y, *gradients, *updated[:2]) if array is not None]


def reference(values, weight, bias, name, lengths):
    x, dy, addend = values
    inside = torch.tensor(np.arange(x.shape[2]) < lengths[:, None])
    arrays = [array for array in (x, weight, bias, addend) if array is not None]
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    running = [torch.ones(len(weight), dtype=torch.float64) for _ in range(2)]
    rows = leaves[0].mT[inside]
    z = torch.nn.functional.batch_norm(rows, *running, *leaves[1:3], True, 0.25, EPS)
    z = z if addend is None else z + leaves[3].mT[inside]
    y = torch.zeros_like(leaves[0].mT)
    y[inside] = z if name == "identity" else getattr(torch.nn.functional, name)(z)
    gradients = torch.autograd.grad(y.mT, leaves, torch.tensor(dy, dtype=torch.float64))
    return [tensor.detach().numpy() for tensor in (y.mT, *gradients, *running)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("layout", ["first", "last", "gaps"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", ["identity", "relu", "relu6", "silu", "tanh"])
def test_both_passes(name, adds, layout, dtype):
    rng = np.random.default_rng(0)
    for shape, is_padded in zip(SHAPES, [True, False, True, False, False], strict=True):
        x, dy, addend = rng.standard_normal((3, *shape)).astype(dtype)
        x[:, 1] += 1000
        weight, bias = (3 * rng.standard_normal((2, shape[1]))).astype(dtype)
        lengths = shape[2] - is_padded * rng.integers(shape[2], size=shape[0])
        case = (x, dy, addend if adds else None), weight, bias, name
        found, again = [
            both_passes(*case, dtype, layout, lengths if is_padded else None, n) for n in (1, 3)
        ]
        for ours, twin, exact in zip(found, again, reference(*case, lengths), strict=True):
            assert np.array_equal(ours, twin)
            assert_allclose(
                ours, exact, atol=(3e-6 if dtype == np.float32 else 1e-12) * abs(exact).max()
            )
