"""Feeding a model a sequence in chunks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cfund._checks import Array, as_array
from cfund.nn._layer import SequenceLayer
from cfund.nn._module import Module
from cfund.nn._run import Carry
from cfund.nn._steps import TimeAxisError
from cfund.nn._timeline import time_axes
from cfund.nn._trace import trace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def check_streamable(model: Module) -> None:
    """Refuse a model with a layer that cannot take a sequence in chunks, naming the layer."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules().items():
        if fault := module._stream_fault():
            layer = f"its layer {name!r}, {module!r}," if name else repr(module)
            raise ValueError(f"this model cannot take a sequence in chunks: {layer} {fault}")


def find_time_axis(model: Module, x: Array, steps: int) -> int:
    """Return the time axis of the batch `x`, by streaming a few `steps` of its first record."""
    check_streamable(model)
    errors: list[ValueError] = []
    for axis in time_axes(x.ndim):
        try:
            start = x[:1][(slice(None),) * axis + (slice(steps),)]
            trace(model, (start,), {}, carry=Carry(axis))
        except ValueError as error:
            errors.append(error)
        else:
            return axis
    raise min(errors, key=lambda error: isinstance(error, TimeAxisError))


class Stream:
    """Run a model on a sequence that arrives in chunks, carrying its state from one to the next.

    The outputs, joined along time, are those of the whole sequence, whatever the chunks' sizes.
    Recurrent layers, causal `Conv1d` and layers that treat each step apart can stream, also inside
    a custom module. Any other layer is refused by name. One stream serves one sequence (or batch)
    at a time, and many streams can share a model.

    Parameters
    ----------
    model : Module
        Run in inference mode. A bare recurrent layer gives `y` alone.
    """

    def __init__(self, model: Module) -> None:
        check_streamable(model)
        self.model = model
        self._carry = Carry()

    def __call__(self, chunk: ArrayLike) -> Any:
        """Return the output for the next steps. After an error, the state is as it was."""
        output = trace(self.model, (as_array(chunk, "chunk"),), {}, carry=self._carry).output
        return output[0] if isinstance(self.model, SequenceLayer) else output

    def reset(self) -> None:
        """Forget the state, to start another sequence."""
        self._carry = Carry()

    def __repr__(self) -> str:
        return f"Stream({self.model!r})"
