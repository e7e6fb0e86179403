"""Formulas in the observed probabilities: building them in their simplest form, and printing them.

A formula is a product of factors. A sum binds its variables, which may hide outer ones.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from cfund.causal._rows import Node


@dataclass(frozen=True)
class Probability:
    """P(heads | given), in the observed distribution."""

    heads: frozenset[Node]
    given: frozenset[Node] = frozenset()

    @cached_property
    def free(self) -> frozenset[Node]:
        return self.heads | self.given


@dataclass(frozen=True)
class Sum:
    """The sum of `body` over the values of some variables."""

    over: frozenset[Node]
    body: Formula

    @cached_property
    def free(self) -> frozenset[Node]:
        return free(self.body) - self.over


@dataclass(frozen=True)
class Ratio:
    """`body` divided by its sum over `head`: a conditional distribution of `head`."""

    head: Node
    body: Formula

    @cached_property
    def free(self) -> frozenset[Node]:
        return free(self.body)


Factor: TypeAlias = Probability | Sum | Ratio
Formula: TypeAlias = tuple[Factor, ...]


def free(formula: Iterable[Factor]) -> frozenset[Node]:
    """Return the variables on which `formula` depends."""
    return frozenset().union(*(factor.free for factor in formula))


def mentioned(formula: Formula) -> frozenset[Node]:
    """Return every variable in `formula`, free or summed over."""
    parts = (f.free if isinstance(f, Probability) else mentioned(f.body) for f in formula)
    return frozenset().union(*parts)


def marginalise(formula: Formula, over: Sequence[Node]) -> Formula:
    """Return the sum of `formula` over the variables `over`, simplified."""
    factors, left = list(formula), list(over)
    settled = False
    while not settled:
        settled = True
        for node in left[::-1]:
            users = [index for index, factor in enumerate(factors) if node in factor.free]
            if len(users) == 1 and (rest := _sum_out(factors[users[0]], node)) is not None:
                factors[users[0] : users[0] + 1] = rest
                left.remove(node)
                settled = False
    inside = tuple(factor for factor in factors if not factor.free.isdisjoint(left))
    outside = tuple(factor for factor in factors if factor.free.isdisjoint(left))
    return (*outside, Sum(frozenset(left), inside)) if left else outside


def conditional(formula: Formula, node: Node) -> Factor:
    """Return `formula` divided by its sum over `node`, simplified."""
    body = tuple(factor for factor in formula if node in factor.free)  # The others cancel.
    if len(body) == 1 and _sum_out(body[0], node) == ():
        return body[0]
    return Ratio(node, body)


def _sum_out(factor: Factor, node: Node) -> Formula | None:
    """Return one factor's sum over `node`, if that has a simpler form."""
    if isinstance(factor, Sum):
        return marginalise(factor.body, [*factor.over, node])
    if isinstance(factor, Ratio):
        return () if factor.head == node else None
    if node not in factor.heads:
        return None
    return (Probability(factor.heads - {node}, factor.given),) if len(factor.heads) > 1 else ()


def spell(formula: Formula, order: Sequence[Node], outer: Collection[Node]) -> str:
    """Return `formula` as text, with variables in `order`.

    A sum reaches to the end of its bracket. It primes a variable that hides one of `outer`, or one
    of an enclosing sum.
    """

    def product(formula: Formula, names: Mapping[Node, str]) -> str:
        factors = sorted(_chained(formula), key=lambda factor: not isinstance(factor, Probability))
        texts = []
        for index, factor in enumerate(factors, 1):
            text = single(factor, names)
            bare = isinstance(factor, Probability) or len(factors) == 1
            last_sum = isinstance(factor, Sum) and index == len(factors)
            texts.append(text if bare or last_sum else f"[{text}]")
        return " ".join(texts)

    def single(factor: Factor, names: Mapping[Node, str]) -> str:
        if isinstance(factor, Probability):
            given = f" | {listed(factor.given, names)}" if factor.given else ""
            return f"P({listed(factor.heads, names)}{given})"
        if isinstance(factor, Ratio):
            below = marginalise(factor.body, [factor.head])
            return f"[{product(factor.body, names)}] / [{product(below, names)}]"
        bound = {node: names[node] + "'" if node in names else str(node) for node in factor.over}
        names = {**names, **bound}
        return f"sum_{{{listed(factor.over, names)}}} {product(factor.body, names)}"

    def listed(nodes: Collection[Node], names: Mapping[Node, str]) -> str:
        return ", ".join(names[node] for node in order if node in nodes)

    return product(formula, {node: str(node) for node in outer})


def _chained(formula: Formula) -> list[Factor]:
    """Join P(b | a, c) P(a | c) into P(a, b | c)."""
    factors: list[Factor] = []
    for factor in formula:
        for index, other in enumerate(factors):
            match factor, other:
                case Probability(heads, given), Probability() as first if given == first.free:
                    factors[index] = Probability(first.heads | heads, first.given)
                    break
        else:
            factors.append(factor)
    return factors
