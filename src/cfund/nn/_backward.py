"""The `backward` that `vjp` returns: from the outputs' gradients to `dx` and `grads`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, as_array, as_dtype
from cfund._core.axes import Shape
from cfund._core.tape import Node, Tape
from cfund._core.tracer import Tracer
from cfund._core.trees import leaves, leaves_like, map_leaves, nested_as

Backward = Callable[..., tuple[Any, dict[str, Array]]]


class Endpoint(NamedTuple):
    """What `backward` needs of an input, output or parameter, without keeping its array alive."""

    node: Node
    shape: Shape
    dtype: np.dtype[Any]


def endpoints(tree: Any) -> tuple[Any, list[Endpoint | None]]:
    """Return the nesting of `tree`, and what is needed of each tracer in it."""
    if type(tree) is Tracer:
        return None, [Endpoint(tree.tag, tree.value.shape, tree.value.dtype)]
    ends = [Endpoint(x.tag, x.shape, x.dtype) if type(x) is Tracer else None for x in leaves(tree)]
    return map_leaves(lambda _: None, tree), ends


def make_backward(
    tape: Tape,
    inputs: tuple[Any, list[Endpoint | None]],
    parameters: dict[str, Endpoint],
    optional: dict[str, Endpoint],
    read: set[Node],
    outputs: tuple[Any, list[Endpoint | None]],
) -> Backward:
    """Return `backward` for a recorded call.

    `optional` parameters get a gradient only if they reach the output. `read` has those that a
    user's code has held. `inputs` and `outputs` come from `endpoints`.
    """
    (input_tree, input_ends), (output_tree, output_ends) = inputs, outputs

    def backward(dy: Any = None, *more: Any) -> tuple[Any, dict[str, Array]]:
        seeds = seeds_for(output_tree, output_ends, dy, more)
        gradients = tape.gradients([end and end.node for end in output_ends], seeds)

        def gradient(end: Endpoint, dtype: Any = None) -> Array:
            found = None if end.node is None else gradients.get(end.node)
            if found is None:
                return np.zeros(end.shape, end.dtype)
            # Through NumPy's operations, a gradient may be `dy` itself, or a view that repeats.
            is_own = found.flags.writeable and end.node not in read
            return np.asarray(found, dtype) if is_own else np.array(found, dtype, order="C")

        dx = [None if not end or end.node is None else gradient(end) for end in input_ends]
        reached = {name: end for name, end in optional.items() if end.node in gradients}
        grads = {name: gradient(end, end.dtype) for name, end in (parameters | reached).items()}
        return nested_as(input_tree, dx), grads

    return backward


def seeds_for(tree: Any, ends: Sequence[Any], dy: Any, more: tuple[Any, ...]) -> list[Array | None]:
    """Return a gradient or None for each of an output's `ends`, from `backward`'s arguments."""
    # Several outputs take their gradients as one tuple, or one by one with the last left out.
    if isinstance(tree, tuple) and (more or not isinstance(dy, (tuple, list))):
        dy = (dy, *more, *[None] * (len(tree) - 1 - len(more)))
    elif more:
        raise TypeError(f"backward takes one gradient for this output, got {1 + len(more)}")
    elif dy is None:
        raise TypeError("dy must be an array with the shape of the output, got None")
    return [
        None if end is None or seed is None else cotangent(seed, end.shape, end.dtype)
        for end, seed in zip(ends, leaves_like(tree, dy, "dy"), strict=True)
    ]


def cotangent(dy: Any, shape: Shape, dtype: np.dtype[Any], name: str = "dy") -> Array:
    """Return the gradient of an output, which must have its shape, in its dtype."""
    array = dy if type(dy) is np.ndarray else as_array(dy, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype is dtype and array.flags.aligned:
        return array
    array = as_array(array, name)
    return as_dtype(array, dtype) if dtype.kind == "f" else array
