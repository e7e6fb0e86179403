"""Running a stream's chunks from plans, once they repeat themselves.

A chunk that leaves the outline of the carry as it was needs the same operations each time. Its plan
takes the chunk and the arrays of the state, and gives the outputs and the next such arrays.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from cfund._checks import Array
from cfund._compile import plans
from cfund._compile.graph import NotCompiled
from cfund._compile.passes import Pass
from cfund._core.trees import leaves
from cfund._native import empty, get_num_threads
from cfund._time.streaming import Carry
from cfund.nn._calling import call_in_time
from cfund.nn._compiled.calls import REFUSALS, Interface
from cfund.nn._compiled.compiler import Compiler, Version
from cfund.nn._compiled.tracing import TracedRun, arrays_in
from cfund.nn._run import within

_SHAPES_KEPT = 32


class _Plan(NamedTuple):
    forward: Pass
    interface: Interface
    counts: list[int]  # What a chunk adds to those of the carry.


def _arrays_of(carry: Carry) -> list[Any]:
    return [leaf for leaf in leaves(carry.states) if hasattr(leaf, "shape")]


def _form(x: Array) -> tuple[Any, ...]:
    return x.shape, x.strides, x.dtype


class _Repeat:
    """A plan in one stream, with two blocks for the state, which it writes by turns."""

    def __init__(self, plan: _Plan, layouts: dict[Any, int]) -> None:
        self.plan, self.program = plan, plan.forward.program
        self.bound = self.program.bound()
        own, views = plan.forward.own, plan.forward.views
        self.output_forms = self.program.forms[:own]
        blocks = [[empty(*self.program.forms[own])] if views else [] for _ in range(2)]
        self.turns = [(block, views(*block) if views else []) for block in blocks]
        self.layout = layouts.setdefault(tuple(map(_form, self.turns[0][1])), len(layouts))
        self.uses = 0  # Since the carry was brought up to date.


class Repeats:
    """The plans that one stream is using. While they run, its carry is out of date."""

    def __init__(self, compiler: Compiler, model: Any) -> None:
        self._compiler, self._model = compiler, model
        self._version: Version | None = None
        self._outline: tuple[Any, ...] = ()
        self._ready: dict[object, _Repeat] = {}
        self._layouts: dict[Any, int] = {}  # A number for each that the state has had.
        self._layout = 0
        self._state: list[Array] = []

    def run(self, x: Array) -> Any:
        """Return the output, or NotImplemented if no plan is ready for this chunk."""
        repeat = self._ready.get((x.shape, x.strides, x.dtype, self._layout, get_num_threads()))
        if repeat is None or not self._is_current():
            return NotImplemented
        blocks, state = repeat.turns[self._state is repeat.turns[0][1]]
        outputs = [empty(*form) for form in repeat.output_forms]
        try:
            repeat.program.runner.run([x, *self._state, *repeat.bound, *outputs, *blocks])
        except REFUSALS:  # Following the chunk can tell what is wrong, and where.
            return NotImplemented
        self._state, self._layout, repeat.uses = state, repeat.layout, repeat.uses + 1
        return repeat.plan.interface.nested(outputs)

    def _is_current(self) -> bool:
        return self._version is not None and self._version.guard.holds()

    def hand_back(self, carry: Carry) -> None:
        """Bring `carry` up to date."""
        used = [repeat for repeat in self._ready.values() if repeat.uses]
        state = [array.copy(order="K") for array in self._state] if used else []
        for repeat in used:
            carry.advance([count * repeat.uses for count in repeat.plan.counts], state)
            repeat.uses = 0

    def forget_state(self) -> None:
        """Note that the carry is about to go on by itself."""
        self._layout, self._state = -1, []

    def prepare(self, x: Array, carry: Carry) -> None:
        """Make a plan ready for `x` after `carry`, which is up to date, if one can stand for it."""
        version, outline = self._compiler.version(self._model), tuple(carry.outline())
        is_same = version is self._version and outline == self._outline
        if not is_same or len(self._ready) >= _SHAPES_KEPT:
            self._version, self._outline, self._ready, self._layouts = version, outline, {}, {}
        self._state, threads = self._state or _arrays_of(carry), get_num_threads()
        forms = tuple(map(_form, self._state))
        self._layout = self._layouts.setdefault(forms, len(self._layouts))
        if (ready := (*_form(x), self._layout, threads)) in self._ready or not x.size:
            return
        key = "chunk", _form(x), forms, outline, carry.axis, threads
        planned = self._compiler.plan(self._model, key, lambda run: self._trace(run, x, carry))
        if planned.is_kept and not isinstance(planned.plan, str):
            self._ready[ready] = _Repeat(planned.plan, self._layouts)

    def _trace(self, run: TracedRun, x: Array, carry: Carry) -> Callable[[], _Plan]:
        chunk, trial = run.take(x), copy.copy(carry)
        trial.advance([0] * len(carry.counts()), map(run.take, self._state))
        output, _ = within(run, call_in_time, run, self._model, (chunk,), {}, trial, False)
        has_effects = run.draws or run.updates or not self._is_current()
        if has_effects or trial.outline() != carry.outline():
            raise NotCompiled("its chunks do not repeat themselves")
        counts = [after - now for now, after in zip(carry.counts(), trial.counts(), strict=True)]
        arrays, interface = arrays_in(output), Interface.of(run, output)
        graph, sources = run.graph([*arrays, *_arrays_of(trial)]), run.recorder.sources
        parts = graph, run.inputs, len(arrays), sources, get_num_threads()
        return lambda: _Plan(
            plans.Inference(*parts, self._compiler.bfloat16).forward, interface, counts
        )
