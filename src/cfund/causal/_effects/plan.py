"""What the caller of `effect` chose, once it is checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfund._checks import listing, one_of, real
from cfund._labels import find, spelling, the_yes
from cfund._optional import require
from cfund.causal._models.terms import Product
from cfund.causal._rows import Node, name_list, pair_list

MOST_ARMS = 10
_CONTROLS = ("control", "placebo", "untreated", "unexposed", "none", "no", "never", 0)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """An analysis, which can be run on any of a table's rows. The fields are `effect`'s."""

    treatment: Node
    outcome: Node
    confounders: Sequence[Node]
    from_graph: bool
    instruments: Sequence[Node]
    categorical: Sequence[Node]
    products: Sequence[Product]
    flexible: bool  # terms="auto"
    method: str
    target: str
    cluster: Node | None
    treated: Any
    control: Any
    positive: Any
    propensity_model: Any
    outcome_model: Any
    folds: int
    repeats: int
    rng: np.random.Generator
    trim: float | None
    clip: tuple[float, float] | None
    extrapolate: bool
    level: float
    arms: tuple[Any, ...] = ()  # The treatment's values, the control's first; none for a dose.

    def __post_init__(self) -> None:
        for name, options, needed in (
            ("propensity_model", ["logistic"], "predict_proba"),
            ("outcome_model", ["auto", "linear", "logistic"], "predict"),
        ):
            if isinstance(model := getattr(self, name), str):
                one_of(model, name, options)
            elif isinstance(model, type) or not hasattr(model, needed):
                raise TypeError(
                    f"{name} must be {listing(options)} or an instance of a scikit-learn "
                    f"estimator with {needed}, got {model!r}"
                )
            elif self.method != "aipw":
                raise ValueError(
                    f"an estimator as {name} needs method='aipw': under {self.method!r} its bias "
                    "passes into the estimate, and no interval would hold"
                )
            elif not self.confounders:
                raise ValueError("an estimator needs at least one confounder to learn from")
        for column in (name for each in self.products for name in each.columns):
            if column not in set(self.confounders):
                raise ValueError(
                    "squares and interactions must name confounders "
                    f"({listing(self.confounders)}), got {column!r}. Each arm has its own outcome "
                    "model, so the treatment needs none"
                )

    @property
    def fits_a_regression(self) -> bool:
        return isinstance(self.propensity_model, str) or isinstance(self.outcome_model, str)

    def check_outcome(self, is_binary: bool) -> None:
        """Refuse an outcome that has no mean, or does not suit the outcome model."""
        model = self.outcome_model
        if self.outcome in self.categorical and not is_binary:
            raise ValueError(
                f"the codes in {self.outcome!r} have no mean; name one to count with positive="
            )
        if isinstance(model, str):
            classifies = model == "logistic"
        else:
            classifies = require("sklearn.base", "sklearn").is_classifier(model)
            if classifies and not hasattr(model, "predict_proba"):
                raise TypeError(f"outcome_model needs predict_proba, which {model!r} lacks")
        if classifies and not is_binary:
            raise ValueError(f"outcome_model={model!r} needs an outcome of 0 and 1")


def product_list(squares: Any, interactions: Any) -> list[Product]:
    """Return the distinct squares and interactions."""
    pairs = [(name, name) for name in name_list(squares, "squares")]
    pairs += pair_list(interactions, "interactions")
    return list({frozenset(pair): Product(pair) for pair in pairs}.values())


def clip_bounds(clip: Any) -> tuple[float, float]:
    """Return what ``clip=`` stands for."""
    if not isinstance(clip, (tuple, list)):
        clip = (clip, 1 - real(clip, "clip", 0, 0.5))
    if len(clip) != 2 or not real(clip[0], "clip", 0, 1) < real(clip[1], "clip", 0, 1):
        raise ValueError(f"clip must be a number below 0.5, or (low, high); got {clip!r}")
    return float(clip[0]), float(clip[1])


def choose_arms(
    treatment: Node, labels: Sequence[Any], treated: Any, control: Any
) -> tuple[Any, Any]:
    """Return the treated arm's label and the control's.

    Among more than two labels, none is the treated one until the caller names it.
    """
    if not 2 <= len(labels) <= MOST_ARMS:
        raise ValueError(
            f"the treatment {treatment!r} must have from 2 to {MOST_ARMS} values, but has "
            f"{len(labels):,} ({listing(labels, 3)}); group a dose into a few levels"
        )

    def named(value: Any, argument: str, role: str, among: Sequence[Any]) -> Any:
        if (index := find(value, among)) is None:
            raise ValueError(
                f"{argument}= must say which value of {treatment!r} is the {role}: "
                f"{' or '.join(map(repr, among))}; got {value!r}"
            )
        return among[index]

    if treated is not None:
        treated = named(treated, "treated", "treatment", labels)
    others = [label for label in labels if label is not treated]
    if control is None:
        yes = the_yes(labels)
        likely = [x for x in others if spelling(x) in _CONTROLS or yes not in (None, x)]
        if len(others) == 1 or len(likely) == 1:
            control = (likely or others)[0]
        elif treated is None:  # Each comparison then names both of its arms, so any will do.
            control = labels[0] if len(labels) > 2 else named(None, "treated", "treatment", labels)
    control = named(control, "control", "control", others)
    if treated is None and len(labels) == 2:
        treated = next(label for label in labels if label is not control)
    return treated, control
