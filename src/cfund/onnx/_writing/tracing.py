"""One call of a model as plain data, which can be compared with a call at another size."""

from __future__ import annotations

import contextlib
import copy
import functools
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cfund._checks import Array, Seed
from cfund._compile.graph import Node, NotCompiled, Var
from cfund._compile.recorder import Recorder
from cfund._compile.sources import Constant, Sources, Weight
from cfund._core.axes import Shape
from cfund._core.op import Memo, Op
from cfund._core.tracer import Tracer, Value
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund.nn._compiled.reads import Reads
from cfund.nn._compiled.tracing import TracedRun, Weights, arrays_in
from cfund.nn._compiled.writes import undoer
from cfund.nn._holder import Holdings
from cfund.nn._slots import slots, walk
from cfund.onnx._decisions import Watch, is_users, line_of, marked_shape, unmarked
from cfund.onnx._origins import BUFFER, PARAMETER
from cfund.onnx._writing.rules import EXPORTING
from cfund.onnx._writing.varying import Cells, Filled


class Tensor(NamedTuple):
    """An array of a trace. Its `origin` is a constant, a weight's name, or None."""

    number: str  # As text, since a number that differs between traces would pass for a size.
    shape: Shape
    dtype: np.dtype[Any]
    origin: Any = None


class Step(NamedTuple):
    """An operation, in the module called `layer`."""

    kind: type[Op]
    options: tuple[Any, ...]
    operands: tuple[Any, ...]
    outputs: tuple[Tensor, ...]
    layer: str


class Trace(NamedTuple):
    """All that one call does."""

    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]
    pinned: tuple[str, ...]  # The numbers of the integer inputs whose value the code has used.
    faults: tuple[str, ...]  # What no graph could stand for.
    room: int  # The cells of its constants, and of all else that tracing has had to compute.
    slots: tuple[tuple[str, ...], ...] = ()  # Of a stream's last inputs, and of its last outputs.


class Draw(Op):
    """What the method `kind` of a generator draws."""

    is_random: ClassVar[bool] = True
    kind: str
    shape: Shape
    dtype: np.dtype[Any]

    def run(self) -> Array:
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def in_layer(name: str) -> str:
    """Return the words that say where something happens."""
    return f"the layer {name!r}" if name else "the model"


class _Recorder(Recorder):
    """Also lists what is done to weights alone, so that a file holds them as the model does."""

    is_exporting = True

    def __init__(self, sources: Sources, context: Any, is_example: bool) -> None:
        super().__init__(sources, EXPORTING, context)
        self.is_example = is_example
        self.pinned: set[Var] = set()
        self.looks: list[tuple[Any, str]] = []  # At data: the module's label, and the code's line.

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        return super().apply(op, list(map(unmarked, operands)))

    def _derive(self, op: Op, operands: Sequence[Any]) -> Any:
        if (y := self._by_rule(op, operands)) is None:
            with np.errstate(all="ignore"):
                y = super()._derive(op, operands)
            outputs = list(y) if type(y) is tuple else [y]
            self.nodes.append(Node(op, operands, outputs, self.context.label()))
        return y

    def shape(self, tracer: Tracer) -> Shape:
        return marked_shape(tracer.value.shape)

    def inner(self, tracer: Tracer) -> Array:
        if self.active and not tracer.value.is_static:
            roots = _roots(tracer.value)
            if all(not (x.node or x.shape) and x.dtype.kind in "biu" for x in roots):
                self.pinned |= roots
            elif self.is_example:
                self.looks.append((self.context.label(), _users_line()))
            else:
                raise NotCompiled("it needs the values of its data")
        with np.errstate(all="ignore"):
            return super().inner(tracer)


def _users_line() -> str:
    """Say where in the model's own code the call has got to, if it is in any."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code is Tracing._trace.__code__:
            break
        if is_users(frame):
            return line_of(frame)
    return ""


def _roots(var: Var) -> set[Var]:
    """Return the inputs and the draws that a value follows from."""
    pending, found, roots = [var], {var}, set()
    while pending:
        x = pending.pop()
        operands = (
            {y for y in x.node.operands if type(y) is Var and not y.is_static} if x.node else ()
        )
        if not operands:
            roots.add(x)
        pending += (new := set(operands) - found)
        found |= new
    return roots


class Run(TracedRun):
    """A traced call of inference, with no layer fused into another."""

    recorder: _Recorder

    def __init__(self, model: Any, reads: Reads, weights: Weights, is_example: bool) -> None:
        super().__init__(model, reads, weights, False, None, None)
        self.recorder, self.observe = _Recorder(weights.sources, self, is_example), lambda *_: None

    def draw(self, kind: str, shape: Shape, dtype: Any, own: Seed) -> Value:
        return self.recorder.apply(Draw(kind, shape, np.dtype(dtype)), [])


def _kind(held: Holdings, name: str) -> str:
    return BUFFER if name in held.buffers else PARAMETER


def plain(model: Any) -> Any:
    """Return the model that a compiled one stands for."""
    return getattr(model, "_cfund_compiled", (None, model))[1]


def is_array(x: Any) -> bool:
    """Tell whether an argument becomes an input of the graph."""
    return isinstance(x, (np.ndarray, np.generic))


class Tracing:
    """Traces a model on arguments like `args`, and leaves it as it was."""

    def __init__(self, model: Any, args: tuple[Any, ...]) -> None:
        self.model, self.args = model, args
        self.examples = [np.asarray(x) for x in leaves(args) if is_array(x)]
        self.outline: Any = None  # Of the example's output.
        self.reads = Reads(model)
        self._layers = {module._cfund: name for name, module in walk(model)[::-1]}
        self._weights = Weights([*self._layers, *self.reads.holdings], Sources())
        found = slots(model)
        self.weights = {name: slot.value for name, slot in found.items()}
        self.kinds = {name: _kind(*slot.places[0]) for name, slot in found.items()}
        self._names = {id(array): name for name, array in self.weights.items()}
        self._cells: dict[Cells, Cells] = {}

    def example(self) -> tuple[Trace, ...]:
        """Return the traces for the example: one, but for a stream."""
        with self._undone():
            try:
                first, again = (self._traces(self.examples, is_example=True) for _ in range(2))
            except ValueError:
                self.model(*map_leaves(copy.copy, self.args))  # Its own error says what is wrong.
                raise
        if first != again and not first[0].faults:
            fault = "two calls differ: it draws from np.random, or keeps a state between calls"
            return (first[0]._replace(faults=(fault,)), *first[1:])
        return first

    def at(self, shapes: Sequence[Shape], watch: Watch | None = None) -> tuple[Trace, ...]:
        """Return the traces for inputs of these shapes. Those under a `watch` serve it alone."""
        arrays = [
            x if x.shape == shape else np.broadcast_to(np.zeros((), x.dtype), shape)
            for x, shape in zip(self.examples, shapes, strict=True)
        ]
        with self._undone(), watch.on() if watch else contextlib.nullcontext():
            return self._traces(arrays, is_example=False)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Take back what the code stores, which would be tracers."""
        # The undoer knows only of the code that a search has reached before any obstacle.
        modules = [vars(module) for _, module in walk(self.model) if self.reads.obstacle]
        undo, before = undoer(self.reads), list(map(dict, modules))
        try:
            yield
        finally:
            undo()
            for attributes, old in zip(modules, before, strict=True):
                attributes.update(old)
                for name in attributes.keys() - old.keys():
                    del attributes[name]

    def _traces(self, arrays: Sequence[Array], is_example: bool) -> tuple[Trace, ...]:
        def call(run: Run, *inputs: Value) -> Any:
            unused = iter(inputs)
            return run.call(map_leaves(lambda x: next(unused) if is_array(x) else x, self.args), {})

        trace, outline = self._trace(call, arrays, is_example)
        self.outline = outline if is_example else self.outline
        return (trace,)

    def _trace(
        self, call: Callable[..., Any], arrays: Sequence[Array], is_example: bool
    ) -> tuple[Trace, Any]:
        """Return the trace of ``call(run, *inputs)``, and its output with True for each array."""
        run = Run(self.model, self.reads, self._weights, is_example)
        with run.recorder as recorder:
            output = call(run, *map(run.take, arrays))
            arrays_in(output)  # It refuses objects that could hide arrays.
            found = [np.asarray(y) if type(y) in (bool, int, float) else y for y in leaves(output)]
            graph = run.graph(arrays_in(found)).pruned()
        faults = [
            f"{in_layer(self._layer(held))} {fault}"
            for held, fault in (
                *[(held, f"needs the values of its data{line}") for held, line in recorder.looks],
                *[(held, f"changes its buffer {name!r}") for held, name in run.updates],
            )
        ]
        tensors: dict[Var, Tensor] = {}

        def tensor(x: Any) -> Any:
            if type(x) is Var and x not in tensors:
                tensors[x] = Tensor(str(len(tensors)), x.shape, x.dtype, self._origin(x))
            return tensors[x] if type(x) is Var else x

        inputs = tuple(map(tensor, run.inputs))
        steps = tuple(
            Step(
                type(node.op),
                self._comparable([getattr(node.op, name) for name in node.op.fields]),
                tuple(map(tensor, node.operands)),
                tuple(map(tensor, node.outputs)),
                self._layer(node.label),
            )
            for node in graph.nodes
        )
        pinned = tuple(tensors[x].number for x in run.inputs if x in recorder.pinned)
        outputs = tuple(map(tensor, graph.outputs))
        room = sum(x.size for x in tensors if x.is_static)
        outline = nested_as(output, [hasattr(y, "shape") or None for y in found])
        return Trace(inputs, steps, outputs, pinned, tuple(dict.fromkeys(faults)), room), outline

    def _layer(self, label: Any) -> str:
        return label if isinstance(label, str) else self._layers.get(label, "")

    def _origin(self, x: Var) -> Any:
        if not isinstance(x.source, (Weight, Constant)):
            return None
        name = self._names.get(id(array := x.source.get()))
        return self._comparable(array) if name is None or type(x.source) is Constant else name

    def _comparable(self, option: Any) -> Any:
        """Return an option in a form that compares by value."""
        if isinstance(option, (tuple, list)):
            return getattr(option, "_make", tuple)(map(self._comparable, option))
        if type(option) is slice:
            return slice(*self._comparable([option.start, option.stop, option.step]))
        if isinstance(option, np.ndarray):
            return Filled.of(option, self._cells)
        if isinstance(option, np.generic):
            return option.item()
        is_new_each_time = isinstance(option, (Memo, types.LambdaType, functools.partial))
        return None if is_new_each_time else option
