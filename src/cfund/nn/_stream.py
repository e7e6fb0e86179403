"""Feeding a model a sequence in chunks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import as_array, integer
from cfund._time.streaming import CANNOT, Carry
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._module import Module
from cfund.nn._trace import trace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Stream:
    """Run a model on a sequence that arrives in chunks, carrying its state from one to the next.

    The outputs, joined along time, are those of the whole sequence, whatever the chunks' sizes.
    Each call returns the steps that its chunk settles, which may be none. A model whose outputs
    would change with later steps is refused, by the name of the layer at fault. One stream serves
    one sequence (or batch) at a time, and many streams can share a model.

    Parameters
    ----------
    model : Module
        Run in inference mode. A bare recurrent layer gives `y` alone.
    time_axis : int, optional
        The axis of the chunks that holds time. By default, the one that the layers work along.

    Examples
    --------
    >>> from cfund import nn
    >>> running_sum = nn.Conv1d(1, 1, 3, padding="causal", bias=False)
    >>> running_sum.weight = [[[1, 1, 1]]]
    >>> stream = nn.Stream(running_sum)
    >>> stream([[1.0, 2.0]]), stream([[3.0]])
    (array([[1., 3.]], dtype=float32), array([[6.]], dtype=float32))
    """

    _carry: Carry | None  # None before the first chunk.

    def __init__(self, model: Module, *, time_axis: int | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        for name, layer in model.named_modules().items():
            if isinstance(layer, Recurrent) and layer.bidirectional:  # No input could help it.
                culprit = f"its layer {name!r}, {layer!r}," if name else repr(layer)
                raise ValueError(f"{CANNOT}: {culprit} is bidirectional, so it looks ahead")
        self._model = model
        self._time_axis = None if time_axis is None else integer(time_axis, "time_axis", -64)
        self.reset()

    @property
    def model(self) -> Module:
        """The model. New weights take effect from the next chunk."""
        return self._model

    def __call__(self, chunk: ArrayLike) -> Any:
        """Return the output for the next steps. After an error, the state is as it was."""
        x = as_array(chunk, "chunk")
        carry = self._carry or Carry(self._time_axis)
        output = trace(self._model, (x,), {}, carry=carry).output
        if self._carry is None:
            assert carry.axis is not None
            if x.shape[carry.axis] < 2:
                # One step cannot show a constant that varies over time, as positions do.
                shape = (*x.shape[: carry.axis], 2, *x.shape[carry.axis + 1 :])
                twice = np.broadcast_to(x, shape) if x.size else np.zeros(shape, x.dtype)
                trace(self._model, (twice.copy(),), {}, carry=Carry(carry.axis))
            self._carry = carry
        return output[0] if isinstance(self._model, Recurrent) and type(output) is tuple else output

    def reset(self) -> None:
        """Forget the state, to start another sequence."""
        self._carry = None

    def __repr__(self) -> str:
        return f"Stream({self.model!r})"
