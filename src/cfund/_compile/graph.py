"""A call of a model as data: operations in their order, over values that never change."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cfund._checks import Array
from cfund._compile.sources import Source
from cfund._core.axes import Shape

_Made = TypeVar("_Made")


class NotCompiled(Exception):
    """Says why a call has to run eagerly."""


class Var:
    """An array of which only the shape and the dtype are known."""

    _last: dict[str, tuple[object, Any]]  # Only with a source.

    __slots__ = ("_last", "dtype", "is_static", "needs", "node", "shape", "source", "uses")

    def __init__(self, shape: Shape, dtype: np.dtype[Any], needs: bool = False) -> None:
        self.shape, self.dtype = shape, dtype
        self.needs = needs  # Whether its gradient is wanted.
        self.node: Node | None = None  # What computes it.
        self.source: Source | None = None  # Where else it comes from, if it is no input.
        self.is_static = False  # Whether it is the same at each call, for as long as weights are.
        self.uses = 1  # How many operands and outputs it is; see `Graph.pruned`.

    @classmethod
    def of(cls, source: Source, needs: bool = False) -> Var:
        """Return the value that `source` gives. It is static unless it is being trained."""
        array = source.get()
        var = cls(array.shape, array.dtype, needs)
        var.source, var.is_static, var._last = source, not needs, {}
        return var

    def recall(self, purpose: str, given: object, make: Callable[[], _Made]) -> _Made:
        """Return what `make` gave the last time for this purpose, if that was `given` the same.

        A weight's value serves the plans of every shape, which so do the work on it only once.
        """
        last = self._last.get(purpose)
        if last is None or last[0] != given:
            last = self._last[purpose] = given, make()
        return last[1]

    def constant(self) -> Array | None:
        """Return the array, if neither data nor weights decide it."""
        return self.source.get() if self.source and not self.source.weights() else None

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True


class Node:
    """An operation on `operands`, which are each a `Var`, a Python number or None."""

    __slots__ = ("label", "op", "operands", "outputs")

    def __init__(self, op: Any, operands: Sequence[Any], outputs: list[Var], label: Any) -> None:
        self.op, self.operands, self.outputs = op, operands, outputs
        self.label = label  # The module that it came from, for a profile.
        for output in outputs:
            output.node = self


class Graph(NamedTuple):
    """Nodes, each after those that it takes from."""

    nodes: list[Node]
    outputs: list[Var]

    def pruned(self) -> Graph:
        """Return the graph without the nodes that nothing needs, and count each value's uses."""
        for node in self.nodes:
            for x in (*node.operands, *node.outputs):
                if type(x) is Var:
                    x.uses = 0
        _count(self.outputs)
        needed = []
        for node in reversed(self.nodes):
            outputs = node.outputs
            if outputs[0].uses or node.op.is_check or any(y.uses for y in outputs[1:]):
                needed.append(node)
                _count(node.operands)
            else:
                node.outputs = []
        return Graph(needed[::-1], self.outputs)

    def unlink(self) -> None:
        """Drop the values' links to their nodes, which only rules need. They make cycles."""
        for node in self.nodes:
            for y in node.outputs:
                y.node = None


def _count(operands: Iterable[Any]) -> None:
    for x in operands:
        if type(x) is Var:
            x.uses += 1
