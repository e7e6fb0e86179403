"""Exact answers for one set of observations and interventions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._tables import listing
from cfund.bayes._errors import ImpossibleEvidenceError, QueryTooLargeError
from cfund.bayes._inference.elimination import Factors, Outcome, in_logs, sum_product
from cfund.bayes._inference.ordering import Scope, choose_order
from cfund.bayes._inference.plan import Plan
from cfund.bayes._logspace import log_sum
from cfund.bayes._model import Model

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
        self.observed, self.forced = (
            model.assignment(evidence, "evidence"),
            model.assignment(do, "do"),
        )
        self.known = model.certain | self.observed | self.forced
        self._contradictory = any(self.known[v] != state for v, state in self.observed.items())

    def log_joint(self, targets: Scope) -> Array:
        """Return log P(targets, evidence), with an axis for each target."""
        hidden = tuple(v for v in targets if v not in self.known)
        plan, factors = self._plan(targets, hidden, fuse=True)
        outcome = sum_product(plan, factors, self.limit)
        logs = outcome.logs[plan.results[0]][..., 0] if hidden else 0.0
        joint = np.full([self.model.sizes[v] for v in targets], -np.inf)
        joint[self._index(targets)] = logs + self._log_scale(outcome)
        return joint

    def log_marginals(self) -> dict[int, Array]:
        """Return log P(variable, evidence) for every variable."""
        everything = range(len(self.model.names))
        self.require_possible(log_evidence := self.log_joint(()))
        try:
            shared = self._marginals_in_two_passes()
        except QueryTooLargeError:
            shared = {}
        marginals = {}
        for v in everything:
            if v in self.known:
                marginals[v] = np.full(self.model.sizes[v], -np.inf)
                marginals[v][self.known[v]] = log_evidence
            elif v in shared:
                marginals[v] = shared[v] - log_sum(shared[v], 0) + log_evidence
            else:
                marginals[v] = self.log_joint((v,))
        return marginals

    def _marginals_in_two_passes(self) -> dict[int, Array]:
        """Return unscaled log marginals, or none if separate queries, each pruned, cost less."""
        plan, factors = self._plan(range(len(self.model.names)))
        if plan.work > _QUERY_COST * len(plan.eliminates):
            return {}
        plan.add_marginals()
        logs = sum_product(plan, factors, self.limit, retain=True).logs
        return {v: logs[slot][:, 0] for v, slot in zip(plan.eliminates, plan.results, strict=True)}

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
            observed = listing(f"{names[v]}={states[v][s]}" for v, s in self.observed.items())
            under = " under this intervention" if self.forced else ""
            raise ImpossibleEvidenceError(
                f"the evidence is impossible: {observed} has probability 0{under}"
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
        variables = model.ancestors([*wanted, *self.observed], self.forced)
        scopes, tables = [], []
        for v in variables:
            scope, table = model.families[v], model.tables[v][..., None]
            if not known.keys().isdisjoint(scope):
                scope, table = (
                    tuple([u for u in scope if u not in known]),
                    table[self._index(scope)],
                )
            scopes.append(scope)
            tables.append(table)
        plan = Plan(scopes, model.sizes, choose_order(scopes, model.sizes, keep), keep, fuse=fuse)
        return plan, Factors(tables.__getitem__, [model.floors[v] for v in variables])

    def _index(self, scope: Scope) -> tuple[int | slice, ...]:
        return tuple([self.known.get(v, _ALL) for v in scope])

    def _log_scale(self, outcome: Outcome) -> float:
        return -np.inf if self._contradictory else float(outcome.log_scale[0])
