"""Convolutional and recurrent networks on the CPU, and Bayesian and causal inference."""

from cfund._runtime import get_include, get_num_threads, info, set_num_threads
from cfund._version import __version__

__all__ = [
    "__version__",
    "get_include",
    "get_num_threads",
    "info",
    "set_num_threads",
]
