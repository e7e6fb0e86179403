"""What the modules of one call share: its mode, its tape and the state that it will leave."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from cfund._checks import Array, Seed, generator
from cfund._core.tracer import Tracer, Value, raw

# Takes a module or a `Part`, the shape of its first argument, and its output.
Observer: TypeAlias = Callable[[Any, tuple[int, ...], Any], object]

_Result = TypeVar("_Result")

# Tracers alone could not show a parameter that meets a constant, as a position embedding does.
_RUN: ContextVar[Run | None] = ContextVar("cfund.nn run", default=None)
current_run = _RUN.get


def within(
    run: Run | None, function: Callable[..., _Result], /, *args: Any, **kwargs: Any
) -> _Result:
    """Call `function` in the course of `run`. With None, it sees parameters as plain arrays."""
    token = _RUN.set(run)
    try:
        return function(*args, **kwargs)
    finally:
        _RUN.reset(token)


def draw_key(source: np.random.Generator) -> int:
    """Return the 64 bits that stand for one random mask."""
    return int(source.integers(2**64, dtype=np.uint64))


def draw(source: np.random.Generator, kind: str, shape: tuple[int, ...], dtype: Any) -> Array:
    """Return what the method `kind` of `source` draws."""
    return np.asarray(getattr(source, kind)(shape, dtype))


def run_of(x: Value) -> Run | None:
    """Return the run that this thread is in, or else the one that `x` has come from."""
    return current_run() or (x.interpreter.context if type(x) is Tracer else None)


class Part(NamedTuple):
    """A step inside a module that is no module itself, such as a node of an ONNX graph."""

    module: Any
    name: str
    kind: str
    parameters: list[str]  # The names of those of the module that it takes.


class Run:
    """One call of a model that trains, records gradients or follows time."""

    tape: Any = None  # The interpreter that takes gradients, if any does.
    is_traced = False  # Whether it is being compiled, so that every array must be a tracer.
    annotating: Any = None  # The interpreter that notes padding for a loss, if one asks.
    part: Part | None = None  # The one that is running, if any.
    must_hold_modules = True  # Whether a module that the model does not hold is a mistake.

    def __init__(
        self,
        model: Any,
        training: bool,
        rng: np.random.Generator | None,
        truncate: int | None,
        observe: Observer | None,
    ) -> None:
        self.model = self.module = model  # The latter is the innermost one that is running.
        self.training = training
        self.rng = rng
        self.truncate = truncate
        self.observe = observe
        self.parameters: dict[int, Any] = {}  # By the identity of the array.
        self.constants: set[int] = set()  # Likewise, the modules' other arrays that it has used.
        self.read: set[Any] = set()  # The parameters that users' code has had in its hands.
        self.updates: dict[tuple[Any, str], Value] = {}  # For buffers, if the call succeeds.
        # Each module's arrays as the call found them, since another thread may replace some.
        self.found: dict[Any, dict[str, Array]] = {}
        self._keys: set[int] = set()

    def arrays_of(self, held: Any) -> dict[str, Array]:
        """Return a module's arrays, without what other threads have assigned during this call."""
        return self.found.get(held, held.arrays)

    def variable(self, array: Any) -> Value:
        """Return a parameter as a tracer if its gradient is wanted."""
        node = self.parameters.get(id(array))
        if node is None:
            self.constants.add(id(array))
            return array
        return Tracer(self.tape, array, node)

    def takes_update(self, held: Any, name: str, value: Value) -> bool:
        """Note a buffer's new value without computing it, if this run can."""
        return False

    def updated_value(self, held: Any, name: str) -> Value:
        """Return a buffer's new value as users' code sees it, with no gradient."""
        return raw(self.updates[held, name])

    def draw_key(self, own: np.random.Generator | None) -> int:
        """Return a key that no other mask of this call has, even in a copy of the same layer."""
        key = draw_key(self.rng or own or np.random.default_rng())
        while key in self._keys:
            key = draw_key(np.random.default_rng(key))
        self._keys.add(key)
        return key

    def draw(self, kind: str, shape: tuple[int, ...], dtype: Any, own: Seed) -> Value:
        """Return what the generator's method `kind` draws."""
        return draw(self.rng or generator(own), kind, shape, dtype)

    def culprit(self, module: Any = None, by_name: bool = False) -> str:
        """Describe a module, by default the one that is running, for an error."""
        module = self.module if module is None else module
        text = repr(module)
        text = type(module).__name__ if "\n" in text else text
        names = [name for name, other in self.model.named_modules().items() if other is module]
        return f"its layer {names[0]!r}, {text}," if by_name and any(names) else text
