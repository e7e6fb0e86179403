"""The plans of one model: making them, keeping them, and dropping them when they would be stale."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from cfund._checks import Array
from cfund._compile.graph import NotCompiled
from cfund._compile.recorder import is_choice
from cfund._compile.sources import Sources
from cfund._native import Guard, Shortcut
from cfund.nn._compiled.allowance import Allowance
from cfund.nn._compiled.reads import Reads
from cfund.nn._compiled.tracing import TracedRun, Weights
from cfund.nn._compiled.writes import store_values, undoer
from cfund.nn._holder import CHANGING, LAST_ASSIGNMENT
from cfund.nn._slots import walk

_PLANS_KEPT = 32
_CHANGES_OFTEN = "its arguments or attributes change too often for a plan to pay"

_Plan = TypeVar("_Plan")


class _Kept(NamedTuple):
    plan: Any  # Or why there is none.
    seen: Guard  # Of the weights whose values the code has looked at.


def _guard(reads: Reads, mark: str) -> Guard:
    """Return the guard of all that is read, and of one of each module's marks of change."""
    marks = [(vars(held), mark, getattr(held, mark)) for held in reads.holdings]
    return Guard(marks + reads.items, reads.sizes, reads.tests)


class _Structure:
    """A model for as long as nothing changes in it but the values of its arrays."""

    def __init__(self, model: Any, only_built_in: bool) -> None:
        self.reads, self.sources = Reads(model), Sources()
        if only_built_in and not is_built_in(model):
            self.reads.obstacle = "it has code of its own"
        self.plans: dict[Hashable, _Kept] = {}
        self._assignment = LAST_ASSIGNMENT[0]  # As of the last look at the ties.
        self._guard, self._first_ties = _guard(self.reads, "structure_stamp"), self._ties()
        self._has_ties = len(set(self._first_ties)) < len(self._first_ties)

    def _ties(self) -> list[int]:
        """Return, for each array, the first place that holds it."""
        ids = [id(array) for held in self.reads.holdings for array in held.arrays.values()]
        return list(map(dict[int, int]().setdefault, ids, itertools.count()))

    def holds(self) -> bool:
        assignment = LAST_ASSIGNMENT[0]
        ties_stand = assignment is self._assignment and not self._has_ties
        if not (self._guard.holds() and (ties_stand or self._ties() == self._first_ties)):
            return False
        self._assignment = assignment
        return True

    def keep(self, key: Hashable, kept: _Kept) -> Hashable:
        """Add a plan. If there are then too many, drop the oldest and return its key."""
        self.plans[key] = kept
        if len(self.plans) <= _PLANS_KEPT:
            return None
        oldest: Hashable = next(iter(self.plans))
        del self.plans[oldest]
        return oldest


class Version:
    """A model for as long as nothing at all changes in it."""

    def __init__(self, structure: _Structure) -> None:
        self.structure, self.guard = structure, _guard(structure.reads, "stamp")
        self.ready: dict[Hashable, Any] = {}  # Plans, with the weights that they take.

    @functools.cached_property
    def weights(self) -> Weights:
        """The arrays, as a trace takes them."""
        return Weights(self.structure.reads.holdings, self.structure.sources)


class Planned(NamedTuple, Generic[_Plan]):
    """The result of `Compiler.plan`."""

    plan: _Plan | str  # Or why the call has to run eagerly.
    draws: list[Any] | None = None  # Those that its trace has made for this call, if it is new.
    is_kept: bool = True


class Compiler:
    """Holds the plans of a model, but not the model, which each method is given."""

    def __init__(self, precision: str = "float32", only_built_in: bool = False) -> None:
        self.precision, self._only_built_in = precision, only_built_in
        self.bfloat16 = precision == "bfloat16"
        self._structure: _Structure | None = None
        self._version: Version | None = None  # Training has no use for one.
        self.allowance = Allowance()
        self.shortcut: Shortcut | None = None  # To the last plan of inference.
        self._choices: tuple[int, ...] = ()  # The places of arrays that some trace has looked at.

    def chosen(self, arrays: Sequence[Array]) -> tuple[tuple[int, bytes], ...]:
        """Return the values among a call's arrays that its plan may depend on, by their places."""
        if not self._choices:
            return ()
        places = [i for i in self._choices if i < len(arrays) and is_choice(arrays[i])]
        return tuple([(i, arrays[i].tobytes()) for i in places])

    def version(self, model: Any) -> Version | None:
        """Return the model as it is now, unless it has changed more often than is allowed."""
        version = self._version
        if version and version.guard.holds():
            return version
        with CHANGING:
            structure = self._current_structure(model)
            version = self._version = Version(structure) if structure else None
        return version

    def _current_structure(self, model: Any) -> _Structure | None:
        if version := self._version:
            if version.guard.holds():
                return version.structure
            self._version = self.shortcut = None  # They would keep the old weights alive.
        structure = self._structure
        if structure and structure.holds():
            structure.sources.expire()
            return structure
        with CHANGING:
            structure = _Structure(model, self._only_built_in) if self.allowance.spend() else None
            self._structure = structure
        return structure

    def plan(
        self,
        model: Any,
        key: Hashable,
        trace: Callable[[TracedRun], Callable[[], _Plan]],
        options: tuple[Any, ...] = (False, None, None),
        arrays: Sequence[Array] = (),
    ) -> Planned[_Plan]:
        """Return the plan for calls like this one, whose arguments hold `arrays`.

        If there is none yet, `trace` runs the model's code and returns what compiles the graph.
        `options` are the mode, the generator and the truncation of that run.
        """
        self.allowance.earn()
        if (structure := self._current_structure(model)) is None:
            return Planned(_CHANGES_OFTEN)
        if structure.reads.obstacle:
            return Planned(structure.reads.obstacle)
        kept = structure.plans.get((key, self.chosen(arrays)))
        if kept is not None and kept.seen.holds():
            return Planned(kept.plan)

        with CHANGING:  # So no other thread swaps a weight, which the trace knows by identity.
            return self._make(model, key, trace, options, arrays)

    def _make(
        self, model: Any, key: Hashable, trace: Any, options: Any, arrays: Sequence[Array]
    ) -> Planned[Any]:
        version = self.version(model)
        if version is None or not self.allowance.spend():
            return Planned(_CHANGES_OFTEN)
        reads = version.structure.reads
        run, undo = TracedRun(model, reads, version.weights, *options), undoer(reads)
        with run.recorder as recorder:
            build = _attempt(trace, run)
        is_kept = version.guard.holds()
        self.allowance.set_rate(recorder.nodes)
        places = [i for i, var in enumerate(run.inputs) if var in recorder.seen_choices]
        if not is_kept:  # The code has had its effects, so its plan is for this call alone.
            store_values(reads, recorder, bool(run.tape))
        elif recorder.has_seen_data or max(places, default=-1) >= len(arrays):
            build = "its code looks at the values of its data"
        else:
            self._choices = tuple(sorted({*self._choices, *places}))
        plan = build if isinstance(build, str) else _attempt(build)
        if isinstance(plan, str):  # The eager call will draw and write again.
            run.take_draws_back()
            if not is_kept:
                undo()
        if is_kept:
            seen = {} if isinstance(plan, str) else recorder.seen_weights
            guard = Guard([(weight.arrays, weight.name, array) for weight, array in seen.items()])
            key = key, self.chosen(arrays)
            version.ready.pop(version.structure.keep(key, _Kept(plan, guard)), None)
        return Planned(plan, run.first_draws, is_kept)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return a result, or why there is none. The eager call gives the answer, or its own error."""
    try:
        return function(*arguments)
    except Exception as error:
        return _reason(error)


def _reason(error: Exception) -> str:
    return str(error) if type(error) is NotCompiled else f"tracing it raised {error!r}"


def is_built_in(model: Any) -> bool:
    """Tell whether a model runs no code but cfund's own."""
    return all(module._is_built_in for _, module in walk(model))


_OF_BUILT_IN: dict[int, Compiler] = {}


def compiler_of(model: Any) -> Compiler | None:
    """Return the compiler of a model that is compiled, or is made of built-in layers."""
    if hasattr(type(model), "_cfund_compiled"):
        return model._cfund_compiled[0]  # type: ignore[no-any-return]
    compiler = _OF_BUILT_IN.get(id(model))
    if compiler is None and is_built_in(model):
        compiler = _OF_BUILT_IN[id(model)] = Compiler(only_built_in=True)
        weakref.finalize(model, _OF_BUILT_IN.pop, id(model), None)
    return compiler
