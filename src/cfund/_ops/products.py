"""Products of matrices and of tensors."""

from __future__ import annotations

import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from cfund._checks import Array
from cfund._core.advice import Unsupported
from cfund._core.axes import Axes, Reduced, Shape
from cfund._core.op import Gradients, Needs, Op, kept
from cfund._core.tracer import Value, apply, implements, operand
from cfund._native import seal
from cfund._ops.elementwise import summed_to

_LETTERS = string.ascii_letters
_WORTH_PLANNING = 4096  # From this many elements, einsum gains by looking for matrix products.


class MatMul(Op):
    """``a @ b``, for operands of at least two axes."""

    def run(self, a: Array, b: Array) -> Array:
        if a.ndim > 2 and b.ndim == 2 and a.size:  # One product, in place of many small ones.
            return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
        return np.asarray(a @ b)

    def record(self, needs: Needs, a: Array, b: Array) -> tuple[Array, Any]:
        saved = kept(a) if needs[1] else None, kept(b) if needs[0] else None, a.shape, b.shape
        return seal(self.run(a, b)), saved

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        a, b, a_shape, b_shape = saved
        da = summed_to(a_shape, self.run(dy, b.mT)) if needs[0] else None
        if needs[1] and len(b_shape) == 2 and dy.size and a.size:
            a, dy = a.reshape(-1, b_shape[0]), dy.reshape(-1, b_shape[1])
        return da, summed_to(b_shape, a.mT @ dy) if needs[1] else None

    def axes(self, a: Shape, b: Shape) -> Axes:
        ndim, summed = max(len(a), len(b)), Reduced(0)
        return [
            [*range(ndim - len(a), ndim - 1), summed],
            [*range(ndim - len(b), ndim - 2), summed, ndim - 1],
        ]


def _contract(inputs: list[str], output: str, operands: list[Array]) -> Array:
    plan = max(x.size for x in operands) >= _WORTH_PLANNING
    y = np.asarray(np.einsum(f"{','.join(inputs)}->{output}", *operands, optimize=plan))
    return y.copy() if len(operands) == 1 else y  # With one operand it may be a view.


class Einsum(Op):
    """A sum of products, with a letter for each axis and none twice in one operand."""

    inputs: list[str]
    output: str

    def run(self, *operands: Array) -> Array:
        return _contract(self.inputs, self.output, list(operands))

    def vjp(self, dy: Array, saved: Any, needs: Needs) -> Gradients:
        operands = [np.asarray(x) for x in saved[1:]]
        return [self._gradient(i, dy, operands) if need else None for i, need in enumerate(needs)]

    def _gradient(self, i: int, dy: Array, operands: list[Array]) -> Array:
        letters, shape = self.inputs[i], operands[i].shape
        inputs = [*self.inputs[:i], self.output, *self.inputs[i + 1 :]]
        shared = "".join(letter for letter in letters if letter in "".join(inputs))
        gradient = _contract(inputs, shared, [*operands[:i], dy, *operands[i + 1 :]])
        gradient = gradient[tuple(slice(None) if letter in shared else None for letter in letters)]
        return summed_to(
            shape, np.broadcast_to(gradient, np.broadcast_shapes(gradient.shape, shape))
        )

    def axes(self, *shapes: Shape) -> Axes:
        return [
            [self.output.index(c) if c in self.output else Reduced(0, label=c) for c in letters]
            for letters in self.inputs
        ]


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Any, b: Any) -> Value:
    """As `numpy.matmul`."""
    a, b = operand(a), operand(b)
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"shapes {a.shape} and {b.shape} do not fit a matrix product")
    y = apply(MatMul(), a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if b.ndim == 1 else y


@implements(np.einsum)
def einsum(subscripts: Any, *operands: Any, optimize: Any = False) -> Value:
    """As `numpy.einsum`, with subscripts as text."""
    if not isinstance(subscripts, str):
        raise Unsupported("inside a model, np.einsum takes its subscripts as text")
    arrays = [operand(x) for x in operands]
    # NumPy checks the subscripts, on arrays of one element.
    np.einsum(subscripts, *[np.zeros([1] * x.ndim) for x in arrays])
    left, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in _LETTERS if left.count(c) == 1))
    terms = left.split(",")
    widths = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, arrays, strict=True)]
    spare = "".join(c for c in _LETTERS if c not in subscripts)[: max(widths)]
    terms = [t.replace("...", spare[len(spare) - n :]) for t, n in zip(terms, widths, strict=True)]
    for i in range(len(terms)):
        while twice := next((c for c in terms[i] if terms[i].count(c) > 1), None):
            first, last = terms[i].index(twice), terms[i].rindex(twice)
            arrays[i] = np.diagonal(arrays[i], 0, first, last)
            terms[i] = terms[i][:first] + terms[i][first + 1 : last] + terms[i][last + 1 :] + twice
    return apply(Einsum(terms, output.replace("...", spare)), *arrays)


@implements(np.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    """As `numpy.tensordot`."""
    a, b = operand(a), operand(b)
    of_a, of_b = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    left, right = _LETTERS[: a.ndim], list(_LETTERS[a.ndim : a.ndim + b.ndim])
    pairs = zip(normalize_axis_tuple(of_a, a.ndim), normalize_axis_tuple(of_b, b.ndim), strict=True)
    for i, j in pairs:
        if a.shape[i] != b.shape[j]:
            raise ValueError(f"shapes {a.shape} and {b.shape} differ on the axes to sum over")
        right[j] = left[i]
    both = left + "".join(right)
    output = "".join(letter for letter in both if both.count(letter) == 1)
    return apply(Einsum([left, "".join(right)], output), a, b)


@implements(np.dot)
def dot(a: Any, b: Any) -> Value:
    """As `numpy.dot`."""
    if not (np.ndim(a) and np.ndim(b)):
        return np.multiply(a, b)
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner)
def inner(a: Any, b: Any) -> Value:
    """As `numpy.inner`."""
    return tensordot(a, b, (-1, -1)) if np.ndim(a) and np.ndim(b) else np.multiply(a, b)


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Value:
    """As `numpy.vecdot`."""
    a, b = np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"the vectors must have one size, got {a.shape[-1]} and {b.shape[-1]}")
    return einsum("...i,...i", a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Value:
    """As `numpy.vdot`."""
    return matmul(np.ravel(a), np.ravel(b))


@implements(np.outer)
def outer(a: Any, b: Any) -> Value:
    """As `numpy.outer`."""
    return np.ravel(a)[:, None] * np.ravel(b)


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    """As `numpy.trace`."""
    return np.diagonal(a, offset, axis1, axis2).sum(-1)
