"""Runs the tests marked ``kernel`` again on each other instruction set that this CPU has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cfund
from cfund._native import supported_isas

# Collecting the other files would take about as long as running these.
FILES = [
    path
    for path in sorted(Path(__file__).parents[1].rglob("test_*.py"))
    if path != Path(__file__) and "mark.kernel" in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != cfund.info()["isa"]])
def test_kernels_on(isa):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-m", "kernel", *FILES],
        env={**os.environ, "CFUND_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
