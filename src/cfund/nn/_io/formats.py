"""Named arrays in .npz and .safetensors files. Neither can hold code."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from cfund._checks import Array
from cfund._files import atomic_write
from cfund.nn._io import npz, safetensors
from cfund.nn._io.entry import Entry

Path: TypeAlias = str | os.PathLike[str]

_WRITERS = {".npz": npz.write, ".safetensors": safetensors.write}
_LISTERS = {".npz": npz.entries, ".safetensors": safetensors.entries}


def file_format(path: Path) -> str:
    """Return ``".npz"`` or ``".safetensors"``, from the name of the file."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file name, got {type(path).__name__}")
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _WRITERS:
        raise ValueError(
            f"path must end in .npz or .safetensors, got {os.fspath(path)!r}. PyTorch writes the "
            "latter with safetensors.torch.save_model(model, path)"
        )
    return suffix


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Replace the file at `path`, all at once or not at all."""
    write = _WRITERS[file_format(path)]
    with atomic_write(path) as file:
        write(file, arrays)


def read_arrays(
    path: Path, take: Callable[[str, Entry], Array | None] = lambda _, entry: entry.read()
) -> dict[str, Array]:
    """Return ``take(key, entry)`` for each array in the file, leaving out None."""
    suffix = file_format(path)
    with open(path, "rb") as file, _reporting_damage(path, suffix):
        taken = {key: take(key, entry) for key, entry in _LISTERS[suffix](file)}
    return {key: array for key, array in taken.items() if array is not None}


@contextlib.contextmanager
def _reporting_damage(path: Path, suffix: str) -> Iterator[None]:
    try:
        yield
    except MemoryError:  # That says nothing about the file.
        raise
    except Exception as error:  # Damage surfaces as any of a dozen types, by where it lies.
        raise ValueError(
            f"{os.fspath(path)!r} is truncated, damaged or not a {suffix} file of numbers: {error}"
        ) from error
