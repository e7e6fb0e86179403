"""Builds tests/c and the C example against the library that the installed package ships.

CFUND_TEST_CC replaces the compiler and its optimisation flags, and CFUND_TEST_RUNNER names an
emulator, so that the same programs run under sanitizers and for other platforms.
"""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cfund
from cfund import nn

TESTS = Path(__file__).parent
EXAMPLE = Path(__file__).parents[2] / "examples" / "conv_lstm.c"
INCLUDE = Path(cfund.get_include())
COMPILER = shlex.split(os.environ.get("CFUND_TEST_CC", "cc -O1 -DCFUND_QUICK_BUILD"))
RUNNER = shlex.split(os.environ.get("CFUND_TEST_RUNNER", ""))
# MSVC has no variable-length arrays.
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wvla", "-Werror", f"-I{INCLUDE}"]

pytestmark = pytest.mark.skipif(not shutil.which(COMPILER[0]), reason="no C compiler")


def run(*command, folder=None):
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")

    def build(source):
        target = folder / f"{source.parent.name}_{source.stem}.o"
        run(*COMPILER, *STRICT, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(build, INCLUDE.rglob("*.c")))


def build_and_run(inputs, folder):
    program = folder / "test.exe"
    run(*COMPILER, *STRICT, *inputs, "-o", program, "-lm", "-pthread")
    return run(*RUNNER, program, folder=folder)


@pytest.mark.parametrize("source", sorted(TESTS.glob("test_*.c")), ids=lambda path: path.stem)
def test_program(source, library, tmp_path):
    output = build_and_run([source, TESTS / "check.c", *library], tmp_path)
    print(output)
    assert "scalar passed" in output


@pytest.mark.parametrize("source", [EXAMPLE, TESTS / "conv_lstm_by_calls.c"], ids=lambda p: p.stem)
def test_the_example_agrees_with_python(source, library, tmp_path):
    def wave(frequency, *shape):
        return 0.5 * np.sin(frequency * np.arange(np.prod(shape))).reshape(shape)

    x = np.pad(wave(0.3, 2, 3, 50), [(0, 0), (0, 0), (4, 0)])
    features = np.maximum(cfund.conv(x, wave(0.5, 8, 3, 5)), 0)
    lstm = nn.LSTM(8, 4, bias=False, batch_first=True, dtype=np.float64)
    lstm.load_state_dict({"weight_ih_l0": wave(0.7, 16, 8), "weight_hh_l0": wave(1.1, 16, 4)})
    expected = lstm(features.transpose(0, 2, 1))[0][:, -1]

    output = build_and_run([source, *library], tmp_path)
    np.testing.assert_allclose(np.loadtxt(output.splitlines()[1:]), expected, atol=2e-5)
