"""Vanishing and exploding gradients, made visible."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import FLOAT64, Array, as_array
from cfund._core.op import Memo
from cfund._ops.floats import floats
from cfund._plotting import axes, literal
from cfund.nn._layers.recurrent import Recurrent, split_state

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True, eq=False)
class GradientFlow:
    """The result of `gradient_flow`. As an array, it is `norms`.

    Attributes
    ----------
    norms : array
        ``norms[k]`` is the norm of the gradient k steps before the end.
    layer : str
        The layer that it describes.
    """

    norms: Array
    layer: str

    @property
    def rate(self) -> float:
        """The factor by which a step back scales the norm: the median over all steps."""
        with np.errstate(all="ignore"):
            factors = self.norms[1:] / self.norms[:-1]
        factors = factors[np.isfinite(factors)]
        return float(np.median(factors)) if factors.size else float("nan")

    def plot(self, ax: Axes | None = None, label: str | None = None) -> Axes:
        """Plot the norms on a log scale. Pass the same `ax` again to compare layers."""
        ax = axes(ax)
        ax.semilogy(self.norms, label=literal(self.layer if label is None else label))
        ax.set(xlabel="Steps back in time", ylabel="Norm of the state's gradient")
        ax.legend()
        return ax

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.norms, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.norms)

    def __getitem__(self, steps_back: Any) -> Any:
        return self.norms[steps_back]

    def __repr__(self) -> str:
        return (
            f"GradientFlow({self.layer}: {self.norms[0]:.3g} at the last step, "
            f"{self.norms[-1]:.3g} after {len(self) - 1} steps back, "
            f"a factor of {self.rate:.3g} a step)"
        )


def gradient_flow(
    layer: Recurrent, x: ArrayLike, state: Any = None, lengths: ArrayLike | None = None
) -> GradientFlow:
    """Measure how much of a gradient survives each step back in time.

    The sum of the top layer's final h is differentiated with respect to h at every step. Each
    sequence's norm is taken over all layers and directions, and then averaged over the sequences
    that reach so far back. The reverse direction ends at the first step, and counts from there.
    It all runs in float64, where gradients too small or large for float32 still show.

    Parameters
    ----------
    layer : RNN, LSTM or GRU
    x, state, lengths
        As in a call of `layer`.

    Examples
    --------
    >>> from cfund import nn
    >>> rnn = nn.RNN(1, 1, bias=False)
    >>> rnn.weight_hh_l0 = [[0.5]]
    >>> gradient_flow(rnn, np.zeros((4, 1))).norms
    array([1.   , 0.5  , 0.25 , 0.125])
    """
    if not isinstance(layer, Recurrent):
        raise TypeError(
            f"layer must be an RNN, LSTM or GRU, got {type(layer).__name__}; "
            "for a model, pass its recurrent layer and the input that reaches it"
        )
    op: Any = layer._bound().op.replace(memo=Memo(), last_only=False)
    inputs = floats(as_array(x, "x"), layer.dtype)
    counts, first = layer._checked_lengths(inputs, lengths), split_state(state, op.states, "state")
    weights = [np.asarray(array, FLOAT64) for array in layer._bound().operands]
    needs = [False] * (2 + op.states + len(weights))
    (_, h, *_), saved = op.record(needs, inputs, counts, *first, *weights)
    dh = np.zeros(h.shape)
    op.top_states(dh)[...] = 1
    flows: list[Array] = []
    op.vjp([None, dh, None], saved, needs, flows)

    # As (layers, steps, batch, directions, hidden). hypot neither underflows nor overflows.
    flow = np.stack(flows)
    flow = flow[:, :, None] if inputs.ndim == 2 else flow.swapaxes(1, 1 + layer.batch_first)
    flow = flow.reshape(*flow.shape[:3], layer._directions, layer.hidden_size)
    norms = np.hypot.reduce(flow, axis=(0, 4), initial=0)
    if counts is None:
        counts = np.full(norms.shape[1], len(norms))
    if not counts.any():
        raise ValueError(f"x must hold at least one step, got shape {inputs.shape}")
    back = np.arange(counts.max())[:, None]
    reached = back < counts
    by_lag = np.take_along_axis(norms[..., 0], np.maximum(counts - 1 - back, 0), axis=0)
    if layer.bidirectional:
        by_lag = np.hypot(by_lag, norms[: len(back), :, 1])
    return GradientFlow(by_lag.mean(axis=1, where=reached), repr(layer))
