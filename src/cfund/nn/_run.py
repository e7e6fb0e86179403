"""What one call of a model remembers while it lasts: its tape, and its streaming state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from cfund import _layers
from cfund._checks import FLOAT32, FLOAT64, Array

if TYPE_CHECKING:
    from cfund.nn._module import Module

# A value's number on the tape. None marks a value whose gradient nobody needs.
Node: TypeAlias = int | None
# From the gradient of each output (None counts as zero) to that of each input.
Pullback: TypeAlias = Callable[..., Sequence[Array | None]]
# Takes a module, the shape of its first argument, and its output.
Observer: TypeAlias = Callable[["Module", tuple[int, ...], Any], object]

_Result = TypeVar("_Result")

# Boxes alone could not show a layer that is called on a constant, such as a position embedding.
RUN: ContextVar[Run | None] = ContextVar("cfund.nn run", default=None)
current_run = RUN.get


def outside_run(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result:
    """Call `function` with no run in progress, so that it sees parameters as plain arrays."""
    token = RUN.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        RUN.reset(token)


def add(a: Array, b: Array) -> Array:
    """Return ``a + b`` as a new array, in the layout of `a` if their shapes agree."""
    alike = a.shape == b.shape and a.dtype == b.dtype
    if alike and a.dtype in (FLOAT32, FLOAT64) and a.flags.aligned and b.flags.aligned:
        return _layers.add(a, b)
    return np.asarray(a + b)


@dataclass
class Carry:
    """What the layers of a model keep from one chunk of a sequence for the next."""

    axis: int | None = None  # The chunks' time axis, found on the first of them.
    states: dict[tuple[Module, int], Any] = field(default_factory=dict)  # By layer and use.


class Run:
    """One call of a model that records gradients, follows lengths, or carries state."""

    def __init__(
        self,
        *,
        recording: bool = False,
        training: bool = False,
        rng: np.random.Generator | None = None,
        truncate: int | None = None,
        carry: Carry | None = None,
        observe: Observer | None = None,
    ) -> None:
        self.recording = recording
        self.training = training
        self.rng = rng
        self.truncate = truncate
        self.carry = carry
        self.observe = observe
        self.states: dict[tuple[Module, int], Any] = {}  # Joins `carry` if the call succeeds.
        self.parameters: dict[int, Node] = {}  # By the identity of the array.
        self.tape: list[tuple[Sequence[Node], range, Pullback]] = []
        self.layers_run = 0
        self.time_checks = 0  # How many layers have found time on the axis where they need it.
        self._nodes = 0

    def new_nodes(self, count: int = 1) -> range:
        """Return numbers for `count` new values."""
        self._nodes += count
        return range(self._nodes - count, self._nodes)

    def record(self, inputs: Sequence[Node], pullback: Pullback, count: int = 1) -> Sequence[Node]:
        """Note an operation with `count` outputs, and return their nodes."""
        if inputs.count(None) == len(inputs):
            return (None,) * count
        outputs = self.new_nodes(count)
        self.tape.append((inputs, outputs, pullback))
        return outputs

    def replay(self, nodes: Sequence[Node], seeds: Sequence[Array | None]) -> dict[int, Array]:
        """Return the gradients of the inputs and parameters, from the `seeds` of some `nodes`."""
        gradients: dict[int, Array] = {}

        def accumulate(nodes: Sequence[Node], parts: Sequence[Array | None]) -> None:
            for node, part in zip(nodes, parts, strict=True):
                if node is not None and part is not None:
                    gradients[node] = add(gradients[node], part) if node in gradients else part

        accumulate(nodes, seeds)
        for inputs, outputs, pullback in reversed(self.tape):
            if not gradients.keys().isdisjoint(outputs):
                accumulate(inputs, pullback(*[gradients.pop(node, None) for node in outputs]))
        return gradients

    def recall(self, layer: Module) -> tuple[tuple[Module, int], Any]:
        """Return the key in `states` of this use of `layer`, and its state (None at first)."""
        assert self.carry is not None
        key = (layer, 0)
        while key in self.states:
            key = (layer, key[1] + 1)
        return key, self.carry.states.get(key)
