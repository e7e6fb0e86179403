"""Connectionist temporal classification: the chance of a text, summed over its alignments."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Axes, Mixed, Shape
from cfund._core.op import Gradients, Needs, Op
from cfund._native import (
    Kernel,
    dense,
    dense_strides,
    empty_like,
    get_num_threads,
    plan_ctc,
    plan_map,
    seal,
)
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
        dx = empty_like(saved)
        _plan_scaling(dx.dtype, dx.shape, get_num_threads()).run(saved, dense(dy, False), dx)
        return [dx]

    def axes(self, shape: Shape) -> Axes:
        return [[Mixed("take a CTC loss over"), 0, Mixed("take a CTC loss over")]]


@functools.lru_cache(maxsize=64)
def _plan_scaling(dtype: np.dtype[Any], shape: Shape, threads: int) -> Kernel:
    """Plan to multiply each record of (steps, batch, classes) by its own number."""
    strides, product = dense_strides(shape, 1, False), ("multiply", (0, 1), 0.0)
    return plan_map(dtype, shape, [strides, (0, 1, 0)], [product], [(2, strides)], threads)
