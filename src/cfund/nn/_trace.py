"""Running a model on tracers: for its gradients, over a padded batch, or chunk by chunk."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, Seed, as_array, generator, integer
from cfund._core.tape import Tape, from_other_call, is_float
from cfund._core.tracer import Tracer, raw
from cfund._core.trees import leaves, map_leaves, nested_as
from cfund._native import retain
from cfund._time.annotating import Annotating
from cfund._time.steps import TimeAxis
from cfund._time.streaming import Carry
from cfund.nn._audit import audit
from cfund.nn._backward import Backward, Endpoint, endpoints, make_backward
from cfund.nn._calling import arguments, call, call_in_time
from cfund.nn._holder import CHANGING, Holder
from cfund.nn._run import Observer, Run, current_run, within
from cfund.nn._slots import slots, walk


class Traced(NamedTuple):
    """The result of `trace`."""

    output: Any
    backward: Backward  # Of use only if it was recorded.
    time_axes: list[TimeAxis | None]  # Of each output that has a time axis.


def trace(
    model: Holder,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    record: bool = False,
    training: bool = False,
    need_dx: bool = True,
    rng: Seed = None,
    truncate: int | None = None,
    carry: Carry | None = None,
    observe: Observer | None = None,
    annotate: bool = False,
    derive: bool = False,
    borrowed: Mapping[str, Array] | None = None,
) -> Traced:
    """Run ``model(*args, **kwargs)``. This is the one way in for `vjp`, `fit` and streams.

    Parameters
    ----------
    model, args, kwargs
        `kwargs` may hold ``lengths`` and ``time_axis``, which belong to the first of `args`.
    record, training, rng, truncate
        Whether to keep what `backward` needs; then the options of `Module.vjp`.
    need_dx
        If False, `backward` gives None for `dx`, and nothing is kept or computed for the layers
        before the first that has a parameter to train.
    carry
        The state left by the chunk before, which is updated if the call succeeds. No gradient
        passes into it.
    observe
        Called after each module, with nothing fused.
    annotate
        Find `time_axes` even where the model hands `lengths` to its layers by itself.
    derive
        Run `forward` even if the model has its own `vjp`.
    borrowed
        Allows the use of other models. Of their parameters, these get a gradient if they reach the
        output, and the rest are constants.
    """
    truncate = None if truncate is None else integer(truncate, "truncate")
    run = Run(model, training, None if rng is None else generator(rng), truncate, observe)
    run.must_hold_modules = borrowed is None
    if not record:
        output, time_axes = _run(run, as_inputs(args), kwargs, carry, annotate, derive)
        _commit(run)
        return Traced(output, _not_recorded, time_axes)

    modules = walk(model)
    with CHANGING:
        found, parameters = slots(model, modules), {}
        run.found = {module._cfund: module._cfund.arrays.copy() for _, module in modules}
    with Tape(run) as tape:
        run.tape = tape
        for name, slot in found.items():
            node = run.parameters[id(slot.value)] = tape.new_node() if slot.trainable else None
            if node is not None:
                parameters[name] = Endpoint(node, slot.value.shape, slot.value.dtype)
        optional = {}
        for name, array in (borrowed or {}).items():
            node = run.parameters[id(array)] = tape.new_node()
            optional[name] = Endpoint(node, array.shape, array.dtype)
        check_not_nested(run.parameters)
        inputs = tuple(_input(x, tape, need_dx) for x in args)
        # Before the call, which may write into them.
        ends = endpoints(inputs[0] if len(inputs) == 1 else inputs)
        output, time_axes = _run(run, inputs, kwargs, carry, annotate, derive)
    check_not_nested(run.constants)
    if carry is not None:
        carry.states = map_leaves(raw, carry.states)
    if not all(module._is_built_in for _, module in modules):
        audit(run, modules, found, dict(kwargs))
    _commit(run)
    output = map_leaves(lambda y: _output(tape, y), output)
    values = map_leaves(lambda y: y.value if type(y) is Tracer else y, output)
    backward = make_backward(tape, ends, parameters, optional, run.read, endpoints(output))
    return Traced(values, backward, time_axes)


def _run(
    run: Run, inputs: Any, kwargs: Any, carry: Carry | None, annotate: bool, derive: bool
) -> tuple[Any, list[TimeAxis | None]]:
    forward = type(run.model).forward
    if carry is not None or ("lengths" in kwargs and "lengths" not in arguments(forward)):
        return within(run, call_in_time, run, run.model, inputs, kwargs, carry, derive)
    if not annotate:
        output = within(run, call, run, run.model, inputs, dict(kwargs), derive)
        return output, [None] * len(leaves(output))
    with Annotating(run) as run.annotating:
        output = within(run, call, run, run.model, inputs, dict(kwargs), derive)
    finished = [run.annotating.finish(y) for y in leaves(output)]
    return nested_as(output, [y for y, _ in finished]), [time_axis for _, time_axis in finished]


def _commit(run: Run) -> None:
    for (held, name), value in run.updates.items():
        held.store([(name, retain(raw(value)))])


def check_not_nested(identities: Any) -> None:
    """Refuse a `vjp` of parameters that a call further out is differentiating."""
    outer = current_run()
    if outer is not None and any(outer.parameters.get(key) is not None for key in identities):
        raise TypeError(
            "vjp inside forward would keep that module's gradients from the model, as would "
            "value_and_grad, since there are no second derivatives; call it instead"
        )


def _not_recorded(*dy: Any) -> Any:
    raise RuntimeError("this call was not recorded")


def as_input(x: Any) -> Any:
    """Return an argument as an array if NumPy makes one of numbers of it, and else as it is."""
    if isinstance(x, list):
        with contextlib.suppress(TypeError, ValueError):
            return as_array(x, "x")
    return as_array(x, "x") if hasattr(x, "__array__") and type(x) is not Tracer else x


def as_inputs(args: Sequence[Any]) -> tuple[Any, ...]:
    """Return arguments with arrays for all that stands for one."""
    return tuple(map(_input, args))


def _input(x: Any, tape: Tape | None = None, need_dx: bool = False) -> Any:
    """Put the arrays of floats in an argument on the tape. A list is an array, unless ragged."""
    if type(x) is not np.ndarray:
        if isinstance(x, dict):
            return {key: _input(item, tape, need_dx) for key, item in x.items()}
        if isinstance(x, tuple) and not all(isinstance(item, (int, float)) for item in x):
            return map_leaves(lambda item: _input(item, tape, need_dx), x)
        x = from_other_call(x) if tape is not None and type(x) is Tracer else as_input(x)
        if isinstance(x, list) and all(isinstance(item, np.ndarray) for item in x):
            return [_input(item, tape, need_dx) for item in x]
    if tape is None or not is_float(x):
        return x
    return Tracer(tape, x, tape.new_node() if need_dx else None)


def _output(tape: Tape, y: Any) -> Any:
    if tape.owns(y):
        return Tracer(tape, retain(y.value), y.tag)
    if type(y) is Tracer:
        return _output(tape, from_other_call(y))
    if y is None or np.isscalar(y):
        return y
    if not isinstance(y, np.ndarray):  # It could hide tracers, whose gradients would be lost.
        raise TypeError(
            f"forward must return arrays, or tuples, lists or dicts of them; got {type(y).__name__}"
        )
    return Tracer(tape, retain(y), None)
