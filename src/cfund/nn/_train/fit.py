"""`fit`: epochs, validation, early stopping and checkpoints around the trainer's steps."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Seed, flag, generator, integer
from cfund.nn._io.checkpoints import Progress, generators, progress_in, restore, snapshot
from cfund.nn._io.formats import Path, file_format, read_arrays, write_arrays
from cfund.nn._losses import Loss
from cfund.nn._module import Module
from cfund.nn._train.batches import Arrays, Data, is_array, labelled
from cfund.nn._train.gradients import NonFiniteError
from cfund.nn._train.history import VALIDATION, History
from cfund.nn._train.interrupts import Uninterrupted
from cfund.nn._train.metrics import Metrics, by_name
from cfund.nn._train.optimizers import Adam, Optimizer
from cfund.nn._train.parallel import ranks_of
from cfund.nn._train.passes import check_model, needs_two_rows
from cfund.nn._train.progress import Bar
from cfund.nn._train.stopping import EarlyStopping
from cfund.nn._train.trainer import Scorer, Trainer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def fit(
    model: Module,
    x: Any,
    y: ArrayLike | None = None,
    *,
    loss: Loss,
    optimizer: Optimizer | None = None,
    epochs: int = 1,
    batch_size: int = 64,
    shuffle: bool = True,
    drop_last: bool = False,
    rng: Seed = None,
    lengths: ArrayLike | None = None,
    truncate: int | None = None,
    clip_norm: float | None = None,
    validation: Any = None,
    metrics: Metrics = None,
    patience: int | None = None,
    monitor: str = "val_loss",
    mode: str | None = None,
    checkpoint: Path | None = None,
    resume: bool = False,
    callback: Callable[[History], bool | None] | None = None,
    progress: bool = True,
    comm: Any = None,
) -> History:
    """Train a model by gradient descent on batches.

    Parameters
    ----------
    model : Module
        Of several outputs, such as a recurrent layer's ``y, state``, the first is scored.
    x, y : array_like
        Inputs and targets, with samples on axis 0. A ``np.memmap`` is read batch by batch. `x` may
        be a tuple of arrays, for a model with several inputs. Without `y`, `x` is an iterable of
        batches ``(x, y)`` or ``(x, y, lengths)``, or a function that returns one for each epoch.
    loss : callable
        ``loss(output, target)`` returns a number and its gradient, as `cross_entropy` does. Set
        its options with ``functools.partial``.
    optimizer : Optimizer, optional
        ``Adam(model)`` by default.
    epochs : int
        The number of passes over the data, including those of a run that is resumed.
    batch_size, shuffle, drop_last : int, bool, bool
        How arrays are cut into batches, and whether a last, smaller one is left out. A last
        single row joins the batch before it if a BatchNorm could not train on it alone.
    rng : int or numpy.random.Generator, optional
        The source of the order of samples, and of dropout.
    lengths : array_like of int, optional
        The true length of each padded sequence. Padding affects no layer, loss or metric.
    truncate : int, optional
        Walk each batch in windows of this many steps, with an update after each. The state is
        carried on, but no gradient passes between windows. The model must be able to stream.
    clip_norm : float, optional
        Scale the gradients down to this norm where they exceed it.
    validation : tuple or iterable, optional
        ``(x, y)``, ``(x, y, lengths)`` or batches, scored after each epoch.
    metrics : list or dict of callables, optional
        Functions of ``(output, target)``, such as `accuracy`, to average over the batches.
    patience : int, optional
        Stop once `monitor` has not improved for this many epochs. At the end the model gets back
        the weights of its best epoch.
    monitor, mode : str
        A name in the history, and for a metric of your own whether ``"min"`` or ``"max"`` is best.
    checkpoint : str or path-like, optional
        A ``.npz`` or ``.safetensors`` file that is replaced after each epoch.
    resume : bool
        Go on from `checkpoint` if it exists, with the same bits as an unbroken run. Otherwise an
        existing checkpoint is an error, so that none is lost.
    callback : callable, optional
        Called with the history after each epoch. It stops training by returning True.
    progress : bool
        Show a progress bar on standard error.
    comm : mpi4py communicator, optional
        Divide each batch among its ranks, which all pass the same data and options. They start
        from the state of rank 0, and end with one state.

    Returns
    -------
    History
        The loss and the metrics of each epoch.

    Raises
    ------
    NonFiniteError
        If a loss or a gradient is NaN or infinite. As after Ctrl-C, the model is left as the last
        finished step made it.

    Examples
    --------
    >>> from cfund import nn
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> line = nn.Linear(1, 1, rng=0)
    >>> sgd = nn.SGD(line, lr=0.5)
    >>> history = nn.fit(line, x, 3 * x, loss=nn.mse_loss, optimizer=sgd, epochs=40, progress=False)
    >>> round(line.weight.item(), 3), history["loss"][-1] < 1e-9
    (3.0, True)
    """
    with ranks_of(comm, model) as ranks:
        check_model(model)
        epochs = integer(epochs, "epochs")
        shuffle, drop_last = flag(shuffle, "shuffle"), flag(drop_last, "drop_last")
        data = labelled(
            x, y, lengths, "x", batch_size=batch_size, passes=epochs, drop_last=drop_last
        )
        if isinstance(data, Arrays) and data.ends_in_one_row and needs_two_rows(model, data.data):
            data.join_last_row()
        held_out = None if validation is None else _validation(validation, batch_size, epochs)
        scorer = Scorer(model, loss, by_name(metrics, loss), truncate, ranks)
        trainer = Trainer(scorer, Adam(model) if optimizer is None else optimizer, clip_norm)
        names = ["loss", *scorer.metrics]
        names += [VALIDATION + name for name in names if held_out]
        stopping = None if patience is None else EarlyStopping(patience, monitor, mode, names)
        if not (callback is None or callable(callback)):
            raise TypeError(f"callback must be a function of the history, got {callback!r}")
        ranks.check_options(
            epochs=epochs,
            truncate=truncate,
            clip_norm=clip_norm,
            scores=names,
            stopping=stopping and vars(stopping),
        )
        run = _RunState(trainer, rng, checkpoint)
        history, best = run.start(flag(resume, "resume"), names)

        shown, per_epoch = flag(progress, "progress") and ranks.rank == 0, data.count or 0
        with Bar(shown, per_epoch * epochs or None, per_epoch * history.epochs) as bar:
            scores: dict[str, float] = {}
            for number in range(history.epochs + 1, epochs + 1):
                if stopping and stopping.is_over(history):
                    break
                bar.show(f"epoch {number}/{epochs}", scores)
                scores = trainer.epoch(number, data, run.rng if shuffle else None, run.noise(), bar)
                if held_out:
                    with _noting_validation():
                        scores |= scorer.score(held_out, VALIDATION)
                history.append(ranks.from_first(scores.copy))
                bar.show(f"epoch {number}/{epochs}", scores)
                if stopping and stopping.best_epoch(history) == number - 1:
                    best = model.state_dict()
                stop = ranks.any(_is_true(callback and callback(history)))
                run.save(Progress(history, best))
                if stop:
                    break

        if stopping and best:
            with Uninterrupted():
                model.load_state_dict(best)
            history.best_epoch = stopping.best_epoch(history)
        ranks.take_first_state()
        if stopping and all(map(math.isnan, history[monitor])):
            raise ranks.together(
                NonFiniteError(
                    f"{monitor} has been nan in all {history.epochs} epochs, so patience has no "
                    "best one; look for NaN in the data that it is measured on"
                )
            )
    return history


def _is_true(answer: object) -> bool:
    """Tell True from what a callback returns by chance, such as the count from ``file.write``."""
    return answer is True or answer is np.True_


@contextlib.contextmanager
def _noting_validation() -> Iterator[None]:
    """Say which data is meant by an error that speaks of x or y."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error.add_note("This is about the validation data.")
        raise


def _validation(validation: Any, batch_size: int, epochs: int) -> Data:
    """Return the batches of a ``validation=`` argument."""
    if isinstance(validation, numbers.Real):
        raise TypeError(f"validation must be (x, y), got {validation!r}; split the data yourself")
    is_arrays = isinstance(validation, (tuple, list)) and len(validation) in (2, 3)
    if is_arrays and isinstance(validation[1], (tuple, list)):  # Targets, or a second batch?
        is_arrays = is_array(validation[0]) or not any(map(is_array, validation[1]))
    x, y, lengths = (*validation, None)[:3] if is_arrays else (validation, None, None)
    with _noting_validation():
        return labelled(x, y, lengths, "validation", batch_size=batch_size, passes=epochs)


class _RunState:
    """The state of a run beyond its weights: its randomness, and the checkpoint that keeps it."""

    def __init__(self, trainer: Trainer, rng: Seed, checkpoint: Path | None) -> None:
        self.model, self.ranks, self.checkpoint = trainer.model, trainer.ranks, checkpoint
        self.optimizer = trainer.optimizer if isinstance(trainer.optimizer, Optimizer) else None
        if checkpoint is not None and self.optimizer is None:
            raise TypeError("checkpoint needs one of cfund's optimizers, whose state it can save")
        self.rng = generator(rng)
        self._seeds_layers = rng is not None or self.ranks.size > 1

    def start(self, resume: bool, names: list[str]) -> Progress:
        """Take up the checkpoint, if there is one to resume, and the state of rank 0."""
        if resume and self.checkpoint is None:
            raise ValueError("resume needs a checkpoint to resume from")
        progress = Progress(History(), {})
        if self.checkpoint is not None and self.ranks.rank == 0:
            progress = self._read(self.checkpoint, resume, names) or progress
        if self.ranks.size == 1:
            return progress
        arrays = self.ranks.from_first(lambda: self._snapshot(progress))
        restore(arrays, "the state of rank 0", self.model, self.optimizer, self.rng)
        return progress_in(arrays, "the state of rank 0")

    def _read(self, path: Path, resume: bool, names: list[str]) -> Progress | None:
        file_format(path)
        path = os.fspath(path)
        folder = os.path.dirname(os.path.realpath(path))
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise ValueError(f"checkpoint must lie in a folder that can be written, got {path!r}")
        if not os.path.exists(path):
            return None
        if not resume:
            raise FileExistsError(
                f"the checkpoint {path!r} exists: pass resume=True to go on from it, or delete it"
            )
        arrays = read_arrays(path)
        progress = progress_in(arrays, path)
        if list(progress.history) != names:
            raise ValueError(
                f"cannot resume from {path!r}: it has recorded {list(progress.history)}, but this "
                f"run would record {names}"
            )
        restore(arrays, path, self.model, self.optimizer, self.rng)
        return progress

    def _snapshot(self, progress: Progress) -> dict[str, Any]:
        return snapshot(self.model, self.optimizer, self.rng, progress)

    def noise(self) -> np.random.Generator | None:
        """Return this rank's source of dropout for one epoch, or None for the layers' own."""
        if not (self._seeds_layers and generators(self.model)):
            return None
        return np.random.default_rng([int(self.rng.integers(2**63)), self.ranks.rank])

    def save(self, progress: Progress) -> None:
        """Replace the checkpoint, if there is one."""
        if self.checkpoint is not None and self.ranks.rank == 0:
            write_arrays(self.checkpoint, self._snapshot(progress))
