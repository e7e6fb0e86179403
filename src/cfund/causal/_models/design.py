"""A model matrix that is built a block of rows at a time, and so never held whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array
from cfund._tables import Categories
from cfund.causal._rows import Node, Variable

MOST_TERMS = 2000
_BLOCK_CELLS = 1 << 16  # A block and one scaled copy of it stay in L2.
_FEWEST_ROWS = 4096  # In a block; with fewer, the calls cost more than the arithmetic.
_ALIASED = 1e-12  # A term adds nothing if earlier ones leave less of its sum of squares than this.


class _Part(NamedTuple):
    """A numeric column, or the indicator of the category `code`."""

    column: Node
    code: int | None


class Design:
    """An intercept, the `variables`, and `products` of them, on `rows` rows.

    Unless `raw`, numbers are centred, which keeps the normal equations well conditioned and
    changes no fitted value. A category's first label has no term unless `all_labels`.
    """

    def __init__(
        self,
        variables: Mapping[Node, Variable],
        products: Iterable[Sequence[Node]],
        rows: int,
        *,
        raw: bool = False,
        all_labels: bool = False,
    ) -> None:
        self.variables, self.rows = variables, rows
        parts: dict[Node, list[_Part]] = {}
        self._centres: dict[Node, float] = {}
        for name, variable in variables.items():
            if isinstance(variable, Categories):
                codes = range(0 if all_labels else 1, len(variable.labels))
                parts[name] = [_Part(name, code) for code in codes]
            else:
                parts[name] = [_Part(name, None)]
                self._centres[name] = 0.0 if raw else float(variable.mean())
        groups = [[parts[name] for name in group] for group in [*zip(variables), *products]]
        sizes = [prod(map(len, group)) for group in groups]
        if sum(sizes) > MOST_TERMS:
            largest = " * ".join(repr(part[0].column) for part in groups[np.argmax(sizes)])
            raise ValueError(
                f"the model would have {sum(sizes):,} terms, and at most {MOST_TERMS:,} fit; "
                f"{largest} gives {max(sizes):,}. Merge categories, or convert text to numbers"
            )
        self.terms: list[tuple[_Part, ...]] = [(), *(t for g in groups for t in product(*g))]

    def __len__(self) -> int:
        return len(self.terms)

    def name(self, index: int) -> str:
        """Return a term's name, such as ``age^2`` or ``age * sex='f'``."""
        names = []
        for column, code in self.terms[index]:
            variable: Any = self.variables[column]
            names.append(str(column) if code is None else f"{column}={variable.labels[code]!r}")
        return f"{names[0]}^2" if names[1:] == names[:1] else " * ".join(names)

    def drop(self, indices: Sequence[int]) -> None:
        """Go on without some terms."""
        self.terms = [term for index, term in enumerate(self.terms) if index not in indices]

    def blocks(self) -> Iterator[tuple[slice, Array]]:
        """Yield rows, and their block of shape (terms, rows). The next block overwrites it."""
        step = max(_BLOCK_CELLS // len(self), _FEWEST_ROWS)
        buffer = np.ones((len(self), min(step, self.rows)))
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            block = buffer[:, : self.rows - start]
            for line, (first, *others) in zip(block[1:], self.terms[1:], strict=True):
                self._fill(line, first, rows)
                for part in others:
                    line *= self._fill(np.empty_like(line), part, rows)
            yield rows, block

    def features(self) -> Array:
        """Return the whole matrix but for the intercept, of shape (rows, terms - 1)."""
        matrix = np.empty((self.rows, len(self) - 1))
        for rows, block in self.blocks():
            matrix[rows] = block[1:].T
        return matrix

    def dot(self, coefficients: Array) -> Array:
        """Return X b, with the rows on the last axis."""
        result = np.empty((*coefficients.shape[:-1], self.rows))
        for rows, block in self.blocks():
            result[..., rows] = coefficients @ block
        return result

    def project(self, values: Array) -> Array:
        """Return Xᵀ v, for values with the rows on their last axis."""
        return np.asarray(sum(values[..., rows] @ block.T for rows, block in self.blocks()))

    def gram(self, weights: Array) -> Array:
        """Return Xᵀ diag(weights) X."""
        return np.asarray(sum((block * weights[rows]) @ block.T for rows, block in self.blocks()))

    def split_gram(self, group: Array) -> Array:
        """Return XᵀX for the rows outside `group`, and for those inside it."""
        grams = np.zeros((2, len(self), len(self)))
        for rows, block in self.blocks():
            for gram, members in zip(grams, (~group[rows], group[rows]), strict=True):
                part = block.compress(members, axis=1)
                gram += part @ part.T
        return grams

    def _fill(self, line: Array, part: _Part, rows: slice) -> Array:
        variable = self.variables[part.column]
        if isinstance(variable, Categories):
            line[:] = (variable.codes[rows] == part.code).view(np.uint8)  # Bytes convert faster.
        else:
            np.subtract(variable[rows], self._centres[part.column], out=line)
        return line


def aliased(gram: Array) -> list[int]:
    """Return the terms that are linear combinations of earlier ones, by Cholesky's method."""
    factor = np.zeros_like(gram)
    found = []
    for index in range(len(gram)):
        rest = gram[index:, index] - factor[index:, :index] @ factor[index, :index]
        if rest[0] > _ALIASED * gram[index, index]:
            factor[index:, index] = rest / np.sqrt(rest[0])
        else:
            found.append(index)
    return found


def inverse(gram: Array) -> Array:
    """Return a pseudo-inverse that does not depend on the terms' scales."""
    scale = np.sqrt(np.diag(gram))
    scale[scale == 0] = 1
    outer = np.outer(scale, scale)
    return np.asarray(np.linalg.pinv(gram / outer, rtol=1e-14, hermitian=True) / outer)
