"""Inputs on which a plain FFT, or plain integer arithmetic, gives a wrong convolution."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import signal, stats

import cfund
from cfund._signal import methods, overlap_save
from cfund._signal.job import Job

each_method = pytest.mark.parametrize("method", ["auto", "direct", "fft"])


@pytest.mark.kernel
@each_method
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
@pytest.mark.parametrize(("size", "taps"), [(1_000, 200), (30_000, 6_000)])
def test_a_nan_reaches_only_its_own_outputs(size, taps, dtype, method):
    rng = np.random.default_rng(0)
    a, kernel = rng.standard_normal(size).astype(dtype), rng.standard_normal(taps).astype(dtype)
    expected = signal.fftconvolve(a, kernel, "same")
    a[size // 2] = np.nan
    start = size // 2 - (taps - 1) // 2
    expected[start : start + taps] = np.nan
    np.testing.assert_allclose(cfund.convolve(a, kernel, "same", method), expected, atol=2e-3)


@each_method
def test_infinities_follow_ieee_arithmetic(method):
    rng = np.random.default_rng(0)
    for case in range(60):
        a, kernel = (rng.integers(-2, 3, size).astype(float) for size in rng.integers(3, 60, 2))
        for array in [(a,), (kernel,), (a, kernel)][case % 3]:
            array[rng.integers(len(array), size=2)] = rng.choice([np.inf, -np.inf, np.nan], 2)
        expected = np.zeros(len(a) + len(kernel) - 1)
        with np.errstate(invalid="ignore"):
            for at, tap in enumerate(kernel):
                expected[at : at + len(a)] += tap * a
        np.testing.assert_allclose(cfund.convolve(a, kernel, method=method), expected, atol=1e-12)
        edge = min(len(a), len(kernel)) - 1
        inner = cfund.convolve(a, kernel, "valid", method)
        np.testing.assert_allclose(inner, expected[edge:-edge], atol=1e-12)


@each_method
def test_a_nan_wraps_with_the_boundary_and_stays_in_its_channel(method):
    image = np.ones((20, 20, 2))
    image[0, 0, 1] = np.nan
    result = cfund.convolve(image, np.ones((3, 3)), "same", method, axes=(0, 1), boundary="wrap")
    expected = np.full(image.shape, 9.0)
    expected[np.ix_([-1, 0, 1], [-1, 0, 1], [1])] = np.nan
    np.testing.assert_allclose(result, expected)


@each_method
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("filled", [slice(5_000, 5_001), slice(5_000, None)])
def test_fill_values_spare_the_other_outputs(filled, dtype, method):
    rng = np.random.default_rng(0)
    a, kernel = rng.standard_normal(20_000).astype(dtype), rng.standard_normal(900).astype(dtype)
    a[filled] = 1e20
    expected, result = np.convolve(a.astype("f8"), kernel), cfund.convolve(a, kernel, method=method)
    np.testing.assert_allclose(result[:5_000], expected[:5_000], atol=1e-3)
    np.testing.assert_allclose(result, expected, atol=1e17)


@each_method
@pytest.mark.parametrize("sizes", [(3_000, 3_000), (3_000, 4_000)])
def test_fill_values_in_either_series(sizes, method):
    a, b = map(np.random.default_rng(0).standard_normal, sizes)
    a[2_500] = b[2_000] = 1e20
    result = cfund.convolve(a, b, method=method)
    np.testing.assert_allclose(result[:2_000], np.convolve(a, b)[:2_000], atol=1e-9)
    np.testing.assert_allclose(result, np.convolve(a, b), atol=1e28)


@each_method
@pytest.mark.parametrize(("dtype", "scale"), [("f8", 1e305), ("f4", 1e35), ("f8", 1e-300)])
def test_values_near_the_ends_of_the_range(dtype, scale, method):
    a, kernel = np.full(5_000, -scale, dtype), np.full(500, 1e-3, dtype)
    expected = np.convolve(a.astype("f8"), kernel)
    np.testing.assert_allclose(cfund.convolve(a, kernel, method=method), expected, rtol=1e-3)


@pytest.mark.kernel
def test_direct_sums_keep_denormals():
    a = np.full(40, 1e-42, "f4")
    np.testing.assert_array_equal(cfund.convolve(a, np.ones(2, "f4"), "valid"), 2 * a[1:])


@each_method
def test_the_tails_of_probabilities(method):
    t = np.linspace(-21.4, 21.4, 9_001)
    p, q = stats.norm.pdf(t), stats.norm.pdf(t[::2])
    assert p.min() < 1e-99
    np.testing.assert_allclose(cfund.convolve(p, q, method=method), np.convolve(p, q), rtol=1e-6)
    assert cfund.convolve(p.astype("f4"), q.astype("f4"), method=method).min() >= 0

    p, q = p[::60], q[::100]
    expected = np.outer(np.convolve(p, q), np.convolve(p, q))
    result = cfund.convolve(np.outer(p, p), np.outer(q, q), method=method)
    np.testing.assert_allclose(result, expected, rtol=1e-6, atol=1e-300)


@each_method
def test_sparse_counts_keep_their_zeros(method):
    spikes, kernel = np.zeros((2, 60_000)), np.exp(-np.arange(6_000) / [[30], [100]])
    spikes[:, [100, 31_000]] = 1
    expected = np.zeros((2, 65_999))
    expected[:, 100:6_100] = expected[:, 31_000:37_000] = kernel
    np.testing.assert_allclose(
        cfund.convolve(spikes, kernel, "full", method, axes=1), expected, 1e-6
    )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_error_bound_of_the_fft(dtype):
    rng = np.random.default_rng(0)
    for sizes, taps in ((50_000,), (700,)), ((30_000,), (30_000,)), ((300, 300), (90, 40)):
        for a in np.ones(sizes), rng.integers(0, 2, sizes), (-1) ** np.indices(sizes).sum(0):
            kernel = a[tuple(map(slice, taps))]
            first, shape = tuple(1 - k for k in taps), tuple(np.add(sizes, taps) - 1)
            y = overlap_save.correlate(Job(a.astype(dtype), kernel.astype(dtype), first, shape))
            bound = methods.FFT_ERROR * np.finfo(dtype).eps * np.abs(kernel).sum()
            assert np.abs(y - np.rint(y)).max() < bound / 2


@each_method
def test_small_integers_do_not_wrap(method):
    triangle = np.rint(100 * signal.windows.triang(100) / 0.99).astype(np.int16)
    assert triangle.max() == 100
    expected = np.correlate(triangle.astype("i8"), triangle.astype("i8"), "full")
    np.testing.assert_array_equal(
        cfund.correlate(triangle, triangle, method=method), expected, strict=True
    )


@each_method
def test_large_integers_are_exact_or_raise(method):
    rng = np.random.default_rng(0)
    for a_bits, kernel_bits in (12, 12), (20, 20), (24, 24), (50, 4), (3, 52), (28, 28):
        a = rng.integers(-(2**a_bits), 2**a_bits, 500)
        kernel = rng.integers(-(2**kernel_bits), 2**kernel_bits, 100)
        np.testing.assert_array_equal(
            cfund.convolve(a, kernel, method=method), np.convolve(a, kernel)
        )

    assert cfund.convolve([2**53, 1], [1, 1], method=method).tolist() == [2**53, 2**53 + 1, 1]
    top = 2**63 - 1
    assert cfund.convolve([top, top], [1, -1], method=method).tolist() == [top, 0, -top]
    assert cfund.convolve([-2], [2**62], method=method).tolist() == [-(2**63)]
    huge = np.array([2**64 - 1, 2**64 - 4], "u8")
    assert cfund.convolve(huge, [1, -1], "valid", method).tolist() == [-3]
    for a, kernel in (
        ([2], [2**62]),
        ([2**62] * 2, [1, 1]),
        (huge, [True]),
        ([2**40] * 9, [2**40] * 9),
    ):
        with pytest.raises(OverflowError, match="int64"):
            cfund.convolve(a, kernel, method=method)


@each_method
def test_booleans_with_floats_give_float64(method):
    events = np.random.default_rng(0).random(1_000_000) < 0.3
    result = cfund.convolve(events, np.ones(50), "valid", method)
    running = np.concatenate([[0], events.cumsum()])
    assert result.dtype == np.float64
    assert np.abs(result - (running[50:] - running[:-50])).max() < 1e-9


@each_method
def test_an_even_correlation_peaks_where_scipy_does(method):
    result = cfund.correlate(np.ones((4, 4)), np.ones((4, 4)), "same", method)
    assert np.unravel_index(result.argmax(), (4, 4)) == (2, 2)
    assert result[2, 2] == pytest.approx(16)


@each_method
def test_max_lag_is_a_slice_of_full(method):
    a, b = np.random.default_rng(0).standard_normal((2, 20_000))
    full = signal.correlate(a, b)
    for lag in 0, 3, 100:
        result = cfund.correlate(a, b, method=method, max_lag=lag)
        np.testing.assert_allclose(result, full[19_999 - lag : 20_000 + lag], atol=1e-10)

    a, b = a[:600].reshape(20, 30), b[:875].reshape(25, 35)
    result = cfund.correlate(a, b, method=method, max_lag=(2, 5))
    np.testing.assert_allclose(result, signal.correlate(a, b)[22:27, 29:40], atol=1e-10)
    assert cfund.correlate([1, 2], [1], method=method, max_lag=2).tolist() == [0, 0, 1, 2, 0]


def test_the_cost_follows_the_lags():
    a = np.ones(20_000)
    few, many = (Job(a, a, (-lag,), (2 * lag + 1,)).direct_cycles() for lag in (100, 10_000))
    assert few < many / 30


def test_python_threads_at_once():
    a, kernel = np.random.default_rng(0).standard_normal((2, 100_000))
    expected = signal.fftconvolve(a, kernel[:500])
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(
            lambda m: cfund.convolve(a, kernel[:500], method=m), ["fft", "direct"] * 6
        ):
            np.testing.assert_allclose(result, expected, atol=1e-10)
