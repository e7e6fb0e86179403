"""Draw the README's chart: ``python -m benchmarks.chart tuned.json unseen.json docs/ratios.png``.

The JSON files come from ``python -m benchmarks models --json FILE``, without and with ``--unseen``.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

WIN, LOSS = "#2a6f97", "#c1121f"


def draw(ax, title, ratios, height):
    rows = sorted(ratios, key=ratios.get)
    values = [ratios[row] for row in rows]
    colours = [WIN if value >= 1 else LOSS for value in values]
    ax.barh(rows, [value - 1 for value in values], left=1, color=colours, height=0.7)
    for place, value in enumerate(values):
        ax.text(max(value, 1), place, f" {value:.{1 + (value < 1)}f}", va="center", fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.8, 10), ylim=(len(rows) - height - 0.5, len(rows) - 0.4))
    ax.set_xticks([1, 2, 4, 8], ["1×", "2×", "4×", "8×"])
    ax.minorticks_off()
    ax.tick_params(labelsize=8, length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_title(f"{title}\nmean {statistics.geometric_mean(values):.1f}×", fontsize=10, loc="left")


def read(path):
    tables = json.loads(path.read_text())
    return {title: ratios for title, ratios in tables.items() if title.startswith("Whole models")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("tuned", "unseen", "image"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    runs = {"Models that were tuned to": read(options.tuned), "Unseen models": read(options.unseen)}
    figure = plt.figure(figsize=(9, 8.5), layout="constrained")
    heights = [max(map(len, tables.values())) for tables in runs.values()]
    parts = figure.subfigures(2, height_ratios=[height + 4 for height in heights])
    for part, height, (heading, tables) in zip(parts, heights, runs.items(), strict=True):
        part.suptitle(heading, weight="bold")
        for ax, (title, ratios) in zip(part.subplots(1, len(tables)), tables.items(), strict=True):
            draw(ax, title, ratios, height)
    figure.supxlabel("Speed of cfund over the fastest peer; losses are red", fontsize=10)
    figure.savefig(options.image, dpi=100)


if __name__ == "__main__":
    main()
