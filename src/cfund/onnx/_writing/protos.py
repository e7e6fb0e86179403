"""A finished graph as the messages of the `onnx` package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from cfund._version import __version__
from cfund.onnx._files import package
from cfund.onnx._model import Model
from cfund.onnx._writing.builder import Branch, Builder, Named, Node
from cfund.onnx._writing.table import IR_VERSION, OPSET
from cfund.onnx._writing.tracing import Tracing
from cfund.onnx._writing.varying import Varying

_MOST_BYTES = 2**31 - 2**24  # Of the weights. A message holds 2 GiB, with the nodes.


def _needed(nodes: Sequence[Node], wanted: set[str]) -> list[Node]:
    """Return the nodes that the `wanted` names need, and add to those all that the nodes take."""
    kept = []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            for branch in node.attributes.values():
                if type(branch) is Branch:
                    wanted.update(branch.outputs)
                    branch.nodes[:] = _needed(branch.nodes, wanted)
            wanted.update(node.inputs)
            kept.append(node)
    return kept[::-1]


class _Messages:
    """Makes them, with the outputs under their final names and the free axes under theirs."""

    def __init__(self, renamed: Mapping[str, str], axes: Mapping[Varying, str]) -> None:
        self.onnx, self._renamed, self._axes = package(), renamed, axes

    def _name(self, name: str) -> str:
        return str(self._renamed.get(name, name))

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, np.dtype):
            return self.onnx.helper.np_dtype_to_tensor_dtype(value)
        return self.graph(value, "branch", [], []) if type(value) is Branch else value

    def _node(self, node: Node) -> Any:
        attributes = {key: self._attribute(value) for key, value in node.attributes.items()}
        inputs, outputs = ([*map(self._name, names)] for names in (node.inputs, node.outputs))
        return self.onnx.helper.make_node(
            node.operator, inputs, outputs, node.outputs[0], **attributes
        )

    def _value(self, x: Named) -> Any:
        name = self._name(x)
        shape = [
            self._axes.get(n, f"{name}_axis_{axis}") if type(n) is Varying else n
            for axis, n in enumerate(x.shape)
        ]
        return self.onnx.helper.make_tensor_value_info(name, self._attribute(x.dtype), shape)

    def graph(self, body: Branch, name: str, inputs: Sequence[Named], arrays: list[Any]) -> Any:
        """Return a GraphProto."""
        nodes, outputs = map(self._node, body.nodes), map(self._value, body.outputs)
        return self.onnx.helper.make_graph(nodes, name, map(self._value, inputs), outputs, arrays)


def serialized(
    g: Builder,
    tracing: Tracing,
    inputs: Sequence[Named],
    outputs: Mapping[str, Named],
    axes: Mapping[Varying, str],
) -> bytes:
    """Return the bytes of the file."""
    made, renamed, ends = {y for node in g.nodes for y in node.outputs}, {}, []
    for name, y in outputs.items():
        own = y if y in made and y not in renamed else g("Identity", y)
        renamed[own] = name
        ends.append(Named(own, y.shape, y.dtype))
    wanted = set(renamed)
    body, messages = Branch(_needed(g.nodes, wanted), ends), _Messages(renamed, axes)
    arrays = {name: array for name, array in g.initializers.items() if name in wanted}
    if (size := sum(array.nbytes for array in arrays.values())) > _MOST_BYTES:
        raise ValueError(
            f"the weights take {size / 2**30:.1f} GiB, but an ONNX file holds at most 2 GiB; "
            "save the model in parts"
        )
    onnx = messages.onnx
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    for tensor in tensors:  # So that `load` knows which to train.
        tensor.metadata_props.add(
            key="cfund.kind", value=tracing.kinds.get(tensor.name, "CONSTANT")
        )
    model = onnx.helper.make_model(
        messages.graph(body, type(tracing.model).__name__, inputs, tensors),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="cfund",
        producer_version=__version__,
    )
    if isinstance(tracing.model, Model):
        onnx.helper.set_model_props(model, tracing.model.metadata)
    return model.SerializeToString()  # type: ignore[no-any-return]
