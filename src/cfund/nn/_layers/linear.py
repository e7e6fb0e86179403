"""Linear maps of vectors and of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund import _embedding
from cfund._cfund_core import seal
from cfund._checks import Array, Seed, as_array, float_dtype, generator, integer
from cfund._convolution import conv_options
from cfund.nn._filters import FilterLayer
from cfund.nn._layer import Backward, Grads, Layer, Mode, Time

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Linear(FilterLayer):
    """``y = x @ weight.T + bias``, over the last axis of `x`.

    Parameters
    ----------
    in_features, out_features : int
        The size of the last axis of the input and of the output.
    bias : bool
        Whether to learn a bias.
    dtype : float32 or float64
    rng : int or numpy.random.Generator, optional
        The source of the first weights, which are uniform within ``1 / sqrt(in_features)``.

    Examples
    --------
    >>> Linear(3, 2, rng=0)(np.ones((5, 7, 3))).shape
    (5, 7, 2)
    """

    _rank = 0
    _time = Time.FEATURES

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        self._inputs = integer(in_features, "in_features")
        outputs = integer(out_features, "out_features")
        super().__init__((outputs, self._inputs), outputs, bias, conv_options(0), dtype, rng)

    @property
    def in_features(self) -> int:
        """The size of the input's last axis."""
        return self._inputs

    @property
    def out_features(self) -> int:
        """The size of the output's last axis."""
        return self._outputs

    def _rows(self, x: Array) -> Array:
        if x.ndim == 0 or x.shape[-1] != self._inputs:
            raise ValueError(f"x must have shape (..., {self._inputs}) for {self!r}, got {x.shape}")
        return x if x.ndim == 2 else x.reshape(-1, self._inputs)

    def _infer(self, x: Array, **fusion: Any) -> Array:  # type: ignore[override]
        y = self._filter(**fusion).forward(self._rows(x))
        return y if x.ndim == 2 else y.reshape(*x.shape[:-1], self._outputs)

    def _vjp(self, x: Array, mode: Mode, **fusion: Any) -> tuple[Array, Backward]:  # type: ignore[override]
        rows = self._rows(x)
        if x.ndim == 2:
            return super()._vjp(rows, mode, **fusion)
        if not np.may_share_memory(rows, x):
            rows = seal(rows)
        y, backward_rows = super()._vjp(rows, mode, **fusion)
        shape, outputs = x.shape, self._outputs

        def backward(dy: Array) -> tuple[Array | None, Grads]:
            dx, grads = backward_rows(dy.reshape(-1, outputs))
            return None if dx is None else dx.reshape(shape), grads

        return y.reshape(*shape[:-1], outputs), backward

    def extra_repr(self) -> str:
        """Return the sizes."""
        return ", ".join([f"{self._inputs}, {self._outputs}", *self._common_repr()])


class Embedding(Layer):
    """``y = weight[tokens]``: a learnt vector for each integer. Its `dx` is None.

    Parameters
    ----------
    num_embeddings, embedding_dim : int
        The number of tokens, and the size of each one's vector.
    padding_idx : int, optional
        A token whose vector starts as zeros and gets no gradient.
    dtype : float32 or float64
    rng : int or numpy.random.Generator, optional
        The source of the first weights, which are standard normal.

    Examples
    --------
    >>> Embedding(10, 4, rng=0)([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    _time = Time.ELEMENTS
    weight: Array

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: DTypeLike = np.float32,
        rng: Seed = None,
    ) -> None:
        count = integer(num_embeddings, "num_embeddings")
        self.dtype = float_dtype(dtype)
        weight = generator(rng).standard_normal((count, integer(embedding_dim, "embedding_dim")))
        self.padding_idx = None
        if padding_idx is not None:
            if integer(padding_idx, "padding_idx", -count) >= count:
                raise ValueError(f"padding_idx must be below {count}, got {padding_idx}")
            self.padding_idx = int(padding_idx) % count
            weight[self.padding_idx] = 0
        self.weight = weight.astype(self.dtype)

    @property
    def num_embeddings(self) -> int:
        """The number of tokens."""
        return len(self._arrays["weight"])

    @property
    def embedding_dim(self) -> int:
        """The size of each token's vector."""
        return int(self._arrays["weight"].shape[1])

    def _input(self, x: Any, name: str = "x") -> Array:
        """Return the tokens as a new array of indices."""
        tokens = as_array(x, name, "iu").astype(np.intp)
        count = self.num_embeddings
        if tokens.size and tokens.view(np.uintp).max() >= count:  # Negative ones wrap upwards.
            raise ValueError(
                f"{name} must hold tokens from 0 to {count - 1}, "
                f"got {tokens.min()} to {tokens.max()}"
            )
        return tokens

    def _infer(self, x: Array) -> Array:
        weight = self._arrays["weight"]
        return _embedding.look_up(weight, x).reshape(*x.shape, weight.shape[1])

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        (count, size), padding = self._arrays["weight"].shape, self.padding_idx

        def backward(dy: Array) -> tuple[None, Grads]:
            if not mode.need_dw:
                return None, {}
            dweight = _embedding.sum_by_token(dy.reshape(-1, size), x, count)
            if padding is not None:
                dweight[padding] = 0
            return None, {"weight": dweight}

        return seal(self._infer(x)), backward

    def extra_repr(self) -> str:
        """Return the sizes."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
