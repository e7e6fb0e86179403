"""The examples do what they say. Those for MPI, ResNet and C are tested beside their subjects."""

import re
import runpy
from pathlib import Path

import pytest


def run(example):
    return runpy.run_path(Path(__file__).parents[2] / "examples" / example, run_name="__main__")


def test_digits_reach_97_percent():
    assert run("digits.py")["accuracy"] >= 0.97


def test_the_crnn_reads_most_held_out_strings(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["crnn.py", "--strings", "2400", "--epochs", "1"])
    run("crnn.py")
    characters, strings = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert characters > 90
    assert strings > 70


def test_the_forecast_beats_every_naive_one():
    pytest.importorskip("statsmodels")
    errors = run("forecast.py")["errors"]
    assert min(errors, key=errors.get) == "LSTM"


def test_the_learned_network_predicts_votes_and_the_chain_finds_recessions():
    pytest.importorskip("statsmodels")
    results = run("bayes_learning.py")
    assert results["accuracy"] > 0.85
    assert {1974, 1982, 2008} <= set(results["years"])
    assert {1965, 1985, 1998}.isdisjoint(results["years"])


def test_most_positives_in_screening_are_false(capsys):
    run("screening.py")
    percent = re.search(r"malignant with probability ([\d.]+)%", capsys.readouterr().out)[1]
    assert 0.5 < float(percent) < 50


def test_only_the_model_on_causes_survives_the_shift(capsys):
    run("causal_shift.py")
    lines = capsys.readouterr().out.splitlines()
    causes, correlates = ([float(score) for score in line.split()[-2:]] for line in lines[1:3])
    assert abs(causes[0] - causes[1]) < 0.03
    assert correlates[1] < 0 < causes[0] < correlates[0]


def test_the_smoking_study_gives_a_table_and_a_figure(tmp_path, monkeypatch):
    pytest.importorskip("causaldata")
    monkeypatch.chdir(tmp_path)
    found = run("smoking_study.py")
    assert round(found["textbook"].estimate, 3) == 3.496
    assert found["weight"].estimate == pytest.approx(3.496, abs=0.3)
    assert (tmp_path / "smoking_study.csv").read_text().count("\n") == 1 + len(found["report"])
    assert (tmp_path / "smoking_study.png").stat().st_size > 50_000
