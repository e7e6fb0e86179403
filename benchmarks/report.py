"""Write the figures of ``results.json`` into the README and the benchmarks page, with the chart.

A page holds ``<!-- figures: NAME -->`` and ``<!-- end -->``, and what lies between is replaced by
the block of that name. ``python -m benchmarks.report`` does this without measuring anything.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks import chart
from benchmarks.harness import Row, mean_ratio, slowest_first

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results.json"
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md"]
CHART = ROOT / "docs" / "ratios.png"
MARKED = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
UNMEASURED = "Not measured yet."
# The library behind the first word of a contender's name, where the two differ.
LIBRARIES = {"torch": "PyTorch", "ort": "ONNX Runtime", "openvino": "OpenVINO"}

Rows = Mapping[str, Row]
Runs = Mapping[str, Mapping[str, Rows]]  # By run, and then by the title of the table.

INFERENCE, TRAINING = "Whole models, inference", "Whole models, a training step"
STREAM = "A WaveNet in a stream"
CALL, START = "Published files, a call", "Published files, loading and the first call"
# For each block that is a summary: each line's label, its run, and how its table's title starts.
SUMMARIES = {
    "settings": [
        ("One thread, inference", "models --unseen --threads 1", INFERENCE),
        ("One thread, training", "models --unseen --threads 1", TRAINING),
        ("bfloat16, inference", "models --precision bfloat16", INFERENCE),
        ("bfloat16, training", "models --precision bfloat16", TRAINING),
        (STREAM, "models", STREAM),
    ],
    "layers": [
        ("Convolution, inference", "conv", "Convolution, inference, each"),
        ("Convolution, training", "conv", "Convolution, training, each"),
        ("Recurrent, inference", "rnn", "Recurrent inference"),
        ("Recurrent, training", "rnn", "Recurrent training"),
        ("Other layers, inference", "layers", "Layers: inference"),
        ("Other layers, training", "layers", "Layers: training"),
        ("Optimizers and losses", "training", "Optimizers and losses"),
    ],
    "training": [
        ("An epoch of `fit`", "training", "MNIST"),
        ("Two MPI ranks, against one", "training", "A step on two MPI ranks"),
    ],
    "signals": [
        ("`convolve`", "signal", "Signals"),
        ("Unseen shapes", "signal --unseen", "Signals"),
    ],
    "inference from data": [
        ("`ConfusionMatrix.from_labels`", "bayes", "from_labels"),
        ("`predict_proba`", "bayes", "predict_proba, complete"),
        ("`predict_proba`, with gaps", "bayes", "predict_proba, a tenth"),
        ("`query`", "bayes", "One new query"),
        ("`Network.read`", "bayes", "Reading BIF"),
        ("`Network.learn`", "bayes_learning", "Network.learn"),
        ('`fit(missing="em")`', "bayes_learning", "EM"),
        ("`HiddenMarkov`", "bayes_learning", "HiddenMarkov"),
        ("`effect`, with the same model", "causal --rows numeric", "IPW"),
        ("`effect`, with default settings", "causal --rows numeric", "Default"),
    ],
}


def rows_of(runs: Runs, run: str, title: str) -> Rows:
    return next((rows for full, rows in runs.get(run, {}).items() if full.startswith(title)), {})


def with_unseen(runs: Runs, suite: str, title: str) -> Rows:
    """Return a suite's rows, and those that nothing was tuned to under names that end in †."""
    unseen = rows_of(runs, f"{suite} --unseen", title)
    return {**rows_of(runs, suite, title), **{f"{name} †": row for name, row in unseen.items()}}


def times(ratio: float) -> str:
    return f"{ratio:.0f}×" if ratio >= 10 else f"{ratio:.2f}×" if ratio >= 0.1 else f"{ratio:.2g}×"


def markdown(header: list[str], alignment: str, lines: Iterable[list[str]]) -> str:
    """Lay out a table. `alignment` has "l" or "r" for each column."""
    body = [f"| {' | '.join(cells)} |" for cells in lines]
    rule = "|" + "".join("--:|" if side == "r" else "---|" for side in alignment)
    return "\n".join([f"| {' | '.join(header)} |", rule, *body]) if body else UNMEASURED


def summary(tables: Mapping[str, Rows], worst: int) -> str:
    """Give each table a line: its mean, how many rows cfund loses, and the `worst` few rows."""
    lines = [
        [
            label,
            f"**{times(mean_ratio(rows))}**",
            f"{sum(row.ratio < 1 for row in rows.values())} of {len(rows)}",
            "; ".join(f"{name}: {times(row.ratio)}" for name, row in slowest_first(rows)[:worst]),
        ]
        for label, rows in tables.items()
        if rows
    ]
    return markdown(["Workload", "Mean", "Losses", "Worst"], "lrrl", lines)


def side_by_side(runs: Runs, suite: str, titles: Mapping[str, str]) -> str:
    """Give each model a line, with its time and ratio in two tables, and its peer in the first."""

    def cells(row: Row | None) -> list[str]:
        return [f"{float(f'{row.seconds * 1e3:.3g}'):g}", times(row.ratio)] if row else ["", ""]

    first, second = (with_unseen(runs, suite, title) for title in titles.values())
    lines = [
        [
            name,
            LIBRARIES.get(row.peer.split("-")[0], row.peer),
            *cells(row),
            *cells(second.get(name)),
        ]
        for name, row in first.items()
    ]
    for label, run in (("tuned", suite), ("unseen", f"{suite} --unseen")):
        if all(tables := [rows_of(runs, run, title) for title in titles.values()]):
            means = [cell for rows in tables for cell in ("", f"**{times(mean_ratio(rows))}**")]
            lines.append([f"**Mean, {label}**", "", *means])
    header = [cell for label in titles for cell in (f"{label}, ms", "Ratio")]
    return markdown(["Model", "Fastest peer", *header], "llrrrr", lines)


def headline(runs: Runs) -> dict[str, Rows]:
    return {
        "Running a model": with_unseen(runs, "models", INFERENCE),
        "Training a model": with_unseen(runs, "models", TRAINING),
        "Running a published ONNX file": with_unseen(runs, "published", CALL),
    }


def blocks(runs: Runs, texts: Mapping[str, str], setup: Mapping[str, str]) -> dict[str, str]:
    peers = ", ".join(f"{name} {version}" for name, version in setup.items() if name != "CPU")
    rounded = rows_of(runs, "models --precision bfloat16", INFERENCE)
    return {
        "setup": f"The CPU is {setup['CPU']}. The peers are {peers}.",
        "many cores": texts.get("scaling", UNMEASURED).strip(),
        "headline": summary(headline(runs) | {"Running a model in bfloat16": rounded}, worst=1),
        "models": side_by_side(runs, "models", {"Inference": INFERENCE, "Training": TRAINING}),
        "published": side_by_side(runs, "published", {"A call": CALL, "Start": START}),
    } | {
        name: summary({label: rows_of(runs, *source) for label, *source in lines}, worst=2)
        for name, lines in SUMMARIES.items()
    }


def load() -> tuple[Runs, dict[str, str], dict[str, str]]:
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    runs = {
        run: {title: {k: Row(*v) for k, v in rows.items()} for title, rows in tables.items()}
        for run, tables in results["runs"].items()
    }
    return runs, results["texts"], results["setup"]


def filled(text: str, figures: Mapping[str, str]) -> str:
    return MARKED.sub(lambda found: f"{found[1]}\n{figures[found[2]]}\n\n{found[3]}", text)


def write() -> None:
    runs, texts, setup = load()
    figures = blocks(runs, texts, setup)
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8"), figures), encoding="utf-8")
    chart.draw(headline(runs), CHART)


if __name__ == "__main__":
    write()
