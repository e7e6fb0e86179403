"""Reading and writing the text form of DAGitty's diagrams.

::

    diagram   = ["strict"] [kind [name]] "{" statement* "}" | statement*
    statement = name "=" value | operand (arrow operand)* ["[" attribute* "]"]
    operand   = name | "{" statement* "}"

In quotes, a backslash stands for itself unless a quote or a line break follows it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple, NoReturn, TypeAlias

from cfund.causal._rows import Node

Edge: TypeAlias = tuple[Node, Node]

MARKS = ("exposure", "outcome", "latent", "adjusted", "selected")
SPELLINGS = {
    **{mark: mark for mark in MARKS},
    **{mark[0]: mark for mark in MARKS},
    **{"source": "exposure", "target": "outcome", "unobserved": "latent", "u": "latent"},
}
_ARROWS = {"->": "->", "→": "->", "<-": "<-", "←": "<-", "<->": "<->", "↔": "<->"}
_KINDS = ("dag", "digraph", "graph", "pdag", "mag", "pag")
_DEEPEST = 100
_BARE_NAME = r"[\w.]+"
_LAYOUT = ("graph", "node", "edge")  # As in graph [bb="0,0,1,1"], these are not variables.
_ESCAPE = r'\\(?:(")|[\r\n]+)'
_ESCAPE_IN_VERSION_1 = r'\\(["\\])'  # cfund 0.1.0 wrote each backslash twice.
_TOKEN = rf"""(?P<gap>[\s;,\ufeff]+)
    |(?P<comment>(?:\#|//)[^\r\n]*)
    |"(?P<quoted>(?:ESCAPE|[^"\r\n])*+)"
    |(?P<arrow>[<@]?-+[>@]|[<@]-+|--+|[→←↔])
    |(?P<name>(?:(?<==)|(?<==\ ))[\w.+-]+|{_BARE_NAME})  # A value may be a signed number.
    |(?P<symbol>[\[\]{{}}=])
    |(?P<stray>.)"""
# What cfund 0.1.0 wrote: nodes with their marks, then arrows, one a line and with no positions.
_OLD_NAME = rf'(?:{_BARE_NAME}|"(?:[^"\\\n]|\\["\\])*")'
_VERSION_1 = re.compile(
    rf"\ufeff?dag {{\r?\n(?:{_OLD_NAME}(?: \[[a-z,]+\]| <?-> {_OLD_NAME})?\r?\n)+}}\s*"
)


@dataclass
class Diagram:
    """Nodes in order of appearance with their marks, arrows, and two-headed arrows."""

    marks: dict[Node, set[str]] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    bidirected: list[Edge] = field(default_factory=list)


def parse(text: str) -> Diagram:
    """Return the diagram that `text` describes, or name the line at fault."""
    return _Parser(text, _ESCAPE_IN_VERSION_1 if _VERSION_1.fullmatch(text) else _ESCAPE).read()


def unparse(diagram: Diagram) -> str:
    """Return text that `parse` and DAGitty read as `diagram`."""
    body = "\n".join(statements(diagram))
    heading = "dag{" if "\\" in body else "dag {"  # Without the space, it is not `_VERSION_1`.
    return f"{heading}\n{body}\n}}"


def statements(diagram: Diagram) -> Iterator[str]:
    """Yield the text of each node, and then of each arrow."""
    for node, marks in diagram.marks.items():
        shown = ",".join(mark for mark in MARKS if mark in marks)
        yield _quote(node) + (f" [{shown}]" if shown else "")
    yield from (f"{_quote(a)} -> {_quote(b)}" for a, b in diagram.edges)
    yield from (f"{_quote(a)} <-> {_quote(b)}" for a, b in diagram.bidirected)


def _quote(node: Node) -> str:
    name = str(node)
    if re.fullmatch(_BARE_NAME, name, re.ASCII):
        return name
    # An escaped line break keeps a last backslash from escaping the closing quote.
    return '"' + name.replace('"', '\\"') + "\\\n" * name.endswith("\\") + '"'


class _Token(NamedTuple):
    kind: str  # "name", "arrow", "end", or the symbol itself.
    text: str
    offset: int
    after_comma: bool = False


class _Parser:
    def __init__(self, text: str, escape: str) -> None:
        self.text, self.escape = text, escape
        self.tokens = [*self.scan(), *[_Token("end", "", len(text.rstrip()))] * 3]
        self.place = 0
        self.diagram = Diagram()

    def scan(self) -> Iterator[_Token]:
        comma = False
        for match in re.finditer(_TOKEN.replace("ESCAPE", self.escape), self.text, re.VERBOSE):
            kind, offset = str(match.lastgroup), match.start()
            text = match[kind]
            if kind == "stray":
                self.fail(offset, f"unexpected {text!r}; put a name with it in double quotes")
            elif kind == "quoted":
                yield _Token("name", re.sub(self.escape, r"\1", text), offset, comma)
            elif kind not in ("gap", "comment"):
                yield _Token(text if kind == "symbol" else kind, text, offset, comma)
            comma = kind == "gap" and "," in text

    def fail(self, offset: int, problem: str) -> NoReturn:
        number = len((self.text[:offset] + " ").splitlines())
        line = (self.text + " ").splitlines()[number - 1].strip()
        raise ValueError(f"line {number} of the graph ({line[:80]!r}): {problem}")

    def peek(self, ahead: int = 0) -> _Token:
        return self.tokens[self.place + ahead]

    def take(self, kind: str, wanted: str = "") -> _Token:
        token = self.peek()
        if token.kind != kind:
            found = "the end" if token.kind == "end" else repr(token.text)
            self.fail(token.offset, f"expected {wanted or repr(kind)}, got {found}")
        self.place += 1
        return token

    def read(self) -> Diagram:
        if self.peek().text.lower() == "strict" and self.peek(1).text.lower() in _KINDS:
            self.place += 1
        first = self.peek()
        heading = 1 + (self.peek(1).kind == "name")
        if first.text.lower() in _KINDS and self.peek(heading).kind == "{":
            if first.text.lower() not in ("dag", "digraph"):
                self.fail(first.offset, f"only a dag can be read, not a {first.text}")
            self.place += heading
            self.operand(0)
        else:
            self.statements(0)
        self.take("end", "the end")
        return self.diagram

    def statements(self, depth: int) -> list[Node]:
        """Read up to a closing brace or the end, and return the nodes mentioned."""
        mentioned: list[Node] = []
        previous = None
        while self.peek().kind not in ("}", "end"):
            if self.peek(1).kind == "=":  # Layout, such as bb="0,0,1,1".
                self.attribute()
                continue
            if self.peek().text in _LAYOUT and self.peek(1).kind == "[":
                place = self.place
                self.place += 1
                if not self.marks():
                    continue
                self.place = place  # Only a variable has marks.
            first, operands = self.peek(), [self.operand(depth)]
            while self.peek().kind == "arrow":
                arrow = self.take("arrow")
                operands.append(self.operand(depth))
                self.connect(arrow, product(operands[-2], operands[-1]))
            start = self.peek().offset
            marks = self.marks()
            if marks and (len(operands) > 1 or self.peek().kind == "arrow"):
                self.fail(start, f"[{min(marks)}] is beside an arrow; mark the node on its own")
            # In "A, B -> C" the grammar gives A no arrow, which is not what its writer meant.
            shape = "arrows" if len(operands) > 1 else "marked" if marks else "bare"
            if first.after_comma and {previous, shape} == {"arrows", "bare"}:
                self.fail(first.offset, "a comma does not group; write {A B} -> C or A -> {B C}")
            previous = shape
            for node in operands[0]:
                self.diagram.marks[node] |= marks
            mentioned += [node for operand in operands for node in operand]
        return mentioned

    def operand(self, depth: int) -> list[Node]:
        if self.peek().kind != "{":
            name = self.take("name", "a name").text
            self.diagram.marks.setdefault(name, set())
            return [name]
        brace = self.take("{")
        if depth > _DEEPEST:
            self.fail(brace.offset, f"braces nest more than {_DEEPEST} deep")
        nodes = self.statements(depth + 1)
        self.take("}")
        return list(dict.fromkeys(nodes))

    def connect(self, arrow: _Token, pairs: Iterable[Edge]) -> None:
        match _ARROWS.get(arrow.text):
            case "->":
                self.diagram.edges += pairs
            case "<-":
                self.diagram.edges += [(b, a) for a, b in pairs]
            case "<->":
                self.diagram.bidirected += pairs
            case _:
                self.fail(arrow.offset, f"an edge must be ->, <- or <->, got {arrow.text}")

    def marks(self) -> set[str]:
        """Read any bracketed attributes, and return the marks among them."""
        marks = set()
        while self.peek().kind == "[":
            self.take("[")
            while self.peek().kind != "]":
                key, value = self.attribute()
                mark = SPELLINGS.get(key.text.lower())
                if mark is None and value is None:  # A misspelt "latent" must not pass unseen.
                    self.fail(key.offset, f"unknown mark {key.text!r}; use {', '.join(MARKS)}")
                if key.text == "dir" and value != "forward":  # Graphviz would redraw the arrow.
                    self.fail(key.offset, f"instead of dir={value}, write ->, <- or <->")
                if mark is not None:  # As in DAGitty, whatever its value: [latent=0] is latent.
                    marks.add(mark)
            self.take("]")
        return marks

    def attribute(self) -> tuple[_Token, str | None]:
        key = self.take("name", "an attribute or ']'")
        if self.peek().kind != "=":
            return key, None
        self.take("=")
        return key, self.take("name", "a value").text
