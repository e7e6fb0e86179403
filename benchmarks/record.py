"""Measure all that the docs quote, keep it in ``results.json``, and have the pages rewritten.

Each run is a process of its own, since the libraries size their thread pools when imported.
"""

import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import cfund
from benchmarks import report

# The arguments of each run. It is also the run's name in the results.
RUNS = [
    "models",
    "models --unseen",
    "published",
    "published --unseen",
    "models --unseen --threads 1",
    "models --precision bfloat16",
    "conv",
    "rnn",
    "signal",
    "signal --unseen",
    "layers",
    "training",
    "bayes",
    "bayes_learning",
    "causal --rows numeric",  # The docs do not quote its test of memory.
    "scaling",
]
READ_DATA = {"training", "bayes", "bayes_learning"}
PEERS = {
    "PyTorch": "torch",
    "ONNX Runtime": "onnxruntime",
    "OpenVINO": "openvino",
    "ncnn": "ncnn",
    "JAX": "jax",
    "NumPy": "numpy",
    "SciPy": "scipy",
    "OpenCV": "opencv-python-headless",
    "scikit-learn": "scikit-learn",
    "pyAgrum": "pyagrum",
    "hmmlearn": "hmmlearn",
    "DoWhy": "dowhy",
}


def setup() -> dict[str, str]:
    """Name the CPU, and the version of each peer that is installed."""
    cpuinfo = Path("/proc/cpuinfo")
    model = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    found = {"CPU": f"{model[1] if model else platform.processor()} ({cfund.info()['isa']})"}
    for name, package in PEERS.items():
        for installed in metadata.distributions(name=package):
            found.setdefault(name, ".".join(installed.version.split(".")[:2]))
    return found


def written_by(*arguments: str | Path) -> str | None:
    """Run a module whose last option names a file. Return that file's text, or None if it fails."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "output")
        command = [sys.executable, "-m", *arguments, path]
        failed = subprocess.run(command, cwd=report.ROOT, check=False).returncode
        return None if failed else path.read_text(encoding="utf-8")


def outcome(run: str, data: Path | None) -> dict | str | None:
    """Return the rows of each table of a run. The model of scaling has no peers, and gives text."""
    if run == "scaling":
        return written_by("benchmarks.scaling", "--summary")
    folder = ["--data", data.resolve()] if data else []
    text = written_by("benchmarks", *run.split(), *folder, "--json")
    return text and json.loads(text, parse_float=lambda digits: float(f"{float(digits):.4g}"))


def save(results: dict) -> None:
    """Write a row to a line, so that a diff can be read."""
    text = json.dumps(results, indent=1, ensure_ascii=False)
    text = re.sub(r"\[\n[^]]*]", lambda row: " ".join(row[0].split()), text)
    report.RESULTS.write_text(text + "\n", encoding="utf-8")


def measure(wanted: list[str], data: Path | None) -> None:
    """Redo the `wanted` suites or runs, or all. A run that fails keeps its earlier rows."""
    if unknown := set(wanted) - {name for run in RUNS for name in (run, run.split()[0])}:
        raise SystemExit(f"no such suite or run: {', '.join(unknown)}")
    runs = [run for run in RUNS if not wanted or run in wanted or run.split()[0] in wanted]
    if not data and (needy := READ_DATA.intersection(runs)):
        raise SystemExit(f"--data is needed for {', '.join(sorted(needy))}; see docs/benchmarks.md")

    results, failed = json.loads(report.RESULTS.read_text(encoding="utf-8")), []
    for run in runs:
        print(f"\n## {run}", flush=True)
        start = time.perf_counter()
        if (found := outcome(run, data)) is None:
            failed.append(run)
            continue
        results["setup"] |= setup()
        results["texts" if isinstance(found, str) else "runs"][run] = found
        save(results)
        report.write()
        print(f"\n`{run}` took {time.perf_counter() - start:.0f} s.", flush=True)
    if failed:
        raise SystemExit(f"These failed, and keep their earlier figures: {'; '.join(failed)}")
