"""NumPy's .npz format: a zip archive, with a checksum for each array."""

import functools
import io
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from cfund._checks import Array
from cfund.nn._io.entry import Entry

_MOST_HEADER_BYTES = 10_000  # NumPy's own limit, which it applies only after reading
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def write(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Write the arrays. `numpy.savez` would take one named "file" for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array, order="C"), allow_pickle=False)


def entries(file: BinaryIO) -> Iterator[tuple[str, Entry]]:
    """Yield each array's key and entry."""
    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            shape, dtype = _header(archive, member)
            read = functools.partial(_read, archive, member, dtype)
            yield member.filename.removesuffix(".npy"), Entry(shape, read)


def _header(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    with archive.open(member) as stream:
        start = io.BytesIO(stream.read(_MOST_HEADER_BYTES))
    if not start.getvalue().startswith(npy.MAGIC_PREFIX):
        raise ValueError(f"its member {member.filename!r} is no NumPy array")
    shape, _, dtype = _HEADER_READERS[npy.read_magic(start)](start)
    if dtype.hasobject:
        raise ValueError(f"its member {member.filename!r} holds a pickle")
    # The checksum is compared only once a member has been read to its end.
    if start.tell() + math.prod(shape) * dtype.itemsize != member.file_size:
        raise ValueError(f"its member {member.filename!r} has the wrong size for shape {shape}")
    return shape, dtype


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo, dtype: np.dtype[Any]) -> Array:
    if dtype.kind not in "biufc":  # One element of text can have any size.
        raise ValueError(f"its member {member.filename!r} holds dtype {dtype}")
    with archive.open(member) as stream:
        return npy.read_array(stream, allow_pickle=False)
