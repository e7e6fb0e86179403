from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeAlias, TypeVar, final

import numpy as np
from numpy.typing import DTypeLike

from cfund._checks import Array

MAX_THREADS: int
NORM_MAX_WINDOW: int
SATURATED_SLOPE: float
ACTIVATIONS: dict[str, int]

_Activation: TypeAlias = tuple[str, float] | None
_Axes: TypeAlias = tuple[int, ...]
_Layout: TypeAlias = _Axes | bool  # Strides in bytes; or no gaps, and whether channels are last.

@final
class Block: ...

def supported_isas() -> list[str]: ...
def isa() -> str: ...
def has_bfloat16() -> bool: ...
def get_num_threads() -> int: ...
def set_num_threads(threads: int) -> None: ...
def empty(shape: Sequence[int], dtype: DTypeLike, channels_last: bool = ...) -> Array: ...
def dense_strides(shape: Sequence[int], itemsize: int, channels_last: bool) -> _Axes: ...
def empty_like(array: Array) -> Array: ...
def is_channels_last(array: Array) -> bool: ...
def seal(array: Array) -> Array: ...
def is_sealed(array: Array) -> bool: ...
def retain(array: Array) -> Array: ...

# kernel.pxi

@final
class Kernel:
    @property
    def name(self) -> str: ...
    @property
    def algorithm(self) -> str: ...
    @property
    def flops(self) -> float: ...
    @property
    def cycles(self) -> float: ...
    @property
    def workers(self) -> int: ...
    @property
    def workspace_bytes(self) -> int: ...
    @property
    def packing(self) -> int: ...
    @property
    def arrays(self) -> list[tuple[str, int, bool, bool]]: ...
    @property
    def outputs(self) -> tuple[tuple[_Axes, DTypeLike, bool], ...]: ...
    @property
    def writes(self) -> list[bool]: ...
    def packer(self) -> Kernel: ...
    def run(self, *arrays: Array | None) -> None: ...
    def __call__(self, *inputs: Array | None) -> Any: ...

# copy.pxi

def copy(array: Array, channels_last: bool) -> Array: ...
def dense(array: Array, channels_last: bool) -> Array: ...
def copy_into(place: Array, array: Array) -> None: ...

# conv.pxi

FORWARD: int
TRANSPOSED: int
WEIGHT_GRADIENT: int

def plan_sequence(
    arrays: Iterable[tuple[_Axes, np.dtype[Any], _Axes, bool]],
    steps: Iterable[tuple[Kernel, Iterable[tuple[int, int]]]],
    scratch_bytes: int = ...,
    side_by_side: bool = ...,
    threads: int = ...,
) -> Kernel: ...

L2_BYTES: int
NOWHERE: int
SCRATCH: int

@final
class Views:
    def __new__(cls, parts: Iterable[tuple[int, _Axes, DTypeLike, _Axes]]) -> Self: ...
    def __call__(self, whole: Array) -> list[Array]: ...

@final
class Runner:
    def __new__(cls, stages: Iterable[Any], forms: Iterable[Any], first_made: int) -> Self: ...
    def run(self, table: list[Any]) -> list[Any]: ...

@final
class Guard:
    def __new__(
        cls,
        items: Iterable[tuple[Any, Any, Any]],
        sizes: Iterable[tuple[Any, int]] = ...,
        tests: Iterable[Callable[[], bool]] = ...,
    ) -> Self: ...
    def holds(self) -> bool: ...

@final
class Shortcut:
    def __new__(
        cls,
        runner: Runner,
        examples: Iterable[Array],
        bound: Iterable[Array],
        guard: Guard,
        finish: Callable[[list[Array]], Any] | None,
        chosen: Iterable[tuple[int, bytes]] = (),
    ) -> Self: ...
    def run(self, arguments: tuple[Any, ...]) -> Any: ...

def plan_conv(
    which: int,
    dtype: DTypeLike,
    x_shape: _Axes,
    y_shape: _Axes,
    source: _Layout,
    target: _Layout,
    *,
    kernel: _Axes = ...,
    stride: _Axes = ...,
    dilation: _Axes = ...,
    pad: _Axes = ...,
    groups: int = ...,
    activation: _Activation = ...,
    direct: bool = ...,
    prepacked: bool = ...,
    inference: bool = ...,
    addend: _Layout | None = ...,
    scales: bool = ...,
    adds_last: bool = ...,
    bfloat16: bool = ...,
    threads: int = ...,
) -> Kernel: ...

# map.pxi

MAP_MAX_RANK: int
MAP_MAX_OPERANDS: int
MAP_MAX_INSTRUCTIONS: int

def plan_map(
    dtype: DTypeLike,
    shape: Sequence[int],
    inputs: Sequence[Sequence[int]],
    instructions: Sequence[tuple[str, Sequence[int], float]],
    outputs: Sequence[tuple[int, Sequence[int]]],
    threads: int = ...,
) -> Kernel: ...

# layers.pxi

def plan_dropout(
    dtype: DTypeLike, shape: _Axes, channels_last: bool, rate: float, threads: int = ...
) -> Kernel: ...
def plan_softmax(
    dtype: DTypeLike,
    shape: _Axes,
    channels_last: bool,
    axis: int,
    logarithm: bool,
    backward: bool = ...,
    threads: int = ...,
) -> Kernel: ...
def activate(x: Array, activation: _Activation, addend: Array | None = ...) -> Array: ...
def add(a: Array, b: Array, activation: _Activation = ...) -> Array: ...
def activate_backward(dy: Array, saved: Array, activation: _Activation) -> Array: ...
def dropout(x: Array, rate: float, key: int) -> Array: ...
def softmax(x: Array, axis: int, logarithm: bool) -> Array: ...
def softmax_backward(dy: Array, y: Array, axis: int, logarithm: bool) -> Array: ...

# resample.pxi

WINDOWS: dict[str, int]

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
    def plan(
        self,
        dtype: DTypeLike,
        samples: int,
        channels: int,
        channels_last: bool,
        relu: bool = ...,
        backward: bool = ...,
        threads: int = ...,
        x_pitch: int = ...,
        y_pitch: int = ...,
    ) -> Kernel: ...
    def forward(
        self, x: Array, record: bool = ..., relu: bool = ...
    ) -> tuple[Array, Array | None]: ...
    def backward(self, dy: Array, winners: Array | None, channels_last: bool) -> Array: ...

# normalize.pxi

def plan_batch_norm(
    dtype: DTypeLike,
    shape: _Axes,
    channels_last: bool,
    eps: float,
    measure: bool,
    activation: _Activation = ...,
    backward: bool = ...,
    momentum: float | None = ...,
    pitches: _Axes = ...,
    threads: int = ...,
    sample_groups: int = ...,
    has_output: bool = ...,
    window: _Axes = ...,
) -> Kernel: ...
def plan_layer_norm(
    dtype: DTypeLike,
    shape: _Axes,
    columns: int,
    eps: float,
    backward: bool = ...,
    keeps_mean: bool = ...,
    threads: int = ...,
) -> Kernel: ...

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
        activation: _Activation = ...,
        sample_groups: int = ...,
    ) -> None: ...
    def forward(self) -> Array: ...
    def track(
        self, running: tuple[Array, ...] | None, momentum: float | None
    ) -> tuple[Array, tuple[Array, ...], int | None]: ...
    def backward(
        self, dy: Array, of_input: bool, of_parameters: bool
    ) -> tuple[Array | None, Array | None, Array | None]: ...

def layer_norm(
    x: Array,
    columns: int,
    weight: Array | None,
    bias: Array | None,
    eps: float,
    keeps_mean: bool = ...,
) -> Array: ...
def layer_norm_backward(
    dy: Array,
    x: Array,
    columns: int,
    weight: Array | None,
    eps: float,
    of_parameters: bool,
    keeps_mean: bool = ...,
) -> tuple[Array, Array | None, Array | None]: ...

# embedding.pxi

def plan_look_up(
    dtype: DTypeLike, rows: int, columns: int, count: int, threads: int = ..., backward: bool = ...
) -> Kernel: ...
def look_up(table: Array, tokens: Array) -> Array: ...
def sum_by_token(rows: Array, tokens: Array, count: int) -> Array: ...

# borders.pxi

def plan_borders(
    dtype: DTypeLike,
    shape: tuple[int, ...],
    channels_last: bool,
    pads: Sequence[tuple[int, int]],
    mode: str,
    backward: bool,
    threads: int = ...,
) -> Kernel: ...

# recurrent.pxi

def plan_rnn(
    which: str,
    cell: str,
    dtype: DTypeLike,
    shape: tuple[int, ...],
    hidden: int,
    layers: int,
    directions: int,
    strides: Sequence[Sequence[int]],
    truncate: int = 0,
    threads: int = 0,
    bfloat16: bool = ...,
) -> Kernel: ...

@final
class Stack:
    def __new__(cls, packed: Array, plan: Callable[[Array], Any], has_cells: bool) -> Stack: ...
    @property
    def packed(self) -> Array: ...
    def try_infer(self, x: object, state: object) -> tuple[Array, Any] | None: ...

# training.pxi

def plan_cross_entropy(dtype: DTypeLike, rows: int, classes: int, threads: int = ...) -> Kernel: ...
def plan_ctc(
    dtype: DTypeLike,
    shape: tuple[int, ...],
    longest: int,
    blank: int,
    with_gradient: bool,
    threads: int = ...,
) -> Kernel: ...
def plan_pairwise_loss(
    dtype: DTypeLike, count: int, logistic: bool, threads: int = ...
) -> Kernel: ...
def cross_entropy(
    logits: Array, labels: Array, weights: Array | None, scale: float
) -> tuple[Array, Array]: ...
def mean_cross_entropy(logits: object, labels: object) -> tuple[float, Array] | None: ...
def mean_squared_error(outputs: object, targets: object) -> tuple[float, Array] | None: ...
def pairwise_loss(
    logistic: bool,
    outputs: Array,
    targets: Array,
    weights: Array | None,
    positive_weights: Array | None,
    scale: float,
    each: bool,
) -> tuple[float | Array, Array]: ...

# optimizers.pxi

@final
class Stepper:
    def __new__(
        cls, is_adam: bool, weights: Iterable[Array], averages: Iterable[Array]
    ) -> Stepper: ...
    def sum_of_squares(self, arrays: Iterable[Array]) -> float: ...
    def step(
        self, settings: tuple[float, ...], weights: Iterable[Array], gradients: Iterable[Array]
    ) -> tuple[list[Array], float]: ...

def sum_of_squares(arrays: Iterable[Array]) -> float: ...
def picked_like(
    mapping: dict[str, Any], keys: list[str], models: list[Array]
) -> list[Array] | None: ...

# signal.pxi

_Task = TypeVar("_Task")

BOUNDARIES: dict[str, int]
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
