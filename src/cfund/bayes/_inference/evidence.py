"""What was observed about each variable: one state, a set of states, or a likelihood."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._labels import find, position
from cfund.bayes._arguments import as_mapping, in_order, is_keyed
from cfund.bayes._belief import Belief, masses
from cfund.bayes._model import Model


def read_evidence(
    model: Model, evidence: Mapping[str, Any] | None
) -> tuple[dict[int, int], dict[int, Array]]:
    """Return the state of each variable that is known, and the likelihoods of the others."""
    observed, likelihoods = {}, {}
    given = {} if evidence is None else as_mapping(evidence, "evidence", "variables to states")
    for name, seen in given.items():
        states = model.states[v := model.find(name)]
        if (state := find(seen, states)) is not None:
            observed[v] = state
        else:
            likelihoods[v] = _likelihood(seen, states, name)
    return observed, likelihoods


def _likelihood(seen: Any, states: tuple[Any, ...], variable: str) -> Array:
    name = f"evidence[{variable!r}]"
    if isinstance(seen, Belief):
        raise TypeError(
            f"{name} is a Belief, which already holds a prior that would be counted twice; pass "
            "the likelihood, P(observation | state), as a dict"
        )
    if is_keyed(seen):
        return np.array(in_order(masses(seen, name), states, name))
    ordered = isinstance(seen, (list, tuple, np.ndarray)) and np.iterable(seen)
    if ordered and len(seen) == len(states) and all(isinstance(x, numbers.Real) for x in seen):
        raise TypeError(
            f"{name} has a number for each state, which could be a likelihood or the states "
            "themselves; pass {state: likelihood}, or a set of states"
        )
    allowed = np.zeros(len(states))
    for label in seen if ordered or isinstance(seen, (Set, range)) else [seen]:
        allowed[position(label, states, f"variable {variable!r}")] = 1
    return allowed
