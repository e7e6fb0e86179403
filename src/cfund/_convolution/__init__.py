"""The convolution of neural networks: its options, and weights bound to them."""

from cfund._convolution.filter import Filter
from cfund._convolution.options import ConvOptions, Padding, PerAxis, conv_options

__all__ = ["ConvOptions", "Filter", "Padding", "PerAxis", "conv_options"]
