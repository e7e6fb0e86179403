"""XMLBIF 0.3, in whose tables the child varies fastest and the first parent slowest."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

import numpy as np

from cfund.bayes._errors import DefinitionError, LineError
from cfund.bayes._files.labels import read_property, restore, spell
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
    labels = {name: _labels(name, element) for name, element in declared.items()}
    try:
        return Model([_variable(name, definitions[name], labels) for name in declared])
    except DefinitionError as error:
        lines = {labels[name][0]: element.line for name, element in definitions.items()}
        raise LineError(lines.get(error.variable, network.line), error) from None


def format_model(model: Model) -> str:
    """Return `model` as XMLBIF, with every digit of its probabilities."""

    def add(parent: ElementTree.Element, tag: str, *texts: str) -> None:
        for text in texts:
            ElementTree.SubElement(parent, tag).text = text

    variables = spell(model, _is_carried, _is_carried, "")
    root = ElementTree.Element("BIF", VERSION="0.3")
    add(network := ElementTree.SubElement(root, "NETWORK"), "NAME", "unknown")
    for name, states, properties in variables:
        add(element := ElementTree.SubElement(network, "VARIABLE", TYPE="nature"), "NAME", name)
        add(element, "OUTCOME", *states)
        add(element, "PROPERTY", *properties)
    for variable, parents, table in zip(variables, model.parents, model.tables, strict=True):
        add(element := ElementTree.SubElement(network, "DEFINITION"), "FOR", variable.name)
        add(element, "GIVEN", *(variables[u].name for u in parents))
        add(element, "TABLE", " ".join(map(repr, table.ravel().tolist())))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _is_carried(text: str) -> bool:
    """Return whether readers, which trim and squeeze white space, would get `text` back."""
    return bool(text) and text.isprintable() and text == " ".join(text.split())


def _named(network: _Element, tag: str, name_tag: str) -> dict[str, _Element]:
    found: dict[str, _Element] = {}
    for element in network.every(tag):
        if found.setdefault(name := element.only(name_tag).text, element) is not element:
            raise LineError(element.line, f"{name!r} has a second <{tag}>")
    return found


def _labels(name: str, element: _Element) -> tuple[str, tuple[Any, ...]]:
    if (kind := element.attributes.get("TYPE", "nature")).lower() not in ("nature", "chance"):
        raise LineError(element.line, f"{name!r} is a {kind} node; only chance nodes can be read")
    properties: dict[str, str] = {}
    for child in element.every("PROPERTY"):
        properties |= read_property(child.text.split())
    try:
        states = check_states([outcome.text for outcome in element.every("OUTCOME")], name)
        return restore(name, states, properties)
    except ValueError as error:
        raise LineError(element.line, error) from None


def _variable(
    name: str, definition: _Element, labels: dict[str, tuple[str, tuple[Any, ...]]]
) -> Variable:
    for given in definition.every("GIVEN"):
        if given.text not in labels:
            raise LineError(given.line, f"variable {given.text!r} is not declared")
    parents = check_parents([given.text for given in definition.every("GIVEN")], name)
    shape = [len(labels[member][1]) for member in (*parents, name)]
    table = definition.only("TABLE")
    try:
        values = np.array(table.text.replace(",", " ").split(), np.float64)
    except ValueError as error:
        raise LineError(table.line, f"the table of {name!r}: {str(error)[:80]}") from None
    if len(values) != (count := math.prod(shape)):
        raise LineError(table.line, f"expected {count} numbers for {name!r}, got {len(values)}")
    return Variable(*labels[name], values.reshape(shape), [labels[u][0] for u in parents])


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
