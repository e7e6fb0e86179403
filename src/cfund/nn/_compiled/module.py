"""The module that `nn.compile` returns."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array, Seed, flag, generator, integer, one_of
from cfund.nn._calling import arguments
from cfund.nn._compiled import calls
from cfund.nn._compiled.compiler import Compiler
from cfund.nn._compiled.profile import Profile, profile
from cfund.nn._layers.recurrent import Recurrent
from cfund.nn._module import Module, first_as_array
from cfund.nn._run import current_run
from cfund.nn._trace import as_inputs


class Compiled(Module if TYPE_CHECKING else object):  # type: ignore[misc]
    """What `compile` adds to the class of a model. The two instances share all attributes."""

    __slots__ = ()
    _cfund_compiled: tuple[Compiler, Any]  # With the model.

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Make a model of the plain class, as ``type(fast)(...)`` and class methods mean to."""
        return cls.__bases__[1](*args, **kwargs)

    def __init_subclass__(cls) -> None:
        """Keep the model's class, and any hook of its own, from taking this for a new kind."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run inference."""
        compiler, model = self._cfund_compiled
        if current_run() is None:
            shortcut = compiler.shortcut
            if shortcut and not kwargs and (output := shortcut.run(args)) is not NotImplemented:
                return output
            given = args if args and type(args[0]) is np.ndarray else first_as_array(args)
            if (output := calls.infer(compiler, model, given, kwargs)) is not NotImplemented:
                return output
            if self._compiles_its_parts:  # Its code then needs to know the precision.
                return super().__call__(*args, **kwargs)
        return model(*args, **kwargs)

    def vjp(
        self, *args: Any, **kwargs: Any
    ) -> tuple[Any, Callable[..., tuple[Any, dict[str, Array]]]]:
        """Return the output and `backward`, as the model's `vjp` does."""
        compiler, model = self._cfund_compiled
        if model._is_single_op and not args and "x" in kwargs:  # A bare layer always gives dx.
            args = (kwargs.pop("x"),)
        # A bare recurrent layer is one kernel already, and its `vjp` has arguments of its own.
        if current_run() is None and not isinstance(model, Recurrent):
            found = calls.vjp(compiler, model, as_inputs(args), *_split(model, **kwargs))
            if found is not NotImplemented:
                return found  # type: ignore[no-any-return]
        return model.vjp(*args, **kwargs)  # type: ignore[no-any-return]

    def profile(self, *args: Any, training: bool = False, **kwargs: Any) -> Profile:
        """Time each step of the plan for these arguments. Weights and buffers stay as they are.

        Parameters
        ----------
        *args, **kwargs
            Those of a call.
        training : bool
            True times the forward and the backward pass of `vjp`, and not inference.

        Returns
        -------
        Profile
            Print it for a table. It says why, if the call runs eagerly.
        """
        return profile(*self._cfund_compiled, as_inputs(args), kwargs, flag(training, "training"))

    def __copy__(self) -> Compiled:
        return compile(copy.copy(self._cfund_compiled[1]), precision_of(self))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return compile, (self._cfund_compiled[1], precision_of(self))


def precision_of(model: Module) -> str:
    """Return the precision that a model has been compiled with, or else the default."""
    return model._cfund_compiled[0].precision if isinstance(model, Compiled) else "float32"


def _split(
    model: Module, /, training: bool = True, rng: Seed = None, **kwargs: Any
) -> tuple[dict[str, Any], tuple[Any, ...]]:
    """Return the keywords that are for `forward`, and the options of the run."""
    truncate = None
    if "truncate" in kwargs and "truncate" not in arguments(type(model).forward):
        truncate = kwargs.pop("truncate")
    truncate = None if truncate is None else integer(truncate, "truncate")
    return kwargs, (flag(training, "training"), None if rng is None else generator(rng), truncate)


@functools.lru_cache(maxsize=256)
def _compiled_class(kind: Any) -> Any:
    members = {
        "__slots__": ("_cfund_compiled",),
        "__module__": kind.__module__,
        "__doc__": kind.__doc__,
    }
    if kind._has_own_vjp:  # It has no plan, and callers look at its arguments.
        members["vjp"] = kind.vjp
    return type(kind)(kind.__name__, (Compiled, kind), members)


def compile(model: Module, precision: str = "float32") -> Compiled:
    """Return `model` in a form that runs, and takes gradients, from a plan in C.

    The first call at each shape traces `forward`, joins operations, chooses layouts and plans
    memory. Later calls run the plan. The result shares all of the model's weights and attributes,
    and follows any change to them. A call that no plan can stand for, such as one that branches
    on its data or draws NumPy's random numbers, runs as the model itself would.

    Parameters
    ----------
    model : Module
        It may be compiled already. It then stays as it is, and the result has `precision`.
    precision : {"float32", "bfloat16"}
        "bfloat16" lets the matrix products of a float32 model round their operands to 8
        significant bits, where that is faster on this CPU. Sums, weights, state, inputs and
        outputs stay float32. A float64 model stays float64 with either.

    Returns
    -------
    Module
        An instance of the model's class, with one more method, ``profile(x)``.

    Examples
    --------
    >>> from cfund import nn
    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> fast = nn.compile(model)
    >>> x = np.ones((1, 3, 16, 16), np.float32)
    >>> np.allclose(fast(x), model(x), atol=1e-6)
    True
    >>> len(fast.profile(x).steps)
    1
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    one_of(precision, "precision", ("float32", "bfloat16"))
    if isinstance(model, Compiled):
        if precision_of(model) == precision:
            return model
        model = model._cfund_compiled[1]
    kind: Any = type(model)
    twin = object.__new__(_compiled_class(kind))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_cfund_compiled", (Compiler(precision), model))
    return twin  # type: ignore[no-any-return]
