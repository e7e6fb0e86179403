"""What a run of `fit` holds beyond the weights: its randomness, and its checkpoint."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from cfund._checks import Seed, generator
from cfund.nn._io.checkpoints import Progress, generators, progress_in, read_for, restore, snapshot
from cfund.nn._io.formats import Path, file_format, write_arrays
from cfund.nn._train.history import History
from cfund.nn._train.optimizers import Optimizer
from cfund.nn._train.trainer import Trainer


class RunState:
    """Starts or resumes a run, seeds each epoch, and saves it."""

    def __init__(self, trainer: Trainer, rng: Seed, checkpoint: Path | None) -> None:
        self.model, self.ranks, self.checkpoint = trainer.model, trainer.ranks, checkpoint
        self.optimizer = trainer.optimizer if isinstance(trainer.optimizer, Optimizer) else None
        if checkpoint is not None and self.optimizer is None:
            raise TypeError("checkpoint needs one of cfund's optimizers, whose state it can save")
        self.rng = generator(rng)
        self._is_seeded = rng is not None or self.ranks.size > 1
        self._holds_generators = bool(generators(self.model))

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
        arrays = read_for(self.model, path)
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

    @contextlib.contextmanager
    def noise(self) -> Iterator[np.random.Generator | None]:
        """Give this rank's source of the model's random draws for one epoch, if it is seeded."""
        if not self._is_seeded:
            yield None
        elif self._holds_generators:
            yield np.random.default_rng([_draw(self.rng), self.ranks.rank])
        else:
            # Whether such a model draws is not known, and must not change the order of samples.
            seed = _peek(self.rng)
            noise = np.random.default_rng([seed, self.ranks.rank])
            unused = noise.bit_generator.state
            yield noise
            if self.ranks.any(noise.bit_generator.state != unused) and _peek(self.rng) == seed:
                _draw(self.rng)  # Nothing was shuffled, and the next epoch needs another seed.

    def save(self, progress: Progress) -> None:
        """Replace the checkpoint, if there is one."""
        if self.checkpoint is not None and self.ranks.rank == 0:
            write_arrays(self.checkpoint, self._snapshot(progress))


def _draw(rng: np.random.Generator) -> int:
    return int(rng.integers(2**63))


def _peek(rng: np.random.Generator) -> int:
    """Return what `_draw` would, and leave `rng` as it is."""
    state = rng.bit_generator.state
    value = _draw(rng)
    rng.bit_generator.state = state
    return value
