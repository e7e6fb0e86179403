"""An ONNX graph in the making."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from cfund._checks import Array
from cfund.onnx._writing import formulas
from cfund.onnx._writing.varying import Cells, Filled, Varies, Varying, each

INT64 = np.dtype(np.int64)
_CELLS_TO_SPELL_OUT = 4096  # A larger constant that repeats itself is stored once, and expanded.


class Unwritable(Exception):
    """Names what ONNX cannot express."""


class Named(str):
    """The name of an array in the graph, with its shape and dtype."""

    __slots__ = ("dtype", "shape")
    shape: Any
    dtype: np.dtype[Any]

    def __new__(cls, name: str, shape: Any, dtype: np.dtype[Any]) -> Self:
        self = super().__new__(cls, name)
        self.shape, self.dtype = shape, dtype
        return self

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)


class Node(NamedTuple):
    """An operator. Its attributes have a dtype for ONNX's code, and a `Branch` for a graph."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Branch(NamedTuple):
    """Nodes, and what they give."""

    nodes: list[Node]
    outputs: list[Named]


class Builder:
    """Takes nodes, whose operands may be numbers that follow from the sizes of earlier arrays."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.nodes: list[Node] = []
        self.initializers: dict[str, Array] = {}
        self.layer = ""  # What the next names start with.
        self.operands: Sequence[Any] = ()  # Those whose sizes are the first to try in a formula.
        self.notes: dict[object, Any] = {}  # What a writer leaves for its later calls.
        self._taken, self._counts = set(taken), collections.Counter[str]()
        self._constants: dict[Cells, str] = {}
        self._sizes: dict[Varying, tuple[str, int]] = {}  # The first array and axis that has each.
        self._computed: dict[formulas.Formula, str] = {}

    def name(self, stem: str) -> str:
        """Return a name that nothing else has."""
        name = stem
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. A list among its inputs is a vector of integers."""
        for value in attributes.values():
            if Varying in map(type, value if type(value) in (tuple, list) else [value]):
                raise Varies(f"needs a {operator} whose options change with the size")
        names = [x if isinstance(x, str) else "" if x is None else self.integers(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        stem = f"{self.layer}/{operator}".lstrip("/")
        outputs = [self.name(stem) for _ in range(count)]
        self.nodes.append(Node(operator, names, outputs, attributes))
        return outputs

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its one output."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def known(self, x: Named) -> Named:
        """Let later formulas use the sizes of `x`."""
        for axis, size in enumerate(x.shape):
            if type(size) is Varying:
                self._sizes.setdefault(size, (x, axis))
        return x

    @contextlib.contextmanager
    def branch(self) -> Iterator[Branch]:
        """Collect the nodes of a block apart. They may use all that came before."""
        outer = self.nodes, self._sizes, self._computed
        self.nodes, self._sizes, self._computed = [], dict(self._sizes), dict(self._computed)
        yield Branch(self.nodes, [])
        self.nodes, self._sizes, self._computed = outer

    # ---- Constants ----

    def constant(self, value: Any, dtype: Any = None) -> str:
        """Return an array that is the same at every size."""
        cells = Cells(np.asarray(value, dtype))
        if cells not in self._constants:
            self._constants[cells] = self.name("constant")
            self.initializers[self._constants[cells]] = cells.array
        return self._constants[cells]

    def number(self, value: Any, dtype: np.dtype[Any] = INT64) -> str:
        """Return an array with no axes."""
        if type(value) is not Varying:
            return self.constant(value, dtype)
        if dtype.kind != "f":
            return self.cast(self("Squeeze", self.integers([value]), [0]), INT64, dtype)
        term, power, factor = formulas.real_number(value, self._candidates(), np.finfo(dtype).eps)
        y = self.cast(self("Squeeze", self._formula(term), [0]), INT64, dtype)
        y = y if power == 1 else self("Pow", y, self.constant(power, dtype))
        return y if factor == 1 else self("Mul", y, self.constant(factor, dtype))

    def integers(self, values: Sequence[Any]) -> str:
        """Return a vector."""
        if Varying not in map(type, values):
            return self.constant(values, INT64)
        parts = [
            self._formula(formulas.whole_number(x, self._candidates()) if type(x) is Varying else x)
            for x in values
        ]
        return parts[0] if len(parts) == 1 else self("Concat", *parts, axis=0)

    def count(self, start: Any, stop: Any) -> str:
        """Return the integers from `start` up to `stop`."""
        return self("Range", self.number(start), self.number(stop), self.number(1))

    def filled(self, x: Filled) -> str:
        """Return a constant of a trace."""
        core = [each(lambda c, i=i: c.array.shape[i], x.cells) for i in range(len(x.shape))]
        if type(x.cells) is Cells:
            is_fixed = Varying not in map(type, x.shape)
            if is_fixed and np.prod(x.shape) <= _CELLS_TO_SPELL_OUT:
                return self.constant(x.array())
            y = self.constant(x.cells.array)
        elif (size := each(lambda c: c.array.size, x.cells)) == 1:
            y, core = self.number(each(lambda c: c.array.item(), x.cells), x.dtype), []
        else:
            y = self("Reshape", self.cast(self.count(0, size), INT64, x.dtype), core)
        return y if tuple(core) == x.shape else self("Expand", y, x.shape)

    def cast(self, x: str, old: np.dtype[Any], new: Any) -> str:
        """Return `x`, which has the dtype `old`, in a `new` one."""
        if old == new:
            return x
        # ONNX Runtime crashes on loading Transpose, Cast and MatMul in that order.
        for node in reversed(self.nodes):
            if node.operator == "Transpose" and x in node.outputs:
                return self("Transpose", self.cast(node.inputs[0], old, new), **node.attributes)
        return self("Cast", x, to=np.dtype(new))

    def _candidates(self) -> list[Varying]:
        own = [n for x in self.operands for n in getattr(x, "shape", ()) if type(n) is Varying]
        return [n for n in dict.fromkeys([*own, *self._sizes]) if n in self._sizes]

    def _formula(self, formula: formulas.Formula) -> str:
        """Return a vector of one integer."""
        if type(formula) not in (Varying, tuple):
            return self.constant([formula], INT64)
        if formula not in self._computed:
            if type(formula) is Varying:
                x, axis = self._sizes[formula]
                self._computed[formula] = self("Gather", self("Shape", x), [axis])
            else:
                operator, (a, b) = formula[0], map(self._formula, formula[1:])
                is_floor = operator == "Div"
                self._computed[formula] = self.floor(a, b) if is_floor else self(operator, a, b)
        return self._computed[formula]

    def floor(self, a: str, b: str) -> str:
        """Return ``a // b``, for integers. ONNX's Div rounds towards zero."""
        return self("Div", self("Sub", a, self("Mod", a, b)), b)
