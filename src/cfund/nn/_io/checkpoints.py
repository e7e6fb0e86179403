"""Saving and loading a model, and with it all that a run needs in order to go on.

A file of weights holds the state dict and nothing else, so PyTorch reads it as it is. A checkpoint
adds arrays whose keys begin with ``__cfund__.``: a JSON ``header``, and the groups ``optimizer.``
and, from `fit`, ``best.``.
"""

from __future__ import annotations

import contextlib
import copy
import json
import math
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from cfund._checks import Array, flag
from cfund.nn._io.entry import Entry
from cfund.nn._io.formats import Path, read_arrays, write_arrays
from cfund.nn._module import LoadedKeys, Module
from cfund.nn._train.history import History
from cfund.nn._train.interrupts import Uninterrupted
from cfund.nn._train.optimizers import Optimizer

FORMAT_VERSION = 1

_PREFIX = "__cfund__."
_HEADER, _OPTIMIZER, _BEST = (_PREFIX + name for name in ("header", "optimizer.", "best."))
_CALLERS_RNG = "rng="  # No attribute has this name.
# A checkpoint's own arrays have the shape of a weight, or else at most this many elements.
_MOST_HEADER_SIZE, _MOST_OPTION_SIZE = 2**26, 2**16


class Progress(NamedTuple):
    """How far `fit` has come."""

    history: History
    best: dict[str, Array]  # The state dict of the best epoch, with early stopping.


def save(
    model: Module,
    path: Path,
    *,
    optimizer: Optimizer | None = None,
    rng: np.random.Generator | None = None,
) -> None:
    """Write a model's state dict to a ``.npz`` or ``.safetensors`` file, with no pickle.

    The previous file stays whole until the new one is complete, even if the process is killed or
    the disk fills up.

    Parameters
    ----------
    model : Module
    path : str or path-like
    optimizer : Optimizer, optional
    rng : numpy.random.Generator, optional
        The one that you pass to `fit`. With either of these the file is a checkpoint, which also
        holds the random state of the model's layers and a format version. After `load`, training
        goes on with the same bits as if it had never stopped.
    """
    _check_arguments(model, optimizer, rng)
    weights_only = optimizer is None and rng is None
    write_arrays(path, model.state_dict() if weights_only else snapshot(model, optimizer, rng))


def load(
    model: Module,
    path: Path,
    *,
    optimizer: Optimizer | None = None,
    rng: np.random.Generator | None = None,
    strict: bool = True,
) -> LoadedKeys:
    """Read a ``.npz`` or ``.safetensors`` file into a model: all of it or, after an error, none.

    Parameters
    ----------
    model : Module
    path : str or path-like
        Weights under PyTorch's keys, or a checkpoint.
    optimizer : Optimizer, optional
    rng : numpy.random.Generator, optional
        These are set to the state in a checkpoint. Without them only the weights are read: after
        early stopping, the best ones, with which `fit` leaves the model.
    strict : bool
        False passes over missing and unknown weights, as in `Module.load_state_dict`.

    Returns
    -------
    LoadedKeys
        The `missing_keys` and `unexpected_keys` that were passed over.

    Raises
    ------
    ValueError
        If the file is damaged or does not fit. The message lists the keys and shapes at fault.
    """
    _check_arguments(model, optimizer, rng)
    arrays = read_for(model, path)
    return restore(arrays, os.fspath(path), model, optimizer, rng, flag(strict, "strict"))


def read_for(model: Module, path: Path) -> dict[str, Array]:
    """Return a file's arrays, unpacking only those whose shape `model` can use.

    Each of the others is a stand-in of its shape that takes no memory, for `restore` to refuse.
    """
    shapes = {key: array.shape for key, array in model.state_dict().items()}
    weight_shapes = set(shapes.values())

    def take(key: str, entry: Entry) -> Array | None:
        if key.startswith(_PREFIX):
            limit = _MOST_HEADER_SIZE if key == _HEADER else _MOST_OPTION_SIZE
            fits = entry.shape in weight_shapes or math.prod(entry.shape) <= limit
        elif entry.is_alias and key not in shapes:
            return None
        else:
            fits = key in shapes and (entry.shape == shapes[key] or math.prod(entry.shape) <= 1)
        return entry.read() if fits else np.broadcast_to(np.uint8(0), entry.shape)

    return read_arrays(path, take)


def _check_arguments(model: object, optimizer: object, rng: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a Module, got {type(model).__name__}")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"optimizer must be one of cfund's, got {type(optimizer).__name__}")
    if optimizer is not None and vars(optimizer.model) is not vars(model):
        raise ValueError("optimizer belongs to another model")
    if rng is not None and not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a numpy.random.Generator, which has a state; got {rng!r}")


def generators(model: Module) -> dict[str, np.random.Generator]:
    """Return the random generators that the layers of `model` hold."""
    return {
        f"{prefix}.{name}": value
        for prefix, module in model.named_modules().items()
        for name, value in vars(module).items()
        if isinstance(value, np.random.Generator)
    }


def snapshot(
    model: Module,
    optimizer: Optimizer | None,
    rng: np.random.Generator | None,
    progress: Progress | None = None,
) -> dict[str, Array]:
    """Return the arrays of a checkpoint."""
    sources = generators(model) | ({} if rng is None else {_CALLERS_RNG: rng})
    header = {
        "version": FORMAT_VERSION,
        "optimizer": optimizer and type(optimizer).__name__,
        "random": {name: source.bit_generator.state for name, source in sources.items()},
        "history": progress and dict(progress.history),
        "ends_with_best": bool(progress and progress.best),
    }
    text = json.dumps(header, default=np.ndarray.tolist)
    arrays = model.state_dict() | {_HEADER: np.frombuffer(text.encode(), np.uint8)}
    if optimizer is not None:
        arrays |= {_OPTIMIZER + key: array for key, array in optimizer.state_dict().items()}
    if progress is not None:
        arrays |= {_BEST + key: array for key, array in progress.best.items()}
    return arrays


def restore(
    arrays: Mapping[str, Array],
    source: str,
    model: Module,
    optimizer: Optimizer | None,
    rng: np.random.Generator | None,
    strict: bool = True,
) -> LoadedKeys:
    """Load weights, or a `snapshot`. Whatever can fail comes before anything changes."""
    weights = {key: array for key, array in arrays.items() if not key.startswith(_PREFIX)}
    attributes, states = {}, []
    try:
        if _HEADER in arrays:
            header = _header(arrays)
            if header.get("ends_with_best") and optimizer is None and rng is None:
                weights = _group(arrays, _BEST)  # Nobody is going on from the last ones.
        elif optimizer is not None or rng is not None:
            raise ValueError("it holds weights alone, with no optimizer or random state")
        if optimizer is not None:
            if header["optimizer"] != type(optimizer).__name__:
                saved = header["optimizer"] or "no optimizer"
                raise ValueError(f"it was saved with {saved}, not {type(optimizer).__name__}")
            attributes = optimizer._attributes_from(_group(arrays, _OPTIMIZER))
        if optimizer is not None or rng is not None:
            states = _random_states(header["random"], model, rng)
        with Uninterrupted():
            keys = model.load_state_dict(weights, strict)
            if optimizer is not None:
                vars(optimizer).update(attributes)
            for generator, state in states:
                generator.bit_generator.state = state
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot load {source!r}: {error}") from None
    return keys


def progress_in(arrays: Mapping[str, Array], source: str) -> Progress:
    """Return the progress that `fit` has put in a checkpoint."""
    try:
        columns = _header(arrays)["history"] if _HEADER in arrays else None
    except ValueError as error:
        raise ValueError(f"cannot resume from {source!r}: {error}") from None
    if columns is None:
        raise ValueError(f"cannot resume from {source!r}, which fit did not write; use nn.load")
    return Progress(History(columns), _group(arrays, _BEST))


def _group(arrays: Mapping[str, Array], prefix: str) -> dict[str, Array]:
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


def _header(arrays: Mapping[str, Array]) -> dict[str, Any]:
    header: Any = None
    text = arrays[_HEADER]
    if text.size <= _MOST_HEADER_SIZE:
        with contextlib.suppress(RecursionError, ValueError):
            header = json.loads(text.tobytes())
    match header:
        case {"version": int(version)} if version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version}, and this cfund reads version "
                f"{FORMAT_VERSION}"
            )
        case {"version": int(), "optimizer": str() | None, "random": dict(), "history": history}:
            if history is None or _is_history(history):
                return dict(header)
    raise ValueError("the checkpoint's header is damaged")


def _is_history(columns: object) -> bool:
    """Tell whether `columns` maps names to lists of numbers, all of one length."""
    return (
        isinstance(columns, dict)
        and all(isinstance(column, list) for column in columns.values())
        and all(isinstance(score, int | float) for column in columns.values() for score in column)
        and len(set(map(len, columns.values()))) <= 1
    )


def _random_states(
    saved: dict[str, Any], model: Module, rng: np.random.Generator | None
) -> list[tuple[np.random.Generator, Any]]:
    """Pair each generator with its saved state, which has been tried on a copy of it."""
    pairs = []
    for name, generator in (generators(model) | ({_CALLERS_RNG: rng} if rng else {})).items():
        try:
            copy.deepcopy(generator.bit_generator).state = saved[name]
        except (LookupError, OverflowError, TypeError, ValueError):
            kind = type(generator.bit_generator).__name__
            raise ValueError(f"it holds no state of a {kind} generator for {name}") from None
        pairs.append((generator, saved[name]))
    return pairs
