"""RNN, GRU and LSTM: by the kernels where these have the cell, and else step by step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cfund._core.op import Memo
from cfund._core.tracer import Value, apply
from cfund._ops.recurrent import GATES, Recurrent
from cfund.onnx._operators.indexing import reversed_sequences
from cfund.onnx._operators.table import NEWEST, Flag, Weight, find, operator

_Direction = Literal["forward", "reverse", "bidirectional"]
_Activation = Literal[
    "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Softsign", "Softplus"
]

# For each cell, where each of the kernels' gates lies among ONNX's.
GATE_PLACES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "gru_reset_before": (1, 0, 2)}
GATE_PLACES |= dict.fromkeys(["tanh", "relu", "sigmoid"], (0,))


class _Cell(NamedTuple):
    """The equations of one direction, for a step at a time."""

    name: str
    functions: list[Callable[[Value], Value]]
    recurrent: Value
    bias: Value  # That of the state's product.
    peepholes: Value
    is_coupled: bool  # Whether an LSTM forgets as much as it takes in.

    def step(self, inputs: Value, h: Value, c: Value = None) -> tuple[Value, ...]:
        """Return the next state, from the input's product with its bias."""
        sums = h @ self.recurrent.T + self.bias
        if self.name == "lstm":
            (gate, fresh, out), (i, o, f, g) = self.functions, np.split(inputs + sums, 4, -1)
            into, out_of, forget = (
                [0] * 3 if self.peepholes is None else np.split(self.peepholes, 3)
            )
            taken = gate(i + into * c)
            c = (1 - taken if self.is_coupled else gate(f + forget * c)) * c + taken * fresh(g)
            return gate(o + out_of * c) * out(c), c
        if GATES[self.name] == 1:
            return (self.functions[0](inputs + sums),)
        (gate, fresh), cut = self.functions, 2 * h.shape[-1]
        keep, reset = np.split(gate(inputs[:, :cut] + sums[:, :cut]), 2, -1)
        if self.name == "gru":
            carried = reset * sums[:, cut:]
        else:
            carried = (reset * h) @ self.recurrent[cut:].T + self.bias[cut:]
        return ((1 - keep) * fresh(inputs[:, cut:] + carried) + keep * h,)


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Any]:
    """Return the activations. Each takes the next alpha and beta, if it has a use for them."""
    unused, functions = {"alpha": list(alphas), "beta": list(betas)}, []
    for name in names:
        entry = find(name, NEWEST)
        options = {key: left.pop(0) for key, left in unused.items() if left and entry.role(key)}
        functions.append(functools.partial(entry.function, **options))
    return functions


def _clipped(function: Callable[[Value], Value], bound: float | None) -> Callable[[Value], Value]:
    return function if bound is None else lambda x: function(np.clip(x, -bound, bound))


def _backwards(x: Value, lengths: Value) -> Value:
    return x[::-1] if lengths is None else reversed_sequences(x, lengths)


def _step_by_step(
    cell: _Cell, inputs: Value, lengths: Value, state: Sequence[Value]
) -> list[Value]:
    steps = []
    for t, step in enumerate(inputs):
        new = cell.step(step, *state)
        if lengths is None:
            steps.append((state := new)[0])
        else:
            is_inside = t < lengths[:, None]
            state = [np.where(is_inside, *pair) for pair in zip(new, state, strict=True)]
            steps.append(np.where(is_inside, new[0], 0))
    return [np.stack(steps), *state]


def _by_kernel(
    cell: str, x: Value, lengths: Value, first: Sequence[Value], weights: Sequence[Value]
) -> list[Value]:
    directions, order = len(weights[0]), GATE_PLACES[cell]

    def reordered(weight: Value) -> Value:
        gates = np.split(weight, len(order))
        return np.concatenate([gates[i] for i in order])

    operands = [reordered(weight[i]) for i in range(directions) for weight in weights]
    lengths = None if lengths is None else lengths.astype(np.intp)
    op = Recurrent(cell, 1, directions, len(weights) == 4, False, Memo())
    y, *last = apply(op, x, lengths, *first, *operands)
    return [y.reshape(*y.shape[:2], directions, -1).swapaxes(1, 2), *last]


def _recur(
    cell: str,
    usual: list[str],
    x: Value,
    weights: tuple[Value, Value, Value, Value],
    lengths: Value,
    first: list[Value],
    is_coupled: bool = False,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: _Activation = (),  # type: ignore[assignment]
    clip: float | None = None,
    direction: _Direction = "forward",
    hidden_size: int | None = None,
    layout: Flag = 0,
) -> tuple[Value, ...]:
    """Run a layer. `weights` are those of the input and the state, the biases and the peepholes."""
    (inner, recurrent, biases, peepholes), count = weights, 1 + (direction == "bidirectional")
    hidden, names = recurrent.shape[-1], list(activations or usual * count)[: len(usual) * count]
    rows = hidden * GATES[cell]
    shapes = [(count, rows, x.shape[-1]), (count, rows, hidden), (count, 2 * rows)]
    fits = all(w is None or w.shape == shape for w, shape in zip(weights, shapes, strict=False))
    if not fits or x.ndim != 3 or hidden_size not in (None, hidden):
        raise ValueError(f"weights of shape {inner.shape} do not fit each other, or {x.shape}")
    if layout:
        x, *first = (part if part is None else part.swapaxes(0, 1) for part in (x, *first))
    x = _backwards(x, lengths) if direction == "reverse" else x

    if names == usual * count and peepholes is None and clip is None and not is_coupled:
        halves = [] if biases is None else np.split(biases, 2, -1)
        y, *last = _by_kernel(cell, x, lengths, first, [inner, recurrent, *halves])
    else:
        functions, parts = _functions(names, activation_alpha, activation_beta), []
        biases = np.zeros((count, 2 * rows), x.dtype) if biases is None else biases
        for i in range(count):
            own = functions[i * len(usual) :][: len(usual)]
            own[:2] = [_clipped(function, clip) for function in own[:2]]  # Not that of LSTM's cell.
            peeps = None if peepholes is None else peepholes[i]
            equations = _Cell(cell, own, recurrent[i], biases[i, rows:], peeps, is_coupled)
            state = [np.zeros((x.shape[1], hidden), x.dtype) if s is None else s[i] for s in first]
            inputs = (_backwards(x, lengths) if i else x) @ inner[i].T + biases[i, :rows]
            y, *last = _step_by_step(equations, inputs, lengths, state)
            parts.append([_backwards(y, lengths) if i else y, *last])
        y, *last = map(np.stack, zip(*parts, strict=True))
        y = y.swapaxes(0, 1)

    if direction == "reverse":
        y = _backwards(y[:, 0], lengths)[:, None]
    return (y.transpose(2, 0, 1, 3), *[s.swapaxes(0, 1) for s in last]) if layout else (y, *last)


def _fewer_functions_than(count: int) -> Callable[[Any], Any]:
    def lacks(given: Any) -> Any:
        needed = count * (1 + (given.direction == "bidirectional"))
        return 0 < len(given.activations) < needed and f"fewer than {needed} activations"

    return lacks


@operator("RNN", outputs=2, passes_on=_recur, lacks=_fewer_functions_than(1))
def elman(
    x: Value,
    inner: Weight,
    recurrent: Weight,
    biases: Weight = None,
    lengths: Value = None,
    h: Value = None,
    **options: Any,
) -> tuple[Value, ...]:
    first = options.get("activations", ["Tanh"])[0]
    usual = first if first in ("Relu", "Sigmoid") else "Tanh"
    weights = inner, recurrent, biases, None
    return _recur(usual.lower(), [usual], x, weights, lengths, [h], **options)


@operator("GRU", outputs=2, passes_on=_recur, lacks=_fewer_functions_than(2))
def gru(
    x: Value,
    inner: Weight,
    recurrent: Weight,
    biases: Weight = None,
    lengths: Value = None,
    h: Value = None,
    *,
    linear_before_reset: Flag = 0,
    **options: Any,
) -> tuple[Value, ...]:
    cell = "gru" if linear_before_reset else "gru_reset_before"
    weights = inner, recurrent, biases, None
    return _recur(cell, ["Sigmoid", "Tanh"], x, weights, lengths, [h], **options)


@operator("LSTM", outputs=3, passes_on=_recur, lacks=_fewer_functions_than(3))
def lstm(
    x: Value,
    inner: Weight,
    recurrent: Weight,
    biases: Weight = None,
    lengths: Value = None,
    h: Value = None,
    c: Value = None,
    peepholes: Weight = None,
    *,
    input_forget: Flag = 0,
    **options: Any,
) -> tuple[Value, ...]:
    weights = inner, recurrent, biases, peepholes
    usual = ["Sigmoid", "Tanh", "Tanh"]
    return _recur("lstm", usual, x, weights, lengths, [h, c], bool(input_forget), **options)
