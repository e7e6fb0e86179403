"""An ONNX graph as plain data: putting it in order, cutting it and running it."""

from __future__ import annotations

import functools
import graphlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._core.tracer import Value
from cfund.onnx._limits import limited
from cfund.onnx._operators.table import Form, Operator, find


class Port(NamedTuple):
    """An input or an output, with what the file says of it."""

    name: str
    dtype: np.dtype[Any] | None = None
    shape: tuple[int | str, ...] | None = None  # Text stands for any size.

    def __repr__(self) -> str:
        shape = "" if self.shape is None else f" ({', '.join(map(str, self.shape))})"
        return self.name + ("" if self.dtype is None else f": {self.dtype}{shape}")


class Node(NamedTuple):
    """One use of an operator. An empty name is an input or an output that is left out."""

    kind: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    faults: tuple[str, ...] = ()  # What it asks for that is not supported.

    @property
    def operator(self) -> Operator:
        """Its entry in the table."""
        return find(self.kind, self.opset)

    @property
    def name(self) -> str:
        """That of its first output."""
        return next(filter(None, self.outputs))

    def subgraphs(self) -> dict[str, Graph]:
        """Return its branches or its body."""
        return {key: value for key, value in self.attributes.items() if type(value) is Graph}

    def reads(self) -> list[str]:
        """Return its inputs, and what its subgraphs take from around them."""
        outer = [name for graph in self.subgraphs().values() for name in graph.outer]
        return [name for name in self.inputs if name] + outer


# Takes a node and a function, which it calls to get the node's outputs.
Watcher = Callable[[Node, Callable[[], list[Value]]], list[Value]]


class Graph:
    """The nodes that lead from `inputs` to `outputs`, in order. Names are unique in a model."""

    def __init__(
        self, nodes: Iterable[Node], inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.nodes = _needed(list(nodes), set(inputs), outputs)
        last = {name: i for i, node in enumerate(self.nodes) for name in node.reads()}
        own = {*inputs, *[name for node in self.nodes for name in node.outputs]}
        # Constants, and for a subgraph the values around it.
        self.outer = [name for name in dict.fromkeys([*last, *outputs]) if name not in own]
        self._done_with: list[list[str]] = [[] for _ in self.nodes]
        for name in last.keys() - set(outputs):
            self._done_with[last[name]].append(name)

    def walk(self) -> Iterator[Node]:
        """Yield every node, each after those of its subgraphs."""
        for node in self.nodes:
            for graph in node.subgraphs().values():
                yield from graph.walk()
            yield node

    @functools.cached_property
    def data(self) -> set[str]:
        """The values that follow from the inputs, and not just from their shapes."""
        found = set(self.inputs)
        for node in self.walk():
            found.update(name for body in node.subgraphs().values() for name in body.inputs)
        for node in self.walk():
            used = [x for i, x in enumerate(node.inputs) if node.operator.role(i) is not Form]
            if node.subgraphs() or not found.isdisjoint(used):
                found.update(filter(None, node.outputs))
        return found

    @functools.cached_property
    def stages(self) -> list[Graph]:
        """The graph in parts, cut wherever a node looks at data that an earlier one has made.

        A part takes what it looks at as an input, so a size or a condition can have a plan.
        """
        data, stage_of = self.data, dict.fromkeys(self.inputs, -1)
        for node in self.nodes:  # What follows from constants alone is in every part that needs it.
            seen = {x for i, x in enumerate(node.inputs) if node.operator.looks_at(i)} & data
            if after := [stage_of[x] + (x in seen) for x in node.reads() if x in stage_of]:
                stage_of.update(dict.fromkeys(filter(None, node.outputs), max(0, *after)))
        last = max(stage_of.values(), default=0)
        stages, wanted = list[Graph](), list(dict.fromkeys(self.outputs))
        for stage in range(last, -1, -1) if last > 0 else ():
            own = [name for name in wanted if stage_of.get(name, 0) == stage]
            earlier = [name for name, its in stage_of.items() if its < stage]
            reads = {x for node in Graph(self.nodes, earlier, own).nodes for x in node.reads()}
            stages.insert(0, Graph(self.nodes, [x for x in earlier if x in reads], own))
            wanted += [name for name in stages[0].inputs if name not in wanted]
        return stages

    def run(
        self, outer: Mapping[str, Value], data: set[str], watch: Watcher, *inputs: Value
    ) -> list[Value]:
        """Return the outputs, for arrays or tracers. `data` is that of the outermost graph."""
        values = {name: outer[name] for name in self.outer}
        values.update(zip(self.inputs, inputs, strict=True))
        for node, done_with in zip(self.nodes, self._done_with, strict=True):
            results = watch(node, functools.partial(_outputs, node, values, data, watch))
            values.update(
                pair
                for pair in zip(node.outputs, results, strict=False)
                if pair[0] not in self.inputs
            )
            for name in done_with:
                del values[name]
        return [values[name] for name in self.outputs]


def _outputs(
    node: Node, values: Mapping[str, Value], data: set[str], watch: Watcher
) -> list[Value]:
    bodies = {
        key: functools.partial(g.run, values, data, watch) for key, g in node.subgraphs().items()
    }
    inputs = [values[name] if name else None for name in node.inputs]
    compute = functools.partial(
        node.operator, outputs=len(node.outputs), attributes=node.attributes | bodies
    )
    try:
        results = compute(inputs) if bodies else limited(compute, inputs, node.name in data)
        if len(results) < len(node.outputs):
            raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
    except (ArithmeticError, AttributeError, LookupError) as error:
        raise ValueError(f"{_described(node, inputs)} failed: {error}") from error
    except Exception as error:
        error.add_note(f"This was in {_described(node, inputs)}.")
        raise
    return results


def _described(node: Node, inputs: Sequence[Value]) -> str:
    shapes = ", ".join(str(x.shape) for x in inputs if hasattr(x, "shape"))
    return f"the {node.kind} that makes {node.name!r} from shapes {shapes}"


def _needed(nodes: list[Node], given: set[str], outputs: Sequence[str]) -> list[Node]:
    """Return the nodes that `outputs` need, in the file's order if that is a possible one."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.outputs if name not in given}
    pending, before = [makers[name] for name in outputs if name in makers], dict[int, list[int]]()
    while pending:
        if (i := pending.pop()) not in before:
            before[i] = [makers[name] for name in nodes[i].reads() if name in makers]
            pending += before[i]
    if all(j < i for i in before for j in before[i]):
        return [nodes[i] for i in sorted(before)]
    try:
        return [nodes[i] for i in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError as error:
        raise ValueError(f"{nodes[error.args[1][0]].name!r} is computed from itself") from None
