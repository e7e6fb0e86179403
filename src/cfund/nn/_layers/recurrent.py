"""Elman networks, LSTMs and GRUs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array, Seed, flag, float_dtype, generator, integer, one_of, real
from cfund._core.op import Memo
from cfund._core.tracer import Tracer, Value, apply, operand
from cfund._ops import recurrent
from cfund._time.following import has_time, with_lengths
from cfund._time.steps import TimeAxis, check_lengths
from cfund.nn._backward import cotangent
from cfund.nn._calling import annotated
from cfund.nn._layers.base import Grads, Layer
from cfund.nn._module import Module, provided
from cfund.nn._run import current_run

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def first_weights(
    cell: str, inputs: int, hidden: int, bias: bool, dtype: np.dtype[Any], rng: np.random.Generator
) -> list[Array]:
    """Draw the arrays of one layer and direction, in the order of `KINDS`."""
    rows, bound = recurrent.GATES[cell] * hidden, 1 / math.sqrt(hidden)
    shapes = [(rows, inputs), (rows, hidden), (rows,), (rows,)][: 4 if bias else 2]
    return [rng.uniform(-bound, bound, shape).astype(dtype) for shape in shapes]


def split_state(state: Any, count: int, name: str) -> tuple[Value, ...]:
    """Return the parts of a state as users give it: h, or a pair (h, c). None stands for zeros."""
    if state is None:
        return (None,) * count
    if count == 1:
        return (operand(state, name),)
    if not (isinstance(state, (tuple, list)) and len(state) == count):
        got = f"{len(state)} items" if isinstance(state, (tuple, list)) else type(state).__name__
        raise TypeError(f"{name} must be a pair (h, c), got {got}")
    pairs = zip("hc", state, strict=True)
    return tuple(None if x is None else operand(x, f"{letter} of {name}") for letter, x in pairs)


def joined_state(parts: Any) -> Any:
    """Undo `split_state`."""
    return tuple(parts) if len(parts) > 1 else parts[0]


class Recurrent(Layer):
    """What `RNN`, `LSTM` and `GRU` share: all but the cell."""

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

        # Too many layers for the memory fail here at once, and not after filling it.
        rows = recurrent.GATES[self._cell] * self.hidden_size
        np.empty((self.num_layers * self._directions, rows, self.hidden_size), self.dtype)
        names = iter(self._operand_names)
        for layer in range(self.num_layers):
            inputs = self._directions * self.hidden_size if layer else self.input_size
            for _ in range(self._directions):
                sizes = inputs, self.hidden_size
                for array in first_weights(self._cell, *sizes, self.bias, self.dtype, self.rng):
                    setattr(self, next(names), array)

    @property
    def _cell(self) -> str:
        """The cell's key in `GATES`."""
        raise NotImplementedError

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def _operand_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return _names(self.num_layers, self._directions, self.bias)

    def _operation(self) -> recurrent.Recurrent:
        return recurrent.Recurrent(
            self._cell,
            self.num_layers,
            self._directions,
            self.bias,
            self.batch_first,
            Memo(),
            last_only=self.output == "last",
            dropout=real(self.dropout, "dropout", 0, 1),
        )

    def _for_call(self, truncate: Any, return_cells: Any, unknown: dict[str, Any]) -> Any:
        """Return the operation for the keywords that are left after `state` and `lengths`."""
        if unknown:
            raise TypeError(
                f"{self!r} has no argument {', '.join(unknown)}; it takes x, state, lengths, "
                "return_cells and, in vjp, truncate"
            )
        op = self._bound().op
        if flag(return_cells, "return_cells") and self._cell != "lstm":
            raise TypeError(f"return_cells is for an LSTM; {self!r} has no cell state")
        if truncate is None and not return_cells:
            return op
        window = 0 if truncate is None else integer(truncate, "truncate")
        return op.replace(truncate=window, keep_cells=bool(return_cells))

    def _checked_lengths(self, x: Value, lengths: Any) -> Value:
        if lengths is None:
            return None
        if x.ndim != 3:
            raise ValueError(f"lengths needs a batch of sequences, but x has shape {x.shape}")
        time = int(self.batch_first)
        if type(lengths) is Tracer and lengths.interpreter.is_exporting:  # A file takes any values.
            check_lengths(np.zeros(lengths.shape, lengths.dtype), x.shape[1 - time], x.shape[time])
            return lengths
        return check_lengths(lengths, x.shape[1 - time], x.shape[time])

    @provided
    def forward(
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        *,
        return_cells: bool = False,
        **unknown: Any,
    ) -> Any:
        """Run from `state` (zeros by default), and return ``y, state``.

        `lengths` gives each sequence's number of steps. With `return_cells`, an LSTM also returns
        its top layer's c at every step.
        """
        run, x = current_run(), operand(x)
        truncate = None if run is None else unknown.pop("truncate", run.truncate)
        op: Any = self._in_mode(run, self._for_call(truncate, return_cells, unknown))
        if lengths is not None and has_time(x):
            x, lengths = with_lengths(x, lengths), None
        lengths, parts = self._checked_lengths(x, lengths), split_state(state, op.states, "state")
        try:
            y, *others = apply(op, x, lengths, *parts, *self._operands(run))
        except ValueError as error:
            raise self._with_note(error) from error.__cause__
        time = int(self.batch_first)
        time_axis = None if lengths is None else TimeAxis(time, 1 - time, lengths)
        cells = [annotated(run, cells, time_axis) for cells in others[op.states :]]
        y = annotated(run, y, None if op.last_only else time_axis)
        return y, joined_state(others[: op.states]), *cells

    @provided
    def __call__(self, x: Any, state: Any = None, lengths: Any = None, **options: Any) -> Any:
        """Run inference from `state` (zeros by default), and return ``y, state``."""
        if lengths is None and not options and current_run() is None:
            bound: Any = self._cfund.bound or self._bound()
            if not bound[0].last_only:
                output = bound[0].packed(bound[1]).try_infer(x, state)
                if output is not None:
                    return output
        return Module.__call__(self, operand(x), state, lengths, **options)

    @provided
    def vjp(  # type: ignore[override]
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        truncate: int | None = None,
        *,
        training: bool = True,
        rng: Seed = None,
        return_cells: bool = False,
        **unknown: Any,
    ) -> tuple[tuple[Any, ...], Callable[..., tuple[tuple[Any, Any], Grads]]]:
        """Return ``(y, state), backward``; ``backward(dy, dstate)`` gives ``(dx, dstate), grads``.

        `truncate=k` cuts the gradient every k steps. See also `Module.vjp`.
        """
        op: Any = self._in_mode_alone(
            self._for_call(truncate, return_cells, unknown), training, rng
        )
        x = operand(x)
        count, lengths = op.states, self._checked_lengths(x, lengths)
        parts = split_state(state, count, "state")
        if self._cfund.computed or current_run() is not None:
            zeros = np.zeros(op.state_shape(x.shape, self.hidden_size), self.dtype)
            state = joined_state([zeros if part is None else part for part in parts])
            options = {"lengths": lengths, "truncate": truncate, "return_cells": return_cells}
            return Module.vjp(self, x, state, training=training, rng=rng, **options)
        _, weights, names, needs = self._bound()
        wanted = (True, False, *[True] * count, *needs[1:])
        (y, *others), saved = op.record(wanted, x, lengths, *parts, *weights)
        forms = [(array.shape, array.dtype) for array in (y, *others[count:])]

        def backward(
            dy: Any = None, dstate: Any = None, dcells: Any = None
        ) -> tuple[tuple[Any, Any], Grads]:
            if dcells is not None and not return_cells:
                raise TypeError("backward takes dcells only after return_cells=True")
            dy, *more = (
                None if given is None else cotangent(given, *form, name)
                for given, form, name in zip((dy, dcells), forms, ("dy", "dcells"), strict=False)
            )
            dx, _, *rest = op.vjp([dy, *split_state(dstate, count, "dstate"), *more], saved, wanted)
            grads = dict(zip(names, rest[count:], strict=False))  # None, if it is frozen.
            return (dx, joined_state(rest[:count])), grads

        return (y, joined_state(others[:count]), *others[count:]), backward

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


@functools.cache
def _names(layers: int, directions: int, bias: bool) -> tuple[str, ...]:
    return tuple(
        f"{kind}_l{layer}{suffix}"
        for layer in range(layers)
        for suffix in ("", "_reverse")[:directions]
        for kind in KINDS[: 4 if bias else 2]
    )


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
