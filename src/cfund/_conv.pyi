from typing import final

from cfund._checks import Array

FORWARD: int
TRANSPOSED: int
WEIGHT_GRADIENT: int

@final
class Weights: ...

@final
class Plan:
    def __new__(
        cls,
        which: int,
        single: bool,
        x_shape: tuple[int, ...],
        y_shape: tuple[int, ...],
        kernel: tuple[int, ...],
        stride: tuple[int, ...],
        dilation: tuple[int, ...],
        pad: tuple[int, ...],
        groups: int,
        direct: bool,
        source_channels_last: bool,
        target_channels_last: bool,
        prepacked: bool,
    ) -> Plan: ...
    @property
    def packing(self) -> tuple[object, ...]: ...
    @property
    def algorithm(self) -> str: ...
    def prepare(
        self, weight: Array, bias: Array | None, activation: tuple[str, float] | None
    ) -> Weights: ...
    def run(self, source: Array, weights: Weights) -> Array: ...
    def weight_gradient(
        self, x: Array, dy: Array, with_bias: bool
    ) -> tuple[Array, Array | None]: ...
