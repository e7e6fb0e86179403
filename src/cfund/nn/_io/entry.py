"""What each file format tells of an array before it is unpacked."""

from collections.abc import Callable
from typing import NamedTuple

from cfund._checks import Array


class Entry(NamedTuple):
    """An array in an open file."""

    shape: tuple[int, ...]
    read: Callable[[], Array]
    is_alias: bool = False  # whether it is a further name of another entry
