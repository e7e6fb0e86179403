"""What the built-in layers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from cfund._checks import Array, Seed, flag, generator
from cfund._core.op import Op
from cfund._core.tracer import Tracer, Value, apply, operand
from cfund._native import retain
from cfund.nn._backward import cotangent
from cfund.nn._calling import check_held
from cfund.nn._holder import CHANGING
from cfund.nn._module import Module, provided
from cfund.nn._run import Run, current_run, draw_key, within
from cfund.nn._slots import converted

Grads: TypeAlias = dict[str, Array]


class Shaped(Module):
    """A module whose arrays keep their shapes: an assignment is checked, and converted."""

    dtype: np.dtype[Any] | None = None  # Set it first. None computes in the input's precision.

    def __setattr__(self, name: str, value: Any) -> None:
        old, shape = self._cfund.arrays.get(name), self._shape_of(name)
        is_given = value is not None or (old is not None and name != "bias")
        if shape is not None and is_given and type(value) is not Tracer:
            dtype = np.dtype(self.dtype) if old is None else old.dtype
            if not (type(value) is np.ndarray and (value.shape, value.dtype) == (shape, dtype)):
                value = converted(value, name, shape, dtype)
        super().__setattr__(name, value)

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return the shape that the attribute `name` must have, if it is one of the arrays."""
        return getattr(self._cfund.arrays.get(name), "shape", None)


class Bound(NamedTuple):
    """A layer's operation with the operands that the layer holds."""

    op: Op
    operands: tuple[Array | None, ...]
    names: tuple[str, ...]
    needs: tuple[bool, ...]  # True for x, and then whether each is a parameter that trains.


class Layer(Shaped):
    """A layer that is one operation. Having it as data lets a model fuse it with its neighbours.

    A subclass writes `_operation`, and lists the attributes that follow `x` among its operands.
    Outputs after the first replace the last of those, as running statistics do. A layer that
    draws random numbers keeps a generator in ``self.rng``, where checkpoints find it.
    """

    _is_single_op = True
    _operand_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not cls._is_built_in:  # Then it is a module like any other.
            cls._is_single_op = False
            cls.__call__ = Module.__call__  # type: ignore[method-assign]
            if not cls._has_own_vjp:
                cls.vjp = Module.vjp  # type: ignore[method-assign]

    def _operation(self) -> Op:
        """Check the options, and return the operation as inference runs it."""
        raise NotImplementedError

    def _planned(self) -> tuple[Op, tuple[str, ...], tuple[bool, ...]]:
        """Return what `Bound` holds but the operands. It is a new tuple after an option changes."""
        held = self._cfund
        with CHANGING:
            if held.plan is None:
                names, parameters = self._operand_names, held.arrays.keys() - held.buffers
                needs = [name in parameters and not held.is_frozen for name in names]
                held.plan, held.was_used = (self._operation(), names, (True, *needs)), True
            return held.plan  # type: ignore[no-any-return]

    def _bound(self) -> Bound:
        held = self._cfund
        bound: Bound | None = held.bound
        if bound is None:
            with CHANGING:
                op, names, needs = held.plan or self._planned()
                operands = tuple(map(held.arrays.get, names))
                if held.computed:
                    values = [within(None, getattr, self, name, None) for name in names]
                    operands = tuple(x if x is None else retain(x) for x in values)
                bound = held.bound = Bound(op, operands, names, needs)
        return bound

    def _bind_kernel(self) -> Callable[[Array], Any]:
        with CHANGING:
            op, operands, _, _ = self._bound()
            kernel = self._cfund.kernel = op.bind(*operands)
        return kernel

    def _operands(self, run: Run | None) -> tuple[Value, ...]:
        """Return the operands as `run` has them: parameters as variables, and fresh statistics."""
        held = self._cfund
        _, operands, names, _ = held.bound or self._bound()
        if run is None or not operands:
            return operands
        if run.is_traced or (run.tape is not None and not held.is_frozen):
            if held.computed:
                return tuple(getattr(self, name, None) for name in names)
            check_held(run, self)
            operands = tuple(map(run.variable, map(run.arrays_of(held).get, names)))
        if run.updates and held.buffers:
            pairs = zip(names, operands, strict=True)
            operands = tuple(run.updates.get((held, name), x) for name, x in pairs)
        return operands

    def _in_mode(self, run: Run | None, op: Op) -> Op:
        """Return `op` for the mode that this layer is in."""
        if run is None or not run.training or self._cfund.is_frozen:
            return op
        return op.in_training(lambda: run.draw_key(self.rng))

    def _apply(self, run: Run | None, op: Op, x: Value, operands: tuple[Value, ...]) -> Value:
        """Apply this layer's operation, or one that has taken others on."""
        outer = run and run.module
        try:
            if run is None:
                return apply(op, x, *operands)
            run.module = self
            y = apply(self._in_mode(run, op), x, *operands)
        except (TypeError, ValueError) as error:
            raise self._with_note(error) from error.__cause__
        finally:
            if run is not None:
                run.module = outer
        if type(y) is tuple:
            for name, value in zip(self._operand_names[1 - len(y) :], y[1:], strict=True):
                run.updates[self._cfund, name] = value
            return y[0]
        return y

    def _with_note(self, error: Exception) -> Exception:
        error.add_note(f"The layer is {self!r}.")  # No frame of the traceback tells.
        return error

    @provided
    def forward(self, x: Any) -> Any:
        """Return the output."""
        run, op = current_run(), (self._cfund.bound or self._bound()).op
        return self._apply(run, op, operand(x), self._operands(run))

    # A layer that is called by itself on an array takes about a microsecond. So the two methods
    # below go straight to the operation, where no interpreter could have anything to add.

    @provided
    def __call__(self, x: Any, **kwargs: Any) -> Any:
        """Run inference. Pass ``lengths=`` for a padded batch of sequences."""
        run = current_run()
        if run is not None and not (kwargs or run.observe):
            return self.forward(x)
        if kwargs or run is not None or type(x) is not np.ndarray:
            return Module.__call__(self, operand(x), **kwargs)
        kernel = self._cfund.kernel or self._bind_kernel()
        try:
            return kernel(x)
        except (TypeError, ValueError) as error:
            raise self._with_note(error) from error.__cause__

    @provided
    def vjp(  # type: ignore[override]
        self, x: Any, *, training: bool = True, rng: Seed = None, **kwargs: Any
    ) -> tuple[Array, Callable[..., tuple[Any, Grads]]]:
        """Return the read-only output, and ``backward(dy) -> (dx, grads)``; see `Module.vjp`."""
        held = self._cfund
        if kwargs or held.computed or current_run() is not None:
            return Module.vjp(self, operand(x), training=training, rng=rng, **kwargs)
        op, operands, names, needs = held.bound or self._bound()
        op = self._in_mode_alone(op, training, rng)
        y, saved = op.record(needs, x, *operands)
        states = len(y) - 1 if type(y) is tuple else 0
        if states:
            held.store(zip(names[-states:], y[1:], strict=True))
            y = y[0]
        shape, dtype = y.shape, y.dtype

        def backward(dy: Any) -> tuple[Any, Grads]:
            dy = cotangent(dy, shape, dtype)
            gradients = op.vjp([dy] if states else dy, saved, needs)
            grads = {}
            for i, name in enumerate(names, 1):
                if needs[i]:
                    grads[name] = gradients[i]
            return gradients[0], grads

        return retain(y), backward

    def _in_mode_alone(self, op: Op, training: bool, rng: Seed) -> Op:
        """Return `op` for a `vjp` of this layer by itself."""
        source = None if rng is None else generator(rng)
        if (training is True or flag(training, "training")) and not self._cfund.is_frozen:
            return op.in_training(lambda: draw_key(source or self.rng))
        return op
