"""The operations, a file for each family, with the rules that give NumPy's names to them."""

# Importing a family registers its rules.
from cfund._ops import elementwise, indexing, joining, products, reductions, shapes

__all__ = ["elementwise", "indexing", "joining", "products", "reductions", "shapes"]
