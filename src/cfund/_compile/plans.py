"""From a traced graph to the programs that run it: the order of the compiler's passes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cfund._checks import Array
from cfund._compile import kernels  # noqa: F401 (It fills the tables of kernels and gradients.)
from cfund._compile.bands import banded
from cfund._compile.expansions import EXPANSIONS, LEFTOVERS, RuleBook
from cfund._compile.gradients import differentiate, prepare
from cfund._compile.graph import Graph, NotCompiled, Var
from cfund._compile.lowering import Lowering
from cfund._compile.memory import aligned, root
from cfund._compile.places import ArrayForm, Buffer, Order, Place, c_order, dense_strides, order_of
from cfund._compile.program import Program, block
from cfund._compile.recorder import Recorder
from cfund._compile.rewrites import FUSIONS, SPELLINGS
from cfund._compile.sources import Sources
from cfund._core.axes import Shape
from cfund._native import Views

TRACING = RuleBook(EXPANSIONS, SPELLINGS)  # The rules that a trace applies as it goes.
_LAST = RuleBook(EXPANSIONS, LEFTOVERS)


def optimized(graph: Graph, sources: Sources) -> Graph:
    """Return a graph that computes the same, in operations that have kernels, and in fewer."""
    graph = Recorder(sources, FUSIONS).rewritten(graph.pruned())
    if any(type(node.op) in LEFTOVERS for node in graph.nodes):
        graph = Recorder(sources, _LAST).rewritten(graph)
    graph.unlink()
    return graph


class Pass(NamedTuple):
    """A program, and how to find its outputs in its table."""

    program: Program
    own: int  # How many are arrays of their own. The block of the others follows those.
    views: Views  # The others.
    has_block: bool

    def run(self, *arrays: Any) -> list[Any]:
        """Return the table of a run."""
        return self.program.runner.run([*arrays, *self.program.bound()])

    def made(self, table: list[Any]) -> list[Any]:
        """Return the arrays that a run has made, with the outputs first."""
        return table[self.program.first_made :]


class _Builder:
    """Lowers a graph whose first outputs are each an array in C order, and the rest share a block."""

    def __init__(self, sources: Sources, threads: int, inputs: dict[Var, Shape]) -> None:
        self.lowering = Lowering(sources, threads)
        self.given: list[Buffer] = []
        for x, strides in inputs.items():
            self.given.append(Buffer(array=ArrayForm(x.shape, x.dtype, strides)))
            self.lowering.places[x] = Place(self.given[-1], 0, strides)

    def build(self, graph: Graph, own: int, any_order: bool, saved: Sequence[Var] = ()) -> Pass:
        """Return the pass. With `any_order`, outputs in the block lie as they were computed."""
        lowering, shared = self.lowering, block()
        buffers = [
            Buffer(array=ArrayForm(y.shape, y.dtype, _c_strides(y))) for y in graph.outputs[:own]
        ]
        places: list[Any] = [Place(buffer, 0, buffer.array.strides) for buffer in buffers]  # type: ignore[union-attr]
        places += [None] * (len(graph.outputs) - own)

        def home(i: int, order: Order) -> Place:
            if places[i] is None:
                y = graph.outputs[i]
                places[i] = lowering.fresh(
                    y.shape, y.dtype, order if any_order else c_order(y.ndim)
                )
                part = places[i].buffer
                part.owner, part.offset = shared, shared.nbytes
                shared.nbytes += aligned(part.nbytes)
            return places[i]  # type: ignore[no-any-return]

        for i, y in enumerate(graph.outputs):
            lowering.homes.setdefault(y, functools.partial(home, i))
        lowering.saved.update(saved)
        lowering.lower(graph)
        for i, y in enumerate(graph.outputs):
            place = lowering.place(y)
            lowering.copy(y, place, home(i, order_of(y.shape, place.strides)))

        shared.array = block(shared.nbytes).array
        buffers += [shared] * (len(places) > own)
        kept = [lowering.place(x).buffer for x in saved]
        program = Program(lowering.steps, self.given, buffers, kept, lowering.threads)
        parts = zip(graph.outputs[own:], places[own:], strict=True)
        views = Views(
            [(place.buffer.offset, y.shape, y.dtype, place.strides) for y, place in parts]
        )
        lowering.homes.clear()
        return Pass(program, own, views, len(places) > own)


def _c_strides(x: Var) -> Shape:
    return dense_strides(x.shape, c_order(x.ndim), x.dtype.itemsize)


class Inference:
    """The pass of a graph, for `inputs` with these strides. Outputs after `own` are state."""

    def __init__(
        self, graph: Graph, inputs: dict[Var, Shape], own: int, sources: Sources, threads: int
    ) -> None:
        self._options = inputs, own, sources, threads
        graph = optimized(graph, sources)
        self.forward, kernels = self._build(graph)
        self._unrefined: Any = graph, kernels

    def _build(self, graph: Graph) -> tuple[Pass, Any]:
        inputs, own, sources, threads = self._options
        builder = _Builder(sources, threads, inputs)
        return builder.build(graph, own, any_order=True), builder.lowering.kernels

    def refine(self) -> None:
        """Take the time to make a quicker pass, with the same results, for a call that repeats."""
        found, self._unrefined = self._unrefined, None
        if found and len((graph := banded(*found, self._options[-1])).nodes) < len(found[0].nodes):
            with contextlib.suppress(NotCompiled):
                self.forward = self._build(graph)[0]


class Training:
    """A forward pass that saves what gradients need, and the backward passes that can follow."""

    def __init__(
        self,
        graph: Graph,
        inputs: dict[Var, Shape],
        own: int,
        parameters: Sequence[Var],
        sources: Sources,
        threads: int,
    ) -> None:
        self._graph = graph = optimized(graph, sources)
        self._threads, self._own = threads, own
        self._input_count = sum(x.needs for x in inputs)
        self._wanted = [*[x for x in inputs if x.needs], *parameters]
        prepare(graph)
        every = (True,) * own
        self._unlowered = {every: self._derivative(every)}
        saved = list(self._unlowered[every].saved.values())
        builder = _Builder(sources, threads, inputs)
        self.forward = builder.build(graph, own, any_order=False, saved=saved)
        self._places = {x: builder.lowering.places[x] for x in saved}
        self._backward: dict[tuple[Shape | None, ...], tuple[Pass, list[int]]] = {}

    def _derivative(self, is_seeded: tuple[bool, ...]) -> Any:
        outputs = [y for y, flag in zip(self._graph.outputs, is_seeded, strict=False) if flag]
        return differentiate(self._graph, outputs, self._wanted)

    def backward_for(self, strides: tuple[Shape | None, ...]) -> tuple[Pass, list[int]]:
        """Return the pass for seeds with these strides, and the forward slots that follow them."""
        if strides not in self._backward:
            is_seeded = tuple(its is not None for its in strides)
            graph, seeds, saved = self._unlowered.pop(is_seeded, None) or self._derivative(
                is_seeded
            )
            inputs = dict(zip(seeds, [its for its in strides if its is not None], strict=True))
            builder = _Builder(Sources(), self._threads, inputs)
            builder.lowering.places |= {leaf: self._places[x] for leaf, x in saved.items()}
            roots = dict.fromkeys(root(self._places[x].buffer)[0] for x in saved.values())
            held = [buffer for buffer in roots if buffer.array]
            builder.given += held
            slots = [self.forward.program.slots[buffer] for buffer in held]
            if len(self._backward) >= _BACKWARD_PASSES_KEPT:
                self._backward = {}
            self._backward[strides] = builder.build(graph, self._input_count, False), slots
        return self._backward[strides]

    def gradients(self, table: list[Any], seeds: Sequence[Array | None]) -> tuple[Any, list[Array]]:
        """Return the gradients of the inputs and of the parameters, after the run that left `table`."""
        backward, slots = self.backward_for(tuple(dy if dy is None else dy.strides for dy in seeds))
        given = [dy for dy in seeds if dy is not None]
        made = backward.made(backward.run(*given, *map(table.__getitem__, slots)))
        return made[: backward.own], backward.views(
            made[backward.own]
        ) if backward.has_block else []


_BACKWARD_PASSES_KEPT = 8
