"""Layers one after another, fused where that spares a pass over memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from cfund.nn._box import Box
from cfund.nn._filters import FilterLayer
from cfund.nn._layer import Fusion, Layer, SequenceLayer
from cfund.nn._module import Module
from cfund.nn._run import Run, current_run
from cfund.nn._shapes import Flatten

_RELU = ("relu", 0.0)


def chain(x: Any, *layers: Module) -> Any:
    """Apply `layers` in turn as `Sequential` does, with its fusing, inside a custom `forward`.

    Examples
    --------
    >>> import numpy as np
    >>> from cfund import nn
    >>> chain(np.ones((1, 3, 8, 8)), nn.Conv2d(3, 4, 3), nn.Flatten()).shape
    (1, 144)
    """
    run = current_run()
    fusing = run is None or run.observe is None
    # The layers that may fuse, with None for the others and past the end.
    plain = [layer if layer._plain and isinstance(layer, Layer) else None for layer in layers]
    plain += [None] * 3
    i, count = 0, len(layers)
    while i < count:
        layer = plain[i]
        if layer is None or not fusing:
            x = layers[i](x)
            if isinstance(layers[i], SequenceLayer) and isinstance(x, tuple):
                x = x[0]
            i += 1
            continue
        if not isinstance(x, Box) and (run is None or isinstance(layer, FilterLayer)):
            x = layer._input(x)
        fusion: Fusion = {}
        if isinstance(layer, FilterLayer):
            i += 1 + _fuse_into_filter(run, layer, x, plain[i + 1 : i + 4], fusion)
            if layer._options.stride and i < count and type(layers[i]) is not Flatten:
                fusion["channels_last"] = True
        elif _absorbs_relu(layer, plain[i + 1]):
            fusion["relu"], i = True, i + 2
        elif _commutes(layer, after := plain[i + 1]) and after is not None:
            fusion["relu"], i, layer = True, i + 2, after
        else:
            i += 1
        x = layer._infer(x, **fusion) if run is None else layer._trace(run, x, fusion)
    return x


def _absorbs_relu(layer: Layer, after: Layer | None) -> bool:
    return layer._takes_relu and after is not None and after._activation() == _RELU


def _commutes(layer: Layer, after: Layer | None) -> bool:
    return after is not None and after._commutes_with_relu and layer._activation() == _RELU


def _fuse_into_filter(
    run: Run | None, layer: FilterLayer, x: Any, after: Sequence[Layer | None], fusion: Fusion
) -> int:
    """Add to `fusion` the BatchNorm and activation that `layer` can take over, and count them."""
    recording = run is not None and run.recording
    used, rank = 0, len(layer._options.stride)
    norm = after[0]
    # Folded weights would give the gradients of neither layer's own parameters.
    if norm is not None and norm._arrays and (not recording or (layer._frozen and norm._frozen)):
        fold = norm._scale_and_shift(rank)
        fits = x.ndim == rank + 2 and norm.dtype == layer.dtype
        if fold is not None and fits and len(fold[0]) == layer._outputs:
            fusion["fold"], used = fold, 1
    activation = after[used]
    if activation is None or activation._activation() is None:
        return used
    has_node = isinstance(x, Box) and x.node is not None
    needs_gradient = recording and (not layer._frozen or has_node)
    # A ReLU before MaxPool is then left to that, which needs no pass for its gradient.
    if needs_gradient and (
        not activation._backward_from_output() or _commutes(activation, after[used + 1])
    ):
        return used
    fusion["activation"] = activation
    return used + 1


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

    def _layers(self) -> tuple[Module, ...]:
        """Return the layers, with those of nested `Sequential`s in their place."""
        flat: list[Module] = []
        for layer in vars(self).values():
            if type(layer) is Sequential:
                flat += layer._layers()
            elif isinstance(layer, Module):
                flat.append(layer)
        return tuple(flat)

    def forward(self, x: Any) -> Any:
        """Return the output of the last layer."""
        run = current_run()
        return chain(x, *(self if run is not None and run.observe else self._layers()))

    def append(self, layer: Module) -> Self:
        """Add a layer at the end."""
        self._add(str(len(self)), layer)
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

    def __setitem__(self, key: int | str, layer: Module) -> None:
        if not isinstance(layer, Module):
            raise TypeError(f"layer {key} must be an instance of nn.Module, got {layer!r}")
        setattr(self, key if isinstance(key, str) else self._names()[key], layer)
