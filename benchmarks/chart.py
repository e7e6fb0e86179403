"""Draw the README's chart: ``python -m benchmarks.chart ratios.json docs/ratios.png``.

The JSON file comes from ``python -m benchmarks --json ratios.json``.
"""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt

WIN, LOSS = "#2a6f97", "#c1121f"


def draw(ax, title, ratios):
    rows = sorted(ratios, key=ratios.get)
    values = [ratios[row] for row in rows]
    colours = [WIN if value >= 1 else LOSS for value in values]
    bars = ax.barh(rows, [value - 1 for value in values], left=1, color=colours, height=0.7)
    ax.bar_label(bars, [f"{value:.1f}" for value in values], padding=2, fontsize=8)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlim=(0.7, 32), ylim=(len(rows) - 16.5, len(rows) - 0.4))
    ax.set_xticks([1, 2, 4, 8, 16], ["1×", "2×", "4×", "8×", "16×"])
    ax.minorticks_off()
    ax.tick_params(labelsize=8, length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    ax.set_title(f"{title}\nmean {statistics.geometric_mean(values):.1f}×", fontsize=10, loc="left")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratios", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    tables = {
        title.removesuffix(", each in its best layout"): ratios
        for title, ratios in json.loads(options.ratios.read_text()).items()
        if "C-ordered" not in title
    }
    size = (2.5 * len(tables), 4.2)
    figure, axes = plt.subplots(1, len(tables), figsize=size, layout="constrained", squeeze=False)
    for ax, (title, ratios) in zip(axes[0], tables.items(), strict=True):
        draw(ax, title, ratios)
    figure.supxlabel("Speed of cfund over the fastest peer on each workload", fontsize=10)
    figure.savefig(options.image, dpi=110)


if __name__ == "__main__":
    main()
