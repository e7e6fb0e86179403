"""Neural networks on NumPy arrays: layers, models, losses and training."""

from cfund.nn._box import concat, stack
from cfund.nn._module import Module
from cfund.nn._shapes import Flatten, Identity, Transpose, Unflatten
from cfund.nn._stream import Stream

__all__ = [
    "Flatten",
    "Identity",
    "Module",
    "Stream",
    "Transpose",
    "Unflatten",
    "concat",
    "stack",
]
