"""What pandas users pass: series for mappings, declared categories and files read by default."""

import io
import warnings

import networkx as nx
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from cfund.bayes import Belief, Dirichlet, Network, Variable, conditional


def test_a_series_stands_for_a_mapping(asia):
    labels = pd.Series([0, 0, 0, 1, 2, 2])
    belief = Belief.from_weights(labels.value_counts())
    assert belief == pytest.approx({0: 1 / 2, 1: 1 / 6, 2: 1 / 3})
    assert belief.update(pd.Series({2: 1, 1: 1, 0: 0}))[2] == pytest.approx(2 / 3)
    prior = Dirichlet({0: 1, 1: 1, 2: 1, 3: 1})
    assert prior.update(labels.value_counts()).alpha == {0: 4, 1: 2, 2: 3, 3: 1}
    assert prior.update(labels).alpha == {0: 4, 1: 2, 2: 3, 3: 1}
    row = pd.DataFrame({"asia": ["yes"], "dysp": ["yes"]}).iloc[0]
    assert asia.query("tub", row)["yes"] == pytest.approx(0.08775097)
    assert conditional({"a": [1, 2], "b": [3, 4]}, "a", pd.Series({"b": 4}))[2] == 1
    with pytest.raises(ValueError, match="index has repeats"):
        Belief(pd.Series([0.5, 0.5], ["a", "a"]))


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame({"size": pd.Categorical(["large"], ["small", "large"])}),
        pl.DataFrame({"size": ["large"]}, {"size": pl.Enum(["small", "large"])}),
    ],
)
def test_declared_categories_are_states_before_they_occur(frame):
    net = Network.fit(frame, {"size": []})
    assert net.states("size") == ("small", "large")
    assert_allclose(net.update({"size": ["small"]}).table("size"), [0.5, 0.5])


def test_a_digraph_is_a_structure():
    graph = nx.DiGraph([("a", "b")])
    graph.add_node("c")
    net = Network.fit({"a": [0], "b": [1], "c": [2]}, graph)
    assert (net.variables, net.edges) == (("a", "b", "c"), [("a", "b")])


def test_a_state_that_read_csv_took_for_missing_is_reported():
    net = Network(
        [
            Variable("claim", ["yes", "no"], [0.5, 0.5]),
            Variable("damage", ["None", "Mild"], [[0.1, 0.9], [0.9, 0.1]], ["claim"]),
        ]
    )
    text = "id,damage\n7,None\n8,Mild\n9,\n"
    with pytest.warns(UserWarning, match="never the state 'None'.*keep_default_na") as caught:
        net.predict_proba(pd.read_csv(io.StringIO(text)), "claim")
    assert caught[0].filename == __file__
    kept = pd.read_csv(io.StringIO(text), keep_default_na=False, na_values=[""])
    with warnings.catch_warnings(action="error"):
        for frame in (kept, pl.read_csv(text.encode())):
            assert_allclose(net.predict_proba(frame, "claim")[:, 0], [0.1, 0.9, 0.5])
