import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from cfund import bayes
from cfund.bayes import Belief, ImpossibleEvidenceError

ROWS = {
    "treatment": ["open", "open", "keyhole", "keyhole", "none"],
    "success": [True, False, True, False, False],
    "count": [273, 77, 289, 61, 100],
}


def test_bayes_rule():
    prior = Belief({"ill": 0.1, "well": 0.9})
    posterior = prior.update({"well": 0.01, "ill": 0.99})
    assert prior == {"ill": 0.1, "well": 0.9}
    assert (prior.evidence, prior.prior, prior.likelihood) == (1, None, None)
    assert posterior["ill"] == pytest.approx(11 / 12)
    assert posterior.evidence == pytest.approx(0.108)
    assert dict(posterior.prior) == pytest.approx(dict(prior))
    assert posterior.likelihood == pytest.approx({"ill": 0.99, "well": 0.01})
    assert posterior.mode == "ill"
    assert pickle.loads(pickle.dumps(posterior)).evidence == posterior.evidence
    with pytest.raises(TypeError):
        prior["ill"] = 1


def test_a_likelihood_may_rule_hypotheses_out():
    assert Belief.uniform([4, 6, 8]).update(lambda sides: sides >= 5) == {4: 0, 6: 0.5, 8: 0.5}


def test_two_thousand_observations():
    belief = Belief.uniform([0.6, 0.4])
    for positive in np.arange(2000) < 1001:
        belief = belief.update({p: p if positive else 1 - p for p in belief})
    assert belief[0.6] == pytest.approx(9 / 13, rel=1e-9)
    assert belief.log_evidence == pytest.approx(999 * math.log(0.24) + math.log(0.26))


def test_extreme_log_likelihoods():
    prior = Belief.from_weights({"a": 1, "b": 3, "c": 0})
    sunk = prior.update(log_likelihood={"a": -5000, "b": 0, "c": 1e300})
    assert sunk["a"] == 0
    back = sunk.update(log_likelihood={"a": 0, "b": -5000, "c": -math.inf})
    assert back["a"] == pytest.approx(0.25)
    assert prior.update(log_likelihood=lambda _: -1e20)["a"] == pytest.approx(0.25)
    with pytest.raises(ImpossibleEvidenceError):
        prior.update({"a": 0, "b": 0, "c": 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Belief({"a": 0.1, "b": 0.8}), "sum to 1, got 0.9"),
        (lambda: Belief({}), "at least one"),
        (lambda: Belief({"a": -1, "b": 2}), r"probabilities\['a'\]"),
        (lambda: Belief.from_weights({"a": 0}), "above 0"),
        (lambda: Belief({"a": 1}).update({"b": 1}), "each of 'a'; got 'b'"),
        (lambda: Belief({"a": 1}).update({"a": math.nan}), r"likelihood\['a'\]"),
        (lambda: Belief({"a": 1}).update(log_likelihood={"a": math.inf}), "log_likelihood"),
        (lambda: Belief({"a": 1}).update(), "either"),
    ],
)
def test_bad_beliefs_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_probabilities_from_rows(frame):
    table = frame(ROWS)
    belief = bayes.conditional(table, "success", given={"treatment": "open"}, weights="count")
    assert belief == {False: 0.22, True: 0.78}
    assert belief.evidence == pytest.approx(350 / 800)
    assert bayes.marginal(table, "treatment") == {"keyhole": 0.4, "none": 0.2, "open": 0.4}
    joint = bayes.joint(table, ["treatment", "success"], weights=ROWS["count"])
    assert (joint["open", True], joint["none", True], len(joint)) == (273 / 800, 0, 6)


def test_conditions_that_no_row_meets():
    with pytest.raises(ValueError, match=r"no label 'opem'.*'open'"):
        bayes.conditional(ROWS, "success", given={"treatment": "opem"})
    with pytest.raises(ImpossibleEvidenceError, match="no row has"):
        bayes.conditional(ROWS, "count", given={"treatment": "none", "success": True})


def test_missing_cells_are_dropped_only_on_request():
    table = {"x": ["a", None, "b", "a"], "y": [1, 1, None, 0]}
    with pytest.raises(ValueError, match="'x' is missing in 1 of 4 rows"):
        bayes.marginal(table, "x")
    belief = bayes.conditional(table, "x", {"y": 1}, missing="drop")
    assert (belief, belief.evidence) == ({"a": 1, "b": 0}, 0.5)
