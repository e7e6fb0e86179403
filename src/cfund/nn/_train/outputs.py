"""Running a model on a batch, and choosing which of its outputs count."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.tape import is_float
from cfund._core.trees import leaves, map_leaves
from cfund.nn._module import Module
from cfund.nn._train import engine
from cfund.nn._train.batches import Batch
from cfund.nn._train.engine import Forward, Grads, Seeds, Tagged, Tree


class Runner:
    """Gives every output of a model, but for the state in a recurrent ``(y, state)``.

    With `first_only` it gives the first array alone. In training, it refuses to leave out an
    output that some parameter needs for its gradient.
    """

    def __init__(self, model: Module, first_only: bool = False) -> None:
        self.model, self.first_only = model, first_only
        self._checked_ndim = 0
        self._checked_gradients = False
        self._sample_axes: dict[tuple[int, int], int] = {}  # By count of outputs and position.

    def check_batch_axis(self, batch: Batch) -> None:
        """Refuse inputs that a layer would take for one sample, or for one sequence."""
        first = batch.first_input
        if first.ndim == self._checked_ndim:
            return
        if (layer := engine.unbatched_layer(self.model, batch.first_rows)) is not None:
            raise ValueError(
                f"{layer!r} would take a whole batch of x, of shape {first.shape}, for "
                "one sample; x needs one more axis, for its channels or features"
            )
        if len(batch.rows):
            engine.check_time_first_layers(self.model, *batch.first_rows(1))
            self._checked_ndim = first.ndim

    def __call__(self, inputs: tuple[Tree, ...], lengths: Array | None, **options: Any) -> Forward:
        """Return the outputs that count. `options` are those of `engine.forward`."""
        output, backward = engine.forward(self.model, inputs, lengths, **options)
        parts, shape = leaves(output), leaves(inputs[0])[0].shape
        if not parts:
            raise ValueError(f"the model must return an array, got {output!r}")
        first = parts[0]
        first.array = as_array(first.array, "the model's output")
        if first.array.shape[:1] != shape[:1] or first.sample_axis:
            raise ValueError(
                f"the model must keep the samples on axis 0, but it turns shape {shape} "
                f"into {first.array.shape}"
            )
        if output is first:
            return Forward(output, backward)
        if self.first_only:
            output = first
        else:
            self._find_samples(parts, inputs, lengths)
            if isinstance(output, tuple) and all(map(_is_state, leaves(output[1:]))):
                output = output[0]
        kept = len(leaves(output))
        if options.get("training") and not self._checked_gradients and count_of(first):
            _check_gradients(parts, kept, backward)
            self._checked_gradients = True
        unused = [None] * (len(parts) - kept)
        return Forward(output, lambda seeds: backward([*seeds, *unused]))

    def _find_samples(
        self, parts: Sequence[Tagged], inputs: tuple[Tree, ...], lengths: Array | None
    ) -> None:
        """Set the sample axis of each output after the first, from its shape."""
        rows = len(parts[0].array)
        for position, part in enumerate(parts[1:], 1):
            if part.lengths is not None:
                continue
            shape: tuple[int, ...] = getattr(part.array, "shape", ())
            key = len(parts), position
            may_be_state = len(shape) == 3 and shape[1] == rows  # (layers, N, hidden)
            if shape[:1] != (rows,):
                part.sample_axis = 1 if may_be_state else None
            elif may_be_state and rows:  # Only another number of rows can tell the two apart.
                if key not in self._sample_axes:
                    self._sample_axes[key] = self._try_other_rows(inputs, lengths, position)
                part.sample_axis = self._sample_axes[key]

    def _try_other_rows(
        self, inputs: tuple[Tree, ...], lengths: Array | None, position: int
    ) -> int:
        rows = [0] * (2 if len(leaves(inputs)[0]) == 1 else 1)
        trial = map_leaves(lambda x: x[rows], inputs), None if lengths is None else lengths[rows]
        parts = leaves(engine.forward(self.model, *trial).output)
        return int(position < len(parts) and np.shape(parts[position].array)[:1] != (len(rows),))


def _is_state(part: Tagged) -> bool:
    return part.array is None or (part.sample_axis == 1 and part.time_axis is None)


def count_of(part: Tagged) -> int:
    """Return the number of values in an output, without its padding."""
    size: int = part.array.size
    if part.lengths is None or part.time_axis is None or not size:
        return size
    positions: int = len(part.lengths) * part.array.shape[part.time_axis]
    steps: int = sum(part.lengths.tolist())
    return size // positions * steps


def _check_gradients(
    parts: Sequence[Tagged], kept: int, backward: Callable[[Seeds], Grads]
) -> None:
    """Refuse to score the first `kept` outputs alone if a parameter reaches only the others."""

    def reached_from(positions: range) -> dict[str, bool]:
        # NaN spreads through weights that are zero, and through a user's own vjp.
        seeds = [
            np.full_like(part.array, np.nan) if i in positions and is_float(part.array) else None
            for i, part in enumerate(parts)
        ]
        with np.errstate(all="ignore"):
            return {name: bool(np.any(grad != 0)) for name, grad in backward(seeds).items()}

    if kept == len(parts) or all((scored := reached_from(range(kept))).values()):
        return
    others = reached_from(range(kept, len(parts)))
    if untrained := [name for name in others if others[name] and not scored[name]]:
        raise ValueError(
            f"the loss gets only the first of the model's outputs, so {', '.join(untrained)} would "
            "never be trained. Write a loss(output, target) of your own, which gets every output "
            "(and a final state too, if the model returns a dict), or freeze those layers"
        )
