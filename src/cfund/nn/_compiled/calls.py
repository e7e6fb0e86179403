"""Inference and `vjp` from a plan. Each returns NotImplemented for a call that must run eagerly."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from cfund._checks import Array
from cfund._compile import plans
from cfund._compile.graph import NotCompiled, Var
from cfund._compile.passes import Pass
from cfund._core.trees import SCALARS, leaves, map_leaves
from cfund._native import Guard, Shortcut, get_num_threads, retain, seal
from cfund.nn._audit import audit
from cfund.nn._backward import Backward, cotangent, seeds_for
from cfund.nn._calling import arguments
from cfund.nn._compiled.compiler import Compiler, Planned
from cfund.nn._compiled.tracing import Draw, TracedRun, arrays_in
from cfund.nn._holder import Places
from cfund.nn._run import Run
from cfund.nn._slots import slots, walk

REFUSALS = TypeError, ValueError, IndexError  # What a step raises for values that it cannot take.
_ARRAY = object()  # Stands for an array in the outline of a tree.


def signature(tree: Any, arrays: list[Array]) -> Any:
    """Return all that a plan can depend on in some arguments, and list their arrays."""
    kind = type(tree)
    if kind is np.ndarray:
        arrays.append(tree)
        if not tree.size or tree.dtype.kind not in "biuf":
            raise NotCompiled("an argument is empty, or holds no real numbers")
        return tree.shape, tree.strides, tree.dtype
    if kind in SCALARS or isinstance(tree, np.generic):
        return kind, repr(tree)
    if kind is dict:
        return (*[(key, signature(item, arrays)) for key, item in tree.items()],)
    if kind in (tuple, list) or hasattr(kind, "_make"):
        return kind, *[signature(item, arrays) for item in tree]
    raise NotCompiled(f"an argument is a {kind.__name__}")


def _is_array(x: Any) -> bool:
    return type(x) not in SCALARS


class Interface(NamedTuple):
    """What a call needs of the model, besides the graph."""

    outline: Any  # Of the output.
    draws: list[Draw]
    updated: Places | None  # The buffers that it gives new values.

    @classmethod
    def of(cls, run: TracedRun, output: Any) -> Interface:
        """Return those of a trace."""
        outline = map_leaves(lambda y: _ARRAY if _is_array(y) else y, output)
        return cls(outline, run.draws, Places(list(run.updates)) if run.updates else None)

    def nested(self, arrays: Sequence[Any]) -> Any:
        """Return the output that has these arrays."""
        if self.outline is _ARRAY:
            return arrays[0]
        unused = iter(arrays)
        return map_leaves(lambda y: next(unused) if y is _ARRAY else y, self.outline)

    def drawn(self, planned: Planned[Any], *options: Any) -> list[Array]:
        """Return the inputs that are random, for a run with these `options`."""
        if planned.draws is not None or not self.draws:
            return planned.draws or []
        run = Run(None, *options, None)  # type: ignore[call-arg]
        return [draw(run) for draw in self.draws]

    def commit(self, forward: Pass, made: list[Any]) -> None:
        """Store the buffers' new values, from the arrays that a run has made."""
        if self.updated:
            seal(made[forward.own])
            self.updated.renew(forward.others(made))


class Inference(NamedTuple):
    """The plan of a model's call."""

    passes: plans.Inference
    interface: Interface


class _Ready:
    """A plan of inference, with the weights of one version of its model."""

    def __init__(self, plan: Inference) -> None:
        self.forward, self.interface = plan.passes.forward, plan.interface
        self.bound = self.forward.program.bound()

    def run(self, arrays: list[Array]) -> Any:
        try:
            table = self.forward.program.runner.run(arrays + self.bound)
        except REFUSALS:  # The eager call can tell what is wrong, and where.
            return NotImplemented
        return self._finish(self.forward.made(table))

    def _finish(self, made: list[Any]) -> Any:
        self.interface.commit(self.forward, made)
        # NumPy gives a number where there are no axes.
        return self.interface.nested([y if y.ndim else y[()] for y in made[: self.forward.own]])

    def shortcut(self, args: tuple[Any, ...], guard: Guard, chosen: Any) -> Shortcut | None:
        """Return what repeats a call with no Python, if it takes arrays and is one kernel."""
        program: Any = self.forward.program
        if set(map(type, args)) != {np.ndarray} or not program.is_one_kernel:
            return None
        is_one_array = (
            self.interface.outline is _ARRAY and program.forms[0][0] and not self.interface.updated
        )
        finish = None if is_one_array else self._finish
        return Shortcut(program.runner, args, self.bound, guard, finish, chosen)


def _check_untimed(model: Any, kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("lengths") is not None and "lengths" not in arguments(type(model).forward):
        raise NotCompiled("it is given lengths")


def inference(
    compiler: Compiler,
    model: Any,
    key: Hashable,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given_arrays: Sequence[Array],
    rng: Any = None,
) -> Planned[Inference]:
    """Return the plan for ``model(*args, **kwargs)``."""

    def trace(run: TracedRun) -> Callable[[], Inference]:
        _check_untimed(model, kwargs)
        given = map_leaves(lambda x: run.take(x) if type(x) is np.ndarray else x, (args, kwargs))
        output = run.call(*given)
        arrays, interface = arrays_in(output), Interface.of(run, output)
        parts = run.graph(arrays), run.inputs, len(arrays), run.recorder.sources, get_num_threads()
        return lambda: Inference(plans.Inference(*parts, compiler.bfloat16), interface)

    return compiler.plan(model, key, trace, (False, rng, None), given_arrays)


def infer(
    compiler: Compiler, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], rng: Any = None
) -> Any:
    """Return ``model(*args, **kwargs)``, with any random draws from `rng`."""
    arrays: list[Array] = []
    try:
        key = signature((args, kwargs), arrays), get_num_threads()
    except NotCompiled:
        return NotImplemented
    version = compiler.version(model)
    if version and (found := version.ready.get((key, compiler.chosen(arrays)))):
        ready, compiler.shortcut = found
        return ready.run(arrays)
    planned = inference(compiler, model, key, args, kwargs, arrays, rng)
    if isinstance(plan := planned.plan, str):
        return NotImplemented
    is_final, ready = plan.passes.count_call(), _Ready(plan)
    if version and is_final and planned.is_kept and not plan.interface.draws:
        chosen = compiler.chosen(arrays)
        compiler.shortcut = None if kwargs else ready.shortcut(args, version.guard, chosen)
        version.ready[key, chosen] = ready, compiler.shortcut
    return ready.run(arrays + plan.interface.drawn(planned, False, rng, None))


class Training(NamedTuple):
    """The plan of a model's `vjp`."""

    passes: plans.Training
    interface: Interface
    outputs: list[Var | None]  # The form of each leaf of the output that is an array.
    inputs: Any  # The outline of `dx`, with True for each gradient.
    names: list[str]  # Of the parameters.

    def backward(self, table: list[Any]) -> Backward:
        """Return the function that takes gradients back through the run that left `table`."""

        def backward(dy: Any = None, *more: Any) -> tuple[Any, dict[str, Array]]:
            if self.interface.outline is _ARRAY and type(dy) is np.ndarray and not more:
                (y,) = cast("list[Var]", self.outputs)
                seeds: list[Any] = [cotangent(dy, y.shape, y.dtype)]
            else:
                pairs = zip(
                    seeds_for(self.interface.outline, self.outputs, dy, more),
                    self.outputs,
                    strict=True,
                )
                seeds = [seed for seed, y in pairs if y is not None]
            run, found = self.passes.backward(table, seeds)
            made = run.made(found)
            dx: Any = made[: run.own]
            if self.inputs is True:
                dx = dx[0]
            elif self.inputs is None:
                dx = None
            else:
                unused = iter(dx)
                dx = map_leaves(lambda x: x and next(unused), self.inputs)
            return dx, dict(zip(self.names, run.others(made), strict=True))

        return backward


def training(
    compiler: Compiler,
    model: Any,
    key: Hashable,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given_arrays: Sequence[Array],
    options: tuple[Any, ...],
    need_dx: bool,
) -> Planned[Training]:
    """Return the plan for ``model.vjp(*args, **kwargs)``, in a run with these `options`."""

    def trace(run: TracedRun) -> Callable[[], Training]:
        _check_untimed(model, kwargs)
        run.tape, modules = run.recorder, walk(model)
        if any(module._has_own_vjp for _, module in modules):
            raise NotCompiled("a module has its own vjp")
        found = slots(model, modules)
        trained = {name: run.train(slot.value) for name, slot in found.items() if slot.trainable}
        run.parameters = {id(slot.value): trained.get(name) for name, slot in found.items()}

        def take(x: Any, needs: bool = False) -> Any:
            return run.take(x, needs and x.dtype.kind == "f") if type(x) is np.ndarray else x

        given = map_leaves(lambda x: take(x, need_dx), args)
        inputs = map_leaves(
            lambda x: bool(getattr(x, "tag", None)) or None, given[0] if len(given) == 1 else given
        )
        output = run.call(given, map_leaves(take, kwargs))
        if not all(module._is_built_in for _, module in modules):
            audit(run, modules, found, kwargs)
        arrays, interface = arrays_in(output), Interface.of(run, output)
        forms = [Var(y.shape, y.dtype) if _is_array(y) else None for y in leaves(output)]
        sources, threads = run.recorder.sources, get_num_threads()
        parts = run.graph(arrays), run.inputs, len(arrays), list(trained.values()), sources, threads
        return lambda: Training(
            plans.Training(*parts, compiler.bfloat16), interface, forms, inputs, list(trained)
        )

    return compiler.plan(model, key, trace, options, given_arrays)


def vjp(
    compiler: Compiler,
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    options: tuple[Any, ...],
    need_dx: bool = True,
) -> Any:
    """Return the output and `backward`. `options` are the mode, the generator and `truncate`."""
    arrays: list[Array] = []
    try:
        # The backward pass reads them, so they must not change.
        if len(args) == 1 and type(args[0]) is np.ndarray and not kwargs:
            forms = signature((args := (retain(args[0]),))[0], arrays)
        else:
            args, kwargs = map_leaves(
                lambda x: retain(x) if type(x) is np.ndarray else x, (args, kwargs)
            )
            forms = signature((args, kwargs), arrays)
    except (NotCompiled, TypeError):
        return NotImplemented
    key = forms, options[0], options[2], need_dx, get_num_threads()
    planned = training(compiler, model, key, args, kwargs, arrays, options, need_dx)
    if isinstance(plan := planned.plan, str):
        return NotImplemented
    forward = plan.passes.forward
    try:
        table = forward.run(*arrays, *plan.interface.drawn(planned, *options))
    except REFUSALS:
        return NotImplemented
    plan.interface.commit(forward, outputs := forward.made(table))
    return plan.interface.nested(list(map(seal, outputs[: forward.own]))), plan.backward(table)
