"""The module that an ONNX file becomes."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, cast

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.tracer import Tracer, Value, apply
from cfund._native import retain
from cfund._ops.elementwise import Require
from cfund.nn._compiled.module import compile, precision_of
from cfund.nn._holder import as_users_see
from cfund.nn._module import Module, provided
from cfund.nn._run import Part, current_run
from cfund.onnx._graph import Graph, Node, Port
from cfund.onnx._operators.table import as_value
from cfund.onnx._origins import LIKELY_BUFFER, PARAMETER

Names = str | Sequence[str]


class Contents:
    """All of a model but its weights. It never changes."""

    def __init__(
        self,
        graph: Graph,
        ports: Mapping[str, Port],
        constants: Mapping[str, Array],
        kinds: Mapping[str, str],
        metadata: Mapping[str, str],
    ) -> None:
        self.graph, self.ports, self.kinds, self.metadata = graph, ports, kinds, metadata
        self.constants = {
            name: retain(constants[name]) for name in graph.outer if name not in kinds
        }

    def of(self, graph: Graph) -> Contents:
        """Return those of a part of the model."""
        return Contents(graph, self.ports, self.constants, self.kinds, self.metadata)

    def port(self, name: str) -> Port:
        """Return what is known of a tensor."""
        return self.ports.get(name) or Port(name)


def _hint(name: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(known), 3)
    return f"; the nearest are {close}" if close else ""


def between(nodes: Sequence[Node], starts: Sequence[str], inputs: Any, outputs: Names) -> Graph:
    """Return the part of a graph with the inputs `starts` that leads from `inputs` to `outputs`."""
    known = dict.fromkeys([*starts, *[name for node in nodes for name in node.outputs if name]])
    given, wanted = ([x] if isinstance(x, str) else list(x) for x in (inputs or (), outputs))
    for name in (*given, *wanted):
        if name not in known:
            raise ValueError(f"the model has no tensor {name!r}{_hint(str(name), known)}")
    if not wanted or len(set(given)) < len(given):
        raise ValueError(f"a model needs outputs, and no input twice; got {given} and {wanted}")
    still_needed = Graph(nodes, given, wanted).outer
    return Graph(nodes, given + [name for name in starts if name in still_needed], wanted)


class Model(Module):
    """An ONNX graph as a module. `cfund.onnx.load` makes it.

    Call it with its inputs in their order, by name, or in one tuple or dict. It returns an array,
    or a tuple if it has several outputs. Its weights have the names that they have in the file.

    Attributes
    ----------
    inputs, outputs : tuple
        Each has a `name`, and a `dtype` and a `shape` if the file gives them. In a shape, text
        stands for any size.
    input_names, output_names : tuple of str
    tensor_names : tuple of str
        All that the graph computes, in order. `cut` takes any of them.
    metadata : dict
        What the publisher has noted in the file, such as the names of the classes.
    """

    _compiles_its_parts = True

    def __init__(self, contents: Contents, weights: Mapping[str, Array]) -> None:
        self._contents = contents
        needed, held = set(contents.graph.outer), self._cfund
        held.store((name, retain(weights[name])) for name in contents.kinds if name in needed)
        held.buffers |= {name for name in held.arrays if contents.kinds[name] != PARAMETER}

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return self._contents.graph.inputs

    @property
    def input_shapes(self) -> list[tuple[int | str, ...] | None]:
        """Their shapes, where the file gives them."""
        return [port.shape for port in self.inputs]

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs."""
        return self._contents.graph.outputs

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The names of all that the graph computes."""
        return tuple(y for node in self._contents.graph.nodes for y in node.outputs if y)

    @property
    def metadata(self) -> dict[str, str]:
        """The publisher's notes."""
        return dict(self._contents.metadata)

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The inputs."""
        return tuple(map(self._contents.port, self.input_names))

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The outputs."""
        return tuple(map(self._contents.port, self.output_names))

    @provided
    def forward(self, /, *args: Any, **named: Any) -> Any:
        """Run the graph."""
        given = list(map(_checked, self.inputs, _in_order(self.input_names, args, named)))
        graph, held = self._contents.graph, self._cfund
        if current_run() is None and graph.stages:  # The whole has no plan, or this would not run.
            return self._in_stages(given)
        values = self._contents.constants | {name: as_users_see(held, name) for name in held.arrays}
        with np.errstate(all="ignore"):  # ONNX has no warnings.
            outputs = list(map(_own, graph.run(values, graph.data, self._watch, *given)))
        return _returned(outputs)

    def _in_stages(self, given: list[Array]) -> Any:
        stages, precision = self._contents.graph.stages, precision_of(self)
        parts = self._cfund.plan = self._cfund.plan or {}
        if precision not in parts:
            parts[precision] = [compile(self._sharing_weights(each), precision) for each in stages]
        values = dict(zip(self.input_names, given, strict=True))
        for graph, stage in zip(stages, parts[precision], strict=True):
            made = stage(tuple(values[name] for name in graph.inputs))
            made = made if len(graph.outputs) > 1 else [made]
            values.update(zip(graph.outputs, map(as_value, made), strict=True))
        return _returned([_own(values[name]) for name in self.output_names])

    def _sharing_weights(self, graph: Graph) -> Model:
        part = Model.__new__(Model)
        vars(part).update(_cfund=self._cfund, _contents=self._contents.of(graph))
        return part

    def _watch(self, node: Node, compute: Callable[[], list[Value]]) -> list[Value]:
        """Run a node, as a part with a name of its own in a profile or a summary."""
        run = current_run()
        if run is None:
            return compute()
        outer = run.part
        kinds, held = self._contents.kinds, self._cfund
        own = [
            name
            for name in node.inputs
            if kinds.get(name) == PARAMETER or (name in kinds and name not in held.buffers)
        ]
        run.part = part = Part(self, node.name, node.kind, own)
        try:
            results = compute()
        finally:
            run.part = outer
        if run.observe:
            run.observe(part, (), results)
        return results

    def cut(self, outputs: Names | None = None, *, inputs: Names | None = None) -> Model:
        """Return the part of the model that computes some of its tensors.

        Parameters
        ----------
        outputs : str or sequence of str, optional
            Any of `tensor_names`. By default they are the model's own outputs.
        inputs : str or sequence of str, optional
            Tensors to take as arguments, ahead of any of the model's inputs that it still needs.

        Returns
        -------
        Model
            It starts with this model's weights. Training either leaves the other as it is.
        """
        old, held = self._contents, self._cfund
        wanted = self.output_names if outputs is None else outputs
        graph = between(old.graph.nodes, self.input_names, inputs, wanted)
        part = model_of(old.of(graph), held.arrays)
        part._cfund.buffers = held.buffers & part._cfund.arrays.keys()
        part._cfund.is_frozen = held.is_frozen
        return cast(Model, compile(part, precision_of(self)))

    def freeze(self, *patterns: str) -> Self:
        """Keep weights from being trained: all, or those whose names match.

        In a pattern, ``*`` stands for any text, as in ``model.freeze("conv1.*")``. The names
        are those in `state_dict`.
        """
        if not patterns:
            return super().freeze()
        self._cfund.buffers |= self._matching(patterns)
        self._cfund.forget()
        return self

    def unfreeze(self, *patterns: str) -> Self:
        """Let weights be trained again: all, or those whose names match.

        The patterns are those of `freeze`. An array that `load` has only guessed to be a buffer
        needs its whole name.
        """
        held, wanted = self._cfund, self._matching(patterns)
        held.buffers = (held.buffers | set(held.arrays if held.is_frozen else ())) - wanted
        return super().unfreeze()

    def _matching(self, patterns: Sequence[str]) -> set[str]:
        kinds = {name: self._contents.kinds[name] for name in self._cfund.arrays}
        names = {name for name, kind in kinds.items() if kind == PARAMETER}
        names |= {name for name in patterns if kinds.get(name) == LIKELY_BUFFER}
        found = [
            {x for x in names if x == each or fnmatch.fnmatchcase(x, each)} for each in patterns
        ]
        for pattern, matches in zip(patterns, found, strict=True):
            if not matches:
                raise ValueError(
                    f"no parameter matches {pattern!r}{_hint(pattern, names)}. Use the names in "
                    "model.state_dict(), since those in nn.summary are of layers' outputs"
                )
        return set().union(*found) if patterns else names

    def extra_repr(self) -> str:
        """Return the inputs and the outputs."""
        return " -> ".join(", ".join(map(repr, side)) for side in (self.inputs, self.outputs))


class ModelWithLengths(Model):
    """One with an input called "lengths", which any other module takes for those of padding."""

    @provided
    def forward(self, /, *args: Any, lengths: Any = None, **named: Any) -> Any:
        """Run the graph."""
        is_wanted = lengths is not None and len(args) <= self.input_names.index("lengths")
        return super().forward(*args, **named | ({"lengths": lengths} if is_wanted else {}))


def model_of(contents: Contents, weights: Mapping[str, Array]) -> Model:
    """Return the module for a graph."""
    return (ModelWithLengths if "lengths" in contents.graph.inputs else Model)(contents, weights)


def _in_order(names: Sequence[str], args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
    whole = args[0] if len(args) == 1 else None
    if isinstance(whole, Mapping):
        args, named = [], {**whole, **named}
    elif type(whole) is tuple and len(whole) == len(names):
        args = whole
    if len(args) > len(names) or set(named) != set(names[len(args) :]):
        raise TypeError(
            f"the model takes the inputs {list(names)}, but got {len(args)} by position"
            + f" and {list(named)} by name" * bool(named)
        )
    return [*args, *[named[name] for name in names[len(args) :]]]


def _checked(port: Port, x: Any) -> Value:
    """Return an input in the file's dtype, if that keeps its meaning."""
    x = x if type(x) is Tracer else as_array(x, port.name)
    if port.shape is not None:
        pairs = zip(port.shape, x.shape, strict=False)
        if len(port.shape) != x.ndim or any(type(n) is int and n != int(m) for n, m in pairs):
            raise ValueError(f"the model takes {port}, but got shape {x.shape}")
    if port.dtype is None or x.dtype == port.dtype:
        return x
    converted = x.astype(port.dtype)
    is_safe = port.dtype.kind == "f" or np.can_cast(x.dtype, port.dtype)
    if is_safe:
        return converted
    refusal = f"the model takes {port}, which cannot hold these values of {x.dtype}"
    if x.dtype.kind == "f" or (type(x) is not Tracer and np.any(converted != x)):
        raise TypeError(refusal)
    if type(x) is Tracer:  # A look at its values would leave the call with no plan.
        apply(Require(refusal), converted == x)
    return converted


def _returned(outputs: list[Value]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _own(y: Value) -> Any:
    """Return an output that shares no memory with inputs or weights, as a compiled call does."""
    return np.array(y, order="C")[()] if type(y) is np.ndarray else y
