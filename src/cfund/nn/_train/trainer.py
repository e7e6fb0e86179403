"""One pass over the data: scoring a model, and training it update by update."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cfund._checks import integer
from cfund._errors import NonFiniteError
from cfund.nn._module import Module
from cfund.nn._train.batches import Batch, Data
from cfund.nn._train.engine import Buffers, buffer_reader
from cfund.nn._train.gradients import (
    as_gradients,
    clip_grad_norm,
    finite_norm,
    positive,
)
from cfund.nn._train.interrupts import Uninterrupted
from cfund.nn._train.metrics import Metrics, by_name
from cfund.nn._train.optimizers import Optimizer
from cfund.nn._train.outputs import Runner
from cfund.nn._train.parallel import Ranks
from cfund.nn._train.progress import Bar
from cfund.nn._train.scores import Objective, Scoring, Tally, size_of
from cfund.nn._train.shares import Share, Windows, in_one_piece


class Scorer:
    """Takes the loss and the metrics of a model over a data set."""

    def __init__(
        self,
        model: Module,
        loss: Callable[..., Any],
        metrics: Metrics,
        truncate: int | None,
        ranks: Ranks,
    ) -> None:
        self.model, self.loss, self.ranks = model, Objective(loss, model), ranks
        self.metrics = {name: Scoring(metric) for name, metric in by_name(metrics, loss).items()}
        self._runner = Runner(model, first_only=self.loss.is_built_in)
        self._windows = None
        if truncate is not None:
            self._windows = Windows(self._runner, integer(truncate, "truncate"))

    def batches(self, data: Data, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over `data`, in step with the other ranks."""
        batches = data.batches(shuffle)
        first = next(batches, None)
        self.ranks.start_pass(first)
        if first is None:
            raise self.ranks.together(ValueError("the data has yielded no batch with a sample"))
        yield from itertools.chain([first], batches)
        self.ranks.end_pass()

    def shares(self, batch: Batch, **options: Any) -> Iterator[Share | None]:
        """Yield this rank's share of each update. `options` are those of `engine.forward`."""
        mine = self.ranks.rows_of(batch)
        if self._windows is None:
            yield in_one_piece(self._runner, batch, mine, **options)
        else:
            yield from self._windows.shares(batch, mine, **options)

    def score(
        self, data: Data, prefix: str = "", noise: np.random.Generator | None = None
    ) -> dict[str, float]:
        """Return the scores over `data`, by inference, with random draws from `noise`."""
        tally = Tally(self.loss, self.metrics)
        for batch in self.batches(data):
            for share in self.shares(batch, rng=noise):
                pair = self.ranks.gather(share and share.pair)
                if size_of(pair):
                    tally.add(pair)
            tally.end_batch()
        return tally.result(prefix)


class Trainer:
    """Updates a model batch by batch. Whatever stops it, the model is as an update left it."""

    def __init__(self, scorer: Scorer, optimizer: Optimizer, clip_norm: float | None) -> None:
        self.scorer, self.model, self.ranks = scorer, scorer.model, scorer.ranks
        if not callable(getattr(optimizer, "step", None)) or isinstance(optimizer, type):
            raise TypeError(f"optimizer must be one such as nn.Adam(model), got {optimizer!r}")
        # A compiled model shares its attributes with the one that it was made of.
        if vars(getattr(optimizer, "model", self.model)) is not vars(self.model):
            raise ValueError(
                "optimizer belongs to another model; build it on this one, and freeze the layers "
                "that should not change"
            )
        if not self.model.parameters():
            raise ValueError("model has no parameters to train: it has none, or all are frozen")
        self.optimizer = optimizer
        self.clip_norm = None if clip_norm is None else positive(clip_norm, "clip_norm")
        self._updates = getattr(optimizer, "steps", 0)
        self._read_buffers = buffer_reader(self.model)
        self._buffers: Buffers = []  # As the last update left them.

    def epoch(
        self,
        number: int,
        data: Data,
        shuffle: np.random.Generator | None,
        noise: np.random.Generator | None,
        bar: Bar,
    ) -> dict[str, float]:
        """Train on one pass over `data`, with random draws from `noise`, and return the scores."""
        tally = Tally(self.scorer.loss, self.scorer.metrics)
        self._read_buffers = buffer_reader(self.model)  # A callback may have swapped a layer.
        self._buffers = self._read_buffers()
        self._updates = getattr(self.optimizer, "steps", self._updates)
        try:
            for index, batch in enumerate(self.scorer.batches(data, shuffle), 1):
                for share in self.scorer.shares(batch, training=True, rng=noise):
                    self._update(share, tally, number, index)
                    del share  # Or its activations would outlast the next forward pass.
                tally.end_batch()
                bar.advance()
        except BaseException:
            self._restore_buffers()
            raise
        return tally.result()

    def _update(self, share: Share | None, tally: Tally, epoch: int, batch: int) -> None:
        pair = self.ranks.gather(share and share.pair)
        if not size_of(pair):
            return
        value, seeds, direct = tally.add(pair, needs_gradient=True)
        grads = None
        if share and math.isfinite(value):
            grads = share.backward(self.ranks.own_rows(seeds, share.pair))
        value, grads = self.ranks.total(value, grads)
        if direct and math.isfinite(value):  # After the sum, since each rank has the whole loss.
            grads = grads | {name: grads[name] + part for name, part in direct.items()}
        try:
            if not math.isfinite(value):
                raise NonFiniteError(f"the loss is {value}")
            if self.clip_norm is not None:
                grads = clip_grad_norm(grads, self.clip_norm)[0]
            elif not isinstance(self.optimizer, Optimizer):  # Ours check for themselves.
                finite_norm(as_gradients(grads))
            with Uninterrupted():
                self.optimizer.step(grads)
                self._updates += 1
                self._buffers = self._read_buffers()
        except NonFiniteError as error:
            self._restore_buffers()
            self.ranks.take_first_state(buffers_only=True)
            self._buffers = []
            raise self.ranks.together(
                NonFiniteError(
                    f"training has stopped at step {self._updates + 1} (epoch {epoch}, batch "
                    f"{batch}), since {error}. The model is as it was before that step. Look for "
                    "NaN in the data, or try a lower lr or clip_norm="
                )
            ) from None

    def _restore_buffers(self) -> None:
        """Take back what the forward pass of an unfinished update did to the buffers."""
        with Uninterrupted():
            for module, name, array in self._buffers:
                setattr(module, name, array)
