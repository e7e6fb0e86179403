"""Neural networks on NumPy arrays: layers, models, losses and training."""

from cfund.nn._box import concat, stack
from cfund.nn._conv import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from cfund.nn._linear import Embedding, Linear
from cfund.nn._module import Module
from cfund.nn._sequential import Sequential, chain
from cfund.nn._shapes import Flatten, Identity, Transpose, Unflatten
from cfund.nn._stream import Stream

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Embedding",
    "Flatten",
    "Identity",
    "Linear",
    "Module",
    "Sequential",
    "Stream",
    "Transpose",
    "Unflatten",
    "chain",
    "concat",
    "stack",
]
