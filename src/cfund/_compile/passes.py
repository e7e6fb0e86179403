"""A graph as a program, with the arrays that it takes and gives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from cfund._checks import Array
from cfund._compile.graph import Graph, Var
from cfund._compile.lowering import Lowering
from cfund._compile.memory import aligned
from cfund._compile.places import ArrayForm, Buffer, Order, Place, c_order, fresh, order_of
from cfund._compile.program import Program
from cfund._core.axes import Shape
from cfund._native import Views


class Pass(NamedTuple):
    """A program whose first outputs are each an array in C order. The others share one block."""

    program: Program
    own: int  # How many the first are.
    views: Views | None  # Of the block, if there is one.

    def run(self, *arrays: Any) -> list[Any]:
        """Return the table of a run."""
        return self.program.runner.run([*arrays, *self.program.bound()])

    def made(self, table: list[Any]) -> list[Any]:
        """Return the arrays that a run has made: its own outputs, the block and any more."""
        return table[self.program.first_made :]

    def others(self, made: list[Any]) -> list[Array]:
        """Return the outputs that lie in the block."""
        return self.views(made[self.own]) if self.views else []


def take(lowering: Lowering, inputs: dict[Var, Shape]) -> list[Buffer]:
    """Give places to the inputs, which have these strides, and return their buffers."""
    for x, strides in inputs.items():
        lowering.places[x] = Place(Buffer(array=ArrayForm(x.shape, x.dtype, strides)), 0, strides)
    return [lowering.places[x].buffer for x in inputs]


def lowered(
    lowering: Lowering, graph: Graph, given: Sequence[Buffer], own: int, any_order: bool = False
) -> Pass:
    """Return the pass of a graph. With `any_order`, outputs in the block lie as they are made."""
    block, places = Buffer(), dict[int, Place]()

    def home(i: int, order: Order) -> Place:
        if i not in places:
            y = graph.outputs[i]
            places[i] = fresh(
                y.shape, y.dtype, order if any_order and i >= own else c_order(y.ndim)
            )
            buffer = places[i].buffer
            if i < own:
                buffer.array = ArrayForm(y.shape, y.dtype, places[i].strides)
            else:
                buffer.owner, buffer.offset = block, block.nbytes
                block.nbytes += aligned(buffer.nbytes)
        return places[i]

    for i, y in enumerate(graph.outputs):
        lowering.homes.setdefault(y, functools.partial(home, i))
    lowering.lower(graph)
    for i, y in enumerate(graph.outputs):
        place = lowering.place(y)
        lowering.copy(y, place, home(i, order_of(y.shape, place.strides)))

    block.array = block.as_array()
    parts = [
        (places[i].buffer.offset, y.shape, y.dtype, places[i].strides)
        for i, y in enumerate(graph.outputs[own:], own)
    ]
    outputs = [places[i].buffer for i in range(own)] + [block] * bool(parts)
    saved = [lowering.place(x).buffer for x in lowering.saved]
    program = Program(lowering.steps, given, outputs, saved, lowering.threads)
    return Pass(program, own, Views(parts) if parts else None)
