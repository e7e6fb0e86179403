"""Time cfund beside its peers, in one run, through the public API.

Each suite is a module of this package with a function ``run(options) -> list[Table]``.
``python -m benchmarks all`` measures what the docs quote, and writes their figures; with suites
after ``all``, it measures only those again.
"""

import argparse
import contextlib
import importlib
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

DEFAULT_SUITES = ["conv", "rnn", "signal"]
SUITES = [
    *DEFAULT_SUITES,
    "training",
    "models",
    "published",
    "layers",
    "bayes",
    "bayes_learning",
    "causal",
]


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    """Keep one of this process's cores busy with a child, which ends with the block or with us."""
    importlib.import_module("benchmarks.harness").summary = statistics.fmean
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    with subprocess.Popen([sys.executable, "-c", spin]) as child:
        try:
            yield
        finally:
            child.kill()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"all, {', '.join(SUITES)}")
    parser.add_argument("--threads", type=int, default=2, help="for cfund and every peer")
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16"], default="float32", help="of whole models"
    )
    parser.add_argument("--rows", default="", help="only the rows that match this pattern")
    parser.add_argument("--unseen", action="store_true", help="shapes that nothing was tuned to")
    parser.add_argument("--busy", action="store_true", help="while another process takes a core")
    parser.add_argument("--data", type=Path, help="folder of public data, for suites that read it")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    if options.suites[:1] == ["all"]:
        importlib.import_module("benchmarks.record").measure(options.suites[1:], options.data)
        return
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")

    # Libraries size their pools when imported. XLA follows the CPU affinity alone.
    for variable in ("CFUND", "OMP", "MKL", "OPENBLAS"):
        os.environ[f"{variable}_NUM_THREADS"] = str(options.threads)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])

    tables = []
    with busy_core() if options.busy else contextlib.nullcontext():
        for suite in options.suites or DEFAULT_SUITES:
            tables += importlib.import_module(f"benchmarks.{suite}").run(options)
    if options.json:
        options.json.write_text(json.dumps({table.title: table.rows for table in tables}))


if __name__ == "__main__":
    main()
