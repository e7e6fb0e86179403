"""The kernel of a stretch in bands: a list of kernels for each band, and the lists side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cfund._compile import memory
from cfund._compile.bands import ROWS, Bands, Reach, orders_of_sums
from cfund._compile.graph import Graph, Node, NotCompiled, Var
from cfund._compile.lowering import Lowering, Step, lowers
from cfund._compile.passes import take
from cfund._compile.places import Buffer, Place, channels_last, indexed
from cfund._compile.program import joined
from cfund._native import Kernel
from cfund._ops.conv import Conv
from cfund._ops.indexing import ALL, Index, Key


class _Band:
    """What some rows of a stretch's output take."""

    def __init__(self, op: Bands, rows: range) -> None:
        self.op, self.output = op, op.nodes[-1].outputs[0]
        self.needed = {self.output: rows}  # The rows of each value that has rows or samples.
        reads = []
        for node in reversed(op.nodes):
            (y,) = node.outputs
            for x, reach in zip(node.operands, op.reaches[node], strict=True):
                if reach:
                    reads.append((x, read := reach.of(self.needed[y])))
                    self._need(x, _inside(read, x))
                elif type(node.op) is not Conv and getattr(x, "ndim", 0) == y.ndim:
                    self._need(x, range(1))
        # Bands with the same outline can share their kernels.
        self.outline = (
            *map(len, self.needed.values()),
            *[(read.start - self.needed[x].start, len(read)) for x, read in reads],
        )

    def _need(self, x: Var, rows: range) -> None:
        if not rows:
            raise NotCompiled("a band lies wholly in the padding")
        known = self.needed.get(x, rows)
        self.needed[x] = range(min(rows.start, known.start), max(rows.stop, known.stop))

    def index(self, x: Var, sample: int) -> Key:
        """Return that of the part of `x` that is needed."""
        samples = slice(sample, sample + 1) if len(x) > 1 else ALL
        return samples, ALL, slice(self.needed[x].start, self.needed[x].stop), *[ALL] * (x.ndim - 3)

    def graph(self) -> tuple[Graph, dict[Var, Var]]:
        """Return the band's own graph, and its part of each value."""
        parts = {x: Var(_cut(x, len(rows)), x.dtype) for x, rows in self.needed.items()}
        nodes: list[Node] = []
        for node in self.op.nodes:
            (y,), reaches = node.outputs, self.op.reaches[node]
            operands = [parts.get(x, x) for x in node.operands]
            for i, (x, reach) in enumerate(zip(node.operands, reaches, strict=True)):
                read = _inside(reach.of(self.needed[y]), x) if reach else None
                if read and read != self.needed[x]:
                    start = read.start - self.needed[x].start
                    key = ALL, ALL, slice(start, start + len(read)), *[ALL] * (x.ndim - 3)
                    operands[i] = Var(_cut(x, len(read)), x.dtype)
                    nodes.append(Node(Index(key), [parts[x]], [operands[i]], None))
            op = _on_rows(node, reaches, self.needed[y])
            nodes.append(Node(op, operands, [parts[y]], node.label))
        graph = Graph(nodes, [parts[self.output]]).pruned()
        graph.unlink()
        return graph, parts


def _inside(rows: range, x: Var) -> range:
    return range(max(rows.start, 0), min(rows.stop, x.shape[ROWS]))


def _cut(x: Var, rows: int) -> tuple[int, ...]:
    return 1, x.shape[1], rows, *x.shape[3:]


def _on_rows(node: Node, reaches: Sequence[Reach | None], rows: range) -> Any:
    """Return the operation that makes these `rows` of an output from those that they read."""
    op, x = node.op, node.operands[0]
    if type(op) is Index:
        return Index((*op.key[:ROWS], ALL, *op.key[ROWS + 1 :]))
    if type(op) is not Conv or not reaches[0]:
        return op
    read, pads = reaches[0].of(rows), op.options.pads(x.shape[2:], node.operands[1].shape[2:])
    own = max(-read.start, 0), max(read.stop - x.shape[ROWS], 0)
    return op.replace(options=op.options._replace(padding=(own, *pads[1:]), method="direct"))


def _planned(outer: Lowering, band: _Band, places: dict[Var, Place]) -> tuple[Kernel, list[Any]]:
    """Return a band's kernel. Each of its arrays is a part of a value in `places`, or a place."""
    (graph, parts), lowering = band.graph(), Lowering(outer.sources, 1, outer.bfloat16)
    given = take(lowering, {parts.get(x, x): place.strides for x, place in places.items()})
    (y,) = graph.outputs
    target = lowering.places.pop(y)
    lowering.homes[y] = lambda order: target
    lowering.lower(graph)
    lowering.copy(y, lowering.place(y), target)
    if orders_of_sums(graph.nodes, lowering.kernels) != band.op.orders:
        raise NotCompiled("a band would sum in another order")
    scratch, values = Buffer(), dict(zip(given, places, strict=True))
    kernel, buffers = joined(memory.assign(lowering.steps, [], scratch, Buffer()), scratch, 1)
    return kernel, [outer.place_of(b.source) if b.source else values[b] for b in buffers]


@lowers(Bands)
def _side_by_side(lowering: Lowering, node: Node) -> None:
    op, (y,), size = node.op, node.outputs, node.outputs[0].shape[ROWS]
    cuts = [range(size * i // op.count, size * (i + 1) // op.count) for i in range(op.count)]
    bands = [_Band(op, rows) for rows in cuts]
    places = {
        x: lowering.place(x) for x in node.operands if x in bands[0].needed or not x.is_static
    }
    places[y] = lowering.result(y, channels_last(y.ndim))
    # Those around the bands have no place in memory yet, so each stands as a whole array.
    wholes = {p.buffer: Buffer(array=p.buffer.as_array()) for p in places.values()}

    def place_for(band: _Band, x: Var, sample: int) -> Place:
        place = places[x]._replace(buffer=wholes[places[x].buffer])
        return indexed(place, x.shape, band.index(x, sample)) if x in band.needed else place

    kernels, steps = dict[Any, tuple[Kernel, list[Any]]](), []
    for sample in range(len(y)):
        for band in bands:
            if band.outline not in kernels:
                kernels[band.outline] = _planned(lowering, band, places)
            kernel, arrays = kernels[band.outline]
            its = [place_for(band, x, sample) if type(x) is Var else x for x in arrays]
            steps.append(Step(kernel, its, None))
    kernel, buffers = joined(steps, None, lowering.threads, side_by_side=True)
    around = {whole: buffer for buffer, whole in wholes.items()}
    lowering.emit(kernel, *[Place(around.get(buffer, buffer), 0, ()) for buffer in buffers])
