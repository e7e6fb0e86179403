"""The safetensors format: the length of a JSON header in 8 bytes, the header, and the arrays.

Its metadata maps text to text. As in ``safetensors.torch.save_model``, a shared array is stored
once, and the metadata maps its other names to the stored one. cfund adds a CRC-32 for each array.

The safetensors package is not used. It reads no bfloat16 into NumPy, copies the whole file in
memory, and aborts the process when that fails.
"""

import functools
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np

from cfund._checks import Array
from cfund.nn._io.entry import Entry

_METADATA, _CHECKSUMS = "__metadata__", "cfund.crc32"
_MOST_HEADER_BYTES = 100_000_000  # the format's limit
_DTYPES = {"BOOL": np.dtype(bool), "C64": np.dtype("<c8")} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def write(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Write the arrays, each from its own memory."""
    first_names: dict[int, str] = {}
    names = {key: first_names.setdefault(id(array), key) for key, array in arrays.items()}
    header, checksums, contents, end = {}, {}, [], 0
    # With the widest elements first, each array is aligned for a reader that maps the file.
    for key in sorted(first_names.values(), key=lambda key: -arrays[key].itemsize):
        array = np.asarray(arrays[key], arrays[key].dtype.newbyteorder("<"), order="C")
        if array.dtype not in _CODES:
            raise TypeError(f"{key} has dtype {array.dtype}, which safetensors lacks; use .npz")
        start, end = end, end + array.nbytes
        code = _CODES[array.dtype]
        header[key] = {"dtype": code, "shape": array.shape, "data_offsets": [start, end]}
        checksums[key] = _checksum(code, array)
        contents.append(_bytes_of(array))
    metadata = {key: name for key, name in names.items() if key != name}
    text = json.dumps({_METADATA: metadata | {_CHECKSUMS: json.dumps(checksums)}, **header})
    text += " " * (-len(text) % 8)
    file.writelines([len(text).to_bytes(8, "little"), text.encode(), *contents])


def entries(file: BinaryIO) -> Iterator[tuple[str, Entry]]:
    """Yield each array's key and entry."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise ValueError("it does not start with the length of a header")
    header = json.loads(file.read(length))
    metadata = header.pop(_METADATA, None) or {}
    checksums = json.loads(metadata.pop(_CHECKSUMS, "{}"))

    found, end = {}, 8 + length
    for key, fields in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        code, shape = fields["dtype"], tuple(fields["shape"])
        start, stop = (8 + length + offset for offset in fields["data_offsets"])
        if start != end or stop - start != math.prod(shape) * _stored_dtype(code).itemsize:
            raise ValueError(f"{key!r} has the wrong place or size for shape {shape}")
        read = functools.partial(_read, file, start, key, code, shape, checksums.get(key))
        found[key], end = Entry(shape, read), stop
    if end != size:
        raise ValueError(f"it has {size} bytes, but its header accounts for {end}")
    yield from found.items()
    for key, name in metadata.items():
        if name in found and key not in found:
            yield key, found[name]._replace(is_alias=True)


def _stored_dtype(code: str) -> np.dtype[Any]:
    if code != "BF16" and code not in _DTYPES:
        raise ValueError(f"NumPy has no dtype for {code}")
    return _DTYPES["U16" if code == "BF16" else code]


def _read(
    file: BinaryIO, start: int, key: str, code: str, shape: tuple[int, ...], checksum: int | None
) -> Array:
    file.seek(start)
    dtype = _stored_dtype(code)
    array = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
    if checksum is not None and checksum != _checksum(code, array):
        raise ValueError(
            f"{key!r} has changed since cfund wrote it; if that was meant, save the file again "
            f"without the metadata {_CHECKSUMS!r}"
        )
    if code == "BF16":  # The upper half of a float32.
        return np.asarray(array.astype(np.uint32) << 16).view(np.float32)
    return array


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _checksum(code: str, array: Array) -> int:
    return zlib.crc32(_bytes_of(array), zlib.crc32(f"{code}{array.shape}".encode()))
