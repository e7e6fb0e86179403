"""Elman networks, LSTMs and GRUs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np

from cfund import _layers
from cfund._cfund_core import copy, empty, seal
from cfund._checks import Array, Seed, as_array, flag, float_dtype, generator, integer, one_of, real
from cfund._recurrent import GATES, Stack, Tape
from cfund.nn._layer import Grads, Mode, SequenceLayer
from cfund.nn._steps import check_lengths
from cfund.nn._trace import cotangent

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

State: TypeAlias = tuple[Array | None, ...]  # (h,) or (h, c); None stands for zeros.


class Recurrent(SequenceLayer):
    """What `RNN`, `LSTM` and `GRU` share: all but the cell."""

    _state_names: ClassVar[tuple[str, ...]] = ("h",)
    dtype: np.dtype[Any]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        output: str = "sequence",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.input_size = integer(input_size, "input_size")
        self.hidden_size = integer(hidden_size, "hidden_size")
        self.num_layers = integer(num_layers, "num_layers")
        self.bias = flag(bias, "bias")
        self.batch_first = flag(batch_first, "batch_first")
        self.dropout = real(dropout, "dropout", 0, 1)
        self.bidirectional = flag(bidirectional, "bidirectional")
        self.output = one_of(output, "output", ("sequence", "last"))
        self.dtype = float_dtype(dtype)
        self.rng = generator(rng)

        rows, bound = GATES[self._cell] * self.hidden_size, 1 / math.sqrt(self.hidden_size)
        # Too many layers for the memory fail here at once, and not after filling it.
        np.empty((self.num_layers * self._directions, rows, self.hidden_size), self.dtype)
        for layer in range(self.num_layers):
            inputs = self._directions * self.hidden_size if layer else self.input_size
            shapes = [(rows, inputs), (rows, self.hidden_size), (rows,), (rows,)]
            for names in self._names(layer):
                for name, shape in zip(names, shapes, strict=False):
                    setattr(self, name, self.rng.uniform(-bound, bound, shape).astype(self.dtype))

    @property
    def _cell(self) -> str:
        """The cell's key in `GATES`."""
        raise NotImplementedError

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _names(self, layer: int) -> list[list[str]]:
        """Return the names of one layer's parameters, for each direction."""
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if self.bias else 2]
        suffixes = ("", "_reverse")[: self._directions]
        return [[f"{kind}_l{layer}{suffix}" for kind in kinds] for suffix in suffixes]

    def _weights(self) -> list[list[list[Array]]]:
        return [
            [[self._arrays[name] for name in names] for names in self._names(layer)]
            for layer in range(self.num_layers)
        ]

    def _stack(self) -> Stack:
        """Return the packed weights."""
        cache = self._cache
        stack: Stack | None = cache.get("stack")
        if stack is None:
            stack = cache["stack"] = Stack(self._cell, self._weights(), self.batch_first)
        return stack

    def _stream_fault(self) -> str | None:
        return "is bidirectional, so it looks ahead" if self.bidirectional else None

    # ---- Arguments ----

    def _state_shape(self, x: Array) -> tuple[int, ...]:
        batch = () if x.ndim == 2 else (x.shape[0 if self.batch_first else 1],)
        return (self.num_layers * self._directions, *batch, self.hidden_size)

    def _check_state(self, state: Any, shape: tuple[int, ...], name: str) -> State:
        count = len(self._state_names)
        if state is None:
            return (None,) * count
        if count > 1 and not (isinstance(state, (tuple, list)) and len(state) == count):
            got = (
                f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
            )
            raise TypeError(f"{name} must be a pair (h, c), got {got}")
        parts: list[Array | None] = []
        for letter, part in zip(self._state_names, state if count > 1 else [state], strict=True):
            if part is not None:
                label = f"{letter} of {name}" if count > 1 else name
                part = as_array(part, label)
                if part.shape != shape:
                    axes = "layers * directions, " + "batch, " * (len(shape) - 2) + "hidden_size"
                    raise ValueError(f"{label} must have shape {shape} ({axes}), got {part.shape}")
                if part.dtype.kind != "f":
                    raise TypeError(f"{label} must hold floats, got dtype {part.dtype}")
                part = np.ascontiguousarray(self._input(part, label))
            parts.append(part)
        return tuple(parts)

    def _check(self, x: Any, state: Any, lengths: Any) -> tuple[Array, State, Array | None]:
        x = self._input(x)
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            axes, size = "batch, steps" if self.batch_first else "steps, batch", self.input_size
            raise ValueError(
                f"x must have shape ({axes}, {size}) or (steps, {size}) for {self!r}, got {x.shape}"
            )
        if lengths is not None:
            if x.ndim == 2:
                raise ValueError(f"lengths needs a batch of sequences, but x has shape {x.shape}")
            time = int(self.batch_first)
            lengths = check_lengths(lengths, x.shape[1 - time], x.shape[time])
        return x, self._check_state(state, self._state_shape(x), "state"), lengths

    def _wants_cells(self, return_cells: Any, unknown: dict[str, Any]) -> bool:
        """Check the keywords of a call that are left after `state` and `lengths`."""
        if unknown:
            raise TypeError(
                f"{self!r} has no argument {', '.join(unknown)}; it takes x, state, lengths, "
                "return_cells and, in vjp, truncate"
            )
        if flag(return_cells, "return_cells") and "c" not in self._state_names:
            raise TypeError(f"return_cells is for an LSTM; {self!r} has no cell state")
        return bool(return_cells)

    # ---- Running ----

    def _top_states(self, h: Array) -> Array:
        """Return a view of the top layer's part of `h`, as ([batch,] directions, hidden)."""
        return h[-self._directions :].swapaxes(0, -2)

    def _last_output(self, h: Array) -> Array:
        return self._top_states(h).copy().reshape(*h.shape[1:-1], self._directions * h.shape[-1])

    def _infer(
        self, x: Any, state: Any, lengths: Any, return_cells: bool = False, **unknown: Any
    ) -> tuple[Any, ...]:
        stack, whole = self._cache.get("stack") or self._stack(), self.output != "last"
        if whole and lengths is None and return_cells is False and not unknown:
            output = stack.try_infer(x, state)
            if output is not None:
                return output
        keep_cells = self._wants_cells(return_cells, unknown)
        y, state, cells = stack.infer(*self._check(x, state, lengths), whole, keep_cells)
        if not whole:
            y = self._last_output(state[0] if isinstance(state, tuple) else state)
        return (y, state, cells) if keep_cells else (y, state)

    def _vjp(
        self,
        x: Any,
        state: Any,
        lengths: Any,
        truncate: Any,
        mode: Mode,
        return_cells: bool = False,
        **unknown: Any,
    ) -> tuple[tuple[Any, ...], Callable[..., tuple[tuple[Any, Any], Grads]]]:
        x, first, lengths = self._check(x, state, lengths)
        window = 0 if truncate is None else integer(truncate, "truncate")
        keep_cells, whole = self._wants_cells(return_cells, unknown), self.output != "last"
        rate = real(self.dropout, "dropout", 0, 1) if mode.training else 0
        drops = self.num_layers - 1 if rate else 0
        keys = [int((mode.rng or self.rng).integers(2**64, dtype=np.uint64)) for _ in range(drops)]
        shape = self._state_shape(x)
        unrolled = Unrolled(
            self._stack(), self.num_layers, x, first, shape, lengths, keep_cells, rate, keys
        )
        y = unrolled.y if whole else seal(self._last_output(unrolled.last[0]))
        y_shape, steps_shape, dtype = y.shape, unrolled.y.shape, y.dtype
        names = [name for i in range(self.num_layers) for part in self._names(i) for name in part]

        def backward(
            dy: Any = None, dstate: Any = None, dcells: Any = None
        ) -> tuple[tuple[Any, Any], Grads]:
            dlast = self._check_state(dstate, shape, "dstate")
            if dcells is not None:
                if not keep_cells:
                    raise TypeError("backward takes dcells only after return_cells=True")
                dcells = _adjacent(cotangent(dcells, steps_shape, dtype, "dcells"))
            if dy is not None:
                dy = _adjacent(cotangent(dy, y_shape, dtype))
                if not whole:
                    dh = np.zeros(shape, dtype) if dlast[0] is None else dlast[0].copy()
                    top = self._top_states(dh)
                    top += dy.reshape(top.shape)
                    dy, dlast = None, (dh, *dlast[1:])
            dx, dfirst, grads = unrolled.backward(dy, dcells, dlast, window, mode)
            return (dx, _as_users_see(dfirst)), dict(zip(names, grads, strict=False))

        outputs = y, _as_users_see(unrolled.last)
        return (*outputs, unrolled.tapes[-1].cells) if keep_cells else outputs, backward

    def _cell_options(self) -> dict[str, tuple[object, object]]:
        """Return the value and the default of each option of the cell."""
        return {}

    def extra_repr(self) -> str:
        """Return the sizes, and the options that are not at their defaults."""
        options = {
            "num_layers": (self.num_layers, 1),
            **self._cell_options(),
            "bias": (self.bias, True),
            "batch_first": (self.batch_first, False),
            "dropout": (self.dropout, 0),
            "bidirectional": (self.bidirectional, False),
            "output": (self.output, "sequence"),
            "dtype": (self.dtype.name, "float32"),
        }
        changed = [
            f"{name}={value!r}" for name, (value, usual) in options.items() if value != usual
        ]
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *changed])


def _as_users_see(state: tuple[Array, ...]) -> Any:
    return state if len(state) > 1 else state[0]


def _adjacent(array: Array) -> Array:
    """Return `array` with the elements of its last axis next to each other."""
    return array if array.strides[-1] == array.itemsize else copy(array, False)


class Unrolled:
    """A forward pass through all layers, kept for backpropagation.

    Each of `keys` stands for the mask that drops the share `rate` of one layer's output.
    """

    def __init__(
        self,
        stack: Stack,
        layers: int,
        x: Array,
        first: State,
        state_shape: tuple[int, ...],
        lengths: Array | None,
        keep_cells: bool = False,
        rate: float = 0,
        keys: Sequence[int] = (),
    ) -> None:
        self.rate, self.keys = rate, keys
        self.tapes: list[Tape] = []
        last = tuple(empty(state_shape, x.dtype) for _ in first)
        for i in range(layers):
            if i and keys:
                x = seal(_layers.dropout(x, rate, keys[i - 1]))
            tape = stack.record(i, x, first, last, lengths, keep_cells and i == layers - 1)
            self.tapes.append(tape)
            x = tape.y
        self.y, self.last = x, tuple(map(seal, last))

    def backward(
        self,
        dy: Array | None,
        dcells: Array | None,
        dlast: State,
        truncate: int,
        mode: Mode,
        flows: list[Any] | None = None,
    ) -> tuple[Array | None, tuple[Array, ...], list[Array]]:
        """Return the gradients of x, of the first state and of the weights.

        `flows` gets each layer's gradient of h at every step, from the top layer down.
        """
        dfirst = tuple(np.empty_like(part) for part in self.last)
        grads: list[Array] = []
        for i in reversed(range(len(self.tapes))):
            needs = i > 0 or mode.need_dx, mode.need_dw, flows is not None
            dy, dweights, flow = self.tapes[i].backward(dy, dcells, dlast, dfirst, truncate, *needs)
            dcells, grads = None, dweights + grads
            if flows is not None:
                flows.append(flow)
            if i and self.keys and dy is not None:
                dy = _layers.dropout(dy, self.rate, self.keys[i - 1])
        return dy, dfirst, grads


class RNN(Recurrent):
    """An Elman network: ``h' = f(W_ih x + b_ih + W_hh h + b_hh)``.

    Call it as ``y, h = rnn(x, state=None, lengths=None)``. `x` is (steps, batch, input_size), or
    (steps, input_size) for one sequence. A state is (layers * directions, batch, hidden_size), and
    starts as zeros. With `lengths`, each sequence stops at its own end: `y` is zero after it, and
    the padding of `x` is never read.

    Parameters
    ----------
    input_size, hidden_size : int
        The number of features in `x`, and in the state of each layer and direction.
    num_layers : int
        Each layer after the first reads the output of the one below.
    nonlinearity : {"tanh", "relu", "sigmoid"}
        The function f.
    bias : bool
        Whether to learn biases.
    batch_first : bool
        Whether `x` and `y` are (batch, steps, features). States keep their shape.
    dropout : float
        The share of each layer's output, except the last layer's, to drop in training.
    bidirectional : bool
        Whether each layer also reads from the end of each sequence to its start.
    output : {"sequence", "last"}
        `y` is the top layer's h at every step, or only each direction's final one, as
        (batch, directions * hidden_size).
    dtype : float32 or float64
    rng : int or numpy.random.Generator, optional
        The source of dropout and of the first weights, which are uniform within
        ``1 / sqrt(hidden_size)``.

    Examples
    --------
    >>> y, h = RNN(3, 8, rng=0)(np.ones((20, 4, 3)))
    >>> y.shape, h.shape
    ((20, 4, 8), (1, 4, 8))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        output: str = "sequence",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        shared = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *shared, output=output, dtype=dtype, rng=rng)

    @property
    def _cell(self) -> str:
        return one_of(self.nonlinearity, "nonlinearity", ("tanh", "relu", "sigmoid"))

    def _cell_options(self) -> dict[str, tuple[object, object]]:
        return {"nonlinearity": (self.nonlinearity, "tanh")}


class LSTM(Recurrent):
    """Long short-term memory: ``c' = f c + i g`` and ``h' = o tanh(c')``.

    The gates i, f and o are sigmoids, and g is the tanh, of ``W_ih x + b_ih + W_hh h + b_hh``,
    whose rows come in the order i, f, g, o.

    The parameters and the call are those of `RNN`, without `nonlinearity`, and the state is a pair
    (h, c). Calling it or `vjp` with ``return_cells=True`` adds a third output, the top layer's c at
    every step, whose gradient `backward` takes as a third argument. `proj_size` must be 0.

    Examples
    --------
    >>> lstm = LSTM(3, 8, num_layers=2, bidirectional=True, batch_first=True, rng=0)
    >>> (y, (h, c)), backward = lstm.vjp(np.ones((4, 20, 3)), lengths=[20, 7, 0, 12])
    >>> (dx, (dh, dc)), grads = backward(np.ones_like(y))
    >>> y.shape, h.shape, grads["weight_hh_l1_reverse"].shape
    ((4, 20, 16), (4, 4, 8), (32, 8))
    """

    _state_names = ("h", "c")

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        *,
        output: str = "sequence",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        if integer(proj_size, "proj_size", 0):
            raise ValueError(
                f"proj_size must be 0, got {proj_size}: an LSTM that projects its h is not "
                "supported. A Linear after it narrows the output, but is a different model"
            )
        shared = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *shared, output=output, dtype=dtype, rng=rng)

    @property
    def _cell(self) -> str:
        return "lstm"


class GRU(Recurrent):
    """A gated recurrent unit: ``h' = z h + (1 - z) n``.

    The gates r and z are sigmoids of ``W_ih x + b_ih + W_hh h + b_hh``, whose rows come in the
    order r, z, n. The call and the other parameters are those of `RNN`, without `nonlinearity`.

    Parameters
    ----------
    reset_after : bool
        True gives ``n = tanh(W_in x + b_in + r (W_hn h + b_hn))``, as in PyTorch and Keras. False
        gives ``n = tanh(W_in x + b_in + W_hn (r h) + b_hn)``, as in Cho et al. (2014) and by
        default in ONNX. Weights trained for one are wrong for the other.

    Examples
    --------
    >>> y, h = GRU(3, 8, batch_first=True, output="last", rng=0)(np.ones((4, 20, 3)))
    >>> y.shape
    (4, 8)
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        *,
        reset_after: bool = True,
        output: str = "sequence",
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.reset_after = reset_after
        shared = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *shared, output=output, dtype=dtype, rng=rng)

    @property
    def _cell(self) -> str:
        return "gru" if flag(self.reset_after, "reset_after") else "gru_reset_before"

    def _cell_options(self) -> dict[str, tuple[object, object]]:
        return {"reset_after": (self.reset_after, True)}
