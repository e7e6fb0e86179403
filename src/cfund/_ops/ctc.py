"""Connectionist temporal classification: the chance of a text, summed over its alignments."""

from __future__ import annotations

from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import Axes, Mixed, Shape
from cfund._core.op import Gradients, Needs, Op
from cfund._native import seal
from cfund._ops.activations import Activate

_SOFTPLUS = Activate(("softplus", 1.0))


def _log_add(a: Array, b: Array, out: Array) -> None:
    """Do `np.logaddexp`, several times as fast."""
    np.maximum(a, b, out=out)
    out += _SOFTPLUS.run(np.fmax(np.minimum(a, b) - out, -np.inf))  # Two infinities give NaN.


class CTC(Op):
    """``-log p(labels)`` for each record of log-probabilities of (steps, batch, classes).

    An alignment walks through pairs of places, a blank and then a label, and ends on a last blank.
    At every step it stays, moves on by one place, or skips a blank between two different labels.
    """

    labels: Array  # (batch, longest)
    steps: Array  # of each record
    counts: Array  # of each record's labels
    blank: int

    def _classes(self, labels: Array) -> Array:
        """Return the class at each place, as (blank or label, pair, record)."""
        classes = np.full((2, labels.shape[1] + 1, len(labels)), self.blank)
        classes[1, :-1] = labels.T
        return classes

    def _arrivals(self, log_probs: Array, classes: Array) -> tuple[Array, Array]:
        """Return the log-chances of arriving at each step and place, and of the class there."""
        size, batch, count = log_probs.shape
        is_step = np.arange(size)[:, None, None] < self.steps[:, None]
        rows = np.where(is_step, log_probs, np.float64(-np.inf)).reshape(size, batch * count)
        emitted = rows.take(np.arange(batch) * count + classes, 1)
        may_skip = classes[1] != np.roll(classes[1], 1, 0)
        arrivals = np.full((size + 1, *classes.shape), -np.inf)
        arrivals[0, :, 0] = 0
        with np.errstate(invalid="ignore"):
            for step, here in enumerate(emitted):
                (blanks, labels), (to_blanks, to_labels) = arrivals[step] + here, arrivals[step + 1]
                to_blanks[0] = blanks[0]
                _log_add(blanks[1:], labels[:-1], to_blanks[1:])
                _log_add(labels, np.where(may_skip, to_blanks, blanks), to_labels)
        return arrivals, emitted

    def _log_chances(self, arrivals: Array) -> Array:
        # An alignment is whole if one more step could take it to the last blank.
        return np.asarray(arrivals[self.steps, 0, self.counts, np.arange(len(self.steps))])

    def run(self, log_probs: Array) -> Array:
        arrivals, _ = self._arrivals(log_probs, self._classes(self.labels))
        return (0 - self._log_chances(arrivals)).astype(log_probs.dtype)

    def record(self, needs: Needs, log_probs: Array) -> tuple[Array, Any]:
        classes, records = self._classes(self.labels), np.arange(len(self.steps))
        arrivals, emitted = self._arrivals(log_probs, classes)
        chances = self._log_chances(arrivals)

        # The way from a place to the end is the way to it with time and the labels reversed.
        kinds, pairs = np.arange(2)[:, None, None], np.arange(classes.shape[1])[:, None]
        back_pairs = self.counts - kinds - pairs  # Negative after a record's last place.
        back_steps = np.maximum(self.steps - 1 - np.arange(len(log_probs))[:, None], 0)
        back_places = np.ravel_multi_index((kinds, back_pairs, records), classes.shape, "clip")
        onward, _ = self._arrivals(log_probs[back_steps, records], classes.take(back_places))
        visits = onward.take(back_steps[:, None, None] * classes.size + back_places)

        total = np.where(np.isneginf(chances), np.inf, chances)  # With no alignment, no gradient.
        visits += arrivals[:-1]
        visits += emitted
        visits -= np.where(back_pairs < 0, np.inf, total)
        shares = np.exp(visits.astype(log_probs.dtype, copy=False))
        rows = np.arange(len(log_probs) * len(records)).reshape(len(log_probs), 1, 1, len(records))
        cells = rows * log_probs.shape[2] + classes
        slopes = -np.bincount(cells.ravel(), shares.ravel(), log_probs.size)
        losses = seal((0 - chances).astype(log_probs.dtype))
        return losses, slopes.reshape(log_probs.shape).astype(log_probs.dtype)

    def vjp(self, dy: Array, saved: Array, needs: Needs) -> Gradients:
        return [saved * dy[:, None]]

    def axes(self, shape: Shape) -> Axes:
        return [[Mixed("take a CTC loss over"), 0, Mixed("take a CTC loss over")]]
