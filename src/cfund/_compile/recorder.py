"""The interpreter that lists operations and computes nothing, unless a value is asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cfund._checks import Array
from cfund._compile.forms import forms
from cfund._compile.graph import Graph, Node, NotCompiled, Var
from cfund._compile.sources import Constant, Part, Sources, Weight
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value
from cfund._native import retain
from cfund._ops.shapes import Transpose

# A rule takes an operation and its operands. It gives what replaces the output, or None.
Rules: TypeAlias = Mapping[type[Op], Sequence[Callable[..., Any]]]

_LARGEST_CHOICE = 8


class Recorder(Interpreter):
    """Builds a graph. A tracer's value is its `Var`, and so is its tag if it has a gradient.

    An operation on static values alone becomes no node, but a source. Any other first goes
    through the `rules` for its kind, as do the operations that these emit.
    """

    is_lazy = True

    def __init__(self, sources: Sources, rules: Rules, context: Any = None) -> None:
        super().__init__(context)
        self.sources, self.rules = sources, rules
        self.nodes: list[Node] = []
        self.label: Any = None  # For the next nodes, where no run says which module is at work.
        self.constants: set[int] = set()  # The identity of each array that came with no tracer.
        self.known: dict[Var, Array] = {}  # The inputs, and what had to be computed from them.
        self.has_seen_data = False  # Whether the graph may be wrong for other inputs,
        self.seen_choices: set[Var] = set()  # but for these, on whose values a plan may depend.
        self.seen_weights: dict[Weight, Array] = {}  # It may be wrong once one of these changes.
        self.replaced: dict[Var, Var] = {}
        self.memo: dict[object, Any] = {}  # What the steps of a loop can share.

    # ---- Values ----

    def input(self, example: Array, needs: bool = False) -> Var:
        """Return a value that each call will supply."""
        var = Var(example.shape, example.dtype, needs)
        self.known[var] = example
        return var

    def tracer(self, x: Any) -> Value:
        """Return an operand as a model's code, or a rule, takes it."""
        return Tracer(self, x, x if x.needs else None) if type(x) is Var else x

    def var(self, x: Value) -> Any:
        """Undo `tracer`. An array becomes a constant, and a number or None stays as it is."""
        if type(x) is Tracer:
            if x.interpreter is not self:
                raise NotCompiled("it uses an array from another call of a model")
            return x.value
        if isinstance(x, (np.ndarray, np.generic)):
            self.constants.update((id(x), id(x.base)))
            return Var.of(Constant(_kept(np.asarray(x))))
        return x

    # ---- Operations ----

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        values = [
            x.value
            if type(x) is Tracer and x.interpreter is self
            else x
            if x is None
            else self.var(x)
            for x in operands
        ]
        is_static, needs = not op.is_random, False
        for x in values:
            if type(x) is Var and not x.is_static:
                is_static, needs = False, needs or x.needs
        if is_static:
            y = self._derive(op, values)
        elif (y := self._by_rule(op, values)) is None:
            y = self._node(op, values, needs)
        return tuple(map(self.tracer, y)) if type(y) is tuple else self.tracer(y)

    def _node(self, op: Op, operands: list[Any], needs: bool) -> Any:
        if type(op) is Transpose and (key := (op.order, operands[0])) in self.memo:
            return self.memo[key]
        found, needs = forms(op, operands), needs and op.differentiable
        outputs = [
            Var(shape, dtype, needs and dtype.kind == "f")
            for shape, dtype in (found if type(found) is list else [found])
        ]
        label = self.context.label() if self.context else self.label
        self.nodes.append(Node(op, operands, outputs, label))
        if type(op) is Transpose and operands[0].source:
            self.memo[key] = outputs[0]
        return tuple(outputs) if type(found) is list else outputs[0]

    def _by_rule(self, op: Op, operands: Sequence[Any]) -> Any:
        rules = self.rules.get(type(op))
        if rules:
            tracers = [
                Tracer(self, x, x if x.needs else None) if type(x) is Var else x for x in operands
            ]
            for rule in rules:
                if (y := rule(op, *tracers)) is not None:
                    return tuple(map(self.var, y)) if type(y) is tuple else self.var(y)
        return None

    def _derive(self, op: Op, operands: Sequence[Any]) -> Any:
        what = type(op), *[_hashable(getattr(op, name)) for name in op.fields]
        given = [x.source if type(x) is Var else x for x in operands]
        source = self.sources.derived(what, op.run, *given)
        if type(y := source.get()) is not tuple:  # One value, so that its uses are counted.
            return self.memo.get(source) or self.memo.setdefault(source, Var.of(source))
        return tuple([Var.of(Part(source, i)) for i in range(len(y))])

    def rewritten(self, graph: Graph) -> Graph:
        """Return `graph`, which is used up, after its nodes have gone through the rules."""
        for node in graph.nodes:
            if not self.replaced.keys().isdisjoint(node.operands):
                node.operands = list(map(self._latest, node.operands))
            self.label = node.label
            y = self._by_rule(node.op, node.operands)
            if y is None:
                self.nodes.append(node)
                continue
            for old, var in zip(node.outputs, y if type(y) is tuple else [y], strict=True):
                self.replaced[old] = var
                var.uses += old.uses - 1
            node.outputs = []
        self.memo.clear()  # Its tracers refer to this recorder.
        return Graph(self.nodes, list(map(self._latest, graph.outputs))).pruned()

    def _latest(self, x: Any) -> Any:
        while x in self.replaced:
            x = self.replaced[x]
        return x

    def used(self) -> set[Any]:
        """Return the values that some operation has taken."""
        return {x for node in self.nodes for x in node.operands if type(x) is Var}

    # ---- Code that looks at a value ----

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        return "its gradient" if needs_gradient and tracer.tag is not None else None

    def has_gradient(self, tracer: Tracer) -> bool:
        return tracer.tag is not None

    def inner(self, tracer: Tracer) -> Array:
        self._note_seen(tracer.value)
        return self._computed(tracer.value)

    def _note_seen(self, seen: Var) -> None:
        pending, found = [seen], {seen}
        while pending and not self.has_seen_data:
            var = pending.pop()
            if var.is_static and var.source:
                self.seen_weights.update((weight, weight.get()) for weight in var.source.weights())
            elif var.node:
                new = {x for x in var.node.operands if type(x) is Var} - found
                pending += new
                found |= new
            elif is_choice(var):
                self.seen_choices.add(var)
            else:
                self.has_seen_data = True

    def _computed(self, wanted: Var) -> Array:
        known, pending = self.known, [wanted]
        while pending:
            var = pending.pop()
            if var in known:
                continue
            if var.source:
                known[var] = var.source.get()
                continue
            assert var.node is not None
            operands = var.node.operands
            if missing := [x for x in operands if type(x) is Var and x not in known]:
                pending += [var, *missing]
            else:
                y = var.node.op.run(*[known[x] if type(x) is Var else x for x in operands])
                known.update(zip(var.node.outputs, y if type(y) is tuple else [y], strict=True))
        # A write would not reach the graph. Refused, it sends the call the eager way.
        view = known[wanted].view()
        view.flags.writeable = False
        return view


def is_choice(x: Var | Array) -> bool:
    """Tell whether an input is a few integers or truths, such as a sample rate or a size."""
    return x.dtype.kind in "biu" and x.size <= _LARGEST_CHOICE


def _kept(array: Array) -> Array:
    """Return a copy that repeats cells along the axes where `array` does."""
    if 0 not in array.strides or not array.size:
        return retain(array)
    cells = array[tuple(slice(None if stride else 1) for stride in array.strides)]
    return np.broadcast_to(retain(cells), array.shape)


def _hashable(option: Any) -> Any:
    if type(option) is slice:
        return slice, option.start, option.stop, option.step
    return tuple(map(_hashable, option)) if type(option) in (tuple, list) else option


def maker(x: Value, *kinds: type[Op]) -> Any:
    """Return the node that computes `x` for one use alone, if its operation is of these kinds."""
    if type(x) is not Tracer or (node := x.value.node) is None or x.value.uses != 1:
        return None
    return node if isinstance(node.op, kinds) and node.outputs[0] is x.value else None


def operands_of(x: Tracer) -> list[Value]:
    """Return the operands of the node that computes `x`, as a rule takes them."""
    return list(map(x.interpreter.tracer, x.value.node.operands))  # type: ignore[attr-defined]


def is_static(x: Value) -> bool:
    """Tell whether an operand is the same at each call."""
    return type(x) is not Tracer or x.value.is_static
