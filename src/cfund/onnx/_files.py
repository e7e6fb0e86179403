"""From a file to ONNX's messages, and from its tensors to arrays."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from cfund._checks import Array
from cfund._optional import require

_LARGEST_FILE = 2**31  # Protobuf's limit, in bytes.
LARGEST_WEIGHTS = 2**34  # With external data, which many tensors could each claim in full.

_KINDS = "FLOAT DOUBLE BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64"


def package() -> Any:
    """Return the `onnx` package."""
    return require("onnx", "onnx")


def parsed(source: Any) -> tuple[Any, Path | None]:
    """Return the model's message, and its path if it has one."""
    onnx, path = package(), None
    if isinstance(source, (str, os.PathLike)):
        if (path := Path(source)).stat().st_size >= _LARGEST_FILE:
            raise ValueError("it is over ONNX's limit of 2 GB")
        if not path.is_file():
            raise ValueError("it is no regular file")
        source = path.read_bytes()
    elif not isinstance(source, (bytes, onnx.ModelProto)):
        raise TypeError(
            f"source must be a path, bytes or a ModelProto, got {type(source).__name__}"
        )
    if isinstance(source, bytes):
        if source.startswith(b"version https://git-lfs"):
            raise ValueError("it only points to a file in Git LFS; fetch that with `git lfs pull`")
        try:
            source = onnx.ModelProto.FromString(source)
        except require("google.protobuf.message", "onnx").DecodeError:
            raise ValueError("it is damaged, cut short, or no ONNX file") from None
    if not source.graph.output or not source.opset_import:
        raise ValueError("it is cut short or no ONNX model, since it lacks outputs or an opset")
    return source, path


@functools.cache
def dtype_of(code: int) -> np.dtype[Any]:
    """Return NumPy's dtype for ONNX's, or raise NotImplementedError with its name."""
    onnx = package()
    names = {number: name for name, number in onnx.TensorProto.DataType.items()}
    if names.get(code) not in _KINDS.split():
        raise NotImplementedError(f"the dtype {names.get(code, str(code)).lower()}")
    return onnx.helper.tensor_dtype_to_np_dtype(code)  # type: ignore[no-any-return]


def bytes_of(tensor: Any) -> int:
    """Return the memory that a tensor claims."""
    return math.prod(map(abs, tensor.dims)) * dtype_of(tensor.data_type).itemsize


def array_of(tensor: Any, path: Path | None) -> Array:
    """Return the values of a tensor in the model at `path`."""
    onnx, dtype = package(), dtype_of(tensor.data_type)
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)  # type: ignore[no-any-return]
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file, size = _beside(path, entries.get("location", "")), bytes_of(tensor)
        start = int(entries.get("offset", 0))
        if int(entries.get("length", size)) != size or not 0 <= start <= file.stat().st_size - size:
            raise ValueError(f"{file.name} does not hold its {size} bytes")
        return np.fromfile(file, dtype, size // dtype.itemsize, offset=start).reshape(tensor.dims)
    except (ValueError, TypeError, OSError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ValueError(f"the tensor {tensor.name!r} cannot be read: {error}") from None


def _beside(path: Path | None, location: str) -> Path:
    """Return a file in the model's folder. A cache may link both to one other folder."""
    if path is None:
        raise ValueError("its values lie in another file, so load the model by its path")
    file = (path.parent / location).resolve()
    is_inside = file.is_relative_to(path.parent.resolve()) or file.parent == path.resolve().parent
    if not is_inside or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"{location!r} lies outside the model's folder")
    if not file.is_file():
        raise ValueError(f"its values should be in {location!r}, beside the model")
    return file
