"""A table of a model's layers."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from cfund._core.trees import leaves
from cfund.nn._module import Module
from cfund.nn._run import Part
from cfund.nn._slots import slots
from cfund.nn._trace import trace
from cfund.nn._train.history import text_table


class Row(NamedTuple):
    """One use of a layer."""

    name: str
    kind: str
    shape: tuple[int, ...] | None  # Of its first output; None if it was not called.
    parameters: int  # Those that no earlier row has counted.


class Summary(NamedTuple):
    """What `summary` finds. It prints as a table."""

    rows: list[Row]
    parameters: int
    trainable: int
    nbytes: int  # Of the parameters and buffers.

    def __repr__(self) -> str:
        cells = [["layer", "type", "output", "parameters"]]
        for name, kind, shape, count in self.rows:
            cells.append([name, kind, "-" if shape is None else str(shape), f"{count:,}"])
        totals = f"{self.parameters:,} parameters, {self.trainable:,} trainable"
        return f"{text_table(cells, left=3)}\n{totals}, {self.nbytes / 1e6:.3g} MB"


def summary(model: Module, *args: Any, **kwargs: Any) -> Summary:
    """List a model's layers, with their output shapes and parameter counts.

    Parameters
    ----------
    model : Module
    *args, **kwargs
        An example input, on which the model runs once. Without it there are no shapes.

    Returns
    -------
    Summary
        Its `rows` come in the order of the calls. A shared parameter counts once.

    Examples
    --------
    >>> from cfund import nn
    >>> model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.Flatten(), nn.Linear(288, 10))
    >>> nn.summary(model, np.zeros((32, 1, 8, 8)))
    layer  type     output         parameters
    0      Conv2d   (32, 8, 6, 6)          80
    1      Flatten  (32, 288)               0
    2      Linear   (32, 10)            2,890
    2,970 parameters, 2,970 trainable, 0.0119 MB
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a Module, got {type(model).__name__}")
    calls: list[tuple[Module | Part, tuple[int, ...] | None]] = []

    def observe(module: Module | Part, input_shape: object, output: Any) -> None:
        calls.append((module, getattr(next(iter(leaves(output)), None), "shape", None)))

    if args or kwargs:
        if len(args) == 1 and isinstance(args[0], tuple) and all(map(np.isscalar, args[0])):
            raise TypeError(f"summary takes an example input, such as np.zeros({args[0]})")
        trace(model, args, kwargs, observe=observe)
    names = {id(module): name for name, module in model.named_modules().items()}
    called = {id(module) for module, _ in calls}
    calls += [
        (module, None) for module in model.named_modules().values() if id(module) not in called
    ]

    arrays = slots(model).values()
    sizes = {id(slot.value): slot.value.size for slot in arrays}
    rows = []
    in_parts = {id(part.module._cfund) for part, _ in calls if isinstance(part, Part)}
    for step, shape in calls:
        held = (step.module if isinstance(step, Part) else step)._cfund
        taken = step.parameters if isinstance(step, Part) else held.arrays.keys() - held.buffers
        own = [held.arrays[name] for name in taken if name in held.arrays]
        count = sum(sizes.pop(id(array), 0) for array in own)
        if isinstance(step, Part):
            rows.append(Row(step.name, step.kind, shape, count))
        elif count or not (id(held) in in_parts or (not own and any(step.named_children()))):
            # Mere containers are left out.
            rows.append(Row(names.get(id(step), ""), type(step).__name__, shape, count))
    return Summary(
        rows,
        sum(row.parameters for row in rows),
        sum(slot.value.size for slot in arrays if slot.trainable),
        sum(slot.value.nbytes for slot in arrays),
    )
