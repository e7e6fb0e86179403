"""The independencies that a graph implies, and tests of them against a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy import special

from cfund._categories import Categories
from cfund._checks import Array
from cfund._tables import Table
from cfund.causal._graphs.contingency import ChiSquared, contingency_test
from cfund.causal._graphs.residuals import Conditions
from cfund.causal._report import MOST_LINES, aligned, fraction, labelled_rows
from cfund.causal._rows import Node, Rows, Variable, as_discrete, column_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Independence(NamedTuple):
    """The claim that `a` and `b` are independent given the nodes `given`."""

    a: Node
    b: Node
    given: tuple[Node, ...]

    def __repr__(self) -> str:
        given = f" | {', '.join(map(str, self.given))}" if self.given else ""
        return f"{self.a} _||_ {self.b}{given}"


class IndependenceTest(NamedTuple):
    """One claim's chi-squared test.

    Attributes
    ----------
    claim : Independence
    method : str
        ``"contingency"`` if all of its columns are discrete, or else ``"residuals"``.
    statistic, dof : float
        The statistic and its degrees of freedom, which are 0 if the claim cannot be tested.
    p_value, adjusted_p_value : float
        The second allows for the number of testable claims, by Holm's method.
    """

    claim: Independence
    method: str
    statistic: float
    dof: float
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

    @property
    def untestable(self) -> list[Independence]:
        """The claims that these rows could not have contradicted, being too few or too alike."""
        return [test.claim for test in self.tests if not test.dof]

    def to_dict(self) -> dict[str, list[Any]]:
        """Return a dict of columns: the fields of each `IndependenceTest`, and its ``verdict``."""
        table = {name: [getattr(test, name) for test in self] for name in IndependenceTest._fields}
        claims = [repr(test.claim) for test in self]
        return table | {"claim": claims, "verdict": [self._verdict(test) for test in self]}

    def _verdict(self, test: IndependenceTest) -> str:
        if not test.dof:
            return "untestable"
        return "rejected" if test.adjusted_p_value < self.alpha else "not rejected"

    def __iter__(self) -> Iterator[IndependenceTest]:
        return iter(self.tests)

    def __len__(self) -> int:
        return len(self.tests)

    def __repr__(self) -> str:
        if not self.tests:
            return "The graph implies no independence among these columns, so none can be tested."
        title = f"The table contradicts {len(self.rejected)} of {len(self)} implied independencies"
        rows: list[list[Any]] = [["claim", "test", "chi^2", "dof", "p", "Holm's p", ""]]
        for test in self.tests[:MOST_LINES]:
            claim, method, statistic, dof, p_value, adjusted = test
            figures = [
                f"{statistic:.1f}",
                f"{round(dof, 1):g}",
                f"{p_value:.2g}",
                f"{adjusted:.2g}",
            ]
            rows.append([claim, method, *figures, self._verdict(test)])
        lines = [f"{title} (alpha={self.alpha:g})", *aligned(rows)]
        if len(self) > MOST_LINES:
            lines.append(f"({len(self) - MOST_LINES:,} more)")
        if self.untestable:
            lines.append(f"These rows cannot test {len(self.untestable):,} of the claims.")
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
    rows.refuse_measurements(name for name in names if name not in categorical)
    counts = rows.counts()
    variables = {name: rows.variable(name, categorical) for name in names}
    variables = {name: as_discrete(each) or each for name, each in variables.items()}

    results = []
    for claim, method, (statistic, dof, largest) in _statistics(claims, variables, counts):
        if dof and special.chdtrc(dof, largest) < alpha:
            p_value = float(special.chdtrc(dof, statistic))
        else:
            statistic, dof, p_value = 0.0, 0, 1.0
        results.append(IndependenceTest(claim, method, statistic, dof, p_value, p_value))
    results.sort(key=lambda test: (not test.dof, test.p_value))
    testable = sum(bool(test.dof) for test in results)
    scaled = [test.p_value * max(testable - rank, 1) for rank, test in enumerate(results)]
    holm = np.minimum(np.maximum.accumulate(scaled), 1).tolist()
    tests = tuple(t._replace(adjusted_p_value=p) for t, p in zip(results, holm, strict=True))
    return IndependenceTests(tests, alpha, int(np.count_nonzero(rows.incomplete)))


def _statistics(
    claims: Sequence[Independence], variables: Mapping[Node, Variable], counts: Array
) -> Iterator[tuple[Independence, str, ChiSquared]]:
    """Yield each claim's test. Claims with the same conditions share their regressions."""
    discrete = {name: each for name, each in variables.items() if isinstance(each, Categories)}
    groups: dict[tuple[Node, ...], list[Independence]] = {}
    for claim in claims:
        groups.setdefault(claim.given, []).append(claim)
    for given, group in groups.items():
        conditions = None
        for claim in group:
            pair = {name: variables[name] for name in (claim.a, claim.b)}
            try:
                if discrete.keys() >= {*pair, *given}:
                    a, b, *others = (discrete[name] for name in (*pair, *given))
                    yield claim, "contingency", contingency_test(a, b, others, counts)
                else:
                    conditions = conditions or Conditions({n: variables[n] for n in given}, counts)
                    yield claim, "residuals", conditions.test(pair)
            except ValueError as error:
                raise ValueError(f"cannot test {claim!r}: {error}") from None
