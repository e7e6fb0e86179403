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
from cfund._time.sizes import sized
from cfund._time.steps import TimeAxisError


class Undecided(Interpreter):
    """Its tracers' tags hold the value that each of the `rivals` has, the likeliest first."""

    def __init__(self, context: Any, rivals: list[Follower]) -> None:
        super().__init__(context)
        self.rivals = rivals
        for follower in rivals:
            follower.rivals = rivals

    def inner(self, tracer: Tracer) -> Value:
        return tracer.tag[self.rivals[0]]

    def stake(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        free = [follower for follower in self.rivals if not follower.owns(tracer.tag[follower])]
        self.rivals[:] = (free or self.rivals)[:1]  # Its value is wanted now.
        return None

    def shape(self, tracer: Tracer) -> Shape:
        shapes = [tracer.tag[follower].shape for follower in self.rivals]

        def merged(*sizes: int) -> int:
            extents = {f: e for size in sizes for f, e in getattr(size, "extents", {}).items()}
            return sized(int(sizes[0]), extents) if extents else sizes[0]

        return tuple(map(merged, *shapes))

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        def under(follower: Follower) -> Value:
            return apply(op, *[x.tag[follower] if self.owns(x) else x for x in operands])

        return self.wrap(self.each(under))

    def each(self, attempt: Callable[[Follower], Any]) -> dict[Follower, Any]:
        """Return what `attempt` gives for each rival, and drop those for which it makes no sense.

        So are those whose time axis a layer for sequences has passed over for another's.
        """
        results, errors, confirmed = {}, {}, []
        for follower in list(self.rivals):
            evidence = follower.evidence
            try:
                results[follower] = attempt(follower)
            except (ValueError, IndexError) as error:
                errors[follower] = error
            confirmed += [follower] * (follower.evidence > evidence)
        likely = confirmed or self.rivals
        if results.keys().isdisjoint(likely):
            raise min([errors[f] for f in likely], key=lambda e: isinstance(e, TimeAxisError))
        self.rivals[:] = [follower for follower in likely if follower in results]
        return {follower: results[follower] for follower in self.rivals}

    def wrap(self, results: dict[Follower, Any]) -> Value:
        """Return one value for the `results` of the rivals."""
        first = results[self.rivals[0]]
        if len(results) > 1 and type(first) is tuple:
            parts = [{f: result[i] for f, result in results.items()} for i in range(len(first))]
            return tuple(map(self.wrap, parts))
        return (
            Tracer(self, first, results) if len(results) > 1 and hasattr(first, "shape") else first
        )
