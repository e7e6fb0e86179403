"""Telling a model's weights from the other constants, which a file keeps in the same way.

Training the 0.5 of a formula, or the epsilon of a norm, would spoil a model. So a constant is a
weight only if it stands where a layer has one, or if the exporter says that it was one.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund.onnx._graph import Graph
from cfund.onnx._operators.table import Form, Statistic, Term, Weight
from cfund.onnx._origins import BUFFER, CONSTANT, PARAMETER
from cfund.onnx._reading import Reader

_SETTING = "setting"
_ATTRIBUTE_PATH = re.compile(r"(?![\d.]+$)\w+(\.\w+)+")
_MADE_UP = re.compile(r"(?<![a-z])(const|constant|tmp)(?![a-z])", re.IGNORECASE)
_STATISTIC = re.compile(r"(.*\.)?((running|moving|pixel|image)_)?(mean|std|var|variance)")


def _roles(graph: Graph) -> dict[str, set[Any]]:
    """Return the roles that each value has, by itself or through what is made of constants."""
    nodes, data = list(graph.walk()), graph.data
    roles = collections.defaultdict[str, set[Any]](set)
    for node in reversed(nodes):
        later = {role for y in node.outputs for role in roles[y]}
        for i, name in enumerate(node.inputs):
            if node.operator.looks_at(i):
                roles[name].add(_SETTING)
            elif node.name in data:
                roles[name].add(node.operator.role(i))
            elif node.operator.role(i) is not Form:
                roles[name] |= {Term if role is Weight else role for role in later}
    return roles


def kinds(reader: Reader, graph: Graph, arrays: Mapping[str, Array]) -> dict[str, str]:
    """Return `PARAMETER` or `BUFFER` for each constant that is one."""
    model, roles, found = reader.model, _roles(graph), {}
    declared = reader.origins.kinds
    is_exporter_silent = not declared.keys() & arrays.keys()
    for name, array in arrays.items():
        if array.dtype.kind != "f" or _SETTING in roles[name] or not array.size:
            continue
        is_initializer = name in reader.initializers and is_exporter_silent
        is_named = (_ATTRIBUTE_PATH.fullmatch(name) and not _MADE_UP.search(name)) or (
            is_initializer and model.producer_name == "pytorch" and name.isidentifier()
        )
        stands_as_weight = Weight in roles[name] or (Term in roles[name] and array.size > 1)
        is_statistic = is_exporter_silent and _STATISTIC.fullmatch(name)
        if is_statistic or Statistic in roles[name] or declared.get(name) == BUFFER:
            found[name] = BUFFER
        elif declared.get(name) == PARAMETER or (is_named and is_exporter_silent):
            found[name] = PARAMETER if _is_finite(array) else BUFFER
        elif declared.get(name) == CONSTANT:
            continue
        elif stands_as_weight and _is_finite(array) and (is_initializer or not _is_filler(array)):
            found[name] = PARAMETER
    return found


def _is_finite(array: Array) -> bool:
    """Tell a weight from a mask of attention."""
    return bool(np.isfinite(array).all())


def _is_filler(array: Array) -> bool:
    """Tell whether an exporter may have made it, for a weight that a layer does not have."""
    return array.flat[0] in (0, 1) and bool(np.all(array == array.flat[0]))
