"""Packages that only some features need."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which of cfund's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs the package {error.name!r}, which cfund's [{extra}] extra installs",
            name=error.name,
        ) from error
