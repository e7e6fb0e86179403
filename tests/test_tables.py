from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cfund._tables import Column, Table

FRAMES = [dict, pd.DataFrame, pl.DataFrame, pa.table, lambda d: pd.DataFrame(d).convert_dtypes()]
CELLS = {
    "text": ["b", None, "NA", "b"],
    "whole": [3, None, -1, 3],
    "real": [2.5, None, 0.5, 2.5],
    "flag": [True, None, False, True],
}


def decoded(column):
    codes, labels = column.categories()
    return [None if code < 0 else labels[code] for code in codes]


@pytest.mark.parametrize("frame", FRAMES)
def test_every_library_gives_the_same_columns(frame):
    table = Table(frame(CELLS))
    assert len(table) == 4
    assert [name for name in table.names if table[name].is_numeric] == ["whole", "real"]
    for name, cells in CELLS.items():
        assert decoded(table[name]) == cells
        assert table[name].categories().codes.tolist() == [1, -1, 0, 1]
        assert table[name].missing().tolist() == [False, True, False, False]
        if name != "text":
            np.testing.assert_array_equal(table[name].numbers(), np.array(cells, float))
    with pytest.raises(TypeError, match="column 'text' must hold numbers"):
        table["text"].numbers()
    with pytest.raises(ValueError, match=r"no column 'age'.*'text'"):
        table["age"]
    assert Table(frame({"empty": [None, None]}))["empty"].categories().codes.tolist() == [-1, -1]


@pytest.mark.parametrize(
    "values",
    [
        np.array([-128, 127, 0], np.int8),
        np.array([2**64 - 1, 2**64 - 3], np.uint64),
        np.array([1000, 1001, 1127], ">i4"),
        np.array([-(2**63), 2**63 - 1]),
        np.array([True, True]),
        np.array([1.0, 0.0, 1.0], np.float32),
        np.r_[np.zeros(5001), 0.5, np.ones(5000)],
        np.r_[np.zeros(5000, int), 1, np.full(5000, 2)],
        np.array(["a"] * 5001 + ["rare"] + ["z"] * 5000),
        np.array(["b", "a"], "T"),
        np.random.default_rng(0).random(3000),
    ],
)
def test_codes_are_those_of_numpy_unique(values):
    codes, labels = Column(values, "x").categories()
    expected, inverse = np.unique(values, return_inverse=True)
    assert list(labels) == expected.tolist()
    np.testing.assert_array_equal(codes, inverse)


@pytest.mark.parametrize(
    "series",
    [
        pd.Series(pd.Categorical(["high", None, "low"], ["low", "unused", "high"])),
        pl.Series(["high", None, "low"], dtype=pl.Enum(["low", "unused", "high"])),
    ],
)
def test_a_declared_order_is_kept(series):
    assert Column(series, "x").categories().labels == ("low", "high")
    assert decoded(Column(series, "x")) == ["high", None, "low"]


def test_other_kinds_of_cell():
    cells = ["b", None, "a"]
    assert decoded(Column(pl.Series(cells, dtype=pl.Categorical), "x")) == cells
    assert decoded(Column(pa.chunked_array([cells]).dictionary_encode(), "x")) == cells
    assert decoded(Column(["a", np.nan, 1, pd.NA, pd.NaT], "x")) == ["a", None, 1, None, None]
    assert Column([Decimal("1.5"), 2], "x").numbers().tolist() == [1.5, 2]
    for dtype in (pl.Decimal(9), pl.Int128):
        assert decoded(Column(pl.Series([1, None, 0]).cast(dtype), "x")) == [1, None, 0]
    assert not Column(pd.Series([1, 2], dtype="category"), "x").is_numeric


def test_bad_tables_are_refused():
    with pytest.raises(ValueError, match="one length"):
        Table({"a": [1], "b": [1, 2]})
    with pytest.raises(TypeError, match="got ndarray"):
        Table(np.zeros((2, 2)))
    with pytest.raises(ValueError, match="one-dimensional"):
        Table({"a": "text"})
    with pytest.raises(ValueError, match=r"-1\.0 in row 1"):
        Table({"w": [1, -1]}).weights("w")
    with pytest.raises(TypeError, match="to_dict"):
        Table(pd.DataFrame(CELLS).to_dict())
    with pytest.raises(ValueError, match="too large"):
        Column([10**400], "x").numbers()
    with pytest.raises(TypeError, match="one label in each cell"):
        Column([[1], [2]], "x").categories()


@pytest.mark.parametrize("column", [list, pl.Series, lambda x: pl.Series(x).cast(pl.Categorical)])
@pytest.mark.parametrize("rare", ["b", "rare", None])
def test_a_label_that_a_sample_misses_is_found(column, rare):
    cells = ["b"] * 5001 + [rare] + ["a"] * 5000
    assert decoded(Column(column(cells), "x")) == cells


@pytest.mark.parametrize("last", [255, 256, -1, 0.5, "a", None])
def test_lists_that_start_as_bytes(last):
    for cells in ([3, 0, last], [*range(256), last]):
        assert decoded(Column(cells, "x")) == cells


def test_a_repeated_name_matters_only_when_it_is_used():
    frame = pd.DataFrame([[1, 2, 3]], columns=["a", "b", "a"])
    for table in map(Table, (frame, pa.table([[1], [2], [3]], names=["a", "b", "a"]))):
        assert table["b"].numbers().tolist() == [2]
        with pytest.raises(ValueError, match="several columns named 'a'"):
            table["a"]
