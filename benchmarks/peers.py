"""The peers at their best settings."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

import cfund


def onnx_session(model: bytes | str, threads: int | None = None) -> onnxruntime.InferenceSession:
    """An ONNX Runtime session with every graph optimisation, by default on cfund's threads."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or cfund.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_call(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, np.ndarray],
    constants: Mapping[str, np.ndarray],
    outputs: Sequence[str],
) -> Callable[[], list[np.ndarray]]:
    """A call that runs a float32 graph of `nodes` on `inputs`."""
    describe = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        nodes,
        "benchmark",
        [describe(name, onnx.TensorProto.FLOAT, array.shape) for name, array in inputs.items()],
        [describe(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 20)], ir_version=10
    )
    session, feed, names = onnx_session(model.SerializeToString()), dict(inputs), list(outputs)
    return lambda: session.run(names, feed)
