"""Feeding a model a sequence in chunks."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array, as_array, integer
from cfund._core.graph import Graph, Recorder
from cfund._core.tracer import raw
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund._time.streaming import CANNOT, Carry
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._module import Module
from cfund.nn._trace import trace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_SHAPES_KEPT = 32


def _is_built_in(model: Module) -> bool:
    return all(module._is_built_in for module in model.named_modules().values())


class _Replay:
    """The graph from a chunk and the state's arrays to the outputs and the next such arrays."""

    def __init__(self, graph: Graph, nesting: Any, counts: list[int]) -> None:
        self.graph, self.nesting, self.outputs = graph, nesting, len(leaves(nesting))
        self.counts = counts  # What it adds to those of the carry.
        self.uses = 0  # Since the carry was brought up to date.


class _Replays:
    """Spares a model of built-in layers the interpreter, once its chunks repeat themselves.

    A chunk that leaves the outline of the carry as it was needs the same operations each time.
    """

    def __init__(self, model: Module) -> None:
        self.model, self.is_possible = model, _is_built_in(model)
        self.holdings = [module._cfund for module in model.named_modules().values()]
        self.stamps = [held.stamp for held in self.holdings]
        self.by_shape: dict[object, _Replay] = {}
        self.arrays: list[Array] = []

    def is_current(self) -> bool:
        return self.stamps == [held.stamp for held in self.holdings]

    def run(self, x: Array) -> Any:
        """Return the output, or None if this chunk has to be followed."""
        replay = self.by_shape.get((x.shape, x.dtype))
        if replay is None or not self.is_current():
            return None
        values = replay.graph.run(x, *self.arrays)
        self.arrays, replay.uses = values[replay.outputs :], replay.uses + 1
        return values[0] if replay.nesting is None else nested_as(replay.nesting, values)

    def hand_back(self, carry: Carry) -> None:
        """Bring `carry` up to date."""
        for replay in self.by_shape.values():
            if replay.uses:
                carry.advance([count * replay.uses for count in replay.counts], self.arrays)
                replay.uses = 0

    def record(self, x: Array, carry: Carry) -> Any:
        """Follow a chunk, and keep its operations if they will serve again."""
        outline, counts, trial = carry.outline(), carry.counts(), copy.copy(carry)
        with Recorder() as recorder:
            chunk = recorder.input(x)
            trial.states = map_leaves(
                lambda leaf: recorder.input(leaf) if hasattr(leaf, "shape") else leaf, carry.states
            )
            output = trace(self.model, (chunk,), {}, carry=trial).output
            arrays = [leaf for leaf in leaves(trial.states) if hasattr(leaf, "shape")]
            graph = recorder.graph([*leaves(output), *arrays])
        vars(carry).update(vars(trial), states=map_leaves(raw, trial.states))
        self.arrays = list(map(raw, arrays))
        if carry.outline() != outline or len(self.by_shape) >= _SHAPES_KEPT:
            self.by_shape.clear()
        else:
            added = [after - before for before, after in zip(counts, carry.counts(), strict=True)]
            nesting = map_leaves(lambda _: None, output)
            self.by_shape[x.shape, x.dtype] = _Replay(graph, nesting, added)
        return map_leaves(raw, output)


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
    _replays: _Replays | None

    def __init__(self, model: Module, *, time_axis: int | None = None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        for name, layer in model.named_modules().items():
            if isinstance(layer, Recurrent) and layer.bidirectional:  # No input could help it.
                culprit = f"its layer {name!r}, {layer!r}," if name else repr(layer)
                raise ValueError(f"{CANNOT}: {culprit} is bidirectional, so it looks ahead")
        self._model, self._is_bare = model, isinstance(model, Recurrent)
        self._time_axis = None if time_axis is None else integer(time_axis, "time_axis", -64)
        self.reset()

    @property
    def model(self) -> Module:
        """The model. New weights take effect from the next chunk."""
        return self._model

    def __call__(self, chunk: ArrayLike) -> Any:
        """Return the output for the next steps. After an error, the state is as it was."""
        x = chunk if type(chunk) is np.ndarray else as_array(chunk, "chunk")
        output = self._replays and self._replays.run(x)
        if output is None:
            output = self._start(x) if self._carry is None else self._follow(x, self._carry)
        return output[0] if type(output) is tuple and self._is_bare else output

    def _start(self, x: Array) -> Any:
        carry = Carry(self._time_axis)
        output = trace(self._model, (x,), {}, carry=carry).output
        assert carry.axis is not None
        if x.shape[carry.axis] < 2 and not _is_built_in(self._model):
            # One step cannot show a constant that varies over time, as positions do.
            shape = (*x.shape[: carry.axis], 2, *x.shape[carry.axis + 1 :])
            twice = np.broadcast_to(x, shape) if x.size else np.zeros(shape, x.dtype)
            with np.errstate(all="ignore"):  # The zeros are not the user's.
                trace(self._model, (twice.copy(),), {}, carry=Carry(carry.axis))
        self._carry = carry
        return output

    def _follow(self, x: Array, carry: Carry) -> Any:
        replays = self._replays
        if replays is not None:
            replays.hand_back(carry)
        if replays is None or not replays.is_current():
            replays = self._replays = _Replays(self._model)
        if not replays.is_possible:
            return trace(self._model, (x,), {}, carry=carry).output
        return replays.record(x, carry)

    def reset(self) -> None:
        """Forget the state, to start another sequence."""
        self._carry = self._replays = None

    def __getstate__(self) -> dict[str, Any]:
        if self._replays is not None and self._carry is not None:
            self._replays.hand_back(self._carry)
        return vars(self) | {"_carry": copy.copy(self._carry), "_replays": None}

    def __repr__(self) -> str:
        return f"Stream({self.model!r})"
