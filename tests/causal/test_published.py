"""Figures from the literature, on the public data sets."""

import pandas as pd
import pytest

from cfund import causal

NSW = ["age", "education", "black", "hispanic", "married", "nodegree", "re74", "re75", "u74", "u75"]


@pytest.fixture
def read(shared):
    return lambda name: pd.read_csv(shared / "causal" / f"{name}.csv")


def test_nhefs(read):
    numeric = ["age", "smokeintensity", "smokeyrs", "wt71"]
    coded = ["education", "exercise", "active"]
    question = read("nhefs"), "qsmk", "wt82_71", ["sex", "race", *numeric, *coded]
    with pytest.raises(ValueError, match="'wt82_71' has 63 missing"):
        causal.effect(*question)
    options = {"categorical": coded, "squares": numeric, "method": "ipw", "terms": "linear"}
    assert round(causal.effect(*question, **options, missing="weight").estimate, 3) == 3.496
    assert causal.effect(*question, missing="drop").estimate == pytest.approx(3.44, abs=0.25)
    result = causal.effect(*question, **options, missing="drop")
    assert (sum(result.dropped.values()), sum(result.rows.values())) == (63, 1566)
    assert round(result.crude, 3) == 2.541
    assert round(result.estimate, 4) == 3.4405
    assert (round(result.stderr_known_weights, 4), round(result.stderr, 4)) == (0.5255, 0.4871)


def test_nsw_experiment(read):
    result = causal.effect(read("lalonde_nsw_dw"), "treat", "re78", [])
    assert (round(result.estimate, 2), round(result.stderr)) == (1794.34, 671)


def observational(read, controls):
    frame = pd.concat([read("lalonde_nsw_dw").query("treat == 1"), read(f"lalonde_{controls}")])
    return frame.assign(u74=frame.re74 == 0, u75=frame.re75 == 0), "treat", "re78"


def test_nsw_with_cps_controls(read):
    question = *observational(read, "cps_controls"), NSW
    options = {"method": "ipw", "target": "att", "terms": "linear"}
    result = causal.effect(*question, **options)
    assert (round(result.crude), round(result.estimate, 2)) == (-8498, 1377.12)
    assert round(causal.effect(*question, **options, clip=0.05).estimate) == -7042


@pytest.mark.parametrize("controls", ["cps_controls", "psid_controls"])
def test_nsw_has_an_effect_on_the_treated_but_no_average_one(read, controls):
    question = observational(read, controls)
    for method in ("aipw", "ipw", "regression"):
        for confounders in (NSW, NSW[:8]):
            options = {"method": method, "terms": "linear"}
            low, high = causal.effect(*question, confounders, target="att", **options).interval
            assert low < 1794 < high
            with pytest.raises(causal.PositivityError, match="target='att'"):
                causal.effect(*question, confounders, **options)


def test_nsw_with_default_terms(read):
    cps, psid = (observational(read, f"{name}_controls") for name in ("cps", "psid"))
    low, high = causal.effect(*cps, NSW[:8], target="att").interval
    assert low < 1794 < high
    with pytest.raises(causal.PositivityError, match="target='att'"):
        causal.effect(*cps, NSW[:8])
    for confounders in (NSW, NSW[:8]):
        with pytest.raises(causal.PositivityError, match="SD apart"):
            causal.effect(*psid, confounders, target="att")


def test_kidney_stones(read):
    table = read("kidney_stones")
    result = causal.adjust(table, "treatment", "success", ["stone_size"], weights="count")
    assert result.crude == pytest.approx({"open": 0.780, "percutaneous": 0.826}, abs=5e-4)
    assert result.adjusted == pytest.approx({"open": 0.832546, "percutaneous": 0.778875}, abs=5e-7)
    assert result.reversal


def test_berkeley(read):
    table = read("ucb_admissions")
    result = causal.adjust(table, "Gender", "Admit", "Dept", weights="Freq", positive="Admitted")
    assert result.adjusted == pytest.approx({"Male": 0.387319, "Female": 0.429955}, abs=5e-7)
    assert result.reversed_pairs == [("Female", "Male")]
    both = causal.adjust(table, "Gender", "Admit", ["Dept"], weights="Freq")
    assert both.adjusted["Male"] == pytest.approx(
        {"Admitted": 0.387319, "Rejected": 0.612681}, 1e-5
    )
    assert both.reversal
