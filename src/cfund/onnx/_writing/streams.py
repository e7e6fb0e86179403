"""A stream as a graph that takes a chunk and a state, and gives the outputs and the next state.

The first state is all zeros. For most models those are just what precedes a sequence. For the rest,
the state also counts the chunks, and each of the first few takes a branch of its own.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._compile.graph import NotCompiled
from cfund._core.tracer import Value
from cfund._core.trees import leaves
from cfund._time.streaming import Carry
from cfund.nn._calling import call_in_time
from cfund.nn._run import within
from cfund.nn._stream import Stream
from cfund.nn._trace import trace
from cfund.onnx._writing import graphs
from cfund.onnx._writing.builder import INT64, Builder, Named
from cfund.onnx._writing.moves import padded, sliced
from cfund.onnx._writing.tracing import Run, Trace, Tracing, plain
from cfund.onnx._writing.varying import each

_MOST_FIRST_CHUNKS = 64


def _state(carry: Carry) -> dict[Any, Value]:
    """Return the arrays of a carry, each under a key that it keeps from chunk to chunk."""
    parts = [(key, leaves(state)) for key, state in carry.states.items()]
    return {(key, i): x for key, own in parts for i, x in enumerate(own) if hasattr(x, "shape")}


def _replace_state(carry: Carry, arrays: Sequence[Value]) -> None:
    carry.advance([0] * len(carry.counts()), arrays)


def _zeros(carry: Carry) -> list[Array]:
    return [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in _state(carry).values()]


class StreamTracing(Tracing):
    """Traces the chunks of a new stream, up to the one that all later ones are like."""

    def __init__(self, stream: Stream, args: tuple[Any, ...]) -> None:
        if len(args) != 1 or type(args[0]) is not np.ndarray:
            raise TypeError("a stream takes one example input: a chunk, as an array")
        super().__init__(plain(stream.model), args)
        self._is_bare, self._slots = stream._is_bare, dict[Any, str]()
        fresh = Stream(self.model, time_axis=stream._time_axis)
        with self._undone():
            fresh(args[0])  # It refuses a model that cannot stream, and finds the time axis.
            assert fresh._carry is not None
            self.time_axis = fresh._carry.axis
            self._skips_start = False
            self._skips_start = self._starts_from_zeros(len(self._traces(self.examples, True)))

    def _traces(self, arrays: Sequence[Array], is_example: bool) -> tuple[Trace, ...]:
        carry, traces = Carry(self.time_axis), list[Trace]()

        def call(run: Run, chunk: Value, *state: Value) -> Any:
            unused = iter(state)
            _replace_state(carry, [next(unused) if x.size else x for x in _zeros(carry)])
            output, _ = within(run, call_in_time, run, self.model, (chunk,), {}, carry, False)
            output = output[0] if type(output) is tuple and self._is_bare else output
            return output, [x for x in _state(carry).values() if x.size]

        def slots() -> tuple[str, ...]:
            keys = [key for key, x in _state(carry).items() if x.size]
            return tuple(self._slots.setdefault(key, str(len(self._slots))) for key in keys)

        while len(traces) <= _MOST_FIRST_CHUNKS:
            before, taken = carry.outline(), slots()
            state = [x for x in _zeros(carry) if x.size]
            one, (outline, _) = self._trace(call, [*arrays, *state], is_example)
            traces.append(one._replace(slots=(taken, slots())))
            if carry.outline() == before:
                self.outline = outline if is_example else self.outline
                return tuple(traces[-1:] if self._skips_start else traces)
        raise NotCompiled(
            f"the state still changes its shape after {_MOST_FIRST_CHUNKS} chunks; use a longer "
            "chunk that is a multiple of any stride"
        )

    def _starts_from_zeros(self, count: int) -> bool:
        """Tell whether later chunks' steps, from zeros, do what the first `count` chunks do."""
        (x,), rng = self.examples, np.random.default_rng(0)
        is_float = x.dtype.kind == "f"
        chunks = [x + rng.random(x.shape).astype(x.dtype) * is_float for _ in range(count)]

        def results(carry: Carry) -> list[Any]:
            with np.errstate(all="ignore"):
                found = [
                    (trace(self.model, (chunk,), {}, carry=carry).output, _state(carry))
                    for chunk in chunks
                ]
            return [y for y in leaves(found) if hasattr(y, "shape") and y.size]

        expected = results(carry := Carry(self.time_axis))
        _replace_state(later := copy.copy(carry), [zeros.copy() for zeros in _zeros(carry)])
        found = results(later)
        return [y.shape for y in found] == [y.shape for y in expected] and all(
            np.allclose(a, b, rtol=0, atol=2e-6 * float(np.abs(b).max()))
            for a, b in zip(found, expected, strict=True)
        )


def write(
    g: Builder, traces: Sequence[Trace], chunk: Named, weights: Mapping[str, Array]
) -> tuple[list[Named], list[Named]]:
    """Add the nodes of a stream. Return its state's inputs; and its outputs, the state last."""
    state: dict[str, Named] = {}  # Each array is as large as any chunk needs it.
    for one in traces:
        for slot, y in zip(one.slots[1], one.outputs[-len(one.slots[1]) :], strict=False):
            old = state.get(slot) or Named(g.name(f"state_{len(state)}"), y.shape, y.dtype)
            shape = tuple(each(max, m, n) for m, n in zip(old.shape, y.shape, strict=True))
            state[slot] = Named(old, shape, y.dtype)
    for x in (chunk, *state.values()):
        g.known(x)

    def step(one: Trace) -> list[Named]:
        given = [
            sliced(g, state[slot], {i: slice(x.shape[i]) for i in _short(x, state[slot])})
            for slot, x in zip(one.slots[0], one.inputs[1:], strict=True)
        ]
        outputs, last = graphs.write(g, one, [chunk, *given], weights), dict(state)
        for slot in reversed(one.slots[1]):
            y, whole = outputs.pop(), state[slot]
            widths = {i: (0, whole.shape[i] - y.shape[i]) for i in _short(y, whole)}
            last[slot] = Named(padded(g, y, widths, "constant"), whole.shape, y.dtype)
        return [*outputs, *last.values()]

    if len(traces) == 1:
        return list(state.values()), step(traces[0])
    count = Named(g.name(f"state_{len(state)}"), (1,), INT64)
    outputs = _chosen(g, count, [functools.partial(step, one) for one in traces], 0)
    return [*state.values(), count], [*outputs, Named(g("Add", count, [1]), (1,), INT64)]


def _short(x: Any, whole: Named) -> list[int]:
    """Return the axes on which `x` fills only a part of `whole`."""
    return [axis for axis, size in enumerate(x.shape) if size != whole.shape[axis]]


def _chosen(
    g: Builder, count: Named, steps: Sequence[Callable[[], list[Named]]], first: int
) -> list[Named]:
    """Take ``steps[count - first]``, or else the last, by halves: graphs cannot nest far."""
    if len(steps) == 1:
        return steps[0]()
    half = len(steps) // 2
    branches = []
    for some, start in ((steps[:half], first), (steps[half:], first + half)):
        with g.branch() as branch:
            for y in _chosen(g, count, some, start):
                branch.outputs.append(Named(g("Identity", y), y.shape, y.dtype))
        branches.append(branch)
    early, late = branches
    is_early = g("Less", count, [first + half])
    names = g.several(len(late.outputs), "If", is_early, then_branch=early, else_branch=late)
    outputs = []
    for name, a, b in zip(names, early.outputs, late.outputs, strict=True):
        shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True))
        outputs.append(Named(name, shape, a.dtype))
    return outputs
