"""With default settings, `effect` finds the shapes in the confounders, and no others."""

import re

import numpy as np
import pytest
from scipy import special

from cfund import causal
from cfund.causal._models.terms import bins_of

ROWS = 3000
RNG = np.random.default_rng(0)
Z, OTHER, NOISE = RNG.normal(size=(3, ROWS))
DRAW = RNG.random(ROWS)
CODE = RNG.integers(1, 25, ROWS)


def effect(columns, score, **options):
    """The effect is 0, and `score` confounds it."""
    table = columns | {"t": special.expit(score - np.mean(score)) > DRAW, "y": 2 * score + NOISE}
    return causal.effect(table, "t", "y", list(columns), **options)


@pytest.mark.parametrize(
    ("columns", "score", "note"),
    [
        ({"x": CODE % 4 + 1}, 2.0 * np.isin(CODE % 4, [1, 2]), "categorical (1, 2, 3, 4)"),
        ({"x": CODE}, 1.5 * (CODE % 3 == 0), "categorical (1, 2, 3, 4, 5, 6, ...)"),
        ({"x": 50 + 12 * Z}, np.minimum(Z**2, 4) / 2, "a spline"),
        ({"x": np.exp(10 + 2 * Z)}, Z, "a spline"),
        ({"x": np.exp(Z) * (OTHER > -0.5)}, np.where(OTHER > -0.5, Z / 2, 1), "a spike at 0"),
        ({"x": np.round(Z, 2)}, 2.0 * (np.round(Z, 2) > 0.3), "a jump above 0.3"),
        ({"x": Z, "z": OTHER > 0}, Z * np.sign(OTHER) / 2, "times 'z'"),
    ],
    ids=["coded", "many codes", "curved", "skewed", "spiked", "stepped", "interacting"],
)
@pytest.mark.parametrize("method", ["aipw", "ipw"])
def test_a_shape_that_a_line_misses(columns, score, note, method):
    result = effect(columns, score, method=method)
    assert abs(result.estimate) < 3 * result.stderr < 0.3
    assert note in result.columns["x"]
    line = effect(columns, score, method="regression", terms="linear", extrapolate=True)
    assert abs(line.estimate) > 4 * result.stderr


MANY = {f"z{index}": column for index, column in enumerate(RNG.normal(size=(33, ROWS)))}
COUNTY = RNG.integers(130, size=ROWS)


@pytest.mark.parametrize(
    ("columns", "score"),
    [
        ({"x": CODE % 4, "w": OTHER > 0}, np.isin(CODE % 4, [1, 2]) * np.sign(OTHER)),
        ({"x": CODE % 4, "w": Z}, np.isin(CODE % 4, [1, 2]) * Z),
        ({"x": Z, "w": OTHER > 0}, np.minimum(Z**2, 4) * (OTHER > 0) / 1.5),
        ({"x": Z, "w": OTHER} | MANY, Z * OTHER / 2),
        ({"x": COUNTY}, RNG.normal(0, 0.7, 130)[COUNTY]),
    ],
    ids=["code by flag", "code by number", "curve by flag", "among 35 columns", "130 codes"],
)
def test_a_shape_that_builds_on_another_or_hides_among_many(columns, score):
    result = effect(columns, score)
    assert abs(result.estimate) < 3 * result.stderr < 0.3


HEIGHT = 170 + 9 * Z
INDEX = 27 * np.exp(0.17 * OTHER)


@pytest.mark.parametrize(
    ("columns", "score", "note"),
    [
        (
            {"a": Z, "b": OTHER, "c": MANY["z0"]},
            Z * OTHER * MANY["z0"] / 3,
            "times 'b' times 'c'",
        ),
        (
            {"a": CODE % 2, "b": Z > 0, "c": OTHER > 0},
            1.5 * ((CODE % 2 == 1) ^ (Z > 0) ^ (OTHER > 0)),
            "times 'b' times 'c'",
        ),
        (
            {"a": HEIGHT, "b": INDEX * (HEIGHT / 100) ** 2},
            1.5 * (INDEX > 30),
            r"a jump where log\(a\) - 0\.(49|50)\d* log\(b\)",
        ),
        (
            {"a": Z, "b": OTHER},
            1.5 * (Z + OTHER > 0.5),
            r"a jump where a \+ (1|0\.9)\S* b > 0\.[45]",
        ),
        (
            {"a": Z.round(1), "b": OTHER.round(1), "c": CODE % 2 == 1},
            2.0 * ((Z.round(1) > 0) & (OTHER.round(1) <= 0.5) & (CODE % 2 == 1)),
            r"a jump where (?=.*a > -?0\b)(?=.*b <= 0.5)(?=.*c=True)",
        ),
    ],
    ids=["three numbers", "three flags", "body mass", "a sum", "three conditions"],
)
def test_a_shape_in_several_columns(columns, score, note):
    result = effect(columns, score)
    assert abs(result.estimate) < 3 * result.stderr < 0.3
    assert any(re.search(note, each) for each in result.columns.values())


def test_a_line_is_left_alone():
    result, line = (effect({"x": Z, "w": OTHER}, Z / 2, terms=each) for each in ("auto", "linear"))
    assert result.columns == {"x": "numeric", "w": "numeric"}
    assert result.interval == pytest.approx(line.interval)
    assert np.diff(result.interval) < 1.02 * 2 * 1.96 * line.stderr


def test_few_values_are_the_categories_that_could_be_declared():
    columns, score = {"x": CODE % 4, "w": Z}, Z / 2 + (CODE % 4 == 1)
    declared = effect(columns, score, categorical="x")
    assert effect(columns, score).interval == pytest.approx(declared.interval)


def test_a_rare_value_that_an_arm_lacks_goes_with_its_neighbour():
    children = np.where(np.arange(ROWS) == 0, 9, CODE % 4)
    result, merged = (effect({"x": x}, children % 4 / 2) for x in (children, children.clip(0, 3)))
    assert result.interval == pytest.approx(merged.interval)


def test_a_small_arm_limits_the_terms():
    table = {"x": Z, "w": OTHER, "t": np.arange(ROWS) < 12, "y": Z**2 + OTHER**2 + NOISE}
    assert set(causal.effect(table, "t", "y", ["x", "w"]).columns.values()) == {"numeric"}


def test_clusters_are_not_mistaken_for_a_shape():
    rng, school = np.random.default_rng(0), np.arange(ROWS) % 60
    wealth, shared, draw = rng.normal(size=(3, 60))[:, school]
    table = {"x": wealth, "t": draw > 0, "y": shared + NOISE, "school": school}
    assert causal.effect(table, "t", "y", "x", cluster="school").columns == {"x": "numeric"}


def test_a_shape_found_on_a_sample_applies_to_all_of_a_large_table():
    z, noise = np.random.default_rng(0).normal(size=(2, 60_000))
    t = np.random.default_rng(1).logistic(size=60_000) < z
    result = causal.effect({"x": np.exp(z), "t": t, "y": z + noise}, "t", "y", "x")
    assert abs(result.estimate) < 3 * result.stderr < 0.04


@pytest.mark.parametrize("seed", [0, 1])
def test_the_sample_does_not_follow_a_simulated_column(seed):
    rng = np.random.default_rng(seed)
    x = rng.random(60_000)
    table = {"x": x, "t": rng.logistic(size=len(x)) < (x > 0.8), "y": rng.normal(2.0 * (x > 0.8))}
    assert re.search(r"jump above 0\.(8|799)", causal.effect(table, "t", "y", "x").columns["x"])


@pytest.mark.parametrize("count", [0, 1, 7, 8, 100])
def test_bins_are_those_of_a_binary_search(count):
    edges = np.sort(Z[:count])
    np.testing.assert_array_equal(bins_of(Z, edges), np.searchsorted(edges, Z))


def test_noisy_rows_are_not_mistaken_for_a_region_or_a_product_of_three():
    spread = np.where((Z > 1) & (OTHER > 1), 5, 1)
    for noise in np.random.default_rng(1).normal(size=(5, ROWS)):
        table = {"x": Z, "w": OTHER, "t": DRAW < 0.5, "y": Z * OTHER + spread * noise}
        notes = str(causal.effect(table, "t", "y", ["x", "w"]).columns)
        assert ("jump where" in notes, notes.count("times")) == (False, 1)


def test_the_order_of_the_confounders_does_not_matter():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        a, b, c = rng.normal(size=(3, 600))
        score = np.abs(a - b) - 1
        table = {"a": a, "b": b, "c": c, "t": rng.logistic(size=600) < score / 2}
        table["y"] = score + rng.normal(size=600)
        one, other = (causal.effect(table, "t", "y", list(names)) for names in ("abc", "cba"))
        assert one.estimate == pytest.approx(other.estimate, abs=1e-6)
