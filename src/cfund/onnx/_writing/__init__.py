"""From a model to an ONNX graph: trace it at many sizes, merge the traces, and write each step."""
