"""Options of an optimizer that hold for some of the parameters alone."""

from __future__ import annotations

import fnmatch
import glob
from collections.abc import Mapping
from typing import Any, TypeAlias

from cfund._checks import one_of, real
from cfund.nn._module import Module
from cfund.nn._slots import Slot, slots
from cfund.nn._train.engine import buffers

Groups: TypeAlias = Mapping[Any, Mapping[str, Any]]
GROUP_OPTIONS = ("lr", "lr_scale", "weight_decay")


def options_by_parameter(model: Module, groups: Groups) -> dict[str, dict[str, Any]]:
    """Return the options that `groups` sets for each parameter. A later group overrides."""
    if not isinstance(groups, Mapping) or not all(isinstance(g, Mapping) for g in groups.values()):
        raise TypeError(
            f'groups must be a dict such as {{"*.bias": {{"weight_decay": 0}}}}, got {groups!r}'
        )
    found: dict[str, dict[str, Any]] = {}
    untrained = buffers(model)
    parameters = {name: slot for name, slot in slots(model).items() if name not in untrained}
    for key, given in groups.items():
        options = {
            one_of(name, "an option in groups", GROUP_OPTIONS): (
                value if name == "lr" and callable(value) else real(value, name, 0)
            )
            for name, value in given.items()
        }
        for selector in key if isinstance(key, tuple) else (key,):
            patterns = _patterns(model, selector)
            chosen = [name for name, slot in parameters.items() if _matches(slot, patterns)]
            if not chosen:
                raise ValueError(
                    f"groups names {selector!r}, which matches no parameter; the model has "
                    f"{', '.join(list(parameters)[:8])}{', ...' * (len(parameters) > 8)}"
                )
            for name in chosen:
                found.setdefault(name, {}).update(options)
    return found


def _patterns(model: Module, selector: object) -> list[str]:
    """Return patterns for the names of the parameters that a key of `groups` stands for."""
    if isinstance(selector, str):  # "*.bias" takes the model's own bias too.
        return [selector, f"{selector}.*", selector.removeprefix("*.")]
    modules = model.named_modules().items()
    if isinstance(selector, Module):
        names = [name for name, module in modules if module is selector]
    elif isinstance(selector, type) and issubclass(selector, Module):
        names = [name for name, module in modules if isinstance(module, selector)]
    else:
        raise TypeError(
            f"each key of groups must be a name pattern, a module or its class, got {selector!r}"
        )
    return [f"{glob.escape(name)}.*" if name else "*" for name in names]


def _matches(slot: Slot, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in slot.names for pattern in patterns)
