from collections.abc import Callable, Iterable
from typing import TypeVar

from cfund._checks import Array

_Task = TypeVar("_Task")

BOUNDARIES: tuple[str, ...]
NARROW: int
MAX_RANK: int

def direct(
    x: Array,
    kernel: Array,
    first: tuple[int, ...],
    shape: tuple[int, ...],
    boundary: str,
    batch: int,
    out: Array | None = ...,
) -> Array: ...
def direct_cycles(
    x: Array, kernel: Array, first: tuple[int, ...], shape: tuple[int, ...], batch: int
) -> float: ...
def shortcut(
    a: object,
    kernel: object,
    mode: object,
    method: object,
    axes: object,
    boundary: object,
    max_lag: object,
    flip: bool,
) -> Array | None: ...
def value_range(array: Array) -> tuple[float, float]: ...
def census(array: Array, limits: tuple[float, ...]) -> tuple[int, ...]: ...
def filter_spectra(x: Array, kernel: Array) -> None: ...
def run_tasks(
    function: Callable[[_Task, int], object], tasks: Iterable[_Task], workers: int
) -> None: ...
