"""How often a model may be traced, so that compiling never makes it much slower."""

from __future__ import annotations

from collections.abc import Sequence

from cfund._compile.graph import Node

_MOST_SAVED = 64
_SHARE = 1 / 4  # Of the calls' time, for making plans.
_CALLS_PER_PLAN = 30  # What a plan costs in eager calls, if all arrays are tiny.
_ELEMENTS_PER_CALL = 4000  # An operation takes as long over so many as its Python takes.


class Allowance:
    """Each call earns a part of a plan. It counts and reads no clock, so that runs repeat."""

    def __init__(self) -> None:
        self._saved: float = _MOST_SAVED
        self._rate = _SHARE / _CALLS_PER_PLAN

    def earn(self) -> None:
        """Count a call."""
        if self._saved < _MOST_SAVED:
            self._saved += self._rate

    def spend(self) -> bool:
        """Pay for a trace or for a search of the model's code, or tell that it has to wait."""
        can_pay = self._saved >= 1
        self._saved -= can_pay
        return can_pay

    def refill(self) -> None:
        """Start afresh."""
        self._saved = _MOST_SAVED

    def set_rate(self, nodes: Sequence[Node]) -> None:
        """Expect calls like the one that has these operations. Large arrays repay a plan sooner."""
        mean_size = sum(node.outputs[0].size for node in nodes) / (len(nodes) or 1)
        self._rate = _SHARE / _CALLS_PER_PLAN * (1 + mean_size / _ELEMENTS_PER_CALL)
