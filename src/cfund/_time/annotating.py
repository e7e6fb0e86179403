"""Noting where outputs are padded, in a model that hands `lengths` to its layers by itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from cfund._core.axes import JOINED, WINDOWED, Along, Indexed, Reduced, Scanned
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value
from cfund._time.follower import Call, call_of, output_extents
from cfund._time.sizes import selected
from cfund._time.steps import Steps, TimeAxis


class Annotating(Interpreter):
    """Follows the time axis as far as it plainly goes, so that a loss can leave the padding out.

    It changes no result, and refuses nothing.
    """

    def annotate(self, y: Value, time_axis: TimeAxis) -> Tracer:
        """Return `y` as a tracer that has this time axis."""
        return Tracer(self, y.value if self.owns(y) else y, Steps(*time_axis))

    def finish(self, y: Value) -> tuple[Value, TimeAxis | None]:
        """Return an output, and its time axis."""
        if not self.owns(y):
            return y, None
        return y.value, TimeAxis(y.tag.axis, y.tag.batch, y.tag.lengths)

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> None:
        return None

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        call = call_of(self, op, operands)
        outputs = call.run()
        y, *others = outputs if type(outputs) is tuple else [outputs]
        if hasattr(y, "shape") and (time_axis := self._time_axis(call, y)):
            y = self.annotate(y, time_axis)
        return (y, *others) if type(outputs) is tuple else y

    def _time_axis(self, call: Call, y: Value) -> TimeAxis | None:
        first, steps = next(iter(call.timed.items()))
        x, axis, lengths = call.values[first], steps.axis, steps.lengths
        role, batch = call.role(first, axis), call.role(first, steps.batch)
        assert axis is not None
        if type(batch) is Along and batch is not JOINED and y.ndim == x.ndim:  # A user's code.
            batch = steps.batch or 0
        if type(batch) is not int:
            return None
        if type(role) is int or (type(role) is Reduced and role.to is not None):
            return TimeAxis(role if type(role) is int else axis, batch, lengths)
        if role is WINDOWED:
            size = call.op.window(axis, *[getattr(v, "shape", ()) for v in call.values]).size
            return size and TimeAxis(axis, batch, output_extents(size, lengths))
        if type(role) is Indexed and isinstance(role.item, slice) and role.to is not None:
            whole, *records = selected(role.item, steps.extents(x.shape), self)
            if (role.item.start or 0) >= 0 and whole.step > 0:
                return TimeAxis(role.to, batch, np.array(list(map(len, records)), np.intp))
        keeps_steps = role.keeps_steps if type(role) is Scanned else type(role) is Along
        return (
            TimeAxis(axis, batch, lengths)
            if keeps_steps and y.shape[axis] == x.shape[axis]
            else None
        )
