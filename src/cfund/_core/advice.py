"""What to tell a user whose code does something to a tracer that has no rule."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np


class Unsupported(TypeError, AttributeError):
    """A use of a tracer that has no rule. Being an AttributeError too keeps `hasattr` working."""


_DETACH = "nn.functional.detach(x) for a value that needs no gradient"
_INSTEAD = {
    "conversion to a NumPy array": (
        "np.stack to make one array of several, np.zeros_like(x, shape=...) for one to fill, and "
        + _DETACH
    ),
    "float()": f"the array itself, or {_DETACH}",
    "item": f"the array itself, or {_DETACH}",
    "tolist": f"np.unstack, or {_DETACH}",
    "convolve": "cfund.conv",
    "correlate": "cfund.conv",
    "sliding_window_view": "cfund.conv, or np.stack of slices",
    "fft": "a product with a matrix of sines and cosines, or nn.Conv1d with them as weights",
    "median": "np.sort and an index, or np.mean",
    "percentile": "np.sort and an index",
    "quantile": "np.sort and an index",
    "partition": "np.sort",
    "sort": "np.sort(x)",
    "interp": "nn.functional.interpolate",
    "gradient": "np.diff",
    "cumprod": "np.exp(np.cumsum(np.log(x)))",
    "insert": "np.concatenate",
    "delete": "an index of what remains",
    "block": "np.concatenate",
    "select": "np.where",
    "choose": "np.where",
    "piecewise": "np.where",
    "put": "x[index] = value",
    "copyto": "x[...] = value",
    "kron": "np.einsum and reshape",
    "cov": "np.mean and @",
    "nansum": "np.sum(np.where(np.isnan(x), 0, x))",
    "nanmean": "np.sum(np.where(np.isnan(x), 0, x)), divided by a count",
    "reduce": "np.sum, np.prod, np.max or nn.functional.logsumexp",
    "accumulate": "np.cumsum",
    "outer": "broadcasting",
    "view": "reshape",
    "permute": "transpose",
    "unsqueeze": "np.expand_dims",
    "detach": "nn.functional.detach(x)",
}


def nearest(use: str, supported: Iterable[Any]) -> str:
    """Return a sentence that names what works in place of `use`."""
    name, _, option = use.partition(" with ")
    if option:
        return f"Use {name} without {option}"
    parts = name.split(".")
    for part in reversed(parts):
        if part in _INSTEAD:
            return f"Use {_INSTEAD[part]}"
    import difflib

    names = {rule.__name__ for rule in supported if hasattr(np, rule.__name__)}
    close = difflib.get_close_matches(parts[-1], sorted(names), 1, cutoff=0.5)
    first = f"The nearest that works is np.{close[0]}. " if close else ""
    return f"{first}A module with its own vjp can do anything else"
