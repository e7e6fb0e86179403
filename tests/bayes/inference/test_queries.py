import itertools
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from cfund.bayes import ImpossibleEvidenceError, Network, QueryTooLargeError, Variable
from cfund.bayes._inference import queries


def random_states(net, rng, most):
    names = rng.permutation(net.variables)[: rng.integers(most + 1)].tolist()
    return {name: str(rng.choice(net.states(name))) for name in names}


def log_marginal(logs, axes):
    front = np.moveaxis(logs, axes, range(len(axes)))
    return logsumexp(front.reshape(np.prod(front.shape[: len(axes)]), -1), axis=1)


def star(likelihoods):
    children = [
        Variable(f"c{i}", ["+", "-"], [[a, 1 - a], [b, 1 - b]], ["h"])
        for i, (a, b) in enumerate(likelihoods)
    ]
    return Network([Variable("h", ["a", "b"], [0.5, 0.5]), *children])


def grid(height, width):
    rng, variables = np.random.default_rng(0), []
    for i, j in np.ndindex(height, width):
        parents = [f"{a},{b}" for a, b in ((i - 1, j), (i, j - 1)) if min(a, b) >= 0]
        table = rng.dirichlet([1, 1], [2] * len(parents))
        variables.append(Variable(f"{i},{j}", [0, 1], table, parents))
    return Network(variables)


# The sharper tables have entries down to 1e-200, so that their plain products underflow.
@pytest.mark.parametrize("sharpness", [1, 40, 100])
def test_answers_equal_enumeration(random_network, log_enumeration, sharpness):
    possible = 0
    for seed in range(50):
        rng = np.random.default_rng(seed)
        net = random_network(rng, sharpness=sharpness)
        evidence, do = random_states(net, rng, 4), random_states(net, rng, 2)
        logs = log_enumeration(net, evidence, do)
        total = logsumexp(logs)
        assert_allclose(net.log_probability(evidence, do), total, atol=1e-10)
        axes = rng.permutation(len(net.variables))[: rng.integers(1, 4)].tolist()
        targets = [net.variables[axis] for axis in axes]
        if total == -np.inf:
            for ask in (net.marginals, net.most_probable, lambda *a: net.query(targets, *a)):  # noqa: B023
                with pytest.raises(ImpossibleEvidenceError):
                    ask(evidence, do)
            continue
        possible += 1
        joint = net.query(targets, evidence, do)
        found = list(joint.log_probabilities.values())
        assert_allclose(found, log_marginal(logs, axes) - total, atol=1e-10)
        assert_allclose(joint.log_evidence, total, atol=1e-10)
        for axis, belief in enumerate(net.marginals(evidence, do).values()):
            found = list(belief.log_probabilities.values())
            assert_allclose(found, log_marginal(logs, [axis]) - total, atol=1e-10)
        best = net.most_probable(evidence, do)
        assert best.keys() == set(net.variables) - evidence.keys() - do.keys()
        best |= evidence | do
        index = tuple(net.states(name).index(best[name]) for name in net.variables)
        assert_allclose(logs[index], logs.max(), atol=1e-10)
    assert 20 < possible < 50


def test_published_figures_for_asia(asia):
    evidence = {"asia": "yes", "dysp": "yes"}
    assert asia.probability(evidence) == pytest.approx(0.004501375)
    found = [asia.query(name, evidence)["yes"] for name in ("tub", "lung", "bronc")]
    assert_allclose(found, [0.08775097, 0.09952515, 0.81140207], atol=1e-8)
    assert pickle.loads(pickle.dumps(asia)).query("tub", evidence)["yes"] == found[0]


def test_two_thousand_children():
    evidence = {f"c{i}": "+" if i < 1001 else "-" for i in range(2000)}
    belief = star([(0.6, 0.4)] * 2000).query("h", evidence)
    assert belief["a"] == pytest.approx(9 / 13, rel=1e-10)
    assert belief.log_evidence == pytest.approx(999 * np.log(0.24) + np.log(0.26))


def test_a_state_far_below_the_smallest_float_recovers():
    net = star([(0.99, 0.01)] * 400 + [(0.01, 0.99)] * 400)
    evidence = dict.fromkeys(net.variables[1:], "+")
    assert net.query("h", evidence)["a"] == pytest.approx(0.5)
    assert net.marginals(evidence)["h"]["a"] == pytest.approx(0.5)
    rows = {name: ["+", None if name == "c0" else "+"] for name in evidence}
    assert_allclose(net.predict_proba(rows, "h")[:, 0], [0.5, 0.01])


def test_impossible_evidence_is_refused_for_every_variable(asia):
    evidence = {"either": "yes", "lung": "no", "tub": "no"}
    assert asia.probability(evidence) == 0
    for name in asia.variables:
        with pytest.raises(ImpossibleEvidenceError, match=r"impossible.*either=yes"):
            asia.query(name, evidence)
    with pytest.raises(ImpossibleEvidenceError):
        asia.sample(1, evidence)


def test_labels_are_never_positions():
    net = Network([Variable("x", [2, 1], [0.3, 0.7]), Variable("y", ["1", "FALSE"], [0.1, 0.9])])
    assert net.probability({"x": 1}) == pytest.approx(0.7)
    assert net.probability({"y": 1}) == pytest.approx(0.1)
    assert net.probability({"y": False}) == pytest.approx(0.9)
    for label in (0, "0", None, [0], {1, 3}):
        with pytest.raises(ValueError, match=r"no label .* 2, 1"):
            net.query("y", {"x": label})
    with pytest.raises(ValueError, match="no variable 'z'; it has 'x', 'y'"):
        net.query("z")
    with pytest.raises(ValueError, match="'x' is repeated"):
        net.query(["x", "x"])


@pytest.mark.parametrize(
    ("evidence", "do"), [({}, {}), ({"xray": "yes", "bronc": "no"}, {"asia": "yes"})]
)
def test_samples_follow_the_posterior(asia, log_enumeration, evidence, do):
    n = 100_000
    columns = asia.sample(n, evidence, do, rng=0)
    expected = np.exp(log_enumeration(asia, evidence, do))
    expected /= expected.sum()
    counts = np.zeros(expected.shape)
    np.add.at(counts, tuple((columns[name] == "no").astype(int) for name in asia.variables), 1)
    assert not counts[expected == 0].any()
    assert (np.abs(counts - n * expected) < 5 * np.sqrt(n * expected) + 2).all()
    assert (asia.sample(n, evidence, do, rng=0)["dysp"] == columns["dysp"]).all()
    assert len(asia.sample(0, evidence)["dysp"]) == 0


def test_queries_past_the_memory_limit_are_refused_with_their_size():
    net = grid(32, 32)
    for ask in (lambda: net.query("31,31"), net.most_probable, lambda: net.query(net.variables)):
        with pytest.raises(QueryTooLargeError, match=r"needs [\d.^]+ (.iB|bytes) of memory"):
            ask()
    assert sum(net.query("3,3").values()) == pytest.approx(1)
    net.max_memory = 1 << 12
    with pytest.raises(MemoryError, match="max_memory is 4 KiB"):
        net.query("8,8")


def test_rows_that_are_easy_one_by_one_are_not_refused_together():
    net, rng = grid(24, 24), np.random.default_rng(0)
    table = {
        name: np.where(rng.random(40) < 0.3, None, column)[[*range(40), 0]]
        for name, column in net.sample(40, rng=rng).items()
        if name != "12,12"
    }
    found = net.predict_proba(table, "12,12")
    for row in (0, 7, 40):
        evidence = {name: cells[row] for name, cells in table.items() if cells[row] is not None}
        assert_allclose(found[row], list(net.query("12,12", evidence).values()))


def test_marginals_fall_back_to_pruned_queries_when_the_whole_is_too_wide():
    roots = [Variable(f"r{i}", range(8), np.full(8, 1 / 8)) for i in range(14)]
    same = np.stack([np.eye(8), 1 - np.eye(8)], -1)
    pairs = [
        Variable(f"{i}={j}", [True, False], same, [f"r{i}", f"r{j}"])
        for i in range(14)
        for j in range(i)
    ]
    assert Network(roots + pairs).marginals({"r0": 1})["5=2"][True] == pytest.approx(1 / 8)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ([("a", [0, 1], [0.5, 0.4])], r"P\(a\) must sum to 1, got 0.5, 0.4"),
        ([("a", [0, 1], [np.nan, 1])], "from 0 to 1"),
        ([("a", [0, 1], [-0.5, 1.5])], "from 0 to 1"),
        ([("a", [0, 0], [0.5, 0.5])], "0 is repeated"),
        ([("a", [0, None], [0.5, 0.5])], "None or NaN"),
        ([("a", [0], [1]), ("a", [0], [1])], "'a' is repeated"),
        ([("a", [0], [[1]], ["b"])], "parent 'b'"),
        ([("a", [0], [[1]], ["b"]), ("b", [0], [[1]], ["a"])], "cycle: a -> b -> a"),
        ([("a", [0], [1]), ("b", [0, 1], [0.5, 0.5], ["a"])], r"shape \(1, 2\)"),
        ([("a", [0, 1], [1, 0]), ("b", [0], {0: [1]}, ["a"])], "each of 0, 1; got 0"),
    ],
)
def test_faulty_definitions_are_refused(variables, message):
    with pytest.raises(ValueError, match=message):
        Network(Variable(*arguments) for arguments in variables)


def test_rows_keyed_by_states_and_isolation_from_the_callers_arrays():
    prior = np.array([0.25, 0.75])
    rows = {("y", 1): [0, 1], ("x", 1): [1, 0], ("y", 0): [0.2, 0.8], ("x", 0): [0.4, 0.6]}
    a, b = Variable("a", ["x", "y"], prior), Variable("b", [0, 1], prior)
    net = Network([Variable("c", [0, 1], rows, ["a", "b"]), a, b])
    prior[:] = net.table("a")[:] = 0.5
    assert net.table("c")[..., 0].tolist() == [[0.4, 1], [0.2, 0]]
    assert net.query("a")["x"] == pytest.approx(0.25)


def test_a_sample_too_large_for_memory_is_refused(asia):
    with pytest.raises(QueryTooLargeError, match=r"GiB.*fewer rows"):
        asia.sample(10**9)


def test_a_misspelt_name_gets_a_suggestion(asia):
    with pytest.raises(ValueError, match="did you mean 'xray'"):
        asia.query("X-Ray")


def test_likelihoods_and_sets_equal_enumeration(random_network, log_enumeration):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        net = random_network(rng)
        a, b, c = net.variables[:3]
        weights, allowed = rng.random(len(net.states(a))) * 1e200, net.states(b)[-2:]
        evidence = {a: dict(zip(net.states(a), weights, strict=True)), b: set(allowed)}
        do = {(a if seed % 3 else c): "s0"}
        joint = np.exp(log_enumeration(net, do=do))
        joint = np.einsum("a,b,ab...->ab...", weights, np.isin(net.states(b), allowed), joint)
        assert net.probability(evidence, do) == pytest.approx(joint.sum())
        if not joint.any():
            with pytest.raises(ImpossibleEvidenceError, match=f"{b} in "):
                net.marginals(evidence, do)
            continue
        for axis, belief in enumerate(net.marginals(evidence, do).values()):
            expected = np.einsum(joint, range(joint.ndim), [axis]) / joint.sum()
            assert list(belief.values()) == pytest.approx(expected)
        best = net.most_probable(evidence, do) | do
        assert joint[tuple(net.states(n).index(best[n]) for n in net.variables)] == pytest.approx(
            joint.max()
        )
        assert set(net.sample(20, evidence, do, rng=0)[b]) <= set(allowed)


def test_doubtful_soft_evidence_is_refused(asia):
    for seen, message in (([0.9, 0.1], "could be a likelihood"), (asia.query("xray"), "twice")):
        with pytest.raises(TypeError, match=message):
            asia.query("tub", {"xray": seen})
    with pytest.raises(ValueError, match="one value for each"):
        asia.query("tub", {"xray": {"yes": 0.9}})
    with pytest.raises(ValueError, match="no label"):
        asia.query("tub", do={"xray": {"yes", "no"}})


def test_marginals_that_are_too_large_are_refused_before_any_arithmetic(monkeypatch):
    roots = [Variable(f"r{i}", range(4), [0.25] * 4) for i in range(8)]
    pairs = itertools.combinations([root.name for root in roots], 2)
    links = [Variable(a + b, [0, 1], np.full((4, 4, 2), 0.5), [a, b]) for a, b in pairs]
    net = Network(roots + links)
    net.max_memory = 1 << 20
    assert net.marginals()["r0r1"][0] == pytest.approx(0.5)  # Each is small once it is pruned.
    net.max_memory = 1 << 16
    monkeypatch.setattr(queries, "sum_product", None)
    with pytest.raises(QueryTooLargeError):
        net.marginals({link.name: 0 for link in links[1:]})
