import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln

from cfund._tables import Table
from cfund.bayes import Network, Variable
from cfund.bayes._learning import scores
from cfund.bayes._learning.cases import read_cases

NOISY = [[0.85, 0.15], [0.2, 0.8]]
TRUE = Network(
    [
        Variable("a", [0, 1], [0.4, 0.6]),
        Variable("b", [0, 1, 2], [0.3, 0.3, 0.4]),
        Variable(
            "c", [0, 1], [[[0.9, 0.1]] * 2 + [[0.5, 0.5]], [[0.6, 0.4], *NOISY[1:] * 2]], ["a", "b"]
        ),
        Variable("d", [0, 1], NOISY, ["c"]),
        Variable("e", [0, 1], NOISY, ["d"]),
        Variable("alone", [0, 1], [0.5, 0.5]),
        Variable("constant", [0], [1]),
    ]
)
ROWS = pd.DataFrame(TRUE.sample(5000, rng=0))


def bdeu(frame, weights, child, parents):
    def term(names):
        prior = 1 / np.prod([frame[name].nunique() for name in names])
        counts = weights.groupby([frame[n] for n in names]).sum() if names else weights.sum()
        return np.sum(gammaln(counts + prior) - gammaln(prior))

    return term([*parents, child]) - term(parents)


@pytest.mark.parametrize("weighted", [False, True])
def test_scores_equal_their_formula(monkeypatch, weighted):
    monkeypatch.setattr(scores, "_BLOCK_CASES", 70)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {n: rng.integers(size, size=200) for n, size in enumerate([2, 9, 8, 7, 3])}
    )
    frame.columns = names = list("abcde")
    weights = pd.Series(rng.random(200) if weighted else np.ones(200))
    cases = read_cases(Table(frame), names, None, weights if weighted else None, "raise")
    for v, parents in [(0, ()), (4, (0, 2)), (1, (2, 3))]:
        own, gains = scores.Scores(cases).of(v, parents)
        assert own == pytest.approx(bdeu(frame, weights, names[v], [names[u] for u in parents]))
        for u in set(range(5)) - {v}:
            changed = [names[w] for w in {u} ^ set(parents)]
            assert own + gains[u] == pytest.approx(bdeu(frame, weights, names[v], changed))


def test_a_structure_that_the_rows_determine_is_found():
    assert set(Network.learn(ROWS).edges) == set(TRUE.edges)
    counted = ROWS.value_counts().reset_index()
    assert set(Network.learn(counted, weights="count").edges) == set(TRUE.edges)


def test_gaps_do_not_hide_the_structure():
    gaps = ROWS.mask(np.random.default_rng(0).random(ROWS.shape) < 0.2)
    counted = gaps.value_counts(dropna=False).reset_index()
    for net in (
        Network.learn(gaps, missing="em"),
        Network.learn(gaps, missing="drop"),
        Network.learn(counted, missing="em", weights="count"),
    ):
        assert set(net.edges) == set(TRUE.edges)
    with pytest.raises(ValueError, match='missing="em"'):
        Network.learn(gaps)


def test_constraints_always_hold(random_network):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rows = random_network(rng, 8, sharpness=4).sample(400, rng=rng)
        pairs = list(itertools.combinations(rng.permutation(list(rows)).tolist(), 2))
        chosen = [pairs[i] for i in rng.permutation(len(pairs))]
        required, forbidden = chosen[:2], chosen[2:8] + [edge[::-1] for edge in chosen[6:12]]
        net = Network.learn(rows, required=required, forbidden=forbidden, max_parents=2, rng=seed)
        assert set(required) <= set(net.edges)
        assert set(forbidden).isdisjoint(net.edges)
        assert max(len(net.parents(name)) for name in net.variables) <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required": [("a", "b"), ("b", "a")]}, "required has a cycle"),
        ({"required": [("a", "b")], "forbidden": {"b": ["a"]}}, "both required and forbidden"),
        ({"required": [("a", "b")], "max_parents": 0}, "max_parents is 0"),
        ({"forbidden": [("a", "B")]}, "forbidden names 'B'"),
        ({"weights": np.zeros(5000)}, "no rows"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Network.learn(ROWS, **options)


@pytest.mark.parametrize(("name", "gap"), [("alarm", 0.04), ("child", 0.02), ("hailfinder", 0.2)])
def test_standard_networks_are_nearly_recovered(shared, name, gap):
    net = Network.read(shared / "networks" / f"{name}.bif.gz")
    learned, held_out = Network.learn(net.sample(20_000, rng=0)), net.sample(5000, rng=1)
    assert np.mean(net.log_likelihood(held_out) - learned.log_likelihood(held_out)) < gap
