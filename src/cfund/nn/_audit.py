"""Looking for parameters that a recorded call has used where the tape could not see it.

The tape sees a parameter from the moment that it is read from its attribute. What reaches the
call by another way would look like a constant, and go untrained without a word.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.tape import Tape, is_float
from cfund._core.tracer import Tracer
from cfund._core.trees import SCALARS, leaves, named_leaves
from cfund._native import Block
from cfund.nn._holder import Holder
from cfund.nn._run import Run
from cfund.nn._slots import Slot


def audit(run: Run, modules: list[tuple[str, Any]], slots: Mapping[str, Slot], given: Any) -> None:
    """Refuse a call that has lost gradients. `given` holds its keyword arguments."""
    tape = run.tape
    assert tape is not None
    named = {id(x) for x in leaves(given)}  # Arrays that are plainly meant as constants.
    kept = None
    for module, name, arrays in _held_arrays(modules):
        named.update(map(id, arrays))
        is_operand = not tape.constants.isdisjoint(map(id, arrays))
        is_read = is_operand or name in _names_in(module.__class__)
        if not is_read or any(tape.owns(_outermost_on(tape, x)) for x in arrays):
            continue  # The call has not looked at it, or has written it.
        place = f"{type(module).__name__}.{name}"
        if name[0] != "_" and name in vars(module) and any(map(is_float, arrays)):
            (path, _), *_ = named_leaves(place, vars(module)[name], np.ndarray)
            raise TypeError(
                f"{path} is an array in a tuple, list or dict, where it would be neither "
                "trained nor saved; give each parameter an attribute of its own, or mark "
                "constants by starting the name with an underscore"
            )
        held = module._cfund
        is_cached = name in held.remembered or (is_operand and name in held.caches)
        if is_cached or any(map(_is_output, arrays)):
            kept = place

    trained = {name: slot.value for name, slot in slots.items() if slot.trainable}
    for name, array in trained.items() if tape.constants else ():
        if id(array) in tape.constants and id(array) not in named:
            raise TypeError(
                f"the parameter {name} was reached through a closure, another thread or a "
                "variable that outlives the call, which keep its old value and lose its gradient; "
                "read it from its attribute inside forward, or keep a copy if it is a constant"
            )
    if kept:
        used = tape.used() | run.read
        # What has never been used cannot have gone into the array.
        sources = [name for name in trained if any(held.was_used for held, _ in slots[name].places)]
        if unused := [name for name in sources if run.parameters[id(trained[name])] not in used]:
            raise TypeError(
                f"{unused[0]} gets no gradient, and {kept} holds what was computed before this "
                "call, perhaps from it; compute that anew in each call, or freeze the layer"
            )


def _held_arrays(modules: list[tuple[str, Any]]) -> Iterator[tuple[Any, str, list[Any]]]:
    """Yield the floats in each attribute that is no parameter, or that a `forward` has made one."""
    for _, module in modules:
        held = module._cfund
        if not (module._is_single_op or held.is_frozen):
            made = {name: held.arrays[name] for name in held.remembered & held.arrays.keys()}
            for name, value in (vars(module) | made).items():
                if type(value) not in SCALARS and not isinstance(value, Holder):
                    arrays = [x for x in leaves(value) if is_float(x) or type(x) is Tracer]
                    if arrays:
                        yield module, name, arrays


def _outermost_on(tape: Tape, x: Any) -> Any:
    while type(x) is Tracer and not tape.owns(x):
        x = x.value if x.interpreter.is_lazy else x.interpreter.inner(x)
    return x


def _is_output(x: Array | Tracer) -> bool:
    """Tell whether a layer has computed `x` in an earlier call."""
    if type(x) is Tracer:
        return x.tag is not None
    base: Any = x
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, Block) and x.flags.writeable


@functools.lru_cache(maxsize=256)
def _names_in(kind: type) -> frozenset[str]:
    """Return the attributes that the code of `forward` names, and of the methods that it names."""
    names: set[str] = set()
    pending: list[Any] = [getattr(kind, "forward", None)]
    while pending:
        code = getattr(item := pending.pop(), "__code__", item)
        if isinstance(code, types.CodeType):
            members = [getattr(kind, name, None) for name in set(code.co_names) - names]
            pending += [*code.co_consts, *[getattr(m, "fget", m) for m in members]]
            names.update(code.co_names)
    return frozenset(names)
