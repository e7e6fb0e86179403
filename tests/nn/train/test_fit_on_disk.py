"""Arrays of h5py and Zarr give what arrays in memory give, and are never read whole."""

import tracemalloc
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cfund import nn
from tests.nn.train.support import assert_same_state, classes, fit, mlp, tagger


@pytest.fixture(params=["h5py", "h5py in chunks", "zarr"])
def stored(request, tmp_path):
    """A function that puts an array on disk, in chunks of so many rows."""
    library = pytest.importorskip(request.param.split()[0])
    names = map(str, range(99))
    if request.param == "zarr":
        yield lambda a, rows: library.create_array(
            str(tmp_path / next(names)), data=a, chunks=(rows, *a.shape[1:])
        )
        return
    with library.File(tmp_path / "data.h5", "w") as file:
        yield lambda a, rows: file.create_dataset(
            next(names), data=a, chunks=None if request.param == "h5py" else (rows, *a.shape[1:])
        )


@pytest.mark.parametrize("rows", [16, 150])
def test_training_has_the_bits_that_it_has_in_memory(stored, rows):
    x, y = classes(203)
    results = []
    for data in [(x, y), (stored(x, rows), stored(y, rows))]:
        model = mlp()
        options = {"loss": nn.cross_entropy, "batch_size": 8}
        history = fit(model, *data, epochs=2, rng=0, validation=data, **options)
        results.append((model, history, nn.evaluate(model, *data, **options)))
    assert_same_state(results[0][0], results[1][0])
    assert results[0][1:] == results[1][1:]
    out = stored(np.zeros((203, 3)), rows)
    assert nn.predict(model, data[0], out=out, batch_size=7) is out
    assert_array_equal(out[:], nn.predict(model, x, batch_size=7))


def test_windows_of_padded_sequences(stored):
    (x, y), lengths = classes(6, 7), np.array([7, 2, 1, 5, 3, 4])
    train = partial(fit, loss=partial(nn.cross_entropy, axis=-1), truncate=3, batch_size=4, rng=0)
    model, expected = tagger(), tagger()
    train(model, stored(x, 2), stored(y, 2), lengths=stored(lengths, 2))
    train(expected, x, y, lengths=lengths)
    assert_same_state(model, expected)


def test_most_of_the_array_stays_on_disk(stored):
    x, y = np.ones((2000, 1000)), np.zeros(2000, int)
    on_disk, model = stored(x, 100), nn.Linear(1000, 2, rng=0)
    fit(model, x[:2], y[:2], loss=nn.cross_entropy)  # Imports what it needs.
    tracemalloc.start()
    fit(model, on_disk, y, loss=nn.cross_entropy, batch_size=50)
    nn.predict(model, on_disk, batch_size=50)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 3
