from collections.abc import Sequence
from typing import Any, TypeAlias, final

from cfund._checks import Array

_State: TypeAlias = tuple[Array | None, ...]

GATES: dict[str, int]

@final
class Stack:
    def __new__(
        cls, cell: str, weights: Sequence[Sequence[Sequence[Array]]], batch_first: bool
    ) -> Stack: ...
    def try_infer(self, x: object, state: object) -> tuple[Array, Any] | None: ...
    def infer(
        self, x: Array, state: _State, lengths: Array | None, keep_y: bool, keep_cells: bool
    ) -> tuple[Array | None, Any, Array | None]: ...
    def record(
        self,
        index: int,
        x: Array,
        first: _State,
        last: _State,
        lengths: Array | None,
        keep_cells: bool,
    ) -> Tape: ...

@final
class Tape:
    @property
    def y(self) -> Array: ...
    @property
    def cells(self) -> Array | None: ...
    def backward(
        self,
        dy: Array | None,
        dcells: Array | None,
        dlast: _State,
        dfirst: _State,
        truncate: int,
        need_dx: bool,
        need_dw: bool,
        need_flow: bool,
    ) -> tuple[Array | None, list[Array], Array | None]: ...
