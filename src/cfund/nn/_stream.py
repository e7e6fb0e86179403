"""Feeding a model a sequence in chunks."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array, any_axis, as_array
from cfund._time.streaming import CANNOT_STREAM, Carry
from cfund.nn._compiled.chunks import Repeats
from cfund.nn._compiled.compiler import compiler_of, is_built_in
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
        Run in inference mode. A bare recurrent layer gives `y` alone. One that is compiled, or is
        made of built-in layers, runs from a plan once its chunks repeat themselves.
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
    _repeats: Repeats | None  # None before the second, and for a model that is not compiled.

    def __init__(self, model: Module, *, time_axis: int | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        for name, layer in model.named_modules().items():
            if isinstance(layer, Recurrent) and layer.bidirectional:  # No input could help it.
                culprit = f"its layer {name!r}, {layer!r}," if name else repr(layer)
                raise ValueError(f"{CANNOT_STREAM}: {culprit} is bidirectional, so it looks ahead")
        self._model, self._is_bare = model, isinstance(model, Recurrent)
        self._time_axis = None if time_axis is None else any_axis(time_axis, "time_axis")
        self.reset()

    @property
    def model(self) -> Module:
        """The model. New weights take effect from the next chunk."""
        return self._model

    def __call__(self, chunk: ArrayLike) -> Any:
        """Return the output for the next steps. After an error, the state is as it was."""
        x = chunk if type(chunk) is np.ndarray else as_array(chunk, "chunk")
        output = self._repeats.run(x) if self._repeats else NotImplemented
        if output is NotImplemented:
            output = self._start(x) if self._carry is None else self._follow(x, self._carry)
        return output[0] if type(output) is tuple and self._is_bare else output

    def _start(self, x: Array) -> Any:
        carry = Carry(self._time_axis)
        output = trace(self._model, (x,), {}, carry=carry).output
        assert carry.axis is not None
        if x.shape[carry.axis] < 2 and not is_built_in(self._model):
            # One step cannot show a constant that varies over time, as positions do.
            shape = (*x.shape[: carry.axis], 2, *x.shape[carry.axis + 1 :])
            twice = np.broadcast_to(x, shape) if x.size else np.zeros(shape, x.dtype)
            with np.errstate(all="ignore"):  # The zeros are not the user's.
                trace(self._model, (twice.copy(),), {}, carry=Carry(carry.axis))
        self._carry = carry
        return output

    def _follow(self, x: Array, carry: Carry) -> Any:
        if self._repeats is None and (compiler := compiler_of(self._model)):
            self._repeats = Repeats(compiler, self._model)
        if repeats := self._repeats:
            repeats.hand_back(carry)
            repeats.prepare(x, carry)
            if (output := repeats.run(x)) is not NotImplemented:
                return output
            repeats.forget_state()
        return trace(self._model, (x,), {}, carry=carry).output

    def reset(self) -> None:
        """Forget the state, to start another sequence."""
        self._carry = self._repeats = None

    def __getstate__(self) -> dict[str, Any]:
        if self._repeats is not None and self._carry is not None:
            self._repeats.hand_back(self._carry)
        return vars(self) | {"_carry": copy.copy(self._carry), "_repeats": None}

    def __repr__(self) -> str:
        return f"Stream({self.model!r})"
