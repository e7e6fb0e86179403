"""One rank's share of the work on a batch: in one piece, or in windows of time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund.nn._module import Module
from cfund.nn._train import engine
from cfund.nn._train.batches import Batch, read_rows
from cfund.nn._train.engine import Forward, Grads, Seeds, Tagged, Tree
from cfund.nn._train.outputs import Runner
from cfund.nn._train.pairs import Pair, match_targets, step_count


class Share(NamedTuple):
    """One rank's part in one update. None stands for that of a rank with no rows."""

    pair: Pair
    backward: Callable[[Seeds], Grads]


def in_one_piece(runner: Runner, batch: Batch, mine: Batch, **options: Any) -> Share | None:
    """Run the model on the rows of `batch` that are `mine`."""
    runner.check_batch_axis(batch)
    if not len(mine.rows):
        return None
    output, backward = runner(mine.read_inputs(), mine.row_lengths(), **options)
    return Share(Pair(output, mine.read_target()), backward)


class Windows:
    """Takes a model through each batch `size` time steps at once, carrying its state."""

    def __init__(self, runner: Runner, size: int) -> None:
        self.runner, self.size = runner, size
        self._time: tuple[int, bool] | None = None  # See `_time_axis`; from the first batch.

    def shares(self, batch: Batch, mine: Batch, **options: Any) -> Iterator[Share | None]:
        """Yield a share for each window, from the rows of `batch` that are `mine`."""
        model, size = self.runner.model, self.size
        axis, keeps_length = self._time = self._time or _time_axis(model, batch, size)
        total, lengths = batch.first_input.shape[axis], batch.row_lengths()
        end = total if lengths is None else int(lengths.max())
        if end > total:
            raise ValueError(f"lengths must be at most the number of steps ({total}), got {end}")
        if not len(mine.rows):
            yield from [None] * len(range(0, end, size))
            return
        lengths, stream = mine.row_lengths(), engine.new_stream(axis)
        ends = np.full(len(mine.rows), total) if lengths is None else np.maximum(lengths, 1)
        targets = _TargetWindows(mine, total, keeps_length)
        for start in range(0, end, size):
            stop = min(start + size, total)
            inputs = mine.read_inputs(_window(axis, start, stop))
            within = None if lengths is None else np.clip(lengths - start, 0, stop - start)
            result = self.runner(inputs, within, stream=stream, **options)
            if _is_per_step(result.output):
                yield Share(Pair(result.output, targets.next(result.output, stop)), result.backward)
            else:  # One target a sequence, met in the window where it ends.
                yield _some_rows(result, mine, (start < ends) & (ends <= stop))
            del result  # Its saved activations need not outlast the update.


class _TargetWindows:
    """Reads as many time steps of each target as its output has given."""

    def __init__(self, batch: Batch, input_steps: int, keeps_length: bool) -> None:
        self.batch, self.input_steps, self.keeps_length = batch, input_steps, keeps_length
        self.done = [0] * len(leaves(batch.target))

    def next(self, output: Tree, seen: int) -> Tree:
        """Return the targets of `output`, which has come from the first `seen` steps of x."""
        target, total, arrays = self.batch.target, self.input_steps, []
        for i, (array, (partner, axis)) in enumerate(
            zip(leaves(target), match_targets(output, target), strict=True)
        ):
            window: tuple[slice, ...] = ()
            if axis is not None:
                begin, steps = self.done[i], array.shape[axis]
                self.done[i] += step_count(partner)
                # If the first window can tell that y does not fit, no update is wasted.
                is_known = seen == self.done[i] and self.keeps_length
                given, fed = (total, total) if is_known else (self.done[i], seen)
                if given > steps or (fed == total and given < steps):
                    raise ValueError(
                        f"y has {steps} steps on axis {axis}, but the model gives {given} for "
                        f"{fed} steps of x"
                    )
                window = _window(axis, begin, self.done[i])
            arrays.append(read_rows(array, self.batch.rows, window))
        return nested_as(target, arrays)


def _window(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _time_axis(model: Module, batch: Batch, size: int) -> tuple[int, bool]:
    """Return the input's time axis, and whether outputs have as many steps; or refuse the model."""
    x = batch.first_input
    if len(batch.inputs) > 1 or batch.inputs[0] is not x:
        raise ValueError(f"truncate takes one array as x, got {len(leaves(batch.inputs))}")
    # One record on disk may be longer than memory, and only its shape matters here.
    trial = x if isinstance(x, np.ndarray) else np.broadcast_to(np.zeros((), x.dtype), x.shape)
    axis = engine.find_time_axis(model, trial, size)
    if axis == 0:
        raise ValueError(f"truncate needs x with samples on axis 0 and a time axis, got {x.shape}")
    return axis, engine.keeps_length(model, trial, axis)


def _is_per_step(output: Tree) -> bool:
    kinds = {part.time_axis is not None for part in leaves(output) if part.sample_axis == 0}
    if len(kinds) > 1:
        raise ValueError(
            "truncate needs outputs that all have a time axis, or all lack one: an output for the "
            "whole sequence is not known until its last window"
        )
    return kinds.pop()


def _some_rows(result: Forward, batch: Batch, chosen: Array) -> Share:
    """Pair the `chosen` rows of the outputs with their targets."""

    def rows_of(part: Tagged) -> Tagged:
        return Tagged(part.array[chosen]) if part.sample_axis == 0 else part

    def in_all_rows(seed: Array | None, part: Tagged) -> Array | None:
        if seed is None or part.sample_axis != 0:
            return seed
        whole: Array = np.zeros_like(part.array)
        whole[chosen] = seed
        return whole

    target = batch._replace(rows=batch.rows[chosen]).read_target()
    return Share(
        Pair(map_leaves(rows_of, result.output), target),
        lambda seeds: result.backward(list(map(in_all_rows, seeds, leaves(result.output)))),
    )
