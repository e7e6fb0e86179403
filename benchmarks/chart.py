"""The README's chart: a bar for each whole model."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.harness import Row, mean_ratio, slowest_first

WIN, LOSS = "#2a6f97", "#c1121f"
TICKS = [0.25, 0.5, 1, 2, 4, 8, 16]


def draw_bars(ax: Axes, title: str, rows: Mapping[str, Row]) -> None:
    for place, (name, row) in enumerate(reversed(slowest_first(rows))):
        ax.barh(name, row.ratio - 1, left=1, color=WIN if row.ratio >= 1 else LOSS, height=0.7)
        label = f" {row.ratio:.{1 + (row.ratio < 1.05)}f}"
        ax.text(max(row.ratio, 1), place, label, va="center", fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xscale("log")
    ax.set_xticks(TICKS, [f"{tick}×" for tick in TICKS])
    ax.minorticks_off()
    ax.tick_params(labelsize=8, length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_title(f"{title}\nmean {mean_ratio(rows):.1f}×", fontsize=10, loc="left")


def draw(tables: Mapping[str, Mapping[str, Row]], path: Path) -> None:
    """Give each table that has rows a panel, all on one scale."""
    tables = {title: rows for title, rows in tables.items() if rows}
    ratios = [row.ratio for rows in tables.values() for row in rows.values()]
    height = max(map(len, tables.values()))
    figure = Figure(figsize=(11, 1.2 + 0.17 * height), layout="constrained")
    for ax, (title, rows) in zip(figure.subplots(1, len(tables)), tables.items(), strict=True):
        draw_bars(ax, title, rows)
        ax.set(xlim=(0.9 * min(1, *ratios), 1.3 * max(ratios)), ylim=(height - 0.4, -0.6))
    caption = "Speed of cfund over the fastest peer. Losses are red. † Nothing was tuned to it."
    figure.supxlabel(caption, fontsize=10)
    figure.savefig(path, dpi=100)
