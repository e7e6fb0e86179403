"""The progress bar of `fit` and `predict`."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Self

from cfund._checks import flag


class Bar:
    """Counts batches on standard error. A hidden bar does not import tqdm."""

    def __init__(self, shown: bool, total: int | None, done: int = 0) -> None:
        self._bar = None
        if flag(shown, "progress") and sys.stderr is not None:
            from tqdm.auto import tqdm

            seconds = 0.1 if sys.stderr.isatty() else 2.0  # Each redraw is a line in a log.
            self._bar = tqdm(total=total, initial=done, unit="batch", mininterval=seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self) -> None:
        """Count one batch."""
        if self._bar is not None:
            self._bar.update()

    def show(self, label: str, scores: Mapping[str, float]) -> None:
        """Put `label` before the bar and `scores` after it."""
        if self._bar is not None:
            self._bar.set_description(label, refresh=False)
            text = ", ".join(f"{name}={score:.4g}" for name, score in scores.items())
            self._bar.set_postfix_str(text, refresh=False)
