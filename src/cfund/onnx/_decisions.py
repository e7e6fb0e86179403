"""What a model's own code decides by sizes, while `save` traces it.

Traces at other sizes cannot show a branch for a size that was not tried. So for some traces the
code gets sizes that stay marked through arithmetic, and that note each comparison.
"""

from __future__ import annotations

import builtins
import contextlib
import contextvars
import dis
import math
import operator
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from cfund._core.axes import Shape
from cfund._core.tracer import Tracer

_GETTERS = "shape", "size", "<lambda>", "__array_function__"  # Between `np.shape` and a recorder.
_LIBRARIES = {"cfund", "numpy", *sys.stdlib_module_names}
_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_CHOICES = np.minimum, np.maximum


class Decision(NamedTuple):
    """A comparison. It has one outcome at all sizes if its `margin` is the same at all."""

    where: str
    margin: Any


class Watch:
    """The decisions of one trace. That at the place `reversed` gets the other outcome."""

    def __init__(self, reversed: int | None = None) -> None:
        self.decisions: list[Decision] = []
        self.reversed = reversed

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        """Watch a block. Python's own `len` would strip the mark, so another stands in for it."""
        with _ONE_AT_A_TIME:
            token, builtins.len = _WATCH.set(self), _marked_len
            try:
                yield
            finally:
                builtins.len = _LEN
                _WATCH.reset(token)

    def was_check(self, error: Exception) -> bool:
        """Tell whether the reversed decision has led straight to the code's own `raise`."""
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        is_own = _instruction(frame) == "RAISE_VARARGS" and is_users(frame)
        return is_own and len(self.decisions) - 1 == self.reversed


_WATCH = contextvars.ContextVar[Watch | None]("watch", default=None)
_LEN, _ONE_AT_A_TIME = len, threading.RLock()


def is_users(frame: FrameType) -> bool:
    """Tell a model's own code from the library's, which treats no size apart but small ones."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def line_of(frame: FrameType) -> str:
    """Return the words that say where some code has got to."""
    return f" ({os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno})"


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _users_watch(frame: Any) -> Watch | None:
    """Return the watch, if the code at work is a model's own or is fetching a size for that."""
    if not (watch := _WATCH.get()):
        return None
    while frame.f_code.co_name in _GETTERS and not is_users(frame):
        frame = frame.f_back
    return watch if is_users(frame) else None


def _decided(frame: FrameType, margin: Any, outcome: Any = None) -> Any:
    """Note a decision if it is the model's own, and return the outcome that it is to have."""
    if not (watch := _users_watch(frame)):
        return outcome
    watch.decisions.append(Decision(line_of(frame), margin))
    return not outcome if len(watch.decisions) - 1 == watch.reversed else outcome


def note_node(function: Any, a: Any, b: Any) -> None:
    """Note a loaded graph's comparison of plain arrays, which is what its shapes are."""
    if (watch := _WATCH.get()) and Tracer not in (type(a), type(b)) and _compares(function):
        # Exporters test sizes for -1, which none is.
        margin = np.where(np.equal(b, -1), 0, np.subtract(a, b, dtype=float))
        watch.decisions.append(Decision("", margin.tobytes()))


def _compares(function: Any) -> bool:
    return function in _CHOICES or "dd->?" in function.types


def unmarked(x: Any) -> Any:
    """Return a number as Python's own, and anything else as it is."""
    return x.real if isinstance(x, (_Whole, _Real)) else x


def _marked(x: Any, frame: FrameType) -> Any:
    kind = _Whole if isinstance(x, (int, np.integer)) else _Real
    is_number = isinstance(x, (int, float, np.integer, np.floating))
    return kind(x) if is_number and _users_watch(frame) else x


def _let_go(x: Any, frame: FrameType) -> Any:
    """Strip a mark. Any test for equality in the same function may then be of this number."""
    steps = dis.get_instructions(frame.f_code) if _users_watch(frame) else ()
    if any(step.opname == "CONTAINS_OP" or step.argval in ("==", "!=") for step in steps):
        _decided(frame, unmarked(x))
    return unmarked(x)


class _Marked:
    """A number that follows from sizes."""

    def __bool__(self) -> bool:
        return bool(_compared(self, operator.ne, 0, sys._getframe(1)))

    def __hash__(self) -> int:
        _decided(sys._getframe(1), unmarked(self))
        return hash(unmarked(self))

    def __int__(self) -> int:
        return int(_let_go(self, sys._getframe(1)))

    def __float__(self) -> float:
        return float(_let_go(self, sys._getframe(1)))

    def __divmod__(self, other: Any) -> Any:
        return tuple(_marked(x, sys._getframe(1)) for x in divmod(unmarked(self), unmarked(other)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        y = getattr(ufunc, method)(*(plain := list(map(unmarked, inputs))), **options)
        if isinstance(y, np.generic) and len(plain) == 2 and _compares(ufunc):
            _decided(sys._getframe(1), float(plain[0]) - float(plain[1]))
        return y if isinstance(y, np.bool_) else _marked(y, sys._getframe(1))


def _compared(x: Any, function: Callable[[Any, Any], Any], other: Any, frame: FrameType) -> Any:
    a, b = unmarked(x), unmarked(other)
    if not isinstance(b, (int, float, np.number)):
        return function(a, b)
    is_bound = type(x) is _Size and not isinstance(other, _Marked) and b <= 1
    if "CALL" in _instruction(frame):  # As in max(1, n); np.arange looks for an empty range.
        is_idle = is_bound or (b == 0 and function in (operator.eq, operator.ne))
    else:  # As in n > 0.
        is_idle = is_bound and function(1, b) == function(2, b)
    return function(a, b) if is_idle else _decided(frame, a - b, function(a, b))


def _comparison(name: str) -> Callable[..., Any]:
    return lambda self, other: _compared(self, getattr(operator, name), other, sys._getframe(1))


def _arithmetic(function: Callable[..., Any], order: int = 1) -> Callable[..., Any]:
    return lambda *terms: _marked(function(*map(unmarked, terms[::order])), sys._getframe(1))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Marked, f"__{_name}__", _comparison(_name))
for _name in _OPERATORS.split():
    setattr(_Marked, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(_Marked, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), -1))
for _function in (operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc):
    setattr(_Marked, f"__{_function.__name__}__", _arithmetic(_function))


class _Whole(_Marked, int):
    pass


class _Real(_Marked, float):
    pass


class _Size(_Whole):
    """That of an axis or of an array, which is taken to be at least 1."""

    def __mul__(self, other: Any) -> Any:
        product = _marked(unmarked(self) * unmarked(other), sys._getframe(1))
        is_size = type(other) is _Size or (type(other) is int and other > 0)
        return _Size(product) if is_size and type(product) is _Whole else product

    __rmul__ = __mul__


def _marked_len(x: Any, /) -> int:
    is_watched = type(x) in (Tracer, np.ndarray) and _users_watch(sys._getframe(1))
    return _Size(_LEN(x)) if is_watched else _LEN(x)


def marked_shape(shape: Shape) -> Shape:
    """Return a tracer's shape, with marked sizes if it is for a model's code that is watched."""
    return tuple(map(_Size, shape)) if _users_watch(sys._getframe(1)) else shape
