"""All that a model's own code can read besides its arguments, so that no plan outlives it.

Python names what it reads. So the search starts at each `forward`, and follows its globals, its
closure and every attribute that it names. What it meets is one of three things: something that
never changes, something whose changes can be seen, or a reason to run the model eagerly.
"""

from __future__ import annotations

import enum
import functools
import itertools
import operator
import pathlib
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from cfund._compile.graph import NotCompiled
from cfund._core.tracer import Tracer
from cfund._core.trees import named_leaves
from cfund._native import is_sealed
from cfund.nn._compiled.code import IMPURE, Names, is_pure, is_python_class, names_in
from cfund.nn._holder import Holder, Holdings

_UNCHANGING = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice, types.EllipsisType),
    *(np.generic, np.dtype, np.ufunc, types.CodeType),
    *(types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
    type(vars(Names)["outer"]),  # A named tuple's field.
)
_USES_FILES = set(dir(pathlib.Path)) - set(dir(pathlib.PurePath)) - {"copy", "replace"}
_READS_ANY_NAME = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "methodcaller"}
_READS_ANY_NAME |= {"asdict", "astuple"}
_CONSTRUCTORS = {"__new__", "__init__", "__post_init__"}
# Python calls any other special method of an object without naming it.
_NO_HOOKS = {*_CONSTRUCTORS, "__repr__", "__str__", "__del__", "__annotate__", "__annotate_func__"}
_NO_HOOKS |= {"__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"}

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
        self.assigned: set[str] = set()  # The names that the code assigns to,
        self.tables: list[MutableMapping[str, Any]] = []  # the attributes that may have them,
        self.containers: list[Any] = []  # and the lists, dicts, sets
        self.arrays: list[Any] = []  # and arrays that it could write into.
        try:
            _Search(self).run(model)
        except NotCompiled as error:
            self.obstacle = str(error)


class _Fields(MutableMapping[str, Any]):
    """The attributes of a class, or those in an instance's slots, as if they lay in a dict."""

    def __init__(self, owner: Any, names: Collection[str]) -> None:
        self._owner, self._names = owner, names

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        if not hasattr(self._owner, name):
            raise KeyError(name)
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        delattr(self._owner, name)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._names if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Search:
    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.names = {"forward"}
        self.pending: list[Any] = []
        self.seen: dict[int, Any] = {}
        self.classes: set[type] = set()
        # Each with the names that have been followed in it, and whether it is the user's.
        self.namespaces: list[tuple[Mapping[str, Any], set[str], bool]] = []
        self.fields: list[tuple[Any, str, Any]] = []  # Attributes that lie in no dict.

    def run(self, model: Holder) -> None:
        self.pending.append(model)
        while self.pending:
            while self.pending:
                self._visit(self.pending.pop())
            takes_any = not self.names.isdisjoint(_READS_ANY_NAME)
            for namespace, done, is_untrusted in self.namespaces:
                names = self.names & namespace.keys()
                if takes_any and is_untrusted:
                    names |= {n for n in namespace if not n.startswith(("__", "_cfund", "_abc"))}
                for name in names - done:
                    self._follow(namespace, name)
                done |= names
        self.reads.tests += [_same_fields(self.fields)] if self.fields else []

    def _follow(self, container: Any, key: Any) -> None:
        self.reads.items.append((container, key, container[key]))
        self.pending.append(container[key])

    def _follow_field(self, owner: Any, name: str) -> None:
        try:
            value = getattr(owner, name, None)
        except ValueError:
            raise NotCompiled("its code uses a variable that has no value") from None
        self.fields.append((owner, name, value))
        self.pending.append(value)

    def _visit(self, x: Any) -> None:
        if isinstance(x, _UNCHANGING) or id(x) in self.seen:
            return
        self.seen[id(x)] = x
        if len(self.seen) + len(self.reads.items) > _MOST_OBJECTS:
            raise NotCompiled("its code can reach too many objects to watch")
        if isinstance(x, Holder):
            self._module(x)
        elif isinstance(x, (tuple, frozenset)):
            self.pending += x
            self._class(type(x))
        elif isinstance(x, (list, dict)):
            self._container(x)
        elif type(x) is set:
            self.reads.tests.append(_same_members(x))
            self.reads.containers.append(x)
            self.pending += x
        elif isinstance(x, np.ndarray) and not x.dtype.hasobject:
            if not is_sealed(x):
                self.reads.tests.append(_same_values(x))
                self.reads.arrays += [x] * x.flags.writeable
        elif isinstance(x, enum.Enum):
            self.pending.append(x.value)
            self._class(type(x))
        elif isinstance(x, pathlib.PurePath):
            self._trust_but_for("Path", _USES_FILES)
        elif isinstance(x, types.ModuleType):
            self._package(x)
        elif parts := _parts(x):
            self.pending += parts
        elif not (callable(x) and is_pure(x)):
            self._untrusted(x)

    def _module(self, module: Any) -> None:
        attributes = vars(module)
        self.reads.holdings.append(module._cfund)
        if is_pure(type(module)):
            self.namespaces.append((attributes, set(), False))
            self.reads.generators.add(id(attributes.get("rng")))
        else:
            self._instance(module)
        # Children count, whether the code names them or not.
        self.pending += [x for name, x in attributes.items() if any(named_leaves(name, x, Holder))]

    def _container(self, x: Any) -> None:
        self.reads.sizes.append((x, len(x)))
        self.reads.containers.append(x)
        for key in list(x) if isinstance(x, dict) else range(len(x)):
            self._follow(x, key)
        if not is_pure(type(x)):
            self._instance(x)

    def _package(self, package: types.ModuleType) -> None:
        if is_pure(package):
            self._trust_but_for(package.__name__, IMPURE.intersection(dir(package)))
        else:
            self._attributes(package)

    def _trust_but_for(self, owner: str, members: Iterable[str]) -> None:
        """Refuse code that names any of these members, whatever it takes them from."""
        self.namespaces.append(({n: _Impure(f"{owner}.{n}") for n in members}, set(), False))

    def _untrusted(self, x: Any) -> None:
        """Look into a function, a class or an instance that is not known to be pure."""
        if isinstance(x, types.FunctionType):
            self._function(x)
        elif is_python_class(x):
            self._class(x)
            if not issubclass(x, (Holder, enum.Enum)):  # The code may make an instance.
                self.pending += [vars(k).get(name) for k in x.__mro__ for name in _CONSTRUCTORS]
        elif isinstance(x, types.SimpleNamespace) or _is_plain_instance(x):
            self._instance(x)
        else:
            raise NotCompiled(f"its code uses {_name_of(x)}, which may differ from call to call")

    def _attributes(self, owner: Any) -> None:
        table = vars(owner)
        self.reads.sizes.append((table, len(table)))
        self.reads.tables.append(_Fields(owner, table) if isinstance(owner, type) else table)
        self.namespaces.append((table, set(), True))

    def _instance(self, x: Any) -> None:
        if type(x).__dictoffset__:
            self._attributes(x)
        slots = set(_slots_of(type(x))) - {"__dict__", "_cfund_compiled"}
        self.reads.tables += [_Fields(x, slots)] if slots else []
        for name in slots:
            self._follow_field(x, name)
        self._class(type(x))

    def _class(self, kind: type) -> None:
        for base in set(kind.__mro__) - self.classes:
            self.classes.add(base)
            if is_python_class(base) and not is_pure(base):
                self._attributes(base)
                for name, member in vars(base).items():
                    if name.startswith("__") and callable(member) and name not in _NO_HOOKS:
                        self._follow(vars(base), name)

    def _function(self, function: types.FunctionType) -> None:
        names = names_in(function.__code__)
        self.names |= names.attributes | (names.outer & _READS_ANY_NAME)
        self.reads.assigned |= names.assigned
        self.pending += names.packages
        for name in names.outer:
            if name in function.__globals__:
                self._follow(function.__globals__, name)
            elif name in IMPURE:
                self.pending.append(_Impure(name))
        for cell in function.__closure__ or ():
            self._follow_field(cell, "cell_contents")
        for name in ("__code__", "__defaults__", "__kwdefaults__"):  # Reloading replaces them.
            self._follow_field(function, name)
        self._attributes(function)


class _Impure:
    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


def _name_of(x: Any) -> str:
    if type(x) is _Impure:
        return x.name
    if type(x) is Tracer:
        return "an array of another call"
    name = getattr(x, "__qualname__", None)
    return f"a {type(x).__qualname__}" if name is None else str(name)


def _slots_of(kind: type) -> list[str]:
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _is_plain_instance(x: Any) -> bool:
    """Tell whether all the state of `x` lies in its attributes, and none in C's own fields."""
    room = Holder.__basicsize__ + np.dtype(np.intp).itemsize * len(_slots_of(type(x)))
    is_python = all(map(is_python_class, type(x).__mro__[:-1]))
    return is_python and type(x).__basicsize__ <= room and not is_pure(type(x))


def _parts(x: Any) -> list[Any]:
    """Return what a wrapper of a function calls, and with what."""
    if isinstance(x, functools.partial):
        return [x.func, x.args, *x.keywords.values()]
    if isinstance(x, types.MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, property):
        return [x.fget, x.fset]
    for kinds, name in (
        ((staticmethod, classmethod), "__func__"),
        (functools.cached_property, "func"),
        (type(names_in), "__wrapped__"),  # As functools.cache wraps it.
    ):
        if isinstance(x, kinds):
            return [getattr(x, name)]
    return []


def _same_fields(fields: list[tuple[Any, str, Any]]) -> Callable[[], bool]:
    owners, names, values = zip(*fields, strict=True)
    missing = itertools.repeat(None)

    def test() -> bool:
        try:
            return all(map(operator.is_, map(getattr, owners, names, missing), values))
        except ValueError:  # A variable has been deleted.
            return False

    return test


def _same_members(members: set[Any]) -> Callable[[], bool]:
    before = set(members)
    return lambda: members == before


def _same_values(array: Any) -> Callable[[], bool]:
    before = array.shape, array.dtype, array.tobytes()
    return lambda: (array.shape, array.dtype, array.tobytes()) == before
