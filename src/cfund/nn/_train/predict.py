"""Running and scoring a trained model, batch by batch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array
from cfund._core.trees import leaves, map_leaves
from cfund.nn._module import Module
from cfund.nn._train.batches import Arrays, Batch, Prepared, are_batches, as_batch, labelled
from cfund.nn._train.disk import RowWriter, is_on_disk
from cfund.nn._train.engine import Tree, check_model
from cfund.nn._train.metrics import Metrics
from cfund.nn._train.outputs import Runner
from cfund.nn._train.pairs import zip_leaves
from cfund.nn._train.parallel import Ranks
from cfund.nn._train.progress import Bar
from cfund.nn._train.trainer import Scorer

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def predict(
    model: Module,
    x: Any,
    *,
    batch_size: int = 256,
    lengths: ArrayLike | None = None,
    out: Any = None,
    progress: bool = False,
) -> Any:
    """Return ``model(x)``, computed in batches so that memory does not grow with the data.

    Parameters
    ----------
    model : Module
        The state in a recurrent ``y, state`` is left out.
    x : array_like, tuple or dict of arrays, or iterable
        Inputs with samples on axis 0, as for `fit`, in memory or on disk. An iterable yields
        batches of inputs, or tuples ``(x, y)`` and ``(x, y, lengths)`` as for `fit`, with y unused.
    batch_size : int
    lengths : array_like of int, optional
        The true length of each padded sequence.
    out : array, or tuple or dict of arrays, optional
        Where to put the result, such as an array of h5py, Zarr or ``np.memmap``. It needs `x` as
        arrays.
    progress : bool
        Show a progress bar on standard error.

    Returns
    -------
    ndarray, or tuple or dict of them
        The outputs, with samples on axis 0. None stands for one that has no such axis.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.predict(nn.Linear(3, 2), np.ones((1000, 3))).shape
    (1000, 2)
    """
    check_model(model)
    if are_batches(x):
        if lengths is not None or out is not None:
            raise TypeError("lengths and out need x as an array, got an iterable of batches")
        source = Prepared(x, "x", has_targets=False)
        with Bar(progress, source.count) as bar:
            outputs = list(_outputs(model, source.batches(), bar))
        if not outputs:
            raise ValueError("x has yielded no batch")
        return zip_leaves(_concatenated, outputs)

    data = Arrays(as_batch(x, None, lengths), batch_size)
    count, writers = len(data.data.rows), None
    with Bar(progress, data.count) as bar:
        for output in _outputs(model, data.batches() if count else iter([data.data]), bar):
            if out is None:
                out = map_leaves(lambda y: _room_for(y, count), output)
            if writers is None:
                writers = _writers(out, output, count)
            for writer, rows in zip(writers, leaves(output), strict=True):
                if writer is not None:
                    _check_shapes({writer.array.shape[1:], rows.shape[1:]})
                    writer.append(rows)
    return out


def _outputs(model: Module, batches: Iterator[Batch], bar: Bar) -> Iterator[Tree]:
    """Yield the arrays that `model` gives for each batch."""
    runner = Runner(model)
    for batch in batches:
        runner.check_batch_axis(batch)
        output = runner(batch.read_inputs(), batch.row_lengths()).output
        output = map_leaves(lambda part: part.array if part.sample_axis == 0 else None, output)
        is_alone = isinstance(output, tuple) and all(y is None for y in leaves(output[1:]))
        bar.advance()
        yield output[0] if is_alone else output


def _room_for(rows: Array | None, count: int) -> Array | None:
    return None if rows is None else np.empty((count, *rows.shape[1:]), rows.dtype)


def _concatenated(arrays: Sequence[Any]) -> Array | None:
    if arrays[0] is None:
        return None
    _check_shapes({array.shape[1:] for array in arrays})
    return np.concatenate(arrays)


def _check_shapes(shapes: set[tuple[int, ...]]) -> None:
    if len(shapes) > 1:
        raise ValueError(
            f"the batches of x give outputs of shapes {sorted(shapes)}, which no one array "
            "holds; call the model on each batch"
        )


def _writers(out: Tree, output: Tree, count: int) -> list[RowWriter | None]:
    """Return a writer for each output, once the whole of `out` is known to fit."""
    if isinstance(output, dict):
        if not (isinstance(out, dict) and out.keys() == output.keys()):
            raise ValueError(f"out must be a dict with the model's keys, {list(output)}")
        return [writer for key in output for writer in _writers(out[key], output[key], count)]
    if isinstance(output, (tuple, list)):
        if not (isinstance(out, (tuple, list)) and len(out) == len(output)):
            raise ValueError(f"out must be a tuple of {len(output)}, as the model's output is")
        return [w for a, y in zip(out, output, strict=True) for w in _writers(a, y, count)]
    if output is None:
        return [None]
    shape, in_memory = (count, *output.shape[1:]), isinstance(out, np.ndarray)
    if not (in_memory or is_on_disk(out)) or out.shape != shape:
        raise ValueError(
            f"out must be an array of shape {shape}, got {getattr(out, 'shape', out)!r}"
        )
    if out.dtype.kind != output.dtype.kind or (in_memory and not out.flags.writeable):
        raise ValueError(f"out must be writable and hold {output.dtype}, got {out.dtype}")
    return [RowWriter(out)]


def evaluate(
    model: Module,
    x: Any,
    y: Any = None,
    *,
    loss: Callable[..., Any],
    metrics: Metrics = None,
    batch_size: int = 256,
    lengths: ArrayLike | None = None,
    truncate: int | None = None,
) -> dict[str, float]:
    """Return the loss and the metrics of a model, over the whole of the data.

    The arguments are those of `fit`.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.evaluate(nn.ReLU(), [[-1.0], [3.0]], [[0.0], [1.0]], loss=nn.mse_loss)
    {'loss': 2.0}
    """
    check_model(model)
    data = labelled(x, y, lengths, "x", batch_size=batch_size)
    return Scorer(model, loss, metrics, truncate, Ranks()).score(data)
