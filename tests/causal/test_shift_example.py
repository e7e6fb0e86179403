import runpy
from pathlib import Path


def test_only_the_model_on_causes_survives_the_shift(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "causal_shift.py", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    causes, correlates = ([float(score) for score in line.split()[-2:]] for line in lines[1:3])
    assert abs(causes[0] - causes[1]) < 0.03
    assert correlates[1] < 0 < causes[0] < correlates[0]
