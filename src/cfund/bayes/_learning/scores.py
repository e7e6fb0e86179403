"""How well a set of parents explains a variable: the BDeu score, a log marginal likelihood.

With counts N(j, k) of the parents' states j and the variable's own k, in a table of q rows and
r columns, and a prior worth a rows:

    Σ_jk log Γ(N(j, k) + a/qr) / Γ(a/qr)  -  Σ_j log Γ(N(j) + a/q) / Γ(a/q)

A search wants the score with each other variable added. One sparse product counts for them all:
(the family's cells × rows) @ (rows × every variable's states), both of them 0 or 1.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.sparse import csc_array
from scipy.special import gammaln

from cfund._checks import Array
from cfund.bayes._counting import count_cells
from cfund.bayes._inference.ordering import Scope
from cfund.bayes._learning.cases import Cases

_PRIOR_ROWS = 1.0
_MOST_CELLS = 1 << 16  # Of a table that the search may make.
_MOST_CASES = 1e15
_BLOCK_CASES = 1 << 15  # With no row heavier, a block's counts fit in 16 bits, which add fastest.
_LANES = 8  # Rows of the product are padded to whole vectors.
_FEW_COUNTS = 500  # Among more, it pays to skip the zeros.
_SMALL_TABLE = 256  # In a larger one, the cells that no row has are first squeezed out.


class Scores:
    """The scores of families on complete `cases`, each worked out once."""

    def __init__(self, cases: Cases) -> None:
        self._names, self._sizes = cases.names, np.array(cases.sizes)
        self._codes, weights = cases.distinct()
        self._known: dict[tuple[int, Scope], tuple[float, Array]] = {}
        # The product has a column of ones, and one for each state but a variable's first. The
        # counts of first states are what the others leave.
        extra = self._sizes - 1
        self._varying = np.flatnonzero(extra)
        self._starts = (1 + extra.cumsum() - extra)[self._varying]
        self._owners = np.r_[np.repeat(np.arange(len(extra)), extra), self._varying]
        self._width = 1 + int(extra.sum())
        self._owner_shares = 1 / self._sizes[self._owners]
        self._whole = not (weights % 1).any()
        if (total := float(weights.sum())) > _MOST_CASES:
            raise ValueError(f"weights must sum to at most {_MOST_CASES:g}, got {total:g}")
        # A smaller gain may be rounding, on which a search could go round in circles.
        self.least_gain = 1e-6 + 1e-12 * total * math.log1p(total)
        cuts = []
        if (
            self._whole
            and weights.max() <= _BLOCK_CASES
            and total < _BLOCK_CASES + 4 * len(weights)
        ):
            cuts = (np.flatnonzero(np.diff(weights.cumsum() // _BLOCK_CASES)) + 1).tolist()
            weights = weights.astype(np.uint16)
        self._blocks = []
        for block in map(slice, [0, *cuts], [*cuts, None]):
            marks = self._marks(block).T.astype(weights.dtype, order="C")
            pointers = np.arange(len(marks) + 1, dtype=np.int32)
            self._blocks.append((block, weights[block], pointers, marks))

    def _marks(self, block: slice) -> Array:
        rows = len(self._codes[0][block])
        marks = np.zeros((-(-self._width // _LANES) * _LANES, rows), bool)
        marks[0] = True
        for v, start in zip(self._varying.tolist(), self._starts, strict=True):
            codes = self._codes[v][block]
            states = np.arange(1, self._sizes[v], dtype=codes.dtype)
            marks[start : start + len(states)] = codes == states[:, None]
        return marks

    def of(self, v: int, parents: Scope) -> tuple[float, Array]:
        """Return the score of `v`, and its gain if each variable joins or leaves its `parents`."""
        if (known := self._known.get((v, parents))) is None:
            known = self._known[v, parents] = self._work_out(v, parents)
        return known

    def _work_out(self, v: int, parents: Scope) -> tuple[float, Array]:
        shape = self._sizes[[*parents, v]].tolist()
        size = count_cells(shape, f"the table of {self._names[v]!r}")
        occupied, counts = self._count((*parents, v), shape)
        scores = np.full(len(self._sizes), -np.inf)
        if shape[-1] > 1:
            scores[self._varying] = self._with_each(occupied, counts, shape)
        scores[self._sizes * size > _MOST_CELLS] = scores[v] = -np.inf
        table = np.zeros(shape)
        table.flat[occupied] = counts[:, 0]
        for axis, u in enumerate(parents):
            scores[u] = _score(table.sum(axis))
        return (own := _score(table)), scores - own

    def _count(self, family: Scope, shape: list[int]) -> tuple[Array, Array]:
        """Return the family's cells that have rows, and their counts in each column."""
        height = math.prod(shape)
        cells = np.zeros(len(self._codes[0]), np.min_scalar_type(-height - 1))
        for u, size in zip(family, shape, strict=True):
            cells *= size
            cells += self._codes[u]
        occupied = np.arange(height)
        if height > _SMALL_TABLE:
            present = np.bincount(cells, minlength=height) > 0
            occupied, cells = occupied[present], (present.cumsum() - 1).take(cells)
        counts = np.zeros((len(occupied), self._width))
        for block, weights, pointers, marks in self._blocks:
            members = (weights, cells[block].astype(np.int32), pointers)
            product = csc_array(members, shape=(len(occupied), len(marks))) @ marks
            counts += product[:, : self._width]
        return occupied[present := counts[:, 0] > 0], counts[present]

    def _with_each(self, occupied: Array, counts: Array, shape: list[int]) -> Array:
        """Return the family's score with each variable that varies added to the parents."""
        firsts = counts[:, :1] - np.add.reduceat(counts, self._starts, axis=1)
        if not self._whole:  # Rounding must not pass for a count.
            firsts[firsts < 1e-10 * counts[:, :1]] = 0
        joint = np.concatenate([counts[:, 1:], firsts], axis=1)
        rows = occupied // shape[-1]
        by_parents = np.add.reduceat(joint, np.flatnonzero(np.append(True, rows[1:] != rows[:-1])))
        prior = _PRIOR_ROWS / math.prod(shape) * self._owner_shares
        terms = _log_rising(joint, prior) - _log_rising(by_parents, prior * shape[-1])
        return np.bincount(self._owners, terms)[self._varying]


def _log_rising(counts: Array, prior: Array) -> Array:
    """Return Σ log Γ(count + prior) / Γ(prior) down each column."""
    if counts.size <= _FEW_COUNTS:
        return np.asarray(gammaln(counts + prior).sum(0) - len(counts) * gammaln(prior))
    cells = np.flatnonzero(counts > 0)  # Zeros add nothing.
    columns = cells % len(prior)
    terms = gammaln(counts.take(cells) + prior.take(columns)) - gammaln(prior).take(columns)
    return np.bincount(columns, terms, len(prior))


def _score(counts: Array) -> float:
    totals = counts.sum(-1)
    cell, row = _PRIOR_ROWS / counts.size, _PRIOR_ROWS / totals.size
    above = gammaln(counts + cell).sum() - counts.size * math.lgamma(cell)
    return float(above - gammaln(totals + row).sum() + totals.size * math.lgamma(row))
