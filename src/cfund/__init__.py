"""Convolutional and recurrent networks on the CPU, and Bayesian and causal inference."""

from cfund._version import __version__

__all__ = ["__version__"]
