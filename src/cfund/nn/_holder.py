"""How a module holds its arrays and its children, in plain attributes."""

from __future__ import annotations

import operator
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.tape import is_float
from cfund._core.tracer import Tracer, Value, concrete, raw
from cfund._core.trees import SCALARS, leaves, named_leaves
from cfund._native import retain, seal
from cfund.nn._run import current_run

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# Held to change a module, and to work out what is kept of it, so that nothing stale can be kept.
CHANGING = threading.RLock()
if hasattr(os, "register_at_fork"):  # Or a thread that a child lacks could be holding it.
    os.register_at_fork(
        before=CHANGING.acquire, after_in_parent=CHANGING.release, after_in_child=CHANGING.release
    )

# A new object after each assignment of an array, in any model. Nothing else can tie two arrays.
LAST_ASSIGNMENT = [object()]


class Places:
    """Many arrays, by their holdings and names, that training renews together."""

    def __init__(self, places: Sequence[tuple[Holdings, str]]) -> None:
        self._holdings = list(dict.fromkeys(held for held, _ in places))
        self._tables = [held.arrays for held, _ in places]
        self._names = [name for _, name in places]

    def arrays(self) -> Iterator[Array]:
        """Yield the arrays as they are now."""
        return map(operator.getitem, self._tables, self._names)

    def renew(self, sealed: Iterable[Array]) -> None:
        """Store arrays of the same shapes and dtypes, which no other module holds."""
        with CHANGING:
            for table, name, array in zip(self._tables, self._names, sealed, strict=True):
                table[name] = array
            stamp = object()
            for held in self._holdings:
                held.bound, held.kernel, held.stamp = None, None, stamp
        _show_to_own_run(self._holdings)


def _show_to_own_run(changed: Iterable[Holdings]) -> None:
    """Let a call see what its own code has assigned."""
    if run := current_run():
        for held in changed:
            run.found.pop(held, None)


class Holdings:
    """All that cfund keeps in a module, under one name so that every other one is the user's."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}  # Parameters and buffers, sealed.
        self.buffers: set[str] = set()
        self.computed: dict[str, Callable[[Any], Value]] = {}  # From parameters, at each use.
        self.remembered: set[str] = set()  # Attributes whose floats a layer may have computed.
        self.caches: set[str] = set()  # Lists and dicts that were empty when they were assigned.
        self.was_used = False  # Whether it has been run, or one of its arrays has been read.
        self.is_frozen = False
        self.stamp = object()  # A new one after every change, for what others keep of it.
        self.structure_stamp = object()  # Likewise, but new values in an array keep it.
        self.plan: Any = None  # What follows from the options, until one changes.
        self.bound: Any = None  # What follows from the arrays too.
        self.kernel: Any = None  # The layer as a function of its input.
        self.fusions: dict[Any, Any] = {}  # Plans for runs of layers, which check themselves.

    def store(self, sealed: Iterable[tuple[str, Array]]) -> None:
        """Replace some arrays, by name, with others of the same shapes and dtypes."""
        with CHANGING:
            self.arrays.update(sealed)
            self.bound, self.kernel, self.stamp = None, None, object()
            LAST_ASSIGNMENT[0] = self.stamp
        _show_to_own_run([self])

    def forget(self) -> None:
        """Drop what was worked out from the attributes, after one has changed."""
        with CHANGING:
            self.plan, self.fusions, self.structure_stamp = None, {}, object()
            self.bound, self.kernel, self.stamp = None, None, object()
        _show_to_own_run([self])

    def __getstate__(self) -> dict[str, Any]:
        arrays = {name: _Pickled.of(array) for name, array in self.arrays.items()}
        names = "buffers", "caches", "computed", "remembered"
        copied = {name: getattr(self, name).copy() for name in names}
        return copied | {"arrays": arrays, "is_frozen": self.is_frozen, "was_used": self.was_used}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.arrays = {name: pickled.array for name, pickled in state["arrays"].items()}


class _Pickled:
    """Takes an array through pickle or deepcopy, after which it is sealed again and still tied."""

    _alive: ClassVar[weakref.WeakValueDictionary[int, _Pickled]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.array = retain(np.asarray(array))

    @classmethod
    def of(cls, array: Array) -> _Pickled:
        """Return the one wrapper of a sealed array, which pickle's memo will then recognise."""
        return cls._alive.setdefault(id(array), cls(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pickled, (self.array,)


class Holder:
    """The part of `Module` that sorts its attributes into parameters, buffers and children."""

    _is_single_op: ClassVar[bool] = False  # Whether it is a built-in layer of one operation.
    _is_built_in: ClassVar[bool] = False  # Whether it runs no code but cfund's own.
    _cfund: Holdings

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here and not in __init__, which subclasses need not call.
        self = super().__new__(cls)
        vars(self)["_cfund"] = Holdings()
        return self

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """Yield the modules directly inside this one, with their names in the state dict."""
        for name, value in vars(self).items():
            if type(value) not in SCALARS:
                yield from named_leaves(name, value, Holder)

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Add an array that is saved with the parameters but not trained."""
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"name must be text with no dot, got {name!r}")
        array = as_array(array, name)
        self._cfund.buffers.add(name)
        _keep(self, name, array)

    def __setattr__(self, name: str, value: Any) -> None:
        held = self._cfund
        if hasattr(getattr(type(self), name, None), "__set__"):  # A property decides for itself.
            super().__setattr__(name, value)
        elif name in held.computed:
            raise AttributeError(f"{name} is computed from other parameters; assign to those")
        elif name in held.arrays and value is not None:
            _replace(self, name, value)
        else:
            if isinstance(value, (list, dict)) and not value:
                held.caches.add(name)
            has_floats = type(value) not in SCALARS and any(map(is_float, leaves(value)))
            if has_floats and (_in_forward() or _has_run_a_layer(self)):
                held.remembered.add(name)
            if is_float(value) and name[0] != "_":
                _keep(self, name, as_array(value, name))
            else:
                held.arrays.pop(name, None)
                held.buffers.discard(name)
                super().__setattr__(name, value)
                held.forget()

    def __delattr__(self, name: str) -> None:
        held = self._cfund
        held.buffers.discard(name)
        if held.arrays.pop(name, None) is None:
            super().__delattr__(name)
        held.forget()

    def __getattr__(self, name: str) -> Any:
        held = vars(self)["_cfund"]
        if name in held.arrays:
            held.was_used = True
            return as_users_see(held, name)
        if name in held.computed:
            return held.computed[name](self)
        if name in ("train", "eval", "zero_grad"):
            raise AttributeError(
                f"{name}() is not needed: model(x) infers, and model.vjp(x) trains"
            )
        if name == "training":
            raise AttributeError(
                "a module has no training flag; write forward(self, x, training=False) to be told"
            )
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._cfund.arrays, *self._cfund.computed]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cfund": self._cfund.__getstate__()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        held = Holdings()
        held.__setstate__(state["_cfund"])
        vars(self).update(state, _cfund=held)


def as_users_see(held: Holdings, name: str) -> Value:
    """Return an array; a parameter as a tracer while it is being differentiated."""
    array, run = held.arrays[name], current_run()
    if run is None:
        return array
    if (held, name) in run.updates:
        return run.updated_value(held, name)
    array = run.arrays_of(held).get(name, array)
    run.read.add(run.parameters.get(id(array)))
    return run.variable(array)


def _keep(module: Holder, name: str, array: Array) -> None:
    """Keep a sealed, C-ordered array. Two parameters are tied by being one such array."""
    held, old = module._cfund, module._cfund.arrays.get(name)
    if old is None and any(name in vars(kind) for kind in type(module).__mro__):
        raise TypeError(
            f"the class {type(module).__name__} has an attribute {name}, which would hide the "
            "array of that name; set its default in __init__, or rename one of them"
        )
    # What is not trained takes a copy, or it would hold back the parameter that it came from.
    may_tie = array.flags.c_contiguous and not (held.is_frozen or name in held.buffers)
    held.store([(name, retain(array) if may_tie else seal(array.copy()))])
    vars(module).pop(name, None)
    if old is None or (old.shape, old.dtype) != (array.shape, array.dtype):
        held.forget()


def _replace(module: Holder, name: str, value: Any) -> None:
    held, run = module._cfund, current_run()
    if run is not None and name in held.buffers and run.takes_update(held, name, value):
        return
    if type(value) is Tracer and name not in held.buffers:
        try:
            value = concrete(value, "assignment")
        except TypeError:
            raise TypeError(
                f"{name} is a parameter, as is any array of floats in an attribute; "
                f"to keep a value from inside forward, call it _{name}"
            ) from None
    array = as_array(raw(value), name).astype(
        held.arrays[name].dtype, casting="same_kind", copy=False
    )
    if run is not None and name in held.buffers:
        run.updates[held, name] = seal(array.copy())
    elif run is not None and run.parameters.get(id(held.arrays[name])) in run.read - {None}:
        raise TypeError(
            f"{name} is a parameter, and replacing it inside forward would lose its gradient; "
            "compute with a changed copy, or assign it between steps"
        )
    else:
        _keep(module, name, array)


def _has_run_a_layer(module: Holder, above: tuple[Holder, ...] = ()) -> bool:
    """Tell whether a layer with arrays, inside `module`, has been planned for a call."""
    children = [child for _, child in module.named_children() if child not in above]
    return any(
        (child._cfund.plan and child._cfund.arrays) or _has_run_a_layer(child, (*above, module))
        for child in children
    )


def _in_forward() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "forward":
        frame = frame.f_back
    return frame is not None
