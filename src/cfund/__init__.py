"""Convolutional and recurrent networks on the CPU, and Bayesian and causal inference."""

import importlib
from typing import TYPE_CHECKING

from cfund._convolution import conv, conv_backward, conv_transpose, conv_transpose_backward
from cfund._filtering.functions import convolve, correlate
from cfund._runtime import get_include, get_num_threads, info, set_num_threads
from cfund._version import __version__

_SUBPACKAGES = ("bayes", "causal", "nn")  # Imported on first use, since two of them need SciPy.

if TYPE_CHECKING:
    from cfund import bayes as bayes
    from cfund import causal as causal
    from cfund import nn as nn
else:

    def __getattr__(name):
        if name in _SUBPACKAGES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *_SUBPACKAGES})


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
