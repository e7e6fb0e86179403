"""Training data as batches, from arrays or from an iterable. Only the rows in use are read."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, as_array, integer
from cfund._core.trees import leaves, map_leaves
from cfund._native import seal
from cfund._time.steps import check_lengths
from cfund.nn._train.disk import DiskArray, is_on_disk
from cfund.nn._train.engine import Tree


class Batch(NamedTuple):
    """Some rows of the data, not yet copied out of it."""

    inputs: tuple[Tree, ...]  # The arguments of the model.
    target: Tree | None
    lengths: Array | None
    rows: Array

    @property
    def first_input(self) -> Array | DiskArray:
        """The array that `lengths` and `truncate` measure."""
        first: Array | DiskArray = leaves(self.inputs[0])[0]
        return first

    def read_inputs(self, window: tuple[slice, ...] = ()) -> tuple[Tree, ...]:
        """Return these rows of the inputs, or a `window` of them."""
        # Layers keep a sealed array for their backward pass without copying it again.
        inputs: tuple[Tree, ...] = map_leaves(
            lambda array: seal(read_rows(array, self.rows, window)), self.inputs
        )
        return inputs

    def read_target(self) -> Tree:
        """Return these rows of the target."""
        return map_leaves(lambda array: read_rows(array, self.rows), self.target)

    def row_lengths(self) -> Array | None:
        """Return the lengths of these rows."""
        return None if self.lengths is None else self.lengths[self.rows]

    def first_rows(self, count: int | None) -> tuple[tuple[Tree, ...], Array | None]:
        """Return the inputs and the lengths of the first `count` rows, for a trial run."""
        part = self._replace(rows=self.rows[:count])
        return part.read_inputs(), part.row_lengths()


def read_rows(array: Array | DiskArray, rows: Array, window: tuple[slice, ...] = ()) -> Array:
    """Return a new array with the `rows` of ``array[window]``."""
    if isinstance(array, DiskArray):
        return array.read(rows, window)
    return array[window][rows] if window else array[rows]


def as_batch(x: Any, y: Any, lengths: Any) -> Batch:
    """Check the arrays of a data set or of one batch, and return all their rows."""
    shapes: dict[str, tuple[int, ...]] = {}

    def checked(value: Any, name: str) -> Tree:
        if isinstance(value, Mapping) and len(value):
            return {key: checked(item, f"{name}[{key!r}]") for key, item in value.items()}
        if isinstance(value, tuple) and _is_nest(value):
            rebuild = getattr(value, "_make", tuple)
            return rebuild(checked(item, f"{name}[{i}]") for i, item in enumerate(value))
        array = DiskArray(value, name) if is_on_disk(value) else as_array(value, name)
        shapes[name] = array.shape
        return array

    inputs, target = checked(x, "x"), None if y is None else checked(y, "y")
    counts = {shape[:1] for shape in shapes.values()}
    if len(counts) > 1 or () in counts:
        found = ", ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        listed = any(isinstance(part, list) and _are_arrays(part) for part in (x, y))
        advice = "; several inputs or targets go in a tuple" if listed else ""
        raise ValueError(f"each array must have the same samples on axis 0, but {found}{advice}")
    (count,) = counts.pop()
    lengths = None if lengths is None else check_lengths(lengths, count)
    arguments = inputs if isinstance(inputs, tuple) else (inputs,)
    return Batch(arguments, target, lengths, np.arange(count))


def _is_nest(value: Any) -> bool:
    """Tell a dict or a tuple of arrays from one array, which may be a tuple of numbers."""
    return isinstance(value, Mapping) or (
        isinstance(value, tuple) and any(_are_arrays([item]) for item in value)
    )


def is_array(value: Any) -> bool:
    """Tell an array, a table or a tensor from a source of batches."""
    return hasattr(value, "__array__")


def _are_arrays(parts: Sequence[Any]) -> bool:
    return bool(parts) and all(
        _is_nest(part) or (is_array(part) and len(np.shape(part))) for part in parts
    )


def are_batches(x: Any) -> bool:
    """Tell a source of batches from inputs without targets, which may be nested lists."""
    if isinstance(x, list):  # Of tuples (x, y)?
        return bool(x) and isinstance(x[0], tuple) and _are_arrays(x[0][:1])
    return (isinstance(x, Iterable) or callable(x)) and not (
        is_array(x) or isinstance(x, (tuple, str, Mapping))
    )


class Arrays:
    """Batches cut from arrays in memory or on disk."""

    def __init__(self, data: Batch, batch_size: int, drop_last: bool = False) -> None:
        self.data = data
        self.batch_size = integer(batch_size, "batch_size")
        self.stop = len(data.rows) - drop_last * (len(data.rows) % self.batch_size)
        self.starts = range(0, self.stop, self.batch_size)
        self._on_disk = [a for a in leaves((data.inputs, data.target)) if isinstance(a, DiskArray)]

    @property
    def count(self) -> int:
        """The number of batches in a pass."""
        return len(self.starts)

    def batches(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over the data, in an order drawn from `shuffle` if that is given."""
        inputs, target, lengths, rows = self.data
        rows = rows if shuffle is None else shuffle.permutation(len(rows))
        for array in self._on_disk:
            array.expect(rows)
        for start, stop in itertools.pairwise(itertools.chain(self.starts, [self.stop])):
            yield Batch(inputs, target, lengths, rows[start:stop])

    def join_last_row(self, is_needed: Callable[[], bool]) -> None:
        """Add a last batch of a single row to the one before it, if that `is_needed`."""
        if self.count > 1 and self.stop % self.batch_size == 1 and is_needed():
            self.starts = self.starts[:-1]


class Prepared:
    """Batches as the user's iterable yields them."""

    def __init__(self, source: Any, name: str, has_targets: bool = True) -> None:
        is_sequence = isinstance(source, Sized) and hasattr(source, "__getitem__")
        if not (isinstance(source, Iterable) or is_sequence or callable(source)):
            raise TypeError(
                f"{name} must be arrays or an iterable of batches, got {type(source).__name__}"
            )
        self.source = source
        self.name = name
        self.has_targets = has_targets
        try:
            self.count: int | None = len(source)
        except TypeError:  # A DataLoader over a stream has a __len__ that raises.
            self.count = None

    def batches(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over the data, in its own order."""
        is_factory = callable(self.source) and not isinstance(self.source, Iterable)
        for item in self.source() if is_factory else self.source:
            batch = self._batch(item)
            if len(batch.rows):
                yield batch

    def _batch(self, item: Any) -> Batch:
        parts = item if isinstance(item, (tuple, list)) else [item]
        x, y, lengths = (*parts, None, None, None)[:3]
        if not self.has_targets and (
            isinstance(item, list) and not (_are_arrays(item[:1]) or _are_arrays(item[1:2]))
        ):
            return as_batch(item, None, None)  # Nested lists of numbers.
        if len(parts) > 3 or (self.has_targets and y is None):
            raise TypeError(
                f"each batch of {self.name} must be a tuple (x, y) or (x, y, lengths), got "
                f"{type(item).__name__}; arrays need their targets, y, beside them"
            )
        if isinstance(item, list):  # A DataLoader turns tuples into lists.
            x, y = (tuple(a) if isinstance(a, list) and _are_arrays(a) else a for a in (x, y))
        return as_batch(x, y if self.has_targets else None, lengths)


Data = Arrays | Prepared


def labelled(
    x: Any,
    y: Any,
    lengths: Any,
    name: str,
    *,
    batch_size: int,
    passes: int = 1,
    drop_last: bool = False,
) -> Data:
    """Return inputs and targets as a source of batches that can be read `passes` times."""
    if y is not None:
        arrays = Arrays(as_batch(x, y, lengths), batch_size, drop_last)
        if not arrays.count:
            raise ValueError(f"{name} has {len(arrays.data.rows)} samples, too few for one batch")
        return arrays
    if is_array(x) or isinstance(x, Mapping):
        raise TypeError(f"{name} holds arrays, so it needs targets, y")
    if lengths is not None:
        raise TypeError("with an iterable, lengths belong in each batch: (x, y, lengths)")
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError(
            f"{name} is an iterator, which the first of {passes} epochs would use up; pass a list "
            "of batches, or a function that returns a new iterator"
        )
    return Prepared(x, name)


def held_out(validation: Any, training: Data, batch_size: int, passes: int) -> Data:
    """Return the batches of a ``validation=`` argument."""
    if isinstance(validation, numbers.Real):
        raise TypeError(f"validation must be (x, y), got {validation!r}; split the data yourself")
    is_arrays = isinstance(validation, (tuple, list)) and len(validation) in (2, 3)
    if is_arrays and isinstance(validation[0], (tuple, list)):
        second = validation[1]
        if isinstance(second, (tuple, list)) and any(_are_arrays([item]) for item in second):
            # It is a second batch, unless it is nested as the targets of the training data are.
            target = training.data.target if isinstance(training, Arrays) else None
            is_arrays = _outline(tuple(second)) == _outline(target)
    x, y, lengths = (*validation, None)[:3] if is_arrays else (validation, None, None)
    is_padded = isinstance(training, Arrays) and training.data.lengths is not None
    if is_padded and is_arrays and len(validation) == 2:
        raise ValueError(
            "the training data has lengths, so the validation data needs them too, or its padding "
            "would be scored; pass validation=(x, y, lengths), or (x, y, None) if it has no padding"
        )
    return labelled(x, y, lengths, "validation", batch_size=batch_size, passes=passes)


def _outline(value: Any) -> Any:
    return tuple(map(_outline, value)) if _is_nest(value) and isinstance(value, tuple) else "array"
