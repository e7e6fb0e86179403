"""Sequence models as probabilities."""

import itertools

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cfund import nn


def language_model(**options):
    gru = nn.GRU(4, 6, **{"batch_first": True, **options}, rng=0)
    model = nn.Sequential(nn.Embedding(3, 4, rng=0), gru, nn.Linear(6, 3, rng=0))
    model[2].weight = 4 * model[2].weight
    return model


def continuations(prefix, steps):
    return np.array([[*prefix, *rest] for rest in itertools.product(range(3), repeat=steps)])


def test_the_probabilities_of_all_sequences_sum_to_one():
    result = nn.sequence_log_prob(language_model(), continuations([1], 4))
    assert result.per_step.shape == (81, 4)
    assert np.exp(result.total).sum() == pytest.approx(1)


def test_a_long_sequence_follows_the_chain_rule():
    model, tokens = language_model(), np.random.default_rng(0).integers(3, size=20_000)
    odds = np.exp(model(tokens[None, :-1])[0].astype(float))
    expected = np.log(odds[np.arange(len(odds)), tokens[1:]] / odds.sum(axis=1))
    result = nn.sequence_log_prob(model, tokens)
    assert_allclose(result.per_step, expected, atol=1e-5)
    assert float(result) == pytest.approx(expected.sum())
    assert result.perplexity == pytest.approx(np.exp(-expected.mean()))
    assert "19999 tokens" in repr(result)
    assert_array_equal(result.plot().lines[0].get_ydata(), result.per_step)
    plt.close("all")


def test_padding_is_not_scored():
    model = language_model()
    result = nn.sequence_log_prob(model, [[2, 1, 0, -100], [1, 99, 99, 99]], lengths=[3, 1])
    assert_allclose(result.total, [nn.sequence_log_prob(model, [2, 1, 0]).total, 0], rtol=1e-6)
    assert result.count == 2


def test_samples_follow_the_models_probabilities():
    model = language_model()
    samples = nn.generate(model, np.tile([2, 0], (20_000, 1)), 2, rng=0)
    chances = np.exp(nn.sequence_log_prob(model, continuations([2, 0], 2)).per_step[:, 1:].sum(1))
    assert_allclose(np.bincount(samples @ [3, 1], minlength=9) / 20_000, chances, atol=0.012)


def test_temperature():
    model = language_model()
    odds = np.exp(model([[1]])[0, 0] / 0.4)
    samples = nn.generate(model, np.ones((20_000, 1), int), 1, temperature=0.4, rng=0)
    assert_allclose(np.bincount(samples[:, 0], minlength=3) / 20_000, odds / odds.sum(), atol=0.012)
    greedy = nn.generate(model, [1, 2], 9, temperature=0)
    assert_array_equal(model([[1, 2, *greedy]])[0, 1:-1].argmax(axis=-1), greedy)


@pytest.mark.parametrize(
    ("options", "tokens", "error", "message"),
    [
        ({"bidirectional": True}, [0, 1], ValueError, "looks ahead"),
        ({"batch_first": False}, [0, 1], ValueError, "batch_first=True"),
        ({"output": "last"}, [0, 1, 2], ValueError, "logits of shape"),
        ({}, [[0, 1], [0]], ValueError, "must be a rectangular array"),
        ({}, [], ValueError, "at least one step"),
        ({}, [0.0, 1.0], TypeError, "integers"),
        ({}, [0, -1], ValueError, "from 0 to 2"),
    ],
)
def test_refusals(options, tokens, error, message):
    with pytest.raises(error, match=message):
        nn.sequence_log_prob(language_model(**options), tokens)
    with pytest.raises(error, match=message):
        nn.generate(language_model(**options), tokens, 3)


def test_probabilities_are_not_taken_for_logits():
    model = language_model()
    for function, arguments in [(nn.sequence_log_prob, ()), (nn.generate, (3,))]:
        with pytest.raises(ValueError, match="leave out its last Softmax"):
            function(nn.Sequential(model, nn.Sequential(nn.Softmax(-1))), [0, 1], *arguments)
    normalized = nn.sequence_log_prob(nn.Sequential(model, nn.LogSoftmax(-1)), [0, 1, 2])
    assert normalized.total == pytest.approx(nn.sequence_log_prob(model, [0, 1, 2]).total)


def test_extreme_temperatures_do_not_overflow():
    model, prefix = language_model(), np.ones((3000, 1), int)
    with np.errstate(over="raise"):
        hot, cold = (nn.generate(model, prefix, 1, t, rng=0)[:, 0] for t in (1e308, 1e-320))
    assert_allclose(np.bincount(hot) / 3000, 1 / 3, atol=0.03)
    assert (cold == model([[1]]).argmax()).all()
