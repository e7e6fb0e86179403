"""Saving a model, and running the file in ONNX Runtime."""

import numpy as np
import pytest

import cfund.onnx
from cfund._core.trees import leaves

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


class File:
    """A saved model that has passed ONNX's full check. Call it with the arguments of the model."""

    def __init__(self, folder, model, *inputs, **options):
        self.model, self.path = model, folder / "model.onnx"
        self.saved = cfund.onnx.save(model, self.path, *inputs, **options)
        self.proto = onnx.load(self.path)
        onnx.checker.check_model(self.proto, full_check=True)
        self.operators = [node.op_type for node in self.proto.graph.node]
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(self.path, settings)

    def __call__(self, *inputs):
        arrays = [np.asarray(x) for x in leaves(inputs) if hasattr(x, "shape")]
        return self.session.run(None, dict(zip(self.saved.inputs, arrays, strict=True)))

    def assert_agrees(self, *inputs):
        assert_close(self(*inputs), self.model(*inputs))


def assert_close(outputs, expected):
    expected = [y for y in leaves(expected) if y is not None]
    for y, wanted in zip(leaves(outputs), expected, strict=True):
        assert y.shape == np.shape(wanted)
        assert y.dtype == getattr(wanted, "dtype", y.dtype)
        scale = np.abs(np.nan_to_num(wanted * 1.0, posinf=0, neginf=0)).max(initial=0.01)
        np.testing.assert_allclose(y * 1.0, wanted * 1.0, rtol=0, atol=2e-5 * scale)
