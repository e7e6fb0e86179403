"""The effect of a binary treatment, adjusted by models of the treatment and the outcome."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array, Seed, flag, generator, integer, one_of, real
from cfund._labels import find, spelling, the_yes
from cfund._tables import Categories, Table, listing
from cfund.causal._effects.equations import arm_mean, weigh
from cfund.causal._effects.overlap import Positivity, balance
from cfund.causal._effects.result import Effect
from cfund.causal._effects.study import Models, Sample
from cfund.causal._errors import PositivityError
from cfund.causal._graphs.graph import Graph
from cfund.causal._graphs.question import Question
from cfund.causal._report import Estimate, fraction, symmetric
from cfund.causal._rows import (
    Node,
    Rows,
    Variable,
    column_names,
    is_binary,
    name_list,
    pair_list,
)

_CONTROLS = ("control", "placebo", "untreated", "unexposed")


def effect(
    table: Any,
    treatment: Node,
    outcome: Node,
    confounders: Any = None,
    *,
    graph: Graph | str | None = None,
    unmeasured: Any = None,
    categorical: Any = None,
    squares: Any = None,
    interactions: Iterable[Sequence[Node]] = (),
    method: str = "aipw",
    target: str = "ate",
    missing: str = "raise",
    treated: Any = None,
    positive: Any = None,
    propensity_model: Any = "logistic",
    outcome_model: Any = "auto",
    folds: int = 5,
    rng: Seed = None,
    trim: float | None = None,
    clip: float | tuple[float, float] | None = None,
    extrapolate: bool = False,
    level: float = 0.95,
) -> Effect:
    """Estimate how much a binary treatment changes the mean outcome.

    Parameters
    ----------
    table : table
    treatment, outcome : str
        Column names.
    confounders : names, optional
        Columns to adjust for; ``[]`` for a randomised experiment.
    graph : Graph or str, optional
        Chooses the confounders among the nodes that have a column or, if they are given, checks
        them.
    unmeasured : names, optional
        Nodes of `graph` that have no column, besides those that it marks latent.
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
    missing : {"raise", "drop"}
        What to do about rows with a missing cell.
    treated : optional
        The treated arm's value. It is needed unless the values are 0 and 1, false and true or no
        and yes, or one of them is control, placebo, untreated or unexposed.
    positive : optional
        The label to count, where the outcome holds labels other than no and yes.
    propensity_model : "logistic" or classifier
    outcome_model : "auto", "linear", "logistic" or estimator
        Each arm gets its own; ``"auto"`` is logistic for an outcome of 0 and 1. scikit-learn
        estimators need AIPW, and are cross-fitted. They see the confounders in order, numbers as
        they are and an indicator for every category, then any squares and interactions.
    folds : int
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

    Raises
    ------
    PositivityError
        If part of the target population has no comparable rows in one arm.
    NoAdjustmentSetError, NotIdentifiableError
        If by `graph` no set of columns removes the confounding.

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
    one_of(method, "method", ("aipw", "ipw", "regression"))
    one_of(target, "target", ("ate", "att"))
    level, extrapolate = fraction(level, "level"), flag(extrapolate, "extrapolate")
    bounds = None if clip is None else _clip_bounds(clip)
    models = Models(propensity_model, outcome_model, integer(folds, "folds", 2), generator(rng))
    models.check(method)

    data = Table(table)
    names = Question(data, treatment, outcome, graph, unmeasured).adjustment(confounders)
    categorical = column_names(data, categorical, "categorical")
    unused = [name for name in categorical if name not in (treatment, outcome, *names)]
    if unused and confounders is not None:
        raise ValueError(
            f"categorical names {listing(unused)}, which confounders lacks; "
            "to adjust for a column of codes, name it in both"
        )
    products = _products(squares, interactions)
    rows = Rows(data, [treatment, outcome, *names], missing=missing)
    labels = _arm_labels(rows, treatment, treated)

    def sample() -> Sample:
        variables = {name: rows.variable(name, categorical) for name in names}
        codes, found = rows.categories(treatment)
        _check_products(products, variables)
        return Sample(variables, products, codes == found.index(labels[1]), models)

    study, trimmed = sample(), {}
    if trim is not None:
        keep = _within(study, real(trim, "trim", 0, 0.5), target)
        trimmed = dict(zip(labels, study.by_arm(~keep), strict=True))
        rows = rows.subset(keep)
        study = sample()
    y = rows.outcome(outcome, positive)
    if outcome in categorical and not is_binary(y):
        raise ValueError(f"the codes in {outcome!r} have no mean; name one to count with positive=")

    lenient = extrapolate or (bounds is not None and method != "regression")
    checks = Positivity(study.variables, study.treated, target, lenient, trim is not None)
    checks.check_categories()
    if models.fits_a_regression:
        checks.check_terms(study.design, study.grams)
    propensity = study.propensity
    checks.check_propensity(propensity.prediction, study.design)
    checks.check_gaps(propensity.prediction)
    weighting = weigh(propensity.prediction, study.treated, target, bounds)
    if method != "regression":
        checks.check_weights(propensity.prediction, weighting.weights)

    means = []
    for is_treated in (False, True):
        arm = study.treated == is_treated
        observed = target == "att" and is_treated  # Their own mean needs no model.
        fit = None if method == "ipw" or observed else study.fit_outcome(y, is_treated)
        weighted = weighting if method != "regression" or observed else None
        means.append(arm_mean(y, arm, checks.target, fit, propensity, weighted))
    control, exposed = means
    crude = _crude(y, study.treated, level)
    variance = np.square(exposed.influence - control.influence).sum()
    difference = symmetric(exposed.value - control.value, variance, level) if names else crude
    known = np.linalg.norm(exposed.influence_at_known_weights - control.influence_at_known_weights)

    return Effect(
        estimate=float(difference),
        stderr=difference.stderr,
        interval=difference.interval,
        stderr_known_weights=float(known) if names else crude.stderr,
        level=level,
        crude=crude,
        means={
            label: symmetric(mean.value, float(mean.influence @ mean.influence), level)
            for label, mean in zip(labels, means, strict=True)
        },
        method=method,
        target=target,
        treatment=treatment,
        outcome=outcome,
        positive=rows.counted_label(outcome, positive),
        outcome_scale=None if is_binary(y) else float(y.std(ddof=1)),
        confounders=tuple(names),
        from_graph=confounders is None,
        columns=study.describe_columns(),
        models=models.describe(method, y),
        dropped=dict.fromkeys(labels, 0) | rows.dropped(treatment),
        trimmed=trimmed,
        clipped=0 if bounds is None else _count_outside(propensity.prediction, bounds),
        overlap_failures=tuple(checks.waived),
        balance=balance(study.new_design(all_labels=True), study.treated, weighting.weights),
        used=rows.kept,
        treated=study.treated,
        propensity=propensity.prediction,
        weights=weighting.weights,
    )


def _arm_labels(rows: Rows, treatment: Node, treated: Any) -> tuple[Any, Any]:
    """Return the control arm's value and the treated arm's."""
    codes, labels = rows.categories(treatment)
    if len(labels) != 2:
        raise ValueError(
            f"the treatment {treatment!r} must have two values, but has {len(labels):,} "
            f"({listing(labels)}); for more levels use causal.adjust, or compare two at a time"
        )
    if treated is None:
        others = [label for label in labels if spelling(label) not in _CONTROLS]
        treated = others[0] if len(others) == 1 else the_yes(labels)
    if (index := find(treated, labels)) is None:
        raise ValueError(
            f"treated= must say which value of {treatment!r} is the treatment: "
            f"{labels[0]!r} or {labels[1]!r}; got {treated!r}"
        )
    if (counts := np.bincount(codes)).min() < 2:
        raise ValueError(
            f"only one row has {treatment}={labels[counts.argmin()]!r}; two are needed"
        )
    return labels[1 - index], labels[index]


def _products(squares: Any, interactions: Any) -> list[tuple[Node, Node]]:
    """Return the squares and interactions as distinct pairs of names."""
    products = [(name, name) for name in name_list(squares, "squares")]
    products += pair_list(interactions, "interactions")
    return list({frozenset(pair): pair for pair in products}.values())


def _check_products(products: list[tuple[Node, Node]], variables: Mapping[Node, Variable]) -> None:
    for first, second in products:
        for name in (first, second):
            if name not in variables:
                raise ValueError(
                    f"squares and interactions must name confounders ({listing(variables)}), got "
                    f"{name!r}. Each arm has its own outcome model, so the treatment needs none"
                )
        if first == second and isinstance(variables[first], Categories):
            raise ValueError(f"{first!r} is categorical, and has no square")


def _clip_bounds(clip: Any) -> tuple[float, float]:
    if not isinstance(clip, (tuple, list)):
        clip = (clip, 1 - real(clip, "clip", 0, 0.5))
    if len(clip) != 2 or not real(clip[0], "clip", 0, 1) < real(clip[1], "clip", 0, 1):
        raise ValueError(f"clip must be a number below 0.5, or (low, high); got {clip!r}")
    return float(clip[0]), float(clip[1])


def _count_outside(values: Array, bounds: tuple[float, float]) -> int:
    return int(np.count_nonzero(values != values.clip(*bounds)))


def _within(study: Sample, trim: float, target: str) -> Array:
    """Return which rows `trim` keeps."""
    propensity = study.propensity.prediction
    keep: Array = (propensity <= 1 - trim) & (propensity >= (trim if target == "ate" else 0))
    controls, treated = study.by_arm(keep)
    if min(controls, treated) < 2:
        raise PositivityError(f"trim={trim} leaves {treated} treated rows and {controls} controls")
    return keep


def _crude(y: Array, treated: Array, level: float) -> Estimate:
    """Return the difference in means, with Welch's interval."""
    arms = [y[~treated] - y[0], y[treated] - y[0]]  # A constant outcome then gives exactly 0.
    parts = np.array([arm.var(ddof=1) / len(arm) for arm in arms])
    shares = parts / parts.sum() if parts.any() else np.ones(2)
    dof = 1 / sum(share**2 / (len(arm) - 1) for share, arm in zip(shares, arms, strict=True))
    return symmetric(arms[1].mean() - arms[0].mean(), parts.sum(), level, dof)
