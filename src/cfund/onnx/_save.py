"""Writing a model as an ONNX file."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cfund._checks import axis_index
from cfund._compile.graph import NotCompiled
from cfund._core.advice import Unsupported
from cfund._core.trees import leaves
from cfund._files import atomic_write
from cfund._optional import require
from cfund.nn._holder import CHANGING
from cfund.nn._module import Module
from cfund.nn._stream import Stream
from cfund.nn._trace import as_inputs
from cfund.onnx._writing import graphs, names, protos, streams
from cfund.onnx._writing.axes import Axes, Places, Traces
from cfund.onnx._writing.builder import Builder, Named
from cfund.onnx._writing.streams import StreamTracing
from cfund.onnx._writing.tracing import Tracing, is_array, plain
from cfund.onnx._writing.varying import Varying


class Saved(NamedTuple):
    """What `save` has written. Print it for a summary.

    Attributes
    ----------
    inputs, outputs : dict
        The shape of each, by its name, in the file's order. A free axis has its name for a size.
        In an output, None stands for a size that changes with the free axes.
    free : tuple of str
        The axes that may have any size that the model takes.
    fixed : dict
        For each axis that was wanted free but has the example's size, the reason.
    pinned : dict
        The integer inputs that the model branches on, with the one value that the file takes.
    """

    inputs: dict[str, tuple[int | str, ...]]
    outputs: dict[str, tuple[int | str | None, ...]]
    free: tuple[str, ...]
    fixed: dict[str, str]
    pinned: dict[str, int]

    def __str__(self) -> str:
        lines = [
            f"{role} {name}: ({', '.join('?' if n is None else str(n) for n in shape)})"
            for role, shapes in (("input ", self.inputs), ("output", self.outputs))
            for name, shape in shapes.items()
        ]
        lines += [f"{name} is fixed: {reason}" for name, reason in self.fixed.items()]
        lines += [f"{name} must be {value}" for name, value in self.pinned.items()]
        return "\n".join(lines)


class _Written(NamedTuple):
    builder: Builder
    inputs: list[Named]
    outputs: dict[str, Named]
    pinned: dict[Named, Any]


def save(
    model: Module | Stream,
    path: str | os.PathLike[str],
    *inputs: Any,
    free_axes: Mapping[str, int | Mapping[str, int]] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> Saved:
    """Write a model's inference as an ONNX file of opset 17, with weights under their own names.

    Parameters
    ----------
    model : Module or Stream
        A stream's file takes a chunk and then ``state_0``, ``state_1`` and so on, which start as
        zeros. After its outputs it gives ``next_state_0`` and so on, for the next chunk.
    path : path-like
        It is replaced only once the whole file has been written.
    *inputs
        Example arguments of the model. Each array among them, also within a tuple or a dict,
        becomes an input of the file. Python's numbers and strings become part of the graph.
    free_axes : mapping, optional
        A name for each axis that should take any size, and its place: either an axis of the first
        input, as in ``{"batch": 0, "time": 2}``, which other inputs then share as they must; or the
        axis of each input that has it, as in ``{"batch": {"x": 0, "state": 1}}``. The default is
        axis 0, or the axes that were free in a loaded file. One that cannot be free is fixed, with
        a warning if it was asked for.
    input_names, output_names : sequence of str, optional
        By default they follow the arguments of `forward` and the keys of dicts.

    Returns
    -------
    Saved
        The names and shapes in the file, and why any axis is not free.

    Raises
    ------
    NotImplementedError
        With a list of all in the model that ONNX cannot express.
    """
    require("onnx", "onnx")
    if not isinstance(model, (Module, Stream)):
        raise TypeError(f"model must be an nn.Module or an nn.Stream, got {type(model).__name__}")
    path, args = os.fspath(path), as_inputs(inputs)
    examples = [x for x in leaves(args) if is_array(x)]
    if not examples or any(x.dtype.kind not in "biuf" for x in examples):
        raise TypeError("give example inputs after the path, as arrays of real numbers")
    if not all(x.size for x in examples):
        raise ValueError("the example inputs must not be empty")
    if not isinstance(free_axes, Mapping | None) or not all(map(_is_name, free_axes or ())):
        raise TypeError(f"free_axes must map names to axes, as {{'batch': 0}}; got {free_axes!r}")
    with CHANGING:  # So no other thread swaps a weight between two traces.
        try:
            if isinstance(model, Stream):
                tracing: Tracing = StreamTracing(model, args)
            else:
                tracing = Tracing(plain(model), args)
            usual = names.of_inputs(tracing.model, args, is_array)
            given = names.chosen(input_names, usual, tracing.weights, "input_names")
            axes = Axes(tracing, functools.partial(_write, tracing, given, output_names))
        except (NotCompiled, Unsupported) as error:
            raise graphs.refusal([str(error)]) from error
        if free_axes is None:
            _release_usual(tracing, axes)
        for name, place in (free_axes or {}).items():
            axes.release(name, _places(name, place, axes, dict(zip(given, examples, strict=True))))
    g, first, last, pinned = axes.written
    free = {first[i].shape[a]: name for name, at in axes.free.items() for i, a in at.items()}
    data = protos.serialized(g, tracing, first, last, free)
    with atomic_write(path) as file:
        file.write(data)
    for name, reason in axes.fixed.items() if free_axes else ():
        warnings.warn(f"the axis {name!r} is fixed in the file: {reason}", stacklevel=2)

    def shape(x: Named) -> Any:
        return tuple(free.get(n) if type(n) is Varying else n for n in x.shape)

    return Saved(
        {str(x): shape(x) for x in first},
        {name: shape(y) for name, y in last.items()},
        tuple(axes.free),
        axes.fixed,
        {str(x): value.item() for x, value in pinned.items()},
    )


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name != ""


def _write(tracing: Tracing, given: list[str], output_names: Any, traces: Traces) -> _Written:
    taken, usual = [*tracing.weights, *given], names.of_outputs(tracing.model, tracing.outline)
    if not usual:
        raise ValueError("the model must return at least one array")
    last = names.chosen(output_names, usual, taken, "output_names")
    g, trace = Builder([*taken, *last]), traces[0]
    inputs = [Named(name, x.shape, x.dtype) for name, x in zip(given, trace.inputs, strict=False)]
    if isinstance(tracing, StreamTracing):
        state, outputs = streams.write(g, traces, inputs[0], tracing.weights)
        inputs, last = inputs + state, last + [g.name(f"next_{x}") for x in state]
    else:
        outputs = graphs.write(g, trace, given, tracing.weights)
    pinned = {inputs[int(i)]: tracing.examples[int(i)] for i in trace.pinned}
    outputs = graphs.guarded(g, outputs, pinned)
    return _Written(g, inputs, dict(zip(last, outputs, strict=True)), pinned)


def _release_usual(tracing: Tracing, axes: Axes) -> None:
    """Free the axes that a loaded file had free; or else axis 0, and the batch if that is time."""
    rank = tracing.examples[0].ndim
    if isinstance(tracing, StreamTracing):
        wanted = {"batch": int(tracing.time_axis == 0)} if rank > 1 else {}
    elif declared := names.of_free_axes(tracing.model, len(tracing.examples)):
        for (i, axis), name in declared.items():
            if not axes.is_taken(i, axis):
                (new,) = names.chosen(None, [name], [*axes.free, *axes.fixed], "")
                axes.release(new, axes.shared(i, axis))
        return
    else:
        wanted = {"time": 0, "batch": 1} if rank and axes.is_time_first() else {"batch": 0}
    for name, axis in wanted.items():
        if axis < rank:
            axes.release(name, axes.shared(0, axis))


def _places(name: str, place: Any, axes: Axes, examples: dict[str, Any]) -> Places:
    """Check an entry of `free_axes`."""
    order, label = list(examples), f"free_axes[{name!r}]"
    by_input = place if isinstance(place, Mapping) else {order[0]: place}
    if not by_input or not by_input.keys() <= examples.keys():
        raise ValueError(f"{label} must name inputs among {order}, got {list(by_input)}")
    places = {order.index(x): axis_index(a, label, examples[x].ndim) for x, a in by_input.items()}
    if len(sizes := {examples[order[i]].shape[axis] for i, axis in places.items()}) > 1:
        raise ValueError(f"the axes of {label} must have one size, got {sorted(sizes)}")
    if any(axes.is_taken(i, axis) for i, axis in places.items()):
        raise ValueError(f"{label} is an axis that has another name already")
    return places if isinstance(place, Mapping) else axes.shared(0, places[0])
