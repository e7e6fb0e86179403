"""The back-door formula on discrete confounders, with no model."""

from __future__ import annotations

from typing import Any

from cfund._tables import Table
from cfund.causal._adjust.result import Adjustment, LabelAdjustment
from cfund.causal._adjust.strata import Strata
from cfund.causal._graphs.graph import GraphSource
from cfund.causal._graphs.question import Question
from cfund.causal._report import fraction, subject
from cfund.causal._rows import Node, Rows

_MOST_LABELS = 10  # An outcome with more is probably numbers that were read as text.


def adjust(
    table: Any,
    treatment: Node,
    outcome: Node,
    confounders: Any = None,
    *,
    graph: GraphSource | None = None,
    unmeasured: Any = None,
    weights: Any = None,
    positive: Any = None,
    missing: str = "raise",
    level: float = 0.95,
) -> Adjustment | Any:  # With Any, type checkers let callers use either result unchecked.
    """Return the mean outcome under each treatment, by the back-door formula.

    Parameters
    ----------
    table : frame or dict of columns
    treatment, outcome : str
        Column names. The treatment may have any number of levels.
    confounders : names, optional
        Columns whose combinations of values are the strata.
    graph : Graph, str, networkx.DiGraph or cfund.bayes.Network, optional
        Chooses the confounders or, if they are given, checks them.
    unmeasured : names, optional
        Nodes of `graph` that have no column, besides those that it marks latent.
    weights : str or array, optional
        How many cases each row stands for. Fractions give the same means, but no intervals.
    positive : optional
        The label to count, where the outcome is text. No and yes need no mention.
    missing : {"raise", "drop"}
        What to do about rows with a missing cell.
    level : float
        The intervals' coverage.

    Returns
    -------
    Adjustment or LabelAdjustment
        The latter, with the rate of every label, for an outcome of text and no label to count.

    Raises
    ------
    PositivityError
        If a stratum lacks one of the treatments.

    Examples
    --------
    >>> stones = {
    ...     "surgery": ["open"] * 4 + ["keyhole"] * 4,
    ...     "size": ["small", "small", "large", "large"] * 2,
    ...     "cured": [1, 0] * 4,
    ...     "count": [81, 6, 192, 71, 234, 36, 55, 25],
    ... }
    >>> result = adjust(stones, "surgery", "cured", ["size"], weights="count")
    >>> result.crude["open"], result.adjusted["open"], result.reversal
    (0.7800 [0.7337, 0.8202], 0.8325 [0.7905, 0.8676], True)
    """
    level = fraction(level, "level")
    data = Table(table)
    names = Question(data, treatment, outcome, graph, unmeasured).adjustment(confounders)
    rows = Rows(data, [treatment, outcome, *names], weights=weights, missing=missing)
    with rows.blaming_measurements(names):
        strata = Strata(rows, treatment, names)
    dropped = rows.dropped(treatment, rows.all_weights)

    def adjustment(label: Any) -> Adjustment:
        cells = strata.summarise(rows.outcome(outcome, label))
        return Adjustment(cells, subject(outcome, label), dropped, level)

    positive, labels = rows.counted_label(outcome, positive), rows.text_labels(outcome)
    if positive is None and 0 < len(labels) <= _MOST_LABELS:
        return LabelAdjustment({label: adjustment(label) for label in labels})
    return adjustment(positive)
