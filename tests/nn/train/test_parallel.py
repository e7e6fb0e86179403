"""Real MPI ranks on this host. The checks themselves are in mpi_cases.py."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

MPIEXEC = shutil.which("mpiexec", path=sysconfig.get_path("scripts"))
pytestmark = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpich"
)


CASES = ("-m", "tests.nn.train.mpi_cases")


def launch(ranks, *arguments):
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *arguments]
    environment = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")}
    environment["MPIEXEC_TIMEOUT"] = "300"  # The launcher then ends a job that hangs.
    root = Path(__file__).parents[3]
    return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_train_as_one(ranks, tmp_path):
    result = launch(ranks, *CASES, "successes", tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("finished*"))) == ranks


@pytest.mark.parametrize("case", ["raises_in_fit", "raises_before_fit", "dies"])
def test_a_rank_that_fails_ends_the_job(case, tmp_path):
    runner = ("-m", "mpi4py") if case == "raises_before_fit" else ()
    result = launch(2, *runner, *CASES, case, tmp_path)
    assert result.returncode != 0
    assert "TIMED OUT" not in result.stdout + result.stderr
    assert case == "dies" or "the disk is on fire" in result.stderr


def test_a_handled_error_does_not_end_the_job():
    """An expected failure under pytest stays in sys.last_value, as an uncaught error does."""
    code = "import sys, mpi4py.MPI, cfund.nn; cfund.nn.fit; sys.last_value = ValueError()"
    assert launch(2, "-c", code).returncode == 0


def test_the_example():
    result = launch(2, "examples/train_mpi.py")
    assert result.returncode == 0, result.stderr
    assert float(result.stdout.split()[-1].rstrip("%")) >= 97
