"""Checking a hand-written `vjp` against finite differences."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from cfund._checks import FLOAT64, Array, Seed, as_array, flag, generator, integer, real
from cfund._core.tape import is_float
from cfund._core.trees import leaves, map_leaves
from cfund.nn._module import Module
from cfund.nn._slots import slots
from cfund.nn._trace import Traced, trace
from cfund.nn._train.gradients import positive


def gradcheck(
    module: Module,
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    training: bool = True,
    samples: int = 50,
    rng: Seed = 0,
    **kwargs: Any,
) -> bool:
    """Check the gradients of a module's inputs and parameters against central differences.

    It works on a float64 copy, and leaves `module` as it is. It also checks that `vjp` gives the
    same output as `forward`. Inputs at a kink, such as zeros into a ReLU, have no derivative.

    Parameters
    ----------
    module : Module
    inputs : array_like or tuple
        The argument of `forward`, or a tuple of several.
    eps : float
        The step of the differences.
    atol, rtol : float
        The error allowed is ``atol + rtol * |difference|``. For an array whose gradient is
        everywhere below 1, `atol` shrinks with it.
    raise_exception : bool
        If False, a mismatch returns False.
    training : bool
        Passed to `vjp`. Random draws are the same each time.
    samples : int
        How many elements of each array to check singly. A random direction covers the rest.
    rng : int or numpy.random.Generator
    **kwargs
        Passed to `vjp`, such as ``lengths=``.

    Returns
    -------
    bool

    Raises
    ------
    AssertionError
        Naming each array whose gradient is wrong, with its worst element.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.gradcheck(nn.Linear(3, 2), np.ones((4, 3)))
    True
    """
    if not isinstance(module, Module):
        raise TypeError(f"module must be a Module, got {type(module).__name__}")
    eps, atol, rtol = positive(eps, "eps"), real(atol, "atol", 0), real(rtol, "rtol", 0)
    samples, random = integer(samples, "samples"), generator(rng)
    args = _in_float64(inputs if isinstance(inputs, tuple) else (inputs,))
    try:
        inspect.signature(module.forward).bind_partial(*args)
    except TypeError:
        raise TypeError(f"inputs holds {len(args)} arguments, more than forward takes") from None
    subject = _Subject(module, args, kwargs, flag(training, "training"), random)
    faults = [] if subject.agrees_with_forward() else ["vjp and forward give different outputs"]
    for name, gradient, moved in subject.gradients():
        # Along a unit vector, the change of the objective is the gradient's component.
        count = min(samples, gradient.size)
        places = random.choice(gradient.size, count, replace=False)
        direction = random.normal(size=gradient.shape) / np.sqrt(max(gradient.size, 1))
        claimed = np.append(gradient.flat[places], np.sum(gradient * direction))
        # Rounding can swamp a gradient near zero. A longer step shrinks it, but no real fault.
        for step in (eps, 100 * eps):
            units = (np.eye(1, gradient.size, place).reshape(gradient.shape) for place in places)
            measured = np.array([subject.slope(moved, unit, step) for unit in (*units, direction)])
            allowed = atol * min(1, np.abs(measured).max()) + rtol * np.abs(measured)
            allowed += subject.rounding / eps
            excess = np.nan_to_num(np.abs(claimed - measured) - allowed, nan=np.inf)
            if excess.max() <= 0:
                break
        else:
            worst = int(excess[:-1].argmax()) if excess[:-1].max() > 0 else -1
            index = [int(i) for i in np.unravel_index(places[worst], gradient.shape)]
            faults.append(
                f"{name}{index if worst >= 0 else ', in a random direction'}: backward gives "
                f"{claimed[worst]:.6g}, differences give {measured[worst]:.6g}"
            )
    if faults and flag(raise_exception, "raise_exception"):
        raise AssertionError("\n  ".join([f"{type(module).__name__} fails gradcheck:", *faults]))
    return not faults


def _in_float64(tree: Any) -> Any:
    """Return the arguments with their floats in float64. A list counts as an array."""
    if isinstance(tree, tuple):
        return tuple(map(_in_float64, tree))
    if isinstance(tree, dict):
        return {key: _in_float64(item) for key, item in tree.items()}
    if not (isinstance(tree, list) or hasattr(tree, "__array__")):
        return tree
    array = as_array(tree, "inputs")
    return array.astype(FLOAT64) if array.dtype.kind == "f" else array


class _Subject:
    """A float64 copy of a module, and the objective Σ output * dy for a random dy."""

    def __init__(
        self,
        module: Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        training: bool,
        random: np.random.Generator,
    ) -> None:
        self.module = copy.deepcopy(module)
        for slot in slots(self.module).values():
            if slot.value.dtype.kind == "f":
                slot.replace(slot.value.astype(FLOAT64))
        for inner in self.module.named_modules().values():
            if isinstance(vars(inner).get("dtype"), (np.dtype, type)):
                inner.dtype = FLOAT64
            vars(inner)["_has_stale_vjp"] = False  # This check is what can tell.
        self.args, self.kwargs, self.training = args, kwargs, training
        self.traced = self._run(args, {})
        outputs = leaves(self.traced.output)
        self.dys = [random.normal(size=y.shape) if is_float(y) else None for y in outputs]
        if any(is_float(y) and y.dtype != FLOAT64 for y in outputs):
            raise ValueError(
                "gradcheck needs float64 outputs for float64 inputs and parameters, but "
                f"{type(module).__name__} rounds them to a shorter type"
            )
        size = self._objective([np.abs(y) if is_float(y) else y for y in outputs], np.abs)
        self.rounding = 4 * np.finfo(FLOAT64).eps * size

    def _run(self, args: Any, parameters: dict[str, Array], training: bool = True) -> Traced:
        module = copy.deepcopy(self.module)  # Running statistics start afresh.
        module.load_state_dict(parameters, strict=False)
        training = training and self.training
        return trace(module, args, self.kwargs, record=True, training=training, rng=0)

    def _objective(self, outputs: list[Any], transform: Callable[[Array], Array]) -> float:
        pairs = zip(outputs, self.dys, strict=True)
        return sum(float(np.sum(y * transform(dy))) for y, dy in pairs if dy is not None)

    def agrees_with_forward(self) -> bool:
        """Tell whether inference gives the output that ``vjp(training=False)`` does."""
        recorded = leaves(self._run(self.args, {}, training=False).output)
        plain = leaves(copy.deepcopy(self.module)(*self.args, **self.kwargs))
        return len(recorded) == len(plain) and all(
            a.shape == np.shape(b) and np.allclose(a, b, rtol=1e-9, atol=1e-12, equal_nan=True)
            for a, b in zip(recorded, plain, strict=True)
            if is_float(a)
        )

    def gradients(self) -> Iterator[tuple[str, Array, Callable[[Array], Traced]]]:
        """Yield each array's name, its gradient, and a run of the module with that array moved."""
        dys = iter(self.dys)
        dx, grads = self.traced.backward(map_leaves(lambda _: next(dys), self.traced.output))
        inputs = leaves(self.args)
        for i, gradient in enumerate(leaves(dx)):

            def with_input(step: Array, i: int = i) -> Traced:
                moved = iter([*inputs[:i], inputs[i] + step, *inputs[i + 1 :]])
                return self._run(map_leaves(lambda _: next(moved), self.args), {})

            if gradient is not None:
                yield "x" if len(inputs) == 1 else f"x{i}", gradient, with_input
        for name, weights in self.module.parameters().items():

            def with_parameter(step: Array, name: str = name, weights: Array = weights) -> Traced:
                return self._run(self.args, {name: weights + step})

            yield name, grads[name], with_parameter

    def slope(self, moved: Callable[[Array], Traced], direction: Array, eps: float) -> float:
        """Return the derivative of the objective along `direction`."""
        ahead, behind = (leaves(moved(step * direction).output) for step in (eps, -eps))
        change = [a - b if is_float(a) else a for a, b in zip(ahead, behind, strict=True)]
        return self._objective(change, np.asarray) / (2 * eps)
