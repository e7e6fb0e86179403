"""The integers that a model's own code can read. It may treat a size apart by any of them."""

from __future__ import annotations

import types
from typing import Any

import numpy as np

from cfund.nn._compiled.code import is_pure
from cfund.nn._compiled.reads import Reads
from cfund.nn._slots import walk
from cfund.onnx._model import Model

_MOST_AXES = 8  # Of a constant that a loaded model may compare with a shape.


def _of_module(module: Any) -> list[Any]:
    if isinstance(module, Model):
        contents = module._contents
        branches = any(node.subgraphs() for node in contents.graph.nodes)
        return [x for x in contents.constants.values() if branches and x.size <= _MOST_AXES]
    tables = [] if module._is_built_in else map(vars, (module, *type(module).__mro__))
    return [x for table in tables for x in table.values()]


def _parts(x: Any) -> list[Any]:
    if type(x) is types.FunctionType and not is_pure(x):
        return [x.__code__, x.__defaults__, *map(x.__globals__.get, x.__code__.co_names)]
    if type(x) is types.CodeType:
        return list(x.co_consts)
    if type(x) is np.ndarray and x.size <= _MOST_AXES:
        return list(x.flat)
    return list(x) if isinstance(x, (tuple, frozenset)) else []


def mentioned_numbers(model: Any, reads: Reads) -> set[int]:
    """Return them. `reads` reaches further, but stops at code that cannot be compiled."""
    pending = [item for _, _, item in reads.items]
    pending += [x for _, module in walk(model) for x in _of_module(module)]
    seen: dict[int, Any] = {}
    while pending:
        if id(x := pending.pop()) not in seen:
            seen[id(x)] = x
            pending += _parts(x)
    numbers: list[Any] = [x for x in seen.values() if isinstance(x, (int, float, np.integer))]
    return {abs(int(x)) for x in numbers if abs(x) < 2**63 and x == int(x)}
