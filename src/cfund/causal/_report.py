"""Numbers with their uncertainty, and how results print and plot them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from cfund._checks import real
from cfund._plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_LINES = 20  # Of a table in a repr or a plot.
_CHARACTER_INCHES = 0.08


class Estimate(float):
    """A float that carries its uncertainty.

    Attributes
    ----------
    stderr : float
    interval : (float, float)
        Both are NaN where the data cannot tell, as for a mean of one row.
    """

    stderr: float
    interval: tuple[float, float]

    def __new__(
        cls, value: float, stderr: float = math.nan, interval: tuple[float, float] = (math.nan,) * 2
    ) -> Self:
        self = super().__new__(cls, value)
        self.stderr, self.interval = float(stderr), (float(interval[0]), float(interval[1]))
        return self

    def __str__(self) -> str:
        return repr(float(self))

    def __repr__(self) -> str:
        return show(self, like=self)


def show(estimate: Estimate, like: Estimate) -> str:
    """Return `estimate` and its interval, to the decimals that the interval of `like` merits."""
    width = like.interval[1] - like.interval[0]
    style = f".{max(0, 2 - math.floor(math.log10(width)))}f" if 1e-6 < width < 1e12 else ".4g"
    low, high = estimate.interval
    interval = f" [{low:{style}}, {high:{style}}]" if high > low else ""
    return f"{estimate:{style}}{interval}"


def fraction(value: Any, name: str) -> float:
    """Return a number strictly between 0 and 1."""
    if not 0 < (number := real(value, name)) < 1:
        raise ValueError(f"{name} must be between 0 and 1, exclusive; got {value}")
    return number


def estimate_columns(estimates: Sequence[Estimate]) -> dict[str, list[Any]]:
    """Return the columns that every exported table ends with."""
    return {
        "estimate": [float(each) for each in estimates],
        "stderr": [each.stderr for each in estimates],
        "low": [each.interval[0] for each in estimates],
        "high": [each.interval[1] for each in estimates],
    }


def aligned(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return the lines of a table whose columns line up."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def subject(outcome: object, positive: Any) -> str:
    """Return what is measured: an outcome's mean, or the rate of its label `positive`."""
    return f"mean of {outcome}" if positive is None else f"rate of {outcome}={positive!r}"


def dropped_note(dropped: Mapping[Any, float], treatment: object) -> str:
    """Return the rows left out at each level of the treatment, as text."""
    return ", ".join(
        f"{count:,.10g} with {treatment}" + (" missing" if label is None else f"={label!r}")
        for label, count in dropped.items()
    )


def labelled_rows(ax: Axes | None, labels: Sequence[object], width: float, each: float) -> Axes:
    """Return axes with a row for each label, from the top.

    A new figure has `width` inches beside the labels, however long, and `each` inches a row.
    """
    texts = [literal(label) for label in labels]
    room = _CHARACTER_INCHES * max(map(len, texts), default=0)
    ax = axes(ax, (width + room, 1.4 + each * len(texts)))
    ax.set_yticks(range(len(texts)), texts)
    ax.set_ylim(max(len(texts), 1) - 0.4, -0.6)
    return ax


def draw_intervals(ax: Axes, estimates: Sequence[Estimate], places: Any, **style: Any) -> None:
    """Draw each estimate as a dot on its interval, at the heights `places`."""
    (dots,) = ax.plot([float(each) for each in estimates], places, "o", **style)
    lows, highs = zip(*(each.interval for each in estimates), strict=True)
    ax.hlines(places, lows, highs, color=dots.get_color())
