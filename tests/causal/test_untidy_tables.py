"""Tables and graphs as people save and type them give the clean answer, or name the cause."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

from cfund import bayes, causal

RNG = np.random.default_rng(0)
Z = RNG.integers(2, size=400)
T = RNG.random(400) < special.expit(Z - 0.5)
Y = RNG.random(400) < special.expit(Z + T - 1)
CLEAN = {"z": Z, "t": T, "y": Y}


def by_effect(table, confounders="z", **options):
    return causal.effect(table, "t", "y", confounders, **options).estimate


def by_adjust(table, confounders="z", **options):
    result = causal.adjust(table, "t", "y", confounders, **options)
    return float(result.difference(*sorted(result.adjusted, key=lambda x: str(x).lower())[::-1]))


either = pytest.mark.parametrize("estimate", [by_effect, by_adjust])


@either
def test_weights_whose_index_is_in_another_order_are_refused(estimate):
    table = pd.DataFrame(CLEAN)
    weights = 1 + 3 * (table.y & table.t)
    assert estimate(table, weights=weights) == estimate(table, weights=weights.to_numpy())
    with pytest.raises(ValueError, match="index of table in another order"):
        estimate(table.sort_values("y"), weights=weights)


@either
def test_a_dict_of_series_must_have_one_index(estimate):
    table = pd.DataFrame(CLEAN)
    columns = dict(table)
    assert estimate(columns) == estimate(columns | {"y": table.y.to_numpy()}) == estimate(table)
    for y in (table.y.sort_values(), table.y.set_axis(table.index + 1)):
        with pytest.raises(ValueError, match=r"column 'y' .*different indexes"):
            estimate(columns | {"y": y})
    with pytest.raises(ValueError, match="index of table in another order"):
        estimate(columns, weights=(1 + table.y).sort_values())


def test_advice_on_missing_outcomes_suits_them():
    x = np.linspace(0, 1, 400)
    table = CLEAN | {"x": x, "y": np.where(x < 0.8, Y, np.nan)}
    with pytest.raises(ValueError, match="missing='weight' allows"):
        by_effect(table, "x")
    with pytest.raises(causal.PositivityError, match="chance of having an outcome") as error:
        by_effect(table, "x", missing="weight")
    assert "trim" not in str(error.value)


@either
@pytest.mark.parametrize("column", ["z", "t", "y"])
def test_spellings_of_yes_and_no_are_one(estimate, column):
    spelt = np.where(
        CLEAN[column], *(RNG.choice([w, w.title(), f"{w} "], 400) for w in ("yes", "no"))
    )
    assert estimate(CLEAN | {column: spelt}) == pytest.approx(estimate(CLEAN))


@either
@pytest.mark.parametrize(("column", "options"), [("t", {}), ("y", {}), ("y", {"positive": "yes"})])
@pytest.mark.parametrize("other", [("Y", "N"), ("1", "0"), ("true", "no")])
def test_two_words_for_one_answer_are_refused(estimate, column, options, other):
    spelt = np.where(
        CLEAN[column], *(RNG.choice(w, 400) for w in zip(other, ("yes", "no"), strict=True))
    )
    with pytest.raises(ValueError, match="one answer written in several ways"):
        estimate(CLEAN | {column: spelt}, **options)


@either
def test_the_advice_on_capitals_can_be_followed(estimate):
    t = np.where(T, "drug", RNG.choice(["Control", "control"], 400))
    with pytest.raises(ValueError, match="list them as the column's categories"):
        estimate(CLEAN | {"t": t})
    declared = pd.DataFrame(CLEAN | {"t": pd.Categorical(t)})
    assert len(causal.effect(declared, "t", "y", "z", control="control").arms) == 3


@either
def test_a_bayesian_network_serves_as_the_graph(estimate):
    network = bayes.Network.fit(CLEAN, {"z": [], "t": ["z"], "y": ["z", "t"]})
    assert estimate(CLEAN, None, graph=network) == estimate(CLEAN)


@either
@pytest.mark.parametrize("column", ["z", "t", "y"])
def test_the_text_na_is_missing(estimate, column):
    frame = pd.DataFrame(CLEAN | {column: np.where(CLEAN[column], "yes", "no")})
    frame.loc[:19, column] = "NA"
    table = pl.read_csv(io.StringIO(frame.to_csv(index=False)))
    with pytest.raises(ValueError, match=f"'{column}' has 20 missing"):
        estimate(table)
    assert estimate(table, missing="drop") == pytest.approx(estimate(pd.DataFrame(CLEAN)[20:]))


@either
def test_na_beside_other_labels_of_an_outcome_is_refused(estimate):
    y = np.where(np.arange(400) < 9, "NA", np.where(Y, "cured", "ill"))
    with pytest.raises(ValueError, match="may be a label or a missing value"):
        estimate(CLEAN | {"y": y}, positive="cured")


@either
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (RNG.normal(size=400).round(2).astype(str), "numbers stored as text"),
        (np.datetime64("2020-01-01") + RNG.integers(900, size=400), "dates or times"),
        ((np.datetime64("2020-01-01") + np.arange(400)).astype(str), "dates stored as text"),
    ],
)
def test_measurements_that_are_not_numbers_are_named(estimate, values, message):
    with pytest.raises(ValueError, match=f"'z' holds {message}") as caught:
        estimate(CLEAN | {"z": values})
    assert not isinstance(caught.value, causal.PositivityError)


@either
def test_a_repeated_column_matters_only_if_it_is_used(estimate):
    frame = pd.DataFrame(CLEAN | {"a": Z, "b": Z}).set_axis(["z", "t", "y", "a", "a"], axis=1)
    assert estimate(frame) == estimate(CLEAN)
    with pytest.raises(ValueError, match="several columns named 'a'"):
        estimate(frame, "a")


@either
@pytest.mark.parametrize("confounders", [None, []])
def test_a_node_with_no_column_is_refused_until_it_is_called_unmeasured(estimate, confounders):
    graph = "z -> t; Z -> y; t -> y"
    with pytest.raises(ValueError, match="graph's 'Z'; 'Z' resembles the column 'z'"):
        estimate(CLEAN, confounders, graph=graph)
    crude = estimate(CLEAN, [])
    assert estimate(CLEAN, confounders, graph=graph, unmeasured="Z") == crude
    assert estimate(CLEAN, confounders, graph=f"{graph}; Z [latent]") == crude
