"""Gathering elementwise operations, and sums of their results, into one pass over memory."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._compile.forms import is_real
from cfund._compile.graph import Node, Var
from cfund._compile.primitives import Backward, Compare
from cfund._core.axes import Shape
from cfund._native import (
    MAP_MAX_INSTRUCTIONS,
    MAP_MAX_OPERANDS,
    MAP_MAX_RANK,
    Kernel,
)
from cfund._ops.activations import Activate
from cfund._ops.elementwise import Elementwise, leak
from cfund._ops.mapping import planned
from cfund._ops.reductions import Reduce

_FUNCTIONS: set[Any] = {
    np.add,
    np.subtract,
    np.multiply,
    np.divide,
    np.negative,
    np.absolute,
    np.sign,
}
_FUNCTIONS |= {np.square, np.sqrt, np.reciprocal, np.exp, np.log, np.log1p, np.maximum, np.minimum}
_NAMES: dict[Any, str] = {f: f.__name__ for f in (*_FUNCTIONS, np.where, np.clip, leak)}

_MOST_PER_NODE = 4  # Of new arrays, and of instructions.


def instruction(node: Node) -> tuple[str, float] | None:
    """Return the name and the parameter of the instruction that does what `node` does, if any."""
    op, y = node.op, node.outputs[0]
    found: tuple[str, float] | None = None
    if type(op) is Elementwise and op.function in _NAMES:
        found = _NAMES[op.function], 0.0
    elif type(op) is Activate:
        found = op.kernel
    elif type(op) is Compare:
        found = op.function.__name__, 0.0
    elif type(op) is Backward and type(op.of) is Activate:
        found = f"{op.of.kernel[0]}_backward", op.of.kernel[1]
    elif type(op) is Reduce and op.function is np.sum and op.keepdims and node.operands[0].size:
        found = "sum", 0.0
    if found is None or not is_real(y.dtype) or y.ndim > MAP_MAX_RANK:
        return None
    return found if all(x.dtype == y.dtype for x in node.operands if type(x) is Var) else None


class Group:
    """Nodes that work on arrays of one shape, and wait to become one kernel."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], first: Node) -> None:
        self.shape, self.dtype, self.last = shape, dtype, first
        self.inputs: list[Var] = []
        self.steps: list[
            tuple[str, list[Any], float]
        ] = []  # An operand is a Var or a step's index.
        self.values: dict[Var, Any] = {}  # The same for each result.
        self.sums: set[Var] = set()  # Results that are whole only once the kernel has run.
        self.unused: dict[Var, int] = {}  # How many uses of each result lie outside.

    def takes(self, node: Node, shape: Shape) -> bool:
        """Tell whether `node`, which works on arrays of `shape`, can join."""
        return (
            (shape, node.outputs[0].dtype) == (self.shape, self.dtype)
            and self.sums.isdisjoint(node.operands)
            and len(self.inputs) + len(self.unused) + _MOST_PER_NODE <= MAP_MAX_OPERANDS
            and len(self.steps) + _MOST_PER_NODE <= MAP_MAX_INSTRUCTIONS
        )

    def add(self, node: Node, name: str, parameter: float, is_saved: bool) -> None:
        """Add a node, with its `instruction`."""
        operands, y = list(map(self._operand, node.operands)), node.outputs[0]
        if name == "sum":
            self.sums.add(y)
            self.values[y] = operands[0]
        elif name == "clip":
            self.values[y] = self._step(
                "minimum", [self._step("maximum", operands[:2]), operands[2]]
            )
        else:
            self.values[y] = self._step(name, operands, parameter)
        self.unused[y], self.last = y.uses + is_saved, node

    def _operand(self, x: Any) -> Any:
        if type(x) is not Var:
            return self._step("constant", [], float(x))
        if x not in self.values:
            self.inputs += [x] * (x not in self.inputs)
            return x
        self.unused[x] -= 1
        if not self.unused[x]:
            del self.unused[x]
        return self.values[x]

    def _step(self, name: str, operands: list[Any], parameter: float = 0.0) -> int:
        self.steps.append((name, operands, parameter))
        return len(self.steps) - 1

    def kernel(self, inputs: list[Shape], outputs: list[Shape], threads: int) -> Kernel:
        """Plan the kernel, for these strides of the `inputs` and of the `unused` results."""

        def number(value: Any) -> int:
            return self.inputs.index(value) if type(value) is Var else len(self.inputs) + value

        program = tuple((name, tuple(map(number, args)), p) for name, args, p in self.steps)
        results = tuple(number(self.values[y]) for y in self.unused)
        return planned(self.dtype, self.shape, (*inputs,), program, results, (*outputs,), threads)
