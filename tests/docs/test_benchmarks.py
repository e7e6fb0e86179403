"""The figures in the docs are those that the benchmarks recorded."""

import json
import shutil

import pytest

from benchmarks import record, report


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_no_figure_was_edited_by_hand(page):
    text = page.read_text(encoding="utf-8")
    assert report.MARKED.search(text)
    assert report.filled(text, report.blocks(*report.load())) == text


def test_each_line_of_a_summary_finds_its_table():
    runs = report.load()[0]
    for lines in report.SUMMARIES.values():
        for label, run, title in lines:
            assert run in record.RUNS, label
            assert run not in runs or report.rows_of(runs, run, title), label


def test_a_suite_is_measured_again_and_a_failed_one_keeps_its_rows(tmp_path, monkeypatch):
    before = report.load()[0]
    page = tmp_path / "page.md"
    page.write_text("Above.\n<!-- figures: signals -->\nStale.\n<!-- end -->\nBelow.\n")
    monkeypatch.setattr(report, "RESULTS", shutil.copy(report.RESULTS, tmp_path / "results.json"))
    monkeypatch.setattr(report, "PAGES", [page])
    monkeypatch.setattr(report, "CHART", tmp_path / "chart.png")
    measured = {"signal": {"Signals": {"won": [1, "NumPy", 8], "lost": [2, "SciPy", 1]}}}
    measured["signal --unseen"] = {}
    monkeypatch.setattr(record, "outcome", lambda run, data: measured.get(run))

    with pytest.raises(SystemExit, match="earlier figures: rnn"):
        record.measure(["rnn", "signal"], None)

    lines = page.read_text(encoding="utf-8").splitlines()
    assert "| `convolve` | **2.00×** | 1 of 2 | lost: 0.50×; won: 8.00× |" in lines
    assert (lines[0], lines[-1]) == ("Above.", "Below.")
    assert "Stale." not in lines
    assert report.load()[0]["rnn"] == before["rnn"]
    assert json.loads(report.RESULTS.read_bytes())["runs"]["signal"] == measured["signal"]
    assert report.CHART.stat().st_size
