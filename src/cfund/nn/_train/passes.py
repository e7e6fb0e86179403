"""One pass of a model over the data: through batches, windows of time and ranks to a loss."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, as_array
from cfund.nn._layer import Layer, SequenceLayer, Time
from cfund.nn._layers.conv import _Convolution
from cfund.nn._layers.normalization import _BatchNorm
from cfund.nn._losses import Loss, WeightedMean
from cfund.nn._module import Module
from cfund.nn._run import Carry
from cfund.nn._steps import Steps
from cfund.nn._stream import find_time_axis
from cfund.nn._trace import Traced, trace
from cfund.nn._train.batches import Batch
from cfund.nn._train.metrics import Metric
from cfund.nn._train.parallel import Alone


def check_model(model: Module) -> None:
    """Refuse a model that would not take axis 0 for the samples."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a Module, got {type(model).__name__}")
    for name, layer in model.named_modules().items():
        if isinstance(layer, SequenceLayer) and not layer.batch_first:
            raise ValueError(
                f"samples lie on axis 0, where {layer!r}{name and f' (layer {name})'} takes time; "
                "build it with batch_first=True"
            )


def check_batch_axis(model: Module, batch: Batch) -> None:
    """Refuse inputs that a layer would take for one sample, with axis 0 as time or channels."""
    if not any(map(_unbatched_ndim, model.named_modules().values())):
        return
    misled: list[Module] = []

    def observe(layer: Module, shape: tuple[int, ...], output: object) -> None:
        if len(shape) == _unbatched_ndim(layer):
            misled.append(layer)

    # One row is enough, unless a layer wants as many channels as the batch has rows.
    for trial in (batch._replace(rows=batch.rows[:1]), batch):
        with contextlib.suppress(ValueError):  # The real pass will report it.
            run(model, trial.read(), trial.row_lengths(), observe=observe)
            break
    if misled:
        raise ValueError(
            f"{misled[0]!r} would take a whole batch of x, of shape {batch.inputs[0].shape}, for "
            "one sample; x needs one more axis, for its channels or features"
        )


def needs_two_rows(model: Module, batch: Batch) -> bool:
    """Tell whether one row alone would leave a BatchNorm that trains no variance to measure."""
    modules = model.named_modules().values()
    norms = [layer for layer in modules if isinstance(layer, _BatchNorm) and not layer.frozen]
    values: list[int] = []  # in each channel of each row

    def observe(layer: Module, shape: tuple[int, ...], output: object) -> None:
        if layer in norms:
            values.append(math.prod(shape[2:]))

    if norms:
        trial = batch._replace(rows=batch.rows[:2])
        with contextlib.suppress(ValueError):  # The real pass will report it.
            run(model, trial.read(), trial.row_lengths(), observe=observe)
    return 1 in values


def _unbatched_ndim(layer: Module) -> int | None:
    if isinstance(layer, _Convolution):
        return layer._rank + 1
    return 2 if isinstance(layer, SequenceLayer) else None


def run(model: Module, inputs: tuple[Array, ...], lengths: Array | None, **options: Any) -> Traced:
    """Run `model` on one batch. Of several outputs, such as ``y, state``, keep the first."""
    kwargs = {} if lengths is None else {"lengths": lengths}
    output, backward, steps = trace(model, inputs, kwargs, need_dx=False, **options)
    output = as_array(output[0] if isinstance(output, tuple) else output, "the model's output")
    if output.shape[:1] != inputs[0].shape[:1] or (steps and steps.batch):
        raise ValueError(
            f"the model must keep the samples on axis 0, but it turns shape {inputs[0].shape} "
            f"into {output.shape}"
        )
    return Traced(output, backward, steps)


class Scored(NamedTuple):
    """The part of a model's output that counts, beside its target."""

    output: Array
    target: Array
    axes: tuple[int, int]  # Along these, the parts of several ranks are joined.


class Piece(NamedTuple):
    """One rank's share of one step. None stands for that of a rank with no rows."""

    scored: Scored
    gradients: Callable[[Array], dict[str, Array]]  # From the gradient of `scored.output`.


class Means:
    """The loss and the metrics over the steps of a pass, each weighted by what counts in it."""

    def __init__(self, loss: Loss, metrics: Mapping[str, Metric]) -> None:
        self.loss, self.metrics = loss, metrics
        self.sums = dict.fromkeys(["loss", *metrics], 0.0)
        self.sizes = self.sums.copy()

    def add(self, output: Array, target: Array) -> tuple[float, Array]:
        """Score one step, and return its loss and the gradient of that."""
        result = self.loss(output, target)
        if not (isinstance(result, tuple) and len(result) == 2 and np.ndim(result[0]) == 0):
            raise TypeError("loss must return a pair: one number, and its gradient")
        value, gradient = result[0], as_array(result[1], "the gradient of the loss")
        if gradient.shape != output.shape:
            raise ValueError(
                f"loss must return a gradient of shape {output.shape}, got {gradient.shape}"
            )
        scores = {name: metric(output, target) for name, metric in self.metrics.items()}
        for name, score in scores.items():
            if np.ndim(as_array(score, f"the metric {name}")):
                raise TypeError(f"the metric {name} must return one number, got {score!r}")
        # A metric is NaN where it is undefined, as for a batch whose labels are all ignored.
        defined = {name: score for name, score in scores.items() if not math.isnan(score)}
        for name, score in {"loss": value, **defined}.items():
            size = output.size * (score.share if isinstance(score, WeightedMean) else 1)
            self.sums[name] += float(score) * size
            self.sizes[name] += size
        return float(value), gradient

    def result(self, prefix: str = "") -> dict[str, float]:
        """Return each mean."""
        return {
            prefix + name: total / self.sizes[name] if self.sizes[name] else math.nan
            for name, total in self.sums.items()
        }


class Walker:
    """Takes a model through a batch: in one step, or in one for each window of `truncate`."""

    def __init__(self, model: Module, truncate: int | None, ranks: Alone) -> None:
        self.model = model
        self.truncate = truncate
        self.ranks = ranks
        self.axis: int | None = None  # The inputs' time axis, for windows.
        self.checked_ndim = 0

    def pieces(self, batch: Batch, **options: Any) -> Iterator[Piece | None]:
        """Yield this rank's piece of each step. `options` are those of `trace`."""
        mine = batch._replace(rows=self.ranks.share_of(batch.rows))
        if self.truncate is not None:
            yield from self._windows(batch, mine, self.truncate, options)
            return
        if batch.inputs[0].ndim != self.checked_ndim:
            check_batch_axis(self.model, batch)
            self.checked_ndim = batch.inputs[0].ndim
        if len(mine.rows):
            traced = run(self.model, mine.read(), mine.row_lengths(), **options)
            assert mine.target is not None
            yield _piece(traced, mine.target[mine.rows])
        else:
            yield None

    def _windows(
        self, batch: Batch, mine: Batch, size: int, options: dict[str, Any]
    ) -> Iterator[Piece | None]:
        if self.axis is None:
            self.axis = _time_axis(self.model, batch, size)
        total, lengths = batch.inputs[0].shape[self.axis], batch.row_lengths()
        end = total if lengths is None else int(lengths.max())
        if end > total:
            raise ValueError(f"lengths must be at most the number of steps ({total}), got {end}")
        if not len(mine.rows):
            yield from [None] * len(range(0, end, size))
            return
        assert mine.target is not None
        lengths, carry, done = mine.row_lengths(), Carry(self.axis), 0
        for start in range(0, end, size):
            stop = min(start + size, total)
            inputs = mine.read(_window(self.axis, start, stop))
            within = None if lengths is None else np.clip(lengths - start, 0, stop - start)
            traced = run(self.model, inputs, within, carry=carry, **options)
            if traced.steps is None:  # One target a sequence, met in the window where it ends.
                ends = np.full(len(mine.rows), total) if lengths is None else np.maximum(lengths, 1)
                ending = (start < ends) & (ends <= stop)
                yield _some_rows(traced, ending, mine.target[mine.rows[ending]])
                continue
            axis = _target_axis(traced.output, mine.target, traced.steps)
            begin, done = done, done + traced.output.shape[traced.steps.axis]
            steps = mine.target.shape[axis]
            known = start == 0 and _keeps_length(self.model, total)  # Then no step is wasted.
            given, seen = (total, total) if known else (done, stop)
            if given > steps or (seen == total and given < steps):
                raise ValueError(
                    f"y has {steps} steps on axis {axis}, but the model gives {given} for "
                    f"{seen} steps of x"
                )
            yield _piece(traced, mine.target[_window(axis, begin, done)][mine.rows])
            del traced  # Its saved activations need not outlast the step.


def _window(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, stop))


def _time_axis(model: Module, batch: Batch, size: int) -> int:
    """Return the time axis of the input, or refuse a model that cannot take it in windows."""
    x, *others = batch.inputs
    if others:
        raise ValueError(f"truncate takes one array as x, got {len(batch.inputs)}")
    axis = find_time_axis(model, x, size)
    if axis == 0:
        raise ValueError(f"truncate needs x with samples on axis 0 and a time axis, got {x.shape}")
    return axis


def _keeps_length(model: Module, length: int) -> bool:
    layers = [layer for layer in model.named_modules().values() if isinstance(layer, Layer)]
    windowed = [layer for layer in layers if layer._time is Time.WINDOWS]
    return all(layer._output_length(length) == length for layer in windowed)


def _target_axis(output: Array, target: Array, steps: Steps) -> int:
    """Return the time axis of targets: the output's, or 1 for labels, which lack a class axis."""
    if target.ndim < 2:
        raise ValueError(
            f"the model gives an output for each step, of shape {output.shape}, but y has one "
            'target a sequence; a recurrent layer with output="last" gives one output'
        )
    return steps.axis if target.ndim == output.ndim else 1


def _piece(traced: Traced, target: Array) -> Piece:
    """Pair an output with its target. Padded sequences are joined end to end, as a batch of one.

    So any loss or metric ignores the padding, with no need to know about it.
    """
    output, backward, steps = traced
    if steps is None or steps.lengths is None:
        return Piece(Scored(output, target, (0, 0)), lambda dy: backward(dy)[1])
    axis, target_axis = steps.axis, _target_axis(output, target, steps)
    if target.shape[target_axis] != output.shape[axis]:
        raise ValueError(
            f"y must have the output's {output.shape[axis]} steps on axis {target_axis}, got shape "
            f"{target.shape} for an output of shape {output.shape}"
        )
    valid = np.arange(output.shape[axis]) < steps.lengths[:, None]

    def joined(array: Array, axis: int) -> Array:
        return array.swapaxes(1, axis)[valid][None].swapaxes(1, axis)

    def gradients(dy: Array) -> dict[str, Array]:
        padded = np.zeros_like(output)
        padded.swapaxes(1, axis)[valid] = dy.swapaxes(1, axis)[0]
        return backward(padded)[1]

    scored = Scored(joined(output, axis), joined(target, target_axis), (axis, target_axis))
    return Piece(scored, gradients)


def _some_rows(traced: Traced, chosen: Array, target: Array) -> Piece:
    """Pair the `chosen` rows of an output with their targets."""

    def gradients(dy: Array) -> dict[str, Array]:
        padded = np.zeros_like(traced.output)
        padded[chosen] = dy
        return traced.backward(padded)[1]

    return Piece(Scored(traced.output[chosen], target, (0, 0)), gradients)
