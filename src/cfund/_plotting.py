"""What every ``plot`` method shares."""

from __future__ import annotations

from typing import TYPE_CHECKING

from cfund._optional import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: Axes | None, size: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure of `size` inches."""
    if ax is None:
        ax = require("matplotlib.pyplot", "plot").subplots(figsize=size, layout="constrained")[1]
    return ax


def literal(label: object) -> str:
    """Return a user's label as text that Matplotlib will not read as mathematics."""
    return str(label).replace("$", r"\$")
