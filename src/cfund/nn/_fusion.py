"""Grouping a run of layers into stages, each of which makes one pass over memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cfund.nn._filters import FilterLayer
from cfund.nn._layer import Fusion, Layer, SequenceLayer
from cfund.nn._layers.shapes import Flatten
from cfund.nn._module import Module
from cfund.nn._run import Run

_RELU = ("relu", 0.0)


class Stage(NamedTuple):
    """Some consecutive layers, and the one among them that can do the work of all."""

    layers: Sequence[Module]
    worker: Layer | None = None
    fusion: Fusion = {}  # noqa: RUF012
    ndim: int | None = None  # What its input must have, if a folded BatchNorm needs the batch axis.


def plan(layers: Sequence[Module], recording: bool) -> list[Stage]:
    """Return the stages for `layers`; `recording` rules out what has no gradient once fused."""
    # The layers that may fuse, with None for the others and past the end.
    plain = [layer if layer._plain and isinstance(layer, Layer) else None for layer in layers]
    plain += [None] * 3
    stages, start = [], 0
    while start < len(layers):
        worker, after = plain[start : start + 2]
        fusion: Fusion = {}
        end, ndim = start + 1, None
        if isinstance(worker, FilterLayer):
            fusion = _filter_fusion(worker, plain[end : end + 3], recording)
            end += len(fusion)
            ndim = worker._rank + 2 if "norm" in fusion else None
            if worker._rank and end < len(layers) and type(layers[end]) is not Flatten:
                fusion["channels_last"] = True
        elif worker is not None and worker._takes_relu and _is_relu(after):
            fusion, end = {"relu": True}, end + 1
        elif _is_relu(worker) and after is not None and after._commutes_with_relu:
            worker, fusion, end = after, {"relu": True}, end + 1
        stages.append(Stage(layers[start:end], worker, fusion, ndim))
        start = end
    return stages


def _is_relu(layer: Layer | None) -> bool:
    return layer is not None and layer._activation() == _RELU


def _filter_fusion(layer: FilterLayer, after: Sequence[Layer | None], recording: bool) -> Fusion:
    """Return the BatchNorm and the activation that `layer` can take over from those `after` it."""
    fusion: Fusion = {}
    norm = after[0]
    # Folded weights would give the gradients of neither layer's own parameters.
    if norm is not None and (not recording or (layer._frozen and norm._frozen)):
        fold = norm._scale_and_shift(layer._rank)
        if fold is not None and norm.dtype == layer.dtype and len(fold[0]) == layer._outputs:
            fusion["norm"] = norm
    activation, following = after[len(fusion) : len(fusion) + 2]
    if activation is None or activation._activation() is None:
        return fusion
    # In training a ReLU before MaxPool is left to that, which needs no pass for its gradient.
    pooled = _is_relu(activation) and following is not None and following._commutes_with_relu
    if not recording or (activation._backward_from_output() and not pooled):
        fusion["activation"] = activation
    return fusion


def run_stages(run: Run | None, stages: Sequence[Stage], x: Any) -> Any:
    """Apply the stages in turn. A recurrent layer passes on `y` alone."""
    for layers, worker, fusion, ndim in stages:
        if worker is None or (ndim is not None and getattr(x, "ndim", None) != ndim):
            for layer in layers:
                x = layer(x)
                if isinstance(layer, SequenceLayer) and isinstance(x, tuple):
                    x = x[0]
            continue
        try:
            if run is None:
                x = worker._infer(worker._input(x), **fusion)
            else:
                x = worker._trace(run, x, fusion)
        except (TypeError, ValueError) as error:
            error.add_note(f"The layer is {worker!r}.")  # No frame of the traceback tells.
            raise
    return x
