"""RNN, LSTM and GRU as users call them."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from cfund._native import Stack
from cfund._ops.recurrent import Layers
from tests.native.recurrent_reference import CELLS, make
from tests.support import assert_close

every_cell = pytest.mark.parametrize("cell", CELLS)


def normal(*shape, seed=1, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def parts(state):
    return state if isinstance(state, tuple) else (state,)


def random_state(cell, *shape, seed=2, dtype=np.float32):
    h, c = normal(2, *shape, seed=seed, dtype=dtype)
    return (h, c) if cell == "lstm" else h


@every_cell
@pytest.mark.parametrize("output", ["sequence", "last"])
def test_finite_differences(cell, output):
    options = {"num_layers": 3, "dropout": 0.3, "bidirectional": True, "output": output}
    layer = make(cell, 2, 3, dtype=np.float64, **options)
    values = {"x": normal(4, 3, 2, dtype=float), **layer.state_dict()}
    values |= dict(zip("hc", parts(random_state(cell, 6, 3, 3, dtype=float)), strict=False))
    dstate = random_state(cell, 6, 3, 3, seed=3, dtype=float)

    def run(values):
        layer.load_state_dict(values, strict=False)
        state = (values["h"], values["c"]) if cell == "lstm" else values["h"]
        (y, last), backward = layer.vjp(values["x"], state, [4, 0, 2], rng=0)
        dy = normal(*y.shape, seed=4, dtype=float)
        return np.vdot(y, dy) + np.vdot(last, dstate), backward(dy, dstate)

    (dx, dfirst), grads = run(values)[1]
    gradients = {"x": dx, **grads, **dict(zip("hc", parts(dfirst), strict=False))}
    assert gradients.keys() == values.keys()
    for name, value in values.items():
        step = 1e-6 * normal(*value.shape, seed=5, dtype=float)
        change = run(values | {name: value + step})[0] - run(values | {name: value - step})[0]
        assert change / 2 == pytest.approx(np.vdot(gradients[name], step), rel=1e-6, abs=1e-14)


@every_cell
def test_no_steps_return_the_first_state(cell):
    layer, state = make(cell, 3, 5, bidirectional=True), random_state(cell, 2, 4, 5)
    y, last = layer(np.zeros((0, 4, 3)), state)
    assert y.shape == (0, 4, 10)
    assert_array_equal(last, state)
    (dx, dstate), grads = layer.vjp(np.zeros((0, 4, 3)), state)[1](None, state)
    assert dx.shape == (0, 4, 3)
    assert_array_equal(dstate, state)
    assert not any(grad.any() for grad in grads.values())


@every_cell
def test_each_padded_sequence_is_as_if_alone(cell):
    layer = make(cell, 3, 5, num_layers=2, bidirectional=True)
    x, state, lengths = normal(5, 3, 3), random_state(cell, 4, 3, 5), [2, 0, 3]
    for row, length in enumerate(lengths):
        x[length:, row] = np.nan
    y, last = layer(x, state, lengths)
    for row, length in enumerate(lengths):
        own = tuple(part[:, row] for part in state) if cell == "lstm" else state[:, row]
        y_alone, last_alone = layer(x[:length, row], own)
        assert_close(y[:length, row], y_alone)
        assert_close(np.asarray(last)[..., row, :], np.asarray(last_alone))
        assert not y[length:, row].any()


def test_a_record_alone_and_padded_through_convolution_pooling_and_a_gru():
    model = nn.Sequential(
        nn.Conv1d(2, 6, 5, stride=2, padding=2, rng=0),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Transpose(1, 2),
        nn.GRU(6, 7, batch_first=True, bidirectional=True, output="last", rng=0),
    )
    x, lengths = normal(3, 2, 40), [23, 40, 9]
    for row, length in enumerate(lengths):
        x[row, :, length:] = np.nan
    y = model(x, lengths=lengths)
    for row, length in enumerate(lengths):
        assert_close(y[row], model(x[row : row + 1, :, :length])[0])


def test_the_work_follows_the_lengths_and_not_the_padding():
    # Reading or stepping through this much padding would take hours.
    x = np.broadcast_to(np.float32(0.5), (10**10, 2, 4))
    layer = nn.GRU(4, 8, bidirectional=True, output="last", rng=0)
    y, _ = layer(x, lengths=[10, 4000])
    assert_close(y[1], layer(x[:4000, 1])[0])


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_last_output_is_each_directions_final_state(batch_first):
    options = {"num_layers": 2, "bidirectional": True, "batch_first": batch_first}
    x, lengths = normal(6, 6, 3), np.array([6, 1, 4, 2, 5, 3])
    y = make("lstm", 3, 5, **options)(x, lengths=lengths)[0].swapaxes(0, int(batch_first))
    expected = np.hstack([y[lengths - 1, np.arange(6), :5], y[0, :, 5:]])
    last = make("lstm", 3, 5, output="last", **options)
    assert_array_equal(last(x, lengths=lengths)[0], expected)
    assert_array_equal(last.vjp(x, lengths=lengths)[0][0], expected)


@pytest.mark.parametrize("output", ["sequence", "last"])
def test_a_sequence_without_a_batch_axis(output):
    layer = make("lstm", 3, 5, bidirectional=True, batch_first=True, output=output)
    x = normal(7, 3)
    (y, state), backward = layer.vjp(x)
    (batched, batched_state), batched_backward = layer.vjp(x[None])
    assert_array_equal(y, batched[0])
    assert_array_equal(layer(x)[0], y)
    assert_array_equal(state[1], batched_state[1][:, 0])
    assert_array_equal(backward(y)[0][0], batched_backward(batched)[0][0][0])


def test_truncation_is_backpropagation_window_by_window():
    layer, x, dy = make("lstm", 3, 5, num_layers=2), normal(11, 2, 3), normal(11, 2, 5)
    (dx, _), grads = layer.vjp(x, truncate=4)[1](dy)
    state, totals = None, dict.fromkeys(grads, 0)
    for window in (slice(0, 4), slice(4, 8), slice(8, 11)):
        (_, state), backward = layer.vjp(x[window], state)
        (part, _), more = backward(dy[window])
        assert_close(dx[window], part)
        totals = {name: totals[name] + more[name] for name in grads}
    for name, grad in grads.items():
        assert_close(grad, totals[name])


def test_dropout_falls_between_layers_in_training_alone():
    layer, x = make("gru", 3, 20, num_layers=2, dropout=0.5), normal(5, 4, 3)
    y, h = layer(x)
    (dropped, dropped_h), _ = layer.vjp(x, rng=0)
    assert dropped.all()
    assert_array_equal(dropped_h[0], h[0])
    assert np.abs(dropped - y).max() > 0.01
    assert_array_equal(layer.vjp(x, rng=0)[0][0], dropped)
    assert_array_equal(layer.vjp(x, training=False)[0][0], y)
    (frozen, _), backward = layer.freeze().vjp(x)
    assert_array_equal(frozen, y)
    assert backward(y)[1] == {}


@every_cell
def test_a_stream_gives_the_whole_sequences_result(cell):
    layer, x = make(cell, 3, 18, num_layers=2), normal(20, 2, 3)
    stream = nn.Stream(layer)
    assert_close(np.concatenate([stream(part) for part in np.split(x, [1, 1, 2, 9])]), layer(x)[0])
    with pytest.raises(ValueError, match="bidirectional"):
        nn.Stream(make(cell, 3, 4, bidirectional=True))


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
    "spaced": lambda a: np.repeat(a, 2, axis=-1)[..., ::2],
    "swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "unaligned": lambda a: np.frombuffer(b"." + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
    "float64": lambda a: a.astype(float),
    "list": lambda a: a.tolist(),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("size", [1, 19])
def test_any_layout(layout, size):
    layer = make("gru", size, size)
    arrays = normal(4, 3, size), normal(1, 3, size), normal(4, 3, size, seed=2), normal(1, 3, size)

    def results(x, h, dy, dh):
        gradients, grads = layer.vjp(x, h)[1](dy, dh)
        return [*layer(x, h), *gradients, *grads.values()]

    for result, expected in zip(results(*map(layout, arrays)), results(*arrays), strict=True):
        assert_array_equal(result, expected, strict=True)


def test_nothing_goes_stale():
    layer, x, h, lengths = make("gru", 3, 5), normal(4, 2, 3), normal(1, 2, 5), np.array([4, 2])
    (y, last), backward = layer.vjp(x, h, lengths)
    (dx, dh), grads = backward(y)
    assert not y.flags.writeable
    assert not last.flags.writeable
    x[...], h[...], lengths[...] = 9, 9, 1
    before = layer(x)[0]
    layer.weight_hh_l0 = np.zeros((15, 5))
    assert np.abs(layer(x)[0] - before).max() > 1e-3
    np.testing.assert_equal(backward(y), ((dx, dh), grads))
    assert_array_equal(pickle.loads(pickle.dumps(layer))(x)[0], layer(x)[0])


def test_python_threads_share_a_layer():
    layer, inputs = make("lstm", 8, 260), [normal(60, 1 + i % 3, 8, seed=i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y, _) in zip(inputs, pool.map(layer, inputs), strict=True):
            assert_array_equal(y, layer(x)[0])


def test_inference_keeps_no_history():
    layer, x = make("lstm", 2, 47, output="last"), normal(10_007, 4, 2)
    tracemalloc.start()
    try:
        layer(x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10_007 * 4 * 47  # A quarter of h at every step.


def test_repr():
    layer = nn.GRU(3, 5, 2, batch_first=True, reset_after=False)
    assert repr(layer) == "GRU(3, 5, num_layers=2, reset_after=False, batch_first=True)"


X, H = np.zeros((4, 2, 3), np.float32), np.zeros((1, 2, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda lstm: lstm(X[..., :2]), ValueError, r"x must have shape \(steps, batch, 3\)"),
        (lambda lstm: lstm(X[0, 0]), ValueError, "x must have shape"),
        (lambda lstm: lstm(X.astype(int)), TypeError, "x must hold floats"),
        (lambda lstm: lstm(np.ma.array(X)), TypeError, "masked"),
        (lambda lstm: lstm(X, H), TypeError, r"state must be a pair \(h, c\)"),
        (lambda lstm: lstm(X, (H, H[:, :1])), ValueError, r"c of state .* \(1, 2, 5\)"),
        (lambda lstm: lstm(X[:, 0], (H, H)), ValueError, r"h of state .* \(1, 5\)"),
        (lambda lstm: lstm(X, lengths=[1, 5]), ValueError, "lengths must be from 0"),
        (lambda lstm: lstm(X, lengths=[1]), ValueError, "one entry for each"),
        (lambda lstm: lstm(X[:, 0], lengths=[1]), ValueError, "needs a batch"),
        (lambda lstm: lstm.vjp(X, truncate=0), ValueError, "truncate"),
        (lambda lstm: lstm.vjp(X)[1](X), ValueError, "dy must have shape"),
        (lambda lstm: lstm.vjp(X)[1](None, H), TypeError, "dstate must be a pair"),
        (lambda lstm: lstm.vjp(X)[1](None, None, X), TypeError, "return_cells"),
        (lambda _: nn.GRU(3, 5)(X, (H, H)), ValueError, "state must have shape"),
        (lambda _: nn.GRU(3, 5)(X, return_cells=True), TypeError, "no cell state"),
        (lambda _: nn.GRU(3, 5, reset_after="no"), TypeError, "reset_after"),
        (lambda _: nn.RNN(3, 5, nonlinearity="gelu"), ValueError, "nonlinearity"),
        (lambda _: nn.LSTM(3, 5, proj_size=2), ValueError, "proj_size must be 0, got 2"),
        (lambda lstm: lstm(X, hx=(H, H)), TypeError, "no argument hx; it takes x, state"),
        (lambda lstm: lstm.vjp(X, hx=(H, H)), TypeError, "no argument hx"),
        (lambda lstm: lstm(X, (H.astype(int), H)), TypeError, "h of state .* floats, .* int..$"),
        (lambda _: nn.GRU(3, 5)(X, [4, 2]), ValueError, "state must have shape"),
        (lambda _: nn.LSTM(3, 0), ValueError, "hidden_size"),
        (lambda _: nn.LSTM(3, 5, dropout=2), ValueError, "dropout"),
        (lambda _: nn.LSTM(3, 5, output="first"), ValueError, "output"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(nn.LSTM(3, 5))


def test_the_extension_checks_its_own_arguments():
    layers = Layers("tanh", X.dtype, 5, 1, 1, False)
    w = np.zeros((5, 3), np.float32), np.zeros((5, 5), np.float32), None, None
    packed, kernel = layers.packer(3, 1)(*w), layers.kernel("infer", X.shape, 1)
    outputs = [None] * 4
    kernel.run(X, None, None, None, packed, *outputs)
    for call in [
        lambda: layers._replace(cell="lstm").packer(3, 1)(*w),
        lambda: layers._replace(depth=2).packer(3, 1)(*w),
        lambda: layers._replace(directions=3).packer(3, 1),
        lambda: layers.kernel("infer", X.shape, 1, y=(4, 4, 400)),
        lambda: kernel.run(X[1:], None, None, None, packed, *outputs),
        lambda: kernel.run(X, np.full(X.shape[1], len(X) + 1), None, None, packed, *outputs),
        lambda: kernel.run(X, None, X, None, packed, *outputs),
        lambda: Stack(packed, lambda x: (kernel, (1, 1), (1, 1)), False).try_infer(X, None),
        lambda: Stack(packed, lambda x: (None, (1, 1), (1, 1)), False).try_infer(X, None),
    ]:
        with pytest.raises((TypeError, ValueError)):
            call()
