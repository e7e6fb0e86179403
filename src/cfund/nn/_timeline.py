"""Following time through a model, so that neither padding nor chunking changes a result."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._cfund_core import empty, is_channels_last
from cfund._checks import Array
from cfund.nn._box import Box, boxed, finished
from cfund.nn._run import Run
from cfund.nn._slots import walk
from cfund.nn._steps import Shape, Steps, TimeAxisError, check_lengths
from cfund.nn._trees import map_leaves

if TYPE_CHECKING:
    from cfund.nn._module import Module


def follow_time(
    run: Run, module: Module, function: Callable[[Box], Any], x: Any, lengths: Any
) -> Any:
    """Return ``function(x)``, the work of `module`, with the time axis of `x` marked.

    Nothing in `x` says which axis that is: (N, T, C), (N, C, T) and (T, N, C) are all in use. So
    each that fits is tried in turn, until a layer that needs time on a certain axis finds it there.
    A wrong guess ends at the first such layer.
    """
    box = boxed(run, x)
    outer = box.binding
    if outer is not None and outer.lengths is not None:
        if lengths is not outer.lengths:
            lengths = check_lengths(lengths, len(outer.lengths), box.shape[outer.axis])
            box = Box(run, box.value, box.node, outer._replace(lengths=lengths)).masked()
        return function(box)

    def attempt(steps: Steps) -> Any:
        output = function(Box(run, box.value, box.node, steps).masked())
        return output if lengths is None else map_leaves(_release, output)

    axis = outer.axis if outer else run.carry.axis if run.carry else None
    guesses = _guesses(box.shape, lengths, axis, run.carry is not None)
    if axis is not None:
        return attempt(guesses[0])
    fits = {steps.axis for steps in guesses}
    if module.stepwise and lengths is not None and box.ndim > 2 and fits >= {1, box.ndim - 1}:
        raise ValueError(
            f"{module!r} cannot tell whether time is on axis 1 or the last of {box.shape}; it "
            "treats each step apart, so call it without lengths, or give them to the whole model"
        )
    modules = [inner for _, inner in walk(module)]
    needs_time = any(inner._needs_time_axis for inner in modules)
    tape, states = len(run.tape), dict(run.states)
    statistics = [(inner, dict(inner._arrays)) for inner in modules if inner._buffers]
    failures: list[tuple[tuple[int, bool], Exception]] = []
    for steps in guesses:
        checks, layers = run.time_checks, run.layers_run
        try:
            output = attempt(steps)
            if run.time_checks > checks or not needs_time:
                if run.carry is not None:
                    run.carry.axis = steps.axis
                return output
            raise TimeAxisError(f"time reaches none of the layers of {type(module).__name__}")
        except ValueError as error:
            wrong_axis = isinstance(error, TimeAxisError)
            failures.append(((run.layers_run - layers, not wrong_axis), error))
            del run.tape[tape:]
            run.states = dict(states)
            for inner, arrays in statistics:
                inner._arrays.update(arrays)
                inner._forget()
            if not wrong_axis and (run.time_checks > checks or not needs_time):
                raise
    raise max(failures, key=lambda failure: failure[0])[1]  # The guess that went furthest.


def time_axes(ndim: int) -> list[int]:
    """Return the axes where an input of `ndim` axes may have time, the likeliest first."""
    return [axis for axis in dict.fromkeys((1, ndim - 1, 0)) if 0 <= axis < ndim]


def _guesses(shape: Shape, lengths: Any, axis: int | None, streaming: bool) -> list[Steps]:
    axes = [a for a in (time_axes(len(shape)) if axis is None else [axis]) if a < len(shape)]
    if not axes or (lengths is not None and len(shape) < 2):
        batch = "" if lengths is None else "a batch axis and "
        raise ValueError(f"x must have {batch}a time axis, got shape {shape}")
    if lengths is None:
        return [Steps(a, streaming=streaming) for a in axes]
    lengths = check_lengths(lengths)
    guesses = [
        Steps(a, int(a == 0), lengths, streaming)
        for a in axes
        if shape[int(a == 0)] == len(lengths) and shape[a] >= lengths.max(initial=0)
    ]
    if not guesses:
        raise ValueError(
            "lengths must have one entry for each sequence, at most the number of steps; got "
            f"{len(lengths)} entries up to {lengths.max(initial=0)} for x of shape {shape}"
        )
    return guesses


def _release(y: Any) -> Any:
    """Zero the padding of an output, and hand its lengths back to the caller."""
    if not isinstance(y, Box) or y.steps is None:
        return y
    box = y.masked()
    return Box(y.run, box.value, box.node, y.steps._replace(binding=y.steps.streaming))


def by_length(
    x: Box, function: Callable[[Box], Box], size: int | None = None, shortest: int = 1
) -> Box:
    """Apply `function` to the sequences of each length apart, without their padding.

    This is right for any operation that treats the records of a batch separately. The result has
    `size` steps (by default, as many as its longest part) if the parts differ in length or `size`
    is given. Sequences below the `shortest` length give zeros.
    """
    run, steps = x.run, x.steps
    assert steps is not None
    assert steps.lengths is not None
    batch, axis, shape, dtype = steps.batch or 0, steps.axis, x.shape, x.dtype
    channels_last = is_channels_last(x.value)
    rows_of: dict[int, list[int]] = {}
    for row, length in enumerate(steps.lengths.tolist()):
        if length >= shortest:
            rows_of.setdefault(length, []).append(row)
    rows_of = rows_of or {shape[axis]: []}  # An output of zeros needs its shape all the same.
    lengths = list(rows_of)
    # A slice takes a lone record without a copy.
    groups = [slice(r[0], r[0] + 1) if len(r) == 1 else np.array(r, int) for r in rows_of.values()]

    def where(rows: Any, length: int) -> tuple[Any, ...]:
        key: list[Any] = [slice(None)] * (max(axis, batch) + 1)
        key[batch], key[axis] = rows, slice(length)
        return tuple(key)

    def scatter(shape: Shape, dtype: Any, keys: list[Any], parts: Any) -> Array:
        whole = empty(shape, dtype, channels_last)
        whole[...] = 0
        for key, part in zip(keys, parts, strict=True):
            if part is not None:
                whole[key] = part
        return whole

    sources = list(map(where, groups, lengths))
    nodes = run.record([x.node], lambda *dys: [scatter(shape, dtype, sources, dys)], len(groups))
    parts = [
        boxed(run, function(Box(run, x.value[key], node)), "the output")
        for key, node in zip(sources, nodes, strict=True)
    ]
    out_shape, out_steps = list(parts[0].shape), None
    if parts[0].ndim < len(shape):  # Time is gone, which leaves the batch first.
        targets = [(rows,) for rows in groups]
        out_shape[0] = len(steps.lengths)
    else:
        sizes = [part.shape[axis] for part in parts]
        targets = list(map(where, groups, sizes))
        out_shape[batch] = len(steps.lengths)
        out_shape[axis] = shape[axis] if sizes == lengths else max(sizes)
        if size is not None or sizes == lengths or len(set(sizes)) > 1:
            out_shape[axis] = out_shape[axis] if size is None else size
            out_lengths = np.zeros_like(steps.lengths)
            for rows, n in zip(groups, sizes, strict=True):
                out_lengths[rows] = n
            out_steps = steps._replace(lengths=out_lengths)
    value = scatter(tuple(out_shape), parts[0].dtype, targets, [part.value for part in parts])
    (node,) = run.record([part.node for part in parts], lambda dy: [dy[key] for key in targets])
    return Box(run, finished(run, value), node, out_steps)
