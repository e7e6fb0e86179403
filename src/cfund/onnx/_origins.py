"""What a file's tensors were in the model that it came from, as far as its exporter has noted.

PyTorch's exporters store equal tensors once, such as the ones and zeros of untrained norms. These
are different weights, which must train apart. They also fold what needs no input into new tensors.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

PARAMETER, BUFFER, CONSTANT = "PARAMETER", "BUFFER", "CONSTANT"
LIKELY_BUFFER = "LIKELY_BUFFER"  # It trains only if the user unfreezes it by its whole name.

_SIGNATURE = re.compile(rf"^(\w+): ({PARAMETER}|{BUFFER}) target='([^']*)'", re.MULTILINE)


def _note(message: Any, ending: str) -> str:
    entries = getattr(message, "metadata_props", ())
    return next((str(entry.value) for entry in entries if str(entry.key).endswith(ending)), "")


def is_copy(node: Any) -> bool:
    """Tell whether PyTorch's older exporter has put this node where a weight of its name was."""
    is_identity = (node.op_type, len(node.input), len(node.output)) == ("Identity", 1, 1)
    return is_identity and not _note(node, "") and not str(node.output[0]).startswith("/")


class Origins:
    """The notes of PyTorch's newer exporter, or of `save`. `kinds` has each noted initializer."""

    def __init__(self, graph: Any) -> None:
        lines = _SIGNATURE.findall(_note(graph, ".graph_signature"))
        self._arguments = {argument: name for argument, _, name in lines}  # Those of its FX graph.
        self._state = {name: kind for _, kind, name in lines}
        self._folded: dict[str, set[str]] = {}  # The parameters that went into each.
        self.kinds: dict[str, str] = {}
        for x in (*graph.value_info, *graph.initializer):
            if kind := _note(x, ".kind"):
                self.kinds[x.name] = kind
            elif self._state and (sources := _note(x, ".folded_from")):
                names = re.findall(r"'([^']*)'", sources)
                self._folded[x.name] = {y for y in names if self._state.get(y) == PARAMETER}
                self.kinds[x.name] = PARAMETER if self._folded[x.name] else CONSTANT
        self._stored = {x.name for x in graph.initializer}

    def merged(self, node: Any, inputs: Sequence[str]) -> Iterator[tuple[int, str, str]]:
        """Yield each place where an input stands for an equal tensor, and its name and kind."""
        arguments = re.findall(r"%(\w+)", _note(node, ".fx_node")) if self._state else []
        own = [self._arguments[x] for x in arguments if x in self._arguments]
        places = [i for i, x in enumerate(inputs) if x in self._state]
        for place, name in zip(places, own, strict=True) if len(places) == len(own) else ():
            if name not in self._stored:
                yield place, name, self._state[name]
        sources = [self._folded.get(name, set()) for name in inputs]
        if own and not places and all(each.isdisjoint(own) for each in sources):
            for place, name in itertools.compress(enumerate(inputs), sources):
                yield place, f"{name}.{own[0]}", PARAMETER
