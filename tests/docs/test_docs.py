"""The code in the README, in docs/ and in docstrings runs, and the guide's prints what it says."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import cfund

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block of code, and the output that may stand below it.
BLOCK = re.compile(r"^```python\n(.*?)^```(?:\n```text\n(.*?)^```)?", re.DOTALL | re.MULTILINE)
MODULES = ["cfund", *(found.name for found in pkgutil.walk_packages(cfund.__path__, "cfund."))]
DOCTESTS = [
    test
    for name in MODULES
    for test in doctest.DocTestFinder().find(importlib.import_module(name))
    if test.examples
]


@pytest.fixture(autouse=True)
def leave_no_trace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    threads = cfund.get_num_threads()
    yield
    cfund.set_num_threads(threads)
    plt.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, capsys):
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        for package in re.findall(
            r"^(?:import|from) (torch|mpi4py|onnxruntime)", block[1], re.MULTILINE
        ):
            pytest.importorskip(package)
        lines_above = "\n" * text.count("\n", 0, block.start(1))  # for the traceback
        exec(compile(lines_above + block[1], page, "exec"), namespace)
        if page.parent.name == "guide":
            assert capsys.readouterr().out == (block[2] or "")


@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
