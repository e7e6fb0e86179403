import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund.bayes import Network, Variable


def test_maximum_likelihood_equals_a_crosstab(asia):
    frame = pd.DataFrame(asia.sample(5000, rng=0))
    net = Network.fit(frame, {"dysp": ["either", "bronc"]}, pseudocount=0)
    expected = pd.crosstab([frame.either, frame.bronc], frame.dysp, normalize="index")
    assert net.variables == ("either", "bronc", "dysp")
    assert_allclose(net.table("dysp").reshape(4, 2), expected)


def test_updating_and_weighting_equal_one_fit(asia):
    frame = pd.DataFrame(asia.sample(1000, rng=0))
    states = {name: asia.states(name) for name in asia.variables}
    whole = Network.fit(frame, asia.edges, states=states)
    updated = Network.fit(frame[:3], asia.edges, states=states).update(frame[3:])
    weighted = Network.fit(
        frame.value_counts().reset_index(), asia.edges, states=states, weights="count"
    )
    for name in asia.variables:
        assert_allclose(updated.table(name), whole.table(name))
        assert_allclose(weighted.table(name), whole.table(name))


def test_one_case_moves_only_its_own_row():
    before = np.full((3, 2, 2), 0.5)
    net = Network(
        [
            Variable("A", [0, 1], [0.5, 0.5]),
            Variable("B", [0, 1, 2], [0.2, 0.3, 0.5]),
            Variable("C", [0, 1], before, ["B", "A"]),
        ]
    )
    case = {"A": [1], "B": [0], "C": [1]}
    expected = before.copy()
    expected[0, 1] = [0.4, 0.6]
    assert_array_equal(net.update(case, prior_rows=4).table("C"), expected)
    assert_array_equal(net.table("C"), before)
    with pytest.raises(ValueError, match="prior_rows"):
        net.update(case)


def test_missing_cells_are_dropped_only_on_request():
    table = {"a": ["x", "x", None, "y"], "b": [0, None, 1, 1]}
    with pytest.raises(ValueError, match="column 'a' is missing in 1 of 4 rows"):
        Network.fit(table, [("a", "b")])
    net = Network.fit(table, [("a", "b")], missing="drop", pseudocount=0)
    assert_allclose(net.table("a"), [2 / 3, 1 / 3])
    assert_array_equal(net.table("b"), np.eye(2))


def test_what_cannot_be_estimated_is_refused():
    table = {"a": ["x"], "b": [0]}
    with pytest.raises(ValueError, match=r"1 of the 2 rows .* 'b' have no data"):
        Network.fit(table, [("a", "b")], states={"a": ["x", "y"]}, pseudocount=0)
    with pytest.raises(ValueError, match="no label 'z'"):
        Network.fit(table, [("a", "b")]).update({"a": ["z"], "b": [0]})
    with pytest.raises(ValueError, match="27,000,000 cells"):
        Network.fit(dict.fromkeys("abc", range(300)), {"c": ["a", "b"]})
    with pytest.raises(TypeError, match="parents of 'b' must be a list"):
        Network.fit(table, {"b": "a"})
