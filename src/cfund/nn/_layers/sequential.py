"""Layers one after another: `Sequential` and `chain`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

from cfund.nn._holder import CHANGING
from cfund.nn._layers.stages import run_layers
from cfund.nn._module import Module, provided
from cfund.nn._run import current_run, run_of, within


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
    return run_layers(run, layers, x, layers[0]._cfund) if layers else x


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
        return run_layers(run, layers, x, self._cfund) if layers else x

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
