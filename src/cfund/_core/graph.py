"""The operations of one call as a list, which can run again on other arrays."""

from __future__ import annotations

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from cfund._checks import Array
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value


class Node(NamedTuple):
    """An operation, and the places of its operands and outputs among a graph's values."""

    op: Op
    operands: Any  # Picks them from the values, as a sequence.
    outputs: int | slice
    spent: list[int]  # The values that nothing after it needs.


class Graph(NamedTuple):
    """Operations in their order, over a list of values that starts with the inputs."""

    constants: list[Any]  # The values after the inputs, with None for those to be computed.
    nodes: list[Node]
    outputs: list[int]

    def run(self, *inputs: Array) -> list[Any]:
        """Return the outputs for inputs of the recorded shapes and dtypes."""
        values = [*inputs, *self.constants]
        for op, operands, outputs, spent in self.nodes:
            values[outputs] = op.run(*operands(values))
            for place in spent:
                values[place] = None
        return [values[place] for place in self.outputs]


class Recorder(Interpreter):
    """Lists what is done with some inputs. A tracer's tag is its place among the values."""

    def __init__(self) -> None:
        super().__init__()
        self._values: list[Any] = []
        self._nodes: list[Node] = []
        self._input_count = 0
        self._last_uses: dict[int, list[int]] = {}  # The `spent` of each value's last node.

    def input(self, array: Array) -> Tracer:
        """Return the tracer of the next input. All of them come before any operation."""
        self._input_count += 1
        return Tracer(self, array, self._place(None))

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str:
        return "its place in the graph"

    def _place(self, x: Value) -> int:
        if self.owns(x):
            return x.tag  # type: ignore[no-any-return]
        self._values.append(x)
        return len(self._values) - 1

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        y = op.run(*[x.value if self.owns(x) else x for x in operands])
        places = list(map(self._place, operands))
        pick = itemgetter(*places) if places[1:] else itemgetter(slice(places[0], places[0] + 1))
        parts = y if type(y) is tuple else (y,)
        tracers = tuple(Tracer(self, part, self._place(None)) for part in parts)
        first = tracers[0].tag
        node = Node(op, pick, slice(first, first + len(y)) if parts is y else first, [])
        self._nodes.append(node)
        self._last_uses.update({x.tag: node.spent for x in operands if self.owns(x)})
        return tracers if parts is y else tracers[0]

    def graph(self, outputs: Sequence[Value]) -> Graph:
        """Return the graph that computes `outputs`."""
        places = list(map(self._place, outputs))
        for place, spent in self._last_uses.items():
            if place >= self._input_count and place not in places:
                spent.append(place)
        return Graph(self._values[self._input_count :], self._nodes, places)
