"""For each family of layers: how its kernels are planned for their places, and its gradient.

Importing a module enters its functions in the tables of `lowering` and `gradients`.
"""

from cfund._compile.kernels import bands, batch_norm, conv, layers, moves, recurrent

__all__ = ["bands", "batch_norm", "conv", "layers", "moves", "recurrent"]
