"""`fit`: epochs, validation, early stopping and checkpoints around the trainer's updates."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Seed, flag, integer
from cfund._errors import NonFiniteError
from cfund.nn._io.checkpoints import Progress
from cfund.nn._io.formats import Path
from cfund.nn._module import Module
from cfund.nn._train.batches import Arrays, held_out, labelled
from cfund.nn._train.engine import check_model, needs_two_rows
from cfund.nn._train.history import VALIDATION, History
from cfund.nn._train.interrupts import Uninterrupted
from cfund.nn._train.metrics import Metrics
from cfund.nn._train.optimizers import Adam, Optimizer
from cfund.nn._train.parallel import ranks_of
from cfund.nn._train.progress import Bar
from cfund.nn._train.run_state import RunState
from cfund.nn._train.stopping import EarlyStopping
from cfund.nn._train.trainer import Scorer, Trainer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def fit(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[..., Any],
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
        It returns an array, a tuple or a dict. The state in a recurrent ``y, state`` is left out.
    x, y : array_like, or tuple or dict of them
        Inputs and targets, with samples on axis 0. A tuple `x` is several arguments, and a dict is
        one. Arrays of h5py, Zarr and ``np.memmap`` are read batch by batch. Without `y`, `x` is an
        iterable of batches ``(x, y)`` or ``(x, y, lengths)``, or a function that returns one for
        each epoch.
    loss : callable
        ``loss(output, target)`` returns one number, which is differentiated, or a number and its
        gradient, as `cross_entropy` does. Yours gets every output, and a built-in one the first.
        If it requires an argument `lengths`, it gets the padded output and its lengths.
    optimizer : Optimizer, optional
        ``Adam(model)`` by default.
    epochs : int
        The number of passes over the data, including those of a run that is resumed.
    batch_size, shuffle, drop_last : int, bool, bool
        How arrays are cut into batches, and whether a last, smaller one is left out. A last
        single row joins the batch before it if a BatchNorm could not train on it alone.
    rng : int or numpy.random.Generator, optional
        The source of the order of samples, and of every random draw in the model.
    lengths : array_like of int, optional
        The true length of each padded sequence in `x`. Padding affects no layer, loss or metric.
    truncate : int, optional
        Walk each batch in windows of this many time steps, with an update after each. The state
        is carried on, but no gradient passes between windows. The model must be able to stream.
    clip_norm : float, optional
        Scale the gradients down to this norm where they exceed it.
    validation : tuple or iterable, optional
        ``(x, y)``, ``(x, y, lengths)`` or batches, scored after each epoch.
    metrics : list or dict of callables, optional
        Functions of ``(output, target)``, such as `accuracy`, that score each whole epoch.
        One of your own keeps the epoch's outputs in memory, unless it is `averaged`.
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
        if isinstance(data, Arrays):
            data.join_last_row(lambda: needs_two_rows(model, data.data.first_rows))
        with _noting_validation():
            unseen = None if validation is None else held_out(validation, data, batch_size, epochs)
        scorer = Scorer(model, loss, metrics, truncate, ranks)
        trainer = Trainer(scorer, Adam(model) if optimizer is None else optimizer, clip_norm)
        names = ["loss", *scorer.metrics]
        names += [VALIDATION + name for name in names if unseen]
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
        run = RunState(trainer, rng, checkpoint)
        history, best = run.start(flag(resume, "resume"), names)

        shown, per_epoch = flag(progress, "progress") and ranks.rank == 0, data.count or 0
        with Bar(shown, per_epoch * epochs or None, per_epoch * history.epochs) as bar:
            scores: dict[str, float] = {}
            for number in range(history.epochs + 1, epochs + 1):
                if stopping and stopping.is_over(history):
                    break
                bar.show(f"epoch {number}/{epochs}", scores)
                with run.noise() as noise:
                    scores = trainer.epoch(number, data, run.rng if shuffle else None, noise, bar)
                    if unseen:
                        with _noting_validation():
                            scores |= scorer.score(unseen, VALIDATION, noise)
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
