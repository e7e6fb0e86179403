"""convolve and correlate against SciPy, np.pad and closed forms."""

import numpy as np
import pytest
from scipy import signal, stats

import cfund
from cfund import _native
from cfund._signal import blocks
from tests.support import threads

METHODS = ["auto", "direct", "fft"]
MODES = ["full", "same", "valid"]
BOUNDARIES = ["reflect", "symmetric", "edge", "wrap"]
DTYPES = ["f4", "f8", "f4", "f8", "c8", "c16", "f2", "i2", "u1", "i8", "?"]

each_method = pytest.mark.parametrize("method", METHODS)


def values(rng, shape, dtype="f8"):
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(
            -100 * (dtype.kind == "i"), 2 if dtype.kind == "b" else 100, shape, dtype
        )
    real = rng.standard_normal(shape)
    return (real + 1j * rng.standard_normal(shape) if dtype.kind == "c" else real).astype(dtype)


def widened(array):
    return array.astype({"f": "f8", "c": "c16"}.get(array.dtype.kind, "i8"))


def assert_matches(result, expected):
    assert result.shape == expected.shape
    tolerance = 0 if result.dtype == np.int64 else 100 * np.finfo(result.dtype).eps
    assert np.abs(result - expected).max() <= tolerance * max(np.abs(expected).max(), 1)


def random_shapes(rng):
    rank = rng.integers(1, 5)
    longest = [600, 40, 10, 5][rank - 1]
    sizes = rng.integers(1, longest + 1, rank)
    taps = rng.integers(1, longest // rng.choice([1, 2, 4]) + 1, rank)
    return sizes, taps


@pytest.mark.kernel
@pytest.mark.parametrize("name", ["convolve", "correlate"])
@pytest.mark.parametrize("mode", MODES)
def test_random_cases_equal_scipy(name, mode):
    rng = np.random.default_rng([len(name), MODES.index(mode)])
    for case in range(70):
        sizes, taps = random_shapes(rng)
        if mode == "valid":
            sizes, taps = rng.permutation([np.maximum(sizes, taps), np.minimum(sizes, taps)])
        dtypes = rng.choice(DTYPES, 1 + case % 2).tolist() * 2
        a, kernel = values(rng, sizes, dtypes[0]), values(rng, taps, dtypes[1])
        expected = getattr(signal, name)(widened(a), widened(kernel), mode)
        floats = [d if np.dtype(d).kind in "fc" else "f8" for d in dtypes]
        dtype = np.int64 if expected.dtype.kind == "i" else np.result_type(*floats, "f4")
        for method in METHODS:
            result = getattr(cfund, name)(a, kernel, mode, method)
            assert result.dtype == dtype
            assert result.flags.c_contiguous
            assert_matches(result, expected)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
@pytest.mark.parametrize(
    ("sizes", "taps"),
    [
        ([70_001], [300]),
        ([40_000], [9_001]),
        ([5_000], [5_000]),
        ([150, 700], [9, 12]),
        ([90, 100], [70, 80]),
        ([3_000, 5], [6, 3]),
        ([20, 30, 150], [4, 9, 5]),
        ([2_300, 2, 14], [2_100, 1, 2]),
    ],
)
def test_many_blocks_and_pieces(sizes, taps, dtype):
    rng = np.random.default_rng(0)
    a, kernel = values(rng, sizes, dtype), values(rng, taps, dtype)
    for mode in "same", "valid":
        expected = signal.fftconvolve(widened(a), widened(kernel), mode)
        for method in "direct", "fft":
            assert_matches(cfund.convolve(a, kernel, mode, method), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_short_kernel(dtype):
    rng = np.random.default_rng(0)
    line, image = values(rng, 300, dtype), values(rng, (30, 37), dtype)
    for taps in range(1, 260):
        kernel = values(rng, taps, dtype)
        assert_matches(cfund.convolve(line, kernel, method="direct"), np.convolve(line, kernel))
    for taps in range(1, 24):
        kernel = values(rng, (taps, 2), dtype)
        assert_matches(
            cfund.convolve(image, kernel, method="direct"), signal.convolve2d(image, kernel)
        )


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("taps", [(70,), (9_000,), (400_001,), (40, 700), (600, 600)])
def test_few_outputs_of_a_long_kernel(taps, dtype):
    rng = np.random.default_rng(0)
    kernel = values(rng, taps, dtype)
    for outputs in 1, 4, 7:
        a = values(rng, np.add(taps, outputs - 1), dtype)
        boxes = np.lib.stride_tricks.sliding_window_view(widened(a), taps)
        axes = "ij"[: len(taps)]
        expected = np.einsum(f"...{axes},{axes}", boxes, widened(kernel))
        with threads(1):
            alone = cfund.correlate(a, kernel, "valid", "direct")
        np.testing.assert_allclose(alone, expected, atol=3e4 * np.finfo(dtype).eps)
        with threads(3):
            np.testing.assert_array_equal(cfund.correlate(a, kernel, "valid", "direct"), alone)
            mirrored = cfund.convolve(a, np.flip(kernel).copy(), "valid", "direct")
        np.testing.assert_array_equal(mirrored, alone)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_a_photo_with_a_kernel_for_each_channel(dtype):
    rng = np.random.default_rng(0)
    image, kernel = values(rng, (301, 400, 3), dtype), values(rng, (3, 3, 3), dtype)
    planes = [signal.convolve2d(widened(image[..., c]), kernel[..., c]) for c in range(3)]
    result = cfund.convolve(image, kernel, axes=(0, 1))
    assert result.flags.c_contiguous
    assert_matches(result, np.stack(planes, axis=-1))


@pytest.mark.kernel
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize("dtype", ["f4", "f8", "c16"])
def test_every_cut_that_the_planner_weighs(rank, dtype, monkeypatch):
    rng = np.random.default_rng(0)
    a, kernel = values(rng, (150, 50)[:rank], dtype), values(rng, (37, 7)[:rank], dtype)
    expected = signal.convolve(widened(a), widened(kernel))
    for cut in blocks._first_axis_cuts(blocks.Axis(150, 37, 186, -36), True, rank == 1):
        plan = blocks.Plan(1e6, (cut, blocks.Cut(20, 14))[:rank], items=1, rows=11)
        monkeypatch.setattr(blocks, "plan", lambda *_, plan=plan: plan)
        assert_matches(cfund.convolve(a, kernel, method="fft"), expected)


@pytest.mark.kernel
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_boundaries_equal_padding(boundary):
    rng = np.random.default_rng(0)
    for _ in range(25):
        sizes, taps = random_shapes(rng)
        dtype = rng.choice(DTYPES)
        a, kernel = values(rng, sizes, dtype), values(rng, taps, dtype)
        for mode, pads in ("full", [taps - 1] * 2), ("same", [taps // 2, (taps - 1) // 2]):
            padded = np.pad(widened(a), np.transpose(pads), boundary)
            name = rng.choice(["convolve", "correlate"])
            expected = getattr(signal, name)(padded, widened(kernel), "valid")
            for method in "direct", "fft":
                result = getattr(cfund, name)(a, kernel, mode, method, boundary=boundary)
                assert_matches(result, expected)


@pytest.mark.kernel
@each_method
@pytest.mark.parametrize(
    ("sizes", "taps", "axes"),
    [
        ((5, 300), (1, 21), 1),
        ((300, 5), (21, 1), 0),
        ((300, 70), (21, 1), [-2]),
        ((40, 50, 3), (5, 4, 1), (0, 1)),
        ((40, 50, 3), (5, 4, 3), (0, 1)),
        ((2, 3, 20, 9), (1, 3, 3, 4), (2, 3)),
        ((90, 4_000), (90, 33), 1),
        ((4, 10), (1, 50), 1),
        ((1, 100), (6, 7), 1),
        ((7, 1), (7, 1), 1),
    ],
)
def test_axes_equal_fftconvolve(sizes, taps, axes, method):
    rng = np.random.default_rng(0)
    for dtype in "f4", "c16":
        a, kernel = values(rng, sizes, dtype), values(rng, taps, dtype)
        for mode in "full", "valid":
            result = cfund.convolve(a, kernel, mode, method, axes=axes)
            assert_matches(result, signal.fftconvolve(widened(a), widened(kernel), mode, axes))


@each_method
def test_a_kernel_with_only_the_filtered_axes(method):
    rng = np.random.default_rng(0)
    image, kernel = values(rng, (20, 30, 3)), values(rng, (5, 4))
    planes = [signal.correlate2d(image[..., c], kernel, "full", "symm") for c in range(3)]
    for axes, taps in ((0, 1), kernel), ((1, 0), kernel.T):
        result = cfund.correlate(image, taps, method=method, axes=axes, boundary="symmetric")
        assert_matches(result, np.stack(planes, axis=-1))


@pytest.mark.kernel
@each_method
def test_any_memory_layout(method):
    rng = np.random.default_rng(0)
    a, kernel = values(rng, (20, 1, 33)), values(rng, (3, 1, 4))
    expected = signal.convolve(a, kernel)

    def layouts(array):
        unaligned = np.zeros(array.nbytes + 1, "u1")[1:].view("f8").reshape(array.shape)
        unaligned[...] = array
        read_only = np.frombuffer(array.tobytes()).reshape(array.shape)
        yield from (unaligned, read_only, np.asfortranarray(array), array.astype(">f8"))
        yield from (np.flip(np.flip(array).copy()), array.repeat(2, 2)[..., ::2], array.tolist())

    for other in layouts(a):
        assert_matches(cfund.convolve(other, kernel, method=method), expected)
    for other in layouts(kernel):
        assert_matches(cfund.convolve(a, other, method=method), expected)
    broadcast = np.broadcast_to(a[:1], a.shape)
    assert_matches(
        cfund.convolve(broadcast, kernel, method=method), signal.convolve(broadcast, kernel)
    )


@pytest.mark.parametrize("mode", MODES)
def test_strided_rows_in_either_order(mode):
    row = values(np.random.default_rng(0), 90)
    for a, kernel in (row[::2], row[8::-1]), (row[:40:5], row[::-3]):
        assert_matches(cfund.convolve(a, kernel, mode), signal.convolve(a, kernel, mode))
        assert_matches(cfund.correlate(a, kernel, mode), signal.correlate(a, kernel, mode))


@each_method
def test_bits_do_not_depend_on_threads(method):
    rng = np.random.default_rng(0)
    for sizes, taps in ((200_000,), (3_000,)), ((300, 400), (15, 15)), ((300, 300), (200, 9)):
        a, kernel = values(rng, sizes, "f4"), values(rng, taps, "f4")
        results = []
        for count in 1, 3:
            with threads(count):
                results.append(cfund.convolve(a, kernel, method=method))
        np.testing.assert_array_equal(*results)


@each_method
def test_two_gaussians_make_a_third(method):
    t, step = np.linspace(-20, 20, 2001, retstep=True)
    f, g = stats.norm.pdf(t, 1, 0.6), stats.norm.pdf(t, -3, 0.8)
    expected = stats.norm.pdf(t, -2, 1)
    assert_matches(cfund.convolve(f, g, "same", method, spacing=step), expected)
    f, g, expected = (np.outer(h[600:-600:10], h[600:-600:5]) for h in (f, g, expected))
    result = cfund.convolve(f, g, "same", method, spacing=(10 * step, 5 * step))
    np.testing.assert_allclose(result, expected, atol=1e-9)


@each_method
def test_the_derivative_passes_to_the_kernel(method):
    t, step = np.linspace(-10, 10, 4001, retstep=True)
    f, g = np.exp(-np.abs(t)) * np.cos(3 * t), np.exp(-(t**2))
    smooth = cfund.convolve(f, g, "same", method, spacing=step)
    slope = cfund.convolve(f, -2 * t * g, "same", method, spacing=step)
    np.testing.assert_allclose(np.gradient(smooth, step), slope, atol=2e-5)


def test_spacing_makes_integers_float():
    np.testing.assert_array_equal(
        cfund.convolve([1, 2], [1, 2], spacing=0.5), [0.5, 2, 2], strict=True
    )


def test_a_cell_too_small_for_float32():
    result = cfund.convolve(np.full((1, 1, 1), 1e30, "f4"), np.ones((1, 1, 1), "f4"), spacing=1e-16)
    np.testing.assert_allclose(result, np.full((1, 1, 1), 1e-18, "f4"), rtol=1e-6, strict=True)


def test_scalars_and_empty_batches():
    assert cfund.convolve(3, 4) == 12
    assert cfund.correlate(2.0, 1j) == -2j
    assert cfund.convolve(np.ones((0, 9), "f4"), np.ones(3, "f4"), axes=1).shape == (0, 11)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mode": "circular"}, ValueError, "mode must be one of"),
        ({"method": "oa"}, ValueError, "method must be one of"),
        ({"boundary": "mirror"}, ValueError, "boundary must be one of"),
        ({"kernel": np.ones(3)}, ValueError, "same number of axes"),
        ({"kernel": np.ones((0, 3))}, ValueError, "kernel needs at least one value along axis 0"),
        ({"kernel": np.ones((9, 2)), "mode": "valid"}, ValueError, "at least as large"),
        ({"kernel": np.ones((1, 1, 1)), "axes": 0}, ValueError, "kernel must have the 1 axes"),
        ({"axes": 1}, ValueError, "do not broadcast on axis 0"),
        ({"axes": 2}, ValueError, "axes must name one of"),
        ({"axes": (0, -2)}, ValueError, "axes must be different axes"),
        ({"axes": ()}, ValueError, "axes must be different axes"),
        ({"axes": 0.5}, TypeError, "axes must be an integer"),
        ({"spacing": 0}, ValueError, "spacing must be positive"),
        ({"spacing": np.nan}, ValueError, "spacing must be a finite"),
        ({"spacing": "1"}, TypeError, "spacing must be a number"),
        ({"spacing": (1, 1, 1)}, ValueError, "spacing must be a number or 2"),
        ({"max_lag": -1}, ValueError, "max_lag must be at least 0"),
        ({"max_lag": 1, "mode": "same"}, ValueError, "max_lag takes a slice"),
        ({"max_lag": 2**61}, MemoryError, None),
        ({"a": [["x"]]}, TypeError, "a must hold numbers"),
        ({"a": np.ma.ones((5, 5))}, TypeError, "masked"),
        ({"a": np.ones((1,) * 33)}, ValueError, "at most 32"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        cfund.correlate(**{"a": np.ones((5, 5)), "kernel": np.ones((3, 3)), **arguments})


def test_the_extension_checks_its_arguments():
    x, spectra = np.ones((4, 4)), np.ones((2, 3, 4), "c16")
    for call in (
        lambda: _native.direct(x, x.astype("f4"), (0, 0), (1, 1), "zeros", 0),
        lambda: _native.direct(x, x[0], (0, 0), (1, 1), "zeros", 0),
        lambda: _native.direct(x[:0], x, (0, 0), (1, 1), "wrap", 0),
        lambda: _native.direct(x, x, (0, 0), (1, -1), "zeros", 0),
        lambda: _native.direct(x, x, (0, 0), (5, 1), "zeros", 1),
        lambda: _native.filter_spectra(spectra, spectra[..., :2].copy()),
        lambda: _native.filter_spectra(spectra, np.ones((2, 5, 4), "c16")),
        lambda: _native.filter_spectra(spectra, np.ones((3, 1, 4), "c16")),
        lambda: _native.filter_spectra(spectra[:, ::2], spectra),
        lambda: _native.run_tasks(lambda task, _: int(task), ["1", "one", "2"], 2),
        lambda: _native.direct(x, x, (0, 0), (5, 4), "zeros", 0, x.copy()),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
