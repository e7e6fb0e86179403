"""ONNX's operators, each written as a model's own code would be. `table` says how.

Importing a module enters its functions in the table.
"""

from cfund.onnx._operators import (
    activations,
    arithmetic,
    control,
    indexing,
    layers,
    pooling,
    recurrent,
    reductions,
    resizing,
    sampling,
    shapes,
    spectra,
)

__all__ = [
    "activations",
    "arithmetic",
    "control",
    "indexing",
    "layers",
    "pooling",
    "recurrent",
    "reductions",
    "resizing",
    "sampling",
    "shapes",
    "spectra",
]
