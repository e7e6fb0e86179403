import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from cfund.bayes import ImpossibleEvidenceError, Network, Variable
from cfund.bayes._inference import rows as _rows

CHAIN = Network(
    [
        Variable("A", [0, 1], [0.3, 0.7]),
        Variable("B", [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["A"]),
        Variable("C", [0, 1], [[0.6, 0.4], [0.1, 0.9]], ["B"]),
    ]
)


def observations(table, row):
    return {name: cells[row] for name, cells in table.items() if cells[row] is not None}


@pytest.mark.parametrize("sharpness", [1, 100])
@pytest.mark.parametrize("missing", [0, 0.1, 0.6])
def test_rows_equal_enumeration(random_network, log_enumeration, monkeypatch, missing, sharpness):
    # Small networks then enumerate variables too, and split a row's cases between blocks.
    monkeypatch.setattr(_rows, "_VARIABLE_COST", 0)
    monkeypatch.setattr(_rows, "_BLOCK_ROWS", (5, 5))
    for seed in range(15):
        rng = np.random.default_rng(seed)
        net = random_network(rng, sharpness=sharpness)
        target, *observed = net.variables[: rng.integers(2, 8)]
        table = {
            name: [
                None if rng.random() < missing else str(x) for x in rng.choice(net.states(name), 12)
            ]
            for name in observed
        }
        found = net.predict_proba(table, target, impossible="nan")
        for row in range(12):
            logs = log_enumeration(net, observations(table, row))
            if logs.max() == -np.inf:
                assert np.isnan(found[row]).all()
            else:
                assert_allclose(found[row], softmax(logs).reshape(len(logs), -1).sum(1), atol=1e-12)


def test_a_dense_network_with_missing_cells_equals_single_queries(random_network):
    rng = np.random.default_rng(1)
    net = random_network(rng, 70)
    table = {
        name: np.where(rng.random(300) < 0.1, None, column)
        for name, column in net.sample(300, rng=rng).items()
    }
    del table["v3"]
    found = net.predict_proba(table, "v3")
    for row in range(0, 300, 10):
        assert_allclose(found[row], list(net.query("v3", observations(table, row)).values()))


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_a_missing_cell_is_summed_out(frame):
    found = CHAIN.predict_proba(frame({"A": [1, None, 0], "B": [None, None, 1]}), "C")
    assert_allclose(found, [[0.2, 0.8], [0.305, 0.695], [0.1, 0.9]])


def test_columns_that_are_not_evidence():
    table = {"A": [1], "C": [0], "id": [7], "tags": [["x"]], 3: [None]}
    assert_allclose(CHAIN.predict_proba(table, "C"), [[0.2, 0.8]])
    for name, cells in {"b ": [7], "second": [1]}.items():
        with pytest.raises(ValueError, match=f"'{name}' is not a variable.* meant for 'B'"):
            CHAIN.predict_proba(table | {name: cells}, "C")
        assert_allclose(
            CHAIN.predict_proba(table | {name: cells}, "C", ignore=[name]), [[0.2, 0.8]]
        )
    with pytest.raises(ValueError, match="no column of table is a variable"):
        CHAIN.predict_proba({"id": [7]}, "C")
    assert_allclose(CHAIN.predict_proba({"B": [None] * 2}, "C"), [[0.305, 0.695]] * 2)
    assert CHAIN.predict_proba({"A": []}, "C").shape == (0, 2)
    with pytest.raises(ValueError, match="'A' has no label 2; its labels are 0, 1"):
        CHAIN.predict_proba({"A": [2]}, "C")


def test_an_impossible_row_is_named_even_if_it_does_not_bear_on_the_target(asia):
    table = {"either": ["no", "yes"], "lung": ["no", "no"], "tub": ["no", "no"]}
    with pytest.raises(ImpossibleEvidenceError, match="impossible in 1 of 2 rows: 1 "):
        asia.predict_proba(table, "asia")


def test_memory_stays_bounded_over_many_rows():
    rng, n = np.random.default_rng(0), 20_000
    hidden = Variable("h", range(500), np.full(500, 1 / 500))
    children = [Variable(name, [0, 1], rng.dirichlet([1, 1], 500), ["h"]) for name in "abc"]
    net = Network([hidden, *children])
    net.max_memory = 4 << 20
    table = {"a": rng.integers(2, size=n), "b": rng.integers(2, size=n)}
    tracemalloc.start()
    try:
        found = net.predict_proba(table, "c")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 6 << 20  # One factor for all the rows would take 80 MB.
    assert_allclose(found[-1], list(net.query("c", observations(table, -1)).values()))
