"""Run, fine-tune and write ONNX models. It needs the ``onnx`` extra."""

from cfund.onnx._load import load
from cfund.onnx._model import Model
from cfund.onnx._save import Saved, save

__all__ = ["Model", "Saved", "load", "save"]
