"""Holding back Ctrl-C while a model is half changed."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver a Ctrl-C that arrives during the block at the block's end."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    held = []
    try:
        signal.signal(signal.SIGINT, lambda *arrival: held.append(arrival))
        holding = True
    except ValueError:  # Not the main thread, which alone is interrupted.
        holding = False
    try:
        yield
    finally:
        if holding:
            signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
