"""What a file calls its inputs and its outputs."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from cfund.onnx._model import Model


def _paths(name: str, tree: Any, is_wanted: Callable[[Any], Any], top: bool) -> Iterator[str]:
    """Yield a name for each wanted leaf. The keys of a dict at the `top` stand by themselves."""
    if isinstance(tree, dict) or hasattr(tree, "_asdict"):
        for key, item in (tree if isinstance(tree, dict) else tree._asdict()).items():
            yield from _paths(str(key) if top else f"{name}_{key}", item, is_wanted, False)
    elif isinstance(tree, (tuple, list)):
        for i, item in enumerate(tree):
            yield from _paths(f"{name}_{i}", item, is_wanted, False)
    elif is_wanted(tree):
        yield name


def of_inputs(model: Any, args: Sequence[Any], is_array: Callable[[Any], bool]) -> list[str]:
    """Return names for the arrays among some arguments, after those of `forward`."""
    _, *parameters = inspect.signature(type(model).forward).parameters.values()
    stems = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    stems += [f"input_{i}" for i in range(len(stems), len(args))]
    if len(own := getattr(model, "input_names", ())) >= len(args):
        stems = list(own)
    pairs = zip(stems, args, strict=False)
    return [path for stem, tree in pairs for path in _paths(stem, tree, is_array, True)]


def of_outputs(model: Any, outline: Any) -> list[str]:
    """Return names for the arrays of an output."""
    usual, own = list(_paths("output", outline, bool, True)), getattr(model, "output_names", ())
    return list(own) if len(own) == len(usual) else usual


def of_free_axes(model: Any, count: int) -> dict[tuple[int, int], str]:
    """Return a name for each axis that was free in a loaded file, by its input and its place."""
    ports = model.inputs if isinstance(model, Model) else ()
    return {
        (i, axis): size
        if size.isidentifier()
        else f"{port.name}_axis_{axis}"
        if i or axis
        else "batch"
        for i, port in enumerate(ports if len(ports) == count else ())
        for axis, size in enumerate(port.shape or ())
        if isinstance(size, str)
    }


def chosen(given: Any, usual: list[str], taken: Collection[str], argument: str) -> list[str]:
    """Return the names that the caller has given, or else the `usual` ones, made distinct."""
    names: list[str] = []
    if given is None:
        for name in usual:
            while not name or name in taken or name in names:
                name += "_"
            names.append(name)
        return names
    names = [given] if isinstance(given, str) else list(given)
    if len(names) != len(usual) or not all(isinstance(name, str) and name for name in names):
        raise ValueError(f"{argument} must hold {len(usual)} names, for {usual}; got {given!r}")
    if clashes := {name for name in names if name in taken or names.count(name) > 1}:
        raise ValueError(
            f"{argument} must differ from each other and from the names of inputs and weights, "
            f"but {sorted(clashes)} do not"
        )
    return names
