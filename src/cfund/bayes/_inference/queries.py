"""Exact answers for one set of observations and interventions."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array, listing
from cfund.bayes._errors import ImpossibleEvidenceError, QueryTooLargeError
from cfund.bayes._inference.elimination import Factors, Outcome, check_memory, in_logs, sum_product
from cfund.bayes._inference.evidence import read_evidence
from cfund.bayes._inference.ordering import Scope, choose_order
from cfund.bayes._inference.plan import Plan
from cfund.bayes._logspace import log, log_sum
from cfund.bayes._model import Model, log_floor

_ALL = slice(None)
_QUERY_COST = 100_000  # Table entries that take about as long as planning one more query.


class Situation:
    """A network under interventions, with some of its variables observed."""

    def __init__(
        self,
        model: Model,
        evidence: Mapping[str, Any] | None,
        do: Mapping[str, Any] | None,
        limit: int,
    ) -> None:
        self.model, self.limit = model, limit
        self.observed, self.likelihoods = read_evidence(model, evidence)
        self.forced = model.assignment(do, "do")
        self.known = model.certain | self.observed | self.forced
        self._contradictory = any(self.known[v] != state for v, state in self.observed.items())
        # Factors stay at or below 1, so each likelihood's largest value is set aside.
        self._largest = {v: weights.max() or 1.0 for v, weights in self.likelihoods.items()}

    def log_joint(self, targets: Scope) -> Array:
        """Return log P(targets, evidence), with an axis for each target."""
        hidden = tuple(v for v in targets if v not in self.known)
        joint = np.full([self.model.sizes[v] for v in targets], -np.inf)
        joint[self._index(targets)] = self._run(*self._plan(targets, hidden, fuse=True))
        return joint

    def log_marginals(self) -> dict[int, Array]:
        """Return log P(variable, evidence) for every variable.

        Two passes over the whole network give them all, but a query for each, pruned to its
        ancestors, may cost less. All the plans are checked before any of them runs.
        """
        hidden = [v for v in range(len(self.model.names)) if v not in self.known]
        separate = None
        with contextlib.suppress(QueryTooLargeError):
            plan, factors = self._plan(hidden)
            plan.add_marginals()
            check_memory(plan, 1, self.limit, retain=True)
            if (separate := self._plan_each(hidden, plan.work)) is None:
                outcome = sum_product(plan, factors, self.limit, retain=True)
                results = zip(plan.eliminates, plan.results, strict=True)
                found = {v: outcome.logs[slot][:, 0] for v, slot in results}
                return self._scaled(found, self._log_scale(outcome))
        separate = separate or self._plan_each(hidden, math.inf) or {}
        self.require_possible(log_evidence := float(self.log_joint(())))
        return self._scaled({v: self._run(*query) for v, query in separate.items()}, log_evidence)

    def _plan_each(
        self, hidden: list[int], budget: float
    ) -> dict[int, tuple[Plan, Factors]] | None:
        """Return a query for each variable, or None if they cannot be done within `budget`."""
        if (work := _QUERY_COST * len(hidden)) >= budget:
            return None
        queries = {}
        # Those with the most ancestors come first, being the likeliest to end the search.
        for v in sorted(hidden, key=lambda v: -len(self._relevant([v]))):
            try:
                plan, _ = queries[v] = self._plan((v,), (v,), fuse=True)
                check_memory(plan, 1, self.limit, retain=False)
            except QueryTooLargeError:
                if budget == math.inf:
                    raise
                return None
            if (work := work + plan.work) >= budget:
                return None
        return queries

    def _scaled(self, found: dict[int, Array], log_evidence: float) -> dict[int, Array]:
        """Return every variable's marginal, summing to the evidence, from the hidden ones'."""
        self.require_possible(log_evidence)
        return {
            v: log_evidence
            + (
                found[v] - log_sum(found[v], 0)
                if v in found
                else log(np.eye(1, size, self.known[v])[0])
            )
            for v, size in enumerate(self.model.sizes)
        }

    def _run(self, plan: Plan, factors: Factors) -> Array:
        outcome = sum_product(plan, factors, self.limit)
        logs = outcome.logs[plan.results[0]][..., 0] if plan.results else 0.0
        return np.asarray(logs + self._log_scale(outcome))

    def most_probable(self) -> dict[int, int]:
        """Return the joint maximum of all the variables."""
        states = self._trace_back(range(len(self.model.names)), np.max, lambda x: x.argmax(-1))
        return {v: int(state) for v, state in states.items()}

    def sample(self, count: int, rng: np.random.Generator) -> dict[int, Array]:
        """Return `count` independent draws of all the variables, given the evidence."""

        def draw(weights: Array) -> Array:
            edges = weights.cumsum(-1)
            point = rng.random(count)[:, None] * edges[..., -1:]
            drawn: Array = (edges[..., :-1] <= point).sum(-1, np.min_scalar_type(edges.shape[-1]))
            return drawn

        # The evidence bears only on its ancestors. The rest follow from their parents.
        states = self._trace_back((), log_sum, lambda x: draw(np.exp(x - x.max(-1, keepdims=True))))
        for v in self.model.order:
            if v not in states:
                states[v] = draw(
                    self.model.tables[v][tuple(states[u] for u in self.model.parents[v])]
                )
        return {v: np.broadcast_to(state, count) for v, state in states.items()}

    def require_possible(self, log_joint: Array | float) -> None:
        """Raise unless the evidence has a probability above zero."""
        if np.max(log_joint) == -np.inf:
            names, states = self.model.names, self.model.states
            seen = [f"{names[v]}={states[v][s]}" for v, s in self.observed.items()]
            for v, weights in self.likelihoods.items():
                allowed = ", ".join(str(states[v][s]) for s in np.flatnonzero(weights))
                seen.append(f"{names[v]} in {{{allowed}}}")
            under = " under this intervention" if self.forced else ""
            raise ImpossibleEvidenceError(
                f"the evidence is impossible: {listing(seen)} has probability 0{under}"
            )

    def _trace_back(
        self, wanted: Iterable[int], reduce: Callable[..., Array], pick: Callable[[Array], Array]
    ) -> dict[int, Any]:
        """Eliminate every variable, then `pick` their states in reverse from the log weights."""
        plan, factors = self._plan(wanted)
        outcome = in_logs(plan, factors, self.limit, reduce, retain=True)
        self.require_possible(self._log_scale(outcome))
        states: dict[int, Any] = dict(self.known)
        for v, step in reversed(plan.eliminates.items()):
            weights: Any = 0.0
            for slot in step.inputs:
                scope = plan.scopes[slot]
                factor = np.moveaxis(outcome.logs[slot][..., 0], scope.index(v), -1)
                weights = weights + factor[tuple(states[u] for u in scope if u != v)]
            states[v] = pick(weights)
        return states

    def _plan(
        self, wanted: Iterable[int], keep: Scope = (), *, fuse: bool = False
    ) -> tuple[Plan, Factors]:
        """Plan a sum over the tables of `wanted`, of the evidence, and of their ancestors.

        Any other table sums to 1. An intervention removes its variable's table.
        """
        model, known = self.model, self.known
        given = [
            (model.families[v], model.tables[v], model.floors[v]) for v in self._relevant(wanted)
        ]
        for v, weights in self.likelihoods.items():
            given.append(((v,), scaled := weights / self._largest[v], log_floor(scaled)))
        scopes, tables = [], []
        for scope, whole, _ in given:
            table = whole[..., None]
            if not known.keys().isdisjoint(scope):
                scope, table = (
                    tuple([u for u in scope if u not in known]),
                    table[self._index(scope)],
                )
            scopes.append(scope)
            tables.append(table)
        plan = Plan(scopes, model.sizes, choose_order(scopes, model.sizes, keep), keep, fuse=fuse)
        return plan, Factors(tables.__getitem__, [floor for _, _, floor in given])

    def _relevant(self, wanted: Iterable[int]) -> list[int]:
        return self.model.ancestors([*wanted, *self.observed, *self.likelihoods], self.forced)

    def _index(self, scope: Scope) -> tuple[int | slice, ...]:
        return tuple([self.known.get(v, _ALL) for v in scope])

    def _log_scale(self, outcome: Outcome) -> float:
        set_aside = sum(map(math.log, self._largest.values()))
        return -np.inf if self._contradictory else float(outcome.log_scale[0]) + set_aside
