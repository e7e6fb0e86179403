"""The effect of a treatment: the public call, which checks its arguments and runs each analysis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cfund._checks import Array, Seed, flag, generator, integer, listing, one_of, real
from cfund._tables import Table
from cfund.causal._effects.adjusted import adjusted_effect
from cfund.causal._effects.adjusted_result import Effect
from cfund.causal._effects.instrument import instrumented_effect
from cfund.causal._effects.plan import Plan, choose_arms, clip_bounds, product_list
from cfund.causal._effects.result import Result
from cfund.causal._graphs.graph import GraphSource
from cfund.causal._graphs.question import Question
from cfund.causal._report import fraction
from cfund.causal._rows import (
    Node,
    Rows,
    column_names,
    describe,
    is_binary,
    key_of,
    one_row_each,
    strata,
    values_at,
)

_MOST_SUBGROUPS = 50


def effect(
    table: Any,
    treatment: Node,
    outcome: Node,
    confounders: Any = None,
    *,
    graph: GraphSource | None = None,
    unmeasured: Any = None,
    terms: str = "auto",
    categorical: Any = None,
    squares: Any = None,
    interactions: Iterable[Sequence[Node]] = (),
    method: str = "aipw",
    target: str = "ate",
    weights: Any = None,
    cluster: Node | None = None,
    by: Any = None,
    instrument: Any = None,
    missing: str = "raise",
    treated: Any = None,
    control: Any = None,
    positive: Any = None,
    propensity_model: Any = "logistic",
    outcome_model: Any = "auto",
    folds: int = 5,
    repeats: int = 5,
    rng: Seed = None,
    trim: float | None = None,
    clip: float | tuple[float, float] | None = None,
    extrapolate: bool = False,
    level: float = 0.95,
) -> Effect | Any:  # With Any, type checkers let callers use either result unchecked.
    """Estimate how much a treatment changes the mean outcome.

    Parameters
    ----------
    table : frame or dict of columns
    treatment, outcome : str
        Column names. The treatment may have up to 10 values or, with an instrument, be any number.
    confounders : names, optional
        Columns to adjust for; ``[]`` for a randomised experiment.
    graph : Graph, str, networkx.DiGraph or cfund.bayes.Network, optional
        Chooses the confounders or, if they are given, checks them.
    unmeasured : names, optional
        Nodes of `graph` that have no column, besides those that it marks latent.
    terms : {"auto", "linear"}
        ``"auto"`` makes columns of few values categories, and adds the curves, spikes, jumps and
        interactions that the data show, as far as the rows support. ``"linear"`` is the textbook
        analysis: only the terms given, and the plain sandwich as the standard error.
    categorical : names, optional
        Confounders whose numbers are codes. Text, boolean and categorical columns need no mention.
    squares : names, optional
        Numeric confounders whose squares both models also get.
    interactions : pairs of names
        Confounders whose products both models also get.
    method : {"aipw", "ipw", "regression"}
        Weighting needs the right propensity model, regression the right outcome model, and AIPW
        either one.
    target : {"ate", "att"}
        The average effect over all rows, or over the treated ones.
    weights : str or array, optional
        Survey weights. Their scale does not matter: a row is one case, whatever its weight.
    cluster : str, optional
        A column that says which rows are not independent, such as those of one school or patient.
    by : names, optional
        Columns, fixed before the treatment, whose values are subgroups. Each subgroup gets an
        analysis of its own, and the overall one adjusts for them.
    instrument : names, optional
        Columns that move the treatment and have no other tie to the outcome, given the confounders.
        The estimate is then that of two-stage least squares.
    missing : {"raise", "drop", "weight"}
        What to do about rows with a missing cell. ``"weight"`` allows missing outcomes alone, and
        weights the other rows to stand for them.
    treated, control : optional
        The values to compare. One is needed unless the values are 0 and 1, false and true or no and
        yes, or one of them is a word such as control or placebo. With more than two values, each
        is compared with the control, and `treated` says which comparison is the ``estimate``.
    positive : optional
        The label to count, where the outcome holds labels other than no and yes.
    propensity_model : "logistic" or classifier
    outcome_model : "auto", "linear", "logistic" or estimator
        Each arm gets its own; ``"auto"`` is logistic for an outcome of 0 and 1 with enough of
        each. scikit-learn estimators need AIPW, and are cross-fitted. They see the confounders in
        order, numbers as they are and an indicator for every category, then any squares and
        interactions.
    folds, repeats : int
        Cross-fitting splits the rows into `folds`, `repeats` times, and averages the predictions.
    rng : int or numpy.random.Generator, optional
        Draws the folds, and seeds estimators that have no ``random_state``.
    trim : float, optional
        Leave out rows with a propensity within this of 1 or, for ``"ate"``, of 0, and fit again.
        The answer is then about the rows that remain.
    clip : float or (float, float), optional
        Bound the propensities, which biases the weights. A number `c` means ``(c, 1 - c)``.
    extrapolate : bool
        Answer although overlap is poor. The interval then rests on the models alone.
    level : float
        The intervals' coverage.

    Returns
    -------
    Effect or InstrumentEffect

    Raises
    ------
    PositivityError
        If part of the target population has no comparable rows in one arm.
    NoAdjustmentSetError, NotIdentifiableError
        If by `graph` no set of columns removes the confounding.
    WeakInstrumentError
        If the instrument moves the treatment too little.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> age = rng.normal(size=5000)
    >>> drug = rng.random(5000) < 1 / (1 + np.exp(-age))
    >>> table = {"age": age, "drug": drug, "pulse": 2 * drug - 3 * age + rng.normal(size=5000)}
    >>> result = effect(table, "drug", "pulse", ["age"])
    >>> round(result.crude, 1), round(result.estimate, 1)
    (-0.5, 2.0)
    """
    one_of(missing, "missing", ("raise", "drop", "weight"))
    data = Table(table)
    question = Question(data, treatment, outcome, graph, unmeasured)
    by, instruments = question.covariates(by, "by"), question.covariates(instrument, "instrument")
    if instruments:
        names = question.conditions(instruments, confounders, by)
    else:
        names = question.adjustment(confounders, by)
    categorical = column_names(data, categorical, "categorical")
    used = [treatment, outcome, *names, *instruments]
    if cluster is not None:
        used.append(question.column(cluster, "cluster"))
    if confounders is not None and (unused := [name for name in categorical if name not in used]):
        raise ValueError(
            f"categorical names {listing(unused)}, which confounders lacks; "
            "to adjust for a column of codes, name it in both"
        )
    plan = Plan(
        treatment=treatment,
        outcome=outcome,
        confounders=names,
        from_graph=confounders is None,
        instruments=instruments,
        categorical=[*categorical, *by],
        products=product_list(squares, interactions),
        flexible=one_of(terms, "terms", ("auto", "linear")) == "auto",
        method=one_of(method, "method", ("aipw", "ipw", "regression")),
        target=one_of(target, "target", ("ate", "att")),
        cluster=cluster,
        treated=treated,
        control=control,
        positive=positive,
        propensity_model=propensity_model,
        outcome_model=outcome_model,
        folds=integer(folds, "folds", 2),
        repeats=integer(repeats, "repeats", 1),
        rng=generator(rng),
        trim=None if trim is None else real(trim, "trim", 0, 0.5),
        clip=None if clip is None else clip_bounds(clip),
        extrapolate=flag(extrapolate, "extrapolate"),
        level=fraction(level, "level"),
    )
    rows = _rows(data, used, outcome, weights, missing)
    plan = _with_arms(plan, rows)
    groups = _subgroups(rows, by)
    with rows.blaming_measurements(name for name in names if name not in categorical):
        result = _analyse(rows, plan)[0]
    return _with_subgroups(result, groups, by, plan) if by else result


def _rows(data: Table, names: list[Node], outcome: Node, weights: Any, missing: str) -> Rows:
    """Return the rows to use. Under ``missing="weight"``, they need not have an outcome."""
    if missing == "weight":
        names, missing = [name for name in names if name != outcome], "raise"
    advice = f". missing='weight' allows gaps in the outcome {outcome!r} alone, and keeps its rows"
    return Rows(data, list(dict.fromkeys(names)), weights=weights, missing=missing, advice=advice)


def _with_arms(plan: Plan, rows: Rows) -> Plan:
    """Return `plan` with the treatment's values in order, unless it is a dose."""
    name = plan.treatment
    variable = rows.variable(name, plan.categorical)
    unnamed = plan.treated is None and plan.control is None
    if (
        plan.instruments
        and unnamed
        and isinstance(variable, np.ndarray)
        and not is_binary(variable)
    ):
        return plan
    labels = rows.levels(name).labels
    treated, control = choose_arms(name, labels, plan.treated, plan.control)
    if treated is None and plan.target == "att":
        raise ValueError(f"target='att' needs treated=, since {name!r} has {len(labels)} values")
    arms = (control, *(label for label in labels if label is not control))
    return replace(plan, treated=treated, control=control, arms=arms)


def _analyse(rows: Rows, plan: Plan) -> tuple[Result, Array]:
    """Return the result on `rows`, and each cluster's influence on its estimate."""
    return (instrumented_effect if plan.instruments else adjusted_effect)(rows, plan)


def _subgroups(rows: Rows, by: Sequence[Node]) -> list[tuple[dict[Node, Any], Rows]]:
    """Return each combination of the values of `by` that occurs, with its rows."""
    if not by:
        return []
    columns = {name: rows.categories(name) for name in by}
    stratum, count = strata(columns.values(), len(rows))
    if count > _MOST_SUBGROUPS:
        raise ValueError(
            f"by={listing(by)} gives {count:,} subgroups, and the most is {_MOST_SUBGROUPS}; "
            "group a measurement into a few bands"
        )
    keys = one_row_each(columns, stratum)
    found = [values_at(keys, index) for index in range(count)]
    return [(values, rows.where(values)) for values in found]


def _with_subgroups(
    overall: Result, groups: list[tuple[dict[Node, Any], Rows]], by: Sequence[Node], plan: Plan
) -> Result:
    products = [each for each in plan.products if set(by).isdisjoint(each.columns)]
    names = [name for name in plan.confounders if name not in by]
    within = replace(plan, confounders=names, products=products, positive=overall.positive)
    results, influences = {}, []
    for values, rows in groups:
        try:
            result, influence = _analyse(rows, within)
        except ValueError as error:
            raise type(error)(f"in the subgroup {describe(values)}, {error}") from None
        results[key_of(list(values.values()))] = result
        influences.append(influence)
    # Subgroups are independent, unless they share clusters.
    padded = [np.pad(each, (0, max(map(len, influences)) - len(each))) for each in influences]
    covariance = np.inner(padded, padded)
    return replace(overall, by=tuple(by), subgroups=results, _subgroup_covariance=covariance)
