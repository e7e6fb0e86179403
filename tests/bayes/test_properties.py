"""Whatever it is given, a public call returns something printable or raises cfund's own error."""

import contextlib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfund import bayes
from cfund.bayes import Belief, ConfusionMatrix, Network, Variable
from tests import odd_inputs
from tests.odd_inputs import ODD_CELLS, ODD_COLUMNS, SIZE, answers_or_explains

RNG = np.random.default_rng(0)
TABLE = {name: RNG.integers(2, size=SIZE) for name in "tyz"} | {"n": RNG.integers(1, 4, size=SIZE)}
EDGES = [("z", "t"), ("t", "y")]
NET = Network.fit(TABLE, EDGES)
EVEN = {"t": 0.5, "z": 0.5}
MATRIX = ConfusionMatrix(tp=9, fp=3, fn=1, tn=87)
CLASSES = ConfusionMatrix.from_labels(TABLE["n"], TABLE["n"][::-1])
ODD_VALUES = [
    *odd_inputs.ODD_VALUES,
    *(1e300, 2**61, [1e300, -1e300], "nan", "accuracy", [("y", "t"), ("t", "y")]),
    *({"t": cell, "z": cell} for cell in (0, 1e308, -1e308, np.nan, None, pd.NA, "a", [[1], 1])),
    *(pd.Series(EVEN), pd.Series([1, 1], ["t", "t"]), pd.DataFrame(TABLE), {0: [1]}, {(): 1}),
]


def built(**arguments):
    return Network([Variable("z", [0, 1], [0.5, 0.5]), Variable(**arguments)]).marginals()


def updated(kind, **data):
    """Take a prior's own arguments, and use it."""

    def use(**parameters):
        posterior = kind(**parameters).update(**data)
        return posterior, posterior.mean, posterior.evidence

    return use


ROWS, COUNTED = {"table": TABLE}, "weights missing"
SCORED = {"true": TABLE["t"], "scores": TABLE["n"], "positive": 1}
PRIORS = {
    bayes.Beta: ({"alpha": 1, "beta": 1}, {"successes": 2, "failures": 1}),
    bayes.Gamma: ({"shape": 1, "rate": 1}, {"counts": [1, 2], "exposure": 1}),
    bayes.Normal: ({"mean": 0, "std": 1, "noise": 1}, {"values": [1, 2]}),
    bayes.NormalGamma: ({"mean": 0, "count": 1, "shape": 1, "rate": 1}, {"values": [1, 2]}),
    bayes.Dirichlet: ({"alpha": EVEN}, {"observed": ["t"]}),
}
CHAIN = bayes.HiddenMarkov(EVEN, [[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.3], [0.1, 0.9]])
CALLS = [  # Each function, some good arguments, and the names of its other ones.
    (Belief, {"probabilities": EVEN}, ""),
    (Belief.from_weights, {"weights": EVEN}, ""),
    (Belief.uniform, {"hypotheses": ["t"]}, ""),
    (Belief(EVEN).update, {}, "likelihood log_likelihood"),
    (bayes.conditional, ROWS | {"column": "y", "given": {"t": 1}}, COUNTED),
    (bayes.marginal, ROWS | {"column": "y"}, COUNTED),
    (bayes.joint, ROWS | {"columns": ["t", "y"]}, COUNTED),
    *((updated(kind, **data), prior, "") for kind, (prior, data) in PRIORS.items()),
    *((kind(**prior).update, data, "") for kind, (prior, data) in PRIORS.items()),
    *((kind(**prior).interval, {}, "level") for kind, (prior, _) in PRIORS.items()),
    (bayes.Beta().predictive, {}, "trials"),
    (bayes.Gamma(1, 1).predictive, {}, "exposure"),
    (bayes.Dirichlet(EVEN).predictive, {}, "trials"),
    (bayes.Dirichlet(EVEN).marginal, {"label": "t"}, ""),
    (ConfusionMatrix, {"tp": 1, "fp": 0, "fn": 0, "tn": 2}, ""),
    (ConfusionMatrix.from_rates, {"prevalence": 0.1, "recall": 0.9, "false_alarm": 0.1}, ""),
    (
        ConfusionMatrix.from_labels,
        {"true": TABLE["t"], "predicted": TABLE["y"], "positive": 1},
        "labels weights",
    ),
    (MATRIX.at_prevalence, {"prevalence": 0.1}, ""),
    (MATRIX.interval, {"metric": "recall"}, "level"),
    (MATRIX.at_prevalence(0.01).interval, {"metric": "precision"}, "level"),
    (CLASSES.per_class, {"metric": "f1"}, ""),
    (CLASSES.average, {"metric": "f1"}, "kind"),
    (CLASSES.interval, {"metric": "f1"}, "level"),
    (bayes.threshold_for_cost, SCORED | {"miss": 2, "false_alarm": 1}, "prevalence weights"),
    (bayes.threshold_for_recall, SCORED | {"recall": 0.9}, "weights"),
    (Network, {}, "variables"),
    (built, {"name": "t", "states": [0, 1], "table": np.eye(2), "parents": ["z"]}, ""),
    (built, {"name": "t", "states": [0, 1], "table": [0.5, 0.5]}, ""),
    (Network.read, {"path": "net.bif"}, "encoding max_bytes"),
    (NET.write, {"path": "net.bif"}, ""),
    (Network.fit, ROWS | {"parents": EDGES}, f"states pseudocount {COUNTED}"),
    (Network.fit, ROWS | {"parents": EDGES, "missing": "em"}, "rng weights"),
    (Network.learn, ROWS | {"max_parents": 1}, f"states required forbidden rng {COUNTED}"),
    (NET.log_likelihood, ROWS, "ignore"),
    (bayes.HiddenMarkov, {"initial": EVEN, "transition": np.eye(2)}, "emission"),
    *((m, {"observations": [0, 1]}, "") for m in (CHAIN.smooth, CHAIN.most_probable)),
    *((m, {}, "likelihood log_likelihood") for m in (CHAIN.filter, CHAIN.log_likelihood)),
    (CHAIN.step, {"belief": CHAIN.initial, "observation": 0}, ""),
    (CHAIN.predict, {"belief": CHAIN.initial}, "steps"),
    (CHAIN.fit, {"sequences": [0, 1, 1]}, "fixed prior_rows"),
    (bayes.shift_prevalence, {"probabilities": [0.2, 0.7, 0.6]}, "source target labels"),
    (NET.update, ROWS, f"prior_rows {COUNTED}"),
    *((method, {"variable": "t"}, "") for method in (NET.states, NET.parents, NET.table)),
    (NET.query, {"target": "y"}, "evidence do"),
    *((method, {"evidence": {"y": 1}}, "do") for method in (NET.marginals, NET.most_probable)),
    *((method, {"evidence": {"y": 1}}, "do") for method in (NET.probability, NET.log_probability)),
    (NET.sample, {"n": 2}, "evidence do rng"),
    (NET.predict_proba, ROWS | {"target": "y"}, "ignore impossible"),
]
TABLE_CALLS = [call for call in CALLS if call[1].get("table") is TABLE]
COLUMN_ARGUMENTS = {"true", "predicted", "scores", "weights", "counts", "values", "observed"}
COLUMN_ARGUMENTS |= {"observations", "sequences", "probabilities"}


def each(calls):
    names = [function.__qualname__ for function, _, _ in calls]
    return pytest.mark.parametrize(("function", "good", "others"), calls, ids=names)


@each(CALLS)
def test_each_odd_value_in_each_argument(function, good, others, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    NET.write("net.bif")
    for argument in [*good, *others.split()]:
        for value in ODD_VALUES + ODD_COLUMNS * (argument in COLUMN_ARGUMENTS):
            if not (callable(value) and "likelihood" in argument):  # Its errors are its own.
                answers_or_explains(function, **good | {argument: value})


@each(TABLE_CALLS)
def test_each_odd_column_in_each_role(function, good, others):
    weights = {"weights": "n"} if "weights" in others else {}
    for role in "tyn":
        for column in ODD_COLUMNS:
            table = {name: TABLE[name] for name in "tyn" + "z" * bool(weights)} | {role: column}
            answers_or_explains(function, **good | weights | {"table": table})


@settings(max_examples=150)
@given(st.data())
def test_small_odd_frames(data):
    function, good, others = data.draw(st.sampled_from(TABLE_CALLS))
    rows = data.draw(st.sampled_from([0, 1, 2, 9, SIZE]))
    table = {name: column[:rows] for name, column in TABLE.items()}
    for role in data.draw(st.lists(st.sampled_from(list(TABLE)), max_size=2)):
        table[role] = (data.draw(st.sampled_from(ODD_CELLS)) * SIZE)[:rows]
    with contextlib.suppress(TypeError, OverflowError):  # Not every library holds every cell.
        table = data.draw(st.sampled_from([pd.DataFrame, pl.DataFrame]))(table)
    choices = {"missing": "drop", "weights": "n", "pseudocount": 0, "impossible": "nan"}
    chosen = {o: choices[o] for o in others.split() if o in choices and data.draw(st.booleans())}
    answers_or_explains(function, **good | {"table": table} | chosen)


@settings(max_examples=20)
@given(st.tuples(*[st.sampled_from([0, 1, 7, 10**9])] * 4), st.sampled_from([0, 1e-9, 0.3, 1]))
def test_any_counts_print_at_any_prevalence(cells, prevalence):
    counts = dict(zip(("tp", "fp", "fn", "tn"), cells, strict=True))
    answers_or_explains(lambda: str(ConfusionMatrix(**counts)))
    answers_or_explains(lambda: str(ConfusionMatrix(**counts).at_prevalence(prevalence)))
