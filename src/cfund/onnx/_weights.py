"""Telling a model's weights from the other constants, which a file keeps in the same way.

Training the 0.5 of a formula, or the epsilon of a norm, would spoil a model. So a constant is a
weight only if it stands where a layer has one, or if the exporter says that it was one.
Where the exporter says nothing, a buffer shows only by its name, or by normalising the input.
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
from cfund.onnx._origins import BUFFER, CONSTANT, LIKELY_BUFFER, PARAMETER
from cfund.onnx._reading import Reader

_SETTING, _ON_INPUT = "setting", "on the input"
_ARITHMETIC = "Add", "Sub", "Mul", "Div"
_ATTRIBUTE_PATH = re.compile(r"(?![\d.]+$)\w+(\.\w+)+")
_MADE_UP = re.compile(r"(?<![a-z])(const|constant|tmp)(?![a-z])", re.IGNORECASE)

# The words by which the last part of a name tells a parameter, and else a buffer.
_LEARNT = {"weight", "weights", "w", "kernel", "bias", "b", "gamma", "beta", "gain", "log"}
_LEARNT |= {"embed", "embedding", "token"}
_KEPT = {"mean", "means", "mu", "std", "stds", "istd", "stddev", "sigma", "var", "variance"}
_KEPT |= {"running", "moving", "buffer", "pe", "freq", "mask", "window", "basis", "fb", "anchors"}


def _words(name: str) -> set[str]:
    last = name.rpartition(".")[2]
    return set(re.findall("[a-z]+", last.lower())) if last.isidentifier() else set()


def _before_any_layer(graph: Graph) -> set[str]:
    """Return the data that is still on its way to the first layers."""
    nodes, fresh, leads_on = list(graph.walk()), set(graph.inputs), set[str]()
    layers = {
        node.name
        for node in nodes
        if node.kind not in _ARITHMETIC
        and any(
            node.operator.role(i) in (Weight, Term) and name not in graph.data
            for i, name in enumerate(node.inputs)
        )
    }
    for node in nodes:
        if node.name not in layers and fresh.issuperset(graph.data.intersection(node.inputs)):
            fresh.update(node.outputs)
    for node in reversed(nodes):
        if node.name in layers or not leads_on.isdisjoint(node.outputs):
            leads_on.update(node.inputs)
    return fresh & leads_on


def _roles(graph: Graph) -> dict[str, set[Any]]:
    """Return the roles that each value has, by itself or through what is made of constants."""
    early, roles = _before_any_layer(graph), collections.defaultdict[str, set[Any]](set)
    for node in reversed(list(graph.walk())):
        later = {role for y in node.outputs for role in roles[y]}
        for i, name in enumerate(node.inputs):
            if node.operator.looks_at(i):
                roles[name].add(_SETTING)
            elif node.name in graph.data:
                roles[name].add(node.operator.role(i))
                if node.kind in _ARITHMETIC and node.name in early:
                    roles[name].add(_ON_INPUT)
            elif node.operator.role(i) is not Form:
                roles[name] |= {Term if role is Weight else role for role in later}
    return roles


def kinds(reader: Reader, graph: Graph, arrays: Mapping[str, Array]) -> dict[str, str]:
    """Return `PARAMETER`, `BUFFER` or `LIKELY_BUFFER` for each constant that is one."""
    roles, declared, found = _roles(graph), reader.origins.kinds, {}
    is_exporter_silent = not declared.keys() & arrays.keys()
    floats = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    # PyTorch stores no parameter in a Constant node, though a later tool may move them all there.
    is_pytorchs = reader.model.producer_name == "pytorch" and bool(reader.initializers & {*floats})
    for name, array in floats.items():
        if _SETTING in roles[name] or not array.size or declared.get(name) == CONSTANT:
            continue
        is_initializer = name in reader.initializers
        is_named = (_ATTRIBUTE_PATH.fullmatch(name) and not _MADE_UP.search(name)) or (
            is_initializer and is_pytorchs and name.isidentifier()
        )
        stands_as_weight = Weight in roles[name] or (Term in roles[name] and array.size > 1)
        is_plausible = (is_initializer and is_exporter_silent) or not _is_filler(array)
        if Statistic in roles[name] or declared.get(name) == BUFFER:
            found[name] = BUFFER
        elif declared.get(name) == PARAMETER or (is_named and is_exporter_silent):
            found[name] = PARAMETER if _is_finite(array) else BUFFER
        elif stands_as_weight and _is_finite(array) and is_plausible:
            found[name] = PARAMETER
        if is_exporter_silent and found.get(name) == PARAMETER:
            words = _words(name)
            looks_kept = (words & _KEPT or _ON_INPUT in roles[name]) and not words & _LEARNT
            if looks_kept or (is_pytorchs and not is_initializer):
                found[name] = LIKELY_BUFFER
    return found


def _is_finite(array: Array) -> bool:
    """Tell a weight from a mask of attention."""
    return bool(np.isfinite(array).all())


def _is_filler(array: Array) -> bool:
    """Tell whether an exporter may have made it, for a weight that a layer does not have."""
    return array.flat[0] in (0, 1) and bool(np.all(array == array.flat[0]))
