"""Comparing a compiled model with the eager one, which other tests compare with references."""

import copy

import numpy as np
from numpy.testing import assert_allclose

from cfund import nn
from cfund._core.trees import leaves, map_leaves
from cfund.nn._compiled import calls, profile


def programs(fast, *args, training=False, **kwargs):
    """Return the programs of a call, or raise the reason why it has none."""
    parts = profile._parts(*fast._cfund_compiled, args, kwargs, training)
    return [program for _, program, _ in parts]


def kernels(fast, *args, **kwargs):
    """Return the kernels of a call, without their algorithms."""
    steps = [step for program in programs(fast, *args, **kwargs) for step in program.steps]
    return [step.name.partition(" (")[0] for step in steps]


def from_plan(fast, *args, **kwargs):
    """Run inference, with no way back to the eager model."""
    output = calls.infer(*fast._cfund_compiled, args, kwargs)
    assert output is not NotImplemented, programs(fast, *args, **kwargs)
    return output


def vjp_from_plan(fast, *args, training=True, seed=0, **kwargs):
    options = training, np.random.default_rng(seed), None
    found = calls.vjp(*fast._cfund_compiled, args, kwargs, options)
    assert found is not NotImplemented, programs(fast, *args, training=True, **kwargs)
    return found


def assert_close(result, expected, roundings=300):
    """Compare two trees, to a few hundred roundings of their largest value."""
    assert map_leaves(np.shape, result) == map_leaves(np.shape, expected)
    pairs = [(a, b) for a, b in zip(leaves(result), leaves(expected), strict=True) if b is not None]
    scale = max([1, *[np.abs(b[np.isfinite(b)] * 1.0).max(initial=0) for _, b in _arrays(pairs)]])
    for a, b in _arrays(pairs):
        assert a.dtype == b.dtype
        tolerance = roundings * np.finfo(b.dtype).eps if b.dtype.kind == "f" else 0
        assert_allclose(a, b, tolerance, tolerance * scale)


def _arrays(pairs):
    return [(np.asarray(a), np.asarray(b)) for a, b in pairs]


def assert_infers_alike(model, *args, **kwargs):
    fast = nn.compile(model)
    expected = model(*args, **kwargs)
    for _ in range(2):
        assert_close(from_plan(fast, *args, **kwargs), expected)
    return fast


def assert_trains_alike(model, *args, training=True, roundings=300, **kwargs):
    """Compare two steps' outputs, gradients and buffers."""
    fast = nn.compile(copy.deepcopy(model))
    for seed in range(2):
        expected, their_backward = model.vjp(*args, training=training, rng=seed, **kwargs)
        output, backward = vjp_from_plan(fast, *args, training=training, seed=seed, **kwargs)
        assert_close(output, expected)
        assert_close(fast.state_dict(), model.state_dict())
        if any(np.asarray(y).dtype.kind == "f" for y in leaves(expected)):
            dy = map_leaves(_seed_for, expected)
            assert_close(backward(dy), their_backward(dy), roundings)
    return fast


def _seed_for(y):
    is_float = isinstance(y, np.ndarray) and y.dtype.kind == "f"
    return np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype) if is_float else None
