"""Seeded mixes of every option of convolve and correlate, good and bad."""

import contextlib

import numpy as np
import pytest

import cfund
from tests.odd_inputs import ODD_COLUMNS, ODD_VALUES, answers_or_explains

METHODS = ["auto", "direct", "fft"]
ODD_ARRAYS = [
    *(np.ones(shape) for shape in [(), (0,), (0, 3), (3, 0), (1, 1), (9, 2), (2, 3, 4), (1,) * 64]),
    *([[1], [1, 2]], [2**70], np.ones((2, 2), "G"), np.ones((3, 3), "f2")),
]
ODD_OPTIONS = [(0, 0), (1, 0), [[0], 1], range(2), np.arange(2), np.array(0), (1, None), 2**61]


def pick(rng, options):
    return options[rng.integers(len(options))]


def summed_term_by_term(a, kernel, axes, first, shape, boundary):
    """y[i] = Σ_t a[first + i + t] · kernel[t] along `axes`; the other axes broadcast."""
    margin = 30
    padded = np.pad(a, [(margin * (i in axes),) * 2 for i in range(a.ndim)], boundary)
    total = 0
    for tap in np.ndindex(*(kernel.shape[i] for i in axes)):
        window, factor = [slice(None)] * a.ndim, [slice(None)] * a.ndim
        for axis, t, start, size in zip(axes, tap, first, shape, strict=True):
            window[axis] = slice(margin + start + t, margin + start + t + size)
            factor[axis] = slice(t, t + 1)
        total = total + padded[tuple(window)] * kernel[tuple(factor)]
    return total


@pytest.mark.parametrize("seed", range(4))
def test_options_combine(seed):
    rng = np.random.default_rng(seed)
    for _ in range(100):
        rank = rng.integers(1, 4)
        axes = rng.permutation(rank)[: rng.integers(1, rank + 1)].tolist()
        sizes = rng.integers(1, 15, rank)
        taps = [rng.integers(1, 6) if i in axes else pick(rng, [1, sizes[i]]) for i in range(rank)]
        a, kernel = (
            rng.integers(0, 4, shape).astype(pick(rng, ["f4", "f8", "f8", ">f8", "u1", "i8", "?"]))
            for shape in (sizes, taps)
        )
        a = pick(rng, [a, np.asfortranarray(a), np.flip(a), a * (1 + 2j)])
        kernel = pick(rng, [kernel, kernel, np.flip(kernel), kernel * (2 - 1j)])
        boundary = pick(rng, ["zeros", "zeros", "reflect", "symmetric", "edge", "wrap"])
        options = {"boundary": boundary, "spacing": pick(rng, [None, None, 0.5])}
        if len(axes) < rank or rng.random() < 0.5:
            options["axes"] = axes

        n, k, lag = sizes[axes], np.take(taps, axes), int(rng.integers(20))
        first, shape, window = pick(
            rng,
            [
                (1 - k, n + k - 1, {}),
                (-(k // 2), n, {"mode": "same"}),
                (0 * k - lag, 0 * k + 2 * lag + 1, {"max_lag": lag}),
            ],
        )
        padding = "constant" if boundary == "zeros" else boundary
        expected = summed_term_by_term(a + 0j, np.conj(kernel + 0j), axes, first, shape, padding)
        expected *= (options["spacing"] or 1) ** len(axes)
        a, mirrored = pick(rng, [a, a, a.tolist()]), np.flip(kernel, axes).conj()
        if len(axes) < rank and kernel.size == k.prod():  # Keep just the filtered axes.
            kernel, mirrored = (
                np.moveaxis(h, axes, range(len(axes))).reshape(k) for h in (kernel, mirrored)
            )
        results = [cfund.correlate(a, kernel, method=m, **options, **window) for m in METHODS]
        if "max_lag" not in window:
            results += [cfund.convolve(a, mirrored, method=m, **options, **window) for m in METHODS]
        for result in results:
            assert (result.shape, result.dtype) == (expected.shape, results[0].dtype)
            np.testing.assert_allclose(result, expected, atol=1e-3)


@pytest.mark.parametrize("function", [cfund.convolve, cfund.correlate])
def test_odd_arguments_get_an_answer_or_an_explanation(function):
    rng = np.random.default_rng(0)
    odd = [*ODD_VALUES, *ODD_COLUMNS, *ODD_ARRAYS, *ODD_OPTIONS]
    names = ["a", "kernel", "mode", "method", "axes", "boundary", "spacing"]
    for name in names + ["max_lag"] * (function is cfund.correlate):
        for value in odd:
            for rank in 1, 2:
                arguments = {
                    "a": np.ones((5,) * rank, pick(rng, ["f4", "i2", "c16"])),
                    "kernel": np.ones((3,) * rank, pick(rng, ["f4", "?"])),
                    "method": pick(rng, METHODS),
                }
                if rng.random() < 0.2:
                    arguments[pick(rng, names)] = pick(rng, odd)
                arguments[name] = value
                with contextlib.suppress(MemoryError, OverflowError):
                    answers_or_explains(function, **arguments)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16", "i1", "?"])
def test_sizes_beyond_any_memory_raise_at_once(dtype, method):
    def ones(*shape):
        return np.broadcast_to(np.ones((), dtype), shape)

    for a, kernel, options in (
        (ones(2**56), ones(3), {}),
        (ones(3), ones(2**56), {}),
        (ones(2**56), ones(2**56), {"mode": "same"}),
        (ones(2**29, 2**29), ones(300, 300), {"mode": "valid"}),
        (ones(2**40, 1), ones(1, 2**40), {}),
        (ones(2**40, 1, 5), ones(1, 2**40, 3), {"axes": 2}),
        (ones(3, 3), ones(2, 2), {"max_lag": 2**31}),
        (ones(3), ones(2), {"max_lag": 2**62 - 1}),
    ):
        with pytest.raises(MemoryError):
            cfund.correlate(a, kernel, method=method, **options)
