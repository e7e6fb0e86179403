"""Running a stretch of local operations a band of rows at a time, each band on one thread.

What lies between the operations then stays in that core's cache, and no thread waits for another
until the stretch ends. The price is that the rows where two bands meet are computed by both.
Only kernels that sum in the same order at any size take part, so bands change no bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cfund._compile import maps
from cfund._compile.graph import Graph, Node, Var
from cfund._core.op import Op
from cfund._native import L2_BYTES, Kernel
from cfund._ops.conv import Conv
from cfund._ops.indexing import ALL, Index
from cfund._ops.joining import Concatenate
from cfund._ops.normalization import BatchNorm
from cfund._ops.resampling import Pool

ROWS = 2  # The axis that is cut, besides the batch.
_AT_ANY_SIZE = ("direct", "planar", "depthwise", "triples", "narrow", "bfloat16")

# The cost model, in cycles of one core.
_MEETING = 8000  # For threads to start a kernel, fetch each other's edges and finish.
_STEP = 700  # To start a kernel on one band.
_PER_SPILLED_BYTE = 0.1  # Of a value that has left the cache before it is read.
_PER_SHARED_BYTE = 0.03  # Of one that stays, but perhaps with another core than reads it.
_PER_WEIGHT_BYTE = 0.04  # Each time that a band reads it from further out.
_ROOM = L2_BYTES * 3 // 4  # For the values that one kernel reads and writes.
_FEWEST_PIXELS = 48  # In a band; fewer would not fill a product's tiles.
_MOST_BANDS, _MOST_NODES = 4096, 256


class Reach(NamedTuple):
    """Row i of an output reads `span` rows of an operand, from ``i * stride + offset``."""

    stride: int = 1
    offset: int = 0
    span: int = 1

    def of(self, rows: range) -> range:
        """Return the operand's rows for these of the output, with any that lie in the padding."""
        start = rows.start * self.stride + self.offset
        return range(start, start + (len(rows) - 1) * self.stride + self.span)


def _reaches(node: Node, kernel: Kernel | None) -> list[Reach | None] | None:
    """Return how a local node reads each operand; None for one that has no rows of its own."""
    op, y, (x, *others) = node.op, node.outputs[0], node.operands
    if y.ndim <= ROWS or not y.size:
        return None
    if type(op) is Conv:
        if op.options.transposed or kernel is None or kernel.algorithm not in _AT_ANY_SIZE:
            return None
        sizes = others[0].shape[2:]
        before = op.options.pads(x.shape[2:], sizes)[0][0]
        window = Reach(op.options.stride[0], -before, op.options.spans(sizes)[0])
        weights = others[: len(others) - op.adds]
        return (
            [window, *[None] * len(weights), *[Reach()] * op.adds] if _are_static(weights) else None
        )
    if type(op) is Pool and not (op.padding[0] or op.ceil_mode):
        return [Reach(op.stride[0], 0, op.spans()[0])]
    if type(op) is BatchNorm and not op.measures and others[0] is None and _are_static(others):
        return [Reach(), *[None] * len(others)]
    if type(op) is Concatenate and op.axis not in (0, ROWS):
        return [Reach()] * len(node.operands)
    if type(op) is Index and {*map(type, op.key)} == {slice} and op.key[0] == ALL:
        rows = range(*op.key[ROWS].indices(x.shape[ROWS]))
        return [Reach(1, rows.start)] if rows.step == 1 else None
    if (found := maps.instruction(node)) and found[0] != "sum":
        shapes = [getattr(each, "shape", ()) for each in node.operands]
        timed = [shape for shape in shapes if ((1,) * y.ndim + shape)[ROWS - y.ndim] > 1]
        if all(len(shape) == y.ndim for shape in timed):
            return [Reach() if shape in timed else None for shape in shapes]
    return None


def _are_static(operands: Sequence[Var | None]) -> bool:
    return all(x is None or x.is_static for x in operands)


class Bands(Op):
    """Some `nodes`, of which only the last has a use elsewhere, cut into `count` bands a sample."""

    nodes: list[Node]
    reaches: Mapping[Node, Any]
    count: int
    orders: list[str]  # Those of the whole convolutions' sums, which a band must keep.


def orders_of_sums(nodes: Iterable[Node], kernels: Mapping[Node, Kernel]) -> list[str]:
    """Name the order in which each convolution sums. Direct and planar have the same."""
    return [kernels[n].algorithm.replace("planar", "direct") for n in nodes if type(n.op) is Conv]


def banded(graph: Graph, kernels: Mapping[Node, Kernel], threads: int) -> Graph:
    """Return `graph` with the stretches in bands that should then be quickest.

    `kernels` are those that its nodes have had as wholes.
    """
    nodes = graph.nodes
    reaches = {node: _reaches(node, kernels.get(node)) for node in nodes}
    # For the nodes up to each: the most cycles that can be saved, and the last stretch for that.
    best: list[tuple[float, int, int]] = [(0.0, 0, 0)]
    for end in range(1, len(nodes) + 1):
        options = _stretches(nodes[max(end - _MOST_NODES, 0) : end], reaches, kernels, threads)
        ways = [(best[end - length][0] + gain, length, count) for gain, length, count in options]
        best.append(max([(best[-1][0], 1, 0), *ways], key=lambda way: way[0]))
    result, end = [], len(nodes)
    while end:
        _, length, count = best[end]
        stretch, end = nodes[end - length : end], end - length
        result.append(_as_one(stretch, reaches, count, kernels) if count else stretch[0])
    return Graph(result[::-1], graph.outputs)


def _stretches(
    nodes: Sequence[Node], reaches: Mapping[Node, Any], kernels: Mapping[Node, Kernel], threads: int
) -> list[tuple[float, int, int]]:
    """Return the gain, the length and the bands of each stretch that ends with the last node."""
    last, found = nodes[-1].outputs[0], []
    halos, unmet = {last: 0}, {last: 0}  # A band's further rows; uses that are yet to be seen.
    whole = work = overlap = weights = footprint = steps = 0.0
    most = _MOST_BANDS
    for length, node in enumerate(reversed(nodes), 1):
        y = node.outputs[0]
        if reaches[node] is None or unmet.get(y) != 0 or len(y) != len(last):
            break
        for x, reach in zip(node.operands, reaches[node], strict=True):
            if reach:
                halos[x] = max(halos.get(x, 0), halos[y] * reach.stride + reach.span - reach.stride)
                unmet[x] = unmet.get(x, x.uses) - 1
        if (kernel := kernels.get(node)) is None:  # It is a view, or part of a later node's kernel.
            continue
        sizes = [x.size * x.dtype.itemsize for x in (y, *node.operands) if x in halos]
        whole += kernel.cycles / kernel.workers + _MEETING * (kernel.workers > 1)
        if y is not last:
            per_byte = (
                _PER_SPILLED_BYTE
                if sizes[0] > _ROOM * threads
                else _PER_SHARED_BYTE * (kernel.workers > 1)
            )
            whole += sizes[0] * per_byte / threads
        work, steps = work + kernel.cycles, steps + _STEP
        overlap += kernel.cycles * max(halos[y], 0) / y.shape[ROWS]
        weights += node.operands[1].size * y.dtype.itemsize if type(node.op) is Conv else 0
        footprint = max(footprint, sum(sizes) / len(y))
        most = min(most, y.shape[ROWS], math.prod(y.shape[2:]) // _FEWEST_PIXELS)

        # The fewest bands that fit the cache, and give each thread as many.
        even = threads // math.gcd(threads, len(y))
        count = even * math.ceil(footprint / _ROOM / even)
        tasks = count * len(y)
        if count <= most and tasks <= _MOST_BANDS and length > 1:
            readings = tasks if weights > _ROOM / 2 else threads
            cost = work + (count - 1) * overlap + tasks * steps
            cost += (readings - 1) * weights * _PER_WEIGHT_BYTE
            found.append((whole - cost / threads - _MEETING * (threads > 1), length, count))
    return found


def _as_one(
    nodes: list[Node], reaches: Mapping[Node, Any], count: int, kernels: Mapping[Node, Kernel]
) -> Node:
    inside = {node.outputs[0] for node in nodes}
    given = {x: None for node in nodes for x in node.operands if type(x) is Var and x not in inside}
    op = Bands(nodes, reaches, count, orders_of_sums(nodes, kernels))
    joint = Node(op, list(given), [], nodes[-1].label)
    joint.outputs = nodes[-1].outputs
    return joint
