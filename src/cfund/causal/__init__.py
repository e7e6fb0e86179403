"""Effects with the confounding removed, or the reason why that cannot be done."""

from cfund.causal._adjust.adjust import adjust
from cfund.causal._adjust.result import Adjustment, LabelAdjustment
from cfund.causal._effects.adjusted_result import Contrast, Effect
from cfund.causal._effects.effect import effect
from cfund.causal._effects.instrument import InstrumentEffect
from cfund.causal._errors import (
    NoAdjustmentSetError,
    NotIdentifiableError,
    PositivityError,
    WeakInstrumentError,
)
from cfund.causal._graphs.backdoor import Objection
from cfund.causal._graphs.estimand import Estimand
from cfund.causal._graphs.graph import Graph, Instrument
from cfund.causal._graphs.independence import Independence, IndependenceTest, IndependenceTests
from cfund.causal._report import Estimate

__all__ = [
    "Adjustment",
    "Contrast",
    "Effect",
    "Estimand",
    "Estimate",
    "Graph",
    "Independence",
    "IndependenceTest",
    "IndependenceTests",
    "Instrument",
    "InstrumentEffect",
    "LabelAdjustment",
    "NoAdjustmentSetError",
    "NotIdentifiableError",
    "Objection",
    "PositivityError",
    "WeakInstrumentError",
    "adjust",
    "effect",
]
