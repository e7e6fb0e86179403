import math

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

from cfund.bayes import ConfusionMatrix, threshold_for_cost, threshold_for_recall

MATRIX = ConfusionMatrix(tp=90, fp=30, fn=10, tn=870)


def labelled(classes, n=500):
    rng = np.random.default_rng(0)
    true = rng.choice(classes, n)
    return true, np.where(rng.random(n) < 0.7, true, rng.choice(classes, n)), rng.random(n)


def by_definition(tp, fp, fn, tn):
    recall, false_alarm, total = tp / (tp + fn), fp / (fp + tn), tp + fp + fn + tn
    return {
        "prevalence": (tp + fn) / total,
        "sensitivity": recall,
        "specificity": 1 - false_alarm,
        "type_i_error": false_alarm,
        "type_ii_error": 1 - recall,
        "precision": tp / (tp + fp),
        "negative_predictive_value": tn / (tn + fn),
        "accuracy": (tp + tn) / total,
        "f1": 2 * tp / (2 * tp + fp + fn),
        "positive_likelihood_ratio": recall / false_alarm,
        "negative_likelihood_ratio": (1 - recall) / (1 - false_alarm),
    }


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("column", [np.asarray, np.ndarray.tolist, pd.Series, pl.Series])
@pytest.mark.parametrize("classes", [["ill", "well"], [7, -1], [True, False], [0.0, 1.0, 2.0]])
def test_two_classes_equal_scikit_learn(classes, column, weighted):
    true, predicted, weights = labelled(classes)
    weights = weights if weighted else None
    matrix = ConfusionMatrix.from_labels(
        column(true), column(predicted), positive=classes[0], weights=weights
    )
    flags = true == classes[0], predicted == classes[0]
    expected = metrics.confusion_matrix(*flags, sample_weight=weights)
    assert_allclose([[matrix.tn, matrix.fp], [matrix.fn, matrix.tp]], expected)
    scores = metrics.precision_recall_fscore_support(
        *flags, sample_weight=weights, average="binary"
    )
    assert_allclose([matrix.precision, matrix.recall, matrix.f1], scores[:3])
    assert_allclose(
        [matrix.positive_likelihood_ratio, matrix.negative_likelihood_ratio],
        metrics.class_likelihood_ratios(*flags, sample_weight=weights),
    )


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("count", [3, 11, 12, 200])
def test_many_classes_equal_scikit_learn(count, weighted):
    true, predicted, weights = labelled(np.arange(count), 70_000)
    weights = weights if weighted else None
    matrix = ConfusionMatrix.from_labels(true, predicted, weights=weights)
    assert_allclose(matrix.counts, metrics.confusion_matrix(true, predicted, sample_weight=weights))
    assert_allclose(matrix.accuracy, metrics.accuracy_score(true, predicted, sample_weight=weights))
    recall = metrics.recall_score(true, predicted, sample_weight=weights, average=None)
    assert_allclose(list(matrix.recall.values()), recall)
    for kind in ("macro", "weighted"):
        expected = metrics.f1_score(true, predicted, sample_weight=weights, average=kind)
        assert_allclose(matrix.average("f1", kind), expected)


def test_declared_labels_set_the_order():
    matrix = ConfusionMatrix.from_labels(["a", "b"], ["b", "b"], labels=["c", "b", "a"])
    assert matrix.counts.tolist() == [[0, 0, 0], [0, 1, 0], [0, 1, 0]]


def test_precision_is_the_posterior():
    matrix = ConfusionMatrix.from_rates(prevalence=0.1, recall=0.99, false_alarm=0.01)
    for name, expected in by_definition(0.099, 0.009, 0.001, 0.891).items():
        assert getattr(matrix, name) == pytest.approx(expected)
    assert matrix.at_prevalence(0).at_prevalence(0.1).precision == pytest.approx(11 / 12)


@pytest.mark.parametrize("prevalence", [None, 0.001, 0.7])
@pytest.mark.parametrize("counts", [(90, 30, 10, 870), (3, 2, 1, 100_000), (9000, 4, 500, 3)])
def test_intervals_hold_their_share_of_posterior_draws(counts, prevalence):
    matrix = ConfusionMatrix(**dict(zip(("tp", "fp", "fn", "tn"), counts, strict=True)))
    tp, fp, fn, tn = np.random.default_rng(0).dirichlet(np.add(counts, 0.5), 100_000).T
    if prevalence:
        matrix = matrix.at_prevalence(0.5).at_prevalence(prevalence)
        up, down = prevalence / (tp + fn), (1 - prevalence) / (fp + tn)
        tp, fp, fn, tn = tp * up, fp * down, fn * up, tn * down
    for name, draws in by_definition(tp, fp, fn, tn).items():
        low, high = matrix.interval(name, 0.9)
        if prevalence and name == "prevalence":
            assert low == high == prevalence
        else:
            assert_allclose([(draws < low).mean(), (draws > high).mean()], 0.05, atol=0.003)


def test_another_prevalence_keeps_the_original_counts():
    rare = MATRIX.at_prevalence(0.001)
    assert rare.interval("recall") == pytest.approx(stats.beta(90.5, 10.5).interval(0.95))
    odds = np.multiply(MATRIX.interval("positive_likelihood_ratio"), 0.001 / 0.999)
    assert_allclose(rare.interval("precision"), odds / (1 + odds))
    larger = ConfusionMatrix(tp=9000, fp=3000, fn=1000, tn=87000).at_prevalence(0.001)
    assert np.ptp(rare.interval("precision")) > 9 * np.ptp(larger.interval("precision"))


def test_three_true_positives_and_nothing_else():
    for matrix in (
        ConfusionMatrix.from_labels([True] * 3, [True] * 3),
        ConfusionMatrix.from_labels(["ill"] * 3, ["ill"] * 3, positive="ill"),
    ):
        assert matrix == ConfusionMatrix(tp=3, fp=0, fn=0, tn=0)
        assert matrix.recall == matrix.interval("recall")[1] == 1
        assert math.isnan(matrix.specificity)
        assert "undefined: no actual negatives" in str(matrix)
        with pytest.raises(ValueError, match="specificity is undefined"):
            matrix.at_prevalence(0.1)
    assert ConfusionMatrix.from_labels([False], [False]).tn == 1


def test_a_perfect_sample_still_has_uncertainty():
    matrix = ConfusionMatrix(tp=20, fp=0, fn=0, tn=20)
    low, high = matrix.at_prevalence(0.001).interval("precision")
    assert (low < 0.01, high) == (True, 1)
    assert matrix.positive_likelihood_ratio == math.inf
    assert matrix.at_prevalence(0).interval("negative_predictive_value") == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("true", "predicted", "options", "message"),
    [
        ([0, 1], [1, 1], {}, "pass positive="),
        (["a", "b"], ["a", "b"], {"positive": "c"}, "one of 'a', 'b', got 'c'"),
        ([0, 1], ["x", "x"], {"positive": 1}, "one kind of label"),
        (["a", "b"], ["c", "d"], {"positive": "a"}, "no label in common"),
        ([0, 1], [0.2, 0.9], {"positive": 1}, "must hold class labels"),
        ([0, None], [0, 1], {"positive": 1}, "true is missing in 1 of 2"),
        ([0, 1], [0], {"positive": 1}, "predicted has 1 rows"),
        ([0, 1], [0, 1], {"positive": 1, "weights": [1, -1]}, "weights"),
        ([0, 1], [0, 3], {"labels": [0, 1, 2]}, "no label 3"),
        (["ill", " "], ["ill", "ill"], {"positive": "ill"}, "true is missing in 1 of 2"),
        (["yes", "no", "NA"], ["no"] * 3, {"positive": "yes"}, "true is missing in 1 of 3"),
        (["ill", "well", "NA"], ["ill"] * 3, {"positive": "ill"}, "label or a missing value"),
        (["ill", "Ill"], ["ill", "ill"], {"positive": "ill"}, "differ only in how"),
        ([], [], {}, "at least one row"),
    ],
)
def test_doubtful_labels_are_refused(true, predicted, options, message):
    with pytest.raises(ValueError, match=message):
        ConfusionMatrix.from_labels(true, predicted, **options)


def test_intervals_need_counts():
    for matrix in (
        ConfusionMatrix.from_rates(prevalence=0.5, recall=1, false_alarm=0),
        ConfusionMatrix.from_labels([True] * 2, [True] * 2, weights=[0.5, 0.5]),
    ):
        with pytest.raises(ValueError, match="whole counts"):
            matrix.interval("recall")


@pytest.mark.parametrize("prevalence", [None, 0.02])
@pytest.mark.parametrize("miss", [0, 1, 8])
def test_thresholds_equal_a_search_over_every_cut(miss, prevalence):
    rng = np.random.default_rng(0)
    true, weights = rng.random(300) < 0.3, rng.integers(4, size=300)
    scores = np.round(true + rng.normal(size=300), 1)

    def matrix(cut):
        counts = ConfusionMatrix.from_labels(true, scores >= cut, weights=weights)
        return counts.at_prevalence(prevalence or counts.prevalence)

    cuts = {cut: matrix(cut) for cut in [np.inf, *np.unique(scores)[::-1]]}
    costs = {cut: round(miss * m.fn + 2 * m.fp, 12) for cut, m in cuts.items()}
    best = threshold_for_cost(
        true, scores, miss=miss, false_alarm=2, prevalence=prevalence, weights=weights
    )
    assert best.value == min(costs, key=costs.get)
    assert best.cost == pytest.approx(costs[best.value])
    assert best.matrix.recall == cuts[best.value].recall
    for recall in (0, 0.5, 0.9, 1):
        found = threshold_for_recall(true, scores, recall, weights=weights)
        assert found.value == max(cut for cut, m in cuts.items() if m.recall >= recall)


def test_thresholds_at_the_edges():
    assert threshold_for_recall([True] * 100, range(100), 0.07).matrix.tp == 7
    with pytest.raises(ValueError, match="no positive case"):
        threshold_for_recall([False], [1], 0.5)
    with pytest.raises(ValueError, match="scores must be finite"):
        threshold_for_recall([True], [np.nan], 0.5)


def test_another_spelling_of_the_positive_label_is_no_negative():
    from_labels = ConfusionMatrix.from_labels
    assert from_labels(["ill", "ill ", "well"], ["Ill ", "Ill", "well"], positive="ILL").tp == 2
    assert from_labels(["ill", "Ill"], ["ill"] * 2, positive="ill", labels=["ill", "well"]).tp == 2
    assert from_labels(["Yes", "yes", "no"], ["yes"] * 3, positive="yes").tp == 2
    assert threshold_for_recall(["ill", "ill ", "well"], [3, 1, 2], 1, positive="ill").value == 1
    assert ConfusionMatrix.from_labels(["a"], ["A"], labels=["a", "A"], positive="a").fn == 1


def test_multiclass_intervals_match_their_attributes():
    matrix = ConfusionMatrix.from_labels([1, 2, 3, 3], [1, 2, 2, 2])
    assert matrix.interval("accuracy") == pytest.approx(stats.beta(2.5, 2.5).interval(0.95))
    intervals = matrix.interval("precision")
    assert intervals[2] == matrix[2].interval("precision")
    assert np.isnan(intervals[3]).all()
    assert matrix.f1 == {1: 1, 2: 0.5, 3: 0}
