"""A sum over a product of factors, laid out as steps before any number is touched.

A factor is an array with an axis for each variable of its *scope*. Factors are known by their
*slot*: the given ones come first, and each step's result takes the next.
"""

from __future__ import annotations

import copy
import heapq
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from cfund.bayes._errors import QueryTooLargeError
from cfund.bayes._inference.ordering import Order, Scope

_SMALL_STEP = 256  # Below this many entries, a call costs more than its arithmetic.
_SMALL_STEP_INPUTS = 8


class Step(NamedTuple):
    """Multiply the factors in `inputs`, and sum out whatever the `output` slot's scope lacks."""

    inputs: Sequence[int]
    output: int
    variables: Scope  # Those of all the inputs.
    entries: int  # The size of a table over them.


class Plan:
    """Variable elimination in a given order, which leaves a factor over `keep`.

    With `fuse`, a small step is left to the one that would take its result, which saves a call.
    `eliminates` then lacks its variable.
    """

    def __init__(
        self,
        scopes: Sequence[Scope],
        sizes: Sequence[int],
        order: Order,
        keep: Scope,
        rows: int = 1,
        *,
        fuse: bool = False,
    ) -> None:
        if order.hopeless:
            raise too_large(8 * order.entries[-1])
        self.scopes, self.sizes, self._rows = list(scopes), sizes, rows
        self.given = len(scopes)
        self.steps: list[Step] = []
        self.eliminates: dict[int, Step] = {}
        self.constants: list[int] = []  # Slots with no variables, which only scale the answer.
        self.results: list[int] = []

        # A factor waits in the bucket of its first variable to go. The last is that of `keep`.
        last = len(order.cliques)
        turn = (dict.fromkeys(keep, last) | {v: i for i, v in enumerate(order.cliques)}).__getitem__
        buckets: list[list[int]] = [[] for _ in range(last + 1)]
        for slot, scope in enumerate(scopes):
            (buckets[min(map(turn, scope))] if scope else self.constants).append(slot)
        entries = [*order.entries, self._entries(keep)]
        deferred: list[Scope] = [()] * (last + 1)  # Variables that a bucket sums out for others.
        for i, (v, others) in enumerate(order.cliques.items()):
            summed, following = (v, *deferred[i]), self.constants
            if others:
                following = buckets[j := min(map(turn, others))]
                if fuse and len(following) + len(buckets[i]) <= _SMALL_STEP_INPUTS:
                    fused = entries[j] * self._entries(summed)
                    if fused * rows < _SMALL_STEP:
                        following += buckets[i]
                        entries[j], deferred[j] = fused, deferred[j] + summed
                        continue
            # One order of axes everywhere lets NumPy merge neighbouring axes into long loops.
            scope, inputs = tuple(sorted(others)), self._merge(buckets[i], entries[i])
            following.append(self._add(inputs, scope, summed + scope, entries[i]))
            self.eliminates[v] = self.steps[-1]
        if keep:
            inputs = self._merge(buckets[last], entries[last])
            self.results.append(self._add(inputs, keep, deferred[last] + keep, entries[last]))
        self.forward = len(self.steps)  # Any later steps pass back down.

    def copy(self) -> Plan:
        """Return a plan that can be added to without changing this one."""
        plan = copy.copy(self)
        plan.scopes, plan.steps, plan.results = self.scopes[:], self.steps[:], self.results[:]
        return plan

    def add_marginals(self) -> None:
        """Add the pass back down, with a result for each variable of `eliminates`, in order."""
        outside = self._pass_down()
        for v, step in self.eliminates.items():
            above = [outside[step.output]] if step.output in outside else []
            self.results.append(self._add([*step.inputs, *above], (v,), *step[2:]))

    def add_posteriors(self, slots: Sequence[int]) -> None:
        """Add the pass back down, with a result over the scope of each given factor in `slots`."""
        outside = self._pass_down(set(slots))
        for slot in slots:
            scope, inputs = self.scopes[slot], [slot, outside[slot]] if slot in outside else [slot]
            self.results.append(self._add(inputs, scope, scope, self._entries(scope)))

    def _pass_down(self, also: Collection[int] = ()) -> dict[int, int]:
        """Return the slot of the *outside* of each step's result, and of the given slots in `also`.

        The outside of a factor is the sum of the product of everything that did not go into it.
        """
        outside: dict[int, int] = {}
        for step in reversed(self.steps[: self.forward]):
            above = [outside[step.output]] if step.output in outside else []
            for slot in step.inputs:
                others = [other for other in step.inputs if other != slot] + above
                if (slot >= self.given or slot in also) and others:
                    variables = self._union(others)
                    scope = tuple(v for v in variables if v in self.scopes[slot])
                    outside[slot] = self._add(others, scope, variables, self._entries(variables))
        return outside

    @property
    def work(self) -> int:
        """The number of table entries that the steps visit, for one row."""
        return sum([step.entries for step in self.steps])

    def peak_bytes(self, *, logs: bool, retain: bool) -> int:
        """Return the most memory in use at once, for one row.

        With `logs` a step forms its whole product. With `retain` no factor is ever released.
        """
        entries = [self._entries(scope) for scope in self.scopes]
        live = peak = sum(entries[: self.given])
        for step in self.steps:
            inputs = sum([entries[slot] for slot in step.inputs])
            live += entries[step.output]
            workspace = 2 * step.entries if logs else inputs
            peak = max(peak, live + workspace + entries[step.output])
            live -= 0 if retain else inputs
        return 8 * peak

    def _merge(self, slots: list[int], entries: int) -> list[int]:
        """Multiply the smallest factors together until one step can take those that are left."""
        most = _SMALL_STEP_INPUTS if entries * self._rows < _SMALL_STEP else 2
        if len(slots) <= most:
            return slots
        heap = sorted((self._entries(self.scopes[slot]), slot) for slot in slots)
        while len(heap) > most:
            inputs = [heapq.heappop(heap)[1] for _ in range(most)]
            scope = self._union(inputs)
            size = self._entries(scope)
            heapq.heappush(heap, (size, self._add(inputs, scope, scope, size)))
        return [slot for _, slot in heap]

    def _add(self, inputs: Sequence[int], scope: Scope, variables: Scope, entries: int) -> int:
        self.steps.append(Step(inputs, slot := len(self.scopes), variables, entries))
        self.scopes.append(scope)
        return slot

    def _union(self, slots: Sequence[int]) -> Scope:
        return tuple(sorted({v for slot in slots for v in self.scopes[slot]}))

    def _entries(self, scope: Scope) -> int:
        return math.prod(map(self.sizes.__getitem__, scope))


def too_large(
    needed: int,
    limit: int | None = None,
    advice: str = "Ask about fewer variables or observe more of them",
) -> QueryTooLargeError:
    """Return the error for a query that needs `needed` bytes."""
    allowed = "" if limit is None else f", and max_memory is {_in_units(limit)}"
    return QueryTooLargeError(
        f"the query is too large: an exact answer needs {_in_units(needed)} of memory or more"
        f"{allowed}. {advice}"
    )


def _in_units(size: int) -> str:
    for power, unit in enumerate(("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")):
        if size < 1000 * 1024**power:
            return f"{size / 1024**power:.3g} {unit}"
    return f"10^{math.log10(size):.0f} bytes"
