"""Runs the tests marked ``kernel`` again on each other instruction set that this CPU has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import cfund
from cfund._native import supported_isas


@pytest.mark.parametrize("isa", [isa for isa in supported_isas() if isa != cfund.info()["isa"]])
def test_kernels_on(isa):
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-m", "kernel", Path(__file__).parents[1]],
        env={**os.environ, "CFUND_ISA": isa},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr
