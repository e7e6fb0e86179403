from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax

from cfund import causal
from cfund.bayes import Network, Variable
from cfund.bayes._inference import rows as _rows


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
        Network.fit(
            dict.fromkeys("abc", pd.Series(range(300), dtype="category")), {"c": ["a", "b"]}
        )
    with pytest.raises(TypeError, match="parents of 'b' must be a list"):
        Network.fit(table, {"b": "a"})


def test_the_default_prior_leaves_a_rare_outcome_rare():
    rng = np.random.default_rng(0)
    table = {name: rng.integers(4, size=1000) for name in "abcde"} | {"y": np.arange(1000) < 5}
    net = Network.fit(table, {"y": list("abcde")})
    assert 0.003 < net.query("y")[True] < 0.008
    assert net.table("y").min() > 0


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (np.linspace(0, 1, 15).repeat(10), "measurements"),
        (np.arange(18, 80).repeat(10), "measurements"),
        (np.linspace(0, 1, 8), "measurements"),
        ([f"{x}.5" for x in range(50)], "numbers stored as text"),
        (pd.Series(pd.date_range("2020", periods=50)), "dates"),
        ([f"patient {x}" for x in range(50)], "identifiers"),
    ],
)
def test_measurements_are_not_states_unless_declared(cells, message):
    with pytest.raises(ValueError, match=f"{message}.*states="):
        Network.fit({"x": cells}, {"x": []})
    states = list(dict.fromkeys(cells))
    assert len(Network.fit({"x": cells}, {"x": []}, states={"x": states}).states("x")) == len(
        states
    )


def test_text_for_a_gap_is_a_gap_or_is_refused():
    frame = pl.DataFrame({"a": ["yes", "no", "NA", ""], "b": ["EU", "NA", "EU", "AS"]})
    assert Network.fit(frame, {"a": []}, missing="em").states("a") == ("no", "yes")
    assert Network.fit(frame, {"b": []}).states("b") == ("AS", "EU", "NA")
    with pytest.raises(ValueError, match="label or a missing value"):
        Network.fit(frame, {"b": []}, missing="em")


def test_a_causal_graph_is_a_structure(asia):
    rows = asia.sample(100, rng=0)
    net = Network.fit(rows, causal.Graph("smoke -> lung -> xray; asia"))
    assert (net.edges, len(net.variables)) == ([("smoke", "lung"), ("lung", "xray")], 4)
    assert Network.fit(rows, asia).edges == asia.edges
    with pytest.raises(ValueError, match="smoke <-> lung"):
        Network.fit(rows, causal.Graph("smoke <-> lung"))


def with_gaps(columns, share, rng):
    return {n: np.where(rng.random(len(c)) < share, None, c) for n, c in columns.items()}


@pytest.mark.parametrize("path", ["one plan", "enumerated", "by pattern"])
@pytest.mark.parametrize("sharpness", [1, 100])
def test_expected_counts_equal_enumeration(
    random_network, log_enumeration, monkeypatch, path, sharpness
):
    if path != "one plan":
        monkeypatch.setattr(_rows, "_VARIABLE_COST", 0)
        monkeypatch.setattr(_rows, "_BLOCK_ROWS", (5, 5))
    if path == "by pattern":
        monkeypatch.setattr(_rows, "_PLANNING_COST", 0)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        model = (net := random_network(rng, sharpness=sharpness))._model
        table, weights = with_gaps(net.sample(12, rng=rng), 0.3, rng), rng.random(12)
        codes = {
            v: np.array([-1 if x is None else net.states(name).index(x) for x in table[name]])
            for v, name in enumerate(net.variables)
        }
        found = _rows.Expectation(model, codes, weights, 1 << 30)(model)
        logs = [
            log_enumeration(net, {n: c[row] for n, c in table.items() if c[row] is not None})
            for row in range(12)
        ]
        assert_allclose(net.log_likelihood(table), [logsumexp(x) for x in logs], atol=1e-9)
        joint = sum(weight * softmax(x) for weight, x in zip(weights, logs, strict=True))
        for v, family in enumerate(model.families):
            # Counts that merely follow the table may be left out.
            left_out = np.einsum(joint, range(joint.ndim), family) - found[v]
            assert_allclose(left_out, left_out.sum(-1, keepdims=True) * model.tables[v], atol=1e-9)


def test_em_reaches_the_closed_form_where_dropping_is_biased():
    rng = np.random.default_rng(0)
    cause = rng.random(4000) < 0.3
    sign = rng.random(4000) < np.where(cause, 0.9, 0.2)
    seen = rng.random(4000) < np.where(sign, 1, 0.3)
    table = {"cause": np.where(seen, cause, None), "sign": sign}
    # P(sign) comes from every row, and P(cause | sign) from those that have the cause.
    expected = sum(np.mean(sign == s) * cause[seen & (sign == s)].mean() for s in (0, 1))
    fit = partial(Network.fit, parents=[("cause", "sign")], pseudocount=0)
    assert fit(table, missing="em").query("cause")[True] == pytest.approx(expected, abs=1e-4)
    assert fit(table, missing="drop").query("cause")[True] > expected + 0.1
    counted = pd.DataFrame(table).value_counts(dropna=False).reset_index()
    assert_allclose(
        fit(counted, missing="em", weights="count").table("sign"),
        fit(table, missing="em").table("sign"),
    )


def test_em_finds_a_variable_that_is_never_seen():
    signs = [Variable(name, [0, 1], [[0.9, 0.1], [0.2, 0.8]], ["h"]) for name in "abcd"]
    net = Network([Variable("h", [0, 1], [0.7, 0.3]), *signs])
    rows = net.sample(5000, rng=0) | {"h": [None] * 5000}
    fitted = Network.fit(rows, net, states={"h": [0, 1]}, missing="em")
    assert_allclose(sorted(fitted.table("h")), [0.3, 0.7], atol=0.03)
    assert fitted.log_likelihood(rows).sum() > net.log_likelihood(rows).sum()
    assert_allclose(net.update(rows, prior_rows=50, missing="em").table("h"), [0.7, 0.3], atol=0.03)
