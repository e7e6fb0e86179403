"""Reading and writing the Bayesian Interchange Format, as bnlearn, aGrUM and JavaBayes use it.

    variable grass { type discrete [ 2 ] { wet, dry }; property anything; }
    probability ( grass | rain ) { (yes) 0.9, 0.1; default 0.1, 0.9; }
    probability ( "grass" "rain" ) { table 0.9 0.1 0.1 0.9; }

Commas count as spaces. In a flat ``table`` the child varies slowest, and the last parent fastest.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, product
from typing import Any, NoReturn

import numpy as np

from cfund._checks import Array
from cfund._tables import listing
from cfund.bayes._errors import DefinitionError, LineError
from cfund.bayes._model import Model, Variable, check_parents, check_states

# Nothing backtracks, and an unclosed comment takes the rest, so the time is linear in the size.
_TOKEN = re.compile(
    r"""
    [\s,]*+ (?: (?: //[^\n]*+ | /\*.*?\*/ ) [\s,]*+ )*+
    ( [^\s,{}()\[\];|"/]++ (?: (?: (?<=:)// | /(?![/*]) ) [^\s,{}()\[\];|"/]*+ )*+  # a/b, http://a
    | "[^"\n]*+" | /\*.* | . | \Z )
    """,
    re.VERBOSE | re.DOTALL,
)
_PUNCTUATION = frozenset([*'{}()[];|"', ""])
_BARE = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*|[0-9][A-Za-z0-9_]*")
# BIF knows only text. This property, which other programs skip, restores the labels' type.
_LABEL_TYPE = "cfund_label_type"
_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"False": False, "True": True}.__getitem__,
}


@dataclass
class _Block:
    """A ``probability`` block. Positions are indices of tokens."""

    position: int
    parents: tuple[str, ...]
    keys: list[tuple[str, ...]] = field(default_factory=list)  # The parents' states in each row.
    spans: list[tuple[int, int]] = field(default_factory=list)  # Where each row's numbers are.
    whole: dict[str, tuple[int, int]] = field(default_factory=dict)  # "table" and "default".
    rows: list[int] = field(default_factory=list)  # Each row's index in the table.


def parse(text: str, max_entries: int) -> Model:
    """Return the network in `text`, whose tables may hold `max_entries` numbers in all."""
    return _Parser(text.replace("\r\n", "\n").replace("\r", "\n"), max_entries).network()


class _Parser:
    def __init__(self, text: str, max_entries: int) -> None:
        self.text, self.entries_left = text, max_entries
        self.tokens: list[str] = _TOKEN.findall(text)  # The last is "", for the end.
        self.at = 0
        self.declared: dict[str, int] = {}
        self.spellings: dict[str, dict[str, int]] = {}
        self.states: dict[str, tuple[Any, ...]] = {}
        self.blocks: dict[str, _Block] = {}

    def network(self) -> Model:
        readers = {"network": self.header, "variable": self.variable, "probability": self.block}
        try:
            while self.tokens[self.at]:
                readers[self.expect(*readers)]()
        except DefinitionError as error:
            self.fail(error, self.at - 1)
        for name, block in self.blocks.items():
            for member in (name, *block.parents):
                if member not in self.declared:
                    self.fail(f"variable {member!r} is not declared", block.position)
        if not self.declared:
            self.fail("the file declares no variable")
        variables = [self.assemble(name) for name in self.declared]
        try:
            return Model(variables)
        except DefinitionError as error:
            block = self.blocks[error.variable]
            spans = dict(zip(block.rows, block.spans, strict=True))
            span = spans.get(-1 if error.row is None else error.row)
            self.fail(error, span[0] if span else block.position)

    def header(self) -> None:
        while self.tokens[self.at] not in _PUNCTUATION:
            self.at += 1
        self.expect("{")
        while self.expect("property", "}") != "}":
            self.property_words()

    def variable(self) -> None:
        position, names = self.at, self.names("{")
        if len(names) != 1:
            self.fail(f"expected one variable's name, got {listing(names) or 'none'}", position)
        if (name := names[0]) in self.declared:
            self.fail(f"variable {name!r} is declared twice", position)
        states: tuple[str, ...] = ()
        convert: Callable[[str], Any] = str
        while (word := self.expect("property", "}" if states else "type")) != "}":
            if word == "type":
                states = self.discrete(name)
            elif len(words := self.property_words()) == 2 and words[0] == _LABEL_TYPE:
                convert = _CONVERTERS.get(words[1], str)
        self.declared[name] = position
        self.spellings[name] = {state: index for index, state in enumerate(states)}
        try:
            self.states[name] = tuple(map(convert, states))
        except (KeyError, ValueError):
            self.fail(f"the states of {name!r} are not of its {_LABEL_TYPE}", position)

    def discrete(self, name: str) -> tuple[str, ...]:
        self.expect("discrete")
        self.expect("[")
        position, count = self.at, self.names("]")
        self.expect("{")
        states = check_states(self.names("}"), name)
        if count != (str(len(states)),):
            message = f"{name!r} declares {' '.join(count)[:20]} states but lists {len(states)}"
            self.fail(f"{message}: {listing(states)}", position)
        self.at += self.tokens[self.at] == ";"
        return states

    def block(self) -> None:
        self.expect("(")
        position = self.at
        child = self.names("|") if self.tokens[position + 1 : position + 2] == ["|"] else ()
        if not (family := child + self.names(")")):
            self.fail("expected a variable's name", position)
        if (name := family[0]) in self.blocks:
            self.fail(f"{name!r} has two probability blocks", position)
        block = self.blocks[name] = _Block(position, check_parents(family[1:], name))
        self.expect("{")
        while (word := self.expect("(", "table", "default", "property", "}")) != "}":
            if word == "(":
                block.keys.append(self.names(")"))
                block.spans.append(self.statement())
            elif word == "property":
                self.property_words()
            elif word in block.whole:
                self.fail(f"{name!r} has a second {word}", self.at - 1)
            else:
                block.whole[word] = self.statement()

    def assemble(self, name: str) -> Variable:
        if (block := self.blocks.get(name)) is None:
            self.fail(f"variable {name!r} has no probability block", self.declared[name])
        shape = [len(self.states[parent]) for parent in block.parents]
        rows, size = math.prod(shape), len(self.states[name])
        self.entries_left -= rows * size
        if self.entries_left < 0:
            message = f"the {rows * size:,} numbers of {name!r} take the tables past their limit"
            self.fail(f"{message}, half of max_bytes", block.position)
        if "table" not in block.whole:
            table = self.from_rows(name, block, rows, size)
        elif block.keys:
            self.fail(f"{name!r} has both a table and rows", block.position)
        else:
            table = self.numbers([block.whole["table"]], rows * size, name).reshape(size, rows).T
        return Variable(name, self.states[name], table.reshape(*shape, size), block.parents)

    def from_rows(self, name: str, block: _Block, rows: int, size: int) -> Array:
        axes = [self.spellings[parent] for parent in block.parents]
        seen: set[int] = set()
        for key, (position, _) in zip(block.keys, block.spans, strict=True):
            row = 0
            try:
                for state, axis in zip(key, axes, strict=True):
                    row = row * len(axis) + axis[state]
            except (KeyError, ValueError):
                message = f"({listing(key)}) are not states of the parents of {name!r}"
                self.fail(f"{message}, ({listing(block.parents)})", position - 1)
            if row in seen:
                self.fail(f"{name!r} has two rows for ({listing(key)})", position - 1)
            seen.add(row)
            block.rows.append(row)
        table = np.empty((rows, size))
        if "default" in block.whole:
            table[:] = self.numbers([block.whole["default"]], size, name)
        elif len(seen) < rows:
            absent = next(key for row, key in enumerate(product(*axes)) if row not in seen)
            message = f"the table of {name!r} is incomplete: it has {len(seen)} of {rows} rows"
            self.fail(f"{message}, and ({listing(absent)}) is missing", block.position)
        table[block.rows] = self.numbers(block.spans, size, name).reshape(-1, size)
        return table

    def numbers(self, spans: list[tuple[int, int]], count: int, name: str) -> Array:
        """Return the numbers in `spans`, each of which must have `count`."""
        values: list[float] = []
        for start, stop in spans:
            before = len(values)
            try:
                values += map(float, self.tokens[start:stop])
            except ValueError:
                self.unexpected("a number or ';'", start + len(values) - before)
            if stop - start != count:
                self.fail(f"expected {count} numbers for {name!r}, got {stop - start}", start)
        return np.array(values)

    def expect(self, *options: str) -> str:
        if (token := self.tokens[self.at]) not in options:
            self.unexpected(" or ".join(map(repr, options)), self.at)
        self.at += 1
        return token

    def names(self, end: str) -> tuple[str, ...]:
        """Read names up to and including `end`."""
        names: list[str] = []
        while (token := self.tokens[self.at + len(names)]) not in _PUNCTUATION:
            names.append(token[1:-1] if token[0] == '"' else token)
        self.at += len(names)
        self.expect(end)
        return tuple(names)

    def statement(self) -> tuple[int, int]:
        """Pass the next semicolon, and return the span before it."""
        start = self.at
        try:
            stop = self.tokens.index(";", start)
        except ValueError:
            stop = len(self.tokens)
        words = self.tokens[start:stop]
        # Without its semicolon, a statement would swallow the next block's.
        if stop == len(self.tokens) or ("}" in words and "{" not in words[: words.index("}")]):
            self.fail("this statement has no ';' at its end", start - 1)
        self.at = stop + 1
        return start, stop

    def property_words(self) -> list[str]:
        start, stop = self.statement()
        return self.tokens[start:stop]

    def unexpected(self, wanted: str, position: int) -> NoReturn:
        token = self.tokens[position]
        got = "a comment that is never closed" if token[:2] == "/*" else repr(token[:40])
        self.fail(f"expected {wanted}, got {got if token else 'the end of the file'}", position)

    def fail(self, message: object, position: int = 0) -> NoReturn:
        """Raise an error at the token `position`. Lines are counted only now."""
        offset = next(islice(_TOKEN.finditer(self.text), position, None)).start(1)
        offset = min(offset, len(self.text.rstrip()))
        raise LineError(self.text.count("\n", 0, offset) + 1, message) from None


def format_model(model: Model) -> str:
    """Return `model` as BIF, with every digit of its probabilities."""
    names = [_quoted(name) for name in model.names]
    states = [[_quoted(str(state)) for state in states] for states in model.states]
    lines = ["network unknown {", "}"]
    for v, name in enumerate(names):
        lines.append(f"variable {name} {{")
        lines.append(f"  type discrete [ {model.sizes[v]} ] {{ {', '.join(states[v])} }};")
        if (kind := _label_type(model.names[v], model.states[v])) != "str":
            lines.append(f"  property {_LABEL_TYPE} {kind};")
        lines.append("}")
    for v, parents in enumerate(model.parents):
        given = ", ".join(names[u] for u in parents)
        lines.append(f"probability ( {names[v]}{' | ' * bool(parents)}{given} ) {{")
        rows = model.tables[v].reshape(-1, model.sizes[v]).tolist()
        for key, row in zip(product(*(states[u] for u in parents)), rows, strict=True):
            start = f"({', '.join(key)})" if parents else "table"
            lines.append(f"  {start} {', '.join(map(repr, row))};")
        lines.append("}")
    return "\n".join(lines) + "\n"


def _label_type(name: str, states: tuple[Any, ...]) -> str:
    kinds = {type(s.item() if isinstance(s, np.generic) else s).__name__ for s in states}
    if len(kinds) > 1 or not kinds <= {"str", *_CONVERTERS}:
        raise ValueError(
            f"BIF cannot hold the states of {name!r}, {listing(states)}: they must be all text, "
            "all integers, all floats or all booleans"
        )
    return kinds.pop()


def _quoted(label: str) -> str:
    if re.search(r'["\r\n]', label):
        raise ValueError(f"BIF cannot hold {label!r}, since it has a double quote or a line break")
    return label if _BARE.fullmatch(label) else f'"{label}"'
