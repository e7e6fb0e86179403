"""Stacks of recurrent layers, each run over whole sequences in one call of C."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cfund import _native
from cfund._checks import Array
from cfund._core.axes import MIXED, Axes, Role, Scanned, Shape
from cfund._core.op import Gradients, Memo, Needs, Op
from cfund._native import Stack, Tape, copy, empty, seal
from cfund._ops.floats import floats

State = tuple[Array | None, ...]  # (h,) or (h, c); None stands for zeros.


class Unrolled(NamedTuple):
    """A forward pass through all layers, kept for backpropagation."""

    tapes: list[Tape]
    last: tuple[Array, ...]


class Recurrent(Op):
    """Takes ``x, lengths, *state, *weights`` and gives ``y, *state`` and, if asked, the cells.

    The weights come by layer, then by direction, as W_ih, W_hh and, with `bias`, b_ih and b_hh.
    """

    for_sequences: ClassVar[bool] = True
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

    def packed(self, weights: tuple[Array, ...]) -> Stack:
        """Return the weights as C reads them."""
        return self.memo.get(self._pack, weights)

    def _pack(self, *weights: Array) -> Stack:
        unused, count = iter(weights), 4 if self.bias else 2
        nested = [
            [[next(unused) for _ in range(count)] for _ in range(self.directions)]
            for _ in range(self.layers)
        ]
        return Stack(self.cell, nested, self.batch_first)

    # ---- Arguments ----

    def state_shape(self, x_shape: Shape, hidden: int) -> Shape:
        """Return the shape of h for an input of `x_shape`."""
        batch = () if len(x_shape) == 2 else (x_shape[0 if self.batch_first else 1],)
        return (self.layers * self.directions, *batch, hidden)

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

    def _start(self, x: Array, rest: tuple[Any, ...]) -> tuple[Stack, Array, State, Shape]:
        state, weights = rest[: self.states], rest[self.states :]
        x, inputs = floats(x, weights[0].dtype), weights[0].shape[1]
        if x.ndim not in (2, 3) or x.shape[-1] != inputs:
            axes = "batch, steps" if self.batch_first else "steps, batch"
            raise ValueError(
                f"x must have shape ({axes}, {inputs}) or (steps, {inputs}), got {x.shape}"
            )
        shape = self.state_shape(x.shape, weights[1].shape[1])
        return self.packed(weights), x, self.checked_state(state, shape, x.dtype, "state"), shape

    # ---- Running ----

    def top_states(self, h: Array) -> Array:
        """Return a view of the top layer's part of `h`, as ([batch,] directions, hidden)."""
        return h[-self.directions :].swapaxes(0, -2)

    def _outputs(self, y: Any, last: tuple[Array, ...], cells: Array | None) -> tuple[Array, ...]:
        if self.last_only:
            h = last[0]
            y = self.top_states(h).copy().reshape(*h.shape[1:-1], self.directions * h.shape[-1])
        return (y, *last) if cells is None else (y, *last, cells)

    def run(self, x: Array, lengths: Array | None, *rest: Any) -> tuple[Array, ...]:
        if self.keys:  # Only a recorded pass stops between layers.
            return self.record((), x, lengths, *rest)[0]
        if lengths is None and not (self.last_only or self.keep_cells):
            count = self.states  # C checks the usual arguments faster.
            stack = self.packed(rest[count:])
            if output := stack.try_infer(x, rest[:2] if count > 1 else rest[0]):
                return (output[0], *output[1]) if count > 1 else output
        stack, x, state, _ = self._start(x, rest)
        y, last, cells = stack.infer(x, state, lengths, not self.last_only, self.keep_cells)
        return self._outputs(y, last if self.states > 1 else (last,), cells)

    def record(
        self, needs: Needs, x: Array, lengths: Array | None, *rest: Any
    ) -> tuple[tuple[Array, ...], Unrolled]:
        stack, x, first, shape = self._start(x, rest)
        tapes, last = [], tuple(empty(shape, x.dtype) for _ in first)
        for i in range(self.layers):
            if i and self.keys:
                x = seal(_native.dropout(x, self.dropout, self.keys[i - 1]))
            keep_cells = self.keep_cells and i == self.layers - 1
            tapes.append(stack.record(i, x, first, last, lengths, keep_cells))
            x = tapes[-1].y
        outputs = self._outputs(x, last, tapes[-1].cells)
        return tuple(map(seal, outputs)), Unrolled(tapes, last)

    def vjp(
        self, dy: Any, saved: Unrolled, needs: Needs, flows: list[Any] | None = None
    ) -> Gradients:
        """`flows` gets each layer's gradient of h at every step, from the top layer down."""
        tapes, last = saved
        dlast = self.checked_state(dy[1 : 1 + self.states], last[0].shape, last[0].dtype, "dstate")
        dcells = _adjacent(dy[-1]) if self.keep_cells else None
        dx = _adjacent(dy[0])
        if self.last_only and dx is not None:
            dh = np.zeros_like(last[0]) if dlast[0] is None else dlast[0].copy()
            top = self.top_states(dh)
            top += dx.reshape(top.shape)
            dx, dlast = None, (dh, *dlast[1:])
        dfirst, learns = tuple(map(np.empty_like, last)), True in needs[2 + self.states :]
        dweights: list[Array] = []
        for i in reversed(range(self.layers)):
            wanted = i > 0 or needs[0], learns, flows is not None
            dx, more, flow = tapes[i].backward(dx, dcells, dlast, dfirst, self.truncate, *wanted)
            dcells, dweights = None, more + dweights
            if flows is not None:
                flows.append(flow)
            if i and self.keys and dx is not None:
                dx = _native.dropout(dx, self.dropout, self.keys[i - 1])
        return dx, None, *dfirst, *dweights

    def axes(self, shape: Shape, *others: Shape) -> Axes:
        time = Scanned(self.states, not self.last_only, self.directions == 1)
        if len(shape) != 3:
            return [[time, *[MIXED] * len(shape)]]
        batch = int(not (self.batch_first or self.last_only))
        x: list[Role] = [batch, time, MIXED] if self.batch_first else [time, batch, MIXED]
        state: list[Role] = [MIXED, batch, MIXED]
        return [x, [], *[state[: len(given)] for given in others[1 : 1 + self.states]]]


def _adjacent(array: Array | None) -> Array | None:
    """Return `array` with the elements of its last axis next to each other."""
    return array if array is None or array.strides[-1] == array.itemsize else copy(array, False)
