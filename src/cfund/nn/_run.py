"""What one call of a model remembers while it lasts: its tape, and its streaming state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cfund import _layers
from cfund._checks import FLOAT32, FLOAT64, Array
from cfund.nn._slots import loose_arrays

if TYPE_CHECKING:
    from cfund.nn._module import Module

# A value's number on the tape. None marks a value whose gradient nobody needs.
Node: TypeAlias = int | None
Gradient: TypeAlias = "Array | Patch"
# From the gradient of each output (None counts as zero) to that of each input.
Pullback: TypeAlias = Callable[..., Sequence["Gradient | None"]]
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


class Patch(NamedTuple):
    """A gradient that is zero but at an index. A loop over T steps would else cost T arrays."""

    shape: tuple[int, ...]
    key: tuple[Any, ...]
    values: Array

    def added_to(self, total: Array | None, in_place: bool) -> Array:
        """Return its sum with `total`, where None stands for zeros."""
        if total is None:
            total = np.zeros(self.shape, self.values.dtype)
        else:
            total = np.array(total, np.result_type(total, self.values), copy=not in_place or None)
        if any(isinstance(item, np.ndarray) for item in self.key):  # It may repeat a cell.
            np.add.at(total, self.key, self.values)
        else:
            total[self.key] += self.values
        return total


@dataclass
class Carry:
    """What the layers of a model keep from one chunk of a sequence for the next."""

    axis: int | None = None  # The chunks' time axis, found on the first of them.
    states: dict[tuple[Module, int], Any] = field(default_factory=dict)  # By layer and use.


class Run:
    """One call of a model that records gradients, follows lengths, or carries state."""

    def __init__(
        self,
        model: Module,
        *,
        recording: bool = False,
        training: bool = False,
        rng: np.random.Generator | None = None,
        truncate: int | None = None,
        carry: Carry | None = None,
        observe: Observer | None = None,
    ) -> None:
        self.model = model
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
        self._loose: dict[int, tuple[str, Array]] | None = None

    def constant(self, array: Array) -> Array:
        """Return an array that gets no gradient, unless it looks meant to be a parameter."""
        if self.recording and array.dtype.kind == "f":
            if self._loose is None:
                self._loose = loose_arrays(self.model)
            if found := self._loose.get(id(array if array.base is None else array.base)):
                raise TypeError(
                    f"{found[0]} is an array in a list or dict, where it would be neither "
                    "trained nor saved; give each parameter an attribute of its own, or mark "
                    "constants by starting the name with an underscore"
                )
        return array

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
        owned: set[int] = set()  # The nodes whose gradient nothing else refers to.

        def accumulate(nodes: Sequence[Node], parts: Sequence[Gradient | None]) -> None:
            for node, part in zip(nodes, parts, strict=True):
                if node is None or part is None:
                    continue
                total = gradients.get(node)
                if isinstance(part, Patch):
                    gradients[node] = part.added_to(total, in_place=node in owned)
                    owned.add(node)
                else:
                    gradients[node] = part if total is None else add(total, part)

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
