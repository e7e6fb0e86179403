"""Stand-ins for arrays, and `apply`: the one place where an operation is intercepted.

A tracer belongs to an interpreter, and wraps an array or the tracer of an earlier interpreter.
NumPy's functions, operators and methods reach `apply` through the table that `implements` fills.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self, TypeAlias, TypeVar

import numpy as np

from cfund._checks import Array, as_array
from cfund._core.advice import Unsupported, nearest
from cfund._core.axes import Shape
from cfund._core.op import Op
from cfund._core.trees import map_leaves

Value: TypeAlias = Any  # An array or a tracer.

_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}  # What stands for each of NumPy's functions on tracers.

_levels = itertools.count()


def implements(*functions: Any) -> Callable[[_Function], _Function]:
    """Make the decorated function run when one of NumPy's `functions` is given a tracer."""

    def register(rule: _Function) -> _Function:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def apply(op: Op, *operands: Any) -> Value:
    """Run an operation: by itself on arrays, or else through the latest interpreter involved."""
    top = None
    for operand in operands:
        if type(operand) is Tracer and (top is None or operand.interpreter.level > top.level):
            top = operand.interpreter
    if top is None:
        return op.run(*operands)
    if not top.active:
        return apply(op, *[top.inner(x) if top.owns(x) else x for x in operands])
    if top.overwritten:
        top.check_overwritten()
    y = top.apply(op, operands)
    if op.is_view and type(y) is Tracer and (link := _link(op, operands[0], y)):
        operands[0].add_view(link, y)
    return y


class _Undecidable(Op):
    """Links a view that would have shared memory in one layout, and not in another."""

    def run(self, *operands: Any) -> Any:
        raise Unsupported("it writes into an array that has been reshaped")

    def written_back(self, x: Any, y: Any) -> Any:
        return self.run()


def _link(op: Op, x: Tracer, y: Tracer) -> Op | None:
    """Return what makes `y` of `x` after a write, if the two share their elements."""
    innermost = y
    while type(innermost.value) is Tracer:
        innermost = innermost.value
    if innermost.interpreter.is_lazy:
        shares = op.shares_memory()
        return op if shares else _Undecidable() if shares is None else None
    return op if np.may_share_memory(raw(y), raw(x)) else None


def raw(x: Value) -> Any:
    """Return the array inside any tracers, whatever is lost with them."""
    while type(x) is Tracer:
        x = x.interpreter.inner(x)
    return x


def operand(x: Any, name: str = "x", kinds: str = "biuf") -> Value:
    """Return a tracer as it is, and anything else as an array."""
    return x if type(x) is Tracer else as_array(x, name, kinds)


def concrete(x: Value, use: str, needs_gradient: bool = True) -> Any:
    """Return the array inside any tracers, or refuse a `use` that would lose what they follow."""
    while type(x) is Tracer:
        interpreter = x.interpreter
        lost = interpreter.would_lose(x, needs_gradient) if interpreter.active else None
        if lost:
            raise Unsupported(
                f"{use} is not supported on an array inside this model, since {lost} would be "
                f"lost. {nearest(use, RULES)}"
            )
        x = interpreter.inner(x)
    return x


class Interpreter:
    """Gives operations a further meaning, for as long as its ``with`` block lasts."""

    follows_time: ClassVar[bool] = False
    is_lazy: ClassVar[bool] = False  # Whether `inner` has to compute the value.
    is_exporting: ClassVar[bool] = False  # Whether its steps must serve inputs of other sizes.

    def __init__(self, context: Any = None) -> None:
        self.level = next(_levels)
        self.active = True
        self.context = context  # The call of a model that it serves, if any.
        self.overwritten: list[tuple[weakref.ref[Array], object]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.active, self.context = False, None
        if self.overwritten and error is None:
            self.check_overwritten()

    def apply(self, op: Op, operands: Sequence[Any]) -> Value:
        """Run an operation, of whose operands some are this interpreter's tracers."""
        raise NotImplementedError

    def would_lose(self, tracer: Tracer, needs_gradient: bool) -> str | None:
        """Name what would be lost if `tracer` were taken for the value inside it."""
        raise NotImplementedError

    def has_gradient(self, tracer: Tracer) -> bool:
        """Tell whether this interpreter takes, or took, the gradient of `tracer`."""
        return False

    def owns(self, x: object) -> bool:
        """Tell whether `x` is one of this interpreter's tracers."""
        return type(x) is Tracer and x.interpreter is self

    def inner(self, tracer: Tracer) -> Value:
        """Return the value inside a tracer."""
        return tracer.value

    def shape(self, tracer: Tracer) -> Shape:
        """Return the shape that users' code sees."""
        return tracer.value.shape  # type: ignore[no-any-return]

    def replaces(self, array: Array, result: Tracer) -> None:
        """Note that `result` was meant to be written into `array`, which cannot hold a tracer.

        That is as good only if the array is dropped for the result, as ``array += tracer`` does.
        """
        old = weakref.ref(array.base if isinstance(array.base, np.ndarray) else array)
        witness: list[Array | None] = []  # Keeps the array, if it outlives the result.
        watcher = weakref.ref(result, lambda _: witness.append(old()))
        self.overwritten.append((old, (watcher, witness)))

    def check_overwritten(self) -> None:
        """Refuse to go on if an array that `replaces` was told of is still in use."""
        in_use = any(old() is not None for old, _ in self.overwritten)
        self.overwritten.clear()
        if in_use:
            raise Unsupported(
                "a result was written into a plain NumPy array (by out= or an operator such as +=) "
                "that is still in use, where its gradient would be lost. Write a = a + b, or make "
                "the array with np.zeros_like(x, shape=...)"
            )


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Tracer, *other: Any) -> Value:
        rule = RULES.get(ufunc) or functools.partial(RULES[np.ufunc], ufunc)
        return rule(*other, self) if reflected else rule(self, *other)

    return method


def _operators(ufunc: np.ufunc) -> tuple[Callable[..., Any], ...]:
    """Return the plain, the reflected and the in-place form."""
    plain = _operator(ufunc)

    def in_place(self: Tracer, other: Any) -> Value:
        is_number = not self.ndim and self.source is None  # In NumPy, a scalar never changes.
        return plain(self, other) if is_number else self.overwrite(plain(self, other))

    return plain, _operator(ufunc, True), in_place


class Tracer:
    """An array on its way through a model. `tag` is what its interpreter knows of it."""

    __slots__ = ("__weakref__", "interpreter", "source", "tag", "value", "views")

    def __init__(self, interpreter: Interpreter, value: Value, tag: Any) -> None:
        self.interpreter = interpreter
        self.value = value
        self.tag = tag
        self.source: tuple[Tracer, Op] | None = None  # What it is a view of.
        self.views: list[weakref.ref[Tracer]] | None = None

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.interpreter.shape(self)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self.value.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self.value.dtype  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"Tracer({raw(self)!r})"

    def __format__(self, specification: str) -> str:
        return format(raw(self), specification)

    # ---- Writing in place ----
    #
    # No memory is ever written. The tracer, and each one that shares its elements, takes on a new
    # value, so that every name for them sees the change, as it would in NumPy.

    def add_view(self, op: Op, view: Tracer) -> None:
        """Note that `view` is ``apply(op, self)``, and shares this one's elements."""
        view.source = self, op
        if self.views is None:
            self.views = []
        self.views.append(weakref.ref(view))

    def overwrite(self, new: Value) -> Self:
        """Give this array the elements of `new`, which must have its shape."""
        if new.shape != self.shape:
            raise ValueError(f"a result of shape {new.shape} cannot be written into {self.shape}")
        if new.dtype != self.dtype:
            new = new.astype(self.dtype, casting="same_kind")
        if self.source is None:
            self._become(new)
        else:
            base, op = self.source
            base.overwrite(op.written_back(base, new))
        return self

    def _become(self, new: Value) -> None:
        if type(new) is not Tracer:  # Its interpreter has finished.
            new = Tracer(self.interpreter, new, None)
        self.interpreter, self.value, self.tag = new.interpreter, new.value, new.tag
        views = [view for reference in self.views or () if (view := reference()) is not None]
        for view in views:
            assert view.source is not None
            view._become(apply(view.source[1], self))
        self.views = [weakref.ref(view) for view in views]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.overwrite(RULES[np.ndarray.__setitem__](self, key, value))

    def fill(self, value: float) -> None:
        """Set every element to `value`."""
        self[...] = value

    # ---- NumPy's operators, methods and functions ----

    __add__, __radd__, __iadd__ = _operators(np.add)
    __sub__, __rsub__, __isub__ = _operators(np.subtract)
    __mul__, __rmul__, __imul__ = _operators(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operators(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(np.floor_divide)
    __mod__, __rmod__, __imod__ = _operators(np.remainder)
    __pow__, __rpow__, __ipow__ = _operators(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _operators(np.matmul)
    __and__, __rand__, __iand__ = _operators(np.bitwise_and)
    __or__, __ror__, __ior__ = _operators(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operators(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __eq__, __ne__ = _operator(np.equal), _operator(np.not_equal)
    __neg__, __pos__ = _operator(np.negative), _operator(np.positive)
    __abs__, __invert__ = _operator(np.absolute), _operator(np.invert)

    def __divmod__(self, other: Any) -> tuple[Value, Value]:
        return self // other, self % other

    def __getitem__(self, key: Any) -> Value:
        return RULES[np.ndarray.__getitem__](self, key)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in self.__slots__:
            raise AttributeError(name)
        member = getattr(np.ndarray, name, None)
        if member is None:
            raise AttributeError(f"arrays have no .{name}. {nearest(f'.{name}', RULES)}")
        # A method has its own rule, or else that of the function of its name.
        rule = RULES.get(member) or (name != "sort" and RULES.get(getattr(np, name, None)))
        if not rule:
            return getattr(concrete(self, f".{name}"), name)
        return (
            functools.partial(_by_rule, rule, f".{name}", self) if callable(member) else rule(self)
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", [None])[:1]
        if method != "__call__" or options.keys() - {"dtype"} or ufunc.nout > 1:
            use = f"np.{ufunc.__name__}" + f".{method}" * (method != "__call__")
            use += "".join(f" with {option}=" for option in options if method == "__call__")
            options |= {} if out is None else {"out": out}
            return _on_arrays(getattr(ufunc, method), use, inputs, options)
        if options.get("dtype") is not None:
            inputs = tuple(operand(x).astype(options["dtype"]) for x in inputs)
        rule = RULES.get(ufunc)
        y = rule(*inputs) if rule else RULES[np.ufunc](ufunc, *inputs)
        if out is None:
            return y
        if type(out) is Tracer or type(y) is not Tracer or not y.interpreter.would_lose(y, True):
            out[...] = y
            return out
        result: Any = np.broadcast_to(y, out.shape).astype(out.dtype, casting="same_kind")
        result.interpreter.replaces(out, result)
        return result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        rule = RULES.get(function)
        if rule and not kwargs:
            return rule(*args)
        name = f"{function.__module__.replace('numpy', 'np')}.{function.__name__}"
        if rule:
            return _by_rule(rule, name, *args, **kwargs)
        return _on_arrays(function, name, args, kwargs)

    # ---- Leaving the model ----

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(concrete(self, "conversion to a NumPy array"), dtype, copy=copy)

    def __bool__(self) -> bool:
        return bool(concrete(self, "a test of truth", needs_gradient=False))

    def __int__(self) -> int:
        return int(concrete(self, "int()", needs_gradient=False))

    def __index__(self) -> int:
        return concrete(self, "use as an index").__index__()  # type: ignore[no-any-return]

    def __float__(self) -> float:
        return float(concrete(self, "float()"))

    def __copy__(self) -> Value:
        return self.copy()

    def __reduce__(self) -> Any:
        return concrete(self, "pickling").__reduce__()


@functools.cache
def _keywords(rule: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(rule).parameters)


def _by_rule(rule: Callable[..., Any], name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a rule. Of the options that it lacks, those that are None mean nothing."""
    for option in kwargs and kwargs.keys() - _keywords(rule):
        if kwargs.pop(option) is not None:
            use = f"{name} with {option}="
            raise Unsupported(f"{use} is not supported inside a model. {nearest(use, RULES)}")
    return rule(*args, **kwargs)


def _on_arrays(function: Callable[..., Any], use: str, args: Any, kwargs: Any) -> Any:
    """Call a function that has no rule, if nothing is lost by that."""
    args, kwargs = map_leaves(lambda x: concrete(x, use), (args, kwargs))
    return function(*args, **kwargs)
