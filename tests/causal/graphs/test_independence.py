import numpy as np
import pytest
from scipy import special, stats

from cfund.causal import Graph

CHAIN = Graph("A -> B -> C")


def test_each_separable_pair_gets_a_minimal_set():
    graph = Graph("A -> C <- B; C -> D -> E; C <-> E; U -> {B F}; U [latent]")
    claims = list(graph.independencies())
    assert {"A _||_ B", "A _||_ D | C", "C _||_ F | B"} <= set(map(repr, claims))
    assert not any({a, b} in ({"A", "E"}, {"B", "F"}) or "U" in (a, b) for a, b, _ in claims)
    for a, b, given in claims:
        assert graph.d_separated(a, b, given)
        assert not any(graph.d_separated(a, b, set(given) - {node}) for node in given)


def chain(rng, rows, kinds, leak=0.0):
    def observe(values, kind):
        return values if kind == "n" else np.array(["x", "y", "z"])[np.digitize(values, [-0.5, 1])]

    def value(column):
        return column if column.dtype.kind == "f" else 1.0 * (column == "z") - (column == "x")

    a = observe(rng.normal(size=rows), kinds[0])
    b = observe(value(a) + rng.normal(size=rows), kinds[1])
    c = observe(value(b) ** 2 / 2 + leak * value(a) + rng.normal(size=rows), kinds[2])
    return {"A": a, "B": b, "C": c}


@pytest.mark.parametrize("kinds", ["ccc", "nnn", "ncn", "cnc", "cnn"])
def test_true_claims_give_uniform_p_values_and_false_ones_are_rejected(kinds):
    rng = np.random.default_rng(0)
    p_values = [CHAIN.test(chain(rng, 600, kinds)).tests[0].p_value for _ in range(100)]
    assert stats.kstest(p_values, "uniform").pvalue > 0.005
    report = CHAIN.test(chain(rng, 2000, kinds, leak=0.5))
    assert report.rejected == [("A", "C", ("B",))]
    assert "contradicts 1 of 1" in repr(report)


def test_contingency_statistic_from_rows_and_from_counts():
    counts = np.random.default_rng(1).integers(150, 250, (3, 2, 4))
    table = dict(zip("ABC", np.indices(counts.shape).reshape(3, -1), strict=True))
    layers = [counts[:, b] for b in range(2)]
    expected = sum(stats.chi2_contingency(t, lambda_="log-likelihood").statistic for t in layers)
    rows = {name: np.repeat(column, counts.ravel()) for name, column in table.items()}
    for (test,) in (CHAIN.test(rows), CHAIN.test(table, weights=counts.ravel())):
        assert (test.statistic, test.dof) == (pytest.approx(expected), 12)
    with pytest.raises(ValueError, match="whole counts"):
        CHAIN.test(table, weights=counts.ravel() / counts.sum())


def test_holm_adjustment():
    table = dict(zip("ABC", np.random.default_rng(5).normal(size=(3, 200)), strict=True))
    tests = Graph("A B C").test(table).tests
    p = [test.p_value for test in tests]
    expected = np.minimum([3 * p[0], max(3 * p[0], 2 * p[1]), max(3 * p[0], 2 * p[1], p[2])], 1)
    assert [test.adjusted_p_value for test in tests] == pytest.approx(expected)


def test_nothing_to_test():
    x = np.random.default_rng(0).normal(size=100)
    assert "none can be tested" in repr(CHAIN.test({"A": x, "C": x}, unmeasured="B"))
    assert "untestable" in repr(CHAIN.test({"A": 2 * x, "B": x, "C": np.sin(x)}))
    with pytest.raises(ValueError, match="'A' resembles the column 'a'"):
        CHAIN.test({"a": x, "b": x})


@pytest.mark.parametrize("margins", [(2, 2, 4), (3, 40, 2000), (1, 1, 500), (12, 15, 30)])
def test_a_sparse_table_is_rejected_about_as_seldom_as_it_should_be(margins):
    row, column, total = margins
    cells = np.arange(min(row, column) + 1)
    table = {"A": [0, 0, 1, 1], "B": [0, 1, 0, 1]}
    counts = ([total - row - column + k, column - k, row - k, k] for k in cells)
    p_values = np.array([Graph("A B").test(table, weights=n).tests[0].p_value for n in counts])
    chances = stats.hypergeom.pmf(cells, total, row, column)
    for alpha in (0.05, 1e-3, 1e-5):
        assert chances[p_values < alpha].sum() < 1.5 * alpha


def test_rare_findings_that_meet_once_prove_nothing_but_five_times_do():
    rng = np.random.default_rng(0)
    table = {f"x{i}": rng.permutation(1000) < 6 for i in range(14)}
    graph = Graph(" ".join(table))
    assert any((table[a] & table[b]).any() for a, b, _ in graph.independencies())
    assert not graph.test(table).rejected
    assert graph.test(table | {"x1": table["x0"]}).rejected == [("x0", "x1", ())]


@pytest.mark.parametrize(
    "observe",
    [
        lambda z, rng: rng.random(len(z)) < special.expit(2 * z),
        lambda z, rng: rng.random(len(z)) < special.expit(z - 5),
        lambda z, rng: np.exp(z + rng.normal(size=len(z))),
        lambda z, rng: np.sin(3 * z) + (z > 1) + rng.normal(size=len(z)) / 3,
    ],
    ids=["logistic", "rare", "skewed", "wavy"],
)
def test_a_large_table_does_not_reject_a_true_claim_for_its_shape(observe):
    rng, p_values = np.random.default_rng(0), []
    for z in rng.normal(size=(4, 10_000)):
        table = {"A": observe(z, rng), "B": np.exp(z), "C": observe(z, rng)}
        p_values.append(CHAIN.test(table).tests[0].p_value)
    assert stats.combine_pvalues(p_values).pvalue > 0.01


def test_claims_that_the_rows_could_not_contradict_are_untestable():
    few = {"A": [0, 0, 1, 1], "B": [0, 0, 0, 0], "C": [0, 0, 1, 1]}
    alone = {"A": [0, 1] * 20, "B": [f"id{i}" for i in range(40)], "C": [0, 1] * 20}
    numbers = dict(zip("ABC", np.random.default_rng(0).normal(size=(3, 12)), strict=True))
    for table in (few, alone, numbers):
        report = CHAIN.test(table)
        assert (report.untestable, report.rejected) == ([("A", "C", ("B",))], [])
        assert report.to_dict()["verdict"] == ["untestable"]
