"""Whatever it is given, a public call returns something printable or raises cfund's own error."""

import contextlib

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier, DummyRegressor

from cfund import causal
from tests import odd_inputs
from tests.odd_inputs import ODD_CELLS, ODD_COLUMNS, SIZE, answers_or_explains

RNG = np.random.default_rng(0)
TABLE = {name: RNG.integers(2, size=SIZE) for name in ("t", "y", "z", "m")}
TABLE |= {"x": RNG.normal(size=SIZE), "n": RNG.integers(1, 9, size=SIZE)}
GRAPH = causal.Graph("z -> t -> m -> y; z -> y; x -> y")
FRONT_DOOR = causal.Graph("t -> m -> y; t <-> y").identify("t", "y")

ODD_VALUES = [
    *odd_inputs.ODD_VALUES,
    *("t", "y", "x", "n", "att", "ipw", "regression", "linear", ["x", "m"], [("x", "z")]),
    *(TABLE["x"], GRAPH, "t -> y", "y -> t", DummyClassifier(), DummyRegressor()),
]

QUESTION = {"table": TABLE, "treatment": "t", "outcome": "y", "confounders": ["z"]}
ENDS = {"treatment": "t", "outcome": "y"}
CALLS = {  # Each function, some good arguments, and the names of its other ones.
    "adjust": (causal.adjust, QUESTION, "graph unmeasured weights positive missing level"),
    "effect": (
        causal.effect,
        QUESTION | {"confounders": ["z", "x"]},
        "graph categorical squares interactions method target missing treated positive "
        "propensity_model outcome_model folds rng trim clip extrapolate level terms weights "
        "cluster by instrument control repeats unmeasured",
    ),
    "instrumented effect": (
        causal.effect,
        QUESTION | {"table": TABLE | {"z": TABLE["t"]}, "confounders": ["x"], "instrument": "z"},
        "weights cluster by treated",
    ),
    "compare": (causal.effect(**QUESTION).compare, {"a": 1, "b": 0}, ""),
    "subgroups": (causal.effect(**QUESTION, by="m").subgroup_difference, {"a": 1, "b": 0}, ""),
    "instruments": (GRAPH.instruments, ENDS, "among"),
    "difference": (causal.adjust(**QUESTION).difference, {"a": 1, "b": 0}, ""),
    "Graph": (causal.Graph, {"source": "t -> y; z; x; m"}, "latent bidirected"),
    "read": (causal.Graph.read, {"path": __file__}, "encoding"),
    "marked": (GRAPH.marked, {"mark": "latent"}, ""),
    "d_separated": (GRAPH.d_separated, {"a": "t", "b": "y"}, "given"),
    "open_path": (GRAPH.open_path, {"a": "t", "b": "y"}, "given"),
    "is_adjustment_set": (GRAPH.is_adjustment_set, ENDS, "confounders"),
    "adjustment_sets": (GRAPH.adjustment_sets, ENDS, "among include"),
    "identify": (GRAPH.identify, ENDS, "among"),
    "independencies": (GRAPH.independencies, {}, "among"),
    "test": (GRAPH.test, {"table": TABLE}, "unmeasured categorical weights missing alpha"),
    "evaluate": (FRONT_DOOR.evaluate, {"table": TABLE}, "do weights missing"),
    "estimand difference": (
        FRONT_DOOR.difference,
        {"table": TABLE, "a": 1, "b": 0, "resamples": 100},
        "positive weights missing level rng",
    ),
}
MISSING = st.sampled_from(["drop", "weight"])
TABLE_CALLS = [name for name, (_, arguments, _) in CALLS.items() if "table" in arguments]


@pytest.mark.parametrize("name", CALLS)
def test_each_odd_value_in_each_argument(name):
    function, good, others = CALLS[name]
    for argument in [*good, *others.split()]:
        for value in ODD_VALUES:
            answers_or_explains(function, **good | {argument: value})


@pytest.mark.parametrize("name", TABLE_CALLS)
def test_each_odd_column_in_each_role(name):
    function, good, others = CALLS[name]
    weights = {"weights": "n"} if "weights" in others else {}
    for role in ["t", "y", "z", *weights.values()]:
        for column in ODD_COLUMNS:
            answers_or_explains(function, **good | weights | {"table": TABLE | {role: column}})


@settings(max_examples=120)
@given(st.data())
def test_small_odd_tables_with_mixed_options(data):
    function, good, others = CALLS[data.draw(st.sampled_from(TABLE_CALLS))]
    rows = data.draw(st.sampled_from([0, 1, 2, 4, 9, 20, SIZE]))
    table = {name: column[:rows] for name, column in TABLE.items()}
    for role in data.draw(st.lists(st.sampled_from(list(TABLE)), max_size=2)):
        table[role] = (data.draw(st.sampled_from(ODD_CELLS)) * SIZE)[:rows]
    frame = data.draw(st.sampled_from([dict, pd.DataFrame, pl.DataFrame]))
    with contextlib.suppress(TypeError, OverflowError):  # Not every library holds every cell.
        table = frame(table)
    choices = {"weights": "n", "target": "att", "method": "ipw", "trim": 0.2}
    choices |= {"squares": "x", "categorical": "z", "clip": 0.1, "extrapolate": True}
    choices |= {"cluster": "n", "by": "m", "terms": "linear", "missing": data.draw(MISSING)}
    chosen = data.draw(st.lists(st.sampled_from([o for o in choices if o in others.split()])))
    answers_or_explains(function, **good | {"table": table} | {o: choices[o] for o in chosen})


WORDS = [*'tyzu{}[]=";,#\\\n', "->", "<-", "<->", "--", "dag", "latent", "exposure"]


@settings(max_examples=120)
@given(st.lists(st.sampled_from(WORDS), max_size=14).map(" ".join) | st.text(max_size=20))
def test_any_text_is_a_graph_or_a_clear_error(text):
    answers_or_explains(causal.Graph, source=text)
    try:
        graph = causal.Graph(text)
    except ValueError:
        return
    assert str(causal.Graph(str(graph))) == str(graph)


@settings(max_examples=100)
@given(st.lists(st.tuples(*map(st.sampled_from, ["tyzm", ["->", "<->"], "tyzm"])), max_size=6))
def test_any_small_graph_gives_an_answer_or_a_reason(edges):
    text = "t y " + " ".join(f"{a} {arrow} {b}" for a, arrow, b in edges if a != b)
    answers_or_explains(lambda: causal.Graph(text).identify("t", "y"))
    answers_or_explains(lambda: causal.Graph(text).identify("t", "y").evaluate(TABLE))
    answers_or_explains(lambda: causal.effect(TABLE, "t", "y", graph=text))
