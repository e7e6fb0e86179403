"""A structure, from any of the ways in which users write one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cfund.bayes._arguments import distinct


def parent_lists(structure: Any, argument: str) -> dict[str, tuple[str, ...]]:
    """Return every variable's parents, from such a mapping, (parent, child) pairs or a graph."""
    if hasattr(structure, "to_networkx"):  # A Network, or a causal.Graph.
        structure = structure.to_networkx()
    if hasattr(structure, "is_directed"):
        if not structure.is_directed():
            raise TypeError(f"{argument} must be a directed graph, got {type(structure).__name__}")
        for first, second in structure.graph.get("bidirected", ()):
            raise ValueError(
                f"{argument} has {first} <-> {second}, which a network cannot hold. Give the "
                "common cause a node, or ask causal.Graph.identify for the effect"
            )
        structure = structure.pred
    if not isinstance(structure, Mapping):
        if isinstance(structure, str) or not np.iterable(structure):
            raise TypeError(
                f"{argument} must be a mapping, a list of edges or a graph, got {structure!r}"
            )
        edges, structure = structure, {}
        for edge in sorted(edges, key=str) if isinstance(edges, (set, frozenset)) else edges:
            if (
                not isinstance(edge, (tuple, list))
                or [isinstance(n, str) for n in edge] != [True] * 2
            ):
                raise TypeError(
                    f"{argument} must hold (parent, child) pairs of names, got {edge!r}"
                )
            structure.setdefault(edge[0], {})
            structure.setdefault(edge[1], {})[edge[0]] = None
    parents = {
        name: distinct(given, f"the parents of {name!r}") for name, given in structure.items()
    }
    roots = {root: () for given in parents.values() for root in given if root not in parents}
    return roots | parents
