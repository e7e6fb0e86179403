import matplotlib.pyplot as plt
import numpy as np
import pytest

from cfund import causal

# Matplotlib would fail on these as mathematics, and hide the last from a legend.
Z, T, Y, HIDDEN = "$a^^$", r"$\oops$", "$y__$", "_b"
RNG = np.random.default_rng(0)
TABLE = {Z: RNG.choice([Z, "c"], 200), T: RNG.choice([T, HIDDEN], 200), Y: RNG.normal(size=200)}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def drawn(ax):
    ax.figure.canvas.draw()
    return ax


def dots(ax):
    return [list(line.get_xdata()) for line in ax.lines if line.get_marker() == "o"]


def test_adjustment():
    result = causal.adjust(TABLE, T, Y, [Z])
    ax = drawn(result.plot())
    lines = [result.crude, *result.strata.values(), result.adjusted]
    assert dots(ax) == [[line[level] for line in lines] for level in (T, HIDDEN)]
    assert len(ax.get_legend().get_texts()) == 2


def test_effect():
    result = causal.effect(TABLE, T, Y, [Z], treated=T)
    ax = plt.subplots()[1]
    assert drawn(result.plot(ax)) is ax
    assert dots(ax) == [[result.crude], [result.estimate]]
    shares = [patch.get_data().values.sum() for patch in drawn(result.plot_overlap()).patches]
    assert shares == pytest.approx([-1, 1])
    before, _ = dots(drawn(result.plot_balance()))
    assert sorted(before) == sorted(each.before for each in result.balance.values())


def test_subgroups_and_ratios():
    result = causal.effect(TABLE | {Y: TABLE[Y] > 0}, T, Y, [], treated=T, by=Z)
    ax = drawn(result.plot(measure="risk ratio"))
    assert dots(ax)[1] == [each.risk_ratio for each in (result, *result.subgroups.values())]
    assert ax.get_xscale() == "log"
    with pytest.raises(ValueError, match="measure must be one of 'difference';"):
        causal.effect(TABLE, T, Y, [], treated=T).plot(measure="risk ratio")


def test_several_arms():
    result = causal.effect(TABLE | {T: np.arange(200) % 3}, T, Y, [Z])
    assert dots(drawn(result.plot()))[1] == [each.difference for each in result.contrasts.values()]
    assert len(drawn(result.plot_overlap(arm=1)).patches) == 2


def test_overlap_spreads_out_controls_near_zero():
    x = RNG.normal(size=20_000)
    table = {"x": x, "t": RNG.logistic(size=20_000) < 2 * x - 6, "y": x}
    result = causal.effect(table, "t", "y", "x", target="att", terms="linear")
    assert np.mean(result.propensity < 0.025) > 0.8
    assert all(abs(each.get_data().values).max() < 0.2 for each in result.plot_overlap().patches)


def test_graph_and_its_tests():
    graph = causal.Graph(f'"{Z}" -> "{Y}" <-> U; U [latent]; "{T}"')
    ax = drawn(graph.plot())
    assert (len(ax.texts), len(ax.patches)) == (4, 2)
    report = graph.test(TABLE)
    assert dots(drawn(report.plot())) == [[test.adjusted_p_value for test in report]]


def test_long_names_leave_room_for_the_figures():
    name = "a confounder whose name is the whole of the question that the survey asked of everyone"
    table = TABLE | {name: TABLE[Z]}
    for ax in (
        causal.adjust(table, T, Y, [name]).plot(),
        causal.effect(table, T, Y, [name], treated=T).plot_balance(),
        causal.Graph(f'"{name}" "{Y}"').test(table).plot(),
    ):
        assert drawn(ax).bbox.width / ax.figure.dpi > 3.5
