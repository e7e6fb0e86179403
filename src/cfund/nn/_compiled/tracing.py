"""Running a model's code once, on tracers that compute nothing, to get its graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from cfund._checks import Array, Seed
from cfund._compile.graph import Graph, NotCompiled, Var
from cfund._compile.plans import TRACING
from cfund._compile.primitives import Key
from cfund._compile.recorder import Recorder
from cfund._compile.sources import Sources
from cfund._core.axes import Shape
from cfund._core.tracer import Tracer, Value, apply
from cfund._core.trees import SCALARS, leaves
from cfund._ops.elementwise import Detach
from cfund.nn._calling import call
from cfund.nn._compiled.reads import Reads
from cfund.nn._holder import Holder, Holdings
from cfund.nn._run import Run, within

Draw: TypeAlias = Callable[[Run], Array]  # Gives an input from the random numbers of a call.


class Weights:
    """The arrays of a model as static values, by identity, for as long as none is replaced."""

    def __init__(self, holdings: list[Holdings], sources: Sources) -> None:
        self.sources = sources
        self.by_identity = {
            id(array): Var.of(sources.weight(held.arrays, name))
            for held in holdings
            for name, array in held.arrays.items()
        }


class TracedRun(Run):
    """A call whose arguments, weights and random draws are all inputs of a graph."""

    is_traced = True

    def __init__(self, model: Holder, reads: Reads, weights: Weights, *options: Any) -> None:
        super().__init__(model, *options, None)  # type: ignore[call-arg]
        self.recorder = Recorder(weights.sources, TRACING, self)
        self.inputs: dict[Var, Shape] = {}  # With their strides. The draws come last.
        self.draws: list[Draw] = []
        self.first_draws: list[Array] = []  # What they have given in this call.
        self._reads = reads
        self._weights, self._trained = weights, dict[int, Var]()
        self._lent: list[tuple[Tracer, Var]] = []
        self._before: dict[int, tuple[Any, Any]] = {}  # Each generator, with its first state.

    def label(self) -> Holdings | str:
        """Return what stands for the running module in a plan, without keeping it alive."""
        return self.part.name if self.part else self.module._cfund

    def take(self, array: Array, needs: bool = False) -> Value:
        """Return the tracer of the next input."""
        var = self.recorder.input(array, needs)
        self.inputs[var] = array.strides
        return self.recorder.tracer(var)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the model's output. A plan could not pass on a change to the arguments."""

        def contents() -> list[Any]:
            # Under vjp, a write into an array never reaches the caller.
            found = leaves((args, kwargs))
            return found if self.tape else [getattr(x, "value", x) for x in found]

        before = contents()
        output = within(self, call, self, self.model, args, kwargs)
        if list(map(id, contents())) != list(map(id, before)):
            raise NotCompiled("it writes into an argument")
        return output

    def train(self, array: Array) -> Var:
        """Return the value of a parameter whose gradient is wanted."""
        source: Any = self._weights.by_identity[id(array)].source
        return self._trained.setdefault(id(array), Var.of(source, needs=True))

    def variable(self, array: Any) -> Value:
        if array is None:
            return None
        if var := self._trained.get(id(array)):
            return Tracer(self.recorder, var, var)
        if var := self._weights.by_identity.get(id(array)):
            return self._lend(var)
        raise NotCompiled("it makes a layer with weights as it runs")

    def takes_update(self, held: Holdings, name: str, value: Value) -> bool:
        old = held.arrays[name]
        if not (self.tape and self.recorder.owns(value) and value.shape == old.shape):
            return False
        self.updates[held, name] = apply(Detach(), value).astype(old.dtype, casting="same_kind")
        return True

    def updated_value(self, held: Holdings, name: str) -> Value:
        value = self.updates[held, name]
        return self._lend(apply(Detach(), value).value) if self.recorder.owns(value) else value

    def _lend(self, var: Var) -> Tracer:
        """Return what an eager call gives as a read-only array."""
        self._lent.append((tracer := Tracer(self.recorder, var, None), var))
        return tracer

    def draw_key(self, own: np.random.Generator | None) -> int:
        self._note_source(own)
        key = Key(super().draw_key(own))
        key.var = self._drawn(_as_array(key), lambda run: _as_array(run.draw_key(own))).value
        return key

    def draw(self, kind: str, shape: Shape, dtype: Any, own: Seed) -> Value:
        self._note_source(own)
        first = super().draw(kind, shape, dtype, own)
        return self._drawn(first, lambda run: run.draw(kind, first.shape, dtype, None))

    def _note_source(self, own: Seed) -> None:
        if own is not None and id(own) not in self._reads.generators:
            raise NotCompiled("it seeds random numbers as it runs")
        source: Any = self.rng or own
        if source is not None and id(source) not in self._before:
            self._before[id(source)] = source.bit_generator, source.bit_generator.state

    def take_draws_back(self) -> None:
        """Leave the generators as they were, for the eager call that takes this one's place."""
        for bits, state in self._before.values():
            bits.state = state

    def _drawn(self, first: Array, again: Draw) -> Value:
        self.draws.append(again)
        self.first_draws.append(first)
        return self.take(first)

    def graph(self, outputs: Sequence[Value]) -> Graph:
        """Return the graph of `outputs`, and then of the buffers' `updates`."""
        if any(tracer.value is not var for tracer, var in self._lent):
            raise NotCompiled("it writes into a weight or a buffer")
        if any(type(value) is not Tracer for value in self.updates.values()):
            self.recorder.has_seen_data = True  # The code has made them of values that it saw.
        seen = {(id(weight.arrays), weight.name) for weight in self.recorder.seen_weights}
        if any((id(held.arrays), name) in seen for held, name in self.updates):
            self.recorder.has_seen_data = True  # No plan would be good for a second call.
        values = [*outputs, *self.updates.values()]
        return Graph(self.recorder.nodes, list(map(self.recorder.var, values)))


def _as_array(key: int) -> Array:
    return np.array([key], np.uint64)


def arrays_in(output: Any) -> list[Value]:
    """Return the arrays of an output, which must hold nothing else that could change."""
    if type(output) in (Tracer, np.ndarray) or isinstance(output, np.generic):
        return [output]
    if type(output) in (list, dict, tuple) or hasattr(output, "_make"):
        parts = output.values() if type(output) is dict else output
        return [array for part in parts for array in arrays_in(part)]
    if type(output) not in SCALARS:
        raise NotCompiled(f"it returns a {type(output).__name__}")
    return []
