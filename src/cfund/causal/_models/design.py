"""A model matrix that is built a block of rows at a time, and so never held whole."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from cfund._checks import Array
from cfund.causal._rows import Node

_BLOCK_CELLS = 1 << 16  # A block and one scaled copy of it stay in L2.
_AMPLE_ROWS = 4096  # In a block; with fewer, the calls begin to cost as much as the arithmetic.
_FEWEST_ROWS = 1024
_ALIASED = 1e-12  # A term adds nothing if earlier ones leave less of its sum of squares than this.


class Factor(NamedTuple):
    """A function of one column. `at` gives its values on a slice of the rows."""

    column: Node
    name: str
    at: Callable[[slice], Array]


Term: TypeAlias = tuple[Factor, ...]  # A product. With no factor, it is the intercept.


def term_name(term: Term) -> str:
    """Return a name such as ``age^2`` or ``age * sex='f'``."""
    names = [factor.name for factor in term]
    return f"{names[0]}^2" if names[1:] == names[:1] else " * ".join(names)


class Design:
    """An intercept and `terms`, on `rows` rows."""

    def __init__(self, terms: Iterable[Term], rows: int) -> None:
        self.terms: list[Term] = [(), *terms]
        self.rows = rows
        # A wide design has shorter blocks, which take about as much memory as one column.
        short = min(max(rows // len(self), _FEWEST_ROWS), _AMPLE_ROWS)
        self._step = max(_BLOCK_CELLS // len(self), short)
        self._only_block: Array | None = None

    def __len__(self) -> int:
        return len(self.terms)

    def plus(self, terms: Iterable[Term]) -> Design:
        """Return a design with more terms."""
        return Design([*self.terms[1:], *terms], self.rows)

    def without(self, indices: Collection[int]) -> Design:
        """Return a design with fewer terms."""
        kept = [term for index, term in enumerate(self.terms) if index and index not in indices]
        return Design(kept, self.rows) if indices else self

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield rows, and their block of shape (terms, rows). The next block overwrites it."""
        if self.rows <= max(self._step, _AMPLE_ROWS):
            if self._only_block is None:
                self._only_block = self.matrix()
            yield slice(None), self._only_block
            return
        buffer = np.empty((len(self), self._step))
        for start in range(0, self.rows, self._step):
            rows = slice(start, start + self._step)
            yield rows, _fill(buffer[:, : self.rows - start], self.terms, rows)

    def matrix(self) -> Array:
        """Return the whole matrix, of shape (terms, rows)."""
        return _fill(np.empty((len(self), self.rows)), self.terms, slice(None))

    def columns(self) -> Iterator[Array]:
        """Yield each term's values on all the rows."""
        for term in self.terms:
            yield _fill(np.empty((1, self.rows)), [term], slice(None))[0]

    def dot(self, coefficients: Array) -> Array:
        """Return X b, with the rows on the last axis."""
        result = np.empty((*coefficients.shape[:-1], self.rows))
        for rows, block in self.blocks():
            result[..., rows] = coefficients @ block
        return result

    def project(self, values: Array) -> Array:
        """Return Xᵀ v, for values with the rows on their last axis."""
        return np.asarray(sum(values[..., rows] @ block.T for rows, block in self.blocks()))

    def grams(self, weights: Collection[Array]) -> Array:
        """Return Xᵀ diag(w) X for each of `weights`, which may be masks."""
        grams = np.zeros((len(weights), len(self), len(self)))
        for rows, block in self.blocks():
            for gram, each in zip(grams, weights, strict=True):
                gram += block_gram(block, each[rows])
        return grams


def block_gram(block: Array, weights: Array) -> Array:
    """Return one block's part of Xᵀ diag(weights) X."""
    used = weights > 0
    part = block if used.all() else block.compress(used, axis=1)
    if weights.dtype != bool:
        part = part * np.sqrt(weights.compress(used))
    return np.asarray(part @ part.T)


def _fill(block: Array, terms: Iterable[Term], rows: slice) -> Array:
    for line, term in zip(block, terms, strict=True):
        line[:] = term[0].at(rows) if term else 1
        for factor in term[1:]:
            line *= factor.at(rows)
    return block


def aliased(gram: Array, tolerance: float = _ALIASED) -> list[int]:
    """Return the terms that are linear combinations of earlier ones, by Cholesky's method."""
    factor = np.zeros_like(gram)
    found = []
    for index in range(len(gram)):
        rest = gram[index:, index] - factor[index:, :index] @ factor[index, :index]
        if rest[0] > tolerance * gram[index, index]:
            factor[index:, index] = rest / np.sqrt(rest[0])
        else:
            found.append(index)
    return found


def inverse(gram: Array) -> Array:
    """Return a pseudo-inverse that does not depend on the terms' scales."""
    root = inverse_root(gram)
    return np.asarray(root @ root.T)


def inverse_root(gram: Array) -> Array:
    """Return R such that R Rᵀ is the `inverse`, with a column for each independent term."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = 1
    sizes, directions = np.linalg.eigh(gram / scale / scale[:, None])
    kept = sizes > 1e-14 * sizes[-1]
    return np.asarray(directions[:, kept] / np.sqrt(sizes[kept]) / scale[:, None])
