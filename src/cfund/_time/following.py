"""Running a function with the time axis of its input followed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from cfund._checks import Array, axis_index
from cfund._core.axes import Shape
from cfund._core.tracer import Tracer, Value
from cfund._core.trees import leaves, nested_as
from cfund._time.follower import Follower
from cfund._time.padding import Padding
from cfund._time.steps import Steps, TimeAxis, check_lengths
from cfund._time.streaming import Carry, Streaming
from cfund._time.undecided import Undecided

_SAY_WHICH = "say which with time_axis=, or in an attribute of the model called time_axis"


def follow(
    function: Callable[[Tracer], Any],
    x: Value,
    context: Any,
    *,
    lengths: Any = None,
    axis: int | None = None,
    carry: Carry | None = None,
    may_guess: bool = True,
    preferred: object = None,
) -> tuple[Any, list[TimeAxis | None]]:
    """Return ``function(x)`` for a padded batch or the next chunk, and each output's time axis.

    Without an `axis`, time is where the function's operations need it. If several axes would do,
    it takes the `preferred` one, or `may_guess` axis 1. `carry` is updated if the call succeeds.
    """
    lengths = None if lengths is None else check_lengths(lengths)
    axis = axis if carry is None else carry.axis
    with contextlib.ExitStack() as stack:
        followers = [
            stack.enter_context(
                Padding(context, *axes, x.shape[axes[1]])
                if carry is None
                else Streaming(context, *axes, carry)
            )
            for axes in _fitting_axes(x.shape, lengths, axis)
        ]
        inputs = {follower: _input(follower, x, lengths, carry) for follower in followers}
        if len(followers) == 1:
            (follower,) = followers
            output = function(inputs[follower])
            outputs = leaves(output)
        else:
            undecided = stack.enter_context(Undecided(context, followers))
            output = function(undecided.wrap(inputs))
            follower = _decide(undecided, leaves(output), x.shape, may_guess, preferred)
            outputs = [undecided.inner(y) if undecided.owns(y) else y for y in leaves(output)]
        finished = [follower.finish(y) for y in outputs]
    if carry is not None and isinstance(follower, Streaming):
        carry.axis, carry.states = follower.axis, carry.states | follower.states
        carry.steps += x.shape[follower.axis]
        carry.lengths = carry.lengths + (x.shape[follower.axis] if lengths is None else lengths)
    return nested_as(output, [y for y, _ in finished]), [time_axis for _, time_axis in finished]


def _fitting_axes(shape: Shape, lengths: Array | None, axis: int | None) -> list[tuple[int, Any]]:
    """Return the axes that may hold time and the batch, the likeliest first."""
    ndim = len(shape)
    if ndim < (1 if lengths is None else 2):
        batch = "" if lengths is None else "a batch axis and "
        raise ValueError(f"x must have {batch}a time axis, got shape {shape}")
    if axis is None:
        axes = [a for a in dict.fromkeys((1, ndim - 1, *range(2, ndim), 0)) if a < ndim]
    else:
        axes = [axis_index(axis, "time_axis", ndim)]
    if lengths is None:
        return [(a, None) for a in axes]
    longest = lengths.max(initial=0)
    fits = [(a, int(a == 0)) for a in axes if shape[a == 0] == len(lengths) and shape[a] >= longest]
    if not fits:
        raise ValueError(
            "lengths must have one entry for each sequence, at most the number of steps; got "
            f"{len(lengths)} entries up to {longest} for x of shape {shape}"
        )
    return fits


def _input(follower: Follower, x: Value, lengths: Array | None, carry: Carry | None) -> Tracer:
    steps = Steps(follower.axis, follower.batch, lengths)
    if carry is not None:
        steps.start, steps.lengths = (
            carry.steps,
            None if lengths is None else carry.lengths + lengths,
        )
    x, steps.is_zero_padded = follower.masked(x, steps), True
    return Tracer(follower, x, steps)


def _decide(
    undecided: Undecided, outputs: list[Any], shape: Shape, may_guess: bool, preferred: object
) -> Follower:
    """Choose among the candidates that have lasted to the end."""
    candidates = undecided.candidates
    if chosen := [f for f in candidates if preferred in (f.axis, f.axis - len(shape))]:
        possible = chosen
    elif isinstance(candidates[0], Streaming):
        possible = _streamable(undecided, outputs, shape)
    else:
        possible = [f for f in candidates if f.batch == candidates[0].batch]
        possible = possible[:1] if may_guess and possible[0].axis == 1 else possible
    if len(possible) > 1:
        axes = " or ".join(str(follower.axis) for follower in possible)
        raise ValueError(
            f"cannot tell whether time is on axis {axes} of x, which has shape {shape}; "
            + _SAY_WHICH
        )
    candidates[:] = possible
    return candidates[0]


def _streamable(undecided: Undecided, outputs: list[Any], shape: Shape) -> list[Follower]:
    """Return the candidates that a first chunk leaves open."""
    worked_along = [f for f in undecided.candidates if f.confirmations]
    results = undecided.each(
        lambda f: [f.finish(y.tag[f] if undecided.owns(y) else y) for y in outputs]
    )
    candidates: list[Any] = undecided.candidates
    if not any(f.states for f in candidates):  # Then the axis makes no difference.
        return candidates[:1]
    if not candidates[0].confirmations:
        return list(candidates)
    if all(shape[f.axis] == 1 for f in candidates):
        return candidates[:1]
    # A causal model keeps the number of steps.
    keeping = [
        f for f in candidates if any(t and y.shape[t.axis] == shape[f.axis] for y, t in results[f])
    ]
    # If none does, the model may as well look ahead on another axis that its layers work along.
    return keeping if len(keeping) == 1 else list(candidates) if keeping else worked_along


def _followed(x: Value) -> list[Tracer]:
    """Return `x` as each follower sees it, if it has a time axis in their eyes."""
    if type(x) is not Tracer or not x.interpreter.active:
        return []
    if isinstance(x.interpreter, Undecided):
        return [y for follower in x.interpreter.candidates for y in _followed(x.tag[follower])]
    return [x] if isinstance(x.interpreter, Follower) and x.tag.axis is not None else []


def has_time(x: Value) -> bool:
    """Tell whether `x` is a sequence that is being followed."""
    return bool(_followed(x))


def is_streamed(x: Value) -> bool:
    """Tell whether `x` is a chunk of a stream."""
    return any(isinstance(y.interpreter, Streaming) for y in _followed(x))


def axis_of(x: Value) -> int:
    """Return the time axis of a sequence that is being followed, or the likeliest."""
    return _followed(x)[0].tag.axis  # type: ignore[no-any-return]


def lengths_of(x: Value) -> Array | None:
    """Return the steps that each record has in `x`, if it is a padded batch."""
    found: list[Array] = [y.tag.lengths_in(y.value.shape) for y in _followed(x)]
    if not all(np.array_equal(found[0], other) for other in found[1:]):
        raise ValueError(f"cannot tell which axis of x holds time; {_SAY_WHICH}")
    return found[0] if found else None


def with_lengths(x: Tracer, lengths: Any) -> Value:
    """Return a sequence that is being followed, with its records ending at these `lengths`."""
    interpreter = x.interpreter
    if isinstance(interpreter, Undecided):
        return interpreter.wrap(interpreter.each(lambda f: with_lengths(x.tag[f], lengths)))
    if not isinstance(interpreter, Follower) or x.tag.axis is None:
        raise ValueError("lengths were given for an array that has no time axis")
    shape, steps = x.value.shape, x.tag
    batch = int(steps.axis == 0) if steps.batch is None else steps.batch
    if len(shape) < 2:
        raise ValueError(f"lengths needs a batch of sequences, but x has shape {shape}")
    lengths = check_lengths(lengths, shape[batch], shape[steps.axis])
    if np.array_equal(lengths, steps.lengths_in(shape)):
        return x
    steps = steps.at(steps.axis, batch)
    steps.lengths = steps.start + lengths
    return Tracer(interpreter, interpreter.masked(x.value, steps), steps)
