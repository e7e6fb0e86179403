"""The independencies that a graph implies, and tests of them against a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from cfund._checks import Array
from cfund._tables import Categories, Table
from cfund.causal._models.design import MOST_TERMS, Design, aliased, inverse
from cfund.causal._report import MOST_LINES, aligned, fraction, labelled_rows
from cfund.causal._rows import Node, Rows, Variable, as_discrete, column_names, strata

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_STRATA = 100  # Up to this many, discrete conditions get a term for each combination.
_ROWS_PER_STRATUM = 20
_EXPLAINED = 1e-16  # A residual with less than this share of the sum of squares is rounding.
_BLOCK_ROWS = 4096


class Independence(NamedTuple):
    """The claim that `a` and `b` are independent given the nodes `given`."""

    a: Node
    b: Node
    given: tuple[Node, ...]

    def __repr__(self) -> str:
        given = f" | {', '.join(map(str, self.given))}" if self.given else ""
        return f"{self.a} _||_ {self.b}{given}"


class IndependenceTest(NamedTuple):
    """One claim's chi-squared test. `adjusted_p_value` is Holm's, over all the claims."""

    claim: Independence
    method: str
    statistic: float
    dof: int
    p_value: float
    adjusted_p_value: float


@dataclass(frozen=True, repr=False)
class IndependenceTests:
    """The tests of a graph's claims, from the least to the most compatible with the table.

    Attributes
    ----------
    tests : tuple of IndependenceTest
    alpha : float
    dropped : int
        Rows left out for a missing cell.
    """

    tests: tuple[IndependenceTest, ...]
    alpha: float
    dropped: int

    @property
    def rejected(self) -> list[Independence]:
        """The claims that the table contradicts. Each points to a missing arrow or cause."""
        return [test.claim for test in self.tests if test.adjusted_p_value < self.alpha]

    def __iter__(self) -> Iterator[IndependenceTest]:
        return iter(self.tests)

    def __len__(self) -> int:
        return len(self.tests)

    def __repr__(self) -> str:
        if not self.tests:
            return "The graph implies no independence among these columns, so none can be tested."
        title = f"The table contradicts {len(self.rejected)} of {len(self)} implied independencies"
        rows: list[list[Any]] = [["claim", "test", "chi^2", "dof", "p", "Holm's p", ""]]
        for claim, method, statistic, dof, p_value, adjusted in self.tests[:MOST_LINES]:
            verdict = "rejected" if adjusted < self.alpha else "" if dof else "untestable"
            figures = [f"{statistic:.1f}", dof, f"{p_value:.2g}", f"{adjusted:.2g}"]
            rows.append([claim, method, *figures, verdict])
        lines = [f"{title} (alpha={self.alpha:g})", *aligned(rows)]
        if len(self) > MOST_LINES:
            lines.append(f"({len(self) - MOST_LINES:,} more)")
        if self.dropped:
            lines.append(f"Dropped as incomplete: {self.dropped:,} rows.")
        return "\n".join(lines)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the smallest adjusted p-values, those below 1e-10 at that edge."""
        shown = self.tests[:MOST_LINES]
        ax = labelled_rows(ax, [test.claim for test in shown], 4.5, 0.25)
        ax.axvline(self.alpha, color="tab:red", linewidth=0.8)
        ax.plot([max(test.adjusted_p_value, 1e-10) for test in shown], range(len(shown)), "o")
        ax.set(xscale="log", xlabel="Holm's p (rejected left of the line)")
        return ax


def run_tests(
    claims: Sequence[Independence],
    table: Table,
    categorical: Any,
    weights: Any,
    missing: str,
    alpha: float,
) -> IndependenceTests:
    """Test each claim on the rows of `table`."""
    alpha, categorical = fraction(alpha, "alpha"), column_names(table, categorical, "categorical")
    names = list(dict.fromkeys(name for a, b, given in claims for name in (a, b, *given)))
    rows = Rows(table, names, weights=weights, missing=missing)
    counts = rows.counts()
    variables = {name: rows.variable(name, categorical) for name in names}
    variables = {name: as_discrete(each) or each for name, each in variables.items()}

    results = []
    for claim in claims:
        a, b, *given = involved = [variables[name] for name in (claim.a, claim.b, *claim.given)]
        discrete = [each for each in involved if isinstance(each, Categories)]
        if len(discrete) == len(involved):
            method, (statistic, dof) = "contingency", _contingency(discrete, counts)
        else:
            conditions = _conditions(dict(zip(claim.given, given, strict=True)), len(rows))
            pair = {claim.a: a}, {claim.b: b}
            method, (statistic, dof) = "residuals", _residual_products(pair, conditions, counts)
        p_value = float(special.chdtrc(dof, statistic)) if dof else 1.0
        results.append(IndependenceTest(claim, method, statistic, dof, p_value, p_value))
    results.sort(key=lambda test: test.p_value)
    scaled = [test.p_value * (len(results) - rank) for rank, test in enumerate(results)]
    holm = np.minimum(np.maximum.accumulate(scaled), 1).tolist()
    tests = tuple(t._replace(adjusted_p_value=p) for t, p in zip(results, holm, strict=True))
    return IndependenceTests(tests, alpha, int(np.count_nonzero(rows.incomplete)))


def _contingency(columns: Sequence[Categories], counts: Array) -> tuple[float, int]:
    """Return Pearson's statistic for the first two columns, summed over strata of the others.

    Each stratum's is scaled by (n − 1) / n, which makes its mean its degrees of freedom exactly.
    """
    a, b, *given = columns
    stratum, row, column, cell = (
        strata([*given, *extra], len(counts))[0] for extra in ([], [a], [b], [a, b])
    )
    in_stratum, in_row, in_column, in_cell = (
        np.bincount(index, counts)[index] for index in (stratum, row, column, cell)
    )

    def per_stratum(values: Array) -> Array:
        return np.bincount(stratum, counts * values)

    # χ² = n (Σ O² / (row total · column total) − 1), and a cell's rows have counts that sum to O.
    pearson = (per_stratum(1 - 1 / in_stratum)) * (per_stratum(in_cell / in_row / in_column) - 1)
    dof = (per_stratum(1 / in_row).round() - 1) @ (per_stratum(1 / in_column).round() - 1)
    return max(float(pearson.sum()), 0.0), int(dof)


def _conditions(given: Mapping[Node, Variable], rows: int) -> Design:
    """Return a design that is quadratic in numbers and, if rows allow, saturated in categories."""
    numeric = {name: each for name, each in given.items() if not isinstance(each, Categories)}
    index, count = strata((each for each in given.values() if isinstance(each, Categories)), rows)
    if count <= min(_MOST_STRATA, rows / _ROWS_PER_STRATUM):
        given = {**numeric, object(): Categories(index, tuple(range(count)))}
    return Design(given, [(name, name) for name in numeric], rows)


def _residual_products(
    pair: Sequence[Mapping[Node, Variable]], conditions: Design, counts: Array
) -> tuple[float, int]:
    """Test that the products of two variables' residuals have mean 0 (Shah and Peters 2020).

    It holds if the regression on `conditions` is right for either variable.
    """
    solver = inverse(conditions.gram(counts))
    residuals = []
    for variable in pair:
        values = Design(variable, [], len(counts)).features().T
        residual = values - conditions.dot(conditions.project(values * counts) @ solver)
        residuals.append(residual[residual**2 @ counts > _EXPLAINED * (values**2 @ counts)])
    a, b = residuals
    if (size := len(a) * len(b)) > MOST_TERMS:
        names = " and ".join(repr(name) for variable in pair for name in variable)
        raise ValueError(f"{names} have too many categories to test; merge some")
    if not size:
        return 0.0, 0
    total, covariance = np.zeros(size), np.zeros((size, size))
    for start in range(0, len(counts), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        products = (a[:, None, rows] * b[:, rows]).reshape(size, -1)
        total += products @ counts[rows]
        covariance += (products * counts[rows]) @ products.T
    return float(total @ inverse(covariance) @ total), size - len(aliased(covariance))
