"""`load`."""

from __future__ import annotations

import os
from typing import Any, cast

from cfund.nn._compiled.module import compile
from cfund.onnx._files import parsed
from cfund.onnx._graph import Graph
from cfund.onnx._model import Contents, Model, Names, between, model_of
from cfund.onnx._reading import Reader
from cfund.onnx._weights import kinds


def load(source: str | os.PathLike[str] | bytes | Any, *, outputs: Names | None = None) -> Model:
    """Read an ONNX model, to run it or to train it.

    Parameters
    ----------
    source : path, bytes or onnx.ModelProto
        A model with external data needs its path, and the data must lie in its folder.
    outputs : str or sequence of str, optional
        Tensors to compute in place of the file's outputs. What they do not need is left unread,
        and need not be supported.

    Returns
    -------
    Model
        A compiled module.

    Raises
    ------
    NotImplementedError
        It lists every operator, attribute and dtype that the model needs and cfund lacks.
    ValueError
        If the file is damaged, or too large.
    """
    try:
        return _load(source, outputs)
    except (ValueError, NotImplementedError) as error:
        kind = ValueError if isinstance(error, ValueError) else NotImplementedError
        name = os.fspath(source) if isinstance(source, (str, os.PathLike)) else "the model"
        raise kind(f"cannot load {name}: {error}") from None


def _load(source: Any, outputs: Names | None) -> Model:
    reader = Reader(*parsed(source))
    if outputs is None:
        graph = Graph(reader.nodes, reader.inputs, reader.outputs)
    else:
        graph = between(reader.nodes, reader.inputs, None, outputs)
    reader.check(graph)
    arrays = reader.arrays(graph)
    metadata = {entry.key: entry.value for entry in reader.model.metadata_props}
    contents = Contents(graph, reader.ports, arrays, kinds(reader, graph, arrays), metadata)
    return cast(Model, compile(model_of(contents, arrays)))
