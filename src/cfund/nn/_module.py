"""The base class of every layer and model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from cfund._checks import Array, Seed, flag
from cfund._core.tracer import Tracer
from cfund.nn import _slots
from cfund.nn._calling import arguments, call, is_left_out
from cfund.nn._holder import Holder, as_users_see
from cfund.nn._run import current_run, run_of, within
from cfund.nn._trace import as_input, trace

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_Method = TypeVar("_Method", bound=Callable[..., Any])

_PROVIDED: set[object] = set()


def provided(method: _Method) -> _Method:
    """Mark a method as cfund's own. Such a `forward` depends on nothing but its module."""
    _PROVIDED.add(method)
    return method


def _is_provided(method: object) -> bool:
    """Tell whether a method has been marked as cfund's own."""
    return method in _PROVIDED


class LoadedKeys(NamedTuple):
    """The keys that a lenient `load_state_dict` has passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Holder):
    """A layer or a model: write `forward`, and get `vjp`, state dicts and streaming.

    Modules in attributes, lists, tuples and dicts are its children. An array of floats in an
    attribute is a parameter, unless the name starts with an underscore; see also
    `register_buffer`. Such arrays are read-only copies, replaced by assignment. To tie two
    weights, assign one to the other.

    `forward` may use layers, `nn.functional` and most of NumPy. If it has an argument called
    `training`, that is True under `vjp`. For any other operation, write a module with its own
    ``vjp(x)`` that returns ``y, backward``, where ``backward(dy)`` returns ``dx, grads``.

    Attributes
    ----------
    stepwise : bool
        Set it on a module with its own `vjp` whose output at each time step depends on that step
        alone. It can then stream, and takes a padded batch in one call.

    Examples
    --------
    >>> from cfund import nn
    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         self.weight = np.array([2.0, 3.0])
    ...
    ...     def forward(self, x):
    ...         return x * self.weight
    >>> y, backward = Scale().vjp(np.array([10.0, 20.0]))
    >>> backward(np.ones(2))
    (array([2., 3.]), {'weight': array([10., 20.])})
    """

    stepwise: ClassVar[bool] = False
    _compiles_its_parts: ClassVar[bool] = False  # In a call for which the whole has no plan.
    _has_own_vjp: ClassVar[bool] = False
    _has_stale_vjp: ClassVar[bool] = False  # One that was written for another `forward`.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not _is_provided(cls.__call__):  # `vjp` would pass it by.
            raise TypeError(f"{cls.__name__} must define forward, not __call__")
        cls._has_own_vjp = not _is_provided(cls.vjp)
        cls._is_built_in = _is_provided(cls.forward) and not cls._has_own_vjp
        author = next(base for base in cls.__mro__ if "vjp" in vars(base))
        written_for = getattr(author, "forward", Module.forward)
        is_stale = cls._has_own_vjp and written_for not in (cls.forward, Module.forward)
        if is_stale:
            cls.vjp = _refusing(cls.vjp)  # type: ignore[method-assign]
        if is_stale or author is cls:
            cls._has_stale_vjp = is_stale

    # ---- Running ----

    if TYPE_CHECKING:
        forward: Callable[..., Any]  # Each subclass chooses its own arguments.
    else:

        def forward(self, *args, **kwargs):
            """Compute the output. Subclasses write this, and users call the module itself."""
            raise NotImplementedError(f"{type(self).__name__} must define forward")

    @provided
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run inference. Pass ``lengths=`` for a padded batch of sequences."""
        run = current_run()
        if run is not None:
            return call(run, self, args, kwargs)
        for x in args:
            if type(x) is Tracer and (run := run_of(x)):  # It came from another thread.
                return within(run, call, run, self, args, kwargs)
        names = arguments(type(self).forward)
        if "lengths" in kwargs and "lengths" not in names:
            return trace(self, args, kwargs).output
        if "training" in names and is_left_out("training", type(self).forward, args, kwargs):
            kwargs["training"] = False
        if args and type(args[0]) is not np.ndarray:
            args = first_as_array(args)
        return self.forward(*args, **kwargs)

    @provided
    def vjp(
        self, *args: Any, training: bool = True, rng: Seed = None, **kwargs: Any
    ) -> tuple[Any, Callable[..., tuple[Any, dict[str, Array]]]]:
        """Return the output, and the function that takes its gradient back through the module.

        Parameters
        ----------
        *args
            The arguments of `forward`. Arrays of floats, also in tuples and dicts, get gradients.
        training : bool
            False differentiates the inference pass: no dropout, and running statistics.
        rng : int or numpy.random.Generator, optional
            The source of every random draw, in place of each dropout layer's own.
        **kwargs
            ``lengths=`` and ``time_axis=`` for a padded batch, ``truncate=k`` to cut the gradient
            of recurrent layers every k steps, and constants for `forward`.

        Returns
        -------
        y : array
            The read-only output, or a tuple or dict of them.
        backward : callable
            ``backward(dy)`` returns ``dx, grads``. `dx` is a tuple if there are several `args`.
            `grads` has each parameter that is not frozen, a shared one under its first name.
        """
        truncate = (
            None if "truncate" in arguments(type(self).forward) else kwargs.pop("truncate", None)
        )
        result = trace(
            self,
            args,
            kwargs,
            record=True,
            training=flag(training, "training"),
            rng=rng,
            truncate=truncate,
            derive=True,
        )
        return result.output, result.backward

    # ---- Children and arrays ----

    def named_modules(self) -> dict[str, Module]:
        """Return this module (named "") and each one below it, a shared one by its first name."""
        names: dict[int, tuple[str, Module]] = {}
        for name, module in _slots.walk(self):
            names.setdefault(id(module), (name, module))
        return dict(names.values())

    def parameters(self) -> dict[str, Array]:
        """Return the parameters that are not frozen, with the keys of `vjp`'s gradients."""
        found = _slots.slots(self).items()
        return {name: as_users_see(*slot.places[0]) for name, slot in found if slot.trainable}

    def state_dict(self) -> dict[str, Array]:
        """Return every parameter and buffer under PyTorch's keys, as read-only arrays."""
        return {
            f"{prefix}.{name}" if prefix else name: as_users_see(module._cfund, name)
            for prefix, module in _slots.walk(self)
            for name in module._cfund.arrays
        }

    def load_state_dict(self, mapping: Mapping[str, ArrayLike], strict: bool = True) -> LoadedKeys:
        """Copy arrays into the module: all of them or, after an error, none.

        Parameters
        ----------
        mapping : mapping from names to arrays
            Values are converted to the dtype of what they replace. A shared array needs only one
            of its names.
        strict : bool
            False passes over missing and unknown keys. A wrong shape is always an error.
        """
        return LoadedKeys(*_slots.load(self, mapping, flag(strict, "strict")))

    def freeze(self) -> Self:
        """Give this module and all below it inference behaviour and no parameter gradients."""
        _set_frozen(self, True)
        return self

    def unfreeze(self) -> Self:
        """Undo `freeze`, for this module and all below it."""
        _set_frozen(self, False)
        return self

    @property
    def frozen(self) -> bool:
        """Whether `freeze` has been called on this module or on one that holds it."""
        return self._cfund.is_frozen

    # ---- Printing ----

    def extra_repr(self) -> str:
        """Return the options that `repr` shows between the brackets."""
        return ""

    def __repr__(self) -> str:
        return _described(self, ())


def _refusing(inherited: _Method) -> _Method:
    """Wrap a hand-written `vjp` for a class that has changed the `forward` that it goes with."""

    @functools.wraps(inherited)
    def vjp(self: Module, *args: Any, **kwargs: Any) -> Any:
        if self._has_stale_vjp:
            raise TypeError(
                f"{type(self).__name__} changes forward, but inherits a vjp that was written for "
                "another; write one for it, or set vjp = nn.Module.vjp in the class to derive it"
            )
        return inherited(self, *args, **kwargs)

    return vjp  # type: ignore[return-value]


def _set_frozen(model: Module, is_frozen: bool) -> None:
    for _, module in _slots.walk(model):
        module._cfund.is_frozen = is_frozen
        module._cfund.forget()


def _described(module: Module, above: tuple[Module, ...]) -> str:
    above = (*above, module)
    lines = [
        f"({name}): {_described(child, above)}"
        for name, child in module.named_children()
        if child not in above
    ]
    if not lines:
        return f"{type(module).__name__}({module.extra_repr()})"
    body = "\n".join(filter(None, [module.extra_repr(), *lines])).replace("\n", "\n  ")
    return f"{type(module).__name__}(\n  {body}\n)"


def first_as_array(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments of inference, with the first as an array unless it lists arrays."""
    x = args[0] if args else None
    if not args or (isinstance(x, list) and any(isinstance(y, (np.ndarray, Tracer)) for y in x)):
        return args
    return as_input(x), *args[1:]
