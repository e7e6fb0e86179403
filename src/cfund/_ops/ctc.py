"""Connectionist temporal classification: the chance of a text, summed over its alignments."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Axes, Mixed, Shape
from cfund._core.op import Gradients, Needs, Op
from cfund._native import plan_ctc, seal
from cfund._ops.floats import floats


class CTC(Op):
    """``-log p(labels)`` for each record of log-probabilities of (steps, batch, classes)."""

    labels: Array  # (batch, longest)
    steps: Array  # of each record
    counts: Array  # of each record's labels
    blank: int

    def _losses(self, log_probs: Array, with_gradient: bool) -> Any:
        x = np.ascontiguousarray(floats(log_probs))
        kernel = plan_ctc(x.dtype, x.shape, self.labels.shape[1], self.blank, with_gradient)
        integers = self.labels, self.steps, self.counts
        return kernel(x, *[np.ascontiguousarray(array, np.intp) for array in integers])

    def run(self, log_probs: Array) -> Array:
        losses: Array = self._losses(log_probs, False)
        return losses

    def record(self, needs: Needs, log_probs: Array) -> tuple[Array, Any]:
        losses, slopes = self._losses(log_probs, True)
        return seal(losses), slopes

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return [saved * dy[:, None]]

    def axes(self, shape: Shape) -> Axes:
        return [[Mixed("take a CTC loss over"), 0, Mixed("take a CTC loss over")]]
