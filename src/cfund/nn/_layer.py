"""What a built-in layer implements, and how it then takes part in a model."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from cfund._cfund_core import retain
from cfund._checks import (
    FLOAT32,
    FLOAT64,
    Array,
    Seed,
    as_array,
    as_dtype,
    compute_dtype,
    flag,
    generator,
)
from cfund.nn._box import Box, boxed
from cfund.nn._module import Module
from cfund.nn._run import Node, Run, current_run, outside_run
from cfund.nn._slots import converted
from cfund.nn._steps import SUMMARY, Steps, TimeAxisError, check_causal, check_lengths
from cfund.nn._timeline import by_length, follow_time
from cfund.nn._trace import cotangent, parameter_nodes, trace
from cfund.nn._trees import leaves, leaves_like, map_leaves

Grads: TypeAlias = dict[str, Array]
Fusion: TypeAlias = dict[str, Any]  # Keywords for `_infer` and `_vjp`, set in _fusion.py.
Backward: TypeAlias = Callable[[Array], tuple[Array | None, Grads]]


class Mode(NamedTuple):
    """What is asked of a layer's `_vjp`."""

    training: bool = True  # False in a frozen layer, too.
    need_dx: bool = True  # If not, `backward` may give None for it.
    need_dw: bool = True  # If not, `backward` may give no parameter gradients.
    rng: np.random.Generator | None = None  # Draw from ``mode.rng or self.rng``.
    lengths: Array | None = None  # For Time.STATISTICS: leave out the steps after these.


class Time(enum.Enum):
    """How a layer treats the steps of a sequence: all that lengths and streams need to know."""

    NONE = enum.auto()  # It works on images or volumes, and refuses both.
    ELEMENTS = enum.auto()  # Each element apart: activations, Dropout, Embedding.
    FEATURES = enum.auto()  # Each step apart, mixing the last axis: Linear.
    STATISTICS = enum.auto()  # (N, C, T), each step apart but for statistics: see `Mode`.
    WINDOWS = enum.auto()  # (N, C, T), mixing steps: see `Layer._output_length`.


class BuiltIn(Module):
    """What `Layer` and `SequenceLayer` share.

    Assigning an array of floats makes a parameter, and `register_buffer` a buffer. Both are read
    from ``self._arrays`` (faster than the attribute) and replaced by assignment, which checks the
    shape. Keep what follows from them, such as packed weights, in ``self._cache``: it is replaced
    when any attribute or array changes, and is not pickled. A layer that draws random numbers
    keeps a generator in ``self.rng``, where checkpoints find it.
    """

    dtype: np.dtype[Any] | None = None  # Set it first. None computes in the input's precision.
    _plain = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls._own_vjp or cls._user_defines("forward"):
            cls._plain = False
            cls.__call__ = Module.__call__  # type: ignore[method-assign]
            if not cls._own_vjp:
                cls.vjp = Module.vjp  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        old, shape = self._arrays.get(name), self._shape_of(name)
        if shape is not None and (value is not None or (old is not None and name != "bias")):
            dtype = np.dtype(self.dtype) if old is None else old.dtype
            if not (type(value) is np.ndarray and (value.shape, value.dtype) == (shape, dtype)):
                value = converted(value, name, shape, dtype)
        super().__setattr__(name, value)

    def _shape_of(self, name: str) -> tuple[int, ...] | None:
        """Return the shape that the attribute `name` must have, if it is one of the arrays."""
        return self._arrays[name].shape if name in self._arrays else None

    def _input(self, x: Any, name: str = "x") -> Array:
        """Return an input as an aligned array in the dtype that this layer computes in."""
        array = x if type(x) is np.ndarray else as_array(x, name)
        dtype, wanted = array.dtype, self.dtype
        if wanted is None and (dtype is FLOAT32 or dtype is FLOAT64):
            wanted = dtype
        if dtype is wanted and array.flags.aligned:
            return array
        if dtype.kind != "f":
            raise TypeError(
                f"{name} must hold floats, got dtype {dtype}; scale it and convert it, "
                f"as in {name}.astype(np.float32) / 255"
            )
        return as_dtype(array, compute_dtype(x=array) if wanted is None else wanted)

    def _advance(self, x: Array, state: Any, fusion: Fusion) -> tuple[Array, Any]:
        """Infer on the next chunk of a stream, from `state` (None at first); return the new one."""
        raise NotImplementedError

    def _sources(self, run: Run) -> tuple[list[str], list[Node]]:
        """Return the names and nodes of the parameters whose gradients `run` needs."""
        if not run.recording or self._frozen or not self._arrays:
            return [], []
        arrays = self._own_parameters()
        pairs = zip(arrays, parameter_nodes(run, self, arrays), strict=True)
        needed = {name: node for name, node in pairs if node is not None}
        return list(needed), list(needed.values())


class Layer(BuiltIn):
    """A built-in layer from one array to another.

    A subclass writes `_infer` and `_vjp`, and sets `_time`. Everything else (checks of dtypes and
    of `dy`, boxes, padding, frozen layers) happens here. See `BuiltIn` for parameters and caches.

    `Sequential` fuses layers into the convolution or `Linear` before them. An activation takes
    part by setting `_activation` and, if it can, `_backward_from_output`. BatchNorm takes part by
    writing `_scale_and_shift`. Other layers can absorb a ReLU: see `_takes_relu`.
    """

    _time = Time.NONE

    def _infer(self, x: Array) -> Array:
        """Return the inference output for `x`, which has been through `_input`.

        `x` has any strides, and must not be changed. The output should follow its layout.
        """
        raise NotImplementedError

    def _vjp(self, x: Array, mode: Mode) -> tuple[Array, Backward]:
        """Return the output, through `seal` if it is new, and ``backward(dy) -> (dx, grads)``.

        The caller may overwrite `x` or replace a parameter before `backward`, so that must close
        over ``retain(x)``, sealed arrays and today's weights, never over ``self.weight``. It gets
        a `dy` with the output's shape and dtype, aligned but with any strides, must not change it,
        and may be called more than once. Running statistics are replaced by assignment.
        """
        raise NotImplementedError

    # ---- For Time.WINDOWS ----

    def _output_length(self, length: int) -> int | None:
        """Return the output's number of steps: 0 if `length` is too short, None if it is fixed."""
        raise NotImplementedError

    def _passes_end(self) -> bool:
        """Tell whether a window can reach past the last step of a sequence."""
        return True

    def _neutral_padding(self) -> float | None:
        """Return a value that can follow a sequence and leave its outputs as they were.

        With one, a padded batch takes one call. With none, each length takes its own.
        """
        return None

    def _length_period(self) -> int:
        """Return the number that the count of such neutral steps must be a multiple of."""
        return 1

    def _without_padding(self, y: Box, lengths: Array, total: int) -> Box:
        """Correct an output with no time axis for the neutral steps after `lengths` of `total`."""
        raise NotImplementedError

    def _stream(self, run: Run, x: Box, fusion: Fusion) -> Box:
        """Do `_advance` on a box, for a layer that overrides that and `_stream_fault`."""
        raise NotImplementedError

    def _advance(self, x: Array, state: Any, fusion: Fusion) -> tuple[Array, Any]:
        return self._infer(self._input(x), **fusion), None

    # ---- For fusing ----

    def _activation(self) -> tuple[str, float] | None:
        """Return the name and parameter by which `Filter` knows this activation, if it is one."""
        return None

    def _backward_from_output(self) -> Callable[[Array, Array], Array] | None:
        """Return ``(dy, y) -> dx`` if the output settles the slope: then training fuses too."""
        return None

    def _scale_and_shift(self, rank: int) -> tuple[Array, Array] | None:
        """Return (a, b) if inference is ``a * x + b`` by channel, for `rank` spatial axes.

        Both are float64. It must be the same tuple object until an array changes: use `_cache`.
        """
        return None

    _takes_relu: ClassVar[bool] = False  # `_infer` and `_vjp` take relu=True, for ReLU(layer(x)).
    _commutes_with_relu: ClassVar[bool] = False  # It then absorbs a ReLU before it, too.

    # ---- The rest is not for subclasses ----

    def forward(self, x: Any, *, lengths: Any = None) -> Any:
        """Run inference. Pass `lengths` for a padded batch of sequences."""
        run = current_run()
        if run is None:
            if lengths is None:
                return self._infer(self._input(x))
            return trace(self, (as_array(x, "x"),), {"lengths": lengths}, derive=True).output
        if lengths is not None:
            return follow_time(run, self, lambda x: Layer.forward(self, x), x, lengths)
        y = self._trace(run, x, {})
        if run.observe and self._plain:
            run.observe(self, np.shape(x), y)
        return y

    __call__ = forward

    def vjp(  # type: ignore[override]
        self, x: Any, *, training: bool = True, lengths: Any = None, rng: Seed = None
    ) -> tuple[Array, Callable[[Any], tuple[Any, Grads]]]:
        """Return the read-only output, and ``backward(dy) -> (dx, grads)``; see `Module.vjp`."""
        if lengths is not None:
            return Module.vjp(self, as_array(x, "x"), training=training, lengths=lengths, rng=rng)
        trains = not self._frozen
        source = None if rng is None else generator(rng)
        mode = Mode(flag(training, "training") and trains, True, trains, source)
        y, backward = self._vjp(self._input(x), mode)
        shape, dtype = y.shape, y.dtype
        return retain(y), lambda dy: backward(cotangent(dy, shape, dtype))

    @property
    def _needs_time_axis(self) -> bool:  # type: ignore[override]
        return self._time in (Time.STATISTICS, Time.WINDOWS)

    def _stream_fault(self) -> str | None:
        if self._time is Time.NONE:
            return "does not work on sequences"
        return "mixes steps in a way that is not causal" if self._time is Time.WINDOWS else None

    def _trace(self, run: Run, x: Any, fusion: Fusion) -> Any:
        """Apply the layer in the course of `run`, with due regard to time."""
        box = boxed(run, x)
        steps = box.follow(lambda steps: self._check_time(steps, box.ndim)) if box.steps else None
        run.layers_run += 1
        if steps is None or self._time in (Time.ELEMENTS, Time.FEATURES):
            y = self._apply(run, box, steps, fusion)
            return y if y.steps or run.recording else y.value
        run.time_checks += steps.binding
        if self._time is Time.STATISTICS:
            return self._apply(run, box, steps, fusion, steps.lengths if steps.binding else None)
        if steps.streaming:
            return self._stream(run, box, fusion)
        after = self._steps_after(steps)
        if not (steps.binding and steps.is_padded(box.shape) and self._passes_end()):
            return self._apply(run, box, after, fusion)
        self._input(box.value[:0])  # Integers are refused before they are filled.
        fill, period, total = self._neutral_padding(), self._length_period(), box.shape[-1]
        lengths = steps.lengths
        assert lengths is not None
        if fill is not None and period == 1:
            y = self._apply(run, box.masked(fill), after, fusion)
            if after is None:
                return self._without_padding(y, lengths, total)
            return y.masked() if fill else y  # An infinity would spoil the next layer's gradient.
        if fill is not None:
            lengths, box = total - (total - lengths) % period, box.masked(fill)
            box = Box(run, box.value, box.node, steps._replace(lengths=lengths))
        usable = lengths if after is None else lengths[after.lengths != 0]
        shortest, size = int(usable[usable > 0].min(initial=total)), self._output_length(total)
        y = by_length(box, lambda part: self._apply(run, part, None, fusion), size, shortest)
        return Box(run, y.value, y.node, after)

    def _check_time(self, steps: Steps, ndim: int) -> Steps:
        if self._time is Time.NONE:
            raise steps.refusal(f"use {self!r}, which does not work on sequences,")
        if self._time is Time.FEATURES and steps.axis == ndim - 1 and steps.alike:
            steps = steps._replace(axis=steps.alike[0], alike=())
        if self._time is Time.FEATURES and ndim - 1 in (steps.axis, steps.batch):
            raise TimeAxisError(
                f"{self!r} mixes the last axis, which holds time; nn.Transpose swaps two axes"
            )
        if self._needs_time_axis:
            return steps.require(self, 2 if self._time is Time.STATISTICS else max(ndim - 1, 1), 0)
        return steps

    def _steps_after(self, steps: Steps) -> Steps | None:
        if steps.lengths is None:
            return steps
        known: dict[int, int | None] = self._cache.setdefault("output lengths", {0: 0})
        lengths = steps.lengths.tolist()
        for length in {1, *lengths} - known.keys():
            known[length] = self._output_length(length)
        if known[1] is None:
            return None
        lengths = [known[length] for length in lengths]
        return steps._replace(lengths=np.array(lengths, np.intp))

    def _apply(
        self, run: Run, x: Box, steps: Steps | None, fusion: Fusion, lengths: Array | None = None
    ) -> Box:
        """Apply the layer to the whole of `x`, and record it if any gradient depends on it."""
        array = self._input(x.value)
        names, nodes = self._sources(run)
        training = run.training and not self._frozen
        if x.node is None and not nodes and not training and lengths is None:
            box = Box(run, outside_run(self._infer, array, **fusion), None, steps)
            box.owns_value = not run.recording and box.value is not array
            return box
        mode = Mode(training, x.node is not None, bool(nodes), run.rng, lengths)
        y, backward = outside_run(self._vjp, array, mode, **fusion)
        if not run.recording:
            return Box(run, y.copy(order="K"), None, steps)  # Inference gives writable arrays.
        dtype = y.dtype

        def pullback(dy: Array) -> list[Array | None]:
            dx, grads = backward(as_dtype(dy, dtype))
            return [dx, *map(grads.get, names)]  # A subclass may have added parameters.

        return Box(run, y, run.record([x.node, *nodes], pullback)[0], steps)


class SequenceLayer(BuiltIn):
    """A built-in layer that takes and returns a state: ``y, state = layer(x, state, lengths)``.

    A subclass writes `_infer` and `_vjp`, sets the attributes below, and overrides `_stream_fault`
    if it can look ahead. A state is an array or a tuple of them. `options` are further keywords
    of the subclass's choice; outputs after the state, if any, must have the time axis of `y`.
    In a stream, the state that one chunk returns is given to the next.
    """

    batch_first: bool
    output: str  # "last" if `y` has no time axis.
    _needs_time_axis = True

    def _infer(self, x: Any, state: Any, lengths: Any, **options: Any) -> tuple[Any, ...]:
        """Return (y, state). The arguments are as the user gave them: see `_input`."""
        raise NotImplementedError

    def _vjp(
        self, x: Any, state: Any, lengths: Any, truncate: Any, mode: Mode, **options: Any
    ) -> tuple[tuple[Any, ...], Callable[..., tuple[tuple[Any, Any], Grads]]]:
        """Return sealed (y, state), and ``backward(dy, dstate=None) -> ((dx, dstate), grads)``.

        The rules of `Layer._vjp` hold, but `backward` checks its own arguments (see `cotangent`).
        Any of them may be None, as may one half of a `dstate`.
        """
        raise NotImplementedError

    def forward(self, x: Any, state: Any = None, lengths: Any = None, **options: Any) -> Any:
        """Run inference from `state` (zeros by default), and return ``y, state``."""
        run = current_run()
        if run is None:
            return self._infer(x, state, lengths, **options)
        output = self._trace(run, boxed(run, x), state, lengths, options)
        if run.observe and self._plain:
            run.observe(self, np.shape(x), output)
        return output

    __call__ = forward

    def vjp(  # type: ignore[override]
        self,
        x: Any,
        state: Any = None,
        lengths: Any = None,
        truncate: int | None = None,
        *,
        training: bool = True,
        rng: Seed = None,
        **options: Any,
    ) -> tuple[tuple[Any, ...], Callable[..., tuple[tuple[Any, Any], Grads]]]:
        """Return ``(y, state), backward``; ``backward(dy, dstate)`` gives ``(dx, dstate), grads``.

        `truncate=k` cuts the gradient every k steps. See also `Module.vjp`.
        """
        trains = not self._frozen
        source = None if rng is None else generator(rng)
        mode = Mode(flag(training, "training") and trains, True, trains, source)
        return self._vjp(x, state, lengths, truncate, mode, **options)

    def _advance(self, x: Array, state: Any, fusion: Fusion) -> tuple[Array, Any]:
        try:
            return self._infer(x, state, None)
        except ValueError:
            self._check_same_batch(x.shape, state)
            raise

    def _check_same_batch(self, shape: tuple[int, ...], carried: Any) -> None:
        """Refuse a chunk of `shape` that has other sequences than the state of the one before."""
        batch = (shape[0 if self.batch_first else 1],) if len(shape) == 3 else ()
        if carried is not None and batch != (first := leaves(carried)[0].shape[1:-1]):
            raise ValueError(
                f"each chunk must have the batch of the first, {first}, but {self!r} got shape "
                f"{shape}; reset the stream for a new batch"
            ) from None

    def _trace(self, run: Run, x: Box, state: Any, lengths: Any, options: dict[str, Any]) -> Any:
        axis = int(self.batch_first and x.ndim == 3)
        steps = x.binding
        if steps is not None:
            steps = steps.require(self, axis, 1 - axis)
            run.time_checks += 1
            lengths = steps.lengths if lengths is None else lengths
        run.layers_run += 1
        key, final = None, None
        if steps is not None and steps.streaming:
            check_causal([steps, *[part.steps for part in leaves(state) if type(part) is Box]])
            (key, carried), final = run.recall(self), SUMMARY
            self._check_same_batch(x.shape, carried)
            state = state if carried is None else carried
        outputs, nodes = self._apply(run, x, state, lengths, options)
        if key is not None:
            run.states[key] = map_leaves(retain, outputs[1])
        if lengths is not None and x.ndim == 3:
            steps = steps or Steps(axis, binding=False)
            steps = steps._replace(batch=1 - axis, lengths=check_lengths(lengths))
        unused = iter(nodes)

        def box(value: Array, steps: Steps | None = final) -> Any:
            node = next(unused)
            return Box(run, value, node, steps) if steps or run.recording else value

        y = box(outputs[0], final if self.output == "last" else steps)
        return y, map_leaves(box, outputs[1]), *[box(extra, steps) for extra in outputs[2:]]

    def _apply(
        self, run: Run, x: Box, state: Any, lengths: Any, options: dict[str, Any]
    ) -> tuple[tuple[Any, ...], list[Node]]:
        inputs = [x, *[boxed(run, part, "state") for part in leaves(state) if type(part) is Box]]
        outline = map_leaves(lambda part: type(part) is Box, state)
        state = map_leaves(lambda part: part.value if type(part) is Box else part, state)
        names, nodes = self._sources(run)
        sources = [box.node for box in inputs] + nodes
        training = run.training and not self._frozen
        if not training and sources.count(None) == len(sources):
            outputs = outside_run(self._infer, x.value, state, lengths, **options)
            return outputs, [None] * len(leaves(outputs))
        mode = Mode(training, x.node is not None, bool(nodes), run.rng)
        truncate = options.pop("truncate", run.truncate)
        outputs, backward = outside_run(
            self._vjp, x.value, state, lengths, truncate, mode, **options
        )
        tree, has_state = map_leaves(lambda _: None, outputs), len(inputs) > 1

        def pullback(*dys: Array | None) -> list[Array | None]:
            unused = iter(dys)
            (dx, dstate), grads = backward(*map_leaves(lambda _: next(unused), tree))
            parts = leaves_like(outline, dstate, "dstate") if has_state else []
            parts = [part for part, is_box in zip(parts, leaves(outline), strict=False) if is_box]
            return [dx, *parts, *map(grads.get, names)]

        return outputs, list(run.record(sources, pullback, len(leaves(outputs))))
