from typing import final

from cfund._checks import Array

_Activation = tuple[str, float] | None
_Axes = tuple[int, ...]

WINDOWS: tuple[str, ...]

def activate(x: Array, activation: _Activation, addend: Array | None = ...) -> Array: ...
def add(a: Array, b: Array, activation: _Activation = ...) -> Array: ...
def activate_backward(dy: Array, saved: Array, activation: _Activation) -> Array: ...
def dropout(x: Array, rate: float, key: int) -> Array: ...
def softmax(x: Array, axis: int, logarithm: bool) -> Array: ...
def softmax_backward(dy: Array, y: Array, axis: int, logarithm: bool) -> Array: ...

@final
class Resampling:
    def __init__(
        self,
        windows: str,
        input: _Axes,
        output: _Axes,
        *,
        kernel: _Axes = ...,
        stride: _Axes = ...,
        padding: _Axes = ...,
        dilation: _Axes = ...,
        scale: tuple[float, ...] = ...,
        maximum: bool = ...,
        count_padding: bool = ...,
        divisor: float = ...,
    ) -> None: ...
    def forward(
        self, x: Array, record: bool = ..., relu: bool = ...
    ) -> tuple[Array, Array | None]: ...
    def backward(self, dy: Array, winners: Array | None, channels_last: bool) -> Array: ...

@final
class BatchNormalization:
    mean: Array
    variance: Array
    def __init__(
        self,
        x: Array,
        weight: Array | None,
        bias: Array | None,
        eps: float,
        mean: Array | None = ...,
        variance: Array | None = ...,
        lengths: Array | None = ...,
        relu: bool = ...,
    ) -> None: ...
    def forward(self) -> Array: ...
    def backward(
        self, dy: Array, of_input: bool, of_parameters: bool
    ) -> tuple[Array | None, Array | None, Array | None]: ...

def layer_norm(
    x: Array, columns: int, weight: Array | None, bias: Array | None, eps: float
) -> Array: ...
def layer_norm_backward(
    dy: Array, x: Array, columns: int, weight: Array | None, eps: float, of_parameters: bool
) -> tuple[Array, Array | None, Array | None]: ...
