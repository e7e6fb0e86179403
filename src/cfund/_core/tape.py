"""Reverse mode: an interpreter that lists the operations of a call, to go back through them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cfund import _native
from cfund._checks import FLOAT32, FLOAT64, Array, as_dtype
from cfund._core.advice import Unsupported
from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._core.tracer import Interpreter, Tracer, Value, raw
from cfund._native import seal

Node: TypeAlias = int | None  # A value's number, and its tracer's tag. None if it is a constant.


def add(a: Array, b: Array) -> Array:
    """Return ``a + b`` as a new array, in the layout of `a` if their shapes agree."""
    same = a.shape == b.shape and a.dtype == b.dtype
    if same and a.dtype in (FLOAT32, FLOAT64) and a.flags.aligned and b.flags.aligned:
        return _native.add(a, b)
    return np.asarray(a + b)


class Patch(NamedTuple):
    """A gradient that is zero but at an index. A loop over T steps would else cost T arrays."""

    shape: Shape
    key: tuple[Any, ...]
    values: Array

    def added_to(self, total: Array | None, in_place: bool) -> Array:
        """Return its sum with `total`, where None stands for zeros."""
        if total is None:
            total = np.zeros(self.shape, self.values.dtype)
        else:
            total = np.array(total, np.result_type(total, self.values), copy=not in_place or None)
        if self._may_repeat():
            np.add.at(total, self.key, self.values)
        else:
            total[self.key] += self.values
        return total

    def _may_repeat(self) -> bool:
        arrays = [item for item in self.key if isinstance(item, np.ndarray)]
        if len(arrays) != 1:
            return bool(arrays)
        return bool(arrays[0].min(initial=0) < 0 or len(np.unique(arrays[0])) < arrays[0].size)


# An operation, what it saved, its needs, its operands' nodes, and its output's node and dtype (or a
# list of such pairs).
Entry: TypeAlias = tuple[Op, Any, Sequence[bool], Sequence[Node], Any]


class Tape(Interpreter):
    """Records each operation whose output depends on a variable."""

    def __init__(self, context: Any = None) -> None:
        super().__init__(context)
        self.entries: list[Entry] = []
        self.constants: set[int] = set()  # The identity of each array that came with no tracer.
        self.new_node = itertools.count().__next__  # Safe in threads, as is appending an entry.

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        return "its gradient" if needs_gradient and tracer.tag is not None else None

    def has_gradient(self, tracer: Tracer) -> bool:
        return tracer.tag is not None

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        values, nodes = list(operands), [None] * len(operands)
        for i, x in enumerate(operands):
            if type(x) is Tracer:
                if x.interpreter is self:
                    values[i], nodes[i] = x.value, x.tag
                else:
                    values[i] = from_other_call(x)
            elif type(x) is np.ndarray:
                self.constants.update((id(x), id(x.base)))
        needs = [node is not None for node in nodes]
        if not (op.differentiable and True in needs):
            y = op.run(*values)
            if type(y) is tuple:
                return tuple(self._constant(op, part) for part in y)
            return self._constant(op, y)
        y, saved = op.record(needs, *values)
        if type(y) is tuple:
            outputs = [(self.new_node(), getattr(part, "dtype", None)) for part in y]
            self.entries.append((op, saved, needs, nodes, outputs))
            pairs = zip(y, outputs, strict=True)
            return tuple(Tracer(self, x, node) if is_float(x) else x for x, (node, _) in pairs)
        if y.dtype.kind != "f":
            return y
        node = self.new_node()
        self.entries.append((op, saved, needs, nodes, (node, y.dtype)))
        return Tracer(self, y, node)

    def _constant(self, op: Op, y: Any) -> Value:
        # Floats stay tracers, since a value with a gradient may yet be written into them.
        if not is_float(y):
            return y
        return Tracer(self, y if op.is_view else seal(y), None)

    def used(self) -> set[Node]:
        """Return the nodes that some operation has taken."""
        return {node for _, _, _, inputs, _ in self.entries for node in inputs}

    def gradients(self, nodes: Sequence[Node], seeds: Sequence[Array | None]) -> dict[int, Array]:
        """Return the gradients of the variables, by node, from the `seeds` of some `nodes`."""
        found: dict[int, Array] = {}
        private: set[int] = set()  # The nodes whose gradient nothing else refers to.

        def accumulate(nodes: Sequence[Node], parts: Sequence[Any]) -> None:
            for node, part in zip(nodes, parts):  # noqa: B905
                if node is None or part is None:
                    continue
                total = found.get(node)
                if type(part) is Patch:
                    found[node] = part.added_to(total, in_place=node in private)
                    private.add(node)
                else:
                    found[node] = part if total is None else add(total, part)

        def take(node: int, dtype: Any) -> Array | None:
            dy = found.pop(node, None)
            return None if dy is None else as_dtype(dy, dtype)

        with np.errstate(all="ignore"):  # An optimizer refuses a gradient that is not finite.
            accumulate(nodes, seeds)
            for op, saved, needs, inputs, outputs in reversed(self.entries):
                if type(outputs) is tuple:
                    if outputs[0] in found:
                        accumulate(inputs, op.vjp(take(*outputs), saved, needs))
                elif any(node in found for node, _ in outputs):
                    accumulate(inputs, op.vjp([take(*output) for output in outputs], saved, needs))
        return found


def is_float(x: object) -> bool:
    """Tell whether `x` is an array of floats."""
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def from_other_call(x: Tracer) -> Any:
    """Return the array of a tracer that belongs to another call, if it has no gradient there."""
    inner: Value = x
    while type(inner) is Tracer:
        interpreter = inner.interpreter
        if interpreter.active and interpreter.would_lose(inner, True):
            raise Unsupported("one call that takes gradients cannot use the arrays of another")
        if interpreter.has_gradient(inner):
            raise ValueError(
                "an array was kept from another call of the model, whose gradients it belongs to; "
                "compute it again, return it from forward if the loss needs it, or keep "
                "nn.functional.detach(x)"
            )
        inner = interpreter.inner(inner)
    return raw(x)
