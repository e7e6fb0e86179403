"""The one class that holds every plan of the C library."""

import re
from pathlib import Path

import numpy as np
import pytest

import cfund
from cfund import _native
from cfund._native import FORWARD, Kernel, plan_conv
from tests.convolution import reference
from tests.support import assert_close, threads

RNG = np.random.default_rng(0)
X, W, BIAS = (RNG.standard_normal(shape) for shape in [(2, 6, 40), (5, 6, 3), (5,)])
Y_SHAPE = (2, 5, 38)


def convolution(source=False, target=False, **options):
    return plan_conv(FORWARD, X.dtype, X.shape, Y_SHAPE, source, target, kernel=(3,), **options)


def test_the_header_has_the_version_of_the_package():
    header = Path(cfund.get_include(), "cfund.h").read_text()
    numbers = dict(re.findall(r"#define CFUND_VERSION_(\w+) (\d+)", header))
    assert [numbers[part] for part in ("MAJOR", "MINOR", "PATCH")] == re.findall(
        r"\d+", cfund.__version__
    )[:3]


def test_a_kernel_describes_itself():
    kernel = convolution()
    assert kernel.name == f"conv ({kernel.algorithm})"
    assert kernel.flops == 2 * W.size * 2 * 38
    assert kernel.arrays[0] == ("source", X.nbytes, False, False)
    assert kernel.arrays[2] == ("bias", BIAS.nbytes, False, True)
    assert kernel.arrays[-1] == ("target", 8 * np.prod(Y_SHAPE), True, False)


@pytest.mark.parametrize("prepacked", [False, True])
def test_a_convolution_reads_a_slice_and_writes_into_a_concatenation(prepacked):
    x = RNG.standard_normal((2, 9, 80))[::-1, 1:7, ::-2]
    joined = np.full((2, 38, 12), np.nan).transpose(0, 2, 1)
    place = joined[:, 4:9]
    kernel = convolution(x.strides, place.strides, activation=("relu", 0), prepacked=prepacked)
    kernel.run(x, W, BIAS, kernel.packer()(W, BIAS) if prepacked else None, place)
    assert_close(place, np.maximum(reference.conv(x, W, BIAS), 0))
    assert np.isnan(joined).sum() == joined.size - place.size


def test_the_thread_count_is_decided_at_planning():
    def plan(**options):
        shape = (8, 64, 28, 28)
        return plan_conv(FORWARD, np.float32, shape, shape, True, True, **options)

    with threads(3):
        kernels = [plan(), plan(threads=1), plan(threads=2)]
    with threads(1):
        assert [kernel.workers for kernel in kernels] == [3, 1, 2]


def misaligned(array):
    return np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)


@pytest.mark.parametrize("index", range(5))
@pytest.mark.parametrize(
    "spoil",
    [
        lambda array: array[1:],
        lambda array: array[::-1],
        lambda array: array.astype(object),
        lambda array: array.astype(np.float32),
        lambda array: array.tolist(),
        lambda array: np.broadcast_to(array.flat[0], array.shape),
        misaligned,
    ],
)
def test_an_array_that_does_not_suit_the_plan_is_refused(index, spoil):
    kernel = convolution(prepacked=True)
    arrays = [X, W, BIAS, kernel.packer()(W, BIAS), np.zeros(Y_SHAPE)]
    arrays[index] = spoil(arrays[index])
    with pytest.raises((TypeError, ValueError), match=kernel.arrays[index][0]):
        kernel.run(*arrays)


@pytest.mark.parametrize(
    "call",
    [
        lambda: convolution().run(X, W, BIAS, None, _native.seal(np.empty(Y_SHAPE))),
        lambda: convolution(prepacked=True)(X, W, BIAS, None),
        lambda: convolution()(X, None, BIAS, None),
        lambda: convolution()(X, W, BIAS),
        lambda: convolution()(*[X] * 40),
        lambda: convolution(target=(1520, 304, 8))(X, W, BIAS, None),
        lambda: convolution(source=(8,)),
        lambda: convolution().packer(),
        lambda: convolution(threads=-1),
        lambda: convolution(activation=("unknown", 0)),
        lambda: Kernel().run(),
        lambda: Kernel()(),
        lambda: Kernel().name,
        lambda: Kernel().packer(),
    ],
)
def test_a_call_that_does_not_suit_the_plan_is_refused(call):
    with pytest.raises((TypeError, ValueError)):
        call()


def test_recent_kernels_are_told_apart():
    """Far more calls than the cache holds, which differ in one thing at a time."""
    for _ in range(2):
        for size in range(150):
            for dtype in (np.float32, np.float64):
                x = np.linspace(-1, 1, size, dtype=dtype)
                for slope in (0.5, 0.25):
                    y = _native.activate(x, ("leaky_relu", slope))
                    np.testing.assert_array_equal(y, np.maximum(x, slope * x))
                np.testing.assert_array_equal(_native.add(x, x), 2 * x)


@pytest.mark.parametrize(
    ("label", "steps", "count"), [(3, 4, 1), (-1, 4, 1), (1, 5, 1), (1, -1, 1), (1, 4, 2)]
)
def test_ctc_checks_what_it_indexes_with(label, steps, count):
    kernel = _native.plan_ctc(np.float64, (4, 1, 3), 1, 0, True)
    with pytest.raises(ValueError, match="out of range"):
        kernel(np.zeros((4, 1, 3)), *np.array([[label], [steps], [count]], np.intp))
