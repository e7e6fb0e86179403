"""Layers one after another, fused where that spares a pass over memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cfund._compile.fusion import Link, fuse
from cfund._core.op import Op
from cfund._core.tracer import operand
from cfund._ops.conv import Conv
from cfund.nn._holder import CHANGING, Holdings
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._layers.shapes import Flatten
from cfund.nn._module import Module, provided
from cfund.nn._run import Run, current_run, run_of, within

_PLANS_KEPT = 16

_Plan = TypeVar("_Plan")


class _Stage(NamedTuple):
    """Some consecutive layers, and the one operation that does the work of all, if any."""

    places: slice
    op: Op | None = None
    lead: int = 0  # The place of the layer whose operation has taken the others on.
    ndim: int | None = None  # What the input must have, or else the layers run one by one.


def _plan(layers: Sequence[Any], recording: bool) -> list[_Stage]:
    links = [
        Link(layer._bound().op, layer._bound().operands, layer.frozen or not recording)
        if layer._is_kernel and not isinstance(layer, Recurrent)
        else Link(None)
        for layer in layers
    ]
    stages, start = [], 0
    for op, _, _, count, ndim in fuse(links, recording):
        end = start + count
        lead = next(i for i in range(start, end) if type(links[i].op) is type(op))
        if type(op) is Conv and end < len(layers) and type(layers[end]) is not Flatten:
            op = op.replace(channels_last=True)
        stages.append(_Stage(slice(start, end), op, lead, ndim))
        start = end
    return stages


def _kept(owner: Holdings, key: object, basis: list[Any], make: Callable[[], _Plan]) -> _Plan:
    """Return what `make` gives, which `owner` keeps for as long as `basis` is the same."""
    known, plan = owner.fusions.get(key, (None, None))
    if known != basis:
        plan = make()
        if len(owner.fusions) >= _PLANS_KEPT:
            owner.fusions.clear()
        owner.fusions[key] = basis, plan
    return plan  # type: ignore[no-any-return]


def _stages(layers: Sequence[Any], recording: bool, owner: Holdings) -> list[_Stage]:
    # A layer has a new plan whenever an option changes, but not with new weights.
    ops = [
        (layer._cfund.plan or layer._planned()) if layer._is_kernel else type(layer)
        for layer in layers
    ]
    return _kept(owner, (recording, id(layers[-1])), ops, lambda: _plan(layers, recording))


def _operands(run: Run | None, layers: Sequence[Any], stage: _Stage) -> tuple[Any, ...]:
    operands: tuple[Any, ...] = layers[stage.lead]._operands(run)
    return operands if stage.ndim is None else operands + layers[stage.lead + 1]._operands(run)


def _run_stage(run: Run | None, layers: Sequence[Any], stage: _Stage, x: Any) -> Any:
    """Apply the layers of a stage. A recurrent layer passes on `y` alone."""
    places, op, lead, ndim = stage
    if op is not None and ndim in (None, getattr(x, "ndim", 0)):
        return layers[lead]._apply(run, op, operand(x), _operands(run, layers, stage))
    for layer in layers[places]:
        x = layer(x)
        if type(x) is tuple and isinstance(layer, Recurrent):
            x = x[0]
    return x


def _run(run: Run | None, layers: Sequence[Any], x: Any, owner: Holdings) -> Any:
    if run is None:
        return _infer(layers, x, owner)
    if run.observe:
        return _run_stage(run, layers, _Stage(slice(None)), x)
    for stage in _stages(layers, run.tape is not None or run.training, owner):
        x = _run_stage(run, layers, stage, x)
    return x


def _infer(layers: Sequence[Any], x: Any, owner: Holdings) -> Any:
    """Apply the stages with their weights bound, where no interpreter has anything to add."""

    def bind() -> list[tuple[_Stage, Any]]:
        stages = _stages(layers, False, owner)
        return [(s, s.op and s.op.bind(*_operands(None, layers, s))) for s in stages]

    stamps = [layer._cfund.stamp for layer in layers]
    for stage, kernel in _kept(owner, id(layers[-1]), stamps, bind):
        if kernel is None or type(x) is not np.ndarray or stage.ndim not in (None, x.ndim):
            x = _run_stage(None, layers, stage, x)
            continue
        try:
            x = kernel(x)
        except (TypeError, ValueError) as error:
            raise layers[stage.lead]._blamed(error) from error.__cause__
    return x


def chain(x: Any, *layers: Module) -> Any:
    """Apply `layers` in turn as `Sequential` does, with its fusing, inside a custom `forward`.

    Examples
    --------
    >>> import numpy as np
    >>> from cfund import nn
    >>> chain(np.ones((1, 3, 8, 8)), nn.Conv2d(3, 4, 3), nn.Flatten()).shape
    (1, 144)
    """
    for layer in layers:
        if not isinstance(layer, Module):
            raise TypeError(f"layers must be instances of nn.Module, got {layer!r}")
    run = run_of(x)
    if run is not current_run():
        return within(run, chain, x, *layers)
    return _run(run, layers, x, layers[0]._cfund) if layers else x


class Sequential(Module):
    """Apply modules one after another.

    Between them, images stay channels-last in memory. An activation is computed inside the
    convolution or `Linear` before it, and so is a BatchNorm at inference. A recurrent layer passes
    on `y` alone. Call it with ``lengths=`` for a padded batch of sequences.

    Parameters
    ----------
    *layers : Module
        Named "0", "1" and so on. One dict from names to modules will do too.
    **named : Module
        Further modules, under these names.

    Examples
    --------
    >>> from cfund import nn
    >>> model = nn.Sequential(flat=nn.Flatten(), head=nn.Linear(12, 2, rng=0))
    >>> list(model.state_dict())
    ['head.weight', 'head.bias']
    >>> model[-1] is model.head
    True
    """

    def __init__(self, /, *layers: Module | Mapping[str, Module], **named: Module) -> None:
        is_mapping = len(layers) == 1 and isinstance(layers[0], Mapping)
        pairs: Any = layers[0].items() if is_mapping else enumerate(layers)
        for name, layer in [*pairs, *named.items()]:
            self._add(str(name), layer)

    def _add(self, name: str, layer: Any) -> None:
        if not name or "." in name or hasattr(self, name):
            raise ValueError(f"a layer's name must be new and have no dot, got {name!r}")
        self[name] = layer

    def _flat(self) -> list[Module]:
        """Return the layers, with those of each nested `Sequential` in its place."""
        held = self._cfund
        found = held.plan
        if found is None:
            with CHANGING:
                found = held.plan = list(self), Sequential in map(type, self)
        layers, is_nested = found
        if not is_nested:
            return layers  # type: ignore[no-any-return]
        nested = [layer._flat() if type(layer) is Sequential else [layer] for layer in layers]
        return [layer for inner in nested for layer in inner]

    @provided
    def forward(self, x: Any) -> Any:
        """Return the output of the last layer."""
        run = current_run()
        layers = list(self) if run is not None and run.observe else self._flat()
        return _run(run, layers, x, self._cfund) if layers else x

    def append(self, layer: Module) -> Self:
        """Add a layer at the end."""
        numbers = (str(number) for number in itertools.count(len(self)))
        self._add(next(name for name in numbers if name not in vars(self)), layer)
        return self

    def _names(self) -> list[str]:
        return [name for name, layer in vars(self).items() if isinstance(layer, Module)]

    def __len__(self) -> int:
        return len(self._names())

    def __iter__(self) -> Iterator[Module]:
        return iter([vars(self)[name] for name in self._names()])

    def __getitem__(self, key: int | str | slice) -> Any:
        """Return a layer by position or name; a slice shares its layers and keeps their names."""
        layers = {name: vars(self)[name] for name in self._names()}
        if isinstance(key, slice):
            return Sequential(dict(list(layers.items())[key]))
        return layers[key if isinstance(key, str) else list(layers)[key]]

    def __delitem__(self, key: int | str) -> None:
        """Take a layer out. The others keep their names."""
        delattr(self, key if isinstance(key, str) else self._names()[key])

    def __setitem__(self, key: int | str, layer: Module) -> None:
        if not isinstance(layer, Module):
            raise TypeError(f"layer {key} must be an instance of nn.Module, got {layer!r}")
        setattr(self, key if isinstance(key, str) else self._names()[key], layer)
