"""Odd arguments and columns for property tests, and the bar that every call must meet."""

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

import cfund

SIZE = 60
BITS = np.random.default_rng(1).integers(2, size=SIZE)

ODD_VALUES = [
    *(None, True, 0, 1, -1, 2**70, 0.0, 0.3, 0.5, 1e-300, 1 - 1e-16, np.nan, np.inf, 1j, pd.NA),
    *("", "z", "nowhere", b"t", "drop", Path("nowhere"), nx.Graph(), nx.DiGraph()),
    *([], ["z"], ["z", "z"], [["z"]], [(["x"], "z")], [None], ("t",)),
    *((0.1, 0.9), {"z"}, {}, {"t": 1}, {"t": [1]}, {"t": np.ones(2)}, object(), len, int),
    *(np.array(1), np.array(["z"]), np.ones(2), np.ones(SIZE), np.ones((SIZE, 2))),
    *(pd.Series(["z"]), pl.Series(["z"])),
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
    *(BITS.astype(code) for code in ("?", "i1", "u8", ">i4", "f2", "g", "c8", "S1", "U1")),
    *(BITS.astype(code) for code in ("M8[D]", "m8[s]", "O", "V8")),
    *(pd.Series(BITS).astype(code) for code in ("category", "Int8", "boolean", "string")),
    *(pl.Series(BITS).cast(kind) for kind in (pl.Boolean, pl.String, pl.Date, pl.Decimal(9))),
    *(np.ones((SIZE, 1)), np.ones(SIZE - 1), np.ma.masked_equal(BITS, 0), 1, None, "text"),
]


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
    assert text.isascii() or not repr(arguments).isascii() or "path" in arguments
