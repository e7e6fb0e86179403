"""What pandas users pass: series for mappings, declared categories and files read by default."""

import io

import networkx as nx
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

from cfund import bayes
from cfund.bayes import Belief, Dirichlet, HiddenMarkov, Network, Variable, conditional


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


def test_a_state_that_read_csv_took_for_missing_is_refused():
    net = Network(
        [
            Variable("claim", ["yes", "no"], [0.5, 0.5]),
            Variable("damage", ["None", "Mild"], [[0.1, 0.9], [0.9, 0.1]], ["claim"]),
        ]
    )
    text = "id,damage\n7,None\n8,Mild\n9,\n"
    lost = pd.read_csv(io.StringIO(text)).assign(claim="yes")
    states = {name: net.states(name) for name in net.variables}
    for call in (
        lambda: net.predict_proba(lost, "claim"),
        lambda: net.log_likelihood(lost.to_dict("list")),
        lambda: net.update(lost, prior_rows=1, missing="drop"),
        lambda: Network.fit(lost, net),
        lambda: Network.fit(lost, net, states=states, missing="em"),
        lambda: Network.learn(lost[list(states)], states, missing="drop"),
        lambda: Dirichlet({"None": 1, "Mild": 1}).update(lost.damage),
        lambda: HiddenMarkov([1], [[1]], [{"None": 0.5, "Mild": 0.5}]).filter(lost.damage),
        lambda: conditional(lost, "damage"),
    ):
        with pytest.raises(ValueError, match="keep_default_na"):
            call()
    kept = pd.read_csv(io.StringIO(text), keep_default_na=False)
    for frame in (kept, pl.read_csv(text.encode())):
        assert_allclose(net.predict_proba(frame, "claim")[:, 0], [0.1, 0.9, 0.5])


def test_a_series_of_counts_is_not_read_as_labels():
    frame = pd.DataFrame({"stars": [3, 3, 3, 2, 1], "n": [9, 1, 1, 2, 1]})
    prior = Dirichlet({1: 1, 2: 1, 3: 1})
    for observed in (frame.groupby("stars").size(), frame.stars, frame.stars.sort_values()):
        assert prior.update(observed).alpha == {1: 2, 2: 2, 3: 4}
    assert prior.update(frame.groupby("stars").n.sum()).alpha == {1: 2, 2: 3, 3: 12}
    with pytest.raises(ValueError, match="could be labels or counts"):
        prior.update(frame.groupby("stars").n.count())
    with pytest.raises(ValueError, match="shares, not counts"):
        prior.update(frame.stars.value_counts(normalize=True))


def test_a_labelled_table_is_read_by_its_labels():
    root = pd.Series({"no": 0.9, "yes": 0.1})
    child = pd.DataFrame([[0.8, 0.2], [0.3, 0.7]], ["no", "yes"], ["no", "yes"])
    states = ["yes", "no"]
    net = Network([Variable("a", states, root), Variable("b", states, child, ["a"])])
    assert_allclose(net.table("a"), [0.1, 0.9])
    assert_allclose(net.table("b"), [[0.7, 0.3], [0.2, 0.8]])
    assert_allclose(HiddenMarkov({"yes": 1, "no": 0}, child).transition, net.table("b"))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_results_export_as_columns(asia, frame):
    def row(result, index):
        columns = result.to_dict()
        assert frame(columns).shape[1] == len(columns)
        return {name: column[index] for name, column in columns.items()}

    assert row(asia.query("smoke"), 1) == {"hypothesis": "no", "probability": 0.5}
    assert row(asia.marginals(), 4) == {
        "variable": "smoke",
        "state": "yes",
        "probability": pytest.approx(0.5),
    }
    assert list(row(asia, -3).values()) == ["dysp", "bronc=no, either=yes", "no", 1 - 0.7]
    assert row(bayes.Beta(), 0) == pytest.approx({"mean": 0.5, "low": 0.025, "high": 0.975})
    assert row(Dirichlet({"a": 1, "b": 1}), 1)["high"] == pytest.approx(0.975)
    matrix = bayes.ConfusionMatrix(tp=9, fp=0, fn=1, tn=0)
    assert list(row(matrix, 1).values()) == ["recall", 0.9, *matrix.interval("recall")]
    classes = bayes.ConfusionMatrix.from_labels([1, 2, 3], [1, 2, 2])
    assert list(row(classes, 1).values())[:3] == [1, "recall", 1]
    assert row(bayes.threshold_for_recall([True, False], [2, 1], 1), 0)["value"] == 2
    assert row(bayes.shift_prevalence([0.5], 0.5, 0.25), 0) == {"probability": 0.25}
    chain = HiddenMarkov({"a": 1}, [[1]], {"a": {"x": 1}})
    assert row(chain, 2) == {"part": "emission", "state": "a", "outcome": "x", "value": 1}


def test_a_column_made_categorical_does_not_turn_slips_into_negatives():
    def precision(cells):
        true = pd.Series(cells, dtype="category")
        flagged = ["ill", "ill", "well"]
        return bayes.ConfusionMatrix.from_labels(true, flagged, positive="ill").precision

    assert precision(["ill", "ill ", "well"]) == 1
    with pytest.raises(ValueError, match="missing in 1 of 3"):
        precision(["ill", "", "well"])
    with pytest.raises(ValueError, match="'Ill', which would count against"):
        precision(["ill", "Ill", "well"])
    rows = pd.DataFrame({"a": ["Yes", "yes", "no ", "no", ""]}, dtype="category")
    net = Network.fit(rows, {"a": []}, missing="drop", pseudocount=0)
    assert dict(net.query("a")) == {"Yes": 0.5, "no": 0.5}


def test_a_bare_categorical_declares_its_states():
    rows = {"gene": pd.Categorical(["aa", "Aa"], ["AA", "Aa", "aa"])}
    assert Network.fit(rows, {"gene": []}).states("gene") == ("AA", "Aa", "aa")


def test_a_network_given_as_the_structure_gives_its_states():
    net = Network([Variable("pain", ["severe", "mild", "None"], [0.1, 0.3, 0.6])])
    assert Network.fit({"pain": ["mild"]}, net).states("pain") == net.states("pain")
    assert Network.fit({"pain": ["a"]}, net, states={"pain": ["a"]}).states("pain") == ("a",)
    with pytest.raises(ValueError, match="keep_default_na"):
        Network.fit(pd.read_csv(io.StringIO("pain\nNone\nmild\n")), net, missing="em")


def test_a_polars_frame_of_probabilities_is_read_by_its_labels():
    moves = pl.DataFrame({"b": [0.1, 0.8], "a": [0.9, 0.2]})
    chain = HiddenMarkov({"a": 1, "b": 0}, moves, pl.DataFrame({"1": [0.9, 0.2], "0": [0.1, 0.8]}))
    assert_allclose(chain.transition, [[0.9, 0.1], [0.2, 0.8]])
    assert chain.emission["a"][1] == pytest.approx(0.9)


def test_a_joint_belief_of_mixed_labels_makes_a_polars_frame():
    rows = pd.DataFrame({"age": pd.cut([1, 7], [0, 5, 9]), "ill": [True, False]})
    frame = pl.DataFrame(bayes.joint(rows, ["age", "ill"]).to_dict())
    assert ["(0, 5]", "True"] in frame["hypothesis"].to_list()


def test_series_whose_rows_pandas_would_pair_otherwise_are_refused():
    true = pd.Series([True, True, False, False])
    with pytest.raises(ValueError, match="different indexes"):
        bayes.Network.fit({"a": true, "b": true[::-1]}, {"a": [], "b": ["a"]})
    with pytest.raises(ValueError, match="predicted has the index of true in another order"):
        bayes.ConfusionMatrix.from_labels(true, true[::-1])
    with pytest.raises(ValueError, match="weights has the index of predicted"):
        bayes.ConfusionMatrix.from_labels(list(true), true, weights=(1 + true)[::-1])
    with pytest.raises(ValueError, match="scores has the index of true"):
        bayes.threshold_for_recall(true, 1.0 * true[::-1], 0.5)


def test_held_out_labels_pair_with_fresh_predictions_by_position():
    true = pd.Series([True, False, False], index=[7, 0, 2])
    assert bayes.ConfusionMatrix.from_labels(true, pd.Series(list(true))).recall == 1
