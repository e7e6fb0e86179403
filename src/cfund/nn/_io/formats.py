"""Named arrays in .npz and .safetensors files. Neither can hold code."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping
from typing import BinaryIO, TypeAlias

import numpy as np

from cfund._checks import Array
from cfund._files import atomic_write
from cfund._optional import require

Path: TypeAlias = str | os.PathLike[str]

_SAFETENSORS_KINDS = {"F": "f", "I": "i", "U": "u"}


def file_format(path: Path) -> str:
    """Return ``".npz"`` or ``".safetensors"``, from the name of the file."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a file name, got {type(path).__name__}")
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".npz", ".safetensors"):
        raise ValueError(
            f"path must end in .npz or .safetensors, got {os.fspath(path)!r}. PyTorch writes the "
            "latter with safetensors.torch.save_file(model.state_dict(), path)"
        )
    if suffix == ".safetensors":
        require("safetensors", "safetensors")
    return suffix


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Replace the file at `path`, all at once or not at all."""
    suffix = file_format(path)
    # safetensors copies an array's memory as it lies, whatever its strides.
    plain = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    with atomic_write(path) as file:
        if suffix == ".npz":
            _write_npz(file, plain)
        else:
            file.write(require("safetensors.numpy", "safetensors").save(plain))


def _write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    # np.savez would take weights named "file" or "allow_pickle" for its own arguments.
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_arrays(path: Path) -> dict[str, Array]:
    """Return every array in the file at `path`."""
    suffix = file_format(path)
    with open(path, "rb") as file:
        try:
            return _read_npz(file) if suffix == ".npz" else _read_safetensors(file)
        except Exception as error:  # Damage surfaces as any of a dozen types, by where it lies.
            raise ValueError(
                f"{os.fspath(path)!r} is truncated, damaged or not a {suffix} file of numbers: "
                f"{error}"
            ) from error


def _read_npz(file: BinaryIO) -> dict[str, Array]:
    with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    if others := [key for key, value in arrays.items() if not isinstance(value, np.ndarray)]:
        raise ValueError(f"its member {others[0]!r} is no NumPy array")
    return arrays


def _read_safetensors(file: BinaryIO) -> dict[str, Array]:
    # safetensors.numpy.load stops at bfloat16, in which many weights are published.
    tensors = require("safetensors", "safetensors").deserialize(file.read())
    return {key: _decode(t["data"], t["dtype"]).reshape(t["shape"]) for key, t in tensors}


def _decode(data: bytes, code: str) -> Array:
    if code == "BF16":  # The upper half of a float32.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if code == "BOOL":
        return np.frombuffer(data, bool)
    if code[0] not in _SAFETENSORS_KINDS or not code[1:].isdigit():
        raise ValueError(f"NumPy has no dtype for {code}")
    return np.frombuffer(data, f"<{_SAFETENSORS_KINDS[code[0]]}{int(code[1:]) // 8}")
