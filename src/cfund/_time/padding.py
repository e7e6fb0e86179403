"""The interpreter of padded batches: each record gets the result that it would get alone."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._core.axes import JOINED, UNKNOWN, Indexed, Reduced, Scanned, Shape, Window
from cfund._core.tracer import Tracer, Value, apply, raw
from cfund._ops.elementwise import Elementwise, Full
from cfund._ops.indexing import ALL, Assemble, Assign
from cfund._ops.joining import Pad
from cfund._time.follower import Call, Follower, output_extents
from cfund._time.sizes import extents_of, selected
from cfund._time.steps import WHOLE, Steps, TimeAxis


def _along(values: Array, axis: int, ndim: int) -> Array:
    """Return a vector shaped to lie along one axis of an array."""
    return values.reshape(-1, *[1] * (ndim - axis - 1))


def _gathered(x: Value, steps: Steps, places: Array) -> Value:
    """Return, on the same axes, the steps of each record that its row of `places` names."""
    axes: Any = steps.batch, steps.axis
    assert steps.axis is not None
    places = np.clip(places, 0, x.shape[steps.axis] - 1)
    picked = np.moveaxis(x, axes, (0, 1))[np.arange(len(places))[:, None], places]
    return np.moveaxis(picked, (0, 1), axes)


def _has_infinite_constant(call: Call) -> bool:
    op, constants = call.op, [x for i, x in enumerate(call.values) if i not in call.timed]
    if isinstance(op, (Full, Pad)):
        constants = [op.fill] if isinstance(op, Full) else list(op.fills)
    elif not isinstance(op, (Elementwise, Assign)):
        return False
    return not all(np.isfinite(raw(x)).all() for x in constants)


class Padding(Follower):
    """Follows a batch in which each record has its own length."""

    setting = "with lengths=: the result would depend on the padding"

    def __init__(self, context: Any, axis: int, batch: int, records: int) -> None:
        super().__init__(context, axis, batch)
        self.records = records

    def varies(self, steps: Steps, shape: Shape) -> bool:
        return steps.is_padded(shape)

    def finish(self, y: Value) -> tuple[Value, TimeAxis | None]:
        # No interpreter sees what NumPy builds from a number alone, as in np.repeat(code, T, 1).
        if self.sizes_read and not self.owns(y) and getattr(y, "ndim", 0) > max(self.axis, 2):
            shape = raw(y).shape
            if shape[self.batch] == self.records and shape[self.axis] in self.sizes_read:
                raise self.refusal(
                    "return an array that spans the padded size but has no time axis",
                    "; to give it one, add np.zeros_like(x[..., :1]) to it where it is made",
                )
        return super().finish(y)

    def check_output(self, steps: Steps) -> None:
        if steps.latest >= 0:
            raise self.refusal(
                "return what was computed from a step past the end of a record",
                "; after a loop over the steps, np.stack its results and take [:, -1] of that",
            )

    def align(self, call: Call, steps: Steps) -> Steps | None:
        sizes = {i: call.values[i].shape[its.axis] for i, its in call.timed.items()}
        if len(set(sizes.values())) > 1 and 1 in sizes.values():
            for i in [i for i, size in sizes.items() if size == 1]:  # It is broadcast over time.
                its = call.timed.pop(i)
                call.timeless[i] = its.at(None, its.batch)
            return None
        if not all(np.array_equal(its.lengths, steps.lengths) for its in call.timed.values()):  # type: ignore[arg-type]
            raise self.refusal("join arrays whose time axes or lengths differ")
        return steps

    def kept(self, call: Call, axis: int) -> Value:
        y = super().kept(call, axis)
        # A constant such as the -inf of a mask may have reached the padding.
        if self.owns(y) and y.tag.axis is not None and _has_infinite_constant(call):
            steps = y.tag.at(y.tag.axis, y.tag.batch)
            y, steps.is_zero_padded = Tracer(self, self.masked(y.value, y.tag), steps), True
        return y

    def meet_constant(self, call: Call, operand: int, axis: int, steps: Steps) -> None:
        # One with the records and their steps, as a second input has, is taken to be padded too.
        x, roles = call.values[operand], list(call.axes[operand])
        first, its = next(iter(call.timed.items()))
        if steps.batch in roles and its.axis is not None and steps.lengths is not None:
            batch, size = roles.index(steps.batch), call.values[first].shape[its.axis]
            if (x.shape[batch], x.shape[axis]) == (len(steps.lengths), size):
                call.timed[operand] = steps.at(axis, batch)
                call.values[operand] = self.masked(x, call.timed[operand])

    def timeless(self, call: Call) -> Value:
        """Follow the records through what a loop over the steps computes."""
        first, steps = next(iter(call.timeless.items()))
        batch = call.role(first, steps.batch)
        is_apart = type(batch) is int and all(
            call.role(i, its.batch) == batch for i, its in call.timeless.items()
        )
        latest = max(its.latest for its in call.timeless.values()) if is_apart else WHOLE
        result = Steps(None, batch if is_apart else None, steps.lengths, 0, latest)  # type: ignore[arg-type]
        y = call.run()
        if type(y) is tuple:
            return tuple(
                Tracer(self, part, result) if hasattr(part, "shape") else part for part in y
            )
        if is_apart and JOINED in call.axes[0]:
            result = self._stacked(call, list(call.axes[0]).index(JOINED), result)
        return Tracer(self, y, result)

    def _stacked(self, call: Call, axis: int, steps: Steps) -> Steps:
        """Find a time axis again where the results of a loop are joined in their order."""
        times = [getattr(call.timeless.get(i), "latest", -1) for i in range(len(call.values))]
        in_order = all(a < b or b < 0 > a for a, b in itertools.pairwise(times))
        if len(times) < 2 or not in_order or any(x.shape[axis] != 1 for x in call.values):
            return steps
        assert steps.lengths is not None
        counts = np.searchsorted(times, steps.lengths) * (steps.lengths > 0)
        return Steps(axis, steps.batch, counts)

    def reduced(self, call: Call, role: Reduced) -> Value:
        first, steps = next(iter(call.timed.items()))
        summed = {i for i, roles in enumerate(call.axes) if role in roles}
        if summed != call.timed.keys() or any(
            call.role(i, s.axis) != role for i, s in call.timed.items()
        ):
            raise self.mixing(role, "time", steps.axis, call.values[first].ndim)
        if self.align(call, steps) is None:
            raise self.refusal("join arrays whose time axes or lengths differ")
        assert steps.axis is not None
        assert steps.lengths is not None
        lengths, size = steps.lengths, call.values[first].shape[steps.axis]
        for i, its in call.timed.items():
            call.values[i] = self.masked(call.values[i], its, role.neutral)
        if role.to is None and type(call.role(first, steps.batch)) is Reduced:  # The records too.
            y, latest = call.run(), max(its.latest for its in call.timed.values())
            gain = size * len(lengths) / max(int(lengths.sum()), 1)
            return self.wrap(y * gain if role.average else y, Steps(None, latest=latest))
        result = self.output_steps(call, first)
        y, result.axis = call.run(), role.to
        assert result.batch is not None
        if role.to is not None:
            y, result.is_zero_padded = self.masked(y, result), True
        elif y.dtype.kind == "f" and role.average:
            y = y * _along(size / np.maximum(lengths, 1), result.batch, y.ndim).astype(y.dtype)
        elif y.dtype.kind == "f" and not lengths.all():
            y = np.where(_along(lengths > 0, result.batch, y.ndim), y, 0)
        return self.wrap(y, result)

    def joined(self, call: Call) -> Value:
        first = next(iter(call.timed))
        steps = self.output_steps(call, first)
        assert steps.axis is not None
        assert steps.lengths is not None
        if any((its.axis, its.batch) != (steps.axis, steps.batch) for its in call.timed.values()):
            raise self.refusal("join arrays whose time axes or lengths differ")
        y, valid = call.run(), []
        for i, x in enumerate(call.values):
            size = x.shape[steps.axis]
            lengths = (
                call.timed[i].lengths if i in call.timed else np.full_like(steps.lengths, size)
            )
            valid.append(np.arange(size) < lengths[:, None])  # type: ignore[index]
        steps.lengths = np.hstack(valid).sum(1)
        if not all(part.all() for part in valid[:-1]):  # Each record closes its gaps.
            y = _gathered(y, steps, np.argsort(~np.hstack(valid), axis=1, kind="stable"))
        return Tracer(self, y, steps)

    def scanned(self, call: Call, steps: Steps, role: Scanned) -> Value:
        return self.scan(call, steps, role, Steps(None, latest=-1 if steps.latest < 0 else WHOLE))

    def indexed(self, call: Call, steps: Steps, role: Indexed) -> Value:
        x, before, item = call.values[0], call.timed[0], role.item
        assert before.axis is not None
        assert before.lengths is not None
        if isinstance(item, slice):
            return self._sliced(call, steps, role)
        steps.axis = None
        places = extents_of(item, self) if isinstance(item, int) else item
        if np.ndim(item) and np.ndim(getattr(call.role(0, before.batch), "item", 0)):
            if np.ndim(item) > 1 or np.any(item < 0):
                raise self.refusal("index time and the batch by these arrays")
            return apply(call.op, self.masked(x, before))  # The caller names each record's step.
        if np.ndim(item) or (np.ndim(places) == 0 and item >= 0):
            if np.any(item < 0):
                raise self.refusal("index time by an array with negative entries")
            last = int(np.max(item, initial=0))
            if last >= before.lengths.min(initial=last + 1, where=before.lengths > 0):
                steps.latest = max(steps.latest, last)
            return self.wrap(call.run(), steps)
        # It counts from each record's own end. A record that lacks such a step gets zeros.
        if not -x.shape[before.axis] <= item < x.shape[before.axis]:
            return call.run()  # NumPy explains.
        places = np.broadcast_to(places, len(before.lengths) + 1)[1:]
        places = np.where(places < 0, places + before.lengths, places)
        found = before.at(before.axis, before.batch)
        found.lengths = ((places >= 0) & (places < before.lengths)).astype(np.intp)
        picked = self.masked(_gathered(x, before, places[:, None]), found)
        return self.wrap(apply(role.with_item(0), picked), steps)

    def _sliced(self, call: Call, steps: Steps, role: Indexed) -> Value:
        x, before = call.values[0], call.timed[0]
        whole, *records = selected(role.item, before.extents(x.shape), self)
        if role.to is None or any(len(record) > len(whole) for record in records):
            raise self.refusal("take this slice of the time axis")
        if any(record and record[:2] != whole[: min(len(record), 2)] for record in records):
            firsts, strides = np.array([[record.start, record.step] for record in records]).T
            x = _gathered(x, before, firsts[:, None] + strides[:, None] * np.arange(len(whole)))
        else:
            x = x[(*[ALL] * before.axis, role.item)]  # type: ignore[operator]
        sliced = before.at(before.axis, before.batch)
        sliced.lengths = np.array(list(map(len, records)), np.intp)
        return self.apply(role.with_item(ALL), [Tracer(self, x, sliced)])

    def windowed(self, call: Call, steps: Steps, window: Window) -> Value:
        x, before = call.values[0], call.timed[0]
        assert before.axis is not None
        assert before.lengths is not None
        lengths, size = before.lengths, x.shape[before.axis]
        if window.size is None:
            steps.axis = None
        else:
            steps.lengths = output_extents(window.size, lengths)
        if window.passes_end and before.is_padded(x.shape):
            if window.neutral is not None:
                call.values[0] = self.masked(x, before, window.neutral)
            if window.neutral is None or window.period > 1:
                if window.neutral is not None:
                    lengths = size - (size - lengths) % window.period
                out_size = None if window.size is None else int(window.size(size))
                ((y, _),) = self._by_length(call, lengths * (steps.lengths > 0), out_size)  # type: ignore[operator]
                return self.wrap(y, steps)
        y, steps.is_private = call.run(), True
        if window.passes_end and window.neutral:  # It may have reached the output's padding.
            y, steps.is_zero_padded = self.masked(y, steps), True
        return self.wrap(y, steps)

    def opaque(self, call: Call, is_stepwise: bool) -> Value:
        steps = next(iter(call.timed.values()))
        for i, its in call.timed.items():
            call.values[i] = self.masked(call.values[i], its)
        if is_stepwise:
            return self.stepwise(call)
        assert steps.lengths is not None
        outputs = []
        for y, lengths in self._by_length(call, steps.lengths, None):
            axis = None if lengths is None else steps.axis
            outputs.append(self.wrap(y, Steps(axis, steps.batch, lengths, 0, steps.latest)))
        return tuple(outputs)

    def _by_length(
        self, call: Call, lengths: Array, size: int | None
    ) -> list[tuple[Value, Array | None]]:
        """Run the records of each length apart, without padding; those of length 0 give zeros.

        Return each output, in `size` steps if given, and its lengths if it has a time axis.
        """
        first, steps = next(iter(call.timed.items()))
        shape, axis, batch = call.values[first].shape, steps.axis or 0, steps.batch or 0
        rows_of: dict[int, list[int]] = {}
        for row, length in enumerate(lengths.tolist()):
            if length:
                rows_of.setdefault(length, []).append(row)
        rows_of = rows_of or {shape[axis]: []}  # An output of zeros needs its shape all the same.
        # A slice takes a lone record without a copy.
        groups = [
            slice(r[0], r[0] + 1) if len(r) == 1 else np.array(r, int) for r in rows_of.values()
        ]

        def key(its: Steps, rows: Any, length: int) -> tuple[Any, ...]:
            items = {its.batch: rows, its.axis: slice(length)}
            return tuple(items.get(i, ALL) for i in range(max(its.batch or 0, its.axis or 0) + 1))

        def run(rows: Any, length: int) -> tuple[Value, ...]:
            parts = {i: call.values[i][key(its, rows, length)] for i, its in call.timed.items()}
            y = apply(call.op, *[parts.get(i, x) for i, x in enumerate(call.values)])
            return y if type(y) is tuple else (y,)

        def assemble(*parts: Value) -> tuple[Value, Array | None]:
            if parts[0].ndim < len(shape):  # Time is gone, which leaves the batch first.
                whole = (len(lengths), *parts[0].shape[1:])
                return apply(Assemble(whole, [(rows,) for rows in groups]), *parts), None
            sizes, out_lengths = [part.shape[axis] for part in parts], np.zeros_like(lengths)
            for rows, count in zip(groups, sizes, strict=True):
                out_lengths[rows] = count
            is_as_long = sizes == list(rows_of) and UNKNOWN in call.axes[first]
            out_shape = list(parts[0].shape)
            out_shape[batch] = len(lengths)
            out_shape[axis] = size or (shape[axis] if is_as_long else max(sizes))
            keys = [key(steps, rows, count) for rows, count in zip(groups, sizes, strict=True)]
            y = apply(Assemble(tuple(out_shape), keys), *parts)
            return y, out_lengths if is_as_long or len(set(sizes)) > 1 else None

        return list(map(assemble, *map(run, groups, rows_of)))
