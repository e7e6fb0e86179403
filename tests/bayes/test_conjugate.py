import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from cfund.bayes import Beta, Dirichlet, Gamma, Normal, NormalGamma

VALUES = np.array([1.2, 3.4, 2.2, 0.3])
COUNTS, EXPOSURE = np.array([3, 0, 7]), np.array([1, 0.5, 2])


@pytest.mark.parametrize(
    ("posterior", "prior", "likelihood"),
    [
        (
            Beta(2, 3).update(successes=7, failures=2),
            stats.beta(2, 3),
            lambda p: p**7 * (1 - p) ** 2,
        ),
        (
            Gamma(2, 0.5).update(COUNTS, EXPOSURE),
            stats.gamma(2, scale=2),
            lambda rate: stats.poisson.pmf(COUNTS, rate[:, None] * EXPOSURE).prod(1),
        ),
        (
            Normal(1, 2, noise=1.5).update(VALUES),
            stats.norm(1, 2),
            lambda mean: stats.norm.pdf(VALUES, mean[:, None], 1.5).prod(1),
        ),
    ],
)
def test_posteriors_equal_numerical_integration(posterior, prior, likelihood):
    grid = np.linspace(*prior.interval(1 - 1e-9), 20_001)
    joint = prior.pdf(grid) * likelihood(grid)
    evidence = np.trapezoid(joint, grid)
    assert posterior.evidence == pytest.approx(evidence, rel=1e-6)
    assert posterior.mean == pytest.approx(np.trapezoid(grid * joint, grid) / evidence, rel=1e-6)
    assert_allclose(posterior.distribution.pdf(grid), joint / evidence, atol=1e-6)
    quantiles = np.interp([0.05, 0.95], joint.cumsum() / joint.sum(), grid)
    assert_allclose(posterior.interval(0.9), quantiles, atol=2e-3)


def test_unknown_noise_has_the_evidence_of_a_multivariate_t():
    posterior = NormalGamma(mean=1, count=2, shape=3, rate=4).update(VALUES)
    expected = stats.multivariate_t(np.ones(4), 4 / 3 * (np.eye(4) + 1 / 2), df=6)
    assert posterior.log_evidence == pytest.approx(expected.logpdf(VALUES))
    noise = posterior.variance.mean()
    assert posterior.distribution.var() == pytest.approx(noise / 6)
    assert posterior.predictive().var() == pytest.approx(noise * 7 / 6)


@pytest.mark.parametrize(
    ("prior", "values", "density"),
    [
        (Normal(1e9, 2, noise=1.5), VALUES + 1e9, "logpdf"),
        (NormalGamma(1, 2, 3, 4), VALUES, "logpdf"),
        (Gamma(2, 3), COUNTS, "logpmf"),
    ],
)
def test_the_evidence_is_the_product_of_the_predictions(prior, values, density):
    belief, total = prior, 0
    for value in values:
        total += getattr(belief.predictive(), density)(value)
        belief = belief.update(value)
    batch = prior.update(values)
    assert_allclose([belief.log_evidence, batch.log_evidence], total, rtol=1e-6)
    assert_allclose(belief.interval(), batch.interval())
    assert belief.prior.prior is None
    assert_allclose(prior.update([]).interval(), prior.interval())


def test_dirichlet():
    prior = Dirichlet({"a": 1, "b": 2, "c": 3})
    posterior = prior.update(["a", "c", "a"])
    assert posterior == prior.update({"c": 1, "a": 2}) == Dirichlet({"a": 3, "b": 2, "c": 4})
    assert posterior.evidence == pytest.approx(1 / 6 * 3 / 7 * 2 / 8)
    assert prior.predictive(3).pmf([2, 0, 1]) == pytest.approx(3 * posterior.evidence)
    assert_allclose(list(posterior.mean.values()), posterior.distribution.mean())
    assert_allclose(posterior.interval()["b"], stats.beta(2, 7).interval(0.95))
    assert Beta(2, 7).predictive(2).pmf(2) == pytest.approx(2 / 9 * 3 / 10)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Beta(0, 1), "alpha must be above 0"),
        (lambda: Beta().update(successes=-1), "successes"),
        (lambda: Beta().interval(95), "level"),
        (lambda: Gamma(1, 1).update([1.5]), "whole numbers"),
        (lambda: Gamma(1, 1).update([1, 2, 3], [1, 2]), "exposure"),
        (lambda: Normal(0, 1, noise=1).update([1, np.nan]), "1 of 2 are NaN"),
        (lambda: Dirichlet({"a": 1, "b": 1}).update(["z"]), "no label 'z'"),
        (lambda: Dirichlet({"a": 1, "b": 1}).update({"z": 1}), "each of 'a', 'b'; got 'z'"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
