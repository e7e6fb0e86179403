"""Training data as batches, from arrays or from an iterable. Only the rows in use are read."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np

from cfund._cfund_core import seal
from cfund._checks import Array, as_array, integer
from cfund.nn._steps import check_lengths


class Batch(NamedTuple):
    """Some rows of the data, not yet copied out of it."""

    inputs: tuple[Array, ...]
    target: Array | None
    lengths: Array | None
    rows: Array

    def read(self, window: tuple[slice, ...] = ()) -> tuple[Array, ...]:
        """Return these rows of the inputs, or a `window` of them."""
        # Layers keep a sealed array for their backward pass without copying it again.
        return tuple(seal(array[window][self.rows]) for array in self.inputs)

    def row_lengths(self) -> Array | None:
        """Return the lengths of these rows."""
        return None if self.lengths is None else self.lengths[self.rows]


def whole(x: Any, y: Any, lengths: Any) -> Batch:
    """Check the arrays of a data set or of one batch, and return all their rows."""
    several = isinstance(x, tuple) and _are_arrays(x)
    named = {f"x[{i}]": part for i, part in enumerate(x)} if several else {"x": x}
    inputs = {name: as_array(part, name) for name, part in named.items()}
    target = None if y is None else as_array(y, "y")
    arrays = inputs if target is None else inputs | {"y": target}
    counts = {array.shape[:1] for array in arrays.values()}
    if len(counts) > 1 or () in counts:
        shapes = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        advice = "; several inputs go in a tuple" if isinstance(x, list) and _are_arrays(x) else ""
        raise ValueError(f"each array must have the same samples on axis 0, but {shapes}{advice}")
    (count,) = counts.pop()
    lengths = None if lengths is None else check_lengths(lengths, count)
    return Batch(tuple(inputs.values()), target, lengths, np.arange(count))


def is_array(value: Any) -> bool:
    """Tell an array, a table or a tensor from a source of batches."""
    return hasattr(value, "__array__")


def _are_arrays(parts: Sequence[Any]) -> bool:
    return bool(parts) and all(is_array(part) and np.ndim(part) for part in parts)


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

    @property
    def count(self) -> int:
        """The number of batches in a pass."""
        return len(self.starts)

    def batches(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over the data, in an order drawn from `shuffle` if that is given."""
        inputs, target, lengths, rows = self.data
        rows = rows if shuffle is None else shuffle.permutation(len(rows))
        for start, stop in itertools.pairwise(itertools.chain(self.starts, [self.stop])):
            yield Batch(inputs, target, lengths, rows[start:stop])

    def join_last_row(self) -> None:
        """Add a last batch of a single row to the one before it."""
        self.starts = self.starts[:-1]

    @property
    def ends_in_one_row(self) -> bool:
        """Whether the last batch has a single row, and the others have more."""
        return self.count > 1 and self.stop % self.batch_size == 1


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
            return whole(item, None, None)  # Nested lists of numbers.
        if len(parts) > 3 or (self.has_targets and y is None):
            raise TypeError(
                f"each batch of {self.name} must be a tuple (x, y) or (x, y, lengths), got "
                f"{type(item).__name__}; arrays need their targets, y, beside them"
            )
        if isinstance(item, list) and isinstance(x, list) and _are_arrays(x):
            x = tuple(x)  # A DataLoader turns tuples into lists.
        return whole(x, y if self.has_targets else None, lengths)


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
        arrays = Arrays(whole(x, y, lengths), batch_size, drop_last)
        if not arrays.count:
            raise ValueError(f"{name} has {len(arrays.data.rows)} samples, too few for one batch")
        return arrays
    if is_array(x):
        raise TypeError(f"{name} is an array, so it needs targets, y")
    if lengths is not None:
        raise TypeError("with an iterable, lengths belong in each batch: (x, y, lengths)")
    if isinstance(x, Iterator) and passes > 1:
        raise ValueError(
            f"{name} is an iterator, which the first of {passes} epochs would use up; pass a list "
            "of batches, or a function that returns a new iterator"
        )
    return Prepared(x, name)
