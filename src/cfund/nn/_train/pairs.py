"""Outputs beside their targets: matching their time axes, and joining rows, windows and records."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund.nn._train.engine import Tagged, Tree

_ADVICE = (
    "a loss or metric with a required argument `lengths` gets the padded output, for a target "
    "that does not follow its steps"
)


class Pair(NamedTuple):
    """What a model gave for some rows, as a tree of `Tagged`, and their targets, as arrays."""

    output: Tree
    target: Tree

    def first(self) -> Pair:
        """Return the first output, and the target under its key or else the first target."""
        if isinstance(self.output, Tagged) and isinstance(self.target, np.ndarray):
            return self
        path, output = next(iter(_by_path(self.output).items()))
        targets = _by_path(self.target)
        return Pair(output, targets.get(path, next(iter(targets.values()))))

    def padded(self) -> tuple[Tree, Tree, Tree]:
        """Return the output, the target, and the lengths of the output, nested as it is."""
        lengths = map_leaves(lambda part: part.lengths, self.output)
        if all(item is None for item in leaves(lengths)):
            raise ValueError(
                "a loss or metric that requires `lengths` needs padded data, with lengths=, and "
                "an output that keeps its time axis"
            )
        return map_leaves(lambda part: part.array, self.output), self.target, lengths

    def joined(self) -> tuple[Tree, Tree]:
        """Return the output and the target, with padded records end to end as a batch of one.

        So any loss or metric ignores the padding, with no need to know about it.
        """
        if isinstance(self.output, Tagged) and self.output.lengths is None:
            return self.output.array, self.target
        return map_leaves(_joined, self.output), map_leaves(_joined, self.tagged_target())

    def tagged_target(self) -> Tree:
        """Return the target with the time axis and the lengths of the output."""
        tagged = []
        matches = match_targets(self.output, self.target)
        for array, (output, axis) in zip(leaves(self.target), matches, strict=True):
            if axis is not None and array.shape[axis] != (n := step_count(output)):
                raise ValueError(
                    f"y must have the output's {n} steps on axis {axis}, got shape "
                    f"{array.shape} for an output of shape {output.array.shape}; {_ADVICE}"
                )
            tagged.append(Tagged(array, 0, axis, None if axis is None else output.lengths))
        return nested_as(self.target, tagged)


def step_count(part: Tagged) -> int:
    """Return the size of the time axis."""
    count: int = part.array.shape[part.time_axis]
    return count


def match_targets(output: Tree, target: Tree) -> list[tuple[Tagged, int | None]]:
    """Return the output that each target follows, and the target's own time axis if it has one.

    That is the output with the same key or position, or else the first.
    """
    outputs = _by_path(output)
    first = next(iter(outputs.values()))
    matches: list[tuple[Tagged, int | None]] = []
    for path, array in _by_path(target).items():
        partner = outputs.get(path, first)
        if partner.time_axis is None or partner.sample_axis != 0 or array.ndim < 2:
            matches.append((partner, None))
        else:  # Labels lack a class axis, which leaves their time on axis 1.
            matches.append((partner, partner.time_axis if array.ndim == partner.array.ndim else 1))
    if all(o.time_axis is not None for o in outputs.values()) and not any(a for _, a in matches):
        raise ValueError(
            f"the model gives an output for each step, of shape {first.array.shape}, but y has one "
            f'target a sequence. A recurrent layer with output="last" gives one output; {_ADVICE}'
        )
    return matches


def _by_path(tree: Tree, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """Return each leaf under the keys and positions that lead to it."""
    if not isinstance(tree, (tuple, list, dict)):
        return {path: tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {at: leaf for key, item in items for at, leaf in _by_path(item, (*path, key)).items()}


def _true_steps(part: Tagged) -> tuple[int, Array] | None:
    """Return the time axis of a padded array, and the (N, T) mask of its true steps."""
    if part.lengths is None or part.time_axis is None or part.sample_axis != 0:
        return None
    return part.time_axis, np.arange(step_count(part)) < part.lengths[:, None]


def _joined(part: Tagged) -> Any:
    if (found := _true_steps(part)) is None:
        return part.array
    axis, mask = found
    return part.array.swapaxes(1, axis)[mask][None].swapaxes(1, axis)


def padded_again(gradient: Array | None, part: Tagged) -> Array | None:
    """Return the gradient of an output from that of its records end to end."""
    if gradient is None or (found := _true_steps(part)) is None:
        return gradient
    axis, mask = found
    padded: Array = np.zeros_like(part.array)
    padded.swapaxes(1, axis)[mask] = gradient.swapaxes(1, axis)[0]
    return padded


def zip_leaves(combine: Callable[[Sequence[Any]], Any], trees: Sequence[Tree]) -> Tree:
    """Return a tree whose every leaf combines the leaves at that place in `trees`."""
    outlines = [map_leaves(lambda _: "array", tree) for tree in trees]
    if odd := [outline for outline in outlines if outline != outlines[0]]:
        raise ValueError(f"every batch must be nested alike, got {outlines[0]} and {odd[0]}")
    columns = zip(*map(leaves, trees), strict=True)
    return nested_as(trees[0], [combine(column) for column in columns])


def stack_rows(pairs: Sequence[Pair]) -> Pair:
    """Join the rows of several pairs, padded with zeros to the largest shape."""

    def outputs(parts: Sequence[Tagged]) -> Tagged:
        if parts[0].sample_axis != 0:
            return Tagged(None, None)
        lengths = [part.lengths for part in parts if part.lengths is not None]
        array = _padded_rows([part.array for part in parts])
        return Tagged(array, 0, parts[0].time_axis, np.concatenate(lengths) if lengths else None)

    return Pair(
        zip_leaves(outputs, [pair.output for pair in pairs]),
        zip_leaves(_padded_rows, [pair.target for pair in pairs]),
    )


def _padded_rows(arrays: Sequence[Array]) -> Array:
    if len({array.shape[1:] for array in arrays}) > 1:
        largest = np.max([(0, *array.shape[1:]) for array in arrays], axis=0)
        gaps = [np.maximum(largest - array.shape, 0) for array in arrays]
        arrays = [np.pad(a, [(0, n) for n in gap]) for a, gap in zip(arrays, gaps, strict=True)]
    return np.concatenate(arrays)


def stack_windows(windows: Sequence[Pair]) -> Pair:
    """Join what the windows of one batch have given."""
    if len(windows) == 1:
        return windows[0]
    if leaves(windows[0].output)[0].time_axis is None:  # Each has the records that ended in it.
        return stack_rows(windows)

    def along_time(parts: Sequence[Tagged]) -> Tagged:
        first = parts[0]
        if first.time_axis is None:
            return first
        array = np.concatenate([part.array for part in parts], first.time_axis)
        lengths = [part.lengths for part in parts if part.lengths is not None]
        return replace(first, array=array, lengths=np.sum(lengths, 0) if lengths else None)

    target = zip_leaves(along_time, [window.tagged_target() for window in windows])
    return Pair(
        zip_leaves(along_time, [window.output for window in windows]),
        map_leaves(lambda part: part.array, target),
    )


def join_batches(pairs: Sequence[Pair]) -> tuple[Tree, Tree]:
    """Return `Pair.joined` for all of `pairs`. Batches of different shapes also go end to end."""
    return (
        zip_leaves(_end_to_end, [pair.output for pair in pairs]),
        zip_leaves(_end_to_end, [pair.tagged_target() for pair in pairs]),
    )


def _end_to_end(parts: Sequence[Tagged]) -> Array | None:
    if parts[0].sample_axis != 0:
        return None
    arrays = [_joined(part) for part in parts]
    if len(ndims := {array.ndim for array in arrays}) > 1:
        raise ValueError(f"a metric needs batches with one number of axes, got {sorted(ndims)}")
    axes = {axis for axis in range(1, ndims.pop()) if len({a.shape[axis] for a in arrays}) > 1}
    axes |= {part.time_axis for part in parts if part.time_axis and part.lengths is not None}
    if not axes:
        return np.concatenate(arrays)
    # The samples and all these axes are merged into the first of them. The others get size 1.
    merged, front = (0, *sorted(axes)), range(len(axes) + 1)
    moved = [np.moveaxis(array, merged, front) for array in arrays]
    rest = moved[0].shape[len(merged) :]
    whole = np.concatenate([array.reshape(-1, *rest) for array in moved])
    return np.moveaxis(whole.reshape(1, -1, *[1] * (len(axes) - 1), *rest), front, merged)
