"""The convolution of neural networks: options, weights bound to them, and the public functions."""

from cfund._convolution.filter import Filter
from cfund._convolution.functions import (
    conv,
    conv_backward,
    conv_transpose,
    conv_transpose_backward,
)
from cfund._convolution.options import ConvOptions, Padding, PerAxis, conv_options

__all__ = [
    "ConvOptions",
    "Filter",
    "Padding",
    "PerAxis",
    "conv",
    "conv_backward",
    "conv_options",
    "conv_transpose",
    "conv_transpose_backward",
]
