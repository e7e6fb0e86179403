"""Holding back Ctrl-C while a model is half changed."""

from __future__ import annotations

# The wrappers in `signal` look each handler up in an enum, which costs 5% of a small update.
import _signal as signal  # type: ignore[import-not-found]
from typing import Any


class Uninterrupted:
    """A block that a Ctrl-C does not break: one that arrives meanwhile is delivered at its end."""

    _holding = False  # Whether an enclosing block on the main thread does so already.

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] = ()
        self._handler: Any = None
        # Only a handler that is a Python function raises in mid-block.
        if not Uninterrupted._holding and callable(signal.getsignal(signal.SIGINT)):
            try:
                self._handler = signal.signal(signal.SIGINT, self)
            except ValueError:  # Other threads are never interrupted.
                return
            Uninterrupted._holding = True

    def __call__(self, *arrival: Any) -> None:
        self._held = arrival

    def __exit__(self, *error: object) -> None:
        if self._handler is not None:
            Uninterrupted._holding = False
            signal.signal(signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)
