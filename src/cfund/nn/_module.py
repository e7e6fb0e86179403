"""The base class of every layer and model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from cfund._cfund_core import retain, seal
from cfund._checks import Array, Seed, as_array, flag
from cfund.nn import _slots
from cfund.nn._box import Box
from cfund.nn._run import current_run
from cfund.nn._trace import accepts, as_input, call, trace
from cfund.nn._trees import SCALARS, named_leaves

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_BOOKKEEPING = ("_arrays", "_buffers", "_cache", "_frozen")

# Holds a new object whenever any module changes in more than the values of its arrays. Plans that
# span several layers are kept until then, since a layer does not know which models hold it.
revision = [object()]


class LoadedKeys(NamedTuple):
    """The keys that a lenient `load_state_dict` has passed over."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A layer or a model: write `forward`, and get `vjp`, state dicts and streaming.

    Modules in attributes, lists, tuples and dicts are its children. An array of floats in an
    attribute is a parameter, unless the name starts with an underscore; see also
    `register_buffer`. Such arrays are read-only copies, replaced by assignment. To tie two
    weights, assign one to the other.

    Under `vjp`, `forward` gets boxes in place of arrays. They support layers, ``+ - *``, slicing,
    reshape, transpose, `concat` and `stack`. For any other operation, write a module with its own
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
    _own_vjp: ClassVar[bool] = False  # Whether a user's subclass defines `vjp`.
    _plain: ClassVar[bool] = False  # Whether it is a built-in layer, with its own `forward`.
    _needs_time_axis = False  # Whether this layer takes time on one axis and no other.

    _arrays: dict[str, Array]  # Parameters and buffers, sealed.
    _buffers: set[str]
    _cache: dict[Any, Any]  # Whatever follows from the attributes: emptied when one changes.
    _frozen: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Here and not in __init__, which subclasses need not call.
        self = super().__new__(cls)
        vars(self).update(_arrays={}, _buffers=set(), _cache={}, _frozen=False)
        return self

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._user_defines("__call__"):  # `vjp` would pass it by.
            raise TypeError(f"{cls.__name__} must define forward, not __call__")
        cls._own_vjp = cls._user_defines("vjp")

    @classmethod
    def _user_defines(cls, method: str) -> bool:
        return not str(getattr(getattr(cls, method), "__module__", "")).startswith("cfund.nn.")

    # ---- Running ----

    if TYPE_CHECKING:
        forward: Callable[..., Any]  # Each subclass chooses its own arguments.
    else:

        def forward(self, *args, **kwargs):
            """Compute the output. Subclasses write this, and users call the module itself."""
            raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run inference. Pass ``lengths=`` for a padded batch of sequences."""
        run = current_run()
        if run is not None:
            return call(run, self, args, kwargs)
        if "lengths" in kwargs and not accepts(type(self).forward, "lengths"):
            if kwargs["lengths"] is not None:
                return trace(self, args, kwargs).output
            del kwargs["lengths"]
        if args and type(args[0]) is not np.ndarray and not _holds_arrays(args[0]):
            args = (as_input(args[0]), *args[1:])
        return self.forward(*args, **kwargs)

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
            The source of dropout, in place of each layer's own.
        **kwargs
            ``lengths=`` for a padded batch, ``truncate=k`` to cut the gradient of recurrent layers
            every k steps, and constants for `forward`.

        Returns
        -------
        y : array
            The read-only output, or a tuple or dict of them.
        backward : callable
            ``backward(dy)`` returns ``dx, grads``. `dx` is a tuple if there are several `args`.
            `grads` has each parameter that is not frozen, a shared one under its first name.
        """
        truncate = None if accepts(type(self).forward, "truncate") else kwargs.pop("truncate", None)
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

    def _stream_fault(self) -> str | None:
        """Say why this layer cannot take a sequence in chunks, as in "looks ahead", if it can't."""
        return None

    # ---- Children ----

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Yield the modules directly inside this one, with their names in the state dict."""
        for name, value in vars(self).items():
            if type(value) not in SCALARS and name not in _BOOKKEEPING:
                yield from named_leaves(name, value, Module)

    def named_modules(self) -> dict[str, Module]:
        """Return this module (named "") and each one below it, a shared one by its first name."""
        names: dict[int, tuple[str, Module]] = {}
        for name, module in _slots.walk(self):
            names.setdefault(id(module), (name, module))
        return dict(names.values())

    # ---- Parameters and buffers ----

    def parameters(self) -> dict[str, Array]:
        """Return the parameters that are not frozen, with the keys of `vjp`'s gradients."""
        found = _slots.slots(self).items()
        return {name: _tracked(slot.value) for name, slot in found if slot.trainable}

    def _own_parameters(self) -> dict[str, Array]:
        return {name: a for name, a in self._arrays.items() if name not in self._buffers}

    def state_dict(self) -> dict[str, Array]:
        """Return every parameter and buffer under PyTorch's keys, as read-only arrays."""
        return {
            f"{prefix}.{name}" if prefix else name: _tracked(array)
            for prefix, module in _slots.walk(self)
            for name, array in module._arrays.items()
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

    def register_buffer(self, name: str, array: ArrayLike) -> None:
        """Add an array that is saved with the parameters but not trained."""
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"name must be text with no dot, got {name!r}")
        array = as_array(array, name)
        self._buffers.add(name)
        self._store(name, array)

    def freeze(self) -> Self:
        """Give this module and all below it inference behaviour and no parameter gradients."""
        for _, module in _slots.walk(self):
            module._frozen = True
        return self

    def unfreeze(self) -> Self:
        """Undo `freeze`, for this module and all below it."""
        for _, module in _slots.walk(self):
            module._frozen = False
        return self

    @property
    def frozen(self) -> bool:
        """Whether `freeze` has been called on this module or on one that holds it."""
        return self._frozen

    def _store(self, name: str, array: Array) -> None:
        """Keep a sealed, C-ordered array; a parameter that is so already keeps its identity."""
        if name in self._buffers:
            array = array.view()  # Sharing a parameter's identity would mean sharing its gradient.
        self._arrays[name] = retain(array) if array.flags.c_contiguous else seal(array.copy())
        vars(self).pop(name, None)
        self._forget()

    def _forget(self) -> None:
        # A new dict, so that a thread still packing the old weights puts them in the old one.
        vars(self)["_cache"] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(getattr(type(self), name, None), "__set__"):  # A property decides for itself.
            super().__setattr__(name, value)
        elif name in self._arrays and isinstance(value, Box) and value.node is not None:
            raise TypeError(
                f"{name} is a parameter or a buffer, as is any array of floats in an attribute; "
                f"to keep a value from inside forward, call it _{name}"
            )
        elif name in self._arrays and value is not None:
            array, dtype = as_array(value, name), self._arrays[name].dtype
            self._store(name, array.astype(dtype, casting="same_kind", copy=False))
        elif isinstance(value, np.ndarray) and value.dtype.kind == "f" and name[0] != "_":
            self._store(name, as_array(value, name))
        else:
            self._arrays.pop(name, None)
            self._buffers.discard(name)
            super().__setattr__(name, value)
            self._changed()

    def __delattr__(self, name: str) -> None:
        self._buffers.discard(name)
        if self._arrays.pop(name, None) is None:
            super().__delattr__(name)
        self._changed()

    def _changed(self) -> None:
        self._forget()
        revision[0] = object()

    def __getattr__(self, name: str) -> Any:
        array = vars(self).get("_arrays", {}).get(name)
        if array is not None:
            return _tracked(array)
        if name in ("train", "eval", "zero_grad"):
            raise AttributeError(
                f"{name}() is not needed: model(x) infers, and model.vjp(x) trains"
            )
        return super().__getattribute__(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._arrays]

    # ---- Copying and printing ----

    def __getstate__(self) -> dict[str, Any]:
        arrays = {name: _slots.Pickled.of(array) for name, array in self._arrays.items()}
        return vars(self) | {"_arrays": arrays, "_buffers": set(self._buffers), "_cache": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arrays = {name: pickled.array for name, pickled in state["_arrays"].items()}
        vars(self).update(state, _arrays=arrays)

    def extra_repr(self) -> str:
        """Return the options that `repr` shows between the brackets."""
        return ""

    def __repr__(self) -> str:
        return self._describe(())

    def _describe(self, above: tuple[Module, ...]) -> str:
        above = (*above, self)
        lines = [
            f"({name}): {child._describe(above)}"
            for name, child in self.named_children()
            if child not in above
        ]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines])).replace("\n", "\n  ")
        return f"{type(self).__name__}(\n  {body}\n)"


def _tracked(array: Array) -> Any:
    """Return a parameter as a box while it is being differentiated, so that no use escapes."""
    run = current_run()
    if run is None or (node := run.parameters.get(id(array))) is None:
        return array
    return Box(run, array, node).derive(array, np.array, None)  # A copy: the gradient may be `dy`.


def _holds_arrays(x: Any) -> bool:
    return isinstance(x, list) and any(isinstance(item, np.ndarray) for item in x)
