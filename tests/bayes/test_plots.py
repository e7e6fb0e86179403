import matplotlib.pyplot as plt
import numpy as np
import pytest

from cfund._drawing import draw_dag
from cfund.bayes import Belief, Beta, ConfusionMatrix, Dirichlet, HiddenMarkov, Network, Variable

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
    assert "share of the true class" in ax.images[0].colorbar.ax.get_ylabel()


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


@pytest.mark.parametrize(("seed", "size"), [(0, None), (1, (3, 2)), (2, (14, 4)), (3, (4, 12))])
def test_no_arrow_crosses_a_node(seed, size):
    rng = np.random.default_rng(seed)
    nodes = [f"{'W' * rng.integers(14)}{n}" for n in range(14)]
    edges = [(a, b) for i, b in enumerate(nodes) for a in nodes[:i] if rng.random() < 0.2]
    arcs = [tuple(rng.choice(nodes, 2, replace=False).tolist()) for _ in range(5)]
    notes = {node: "yes: 0.5\n" * rng.integers(5) for node in nodes}
    ax = size and plt.subplots(figsize=size)[1]
    ax = draw_dag(nodes, edges, bidirected=arcs, notes=notes, ax=ax)
    ax.figure.draw_without_rendering()
    boxes = [text.get_bbox_patch().get_window_extent() for text in ax.texts]
    for arrow, ends in zip(ax.patches, edges + arcs, strict=True):
        line = arrow.get_transform().transform_path(arrow.get_path())
        points = np.vstack(
            [
                piece(np.linspace(0, 1, 50))
                for piece, code in line.iter_bezier()
                if code != line.CLOSEPOLY
            ]
        )
        for node, box in zip(nodes, boxes, strict=True):
            assert node in ends or not box.count_contains(points)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    plt.close(ax.figure)


def test_states_through_time(ax):
    chain = HiddenMarkov(
        {NOT_MATHEMATICS: 0.5, "_b": 0.5}, [[0.9, 0.1], [0.1, 0.9]], [[0.8, 0.2], [0.3, 0.7]]
    )
    chain.plot([0, 0, 1], ax)
    np.testing.assert_allclose(ax.patches[0].get_data().values, chain.smooth([0, 0, 1])[:, 0])
    assert len(ax.get_legend().texts) == 2
