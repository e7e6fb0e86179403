"""Running a plan on NumPy, without ever losing a probability to underflow.

Every factor has a last axis for the rows, of length 1 where all rows share it.

Plain products are fastest. Each factor carries a *floor*, a lower bound on the logarithm of its
smallest entry above zero. When the floors say that a product could underflow, its inputs are
rescaled; when that is not enough, the plan runs again on logarithms. So a zero in a result is
always a true zero.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from string import ascii_letters
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund.bayes._inference.plan import Plan, Step, too_large
from cfund.bayes._logspace import log, log_sum, peak
from cfund.bayes._model import log_floor

_LOWEST_FLOOR = -650.0  # Floats lose precision below e to the -708.
_MATMUL_ENTRIES = 1 << 12  # From here, rearranging one row's factors for BLAS pays.


class Factors(NamedTuple):
    """The given factors of a plan, which are made when a step needs them."""

    load: Callable[[int], Array]
    floors: Sequence[float]
    rows: int = 1


class Outcome(NamedTuple):
    """Logarithms of a plan's factors, to which `log_scale` must be added."""

    logs: dict[int, Array]  # By slot: the results, or every factor if they were retained.
    log_scale: Array  # (rows,) or (1,)


def sum_product(plan: Plan, factors: Factors, limit: int, *, retain: bool = False) -> Outcome:
    """Return the plan's results. `retain` is for plans that read a factor twice."""
    check_memory(plan, factors.rows, limit, retain=retain)
    if (plain := _in_probabilities(plan, factors, retain)) is None:
        return in_logs(plan, factors, limit, log_sum, retain=retain)
    return Outcome({slot: log(result) for slot, result in plain[0].items()}, plain[1])


def proportions(plan: Plan, factors: Factors, limit: int) -> tuple[list[Array], Array]:
    """Return a two-pass plan's results, each up to a scale for each row, and the log of its sum."""
    check_memory(plan, factors.rows, limit, retain=True)
    if (plain := _in_probabilities(plan, factors, True)) is not None:
        return list(plain[0].values()), plain[1]
    logs, log_scale = in_logs(plan, factors, limit, log_sum, retain=True)
    results = [logs[slot] for slot in plan.results]
    return [np.exp(x - peak(x, tuple(range(x.ndim - 1)))) for x in results], log_scale


def in_logs(
    plan: Plan, factors: Factors, limit: int, reduce: Callable[..., Array], *, retain: bool
) -> Outcome:
    """Run the plan on logarithms, with `reduce` (`log_sum` or ``np.max``) to remove a variable."""
    check_memory(plan, factors.rows, limit, logs=True, retain=retain)
    logs = {slot: log(factors.load(slot)) for slot in range(plan.given)}
    fetch = logs.__getitem__ if retain else logs.pop
    for step in plan.steps:
        kept = plan.scopes[step.output]
        removed = tuple(v for v in step.variables if v not in kept)
        terms = [_aligned(fetch(slot), plan.scopes[slot], removed + kept) for slot in step.inputs]
        total = np.zeros(np.broadcast_shapes(*[term.shape for term in terms]))
        for term in terms:
            total += term
        logs[step.output] = reduce(total, tuple(range(len(removed)))) if removed else total
    return Outcome(logs, sum((logs[slot] for slot in plan.constants), np.zeros(1)))


def _in_probabilities(
    plan: Plan, factors: Factors, retain: bool
) -> tuple[dict[int, Array], Array] | None:
    """Return the results as plain numbers and their log scale, or None if one could underflow."""
    values: dict[int, Array] = {}
    floors = list(factors.floors)
    log_scale: Any = np.zeros(1)
    take = values.__getitem__ if retain else values.pop

    def fetch(slot: int) -> Array:
        if slot < plan.given and slot not in values:
            values[slot] = factors.load(slot)
        return take(slot)

    for number, step in enumerate(plan.steps):
        inputs = [fetch(slot) for slot in step.inputs]
        floor = sum([floors[slot] for slot in step.inputs])
        if floor < _LOWEST_FLOOR:
            # Dividing by the sum, rather than the maximum, keeps every later sum below 1.
            totals = [x.reshape(-1, x.shape[-1]).sum(0) for x in inputs]
            inputs = [x / np.where(t > 0, t, 1) for x, t in zip(inputs, totals, strict=True)]
            if number < plan.forward:
                log_scale = sum(map(log, totals), log_scale)
            if (floor := sum(map(log_floor, inputs))) < _LOWEST_FLOOR:
                return None
        values[step.output] = _contract(plan, step, inputs, factors.rows)
        floors.append(floor)
    for slot in plan.constants:
        log_scale = log_scale + log(fetch(slot))
    return {slot: values[slot] for slot in plan.results}, log_scale


def _contract(plan: Plan, step: Step, inputs: list[Array], rows: int) -> Array:
    letter = dict(zip(step.variables, ascii_letters, strict=False)).__getitem__
    terms = "...,".join(["".join(map(letter, plan.scopes[slot])) for slot in step.inputs])
    formula = f"{terms}...->{''.join(map(letter, plan.scopes[step.output]))}..."
    rearrange = rows == 1 and step.entries >= _MATMUL_ENTRIES
    result: Array = np.einsum(formula, *inputs, optimize=rearrange)
    return result


def _aligned(factor: Array, scope: Sequence[int], variables: Sequence[int]) -> Array:
    """Return a view of `factor` with an axis for each of `variables`, and one for the rows."""
    axes = [scope.index(v) for v in variables if v in scope]
    spread = tuple(slice(None) if v in scope else None for v in variables)
    return factor.transpose(*axes, -1)[spread]


def check_memory(plan: Plan, rows: int, limit: int, *, logs: bool = False, retain: bool) -> None:
    """Raise if running the plan would take more than `limit` bytes."""
    # No plan needs 128 bytes for each entry that it visits, which spares most the exact count.
    if 128 * (plan.work + plan.given) * rows > limit:
        needed = plan.peak_bytes(logs=logs, retain=retain) * rows
        if needed > limit:
            raise too_large(needed, limit)
