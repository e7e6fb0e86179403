"""Whatever it is given, a public call returns something printable or raises cfund's own error."""

import contextlib
import datetime
import traceback
import warnings
from decimal import Decimal
from itertools import islice
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier, DummyRegressor

import cfund
from cfund import causal

SIZE = 60
RNG = np.random.default_rng(0)
TABLE = {name: RNG.integers(2, size=SIZE) for name in ("t", "y", "z", "m")}
TABLE |= {"x": RNG.normal(size=SIZE), "n": RNG.integers(1, 9, size=SIZE)}
GRAPH = causal.Graph("z -> t -> m -> y; z -> y; x -> y")
FRONT_DOOR = causal.Graph("t -> m -> y; t <-> y").identify("t", "y")

ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**70, 0.0, 0.3, 0.5, 1e-300, 1 - 1e-16, np.nan, np.inf, 1j, pd.NA),
    *("", "t", "y", "x", "n", "nowhere", b"t", "drop", "att", "ipw", "regression", "linear"),
    *([], ["z"], ["z", "z"], ["x", "m"], [["z"]], [("x", "z")], [(["x"], "z")], [None], ("t",)),
    *((0.1, 0.9), {"z"}, {}, {"t": 1}, {"t": [1]}, {"t": np.ones(2)}, object(), len, int),
    *(np.array(1), np.array(["z"]), np.ones(2), np.ones(SIZE), np.ones((SIZE, 2)), TABLE["x"]),
    *(pd.Series(["z"]), pl.Series(["z"]), GRAPH, "t -> y", "y -> t", nx.Graph(), nx.DiGraph()),
    *(DummyClassifier(), DummyRegressor(), Path("nowhere")),
]
ODD_CELLS = [
    *([0], [1.5], [None], [np.nan, 0, 1], [np.inf, 0], [1e49, 0], [1e300, 1], [1e-300, 0]),
    *([True, False], [True, None, False], ["a", "b"], ["no", "yes"], ["a", 1], ["", "a", None]),
    *([1j, 2j], [[0], [1]], [{}, {}], [(0, 1), (1, 0)], [2**63, 0], [b"a", b"b"]),
    *([Decimal(1), Decimal("0.5")], [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)]),
    *([0] * (SIZE - 1) + [1], [0] * (SIZE - 2) + [1, 1], list(range(SIZE)), [-1, 1], [0.25, 0.5]),
]
ODD_COLUMNS = [
    *((cells * SIZE)[:SIZE] for cells in ODD_CELLS),
    *(TABLE["t"].astype(code) for code in ("?", "i1", "u8", ">i4", "f2", "g", "c8", "S1", "U1")),
    *(TABLE["t"].astype(code) for code in ("M8[D]", "m8[s]", "O", "V8")),
    *(pd.Series(TABLE["m"]).astype(code) for code in ("category", "Int8", "boolean", "string")),
    *(pl.Series(TABLE["z"]).cast(kind) for kind in (pl.Boolean, pl.String, pl.Date, pl.Decimal(9))),
    *(np.ones((SIZE, 1)), np.ones(SIZE - 1), np.ma.masked_equal(TABLE["t"], 0), 1, None, "text"),
]

QUESTION = {"table": TABLE, "treatment": "t", "outcome": "y", "confounders": ["z"]}
ENDS = {"treatment": "t", "outcome": "y"}
CALLS = {  # Each function, some good arguments, and the names of its other ones.
    "adjust": (causal.adjust, QUESTION, "graph weights positive missing level"),
    "effect": (
        causal.effect,
        QUESTION | {"confounders": ["z", "x"]},
        "graph categorical squares interactions method target missing treated positive "
        "propensity_model outcome_model folds rng trim clip extrapolate level",
    ),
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
    "test": (GRAPH.test, {"table": TABLE}, "categorical weights missing alpha"),
    "evaluate": (FRONT_DOOR.evaluate, {"table": TABLE}, "do weights missing"),
    "estimand difference": (
        FRONT_DOOR.difference,
        {"table": TABLE, "a": 1, "b": 0, "resamples": 100},
        "positive weights missing level rng",
    ),
}
TABLE_CALLS = [name for name, (_, arguments, _) in CALLS.items() if "table" in arguments]


def answers_or_explains(function, **arguments):
    """Also require ASCII, which any pipe or console can print."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            result = function(**arguments)
            text = repr(list(islice(result, 10)) if hasattr(result, "__next__") else result)
        except OSError:
            return
        except (ValueError, TypeError) as error:
            origin = traceback.extract_tb(error.__traceback__)[-1]
            ours = Path(origin.filename).is_relative_to(Path(cfund.__file__).parent)
            if not (ours and origin.line.startswith("raise")):
                raise
            text = str(error)
    assert text.isascii() or not repr(arguments).isascii() or function == causal.Graph.read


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
    choices = {"missing": "drop", "weights": "n", "target": "att", "method": "ipw", "trim": 0.2}
    choices |= {"squares": "x", "categorical": "z", "clip": 0.1, "extrapolate": True}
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
