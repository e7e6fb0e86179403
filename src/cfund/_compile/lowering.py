"""From a graph to a list of kernels, with a place in memory for each value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._compile import maps
from cfund._compile.forms import is_real
from cfund._compile.graph import Graph, Node, Var
from cfund._compile.homes import Home, spread_back
from cfund._compile.places import (
    BYTES,
    ArrayForm,
    Buffer,
    Order,
    Place,
    broadcast_strides,
    c_order,
    fresh,
    is_dense,
    order_of,
)
from cfund._compile.primitives import OPAQUE, Backward
from cfund._compile.sources import Source, Sources
from cfund._core.axes import Shape
from cfund._native import MAP_MAX_RANK, Kernel
from cfund._ops.mapping import planned


class Function(NamedTuple):
    """Python code, of `operands` that are each a value or a number. It returns its `outputs`."""

    name: str
    call: Callable[..., Any]
    operands: Sequence[Any]
    outputs: Sequence[Var]


class Step(NamedTuple):
    """A kernel and the places of its arrays; or a function, and those of operands and outputs."""

    run: Any
    places: Sequence[Place | None]
    label: Any
    # Pairs among `places`: an output, and an input that it may overwrite cell by cell.
    may_overwrite: Sequence[tuple[int, int]] = ()
    is_copy: bool = False  # Whether it then has nothing to do.

    @property
    def is_python(self) -> bool:
        """Whether it runs a `Function`."""
        return type(self.run) is Function

    @property
    def name(self) -> str:
        """What a profile calls it."""
        return "copy" if self.is_copy else str(self.run.name)


# Each lowers a node, or returns NotImplemented to leave it to NumPy. The key is the kind of its
# operation; for a gradient, the pair of `Backward` and that kind.
KERNELS: dict[Any, Callable[[Lowering, Node], Any]] = {}


def lowers(*kinds: Any) -> Callable[[Any], Any]:
    """Make the decorated function the one for these kinds of operation."""

    def register(function: Any) -> Any:
        KERNELS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Lowering:
    """Builds the steps of one graph."""

    def __init__(self, sources: Sources, threads: int, bfloat16: bool) -> None:
        self.sources, self.threads = sources, threads
        self.bfloat16 = bfloat16  # Whether products may round their operands.
        self.steps: list[Step] = []
        self.places: dict[Var, Place] = {}
        self.homes: dict[Var, Home] = {}
        self.saved: dict[Var, None] = {}  # What a backward pass will read.
        self.kernels: dict[Node, Kernel] = {}  # The last that each node has emitted.
        self._node: Any = None  # The one that is being lowered.
        self.shared: dict[Any, Place] = {}  # What several nodes would each make, by a key.
        self._group: maps.Group | None = None

    @property
    def label(self) -> Any:
        """That of the node that is being lowered."""
        return self._node and self._node.label

    def lower(self, graph: Graph) -> None:
        """Add the steps for the nodes. Inputs have their `places`, and outputs their `homes`."""
        spread_back(self.homes, graph.nodes)
        for node in graph.nodes:
            self._node = node
            kind = type(node.op)
            kernel = KERNELS.get((kind, type(node.op.of)) if kind is Backward else kind)
            if found := maps.instruction(node):
                self._join_group(node, *found)
            elif kernel is None or kernel(self, node) is NotImplemented:
                self._in_numpy(node)
        self._close_group()

    # ---- Places ----

    def place(self, x: Var) -> Place:
        """Return the place of a value that has been computed, or that has a source."""
        if x not in self.places:
            if x.source:
                self.places[x] = self.place_of(x.source)
            else:
                self._close_group()
        return self.places[x]

    def place_of(self, source: Source) -> Place:
        """Return the place of the array that `source` gives."""
        if source not in self.shared:
            array = source.get()
            buffer = Buffer(array=ArrayForm(array.shape, array.dtype, array.strides))
            buffer.source = source
            self.shared[source] = Place(buffer, 0, array.strides)
        return self.shared[source]

    def result(self, y: Var, order: Order, fits: Callable[[Shape], Any] | None = None) -> Place:
        """Choose the place of an output: its home, if the kernel `fits` its strides."""
        home = self.homes.get(y)
        place = home and home(order)
        if not place or (fits and not fits(place.strides)):
            place = fresh(y.shape, y.dtype, order)
        self.places[y] = place
        return place

    def dense_result(self, y: Var, order: Order | None = None) -> Place:
        """Do `result` for a kernel that leaves no gaps. The default order is C's."""
        order = c_order(y.ndim) if order is None else order
        return self.result(y, order, _dense_in(y, order))

    def if_used(self, y: Var, order: Order | None = None) -> Place | None:
        """Do `dense_result` for an output that the kernel can leave out."""
        return self.dense_result(y, order) if y.uses or y in self.saved else None

    def laid_out(self, x: Var, order: Order, fits: Callable[[Shape], Any]) -> Place:
        """Return the place of `x` if the kernel `fits` its strides, and else that of a copy."""
        place = self.place(x)
        if fits(place.strides):
            return place
        if (x, order) not in self.shared:
            self.shared[x, order] = fresh(x.shape, x.dtype, order)
            self.copy(x, place, self.shared[x, order])
        return self.shared[x, order]

    def dense(self, x: Var | None, order: Order | None = None) -> Place | None:
        """Do `laid_out` for a kernel that takes no gaps. The default order is C's."""
        if x is None:
            return None
        if x.is_static and (source := x.source) and order is None:
            return x.recall("dense", None, lambda: self.place_of(self.contiguous(source)))
        order = c_order(x.ndim) if order is None else order
        return self.laid_out(x, order, _dense_in(x, order))

    def packed(self, what: Any, packer: Callable[[], Kernel], weights: Sequence[Any]) -> Place:
        """Return packed weights: kept between calls if they are static, else made once in each.

        Equal `what` stands for the same packing.
        """
        if all(x is None or x.is_static for x in weights):

            def pack() -> Place:
                sources = [x and self.contiguous(x.source) for x in weights]
                return self.place_of(self.sources.derived(what, lambda *w: packer()(*w), *sources))

            first: Var = weights[0]
            return first.recall("packed", (what, weights[1:]), pack)
        if (key := (what, *weights)) not in self.shared:
            kernel = packer()
            self.shared[key] = fresh(kernel.outputs[0][0], BYTES, (0,))
            self.emit(kernel, *map(self.dense, weights), self.shared[key])
        return self.shared[key]

    def contiguous(self, source: Source) -> Source:
        """Return the source of the same values in C order."""
        if source.get().flags.c_contiguous:
            return source
        return self.sources.derived("C order", np.ascontiguousarray, source)

    # ---- Steps ----

    def emit(self, kernel: Kernel, *places: Place | None, may_overwrite: Any = ()) -> None:
        """Add a kernel."""
        self.steps.append(Step(kernel, places, self.label, may_overwrite))
        self.kernels[self._node] = kernel

    def copy(self, x: Var, source: Place, target: Place) -> None:
        """Copy a value of the form of `x`, unless it is in its place already."""
        strides = [broadcast_strides(x.shape, place.strides, x.ndim) for place in (source, target)]
        if not x.size or (source[:2], strides[0]) == (target[:2], strides[1]):
            return
        if is_real(x.dtype) and x.ndim <= MAP_MAX_RANK:
            kernel = planned(x.dtype, x.shape, (strides[0],), (), (0,), (strides[1],), self.threads)
            self.steps.append(Step(kernel, (source, target), self.label, [(1, 0)], is_copy=True))
        else:
            function = Function("NumPy: copy", np.asarray, [x], [x])
            self.steps.append(Step(function, (source, target), self.label))

    def _in_numpy(self, node: Node) -> None:
        given = [self.place(x) if type(x) is Var else None for x in node.operands]
        orders = {
            x.ndim: order_of(x.shape, place.strides)
            for x, place in zip(node.operands[::-1], given[::-1], strict=True)
            if place and not x.source
        }
        for y in node.outputs:
            if y.dtype == OPAQUE[1]:
                self.places[y] = Place(Buffer(array=ArrayForm(*OPAQUE, ())), 0, ())
            else:
                self.result(y, orders.get(y.ndim, c_order(y.ndim)))
        places = [*given, *[self.places[y] for y in node.outputs]]
        op = getattr(getattr(node.op, "of", node.op), "op", node.op)
        name = f"NumPy: {getattr(op, 'function', type(op)).__name__}"
        self.steps.append(
            Step(Function(name, node.op.run, node.operands, node.outputs), places, self.label)
        )

    def _join_group(self, node: Node, name: str, parameter: float) -> None:
        shape = (node.operands[0] if name == "sum" else node.outputs[0]).shape
        if self._group and not self._group.takes(node, shape):
            self._close_group()
        self._group = self._group or maps.Group(shape, node.outputs[0].dtype, node)
        self._group.add(node, name, parameter, node.outputs[0] in self.saved)

    def _close_group(self) -> None:
        group, self._group = self._group, None
        if group is None:
            return
        shape, given = group.shape, list(map(self.place, group.inputs))
        inputs = _strides_among(shape, group.inputs, given)
        # The operand that repeats least leads.
        leader = min(inputs, key=lambda strides: strides.count(0), default=None)
        order = order_of(shape, leader) if leader else c_order(len(shape))
        made = [self.result(y, order) for y in group.unused]
        outputs = _strides_among(shape, list(group.unused), made)
        pairs = itertools.product(enumerate(outputs, len(inputs)), enumerate(inputs))
        alike = [(i, j) for (i, a), (j, b) in pairs if a == b and not group.sums]
        if 0 not in shape:
            kernel = self.kernels[group.last] = group.kernel(inputs, outputs, self.threads)
            self.steps.append(Step(kernel, [*given, *made], group.last.label, alike))


def _dense_in(x: Var, order: Order) -> Callable[[Shape], bool]:
    return lambda strides: is_dense(x.shape, strides, order, x.dtype.itemsize)


def _strides_among(shape: Shape, values: list[Var], places: list[Place]) -> list[Shape]:
    pairs = zip(values, places, strict=True)
    return [broadcast_strides(x.shape, place.strides, len(shape)) for x, place in pairs]
