"""The interpreter of streams: the chunks' outputs, joined, are those of the whole sequence.

A tracer holds the steps that this chunk has settled, and then a tail: those that the sequence
would add if it ended here, as padding at the end does. So ``y[..., :-padding]`` just drops the
tail, and an output that still has one looks ahead.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Indexed, Reduced, Scanned, Shape, Sliding, Window
from cfund._core.tracer import Tracer, Value, apply, raw
from cfund._core.trees import leaves, map_leaves
from cfund._ops.elementwise import Detach
from cfund._ops.indexing import ALL, along
from cfund._ops.joining import Concatenate
from cfund._time.follower import Call, Follower, output_extents
from cfund._time.sizes import Size, selected
from cfund._time.steps import WHOLE, Steps

CANNOT_STREAM = "this model cannot take a sequence in chunks"


class Carry:
    """What a model keeps from one chunk of a sequence for the next. Each starts with a new one."""

    def __init__(self, axis: int | None = None) -> None:
        self.axis = axis  # The chunks' time axis, if not to be found on the first of them.
        self.steps = 0
        self.lengths: Array | int = 0  # Each record's steps so far, in a padded batch.
        self.states: dict[object, Any] = {}  # By layer, kind of operation and use.

    def outline(self) -> list[Any]:
        """Return all that decides which operations the next chunk will need, but for its shape."""
        states = [
            s._replace(emitted=s.emitted > 0) if type(s) is Backlog else s
            for s in self.states.values()
        ]
        return [getattr(leaf, "shape", leaf) for leaf in leaves(states)]

    def counts(self) -> list[int]:
        """Return the counts of steps, which grow with each chunk."""
        return [self.steps, *[s.emitted for s in self.states.values() if type(s) is Backlog]]

    def advance(self, counts: Sequence[int], arrays: Iterable[Array]) -> None:
        """Add to the `counts`, and replace the arrays, for chunks that were run elsewhere."""
        more, unused = iter(counts), iter(arrays)
        self.steps += next(more)
        states, self.states = self.states, {}
        for key, state in states.items():
            state = map_leaves(lambda x: next(unused) if hasattr(x, "shape") else x, state)
            is_backlog = type(state) is Backlog
            self.states[key] = (
                state._replace(emitted=state.emitted + next(more)) if is_backlog else state
            )


class Backlog(NamedTuple):
    """What an operation along time keeps for the next chunk."""

    pasts: tuple[Array, ...] = ()  # Of each timed operand, the last settled steps, as needed.
    emitted: int = 0  # The steps of output that it has settled.
    phase: int = 0  # Where its next output lies, from the last settled step of its input.
    origin: int = 0  # For a slice, the step that it began at.


class _Sequence:
    """The steps of one operand from some earlier chunk on, by their places in the whole."""

    def __init__(self, value: Value, steps: Steps, past: Array | None) -> None:
        assert steps.axis is not None
        self.axis, self.first = steps.axis, steps.start
        self.end = steps.start + value.shape[steps.axis]
        self.settled = self.end - steps.tail
        if past is not None and past.shape[self.axis]:
            self.first -= past.shape[self.axis]
            value = apply(Concatenate(self.axis), past, value)
        self.value = value

    def between(self, start: int, stop: int | None = None, step: int = 1) -> Value:
        if (start, step) == (self.first, 1) and stop in (None, self.end):
            return self.value
        item = slice(start - self.first, None if stop is None else max(stop - self.first, 0), step)
        return self.value[along(self.axis, item)]

    def past(self, start: int) -> Value:
        """Return a copy of the settled steps from `start` on. No gradient passes into it."""
        steps = slice(max(start - self.first, 0), self.settled - self.first)
        return apply(Detach(), self.value[along(self.axis, steps)])


class Streaming(Follower):
    """Follows one chunk. Its `states` replace those of the carry if the call succeeds."""

    setting = "in a stream: the result would depend on the chunks"

    def __init__(self, context: Any, axis: int, batch: int | None, carry: Carry) -> None:
        super().__init__(context, axis, batch)
        self.carry = carry
        self.states: dict[object, Any] = {}
        self._uses: dict[object, int] = {}
        self._thread = threading.get_ident()

    def _state_of(self, call: Call) -> tuple[object, Any]:
        """Return the key of this use of an operation, and its state (None at first)."""
        if threading.get_ident() != self._thread:  # Uses are told apart by their order.
            raise self._cannot("keeps a state, and runs in another thread than the stream")
        kind = self.context.module, type(call.op)
        use = self._uses[kind] = self._uses.get(kind, 0) + 1
        return (kind, use), self.carry.states.get((kind, use))

    def _sequence(self, call: Call, operand: int, past: Array | None) -> _Sequence:
        x, steps = call.values[operand], call.timed[operand]
        try:
            return _Sequence(x, steps, past)
        except ValueError:
            assert past is not None
            first = tuple(size for axis, size in enumerate(past.shape) if axis != steps.axis)
            raise self._changed("batch and channels", first, x.shape) from None

    def _changed(self, what: str, first: Shape, shape: Shape) -> ValueError:
        return ValueError(
            f"each chunk must have the {what} of the first, {first}, but {self.context.culprit()} "
            f"got shape {shape}; reset the stream for a new batch"
        )

    def _cannot(self, fault: str, cause: object = None) -> ValueError:
        return ValueError(f"{CANNOT_STREAM}: {self.context.culprit(cause, by_name=True)} {fault}")

    def _emit(self, y: Value, steps: Steps, start: int, settled: int) -> Tracer:
        """Return the tracer of an output that runs from `start`, and has a tail after `settled`."""
        assert steps.axis is not None
        steps.start, steps.tail = start, start + y.shape[steps.axis] - settled
        steps.cause = (steps.cause or self.context.module) if steps.tail else None
        return Tracer(self, y, steps)

    def varies(self, steps: Steps, shape: Shape) -> bool:
        return True

    def check_meeting(self, steps: Steps) -> None:
        if steps.axis is not None and steps.latest == WHOLE:
            raise ValueError(
                f"{CANNOT_STREAM}: it looks ahead, since it feeds the final state (or "
                'output="last") of a recurrent layer into the steps of the same sequence'
            )

    def check_output(self, steps: Steps) -> None:
        if steps.tail:
            raise self._cannot(
                'looks ahead; give it padding="causal", or trim the end of its output', steps.cause
            )

    def timeless(self, call: Call) -> Value:
        y, summary = call.run(), Steps(None, latest=WHOLE)
        if type(y) is tuple:
            return tuple(Tracer(self, x, summary) if hasattr(x, "shape") else x for x in y)
        return Tracer(self, y, summary)

    def meet_constant(self, call: Call, operand: int, axis: int, steps: Steps) -> None:
        x = call.values[operand]
        if x.shape[axis] > 1 and raw(x).strides[axis]:  # It would start anew with each chunk.
            raise self.refusal("use an array that varies over time but is not from the input")

    def align(self, call: Call, steps: Steps) -> Steps:
        """Hold back the steps that some operands have settled and others have not."""
        key, state = self._state_of(call)
        spans = {(s.start, call.values[i].shape[s.axis], s.tail) for i, s in call.timed.items()}
        if state is None and len(spans) == 1:
            return steps
        state = state or Backlog((None,) * len(call.timed), steps.start)  # type: ignore[arg-type]
        pairs = zip(call.timed, state.pasts, strict=True)
        sequences = {i: self._sequence(call, i, past) for i, past in pairs}
        end = min(sequence.end for sequence in sequences.values())
        settled = min(sequence.settled for sequence in sequences.values())
        self.states[key] = Backlog(tuple(s.past(settled) for s in sequences.values()), settled)
        steps.start, steps.tail = state.emitted, end - settled
        steps.cause = next((its.cause for its in call.timed.values() if its.cause), None)
        if steps.lengths is not None:
            steps.lengths = np.minimum.reduce([its.lengths for its in call.timed.values()])  # type: ignore[arg-type]
        for i, sequence in sequences.items():
            call.values[i] = sequence.between(state.emitted, end)
            call.timed[i] = steps.at(sequence.axis, call.timed[i].batch)
        return steps

    def reduced(self, call: Call, role: Reduced) -> Value:
        raise self._cannot("combines all the steps of the time axis")

    def measured(self, call: Call, steps: Steps) -> Value:
        if not self.context.training or steps.tail:
            raise self._cannot("measures its statistics on all steps")
        return super().measured(call, steps)

    def opaque(self, call: Call, is_stepwise: bool) -> Value:
        if not is_stepwise:
            raise self._cannot(
                "may mix time steps; if it does not, set stepwise = True on its class"
            )
        return self.stepwise(call)

    def scanned(self, call: Call, steps: Steps, role: Scanned) -> Value:
        if not role.causal:
            raise self._cannot("is bidirectional, so it looks ahead")
        self.check_output(steps)
        key, state = self._state_of(call)
        x = call.values[0]
        batch = (*x.shape[: steps.axis], *x.shape[steps.axis + 1 : -1])  # type: ignore[operator]
        if state is not None:
            if batch != state[0]:
                raise self._changed("batch", state[0], x.shape)
            call.values[2 : 2 + role.states] = state[1:]
        outputs = self.scan(call, steps, role, Steps(None, latest=WHOLE))
        self.states[key] = (
            batch,
            *[apply(Detach(), part.value) for part in outputs[1 : 1 + role.states]],
        )
        return outputs

    def joined(self, call: Call) -> Value:
        """Put constants before the first chunk, and after each as its tail."""
        (place, before), *others = call.timed.items()
        if others:
            raise self.refusal("join sequences along the time axis")
        steps, (key, has_begun) = self.output_steps(call, place), self._state_of(call)
        sizes = [x.shape[before.axis] for x in call.values]
        lead, self.states[key] = sum(sizes[:place]), True
        if steps.lengths is not None:
            steps.lengths = steps.lengths + (sum(sizes) - sizes[place])
        y = apply(call.op, *call.values[place if has_begun else 0 :])
        settled = lead + before.start + sizes[place] - before.tail
        return self._emit(y, steps, lead + before.start if has_begun else 0, settled)

    def indexed(self, call: Call, steps: Steps, role: Indexed) -> Value:
        item, before = role.item, call.timed[0]
        if not isinstance(item, slice) or role.to is None:
            raise self.refusal("index the time axis")
        starts_at_end = type(item.start) is not Size and (item.start or 0) < 0
        ends_early = type(item.stop) is not Size and item.stop is not None and item.stop >= 0
        if starts_at_end or ends_early or (item.step or 1) < 0:
            raise self.refusal("take this slice of the time axis")
        key, state = self._state_of(call)
        state = state or Backlog((None,))  # type: ignore[arg-type]
        x = self._sequence(call, 0, state.pasts[0])
        whole, *records = selected(item, before.extents(call.values[0].shape), self)
        new = whole[state.emitted :]
        if (state.emitted and whole.start != state.origin) or (new and new.start < x.first):
            raise self.refusal("take a slice whose start moves along the time axis")
        settled = len(range(whole.start, min(whole.stop, x.settled), whole.step))
        following = whole.start + settled * whole.step
        self.states[key] = Backlog(
            (x.past(following),), settled, following - x.settled, whole.start
        )
        sliced = before.at(before.axis, before.batch)
        if records:
            sliced.lengths = np.array(list(map(len, records)), np.intp)
        y = x.between(new.start, new.stop, new.step) if new else x.between(x.first, x.first)
        return self.apply(role.with_item(ALL), [self._emit(y, sliced, state.emitted, settled)])

    def windowed(self, call: Call, steps: Steps, window: Window) -> Value:
        sliding = window.sliding
        if sliding is None or window.size is None:
            raise self._cannot("looks ahead, or needs the whole of the time axis")
        key, state = self._state_of(call)
        state = state or Backlog((self._lead_in(call, sliding),))
        x, emitted = self._sequence(call, 0, state.pasts[0]), state.emitted
        span, stride, before = sliding.span, sliding.stride, sliding.before
        end = max(int(window.size(x.end)), 0) if x.end else 0

        def first_input(output: int) -> int:
            if not sliding.spreads:
                return output * stride - before
            reached = -((span - 1 - output - before) // stride)
            return max(min(reached, (output + before) // stride, x.settled - 1), 0)

        if sliding.spreads:
            settled = min(x.settled * stride - before, int(window.size(x.settled)))
        else:
            settled = (x.settled + before - span) // stride + 1
        settled = min(max(settled, 0), end) if x.settled else 0
        if end > emitted:
            start = first_input(emitted)
            y = apply(sliding.op, x.between(start), *call.values[1:])
            if skipped := (emitted + before - start * stride) * sliding.spreads:
                y = y[along(x.axis, slice(skipped, None))]
        else:
            y = self._no_steps(call, sliding, x.axis)
        if x.settled:
            phase = (
                settled - x.settled * stride if sliding.spreads else settled * stride - x.settled
            )
            self.states[key] = Backlog((x.past(first_input(settled)),), settled, phase)
        if steps.lengths is not None:
            steps.lengths = output_extents(window.size, steps.lengths)
        return self._emit(y, steps, emitted, settled)

    def _lead_in(self, call: Call, sliding: Sliding) -> Any:
        """Return the padding before the first step."""
        x, axis = call.values[0], call.timed[0].axis or 0
        if sliding.spreads or not x.shape[axis]:
            return None
        fill = x[along(axis, slice(1))] if sliding.fill is None else sliding.fill
        return np.full_like(x, fill, shape=(*x.shape[:axis], sliding.before, *x.shape[axis + 1 :]))

    def _no_steps(self, call: Call, sliding: Sliding, axis: int) -> Value:
        """Return an output with no steps, whose other sizes come from one window of zeros."""
        x, *others = call.values
        zeros = np.zeros_like(x, shape=(*x.shape[:axis], sliding.span, *x.shape[axis + 1 :]))
        return apply(sliding.op, zeros, *others)[along(axis, slice(0))]
