"""From a traced graph to the passes that run it: the order of the compiler's work."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import cfund._compile.kernels  # noqa: F401 (It fills the tables of kernels and gradients.)
from cfund._checks import Array
from cfund._compile.bands import banded
from cfund._compile.epilogues import EPILOGUES, has_epilogues
from cfund._compile.expansions import EXPANSIONS, LEFTOVERS, RuleBook
from cfund._compile.gradients import Derivative, differentiate, prepare
from cfund._compile.graph import Graph, Node, NotCompiled, Var
from cfund._compile.hoisting import HOISTING
from cfund._compile.lowering import Lowering
from cfund._compile.memory import root
from cfund._compile.passes import Pass, lowered, take
from cfund._compile.places import c_order, dense_strides
from cfund._compile.recomputing import following, recipes_for
from cfund._compile.recorder import Recorder
from cfund._compile.rewrites import FUSIONS
from cfund._compile.sources import Sources
from cfund._compile.spellings import SPELLINGS
from cfund._core.axes import Shape
from cfund._native import Kernel

TRACING = RuleBook(EXPANSIONS, SPELLINGS)  # The rules that a trace applies as it goes.
_FIRST = RuleBook(FUSIONS, HOISTING)
_LAST = RuleBook(EXPANSIONS, LEFTOVERS)
_BACKWARD_PASSES_KEPT = 8
_CALLS_TO_REFINE = 8  # It costs a few calls' time, which only a shape that keeps coming repays.

Seeds: TypeAlias = tuple[Shape | None, ...]  # The strides of each output's gradient, if it has one.


def optimized(graph: Graph, sources: Sources) -> Graph:
    """Return a graph that computes the same, in operations that have kernels, and in fewer."""
    graph = Recorder(sources, _FIRST).rewritten(graph.pruned())
    if any(type(node.op) in LEFTOVERS for node in graph.nodes):
        graph = Recorder(sources, _LAST).rewritten(graph)
    if has_epilogues(graph):
        graph = Recorder(sources, EPILOGUES).rewritten(graph)
    graph.unlink()
    return graph


class Inference:
    """The pass of a graph, for `inputs` with these strides. Outputs after `own` are state."""

    def __init__(
        self,
        graph: Graph,
        inputs: dict[Var, Shape],
        own: int,
        sources: Sources,
        threads: int,
        bfloat16: bool,
    ) -> None:
        self._inputs, self._own, self._sources, self._threads = inputs, own, sources, threads
        self._bfloat16 = bfloat16
        graph = optimized(graph, sources)
        self._unrefined, self._calls = [(graph, self._lower(graph))], 0

    def _lower(self, graph: Graph) -> dict[Node, Kernel]:
        lowering = Lowering(self._sources, self._threads, self._bfloat16)
        self.forward = lowered(lowering, graph, take(lowering, self._inputs), self._own, True)
        return lowering.kernels

    def count_call(self) -> bool:
        """Note that a call is about to use the pass, and tell whether that is now final."""
        self._calls += 1
        if self._calls >= _CALLS_TO_REFINE:
            self.refine()
        return not self._unrefined

    def refine(self) -> None:
        """Take the time to make a quicker pass, with the same results."""
        pending, self._unrefined = self._unrefined, []
        for graph, kernels in pending:
            in_bands = banded(graph, kernels, self._threads)
            if len(in_bands.nodes) < len(graph.nodes):
                with contextlib.suppress(NotCompiled):
                    self._lower(in_bands)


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
        bfloat16: bool,
    ) -> None:
        self._graph = graph = optimized(graph, sources)
        self._bfloat16 = bfloat16
        self._threads, self._input_count = threads, sum(x.needs for x in inputs)
        self._wanted = [*[x for x in inputs if x.needs], *parameters]
        prepare(graph)
        # No other backward pass reads more than the one in which every output has a gradient.
        usual: Seeds = tuple(
            dense_strides(y.shape, c_order(y.ndim), y.dtype.itemsize) for y in graph.outputs[:own]
        )
        derivative, lowering = self._derivative(usual), Lowering(sources, threads, bfloat16)
        self._recipes = recipes_for(graph, derivative)
        derivative = following(self._recipes, derivative)
        lowering.saved = dict.fromkeys(derivative.saved.values())
        self.forward = lowered(lowering, graph, take(lowering, inputs), own)
        self._places = {x: lowering.places[x] for x in lowering.saved}
        self._backward = {usual: self._lower(derivative, usual)}

    def _derivative(self, seeds: Seeds) -> Derivative:
        outputs = [y for y, its in zip(self._graph.outputs, seeds, strict=False) if its is not None]
        return differentiate(self._graph, outputs, self._wanted)

    def _lower(self, derivative: Derivative, seeds: Seeds) -> tuple[Pass, list[int]]:
        """Return a backward pass, and the entries of the forward table that follow its seeds."""
        lowering = Lowering(Sources(), self._threads, self._bfloat16)
        strides = [x for x in seeds if x is not None]
        given = take(lowering, dict(zip(derivative.seeds, strides, strict=True)))
        places = {leaf: self._places[x] for leaf, x in derivative.saved.items()}
        lowering.places |= places
        roots = dict.fromkeys(root(place.buffer)[0] for place in places.values())
        held = [buffer for buffer in roots if buffer.array]
        backward = lowered(lowering, derivative.graph, given + held, self._input_count)
        return backward, [self.forward.program.slots[buffer] for buffer in held]

    def backward(self, table: list[Any], seeds: Sequence[Array | None]) -> tuple[Pass, list[Any]]:
        """Run the backward pass after the run that left `table`. Return it, and its own table."""
        key = tuple([dy if dy is None else dy.strides for dy in seeds])
        found = self._backward.get(key)
        if found is None:
            found = self._lower(following(self._recipes, self._derivative(key)), key)
            kept = self._backward if len(self._backward) < _BACKWARD_PASSES_KEPT else {}
            self._backward = kept | {key: found}
        backward, entries = found
        given = [dy for dy in seeds if dy is not None]
        return backward, backward.run(*given, *map(table.__getitem__, entries))
