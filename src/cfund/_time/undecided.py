"""Following time before it is known which axis of the input holds it.

Nothing in an array says so: (N, T, C), (N, C, T) and (T, N, C) are all in use. So each axis that
fits gets a follower, and each operation runs under all of them, until only one makes sense of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value, apply
from cfund._time.follower import Follower
from cfund._time.sizes import WatchedShape, sized
from cfund._time.steps import TimeAxisError


class Undecided(Interpreter):
    """Its tracers' tags hold the value that each of the `candidates` has, the likeliest first."""

    follows_time = True

    def __init__(self, context: Any, candidates: list[Follower]) -> None:
        super().__init__(context)
        self.candidates = candidates
        for follower in candidates:
            follower.candidates = candidates

    def inner(self, tracer: Tracer) -> Value:
        return tracer.tag[self.candidates[0]]

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        free = [follower for follower in self.candidates if not follower.owns(tracer.tag[follower])]
        self.candidates[:] = (free or self.candidates)[:1]  # Its value is wanted now.
        return None

    def shape(self, tracer: Tracer) -> Shape:
        shapes = [tuple.__iter__(tracer.tag[follower].shape) for follower in self.candidates]

        def merged(*sizes: int) -> int:
            extents = {f: e for size in sizes for f, e in getattr(size, "extents", {}).items()}
            return sized(int(sizes[0]), extents) if extents else sizes[0]

        return WatchedShape(map(merged, *shapes))

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        def under(follower: Follower) -> Value:
            return apply(op, *[x.tag[follower] if self.owns(x) else x for x in operands])

        return self.wrap(self.each(under))

    def each(self, attempt: Callable[[Follower], Any]) -> dict[Follower, Any]:
        """Return what `attempt` gives for each candidate; drop those where it makes no sense.

        So are those whose time axis a layer for sequences has passed over for another's.
        """
        results, errors, confirmed = {}, {}, []
        for follower in list(self.candidates):
            confirmations = follower.confirmations
            try:
                results[follower] = attempt(follower)
            except (ValueError, IndexError) as error:
                errors[follower] = error
            confirmed += [follower] * (follower.confirmations > confirmations)
        likely = confirmed or self.candidates
        if results.keys().isdisjoint(likely):
            raise min([errors[f] for f in likely], key=lambda e: isinstance(e, TimeAxisError))
        self.candidates[:] = [follower for follower in likely if follower in results]
        return {follower: results[follower] for follower in self.candidates}

    def wrap(self, results: dict[Follower, Any]) -> Value:
        """Return one value for the `results` of the candidates."""
        first = results[self.candidates[0]]
        if len(results) > 1 and type(first) is tuple:
            parts = [{f: result[i] for f, result in results.items()} for i in range(len(first))]
            return tuple(map(self.wrap, parts))
        return (
            Tracer(self, first, results) if len(results) > 1 and hasattr(first, "shape") else first
        )
