"""Calling a module in the course of a run, with what its `forward` asks to be told."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import STEPWISE, UNKNOWN
from cfund._core.op import Needs
from cfund._core.tracer import Tracer, Value, apply, concrete, operand, raw
from cfund._core.trees import leaves, leaves_like, map_leaves, nested_as
from cfund._native import retain
from cfund._ops.opaque import Opaque
from cfund._time import following
from cfund._time.steps import TimeAxis
from cfund._time.streaming import CANNOT_STREAM, Carry
from cfund.nn._holder import Holder
from cfund.nn._run import Run, within


@functools.lru_cache(maxsize=1024)
def arguments(method: Callable[..., Any]) -> dict[str, float]:
    """Return the place of each named argument after `self`; infinity if it has none."""
    _, *parameters = inspect.signature(method).parameters.values()
    return {p.name: math.inf if p.kind is p.KEYWORD_ONLY else i for i, p in enumerate(parameters)}


def is_left_out(name: str, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Tell whether `method` has an argument of this name, which the call does not give."""
    return arguments(method).get(name, -1) >= len(args) and name not in kwargs


def call(
    run: Run, module: Any, args: Sequence[Any], kwargs: dict[str, Any], derive: bool = False
) -> Any:
    """Call a module. To `derive` is to run its `forward` even if it has its own `vjp`."""
    forward = type(module).forward
    if "lengths" in kwargs and "lengths" not in arguments(forward):
        output, time_axes = call_in_time(run, module, args, kwargs, None, derive)
        return nested_as(output, map(functools.partial(annotated, run), leaves(output), time_axes))
    if not module._is_single_op:
        wants_lengths = args and is_left_out("lengths", forward, args, kwargs)
        if wants_lengths and (lengths := following.lengths_of(args[0])) is not None:
            kwargs = kwargs | {"lengths": lengths}
        check_held(run, module)
    outer, run.module = run.module, module
    try:
        if module._has_own_vjp and not derive and not (run.is_traced and run.tape is None):
            output = _call_own_vjp(run, module, args, kwargs)
        else:
            output = _forward(run, module, args, kwargs)
    finally:
        run.module = outer
    if run.observe:
        run.observe(module, getattr(args[0], "shape", ()) if args else (), output)
    return output


def _forward(run: Run, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if is_left_out("training", type(module).forward, args, kwargs):
        kwargs = kwargs | {"training": run.training and not module._cfund.is_frozen}
    return module.forward(*args, **kwargs)


def annotated(run: Run | None, y: Value, time_axis: TimeAxis | None) -> Value:
    """Return `y` with its padding noted, if a loss will need that."""
    if run is None or run.annotating is None or time_axis is None:
        return y
    return run.annotating.annotate(y, time_axis)


def call_in_time(
    run: Run,
    module: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    carry: Carry | None,
    derive: bool,
) -> tuple[Any, list[TimeAxis | None]]:
    """Call a module on a padded batch or a chunk; also return the time axis of each output."""
    kwargs = dict(kwargs)
    lengths = kwargs.pop("lengths", None)
    axis = None if "time_axis" in arguments(type(module).forward) else kwargs.pop("time_axis", None)
    if lengths is None and carry is None:
        output = call(run, module, args, kwargs, derive)
        return output, [None] * len(leaves(output))
    if not args:
        raise TypeError("lengths belong to the first argument, which must be given by position")
    # Of several arrays in the first argument, the first is the sequence.
    is_tree = isinstance(args[0], (dict, tuple)) and hasattr([*leaves(args[0]), None][0], "shape")
    x, *others = leaves(args[0]) if is_tree else [args[0]]

    def on(x: Value) -> Any:
        first = nested_as(args[0], [x, *others]) if is_tree else x
        return call(run, module, (first, *args[1:]), kwargs, derive)

    if following.has_time(x):
        output = on(following.with_lengths(x, lengths))
        return output, [None] * len(leaves(output))
    options = {"lengths": lengths, "axis": axis, "carry": carry, "may_guess": not module.stepwise}
    preferred = getattr(module, "time_axis", None)
    return following.follow(on, operand(x), run, preferred=preferred, **options)


def check_held(run: Run, module: Holder) -> None:
    """Refuse a module whose parameters would be trained, if only the model held it."""
    held = module._cfund
    if run.tape is not None and run.must_hold_modules and not held.is_frozen:
        for name, array in run.arrays_of(held).items():
            if id(array) not in run.parameters and name not in held.buffers:
                raise ValueError(
                    f"{module!r} is not held by the model in an attribute, list or dict, so its "
                    "gradients would be lost; store it in __init__, or freeze it"
                )


def _call_own_vjp(run: Run, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a module that has its own `vjp` on plain arrays, as one operation."""
    is_stepwise = module.stepwise or "lengths" in kwargs
    if args and following.is_streamed(args[0]) and not module.stepwise:
        if run.tape is None:
            return _stream_forward(run, module, args, kwargs)
        _check_stateless(run, module, args, kwargs)
        is_stepwise = True
    try:
        kwargs = map_leaves(lambda x: concrete(x, "a keyword argument"), kwargs)
    except TypeError:
        raise TypeError(
            f"{module!r} has its own vjp: pass it arrays by position, not by keyword"
        ) from None
    inputs = leaves(tuple(args))
    outline: list[Any] = []  # The output as the module nests it.
    parameters = within(None, module.parameters) if run.tape is not None else {}

    def infer(*operands: Any) -> tuple[Any, ...]:
        outline[:] = [within(None, module, *nested_as(tuple(args), operands), **kwargs)]
        return tuple(leaves(outline[0]))

    options = {"training": run.training and not module._cfund.is_frozen, "rng": run.rng}
    options = {name: options[name] for name in options.keys() & arguments(type(module).vjp).keys()}

    def differentiate(*operands: Any) -> tuple[tuple[Any, ...], Any]:
        given = nested_as(tuple(args), map(_sealed, operands))
        output, backward = within(None, module.vjp, *given, **options | map_leaves(_sealed, kwargs))
        outline[:] = [map_leaves(_sealed, output)]
        shapes = [getattr(x, "shape", ()) for x in operands]
        inner = given[0] if len(given) == 1 else given
        pullback = _Pullback(module, backward, outline[0], inner, list(parameters), shapes)
        return tuple(leaves(outline[0])), pullback

    role = STEPWISE if is_stepwise else UNKNOWN
    op = Opaque(infer, None if run.tape is None else differentiate, role, len(inputs))
    for inner in module.named_modules().values() if parameters else ():
        run.found.pop(inner._cfund, None)  # Its own code reads the arrays as they are now.
        check_held(run, inner)
    outputs = apply(op, *inputs, *map(run.variable, parameters.values()))
    return nested_as(outline[0], outputs)


def _sealed(x: Any) -> Any:
    return retain(np.asarray(x)) if isinstance(x, (np.ndarray, np.floating)) else x


class _Pullback:
    """A user's `backward`, with its gradients in the order of the operands, and checked."""

    def __init__(
        self, module: object, backward: Any, output: Any, inputs: Any, names: list[str], shapes: Any
    ) -> None:
        self.module, self.backward, self.output = module, backward, output
        self.inputs, self.names, self.shapes = map_leaves(lambda _: None, inputs), names, shapes

    def __call__(self, dys: list[Array | None], needs: Needs) -> list[Array | None]:
        pairs = zip(leaves(self.output), dys, strict=True)
        # Each is a copy, which is theirs.
        dy = nested_as(self.output, [np.zeros_like(y) if d is None else d.copy() for y, d in pairs])
        dx, grads = self.backward(*dy) if isinstance(dy, tuple) else self.backward(dy)
        parts = [*leaves_like(self.inputs, dx, "dx"), *map(grads.get, self.names)]
        labels = ["dx"] * (len(parts) - len(self.names)) + [f"grads[{k!r}]" for k in self.names]
        for need, part, shape, label in zip(needs, parts, self.shapes, labels, strict=True):
            if need and (part is None or np.shape(part) != shape):
                raise ValueError(
                    f"the backward of {self.module!r} must give {label} with shape {shape}, "
                    f"got {None if part is None else np.shape(part)}"
                )
        return [None if part is None else np.asarray(part) for part in parts]


def _stream_forward(run: Run, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """With no gradient at stake, follow time through `forward` itself."""
    try:
        return _forward(run, module, args, kwargs)
    except TypeError as error:
        raise ValueError(
            f"{module!r} cannot stream, since it may mix time steps; "
            "if it does not, set stepwise = True on its class"
        ) from error


def _check_stateless(run: Run, module: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Refuse a module whose `vjp`, which sees one window alone, would lose a state."""
    carry, probe = Carry(following.axis_of(args[0])), Run(module, False, None, None, None)
    x, *others = map_leaves(raw, tuple(args))

    def on(x: Tracer) -> Any:
        return within(probe, _stream_forward, probe, module, (x, *others), kwargs)

    following.follow(on, x, probe, carry=carry)
    if carry.states:
        raise ValueError(
            f"{CANNOT_STREAM} in training: {run.culprit(by_name=True)} has its own vjp, which "
            "cannot carry its state from one window to the next; remove that vjp, to have it "
            "derived"
        )
