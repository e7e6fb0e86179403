"""Run, fine-tune and write ONNX models. It needs the ``onnx`` extra."""

from cfund.onnx._load import load
from cfund.onnx._model import Model

__all__ = ["Model", "load"]
