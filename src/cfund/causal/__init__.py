"""Effects with the confounding removed, or the reason why that cannot be done."""

from cfund.causal._adjust import adjust
from cfund.causal._adjust_result import Adjustment, LabelAdjustment
from cfund.causal._backdoor import Objection
from cfund.causal._effect import effect
from cfund.causal._effect_result import Effect
from cfund.causal._errors import NoAdjustmentSetError, NotIdentifiableError, PositivityError
from cfund.causal._estimand import Estimand
from cfund.causal._graph import Graph
from cfund.causal._independence import Independence, IndependenceTest, IndependenceTests
from cfund.causal._report import Estimate

__all__ = [
    "Adjustment",
    "Effect",
    "Estimand",
    "Estimate",
    "Graph",
    "Independence",
    "IndependenceTest",
    "IndependenceTests",
    "LabelAdjustment",
    "NoAdjustmentSetError",
    "NotIdentifiableError",
    "Objection",
    "PositivityError",
    "adjust",
    "effect",
]
