"""Small graphs, ONNX Runtime as their reference, and the files that packages publish."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def info(name, x=None, free=()):
    """Describe a tensor like `x`, with some axes of any size."""
    if x is None:
        return onnx.helper.make_empty_tensor_value_info(name)
    shape = [f"{name}{axis}" if axis in free else size for axis, size in enumerate(x.shape)]
    kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def graph_of(nodes, inputs=(), outputs=("y",), constants=None):
    tensors = [onnx.numpy_helper.from_array(np.asarray(x), k) for k, x in (constants or {}).items()]
    return onnx.helper.make_graph(nodes, "test", list(inputs), list(map(info, outputs)), tensors)


def model_of(nodes, feed, constants=None, outputs=("y",), opset=18, free=(0,)):
    graph = graph_of(nodes, [info(k, x, free) for k, x in feed.items()], outputs, constants)
    opsets = [onnx.helper.make_opsetid("", opset)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=9)


def reference(model, feed):
    """Return ONNX Runtime's outputs for a model or a path."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return runtime.InferenceSession(source, options).run(None, feed)


def assert_agree(result, expected, tolerance=2e-5):
    result = result if isinstance(result, tuple | list) else [result]
    for got, want in zip(result, expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        scale = np.abs(want[np.isfinite(want)] * 1.0).max(initial=0)
        np.testing.assert_allclose(got, want, 0, tolerance * scale)


def published(package, path=""):
    """Return a path inside a package, which need not be able to run; or skip."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs the files of {package}")
    return Path(spec.submodule_search_locations[0], path)
