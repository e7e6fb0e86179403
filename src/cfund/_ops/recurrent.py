"""Stacks of recurrent layers, each run over whole sequences in one call of C."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.axes import MIXED, Axes, Role, Scanned, Shape
from cfund._core.op import Gradients, Memo, Needs, Op, kept
from cfund._native import Kernel, Stack, copy, dense_strides, empty, get_num_threads, retain, seal
from cfund._ops.floats import floats

State = tuple[Array | None, ...]  # (h,) or (h, c); None stands for zeros.


GATES = {"tanh": 1, "relu": 1, "sigmoid": 1, "lstm": 4, "gru": 3, "gru_reset_before": 3}


class Layers(NamedTuple):
    """All that the kernels need to know of a stack. public/recurrent.h lists their arrays."""

    cell: str
    dtype: np.dtype[Any]
    hidden: int
    depth: int  # The number of layers.
    directions: int
    batch_first: bool
    bfloat16: bool = False  # Whether the products may round their operands.

    def y_shape(self, x_shape: Shape) -> Shape:
        """Return the shape of y, and of the cells."""
        return (*x_shape[:-1], self.directions * self.hidden)

    def state_shape(self, x_shape: Shape) -> Shape:
        """Return the shape of h, and of c."""
        return _state_shape(x_shape, self.batch_first, self.depth * self.directions, self.hidden)

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def kernel(
        self, which: str, x_shape: Shape, threads: int, truncate: int = 0, **strides: Shape | None
    ) -> Kernel:
        """Plan the pass "infer", "record" or "backward".

        `strides` has NumPy's for any of x, y, cells, dx, dy and dcells. The rest are in C order.
        """

        def time_first(values: Shape, for_no_batch: int) -> Shape:
            if len(values) == 2:
                return values[0], for_no_batch, values[1]
            return (values[1], values[0], values[2]) if self.batch_first else values

        like_x, like_y = (
            dense_strides(shape, self.dtype.itemsize, False)
            for shape in (x_shape, self.y_shape(x_shape))
        )
        ordered = [
            time_first(strides.get(name) or (like_x if name[-1] == "x" else like_y), 0)
            for name in ("x", "y", "cells", "dx", "dy", "dcells", "flow")
        ]
        sizes = time_first(x_shape, 1), self.hidden, self.depth, self.directions
        return _native.plan_rnn(
            which, self.cell, self.dtype, *sizes, ordered, truncate, threads, self.bfloat16
        )

    @functools.lru_cache(maxsize=256)  # noqa: B019
    def packer(self, inputs: int, threads: int) -> Kernel:
        """Plan the packing, which takes four weights for each layer and direction."""
        return self.kernel("infer", (0, inputs), threads).packer()


class Recorded(NamedTuple):
    """The forward pass of some layers, kept for backpropagation."""

    layers: Layers
    states: slice  # Their part of a state's first axis.
    weights: tuple[Array | None, ...]  # Four for each layer and direction.
    inputs: tuple[Any, ...]  # x, the lengths and the first h.
    y: Array
    tape: Array


class Recurrent(Op):
    """Takes ``x, lengths, *state, *weights`` and gives ``y, *state`` and, if asked, the cells.

    The weights come by layer, then by direction, as W_ih, W_hh and, with `bias`, b_ih and b_hh.
    """

    for_sequences: ClassVar[bool] = True
    is_random: ClassVar[bool] = True
    cell: str  # A key of `GATES`.
    layers: int
    directions: int
    bias: bool
    batch_first: bool
    memo: Memo
    last_only: bool = False  # Whether `y` is each direction's final h.
    keep_cells: bool = False
    dropout: float = 0.0
    keys: tuple[int, ...] = ()  # Each stands for the mask that follows one layer.
    truncate: int = 0  # The gradient is cut after so many steps, unless 0.

    @functools.cached_property
    def states(self) -> int:
        """The number of arrays in a state."""
        return 2 if self.cell == "lstm" else 1

    def in_training(self, draw_key: Callable[[], int]) -> Op:
        keys = tuple(draw_key() for _ in range(self.layers - 1 if self.dropout else 0))
        return self.replace(keys=keys) if keys else self

    def stacked(self, dtype: np.dtype[Any], hidden: int) -> Layers:
        """Describe the layers to their kernels."""
        return Layers(self.cell, dtype, hidden, self.layers, self.directions, self.batch_first)

    def in_fours(self, weights: Sequence[Any]) -> tuple[Any, ...]:
        """Return the weights with None for each missing bias."""
        if self.bias:
            return tuple(weights)
        return tuple(
            w for i in range(0, len(weights), 2) for w in (*weights[i : i + 2], None, None)
        )

    def packed(self, weights: tuple[Array, ...]) -> Stack:
        """Return the weights as C reads them."""
        return self.memo.get(self._pack, weights)

    def _pack(self, *weights: Array) -> Stack:
        layers, inputs = self.stacked(weights[0].dtype, weights[1].shape[1]), weights[0].shape[1]
        packer = layers.packer(inputs, get_num_threads())
        packed = packer(*self.in_fours([*map(np.ascontiguousarray, weights)]))
        return Stack(packed, functools.partial(_plan_inference, layers, inputs), self.states > 1)

    # ---- Arguments ----

    def state_shape(self, x_shape: Shape, hidden: int) -> Shape:
        """Return the shape of h for an input of `x_shape`."""
        return _state_shape(x_shape, self.batch_first, self.layers * self.directions, hidden)

    def checked_state(self, state: State, shape: Shape, dtype: Any, name: str) -> State:
        """Return the parts of a state as dense floats of `shape`."""
        parts: list[Array | None] = []
        for letter, part in zip("hc", state, strict=False):
            if part is not None:
                label = f"{letter} of {name}" if self.states > 1 else name
                if part.shape != shape:
                    axes = "layers * directions, " + "batch, " * (len(shape) - 2) + "hidden_size"
                    raise ValueError(f"{label} must have shape {shape} ({axes}), got {part.shape}")
                if part.dtype.kind != "f":
                    raise TypeError(f"{label} must hold floats, got dtype {part.dtype}")
                part = np.ascontiguousarray(floats(part, dtype, label))
            parts.append(part)
        return tuple(parts)

    def _start(self, x: Array, rest: tuple[Any, ...]) -> tuple[Layers, Array, State]:
        """Return the layers, and x and the state (h, c) as they take them."""
        state, weights = rest[: self.states], rest[self.states :]
        x, inputs = floats(x, weights[0].dtype), weights[0].shape[1]
        if x.ndim not in (2, 3) or x.shape[-1] != inputs:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"x must have shape ({axes}, {inputs}) or (steps, {inputs}), got {x.shape}"
            )
        layers = self.stacked(x.dtype, weights[1].shape[1])
        state = self.checked_state(state, layers.state_shape(x.shape), x.dtype, "state")
        return layers, x, (*state, None)[:2]

    def _new_state(self, shape: Shape, dtype: np.dtype[Any]) -> tuple[Any, ...]:
        return empty(shape, dtype), empty(shape, dtype) if self.states > 1 else None

    # ---- Running ----

    def top_states(self, h: Array) -> Array:
        """Return a view of the top layer's part of `h`, as ([batch,] directions, hidden)."""
        return h[-self.directions :].swapaxes(0, -2)

    def _outputs(self, y: Any, last: tuple[Array, ...], cells: Array | None) -> tuple[Array, ...]:
        if self.last_only:
            h = last[0]
            y = self.top_states(h).copy().reshape(*h.shape[1:-1], self.directions * h.shape[-1])
        return (y, *last[: self.states], *([] if cells is None else [cells]))

    def run(self, x: Array, lengths: Array | None, *rest: Any) -> tuple[Array, ...]:
        if self.keys:  # Only a recorded pass stops between layers.
            return self.record((), x, lengths, *rest)[0]
        count = self.states
        stack = self.packed(rest[count:])
        if lengths is None and not (self.last_only or self.keep_cells):
            output = stack.try_infer(x, rest[:2] if count > 1 else rest[0])
            if output:  # C checks the usual arguments faster.
                return (output[0], *output[1]) if count > 1 else output
        layers, x, first = self._start(x, rest)
        y, cells = (
            empty(layers.y_shape(x.shape), x.dtype) if wanted else None
            for wanted in (not self.last_only, self.keep_cells)
        )
        last = self._new_state(layers.state_shape(x.shape), x.dtype)
        kernel = layers.kernel("infer", x.shape, get_num_threads(), x=x.strides)
        kernel.run(x, _dense(lengths), *first, stack.packed, y, *last, cells)
        return self._outputs(y, last, cells)

    def record(
        self, needs: Needs, x: Array, lengths: Array | None, *rest: Any
    ) -> tuple[tuple[Array, ...], list[Recorded]]:
        layers, x, (h, c) = self._start(x, rest)
        packed = self.packed(rest[self.states :]).packed
        weights = self.in_fours([retain(np.ascontiguousarray(w)) for w in rest[self.states :]])
        x, lengths, h = retain(x), kept(_dense(lengths)), kept(h)
        last = self._new_state(layers.state_shape(x.shape), x.dtype)
        cells = empty(layers.y_shape(x.shape), x.dtype) if self.keep_cells else None
        if self.keys:
            layers = layers._replace(depth=1)
        size, parts = layers.depth * self.directions, []
        for i in range(self.layers // layers.depth):
            if i:
                x = seal(_native.dropout(x, self.dropout, self.keys[i - 1]))
            kernel = layers.kernel("record", x.shape, get_num_threads(), x=x.strides)
            spans = _spans(kernel)
            y, tape = empty(layers.y_shape(x.shape), x.dtype), empty([spans["tape"]], np.uint8)
            own = slice(i * size, (i + 1) * size)
            own_packed, packed = packed[: spans["packed"]], packed[spans["packed"] :]
            inputs = x, lengths, *_parts(own, h)
            kernel.run(*inputs, *_parts(own, c), own_packed, y, *_parts(own, *last), cells, tape)
            x = seal(y)
            parts.append(
                Recorded(layers, own, weights[4 * own.start : 4 * own.stop], inputs, x, tape)
            )
        return tuple(map(seal, self._outputs(x, last, cells))), parts

    def vjp(
        self, dy: Any, saved: list[Recorded], needs: Needs, flows: list[Any] | None = None
    ) -> Gradients:
        """`flows` gets each layer's gradient of h at every step, from the top layer down."""
        layers, top = saved[0].layers, saved[-1].y
        shape, dtype = self.state_shape(top.shape, layers.hidden), top.dtype
        dlast = (*self.checked_state(dy[1 : 1 + self.states], shape, dtype, "dstate"), None)[:2]
        dcells = _with_unit_stride(dy[-1]) if self.keep_cells else None
        dx = _with_unit_stride(dy[0])
        if self.last_only and dx is not None:
            dh = np.zeros(shape, dtype) if dlast[0] is None else dlast[0].copy()
            dtop = self.top_states(dh)
            dtop += dx.reshape(dtop.shape)
            dx, dlast = None, (dh, dlast[1])
        dfirst, learns = self._new_state(shape, dtype), True in needs[2 + self.states :]
        dweights: list[Array | None] = []
        for i, (_, own, weights, inputs, y, tape) in reversed(list(enumerate(saved))):
            x, dy = inputs[0], dx
            dx = empty(x.shape, dtype) if i or needs[0] else None
            flow = None if flows is None else empty((layers.depth, *y.shape), dtype)
            more = [empty(w.shape, dtype) if learns and w is not None else None for w in weights]
            strides = {"x": x.strides, "dy": _strides(dy), "dcells": _strides(dcells)}
            kernel = layers.kernel("backward", x.shape, get_num_threads(), self.truncate, **strides)
            given = *inputs, y, tape, dy, *_parts(own, *dlast), dcells, *matrices(weights)
            kernel.run(*given, dx, *_parts(own, *dfirst), flow, *more)
            dcells, dweights = None, more + dweights
            if flows is not None and flow is not None:
                flows.extend(flow[::-1])
            if i and dx is not None:
                dx = _native.dropout(dx, self.dropout, self.keys[i - 1])
        return dx, None, *dfirst[: self.states], *[dw for dw in dweights if dw is not None]

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        time = Scanned(self.states, not self.last_only, self.directions == 1)
        if len(shape) != 3:
            return [[time, *[MIXED] * len(shape)]]
        batch = int(not (self.batch_first or self.last_only))
        x: list[Role] = [batch, time, MIXED] if self.batch_first else [time, batch, MIXED]
        state: list[Role] = [MIXED, batch, MIXED]
        return [x, [], *[state[: len(given)] for given in others[1 : 1 + self.states]]]


def matrices(weights: Sequence[Any]) -> list[Any]:
    """Return W_ih and W_hh from each four weights."""
    return [w for i, w in enumerate(weights) if i % 4 < 2]


def _plan_inference(layers: Layers, inputs: int, x: Array) -> tuple[Kernel, Shape, Shape] | None:
    """Plan for `Stack.try_infer`."""
    if x.dtype != layers.dtype or x.ndim not in (2, 3) or x.shape[-1] != inputs:
        return None
    kernel = layers.kernel("infer", x.shape, get_num_threads(), x=x.strides)
    return kernel, layers.y_shape(x.shape), layers.state_shape(x.shape)


def _state_shape(x_shape: Shape, batch_first: bool, count: int, hidden: int) -> Shape:
    return (count, hidden) if len(x_shape) == 2 else (count, x_shape[not batch_first], hidden)


@functools.lru_cache(maxsize=256)
def _spans(kernel: Kernel) -> dict[str, int]:
    return {name: span for name, span, *_ in kernel.arrays}


def _parts(own: slice, *states: Array | None) -> list[Array | None]:
    return [None if state is None else state[own] for state in states]


def _dense(lengths: Array | None) -> Array | None:
    return None if lengths is None else np.ascontiguousarray(lengths)


def _strides(array: Array | None) -> Shape | None:
    return None if array is None else array.strides


def _with_unit_stride(array: Array | None) -> Array | None:
    """Return `array` with the elements of its last axis next to each other."""
    return array if array is None or array.strides[-1] == array.itemsize else copy(array, False)
