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
        "np.stack to make one array of several, np.zeros_like(x, shape=...) for one to fill, "
        f"nn.functional.embedding(x, table) for table[x], and {_DETACH}"
    ),
    "float()": f"the array itself, or {_DETACH}",
    "item": f"the array itself, or {_DETACH}",
    "tolist": f"np.unstack, or {_DETACH}",
    "convolve": "cfund.conv",
    "correlate": "cfund.conv",
    "sliding_window_view": "cfund.conv, or np.stack of slices",
    "fft": "a product with a matrix of sines and cosines, or nn.Conv1d with them as weights",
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
    "choose": "np.where",
    "piecewise": "np.where",
    "put": "x[index] = value",
    "copyto": "x[...] = value",
    "kron": "np.einsum and reshape",
    "cov": "np.mean and @",
    "nanmax": "np.max with where=~np.isnan(x) and initial=",
    "nanmin": "np.min with where=~np.isnan(x) and initial=",
    "reduce": "np.sum, np.prod, np.max or nn.functional.logsumexp",
    "accumulate": "np.cumsum",
    "outer": "broadcasting",
    "view": "reshape",
    "permute": "transpose",
    "unsqueeze": "np.expand_dims",
    "detach": "nn.functional.detach(x)",
    "contiguous": "the array itself",
    "expand": "np.broadcast_to",
    "chunk": "np.array_split",
    "clamp": "clip",
    "masked_fill": "np.where",
    "float": "astype",
}
_TORCH_OPTIONS = {"dim=": "axis=", "keepdim=": "keepdims=", "unbiased=": "ddof="}


def nearest(use: str, supported: Iterable[Any]) -> str:
    """Return a sentence that names what works in place of `use`."""
    name, _, option = use.partition(" with ")
    if option in _TORCH_OPTIONS:
        return f"NumPy calls it {_TORCH_OPTIONS[option]}"
    if option:
        return f"Use {name} without {option}"
    parts = name.split(".")
    for part in reversed(parts):
        if part in _INSTEAD:
            return f"Use {_INSTEAD[part]}"
    import difflib

    names = {rule.__name__ for rule in supported if hasattr(np, rule.__name__)}
    close = difflib.get_close_matches(parts[-1], sorted(names - {parts[-1]}), 1, cutoff=0.7)
    first = f"The nearest that works is np.{close[0]}. " if close else ""
    return f"{first}A module with its own vjp can do anything else"
