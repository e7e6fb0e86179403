import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

from cfund import causal

COUNTS = {
    "drug": ["new"] * 4 + ["old"] * 4,
    "stage": ["early", "early", "late", "late"] * 2,
    "cured": [1, 0] * 4,
    "n": [18, 2, 40, 40, 64, 16, 8, 12],
}
ROWS = {name: np.repeat(column, COUNTS["n"]) for name, column in COUNTS.items()}


def adjust(table=ROWS, **options):
    return causal.adjust(table, "drug", "cured", **({"confounders": ["stage"]} | options))


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_simpsons_reversal_from_rows_and_counts(frame):
    result = adjust(frame(COUNTS), weights="n")
    assert result.crude == pytest.approx({"new": 0.58, "old": 0.72})
    assert result.adjusted == pytest.approx({"new": 0.7, "old": 0.6})
    assert result.strata["late"] == pytest.approx({"new": 0.5, "old": 0.4})
    assert result.shares == {"early": 0.5, "late": 0.5}
    assert result.reversal is True
    assert "new is below old in the crude means, but above it once adjusted, and in 2 of 2" in str(
        result
    )
    assert repr(adjust(frame(ROWS))) == repr(result)
    assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


def test_no_reversal_without_confounding():
    result = adjust(confounders=[])
    assert result.reversal is False
    for drug in ("new", "old"):
        assert result.adjusted[drug].interval == pytest.approx(result.crude[drug].interval)


def test_many_levels_and_confounders_against_pandas():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.integers(3, size=3000) for name in ("t", "a", "b")})
    frame["y"] = frame.t * frame.a + frame.b + rng.normal(size=3000)
    result = causal.adjust(frame, "t", "y", ["a", "b"])
    means = frame.groupby(["a", "b", "t"]).y.mean().unstack()
    expected = means.mul(frame.groupby(["a", "b"]).size() / 3000, axis=0).sum()
    assert result.adjusted == pytest.approx(expected.to_dict())
    cell = frame.query("a == 2 and b == 0 and t == 1").y
    assert result.strata[2, 0][1].interval == pytest.approx(
        tuple(stats.ttest_1samp(cell, 0).confidence_interval())
    )

    # With saturated models, standardisation is the same estimator.
    pair = frame[frame.t < 2]
    options = {"categorical": ["a", "b"], "interactions": [("a", "b")], "method": "regression"}
    modelled = causal.effect(pair, "t", "y", ["a", "b"], **options)
    difference = causal.adjust(pair, "t", "y", ["a", "b"]).difference(1, 0)
    assert difference == pytest.approx(modelled.estimate)
    assert difference.stderr == pytest.approx(modelled.stderr, rel=0.01)


def test_rates_get_wilson_intervals_even_at_the_edge():
    wilson = stats.binomtest(18, 20).proportion_ci(0.9, method="wilson")
    assert adjust(level=0.9).strata["early"]["new"].interval == pytest.approx(tuple(wilson))
    perfect = adjust(COUNTS | {"n": [18, 0, 40, 0, 64, 0, 8, 0]}, weights="n")
    assert 0.8 < perfect.adjusted["new"].interval[0] < 0.99
    low, high = perfect.difference("new", "old").interval
    assert low < 0 < high


def test_fractional_weights_give_means_but_no_intervals():
    result = adjust(COUNTS, weights=np.array(COUNTS["n"]) / 200)
    assert result.adjusted["new"] == pytest.approx(0.7)
    assert np.isnan(
        [*result.adjusted["new"].interval, result.difference("new", "old").stderr]
    ).all()
    assert "not whole counts" in repr(result)


def test_a_stratum_with_treated_rows_only():
    message = r"stratum stage='late' \(80 of 180 rows, 44.4%\) has no row with drug='old'"
    with pytest.raises(causal.PositivityError, match=message):
        adjust(COUNTS | {"n": [18, 2, 40, 40, 64, 16, 0, 0]}, weights="n")
    with pytest.raises(causal.PositivityError, match=r"200 strata with 100.0%.*causal\.effect"):
        adjust(ROWS | {"stage": np.linspace(0, 1, 200)})


def test_missing_cells_are_dropped_only_on_request():
    table = COUNTS | {"cured": [1, None, 1, 0, 1, 0, 1, 0]}
    with pytest.raises(ValueError, match="column 'cured' has 1 missing value"):
        adjust(table, weights="n")
    result = adjust(table, weights="n", missing="drop")
    assert result.dropped == {"new": 2, "old": 0}
    assert result.strata["early"]["new"] == 1


@pytest.mark.parametrize(("no", "yes"), [("no", "yes"), ("N", "Y "), ("FALSE", "TRUE"), ("0", "1")])
def test_an_outcome_of_no_and_yes_counts_the_yeses(no, yes):
    table = ROWS | {"cured": np.where(ROWS["cured"], yes, no)}
    assert adjust(table).adjusted["new"] == pytest.approx(0.7)
    assert f"Rate of cured={yes!r}" in repr(adjust(table))
    assert adjust(table, positive=no).adjusted["new"] == pytest.approx(0.3)
    with pytest.raises(ValueError, match="positive must be a value of column 'cured'"):
        adjust(table, positive="cured")


def test_any_other_text_outcome_gets_the_rate_of_every_label():
    labels = np.where(ROWS["cured"], "well", np.resize(["ill", "dead"], len(ROWS["cured"])))
    result, numeric = adjust(ROWS | {"cured": labels}), adjust()
    assert list(result.adjusted["new"]) == ["dead", "ill", "well"]
    assert sum(result.adjusted["new"].values()) == pytest.approx(1)
    assert result.adjusted["new"]["well"] == pytest.approx(0.7)
    assert result.crude["new"]["well"].interval == numeric.crude["new"].interval
    assert result.strata["early"]["new"]["well"] == numeric.strata["early"]["new"]
    assert result.difference(*result.crude)["well"] == numeric.difference(*numeric.crude)
    assert (result.shares, result.reversal) == (numeric.shares, numeric.reversal)
    assert repr(result).count("Rate of cured=") == 3


def test_numbers_read_as_text_are_no_outcome():
    with pytest.raises(TypeError, match=r"'cured' holds labels.*convert it to numbers"):
        adjust(ROWS | {"cured": np.arange(len(ROWS["cured"])).astype(str)})


def test_the_graph_decides_whether_to_adjust():
    confounded = adjust(confounders=None, graph="stage -> {drug -> cured}")
    mediated = adjust(confounders=None, graph="drug -> {stage -> cured}")
    assert (confounded.confounders, mediated.confounders) == (("stage",), ())
    assert mediated.adjusted == pytest.approx(mediated.crude)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounders": ["age"]}, "confounders names 'age', but table has no such column"),
        ({"confounders": ["drug"]}, "must leave out"),
        ({"confounders": None}, "pass confounders= or graph="),
        ({"weights": -ROWS["n"]}, "at least 0"),
        ({"weights": 0 * ROWS["n"]}, "no rows"),
        ({"weights": ROWS["drug"] == "new"}, "every row has drug='new'"),
        ({"level": 95}, "level must be between 0 and 1"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        adjust(**options)


def test_ratios_and_the_exported_table():
    result = adjust()
    new, old = result.adjusted["new"], result.adjusted["old"]
    assert result.risk_ratio("new", "old") == pytest.approx(new / old)
    assert result.odds_ratio("new", "old") == pytest.approx(new / (1 - new) * (1 - old) / old)
    table = result.to_dict()
    assert table["stratum"][::2] == ["crude", "stage='early'", "stage='late'", "adjusted"]
    assert [column[-1] for column in table.values()] == [
        "adjusted",
        "old",
        old,
        old.stderr,
        *old.interval,
    ]
