import io

import numpy as np
import pandas as pd
import polars as pl
import pytest

from cfund._labels import find, indicator, own_labels, recode, refuse_measurements, the_yes
from cfund._tables import Column


def decoded(cells):
    codes, labels = own_labels(Column(cells, "x"))
    return [None if code < 0 else labels[code] for code in codes]


@pytest.mark.parametrize(
    ("label", "labels", "index"),
    [
        ("Ill ", ("well", "ill"), 1),
        (1, ("2.0", "1.0"), 1),
        ("1.0", (0, 1), 1),
        (np.True_, ("FALSE", "TRUE"), 1),
        ("aa ", ("Aa", "aa"), 1),
        ("AA", ("Aa", "aa"), None),
        (0, ("a", "b"), None),
        (None, ("None",), None),
        (pd.NA, ("NA",), None),
        ([1], (1,), None),
        ("9007199254740993", ("9007199254740992",), None),
    ],
)
def test_a_label_finds_its_equal_or_its_only_other_spelling(label, labels, index):
    assert find(label, labels) == index


def test_a_column_gets_one_label_for_each_thing():
    assert decoded(["ill", "ill ", " ", "", "well"]) == ["ill", "ill", None, None, "well"]
    assert decoded(["Yes", "yes", "no", "NA"]) == ["Yes", "Yes", "no", None]
    assert decoded(["1", "1.0", "0", "NA"]) == ["1", "1", "0", None]
    for cells in (["EU", "NA", "None"], ["1.1", "1.10", "2"]):
        assert decoded(cells) == cells
    with pytest.raises(ValueError, match="'Aa', 'aa', which differ only"):
        decoded(["Aa", "aa"])
    assert decoded(pd.Series(["Aa", "aa"], dtype="category")) == ["Aa", "aa"]


def test_a_gap_is_never_a_no():
    column = Column(pl.Series(["Yes", "yes ", "no", "NA", "", None]), "x")
    np.testing.assert_array_equal(indicator(column, "yes"), [1, 1, 0, *[np.nan] * 3])
    assert the_yes(own_labels(column).labels) == "Yes"
    assert indicator(Column(["Severe", "None"], "x"), "severe").tolist() == [1, 0]
    with pytest.raises(ValueError, match="'NA', which may be a label or a missing value"):
        indicator(Column(["ill", "well", "NA"], "x"), "ill")
    with pytest.raises(ValueError, match="positive must be a value"):
        indicator(column, "maybe")


def test_a_known_label_that_pandas_read_as_missing_is_refused():
    text, labels = "x\nNone\nMild\n", ("None", "Mild")
    lost = pd.read_csv(io.StringIO(text)).x
    for cells in (lost, lost.tolist(), lost.to_numpy(), lost[:1].astype(float)):
        with pytest.raises(ValueError, match="keep_default_na"):
            recode(Column(cells, "x"), labels, "x")
    for cells in ([None, "mild"], ["NA", "Mild"], lost.astype(pd.CategoricalDtype(labels))):
        assert recode(Column(cells, "x"), labels, "x").tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ([f"{x / 7:.2f}" for x in range(40)] + ["unknown"], "numbers stored as text"),
        ([f"${x},000" for x in range(40)], "numbers stored as text"),
        ([f"2020-01-{day:02}" for day in range(1, 32)], "dates stored as text"),
        (pd.Series(pd.date_range("2020", periods=40)), "dates or times"),
    ],
)
def test_measurements_are_not_labels(cells, kind):
    column = Column(cells, "x")
    with pytest.raises(ValueError, match=f"{kind}.*convert it"):
        refuse_measurements(column, column.categories().labels, "convert it")
    refuse_measurements(column, column.categories().labels[:5], "")
