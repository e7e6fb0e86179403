"""Names that a package imports on first use, so that importing the package stays quick."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(
    namespace: dict[str, Any], modules: dict[str, list[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return ``__getattr__`` and ``__dir__`` for the package whose globals are `namespace`.

    `modules` gives the names that each of its modules supplies; one with none stands for itself.
    """
    package = namespace["__name__"]
    homes = {name: module for module, names in modules.items() for name in names or [module]}

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        namespace[name] = module if name == homes[name] else getattr(module, name)
        return namespace[name]

    return attribute, lambda: sorted({*namespace, *homes})
