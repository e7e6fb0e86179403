"""Names and states as a file's text, with properties that restore what the text cannot carry.

    property cfund_label_type int;                   the states are integers, floats or booleans
    property cfund_labels = "lt_5:%3C5,a_b:a%20b";   each stand-in, and its true state
    property cfund_name = "age_group:age%20group";   the same for the variable's name

Other programs skip properties, and see the stand-ins.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np

from cfund._checks import listing
from cfund.bayes._model import Model

LABEL_TYPE, _LABELS, _NAME = "cfund_label_type", "cfund_labels", "cfund_name"
_CONVERTERS: dict[str, Callable[[str], Any]] = {
    "int": int,
    "float": float,
    "bool": {"False": False, "True": True}.__getitem__,
}
_WORDS = {"<=": "le_", ">=": "ge_", "<": "lt_", ">": "gt_", "+": "_plus"}


class Written(NamedTuple):
    """A variable as a file has it."""

    name: str
    states: list[str]
    properties: list[str]


def spell(
    model: Model, is_name: Callable[[str], object], is_state: Callable[[str], object], advice: str
) -> list[Written]:
    """Return the variables as text that passes the two tests. `advice` ends any warning."""
    variables, replaced = [], []
    for name, word, states in zip(
        model.names, _words(model.names, is_name), model.states, strict=True
    ):
        texts = [str(state) for state in states]
        if len(set(texts)) < len(texts) or any(isinstance(state, tuple) for state in states):
            raise ValueError(
                f"BIF cannot hold the states of {name!r}, {listing(states)}, and nor can XMLBIF: "
                "they must differ as text, and not be tuples"
            )
        words, properties = _words(texts, is_state), []
        kinds = {type(s.item() if isinstance(s, np.generic) else s).__name__ for s in states}
        if len(kinds) == 1 and kinds <= _CONVERTERS.keys():
            properties.append(f"{LABEL_TYPE} {kinds.pop()}")
        for key, true, given in ((_NAME, [name], [word]), (_LABELS, texts, words)):
            if pairs := [(a, b) for a, b in zip(given, true, strict=True) if a != b]:
                listed = ",".join(f"{stand_in}:{quote(text, '')}" for stand_in, text in pairs)
                properties.append(f'{key} = "{listed}"')
                replaced += pairs
        variables.append(Written(word, words, properties))
    if replaced:
        warnings.warn(
            "cfund will read every label back, but other programs will see stand-ins, such as "
            f"{replaced[0][0]!r} for {replaced[0][1]!r}{advice}",
            stacklevel=5,
        )
    return variables


def restore(
    name: str, states: Sequence[str], properties: Mapping[str, str]
) -> tuple[str, tuple[Any, ...]]:
    """Return a variable's true name and states, from those in a file and its properties."""
    if not properties:
        return name, tuple(states)

    def true(key: str, words: Sequence[str]) -> list[str]:
        if key not in properties:
            return list(words)
        texts = dict(pair.partition(":")[::2] for pair in properties[key].split(","))
        return [unquote(texts[word]) if word in texts else word for word in words]

    states = true(_LABELS, states)
    try:
        converted = tuple(map(_CONVERTERS.get(properties.get(LABEL_TYPE, ""), str), states))
    except (KeyError, ValueError):
        raise ValueError(f"the states of {name!r} are not of its {LABEL_TYPE}") from None
    return true(_NAME, [name])[0], converted


def read_property(words: Sequence[str]) -> dict[str, str]:
    """Return {key: value} from the words of a property, if it is that simple."""
    simple = len(words) == 2 or (len(words) == 3 and words[1] == "=")
    return {words[0]: words[-1].strip('"')} if simple else {}


def _words(texts: Sequence[str], allowed: Callable[[str], object]) -> list[str]:
    """Return `texts`, with a distinct and recognisable stand-in for each that is not `allowed`."""
    taken, words = set(texts), []
    for text in texts:
        word = text
        if not allowed(text):
            word = re.sub("[<>]=?|[+]", lambda sign: _WORDS[sign[0]], text)
            word = re.sub("[^A-Za-z0-9_.-]+", "_", word).strip("_")
            stem = word = word if allowed(word) else f"_{word}"
            while word in taken:
                word = f"{stem}_{len(taken) + len(word)}"
            taken.add(word)
        words.append(word)
    return words
