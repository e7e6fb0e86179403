"""The arrays of a model: finding them, tying them and replacing them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from cfund._cfund_core import empty, retain, seal
from cfund._checks import Array, as_array
from cfund.nn._trees import named_leaves

if TYPE_CHECKING:
    from cfund.nn._module import Module


@dataclass(slots=True)
class Slot:
    """One array of a model, with every place that holds it: several if it is shared or tied."""

    value: Array
    names: list[str]  # Its keys in the state dict. The first is its key in `grads`.
    places: list[tuple[Module, str]]
    trainable: bool  # A parameter that no holder has frozen.

    def replace(self, fresh: Array) -> None:
        """Seal a C-ordered array of the same shape and dtype, and put it in every place."""
        self.value = seal(fresh)
        for module, attribute in self.places:
            module._arrays[attribute] = self.value
            module._forget()


def walk(model: Module) -> list[tuple[str, Module]]:
    """Return (name, module) for `model` and all below it; a shared one comes once for each name."""
    found: list[tuple[str, Module]] = []
    _visit(model, "", (), found)
    return found


def _visit(
    module: Module, name: str, above: tuple[int, ...], found: list[tuple[str, Module]]
) -> None:
    found.append((name, module))
    if not module._plain:
        above = (*above, id(module))
        for key, child in module.named_children():
            if id(child) not in above:  # A reference back to an owner is no child.
                _visit(child, f"{name}.{key}" if name else key, above, found)


def slots(model: Module) -> dict[str, Slot]:
    """Return each distinct parameter and buffer of `model`, by its first name."""
    found: dict[object, Slot] = {}
    for prefix, module in walk(model):
        for attribute, array in module._arrays.items():
            is_buffer = attribute in module._buffers
            # Parameters are tied by being one array. Buffers change one by one, so never are.
            key = (id(module), attribute) if is_buffer else id(array)
            if key not in found:
                found[key] = Slot(array, [], [], not is_buffer)
            slot = found[key]
            slot.names.append(f"{prefix}.{attribute}" if prefix else attribute)
            slot.places.append((module, attribute))
            slot.trainable &= not module._frozen
    return {slot.names[0]: slot for slot in found.values()}


def loose_arrays(model: Module) -> dict[int, tuple[str, Array]]:
    """Return the arrays in public lists, tuples and dicts, named, by the identity of their base."""
    return {
        id(leaf if leaf.base is None else leaf.base): (path, leaf)
        for _, module in walk(model)
        if not (module._plain or module._frozen)
        for name, value in vars(module).items()
        if name[0] != "_"
        for path, leaf in named_leaves(f"{type(module).__name__}.{name}", value, np.ndarray)
    }


def converted(value: Any, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a new C-ordered copy of `value` in `dtype`; it must have `shape`."""
    array = as_array(value, name)
    if array.shape == (1,) and not shape:  # As np.ascontiguousarray leaves a scalar.
        array = array[0]
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    copy = empty(shape, dtype)
    try:
        with np.errstate(over="raise", invalid="ignore"):
            copy[...] = array
    except FloatingPointError:
        raise ValueError(f"{name} has values too large for {dtype}") from None
    if dtype.kind != "f" and not np.array_equal(copy, array):
        raise ValueError(f"{name} must hold whole numbers that fit {dtype}")
    return copy


def load(model: Module, mapping: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
    """Replace all the arrays that `mapping` names, or none; return missing and unknown keys."""
    if not hasattr(mapping, "keys"):
        raise TypeError(f"mapping must map names to arrays, got {type(mapping).__name__}")
    given = dict.fromkeys(mapping.keys())
    updates, missing, faults = [], [], []
    for first, slot in slots(model).items():
        names = [name for name in slot.names if given.pop(name, False) is None]
        copies = []
        for name in names:
            try:
                copies.append(converted(mapping[name], name, slot.value.shape, slot.value.dtype))
            except (TypeError, ValueError) as error:
                faults.append(str(error))
        if not names:
            missing.append(first)
        elif not all(np.array_equal(copies[0], other, equal_nan=True) for other in copies[1:]):
            faults.append(f"{' and '.join(names)} are one shared array, but their values differ")
        elif copies:
            updates.append((slot, copies[0]))
    unknown = list(given)
    for label, keys in (("missing", missing), ("unknown", unknown)):
        if keys and strict:
            faults.append(f"{label} keys: {', '.join(map(str, keys))}")
    if faults:
        raise ValueError(
            f"the state does not fit this {type(model).__name__}, which is unchanged:\n  "
            + "\n  ".join(faults)
        )
    for slot, copy in updates:
        slot.replace(copy)
    return missing, unknown


class Pickled:
    """Takes an array through pickle or deepcopy, after which it is sealed again and still tied."""

    _alive: ClassVar[weakref.WeakValueDictionary[int, Pickled]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.array = retain(np.asarray(array))

    @classmethod
    def of(cls, array: Array) -> Pickled:
        """Return the one wrapper of a sealed array, which pickle's memo will then recognise."""
        return cls._alive.setdefault(id(array), cls(array))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pickled, (self.array,)
