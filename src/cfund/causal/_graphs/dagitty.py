"""Reading and writing the text form of DAGitty's diagrams.

::

    diagram   = [kind [name]] "{" statement* "}" | statement*
    statement = name "=" value | operand (arrow operand)* ["[" attribute* "]"]
    operand   = name | "{" statement* "}"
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
_TOKEN = re.compile(
    rf"""(?P<gap>[\s;,\ufeff]+)
    |(?P<comment>(?:\#|//)[^\r\n]*)
    |"(?P<quoted>(?:[^"\\\r\n]|\\.)*)"
    |(?P<arrow>[<@]?-+[>@]|[<@]-+|--+|[→←↔])
    |(?P<name>(?:(?<==)|(?<==\ ))[\w.+-]+|{_BARE_NAME})  # A value may be a signed number.
    |(?P<symbol>[\[\]{{}}=])
    |(?P<stray>.)""",
    re.VERBOSE,
)


@dataclass
class Diagram:
    """Nodes in order of appearance with their marks, arrows, and two-headed arrows."""

    marks: dict[Node, set[str]] = field(default_factory=dict)
    edges: list[Edge] = field(default_factory=list)
    bidirected: list[Edge] = field(default_factory=list)


def parse(text: str) -> Diagram:
    """Return the diagram that `text` describes, or name the line at fault."""
    return _Parser(text).read()


def unparse(diagram: Diagram) -> str:
    """Return text that `parse` and DAGitty read as `diagram`."""
    lines = []
    for node, marks in diagram.marks.items():
        shown = ",".join(mark for mark in MARKS if mark in marks)
        lines.append(_quote(node) + (f" [{shown}]" if shown else ""))
    lines += [f"{_quote(a)} -> {_quote(b)}" for a, b in diagram.edges]
    lines += [f"{_quote(a)} <-> {_quote(b)}" for a, b in diagram.bidirected]
    return "\n".join(["dag {", *lines, "}"])


def _quote(node: Node) -> str:
    name = str(node)
    if re.fullmatch(_BARE_NAME, name, re.ASCII):
        return name
    return '"' + re.sub(r'(["\\])', r"\\\1", name) + '"'


class _Token(NamedTuple):
    kind: str  # "name", "arrow", "end", or the symbol itself.
    text: str
    offset: int
    after_comma: bool = False


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = [*self.scan(), *[_Token("end", "", len(text.rstrip()))] * 3]
        self.place = 0
        self.diagram = Diagram()

    def scan(self) -> Iterator[_Token]:
        comma = False
        for match in _TOKEN.finditer(self.text):
            kind, offset = str(match.lastgroup), match.start()
            text = match[kind]
            if kind == "stray":
                self.fail(offset, f"unexpected {text!r}; put a name with it in double quotes")
            elif kind == "quoted":
                yield _Token("name", re.sub(r'\\(["\\])', r"\1", text), offset, comma)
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
        first = self.peek()
        heading = 1 + (self.peek(1).kind == "name")
        if first.text.lower() in _KINDS and self.peek(heading).kind == "{":
            if first.text.lower() not in ("dag", "digraph"):
                self.fail(first.offset, f"only a dag can be read, not a {first.text}")
            self.place = heading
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
                if mark is not None and str(value).lower() not in ("0", "false", "no"):
                    marks.add(mark)
            self.take("]")
        return marks

    def attribute(self) -> tuple[_Token, str | None]:
        key = self.take("name", "an attribute or ']'")
        if self.peek().kind != "=":
            return key, None
        self.take("=")
        return key, self.take("name", "a value").text
