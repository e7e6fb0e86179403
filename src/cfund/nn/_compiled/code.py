"""What a function's bytecode names, and which code is trusted without a look at it."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from cfund._compile.graph import NotCompiled

# Their functions depend on their arguments alone,
_PURE_PACKAGES = (
    *("builtins", "cfund", "numpy", "math", "operator", "_operator", "itertools", "functools"),
    *("_functools", "collections", "typing", "abc", "contextlib", "dataclasses", "copy", "enum"),
    *("scipy.special", "scipy.signal", "scipy.ndimage", "scipy.linalg", "scipy.fft"),
)
# but for these, which draw, read or write, or can tell a tracer from an array.
IMPURE = {"random", "ndarray", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save"}
IMPURE |= {"savez", "savetxt", "print", "input", "open", "breakpoint", "eval", "exec", "globals"}
IMPURE |= {"id", "__import__", "get_num_threads", "seterr", "errstate"}

# These stand among the assigned names: for the items of any container or array, and for all names.
ITEMS, ANY_NAME = "[]", "*"
_WRITE_ITEMS = {"append", "extend", "insert", "remove", "pop", "popitem", "sort", "reverse"}
_WRITE_ITEMS |= {"clear", "update", "setdefault", "add", "discard", "fill", "put", "copyto", "at"}
_WRITE_ITEMS |= {"difference_update", "intersection_update", "symmetric_difference_update"}
_WRITE_ANY_NAME = {"setattr", "delattr", "__setattr__", "__dict__", "vars"}
_NEVER_FROM_A_TRACE = {"KeyError", "AttributeError", "StopIteration"}
_IS_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def is_python_class(x: Any) -> bool:
    """Tell whether `x` is a class whose attributes can change."""
    return isinstance(x, type) and bool(x.__flags__ & _IS_WRITTEN_IN_PYTHON)


def is_pure(x: Any) -> bool:
    """Tell whether a package, a class or a function belongs to those that are trusted."""
    if isinstance(x, types.ModuleType):
        return _is_trusted(x.__name__)
    home, owner = getattr(x, "__module__", None), getattr(x, "__self__", None)
    if not isinstance(owner, (type(None), types.ModuleType)):
        return isinstance(owner, type) and is_pure(owner)  # Or the method has its owner's state.
    if isinstance(x, types.FunctionType) and not _is_trusted(x.__globals__.get("__name__")):
        return False  # A decorator has copied the name of what it wraps.
    if is_python_class(x) and home == "builtins":
        return False  # `exec` has made it.
    return _is_trusted(home) and getattr(x, "__name__", "") not in IMPURE


def _is_trusted(package: object) -> bool:
    if not isinstance(package, str) or not IMPURE.isdisjoint(package.split(".")):
        return False
    return any(f"{package}.".startswith(f"{pure}.") for pure in _PURE_PACKAGES)


class Names(NamedTuple):
    """Those of some code, with the code inside it."""

    attributes: set[str]
    outer: set[str]  # Globals and built-ins.
    assigned: set[str]  # Attributes, and perhaps `ITEMS` and `ANY_NAME`.
    packages: list[types.ModuleType]  # Which it imports as it runs.


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Return what some code names, or refuse code that no trace can stand for."""
    names = Names(set(), set(), set(), [])
    for step, after in itertools.pairwise(_instructions(code)):
        kind, name = step.opname, step.argval
        if kind == "STORE_GLOBAL" or (kind == "STORE_DEREF" and name in code.co_freevars):
            raise NotCompiled(f"its code assigns to the outer variable {name}")
        # A trace raises errors that the data would not, and the other way round.
        if kind == "PUSH_EXC_INFO" and not _is_harmless_handler(after):
            raise NotCompiled("its code catches errors")
        if kind == "IMPORT_NAME":
            if not is_pure(package := sys.modules.get(name)):
                raise NotCompiled(f"its code imports {name} as it runs")
            names.packages.append(package)  # type: ignore[arg-type]
        elif step.opcode in dis.hasname:
            (names.outer if kind.endswith(("_GLOBAL", "_NAME")) else names.attributes).add(name)
        if kind in ("STORE_ATTR", "DELETE_ATTR"):
            names.assigned.add(name)
        elif _may_write_items(step):
            names.assigned.add(ITEMS)
    if any(type(x) is tuple and "out" in x for x in code.co_consts):  # A call's keywords.
        names.assigned.add(ITEMS)
    if not _WRITE_ANY_NAME.isdisjoint(names.outer | names.attributes):
        names.assigned.add(ANY_NAME)
    return names


def _may_write_items(step: dis.Instruction) -> bool:
    if step.opname == "BINARY_OP":
        return step.argrepr.endswith("=")  # As in ``+=``.
    if step.opcode in dis.hasname:
        return step.argval in _WRITE_ITEMS
    return step.opname in ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")


def _is_harmless_handler(first: dis.Instruction) -> bool:
    return first.opname == "WITH_EXCEPT_START" or first.argval in _NEVER_FROM_A_TRACE


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)
