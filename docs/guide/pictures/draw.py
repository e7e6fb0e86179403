"""Draw the guide's pictures, from the variables that its chapters' code leaves behind.

Run ``python docs/guide/pictures/draw.py`` after changing a chapter. It needs the ``plot`` extra.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from PIL import Image

from cfund import nn

HERE = Path(__file__).parent
BLUE, ORANGE, GREY = "#1f6fb4", "#e07b00", "#8a8a8a"
STYLE = {
    "figure.figsize": (7, 3.2),
    "figure.constrained_layout.use": True,
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}

Pictures = Iterator[tuple[str, Figure]]


def _run(page: str) -> SimpleNamespace:
    text, variables = (HERE.parent / page).read_text(encoding="utf-8"), {}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, variables)
    return SimpleNamespace(**variables)


def _bayes(chapter: SimpleNamespace) -> Pictures:
    clinic, study = chapter.clinic, chapter.study
    ill = round(1000 * clinic.prevalence)
    found, false = round(ill * clinic.recall), round((1000 - ill) * clinic.false_alarm)
    groups = [
        (found, "ill, flagged", "o", ORANGE),
        (ill - found, "ill, missed", "x", ORANGE),
        (false, "well, flagged", "o", BLUE),
        (1000 - ill - false, "well, cleared", ".", "#bbbbbb"),
    ]
    figure, ax = plt.subplots()
    start = 0
    for count, label, marker, color in groups:
        column, row = np.divmod(np.arange(start, start + count), 20)
        ax.plot(column, -row, marker, color=color, mew=1.5, ms=6, label=f"{count} {label}")
        start += count
    ax.axis("off")
    figure.legend(loc="outside lower center", ncols=4, handletextpad=0, columnspacing=1)
    yield "people", figure

    figure, ax = plt.subplots()
    study.plot_precision(ax)
    for name, matrix in [("clinic", clinic), ("study", study)]:
        point = matrix.prevalence, matrix.precision
        ax.plot(*point, "o", color=ORANGE)
        ax.annotate(f"{name}: {point[1]:.0%}", point, (4, -20), textcoords="offset points")
    ax.legend(handles=ax.collections)
    ax.set(xlabel="Prevalence (log scale)", ylabel="Precision")
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    yield "precision", figure


def _confounding(chapter: SimpleNamespace) -> Pictures:
    yield "diagram", chapter.graph.plot().figure

    result = chapter.result
    groups = {
        "All patients,\nas counted": result.crude,
        "Mild cases": result.strata[False],
        "Severe cases": result.strata[True],
        "All patients,\nadjusted": result.adjusted,
    }
    figure, ax = plt.subplots()
    for taken, label, color in [(False, "No drug", GREY), (True, "Drug", BLUE)]:
        places = np.arange(len(groups)) + 0.36 * (taken - 0.5)
        rates = [group[taken] for group in groups.values()]
        ax.bar_label(ax.bar(places, rates, 0.34, color=color, label=label), fmt="{:.0%}")
    ax.set_xticks(range(len(groups)), groups)
    ax.set(ylabel="Recovered", ylim=(0, 1.05))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(ncols=2, loc="upper right")
    yield "adjusted", figure


def _convolution(chapter: SimpleNamespace) -> Pictures:
    figure, axes = plt.subplot_mosaic("abc;ttt;ooo", figsize=(7, 5.2))
    conv = chapter.model.conv
    for key, title, values, color in [
        ("a", "Kernel at the start", chapter.first_kernel, GREY),
        ("b", "Kernel after training", conv.weight, BLUE),
        ("c", "The true blip", chapter.blip, ORANGE),
    ]:
        axes[key].bar(range(values.size), values.ravel(), color=color)
        axes[key].set(title=title, xticks=[], ylim=(-3.3, 3.3))

    # The last trace that got a blip, which training did not see.
    trace, start = chapter.traces[chapter.row], chapter.start
    within = np.arange(start, start + len(chapter.blip))
    axes["t"].plot(trace[0], color=GREY)
    axes["t"].plot(within, trace[0, within], color=ORANGE, lw=2)
    axes["t"].set(title="A new trace, with its blip in orange", xlim=(0, trace.size))
    axes["o"].plot(conv(trace)[0], color=BLUE)
    axes["o"].axhline(0, color="black", ls="--", lw=1)
    axes["o"].set(title="The convolution's output", xlabel="Step", xlim=(0, trace.size))
    yield "kernel", figure


def _recurrence(chapter: SimpleNamespace) -> Pictures:
    figure, ax = plt.subplots()
    for label, layer in [
        ("GRU, gates near 1", chapter.gated()),
        ("GRU, default gates", nn.GRU(1, 16, batch_first=True, rng=0)),
        ("Plain RNN", chapter.plain()),
    ]:
        nn.gradient_flow(layer, chapter.traces[:100]).plot(ax, label)
    yield "flow", figure

    figure, ax = plt.subplots(figsize=(7, 2.8))
    whole, cut = chapter.gradient_by_step(None), chapter.gradient_by_step(20)
    ax.bar(range(len(whole)), whole, color="#c4c4c4", label="No truncation")
    ax.bar(range(len(cut)), cut, 0.45, color=BLUE, label="Windows of 20 steps")
    for step in range(20, len(cut), 20):
        ax.axvline(step - 0.5, color="black", ls="--", lw=1)
    arrow = {"arrowstyle": "->"}
    ax.annotate("the blip", (0, whole[0]), (5, 25), textcoords="offset points", arrowprops=arrow)
    ax.set(xlabel="Step", ylabel="Size of the gradient")
    ax.margins(x=0.01, y=0.2)
    figure.legend(loc="outside upper center", ncols=2)
    yield "truncation", figure


def _save(figure: Figure, path: Path) -> None:
    """Write a PNG with a palette, which is a third of the size."""
    figure.savefig(full := io.BytesIO(), dpi=130)
    palette = Image.open(full).convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
    palette.save(path, optimize=True)


if __name__ == "__main__":
    plt.rcParams.update(STYLE)
    for page, draw in {
        "1-bayes.md": _bayes,
        "2-confounding.md": _confounding,
        "3-convolution.md": _convolution,
        "4-recurrence.md": _recurrence,
    }.items():
        for name, figure in draw(_run(page)):
            _save(figure, HERE / f"{name}.png")
