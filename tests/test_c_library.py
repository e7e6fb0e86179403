"""Compiles and runs the programs in tests/c.

CFUND_TEST_CC replaces the compiler and its optimisation flags, and CFUND_TEST_RUNNER names an
emulator, so that the same programs run under sanitizers and for other platforms.
"""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

TESTS = Path(__file__).parent / "c"
INCLUDE = Path(__file__).parents[1] / "include"
COMPILER = shlex.split(os.environ.get("CFUND_TEST_CC", "cc -O1"))
RUNNER = shlex.split(os.environ.get("CFUND_TEST_RUNNER", ""))
STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", f"-I{INCLUDE}"]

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
        return list(pool.map(build, [*INCLUDE.rglob("*.c"), TESTS / "check.c"]))


@pytest.mark.parametrize("source", sorted(TESTS.glob("test_*.c")), ids=lambda path: path.stem)
def test_program(source, library, tmp_path):
    program = tmp_path / "test.exe"
    run(*COMPILER, *STRICT, source, *library, "-o", program, "-lm", "-pthread")
    output = run(*RUNNER, program, folder=tmp_path)
    print(output)
    assert "scalar passed" in output
