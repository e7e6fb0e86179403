"""Codes that are too many for the rows are refused where they confound, and only there."""

import numpy as np
import pytest

from cfund import causal


def counties(seed, in_treatment=0.8, in_outcome=1.0, rows=600, count=150):
    """Draw a table with no effect, in which counties differ in the treatment and the outcome."""
    rng = np.random.default_rng(seed)
    county = rng.integers(count, size=rows)
    level = rng.normal(size=count)[county]
    t = rng.logistic(size=rows) < in_treatment * level
    return {"county": 1000 + county, "t": t, "y": in_outcome * level + rng.normal(size=rows)}


@pytest.mark.parametrize("options", [{}, {"method": "ipw"}, {"target": "att"}])
def test_codes_that_confound_are_refused(options):
    with pytest.raises(causal.PositivityError, match="'county' confounds value by value"):
        causal.effect(counties(0), "t", "y", ["county"], **options)


def test_extrapolating_reports_the_codes():
    result = causal.effect(counties(0), "t", "y", ["county"], extrapolate=True)
    assert "value by value" in result.overlap_failures[0]


@pytest.mark.parametrize("sizes", [(0, 0), (0.8, 0), (0, 1)])
def test_codes_that_do_not_confound_pass(sizes):
    for seed in range(5):
        result = causal.effect(counties(seed, *sizes), "t", "y", ["county"])
        assert abs(result.estimate) < 4 * result.stderr


def test_rows_of_one_cluster_are_no_evidence():
    table = counties(0)
    table["village"] = table["county"]
    assert not causal.effect(table, "t", "y", ["county"], cluster="village").overlap_failures


def test_codes_that_confound_an_instrument_are_refused_until_named():
    table = counties(0)
    table["z"] = table["t"]
    table["t"] = table["z"] ^ (np.random.default_rng(1).random(600) < 0.1)
    with pytest.raises(ValueError, match=r"value by value.*categorical="):
        causal.effect(table, "t", "y", ["county"], instrument="z")
    result = causal.effect(table, "t", "y", ["county"], instrument="z", categorical="county")
    assert abs(result.estimate) < 3 * result.stderr
