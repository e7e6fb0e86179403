"""Convolutional and recurrent networks on the CPU, and Bayesian and causal inference."""

from cfund._convolution import conv, conv_backward, conv_transpose, conv_transpose_backward
from cfund._filtering.functions import convolve, correlate
from cfund._runtime import get_include, get_num_threads, info, set_num_threads
from cfund._version import __version__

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
