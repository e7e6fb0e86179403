from itertools import combinations, product

import networkx as nx
import numpy as np
import pytest

from cfund.causal import Graph, NotIdentifiableError, PositivityError, adjust

NAPKIN = "W -> Z -> X -> Y; W <-> X; W <-> Y"
FRONT_DOOR = "X -> M -> Y; X <-> Y"


class Model:
    """Random probability tables on a graph, with every distribution found by enumeration."""

    def __init__(self, graph, rng):
        self.dag = graph.to_networkx()
        self.dag.add_edges_from((pair, end) for pair in graph.bidirected for end in pair)
        self.axis = {node: axis for axis, node in enumerate(self.dag)}
        self.measured = [node for node in graph.nodes if node not in graph.marked("latent")]
        self.size = {n: 2 + (n in self.measured and rng.random() < 0.25) for n in self.dag}
        self.tables = {
            node: rng.dirichlet([0.8] * self.size[node], [self.size[p] for p in parents])
            for node, parents in self.dag.pred.items()
        }

    def distribution(self, nodes, do=None):
        operands = []
        for node, table in self.tables.items():
            if do and node in do:
                operands += [np.eye(self.size[node])[do[node]], [self.axis[node]]]
            else:
                operands += [table, [self.axis[n] for n in (*self.dag.pred[node], node)]]
        return np.einsum(*operands, [self.axis[node] for node in nodes], optimize="greedy")

    def table(self):
        joint = self.distribution(self.measured)
        cells = np.indices(joint.shape).reshape(joint.ndim, -1)
        return dict(zip(self.measured, cells, strict=True)) | {"p": joint.ravel()}

    def check(self, estimand):
        found = estimand.evaluate(self.table(), weights="p")
        for levels in product(*(range(self.size[x]) for x in estimand.treatments)):
            do = dict(zip(estimand.treatments, levels, strict=True))
            belief = found[levels if len(levels) > 1 else levels[0]]
            truth = self.distribution(estimand.outcomes, do)
            np.testing.assert_allclose(list(belief.values()), truth.ravel(), atol=1e-12)


def random_question(rng):
    names = [f"v{i}" for i in range(rng.integers(4, 8))]
    dag = nx.DiGraph()
    dag.add_nodes_from(rng.permutation(names).tolist())
    for (i, a), (j, b) in combinations(enumerate(names), 2):
        if rng.random() < (0.8 if j == i + 1 else 0.2):
            dag.add_edge(a, b)
    distant = [(a, b) for i, a in enumerate(names) for b in names[i + 1 + (rng.random() < 0.9) :]]
    bidirected = [distant[i] for i in rng.permutation(len(distant))[: rng.integers(1, 6)]]
    rest = rng.permutation(names[:-1]).tolist()
    treatments = [rest.pop() for _ in range(1 + (rng.random() < 0.3))]
    outcomes = [names[-1], *rest[: int(rng.random() < 0.2)]]
    return Graph(dag, bidirected=bidirected), treatments, outcomes


def has_hedge(graph, treatments, outcomes):
    """Shpitser and Pearl's obstacle to identification, by search over all sets of nodes."""
    dag, links = graph.to_networkx(), nx.Graph(graph.bidirected)
    links.add_nodes_from(dag)

    def leading_to(nodes, within):
        return set(nodes).union(*(nx.ancestors(dag.subgraph(within), node) for node in nodes))

    causes = leading_to(outcomes, set(dag) - set(treatments))
    for roots in nx.connected_components(links.subgraph(causes)):
        for size in range(1, len(dag)):
            for extra in combinations(set(dag) - roots, size):
                forest = roots.union(extra)
                if nx.is_connected(links.subgraph(forest)) and leading_to(roots, forest) == forest:
                    return True
    return False


def test_random_models_with_hidden_causes():
    rng = np.random.default_rng(0)
    kinds = []
    for _ in range(500):
        graph, treatments, outcomes = random_question(rng)
        if has_hedge(graph, treatments, outcomes):
            with pytest.raises(NotIdentifiableError):
                graph.identify(treatments, outcomes)
            kinds.append("hedge")
        else:
            estimand = graph.identify(treatments, outcomes)
            Model(graph, rng).check(estimand)
            assert repr(estimand).startswith("P(")
            kinds.append(estimand.kind)
    assert len(set(kinds)) == 5
    assert kinds.count("no adjustment set") > 50


@pytest.mark.parametrize(
    "text",
    [
        NAPKIN,
        FRONT_DOOR,
        "U -> {X Y}; X -> H -> M -> Y; U [latent]; H [latent]",
        "U -> V -> {W X}; T -> {W Y}; W -> Z -> X -> Y; {U V T} [latent]",
        "U -> {A X Y}; X -> M -> Y; A -> M; U [latent]",
        "A -> B -> W -> Z -> X -> Y; A <-> W; A <-> X; A <-> Y; W <-> X; W <-> Y",
    ],
)
def test_named_latent_nodes_and_nested_ratios(text):
    graph = Graph(text)
    Model(graph, np.random.default_rng(1)).check(graph.identify("X", "Y"))


def test_the_napkin_has_no_adjustment_set_yet_is_identified():
    graph = Graph(NAPKIN)
    assert list(graph.adjustment_sets("X", "Y")) == []
    assert str(graph.identify("X", "Y")) == (
        "P(Y | do(X)) = [sum_{W} P(W) P(X, Y | W, Z)] / [sum_{W} P(W) P(X | W, Z)], at any Z"
    )


def test_the_answers_differ():
    kinds = [
        Graph(text).identify("X", "Y").kind
        for text in ("X <-> Y", "X -> Y", "Z -> {X -> Y}", FRONT_DOOR)
    ]
    assert kinds == ["no effect", "no adjustment needed", "adjustment", "no adjustment set"]
    for text in ("X -> Y; X <-> Y", "Z -> X -> Y; X <-> Y", "X -> M -> Y; X <-> M"):
        with pytest.raises(
            NotIdentifiableError, match="not identifiable: unmeasured causes link X"
        ):
            Graph(text).identify("X", "Y")
    with pytest.raises(NotIdentifiableError):
        Graph("Z -> {X -> Y}").identify("X", "Y", among=[])


TAR = {
    "X": ["smokes"] * 4 + ["never"] * 4,
    "M": [1, 1, 0, 0] * 2,
    "Y": [True, False] * 4,
    "n": [57, 323, 2, 18, 19, 1, 342, 38],
}


def test_counts_and_rows_give_the_front_door_sum():
    estimand = Graph(FRONT_DOOR).identify("X", "Y")
    expected = 0.95 * (0.15 + 0.95) / 2 + 0.05 * (0.1 + 0.9) / 2
    rows = {name: np.repeat(column, TAR["n"]) for name, column in TAR.items()}
    assert estimand.evaluate(rows)["smokes"][True] == pytest.approx(expected)
    assert estimand.evaluate(TAR, weights="n", do={"X": "smokes"})[True] == pytest.approx(expected)
    with pytest.raises(ValueError, match="no row has X='quit'"):
        estimand.evaluate(TAR, do={"X": "quit"})
    with pytest.raises(ValueError, match="do must map 'X'"):
        estimand.evaluate(TAR, do={"M": 1})


def test_the_bootstrap_agrees_with_the_back_door_interval():
    table = TAR | {"Y": ["ill", "well"] * 4, "n": [157, 323, 52, 118, 119, 61, 342, 138]}
    estimand = Graph("M -> {X -> Y}").identify("X", "Y")
    options = {"weights": "n", "positive": "ill"}
    found = estimand.difference(table, "smokes", "never", rng=0, **options)
    expected = adjust(table, "X", "Y", "M", **options).difference("smokes", "never")
    assert found == pytest.approx(expected)
    assert found.stderr == pytest.approx(expected.stderr, rel=0.05)
    assert found.interval == pytest.approx(expected.interval, abs=0.2 * expected.stderr)
    with pytest.raises(ValueError, match="whole counts"):
        estimand.difference(TAR, "smokes", "never", weights=np.full(8, 1 / 8))


def test_only_an_empty_cell_that_matters_is_an_error():
    table = {"Z": [0, 0, 1, 1, 1], "X": [1, 1, 1, 0, 0], "Y": [0, 1, 1, 0, 1]}
    estimand = Graph("Z -> {X -> Y}").identify("X", "Y")
    assert estimand.evaluate(table, do={"X": 1})[1] == pytest.approx(0.4 * 0.5 + 0.6)
    with pytest.raises(PositivityError, match=r"do\(X=0\) needs rows with Z=0, X=0"):
        estimand.evaluate(table)
    twins = {"A": [0, 0, 1, 1], "B": [0, 0, 1, 1], "X": [0, 1, 0, 1], "Y": [0, 1, 0, 0]}
    assert Graph("{A B} -> {X -> Y}").identify("X", "Y").evaluate(twins)[1][1] == 0.5


def test_the_napkin_uses_the_values_of_z_that_the_table_has():
    graph = Graph(NAPKIN)
    model = Model(graph, np.random.default_rng(2))
    model.tables["Z"][0] = np.eye(model.size["Z"])[0]  # W=0 never meets any other Z.
    model.check(graph.identify("X", "Y"))


def test_continuous_columns_are_refused():
    table = dict(zip("XMY", np.random.default_rng(0).normal(size=(3, 5000)), strict=True))
    with pytest.raises(ValueError, match="X has 5,000"):
        Graph(FRONT_DOOR).identify("X", "Y").evaluate(table)
