"""Writing the steps of a merged trace, one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cfund._checks import Array
from cfund._ops.opaque import Losses
from cfund.onnx._writing import arithmetic, layers, moves  # noqa: F401  (They fill the table.)
from cfund.onnx._writing.builder import INT64, Builder, Named, Unwritable
from cfund.onnx._writing.table import WRITERS
from cfund.onnx._writing.tracing import Step, Tensor, Trace, in_layer
from cfund.onnx._writing.varying import Filled, Varies


def refusal(faults: Sequence[str]) -> NotImplementedError:
    """Return one error for all that stands in the way."""
    lines = "".join(f"\n  {fault}" for fault in dict.fromkeys(faults))
    return NotImplementedError(f"ONNX cannot express this model:{lines}")


def _write_step(g: Builder, step: Step, operands: list[Any]) -> Any:
    if step.kind not in WRITERS:
        raise Unwritable("a loss" if step.kind is Losses else step.kind.__name__)
    for y in step.outputs:
        if y.dtype.kind not in "biuf" or y.dtype.itemsize > 8:
            raise Unwritable(f"an array of {y.dtype}")
    g.operands = operands
    if all(0 in y.shape for y in step.outputs):  # Runtimes refuse many an empty operand.
        return [g("Expand", g.number(0, y.dtype), y.shape) for y in step.outputs]
    return WRITERS[step.kind](g, step.kind(*step.options), step.outputs[0], *operands)


def write(
    g: Builder, trace: Trace, inputs: Sequence[str], weights: Mapping[str, Array]
) -> list[Named]:
    """Add the nodes of a trace whose inputs have these names, and return its outputs."""
    known: dict[str, Named] = {}

    def define(tensors: Sequence[Tensor], names: Sequence[str]) -> None:
        for x, name in zip(tensors, names, strict=True):
            known[x.number] = g.known(Named(name, x.shape, x.dtype))

    def named(x: Any) -> Any:
        if type(x) is not Tensor:
            return x
        if type(x.origin) is str:
            g.initializers[x.origin] = weights[x.origin]
        if x.number not in known:
            define([x], [g.filled(x.origin) if type(x.origin) is Filled else x.origin])
        return known[x.number]

    define(trace.inputs, inputs)
    faults = list(trace.faults)
    for step in trace.steps:
        g.layer, g.operands = step.layer, [x for x in step.operands if type(x) is Tensor]
        try:
            names = _write_step(g, step, list(map(named, step.operands)))
        except Varies as error:
            raise Varies(f"{in_layer(step.layer)} {error}") from None
        except Unwritable as error:
            faults.append(f"{in_layer(step.layer)} uses {error}")
            names = ["unwritten"] * len(step.outputs)
        define(step.outputs, [names] if isinstance(names, str) else names)
    if faults:
        raise refusal(faults)
    g.layer, g.operands = "", ()
    try:
        return list(map(named, trace.outputs))
    except Varies as error:
        raise Varies(f"the model {error}") from None


def guarded(g: Builder, outputs: Sequence[Named], pinned: Mapping[Named, Array]) -> list[Named]:
    """Return outputs that a runtime gives only if some inputs have their `pinned` values."""
    for x, value in pinned.items():
        g.layer = f"{x} must be {value}"  # The runtime's error names the node.
        is_other = g("Not", g("Equal", g.cast(x, x.dtype, INT64), g.number(value)))
        place = g("Cast", is_other, to=INT64)  # Out of range, for any other value.
        outputs = [
            Named(g("Gather", g("Unsqueeze", y, [0]), place), y.shape, y.dtype) for y in outputs
        ]
    g.layer = ""
    return list(outputs)
