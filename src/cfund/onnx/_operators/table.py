"""The table of ONNX's operators. An entry is a function, and its signature says all about it.

The inputs come in their order, and attributes by name, so that one function serves an operator
whose attribute later became an input. An attribute that the signature lacks is unsupported, as
is a value that its `Literal` or its range lacks. The annotations below give an input its role.
"""

import functools
import inspect
import math
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

import numpy as np

from cfund._core.tracer import Tracer, concrete

Weight: TypeAlias = Annotated[Any, "weight"]  # A constant here is a layer's parameter,
Term: TypeAlias = Annotated[Any, "term"]  # here it is one unless it is a lone number,
Statistic: TypeAlias = Annotated[Any, "statistic"]  # and here it is a buffer.
Number: TypeAlias = Annotated[Any, "number"]  # It arrives as a Python number,
Numbers: TypeAlias = Annotated[Any, "numbers"]  # this as a list of them,
Seen: TypeAlias = Annotated[Any, "seen"]  # and this as an array, with no gradient.
Form: TypeAlias = Annotated[Any, "form"]  # Only its shape and dtype count.
DType: TypeAlias = Annotated[Any, "dtype"]  # An attribute that arrives as NumPy's dtype.
Flag: TypeAlias = Literal[0, 1]
Count: TypeAlias = Annotated[int, "count"]
Counts: TypeAlias = Annotated[Sequence[int], "counts"]  # One for each axis of space,
Widths: TypeAlias = Annotated[Sequence[int], "widths"]  # and up to two.

OLDEST, NEWEST = 7, 29  # The opsets whose changes the table knows.

_LOOKS: dict[Any, Callable[[Any], Any]] = {
    Number: lambda array: array.item(),
    Numbers: lambda array: array.ravel().tolist(),
    Seen: lambda array: array,
}

_RANGES: dict[Any, Callable[[Any], bool]] = {
    Count: lambda n: n > 0,
    Counts: lambda each: len(each) <= 3 and min(each, default=1) > 0,
    Widths: lambda each: len(each) <= 6 and min(each, default=0) >= 0,
}

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Operator:
    """One entry. A function that has the argument ``outputs`` is told how many a node has."""

    def __init__(
        self, function: Callable[..., Any], most_outputs: float, passes_on: Any, lacks: Any
    ) -> None:
        self.function, self.most_outputs = function, most_outputs
        self._passes_on, self._lacks = passes_on, lacks

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        parameters = list(inspect.signature(self.function).parameters.values())
        if self._passes_on:
            shared = inspect.signature(self._passes_on).parameters.values()
            parameters[-1:] = [p for p in shared if p.kind is p.KEYWORD_ONLY]
        return inspect.Signature(parameters)

    @functools.cached_property
    def _roles(self) -> list[Any]:
        parameters = self._signature.parameters.values()
        return [p.annotation for p in parameters if p.kind < p.KEYWORD_ONLY] or [None]

    def role(self, place: int | str) -> Any:
        """Return the annotation of an input or of an attribute."""
        if isinstance(place, str):
            return getattr(self._signature.parameters.get(place), "annotation", None)
        return self._roles[min(place, len(self._roles) - 1)]

    def looks_at(self, place: int) -> bool:
        """Tell whether the values of an input decide what the operator does."""
        return self.role(place) in _LOOKS

    def faults(self, inputs: int, outputs: int, attributes: Mapping[str, Any]) -> Iterator[str]:
        """Yield what a node asks for and this entry lacks."""
        known = {name: x for name, x in attributes.items() if self.role(name) is not None}
        yield from (f"the attribute {name}" for name in attributes if name not in known)
        for name, value in known.items():
            if get_origin(role := self.role(name)) is Literal:
                values = value if isinstance(value, list) else [value]
                yield from (f"{name}={x!r}" for x in values if x not in get_args(role))
            elif role in _RANGES and not _RANGES[role](value):
                yield f"{name}={value}"
        if outputs > self.most_outputs:
            yield f"{outputs} outputs"
        try:
            self._signature.bind(*[None] * inputs, **self._with_count(known, outputs))
        except TypeError as error:
            yield f"these arguments ({error})"

    def clash(self, inputs: Iterable[Any], attributes: Mapping[str, Any]) -> str | None:
        """Name what is not supported together. Only the inputs that it looks at need be given."""
        if not self._lacks:
            return None
        arguments = self._signature.bind_partial(*self._given(inputs), **attributes)
        arguments.apply_defaults()
        return self._lacks(types.SimpleNamespace(**arguments.arguments)) or None

    def _given(self, inputs: Iterable[Any]) -> list[Any]:
        return [
            _LOOKS[self.role(i)](concrete(x, "a setting of an operator", needs_gradient=False))
            if x is not None and self.looks_at(i)
            else x
            for i, x in enumerate(inputs)
        ]

    def _with_count(self, attributes: Mapping[str, Any], outputs: int) -> Mapping[str, Any]:
        wants_count = "outputs" in self._signature.parameters
        return {**attributes, "outputs": outputs} if wants_count else attributes

    def __call__(
        self, inputs: Sequence[Any], outputs: int, attributes: Mapping[str, Any]
    ) -> list[Any]:
        if clash := self.clash(inputs, attributes):  # Data has decided it, or `load` would know.
            raise NotImplementedError(f"{clash} is not supported")
        y = self.function(*self._given(inputs), **self._with_count(attributes, outputs))
        return list(map(as_value, y if type(y) is tuple else [y]))


def is_exported(x: Any) -> bool:
    """Tell whether `save` is tracing `x`. A shortcut for some sizes would then fix an axis."""
    return type(x) is Tracer and x.interpreter.is_exporting


def as_value(x: Any) -> Any:
    """Return what a node takes: an array, a tracer or a list of them, and never a number."""
    return x if type(x) in (Tracer, list) else np.asarray(x)


OPERATORS: dict[str, dict[int, Operator]] = {}  # By name, and by the first opset that each serves.


def operator(
    *names: str, since: int = 1, outputs: float = 1, passes_on: Any = None, lacks: Any = None
) -> Callable[[_Function], _Function]:
    """Enter the decorated function, which gives an array or a tuple of up to `outputs`.

    One that takes ``**options`` has the keywords of the function that it `passes_on` to.
    `lacks` takes a namespace of the arguments, and names any that it cannot serve together.
    """

    def register(function: _Function) -> _Function:
        for name in names:
            OPERATORS.setdefault(name, {})[since] = Operator(function, outputs, passes_on, lacks)
        return function

    return register


ANY_NUMBER = math.inf  # Of outputs.


@functools.lru_cache(maxsize=1024)
def find(name: str, opset: int) -> Operator:
    """Return the entry for an operator, or raise KeyError."""
    versions = OPERATORS[name]
    return versions[max((since for since in versions if since <= opset), default=0)]
