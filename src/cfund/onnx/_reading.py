"""From ONNX's messages to a `Graph`, with a note of all that is not supported."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import cfund.onnx._operators  # noqa: F401 (It fills the table.)
from cfund._checks import Array
from cfund.onnx._files import LARGEST_WEIGHTS, array_of, bytes_of, dtype_of, package
from cfund.onnx._graph import Graph, Node, Port
from cfund.onnx._operators.table import NEWEST, OLDEST, DType, find
from cfund.onnx._origins import Origins, is_copy

# ONNX itself defines these by other operators.
SPELT_OUT = ["Attention", "RotaryEmbedding", "MeanVarianceNormalization", "CenterCropPad"]
SPELT_OUT += ["HannWindow", "HammingWindow", "BlackmanWindow", "SwiGLU", "GeGLU"]

_MOST_NODES = 1_000_000
_DEEPEST_CALLS = 100
_STANDARD = ("", "ai.onnx")
_PLAIN_CONSTANTS = {"value_float": np.float32, "value_int": np.int64}

_Scope = collections.ChainMap[str, str]  # Our unique name for each of the file's.


def _all_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _inlined(model: Any) -> Any:
    """Return the model with no calls of functions, be they its own or ONNX's."""
    bodies = {(f.domain, f.name): f.node for f in model.functions}
    sizes = dict[tuple[str, str], int]()

    def size(nodes: Sequence[Any], depth: int = 0) -> int:
        calls = [(node.domain, node.op_type) for node in _all_nodes(nodes)]
        for call in set(calls) & bodies.keys():
            if call not in sizes:
                if depth > _DEEPEST_CALLS:
                    raise ValueError(f"its functions call each other over {_DEEPEST_CALLS} deep")
                sizes[call] = _MOST_NODES + 1  # What a function that calls itself comes to.
                sizes[call] = size(bodies[call], depth + 1)
        return sum(sizes.get(call, 1) for call in calls)

    if bodies and size(model.graph.node) > _MOST_NODES:
        raise ValueError(f"its functions come to over {_MOST_NODES:,} nodes")
    used = {
        node.op_type for nodes in (model.graph.node, *bodies.values()) for node in _all_nodes(nodes)
    }
    standard = [("", name) for name in SPELT_OUT if name in used]
    if not (bodies or standard):
        return model
    onnx = package()
    from onnx import inliner

    try:
        model = inliner.inline_local_functions(model)
        if standard:  # Their definitions depend on their inputs' types.
            model = onnx.shape_inference.infer_shapes(model)
            model = inliner.inline_selected_functions(model, standard, inline_schema_functions=True)
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as e:
        raise ValueError(f"its functions cannot be spelt out: {e}") from None
    return model


@functools.lru_cache(maxsize=1024)
def _attribute_types(kind: str, opset: int) -> dict[str, int]:
    """Return those of an operator, or raise KeyError unless the table knows this version of it."""
    defs = package().defs
    find(kind, opset)
    try:
        schema, later = (defs.get_schema(kind, version) for version in (opset, max(opset, OLDEST)))
    except defs.SchemaError:
        raise KeyError(kind) from None
    is_known = opset <= defs.onnx_opset_version() and schema.since_version <= NEWEST
    if not is_known or schema.since_version != later.since_version:
        raise KeyError(kind)
    return {name: int(attribute.type) for name, attribute in schema.attributes.items()}


class Reader:
    """Reads one model. Its tensors stay unread until a graph turns out to need them."""

    def __init__(self, model: Any, path: Path | None) -> None:
        self.model, self._path = _inlined(model), path
        self._opset = max(
            (x.version for x in model.opset_import if x.domain in _STANDARD), default=0
        )
        self.tensors: dict[str, Any] = {}
        self.initializers: set[str] = set()
        self._names: set[str] = set()
        self._faults: dict[str, str] = {}  # Of inputs and constants, by name.
        graph = self.model.graph
        self.origins = Origins(graph)
        self._copies: dict[tuple[str, str], str] = {}  # By the original and the name they once had.
        self.nodes, self.inputs, self.outputs = self._contents(graph, collections.ChainMap())
        self.ports = {x.name: self._port(x) for x in (*graph.output, *graph.input)}

    def _define(self, name: Any, scope: _Scope) -> str:
        if not isinstance(name, str) or name in scope.maps[0]:
            raise ValueError(f"{name!r} is defined twice, or is no text")
        unique = name
        while unique in self._names:  # Two branches may use one name.
            unique += "'"
        self._names.add(unique)
        scope[name] = unique
        return unique

    def _contents(self, graph: Any, outer: _Scope) -> tuple[list[Node], list[str], list[str]]:
        if len(graph.node) + len(self._names) > _MOST_NODES:
            raise ValueError(f"it has over {_MOST_NODES:,} nodes")
        scope = outer.new_child()
        for tensor in graph.initializer:
            self.tensors[name := self._define(tensor.name, scope)] = tensor
            self.initializers.add(name)
        for sparse in graph.sparse_initializer:
            self._faults[self._define(sparse.values.name, scope)] = "a sparse tensor"
        inputs = [self._define(x.name, scope) for x in graph.input if x.name not in scope.maps[0]]
        for node in graph.node:
            for name in filter(None, node.output):
                self._define(name, scope)
        try:
            nodes = [self._node(node, scope) for node in graph.node if any(node.output)]
            return list(filter(None, nodes)), inputs, [scope[x.name] for x in graph.output]
        except KeyError as error:
            raise ValueError(f"it uses {error}, which nothing defines") from None

    def _node(self, node: Any, scope: _Scope) -> Node | None:
        inputs, outputs = ([name and scope[name] for name in x] for x in (node.input, node.output))
        for names in (inputs, outputs):
            while names and not names[-1]:
                names.pop()
        kind = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
        if kind == "Constant":
            self._constant(outputs[0], node.attribute)
            return None
        if self.model.producer_name == "pytorch":
            if is_copy(node) and inputs and inputs[0] in self.initializers:
                self._copy(inputs[0], outputs[0])
                return None
            self._unmerge(node, inputs)
        faults, attributes = list[str](), dict[str, Any]()
        try:
            types, entry = _attribute_types(kind, self._opset), find(kind, self._opset)
        except KeyError:
            types, entry = {}, None
            at = f" in opset {self._opset}" * (node.domain in _STANDARD)
            faults.append(f"the operator {kind}{at}")
        for attribute in node.attribute:
            name = attribute.name
            if attribute.type == attribute.GRAPH:
                attributes[name] = Graph(*self._contents(attribute.g, scope))
            elif entry and types.get(name) != attribute.type:
                faults.append(f"{kind} with the attribute {name}")
            elif entry:
                try:
                    attributes[name] = self._value(attribute, entry.role(name))
                except NotImplementedError as error:
                    faults.append(f"{kind} with {error}")
                    attributes[name] = None
        if entry:
            faults += [
                f"{kind} with {x}" for x in entry.faults(len(inputs), len(outputs), attributes)
            ]
        return Node(kind, self._opset, tuple(inputs), tuple(outputs), attributes, tuple(faults))

    def _copy(self, original: str, name: str) -> None:
        self.tensors[name] = self.tensors[original]
        self.initializers.add(name)

    def _unmerge(self, node: Any, inputs: list[str]) -> None:
        """Put a copy in the place of each input that stands for a weight which the file lacks."""
        for place, name, kind in list(self.origins.merged(node, inputs)):
            if (original := inputs[place]) in self.initializers:
                if (original, name) not in self._copies:
                    own = self._copies[original, name] = self._define(name, collections.ChainMap())
                    self._copy(original, own)
                    self.origins.kinds[own] = kind
                inputs[place] = self._copies[original, name]

    def _value(self, attribute: Any, role: Any) -> Any:
        value = package().helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            return array_of(value, self._path)
        if attribute.type == attribute.STRINGS:
            return [text.decode() for text in value]
        if attribute.type == attribute.STRING:
            return value.decode()
        return dtype_of(value) if role is DType else value

    def _constant(self, name: str, attributes: Sequence[Any]) -> None:
        kinds, onnx = [attribute.name for attribute in attributes], package()
        if kinds == ["value"]:
            self.tensors[name] = attributes[0].t
        elif len(kinds) == 1 and (dtype := _PLAIN_CONSTANTS.get(str(kinds[0]).rstrip("s"))):
            value = np.array(onnx.helper.get_attribute_value(attributes[0]), dtype)
            self.tensors[name] = onnx.numpy_helper.from_array(value)
        else:
            self._faults[name] = f"Constant with the attributes {kinds}"

    def _port(self, info: Any) -> Port:
        kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
        try:
            if kind not in (None, "tensor_type"):
                raise NotImplementedError(f"an input or output of {kind}")
            dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
        except NotImplementedError as error:
            self._faults[info.name], dtype = str(error), None
        sizes = [
            n.dim_value if n.dim_value > 0 else str(n.dim_param or "?") for n in tensor.shape.dim
        ]
        return Port(info.name, dtype, tuple(sizes) if tensor.HasField("shape") else None)

    def _clashes(self, node: Node) -> Iterator[str]:
        """Yield what a node cannot have together, if all that it looks at is constant."""
        entry = node.operator
        settings = [name if entry.looks_at(i) else "" for i, name in enumerate(node.inputs)]
        if all(name in self.tensors for name in filter(None, settings)):
            inputs = (array_of(self.tensors[x], self._path) if x else None for x in settings)
            with contextlib.suppress(NotImplementedError):  # That of a dtype is listed anyway.
                if clash := entry.clash(inputs, node.attributes):
                    yield f"{node.kind} with {clash}"

    def check(self, graph: Graph) -> None:
        """Raise one error that lists all that `graph` needs and cfund lacks."""
        faults = [fault for node in graph.walk() for fault in node.faults or self._clashes(node)]
        used = [*graph.inputs, *graph.outer, *graph.outputs]
        faults += [self._faults[name] for name in used if name in self._faults]
        size = 0
        for name in filter(self.tensors.__contains__, graph.outer):
            try:
                size += bytes_of(self.tensors[name])
            except NotImplementedError as error:
                faults.append(str(error))
        if faults:
            counts = collections.Counter(faults).items()
            lines = [f"\n  {fault}" + f" ({count} times)" * (count > 1) for fault, count in counts]
            raise NotImplementedError("it needs what cfund does not support:" + "".join(lines))
        if size > LARGEST_WEIGHTS:
            raise ValueError(f"its tensors claim {size:,} bytes; the limit is {LARGEST_WEIGHTS:,}")

    def arrays(self, graph: Graph) -> dict[str, Array]:
        """Return the constants that a checked graph needs, in the file's order."""
        needed = set(graph.outer)
        return {name: array_of(x, self._path) for name, x in self.tensors.items() if name in needed}
