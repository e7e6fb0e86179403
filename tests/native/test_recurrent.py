"""The recurrent kernels against the NumPy reference, on every instruction set."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfund import nn
from tests.native.recurrent_reference import CELLS, make, unroll
from tests.support import assert_close, threads

pytestmark = pytest.mark.kernel
every_cell = pytest.mark.parametrize("cell", CELLS)
every_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def arguments(layer, steps, batch):
    """x, the first state, and gradients for y, the last state and the cells; time first."""
    rng, directions = np.random.default_rng(1), 1 + layer.bidirectional
    state = (layer.num_layers * directions, batch, layer.hidden_size)
    y = (steps, batch, directions * layer.hidden_size)
    shapes = (steps, batch, layer.input_size), state, state, y, state, state, y
    return [rng.standard_normal(shape).astype(layer.dtype) for shape in shapes]


def results(layer, x, h, c, dy, dh, dc, dcells, lengths=None, truncate=None):
    """Every output and gradient by name; time first."""

    def swap(array):
        return array.swapaxes(0, 1) if layer.batch_first else array

    if isinstance(layer, nn.LSTM):
        (y, last, cells), backward = layer.vjp(
            swap(x), (h, c), lengths, truncate, return_cells=True
        )
        (dx, dfirst), grads = backward(swap(dy), (dh, dc), swap(dcells))
        found = {"h": last[0], "c": last[1], "cells": swap(cells), "dh": dfirst[0], "dc": dfirst[1]}
        inferred = layer(swap(x), (h, c), lengths)
    else:
        (y, last), backward = layer.vjp(swap(x), h, lengths, truncate)
        (dx, dfirst), grads = backward(swap(dy), dh)
        found = {"h": last, "dh": dfirst}
        inferred = layer(swap(x), h, lengths)
    np.testing.assert_array_equal(inferred[0], y)
    np.testing.assert_array_equal(inferred[1], last)
    return {"y": swap(y), "dx": swap(dx), **found, **grads}


def check(cell, layer, steps, batch, lengths=None, truncate=None):
    x, h, c, *gradients = given_arrays = arguments(layer, steps, batch)
    counts = [steps] * batch if lengths is None else lengths
    outputs, backward = unroll(cell, layer.state_dict(), x, h, c, counts, truncate)
    *dinputs, grads = backward(*gradients)
    expected = dict(
        zip(["y", "h", "c", "cells", "dx", "dh", "dc"], [*outputs, *dinputs], strict=True)
    )
    for row, count in enumerate(counts):
        x[count:, row] = gradients[0][count:, row] = gradients[3][count:, row] = np.nan
    found = results(layer, *given_arrays, lengths, truncate)
    assert found.keys() >= grads.keys()
    for name, result in found.items():
        assert result.dtype == layer.dtype
        assert_close(result, (expected | grads)[name])


@every_cell
@settings(max_examples=25)
@given(data=st.data())
def test_any_options(cell, data):
    steps, batch = data.draw(st.integers(0, 9)), data.draw(st.integers(0, 7))
    layer = make(
        cell,
        data.draw(st.integers(1, 40)),
        data.draw(st.integers(2, 70)),
        num_layers=data.draw(st.integers(1, 3)),
        dtype=data.draw(st.sampled_from([np.float32, np.float64])),
        **{name: data.draw(st.booleans()) for name in ("bias", "batch_first", "bidirectional")},
    )
    lengths = st.lists(st.integers(0, steps), min_size=batch, max_size=batch)
    check(
        cell,
        layer,
        steps,
        batch,
        data.draw(st.none() | lengths),
        data.draw(st.none() | st.integers(1, 5)),
    )


@every_cell
@every_dtype
def test_every_remainder_of_rows_and_vectors(cell, dtype):
    for size in range(1, 36):
        check(cell, make(cell, 3 * size - 2, size, dtype=dtype), 2, size % 18 + 1)


@every_cell
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(220, 1, 20), (3, 150, 5), (30, 9, 66)])
def test_many_chunks_groups_and_tasks(cell, steps, batch, hidden):
    lengths = np.random.default_rng(0).integers(steps // 2, steps + 1, batch)
    check(cell, make(cell, 6, hidden, bidirectional=batch > 100), steps, batch, lengths)


@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru_reset_before"])
def test_weights_too_large_for_the_cache(cell):
    check(cell, make(cell, 5, 470 if cell == "tanh" else 270, dtype=np.float64), 3, 3, [3, 1, 2])


@every_cell
@pytest.mark.parametrize(
    ("steps", "batch", "hidden", "options"),
    [
        (121, 1, 150, {}),
        (25, 3, 200, {"bidirectional": True}),
        (12, 70, 40, {}),
        (9, 1, 260, {}),
        (20, 21, 140, {}),
        (150, 2, 30, {"num_layers": 3}),
        (90, 32, 40, {}),  # Many chunks in one job, and more tasks than three workers.
        (5, 70, 100, {}),  # Each task has several groups.
    ],
)
def test_same_bits_at_any_thread_count(cell, steps, batch, hidden, options):
    layer = make(cell, 19, hidden, **options)
    given_arrays = arguments(layer, steps, batch)
    lengths = steps - np.arange(batch) % 5
    with threads(1):
        expected = results(layer, *given_arrays, lengths, 7)
    for count in (2, 3, 7, 20):
        with threads(count):
            for name, result in results(layer, *given_arrays, lengths, 7).items():
                np.testing.assert_array_equal(result, expected[name], name)


@every_cell
@every_dtype
def test_huge_inputs_saturate_the_gates(cell, dtype):
    layer = make(cell, 1, 19, dtype=dtype)
    x, h, c, *gradients = arguments(layer, 6, 3)
    x = np.sign(x) * 1e4
    found = results(layer, x, h, c, *gradients)
    assert all(np.isfinite(array).all() for array in found.values())
    assert_close(found["y"], unroll(cell, layer.state_dict(), x, h, c, [6] * 3)[0][0])


@every_cell
def test_a_nan_stays_in_its_sequence_and_is_not_clamped_away(cell):
    layer = make(cell, 4, 21)
    x, *others = arguments(layer, 5, 7)
    clean = results(layer, x, *others)
    x[2, 3, 1] = np.nan
    found = results(layer, x, *others)
    assert np.isnan(found["y"][2:, 3]).all()
    np.testing.assert_array_equal(found["y"][:2], clean["y"][:2])
    for name in ("y", "h", "dx", "dh"):
        np.testing.assert_array_equal(np.delete(found[name], 3, 1), np.delete(clean[name], 3, 1))


@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
def test_tiny_signals_keep_their_relative_accuracy(cell):
    layer = make(cell, 4, 9, bias=False)
    x, h, c, *_ = (array * np.float32(1e-12) for array in arguments(layer, 5, 2))
    y = layer(x, (h, c) if cell == "lstm" else h)[0]
    assert_close(y, unroll(cell, layer.state_dict(), x, h, c, [5, 5])[0][0])
