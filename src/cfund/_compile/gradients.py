"""The graph of a backward pass, from that of the forward pass.

Rules are written in NumPy over tracers, so a gradient is fused and planned as any other graph is.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._compile.expansions import EXPANSIONS, LEFTOVERS, RuleBook, constant
from cfund._compile.forms import Form
from cfund._compile.graph import Graph, Node, NotCompiled, Var
from cfund._compile.primitives import OPAQUE, Backward, Extreme, Pullback, Recorded
from cfund._compile.recorder import Recorder
from cfund._compile.rewrites import FUSIONS
from cfund._compile.sources import Sources
from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._core.tape import Patch
from cfund._core.tracer import Tracer, Value, apply
from cfund._ops.activations import Activate
from cfund._ops.elementwise import SLOPES, Cast, Elementwise, wanted_slopes
from cfund._ops.indexing import ALL, Assign, Index, is_basic
from cfund._ops.joining import Concatenate
from cfund._ops.reductions import Reduce
from cfund._ops.shapes import Broadcast, Reshape, Transpose

_RULES_OF_EXPANSION = RuleBook(EXPANSIONS, LEFTOVERS)


class Taken(NamedTuple):
    """A node of the forward pass, as a rule sees it."""

    op: Any
    operands: list[Value]
    outputs: list[Value]
    needs: list[bool]


class Pooled(NamedTuple):
    """A part of a gradient that is cheaper to find together with the other such parts."""

    find: Callable[[list[Any]], Sequence[Value]]  # Takes each part's `use`.
    use: tuple[Any, ...]
    result: int  # Which of its results this gradient is.


class _Rule(NamedTuple):
    gradients: Callable[..., Sequence[Any]]  # Takes a `Taken`, and the gradient of each output.
    applies: Callable[[Any], bool]
    saves: Callable[[Node], list[Form]]  # Further outputs, which the forward kernel then writes.


RULES: dict[type[Op], _Rule] = {}


def gradient_of(
    *kinds: type[Op], when: Any = lambda op: True, saves: Any = lambda node: []
) -> Callable[[Any], Any]:
    """Make the decorated function the rule for these kinds of operation."""

    def register(function: Any) -> Any:
        RULES.update(dict.fromkeys(kinds, _Rule(function, when, saves)))
        return function

    return register


def prepare(forward: Graph) -> None:
    """Give each node that a gradient will pass the further outputs that this takes."""
    for node in forward.nodes:
        if any(y.needs for y in node.outputs):
            rule = RULES.get(type(node.op))
            if rule is None or not rule.applies(node.op):
                node.op, rule = Recorded(node.op, _needs(node)), RULES[Recorded]
            node.outputs += [Var(*form) for form in rule.saves(node)]


def _needs(node: Node) -> list[bool]:
    return [type(x) is Var and x.needs for x in node.operands]


class Derivative(NamedTuple):
    """A backward pass. Its outputs are the gradients that were asked for."""

    graph: Graph
    seeds: list[Var]  # Its inputs: the gradients of the outputs that have one.
    saved: dict[Var, Var]  # For each of its other leaves, the value in the forward pass.


def differentiate(forward: Graph, outputs: Sequence[Var], wanted: Sequence[Var]) -> Derivative:
    """Return the gradients of `wanted` from those of `outputs`, in a graph that is prepared."""
    with Recorder(Sources(), _RULES_OF_EXPANSION) as recorder:
        sums = _Sums(recorder)
        seeds = [Var(y.shape, y.dtype) for y in outputs]
        for y, seed in zip(outputs, seeds, strict=True):
            sums.add(y, recorder.tracer(seed))
        for node in reversed(forward.nodes):
            recorder.label = node.label
            dy = [sums.take(y) for y in node.outputs]
            if any(part is not None for part in dy):
                values = ([sums.borrow(x) for x in each] for each in (node.operands, node.outputs))
                taken = Taken(node.op, *values, _needs(node))  # type: ignore[call-arg]
                parts = RULES[type(node.op)].gradients(taken, *dy)
                for x, part in zip(node.operands, parts, strict=False):
                    sums.add(x, part)
        totals = [(sums.take(x), x) for x in wanted]
        results = [
            constant(sums.borrow(x), 0, x.shape) if total is None else total for total, x in totals
        ]
        graph = Graph(recorder.nodes, list(map(recorder.var, results))).pruned()
    with Recorder(recorder.sources, FUSIONS) as recorder:
        graph = recorder.rewritten(graph)
    graph.unlink()
    used = {x for node in graph.nodes for x in node.operands if type(x) is Var}
    saved = {leaf: x for x, leaf in sums.leaves.items() if leaf in used}
    return Derivative(graph, seeds, saved)


class _Sums:
    """Gathers the parts of each value's gradient, and adds them up when the whole is wanted."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.parts: dict[Var, list[Any]] = {}
        self.leaves: dict[Var, Var] = {}
        self._found: dict[tuple[int, ...], Any] = {}

    def borrow(self, x: Any) -> Value:
        """Return an operand or an output of the forward pass, as an input of this one."""
        if type(x) is Var and x not in self.leaves:
            self.leaves[x] = Var(x.shape, x.dtype)
            self.leaves[x].uses = x.uses
        return self.recorder.tracer(self.leaves[x]) if type(x) is Var else x

    def add(self, x: Any, part: Any) -> None:
        if part is not None and type(x) is Var and x.needs:
            self.parts.setdefault(x, []).append(part)

    def take(self, x: Var) -> Value:
        parts = self.parts.pop(x, [])
        whole = [part for part in parts if type(part) is Tracer]
        if pooled := [part for part in parts if type(part) is Pooled]:
            uses = [part.use for part in pooled]
            if (key := tuple(map(id, uses))) not in self._found:
                self._found[key] = pooled[0].find(uses), uses  # Those must keep their identities.
            whole.append(self._found[key][0][pooled[0].result])
        whole = [part.astype(x.dtype, copy=False) for part in whole]
        return _with_patches(whole, [part for part in parts if type(part) is Patch])


def _with_patches(arrays: list[Value], patches: list[Patch]) -> Value:
    """Return the sum of whole arrays and of patches.

    Patches that lie apart along one axis are joined, if they cover much of it. Others are added
    where they lie.
    """
    lanes: list[tuple[int, list[tuple[range, Patch]]]] = []
    runs = [(run, patch) for patch in patches if (run := _run_of(patch))]
    scattered = [patch for patch in patches if not _run_of(patch)]
    for (axis, cells), patch in sorted(runs, key=lambda pair: pair[0][1].start):
        free = (lane for on, lane in lanes if on == axis and lane[-1][0].stop <= cells.start)
        if (lane := next(free, None)) is None:
            lanes.append((axis, lane := []))
        lane.append((cells, patch))
    for axis, lane in lanes:
        if arrays and 2 * sum(len(cells) for cells, _ in lane) < patches[0].shape[axis]:
            scattered += [patch for _, patch in lane]
        else:
            arrays.append(_joined_along(axis, lane))
    total = functools.reduce(operator.add, arrays) if arrays else None
    for shape, key, values in scattered:
        like: Any = values
        if total is None:
            total = apply(Assign(key), constant(like, 0, shape), values)
        else:
            total = apply(Assign(key), total, apply(Index(key), total) + values)
    return total


def _joined_along(axis: int, lane: list[tuple[range, Patch]]) -> Value:
    """Return the patches of one lane as an array, with zeros between them."""
    shape, pieces, end = lane[0][1].shape, list[Any](), 0
    for cells, patch in lane:
        values: Any = patch.values.reshape(_resized(shape, axis, len(cells)))
        pieces += [constant(values, 0, _resized(shape, axis, cells.start - end)), values]
        end = cells.stop
    pieces.append(constant(pieces[-1], 0, _resized(shape, axis, shape[axis] - end)))
    return np.concatenate(pieces, axis)


def _run_of(patch: Patch) -> tuple[int, range] | None:
    """Return the axis and the cells of a patch that is one run along one axis."""
    items = [item for item in patch.key if item is not None]
    cut = [axis for axis, item in enumerate(items) if item != ALL]
    if len(cut) != 1:
        return None
    cells = range(patch.shape[cut[0]])[items[cut[0]]]
    cells = range(cells, cells + 1) if isinstance(cells, int) else cells
    return (cut[0], cells) if cells and cells.step == 1 else None


def _resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _summed_to(shape: Shape, gradient: Tracer) -> Value:
    """Undo broadcasting."""
    if gradient.shape == shape:
        return gradient
    sizes = (1,) * (gradient.ndim - len(shape)) + shape
    over = tuple(axis for axis, size in enumerate(sizes) if size != gradient.shape[axis])
    return (gradient.sum(over, keepdims=True) if over else gradient).reshape(shape)


def forms_of(*values: Value) -> list[Form]:
    """Return the shapes and dtypes of some tracers."""
    return [(x.shape, x.dtype) for x in values]


# ---- Rules ----


@gradient_of(Recorded, saves=lambda node: [OPAQUE])
def _in_numpy(taken: Taken, *dy: Value) -> Sequence[Any]:
    wanted = [x for x, need in zip(taken.operands, taken.needs, strict=True) if need]
    parts = iter(apply(Pullback(taken.op, forms_of(*wanted)), taken.outputs[-1], *dy[:-1]))
    return [next(parts) if need else None for need in taken.needs]


@gradient_of(Reshape, Transpose, Reduce, when=lambda op: getattr(op, "function", np.sum) is np.sum)
@gradient_of(Index, when=lambda op: is_basic(op.key))
def _from_shape(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return taken.op.vjp(dy, taken.operands[0].shape, taken.needs)  # type: ignore[no-any-return]


@gradient_of(Broadcast, Cast)
def _spread(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return [_summed_to(taken.operands[0].shape, dy)]


@gradient_of(Extreme)
def _shared_by_ties(taken: Taken, dy: Tracer) -> Sequence[Any]:
    top, x = taken.operands  # If `top` is NaN, the cells that are NaN win.

    def wins() -> Value:  # Finding them twice is quicker than keeping them.
        return np.maximum((x == top).astype(x.dtype), (x != x).astype(x.dtype))

    share = dy / wins().sum(taken.op.over, keepdims=True)
    return None, wins() * share


@gradient_of(Concatenate)
def _joined(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return taken.op.vjp(dy, [x.shape[taken.op.axis] for x in taken.operands], taken.needs)  # type: ignore[no-any-return]


@gradient_of(Assign, when=lambda op: is_basic(op.key))
def _assigned(taken: Taken, dy: Tracer) -> Sequence[Any]:
    part, shape = apply(Index(taken.op.key), dy), np.shape(taken.operands[1])
    return apply(taken.op, dy, 0), _summed_to(shape, part[(None,) * (len(shape) - part.ndim)])


@gradient_of(Elementwise)
def _elementwise(taken: Taken, dy: Tracer) -> Sequence[Any]:
    name, values = taken.op.function.__name__, [*taken.outputs, *taken.operands]
    if name not in SLOPES:
        raise NotCompiled(f"{name} has no gradient")
    parts = [None] * len(taken.needs)
    for i, slope, places in wanted_slopes(name, tuple(taken.needs))[0]:
        parts[i] = _summed_to(taken.operands[i].shape, slope(dy, *[values[p] for p in places]))
    return parts


def through(activation: Activate | None, dy: Tracer, saved: Tracer) -> Value:
    """Return the gradient before an activation."""
    return apply(Backward(activation, forms_of(dy)), dy, saved)[0] if activation else dy


@gradient_of(Activate)
def _activated(taken: Taken, dy: Tracer) -> Sequence[Any]:
    return [
        through(taken.op, dy, (taken.outputs if taken.op.settled_by_output else taken.operands)[0])
    ]
