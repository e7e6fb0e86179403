"""Running layers one after another, fused into stages where that spares a pass over memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from cfund._compile.fusion import Link, fuse
from cfund._core.op import Op
from cfund._core.tracer import operand
from cfund._ops.conv import Conv
from cfund.nn._holder import Holdings
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._layers.shapes import Flatten
from cfund.nn._run import Run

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
        if layer._is_single_op and not isinstance(layer, Recurrent)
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


def _cached(owner: Holdings, key: object, basis: list[Any], make: Callable[[], _Plan]) -> _Plan:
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
        (layer._cfund.plan or layer._planned()) if layer._is_single_op else type(layer)
        for layer in layers
    ]
    return _cached(owner, (recording, id(layers[-1])), ops, lambda: _plan(layers, recording))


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


def run_layers(run: Run | None, layers: Sequence[Any], x: Any, owner: Holdings) -> Any:
    """Apply `layers` in turn. `owner` keeps their stages for the next call."""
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
    for stage, kernel in _cached(owner, id(layers[-1]), stamps, bind):
        if kernel is None or type(x) is not np.ndarray or stage.ndim not in (None, x.ndim):
            x = _run_stage(None, layers, stage, x)
            continue
        try:
            x = kernel(x)
        except (TypeError, ValueError) as error:
            raise layers[stage.lead]._with_note(error) from error.__cause__
    return x
