"""The steps of one epoch: forward, loss, backward and update."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from cfund._checks import Array, integer
from cfund.nn._losses import Loss
from cfund.nn._module import Module
from cfund.nn._train.batches import Batch, Data
from cfund.nn._train.gradients import (
    NonFiniteError,
    as_gradients,
    clip_grad_norm,
    finite_norm,
    positive,
)
from cfund.nn._train.interrupts import Uninterrupted
from cfund.nn._train.metrics import Metric
from cfund.nn._train.optimizers import Optimizer
from cfund.nn._train.parallel import Alone
from cfund.nn._train.passes import Means, Piece, Walker
from cfund.nn._train.progress import Bar


class Scorer:
    """Takes the loss and the metrics of a model over a data set."""

    def __init__(
        self,
        model: Module,
        loss: Loss,
        metrics: Mapping[str, Metric],
        truncate: int | None,
        ranks: Alone,
    ) -> None:
        if not callable(loss):
            raise TypeError(f"loss must be a function such as nn.cross_entropy, got {loss!r}")
        self.model, self.loss, self.metrics, self.ranks = model, loss, metrics, ranks
        self.truncate = None if truncate is None else integer(truncate, "truncate")
        self.walker = Walker(model, self.truncate, ranks)

    def batches(self, data: Data, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over `data`, in step with the other ranks."""
        batches = data.batches(shuffle)
        first = next(batches, None)
        self.ranks.start_pass(first)
        if first is None:
            raise self.ranks.together(ValueError("the data has yielded no batch with a sample"))
        yield from itertools.chain([first], batches)
        self.ranks.end_pass()

    def score(self, data: Data, prefix: str = "") -> dict[str, float]:
        """Return the means over `data`, by inference."""
        means = Means(self.loss, self.metrics)
        for batch in self.batches(data):
            for piece in self.walker.pieces(batch):
                output, target, _ = self.ranks.join(piece and piece.scored)
                if output.size:
                    means.add(output, target)
        return means.result(prefix)


class Trainer:
    """Updates a model batch by batch. Whatever stops it, the model is as a whole step left it."""

    def __init__(self, scorer: Scorer, optimizer: Optimizer, clip_norm: float | None) -> None:
        self.scorer, self.model, self.ranks = scorer, scorer.model, scorer.ranks
        if not callable(getattr(optimizer, "step", None)) or isinstance(optimizer, type):
            raise TypeError(f"optimizer must be one such as nn.Adam(model), got {optimizer!r}")
        if getattr(optimizer, "model", self.model) is not self.model:
            raise ValueError(
                "optimizer belongs to another model; build it on this one, and freeze the layers "
                "that should not change"
            )
        if not self.model.parameters():
            raise ValueError("model has no parameters to train: it has none, or all are frozen")
        self.optimizer = optimizer
        self.clip_norm = None if clip_norm is None else positive(clip_norm, "clip_norm")
        self.steps = getattr(optimizer, "steps", 0)
        self._statistics: list[tuple[Module, str, Array]] = []

    def epoch(
        self,
        number: int,
        data: Data,
        shuffle: np.random.Generator | None,
        noise: np.random.Generator | None,
        bar: Bar,
    ) -> dict[str, float]:
        """Train on one pass over `data`, with dropout from `noise`, and return the mean scores."""
        means = Means(self.scorer.loss, self.scorer.metrics)
        modules = self.model.named_modules().values()
        self._statistics = [(m, name, m._arrays[name]) for m in modules for name in m._buffers]
        self.steps = getattr(self.optimizer, "steps", self.steps)
        options: dict[str, Any] = {"record": True, "training": True, "rng": noise}
        try:
            for index, batch in enumerate(self.scorer.batches(data, shuffle), 1):
                for piece in self.scorer.walker.pieces(batch, **options):
                    self._step(piece, means, f"epoch {number}, batch {index}")
                    del piece  # Or its activations would outlast the next forward pass.
                bar.advance()
        except BaseException:
            self._undo_statistics()
            raise
        return means.result()

    def _step(self, piece: Piece | None, means: Means, place: str) -> None:
        output, target, own = self.ranks.join(piece and piece.scored)
        if not output.size:
            return
        value, dy = means.add(output, target)
        grads = piece.gradients(dy[own]) if piece and math.isfinite(value) else None
        value, grads = self.ranks.total(value, grads)
        try:
            if not math.isfinite(value):
                raise NonFiniteError(f"the loss is {value}")
            if self.clip_norm is not None:
                grads = clip_grad_norm(grads, self.clip_norm)[0]
            elif not isinstance(self.optimizer, Optimizer):  # Ours check for themselves.
                finite_norm(as_gradients(grads))
            with Uninterrupted():
                self.optimizer.step(grads)
                self.steps += 1
                self._statistics = [(m, name, m._arrays[name]) for m, name, _ in self._statistics]
        except NonFiniteError as error:
            self._undo_statistics()
            self.ranks.take_first_state(statistics_only=True)
            self._statistics = []
            raise self.ranks.together(
                NonFiniteError(
                    f"training has stopped at step {self.steps + 1} ({place}), since {error}. The "
                    "model is as it was before that step. Look for NaN in the data, or try a lower "
                    "lr or clip_norm="
                )
            ) from None

    def _undo_statistics(self) -> None:
        """Take back what the forward pass of an unfinished step did to the running statistics."""
        with Uninterrupted():
            for module, name, array in self._statistics:
                setattr(module, name, array)
