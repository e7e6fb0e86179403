"""What the interpreters of padded batches and of streams have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._core.axes import (
    JOINED,
    MEASURED,
    MIXED,
    STEPWISE,
    UNKNOWN,
    WINDOWED,
    Axes,
    Indexed,
    Mixed,
    Reduced,
    Role,
    Scanned,
    Shape,
)
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value, apply
from cfund._time.sizes import WatchedShape, sized
from cfund._time.steps import Mask, Steps, TimeAxis, TimeAxisError


class Call(NamedTuple):
    """An operation on values that have been taken out of their tracers."""

    op: Op
    values: list[Value]
    axes: Axes
    timed: dict[int, Steps]  # Of the operands that have a time axis.
    timeless: dict[int, Steps]  # Of the other tracers.

    def role(self, operand: int, axis: int | None) -> Role:
        """Return the role of one axis of an operand."""
        roles = self.axes[operand] if operand < len(self.axes) else ()
        return roles[axis] if axis is not None and axis < len(roles) else MIXED

    def run(self) -> Value:
        """Apply the operation to the values as they now are."""
        return apply(self.op, *self.values)


def call_of(follower: Interpreter, op: Op, operands: Sequence[Any]) -> Call:
    """Take the operands that belong to `follower` out of their tracers."""
    values = list(operands)
    timed: dict[int, Steps] = {}
    timeless: dict[int, Steps] = {}
    for i, x in enumerate(operands):
        if type(x) is Tracer and x.interpreter is follower:
            values[i] = x.value
            (timeless if x.tag.axis is None else timed)[i] = x.tag
    return Call(op, values, op.axes(*[getattr(x, "shape", ()) for x in values]), timed, timeless)


def _regrouped(steps: Steps, role: Mixed) -> Array | None:
    """Return the lengths once each record has become several, or several of one length one."""
    if role.regrouped is None or steps.lengths is None:
        return None
    lengths, (_, count) = steps.lengths, role.regrouped
    if not (count and len(lengths)):
        return None
    if count % len(lengths) == 0:
        return np.repeat(lengths, count // len(lengths))
    groups = lengths.reshape(count, -1) if len(lengths) % count == 0 else None
    return groups[:, 0] if groups is not None and (groups == groups[:, :1]).all() else None


class Follower(Interpreter):
    """Follows time from the input's `axis`. Subclasses say what each role then calls for.

    Padding is always finite, and its gradient is always zero.
    """

    follows_time = True
    setting: str  # As an error puts it.

    def __init__(self, context: Any, axis: int, batch: int | None) -> None:
        super().__init__(context)
        self.axis, self.batch = axis, batch
        self.sizes_read: set[int] = set()  # Those of time axes, from the shapes of tracers.
        self.confirmations = 0  # How many layers for sequences have worked along this time axis.
        # All that follow the input, each from another axis.
        self.candidates: list[Follower] = [self]

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.candidates = []  # Or a cycle would keep the call's arrays until the collector runs.
        super().__exit__(kind, error, traceback)

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        call = call_of(self, op, operands)
        if not call.timed:
            return self.timeless(call)
        first, steps = next(iter(call.timed.items()))
        if steps.is_ambiguous:
            steps = call.timed[first] = self._settled(call, first, steps)
        role = call.role(first, steps.axis)
        if type(role) is int and op.for_sequences and Scanned in map(type, call.axes[first]):
            role = MIXED  # A recurrent layer would take the steps for its batch.
        if type(role) is int:
            return self.kept(call, role)
        if type(role) is Mixed:
            raise self.mixing(role, "time", steps.axis, call.values[first].ndim)
        self.confirmations += op.for_sequences
        if type(role) is Reduced:
            return self.reduced(call, role)
        if role is JOINED:
            return self.joined(call)
        if role is STEPWISE or role is UNKNOWN:
            return self.opaque(call, role is STEPWISE)
        if first or len(call.timed) > 1:
            raise self.refusal("use a sequence as a state or a weight")
        steps = self.output_steps(call, 0)
        if role is WINDOWED:
            assert steps.axis is not None
            shapes = [getattr(x, "shape", ()) for x in call.values]
            return self.windowed(call, steps, op.window(steps.axis, *shapes))
        if role is MEASURED:
            return self.measured(call, steps)
        if type(role) is Scanned:
            return self.scanned(call, steps, role)
        assert type(role) is Indexed
        return self.indexed(call, steps, role)

    def _settled(self, call: Call, operand: int, steps: Steps) -> Steps:
        """Put a single step on whichever adjacent axis of size 1 suits this operation."""
        shape = call.values[operand].shape
        here = steps.axis or 0
        ones = [
            axis
            for axis in range(len(shape))
            if axis != steps.batch and set(shape[min(axis, here) : max(axis, here) + 1]) == {1}
        ]
        roles = {axis: call.role(operand, axis) for axis in (steps.axis, *ones)}
        kept = [axis for axis, role in roles.items() if type(role) is int]
        along = [axis for axis, role in roles.items() if type(role) not in (int, Mixed)]
        along = along if call.op.for_sequences else []
        settled = steps.at((*along, *kept, steps.axis)[0], steps.batch)
        settled.is_ambiguous = not along
        return settled

    # ---- Tracers ----

    def wrap(self, value: Value, steps: Steps) -> Value:
        """Return a tracer, unless nothing is left to follow."""
        return value if steps.axis is None and steps.latest < 0 else Tracer(self, value, steps)

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        return "its place in time"

    def shape(self, tracer: Tracer) -> Shape:
        shape, steps = tracer.value.shape, tracer.tag
        if steps.axis is None or not self.varies(steps, shape):
            return shape  # type: ignore[no-any-return]
        size = sized(shape[steps.axis], {self: steps.extents(shape)})
        return WatchedShape((*shape[: steps.axis], size, *shape[steps.axis + 1 :]))

    def masked(self, value: Value, steps: Steps, fill: float = 0) -> Value:
        """Return `value` with `fill` on its padding."""
        if (steps.is_zero_padded and not fill) or not steps.is_padded(value.shape):
            return value
        mask = Mask(steps.axis, steps.batch, steps.lengths_in(value.shape), fill)  # type: ignore[arg-type]
        if steps.is_private and not fill and type(value) is np.ndarray and value.flags.writeable:
            steps.is_zero_padded = True
            return mask.write(value, 0)
        return apply(mask, value)

    def finish(self, y: Value) -> tuple[Value, TimeAxis | None]:
        """Return an output with zeros on its padding, and its time axis."""
        if not self.owns(y):
            return y, None
        steps = y.tag
        self.check_output(steps)
        if steps.axis is None:
            return y.value, None
        return self.masked(y.value, steps), TimeAxis(
            steps.axis, steps.batch, steps.lengths_in(y.value.shape)
        )

    # ---- Errors ----

    def refusal(self, action: str, advice: str = "") -> ValueError:
        """Return the error for what cannot be done with due regard to time."""
        return ValueError(f"cannot {action} {self.setting}{advice}")

    def rule_out(self, action: str, advice: str) -> None:
        """Refuse `action`; or if time may yet be on another axis, conclude that it is."""
        if self.active and self in self.candidates:
            if len(self.candidates) == 1:
                raise self.refusal(action, advice)
            self.candidates.remove(self)

    def mixing(self, role: Role, held: str, axis: int | None, ndim: int) -> ValueError:
        """Return the error for an operation that mixes the axis that holds time or the batch."""
        if type(role) is Mixed and role.action:
            return self.refusal(f"{role.action} the {held.removeprefix('the ')} axis")
        place = "the last axis" if axis == ndim - 1 else f"axis {axis}"
        return TimeAxisError(
            f"{self.context.culprit()} mixes {place}, which holds {held}; "
            "nn.Transpose swaps two axes"
        )

    # ---- Roles ----

    def output_steps(self, call: Call, operand: int) -> Steps:
        """Return an operand's steps with the records as the output has them, and time unmoved."""
        steps = call.timed[operand]
        role = None if steps.batch is None else call.role(operand, steps.batch)
        if role is None or type(role) is int:
            result = steps.at(steps.axis, role)
        elif type(role) is Indexed and (role.to is not None or np.ndim(role.item)):
            result = steps.at(steps.axis, role.to)
            assert steps.lengths is not None
            result.lengths = steps.lengths[role.item]
        elif type(role) is Mixed and (lengths := _regrouped(steps, role)) is not None:
            result = steps.at(steps.axis, role.regrouped and role.regrouped[0])
            result.lengths = lengths
        else:
            role = Mixed("index") if type(role) is Indexed else role
            raise self.mixing(role, "the batch", steps.batch, call.values[operand].ndim)
        for other in (*call.timed.values(), *call.timeless.values()):
            result.latest = max(result.latest, other.latest)
        if call.timeless:
            self.check_meeting(result)
        return result

    def kept(self, call: Call, axis: int) -> Value:
        """Apply an operation that treats each step apart, and puts time on `axis`."""
        first = next(iter(call.timed))
        steps = self.output_steps(call, first)
        if steps.lengths is not None and steps.batch is None:
            raise self.refusal("index the batch by several arrays")
        if len(call.timed) > 1:
            for other, its in call.timed.items():
                batch = None if its.batch is None else call.role(other, its.batch)
                if other != first and (call.role(other, its.axis), batch) != (axis, steps.batch):
                    raise self.refusal("join arrays whose time axes or lengths differ")
            if (joined := self.align(call, steps)) is None:
                return self.apply(call.op, self._rewrapped(call))
            steps = joined
        for i, roles in enumerate(call.axes):
            if i not in call.timed and axis in roles:
                self.meet_constant(call, i, list(roles).index(axis), steps)
        if call.op.is_singular():
            for i, its in call.timed.items():
                call.values[i] = self.masked(call.values[i], its, 0.5)
        outputs, before = call.run(), call.timed[first]
        y, *others = outputs if type(outputs) is tuple else [outputs]
        assert before.axis is not None
        if y.shape[axis] != call.values[first].shape[before.axis]:
            raise self.refusal("repeat a single step along the time axis")
        steps.axis = axis
        steps.is_private = not call.op.is_view
        steps.is_zero_padded = call.op.is_view and before.is_zero_padded
        steps.is_ambiguous |= call.op.may_blur_axes and y.shape[axis] == 1
        return (Tracer(self, y, steps), *others) if others else Tracer(self, y, steps)

    def _rewrapped(self, call: Call) -> list[Value]:
        tags = call.timed | call.timeless
        return [self.wrap(x, tags[i]) if i in tags else x for i, x in enumerate(call.values)]

    def measured(self, call: Call, steps: Steps) -> Value:
        """Apply an operation whose statistics must leave the padding out."""
        x = call.values[0]
        call.values[1] = steps.lengths_in(x.shape) if steps.is_padded(x.shape) else None
        swaps = call.values[1] is not None and steps.axis != 2
        call.values[0] = x.swapaxes(2, steps.axis) if swaps else x
        y, *state = outputs if type(outputs := call.run()) is tuple else [outputs]
        y = Tracer(self, y.swapaxes(2, steps.axis) if swaps else y, steps)
        return (y, *state) if state else y

    def scan(self, call: Call, steps: Steps, role: Scanned, summary: Steps) -> tuple[Value, ...]:
        """Apply an operation that stops at each record's end. Its states get the `summary`."""
        call.values[1] = call.timed[0].lengths_in(call.values[0].shape)
        y, *others = call.run()
        steps.is_zero_padded = call.op.for_sequences  # Those kernels write no padding but zeros.
        return (
            self.wrap(y, steps if role.keeps_steps else summary),
            *[self.wrap(state, summary) for state in others[: role.states]],
            *[
                Tracer(self, more, steps.at(steps.axis, steps.batch))
                for more in others[role.states :]
            ],
        )

    def stepwise(self, call: Call) -> tuple[Value, ...]:
        """Apply a user's code to the whole; an output has time if its sizes say that it does."""
        first, steps = next(iter(call.timed.items()))
        shape = call.values[first].shape
        axes = [axis for axis in (steps.batch, steps.axis) if axis is not None]
        latest = max(its.latest for its in (*call.timed.values(), *call.timeless.values()))

        def follow(y: Any) -> Value:
            if not hasattr(y, "shape"):
                return y
            same = all(axis < y.ndim and y.shape[axis] == shape[axis] for axis in axes)
            result = steps.at(steps.axis, steps.batch) if same else Steps(None)
            result.latest = latest
            self.check_meeting(result)
            return self.wrap(y, result)

        return tuple(map(follow, call.run()))

    # ---- For subclasses ----

    def varies(self, steps: Steps, shape: Shape) -> bool:
        """Tell whether the array's number of steps is not the sequence's."""
        raise NotImplementedError

    def check_meeting(self, steps: Steps) -> None:
        """Refuse a result that has a time axis, if its `latest` step makes it wrong."""

    def check_output(self, steps: Steps) -> None:
        """Refuse an output that is not what the sequences would give alone and whole."""
        raise NotImplementedError

    def align(self, call: Call, steps: Steps) -> Steps | None:
        """Make the timed operands cover the same steps; None if some have proved timeless."""
        raise NotImplementedError

    def meet_constant(self, call: Call, operand: int, axis: int, steps: Steps) -> None:
        """Deal with an operand that is no sequence, but has an `axis` that lines up with time."""
        raise NotImplementedError

    def timeless(self, call: Call) -> Value:
        """Apply an operation to values with no time axis, some of which have a `latest` step."""
        raise NotImplementedError

    def reduced(self, call: Call, role: Reduced) -> Value:
        """Apply an operation that combines all steps."""
        raise NotImplementedError

    def joined(self, call: Call) -> Value:
        """Concatenate along time."""
        raise NotImplementedError

    def opaque(self, call: Call, is_stepwise: bool) -> Value:
        """Apply a user's code."""
        raise NotImplementedError

    def windowed(self, call: Call, steps: Steps, window: Any) -> Value:
        """Apply an operation that moves a window along time."""
        raise NotImplementedError

    def scanned(self, call: Call, steps: Steps, role: Scanned) -> Value:
        """Apply an operation that passes a state along time."""
        raise NotImplementedError

    def indexed(self, call: Call, steps: Steps, role: Indexed) -> Value:
        """Pick some steps."""
        raise NotImplementedError


def output_extents(size: Any, extents: Any) -> Any:
    """Return the steps that a window's `size` gives for `extents`. An empty record stays empty."""
    return np.maximum(size(extents), 0) * (extents > 0)
