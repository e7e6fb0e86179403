"""Training data as batches, from arrays or from an iterable. Only the rows in use are read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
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
    several = isinstance(x, tuple) and x and all(is_array(part) and np.ndim(part) for part in x)
    named = {f"x[{i}]": part for i, part in enumerate(x)} if several else {"x": x}
    inputs = {name: as_array(part, name) for name, part in named.items()}
    target = None if y is None else as_array(y, "y")
    arrays = inputs if target is None else inputs | {"y": target}
    counts = {array.shape[:1] for array in arrays.values()}
    if len(counts) > 1 or () in counts:
        shapes = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"each array must have the same samples on axis 0, but {shapes}")
    (count,) = counts.pop()
    lengths = None if lengths is None else check_lengths(lengths, count)
    return Batch(tuple(inputs.values()), target, lengths, np.arange(count))


def is_array(value: Any) -> bool:
    """Tell an array, a table or a tensor from a source of batches."""
    return hasattr(value, "__array__")


class Arrays:
    """Batches cut from arrays in memory or on disk."""

    def __init__(self, data: Batch, batch_size: int, drop_last: bool = False) -> None:
        self.data = data
        self.batch_size = integer(batch_size, "batch_size")
        full, rest = divmod(len(data.rows), self.batch_size)
        self.count: int | None = full + (rest > 0 and not drop_last)

    def batches(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over the data, in an order drawn from `shuffle` if that is given."""
        inputs, target, lengths, rows = self.data
        rows = rows if shuffle is None else shuffle.permutation(len(rows))
        for start in range(0, (self.count or 0) * self.batch_size, self.batch_size):
            yield Batch(inputs, target, lengths, rows[start : start + self.batch_size])


class Prepared:
    """Batches as the user's iterable yields them."""

    def __init__(self, source: Any, name: str) -> None:
        if not (isinstance(source, (Iterable, Sized)) or callable(source)):
            raise TypeError(
                f"{name} must be arrays or an iterable of batches, got {type(source).__name__}"
            )
        self.source = source
        self.name = name
        try:
            self.count: int | None = len(source)
        except TypeError:  # A DataLoader over a stream has a __len__ that raises.
            self.count = None

    def batches(self, shuffle: np.random.Generator | None = None) -> Iterator[Batch]:
        """Yield one pass over the data, in its own order."""
        is_factory = callable(self.source) and not isinstance(self.source, Iterable)
        for item in self.source() if is_factory else self.source:
            if not isinstance(item, (tuple, list)) or len(item) not in (2, 3) or item[1] is None:
                raise TypeError(
                    f"each batch of {self.name} must be a tuple (x, y) or (x, y, lengths), got "
                    f"{type(item).__name__}; arrays need their targets, y, beside them"
                )
            batch = whole(item[0], item[1], item[2] if len(item) == 3 else None)
            if len(batch.rows):
                yield batch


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
