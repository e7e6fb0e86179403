"""The rows of one analysis, as arrays, and the terms of its models."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cfund._categories import Categories
from cfund._checks import Array, listing
from cfund.causal._effects.equations import SANDWICH, SMALL_SAMPLE
from cfund.causal._effects.plan import Plan
from cfund.causal._models.design import Design, Term, aliased, term_name
from cfund.causal._models.regression import Units
from cfund.causal._models.score_tests import Response
from cfund.causal._models.selection import choose_shapes
from cfund.causal._models.terms import Levels, Shape, plain_terms
from cfund.causal._rows import Node, Rows, is_binary

_BARELY_NEW = 1e-7  # Of a shape's sum of squares, left by the other terms; it is not worth a term.


@dataclass
class Terms:
    """The design that the regressions share, and how each confounder is in it."""

    design: Design
    grams: Array  # Xᵀ diag(w) X, for each group of rows that has an outcome model.
    shapes: Sequence[Shape]
    columns: dict[Node, str]


class Sample:
    """The confounders, the outcome and the sampling design, on the rows in use.

    Attributes
    ----------
    observed : array of bool
        The rows that have an outcome. In the others, `y` is 0.
    survey : array
        Sampling weights with a mean of 1; or a mask of all the rows.
    """

    def __init__(self, rows: Rows, plan: Plan) -> None:
        self.rows, self.plan = rows, plan
        self.variables = {name: rows.variable(name, plan.categorical) for name in plan.confounders}
        for name, other in (each.columns for each in plan.products):
            if name == other and isinstance(self.variables[name], Categories):
                raise ValueError(f"{name!r} is categorical, and has no square")
        self.observed = rows.present(plan.outcome)
        if not self.observed.any():
            raise ValueError(f"no row has a value of the outcome {plan.outcome!r}")
        complete = rows.subset(self.observed)
        self.positive = complete.counted_label(plan.outcome, plan.positive)
        self.y = known = complete.outcome(plan.outcome, self.positive)
        if len(known) < len(rows):
            self.y = np.zeros(len(rows))
            self.y[self.observed] = known
        self.is_binary = is_binary(known)
        plan.check_outcome(self.is_binary)
        weights = rows.weights
        self.survey = np.ones(len(rows), bool) if weights is None else weights / weights.mean()
        self.units = Units(None if plan.cluster is None else rows.codes(plan.cluster))

    def __len__(self) -> int:
        return len(self.y)

    @property
    def reported(self) -> int:
        """The kind of standard error to report. With plain terms, it is the one others publish."""
        plan = self.plan
        is_welch = not (plan.confounders or plan.instruments) and plan.cluster is None
        return SMALL_SAMPLE if plan.flexible or is_welch else SANDWICH

    def count_units(self, rows: Array) -> int:
        """Return the number of clusters among `rows`; without clusters, that of the rows."""
        return int(np.count_nonzero(self.units.total(rows)))

    def given_terms(self, **options: bool) -> list[Term]:
        """Return the terms of the confounders, and of the caller's squares and interactions."""
        pairs = [each.columns for each in self.plan.products]
        return plain_terms(self.variables, pairs, **options)

    def terms(self, responses: Sequence[Response], arm: Array, groups: Sequence[Array]) -> Terms:
        """Return the given terms and, under ``terms="auto"``, the shapes that `responses` need.

        Redundant terms are left out, and so are those of shapes that one of `groups` of rows cannot
        estimate. The last of `groups` holds the rows that have no outcome model.
        """
        design = Design(self.given_terms(), len(self))
        given, shapes = len(design), []
        if self.plan.flexible:
            shapes = choose_shapes(self.variables, self.plan.products, responses, arm, self.units)
            coded = [{each.column} for each in shapes if isinstance(each, Levels)]
            kept = [term for term in design.terms[1:] if {f.column for f in term} not in coded]
            added = [term for each in shapes for term in each.terms(self.variables)]
            design, given = Design([*kept, *added], len(self)), 1 + len(kept)
        grams = design.grams([self.survey * rows for rows in groups])
        redundant = aliased(grams.sum(0)[:given, :given])
        unsupported = [
            i for g in grams[:-1] if shapes for i in aliased(g, _BARELY_NEW) if i >= given
        ]
        extra = sorted({*redundant, *unsupported})
        columns = self.describe(shapes, [design.terms[index] for index in redundant])
        grams = np.delete(np.delete(grams, extra, 1), extra, 2)
        return Terms(design.without(extra), grams, shapes, columns)

    def description(self) -> dict[str, Any]:
        """Return what every result says about its question and its rows."""
        plan, everyone = self.plan, np.ones(len(self), bool)
        return {
            "level": plan.level,
            "treatment": plan.treatment,
            "outcome": plan.outcome,
            "positive": self.positive,
            "confounders": tuple(plan.confounders),
            "from_graph": plan.from_graph,
            "dropped": dict.fromkeys(plan.arms, 0) | self.rows.dropped(plan.treatment),
            "used": self.rows.kept,
            "clusters": None if plan.cluster is None else self.count_units(everyone),
            "has_survey_weights": self.survey.dtype != bool,
        }

    def describe(self, shapes: Sequence[Shape], redundant: Sequence[Term]) -> dict[Node, str]:
        """Return how each confounder enters the models."""
        notes = {
            name: [
                f"categorical ({listing(v.labels, 6)})" if isinstance(v, Categories) else "numeric"
            ]
            for name, v in self.variables.items()
        }
        for shape in [*self.plan.products, *shapes]:
            if isinstance(shape, Levels):
                notes[shape.column][0] = str(shape)
            else:
                notes[shape.columns[0]].append(str(shape))
        for term in redundant:
            notes[term[0].column].append(f"{term_name(term)} is redundant and left out")
        return {name: ", ".join(parts) for name, parts in notes.items()}
