import matplotlib.pyplot as plt
import numpy as np
import pytest

from cfund.bayes import Belief, Beta, ConfusionMatrix, Dirichlet, Network, Variable

NOT_MATHEMATICS = r"$\nonsense{ 5$"


@pytest.fixture
def ax():
    figure, axes = plt.subplots()
    yield axes
    figure.draw_without_rendering()
    plt.close(figure)


def test_prior_beside_posterior(ax):
    Belief({NOT_MATHEMATICS: 0.2, "b": 0.8}).update({NOT_MATHEMATICS: 1, "b": 0.25}).plot(ax)
    assert [bar.get_height() for bar in ax.patches] == pytest.approx([0.2, 0.8, 0.5, 0.5])


def test_shares(ax):
    Dirichlet({"a": 1, "b": 1}).update({"a": 2}).plot(ax)
    assert [bar.get_height() for bar in ax.patches] == [0.5, 0.5, 0.75, 0.25]


def test_densities(ax):
    prior, posterior = Beta(1, 1).update(successes=1).plot(ax).lines
    np.testing.assert_allclose(prior.get_ydata(), 1)
    np.testing.assert_allclose(posterior.get_ydata(), 2 * posterior.get_xdata())


def test_matrix(ax):
    ConfusionMatrix(tp=90, fp=30, fn=10, tn=8700).plot(ax)
    assert [text.get_text() for text in ax.texts] == ["90", "10", "30", "8,700"]


def test_precision_against_prevalence(ax):
    matrix = ConfusionMatrix(tp=90, fp=30, fn=10, tn=870)
    prevalence, precision = matrix.plot_precision(ax).lines[0].get_xydata()[100]
    assert precision == pytest.approx(matrix.at_prevalence(prevalence).precision)


def test_an_intervention_cuts_its_arrows(ax, asia):
    asia.plot(ax, evidence={"dysp": "yes"}, do={"lung": "no"})
    assert len(ax.patches) == len(asia.edges) - 1
    assert "lung\nno: 1" in [text.get_text() for text in ax.texts]


def test_names_stay_text(ax):
    Network([Variable(NOT_MATHEMATICS, [0], [1])]).plot(ax)
    assert ax.texts[0].get_text() == r"\$\nonsense{ 5\$"


def test_a_grid_of_hypotheses_is_an_outline_with_few_labels(ax):
    belief = Belief.uniform(np.linspace(0, 1, 101)).update(lambda p: p)
    prior, posterior = belief.plot(ax).patches
    np.testing.assert_allclose(prior.get_data().values, 1 / 101)
    np.testing.assert_allclose(posterior.get_data().values, list(belief.values()))
    assert [label.get_text() for label in ax.get_xticklabels()][::5] == ["0", "0.5", "1"]
