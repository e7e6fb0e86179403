"""A model's parameters, sorted once into those that a kernel can update together."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from operator import is_
from typing import Any

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.trees import SCALARS
from cfund.nn._holder import Holder, Places
from cfund.nn._slots import Slot


class State:
    """What an optimizer remembers about one parameter."""

    def __init__(self, step: int, averages: list[Array]) -> None:
        self.step = step
        self.averages = averages

    def copy(self) -> State:
        """Return a state that shares no array with this one."""
        return State(self.step, [np.array(average) for average in self.averages])


class Cohort:
    """Parameters with one dtype, the same `options` of their own, and equally many steps taken."""

    def __init__(
        self, is_adam: bool, slots: list[Slot], states: list[State], options: Mapping[str, Any]
    ) -> None:
        self.names = [slot.names[0] for slot in slots]
        self.weights = [slot.value for slot in slots]
        self.options, self._is_adam = options, is_adam
        self.squares: float | None = None  # Of the weights, once a step has summed them.
        self.use(states)
        self._places = Places([place for slot in slots for place in slot.places])
        self._indices = [i for i, slot in enumerate(slots) for _ in slot.places]

    def use(self, states: list[State]) -> None:
        """Take these as the states of the parameters."""
        self.states, self.threads = states, _native.get_num_threads()
        by_kind = zip(*(state.averages for state in states), strict=True)
        self.stepper = _native.Stepper(self._is_adam, self.weights, itertools.chain(*by_kind))

    def _placed(self) -> Iterable[Array]:
        has_ties = len(self._indices) > len(self.weights)
        return map(self.weights.__getitem__, self._indices) if has_ties else self.weights

    def is_current(self) -> bool:
        """Tell whether the modules still hold these very weights, and the threads are as many."""
        is_in_place = all(map(is_, self._places.arrays(), self._placed()))
        return is_in_place and self.threads == _native.get_num_threads()

    def advance(self, weights: list[Array], squares: float) -> None:
        """Count a step, and put its sealed weights in the modules."""
        self.weights, self.squares = weights, squares
        self._places.renew(self._placed())
        for state in self.states:
            state.step += 1


def structure_guard(modules: list[tuple[str, Holder]]) -> _native.Guard:
    """Return a guard that holds until a module gains, loses or freezes a parameter or a child."""
    items: list[tuple[Any, Any, Any]] = []
    sizes = []
    for _, module in modules:
        held = module._cfund
        items.append((vars(held), "structure_stamp", held.structure_stamp))
        for container in () if module._is_single_op else _containers(vars(module)):
            sizes.append((container, len(container)))
            keys = container if isinstance(container, dict) else range(len(container))
            items += [(container, key, container[key]) for key in keys]
    return _native.Guard(items, sizes)


def _containers(tree: Any) -> Iterator[Any]:
    """Yield the lists and dicts inside `tree`, which can change unknown to their module."""
    for item in tree.values() if isinstance(tree, dict) else tree:
        if type(item) not in SCALARS and isinstance(item, (list, tuple, dict)):
            yield from () if isinstance(item, tuple) else (item,)
            yield from _containers(item)
