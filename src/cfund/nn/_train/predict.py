"""Running and scoring a trained model, batch by batch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from cfund._checks import Array
from cfund.nn._losses import Loss
from cfund.nn._module import Module
from cfund.nn._train.batches import Arrays, Batch, Prepared, are_batches, labelled, whole
from cfund.nn._train.metrics import Metrics, by_name
from cfund.nn._train.parallel import Alone
from cfund.nn._train.passes import check_batch_axis, check_model, run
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
    out: Array | None = None,
    progress: bool = False,
) -> Array:
    """Return ``model(x)``, computed in batches so that memory does not grow with the data.

    Parameters
    ----------
    model : Module
        Of several outputs, such as a recurrent layer's ``y, state``, the first is returned.
    x : array_like, tuple of arrays, or iterable
        Inputs with samples on axis 0. A ``np.memmap`` is read batch by batch. An iterable yields
        batches of inputs, or tuples ``(x, y)`` and ``(x, y, lengths)`` as for `fit`, with y unused.
    batch_size : int
    lengths : array_like of int, optional
        The true length of each padded sequence.
    out : ndarray, optional
        An array, such as a ``np.memmap``, to hold the result. It needs `x` as arrays.
    progress : bool
        Show a progress bar on standard error.

    Returns
    -------
    ndarray
        The outputs, with samples on axis 0.

    Examples
    --------
    >>> from cfund import nn
    >>> nn.predict(nn.Linear(3, 2), np.ones((1000, 3))).shape
    (1000, 2)
    """
    check_model(model)

    def infer(batch: Batch, is_first: bool) -> Array:
        if is_first:
            check_batch_axis(model, batch)
        output: Array = run(model, batch.read(), batch.row_lengths()).output
        bar.advance()
        return output

    if are_batches(x):
        if lengths is not None or out is not None:
            raise TypeError("lengths and out need x as an array, got an iterable of batches")
        source = Prepared(x, "x", has_targets=False)
        with Bar(progress, source.count) as bar:
            outputs = [infer(batch, i == 0) for i, batch in enumerate(source.batches())]
        if not outputs:
            raise ValueError("x has yielded no batch")
        if len(shapes := {output.shape[1:] for output in outputs}) > 1:
            raise ValueError(
                f"the batches of x give outputs of shapes {sorted(shapes)}, which no one array "
                "holds; call the model on each batch"
            )
        return np.concatenate(outputs)

    data = Arrays(whole(x, None, lengths), batch_size)
    with Bar(progress, data.count) as bar:
        for i, batch in enumerate(data.batches() if data.count else [data.data]):
            output = infer(batch, i == 0)
            shape = (len(data.data.rows), *output.shape[1:])
            if out is None:
                out = np.empty(shape, output.dtype)
            elif not isinstance(out, np.ndarray) or out.shape != shape:
                raise ValueError(
                    f"out must be an array of shape {shape}, got {getattr(out, 'shape', out)!r}"
                )
            elif out.dtype.kind != output.dtype.kind or not out.flags.writeable:
                raise ValueError(f"out must be writable and hold {output.dtype}, got {out.dtype}")
            start = i * data.batch_size
            np.copyto(out[start : start + len(output)], output)
    assert out is not None
    return out


def evaluate(
    model: Module,
    x: Any,
    y: ArrayLike | None = None,
    *,
    loss: Loss,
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
    return Scorer(model, loss, by_name(metrics, loss), truncate, Alone()).score(data)
