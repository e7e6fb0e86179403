"""The arrays of a model: finding them, tying them and replacing them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from cfund._checks import Array, as_array
from cfund._native import empty, seal
from cfund.nn._holder import Holder, Holdings

# PyTorch loads weights without this counter, and older published ones lack it.
_OPTIONAL = "num_batches_tracked"


class Slot:
    """One array of a model, with every place that holds it: several if it is shared or tied."""

    __slots__ = ("names", "places", "trainable", "value")

    def __init__(self, value: Array, trainable: bool) -> None:
        self.value = value
        self.names: list[str] = []  # Its keys in the state dict. The first is its key in `grads`.
        self.places: list[tuple[Holdings, str]] = []
        self.trainable = trainable  # A parameter that no holder has frozen.

    def replace(self, fresh: Array) -> None:
        """Seal a C-ordered array of the same shape and dtype, and put it in every place."""
        self.value = seal(fresh)
        for held, attribute in self.places:
            held.store([(attribute, self.value)])


def walk(model: Holder) -> list[tuple[str, Any]]:
    """Return (name, module) for `model` and all below it; a shared one comes once for each name."""
    found: list[tuple[str, Holder]] = []
    _visit(model, "", (), found)
    return found


def _visit(
    module: Holder, name: str, above: tuple[int, ...], found: list[tuple[str, Holder]]
) -> None:
    found.append((name, module))
    if not module._is_single_op:
        above = (*above, id(module._cfund))
        for key, child in module.named_children():
            if id(child._cfund) not in above:  # A reference back to an owner is no child.
                _visit(child, f"{name}.{key}" if name else key, above, found)


def slots(model: Holder, modules: list[tuple[str, Any]] | None = None) -> dict[str, Slot]:
    """Return each distinct parameter and buffer of `model`, whose `walk` is `modules`, by name."""
    found: dict[object, Slot] = {}
    for prefix, module in modules or walk(model):
        held = module._cfund
        for attribute, array in held.arrays.items():
            is_buffer = attribute in held.buffers
            # Parameters are tied by being one array. Buffers change one by one, so never are.
            key = (id(module), attribute) if is_buffer else id(array)
            if key not in found:
                found[key] = Slot(array, not is_buffer)
            slot = found[key]
            slot.names.append(f"{prefix}.{attribute}" if prefix else attribute)
            slot.places.append((held, attribute))
            slot.trainable &= not held.is_frozen
    return {slot.names[0]: slot for slot in found.values()}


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


def load(model: Holder, mapping: Mapping[str, Any], strict: bool) -> tuple[list[str], list[str]]:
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
            missing += [first] * (first.rpartition(".")[2] != _OPTIONAL)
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
