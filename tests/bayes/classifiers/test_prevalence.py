import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from cfund.bayes import ImpossibleEvidenceError, shift_prevalence


def densities(prevalence, rows, rng, apart=2):
    """Draw rows of normal classes, and return each class's density at each."""
    means = apart * np.arange(len(prevalence))
    x = rng.normal(rng.choice(means, rows, p=prevalence))
    return stats.norm.pdf(x[:, None], means)


def posterior(densities, prior):
    return densities * prior / (densities @ prior)[:, None]


def test_a_given_target_gives_that_populations_posterior():
    source, target = [0.5, 0.3, 0.2], [0.01, 0.09, 0.9]
    x = densities(target, 50, np.random.default_rng(0))
    assert_allclose(
        shift_prevalence(posterior(x, source), source, target).probabilities, posterior(x, target)
    )
    two = posterior(x[:, :2], [0.7, 0.3])
    for given, columns in ((two, slice(None)), (two[:, 1], 1), (pd.Series(two[:, 1]), 1)):
        shifted = shift_prevalence(given, 0.3, 0.02)
        assert_allclose(shifted.probabilities, posterior(x[:, :2], [0.98, 0.02])[:, columns])
        assert shifted.prevalence == 0.02


@pytest.mark.parametrize(
    "target", [[0.95, 0.05], [0.1, 0.2, 0.7], [0.5, 0, 0.5], [1, 0], [0.2] * 5]
)
@pytest.mark.parametrize("apart", [0.3, 2, 30])
def test_the_estimate_is_the_maximum_likelihood(target, apart):
    if apart == 30:
        target = np.add(target, 0.01) / (1 + 0.01 * len(target))
    x = densities(target, 3000, np.random.default_rng(0), apart)
    source = np.full(len(target), 1 / len(target))
    shifted = shift_prevalence(posterior(x, source), source)
    # The likelihood is concave, so it is at its maximum if no class's slope exceeds 1.
    assert (x / (x @ shifted.prevalence)[:, None]).mean(0).max() < 1 + 1e-9
    assert_allclose(shifted.probabilities.mean(0), shifted.prevalence, atol=1e-9)


def test_intervals_cover():
    rng, held = np.random.default_rng(0), []
    for _ in range(100):
        scores = posterior(densities([0.97, 0.03], 300, rng), [0.5, 0.5])[:, 1]
        low, high = shift_prevalence(scores, 0.5).interval(0.8)
        held.append(low <= 0.03 <= high)
    assert 0.7 < np.mean(held) < 0.9
    # Classes that never overlap are as good as labelled, so the interval is nearly the binomial's.
    certain = shift_prevalence(np.eye(3).repeat([200, 300, 500], 0), [0.2, 0.4, 0.4])
    assert certain.interval()[1] == pytest.approx(
        stats.binomtest(300, 1000).proportion_ci(method="wilson"), abs=5e-4
    )


def test_classes_are_matched_by_label():
    source, target = {"b": 0.8, "a": 0.2}, {"a": 0.5, "b": 0.5}
    assert_allclose(
        shift_prevalence(pd.DataFrame({"a": [0.2], "b": [0.8]}), source, target).probabilities, 0.5
    )
    assert_allclose(
        shift_prevalence([[0.2, 0.8]], source, target, labels=["a", "b"]).probabilities, 0.5
    )
    assert_allclose(
        shift_prevalence(
            [0.8], pd.Series([0, 1, 1, 1, 1]).value_counts(normalize=True), 0.5
        ).probabilities,
        0.5,
    )
    with pytest.raises(ValueError, match="pass labels="):
        shift_prevalence([[0.2, 0.8]], source, target)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.7] * 100, 0.5), "do not vary"),
        (([0, 1, 1], 0.5), "predict_proba"),
        (([0.2, 1.5], 0.5, 0.1), "got 1.5 in row 1"),
        (([[0.2, 0.2]], 0.5, 0.1), "sum to 1"),
        (([0.2], 0, 0.1), "source must be above 0"),
        (([[0.2, 0.2, 0.6]], 0.5, 0.1), "each of the 3 classes"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        shift_prevalence(*arguments)
    with pytest.raises(ImpossibleEvidenceError):
        shift_prevalence([1.0], 0.5, 0)


def test_the_positive_class_is_not_guessed_from_the_order_of_names():
    rare, frame = {"ill": 0.01, "well": 0.99}, pd.DataFrame({"ill": [0.5], "well": [0.5]})
    with pytest.raises(ValueError, match="could be for either of 'ill', 'well'"):
        shift_prevalence([0.5], 0.5, rare)
    with pytest.raises(ValueError, match="could be the share of either"):
        shift_prevalence(frame, 0.5, 0.01)
    assert_allclose(shift_prevalence([0.5], 0.5, rare, labels=["well", "ill"]).probabilities, 0.01)
    assert_allclose(shift_prevalence(frame, 0.5, rare).prevalence, [0.01, 0.99])
    assert_allclose(shift_prevalence([0.5], 0.5, {"no": 0.99, "yes": 0.01}).probabilities, 0.01)
    assert shift_prevalence([[0.5, 0.5]], 0.5, {10: 0.9, 9: 0.1}).labels == (9, 10)
