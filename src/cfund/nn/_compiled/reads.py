"""All that a model's own code can read besides its arguments, so that no plan outlives it.

Python names what it reads. So the search starts at each `forward`, and follows its globals, its
closure and every attribute that it names. What it meets is one of three things: something that
never changes, something whose changes can be seen, or a reason to run the model eagerly.
"""

from __future__ import annotations

import builtins
import dis
import enum
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from cfund._compile.graph import NotCompiled
from cfund._core.tracer import Tracer
from cfund._core.trees import named_leaves
from cfund._native import is_sealed
from cfund.nn._holder import Holder, Holdings

_UNCHANGING = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType),
    *(np.generic, np.dtype, np.ufunc, enum.Enum, types.MemberDescriptorType),
    *(
        types.GetSetDescriptorType,
        type(dis.Positions.lineno),
    ),  # The latter is a named tuple's field.
)
# Their functions depend on their arguments alone,
_PURE_PACKAGES = (
    *("builtins", "cfund", "numpy", "math", "operator", "_operator", "itertools", "functools"),
    *("_functools", "collections", "typing", "abc", "contextlib", "dataclasses", "copy"),
    *("scipy.special", "scipy.signal", "scipy.ndimage", "scipy.linalg", "scipy.fft"),
)
# but for these, which draw, read or write, or can tell a tracer from an array.
_IMPURE = {"random", "ndarray", "load", "loadtxt", "genfromtxt", "fromfile", "memmap", "save"}
_IMPURE |= {"savez", "savetxt", "print", "input", "open", "breakpoint", "eval", "exec", "globals"}
_IMPURE |= {"id", "__import__", "get_num_threads", "seterr", "errstate"}
_READS_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller"}
_HOOKS = {"__call__", "__getitem__", "__iter__", "__len__", "__getattr__", "__bool__", "__array__"}
_HOOKS |= {"__enter__", "__exit__", "__contains__"}

_MOST_OBJECTS = 100_000


class Reads:
    """Lists what a model's code can read, but for what the modules keep track of themselves."""

    def __init__(self, model: Holder) -> None:
        self.holdings: list[Holdings] = []
        self.generators: set[int] = set()  # The identities of those that built-in layers own.
        self.obstacle = ""  # Why the model cannot be compiled, if it cannot.
        self.items: list[tuple[Any, Any, Any]] = []  # Each container, key and item,
        self.sizes: list[tuple[Any, int]] = []  # each container's length,
        self.tests: list[Callable[[], bool]] = []  # and whatever has neither.
        self.containers: list[Any] = []  # The lists and dicts that the code could write into.
        try:
            _Search(self).run(model)
        except NotCompiled as error:
            self.obstacle = str(error)


class _Search:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.names = {"forward", *_HOOKS}
        self.pending: list[Any] = []
        self.seen: dict[int, Any] = {}
        # Each with the names that have been followed in it, and whether it is the user's.
        self.namespaces: list[tuple[Mapping[str, Any], set[str], bool]] = []

    def run(self, model: Holder) -> None:
        self.pending.append(model)
        while self.pending:
            while self.pending:
                self._visit(self.pending.pop())
            takes_any = not self.names.isdisjoint(_READS_ANY_NAME)
            for namespace, done, is_users in self.namespaces:
                names = self.names & namespace.keys()
                if takes_any and is_users:
                    names |= {name for name in namespace if not name.startswith(("__", "_cfund"))}
                for name in names - done:
                    self._follow(namespace, name)
                done |= names

    def _follow(self, container: Any, key: Any) -> None:
        self.reads.items.append((container, key, container[key]))
        self.pending.append(container[key])

    def _visit(self, x: Any) -> None:
        if isinstance(x, _UNCHANGING) or id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if len(self.seen) + len(self.reads.items) > _MOST_OBJECTS:
            raise NotCompiled("its code can reach too many objects to watch")
        if isinstance(x, Holder):
            self._module(x)
        elif isinstance(x, (tuple, frozenset)):
            self.pending += [*x, type(x)]
        elif type(x) in (list, dict) or (isinstance(x, (list, dict)) and _is_pure(type(x))):
            self._container(x)
        elif type(x) is set:
            self.reads.tests.append(_same_members(x))
            self.pending += x
        elif isinstance(x, np.ndarray) and not x.dtype.hasobject:
            self.reads.tests += [] if is_sealed(x) else [_same_values(x)]
        elif isinstance(x, types.ModuleType):
            self._package(x)
        elif parts := _parts(x):
            self.pending += parts
        elif not (callable(x) and _is_pure(x)):
            self._users(x)

    def _module(self, module: Any) -> None:
        held, attributes = module._cfund, vars(module)
        self.reads.holdings.append(held)
        self.pending.append(type(module))
        is_users = not _is_pure(type(module))
        if is_users:
            self._attributes(attributes)
        else:
            self.namespaces.append((attributes, set(), False))
            self.reads.generators.add(id(attributes.get("rng")))
        for (
            name,
            value,
        ) in attributes.items():  # Children count, whether the code names them or not.
            if name == "forward" or any(named_leaves(name, value, Holder)):
                self.pending.append(value)

    def _attributes(self, attributes: dict[str, Any]) -> None:
        self.reads.sizes.append((attributes, len(attributes)))
        self.reads.containers.append(attributes)
        self.namespaces.append((attributes, set(), True))

    def _container(self, x: Any) -> None:
        self.reads.sizes.append((x, len(x)))
        self.reads.containers.append(x)
        for key in list(x) if isinstance(x, dict) else range(len(x)):
            self._follow(x, key)

    def _package(self, package: types.ModuleType) -> None:
        if not _is_pure(package):
            self.namespaces.append((vars(package), set(), False))
        else:  # Any impure name in the code may be one of its members.
            impure = {name: _Impure(package, name) for name in _IMPURE if hasattr(package, name)}
            self.namespaces.append((impure, set(), False))

    def _users(self, x: Any) -> None:
        """Look into a function, a class or an instance that is not known to be pure."""
        if isinstance(x, types.FunctionType):
            self._function(x)
        elif isinstance(x, type) and x.__flags__ & _IS_WRITTEN_IN_PYTHON:
            self.namespaces.append((vars(x), set(), True))
            self.pending += x.__bases__
            if not issubclass(x, Holder):  # The code may make an instance.
                self.pending += [vars(x).get(name) for name in ("__init__", "__post_init__")]
        elif isinstance(x, types.SimpleNamespace) or _is_plain_instance(x):
            self._attributes(getattr(x, "__dict__", {}))
            for name in set(_slots_of(type(x))) - {"__dict__"}:
                self._follow(_Attributes(x), name)
            self.pending += [] if isinstance(x, types.SimpleNamespace) else [type(x)]
        else:
            kind = "an array of another call" if type(x) is Tracer else _name_of(x)
            raise NotCompiled(f"its code uses {kind}, which may differ from call to call")

    def _function(self, function: types.FunctionType) -> None:
        attributes, global_names = _names_in(function.__code__)
        self.names |= attributes | (global_names & _READS_ANY_NAME)
        for name in global_names:
            if name in function.__globals__:
                self._follow(function.__globals__, name)
            elif name in _IMPURE:
                self.pending.append(_Impure(builtins, name))
        for cell in function.__closure__ or ():
            self._follow(_Attributes(cell), "cell_contents")
        self.pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]


_IS_WRITTEN_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE


class _Impure:
    __slots__ = ("name",)

    def __init__(self, package: types.ModuleType, name: str) -> None:
        self.name = f"{package.__name__}.{name}".removeprefix("builtins.")


class _Attributes:
    """An object with no dict, as a container."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):  # It has no value yet.
            return None


def _name_of(x: Any) -> str:
    if type(x) is _Impure:
        return x.name
    name = getattr(x, "__qualname__", None)
    return f"a {type(x).__qualname__}" if name is None else str(name)


def _is_pure(x: Any) -> bool:
    """Tell whether a package, a class or a function belongs to those that are trusted."""
    is_package = isinstance(x, types.ModuleType)
    home = x.__name__ if is_package else getattr(x, "__module__", None)
    owner = getattr(x, "__self__", None)  # Of a method, which has its state.
    if not isinstance(home, str) or not (
        is_package or isinstance(owner, (type(None), types.ModuleType))
    ):
        return False
    names = {*home.split("."), "" if is_package else getattr(x, "__name__", "")}
    return names.isdisjoint(_IMPURE) and any(f"{home}.".startswith(f"{p}.") for p in _PURE_PACKAGES)


def _slots_of(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _is_plain_instance(x: Any) -> bool:
    """Tell whether all the state of `x` lies in its attributes, and none in C's own fields."""
    room = Holder.__basicsize__ + np.dtype(np.intp).itemsize * len(_slots_of(type(x)))
    is_python = all(kind.__flags__ & _IS_WRITTEN_IN_PYTHON for kind in type(x).__mro__[:-1])
    return is_python and type(x).__basicsize__ <= room and not _is_pure(type(x))


def _parts(x: Any) -> list[Any]:
    """Return what a wrapper of a function calls, and with what."""
    if isinstance(x, functools.partial):
        return [x.func, x.args, *x.keywords.values()]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    for kinds, name in (
        ((staticmethod, classmethod), "__func__"),
        (property, "fget"),
        (functools.cached_property, "func"),
        (type(_names_in), "__wrapped__"),  # As functools.cache wraps it.
    ):
        if isinstance(x, kinds):
            return [getattr(x, name)]
    return []


@functools.lru_cache(maxsize=1024)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the attributes and the globals that some code names, with the code inside it."""
    attributes, global_names = set[str](), set[str]()
    for step in _instructions(code):
        if step.opname == "IMPORT_NAME":
            raise NotCompiled(f"its code imports {step.argval} as it runs")
        is_outer = step.opname.endswith("_GLOBAL") or step.argval in code.co_freevars
        if is_outer and step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            raise NotCompiled(f"its code assigns to the outer variable {step.argval}")
        if step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "_NAME"))
            (global_names if is_global else attributes).add(step.argval)
    return frozenset(attributes), frozenset(global_names)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _instructions(inner)


def _same_members(members: set[Any]) -> Callable[[], bool]:
    before = set(members)
    return lambda: members == before


def _same_values(array: Any) -> Callable[[], bool]:
    before = array.shape, array.dtype, array.tobytes()
    return lambda: (array.shape, array.dtype, array.tobytes()) == before
