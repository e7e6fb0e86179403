"""The FFT method on values of very different sizes, against direct sums in float64."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cfund
from cfund._signal import tails


def exact(a, kernel, mode="full", **options):
    wide = (array.astype(np.promote_types(array.dtype, float)) for array in (a, kernel))
    return cfund.convolve(*wide, mode, "direct", **options)


@settings(max_examples=150)
@given(
    shapes=st.sampled_from([((6000,), (300,)), ((90, 100), (9, 11)), ((2000,), (2500,))]),
    dtype=st.sampled_from(["f4", "f4", "f8", "c8"]),
    mode=st.sampled_from(["full", "same", "valid"]),
    offset=st.sampled_from([0, 300]),
    density=st.sampled_from([1, 0.3, 0.002, 0]),
    share=st.sampled_from([0, 0.01, 0.5, 0.97]),
    levels=st.sampled_from(
        [(1, [1e20]), (1, [-1e9]), (1e-9, [-999]), (1, [1e30, -1e20]), (1, np.logspace(8, 30, 50))]
    ),
    seed=st.integers(0, 99),
)
def test_fill_values_spare_other_outputs(shapes, dtype, mode, offset, density, share, levels, seed):
    rng, (scale, fills) = np.random.default_rng(seed), levels
    a = scale * (offset + rng.standard_normal(shapes[0])) * (rng.random(shapes[0]) < density)
    kernel = rng.uniform(0.5, 1, shapes[1]) * rng.choice([-1, 1], shapes[1])
    is_fill = np.roll(np.arange(a.size) <= share * a.size, seed * 37).reshape(a.shape)
    a[is_fill] = rng.choice(fills, is_fill.sum())
    a, kernel = a.astype(dtype), kernel.astype(dtype)

    error = np.abs(cfund.convolve(a, kernel, mode, "fft") - exact(a, kernel, mode))
    spared = exact(is_fill, np.ones(kernel.shape), mode) == 0
    ordinary = np.abs(a[~is_fill]).max() * np.abs(kernel).sum()
    assert error[spared].max(initial=0) <= 1e-6 * max(ordinary, scale if density else 1e-3)
    assert (error <= 1e-3 * exact(np.abs(a), np.abs(kernel), mode))[~spared].all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("gain", "offset"), [(1e7, 0), (0, -999), (0, -9999)])
def test_a_quiet_stretch_beside_a_loud_one(gain, offset, dtype):
    rng = np.random.default_rng(0)
    a, kernel = rng.standard_normal(8000).astype(dtype), rng.standard_normal(500).astype(dtype)
    a[4000:] = gain * a[4000:] + offset
    result, expected = cfund.convolve(a, kernel, method="fft"), exact(a, kernel)
    np.testing.assert_allclose(result[:4000], expected[:4000], atol=1e-4)


def bell(size, width, correlation=0):
    t = np.linspace(-width, width, size)
    return np.exp(-(t[:, None] ** 2 + t**2 + 2 * correlation * t[:, None] * t) / 2)


@pytest.mark.parametrize("boundary", ["zeros", "reflect", "wrap"])
@pytest.mark.parametrize("mode", ["full", "same"])
def test_the_tails_under_a_separable_kernel(mode, boundary):
    a, kernel = bell(70, 25, 0.3), 1e5 * bell(41, 30)[:, 3:]
    result = cfund.convolve(a, kernel, mode, "fft", boundary=boundary)
    np.testing.assert_allclose(result, exact(a, kernel, mode, boundary=boundary), 1e-6, 1e-300)


@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (bell(70, 9, 0.5), bell(55, 7, -0.3)),
        lambda: (bell(70, 40, 0.5), bell(55, 30, 0.5)),
        lambda: (bell(70, 12) + np.roll(bell(70, 30), 25, 0), bell(55, 9, 0.3)),
        lambda: (np.exp(-np.arange(4000) / 9), np.exp(-(np.linspace(-30, 20, 3000) ** 2))),
    ],
)
def test_the_tails_by_tilting(make, mode, monkeypatch):
    """With transforms counted as nearly free, arrays this small are tilted too."""
    monkeypatch.setattr(tails, "_BOX_PRODUCTS", 1e4)
    monkeypatch.setattr(tails, "_FFT_PRODUCTS", 1)
    a, kernel = make()
    result = cfund.convolve(a, kernel, mode, "fft")
    np.testing.assert_allclose(result, exact(a, kernel, mode), 1e-6, 1e-300)


def test_a_dtype_from_another_package_is_refused():
    quad = np.array([0.5, 1.5], pytest.importorskip("numpy_quaddtype").QuadPrecDType())
    for arrays in (quad, quad), (quad, [1, 2]), ([1.0, 2.0], quad):
        with pytest.raises(TypeError, match="must hold numbers"):
            cfund.convolve(*arrays)


@pytest.mark.parametrize("fill", [1e9, 1e10])
def test_a_fill_value_among_positive_doubles_stays_local(fill):
    rng = np.random.default_rng(0)
    a, kernel = 280 + rng.standard_normal(5000), rng.random(101)
    a[:2000] = fill
    result = cfund.convolve(a, kernel, mode="valid", method="fft")
    np.testing.assert_allclose(result[2000:], np.convolve(a[2000:], kernel, "valid"), 1e-13)
