"""Single steps of the recurrent layers, for models that write their own loop."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Seed, flag, float_dtype, generator, integer, one_of
from cfund._core.op import Memo
from cfund._core.tracer import apply, operand
from cfund._ops.recurrent import Recurrent
from cfund.nn._layers.base import Layer
from cfund.nn._layers.recurrent import KINDS, first_weights, joined_state, split_state
from cfund.nn._run import current_run

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class _Cell(Layer):
    _cell: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.input_size = integer(input_size, "input_size")
        self.hidden_size = integer(hidden_size, "hidden_size")
        self.bias, self.dtype = flag(bias, "bias"), float_dtype(dtype)
        sizes = self.input_size, self.hidden_size
        arrays = first_weights(self._cell, *sizes, self.bias, self.dtype, generator(rng))
        for name, array in zip(KINDS, arrays, strict=False):
            setattr(self, name, array)

    @property
    def _operand_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return KINDS[: 4 if self.bias else 2]

    def _operation(self) -> Recurrent:
        return Recurrent(self._cell, 1, 1, self.bias, False, Memo())

    def forward(self, x: Any, hx: Any = None) -> Any:
        """Return the next state, from `hx` or from zeros."""
        x, op = operand(x), self._bound().op
        state = split_state(hx, 1 + (self._cell == "lstm"), "hx")
        if x.ndim not in (1, 2) or x.shape[-1] != self.input_size:
            raise ValueError(f"x must have shape (batch, {self.input_size}), got {x.shape}")
        shape = (*x.shape[:-1], self.hidden_size)
        for part in state:
            if part is not None and part.shape != shape:
                raise ValueError(f"hx must hold arrays of shape {shape}, got {part.shape}")
        first = [None if part is None else part[None] for part in state]
        _, *last = apply(op, x[None], None, *first, *self._operands(current_run()))
        return joined_state([part[0] for part in last])

    def extra_repr(self) -> str:
        """Return the sizes."""
        return f"{self.input_size}, {self.hidden_size}" + ", bias=False" * (not self.bias)


class RNNCell(_Cell):
    """One step of `RNN`: ``h = cell(x, h)``, for `x` of (batch, input_size) or (input_size,).

    Parameters
    ----------
    input_size, hidden_size, bias, nonlinearity, dtype, rng
        As in `RNN`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self.nonlinearity = nonlinearity
        super().__init__(input_size, hidden_size, bias, dtype=dtype, rng=rng)

    @property
    def _cell(self) -> str:  # type: ignore[override]
        return one_of(self.nonlinearity, "nonlinearity", ("tanh", "relu", "sigmoid"))


class LSTMCell(_Cell):
    """One step of `LSTM`: ``h, c = cell(x, (h, c))``; see `RNNCell`.

    Examples
    --------
    >>> h, c = LSTMCell(3, 8, rng=0)(np.ones((4, 3)))
    >>> h.shape
    (4, 8)
    """

    _cell = "lstm"


class GRUCell(_Cell):
    """One step of `GRU`: ``h = cell(x, h)``; see `RNNCell`."""

    _cell = "gru"
