"""Reading XMLBIF 0.3, in whose tables the child varies fastest and the first parent slowest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from xml.parsers import expat

import numpy as np

from cfund.bayes._errors import DefinitionError, LineError
from cfund.bayes._model import Model, Variable, check_parents, check_states

_MAX_DEPTH = 32


@dataclass(slots=True)
class _Element:
    """An XML element that knows its line, which ElementTree's do not."""

    tag: str
    line: int
    attributes: dict[str, str]
    children: list[_Element] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces).strip()

    def every(self, tag: str) -> list[_Element]:
        return [child for child in self.children if child.tag == tag]

    def only(self, tag: str) -> _Element:
        if len(found := self.every(tag)) != 1:
            raise LineError(self.line, f"{self.tag} must have one <{tag}>, got {len(found)}")
        return found[0]


def parse(source: str | bytes) -> Model:
    """Return the network in an XMLBIF document."""
    root = _document(source).only("BIF")
    network = root.only("NETWORK")
    if (version := root.attributes.get("VERSION", "0.3")) != "0.3":
        raise LineError(root.line, f"only XMLBIF 0.3 can be read, got version {version!r}")
    if older := network.every("PROBABILITY"):
        raise LineError(older[0].line, "<PROBABILITY> is from before XMLBIF 0.3, which is needed")
    declared, definitions = (
        _named(network, "VARIABLE", "NAME"),
        _named(network, "DEFINITION", "FOR"),
    )
    if not declared:
        raise LineError(network.line, "the file declares no variable")
    for name, element in (definitions | declared).items():
        if name not in declared or name not in definitions:
            raise LineError(element.line, f"{name!r} needs both a <VARIABLE> and a <DEFINITION>")
    states = {name: _states(name, element) for name, element in declared.items()}
    try:
        return Model([_variable(name, definitions[name], states) for name in declared])
    except DefinitionError as error:
        raise LineError(definitions[error.variable].line, error) from None


def _named(network: _Element, tag: str, name_tag: str) -> dict[str, _Element]:
    found: dict[str, _Element] = {}
    for element in network.every(tag):
        if found.setdefault(name := element.only(name_tag).text, element) is not element:
            raise LineError(element.line, f"{name!r} has a second <{tag}>")
    return found


def _states(name: str, element: _Element) -> tuple[str, ...]:
    if (kind := element.attributes.get("TYPE", "nature")).lower() not in ("nature", "chance"):
        raise LineError(element.line, f"{name!r} is a {kind} node; only chance nodes can be read")
    try:
        return check_states([outcome.text for outcome in element.every("OUTCOME")], name)
    except DefinitionError as error:
        raise LineError(element.line, error) from None


def _variable(name: str, definition: _Element, states: dict[str, tuple[str, ...]]) -> Variable:
    for given in definition.every("GIVEN"):
        if given.text not in states:
            raise LineError(given.line, f"variable {given.text!r} is not declared")
    parents = check_parents([given.text for given in definition.every("GIVEN")], name)
    shape = [len(states[member]) for member in (*parents, name)]
    table = definition.only("TABLE")
    try:
        values = np.array(table.text.replace(",", " ").split(), np.float64)
    except ValueError as error:
        raise LineError(table.line, f"the table of {name!r}: {str(error)[:80]}") from None
    if len(values) != (count := math.prod(shape)):
        raise LineError(table.line, f"expected {count} numbers for {name!r}, got {len(values)}")
    return Variable(name, states[name], values.reshape(shape), parents)


def _document(source: str | bytes) -> _Element:
    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.specified_attributes = True  # A DTD's defaults would be copied into every element.
    open_elements = [_Element("the document", 1, {})]

    def start(tag: str, attributes: dict[str, str]) -> None:
        if len(open_elements) > _MAX_DEPTH:
            raise LineError(parser.CurrentLineNumber, f"elements nest deeper than {_MAX_DEPTH}")
        upper = {key.upper(): value for key, value in attributes.items()}
        element = _Element(tag.upper(), parser.CurrentLineNumber, upper)
        open_elements[-1].children.append(element)
        open_elements.append(element)

    def refuse_entity(name: str, *_: object) -> None:
        # An entity could expand past the size limit, or stand for another file.
        raise LineError(parser.CurrentLineNumber, f"the entity {name!r} is not allowed")

    parser.StartElementHandler = start
    parser.EndElementHandler = lambda _: open_elements.pop()
    parser.CharacterDataHandler = lambda text: open_elements[-1].pieces.append(text)
    parser.EntityDeclHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(source, True)
    except expat.ExpatError as error:
        reason = expat.ErrorString(error.code).removeprefix("not well-formed ").strip("()")
        raise LineError(error.lineno, f"it is not well-formed XML: {reason}") from None
    except LookupError as error:
        raise LineError(1, f"{error}; pass encoding=") from None
    return open_elements[0]
