"""Running a module on boxes: for its gradients, over a padded batch, or chunk by chunk."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfund._cfund_core import retain
from cfund._checks import Array, Seed, as_array, as_dtype, generator, integer
from cfund.nn._box import Box, boxed
from cfund.nn._run import RUN, Carry, Node, Observer, Run, outside_run
from cfund.nn._slots import slots
from cfund.nn._steps import SUMMARY, Shape, Steps
from cfund.nn._timeline import by_length, follow_time
from cfund.nn._trees import leaves, leaves_like, map_leaves

if TYPE_CHECKING:
    from cfund.nn._module import Module


class Traced(NamedTuple):
    """The result of `trace`."""

    output: Any
    backward: Callable[..., tuple[Any, dict[str, Array]]]  # Of use only if it was recorded.
    steps: list[Steps | None]  # The time axis and lengths of each output that still has them.


@functools.lru_cache(maxsize=1024)
def accepts(function: Callable[..., Any], name: str) -> bool:
    """Tell whether `function` has an argument called `name`."""
    return name in inspect.signature(function).parameters


def trace(
    model: Module,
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
    derive: bool = False,
) -> Traced:
    """Run ``model(*args, **kwargs)`` on boxes. This is the one way in for `vjp`, `fit` and streams.

    Parameters
    ----------
    model, args, kwargs
        `kwargs` may hold ``lengths``, which belong to the first of `args`.
    record, training, rng, truncate
        Whether to keep what `backward` needs; then the options of `Module.vjp`.
    need_dx
        If False, `backward` gives None for `dx`, and nothing is kept or computed for the layers
        before the first that has a parameter to train.
    carry
        The state left by the chunk before, which is updated if the call succeeds. No gradient
        passes into it. Start each sequence with a new ``Carry(axis)``.
    observe
        Called after each module, with nothing fused.
    derive
        Run `forward` even if the model has its own `vjp`.
    """
    run = Run(
        model,
        recording=record,
        training=training,
        rng=None if rng is None else generator(rng),
        truncate=None if truncate is None else integer(truncate, "truncate"),
        carry=carry,
        observe=observe,
    )
    parameters: dict[str, _End] = {}
    if record:
        found = slots(model)
        for node, (name, slot) in zip(run.new_nodes(len(found)), found.items(), strict=True):
            if slot.trainable:
                parameters[name] = _End(node, slot.value.shape, slot.value.dtype)
                run.parameters[id(slot.value)] = node
            else:
                run.parameters.setdefault(id(slot.value), None)
    inputs = tuple(_box_input(run, arg, record and need_dx) for arg in args)
    kwargs = dict(kwargs)
    token = RUN.set(run)
    try:
        if carry is None:
            output = call(run, model, inputs, kwargs, derive)
        else:
            lengths = kwargs.pop("lengths", None)
            output = follow_time(
                run, model, lambda x: call(run, model, (x, *inputs[1:]), kwargs), inputs[0], lengths
            )
            carry.states.update(run.states)
    finally:
        RUN.reset(token)
    steps = [y.steps if isinstance(y, Box) and y.steps != SUMMARY else None for y in leaves(output)]
    if not record:
        values = map_leaves(lambda y: boxed(run, y).value if isinstance(y, Box) else y, output)
        return Traced(values, _not_recorded, steps)
    output = map_leaves(lambda y: _box_output(run, y), output)
    values = map_leaves(lambda y: y.value if isinstance(y, Box) else y, output)
    return Traced(values, _backward(run, inputs, parameters, output), steps)


def _not_recorded(*dy: Any) -> Any:
    raise RuntimeError("this call was not recorded")


def as_input(x: Any) -> Any:
    """Return an argument as an array if NumPy makes one of numbers of it, and else as it is."""
    if isinstance(x, list):
        with contextlib.suppress(TypeError, ValueError):
            return as_array(x, "x")
    return as_array(x, "x") if hasattr(x, "__array__") else x


def _box_input(run: Run, x: Any, need_dx: bool) -> Any:
    """Box the arrays of floats in an argument. A list counts as an array, unless it is ragged."""
    if isinstance(x, dict):
        return {key: _box_input(run, item, need_dx) for key, item in x.items()}
    if isinstance(x, tuple) and not all(isinstance(item, (int, float)) for item in x):
        return map_leaves(lambda item: _box_input(run, item, need_dx), x)
    array = as_input(x)
    if isinstance(array, list) and all(isinstance(item, np.ndarray) for item in array):
        return [_box_input(run, item, need_dx) for item in array]
    if not (run.recording and isinstance(array, np.ndarray) and array.dtype.kind == "f"):
        return array
    return Box(run, array, run.new_nodes()[0] if need_dx else None)


def _box_output(run: Run, y: Any) -> Any:
    if y is None or np.isscalar(y):
        return y
    if not isinstance(y, (Box, np.ndarray)):  # It could hide boxes, whose gradients would be lost.
        raise TypeError(
            f"forward must return arrays, or tuples, lists or dicts of them; got {type(y).__name__}"
        )
    box = boxed(run, y, "the output")
    return Box(run, retain(box.value), box.node)


class _End(NamedTuple):
    """What `backward` needs of an input, output or parameter, without keeping its array alive."""

    node: Node
    shape: Shape
    dtype: np.dtype[Any]


def _backward(
    run: Run, inputs: tuple[Any, ...], parameters: dict[str, _End], output: Any
) -> Callable[..., tuple[Any, dict[str, Array]]]:
    def outline(tree: Any) -> tuple[Any, list[_End | None]]:
        ends = [
            _End(x.node, x.shape, x.dtype) if isinstance(x, Box) else None for x in leaves(tree)
        ]
        return map_leaves(lambda _: None, tree), ends

    input_tree, input_ends = outline(inputs[0] if len(inputs) == 1 else inputs)
    output_tree, output_ends = outline(output)

    def backward(dy: Any = None, *more: Any) -> tuple[Any, dict[str, Array]]:
        # Several outputs take their gradients as one tuple, or one by one with the last left out.
        if isinstance(output_tree, tuple) and (more or not isinstance(dy, (tuple, list))):
            dy = (dy, *more, *[None] * (len(output_tree) - 1 - len(more)))
        elif more:
            raise TypeError(f"backward takes one gradient for this output, got {1 + len(more)}")
        elif dy is None:
            raise TypeError("dy must be an array with the shape of the output, got None")
        seeds = [
            None if end is None or seed is None else cotangent(seed, end.shape, end.dtype)
            for end, seed in zip(output_ends, leaves_like(output_tree, dy, "dy"), strict=True)
        ]
        gradients = run.replay([end and end.node for end in output_ends], seeds)

        def gradient(end: _End) -> Array:
            found = None if end.node is None else gradients.get(end.node)
            return np.zeros(end.shape, end.dtype) if found is None else found

        dx = iter([None if not end or end.node is None else gradient(end) for end in input_ends])
        grads = {name: np.asarray(gradient(end), end.dtype) for name, end in parameters.items()}
        return map_leaves(lambda _: next(dx), input_tree), grads

    return backward


def cotangent(dy: Any, shape: Shape, dtype: np.dtype[Any], name: str = "dy") -> Array:
    """Return the gradient of an output, which must have its shape, in its dtype."""
    array = as_array(dy, name)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    return as_dtype(array, dtype) if dtype.kind == "f" else array


def call(
    run: Run, module: Module, args: Sequence[Any], kwargs: dict[str, Any], derive: bool = False
) -> Any:
    """Call a module in the course of `run`."""
    x = args[0] if args else None
    steps = x.binding if isinstance(x, Box) else None
    if accepts(type(module).forward, "lengths"):
        if steps and steps.lengths is not None and len(args) == 1 and "lengths" not in kwargs:
            kwargs = {**kwargs, "lengths": steps.lengths}
    elif "lengths" in kwargs:
        others = {key: value for key, value in kwargs.items() if key != "lengths"}
        if kwargs["lengths"] is None:
            return call(run, module, args, others, derive)
        first, *rest = leaves(x) if isinstance(x, dict) and x else [x]

        def with_time(first: Box) -> Any:
            parts = iter([first, *rest])
            marked = map_leaves(lambda _: next(parts), x) if isinstance(x, dict) else first
            return call(run, module, (marked, *args[1:]), others, derive)

        return follow_time(run, module, with_time, first, kwargs["lengths"])
    if run.recording and module._arrays and not module._frozen and module is not run.model:
        parameter_nodes(run, module, module._own_parameters())
    if derive or not module._own_vjp:
        output = module.forward(*args, **kwargs)
    else:
        output = _call_in_time(run, module, args, kwargs)
    if run.observe and not module._plain:  # Those report for themselves.
        run.observe(module, getattr(x, "shape", ()), output)
    return output


def _call_in_time(run: Run, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a module that has its own `vjp`, not knowing whether it mixes time steps."""
    x = args[0] if args else None
    steps = x.binding if isinstance(x, Box) else None
    if not isinstance(x, Box) or not steps or module.stepwise or "lengths" in kwargs:
        return _call_own(run, module, args, kwargs)
    if not steps.streaming:
        return by_length(x, lambda part: _call_own(run, module, (part, *args[1:]), kwargs))
    if run.recording:  # `fit` has first tried the model as a stream.
        return _call_own(run, module, args, kwargs)
    try:
        return module.forward(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"{module!r} cannot stream, since it may mix time steps; "
            "if it does not, set stepwise = True on its class"
        ) from error


def parameter_nodes(run: Run, module: Module, arrays: Mapping[str, Array]) -> list[Node]:
    """Return the nodes of some parameters of `module`."""
    try:
        return [run.parameters[id(array)] for array in arrays.values()]
    except KeyError:
        raise ValueError(
            f"{module!r} is not held by the model in an attribute, list or dict, so its gradients "
            "would be lost; store it in __init__, or freeze it"
        ) from None


def _call_own(run: Run, module: Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a module that has its own `vjp` on plain arrays, as one operation on the tape."""

    def plain(x: Any) -> Any:
        x = boxed(run, x).value if isinstance(x, Box) else x
        return retain(x) if run.recording and isinstance(x, np.ndarray) else x

    if any(isinstance(x, Box) and x.node is not None for x in leaves(kwargs)):
        raise TypeError(f"{module!r} has its own vjp: pass it arrays by position, not by keyword")
    inputs = args[0] if len(args) == 1 else tuple(args)
    arrays, kwargs = map_leaves(plain, tuple(args)), map_leaves(plain, kwargs)
    if not run.recording:
        output = outside_run(module.forward, *arrays, **kwargs)
        nodes: Sequence[Node] = [None] * len(leaves(output))
    else:
        if accepts(type(module).vjp, "training"):
            kwargs["training"] = run.training and not module._frozen
        parameters = outside_run(module.parameters)
        sources = [x.node if isinstance(x, Box) else None for x in leaves(inputs)]
        sources += parameter_nodes(run, module, parameters)
        shapes = [np.shape(x) if isinstance(x, Box) else () for x in leaves(inputs)]
        shapes += [array.shape for array in parameters.values()]
        output, backward = outside_run(module.vjp, *arrays, **kwargs)
        output = map_leaves(plain, output)
        input_tree, outputs = map_leaves(lambda _: None, inputs), output

        def pullback(*dys: Array | None) -> list[Array | None]:
            filled = iter(
                np.zeros_like(y) if dy is None else dy.astype(y.dtype)  # A copy, which is theirs.
                for y, dy in zip(leaves(outputs), dys, strict=True)
            )
            dy = map_leaves(lambda _: next(filled), outputs)
            dx, grads = backward(*dy) if isinstance(dy, tuple) else backward(dy)
            parts = [*leaves_like(input_tree, dx, "dx"), *map(grads.get, parameters)]
            names = ["dx"] * (len(parts) - len(parameters)) + [f"grads[{k!r}]" for k in parameters]
            for node, part, shape, name in zip(sources, parts, shapes, names, strict=True):
                if node is not None and (part is None or np.shape(part) != shape):
                    raise ValueError(
                        f"the backward of {module!r} must give {name} with shape {shape}, "
                        f"got {None if part is None else np.shape(part)}"
                    )
            return [None if part is None else np.asarray(part) for part in parts]

        nodes = run.record(sources, pullback, len(leaves(output)))
    x, unused = args[0] if args else None, iter(nodes)
    steps = x.steps if isinstance(x, Box) else None
    if steps and steps.binding and not (module.stepwise or steps.streaming):
        run.time_checks += 1  # It was given the lengths, and has dealt with them.

    def box(y: Any) -> Any:
        node = next(unused)
        if not isinstance(y, np.ndarray):
            return y
        axes = (
            [a for a in (steps.batch, steps.axis) if a not in (None, SUMMARY.axis)] if steps else []
        )
        kept = all(axis < y.ndim and y.shape[axis] == np.shape(x)[axis] for axis in axes)  # type: ignore[arg-type]
        return Box(run, y, node, steps if kept else None)

    return map_leaves(box, output)
