"""The pictures behind the ``plot`` methods."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array
from cfund._optional import require
from cfund._plotting import axes, literal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PRIOR_COLOR, _COLOR = "0.7", "tab:blue"
_MOST_STEPS = 1000
_MOST_TICKS = 30
_MOST_WRITTEN_CLASSES = 15


def bars(
    belief: Mapping[Any, float],
    prior: Mapping[Any, float] | None,
    ax: Axes | None,
    intervals: Mapping[Any, tuple[float, float]] | None = None,
) -> Axes:
    """Draw a bar for each hypothesis, beside the prior's if there is one."""
    ax = axes(ax, (6, 3.5))
    places, width = np.arange(len(belief)), 0.8 if prior is None else 0.4
    centres = places + (0.8 - width) / 2
    if crowded := len(belief) > _MOST_TICKS:  # Bars thinner than a few pixels would shimmer.
        centres = places.astype(float)
    for name, shown, color in (("prior", prior, _PRIOR_COLOR), ("posterior", belief, _COLOR)):
        if shown is None:
            continue
        heights = list(shown.values())
        if crowded:
            ax.stairs(
                heights,
                np.arange(len(belief) + 1) - 0.5,
                fill=True,
                alpha=0.7,
                color=color,
                label=name,
            )
        else:
            ax.bar(centres - width * (name == "prior"), heights, width, color=color, label=name)
    if intervals:
        ax.vlines(centres, *np.transpose(list(intervals.values())), color="black")
    if prior is not None:
        ax.margins(y=0.15)
        ax.legend(ncols=2, loc="upper center", frameon=False)
    _label(ax.xaxis, list(belief))
    ax.set_ylabel("probability")
    return ax


def densities(belief: Any, prior: Any, ax: Axes | None) -> Axes:
    """Draw a SciPy distribution with its 95% interval shaded, over the prior if there is one."""
    ax = axes(ax, (6, 3.5))
    low, high = belief.interval(0.999)
    grid = np.linspace(low, high, 300)
    if prior is not None:
        # A vague prior is shown only near the posterior, which would otherwise be a spike.
        reach = 4 * (grid[-1] - grid[0])
        low, high = np.clip(prior.interval(0.99), grid[0] - reach, grid[-1] + reach)
        grid = np.union1d(grid, np.linspace(min(low, grid[0]), max(high, grid[-1]), 300))
        ax.plot(grid, prior.pdf(grid), color=_PRIOR_COLOR, label="prior")
    ax.plot(grid, belief.pdf(grid), color=_COLOR, label="prior" if prior is None else "posterior")
    low, high = belief.interval(0.95)
    inside = np.linspace(low, high, 200)
    ax.fill_between(inside, belief.pdf(inside), color=_COLOR, alpha=0.2, label="95% interval")
    # A density may be infinite at an edge, so the height comes from the middle of the mass.
    ax.set(ylabel="density", ylim=(0, 1.2 * belief.pdf(belief.ppf(np.linspace(0.1, 0.9))).max()))
    ax.legend()
    return ax


def matrix(counts: Array, labels: Sequence[Any], ax: Axes | None) -> Axes:
    """Draw counts, shaded by their share of each true class so that rare classes show."""
    side = min(3 + 0.4 * len(labels), 10)
    ax = axes(ax, (side + 1.2, side))
    totals = counts.sum(1, keepdims=True)
    shares = counts / np.where(totals > 0, totals, 1)
    image = ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    key = ax.inset_axes((1.04, 0, 0.05, 1))
    ax.figure.colorbar(image, key, label="share of the true class (row)")
    if len(labels) <= _MOST_WRITTEN_CLASSES:
        for (row, column), count in np.ndenumerate(counts):
            text = f"{count:,.0f}" if count >= 1000 else f"{count:.3g}"
            color = "white" if shares[row, column] > 0.55 else "black"
            ax.text(column, row, text, ha="center", va="center", color=color)
    _label(ax.xaxis, labels)
    _label(ax.yaxis, labels)
    ax.set(xlabel="predicted", ylabel="true")
    return ax


def precision_curve(
    ratio: float, band: tuple[float, float] | None, prevalence: float, ax: Axes | None
) -> Axes:
    """Draw the precision of a test whose positive likelihood ratio is `ratio`."""

    def precision(prior: Any, ratio: float) -> Any:
        with np.errstate(divide="ignore", invalid="ignore"):
            return prior / (prior + np.divide(1 - prior, ratio))

    ax = axes(ax, (6, 3.5))
    grid = np.geomspace(min(1e-4, prevalence / 10 or 1), 0.9999, 300)
    ax.plot(grid, precision(grid, ratio), color=_COLOR)
    if band:
        low, high = (precision(grid, end) for end in band)
        ax.fill_between(grid, low, high, color=_COLOR, alpha=0.2, label="95% interval")
    here = precision(prevalence, ratio)
    ax.plot(prevalence, here, "o", color="black", label=f"{here:.3g} at {prevalence:.3g}")
    ax.set(xscale="log", xlabel="prevalence", ylabel="precision", ylim=(0, 1.03))
    ax.legend()
    return ax


def states_through_time(shares: Array, path: Array, states: Sequence[Any], ax: Axes | None) -> Axes:
    """Draw `shares`, of shape (states, steps), as stacked bands under a strip for the `path`."""
    ax, steps = axes(ax, (8, 3.5)), len(path)
    # More steps than pixels are averaged, so that the picture stays small and true.
    edges = np.linspace(0, steps, min(steps, _MOST_STEPS) + 1).round().astype(np.intp)
    on_path = (path == np.arange(len(states))[:, None]).astype(np.float64)
    palette = require("matplotlib", "plot").colormaps["tab10" if len(states) <= 10 else "turbo"]
    colors = palette(np.linspace(0, 1, max(len(states), 10)))
    bands = []
    for values, bottom, height in ((shares, 0, 1), (on_path, 1.04, 0.08)):
        means = np.add.reduceat(values, edges[:-1], axis=1) / np.diff(edges)
        levels = bottom + height * np.vstack([np.zeros(len(edges) - 1), means.cumsum(0)])
        bands += [
            ax.stairs(top, edges - 0.5, baseline=base, fill=True, color=color, linewidth=0)
            for base, top, color in zip(levels, levels[1:], colors, strict=False)
        ]
    ax.set(xlabel="step", ylabel="probability", xlim=(-0.5, steps - 0.5), ylim=(0, 1.12))
    ax.set_yticks([0, 0.5, 1, 1.08], ["0", "0.5", "1", "best path"])
    ax.locator_params("x", integer=True)
    ax.legend(
        bands[: len(states)][::-1],
        list(map(_text, states))[::-1],
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        ncols=len(states) // 14 + 1,
        frameon=False,
    )
    return ax


def _text(label: Any) -> str:
    if isinstance(label, tuple):
        return ", ".join(map(_text, label))
    return f"{label:.4g}" if isinstance(label, float) else literal(label)


def _label(axis: Any, labels: Sequence[Any]) -> None:
    step = 1 if len(labels) <= _MOST_TICKS else len(labels) // 10
    texts = [_text(label) for label in labels[::step]]
    crowded = axis.axis_name == "x" and len(texts) * max(map(len, texts)) > 40
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(0, len(labels), step), texts, **style)
