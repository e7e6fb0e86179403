"""Arrays nested in tuples, lists and dicts, such as ``(y, (h, c))``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

SCALARS = frozenset({bool, int, float, str, type(None)})


def leaves(tree: Any) -> list[Any]:
    """Return what `tree` holds, in order."""
    if not isinstance(tree, (tuple, list, dict)):
        return [tree]
    items = tree.values() if isinstance(tree, dict) else tree
    return [leaf for item in items for leaf in leaves(item)]


def named_leaves(name: str, tree: Any, kind: type) -> Iterator[tuple[str, Any]]:
    """Yield each instance of `kind` in `tree`, with its path from `name`."""
    if isinstance(tree, kind):
        yield name, tree
    elif isinstance(tree, (list, tuple, dict)):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if type(item) not in SCALARS:  # Quick, as a vocabulary may hold many.
                yield from named_leaves(f"{name}.{key}", item, kind)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Return `tree` with `function` applied to each leaf, in order."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, (tuple, list)):
        rebuild = getattr(tree, "_make", type(tree))
        return rebuild([map_leaves(function, item) for item in tree])
    return function(tree)


def nested_as(tree: Any, items: Iterable[Any]) -> Any:
    """Return `items` in place of the leaves of `tree`."""
    unused = iter(items)
    if not isinstance(tree, (tuple, list, dict)):
        return next(unused)
    return map_leaves(lambda _: next(unused), tree)


def leaves_like(outline: Any, tree: Any, name: str) -> list[Any]:
    """Return the part of `tree` at each leaf of `outline`; None stands for a whole branch."""
    if tree is None:
        return [None] * len(leaves(outline))
    if isinstance(outline, dict):
        if not isinstance(tree, dict) or not tree.keys() <= outline.keys():
            raise ValueError(f"{name} must be a dict with keys among {list(outline)}")
        pairs = [(part, tree.get(key)) for key, part in outline.items()]
    elif isinstance(outline, (tuple, list)):
        if not isinstance(tree, (tuple, list)) or len(tree) != len(outline):
            raise ValueError(f"{name} must be a tuple of {len(outline)} gradients, or None")
        pairs = list(zip(outline, tree, strict=True))
    else:
        return [tree]
    return [leaf for part, item in pairs for leaf in leaves_like(part, item, name)]
