"""The kernel for chains of elementwise operations, against NumPy in float64."""

import numpy as np
import pytest

from cfund import _native

pytestmark = pytest.mark.kernel

DTYPES = [np.float32, np.float64]
UNARY = ["negative", "absolute", "sign", "square", "sqrt", "reciprocal", "exp", "log", "log1p"]
BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum"]
BINARY += ["less", "less_equal", "equal", "not_equal"]


def strides(array, shape):
    return tuple(step // array.itemsize for step in np.broadcast_to(array, shape).strides)


def run(inputs, instructions, outputs, threads=0):
    """Write each (value, array) of `outputs`. An array sums over the axes that it broadcasts to."""
    arrays = [*inputs, *(array for _, array in outputs)]
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    places = [(value, strides(array, shape)) for value, array in outputs]
    sources = [strides(array, shape) for array in inputs]
    _native.plan_map(arrays[0].dtype, shape, sources, instructions, places, threads).run(*arrays)


def hard_numbers(dtype):
    info = np.finfo(dtype)
    special = [0, 0.5, 1, 1 - info.eps, 1 + info.eps, 2, info.tiny, info.max, np.inf, np.nan]
    wide = np.exp2(np.linspace(info.minexp, info.maxexp - 1, 1000))
    sizes = np.concatenate([special, wide, np.linspace(0, 3, 500), np.linspace(3, 720, 500)])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_operations_match_numpy_over_the_whole_range(name, dtype):
    x, info = hard_numbers(dtype), np.finfo(dtype)
    inputs = [x] if name in UNARY else [x, np.concatenate([x[:10], -x[:10]])[:, None]]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*(a.astype(float) for a in inputs)).astype(dtype)
    y = np.empty_like(expected)
    run(inputs, [(name, range(len(inputs)), 0.0)], [(len(inputs), y)])
    np.testing.assert_allclose(y, expected, rtol=3 * info.eps, atol=4 * info.tiny)


def scattered(rng, shape, dtype):
    """Return random numbers of `shape`, with the axes in any order and perhaps gaps or reversed."""
    order = rng.permutation(len(shape)) if rng.random() < 0.3 else np.arange(len(shape))
    steps = rng.choice([1, 2, -1], len(shape), p=[0.9, 0.05, 0.05])
    sizes = np.array(shape, int) * abs(steps) + (rng.random(len(shape)) < 0.25)
    whole = rng.standard_normal(sizes[order]).astype(dtype).transpose(np.argsort(order))
    stepped = whole[(..., *(slice(None, None, step) for step in steps))]
    return stepped[(..., *map(slice, shape))]


def random_program(rng, inputs):
    """Return instructions, and every value in float64."""
    values, instructions = [array.astype(float) for array in inputs], []
    counts = {"add": 2, "subtract": 2, "multiply": 2, "maximum": 2, "tanh": 1, "constant": 0}
    for name in rng.choice(list(counts), rng.integers(7)).tolist():
        operands = rng.integers(len(values), size=counts[name]).tolist()
        instructions.append((name, operands, 0.75))
        values.append(getattr(np, name)(*(values[i] for i in operands)) if operands else 0.75)
    return instructions, values


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_at_any_strides(seed):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape, dtype = (10**6,), DTYPES[rng.random() < 0.3]
        while np.prod(shape) > 200_000:
            shape = tuple(
                rng.choice([1, 2, 3, 7, 16, 24, 32, 70, 300, 1100, 5000], rng.integers(6))
            )

        def operand(share, shape=shape, dtype=dtype):
            return scattered(rng, [1 if rng.random() < share else n for n in shape], dtype)

        inputs = [operand(0), *(operand(0.4) for _ in range(rng.integers(3)))]
        instructions, values = random_program(rng, inputs)
        results = [len(values) - 1, *rng.integers(len(values), size=rng.integers(3))]
        outputs = [(value, operand(rng.choice([0, 0.5]))) for value in results]
        if rng.random() < 0.3:
            outputs[0] = results[0], inputs[0]
        run(inputs, instructions, outputs)
        for value, array in outputs:
            axes = tuple(axis for axis, size in enumerate(array.shape) if size == 1)
            terms = np.broadcast_to(values[value], shape)
            bound = 100 * np.finfo(dtype).eps * (abs(terms) + 1).sum(axes, keepdims=True)
            assert (abs(array - terms.sum(axes, keepdims=True)) <= bound).all()


@pytest.mark.parametrize("kept", [(1, 1, 1), (1, 1, 24), (5, 1, 24), (1, 20_000, 1)])
def test_long_sums_are_accurate_and_ignore_the_thread_count(kept):
    x = np.random.default_rng(0).uniform(1, 1.1, (5, 20_000, 24)).astype(np.float32)
    sums = [np.empty(kept, np.float32) for _ in range(3)]
    for threads, total in zip([1, 2, 7], sums, strict=True):
        run([x], [], [(0, total)], threads)
    axes = tuple(axis for axis in range(3) if kept[axis] == 1)
    np.testing.assert_allclose(sums[0], x.sum(axes, float, keepdims=True), rtol=5e-7)
    assert sums[0].tobytes() == sums[1].tobytes() == sums[2].tobytes()


def test_outputs_may_swap_their_inputs():
    a, b = np.arange(5000.0), -np.arange(5000.0)
    run([a, b], [], [(1, a), (0, b)])
    assert np.array_equal(b, np.arange(5000))
    assert np.array_equal(a, -b)


def test_where_takes_nan_as_true():
    y = np.empty(4)
    condition = np.array([0, -2, np.nan, -0.0])
    run([condition, np.ones(4), np.array(2.0)], [("where", (0, 1, 2), 0)], [(3, y)])
    assert y.tolist() == [2, 1, 1, 2]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_longest_program_keeps_all_its_values(dtype):
    count = _native.MAP_MAX_INSTRUCTIONS // 2
    x, y = np.arange(3000, dtype=dtype), np.empty(3000, dtype)
    constants = [("constant", (), i) for i in range(count)]
    sums = [("add", (count + i if i else 0, 1 + i), 0) for i in range(count)]
    run([x], constants + sums, [(2 * count, y)])
    assert np.array_equal(y, x + sum(range(count)))


@pytest.mark.parametrize(
    ("instructions", "value"),
    [([("add", (0, 1), 0)], 1), ([("add", (0,), 0)], 1), ([("cosh", (0,), 0)], 1), ([], 1)],
)
def test_faulty_programs_are_refused(instructions, value):
    with pytest.raises(ValueError, match=r"out of range|operands|expected one of"):
        run([np.ones(3)], instructions, [(value, np.ones(3))])
