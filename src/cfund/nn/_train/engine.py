"""All that training asks of the engine. No other file here knows how a model is traced."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cfund._checks import Array
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund._time.streaming import Carry
from cfund.nn._compiled import calls as compiled
from cfund.nn._compiled.compiler import compiler_of
from cfund.nn._layers.conv import Convolution
from cfund.nn._layers.normalization import BatchNorm
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._module import Module
from cfund.nn._run import current_run
from cfund.nn._trace import trace

Tree: TypeAlias = Any  # An array, or tuples and dicts of them.
Grads: TypeAlias = dict[str, Array]
Seeds: TypeAlias = Sequence[Array | None]  # The gradient of each leaf of a tree. None is zero.
Buffers: TypeAlias = list[tuple[Module, str, Array]]

_LARGEST_TRIAL = 2**24  # Elements of a record that may be run whole to find its time axis.


@dataclass(slots=True)
class Tagged:
    """An output or a target, with the axes that hold its samples and its time steps."""

    array: Any
    sample_axis: int | None = 0  # None for what belongs to the whole batch, such as a penalty.
    time_axis: int | None = None  # Known only with lengths, or in a stream.
    lengths: Array | None = None


class Forward(NamedTuple):
    """The result of `forward`."""

    output: Tree  # Of `Tagged`. The sample axis is 0 wherever the engine knows no better.
    backward: Callable[[Seeds], Grads]  # In training only. It may be called more than once.


def forward(
    model: Module,
    inputs: tuple[Tree, ...],
    lengths: Array | None,
    *,
    training: bool = False,
    rng: np.random.Generator | None = None,
    stream: Carry | None = None,
) -> Forward:
    """Run `model` on one batch, or with `stream` on its next window of time."""
    if lengths is None and stream is None and (found := _compiled(model, inputs, training, rng)):
        return found
    if not training and lengths is None and rng is None and stream is None:  # Nothing to trace.
        return Forward(map_leaves(Tagged, model(*inputs)), _no_gradients)
    kwargs = {} if lengths is None else {"lengths": lengths}
    output, backward, time_axes = trace(
        model,
        inputs,
        kwargs,
        record=training,
        training=training,
        need_dx=False,
        rng=rng,
        carry=stream,
        annotate=lengths is not None,
    )
    tagged = [
        Tagged(array, time.batch or 0, time.axis, time.lengths) if time else Tagged(array)
        for array, time in zip(leaves(output), time_axes, strict=True)
    ]
    return Forward(nested_as(output, tagged), lambda seeds: backward(nested_as(output, seeds))[1])


def _compiled(
    model: Module, inputs: tuple[Tree, ...], training: bool, rng: np.random.Generator | None
) -> Forward | None:
    """Do `forward` from a plan, if the model has one."""
    compiler = compiler_of(model) if current_run() is None else None
    if compiler is None:
        return None
    if not training:
        output = compiled.infer(compiler, model, inputs, {}, rng)
        return (
            None if output is NotImplemented else Forward(map_leaves(Tagged, output), _no_gradients)
        )
    found = compiled.vjp(compiler, model, inputs, {}, (True, rng, None), need_dx=False)
    if found is NotImplemented:
        return None
    output, backward = found
    return Forward(map_leaves(Tagged, output), lambda seeds: backward(nested_as(output, seeds))[1])


def _no_gradients(seeds: Seeds) -> Grads:
    raise RuntimeError("only a pass in training has gradients")


def new_stream(time_axis: int) -> Carry:
    """Return the state in which a model starts on a sequence."""
    return Carry(time_axis)


def find_time_axis(model: Module, x: Array, steps: int) -> int:
    """Return the time axis of the batch `x`, by streaming the start of its first record."""
    record, carry = x[:1], Carry()
    longest = int(np.argmax(record.shape))
    try:
        trace(model, (record[(slice(None),) * longest + (slice(max(steps, 2)),)],), {}, carry=carry)
    except ValueError:  # That was not time, which is then short.
        if record.shape[longest] <= max(steps, 2) or record.size > _LARGEST_TRIAL:
            raise
        trace(model, (record,), {}, carry=carry)
    assert carry.axis is not None
    return carry.axis


def keeps_length(model: Module, x: Array, axis: int) -> bool:
    """Tell whether a model that streams gives one time step for each that it takes."""
    step, carry = x[:1][(slice(None),) * axis + (slice(1),)], Carry(axis)
    # Single steps show a delay. Padding can hide a stride from those, but not from a longer chunk.
    results = [(n, trace(model, (step.repeat(n, axis),), {}, carry=carry)) for n in (1, 1, 16)]
    return all(
        time is None or y.shape[time.axis] == count
        for count, (output, _, time_axes) in results
        for y, time in zip(leaves(output), time_axes, strict=True)
    )


def buffers(model: Module) -> dict[str, Array]:
    """Return the buffers of `model`, under their keys in its state dict."""
    return {
        f"{prefix}.{name}" if prefix else name: module._cfund.arrays[name]
        for prefix, module in model.named_modules().items()
        for name in module._cfund.buffers
    }


def buffer_reader(model: Module) -> Callable[[], Buffers]:
    """Return a quick function that lists each buffer's module, attribute and present value."""
    modules = model.named_modules().values()
    places = [(module, name) for module in modules for name in module._cfund.buffers]
    return lambda: [(module, name, module._cfund.arrays[name]) for module, name in places]


def check_model(model: Module) -> None:
    """Refuse what is no model."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a Module, got {type(model).__name__}")


# Gives the inputs and the lengths of the first so many rows of a batch, or with None of all.
FirstRows: TypeAlias = Callable[[int | None], tuple[tuple[Tree, ...], Array | None]]


def unbatched_layer(model: Module, first_rows: FirstRows) -> Module | None:
    """Return a layer that would take the batch for one sample, with axis 0 as time or channels."""

    def unbatched_ndim(layer: Module) -> int | None:
        if isinstance(layer, Convolution):
            return layer._rank + 1
        return 2 if isinstance(layer, Recurrent) else None

    if not any(map(unbatched_ndim, model.named_modules().values())):
        return None
    # One row is enough, unless a layer wants as many channels as the batch has rows.
    calls = _layer_inputs(model, first_rows, (1, None))
    return next((layer for layer, shape in calls if len(shape) == unbatched_ndim(layer)), None)


def check_time_first_layers(model: Module, inputs: tuple[Tree, ...], lengths: Array | None) -> None:
    """Refuse a recurrent layer that takes the samples for time, given the inputs of one sample.

    One without `batch_first` is right where the model transposes for it. Then a second sample
    gives it no more steps.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules().items()
        if isinstance(layer, Recurrent) and not layer.batch_first
    }
    if not layers:
        return

    def repeated(count: Any) -> tuple[tuple[Tree, ...], Array | None]:
        rows = map_leaves(lambda x: x.repeat(count, axis=0), inputs)
        return rows, None if lengths is None else lengths.repeat(count)

    trials = [_layer_inputs(model, repeated, (count,)) for count in (1, 2)]
    for name, layer in layers.items():
        one, two = ([shape[0] for seen, shape in calls if seen is layer] for calls in trials)
        if not one or one != two:
            raise ValueError(
                f"samples lie on axis 0, where {layer!r}{name and f' (layer {name})'} takes time; "
                "build it with batch_first=True"
            )


def needs_two_rows(model: Module, first_rows: FirstRows) -> bool:
    """Tell whether one row alone would leave a BatchNorm that trains no variance to measure."""
    modules = model.named_modules().values()
    norms = [layer for layer in modules if isinstance(layer, BatchNorm) and not layer.frozen]
    calls = _layer_inputs(model, first_rows, (2,)) if norms else []
    return any(layer in norms and math.prod(shape[2:]) == 1 for layer, shape in calls)


def _layer_inputs(
    model: Module, first_rows: FirstRows, counts: Sequence[int | None]
) -> list[tuple[Module, tuple[int, ...]]]:
    """List each layer's input shape, trying each count of rows until the model takes one."""
    calls: list[tuple[Module, tuple[int, ...]]] = []
    for count in counts:
        inputs, lengths = first_rows(count)
        kwargs = {} if lengths is None else {"lengths": lengths}
        with contextlib.suppress(ValueError):  # The real pass will report it.
            trace(model, inputs, kwargs, observe=lambda m, shape, _: calls.append((m, shape)))
            break
    return calls
