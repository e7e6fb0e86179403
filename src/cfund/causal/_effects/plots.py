"""The plots by which a reader judges an effect's weights."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from cfund._checks import Array
from cfund._plotting import axes, literal
from cfund.causal._effects.balance import Balance
from cfund.causal._report import MOST_LINES, labelled_rows

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABEL_WIDTH = 36  # Characters; a region's rule can be twice that.
_IMBALANCE = 0.1  # The customary bound on a standardised difference.
_EDGE = 1e-6  # More extreme propensities are drawn here.
_BINS = 40


def draw_overlap(
    ax: Axes | None,
    propensity: Array,
    treated: Array,
    weights: Array,
    names: Sequence[str],
    label: str,
) -> Axes:
    """Draw mirrored histograms of log odds, which spread out the propensities near 0 and 1.

    Outlines give the shares after weighting. They show the few controls that matter, among many.
    """
    ax = axes(ax, (6.5, 3.6))
    logits = special.logit(propensity.clip(_EDGE, 1 - _EDGE))
    edges = np.linspace(min(logits.min(), -1), max(logits.max(), 1), _BINS + 1)
    bars = []
    for sign, rows in ((-1, ~treated), (1, treated)):
        plain, weighted = (
            np.histogram(logits[rows], edges, weights=w)[0] for w in (None, weights[rows])
        )
        bars.append(ax.stairs(sign * plain / plain.sum(), edges, fill=True))
        heights = np.pad(sign * weighted / weighted.sum(), 1)
        (outline,) = ax.step([*edges, edges[-1]], heights, color="0.2", linewidth=0.8)
    span = edges[-1] - edges[0]
    lower = np.array([1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1] + [0.03, 0.25] * bool(span < 9))
    lower = lower[lower > 0.005] if span < 9 else lower[:: 1 + (span > 18)]
    ticks = np.r_[lower, 0.5, 1 - lower]
    ticks = ticks[np.abs(special.logit(ticks) - edges.mean()) <= span / 2 + 1e-6]
    ax.set_xticks(special.logit(ticks), [f"{tick * 100:.6g}%" for tick in ticks])
    ax.axhline(0, color="white", linewidth=0.8)
    ax.yaxis.set_major_formatter(lambda value, _: f"{abs(value) * 100:g}%")
    ax.set(xlabel=literal(f"{label} (log-odds scale)"), ylabel="Share of the arm")
    ax.legend([*bars[::-1], outline], [*map(literal, reversed(names)), "after weighting"])
    return ax


def draw_balance(ax: Axes | None, balance: Mapping[str, Balance]) -> Axes:
    """Draw the least balanced terms, before and after weighting."""
    terms = sorted(balance, key=lambda term: -max(map(abs, balance[term])))[:MOST_LINES]
    ax = labelled_rows(ax, [textwrap.fill(term, _LABEL_WIDTH) for term in terms], 5, 0.25)
    ax.axvspan(-_IMBALANCE, _IMBALANCE, color="0.92")
    ax.axvline(0, color="0.7", linewidth=0.8)
    heights = range(len(terms))
    before, after = ([balance[term][i] for term in terms] for i in (0, 1))
    ax.plot(before, heights, "o", color="0.4", markerfacecolor="none", label="before weighting")
    ax.plot(after, heights, "o", label="after")
    ax.set_xlabel("Treated less control, in standard deviations")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    return ax
