"""Feeding a model a sequence in chunks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from cfund._checks import Array, as_array
from cfund.nn._fusion import plan
from cfund.nn._layer import Fusion, SequenceLayer
from cfund.nn._layers.sequential import Sequential
from cfund.nn._layers.shapes import Identity, Transpose
from cfund.nn._module import Module, revision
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


class _Shortcut(NamedTuple):
    """A plain run of built-in layers. Boxes check its first chunk, and the others need none."""

    revision: object
    ndim: int
    stages: list[tuple[Any, tuple[Module, int], Fusion]]  # A layer, its state's key, its fusion.


def _shortcut(model: Module, ndim: int) -> _Shortcut | None:
    shortcut = _Shortcut(revision[0], ndim, [])
    stages = model._stages(False) if type(model) is Sequential else plan([model], False)
    has_time = True
    for layers, worker, fusion, _ in stages:
        layer = worker or layers[0]
        is_known = layer._plain or type(layer) in (Identity, Transpose)
        if not is_known or (layer._needs_time_axis and not has_time):
            return None
        has_time &= not (isinstance(layer, SequenceLayer) and layer.output == "last")
        uses = sum(other is layer for other, _, _ in shortcut.stages)
        shortcut.stages.append((layer, (layer, uses), fusion))
    return shortcut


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

    Examples
    --------
    >>> from cfund import nn
    >>> running_sum = nn.Conv1d(1, 1, 3, padding="causal", bias=False)
    >>> running_sum.weight = [[[1, 1, 1]]]
    >>> stream = nn.Stream(running_sum)
    >>> stream([[1.0, 2.0]]), stream([[3.0]])
    (array([[1., 3.]], dtype=float32), array([[6.]], dtype=float32))
    """

    _shortcut: _Shortcut | None
    _revision: object  # What it was when the model was last checked.

    def __init__(self, model: Module) -> None:
        check_streamable(model)
        self._model = model
        self.reset()

    @property
    def model(self) -> Module:
        """The model. New weights take effect from the next chunk."""
        return self._model

    def __call__(self, chunk: ArrayLike) -> Any:
        """Return the output for the next steps. After an error, the state is as it was."""
        x, shortcut, carry = as_array(chunk, "chunk"), self._shortcut, self._carry
        if shortcut and shortcut.revision is revision[0] and shortcut.ndim == x.ndim:
            states = {}
            for layer, key, fusion in shortcut.stages:
                x, states[key] = layer._advance(x, carry.states.get(key), fusion)
            carry.states = states
            return x
        if self._revision is not revision[0]:
            check_streamable(self._model)
        output = trace(self._model, (x,), {}, carry=carry).output
        if self._revision is not revision[0]:
            self._revision, self._shortcut = revision[0], _shortcut(self._model, x.ndim)
        return output[0] if isinstance(self._model, SequenceLayer) else output

    def reset(self) -> None:
        """Forget the state, to start another sequence."""
        self._carry = Carry()
        self._shortcut = self._revision = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shortcut": None, "_revision": None}

    def __repr__(self) -> str:
        return f"Stream({self.model!r})"
