"""The rows that `effect` uses, and the models that its caller chose to fit to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cfund._checks import Array, one_of
from cfund._optional import require
from cfund._tables import Categories, listing
from cfund.causal._models.design import Design, aliased
from cfund.causal._models.regression import CrossFitter, Fit, linear, logistic
from cfund.causal._rows import Node, Variable, is_binary

_SEPARATED = 1e-3  # A logistic fit that is this close on every row has no optimum.


@dataclass
class Models:
    """What the caller chose for each model: a name, or a scikit-learn estimator."""

    propensity: Any
    outcome: Any
    folds: int
    rng: np.random.Generator

    @property
    def fits_a_regression(self) -> bool:
        return isinstance(self.propensity, str) or isinstance(self.outcome, str)

    def check(self, method: str) -> None:
        for name, model, options, needed in (
            ("propensity_model", self.propensity, ["logistic"], "predict_proba"),
            ("outcome_model", self.outcome, ["auto", "linear", "logistic"], "predict"),
        ):
            if isinstance(model, str):
                one_of(model, name, options)
            elif isinstance(model, type) or not hasattr(model, needed):
                raise TypeError(
                    f"{name} must be {listing(options)} or an instance of a scikit-learn "
                    f"estimator with {needed}, got {model!r}"
                )
            elif method != "aipw":
                raise ValueError(
                    f"an estimator as {name} needs method='aipw': under {method!r} its bias "
                    "passes into the estimate, and no interval would hold"
                )

    def outcome_for(self, y: Array) -> Any:
        """Return the outcome model, once it is known to suit `y`."""
        if isinstance(self.outcome, str) and self.outcome == "auto":
            return "logistic" if is_binary(y) else "linear"
        if isinstance(self.outcome, str):
            classifies = self.outcome == "logistic"
        else:
            classifies = require("sklearn.base", "sklearn").is_classifier(self.outcome)
            if classifies and not hasattr(self.outcome, "predict_proba"):
                raise TypeError(f"outcome_model needs predict_proba, which {self.outcome!r} lacks")
        if classifies and not is_binary(y):
            raise ValueError(f"outcome_model={self.outcome!r} needs an outcome of 0 and 1")
        return self.outcome

    def describe(self, method: str, y: Array) -> dict[str, str]:
        chosen = {"propensity": self.propensity}
        if method != "ipw":
            chosen["outcome"] = self.outcome_for(y)
        return {
            role: model
            if isinstance(model, str)
            else f"{type(model).__name__}, cross-fitted in {self.folds} folds"
            for role, model in chosen.items()
        }


@dataclass
class Sample:
    """The confounders and the treatment on the rows in use, and the models fitted to them."""

    variables: Mapping[Node, Variable]
    products: Sequence[Sequence[Node]]
    treated: Array
    models: Models

    def __post_init__(self) -> None:
        self.design = self.new_design()
        self.redundant: list[tuple[Node, str]] = []  # Each is a column, and a term of it.
        if self.models.fits_a_regression:
            grams = self.design.split_gram(self.treated)
            extra = aliased(grams.sum(0))
            self.redundant = [(self.design.terms[i][0].column, self.design.name(i)) for i in extra]
            self.design.drop(extra)
            self.grams = np.delete(np.delete(grams, extra, 1), extra, 2)  # Controls', treated's.

    def by_arm(self, rows: Array) -> list[int]:
        return [int(np.count_nonzero(rows & arm)) for arm in (~self.treated, self.treated)]

    def new_design(self, **options: bool) -> Design:
        return Design(self.variables, self.products, len(self.treated), **options)

    @cached_property
    def cross_fitter(self) -> CrossFitter:
        if not self.variables:
            raise ValueError("an estimator needs at least one confounder to learn from")
        features = self.new_design(raw=True, all_labels=True).features()
        return CrossFitter(features, self.treated, self.models.folds, self.models.rng)

    @cached_property
    def propensity(self) -> Fit:
        everyone = np.ones_like(self.treated)
        if isinstance(self.models.propensity, str):
            return logistic(self.design, self.treated, everyone, self.grams.sum(0))
        return self.cross_fitter.fit(self.models.propensity, self.treated, everyone)

    def fit_outcome(self, y: Array, treated: bool) -> Fit:
        model, arm = self.models.outcome_for(y), self.treated == treated
        if not isinstance(model, str):
            return self.cross_fitter.fit(model, y, arm)
        if model == "linear":
            return linear(self.design, y, arm, self.grams[int(treated)])
        fit = logistic(self.design, y, arm, self.grams[int(treated)])
        if np.ptp(y[arm]) and np.abs(y - fit.prediction).max(where=arm, initial=0) < _SEPARATED:
            raise ValueError(
                "in one arm the confounders separate the outcome's 0s from its 1s, so a logistic "
                "model has no standard error; use fewer terms, or outcome_model='linear'"
            )
        return fit

    def describe_columns(self) -> dict[Node, str]:
        notes: dict[Node, list[str]] = {}
        for name, variable in self.variables.items():
            if isinstance(variable, Categories):
                notes[name] = [f"categorical ({listing(variable.labels, 6)})"]
            else:
                notes[name] = ["numeric"]
        for first, *others in self.products:
            notes[first].append("squared" if others == [first] else f"times {listing(others)}")
        for column, term in self.redundant:
            notes[column].append(f"{term} is redundant and left out")
        return {name: ", ".join(parts) for name, parts in notes.items()}
