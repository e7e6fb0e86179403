"""Convolutional and recurrent networks on the CPU, and Bayesian and causal inference."""

from typing import TYPE_CHECKING

from cfund._lazy import on_first_use
from cfund._runtime import get_include, get_num_threads, info, set_num_threads
from cfund._version import __version__

if TYPE_CHECKING:
    from cfund import bayes as bayes
    from cfund import causal as causal
    from cfund import nn as nn
    from cfund import onnx as onnx
    from cfund._conv_functions import conv, conv_backward, conv_transpose, conv_transpose_backward
    from cfund._signal.functions import convolve, correlate
else:
    __getattr__, __dir__ = on_first_use(
        globals(),
        {
            "bayes": [],
            "causal": [],
            "nn": [],
            "onnx": [],
            "_conv_functions": [
                "conv",
                "conv_backward",
                "conv_transpose",
                "conv_transpose_backward",
            ],
            "_signal.functions": ["convolve", "correlate"],
        },
    )

__all__ = [
    "__version__",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "convolve",
    "correlate",
    "get_include",
    "get_num_threads",
    "info",
    "set_num_threads",
]
