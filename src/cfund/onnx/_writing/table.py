"""How each kind of operation is written in ONNX's operators. Importing a family adds its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from cfund._core.op import Op

OPSET = 17  # The first with LayerNormalization. Runtimes have taken it since 2022.
IR_VERSION = 8  # The one that came with it.

_Writer = TypeVar("_Writer", bound=Callable[..., Any])

# Each takes the builder, the operation, the shape and dtype of its output, and its operands.
# It returns the name of the output, or a list of names. Any size or option may be `Varying`.
WRITERS: dict[type[Op], Callable[..., Any]] = {}


def writes(kind: type[Op]) -> Callable[[_Writer], _Writer]:
    """Make the decorated function the writer of this kind of operation."""

    def register(writer: _Writer) -> _Writer:
        WRITERS[kind] = writer
        return writer

    return register
