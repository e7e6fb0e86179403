"""Connectionist temporal classification: the chance of a text, summed over its alignments."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._cfund_core import seal
from cfund._checks import FLOAT64, Array
from cfund._core.axes import Axes, Mixed, Shape
from cfund._core.op import Gradients, Needs, Op


class CTC(Op):
    """``-log p(labels)`` for each record of log-probabilities of (steps, batch, classes).

    An alignment walks through the places of the labels with a blank before and after each. At
    every step it stays, moves on by one place, or skips a blank between two different labels.
    """

    labels: Array  # (batch, longest)
    steps: Array  # of each record
    counts: Array  # of each record's labels
    blank: int

    def _places(self) -> Array:
        """Return the class at each place, as (batch, 2 * longest + 1)."""
        places = np.full((len(self.labels), 2 * self.labels.shape[1] + 1), self.blank)
        is_label = np.arange(self.labels.shape[1]) < self.counts[:, None]
        places[:, 1::2] = np.where(is_label, self.labels, self.blank)
        return places

    def _arrivals(self, log_probs: Array, places: Array) -> tuple[Array, Array]:
        """Return the log-chances of arriving at each (step, record, place), and of its class."""
        emitted = np.take_along_axis(log_probs, places[None], 2).astype(FLOAT64)
        emitted[np.arange(len(emitted))[:, None] >= self.steps] = -np.inf
        skips = np.where(places[:, 2:] != places[:, :-2], 0, -np.inf)
        arrivals = np.full((len(emitted) + 1, *places.shape), -np.inf)
        arrivals[0, :, :2] = 0
        for step, here in enumerate(emitted):
            left, after = arrivals[step] + here, arrivals[step + 1]
            after[:, 0] = left[:, 0]
            np.logaddexp(left[:, 1:], left[:, :-1], out=after[:, 1:])
            np.logaddexp(after[:, 2:], left[:, :-2] + skips, out=after[:, 2:])
        return arrivals, emitted

    def _log_chances(self, arrivals: Array) -> Array:
        # An alignment is whole if one more step could take it to the last blank.
        return np.asarray(arrivals[self.steps, np.arange(len(self.steps)), 2 * self.counts])

    def run(self, log_probs: Array) -> Array:
        arrivals, _ = self._arrivals(log_probs, self._places())
        return (0 - self._log_chances(arrivals)).astype(log_probs.dtype)

    def record(self, needs: Needs, log_probs: Array) -> tuple[Array, Any]:
        places, rows = self._places(), np.arange(len(self.steps))
        arrivals, emitted = self._arrivals(log_probs, places)
        chances = self._log_chances(arrivals)

        # The way from a place to the end is the way to it with time and the labels reversed.
        back_steps = np.maximum(self.steps - 1 - np.arange(len(log_probs))[:, None], 0)
        back_places = np.maximum(2 * self.counts[:, None] - np.arange(places.shape[1]), 0)
        onward, _ = self._arrivals(log_probs[back_steps, rows], places[rows[:, None], back_places])
        onward = np.take_along_axis(onward[back_steps, rows], back_places[None], 2)

        total = np.where(np.isneginf(chances), np.inf, chances)  # With no alignment, no gradient.
        visits = arrivals[:-1] + emitted + onward - total[:, None]
        visits[:, np.arange(places.shape[1]) > 2 * self.counts[:, None]] = -np.inf
        cells = np.arange(visits.shape[0] * len(rows)).reshape(-1, len(rows), 1)
        cells = cells * log_probs.shape[2] + places
        slopes = -np.bincount(cells.ravel(), np.exp(visits).ravel(), log_probs.size)
        losses = seal((0 - chances).astype(log_probs.dtype))
        return losses, slopes.reshape(log_probs.shape).astype(log_probs.dtype)

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return [saved * dy[:, None]]

    def axes(self, shape: Shape) -> Axes:
        return [[Mixed("take a CTC loss over"), 0, Mixed("take a CTC loss over")]]
