import json
import re
from itertools import combinations, islice, pairwise

import networkx as nx
import numpy as np
import pytest

from cfund.causal import Graph


def random_dag(rng, size, density):
    dag = nx.DiGraph()
    dag.add_nodes_from(f"v{i}" for i in rng.permutation(size))
    dag.add_edges_from(
        (f"v{a}", f"v{b}") for a, b in combinations(range(size), 2) if rng.random() < density
    )
    return dag


def subsets(items):
    return [frozenset(c) for size in range(len(items) + 1) for c in combinations(items, size)]


def linear_oracle(dag, treatments, outcome, rng):
    """Whether regression on a set recovers the total effects in a generic linear model."""
    nodes = list(dag)
    x, y = [nodes.index(node) for node in treatments], nodes.index(outcome)
    direct = nx.to_numpy_array(dag).T * rng.uniform(0.5, 1.5, (len(dag), len(dag)))
    total = np.linalg.inv(np.eye(len(dag)) - direct)
    covariance = total @ np.diag(rng.uniform(0.5, 1.5, len(dag))) @ total.T
    direct[x] = 0
    truth = np.linalg.inv(np.eye(len(dag)) - direct)[y, x]

    def valid(given):
        used = x + [nodes.index(node) for node in given]
        slopes = np.linalg.solve(covariance[np.ix_(used, used)], covariance[used, y])
        return np.allclose(slopes[: len(x)], truth, rtol=0, atol=1e-9)

    return valid


def test_criterion_and_minimal_sets_agree_with_linear_models():
    rng = np.random.default_rng(0)
    counts = set()
    for _ in range(120):
        dag = random_dag(rng, 8, rng.uniform(0.25, 0.5))
        *treatments, outcome = (f"v{i}" for i in sorted(rng.choice(range(2, 8), 3, replace=False)))
        treatments = treatments[rng.random() < 0.7 :]
        others = [node for node in dag if node not in (*treatments, outcome)]
        latent = others[: rng.integers(2)]
        graph, oracle = Graph(dag, latent=latent), linear_oracle(dag, treatments, outcome, rng)
        candidates = subsets(others[len(latent) :])
        valid = [given for given in candidates if oracle(given)]
        for given in candidates[:: rng.integers(3, 6)]:
            assert graph.is_adjustment_set(treatments, outcome, given) == (given in valid)
        for include in (frozenset(), frozenset(others[-1:])):
            holding = [given for given in valid if include <= given]
            minimal = {given for given in holding if not any(other < given for other in holding)}
            found = list(graph.adjustment_sets(treatments, outcome, include=include))
            assert set(found) == minimal
            assert len(found) == len(minimal)
            counts.add(len(found))
    assert counts >= {0, 1, 2}


def test_d_separation_agrees_with_networkx_and_paths_are_open():
    rng = np.random.default_rng(1)
    for _ in range(300):
        dag = random_dag(rng, 9, 0.3)
        a, b, *given = list(dag)[: rng.integers(2, 7)]
        graph = Graph(dag)
        assert graph.d_separated(a, b, given) is nx.is_d_separator(dag, a, b, set(given))
        if text := graph.open_path(a, b, given):
            path = re.split(" <- | -> ", text)
            assert (path[0], path[-1], len(set(path))) == (a, b, len(path))
            for (before, node), (_, after) in pairwise(pairwise(path)):
                collider = dag.has_edge(before, node) and dag.has_edge(after, node)
                seen = nx.descendants(dag, node) | {node}
                assert seen.intersection(given) if collider else node not in given


@pytest.mark.parametrize(
    ("text", "given", "reason"),
    [
        ("X -> M -> Y", ["M"], "adjusting for M blocks the causal path X -> M -> Y"),
        ("X -> Y; X -> C <- Y", ["C"], "adjusting for C opens the path X -> C <- Y"),
        ("X -> Y; X <-> C <-> Y; C -> D", ["D"], "adjusting for D opens the path X <-> C <-> Y"),
        ("X -> M -> Y; M -> D", ["D"], "D is caused by a mediator, along X -> M -> D"),
        ("X -> Y -> D", ["D"], "D is caused by the outcome, along X -> Y -> D"),
        ("X -> Y; U -> Y; U [latent]", ["U"], "U is marked latent, so it cannot be adjusted for"),
    ],
)
def test_harmful_adjustments_get_their_reason(text, given, reason):
    graph = Graph(text)
    verdict = graph.is_adjustment_set("X", "Y", given)
    assert not verdict
    assert verdict == False  # noqa: E712
    assert verdict != True  # noqa: E712
    assert (verdict.reason, str(verdict)) == (reason, f"False: {reason}")
    assert graph.is_adjustment_set("X", "Y", []) is True
    assert graph.d_separated("X", "Y") is False
    assert list(graph.adjustment_sets("X", "Y")) == [set()]


def test_an_open_back_door_is_named():
    assert Graph("X <- A <-> Y <- X").is_adjustment_set("X", "Y", []).path == "X <- A <-> Y"


def test_a_cycle_is_named():
    with pytest.raises(ValueError, match="cycle: X -> A -> B -> X"):
        Graph("X -> A -> B -> X")


def test_sets_come_lazily_and_nearest_the_outcome_first():
    # 99 back doors of two nodes each: 200 nodes, and 2**99 minimal sets.
    graph = Graph("X -> Y;" + ";".join(f"X <- a{i} -> b{i} -> Y" for i in range(99)))
    first, *others = islice(graph.adjustment_sets("X", "Y"), 20)
    assert first == {f"b{i}" for i in range(99)}
    assert len({first, *others}) == 20
    assert graph.is_adjustment_set("X", "Y", others[-1])


def test_among_limits_the_sets_to_what_was_measured():
    graph = Graph("X -> Y; X <- A -> B -> Y")
    assert list(graph.adjustment_sets("X", "Y", among=["A"])) == [{"A"}]
    assert list(graph.adjustment_sets("X", "Y", among=[])) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.adjustment_sets("X", "y"), "outcome names 'y'.*its nodes are 'Z', 'X', 'Y'"),
        (lambda g: g.adjustment_sets(), r"mark \[exposure\]"),
        (lambda g: g.identify("X", "X"), "both treatment and outcome"),
        (lambda g: g.d_separated("X", "Y", given=["X"]), "both a and given"),
        (lambda g: g.d_separated([], "Y"), "at least one"),
    ],
)
def test_bad_questions(call, message):
    with pytest.raises(ValueError, match=message):
        call(Graph("Z -> X -> Y"))


def test_selection_is_refused_rather_than_ignored():
    graph = Graph("X -> Y; X -> S <- Y; S [selected]")
    with pytest.raises(ValueError, match="'S' as selected"):
        graph.adjustment_sets("X", "Y")


def test_published_diagrams(shared):
    expected = json.loads((shared / "graphs" / "adjustment_sets.json").read_text())
    for name, entry in expected.items():
        graph = Graph.read(shared / "graphs" / name)
        assert graph.marked("exposure") == (entry["exposure"],)
        assert sorted(map(sorted, graph.adjustment_sets())) == sorted(entry["minimal_sets"]), name


def test_instruments_are_those_that_give_the_effect_in_a_linear_model():
    rng, found = np.random.default_rng(0), 0
    for _ in range(60):
        dag = random_dag(rng, 6, 0.4)
        dag.add_edges_from([("v3", "v5"), ("u", "v3"), ("u", "v5")])
        nodes = list(dag)
        x, y = nodes.index("v3"), nodes.index("v5")
        direct = nx.to_numpy_array(dag).T * rng.uniform(0.5, 1.5, (7, 7))
        total = np.linalg.inv(np.eye(7) - direct)
        before = set(nodes) - {"u", "v3"} - nx.descendants(dag, "v3")

        def works(node, given, total=total, nodes=nodes, x=x, y=y):
            used = [nodes.index(each) for each in (node, *given)]
            slopes = np.linalg.lstsq(total[used].T, total[[x, y]].T)[0][0]
            return abs(slopes[0]) > 1e-9 and np.isclose(slopes[1] / slopes[0], total[y, x])

        instruments = Graph(dag, latent="u").instruments("v3", "v5")
        assert all(works(*each) for each in instruments)
        # Adjusting for a collider can make more, but those are weak and are not offered.
        causes = nx.ancestors(dag, "v5") & before
        expected = {z for z in causes if any(works(z, w) for w in subsets(causes - {z}))}
        assert expected <= {each.node for each in instruments}
        found += len(expected)
    assert found > 20
