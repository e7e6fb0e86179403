"""Holding back Ctrl-C while a model is half changed."""

from __future__ import annotations

import signal
from typing import Any


class Uninterrupted:
    """A block that a Ctrl-C does not break: one that arrives meanwhile is delivered at its end."""

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] = ()
        self._handler: Any = signal.getsignal(signal.SIGINT)
        # Only a Python function raises in mid-block, and an enclosing block's does not.
        if not callable(self._handler) or isinstance(self._handler, Uninterrupted):
            self._handler = None
            return
        try:
            signal.signal(signal.SIGINT, self)
        except ValueError:  # Not the main thread, which alone is interrupted.
            self._handler = None

    def __call__(self, *arrival: Any) -> None:
        self._held = arrival

    def __exit__(self, *error: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)
