import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import logsumexp, softmax

from cfund.bayes import HiddenMarkov, ImpossibleEvidenceError

WEATHER = HiddenMarkov(
    {"rain": 0.4, "dry": 0.6},
    {"dry": {"dry": 0.9, "rain": 0.1}, "rain": {"rain": 0.8, "dry": 0.2}},
    {"rain": {"umbrella": 0.8, "none": 0.2}, "dry": {"none": 0.9, "umbrella": 0.1}},
)


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(values)


def random_chain(rng, states, symbols=5):
    rows = [rng.dirichlet(np.ones(size), states) for size in (states, states, symbols)]
    return rows[0][0], rows[1], rows[2]


def path_score(initial, transition, logs, path):
    moves = log(transition)[path[:-1], path[1:]].sum()
    return log(initial)[path[0]] + moves + logs[np.arange(len(path)), path].sum()


def test_short_sequences_equal_enumeration():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        initial, transition, _ = random_chain(rng, 3)
        transition[0] = [0.5, 0, 0.5]
        steps = seed % 5 + 1
        logs = rng.normal(size=(steps, 3)) * rng.choice([1, 1000])
        paths = np.array(list(itertools.product(range(3), repeat=steps)))
        scores = np.array([path_score(initial, transition, logs, path) for path in paths])
        smoothed = [np.bincount(column, softmax(scores)) for column in paths.T]
        chain = HiddenMarkov(initial, transition)
        assert chain.log_likelihood(log_likelihood=logs) == pytest.approx(logsumexp(scores))
        assert_allclose(chain.smooth(log_likelihood=logs), smoothed, atol=1e-12)
        assert_allclose(chain.filter(log_likelihood=logs)[-1], smoothed[-1], atol=1e-12)
        assert_array_equal(chain.most_probable(log_likelihood=logs), paths[scores.argmax()])
        moves = transition.copy()
        np.add.at(moves, (paths[:, :-1], paths[:, 1:]), softmax(scores)[:, None])
        fitted = chain.fit(log_likelihood=logs, iterations=1)
        assert_allclose(fitted.transition, moves / moves.sum(1, keepdims=True), atol=1e-12)


@pytest.mark.parametrize(
    "transition",
    [
        np.eye(3),
        np.roll(np.eye(3), 1, 1),
        [[0.999, 0.001, 0], [0, 0.999, 0.001], [0, 0, 1]],
        0.97 * np.eye(3) + 0.01,
        np.eye(3) + 1e-300,
    ],
)
def test_long_chains_that_forget_slowly_or_never(transition):
    logs = np.random.default_rng(0).normal(size=(700, 3)) / 5
    logs[200:300, 0] -= 30  # Far below the smallest float, and then back.
    logs[300:400, 1:] -= 31
    initial, moves = np.array([0.5, 0.3, 0.2]), log(transition)
    forward, best, backward = [log(initial) + logs[0]], log(initial) + logs[0], [np.zeros(3)]
    for early, late in zip(logs[1:], logs[:0:-1], strict=True):
        forward.append(np.logaddexp.reduce(forward[-1][:, None] + moves) + early)
        backward.append(np.logaddexp.reduce(moves + late + backward[-1], 1))
        best = (best[:, None] + moves).max(0) + early
    chain = HiddenMarkov(initial, transition)
    assert chain.log_likelihood(log_likelihood=logs) == pytest.approx(logsumexp(forward[-1]))
    assert_allclose(chain.filter(log_likelihood=logs), softmax(forward, 1), atol=1e-10)
    smoothed = softmax(np.add(forward, backward[::-1]), 1)
    assert_allclose(chain.smooth(log_likelihood=logs), smoothed, atol=1e-10)
    path = chain.most_probable(log_likelihood=logs)
    assert path_score(initial, transition, logs, path) == pytest.approx(best.max(), rel=1e-12)


def test_100_000_steps_equal_hmmlearn():
    hmm = pytest.importorskip("hmmlearn.hmm")
    initial, transition, emission = random_chain(np.random.default_rng(0), 4)
    chain = HiddenMarkov(initial, transition, emission)
    seen = chain.sample(100_000, rng=0)["observation"]
    peer = hmm.CategoricalHMM(4, init_params="", n_iter=3, tol=0, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = initial, transition, emission
    assert chain.log_likelihood(seen) == pytest.approx(peer.score(seen[:, None]), rel=1e-12)
    assert_allclose(chain.smooth(seen), peer.predict_proba(seen[:, None]), atol=1e-12)
    score = path_score(initial, transition, log(emission).T[seen], chain.most_probable(seen))
    assert score == pytest.approx(peer.decode(seen[:, None])[0], rel=1e-11)
    fitted = chain.fit(np.split(seen, [1, 317, 60_000]), prior_rows=0, iterations=3)
    peer.fit(seen[:, None], [1, 316, 59_683, 40_000])
    assert_allclose(list(fitted.initial.values()), peer.startprob_, atol=1e-11)
    assert_allclose(fitted.transition, peer.transmat_, atol=1e-11)
    assert_allclose([list(b.values()) for b in fitted.emission.values()], peer.emissionprob_)


def test_a_step_at_a_time_equals_the_filter():
    seen, belief = ["umbrella", None, "none", "Umbrella "], None
    for observation, expected in zip(seen, WEATHER.filter(seen), strict=True):
        belief = WEATHER.step(belief, observation)
        assert_allclose(list(belief.values()), expected)
    assert belief.log_evidence == pytest.approx(WEATHER.log_likelihood(seen))
    ahead = np.linalg.matrix_power(WEATHER.transition, 5)
    assert_allclose(list(WEATHER.predict(belief, 5).values()), expected @ ahead)
    assert WEATHER.predict(belief, 10**15)["rain"] == pytest.approx(1 / 3)
    by_name = {"dry": 0.1, "rain": 0.8}
    assert WEATHER.step(None, likelihood=by_name) == pytest.approx(WEATHER.step(None, "umbrella"))
    assert_allclose(WEATHER.filter(likelihood=pd.DataFrame([by_name])), WEATHER.filter(seen[:1]))


@pytest.mark.parametrize(
    ("true", "guess"),
    [
        ([stats.norm(0, 1), stats.norm(4, 2)], [stats.norm(1, 3), stats.norm(2, 3)]),
        ([stats.poisson(1), stats.poisson(6)], [stats.poisson(2), stats.poisson(3)]),
    ],
)
def test_a_fit_recovers_distributions_through_gaps(true, guess):
    seen = HiddenMarkov([0.5, 0.5], WEATHER.transition, true).sample(8000, rng=0)["observation"]
    seen[::7] = np.nan
    fitted = HiddenMarkov([0.5, 0.5], np.full((2, 2), 0.5), guess).fit(seen)
    assert_allclose(fitted.transition, WEATHER.transition, atol=0.03)
    for found, expected in zip(fitted.emission.values(), true, strict=True):
        assert_allclose([found.mean(), found.std()], [expected.mean(), expected.std()], atol=0.15)


def test_a_fit_keeps_what_is_fixed_and_what_was_not_seen():
    fitted = WEATHER.fit([["none"] * 20, ["none"] * 3], fixed="transition")
    assert_array_equal(fitted.transition, WEATHER.transition)
    assert 0 < fitted.emission["dry"]["umbrella"] < 0.01


def test_an_impossible_step_is_named():
    chain, seen = HiddenMarkov([1, 0], np.eye(2), np.eye(2)), [0] * 150 + [1] + [0] * 50
    assert chain.log_likelihood(seen) == -np.inf
    for method in (chain.filter, chain.smooth, chain.most_probable):
        with pytest.raises(ImpossibleEvidenceError, match="step 150 "):
            method(seen)
    with pytest.raises(ImpossibleEvidenceError, match="step 150 of sequence 1"):
        chain.fit([[0], seen])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HiddenMarkov([1, 0], [[0.9, 0.2], [0.1, 0.8]]), "row of transition for 0"),
        (lambda: HiddenMarkov([1], [[1]]).filter([0]), "no emission"),
        (lambda: WEATHER.filter(["hat"]), "no label 'hat'"),
        (lambda: WEATHER.filter(likelihood=np.ones((2, 3))), r"shape \(steps, 2\)"),
        (lambda: WEATHER.filter(likelihood=[[1, 1], [-1, 1]]), "at step 1"),
        (lambda: HiddenMarkov([1, 0], np.eye(2), np.ones((2, 1))).fit([0]), "same emission"),
        (lambda: HiddenMarkov([1], [[1]], [stats.expon()]).fit([1.0]), "not this expon"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_vague_guess_does_not_widen_the_fitted_distributions():
    start, moves = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]
    run = HiddenMarkov(start, moves, [stats.norm(0, 1), stats.norm(100, 1)]).sample(600, rng=0)
    guess = HiddenMarkov(start, moves, [stats.norm(30, 30), stats.norm(70, 30)])
    for state, fitted in guess.fit(run["observation"]).emission.items():
        own = run["observation"][run["state"] == state]
        assert_allclose([fitted.mean(), fitted.std()], [own.mean(), own.std()], atol=0.02)


def test_a_column_as_nested_lists_is_not_fitted_as_many_sequences():
    chain = HiddenMarkov([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [[0.8, 0.2], [0.3, 0.7]])
    with pytest.raises(ValueError, match="each of the 3 sequences has one step"):
        chain.fit([[0], [1], [1]])


def test_step_takes_a_row_of_the_likelihoods_that_filter_takes():
    rows, belief = np.array([[0.9, 0.2], [0.1, 0.6]]), None
    for row in rows:
        belief = WEATHER.step(belief, likelihood=row)
    assert_allclose(list(belief.values()), WEATHER.filter(likelihood=rows)[-1])
