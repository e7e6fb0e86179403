"""Changing how a layer's weights are learnt, under the names that PyTorch has for it."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import numpy as np

from cfund._checks import axis_index
from cfund._core.tracer import Value
from cfund.nn._module import Module

__all__ = ["remove_weight_norm", "weight_norm"]

_Module = TypeVar("_Module", bound=Module)


class _WeightNorm(NamedTuple):
    name: str
    axis: int | None

    def norm(self, v: Value) -> Value:
        others = tuple(axis for axis in range(v.ndim) if axis != self.axis)
        return np.linalg.vector_norm(v, axis=others, keepdims=self.axis is not None)

    def weight(self, module: Any) -> Value:
        v = getattr(module, f"{self.name}_v")
        return v * (getattr(module, f"{self.name}_g") / self.norm(v))


def weight_norm(module: _Module, name: str = "weight", dim: int | None = 0) -> _Module:
    """Learn a weight's length and its direction apart: ``weight = g * v / norm(v)``.

    Parameters
    ----------
    module : Module
        It is changed, and returned. Its outputs stay as they were.
    name : str
        The parameter. It gives way to two, whose names add ``_g`` and ``_v``.
    dim : int or None
        The axis that has a length for each of its cells. None gives the whole array one.

    Examples
    --------
    >>> from cfund import nn
    >>> list(weight_norm(nn.Linear(3, 2)).parameters())
    ['bias', 'weight_g', 'weight_v']
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a Module, got {type(module).__name__}")
    held = module._cfund
    if not isinstance(name, str) or name not in held.arrays.keys() - held.buffers:
        raise ValueError(f"name must be one of the module's own parameters, got {name!r}")
    weight = held.arrays[name]
    # As in PyTorch, -1 stands for None.
    rule = _WeightNorm(name, None if dim in (None, -1) else axis_index(dim, "dim", weight.ndim))
    lengths = np.asarray(rule.norm(weight))
    if not lengths.all():
        raise ValueError(f"{name} has a part that is all zeros, which has no direction")
    setattr(module, f"{name}_g", lengths)
    setattr(module, f"{name}_v", weight.copy())
    held.computed[name] = rule.weight
    delattr(module, name)
    return module


def remove_weight_norm(module: _Module, name: str = "weight") -> _Module:
    """Undo `weight_norm`, and leave the weight at its present value."""
    if not isinstance(module, Module) or name not in module._cfund.computed:
        raise ValueError(f"module has no weight norm on {name!r}")
    weight = getattr(module, name)
    del module._cfund.computed[name]
    delattr(module, f"{name}_g")
    delattr(module, f"{name}_v")
    setattr(module, name, weight)
    return module
