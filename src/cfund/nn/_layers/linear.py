"""Linear maps of vectors and of tokens."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from cfund._checks import Array, Seed, flag, float_dtype, generator, integer
from cfund._convolution import ConvOptions, conv_options
from cfund._core.op import Memo, Op
from cfund._ops import conv
from cfund._ops.indexing import Lookup
from cfund.nn._layers.base import Layer

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Affine(Layer):
    """What `Linear` and the convolutions share: a weight and a bias."""

    _rank: ClassVar[int]  # The number of spatial axes.
    _operand_names = ("weight", "bias")
    weight: Array
    bias: Array | None

    def __init__(
        self,
        shape: tuple[int, ...],
        outputs: int,
        bias: bool,
        options: ConvOptions,
        dtype: DTypeLike,
        rng: Seed,
    ) -> None:
        self.dtype = float_dtype(dtype)
        self._options = options
        self._outputs = outputs
        source = generator(rng)
        bound = 1 / math.sqrt(math.prod(shape[1:]))  # PyTorch's, for transposed layers too.
        self.weight = source.uniform(-bound, bound, shape).astype(self.dtype)
        self.bias = None
        if flag(bias, "bias"):
            self.bias = source.uniform(-bound, bound, outputs).astype(self.dtype)

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        return (self._outputs,) if name == "bias" else super()._shape_of(name)

    def _operation(self) -> Op:
        return (conv.Conv if self._rank else conv.Linear)(self._options, Memo())

    def _common_repr(self) -> list[str]:
        return ["bias=False"] * (self.bias is None) + (
            [] if self.dtype == np.float32 else [f"dtype={self.dtype}"]
        )


class Linear(Affine):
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

    _operand_names = ("weight",)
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
        return len(self.weight)

    @property
    def embedding_dim(self) -> int:
        """The size of each token's vector."""
        return int(self.weight.shape[1])

    def _operation(self) -> Op:
        return Lookup(self.padding_idx)

    def extra_repr(self) -> str:
        """Return the sizes."""
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
