"""Reading and writing the Bayesian Interchange Format, of bnlearn, aGrUM, pgmpy and JavaBayes.

    variable grass { type discrete [ 2 ] { wet, dry }; property anything; }
    probability ( grass | rain ) { (yes) 0.9, 0.1; default 0.1, 0.9; }
    probability ( "grass" "rain" ) { table 0.9 0.1 0.1 0.9; }

Commas count as spaces, except where the words would then not fit: pgmpy writes labels with spaces
and no quotes. In a flat ``table`` the child varies slowest, and the last parent fastest.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, product
from typing import Any, NoReturn, TypeAlias

import numpy as np

from cfund._checks import Array, listing
from cfund.bayes._errors import DefinitionError, LineError
from cfund.bayes._files.labels import read_property, restore, spell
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
_BLANK = re.compile(r"(?:\s|//[^\n]*|/\*.*?\*/)+", re.DOTALL)
_PUNCTUATION = frozenset([*'{}()[];|"', ""])
_SYNTAX = frozenset(["{", "}", ";", '"', ""])  # Never part of a label without quotes.
# What aGrUM reads, which is the least of any program: no quotes, and no word like a float's start.
_KEYWORDS = "network|variable|probability|property|type|discrete|default|table"
_NAME = re.compile(rf"(?!({_KEYWORDS})\Z)([A-Za-z_]|[0-9]+[A-DF-Za-df-z_])[A-Za-z0-9_.-]*")
_STATE = re.compile(rf"-?[0-9]+|{_NAME.pattern}")
_Span: TypeAlias = tuple[int, int]


@dataclass
class _Block:
    """A ``probability`` block. Positions are indices of tokens."""

    position: int
    family: _Span  # Which words make a name is known once all the variables are declared.
    parents: tuple[str, ...] = ()
    keys: list[_Span] = field(default_factory=list)  # Where each row's parents' states are.
    spans: list[_Span] = field(default_factory=list)  # Where each row's numbers are.
    whole: dict[str, _Span] = field(default_factory=dict)  # "table" and "default".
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
        self.true_names: dict[str, str] = {}
        self.unnamed: list[_Block] = []
        self.blocks: dict[str, _Block] = {}
        self.spaced_names, self.quotes = False, '"' in text

    def network(self) -> Model:
        readers = {"network": self.header, "variable": self.variable, "probability": self.block}
        try:
            while self.tokens[self.at]:
                readers[self.expect(*readers)]()
        except DefinitionError as error:
            self.fail(error, self.at - 1)
        for block in self.unnamed:
            self.name_block(block)
        if not self.declared:
            self.fail("the file declares no variable")
        variables = [self.assemble(name) for name in self.declared]
        try:
            return Model(variables)
        except DefinitionError as error:
            blocks = {self.true_names[name]: block for name, block in self.blocks.items()}
            block = blocks.get(error.variable, self.unnamed[0])
            spans = dict(zip(block.rows, block.spans, strict=True))
            span = spans.get(-1 if error.row is None else error.row)
            self.fail(error, span[0] if span else block.position)

    def header(self) -> None:
        self.until("{")
        while self.expect("property", "}") != "}":
            self.property_words()

    def variable(self) -> None:
        position, span = self.at, self.until("{")
        self.spaced_names |= (spaced := span[1] - position > 1)
        names = self.phrases(span) if spaced else self.words(span)
        if len(names) != 1:
            self.fail(f"expected one variable's name, got {listing(names) or 'none'}", position)
        if (name := names[0]) in self.declared:
            self.fail(f"variable {name!r} is declared twice", position)
        states: tuple[str, ...] = ()
        properties: dict[str, str] = {}
        while (word := self.expect("property", "}" if states else "type")) != "}":
            if word == "type":
                states = self.discrete(name)
            else:
                properties |= read_property(self.property_words())
        self.declared[name] = position
        self.spellings[name] = {state: index for index, state in enumerate(states)}
        try:
            self.true_names[name], self.states[name] = restore(name, states, properties)
        except ValueError as error:
            self.fail(error, position)

    def discrete(self, name: str) -> tuple[str, ...]:
        self.expect("discrete")
        self.expect("[")
        position, count = self.at, self.words(self.until("]"))
        self.expect("{")
        span = self.until("}")
        states = self.words(span)
        if count != (str(len(states)),) or not _PUNCTUATION.isdisjoint(self.tokens[slice(*span)]):
            phrases = self.phrases(span)
            states = phrases if len(phrases) > 1 or count == ("1",) else states
        if count != (str(len(states)),):
            message = f"{name!r} declares {' '.join(count)[:20]} states but lists {len(states)}"
            self.fail(f"{message}: {listing(states)}", position)
        self.at += self.tokens[self.at] == ";"
        return check_states(states, name)

    def name_block(self, block: _Block) -> None:
        """Find the child and the parents of a block, among the declared variables."""
        start, stop = block.family
        bar = start + [*self.tokens[start:stop], "|"].index("|")
        sides = [(start, bar), (bar + 1, stop)]
        family = [*self.words(sides[0]), *self.words(sides[1])]
        if self.spaced_names:
            phrases = [name for side in sides for name in self.phrases(side)]
            family = phrases if bar < stop or set(phrases) <= self.declared.keys() else family
        elif bar < stop and bar != start + 1:
            self.fail("expected one variable's name before '|'", start)
        if not family:
            self.fail("expected a variable's name", start)
        if (name := family[0]) in self.blocks:
            self.fail(f"{name!r} has two probability blocks", start)
        for member in family:
            if member not in self.declared:
                self.fail(f"variable {member!r} is not declared", start)
        try:
            self.blocks[name], block.parents = block, check_parents(family[1:], name)
        except DefinitionError as error:
            self.fail(error, start)

    def block(self) -> None:
        self.expect("(")
        self.unnamed.append(block := _Block(self.at, self.until(")")))
        self.expect("{")
        while (word := self.expect("(", "table", "default", "property", "}")) != "}":
            if word == "(":
                start, stop = self.statement()
                if ")" not in (backwards := self.tokens[stop - 1 : start - 1 : -1]):
                    self.unexpected("')'", stop)
                numbers = stop - backwards.index(")")  # The last, since a label may hold one.
                block.keys.append((start, numbers - 1))
                block.spans.append((numbers, stop))
            elif word == "property":
                self.property_words()
            elif word in block.whole:
                self.fail(f"this block has a second {word}", self.at - 1)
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
        parents = [self.true_names[parent] for parent in block.parents]
        return Variable(
            self.true_names[name], self.states[name], table.reshape(*shape, size), parents
        )

    def from_rows(self, name: str, block: _Block, rows: int, size: int) -> Array:
        axes = [self.spellings[parent] for parent in block.parents]
        seen: set[int] = set()
        for span, (position, _) in zip(block.keys, block.spans, strict=True):
            if len(key := self.words(span)) != len(axes):
                key = self.phrases(span)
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

    def numbers(self, spans: list[_Span], count: int, name: str) -> Array:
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

    def until(self, end: str) -> _Span:
        """Pass the next `end`, and return the span before it. A label may hold brackets."""
        start, tokens = self.at, self.tokens
        stop = at = start
        while (token := tokens[at]) not in _SYNTAX:
            stop = at if token == end else stop
            at += 1
            if token == end == "]":
                break
        self.at = stop if tokens[stop] == end else at
        self.expect(end)
        return start, self.at - 1

    def words(self, span: _Span) -> tuple[str, ...]:
        """Return each token as a label."""
        tokens = self.tokens[span[0] : span[1]]
        return tuple([t[1:-1] if t[0] == '"' else t for t in tokens] if self.quotes else tokens)

    def phrases(self, span: _Span) -> tuple[str, ...]:
        """Return the labels between commas, other than those inside brackets as in ``(0, 5]``."""
        phrases: list[str] = []
        depth = 0
        for at, word in enumerate(self.words(span), span[0]):
            gap = self.gaps[at]
            if not phrases or (depth <= 0 and "," in gap):
                phrases.append(word)
            else:
                phrases[-1] += gap + word
            depth += (self.tokens[at] in ("(", "[")) - (self.tokens[at] in (")", "]"))
        return tuple(phrases)

    @cached_property
    def gaps(self) -> list[str]:
        """The spaces and commas before each token, which few files need."""
        gaps = (self.text[found.start() : found.start(1)] for found in _TOKEN.finditer(self.text))
        return [_BLANK.sub(" ", gap) for gap in gaps]

    def statement(self) -> _Span:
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
    advice = ". A path that ends in .bifxml keeps them as they are, as XMLBIF"
    variables = spell(model, _NAME.fullmatch, _STATE.fullmatch, advice)
    names, states = [v.name for v in variables], [v.states for v in variables]
    lines = ["network unknown {", "}"]
    for v, name in enumerate(names):
        lines.append(f"variable {name} {{")
        lines.append(f"  type discrete [ {model.sizes[v]} ] {{ {', '.join(states[v])} }};")
        lines += [f"  property {text};" for text in variables[v].properties]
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
