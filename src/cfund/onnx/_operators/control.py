"""Branches, loops and lists of arrays. A subgraph arrives as a function, which gives a list."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cfund._core.tracer import Value
from cfund.onnx._limits import check_size
from cfund.onnx._operators.shapes import split
from cfund.onnx._operators.table import ANY_NUMBER, Count, DType, Flag, Form, Number, Seen, operator

_Body: TypeAlias = Callable[..., list[Value]]

_MOST_STEPS = 100_000  # Of a loop, which is unrolled.


@operator("If", outputs=ANY_NUMBER)
def branch(condition: Number, *, then_branch: _Body, else_branch: _Body) -> tuple[Value, ...]:
    return tuple(then_branch() if condition else else_branch())


def _stacked(steps: list[list[Value]], count: int) -> list[Value]:
    """Return each of `count` outputs over all steps."""
    if count and not steps:
        raise NotImplementedError("a loop with no steps cannot tell the shapes that it gathers")
    return [np.stack(parts) for parts in zip(*steps, strict=True)]


def _endless(given: Any) -> Any:
    return given.count is None and given.condition is None and "neither a count nor a condition"


@operator("Loop", outputs=ANY_NUMBER, lacks=_endless)
def loop(
    count: Number = None, condition: Number = None, *state: Value, body: _Body, outputs: int
) -> tuple[Value, ...]:
    goes_on, steps = np.array(condition is None or bool(condition)), list[list[Value]]()
    count = _MOST_STEPS + 1 if count is None else count
    for i in range(count):
        if condition is not None and not goes_on:
            break
        if (count if condition is None else i + 1) > _MOST_STEPS:
            raise ValueError(f"a loop takes over {_MOST_STEPS:,} steps")
        goes_on, *results = body(np.array(i, np.int64), goes_on, *state)
        state = tuple(results[: len(state)])
        steps.append(results[len(state) :])
        check_size((len(steps), sum(int(y.size) for y in steps[-1])))
    return *state, *_stacked(steps, outputs - len(state))


@operator("Scan", since=9, outputs=ANY_NUMBER)
def scan(
    *inputs: Value,
    body: _Body,
    num_scan_inputs: Count,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    outputs: int,
) -> tuple[Value, ...]:
    def with_options(*lists: Sequence[Value]) -> "zip[tuple[Value, ...]]":
        return zip(*[each or [0] * len(lists[0]) for each in lists], strict=True)

    state, steps = list(inputs[:-num_scan_inputs]), []
    given = with_options(inputs[-num_scan_inputs:], scan_input_axes, scan_input_directions)
    sequences = [np.moveaxis(x, axis, 0)[:: -1 if back else 1] for x, axis, back in given]
    for step in zip(*sequences, strict=True):
        results = body(*state, *[part[...] for part in step])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    made = _stacked(steps, outputs - len(state))
    gathered = with_options(made, scan_output_axes, scan_output_directions)
    return *state, *[np.moveaxis(y[:: -1 if back else 1], 0, axis) for y, axis, back in gathered]


# ---- Lists, which only lie between nodes ----

operator("SequenceConstruct")(lambda *parts: list(parts))


@operator("SequenceEmpty")
def no_parts(*, dtype: DType = None) -> list[Value]:
    return []


@operator("SequenceLength")
def count_parts(parts: Form) -> Value:
    return np.int64(len(parts))


@operator("SequenceAt")
def part_at(parts: list[Value], place: Number) -> Value:
    return parts[place]


@operator("SequenceInsert")
def with_part(parts: list[Value], x: Value, place: Number = None) -> list[Value]:
    place = len(parts) if place is None else place
    return [*parts[:place], x, *parts[place:]]


@operator("SequenceErase")
def without_part(parts: list[Value], place: Number = None) -> list[Value]:
    del (rest := list(parts))[-1 if place is None else place]
    return rest


@operator("ConcatFromSequence")
def joined(parts: list[Value], *, axis: int, new_axis: Flag = 0) -> Value:
    check_size([sum(int(x.size) for x in parts)])
    return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)


@operator("SplitToSequence")
def in_parts(x: Value, sizes: Seen = None, *, axis: int = 0, keepdims: Flag = 1) -> list[Value]:
    if sizes is not None and sizes.ndim:
        return list(split(x, sizes.tolist(), axis=axis, outputs=len(sizes)))
    size = 1 if sizes is None else sizes.item()
    parts = np.split(x, list(range(size, x.shape[axis], size)), axis)
    return parts if keepdims or sizes is not None else [np.squeeze(part, axis) for part in parts]
